//! Whole transactions on one broker, in both protocols.

use hayase::metadata::TRANSACTIONS_TOPIC;
use hayase::protocol::ErrorCode::*;

use super::producer::*;
use crate::support::*;

const NEVER_MS: i32 = 900_000;

fn start(settings: &[(&str, &str)]) -> (Broker, Client) {
    let common = [
        ("transaction.state.log.num.partitions", "2"),
        (
            "transaction.abort.timed.out.transaction.cleanup.interval.ms",
            "20",
        ),
    ];
    let broker = Broker::start_with(&[&common, settings].concat());
    let mut client = broker.client();
    client.create_topic(TOPIC, 4);
    (broker, client)
}

#[test]
fn transactions_back_to_back_are_each_shown_whole_or_not_at_all() {
    for protocol in [V1, V2] {
        let (_broker, mut client) = start(&[]);
        let mut producer = Producer::start(&mut client, "p", protocol, NEVER_MS);
        for number in 0..30 {
            (0..2)
                .for_each(|partition| producer.write(&mut client, partition, &number.to_string()));
            producer.end(&mut client, number % 3 != 0).unwrap();
        }
        assert_eq!(producer.epoch, if protocol == V1 { 0 } else { 30 });
        let expected = (0..30).filter(|it| it % 3 != 0).map(|it| it.to_string());
        let expected: Vec<_> = expected.collect();
        assert_eq!(committed(&mut client, 0), expected);
        assert_eq!(committed(&mut client, 1), expected);
    }
}

#[test]
fn late_requests_hang_nothing_in_the_first_protocol() {
    let (_broker, mut client) = start(&[]);
    let mut producer = Producer::start(&mut client, "p", V1, NEVER_MS);
    producer.write(&mut client, 0, "aborted");
    producer.add(&mut client, 1).unwrap();
    producer.end(&mut client, false).unwrap();
    let mut late = producer.clone();
    producer.write(&mut client, 2, "cut short");
    for partition in [0, 1] {
        let produced = late.produce(&mut client, partition, "late");
        assert_eq!(produced, Err(InvalidTxnState));
    }
    // Nothing tells this from an abort of the second transaction. Its producer is not deceived.
    late.end(&mut client, false).unwrap();
    assert_eq!(committed(&mut client, 2), [""; 0]);
    assert_eq!(
        producer.produce(&mut client, 2, "rest"),
        Err(InvalidTxnState)
    );
    assert_eq!(producer.end(&mut client, true), Err(InvalidTxnState));
    (0..3).for_each(|partition| assert_eq!(committed(&mut client, partition), [""; 0]));
}

#[test]
fn late_requests_neither_begin_nor_enter_a_transaction_in_the_second_protocol() {
    let (_broker, mut client) = start(&[]);
    let mut producer = Producer::start(&mut client, "p", V2, NEVER_MS);
    producer.write(&mut client, 0, "aborted");
    let mut late = producer.clone();
    producer.end(&mut client, false).unwrap();
    assert_eq!(committed(&mut client, 0), [""; 0]);
    for value in ["first", "second"] {
        // Only partition 0 has heard of the new epoch at first.
        for partition in [0, 1] {
            let produced = late.produce(&mut client, partition, "late");
            assert_eq!(produced, Err(InvalidProducerEpoch));
        }
        producer.write(&mut client, 1, value);
        assert_eq!(late.end(&mut client, false), Err(ProducerFenced));
    }
    producer.end(&mut client, true).unwrap();
    assert_eq!(committed(&mut client, 0), [""; 0]);
    assert_eq!(committed(&mut client, 1), ["first", "second"]);
}

#[test]
fn a_second_instance_aborts_and_fences_the_first() {
    let (_broker, mut client) = start(&[]);
    for (partition, protocol) in [(0, V1), (1, V2)] {
        let mut old = Producer::start(&mut client, "p", protocol, NEVER_MS);
        old.write(&mut client, partition, "old");
        let mut new = Producer::start(&mut client, "p", protocol, NEVER_MS);
        assert_eq!((new.id, new.epoch), (old.id, old.epoch + 2));
        let produced = old.produce(&mut client, partition, "zombie");
        assert_eq!(produced, Err(InvalidProducerEpoch));
        new.write(&mut client, partition, "new");
        assert_eq!(old.end(&mut client, false), Err(ProducerFenced));
        new.end(&mut client, true).unwrap();
        assert_eq!(committed(&mut client, partition), ["new"]);
    }
}

#[test]
fn a_restart_keeps_one_transaction_open_and_lets_another_time_out() {
    for protocol in [V1, V2] {
        let checks = "transaction.abort.timed.out.transaction.cleanup.interval.ms";
        let (mut broker, mut client) = start(&[(checks, "900000")]);
        let mut hasty = Producer::start(&mut client, "hasty", protocol, 1);
        let mut steady = Producer::start(&mut client, "steady", protocol, NEVER_MS);
        hasty.write(&mut client, 0, "timed out");
        steady.write(&mut client, 0, "before");
        broker.set(checks, 20);
        broker.kill_and_restart();
        client = broker.client();
        steady.write(&mut client, 0, "after");
        steady.end(&mut client, true).unwrap();
        assert_eq!(committed(&mut client, 0), ["before", "after"]);
        let produced = hasty.produce(&mut client, 0, "late");
        assert_eq!(produced, Err(InvalidProducerEpoch));
        assert_eq!(hasty.end(&mut client, true), Err(ProducerFenced));
        if protocol == V2 {
            assert_eq!(hasty.end(&mut client, false), Ok(()));
            assert_eq!(hasty.epoch, 1);
        }
    }
}

#[test]
fn an_idle_id_is_forgotten() {
    let (_broker, mut client) = start(&[
        ("transactional.id.expiration.ms", "1"),
        (
            "transaction.remove.expired.transaction.cleanup.interval.ms",
            "20",
        ),
    ]);
    let idle = Producer::start(&mut client, "p", V1, NEVER_MS);
    wait_until("the id expires", || idle.state(&mut client).is_empty());
    assert_eq!(idle.add(&mut client, 0), Err(InvalidProducerIdMapping));
    assert_ne!(Producer::start(&mut client, "p", V1, 1).id, idle.id);
}

#[test]
fn a_transaction_outlives_one_of_its_topics() {
    let (_broker, mut client) = start(&[]);
    let mut producer = Producer::start(&mut client, "p", V2, NEVER_MS);
    producer.write(&mut client, 3, "gone");
    let request = message!(kafka_protocol::messages::DeleteTopicsRequest;
        topic_names: vec![topic_name(TOPIC)]);
    assert_eq!(client.call(5, &request).responses[0].error_code, 0);
    producer.end(&mut client, true).unwrap();
    wait_until("it ends", || {
        producer.state(&mut client) == "CompleteCommit"
    });
}

#[test]
fn clients_cannot_change_the_coordinators_topic() {
    let (_broker, mut client) = start(&[]);
    find_coordinator(&mut client, "p");
    let topic = client.topic_metadata(TRANSACTIONS_TOPIC);
    assert_eq!((topic.is_internal, topic.partitions.len()), (true, 2));
    let produced = client.produce(TRANSACTIONS_TOPIC, 0, keyed_batch(&[("k", None)]));
    assert_eq!(error_of(produced.error_code), Some(InvalidTopicException));
    let deleted = client.delete_records(TRANSACTIONS_TOPIC, 0);
    assert_eq!(deleted, Err(InvalidTopicException));
}
