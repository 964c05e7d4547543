//! Tiered storage in a directory. `ci/tiering` runs it against an S3 server.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hayase::protocol::ErrorCode;
use hayase::protocol::batch::Compression;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::*;
use tempfile::TempDir;

use super::control::reassign;
use super::replication::numbered;
use crate::monitoring::Http;
use crate::support::*;
use crate::transactions::producer::{Producer, V2};

const LOCAL_START: i64 = -4;
const LAST_TIERED: i64 = -5;
const FIRST_PENDING: i64 = -6;
/// Every record is uploaded, and then leaves the disk.
const ALL_REMOTE: [(&str, &str); 3] = [
    ("remote.storage.enable", "true"),
    ("retention.ms", "-1"),
    ("local.retention.ms", "1"),
];

struct Store(TempDir);

impl Store {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn url(&self) -> String {
        format!("file://{}", self.0.path().display())
    }

    fn with_settings<T>(&self, start: impl FnOnce(&[(&str, &str)]) -> T) -> T {
        start(&[
            ("remote.log.storage.system.enable", "true"),
            ("remote.log.storage.url", &self.url()),
            ("remote.log.manager.task.interval.ms", "20"),
            ("log.retention.check.interval.ms", "20"),
            ("transaction.state.log.num.partitions", "1"),
            ("share.coordinator.state.topic.num.partitions", "1"),
            ("http.address", "127.0.0.1:0"),
        ])
    }

    fn broker(&self) -> Broker {
        self.with_settings(Broker::start_with)
    }

    fn files(&self, suffix: &str) -> Vec<PathBuf> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            match fs::read_dir(path) {
                Ok(entries) => entries.flatten().flat_map(|it| walk(&it.path())).collect(),
                Err(_) => vec![path.to_owned()],
            }
        }
        let mut files = walk(self.0.path());
        files.retain(|it| it.to_string_lossy().ends_with(suffix));
        files.sort();
        files
    }
}

fn bound(client: &mut Client, timestamp: i64) -> i64 {
    let partitions = vec![message!(ListOffsetsPartition; timestamp: timestamp)];
    let topics = vec![message!(ListOffsetsTopic; name: topic_name("t"), partitions: partitions)];
    let request = message!(ListOffsetsRequest; replica_id: BrokerId(-1), topics: topics);
    let answer = client.call(11, &request).topics[0].partitions.remove(0);
    assert_eq!(error_of(answer.error_code), None);
    answer.offset
}

fn wait_until_remote(client: &mut Client) {
    let end = client.end_offset("t", 0);
    wait_until("the local log to empty", || {
        bound(client, LOCAL_START) == end
    });
}

/// A segment for each range, and a batch for each number, with a thousand times that as its timestamp.
fn write_segments(client: &mut Client, segments: &[Range<i64>]) {
    for numbers in segments {
        let batches = numbers
            .clone()
            .map(|it| batch_of(Compression::None, it * 1000, &[it.to_string()]));
        let mut request = produce_request("t", 0, Default::default());
        let topic = request.topic_data.remove(0);
        request.topic_data.extend(batches.map(|batch| {
            let mut topic = topic.clone();
            topic.partition_data[0].records = Some(batch);
            topic
        }));
        client.call(12, &request);
        assert_eq!(client.end_offset("t", 0), numbers.end);
        wait_until_remote(client);
    }
}

fn lines(numbers: Range<i64>) -> String {
    numbers.map(|it| format!("{it}\n")).collect()
}

fn consume(address: impl ToString, topic: &str) -> String {
    Shell(address.to_string()).ok(&format!("consume {topic} --from start --exit-at-end"))
}

#[test]
fn reads_searches_and_deletions_cover_both_tiers() {
    let store = Store::new();
    let mut broker = store.broker();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &ALL_REMOTE);
    assert_eq!(
        [LAST_TIERED, FIRST_PENDING].map(|it| bound(&mut client, it)),
        [-1, 0]
    );
    write_segments(&mut client, &[0..3, 3..6, 6..9]);
    client.set_topic_config("t", "local.retention.ms", None);
    client.append("t", 0, batch_of(Compression::None, now_ms(), &["9"]));
    broker.kill_and_restart();
    let mut client = broker.client();
    let asked = [
        -2,
        LOCAL_START,
        LAST_TIERED,
        FIRST_PENDING,
        -3,
        0,
        3500,
        8000,
        8001,
    ];
    assert_eq!(
        asked.map(|it| bound(&mut client, it)),
        [0, 9, 8, 9, 9, 0, 4, 8, 9]
    );
    assert_eq!(consume(broker.address(), "t"), lines(0..10));
    let shell = Shell(broker.address().to_string());
    shell.ok("group reset jobs --share --create -t t --to start --execute");
    assert_eq!(shell.ok("consume t -g jobs --share -n 10"), lines(0..10));

    let first = store.files(".log").remove(0);
    let mut verify = hayase();
    verify
        .args(["dump-log", "--verify"])
        .arg(first.parent().unwrap());
    let verified = verify.output().unwrap();
    assert!(verified.status.success(), "{verified:?}");
    assert_eq!(client.delete_records("t", 4), Ok(4));
    assert_eq!([-2, 0].map(|it| bound(&mut client, it)), [4, 4]);
    assert_eq!(
        error_of(client.fetch("t", 0, 3).error_code),
        Some(ErrorCode::OffsetOutOfRange)
    );
    assert_eq!(consume(broker.address(), "t"), lines(4..10));
    wait_until("the first segment to go", || !first.exists());

    client.set_topic_config("t", "retention.ms", Some("3600000"));
    wait_until("the old segments to go", || store.files(".log").is_empty());
    assert_eq!(consume(broker.address(), "t"), lines(9..10));
    shell.ok("topic delete t");
    wait_until("the topic's objects to go", || store.files("").is_empty());
    assert!(!broker.stderr().contains("ERROR"), "{}", broker.stderr());
}

