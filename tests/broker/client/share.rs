//! The share consumer, the admin calls for share groups, and the subcommands that use them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hayase::client::AcknowledgeType::{Accept, Reject, Release};
use hayase::client::{
    AcquireMode, Admin, Compression, ErrorKind, ProducerRecord, RecordLock, ShareConfig,
    ShareConsumer, TopicPartition, TransactionalConfig, TransactionalProducer,
};
use serde_json::json;

use super::{BRIEFLY, create, number_in, write_numbers};
use crate::support::{Broker, Cluster, DEADLINE, Shell, wait_for, wait_until};

const INVALID_RECORD_STATE: i16 = 121;
const SETTINGS: [(&str, &str); 4] = [
    ("offsets.topic.num.partitions", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("share.coordinator.state.topic.num.partitions", "1"),
    ("group.share.min.record.lock.duration.ms", "1000"),
];

/// A topic, and a share group of the same name that starts at its start.
struct Queue {
    address: String,
    name: &'static str,
    admin: Admin,
}

fn start(name: &'static str, partitions: i32) -> (Broker, Queue) {
    let broker = Broker::start_with(&SETTINGS);
    let address = broker.address().to_string();
    create(&address, name, partitions);
    (broker, Queue::new(address, name))
}

impl Queue {
    fn new(address: String, name: &'static str) -> Self {
        let mut queue = Self {
            admin: Admin::connect(address.as_str()).unwrap(),
            address,
            name,
        };
        queue.set("share.auto.offset.reset", "earliest");
        queue
    }

    fn set(&mut self, key: &str, value: &str) {
        let change = [(key, Some(value))];
        self.admin.alter_group_config(self.name, &change).unwrap();
        wait_until("the setting", || {
            let settings = self.admin.group_config(self.name).unwrap();
            let mut own = settings.iter().filter(|it| it.overridden);
            own.any(|it| it.name == key && it.value.as_deref() == Some(value))
        });
    }

    fn join_with(&self, configure: impl FnOnce(&mut ShareConfig)) -> ShareConsumer {
        let mut config = ShareConfig::new(self.address.as_str(), self.name);
        config.fetch_max_wait = BRIEFLY;
        configure(&mut config);
        let mut worker = ShareConsumer::connect(config).unwrap();
        worker.subscribe([self.name]).unwrap();
        worker
    }

    fn join(&self) -> ShareConsumer {
        self.join_with(|_| {})
    }

    fn await_lag(&mut self, expected: i64) {
        wait_until("the lag", || {
            let offsets = self.admin.share_offsets(self.name).unwrap();
            offsets.iter().map(|it| it.lag).sum::<Option<i64>>() == Some(expected)
        });
    }
}

/// The next record's number, its delivery count and its lock.
fn next(worker: &mut ShareConsumer) -> (i32, i16, RecordLock) {
    let record = worker.poll(DEADLINE).unwrap().expect("a record");
    (
        number_in(&record),
        record.delivery_count(),
        record.into_lock(),
    )
}

/// Accepts `count` records, and returns their numbers and delivery counts in order.
fn accept(worker: &mut ShareConsumer, count: usize) -> Vec<(i32, i16)> {
    let mut taken = Vec::new();
    for _ in 0..count {
        let (number, delivery_count, lock) = next(worker);
        worker.acknowledge(lock, Accept);
        taken.push((number, delivery_count));
    }
    taken.sort_unstable();
    taken
}

#[test]
fn only_a_released_record_comes_again_and_only_up_to_the_limit() {
    let (_broker, mut queue) = start("kinds", 1);
    queue.set("share.delivery.count.limit", "2");
    write_numbers(&queue.address, queue.name, 1, 0..3);
    let mut worker = queue.join();
    let [first, second, third] = [(); 3].map(|()| next(&mut worker).2);
    worker.acknowledge(third, Reject);
    worker.acknowledge(first, Accept);
    worker.acknowledge(second, Release);
    // They ride on this fetch.
    let (number, delivery_count, lock) = next(&mut worker);
    assert_eq!((number, delivery_count), (1, 2));
    worker.acknowledge(lock, Release);
    worker.commit().unwrap();
    write_numbers(&queue.address, queue.name, 1, 3..4);
    assert_eq!(accept(&mut worker, 1), [(3, 1)]);
    worker.close().unwrap();
    queue.await_lag(0);
}

#[test]
fn workers_divide_one_batch_and_a_close_releases_what_was_not_acknowledged() {
    let (_broker, queue) = start("divided", 1);
    Shell(queue.address.clone()).run("produce divided -z lz4 --linger 1s", b"0\n1\n2\n3\n4\n", 0);
    let limited = |config: &mut ShareConfig| {
        (config.acquire_mode, config.max_records) = (AcquireMode::RecordLimit, 2);
    };
    let (mut first, mut second) = (queue.join_with(limited), queue.join_with(limited));
    assert_eq!(accept(&mut first, 1), [(0, 1)]);
    assert_eq!(accept(&mut second, 3), [(2, 1), (3, 1), (4, 1)]);
    assert_eq!(first.assignment(), [TopicPartition::new(queue.name, 0)]);
    first.close().unwrap();
    assert_eq!(accept(&mut second, 1), [(1, 2)]);
}

#[test]
fn markers_are_acknowledged_as_gaps() {
    let (_broker, mut queue) = start("markers", 1);
    let mut config = TransactionalConfig::new(queue.address.as_str(), "p");
    config.producer.compression = Compression::Zstd;
    let mut producer = TransactionalProducer::connect(config).unwrap();
    for number in ["0", "1"] {
        let transaction = producer.begin().unwrap();
        let record = ProducerRecord::new().value(number);
        transaction.send(queue.name, record).unwrap();
        transaction.commit().unwrap();
    }
    let mut worker = queue.join();
    assert_eq!(accept(&mut worker, 2), [(0, 1), (1, 1)]);
    wait_until("the markers to be finished", || {
        assert!(worker.poll(BRIEFLY).unwrap().is_none());
        queue.admin.share_offsets(queue.name).unwrap()[0].lag == Some(0)
    });
}

#[test]
fn a_renewed_lock_outlasts_one_that_expires() {
    let (_broker, mut queue) = start("renewed", 1);
    queue.set("share.record.lock.duration.ms", "2000");
    Shell(queue.address.clone()).run("produce renewed --linger 1s", b"0\n1\n", 0);
    let mut worker = queue.join();
    let [mut renewed, expired] = [(); 2].map(|()| next(&mut worker).2);
    let (acquired_at, duration) = (Instant::now(), Duration::from_secs(2));
    assert_eq!(worker.lock_duration(), Some(duration));
    let again = wait_for("the other lock to expire", || {
        worker.renew([&mut renewed]).unwrap();
        let record = worker.poll(BRIEFLY).unwrap()?;
        assert_eq!((number_in(&record), record.delivery_count()), (1, 2));
        Some(record.into_lock())
    });
    wait_until("its time to be up here too", || {
        acquired_at.elapsed() > duration
    });
    for lock in [renewed, expired, again] {
        worker.acknowledge(lock, Accept);
    }
    assert_eq!(
        worker.commit().unwrap_err().code(),
        Some(INVALID_RECORD_STATE)
    );
    assert_eq!(worker.take_failure().unwrap().offsets, 1..=1);
    assert!(worker.take_failure().is_none());
    queue.await_lag(0);
}

#[test]
fn a_refused_renewal_does_not_fail_other_acknowledgements() {
    let (_broker, mut queue) = start("unrenewed", 1);
    queue.set("share.renew.acknowledge.enable", "false");
    write_numbers(&queue.address, queue.name, 1, 0..2);
    let mut worker = queue.join();
    let [first, mut second] = [(); 2].map(|()| next(&mut worker).2);
    worker.acknowledge(first, Accept);
    let refusal = worker.renew([&mut second]).unwrap_err();
    assert_eq!(refusal.code(), Some(INVALID_RECORD_STATE), "{refusal}");
    worker.acknowledge(second, Accept);
    worker.commit().unwrap();
    queue.await_lag(0);
}

#[test]
fn a_worker_that_stops_polling_leaves_and_then_joins_again() {
    let (_broker, mut queue) = start("idle", 1);
    let mut worker = queue.join_with(|it| it.max_poll_interval = Duration::from_millis(500));
    for number in 0..2 {
        write_numbers(&queue.address, queue.name, 1, number..number + 1);
        assert_eq!(accept(&mut worker, 1), [(number, 1)]);
        worker.commit().unwrap();
        wait_until("the member to leave", || {
            queue.admin.group(queue.name).unwrap().members.is_empty()
        });
    }
}

#[test]
fn after_a_leader_is_killed_only_what_was_not_committed_comes_again() {
    let mut cluster = Cluster::start_with(3, &SETTINGS);
    cluster.create_topic("t", 1, &[]);
    let mut queue = Queue::new(cluster.bootstrap(), "t");
    let start = [(TopicPartition::new("t", 0), 0)];
    queue.admin.alter_share_offsets("t", &start).unwrap();
    write_numbers(&queue.address, "t", 1, 0..4);
    let mut worker = queue.join();
    assert_eq!(accept(&mut worker, 2), [(0, 1), (1, 1)]);
    worker.commit().unwrap();
    let (_, _, lost) = next(&mut worker);
    cluster.wait_for_whole_isrs();
    cluster.kill(cluster.leader("t", 0));
    worker.acknowledge(lost, Accept);
    let failure = worker.commit().unwrap_err();
    assert_eq!(failure.partition(), Some(&start[0].0));
    let again = accept(&mut worker, 2).into_iter().map(|(number, _)| number);
    assert_eq!(Vec::from_iter(again), [2, 3]);
    worker.close().unwrap();
}

#[test]
fn bad_settings_and_a_consumer_groups_id_are_errors() {
    let (_broker, mut queue) = start("taken", 1);
    let mut config = ShareConfig::new(queue.address.as_str(), "g");
    config.max_records = 0;
    let error = ShareConsumer::connect(config).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    let offsets = [(TopicPartition::new(queue.name, 0), 0)];
    queue.admin.commit_offsets(queue.name, &offsets).unwrap();
    let error = queue.join().poll(DEADLINE).unwrap_err();
    assert_eq!(error.code(), Some(69), "{error}");
    assert!(
        !queue
            .admin
            .share_groups()
            .unwrap()
            .contains(&"taken".to_owned())
    );
    let shell = Shell(queue.address);
    shell.fails(
        "group reset taken --share --to start",
        1,
        "not a share group",
    );
    shell.fails(
        "group alter taken -c share.isolation.level=x",
        1,
        "share.isolation.level",
    );
    shell.fails("consume taken --share", 2, "--group");
    shell.fails("consume taken --share -g g --from end", 2, "cannot be used");
}

#[test]
fn a_share_group_from_creation_to_deletion_on_the_command_line() {
    let (_broker, mut queue) = start("jobs", 2);
    let shell = Shell(queue.address.clone());
    write_numbers(&queue.address, queue.name, 2, 0..6);
    shell.ok("group alter jobs -c share.delivery.count.limit=2 --unset share.auto.offset.reset");
    shell.ok("group reset jobs --share --create -t jobs --to start --execute");
    assert!(
        queue
            .admin
            .share_groups()
            .unwrap()
            .contains(&"jobs".to_owned())
    );
    let listed = json!({ "id": "jobs", "state": "Empty", "members": 0, "type": "share", "protocol": "share", "lag": 6, "known_lag": 6 });
    assert!(
        shell
            .json("group list")
            .as_array()
            .unwrap()
            .contains(&listed)
    );

    // A record that cannot be printed is not accepted.
    let full = std::fs::File::create("/dev/full").unwrap();
    let mut unprinted = shell.command("consume jobs -g jobs --share -n 1");
    assert_eq!(
        unprinted.stdout(full).output().unwrap().status.code(),
        Some(1)
    );
    queue.await_lag(6);
    let mut printed = shell.ok("consume jobs -g jobs --share -n 2");
    queue.await_lag(4);
    printed += &shell.ok("consume jobs -g jobs --share -n 4");
    let all = BTreeSet::from(["0", "1", "2", "3", "4", "5"]);
    assert_eq!(BTreeSet::from_iter(printed.lines()), all);

    shell.ok("group reset jobs --to 2 --execute");
    let mut worker = queue.join();
    let _held = next(&mut worker);
    let described = shell.json("group describe jobs");
    let expected = json!({
        "topic": "jobs", "partition": 1, "share_start_offset": 2, "end_offset": 3, "lag": 1,
        "members": [described["members"][0]["id"]],
    });
    assert_eq!(
        (&described["partitions"][1], &described["lag"]),
        (&expected, &json!(2))
    );
    assert!(
        shell
            .ok("group describe jobs")
            .starts_with("Share group jobs: Stable")
    );
    shell.fails("group reset jobs --to start --execute", 1, "active member");
    shell.fails("group delete jobs", 1, "non empty group");
    worker.close().unwrap();
    queue.admin.delete_share_offsets("jobs", "jobs").unwrap();
    assert_eq!(queue.admin.share_offsets("jobs").unwrap(), []);
    shell.ok("group delete jobs");
    shell.fails("group describe jobs", 1, "not found");
}
