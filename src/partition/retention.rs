//! Moves a log's start: by `retention.ms` and `retention.bytes`, or on a DeleteRecords request.
//!
//! Only the leader decides what is deleted. Followers remove the segments below its log start.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::env::Environment;
use super::state::Partition;
use super::tiering::{self, RemoteOperation::Upload};
use crate::protocol::{ErrorCode, Offset, ProducerId};
use crate::runtime::oneshot;
use crate::safety_rule::SafetyRule;
use crate::storage::{Log, LogError, ReadError};

/// In a DeleteRecords request, stands for the high watermark.
const UP_TO_HIGH_WATERMARK: Offset = Offset(-1);

/// Removes the segments that have expired, or lie below the log start. Of a tiered partition, it removes
/// only those that are in the remote store.
pub(super) async fn apply<E: Environment>(partition: &Partition<E>) {
    apply_as(partition, partition.config().is_tiered).await;
}

/// A tiered partition counts as untiered only while it has nothing in the remote store, and no upload
/// in flight.
pub(super) async fn apply_as<E: Environment>(partition: &Partition<E>, is_tiered: bool) {
    let Ok(log) = partition.log() else {
        return;
    };
    let (old_start, now_ms) = (log.log_start(), partition.env().now().earliest_ms);
    // A follower that went by its own clock and files could lack records when it is elected.
    let is_leader = partition.leader_log().is_ok() || !SafetyRule::RetentionByLeader.holds();
    let may_be_stale =
        || partition.may_be_stale_leader() && SafetyRule::NoRetentionByStaleLeader.holds();
    let removed = match is_leader && !may_be_stale() {
        true if is_tiered => {
            if let Err(error) = tiering::store_of(partition) {
                tiering::report_failure(partition.env(), Upload, partition, &error);
            }
            let uploaded = match SafetyRule::UploadBeforeDelete.holds() {
                true => partition.remote_log().end,
                false => partition.high_watermark(),
            };
            let below = uploaded.min(partition.high_watermark()).max(old_start);
            log.apply_limits(partition.config().local_retention(), below, now_ms)
                .await
        }
        true => (log.apply_retention(deletable_below(partition, &log), now_ms)).await,
        false => log.remove_segments_up_to(old_start, now_ms).await,
    };
    match removed {
        // A log that closes during maintenance is no fault.
        Ok(0) | Err(LogError::Closed) => {}
        Ok(count) => info!(
            "removed {count} segments of {partition}, whose local log now starts at offset {}",
            log.log_start()
        ),
        Err(error) => {
            error!("cannot apply retention to {partition}: {error}");
            partition.report_log_error(&error);
        }
    }
    if log.log_start() != old_start {
        partition.wake_fetches();
    }
}

/// Call when the log start has moved, to free the space.
pub(super) fn apply_in_background<E: Environment>(partition: &Rc<Partition<E>>) {
    let owned = partition.clone();
    (partition.env()).spawn_background(async move { apply(&owned).await });
}

/// The producer and the first offset of a transaction that its coordinator should have ended.
pub(super) fn hanging_transaction<E: Environment>(
    partition: &Partition<E>,
    log: &Log<E::Disk>,
) -> Option<(ProducerId, Offset)> {
    let longest_ms = i64::from(partition.context.config.broker.transaction_max_timeout_ms);
    log.transaction_idle_since(partition.env().now().earliest_ms - longest_ms)
}

/// The last stable offset, unless a transaction hangs there, which must not fill the disk.
fn deletable_below<E: Environment>(partition: &Partition<E>, log: &Log<E::Disk>) -> Offset {
    let Some((producer, start)) = hanging_transaction(partition, log) else {
        return partition.last_stable_offset(log);
    };
    warn!(
        "the transaction of producer {producer} at offset {start} of {partition} has been \
         open for longer than transaction.max.timeout.ms; `hayase transaction abort` ends it"
    );
    partition.high_watermark()
}

/// Moves the leader's log start to `offset`, and gives the new start once that is durable here and
/// on every unfenced follower. The space is freed later.
pub async fn delete_records<E: Environment>(
    partition: Rc<Partition<E>>,
    offset: Offset,
    timeout: Duration,
) -> Result<Offset, ErrorCode> {
    let (log, policy) = (partition.leader_log()?, partition.config().cleanup_policy);
    if policy.compact && !policy.delete {
        return Err(ErrorCode::PolicyViolation);
    }
    let offset = match offset {
        UP_TO_HIGH_WATERMARK => partition.high_watermark(),
        offset if offset > partition.high_watermark() => return Err(ErrorCode::OffsetOutOfRange),
        offset => offset,
    };
    // In a task of its own, so that a cancelled request cannot cut a change to the log short.
    let ((reply, answer), owned) = (oneshot(), partition.clone());
    partition.env().spawn(async move {
        let deleted = log.delete_before(offset).await;
        owned.wake_fetches();
        if let Err(ReadError::Storage(error)) = &deleted {
            error!("cannot delete records of {owned}: {error}");
            owned.report_log_error(error);
        }
        reply.send(deleted.map_err(|error| error.code()));
        apply_in_background(&owned);
    });
    let start = answer
        .await
        .unwrap_or(Err(ErrorCode::NotLeaderOrFollower))?;
    let replicated = async {
        tiering::trim(&partition, offset).await?;
        while low_watermark(&partition)? < start {
            let fencing = partition.context.image_changed.notified();
            partition.changed.notified().or(fencing).await;
        }
        Ok(partition.log_start(&*partition.leader_log()?))
    };
    let timed_out = async {
        partition.env().sleep(timeout).await;
        Err(ErrorCode::RequestTimedOut)
    };
    replicated.or(timed_out).await
}

/// The lowest log start of the leader and of the followers whose brokers are not fenced.
fn low_watermark<E: Environment>(partition: &Partition<E>) -> Result<Offset, ErrorCode> {
    let (own, image) = (
        partition.leader_log()?.log_start(),
        partition.context.image(),
    );
    let is_live = |node| image.broker(node).is_some_and(|broker| !broker.is_fenced());
    let open = partition.open_log()?;
    let lowest = open.replication.borrow().lowest_follower_start(is_live);
    Ok(lowest.map_or(own, |lowest| lowest.min(own)))
}
