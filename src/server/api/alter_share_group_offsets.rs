//! AlterShareGroupOffsets: sets the start offsets of a share group without members, and creates the
//! group if need be. The partitions lose their acknowledgements and delivery counts.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_share_group_offsets_request::AlterShareGroupOffsetsRequestPartition;
use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition, AlterShareGroupOffsetsResponseTopic,
};
use kafka_protocol::messages::{AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse};
use kafka_protocol::protocol::StrBytes;

use super::{RequestContext, error_code_of, share_groups};
use crate::coordinator::group::{GroupError, ShareRequest};
use crate::protocol::{ErrorCode, Offset, PartitionId, TopicId};
use crate::security::acl::Operation;
use crate::server::share_state;

pub(super) async fn handle(
    cx: &RequestContext,
    request: AlterShareGroupOffsetsRequest,
) -> AlterShareGroupOffsetsResponse {
    let response = AlterShareGroupOffsetsResponse::default();
    match alter(cx, &request).await {
        Ok(topics) => response.with_responses(topics),
        Err(error) => {
            (response.with_error_code(error.0.code())).with_error_message(error.message())
        }
    }
}

async fn alter(
    cx: &RequestContext,
    request: &AlterShareGroupOffsetsRequest,
) -> Result<Vec<AlterShareGroupOffsetsResponseTopic>, GroupError> {
    share_groups::admit(cx, Operation::Read, &request.group_id)?;
    let found = (request.topics.iter()).map(|it| share_groups::find_to_read(cx, &it.topic_name));
    let topics = Vec::from_iter(request.topics.iter().zip(found));
    // The last entry for a partition counts.
    let starts = topics.iter().flat_map(|(topic, found)| {
        let partitions = topic.partitions.iter();
        partitions.filter_map(|it| Some((check(*found, it).ok()?, Offset(it.start_offset))))
    });
    let outcomes = reset(cx, &request.group_id, starts.collect()).await?;
    let answers = topics.into_iter().map(|(topic, found)| {
        let partitions = topic.partitions.iter().map(|asked| {
            AlterShareGroupOffsetsResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(error_code_of(
                    check(found, asked).and_then(|id| outcomes[&id]),
                ))
        });
        AlterShareGroupOffsetsResponseTopic::default()
            .with_topic_name(topic.topic_name.clone())
            .with_topic_id(found.map(|(id, _)| id.0).unwrap_or_default())
            .with_partitions(partitions.collect())
    });
    Ok(answers.collect())
}

fn check(
    found: Result<(TopicId, usize), ErrorCode>,
    asked: &AlterShareGroupOffsetsRequestPartition,
) -> Result<PartitionId, ErrorCode> {
    let ((topic, size), index) = (found?, asked.partition_index);
    if !(0..size as i32).contains(&index) {
        return Err(ErrorCode::UnknownTopicOrPartition);
    }
    if asked.start_offset < 0 {
        return Err(ErrorCode::InvalidRequest);
    }
    Ok(PartitionId { topic, index })
}

/// Returns an outcome for each of `starts`.
async fn reset(
    cx: &RequestContext,
    group: &StrBytes,
    starts: BTreeMap<PartitionId, Offset>,
) -> Result<BTreeMap<PartitionId, Result<(), ErrorCode>>, GroupError> {
    let partitions = starts.keys().copied().collect();
    let begin = |reply| ShareRequest::BeginReset(partitions, reply);
    let change = share_groups::ask(&cx.shard, group, begin).await?;
    if starts.is_empty() {
        return Ok(BTreeMap::new());
    }
    let starts = starts.into_iter().collect();
    let results = share_state::initialize(&cx.shard, group, change.state_epoch, starts).await;
    let outcomes = BTreeMap::from_iter(change.partitions.into_iter().zip(results));
    let done = outcomes.iter().filter(|(_, outcome)| outcome.is_ok());
    let done = done.map(|(&id, _)| id).collect();
    let end = |reply| ShareRequest::EndInitialization(change.lock, done, reply);
    share_groups::ask(&cx.shard, group, end).await?;
    Ok(outcomes)
}
