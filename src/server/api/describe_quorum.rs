//! DescribeQuorum. Any broker answers, with the controller's view.

use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::{BrokerId, DescribeQuorumRequest, DescribeQuorumResponse};

use super::RequestContext;
use super::admin::string;
use crate::protocol::ErrorCode;
use crate::quorum::{MemberState, QuorumDescription};
use crate::runtime;
use crate::security::acl::Operation;

/// The name under which Kafka keeps its metadata log, as partition 0.
const TOPIC: &str = "__cluster_metadata";

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeQuorumRequest,
) -> DescribeQuorumResponse {
    let response = DescribeQuorumResponse::default();
    if let Err(code) = cx.authorize_cluster(Operation::Describe) {
        return response.with_error_code(code.code());
    }
    let is_metadata_log = matches!(&request.topics[..], [topic] if topic.topic_name.as_str() == TOPIC
        && matches!(&topic.partitions[..], [only] if only.partition_index == 0));
    if !is_metadata_log {
        return response.with_topics(request.topics.into_iter().map(unknown).collect());
    }
    let quorum = match runtime::bridge(cx.shard.node.control.describe()).await {
        Ok(quorum) => quorum,
        Err(error) => {
            let message = "No controller with a majority of the voters answers.";
            return response
                .with_error_code(error.code().code())
                .with_error_message(Some(string(message)));
        }
    };
    let topic = TopicData::default()
        .with_topic_name(string(TOPIC).into())
        .with_partitions(vec![partition(&quorum, cx.version)]);
    let name = cx.shard.config().controller_listener_name();
    let voters = cx.shard.node.control.voters_of(&quorum).into_iter();
    let nodes = voters
        .filter(|_| cx.version >= 2)
        .map(|(node, host, port)| {
            let listener = Listener::default()
                .with_name(string(&name))
                .with_host(string(host))
                .with_port(port);
            (Node::default().with_node_id(BrokerId(node.0))).with_listeners(vec![listener])
        });
    response
        .with_topics(vec![topic])
        .with_nodes(nodes.collect())
}

fn unknown(topic: kafka_protocol::messages::describe_quorum_request::TopicData) -> TopicData {
    let code = ErrorCode::UnknownTopicOrPartition.code();
    let partitions = topic.partitions.iter().map(|asked| {
        PartitionData::default()
            .with_partition_index(asked.partition_index)
            .with_error_code(code)
    });
    TopicData::default()
        .with_partitions(partitions.collect())
        .with_topic_name(topic.topic_name)
}

fn partition(quorum: &QuorumDescription, version: i16) -> PartitionData {
    let now_ms = runtime::now_ms();
    let state = |member: &MemberState| {
        let last_fetch_ms = (member.silent_ms).map_or(-1, |silence| now_ms - silence.cast_signed());
        let is_caught_up = member.log_end >= Some(quorum.committed);
        let mut state = ReplicaState::default()
            .with_replica_id(BrokerId(member.id.node.0))
            .with_log_end_offset(member.log_end.map_or(-1, u64::cast_signed))
            .with_last_fetch_timestamp(last_fetch_ms)
            .with_last_caught_up_timestamp(if is_caught_up { last_fetch_ms } else { -1 });
        if version >= 2 {
            state.replica_directory_id = member.id.directory;
        }
        state
    };
    let states = |is_voter| {
        let members = quorum.members.iter();
        (members.filter(|member| member.is_voter == is_voter))
            .map(state)
            .collect()
    };
    PartitionData::default()
        .with_leader_id(BrokerId(quorum.leader.node.0))
        .with_leader_epoch(i32::try_from(quorum.term).unwrap_or(i32::MAX))
        .with_high_watermark(quorum.committed.cast_signed())
        .with_current_voters(states(true))
        .with_observers(states(false))
}
