//! A request of each API, and the ACLs that it needs. The rows run in order on one broker.

use std::ops::RangeInclusive;

use hayase::protocol::ErrorCode::*;
use hayase::protocol::batch::{BatchBuilder, Compression};
use kafka_protocol::messages::add_partitions_to_txn_request::*;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_partition_reassignments_request::*;
use kafka_protocol::messages::alter_share_group_offsets_request::*;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_records_request::*;
use kafka_protocol::messages::delete_share_group_offsets_request::*;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_share_group_offsets_request::*;
use kafka_protocol::messages::fetch_request::ReplicaState;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::list_offsets_request::*;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::offset_for_leader_epoch_request::*;
use kafka_protocol::messages::txn_offset_commit_request::*;
use kafka_protocol::messages::write_txn_markers_request::*;
use kafka_protocol::protocol::{Request, StrBytes};
use uuid::Uuid;

use super::*;

type Send<'a> = Box<dyn Fn(&mut Client, i16) -> io::Result<Box<dyn Debug>> + 'a>;

pub struct Row<'a> {
    pub api: ApiKey,
    pub versions: RangeInclusive<i16>,
    pub send: Send<'a>,
    /// In the order in which the broker asks for them.
    pub needs: Vec<(Operation, Resource)>,
    /// What a denial gives, if not the error of the resource's type.
    pub refusal: Option<Option<ErrorCode>>,
    /// Text that the reply has if the request is allowed, and only then.
    pub reveals: Option<&'static str>,
    /// What an allowed request comes to, where one broker cannot grant it.
    pub then: Option<ErrorCode>,
}

/// `make` is given the version.
fn row<'a, R>(needs: &[(Operation, Resource)], make: impl Fn(i16) -> R + 'a) -> Row<'a>
where
    R: Request<Response: Debug + 'static>,
{
    Row {
        api: ApiKey::try_from(R::KEY).unwrap(),
        versions: R::VERSIONS.min..=R::VERSIONS.max,
        send: Box::new(move |client, version| {
            let reply = client.try_call(version, &make(version))?;
            Ok(Box::new(reply) as Box<dyn Debug>)
        }),
        needs: needs.to_vec(),
        refusal: None,
        reveals: None,
        then: None,
    }
}

impl Row<'_> {
    fn only(self, versions: RangeInclusive<i16>) -> Self {
        Self { versions, ..self }
    }

    fn refused_with(self, error: Option<ErrorCode>) -> Self {
        let refusal = Some(error);
        Self { refusal, ..self }
    }

    fn reveals(self, text: &'static str) -> Self {
        let reveals = Some(text);
        Self { reveals, ..self }
    }

    fn then(self, error: ErrorCode) -> Self {
        let then = Some(error);
        Self { then, ..self }
    }
}

const T: Resource = topic("t");
const G: Resource = group("g");
const IDLE: Resource = group("idle");
const X: Resource = (ResourceType::TransactionalId, "x");
const C: Resource = THE_CLUSTER;

/// The topics `t` and `doomed`, a member of the group `g`, an offset of the group `idle`, the
/// share groups `queue` and `workers`, and a producer with the transactional id `x`.
pub struct World {
    topic_id: Uuid,
    doomed_id: Uuid,
    member: StrBytes,
    producer: InitProducerIdResponse,
}

impl World {
    pub fn create(admin: &mut Client) -> Self {
        let (topic_id, doomed_id) = (admin.create_topic("t", 1), admin.create_topic("doomed", 1));
        admin.create_topic("spare", 1);
        wait_until("the topic to have a leader", || {
            admin.list_offset("t", 0, -1).error_code == 0
        });
        admin.append("t", 0, batch(&["first", "a secret"]));
        find_coordinators(admin);
        let member = admin.call(3, &join("g")).member_id;
        assert_eq!(errors(&admin.call(3, &sync(&member))), []);
        assert_eq!(errors(&admin.call(8, &commit(1))), []);
        // With state in place, the first heartbeat in `workers` gets its partition at once.
        for group in ["queue", "workers"] {
            wait_until("the share coordinator", || {
                errors(&admin.call(0, &reset_share_group(group, 0))).is_empty()
            });
        }
        let producer = admin.call(4, &init(Some("x")));
        assert_eq!(errors(&producer), []);
        Self {
            topic_id,
            doomed_id,
            member,
            producer,
        }
    }
}

