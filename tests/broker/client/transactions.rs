//! The transactional producer: commits, aborts, fencing, offsets and broken connections.

use std::time::Duration;

use hayase::client::{
    Consumer, ConsumerConfig, ErrorKind, GroupConfig, GroupConsumer, GroupProtocol, IsolationLevel,
    OffsetReset, Position, ProducerRecord, TopicPartition, Transaction, TransactionalConfig,
    TransactionalProducer,
};

use super::group::{join, next};
use super::proxy::Proxy;
use super::{BRIEFLY, create, number_in, start, take, write_numbers};
use crate::support::{DEADLINE, wait_until};

fn connect(address: &str) -> TransactionalProducer {
    TransactionalProducer::connect(TransactionalConfig::new(address, "p")).unwrap()
}

/// Each number goes to the partition of `t` that is its parity.
fn begin_with(
    producer: &mut TransactionalProducer,
    numbers: std::ops::Range<i32>,
) -> Transaction<'_> {
    let transaction = producer.begin().unwrap();
    for number in numbers {
        let value = format!("{number:100}");
        let record = ProducerRecord::new().value(&value).partition(number % 2);
        transaction.send("t", record).unwrap();
    }
    transaction
}

/// Asserts that `read_committed` sees these numbers, and nothing else before a last transaction.
fn assert_committed(address: &str, expected: impl IntoIterator<Item = i32>) {
    begin_with(&mut connect(address), 9000..9002)
        .commit()
        .unwrap();
    let mut config = ConsumerConfig::new(address);
    config.isolation_level = IsolationLevel::ReadCommitted;
    let mut consumer = Consumer::connect(config).unwrap();
    (0..2).for_each(|partition| consumer.assign("t", partition, Position::Start).unwrap());
    let mut expected = Vec::from_iter(expected.into_iter().chain(9000..9002));
    let mut read = take(&mut consumer, expected.len(), number_in);
    expected.sort_by_key(|number| number % 2);
    read.sort_by_key(|number| number % 2);
    assert_eq!(read, expected);
}

#[test]
fn only_committed_transactions_are_read() {
    let (_broker, address) = start();
    create(&address, "t", 2);
    let mut producer = connect(&address);
    begin_with(&mut producer, 0..4).commit().unwrap();
    begin_with(&mut producer, 4..8).abort().unwrap();
    begin_with(&mut producer, 0..0).commit().unwrap();
    drop(begin_with(&mut producer, 8..12));
    begin_with(&mut producer, 12..13).commit().unwrap();
    assert_committed(&address, [0, 1, 2, 3, 12]);
}

#[test]
fn a_failed_record_fails_its_transaction_and_not_the_next() {
    let (_broker, address) = start();
    create(&address, "t", 2);
    let mut producer = connect(&address);
    let large = vec![0; 2 << 20];
    for (number, record, kind) in [
        (0, ProducerRecord::new().value(&large), ErrorKind::Broker),
        (
            10,
            ProducerRecord::new().partition(7),
            ErrorKind::UnknownPartition,
        ),
    ] {
        let transaction = begin_with(&mut producer, number..number + 4);
        let _ = transaction.send("t", record);
        let error = transaction.commit().unwrap_err();
        assert_eq!(
            (error.kind(), error.outcome_unknown()),
            (kind, false),
            "{error}"
        );
        begin_with(&mut producer, number + 4..number + 6)
            .commit()
            .unwrap();
    }
    assert_committed(&address, [4, 5, 14, 15]);
}

#[test]
fn a_fenced_producer_stops_and_does_not_fence_its_successor() {
    for has_written in [false, true] {
        let (_broker, address) = start();
        create(&address, "t", 2);
        let mut old = connect(&address);
        let transaction = old.begin().unwrap();
        let write = || {
            transaction
                .send("t", ProducerRecord::new().value("1"))
                .unwrap()
                .wait()
        };
        if has_written {
            write().unwrap();
        }
        let mut new = connect(&address);
        assert!(has_written || write().is_err());
        assert!(!transaction.commit().unwrap_err().outcome_unknown());
        assert!(old.begin().is_err());
        begin_with(&mut new, 2..4).commit().unwrap();
        assert_committed(&address, 2..4);
    }
}

#[test]
fn transactions_stay_whole_across_cut_connections() {
    let (proxy, broker) = Proxy::with_broker(true);
    let address = broker.address().to_string();
    broker.client().create_topic("t", 2);
    let mut producer = connect(&address);
    let mut committed = Vec::new();
    for first in (0..400).step_by(4) {
        let transaction = begin_with(&mut producer, first..first + 4);
        if first % 12 == 0 {
            transaction.abort().unwrap();
        } else {
            transaction.commit().unwrap();
            committed.extend(first..first + 4);
        }
    }
    assert!(proxy.cuts() > 2);
    proxy.stop_cutting();
    assert_committed(&address, committed);
}

