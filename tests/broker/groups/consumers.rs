//! Groups under the consumer protocol.

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;

use super::fail_over::start_cluster;
use super::*;

const AT_ONCE: (&str, &str) = ("group.consumer.assignment.interval.ms", "0");

/// A member of the group `g`. It holds its next heartbeat, which says everything.
#[derive(Clone)]
pub struct Consumer(pub ConsumerGroupHeartbeatRequest);

impl Consumer {
    pub fn new(id: &str, regex: &str) -> Self {
        Self(message!(ConsumerGroupHeartbeatRequest;
            group_id: group_id("g"), member_id: text(id), rebalance_timeout_ms: 300_000,
            subscribed_topic_regex: Some(text(regex)), topic_partitions: Some(vec![])))
    }

    /// Does at once what it is told, and gives how many partitions it then has.
    fn beat(&mut self, client: &mut Client) -> Result<usize, ErrorCode> {
        let reply = client.call(1, &self.0);
        error_of(reply.error_code).map_or(Ok(()), Err)?;
        let topics = reply.assignment.unwrap().topic_partitions;
        let count = topics.iter().map(|topic| topic.partitions.len()).sum();
        let owned = (topics.into_iter())
            .map(|it| message!(TopicPartitions; topic_id: it.topic_id, partitions: it.partitions));
        (self.0.member_epoch, self.0.topic_partitions) =
            (reply.member_epoch, Some(owned.collect()));
        Ok(count)
    }

    #[track_caller]
    pub fn await_partitions(&mut self, client: &mut Client, count: usize) {
        wait_until("the partitions", || self.beat(client) == Ok(count));
    }
}

#[test]
fn an_assignment_follows_the_topics_and_outlives_a_kill() {
    let mut broker = start(&[AT_ONCE]);
    let (mut client, mut a) = (broker.client(), Consumer::new("a", "ev.*"));
    assert_eq!(a.beat(&mut client), Ok(4));
    client.create_topic("evening", 2);
    a.await_partitions(&mut client, 6);
    let grown =
        message!(CreatePartitionsTopic; name: topic_name(TOPIC), count: 5, assignments: None);
    client.call(
        3,
        &message!(CreatePartitionsRequest; topics: vec![grown], timeout_ms: 60_000),
    );
    a.await_partitions(&mut client, 7);
    let names = vec![topic_name("evening")];
    client.call(
        5,
        &message!(DeleteTopicsRequest; topic_names: names, timeout_ms: 60_000),
    );
    a.await_partitions(&mut client, 5);
    a.beat(&mut client).unwrap();

    let epoch = a.0.member_epoch;
    broker.kill_and_restart();
    a.await_partitions(&mut broker.client(), 5);
    assert_eq!(a.0.member_epoch, epoch);
}

#[test]
fn the_first_member_of_a_group_that_was_just_emptied_is_assigned_at_once() {
    let broker = start(&[("group.consumer.assignment.interval.ms", "15000")]);
    let (mut client, mut a) = (broker.client(), Consumer::new("a", TOPIC));
    a.await_partitions(&mut client, 4);
    let leave = a.0.with_member_epoch(-1);
    assert_eq!(client.call(1, &leave).error_code, 0);
    assert_eq!(Consumer::new("b", TOPIC).beat(&mut client), Ok(4));
}

#[test]
fn a_hand_over_goes_on_where_it_was_under_a_new_coordinator() {
    let (mut cluster, first) = start_cluster(&[AT_ONCE]);
    let (mut a, mut b) = (Consumer::new("a", TOPIC), Consumer::new("b", TOPIC));
    let mut client = cluster.client(first);
    a.await_partitions(&mut client, 4);
    assert_eq!(b.beat(&mut client), Ok(0));
    assert_eq!(a.beat(&mut client), Ok(2));
    let follower = cluster.followers(OFFSETS_TOPIC, 0)[0];
    assert_eq!(a.beat(&mut cluster.client(follower)), Err(NotCoordinator));

    cluster.kill(first);
    let mut client = cluster.leader_client(OFFSETS_TOPIC, 0);
    assert_eq!(
        wait_for("the new coordinator", || b.beat(&mut client).ok()),
        0
    );
    assert_eq!((a.beat(&mut client), b.beat(&mut client)), (Ok(2), Ok(2)));
}

#[test]
fn a_silent_member_is_put_out_and_an_abandoned_connection_is_doubted() {
    let broker = start(&[
        AT_ONCE,
        ("group.consumer.heartbeat.interval.ms", "100"),
        ("group.consumer.session.timeout.ms", "2000"),
    ]);
    let (mut old, mut silent) = (broker.client(), Consumer::new("silent", TOPIC));
    assert_eq!(silent.beat(&mut old), Ok(4));
    let (mut client, mut b) = (broker.client(), Consumer::new("b", TOPIC));
    b.await_partitions(&mut client, 4);
    assert_eq!(b.beat(&mut old), Err(CoordinatorLoadInProgress));
    assert_eq!(silent.beat(&mut old), Err(UnknownMemberId));
}