fn t() -> TopicName {
    topic_name("t")
}

fn id(group: &str) -> GroupId {
    GroupId(text(group))
}

fn x() -> TransactionalId {
    TransactionalId(text("x"))
}

pub fn join(group: &str) -> JoinGroupRequest {
    message!(JoinGroupRequest;
        group_id: id(group), session_timeout_ms: 900_000, rebalance_timeout_ms: 900_000,
        protocol_type: text("test"),
        protocols: vec![message!(JoinGroupRequestProtocol; name: text("p"))])
}

fn sync(member: &StrBytes) -> SyncGroupRequest {
    message!(SyncGroupRequest;
        group_id: id("g"), member_id: member.clone(), generation_id: 1,
        protocol_type: Some(text("test")), protocol_name: Some(text("p")))
}

pub fn commit(offset: i64) -> OffsetCommitRequest {
    let partitions = vec![message!(OffsetCommitRequestPartition; committed_offset: offset)];
    message!(OffsetCommitRequest; group_id: id("idle"),
        topics: vec![message!(OffsetCommitRequestTopic; name: t(), partitions: partitions)])
}

fn reset_share_group(group: &str, offset: i64) -> AlterShareGroupOffsetsRequest {
    let partitions = vec![message!(AlterShareGroupOffsetsRequestPartition; start_offset: offset)];
    message!(AlterShareGroupOffsetsRequest; group_id: id(group),
        topics: vec![message!(AlterShareGroupOffsetsRequestTopic; topic_name: t(), partitions: partitions)])
}

/// Of the share group `queue`.
pub fn share_offsets(
    topics: Option<Vec<DescribeShareGroupOffsetsRequestTopic>>,
) -> DescribeShareGroupOffsetsRequest {
    let group =
        message!(DescribeShareGroupOffsetsRequestGroup; group_id: id("queue"), topics: topics);
    message!(DescribeShareGroupOffsetsRequest; groups: vec![group])
}

pub fn replica() -> ReplicaState {
    message!(ReplicaState; replica_id: BrokerId(2), replica_epoch: 1)
}

pub fn marker() -> WriteTxnMarkersRequest {
    let topics = vec![message!(WritableTxnMarkerTopic; name: t(), partition_indexes: vec![0])];
    let marker = message!(WritableTxnMarker; producer_id: 4242.into(), topics: topics);
    message!(WriteTxnMarkersRequest; markers: vec![marker])
}

pub fn init(name: Option<&str>) -> InitProducerIdRequest {
    message!(InitProducerIdRequest;
        transactional_id: name.map(|name| text(name).into()), transaction_timeout_ms: 900_000)
}

fn list_offsets() -> ListOffsetsRequest {
    let partitions = vec![message!(ListOffsetsPartition; timestamp: -2)];
    message!(ListOffsetsRequest; replica_id: BrokerId(-1),
        topics: vec![message!(ListOffsetsTopic; name: t(), partitions: partitions)])
}

/// For the comparison with Kafka only: a transactional batch with its id and without, and a
/// question that nodes ask each other.
pub fn odd_rows(world: &World) -> [Row<'_>; 3] {
    let produce = |id| {
        let mut batch = BatchBuilder::new(Compression::None);
        batch.set_producer(
            hayase::protocol::ProducerId(world.producer.producer_id.0),
            0,
            0,
        );
        batch.set_transactional();
        batch.push(now_ms(), None, None, &[]);
        produce_request("t", 0, batch.finish()).with_transactional_id(id)
    };
    [
        row(&[(Write, X), (Write, T)], move |_| produce(Some(x()))).only(3..=12),
        row(&[(Write, T)], move |_| produce(None)).only(3..=11),
        row(&[(ClusterAction, C)], |_| list_offsets()),
    ]
}

pub fn rows(world: &World) -> Vec<Row<'_>> {
    let parts = [
        records(world),
        groups(world),
        share_groups(world),
        topics(world),
        cluster(),
        transactions(world),
    ];
    parts.into_iter().flatten().collect()
}

