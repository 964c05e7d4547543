//! ListPartitionReassignments. Partitions that do not exist or are not being reassigned are omitted.

use std::collections::HashSet;

use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, TopicName,
};

use super::RequestContext;
use super::admin::{denied, string, to_wire};
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    if let Err(code) = cx.authorize_cluster(Operation::Describe) {
        return ListPartitionReassignmentsResponse::default()
            .with_error_code(code.code())
            .with_error_message(Some(string(denied(code).message)));
    }
    let wanted: Option<HashSet<(&str, i32)>> = request.topics.as_ref().map(|topics| {
        let pairs = topics.iter().flat_map(|topic| {
            let indexes = topic.partition_indexes.iter();
            indexes.map(move |&index| (topic.name.as_str(), index))
        });
        pairs.collect()
    });
    let (image, mut topics) = (cx.shard.image(), Vec::new());
    for topic in image.topics_by_name() {
        let name = &*topic.name;
        let partitions: Vec<_> = (0..)
            .zip(&topic.partitions)
            .filter(|(_, state)| state.is_reassigning())
            .filter(|&(index, _)| wanted.as_ref().is_none_or(|it| it.contains(&(name, index))))
            .map(|(index, state)| {
                OngoingPartitionReassignment::default()
                    .with_partition_index(index)
                    .with_replicas(to_wire(&state.replicas))
                    .with_adding_replicas(to_wire(&state.adding))
                    .with_removing_replicas(to_wire(&state.removing))
            })
            .collect();
        if !partitions.is_empty() {
            let reply = OngoingTopicReassignment::default().with_name(TopicName(string(name)));
            topics.push(reply.with_partitions(partitions));
        }
    }
    ListPartitionReassignmentsResponse::default()
        .with_error_message(None)
        .with_topics(topics)
}
