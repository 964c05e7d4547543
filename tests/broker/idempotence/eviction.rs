//! At `max.producer.ids.per.partition` the longest idle producer is forgotten.

use kafka_protocol::messages::DescribeProducersRequest;
use kafka_protocol::messages::describe_producers_request::TopicRequest;

use super::*;

const LIMIT: &str = "max.producer.ids.per.partition";

fn producers(replica: &mut Client) -> Vec<i64> {
    let topic = message!(TopicRequest; name: topic_name("t"), partition_indexes: vec![0]);
    let described = replica.call(0, &message!(DescribeProducersRequest; topics: vec![topic]));
    let producers = described.topics[0].partitions[0].active_producers.iter();
    producers.map(|it| it.producer_id.0).collect()
}

#[test]
fn every_replica_forgets_the_same_producers_also_after_a_restart() {
    let mut cluster = Cluster::start_with(3, &[(LIMIT, "3")]);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    cluster.wait_for_whole_isrs();
    let mut client = cluster.client(1);
    let steps = [(9, 0), (8, 0), (7, 0), (9, 1), (6, 0), (5, 0)];
    let batches = steps.map(|(id, sequence)| numbered(&batch(&["v"]), id, sequence));
    assert_eq!(
        send_all(&mut client, 0, &batches),
        [0, 1, 2, 3, 4, 5].map(Ok)
    );
    cluster.node(1).wait_for_log(LIMIT);
    cluster.restart(2);
    cluster.kill(3);
    cluster.start_node(3);
    cluster.wait_for_whole_isrs();
    for id in 1..=3 {
        assert_eq!(producers(&mut cluster.client(id)), [5, 6, 9]);
    }

    // One that is known has its retry recognised, and one that was forgotten goes on.
    let mut client = cluster.leader_client("t", 0);
    assert_eq!(send(&mut client, &batches[3]), Ok(3));
    assert_eq!(write_through_hold(&mut client, 0, 8, 1), Ok(6));
    for id in 1..=3 {
        assert_eq!(producers(&mut cluster.client(id)), [5, 6, 8]);
    }
}

#[test]
fn nobody_is_locked_out_at_the_default_limit() {
    let mut broker = Broker::start();
    let (mut client, record) = (broker.client(), batch(&["v"]));
    client.create_topic("t", 1);
    for first in (0..101_000).step_by(1000) {
        let ids = first..first + 1000;
        let batches = Vec::from_iter(ids.clone().map(|id| numbered(&record, id, 0)));
        let answers = send_all(&mut client, 0, &batches);
        assert!(answers.into_iter().eq(ids.map(Ok)), "from {first}");
    }
    broker.restart();
    let mut client = broker.client();
    assert_eq!(write(&mut client, 0, 101_000, 0), Ok(101_000));
    assert!(producers(&mut client).into_iter().eq(1001..=101_000));
}

#[test]
fn the_limit_can_be_lowered_while_the_broker_runs() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    (0..5).for_each(|id| assert_eq!(write(&mut client, 0, id, 0), Ok(id)));
    client.set_broker_config(1, LIMIT, Some("2"));
    assert_eq!(write(&mut client, 0, 0, 1), Ok(5));
    assert_eq!(producers(&mut client), [0, 4]);
}