#[rustfmt::skip]
fn records(world: &World) -> Vec<Row<'_>> {
    let produce = |_| {
        let mut request = produce_request("t", 0, batch(&["more"]));
        request.topic_data[0].topic_id = world.topic_id;
        request
    };
    let fetch = |_| {
        let mut request = fetch_request("t", 0, 0);
        request.topics[0].topic_id = world.topic_id;
        request.topics[0].partitions[0].current_leader_epoch = 0;
        request
    };
    vec![
        row(&[(Write, T)], produce),
        row(&[(Write, X), (Write, T)], move |v| produce(v).with_transactional_id(Some(x()))),
        row(&[(Read, T)], fetch).reveals("a secret"),
        // Once admitted, it is a follower that the partition does not know.
        row(&[(ClusterAction, C)], move |v| fetch(v).with_replica_state(replica()))
            .only(15..=18).refused_with(Some(TopicAuthorizationFailed)).then(UnknownLeaderEpoch),
        row(&[(Describe, T)], |_| list_offsets()).reveals(" offset: 0"),
        row(&[(Describe, T)], |_| message!(OffsetForLeaderEpochRequest; topics: vec![
            message!(OffsetForLeaderTopic; topic: t(), partitions: vec![OffsetForLeaderPartition::default()])])),
        row(&[(Read, T)], |_| message!(DescribeProducersRequest; topics: vec![
            message!(describe_producers_request::TopicRequest; name: t(), partition_indexes: vec![0])])),
        row(&[(Delete, T)], |_| message!(DeleteRecordsRequest; timeout_ms: 60_000, topics: vec![
            message!(DeleteRecordsTopic; name: t(), partitions: vec![message!(DeleteRecordsPartition; offset: 1)])])),
    ]
}

#[rustfmt::skip]
fn groups(world: &World) -> Vec<Row<'_>> {
    let member = || world.member.clone();
    let modern = group("modern");
    vec![
        row(&[(Describe, G)], |v| match v {
            ..4 => message!(FindCoordinatorRequest; key: text("g")),
            _ => message!(FindCoordinatorRequest; coordinator_keys: vec![text("g")]),
        }).reveals("127.0.0.1"),
        row(&[(Read, group("new"))], |v| join("new").with_group_instance_id((v >= 5).then(|| text("i")))),
        row(&[(Read, G)], |_| sync(&world.member)),
        row(&[(Read, G)], move |_| message!(HeartbeatRequest; group_id: id("g"), member_id: member(), generation_id: 1)),
        row(&[(Describe, G)], |_| message!(DescribeGroupsRequest; groups: vec![id("g")])).reveals("Stable"),
        row(&[(Describe, IDLE)], |_| ListGroupsRequest::default()).refused_with(None).reveals("idle"),
        row(&[(Describe, C)], |_| ListGroupsRequest::default()).refused_with(None).reveals("idle"),
        row(&[(Read, G)], move |v| match v {
            ..3 => message!(LeaveGroupRequest; group_id: id("g"), member_id: member()),
            _ => message!(LeaveGroupRequest; group_id: id("g"), members: vec![message!(MemberIdentity; member_id: member())]),
        }),
        row(&[(Read, IDLE), (Read, T)], |_| {
            let mut request = commit(77);
            request.topics[0].topic_id = world.topic_id;
            request
        }),
        row(&[(Describe, IDLE), (Describe, T)], |v| match v {
            ..8 => message!(OffsetFetchRequest; group_id: id("idle"), topics: Some(vec![
                message!(OffsetFetchRequestTopic; name: t(), partition_indexes: vec![0])])),
            _ => message!(OffsetFetchRequest; groups: vec![message!(OffsetFetchRequestGroup; group_id: id("idle"),
                topics: Some(vec![message!(OffsetFetchRequestTopics; name: t(), topic_id: world.topic_id, partition_indexes: vec![0])]))]),
        }).reveals("offset: 77"),
        row(&[(Delete, IDLE), (Read, T)], |_| message!(OffsetDeleteRequest; group_id: id("idle"), topics: vec![
            message!(OffsetDeleteRequestTopic; name: t(), partitions: vec![OffsetDeleteRequestPartition::default()])])),
        row(&[(Delete, G)], |_| message!(DeleteGroupsRequest; groups_names: vec![id("g")])),
        row(&[(Read, modern), (Describe, T)], |_| message!(ConsumerGroupHeartbeatRequest;
            group_id: id("modern"), member_id: text("m"), rebalance_timeout_ms: 900_000,
            subscribed_topic_names: Some(vec![t()]), topic_partitions: Some(vec![]))),
        row(&[(Describe, modern), (Describe, T)], |_| message!(ConsumerGroupDescribeRequest; group_ids: vec![id("modern")]))
            .reveals("\"t\""),
    ]
}

