//! Transactions, one-sided runs, other writers, uneven load, and OpenMessaging's driver files.

use hayase::client::{Admin, Position, TopicPartition};

use super::proxy::{Fault, Proxy};
use super::{Bench, TINY, UNTIL_STOPPED, await_records, passing};
use crate::support::*;

const QUICK_COORDINATORS: &str = "--broker-config offsets.topic.num.partitions=2 \
    --broker-config transaction.state.log.num.partitions=2 \
    --broker-config group.consumer.min.heartbeat.interval.ms=100 \
    --broker-config group.consumer.heartbeat.interval.ms=100";
const TRANSACTIONS: &str = "transactions --producers 2 --transaction-records 7 --abort-share 0.5 \
    --max-bytes 10000 --warmup 0s --duration 60s";

#[test]
fn every_record_is_checked_in_each_shape_of_load() {
    for options in [
        "--consume group --group-protocol consumer --consumers 2",
        "--keys 1k --key-skew 0.8",
        "--record-size 3x512+1x2560 --codec lz4",
        "--burst-period 100ms --burst-length 10ms",
        "--transaction-records 30",
    ] {
        let run = passing(&format!("{TINY} {options} {QUICK_COORDINATORS}"));
        assert_eq!(
            ["/records_acked", "/records_consumed"].map(|it| run.count(it)),
            [100; 2],
            "{options}"
        );
    }
}

#[test]
fn aborted_records_are_written_and_neither_counted_nor_read() {
    let broker = Broker::start_with(&[("transaction.state.log.num.partitions", "2")]);
    let address = broker.address();
    let run = passing(&format!("{TRANSACTIONS} -b {address} --topic t --keep"));
    assert_eq!(
        ["/records_acked", "/records_consumed", "/aborted"].map(|it| run.count(it)),
        [100, 100, 0]
    );
    let uncommitted = passing(&format!("-b {address} --topic t --producers 0"));
    assert!(uncommitted.count("/records_consumed") >= 180);
}

#[test]
fn open_transactions_do_not_wait_for_the_readers_that_they_hold_back() {
    let load = "--producers 4 --transaction-records 500 --request-size 1KiB --batch-size 1KiB --max-lag 100";
    let run = passing(&format!(
        "transactions {load} --max-bytes 1MB --warmup 0s --duration 5m {QUICK_COORDINATORS}"
    ));
    assert_eq!(run.count("/records_consumed"), 10_000);
}

#[test]
fn a_broker_that_ignores_read_committed_fails_the_run() {
    let proxy = Proxy::start(Fault::ReadUncommitted);
    let run = Bench::start(&format!("{TRANSACTIONS} -b {}", proxy.address)).finish();
    run.assert_failed_with("aborted but read");
    assert!(run.count("/aborted") >= 70 && run.faults() == [0; 4]);
}

#[test]
fn one_run_writes_and_another_reads() {
    let broker = Broker::start();
    let target = format!("-b {} --topic t", broker.address());
    Bench::start(&format!("{target} --producers 0"))
        .finish()
        .assert_failed_with("unknown topic");
    passing(&format!("{TINY} {target} --consumers 0 --keep"));
    let read = passing(&format!(
        "{target} --producers 0 --fan-out 2 --duration 60s"
    ));
    assert_eq!(
        (read.count("/records_consumed"), read.faults()),
        (200, [0; 4])
    );
    let per_sec = |name: &str| read.json[name].as_f64().unwrap();
    let mean_bytes =
        per_sec("consumed_mib_per_sec") * 1048576.0 / per_sec("consumed_records_per_sec");
    assert_eq!(mean_bytes.round(), 1024.0);
}

#[test]
fn a_reader_that_follows_a_writer_stops_at_its_limit_of_bytes() {
    let broker = Broker::start();
    let writer = Bench::under_way(&broker);
    let target = format!("-b {} --topic t --producers 0", broker.address());
    let read = passing(&format!(
        "{target} --read-from end --warmup 0s --duration 5m --max-bytes 20KiB"
    ));
    let unread = writer.interrupt().count("/records_acked") - read.count("/records_consumed");
    assert!(read.count("/records_consumed") >= 20 && unread >= 50);
    assert!(read.json["measured_secs"].as_f64().unwrap() < 300.0);
}

#[test]
fn two_generators_share_a_topic_and_count_each_others_records_as_foreign() {
    let broker = Broker::start();
    let target = format!("-b {}", broker.address());
    let first = Bench::start(&format!("{UNTIL_STOPPED} {target}"));
    let mut admin = Admin::connect(broker.address().to_string()).unwrap();
    let partition = [TopicPartition::new("t", 0)];
    wait_until("the first writes", || {
        admin
            .offsets(&partition, Position::End)
            .is_ok_and(|it| it[0] > 0)
    });
    for acks in ["all", "0"] {
        let second = passing(&format!("{TINY} {target} --topic t --acks {acks}"));
        assert_eq!(
            (second.count("/records_consumed"), second.faults()),
            (100, [0; 4])
        );
    }
    await_records(&broker, 10);
    let first = first.interrupt();
    assert_eq!((first.count("/foreign"), first.faults()), (200, [0; 4]));
    assert!(first.stdout.contains("kept t, which others write to") && admin.topic("t").is_ok());
}

#[test]
fn a_driver_file_names_the_broker_and_sets_up_clients_and_topics() {
    let (broker, dir) = (Broker::start(), tempfile::tempdir().unwrap());
    let file = dir.path().join("driver.yaml");
    let text = format!(
        "name: mine\ndriverClass: org.example.KafkaBenchmarkDriver\nreplicationFactor: 1\n\
         topicConfig: |\n  segment.ms=123456\ncommonConfig: |\n  bootstrap.servers={}\n\
         producerConfig: |\n  acks=1\n  compression.type=zstd\n",
        broker.address()
    );
    std::fs::write(&file, text).unwrap();
    let run = passing(&format!("{TINY} --driver {} --codec lz4", file.display()));
    let texts = [
        "/label",
        "/settings/acks",
        "/settings/codec",
        "/settings/topic_config/segment.ms",
    ];
    assert_eq!(
        texts.map(|it| run.json.pointer(it).unwrap()),
        ["mine", "1", "lz4", "123456"]
    );
    Bench::start(&file.display().to_string())
        .finish()
        .assert_failed_with("give it as --driver");
}
