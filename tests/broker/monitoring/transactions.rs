//! The metrics of transactions.

use super::*;
use crate::transactions::producer::{Producer, V2};

const ONE_PARTITION: (&str, &str) = ("transaction.state.log.num.partitions", "1");
const CHECK_INTERVAL: &str = "transaction.abort.timed.out.transaction.cleanup.interval.ms";
const HANGING: &str = "hayase_partitions_with_hanging_transactions";

#[test]
fn each_ending_is_counted_and_an_open_one_has_its_age() {
    let broker = Broker::start_with(&[HTTP, ONE_PARTITION, (CHECK_INTERVAL, "20")]);
    let (http, mut client) = (Http::of(&broker), broker.client());
    client.create_topic("t", 1);
    let mut producer = Producer::start(&mut client, "x", V2, 900_000);
    for commit in [true, true, true, false] {
        producer.write(&mut client, 0, "a");
        producer.end(&mut client, commit).unwrap();
    }
    // It may time out before its batch is written.
    _ = Producer::start(&mut client, "brief", V2, 1).produce(&mut client, 0, "b");
    http.wait_for_sum("hayase_transaction_aborts_total", 2.0);
    http.wait_for_sum("hayase_transactions_open", 0.0);
    let before_ms = now_ms();
    producer.write(&mut client, 0, "c");
    let after_ms = now_ms();
    wait_until("time to pass", || now_ms() > after_ms + 50);
    let metrics = http.scrape();
    let most = (now_ms() - before_ms) as f64 / 1e3 + 0.01;
    let age = metrics.sum("hayase_transaction_oldest_seconds").unwrap();
    assert!((0.04..=most).contains(&age), "{age}");
    for (series, expected) in [
        ("hayase_transaction_commits_total", 3.0),
        ("hayase_transaction_timeouts_total", 1.0),
        ("hayase_transactional_ids", 2.0),
        ("hayase_transactions_open", 1.0),
        (HANGING, 0.0),
    ] {
        assert_eq!(metrics.sum(series), Some(expected), "{series}");
    }
}

#[test]
fn one_that_its_coordinator_does_not_end_hangs() {
    let settings = [
        HTTP,
        ONE_PARTITION,
        (CHECK_INTERVAL, "900000"),
        ("transaction.max.timeout.ms", "50"),
    ];
    let broker = Broker::start_with(&settings);
    let (http, mut client) = (Http::of(&broker), broker.client());
    client.create_topic("t", 2);
    let mut producer = Producer::start(&mut client, "x", V2, 50);
    producer.write(&mut client, 0, "a");
    http.wait_for_sum(HANGING, 1.0);
    producer.end(&mut client, false).unwrap();
    http.wait_for_sum(HANGING, 0.0);
}
