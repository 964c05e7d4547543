//! DescribeTopicPartitions: topics in the order of their names, a page of partitions at a time.

use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as PartitionReply,
    DescribeTopicPartitionsResponseTopic as TopicReply,
};
use kafka_protocol::messages::{
    DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, TopicName,
};

use super::RequestContext;
use super::admin::{self, string, to_wire};
use super::reachable::ReachableBrokers;
use crate::metadata::{PartitionState, is_internal};
use crate::protocol::ErrorCode;
use crate::security::acl::{Operation, ResourceType};

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let image = cx.shard.image();
    let reachable = ReachableBrokers::new(cx, &image);
    let mut response = DescribeTopicPartitionsResponse::default();
    let mut names: Vec<&str> = request
        .topics
        .iter()
        .map(|topic| topic.name.as_str())
        .collect();
    let (first_name, first_index) = match &request.cursor {
        Some(cursor) => (cursor.topic_name.as_str(), cursor.partition_index),
        None => ("", 0),
    };
    let is_outside = request.cursor.is_some() && !names.is_empty() && !names.contains(&first_name);
    if is_outside || first_index < 0 {
        let refuse = |name| reply(name).with_error_code(ErrorCode::InvalidRequest.code());
        return response.with_topics(names.into_iter().map(refuse).collect());
    }
    if names.is_empty() {
        let all = image.topics().map(|topic| &*topic.name);
        names.extend(all.filter(|name| cx.may_see_topic(name)));
    }
    names.retain(|&name| name >= first_name);
    names.sort_unstable();
    names.dedup();

    let mut refused = Vec::new();
    names.retain(|&name| {
        let denial = cx.authorize_topic(Operation::Describe, name).err();
        refused.extend(denial.map(|code| {
            reply(name)
                .with_is_internal(false)
                .with_error_code(code.code())
        }));
        denial.is_none()
    });

    let asked = usize::try_from(request.response_partition_limit).unwrap_or(0);
    let mut partitions_left = asked.clamp(1, cx.shard.config().max_request_partition_size_limit);
    for name in names {
        let first = if name == first_name { first_index } else { 0 };
        if partitions_left == 0 {
            response.next_cursor = Some(cursor(name, first));
            break;
        }
        let operations = cx.operations(ResourceType::Topic, name);
        let mut reply = reply(name).with_topic_authorized_operations(operations);
        let mut next = None;
        match admin::find_topic(&image, name) {
            Err(refusal) => reply.error_code = refusal.code.code(),
            Ok(topic) => {
                let mut rest = (0..).zip(&topic.partitions).skip(first as usize);
                reply.topic_id = topic.id.0;
                let page = rest.by_ref().take(partitions_left);
                reply.partitions = page.map(|each| describe(&reachable, each)).collect();
                partitions_left -= reply.partitions.len();
                next = rest.next().map(|(index, _)| cursor(name, index));
            }
        }
        response.topics.push(reply);
        if next.is_some() {
            response.next_cursor = next;
            break;
        }
    }
    response.topics.extend(refused);
    response
}

fn reply(name: &str) -> TopicReply {
    TopicReply::default()
        .with_name(Some(TopicName(string(name))))
        .with_is_internal(is_internal(name))
}

fn cursor(name: &str, index: i32) -> Cursor {
    Cursor::default()
        .with_topic_name(TopicName(string(name)))
        .with_partition_index(index)
}

fn describe(
    reachable: &ReachableBrokers,
    (index, partition): (i32, &PartitionState),
) -> PartitionReply {
    let (error_code, leader) = reachable.leadership(partition);
    PartitionReply::default()
        .with_eligible_leader_replicas(Some(to_wire(&partition.elr)))
        .with_last_known_elr(Some(to_wire(&partition.last_known_elr)))
        .with_replica_nodes(to_wire(&partition.replicas))
        .with_isr_nodes(to_wire(&partition.isr))
        .with_offline_replicas(reachable.offline_replicas(partition))
        .with_partition_index(index)
        .with_leader_epoch(partition.leader_epoch.0)
        .with_leader_id(leader)
        .with_error_code(error_code)
}
