//! Makes writes durable: the fsync loop of an open log, and the loop that flushes rolled segments.
//!
//! One sync is in flight beside the writes, and covers every write that ended before it began. It is a
//! wait for the journal if that has all those writes, and otherwise an fsync of the log.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, warn};

use super::context::CheckpointWrite;
use super::env::{Environment, ReplicaEvent};
use super::open_log::{OpenLog, Replication};
use super::state::Partition;
use crate::protocol::{ErrorCode, Offset};
use crate::replication::SYNC_NOW;
use crate::runtime::{Signal, oneshot};
use crate::storage::{Log, LogError};

/// The backoff after a rolled segment could not be flushed because the disk is full.
const DISK_FULL_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Flusher<'a, E: Environment> {
    partition: &'a Partition<E>,
    open: &'a OpenLog<E::Disk>,
    sync_may_be_due: Signal,
    segment_rolled: Signal,
    /// Whether the fsync loop already has a timer for `flush.ms`.
    has_timer: Cell<bool>,
    writes_have_ended: Cell<bool>,
}

impl<'a, E: Environment> Flusher<'a, E> {
    pub fn new(partition: &'a Partition<E>, open: &'a OpenLog<E::Disk>) -> Self {
        Self {
            partition,
            open,
            sync_may_be_due: Signal::default(),
            segment_rolled: Signal::default(),
            has_timer: Cell::new(false),
            writes_have_ended: Cell::new(false),
        }
    }

    pub fn finish(&self) {
        self.writes_have_ended.set(true);
        self.segment_rolled.notify();
        self.sync_may_be_due.notify();
    }

    pub fn after_config_change(&self) {
        self.sync_may_be_due.notify();
    }

    pub fn after_write(&self, now_ms: i64) {
        // Computing it lets the log drop the transactions that have become stable, with no consumer.
        self.partition.last_stable_offset(&self.open.log);
        if (self.sync_due_ms()).is_some_and(|due_ms| due_ms <= now_ms || !self.has_timer.get()) {
            self.sync_may_be_due.notify();
        }
        self.check_for_rolled_segments();
    }

    /// Syncs in the caller's turn, if a write is waiting for that.
    pub async fn sync_if_awaited(&self) {
        if self.sync_due_ms() == Some(SYNC_NOW) {
            self.sync().await;
        }
    }

    fn sync_due_ms(&self) -> Option<i64> {
        self.open.replication.borrow().sync_due_ms()
    }

    async fn sync(&self) -> bool {
        let (partition, open) = (self.partition, self.open);
        partition.step(open, Replication::handle_sync_started);
        let result = match open.log.wait_for_journal().await {
            Some(durable) => Ok(durable),
            None => Box::pin(flush_and_record(partition, &open.log)).await,
        };
        match &result {
            Ok(synced) => partition.step(open, |it| it.handle_synced(*synced)),
            Err(error) => error!("cannot sync {partition}: {error}"),
        }
        self.check_for_rolled_segments();
        result.is_ok()
    }

    /// Returns when the log has failed, or after [`Self::finish`] once no write waits for an fsync.
    pub async fn sync_when_due(&self) {
        let (partition, context) = (self.partition, &self.partition.context);
        while !self.open.log.has_failed() {
            let wait_ms = (self.sync_due_ms()).map(|ms| ms.saturating_sub(context.env.steady_ms()));
            if wait_ms.is_some_and(|wait_ms| wait_ms <= 0) {
                if !self.sync().await {
                    break;
                }
                if !partition.is_leader() {
                    context.queues.fetch_changes.push(partition.id);
                }
            } else if self.writes_have_ended.get() {
                break;
            } else {
                self.has_timer.set(wait_ms.is_some());
                (self
                    .sync_may_be_due
                    .notified()
                    .or(context.sleep_ms(wait_ms)))
                .await;
            }
        }
        partition.has_work.notify();
    }

    pub fn check_for_rolled_segments(&self) {
        if self.open.log.has_rolled_segments_to_flush() {
            self.segment_rolled.notify();
        }
    }

    /// Syncs rolled segments and writes their indexes. A loop of its own, because the fsync loop of a
    /// busy partition is never idle.
    pub async fn flush_rolled_segments(&self) {
        let (partition, log) = (self.partition, &self.open.log);
        let is_done = || self.writes_have_ended.get();
        loop {
            let has_work = || is_done() || log.has_rolled_segments_to_flush();
            self.segment_rolled.wait_until(has_work).await;
            if is_done() {
                return;
            }
            let recovery_point = log.recovery_point();
            match Box::pin(log.flush_rolled()).await {
                // Writing out a piece of an index is not worth the checkpoint files' fsyncs.
                Ok(()) if log.recovery_point() == recovery_point => {}
                Ok(()) => drop(partition.write_checkpoints(CheckpointWrite::Soon)),
                Err(error) if log.has_failed() => {
                    error!("cannot sync {partition}: {error}");
                    return partition.has_work.notify();
                }
                Err(error) => {
                    warn!("cannot finish a segment of {partition} yet: {error}");
                    let backoff = partition.env().sleep(DISK_FULL_BACKOFF);
                    self.segment_rolled.wait_until(is_done).or(backoff).await;
                }
            }
        }
    }
}

async fn flush_and_record<E: Environment>(
    partition: &Partition<E>,
    log: &Log<E::Disk>,
) -> Result<Offset, LogError> {
    let (env, began) = (partition.env(), partition.env().instant());
    let synced = log.flush().await?;
    env.record(ReplicaEvent::LogSynced(env.instant() - began));
    // A replica that has stopped meanwhile may have given up its slot.
    if (partition.log()).is_ok_and(|open| std::ptr::eq(&*open, log)) {
        let durable = log.checkpoint().recovery_point;
        let synced_offsets = &partition.dir().journal.synced_offsets;
        synced_offsets.record(partition.id, durable).await;
    }
    Ok(synced)
}

/// Starts an fsync of the log as it is now, in any role. The future waits for it.
pub(super) fn sync_on_request<E: Environment>(
    partition: &Rc<Partition<E>>,
) -> impl Future<Output = Result<(), ErrorCode>> + use<E> {
    let ((done, outcome), owned) = (oneshot(), partition.clone());
    // In a task of its own, because a flush must not be cancelled half-way.
    partition.env().spawn(async move {
        let flush = async {
            let log = owned.log()?;
            flush_and_record(&owned, &log)
                .await
                .map(drop)
                .map_err(|error| {
                    if log.has_failed() {
                        error!("cannot sync {owned}: {error}");
                        owned.report_log_error(&error);
                    }
                    error.code()
                })
        };
        done.send(flush.await);
    });
    async move { outcome.await.unwrap_or(Err(ErrorCode::KafkaStorageError)) }
}