#[test]
fn a_segment_of_several_parts_is_read_through_a_cache_that_is_smaller() {
    let store = Store::new();
    let mut broker = store.broker();
    broker.set("remote.log.cache.bytes", 1);
    broker.restart();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &ALL_REMOTE[..2]);
    let values = Vec::from_iter((0..20).map(|it| format!("{it:0>50000}").repeat(10)));
    (values.iter()).for_each(|it| _ = client.append("t", 0, batch(&[it])));
    client.set_topic_config("t", "local.retention.ms", Some("1"));
    wait_until_remote(&mut client);
    assert_eq!(store.files(".log").len(), 1);
    assert!(consume(broker.address(), "t").lines().eq(&values));
}

#[test]
fn an_aborted_transaction_is_hidden_though_its_marker_is_in_a_later_segment() {
    let store = Store::new();
    let broker = store.broker();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &ALL_REMOTE);
    let mut producer = Producer::start(&mut client, "p", V2, 60_000);
    producer.write(&mut client, 0, "aborted");
    let folder = broker.data_dir().join("t-0");
    wait_until("a roll", || {
        folder.join("00000000000000000001.log").exists()
    });
    client.append("t", 0, batch(&["plain"]));
    assert_eq!(bound(&mut client, LAST_TIERED), -1);
    producer.end(&mut client, false).unwrap();
    producer.write(&mut client, 0, "committed");
    producer.end(&mut client, true).unwrap();
    wait_until("the last marker", || client.end_offset("t", 0) == 5);
    wait_until_remote(&mut client);
    let shown = Shell(broker.address().to_string())
        .ok("consume t --from start --exit-at-end --isolation-level read_committed");
    assert_eq!(shown, "plain\ncommitted\n");
}

#[test]
fn a_failing_store_loses_nothing_and_a_changed_object_is_not_served() {
    let store = Store::new();
    let broker = store.broker();
    let (mut client, http) = (broker.client(), Http::of(&broker));
    // No folder can be made for the topic.
    let obstacle = store.0.path().join("t");
    fs::write(&obstacle, "").unwrap();
    client.create_topic_with("t", 1, &ALL_REMOTE);
    client.append("t", 0, batch(&["0"]));
    broker.wait_for_log("cannot upload t-0");
    let sum = |name| http.scrape().sum(name).unwrap();
    wait_until("the lag to show", || {
        sum("hayase_remote_copy_lag_bytes") > 0.0
    });
    assert!(sum("hayase_remote_errors_total") > 0.0);
    assert_eq!(client.read_values("t", 0), ["0"]);
    fs::remove_file(obstacle).unwrap();
    wait_until_remote(&mut client);

    let object = store.files(".log").remove(0);
    let good = fs::read(&object).unwrap();
    // No CRC of a batch covers its offset.
    fs::write(&object, [&good[..7], &[1], &good[8..]].concat()).unwrap();
    wait_until("the download to fail", || {
        assert_eq!(client.fetch("t", 0, 0).records.unwrap().len(), 0);
        sum("hayase_remote_downloaded_bytes_total") == 0.0
            && error_of(client.list_offset("t", 0, 0).error_code)
                == Some(ErrorCode::ReplicaNotAvailable)
    });
    fs::write(&object, good).unwrap();
    assert_eq!(consume(broker.address(), "t"), "0\n");
}

