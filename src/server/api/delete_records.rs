//! DeleteRecords: advances the log start offset. The response waits until the new offset is durable on
//! the leader and on every live follower, but not until the segments are deleted.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::{RequestContext, audit, error_code_of};
use crate::log_text::quoted;
use crate::metadata::is_internal;
use crate::partition::delete_records;
use crate::protocol::{ErrorCode, Offset};
use crate::security::acl::Operation;
use crate::server::shard::Partition;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    audit::detached(cx, async move |cx| delete_and_log(cx, &request).await).await
}

async fn delete_and_log(
    cx: &RequestContext,
    request: &DeleteRecordsRequest,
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
    let delete = move |partition, offset| delete(partition, offset, timeout);
    let mut results = cx
        .shard
        .try_on_partitions(deletions, delete)
        .await
        .into_iter();
    let mut response = DeleteRecordsResponse::default();
    for topic in &request.topics {
        let (mut answers, mut changes) = (Vec::new(), Vec::new());
        for (asked, deleted) in topic.partitions.iter().zip(&mut results) {
            let (index, start) = (asked.partition_index, deleted.clone().map(|it| it.end.0));
            let code = error_code_of(start.map(drop));
            if !deleted.is_ok_and(|it| it.is_empty()) {
                let start = start.unwrap_or(asked.offset);
                changes.push((format!("{index} before offset {start}"), code));
            }
            answers.push(
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(index)
                    .with_low_watermark(start.unwrap_or(-1))
                    .with_error_code(code),
            );
        }
        let what = format!("delete records of topic {}", quoted(&topic.name));
        audit::log_outcomes(cx, audit::by_error_code(what, changes.into_iter())).await;
        let answer = DeleteRecordsTopicResult::default().with_name(topic.name.clone());
        response.topics.push(answer.with_partitions(answers));
    }
    response
}

/// Gives the offsets from the old log start to the new one.
async fn delete(
    partition: Rc<Partition>,
    offset: Offset,
    timeout: Duration,
) -> Result<Range<Offset>, ErrorCode> {
    let old_start = partition.log_start(&*partition.leader_log()?);
    Ok(old_start..delete_records(partition, offset, timeout).await?)
}