#[rustfmt::skip]
fn share_groups(world: &World) -> Vec<Row<'_>> {
    let (queue, workers) = (group("queue"), group("workers"));
    vec![
        row(&[(Read, queue), (Read, T)], |_| reset_share_group("queue", 1)),
        row(&[(Describe, queue), (Describe, T)], |_| share_offsets(Some(vec![
            message!(DescribeShareGroupOffsetsRequestTopic; topic_name: t(), partitions: vec![0])]))).reveals("start_offset: 1"),
        row(&[(Read, queue), (Read, T)], |_| message!(ShareFetchRequest; group_id: Some(id("queue")), member_id: Some(text("m")),
            max_records: 1, batch_size: 1, topics: vec![
                message!(share_fetch_request::FetchTopic; topic_id: world.topic_id, partitions: vec![Default::default()])])),
        row(&[(Delete, queue), (Read, T)], |_| message!(DeleteShareGroupOffsetsRequest; group_id: id("queue"), topics: vec![
            message!(DeleteShareGroupOffsetsRequestTopic; topic_name: t())])),
        row(&[(Read, workers), (Describe, T)], |_| message!(ShareGroupHeartbeatRequest;
            group_id: id("workers"), member_id: text("m"), subscribed_topic_names: Some(vec![t()]))),
        row(&[(Describe, workers), (Describe, T)], |_| message!(ShareGroupDescribeRequest; group_ids: vec![id("workers")]))
            .reveals("\"t\""),
    ]
}

#[rustfmt::skip]
fn topics(world: &World) -> Vec<Row<'_>> {
    let named = |name| message!(MetadataRequest; topics: Some(vec![
        message!(MetadataRequestTopic; name: Some(topic_name(name)))]));
    let create = |name| message!(CreateTopicsRequest; topics: vec![
        message!(CreatableTopic; name: topic_name(name), num_partitions: 1, replication_factor: 1)]);
    let mut rows = vec![
        row(&[(Describe, T)], move |_| named("t")).reveals("partition_index"),
        row(&[(Describe, T)], |_| message!(MetadataRequest; topics: Some(vec![
            message!(MetadataRequestTopic; name: None, topic_id: world.topic_id)]))).only(12..=13).reveals("\"t\""),
        row(&[(Describe, T)], |v| message!(MetadataRequest; topics: (v == 0).then(Vec::new)))
            .refused_with(None).reveals("\"t\""),
        row(&[(Describe, T)], |_| message!(DescribeTopicPartitionsRequest; topics: vec![
            message!(describe_topic_partitions_request::TopicRequest; name: t())])).reveals("partition_index"),
        row(&[(Describe, T)], |_| DescribeTopicPartitionsRequest::default()).refused_with(None).reveals("\"t\""),
        // Its settings come with the new topic only for one who may describe them.
        row(&[(Create, topic("made"))], move |_| create("made")).then(TopicAuthorizationFailed).reveals(" error_code: 0"),
        row(&[(Create, C)], move |_| create("other")).only(2..=4).refused_with(Some(TopicAuthorizationFailed)),
        row(&[(Alter, T)], |_| message!(CreatePartitionsRequest; topics: vec![
            message!(CreatePartitionsTopic; name: t(), count: 2, assignments: None)])),
        row(&[(Delete, topic("spare"))], |_| message!(DeleteTopicsRequest; timeout_ms: 60_000, topic_names: vec![topic_name("spare")])).only(1..=5),
        row(&[(Delete, topic("doomed"))], |_| message!(DeleteTopicsRequest; timeout_ms: 60_000, topics: vec![
            message!(DeleteTopicState; name: None, topic_id: world.doomed_id)])).only(6..=6),
    ];
    for (resource, kind, name, key) in [(T, 2, "t", "retention.ms"), (C, 4, "", "log.retention.ms"), (G, 32, "g", "consumer.session.timeout.ms")] {
        rows.extend([
            row(&[(AlterConfigs, resource)], move |_| message!(AlterConfigsRequest; resources: vec![
                message!(alter_configs_request::AlterConfigsResource; resource_type: kind, resource_name: text(name), configs: vec![
                    message!(alter_configs_request::AlterableConfig; name: text(key), value: Some(text("57777")))])])),
            row(&[(AlterConfigs, resource)], move |_| message!(IncrementalAlterConfigsRequest; resources: vec![
                message!(incremental_alter_configs_request::AlterConfigsResource; resource_type: kind, resource_name: text(name), configs: vec![
                    message!(incremental_alter_configs_request::AlterableConfig; name: text(key), value: Some(text("58888")))])])),
            row(&[(DescribeConfigs, resource)], move |_| message!(DescribeConfigsRequest; resources: vec![
                message!(DescribeConfigsResource; resource_type: kind, resource_name: text(name))])).reveals("58888"),
        ]);
    }
    rows
}