#[test]
fn offsets_are_committed_with_the_transaction_and_only_for_a_member() {
    for protocol in [GroupProtocol::Classic, GroupProtocol::Consumer] {
        let (_broker, address) = start();
        create(&address, "t", 2);
        let mut admin = create(&address, "in", 1);
        write_numbers(&address, "in", 1, 0..10);
        let mut config = GroupConfig::new(address.as_str(), "g");
        (config.consumer.reset, config.protocol) = (OffsetReset::Earliest, protocol);
        (config.auto_commit, config.max_poll_interval) = (None, Duration::from_secs(3));
        let mut member = GroupConsumer::connect(config).unwrap();
        member.subscribe(["in"]).unwrap();
        let mut producer = connect(&address);
        let mut copy_next = |member: &mut GroupConsumer, commits: bool| {
            let number = number_in(&member.poll(DEADLINE).unwrap().unwrap());
            let transaction = begin_with(&mut producer, number..number + 1);
            transaction.send_positions(member).unwrap();
            if commits {
                transaction.commit()
            } else {
                transaction.abort()
            }
            .unwrap();
        };
        copy_next(&mut member, true);
        copy_next(&mut member, false);
        let input = TopicPartition::new("in", 0);
        let mut has = |group, offset| {
            wait_until("the offset is committed", || {
                admin.committed_offsets(group).unwrap() == [(input.clone(), offset)]
            });
        };
        has("g", 1);

        wait_until("the idle member leaves", || member.generation().is_none());
        wait_until("it is refused", || {
            producer
                .begin()
                .unwrap()
                .send_positions(&mut member)
                .is_err()
        });
        let transaction = begin_with(&mut producer, 5..6);
        assert!(transaction.send_positions(&mut member).is_err() && transaction.commit().is_err());

        let transaction = producer.begin().unwrap();
        transaction
            .send_offsets("other", &[(input.clone(), 7)])
            .unwrap();
        transaction.commit().unwrap();
        has("other", 7);
        has("g", 1);
        assert_committed(&address, [0]);
    }
}

#[test]
fn a_rebalance_inside_a_transaction_fails_it_and_a_rewind_repeats_its_records() {
    for protocol in [GroupProtocol::Classic, GroupProtocol::Consumer] {
        let (_broker, address) = start();
        create(&address, "t", 2);
        create(&address, "in", 1);
        write_numbers(&address, "in", 1, 0..3);
        let mut member = join(&address, |it| {
            (it.auto_commit, it.protocol) = (None, protocol)
        });
        member.subscribe(["in"]).unwrap();
        let mut producer = connect(&address);
        assert_eq!(next(&mut member), 0);
        let transaction = begin_with(&mut producer, 0..1);
        member.subscribe(["other"]).unwrap();
        wait_until("it is stable without the partition", || {
            member.poll(BRIEFLY).is_ok()
                && member.assignment().is_empty()
                && member.generation().is_some()
        });
        assert!(transaction.send_positions(&mut member).is_err() && transaction.commit().is_err());

        member.subscribe(["in"]).unwrap();
        for (number, commits) in [(0, true), (1, false), (1, true)] {
            member.rewind();
            assert_eq!(next(&mut member), number);
            let transaction = begin_with(&mut producer, number..number + 1);
            transaction.send_positions(&mut member).unwrap();
            commits.then(|| transaction.commit().unwrap());
        }
        assert_committed(&address, 0..2);
    }
}

#[test]
fn settings_that_would_break_atomicity_are_refused() {
    let (_broker, address) = start();
    let refusal = |adjust: fn(&mut TransactionalConfig)| {
        let mut config = TransactionalConfig::new(address.as_str(), "p");
        adjust(&mut config);
        TransactionalProducer::connect(config)
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(|it| it.producer.idempotent = false).contains("idempotent"));
    assert!(refusal(|it| it.transactional_id.clear()).contains("transactional_id"));
    assert!(refusal(|it| it.transaction_timeout *= 100).contains("invalid transaction timeout"));

    let mut automatic = GroupConsumer::connect(GroupConfig::new(address.as_str(), "g")).unwrap();
    automatic.poll(BRIEFLY).unwrap();
    let error = connect(&address)
        .begin()
        .unwrap()
        .send_positions(&mut automatic)
        .unwrap_err();
    assert!(error.to_string().contains("auto_commit"));
}
