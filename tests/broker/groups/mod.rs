//! Consumer groups and committed offsets, through raw requests. This file holds the requests.

mod consumers;
mod durability;
mod fail_over;
mod lag;
mod membership;
mod offsets;
mod rebalance_log;
mod share;
mod topic_ids;

use bytes::Bytes;
use hayase::metadata::OFFSETS_TOPIC;
use hayase::protocol::ErrorCode::{self, *};
use hayase::protocol::frame::encode_consumer_payload;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use crate::support::*;

const TOPIC: &str = "events";

/// A broker that has the offsets topic, and `TOPIC` with four partitions.
fn start(settings: &[(&str, &str)]) -> Broker {
    start_from(Broker::builder(), settings)
}

fn start_from(builder: BrokerBuilder, settings: &[(&str, &str)]) -> Broker {
    let mut builder = builder
        .set("group.initial.rebalance.delay.ms", 0)
        .set("offsets.topic.num.partitions", 4);
    for (key, value) in settings {
        builder = builder.set(key, value);
    }
    let broker = builder.start();
    let mut client = broker.client();
    client.create_topic(TOPIC, 4);
    let request = FindCoordinatorRequest::default().with_key(text("any"));
    assert_eq!(error_of(client.call(0, &request).error_code), None);
    broker
}

fn group_id(group: &str) -> GroupId {
    GroupId(text(group))
}

/// A member with its own connection, or with generation -1 a client that only commits.
struct Member {
    client: Client,
    group: GroupId,
    id: StrBytes,
    instance_id: Option<StrBytes>,
    generation: i32,
    session_timeout_ms: i32,
}

impl Member {
    fn new(broker: &Broker, group: &str) -> Self {
        Self {
            client: broker.client(),
            group: group_id(group),
            id: StrBytes::default(),
            instance_id: None,
            generation: -1,
            session_timeout_ms: 300_000,
        }
    }

    fn join_request(&self) -> JoinGroupRequest {
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(text("range"))
            .with_metadata(subscription());
        JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_session_timeout_ms(self.session_timeout_ms)
            .with_rebalance_timeout_ms(300_000)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![protocol])
    }

    fn send_join(&mut self, version: i16) -> i32 {
        let request = self.join_request();
        self.client.send(version, &request)
    }

    fn receive_join(&mut self, version: i16, sent: i32) -> JoinGroupResponse {
        let response = self.client.receive::<JoinGroupRequest>(version, sent);
        (self.id, self.generation) = (response.member_id.clone(), response.generation_id);
        response
    }

    fn join(&mut self, version: i16) -> JoinGroupResponse {
        let sent = self.send_join(version);
        self.receive_join(version, sent)
    }

    fn sync_request(&self, shares: &[(&StrBytes, &'static str)]) -> SyncGroupRequest {
        let shares = shares.iter().map(|&(id, share)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id.clone())
                .with_assignment(share.into())
        });
        SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(shares.collect())
    }

    /// As leader, gives itself the assignment `mine` and the others nothing.
    #[track_caller]
    fn sync(&mut self, version: i16) -> Bytes {
        let request = self.sync_request(&[(&self.id, "mine")]);
        let response = self.client.call(version, &request);
        assert_eq!(error_of(response.error_code), None);
        response.assignment
    }

    /// Becomes the only member of a stable group.
    #[track_caller]
    fn settle(mut self) -> Self {
        let version = if self.instance_id.is_some() { 9 } else { 3 };
        assert_eq!(error_of(self.join(version).error_code), None);
        assert_eq!(self.sync(5), "mine");
        self
    }

    fn heartbeat(&mut self, version: i16) -> Option<ErrorCode> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id(self.generation);
        error_of(self.client.call(version, &request).error_code)
    }

    fn await_rebalance(&mut self) {
        wait_until("a rebalance", || {
            self.heartbeat(4) == Some(RebalanceInProgress)
        });
    }

    fn leave(&mut self, version: i16) -> Option<ErrorCode> {
        let request = LeaveGroupRequest::default().with_group_id(self.group.clone());
        if version < 3 {
            let request = request.with_member_id(self.id.clone());
            return error_of(self.client.call(version, &request).error_code);
        }
        let who = MemberIdentity::default().with_member_id(self.id.clone());
        let response = self.client.call(version, &request.with_members(vec![who]));
        assert_eq!(
            (response.error_code, &response.members[0].member_id),
            (0, &self.id)
        );
        error_of(response.members[0].error_code)
    }

    fn commit_request(&self, topic: &str, index: i32, offset: i64) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![partition]);
        OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic])
    }

    fn send_commit(&mut self, version: i16, request: &OffsetCommitRequest) -> Option<ErrorCode> {
        error_of(self.client.call(version, request).topics[0].partitions[0].error_code)
    }

    fn commit(&mut self, partition: i32, offset: i64) -> Option<ErrorCode> {
        self.send_commit(9, &self.commit_request(TOPIC, partition, offset))
    }

    /// Every partition that the group has an offset for, with the offset.
    #[track_caller]
    fn offsets(&mut self) -> Vec<(i32, i64)> {
        let request = OffsetFetchRequest::default().with_group_id(self.group.clone());
        let request = request.with_topics(None);
        let response = wait_for("the group to load", || {
            let response = self.client.call(7, &request);
            (error_of(response.error_code) != Some(CoordinatorLoadInProgress)).then_some(response)
        });
        assert_eq!(error_of(response.error_code), None);
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        let mut offsets: Vec<_> = partitions
            .map(|p| (p.partition_index, p.committed_offset))
            .collect();
        offsets.sort_unstable();
        offsets
    }

    fn describe(&mut self, version: i16) -> DescribedGroup {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group.clone()]);
        self.client.call(version, &request).groups.remove(0)
    }

    fn state(&mut self) -> String {
        self.describe(5).group_state.to_string()
    }

    fn delete_group(&mut self, version: i16) -> Option<ErrorCode> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.group.clone()]);
        error_of(self.client.call(version, &request).results[0].error_code)
    }
}

fn subscription() -> Bytes {
    let topics = ConsumerProtocolSubscription::default().with_topics(vec![text(TOPIC)]);
    encode_consumer_payload(1, &topics).unwrap()
}

/// The ids, sorted.
#[track_caller]
fn list(client: &mut Client, version: i16, request: ListGroupsRequest) -> Vec<String> {
    let response = client.call(version, &request);
    assert_eq!(error_of(response.error_code), None);
    let mut ids: Vec<_> = response
        .groups
        .iter()
        .map(|g| g.group_id.to_string())
        .collect();
    ids.sort();
    ids
}
