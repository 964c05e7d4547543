//! Transactions across brokers, whose coordinator moves with the leader of its partition.

use hayase::metadata::TRANSACTIONS_TOPIC;
use hayase::protocol::ErrorCode::*;

use super::producer::*;
use crate::support::*;

const NEVER_MS: i32 = 900_000;

/// Three brokers, and the one that coordinates every transaction.
fn start(settings: &[(&str, &str)]) -> (Cluster, i32) {
    let common = [
        ("transaction.state.log.num.partitions", "1"),
        ("auto.leader.rebalance.enable", "false"),
    ];
    let cluster = Cluster::start_with(3, &[&common, settings].concat());
    find_coordinator(&mut cluster.any_client(), "p");
    cluster.wait_for_isr(TRANSACTIONS_TOPIC, 0, &[1, 2, 3]);
    let coordinator = cluster.leader(TRANSACTIONS_TOPIC, 0);
    (cluster, coordinator)
}

#[test]
fn a_new_coordinator_writes_the_markers_that_the_old_one_could_not() {
    let (mut cluster, first) = start(&[]);
    let lone = cluster.add_broker();
    let other = cluster.followers(TRANSACTIONS_TOPIC, 0)[0];
    cluster.create_topic_on(TOPIC, &[&[lone], &[other]], &[]);
    let mut coordinator = cluster.client(first);
    let mut producers = [(V1, "first"), (V2, "second")].map(|(protocol, name)| {
        let mut producer = Producer::start(&mut coordinator, name, protocol, NEVER_MS);
        for partition in [0, 1] {
            let leader = &mut cluster.leader_client(TOPIC, partition);
            producer.add(&mut coordinator, partition).unwrap();
            producer.produce(leader, partition, name).unwrap();
        }
        producer
    });
    cluster.kill(lone);
    for producer in &mut producers {
        producer.clone().end(&mut coordinator, true).unwrap();
        assert_eq!(producer.state(&mut coordinator), "PrepareCommit");
    }
    cluster.kill(first);
    let second = cluster.leader(TRANSACTIONS_TOPIC, 0);
    cluster.start_node(lone);
    for partition in [0, 1] {
        let leader = &mut cluster.leader_client(TOPIC, partition);
        assert_eq!(committed(leader, partition), ["first", "second"]);
    }
    // As if the first answer had been lost.
    for producer in &mut producers {
        assert_eq!(producer.end(&mut cluster.client(second), true), Ok(()));
    }
}

#[test]
fn an_open_transaction_goes_on_without_its_coordinator_which_can_no_longer_end_it() {
    let (mut cluster, first) = start(&[]);
    let others = cluster.followers(TRANSACTIONS_TOPIC, 0);
    cluster.create_topic_on(TOPIC, &[&others[..1], &others[1..]], &[]);
    let mut old = cluster.client(first);
    let mut producer = Producer::start(&mut old, "p", V2, NEVER_MS);
    assert_eq!(
        producer.end(&mut cluster.client(others[0]), false),
        Err(NotCoordinator)
    );
    let mut leaders = [0, 1].map(|partition| cluster.leader_client(TOPIC, partition));
    producer.produce(&mut leaders[0], 0, "before").unwrap();
    cluster.pause(first);
    producer.produce(&mut leaders[1], 1, "after").unwrap();
    cluster.resume(first);
    assert_eq!(producer.end(&mut old, false), Err(NotCoordinator));
    let mut new = cluster.leader_client(TRANSACTIONS_TOPIC, 0);
    producer.end(&mut new, true).unwrap();
    assert_eq!(committed(&mut leaders[0], 0), ["before"]);
    assert_eq!(committed(&mut leaders[1], 1), ["after"]);
}

#[test]
fn a_coordinator_that_hears_from_nobody_stops_answering() {
    let (mut cluster, coordinator) = start(&[]);
    let mut client = cluster.client(coordinator);
    let producer = Producer::start(&mut client, "p", V1, NEVER_MS);
    let others = cluster.followers(TRANSACTIONS_TOPIC, 0);
    others.iter().for_each(|&node| cluster.pause(node));
    wait_until("it doubts", || producer.state(&mut client).is_empty());
    assert_eq!(producer.clone().end(&mut client, true), Err(NotCoordinator));
    others.iter().for_each(|&node| cluster.resume(node));
    wait_until("there is a coordinator again", || {
        producer.state(&mut cluster.leader_client(TRANSACTIONS_TOPIC, 0)) == "Empty"
    });
}

#[test]
fn checks_and_markers_pass_when_parked_writes_hold_the_whole_budget() {
    let (cluster, coordinator) = start(&[
        ("queued.max.request.bytes", "1"),
        ("broker.session.timeout.ms", "60000"),
    ]);
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]], &[]);
    let run = |number: usize| {
        let (name, protocol) = (number.to_string(), [V1, V2][number % 2]);
        let mut coordinator = cluster.client(coordinator);
        let mut leaders = [1, 2, 3].map(|node| cluster.client(node));
        let mut producer = Producer::start(&mut coordinator, &name, protocol, NEVER_MS);
        for _ in 0..5 {
            for (partition, leader) in (0..).zip(&mut leaders) {
                producer.add(&mut coordinator, partition).unwrap();
                producer.produce(leader, partition, &name).unwrap();
            }
            producer.end(&mut coordinator, true).unwrap();
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|number| _ = scope.spawn(move || run(number))));
    for partition in 0..3 {
        let leader = &mut cluster.leader_client(TOPIC, partition);
        assert_eq!(committed(leader, partition).len(), 40);
    }
}
