//! Tells the controller that a replica's log has failed, so that the replica leaves the ISR and is
//! not elected.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info};

use super::env::Environment;
use super::log_dir::Destination;
use super::state::Partition;
use crate::metadata::ReplicaFailure;
use crate::protocol::{ErrorCode, NodeId};
use crate::storage::LogError;

const RESEND_BACKOFF: Duration = Duration::from_millis(100);
/// When every disk is full, leadership should not move as fast as clients retry.
const WRITE_FAILURE_REPORT_INTERVAL_MS: i64 = 1000;

/// How much of a log may be gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    /// At most what was not synced. The log may still be the best there is.
    Tail,
    /// Parts that may yet be mended, so an election by log comparison is to wait for this replica.
    Holes,
    Whole,
}

pub(super) fn has_peer_in_isr_or_elr<E: Environment>(partition: &Partition<E>) -> bool {
    let (state, own) = (partition.assignment(), partition.context.node_id());
    (state.replicas.iter()).any(|&node| node != own && state.in_isr_or_elr(node))
}

/// Whether every other replica is still being added by a reassignment, and has never caught up. Such
/// a replica must not take over from a damaged log, which could be mended.
pub(super) fn is_only_copy<E: Environment>(partition: &Partition<E>) -> bool {
    let (state, own) = (partition.assignment(), partition.context.node_id());
    let is_copy = |node: NodeId| !state.adding.contains(&node) || state.in_isr_or_elr(node);
    (state.replicas.iter()).all(|&node| node == own || !is_copy(node))
}

/// For a replica that stopped leading when it reported a loss: whether an unclean election has since
/// chosen it. A new registration of this broker also makes an only replica the leader, since it may have
/// been repaired. That election is not meant for this process.
pub(super) fn is_elected_despite_loss<E: Environment>(partition: &Partition<E>) -> bool {
    let context = &partition.context;
    let (image, own) = (context.image(), context.node_id());
    partition.is_leader()
        && (image.partition(partition.id)).is_some_and(|(_, state)| state.leader == Some(own))
        && (image.broker(own)).is_some_and(|it| it.epoch() == context.env.broker_epoch())
}

pub(super) fn describe<E: Environment>(partition: &Partition<E>, loss: Loss) -> ReplicaFailure {
    ReplicaFailure {
        partition: partition.id,
        partition_epoch: partition.assignment().partition_epoch,
        is_lost: loss == Loss::Whole || loss == Loss::Holes && !has_peer_in_isr_or_elr(partition),
    }
}

/// Returns once the controller has committed the report and this manager has the resulting metadata.
/// False if a report would be of no use, or the replica is stopped first.
pub(super) async fn report_log_failure<E: Environment>(
    partition: &Partition<E>,
    loss: Loss,
) -> bool {
    let context = &partition.context;
    let reported = async {
        let version = loop {
            let is_useful = match loss {
                Loss::Tail => partition.is_replicated(),
                // A controller of format 1 would elect a replica that is being added.
                _ => !(partition.is_replicated() && is_only_copy(partition)),
            };
            if !is_useful {
                return false;
            }
            match context.send_log_failure(describe(partition, loss)).await {
                Some(version) => break version,
                None => context.env.sleep(RESEND_BACKOFF).await,
            }
        };
        let is_applied = || context.image().version() >= version;
        context.image_changed.wait_until(is_applied).await;
        true
    };
    let stopped = async {
        partition.wait_for_stop_request().await;
        false
    };
    reported.or(stopped).await
}

/// Tracks the failed writes of a log that stays open, as on a full disk.
pub(super) struct WriteFailures {
    is_failing: Cell<bool>,
    next_report_ms: Cell<i64>,
}

impl Default for WriteFailures {
    fn default() -> Self {
        Self {
            is_failing: Cell::new(false),
            next_report_ms: Cell::new(i64::MIN),
        }
    }
}

impl WriteFailures {
    pub fn note_success<E: Environment>(&self, partition: &Partition<E>) {
        if self.is_failing.take() {
            info!("{partition} takes writes again");
            (partition.location).replace_destination(Some(Destination::AnyWithRoom), None);
        }
    }

    /// A replica that cannot write leaves the ISR, so that the others need not wait for it.
    pub fn note_failure<E: Environment>(
        &self,
        partition: &Partition<E>,
        error: &LogError,
    ) -> ErrorCode {
        if error.code() != ErrorCode::KafkaStorageError {
            return error.code();
        }
        if !self.is_failing.replace(true) {
            error!("cannot write to {partition}: {error}");
        }
        if error.is_disk_full() && partition.context.has_several_dirs() {
            (partition.location).replace_destination(None, Some(Destination::AnyWithRoom));
        }
        let now_ms = partition.env().steady_ms();
        let can_leave_isr = partition.is_in_isr() && partition.has_in_sync_peer();
        if can_leave_isr && now_ms >= self.next_report_ms.get() {
            (self.next_report_ms).set(now_ms + WRITE_FAILURE_REPORT_INTERVAL_MS);
            drop((partition.context).send_log_failure(describe(partition, Loss::Tail)));
        }
        error.code()
    }
}
