//! DescribeProducers: the producer state of a replica, which may be a follower.

use std::rc::Rc;

use foldhash::HashSet;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};

use super::RequestContext;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::shard::Partition;
use crate::storage::snapshot::SnapshotEntry;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let (view, mut seen, mut asked) = (cx.shard.view(), HashSet::default(), Vec::new());
    for topic in &request.topics {
        asked.extend(topic.partition_indexes.iter().map(|&index| {
            cx.authorize_topic(Operation::Read, &topic.name)?;
            let route = view.route(&topic.name, index)?;
            // Four request bytes can produce a long list, so duplicates are rejected.
            let is_new = seen.insert(route.1);
            is_new
                .then_some((route, ()))
                .ok_or(ErrorCode::InvalidRequest)
        }));
    }
    let describe = |partition: Rc<Partition>, ()| async move { Ok(partition.log()?.producers()) };
    let mut results = cx
        .shard
        .try_on_partitions(asked, describe)
        .await
        .into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partition_indexes.iter().zip(&mut results);
        let partitions = partitions.map(|(&index, result)| {
            let answer = PartitionResponse::default().with_partition_index(index);
            match result {
                Ok(entries) => answer.with_active_producers(entries.iter().map(to_wire).collect()),
                Err(code) => answer.with_error_code(code.code()),
            }
        });
        TopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

fn to_wire(entry: &SnapshotEntry) -> ProducerState {
    ProducerState::default()
        .with_producer_id(entry.producer_id.0.into())
        .with_producer_epoch(entry.epoch.into())
        .with_last_sequence(entry.last_sequence)
        .with_last_timestamp(entry.timestamp_ms)
        .with_coordinator_epoch(entry.coordinator_epoch)
        .with_current_txn_start_offset(entry.transaction_start.0)
}