#[rustfmt::skip]
fn cluster() -> Vec<Row<'static>> {
    let log_dirs = |_| message!(DescribeLogDirsRequest; topics: None);
    vec![
        row(&[], |_| ApiVersionsRequest::default().with_client_software_name(text("a")).with_client_software_version(text("1"))),
        row(&[], |_| message!(SaslHandshakeRequest; mechanism: text("PLAIN"))).then(IllegalSaslState),
        row(&[], |_| SaslAuthenticateRequest::default()).then(IllegalSaslState),
        row(&[(Describe, C)], |_| message!(DescribeClusterRequest; include_cluster_authorized_operations: true))
            .refused_with(None).reveals("operations: 256"),
        row(&[(Describe, C)], log_dirs).only(1..=2).refused_with(None).reveals("\"t\""),
        row(&[(Describe, C)], log_dirs).only(3..=5).reveals("\"t\""),
        row(&[(Alter, C)], |_| message!(AlterReplicaLogDirsRequest; dirs: vec![
            message!(alter_replica_log_dirs_request::AlterReplicaLogDir; path: text("/none"), topics: vec![
                message!(alter_replica_log_dirs_request::AlterReplicaLogDirTopic; name: t(), partitions: vec![0])])]))
            .then(LogDirNotFound),
        row(&[(Read, G)], |_| message!(ShareAcknowledgeRequest; group_id: Some(GroupId(text("g"))), member_id: Some(text("m")), share_session_epoch: 1))
            .then(ShareSessionNotFound),
        row(&[(Describe, C)], |_| message!(DescribeQuorumRequest; topics: vec![
            message!(describe_quorum_request::TopicData; topic_name: topic_name("__cluster_metadata"),
                partitions: vec![Default::default()])])).reveals("current_voters"),
        row(&[(Alter, C)], |_| message!(ElectLeadersRequest; topic_partitions: Some(vec![
            message!(elect_leaders_request::TopicPartitions; topic: t(), partitions: vec![0])]))).then(ElectionNotNeeded),
        row(&[(Alter, C)], |_| message!(AlterPartitionReassignmentsRequest; topics: vec![
            message!(ReassignableTopic; name: t(), partitions: vec![
                message!(ReassignablePartition; replicas: Some(vec![BrokerId(1)]))])])),
        row(&[(Describe, C)], |_| ListPartitionReassignmentsRequest::default()),
        row(&[(Alter, C)], |_| message!(UnregisterBrokerRequest; broker_id: BrokerId(9))).then(BrokerIdNotRegistered),
        row(&[(Alter, C)], |_| message!(UpdateFeaturesRequest; feature_updates: vec![
            message!(update_features_request::FeatureUpdateKey; feature: text("group.version"), max_version_level: 1)])),
        row(&[(DescribeConfigs, C)], |_| ListConfigResourcesRequest::default()).reveals("\"t\""),
        row(&[(Alter, C)], |_| message!(AddRaftVoterRequest; cluster_id: Some(text("other")))).then(InconsistentClusterId),
        row(&[(Alter, C)], |_| message!(RemoveRaftVoterRequest; cluster_id: Some(text("other")))).then(InconsistentClusterId),
        row(&[(AlterConfigs, C)], |_| message!(IncrementalAlterConfigsRequest; resources: vec![
            message!(incremental_alter_configs_request::AlterConfigsResource; resource_type: 8, resource_name: text("1"), configs: vec![
                message!(incremental_alter_configs_request::AlterableConfig; name: text("root"), value: Some(text("WARN")))])])),
        row(&[(DescribeConfigs, C)], |_| message!(DescribeConfigsRequest; resources: vec![
            message!(DescribeConfigsResource; resource_type: 8, resource_name: text("1"))])).reveals("WARN"),
        row(&[(Alter, C)], |_| message!(CreateAclsRequest; creations: vec![acl(All, T)])),
        row(&[(Describe, C)], |_| all_acls()).reveals("User:ann"),
        row(&[(Alter, C)], |_| delete_acls(None)).reveals("User:ann"),
        row(&[(Alter, C)], |_| set_password("bob", "his password")),
        row(&[(Describe, C)], |_| DescribeUserScramCredentialsRequest::default()).reveals("bob"),
        row(&[(AlterConfigs, C)], |_| message!(AlterClientQuotasRequest; entries: vec![message!(EntryData;
            entity: vec![message!(EntityData; entity_type: text("user"), entity_name: Some(text("bob")))],
            ops: vec![message!(OpData; key: text("producer_byte_rate"), value: 1000.0)])])),
        row(&[(DescribeConfigs, C)], |_| DescribeClientQuotasRequest::default()).reveals("bob"),
    ]
}

