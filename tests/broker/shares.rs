//! Share sessions on the wire: deliveries, waiting, limits, and what outlasts a crash.

use std::ops::RangeInclusive;

use hayase::protocol::ErrorCode::{self, *};
use kafka_protocol::messages::share_fetch_request::{
    AcknowledgementBatch, FetchPartition, FetchTopic,
};
use kafka_protocol::messages::{
    DeleteGroupsRequest, EnvelopeRequest, FindCoordinatorRequest, GroupId, ShareFetchRequest,
    ShareFetchResponse, ShareGroupHeartbeatRequest,
};
use uuid::Uuid;

use crate::support::*;

const GROUP_RESOURCE: i8 = 32;
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const STATE: &str = "__share_group_state";
const SETTINGS: [(&str, &str); 3] = [
    ("offsets.topic.num.partitions", "1"),
    ("share.coordinator.state.topic.num.partitions", "1"),
    ("group.share.min.record.lock.duration.ms", "1000"),
];

/// Has the group `g` assigned the topic `t`, which gives it its state.
fn join(mut coordinator: impl FnMut() -> Client) {
    coordinator().set_config(
        GROUP_RESOURCE,
        "g",
        "share.auto.offset.reset",
        Some("earliest"),
    );
    let mut request = message!(ShareGroupHeartbeatRequest;
        group_id: GroupId(text("g")), member_id: text("joined"), subscribed_topic_names: Some(vec![topic_name("t")]));
    wait_until("an assignment", || {
        let client = &mut coordinator();
        client.call(3, &message!(FindCoordinatorRequest; key: text("g")));
        let reply = client.call(1, &request);
        request.member_epoch = reply.member_epoch;
        (reply.assignment).is_some_and(|it| !it.topic_partitions.is_empty())
    });
}

struct Member {
    client: Client,
    id: &'static str,
    topic: Uuid,
    epoch: i32,
}

/// Offsets and their delivery count.
type Taken = Vec<(RangeInclusive<i64>, i16)>;

fn taken(reply: &ShareFetchResponse) -> Taken {
    let partitions = reply.responses.iter().flat_map(|it| &it.partitions);
    let acquired = partitions.flat_map(|it| &it.acquired_records);
    Vec::from_iter(acquired.map(|it| (it.first_offset..=it.last_offset, it.delivery_count)))
}

impl Member {
    fn new(client: Client, id: &'static str, topic: Uuid) -> Self {
        Self {
            client,
            id,
            topic,
            epoch: 0,
        }
    }

    fn request(&mut self, max_records: i32, acks: Vec<AcknowledgementBatch>) -> ShareFetchRequest {
        self.epoch += 1;
        let partition = message!(FetchPartition; acknowledgement_batches: acks);
        message!(ShareFetchRequest;
            group_id: Some(GroupId(text("g"))), member_id: Some(text(self.id)), share_session_epoch: self.epoch - 1,
            max_wait_ms: 30_000, max_bytes: 1 << 20, max_records: max_records, batch_size: 500, share_acquire_mode: 1,
            topics: vec![message!(FetchTopic; topic_id: self.topic, partitions: vec![partition])])
    }

    fn take(&mut self, max_records: i32) -> Taken {
        let request = self.request(max_records, Vec::new());
        taken(&self.client.call(2, &request))
    }

    fn settle(&mut self, offsets: RangeInclusive<i64>, types: &[i8]) -> Option<ErrorCode> {
        let batch = message!(AcknowledgementBatch;
            first_offset: *offsets.start(), last_offset: *offsets.end(), acknowledge_types: types.to_vec());
        let request = self.request(0, vec![batch]);
        error_of(self.client.call(2, &request).responses[0].partitions[0].acknowledge_error_code)
    }
}

fn start(more: &[(&str, &str)]) -> (Broker, Uuid) {
    let broker = Broker::start_with(&[&SETTINGS, more].concat());
    let topic = broker.client().create_topic("t", 1);
    join(|| broker.client());
    (broker, topic)
}

fn numbers(count: usize) -> bytes::Bytes {
    batch(&Vec::from_iter((0..count).map(|n| n.to_string())))
}

#[test]
fn answered_acknowledgements_and_delivery_counts_outlast_a_crash_and_pruning() {
    let (mut broker, topic) = start(&[("share.coordinator.state.topic.prune.interval.ms", "100")]);
    broker.client().append("t", 0, numbers(10));
    let mut a = Member::new(broker.client(), "a", topic);
    assert_eq!(a.take(6), [(0..=5, 1)]);
    assert_eq!(a.settle(1..=4, &[ACCEPT, RELEASE, REJECT, ACCEPT]), None);
    let end = broker.client().end_offset(STATE, 0);
    wait_until("pruning", || broker.client().start_offset(STATE, 0) >= end);
    assert_eq!(a.settle(5..=5, &[ACCEPT]), None);
    broker.kill_and_restart();
    let mut b = Member::new(broker.client(), "b", topic);
    assert_eq!(b.take(100), [(0..=0, 1), (2..=2, 2), (6..=9, 1)]);
}

