//! `hayase::client` and the subcommands that are built on it.

mod administration;
mod command_line;
mod consumer;
mod damage;
mod examples;
mod group;
mod jumps;
mod mock;
mod producer;
mod profiles;
pub mod proxy;
mod ranges;
mod rebalances;
mod retries;
mod security;
mod share;
mod transactions;

use std::time::{Duration, Instant};

use hayase::client::{
    Admin, Consumer, ConsumerConfig, NewTopic, Position, Producer, ProducerConfig, ProducerRecord,
    Record,
};

use crate::support::{Broker, DEADLINE};

const BRIEFLY: Duration = Duration::from_millis(10);

/// A broker whose groups form at once and accept short sessions, and its address.
fn start() -> (Broker, String) {
    let broker = Broker::start_with(&[
        ("group.initial.rebalance.delay.ms", "0"),
        ("group.min.session.timeout.ms", "100"),
        ("group.consumer.min.heartbeat.interval.ms", "50"),
        ("group.consumer.heartbeat.interval.ms", "50"),
        ("offsets.topic.num.partitions", "2"),
        ("transaction.state.log.num.partitions", "2"),
    ]);
    let address = broker.address().to_string();
    (broker, address)
}

fn create(address: &str, topic: &str, partitions: i32) -> Admin {
    let mut admin = Admin::connect(address).unwrap();
    admin
        .create_topic(&NewTopic::new(topic).partitions(partitions))
        .unwrap();
    admin
}

/// Writes the numbers as text, each to the partition of its remainder.
fn write_numbers(address: &str, topic: &str, partitions: i32, numbers: std::ops::Range<i32>) {
    let producer = Producer::connect(ProducerConfig::new(address)).unwrap();
    for number in numbers {
        let value = number.to_string();
        producer
            .send(
                topic,
                ProducerRecord::new()
                    .value(&value)
                    .partition(number % partitions),
            )
            .unwrap();
    }
    producer.flush().unwrap();
}

fn number_in(record: &Record<'_>) -> i32 {
    str::from_utf8(record.value().unwrap())
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

fn reader(address: &str, topic: &str, partitions: i32) -> Consumer {
    let mut consumer = Consumer::connect(ConsumerConfig::new(address)).unwrap();
    for partition in 0..partitions {
        consumer.assign(topic, partition, Position::Start).unwrap();
    }
    consumer
}

/// What `pick` makes of the next `count` records.
fn take<T>(consumer: &mut Consumer, count: usize, pick: impl Fn(&Record<'_>) -> T) -> Vec<T> {
    let started = Instant::now();
    let mut next = || {
        pick(
            &consumer
                .poll(DEADLINE.saturating_sub(started.elapsed()))
                .unwrap()
                .expect("a record"),
        )
    };
    (0..count).map(|_| next()).collect()
}
