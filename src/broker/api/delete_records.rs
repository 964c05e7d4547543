//! DeleteRecords: moves a log's start. The answer waits until that is durable here and on every
//! follower that is running, not for the space.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tracing::error;

use super::{Context, code_of};
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::metadata::is_internal;
use crate::protocol::{ErrorCode, Offset};
use crate::runtime;
use crate::security::acl::Operation;
use crate::storage::ReadError;

const HIGH_WATERMARK: Offset = Offset(-1);

pub(super) async fn handle(cx: &Context, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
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
    let delete = move |partition: Rc<Partition>, offset| async move {
        let start = delete(partition.clone(), offset).await?;
        followers_start_at(&partition, start, timeout).await
    };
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
    let (log, policy) = (partition.led_log()?, partition.config().cleanup_policy);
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
            partition.notice_fault(fault);
        }
        reply.send(deleted.map_err(|error| error.code()));
        partition.free_deleted_records(&Shard::current());
    });
    answer.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
}

async fn followers_start_at(
    partition: &Partition,
    start: Offset,
    timeout: Duration,
) -> Result<Offset, ErrorCode> {
    let shard = Shard::current();
    let reached = async {
        while partition.low_watermark(&shard)? < start {
            (partition
                .changed
                .notified()
                .or(shard.view_changed.notified()))
            .await;
        }
        Ok(start)
    };
    let timed_out = async {
        runtime::sleep(timeout).await;
        Err(ErrorCode::RequestTimedOut)
    };
    reached.or(timed_out).await
}