#[test]
fn waiting_members_are_all_served_and_a_closed_connection_frees_its_records() {
    let (broker, topic) = start(&[]);
    let mut members = ["a", "b", "c", "d"].map(|id| Member::new(broker.client(), id, topic));
    let sent = members.each_mut().map(|member| {
        let request = member.request(2, Vec::new());
        member.client.send(2, &request)
    });
    broker.client().append("t", 0, numbers(8));
    let replies = (members.iter_mut().zip(sent))
        .map(|(it, id)| it.client.receive::<ShareFetchRequest>(2, id));
    let held = Vec::from_iter(replies.flat_map(|reply| taken(&reply)).map(|it| it.0));
    let mut offsets = Vec::from_iter(held.iter().cloned().flatten());
    offsets.sort_unstable();
    assert_eq!(offsets, Vec::from_iter(0..8));

    let [mut a, b, ..] = members;
    assert_eq!(
        a.settle(held[1].clone(), &[ACCEPT]),
        Some(InvalidRecordState)
    );
    drop(b);
    assert_eq!(a.take(10), [(held[1].clone(), 2)]);
}

#[test]
fn deleted_records_are_passed_over_and_an_expired_lock_is_lost() {
    let (broker, topic) = start(&[]);
    let client = &mut broker.client();
    client.set_config(
        GROUP_RESOURCE,
        "g",
        "share.record.lock.duration.ms",
        Some("1000"),
    );
    client.append("t", 0, numbers(10));
    let [mut a, mut b] = ["a", "b"].map(|id| Member::new(broker.client(), id, topic));
    assert_eq!(a.take(10), [(0..=9, 1)]);
    assert_eq!(client.delete_records("t", 7), Ok(7));
    assert_eq!(b.take(10), [(7..=9, 2)]);
    assert_eq!(a.settle(0..=9, &[ACCEPT]), Some(InvalidRecordState));
}

#[test]
fn sessions_are_limited_and_bad_calls_between_brokers_are_refused() {
    let (broker, topic) = start(&[("group.share.max.share.sessions", "1")]);
    let open = |id| {
        let mut member = Member::new(broker.client(), id, topic);
        let request = member.request(0, Vec::new()).with_max_wait_ms(0);
        (error_of(member.client.call(2, &request).error_code), member)
    };
    let (first, second) = (open("a"), open("b"));
    assert_eq!([first.0, second.0], [None, Some(ShareSessionLimitReached)]);
    drop(first);
    wait_until("room for a session", || open("b").0.is_none());
    let reply = broker
        .client()
        .call(0, &message!(EnvelopeRequest; request_data: "[1]".into()));
    assert_eq!(error_of(reply.error_code), Some(InvalidRequest));
}

#[test]
fn a_session_beyond_the_memory_budget_is_refused_and_blocks_nobody() {
    let (broker, topic) = start(&[("memory.budget.bytes", "67108864")]);
    let mut greedy = Member::new(broker.client(), "a", topic);
    let mut request = greedy.request(0, Vec::new()).with_max_wait_ms(0);
    let partitions = (0..10_000).map(|index| message!(FetchPartition; partition_index: index));
    request.topics[0].partitions = partitions.collect();
    let refusal = error_of(greedy.client.call(2, &request).error_code);
    assert_eq!(refusal, Some(ShareSessionLimitReached));
    broker.client().append("t", 0, numbers(1));
    let mut modest = Member::new(broker.client(), "b", topic);
    assert_eq!(modest.take(1), [(0..=0, 1)]);
}

#[test]
fn a_session_that_outlasts_its_group_does_not_pass_its_progress_to_the_next() {
    let (broker, topic) = start(&[]);
    let client = &mut broker.client();
    client.append("t", 0, numbers(4));
    let mut hung = Member::new(broker.client(), "a", topic);
    assert_eq!(hung.take(4), [(0..=3, 1)]);
    assert_eq!(hung.settle(0..=3, &[ACCEPT]), None);
    let leave = message!(ShareGroupHeartbeatRequest;
        group_id: GroupId(text("g")), member_id: text("joined"), member_epoch: -1);
    assert_eq!(client.call(1, &leave).error_code, 0);
    let delete = message!(DeleteGroupsRequest; groups_names: vec![GroupId(text("g"))]);
    assert_eq!(client.call(2, &delete).results[0].error_code, 0);
    join(|| broker.client());
    let mut next = Member::new(broker.client(), "b", topic);
    assert_eq!(next.take(4), [(0..=3, 1)]);
}

#[test]
fn a_new_leader_goes_on_from_what_its_coordinator_on_another_broker_has() {
    let mut cluster = Cluster::start_with(3, &SETTINGS);
    let dead_letters = [("errors.deadletterqueue.group.enable", "true")];
    cluster.create_topic_on("dlq.t", &[&[3, 2, 1]], &dead_letters);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    let client = &mut cluster.client(1);
    let topic = client.topic_metadata("t").topic_id;
    client.set_config(
        GROUP_RESOURCE,
        "g",
        "errors.deadletterqueue.topic.name",
        Some("dlq.t"),
    );
    client.set_config(
        GROUP_RESOURCE,
        "g",
        "errors.deadletterqueue.copy.record.enable",
        Some("true"),
    );
    client.call(3, &message!(FindCoordinatorRequest; key: text("g")));
    join(|| cluster.leader_client("__consumer_offsets", 0));
    client.append("t", 0, numbers(6));
    let mut a = Member::new(cluster.client(1), "a", topic);
    assert_eq!(a.take(4), [(0..=3, 1)]);
    assert_eq!(a.settle(0..=2, &[ACCEPT, REJECT, ACCEPT]), None);
    wait_until("the dead letter", || {
        cluster.client(3).read_values("dlq.t", 0) == ["1"]
    });

    cluster.kill(1);
    wait_until("another leader", || {
        cluster.placement("t", 0).leader.is_some_and(|it| it != 1)
    });
    let held = wait_for("records", || {
        Some(Member::new(cluster.leader_client("t", 0), "b", topic).take(10))
            .filter(|it| !it.is_empty())
    });
    assert_eq!(held, [(3..=5, 1)]);
}