/// These come last, since a transaction ends after its reply.
#[rustfmt::skip]
fn transactions(world: &World) -> Vec<Row<'_>> {
    let (producer, epoch) = (world.producer.producer_id, world.producer.producer_epoch);
    let topics = || vec![message!(AddPartitionsToTxnTopic; name: t(), partitions: vec![0])];
    vec![
        row(&[(Describe, X)], |_| message!(FindCoordinatorRequest; key: text("x"), key_type: 1)).only(1..=3),
        row(&[(IdempotentWrite, C)], |_| init(None)),
        row(&[(Write, T)], |_| init(None)).refused_with(Some(ClusterAuthorizationFailed)),
        row(&[(Write, (X.0, "y"))], |_| init(Some("y"))),
        row(&[(Write, X), (Write, T)], move |_| message!(AddPartitionsToTxnRequest;
            v3_and_below_transactional_id: x(), v3_and_below_producer_id: producer,
            v3_and_below_producer_epoch: epoch, v3_and_below_topics: topics())).only(0..=3),
        row(&[(ClusterAction, C)], move |_| message!(AddPartitionsToTxnRequest; transactions: vec![
            message!(AddPartitionsToTxnTransaction;
                transactional_id: x(), producer_id: producer, producer_epoch: epoch, topics: topics())])).only(4..=5),
        row(&[(Write, X), (Read, IDLE)], move |_| message!(AddOffsetsToTxnRequest;
            transactional_id: x(), producer_id: producer, producer_epoch: epoch, group_id: id("idle"))),
        row(&[(Write, X), (Read, IDLE), (Read, T)], move |_| message!(TxnOffsetCommitRequest;
            transactional_id: x(), producer_id: producer, producer_epoch: epoch, group_id: id("idle"), topics: vec![
                message!(TxnOffsetCommitRequestTopic; name: t(), topic_id: world.topic_id, partitions: vec![Default::default()])])),
        row(&[(Describe, X)], |_| message!(DescribeTransactionsRequest; transactional_ids: vec![x()])).reveals("Ongoing"),
        row(&[(Describe, X)], |_| ListTransactionsRequest::default()).refused_with(None).reveals("Ongoing"),
        row(&[(ClusterAction, C)], |_| marker()),
        row(&[(Alter, C)], |_| marker()),
        row(&[(Write, X)], move |_| message!(EndTxnRequest;
            transactional_id: x(), producer_id: producer, producer_epoch: epoch, committed: true)),
    ]
}