#[test]
fn settings_that_would_lose_records_are_refused() {
    let store = Store::new();
    let mut broker = store.broker();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &ALL_REMOTE);
    write_segments(&mut client, &[0..2, 2..4]);
    for (key, value, problem) in [
        (
            "remote.storage.enable",
            Some("false"),
            "remote.log.delete.on.disable",
        ),
        (
            "remote.storage.enable",
            None,
            "remote.log.delete.on.disable",
        ),
        ("cleanup.policy", Some("compact"), "compacted"),
        ("retention.ms", Some("0"), "local.retention.ms is above"),
        (
            "remote.copy.lag.ms",
            Some("2"),
            "remote.copy.lag.ms is above",
        ),
        ("remote.log.copy.disable", Some("true"), "must be -2"),
    ] {
        let refusal = client.try_set_config(2, "t", key, value).unwrap_err();
        assert!(refusal.contains(problem), "{refusal}");
    }
    broker.stop();
    for (key, value, problem) in [
        (
            "remote.log.storage.system.enable",
            "false",
            "the topic t is tiered",
        ),
        (
            "remote.log.storage.url",
            "s3://key:hunter2@bucket",
            "no credentials",
        ),
        (
            "remote.log.storage.url",
            "file:///no/such/directory",
            "/no/such/directory",
        ),
    ] {
        broker.set(key, value);
        super::quorum::assert_refused(&mut broker, problem);
        assert!(!broker.stderr().contains("hunter2"));
    }
    broker.set("remote.log.storage.system.enable", true);
    broker.set("remote.log.storage.url", store.url());
    broker.start_again();

    let mut client = broker.client();
    client.set_topic_config("t", "local.retention.ms", None);
    client.append("t", 0, batch(&["4"]));
    client.set_topic_config("t", "remote.log.delete.on.disable", Some("true"));
    client.set_topic_config("t", "remote.storage.enable", Some("false"));
    assert_eq!(client.read_values("t", 0), ["4"]);
    wait_until("the objects to go", || store.files(".log").is_empty());
    (ALL_REMOTE.iter()).for_each(|(key, value)| client.set_topic_config("t", key, Some(value)));
    wait_until_remote(&mut client);
    assert_eq!(consume(broker.address(), "t"), "4\n");
}

#[test]
fn a_new_replica_copies_only_the_local_log_and_knows_the_producers() {
    let store = Store::new();
    let mut cluster = store.with_settings(|it| Cluster::start_with(1, it));
    cluster.add_broker();
    cluster.create_topic_on("t", &[&[1]], &ALL_REMOTE);
    let mut client = cluster.client(1);
    let batches = Vec::from_iter((0..3).map(|it| numbered(&it.to_string(), it)));
    (batches.iter()).for_each(|it| _ = client.append("t", 0, it.clone()));
    wait_until_remote(&mut client);
    assert_eq!(reassign(&cluster, Some(&[2])), None);
    cluster.wait_for_isr("t", 0, &[2]);
    assert!(cluster.stored(2, "t", 0).is_empty());
    cluster.restart(2);
    let mut client = cluster.leader_client("t", 0);
    assert_eq!(client.append("t", 0, batches[1].clone()), 1);
    assert_eq!(client.append("t", 0, numbered("3", 3)), 3);
    wait_until_remote(&mut client);
    assert_eq!(consume(cluster.bootstrap(), "t"), lines(0..4));
}

#[test]
fn a_topic_is_restored_from_the_store_alone_and_outlives_its_source() {
    let store = Store::new();
    let mut old = store.broker();
    old.client().create_topic_with("t", 2, &ALL_REMOTE);
    write_segments(&mut old.client(), &[0..3, 3..6]);
    old.restart();
    write_segments(&mut old.client(), &[6..8, 8..9]);
    assert_eq!(old.client().delete_records("t", 4), Ok(4));
    wait_until("the first segment to go", || {
        !store.files(".log")[0].ends_with("00000000000000000000.log")
    });
    let old_id = hayase::protocol::TopicId(old.client().topic_metadata("t").topic_id);
    old.kill();

    let cluster = store.with_settings(|it| Cluster::start_with(2, it));
    let shell = Shell(cluster.bootstrap());
    shell.fails("topic restore absent", 1, "no topic absent");
    shell.fails("topic restore t --from ../t", 1, "invalid");
    shell.ok("topic restore t -r 2");
    shell.fails("topic restore again --from t", 1, "several topics named t");
    assert_eq!(cluster.any_client().topic_metadata("t").partitions.len(), 2);
    assert_eq!(consume(cluster.bootstrap(), "t"), lines(4..9));
    assert_eq!(
        cluster.leader_client("t", 0).append("t", 0, batch(&["9"])),
        9
    );
    let leader = cluster.node(cluster.leader("t", 0));
    leader.wait_for_log("t-0 no longer needs the objects");
    fs::remove_dir_all(store.0.path().join(format!("t/{old_id}"))).unwrap();
    wait_until_remote(&mut leader.client());
    shell.ok("topic restore again --from t");
    assert_eq!(consume(cluster.bootstrap(), "again"), lines(4..10));
}

#[test]
fn lag_in_time_is_known_without_a_download() {
    let store = Store::new();
    let broker = store.broker();
    let (http, mut client) = (Http::of(&broker), broker.client());
    client.create_topic_with("t", 1, &ALL_REMOTE);
    write_segments(&mut client, &[0..1, 1..2, 2..3]);
    client.call(0, &FindCoordinatorRequest::default().with_key(text("g")));
    client.commit("g", "t", 0, 1);
    http.wait_for_age("hayase_group_lag_seconds", 1000);
    assert_eq!(
        http.scrape().sum("hayase_remote_downloaded_bytes_total"),
        Some(0.0)
    );
}
