//! The limits on what is stored. Each refuses only what is new, and drops nothing when it is lowered.

use hayase::protocol::ErrorCode::{self, *};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::*;

use crate::support::*;

/// Repeats a request while its coordinator is not there yet.
#[track_caller]
fn finally(mut code: impl FnMut() -> i16) -> Option<ErrorCode> {
    wait_for("a final answer", || match error_of(code()) {
        Some(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress) => None,
        code => Some(code),
    })
}

/// A broker with a topic `t`, and one coordinator of each kind.
fn start(settings: &[(&str, &str)]) -> (Broker, Client) {
    let single = [
        ("offsets.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
        ("group.initial.rebalance.delay.ms", "0"),
    ];
    let broker = Broker::start_with(&[&single, settings].concat());
    let mut client = broker.client();
    client.create_topic("t", 2);
    for key_type in [0, 1] {
        let find = message!(FindCoordinatorRequest; key: text("any"), key_type: key_type);
        assert_eq!(finally(|| client.call(3, &find).error_code), None);
    }
    (broker, client)
}

fn restart_with(broker: &mut Broker, key: &str, value: i32) -> Client {
    broker.set(key, value);
    broker.kill_and_restart();
    broker.client()
}

#[test]
fn partitions() {
    let (mut broker, mut client) = start(&[("max.partitions", "8")]);
    let create = |client: &mut Client, sizes: &[(&str, i32)]| {
        let topics = sizes.iter().map(|&(name, count)| {
            message!(CreatableTopic; name: topic_name(name), num_partitions: count, replication_factor: 1)
        });
        let request = message!(CreateTopicsRequest; topics: topics.collect());
        let answers = client.call(7, &request).topics.into_iter();
        Vec::from_iter(answers.map(|it| error_of(it.error_code)))
    };
    let errors = create(&mut client, &[("a", 3), ("b", 2), ("c", 1)]);
    assert_eq!(errors, [None, Some(PolicyViolation), None]);
    let more = message!(CreatePartitionsTopic; name: topic_name("t"), count: 3, assignments: None);
    let grown = client.call(3, &message!(CreatePartitionsRequest; topics: vec![more]));
    assert_eq!(error_of(grown.results[0].error_code), Some(PolicyViolation));
    broker.wait_for_log("max.partitions is 8");

    let mut client = restart_with(&mut broker, "max.partitions", 1);
    assert_eq!(client.append("a", 2, batch(&["kept"])), 0);
    assert_eq!(create(&mut client, &[("b", 1)]), [Some(PolicyViolation)]);
}

fn commit(client: &mut Client, group: &str) -> Option<ErrorCode> {
    let topic = message!(OffsetCommitRequestTopic;
        name: topic_name("t"), partitions: vec![OffsetCommitRequestPartition::default()]);
    let request =
        message!(OffsetCommitRequest; group_id: GroupId(text(group)), topics: vec![topic]);
    finally(|| client.call(8, &request).topics[0].partitions[0].error_code)
}

fn join_request(group: &str) -> JoinGroupRequest {
    message!(JoinGroupRequest;
        group_id: GroupId(text(group)), protocol_type: text("any"),
        session_timeout_ms: 300_000, rebalance_timeout_ms: 300_000,
        protocols: vec![message!(JoinGroupRequestProtocol; name: text("p"))])
}

fn join(client: &mut Client, group: &str) -> Option<ErrorCode> {
    finally(|| client.call(3, &join_request(group)).error_code)
}

fn join_as_consumer(client: &mut Client, group: &str, member: &str) -> Option<ErrorCode> {
    let request = message!(ConsumerGroupHeartbeatRequest;
        group_id: GroupId(text(group)), member_id: text(member), rebalance_timeout_ms: 300_000,
        subscribed_topic_names: Some(vec![topic_name("t")]), topic_partitions: Some(Vec::new()));
    finally(|| client.call(1, &request).error_code)
}

#[test]
fn groups() {
    let (mut broker, mut client) = start(&[("max.groups.per.partition", "2")]);
    assert_eq!(["a", "b"].map(|it| commit(&mut client, it)), [None; 2]);
    let refusals = [
        commit(&mut client, "c"),
        join(&mut client, "c"),
        join_as_consumer(&mut client, "c", "m"),
    ];
    assert_eq!(refusals, [Some(PolicyViolation); 3]);
    broker.wait_for_log("max.groups.per.partition is 2");

    let mut client = restart_with(&mut broker, "max.groups.per.partition", 1);
    let errors = ["a", "b", "c"].map(|it| commit(&mut client, it));
    assert_eq!(errors, [None, None, Some(PolicyViolation)]);
}

#[test]
fn members_and_pending_member_ids() {
    let (broker, mut client) = start(&[
        ("group.max.size", "1"),
        ("group.consumer.max.size", "1"),
        ("group.max.pending.members", "2"),
    ]);
    let full = [None, Some(GroupMaxSizeReached)];
    assert_eq!([(); 2].map(|()| join(&mut client, "classic")), full);
    let errors = ["m", "n"].map(|it| join_as_consumer(&mut client, "new", it));
    assert_eq!(errors, full);
    let errors = [(); 3].map(|()| error_of(client.call(5, &join_request("pending")).error_code));
    let expected = [
        MemberIdRequired,
        MemberIdRequired,
        CoordinatorLoadInProgress,
    ];
    assert_eq!(errors, expected.map(Some));
    broker.wait_for_log("group.max.size is 1");
    broker.wait_for_log("group.consumer.max.size is 1");
    broker.wait_for_log("group.max.pending.members is 2");
}

#[test]
fn transactional_ids() {
    const KEY: &str = "max.transactional.ids.per.partition";
    let (mut broker, mut client) = start(&[(KEY, "2")]);
    let init_all = |client: &mut Client| {
        ["a", "b", "c"].map(|name| {
            let request = message!(InitProducerIdRequest;
                transactional_id: Some(TransactionalId(text(name))), transaction_timeout_ms: 60_000);
            finally(|| client.call(5, &request).error_code)
        })
    };
    assert_eq!(init_all(&mut client), [None, None, Some(PolicyViolation)]);
    broker.wait_for_log(&format!("{KEY} is 2"));
    let mut client = restart_with(&mut broker, KEY, 1);
    assert_eq!(init_all(&mut client), [None, None, Some(PolicyViolation)]);
}
