//! Runs the programs of `examples/`, all but their `main`.
#![allow(dead_code)]

#[path = "../../../examples/consumer.rs"]
mod consumer;
#[path = "../../../examples/groups.rs"]
mod groups;
#[path = "../../../examples/partitioner.rs"]
mod partitioner;
#[path = "../../../examples/producer.rs"]
mod producer;
#[path = "../../../examples/transactions.rs"]
mod transactions;

use hayase::client::{Error, partition_for_key};

fn assert_reports(run: fn(&str) -> Result<Vec<String>, Error>, expected: [&str; 3]) {
    let (_broker, address) = super::start();
    assert_eq!(run(&address).unwrap(), expected);
}

#[test]
fn the_producer() {
    let expected = [
        "tea: partition 0, offset 0",
        "rice: partition 0, offset 1",
        "miso: partition 0, offset 2",
    ];
    assert_reports(producer::run, expected);
}

#[test]
fn the_partitioner() {
    let routine = format!(
        "routine/backup: partition {}",
        1 + partition_for_key(b"routine/backup", 3)
    );
    assert_reports(
        partitioner::run,
        [
            "urgent/disk: partition 0",
            &routine,
            "urgent/power: partition 0",
        ],
    );
}

#[test]
fn the_consumer() {
    assert_reports(
        consumer::run,
        [
            "Start: 18.5 18.9 19.4 20.1",
            "Offset(3): 20.1",
            "Time(1700000001500): 19.4 20.1",
        ],
    );
}

#[test]
fn the_transactions() {
    let expected = [
        "tea, at attempt 1",
        "rice, at attempt 3",
        "miso, at attempt 4",
    ];
    assert_reports(transactions::run, expected);
}

#[test]
fn the_groups() {
    let expected = [
        "billing, first member: 50 records from 2 partitions",
        "billing, second member: 50 records from 2 partitions",
        "audit: 100 records from 4 partitions",
    ];
    assert_reports(groups::run, expected);
}
