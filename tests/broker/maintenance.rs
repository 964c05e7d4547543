//! Retention, compaction, DeleteRecords and DescribeLogDirs.

use std::fs;

use hayase::protocol::ErrorCode;
use hayase::protocol::batch::Compression;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::{DescribeLogDirsRequest, FetchRequest};

use crate::support::*;

const EAGER: [(&str, &str); 2] = [
    ("log.retention.check.interval.ms", "20"),
    ("log.cleaner.backoff.ms", "20"),
];
const SMALLEST_SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");

/// The first offsets of partition 0's segments.
fn segments(broker: &Broker, topic: &str) -> Vec<i64> {
    let entries = fs::read_dir(broker.data_dir().join(format!("{topic}-0"))).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut bases: Vec<_> = names
        .filter_map(|name| name.strip_suffix(".log")?.parse().ok())
        .collect();
    bases.sort();
    bases
}

/// Appends batches of which two fit the smallest segment.
fn append_large(client: &mut Client, topic: &str, batches: usize) {
    for _ in 0..batches {
        client.append(topic, 0, batch(&[vec![b'x'; 500_000]]));
    }
}

#[test]
fn an_idle_partition_expires_whole_and_its_offsets_go_on() {
    let mut broker = Broker::builder()
        .set(EAGER[0].0, EAGER[0].1)
        .set("log.retention.minutes", 10)
        .start();
    let mut client = broker.client();
    client.create_topic("old", 1);
    client.create_topic_with("kept", 1, &[("retention.ms", "-1")]);
    let old = batch_of(Compression::None, now_ms() - 11 * 60_000, &["a", "b"]);
    client.append("kept", 0, old.clone());
    client.append("old", 0, old);
    wait_until("the segment is gone", || segments(&broker, "old") == [2]);
    let below_the_start = client.fetch("old", 0, 1);
    assert_eq!(
        error_of(below_the_start.error_code),
        Some(ErrorCode::OffsetOutOfRange)
    );

    broker.kill_and_restart();
    let mut client = broker.client();
    assert_eq!(client.start_offset("old", 0), 2);
    assert_eq!(client.append("old", 0, batch(&["c"])), 2);
    assert_eq!(client.read_values("kept", 0), ["a", "b"]);
}

#[test]
fn a_size_limit_takes_effect_without_a_restart() {
    let broker = Broker::start_with(&EAGER);
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[SMALLEST_SEGMENTS]);
    append_large(&mut client, "t", 7);
    assert_eq!(segments(&broker, "t"), [0, 2, 4, 6]);
    client.set_topic_config("t", "retention.bytes", Some("1200000"));
    wait_until("two segments are gone", || segments(&broker, "t") == [4, 6]);
    assert_eq!(client.start_offset("t", 0), 4);
    assert_eq!(client.read_all("t", 0).len(), 3);
}

#[test]
fn rolled_segments_get_their_snapshots_while_every_write_is_synced() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[SMALLEST_SEGMENTS, ("flush.messages", "1")]);
    append_large(&mut client, "t", 3);
    let snapshot = broker.data_dir().join(format!("t-0/{:020}.snapshot", 2));
    wait_until("the snapshot is there", || {
        client.append("t", 0, batch(&["more"]));
        snapshot.exists()
    });
}

#[test]
fn a_fetch_in_flight_outlives_its_segment() {
    let broker = Broker::start();
    let (mut client, mut reader) = (broker.client(), broker.client());
    client.create_topic("t", 1);
    // Far more than the sockets' buffers hold, so most is still in the file when that is deleted.
    append_large(&mut client, "t", 48);
    let mut request = fetch_request("t", 0, 0);
    request.topics[0].partitions[0].partition_max_bytes = 40 << 20;
    let fetch = reader.send(12, &request);
    reader.stream().peek(&mut [0]).unwrap();

    assert_eq!(client.delete_records("t", -1), Ok(48));
    wait_until("the segment is gone", || segments(&broker, "t") == [48]);
    let response = reader.receive::<FetchRequest>(12, fetch);
    let records = stored_records(
        response.responses[0].partitions[0]
            .records
            .as_ref()
            .unwrap(),
    );
    assert_eq!(records.len(), 48);
    let whole = vec![b'x'; 500_000];
    assert!(
        records
            .iter()
            .all(|record| record.value.as_deref() == Some(&whole))
    );
}

