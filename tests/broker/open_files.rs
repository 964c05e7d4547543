//! A broker with more segments, and more partitions, than it may have files open.

use hayase::protocol::batch::Compression;

use crate::support::*;

const LIMIT: u32 = 200;
const PARTITIONS: i32 = 250;

fn start() -> Broker {
    Broker::builder().cores(1).open_files(LIMIT).start()
}

/// One request, so that every partition wants its file at once.
fn append_to_all(client: &mut Client, round: usize) {
    let mut request = produce_request("t", 0, batch(&[""]));
    let first = request.topic_data[0].partition_data.remove(0);
    request.topic_data[0].partition_data = (0..PARTITIONS)
        .map(|index| {
            let records = Some(batch(&[format!("{index}.{round}")]));
            first.clone().with_index(index).with_records(records)
        })
        .collect();
    for answer in &client.call(9, &request).responses[0].partition_responses {
        assert_eq!((answer.error_code, answer.base_offset), (0, round as i64));
    }
}

/// Each fetch names every partition that is still unread.
fn assert_all_hold(client: &mut Client, rounds: usize) {
    let mut request = fetch_request("t", 0, 0);
    let first = request.topics[0].partitions.remove(0);
    let all = (0..PARTITIONS).map(|index| first.clone().with_partition(index));
    request.topics[0].partitions = all.collect();
    while let unread @ 1.. = request.topics[0].partitions.len() {
        for answer in &client.call(12, &request).responses[0].partitions {
            assert_eq!(error_of(answer.error_code), None);
            let index = answer.partition_index;
            let records = stored_records(answer.records.as_deref().unwrap_or_default());
            if !records.is_empty() {
                assert_eq!(records.len(), rounds);
                request.topics[0]
                    .partitions
                    .retain(|it| it.partition != index);
            }
        }
        assert!(request.topics[0].partitions.len() < unread);
    }
    let last = PARTITIONS - 1;
    let expected: Vec<_> = (0..rounds).map(|round| format!("{last}.{round}")).collect();
    assert_eq!(client.read_values("t", last), expected);
}

#[test]
fn partitions_beyond_the_limit_are_written_read_and_recovered() {
    let mut broker = start();
    let mut client = broker.client();
    client.create_topic("t", PARTITIONS);
    append_to_all(&mut client, 0);
    append_to_all(&mut client, 1);
    assert_all_hold(&mut client, 2);
    broker.kill_and_restart();
    append_to_all(&mut broker.client(), 2);
    broker.restart();
    assert_all_hold(&mut broker.client(), 3);
    let log = broker.stderr();
    assert!(log.contains("ulimit -n") && !log.contains("ERROR"), "{log}");
}

#[test]
fn segments_beyond_the_limit_are_written_and_read() {
    let mut broker = start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("segment.ms", "1")]);
    let values: Vec<_> = (0..LIMIT + 50).map(|index| index.to_string()).collect();
    for (timestamp_ms, value) in (now_ms()..).step_by(2).zip(&values) {
        client.append("t", 0, batch_of(Compression::None, timestamp_ms, &[value]));
    }
    let files = std::fs::read_dir(broker.data_dir().join("t-0")).unwrap();
    let is_log = |name: &std::ffi::OsStr| name.as_encoded_bytes().ends_with(b".log");
    let segments = files.filter(|file| is_log(&file.as_ref().unwrap().file_name()));
    assert_eq!(segments.count(), values.len());
    assert_eq!(client.read_values("t", 0), values);
    broker.kill_and_restart();
    assert_eq!(broker.client().read_values("t", 0), values);
    assert!(!broker.stderr().contains("ERROR"), "{}", broker.stderr());
}
