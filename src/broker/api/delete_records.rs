//! DeleteRecords: moves a log's start. The answer waits until that is durable, not for the space.

use std::rc::Rc;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tracing::error;

use super::{Context, code_of};
use crate::broker::maintenance;
use crate::broker::partition::Partition;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::{ErrorCode, Offset};
use crate::runtime;
use crate::storage::ReadError;

const HIGH_WATERMARK: Offset = Offset(-1);

pub(super) async fn handle(cx: &Context, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let view = cx.shard.view();
    let mut deletions = Vec::new();
    for topic in &request.topics {
        deletions.extend(topic.partitions.iter().map(|asked| {
            let route = view.route(&topic.name, asked.partition_index)?;
            match topic.name.as_str() {
                OFFSETS_TOPIC => Err(ErrorCode::InvalidTopicException),
                _ => Ok((route, Offset(asked.offset))),
            }
        }));
    }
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
                .with_error_code(code_of(result.map(drop)))
        });
        DeleteRecordsTopicResult::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

async fn delete(partition: Rc<Partition>, offset: Offset) -> Result<Offset, ErrorCode> {
    let (log, policy) = (partition.log()?, partition.config().cleanup_policy);
    if policy.compact && !policy.delete {
        return Err(ErrorCode::PolicyViolation);
    }
    let offset = match offset {
        HIGH_WATERMARK => partition.high_watermark(),
        offset if offset > partition.high_watermark() => return Err(ErrorCode::OffsetOutOfRange),
        offset => offset,
    };
    // In a task of its own, so that a connection that closes cannot cut a change to the log short.
    let (reply, answer) = runtime::oneshot();
    runtime::spawn(async move {
        let deleted = log.delete_before(offset).await;
        partition.wake_readers();
        if let Err(ReadError::Storage(fault)) = &deleted {
            error!("cannot delete records of {partition}: {fault}");
            partition.notice_failure();
        }
        reply.send(deleted.map_err(|error| error.code()));
        runtime::spawn_background(async move { maintenance::retain(&partition).await });
    });
    answer.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
}