#[test]
fn deleted_records_stay_deleted_through_a_kill() {
    let mut broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    client.create_topic_with("compacted", 1, &[("cleanup.policy", "compact")]);
    client.append("t", 0, batch(&["a", "b", "c"]));
    assert_eq!(
        client.delete_records("t", 4),
        Err(ErrorCode::OffsetOutOfRange)
    );
    assert_eq!(
        client.delete_records("t", -2),
        Err(ErrorCode::OffsetOutOfRange)
    );
    assert_eq!(
        client.delete_records("compacted", 0),
        Err(ErrorCode::PolicyViolation)
    );
    assert_eq!(
        client.delete_records("none", 0),
        Err(ErrorCode::UnknownTopicOrPartition)
    );
    assert_eq!(client.delete_records("t", 2), Ok(2));

    broker.kill_and_restart();
    let mut client = broker.client();
    assert_eq!(client.start_offset("t", 0), 2);
    assert_eq!(client.delete_records("t", 1), Ok(2));
    assert_eq!(client.read_values("t", 0), ["c"]);
    assert_eq!(client.list_offset("t", 0, 0).offset, 2);
}

#[test]
fn a_topic_that_becomes_compacted_keeps_the_last_value_of_each_key() {
    let mut broker = Broker::start_with(&EAGER);
    let mut client = broker.client();
    let settings = [
        ("max.compaction.lag.ms", "1"),
        ("delete.retention.ms", "86400000"),
    ];
    client.create_topic_with("t", 1, &settings);
    client.append(
        "t",
        0,
        keyed_batch(&[("a", Some("1")), ("b", Some("1")), ("c", Some("1"))]),
    );
    client.append("t", 0, keyed_batch(&[("a", Some("2")), ("c", None)]));
    let offsets =
        |client: &mut Client| Vec::from_iter(client.read_all("t", 0).iter().map(|at| at.offset));
    client.set_topic_config("t", "cleanup.policy", Some("compact"));
    wait_until("the old values are gone", || {
        offsets(&mut client) == [1, 3, 4]
    });

    broker.kill_and_restart();
    let mut client = broker.client();
    assert_eq!(client.read_values("t", 0), ["1", "2", ""]);
    client.set_topic_config("t", "delete.retention.ms", Some("0"));
    client.append("t", 0, keyed_batch(&[("b", None), ("c", None)]));
    wait_until("the tombstones are gone", || offsets(&mut client) == [3]);
    assert_eq!(
        (client.start_offset("t", 0), client.end_offset("t", 0)),
        (0, 7)
    );

    client.set_topic_config("t", "retention.ms", Some("1"));
    client.set_topic_config("t", "cleanup.policy", Some("compact,delete"));
    wait_until("everything has expired", || {
        client.start_offset("t", 0) == 7
    });
}

#[test]
fn a_throttled_compaction_does_not_hold_up_a_shutdown() {
    let mut broker = Broker::builder()
        .set(EAGER[1].0, EAGER[1].1)
        .set("log.cleaner.io.max.bytes.per.second", "0.001")
        .start();
    let mut client = broker.client();
    let settings = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "1"),
    ];
    client.create_topic_with("t", 1, &settings);
    client.append("t", 0, keyed_batch(&[("a", Some("1")), ("a", Some("2"))]));
    let snapshot = broker.data_dir().join(format!("t-0/{:020}.resume", 2));
    wait_until("the pass has begun", || snapshot.exists());
    broker.restart();
    assert_eq!(broker.client().read_values("t", 0), ["1", "2"]);
}

#[test]
fn log_dirs_give_the_size_of_each_partition_that_is_asked_for() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 3);
    let records = batch(&["a"]);
    client.append("t", 1, records.clone());
    let mut sizes = |topics| {
        let mut response = client.call(5, &DescribeLogDirsRequest::default().with_topics(topics));
        assert!(!response.results[0].is_cordoned);
        let dir = response.results.remove(0);
        assert_eq!(dir.log_dir.as_str(), broker.data_dir().to_str().unwrap());
        assert!(0 < dir.usable_bytes && dir.usable_bytes < dir.total_bytes);
        let partitions = dir.topics.iter().flat_map(|topic| &topic.partitions);
        Vec::from_iter(partitions.map(|at| (at.partition_index, at.partition_size as usize)))
    };
    assert_eq!(sizes(None), [(0, 0), (1, records.len()), (2, 0)]);
    let some = DescribableLogDirTopic::default()
        .with_topic(topic_name("t"))
        .with_partitions(vec![1, 9]);
    assert_eq!(sizes(Some(vec![some])), [(1, records.len())]);
}
