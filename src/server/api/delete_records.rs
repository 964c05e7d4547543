//! DeleteRecords: advances the log start offset. The response waits until the new offset is durable on
//! the leader and on every live follower, but not until the segments are deleted.

use std::time::Duration;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::{RequestContext, error_code_of};
use crate::metadata::is_internal;
use crate::partition::delete_records;
use crate::protocol::{ErrorCode, Offset};
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let view = cx.shard.view();
    let mut deletions = Vec::new();
    for topic in &request.topics {
        deletions.extend(topic.partitions.iter().map(|asked| {
            cx.authorize_topic(Operation::Delete, &topic.name)?;
            let route = view.route(&topic.name, asked.partition_index)?;
            match topic.name.as_str() {
                name if is_internal(name) => Err(ErrorCode::InvalidTopicException),
                _ => Ok((route, Offset(asked.offset))),
            }
        }));
    }
    let timeout = Duration::from_millis(u64::try_from(request.timeout_ms).unwrap_or(0));
    let delete = move |partition, offset| delete_records(partition, offset, timeout);
    let mut results = cx
        .shard
        .try_on_partitions(deletions, delete)
        .await
        .into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut results);
        let partitions = partitions.map(|(asked, result)| {
            DeleteRecordsPartitionResult::default()
                .with_partition_index(asked.partition_index)
                .with_low_watermark(result.map_or(-1, |start| start.0))
                .with_error_code(error_code_of(result.map(drop)))
        });
        DeleteRecordsTopicResult::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}
