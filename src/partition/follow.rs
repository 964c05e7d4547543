//! The follower's writes: where to fetch from, and applying the leader's replies to the log.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use tracing::{info, warn};

use super::context::CheckpointWrite;
use super::env::Environment;
use super::failure::WriteFailures;
use super::flush::Flusher;
use super::open_log::{OpenLog, QueuedReply};
use super::state::Partition;
use super::{retention, tiering};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset};
use crate::replication::{FetchPosition, FetchReply, FollowerAction};
use crate::runtime::oneshot;
use crate::safety_rule::SafetyRule;
use crate::storage::snapshot::ProducerState;
use crate::storage::{CopyError, LogError};

/// `None` unless this is a follower whose log is open and not being written.
pub(super) fn next_fetch<E: Environment>(partition: &Partition<E>) -> Option<FetchPosition> {
    let open = partition.open_log().ok()?;
    if open.role_is_stale.get() || !open.replies.borrow().is_empty() || open.log.has_failed() {
        return None;
    }
    open.replication.borrow().next_fetch(&*open.log)
}

/// Enqueues the leader's reply. The future waits until it has been applied, and synced if
/// `flush.messages` asks for that.
pub(super) fn enqueue_reply<E: Environment>(
    partition: &Partition<E>,
    asked: FetchPosition,
    reply: FetchReply,
    records: Bytes,
) -> impl Future<Output = Result<(), ErrorCode>> + use<E> {
    let (done, outcome) = oneshot();
    if let Ok(open) = partition.open_log() {
        partition.traffic.add_load(1, records.len());
        open.replies.borrow_mut().push_back(QueuedReply {
            asked,
            reply,
            records,
            done,
        });
        partition.has_work.notify();
    }
    async move { outcome.await.unwrap_or(Err(ErrorCode::KafkaStorageError)) }
}

pub(super) struct FollowerWriter<'a, E: Environment> {
    pub partition: &'a Rc<Partition<E>>,
    pub open: &'a OpenLog<E::Disk>,
    pub flusher: &'a Flusher<'a, E>,
    pub failures: &'a WriteFailures,
    /// The latest leader epoch in which the log was found to match the leader's.
    pub matched_in: Cell<LeaderEpoch>,
}

impl<E: Environment> FollowerWriter<'_, E> {
    /// Applies the first of the queued replies. False if there is none.
    pub async fn apply_next_reply(&self) -> bool {
        let (partition, open) = (self.partition, self.open);
        let take = |it: &mut QueuedReply| (it.asked, it.reply, std::mem::take(&mut it.records));
        let first = open.replies.borrow_mut().front_mut().map(take);
        let Some((asked, reply, records)) = first else {
            return false;
        };
        let action = match self.unverifiable_from(&asked, reply) {
            Some(offset) => FollowerAction::Truncate(offset),
            None => partition.step(open, |it| it.handle_reply(&asked, reply, &*open.log)),
        };
        if action == FollowerAction::Append {
            self.matched_in.set(asked.leader_epoch);
        }
        let outcome = match action {
            FollowerAction::Ignore => Ok(()),
            FollowerAction::Append => self.append(records, &asked).await,
            FollowerAction::Truncate(offset) => Box::pin(self.truncate(offset, None)).await,
            FollowerAction::Restart(offset) => {
                Box::pin(self.truncate(offset, Some(&ProducerState::default()))).await
            }
            FollowerAction::RestartFromRemote(lowest) => {
                match tiering::restart_point(partition, lowest) {
                    Some((offset, producers)) => {
                        Box::pin(self.truncate(offset, Some(&producers))).await
                    }
                    None => Err(ErrorCode::OffsetMovedToTieredStorage),
                }
            }
        };
        if let Some(applied) = open.replies.borrow_mut().pop_front() {
            applied.done.send(outcome);
        }
        true
    }

    /// Where to truncate if leader epochs may not show that the logs diverge.
    ///
    /// Compaction can remove the first batches of an epoch. A leader that copied its log after that
    /// places the start of the epoch too late, and would let this follower keep records that were never
    /// committed. So a follower that has missed commits fetches all above its high watermark again.
    fn unverifiable_from(&self, asked: &FetchPosition, reply: FetchReply) -> Option<Offset> {
        let (partition, committed) = (self.partition, self.partition.high_watermark());
        // A follower that has reached the leader's high watermark may be joining the ISR.
        let is_behind = match reply {
            FetchReply::Records { high_watermark, .. } => asked.offset < high_watermark,
            FetchReply::Diverging { .. } => true,
            FetchReply::OutOfRange { .. } | FetchReply::MovedToRemote { .. } => false,
        };
        let is_in_doubt = self.matched_in.get() != asked.leader_epoch
            && is_behind
            && asked.last_epoch < asked.leader_epoch
            && committed < asked.offset
            && partition.config().cleanup_policy.compact
            && !partition.is_in_isr_or_elr()
            && SafetyRule::RefetchAboveHighWatermark.holds();
        let next = || self.open.replication.borrow().next_fetch(&*self.open.log);
        (is_in_doubt && next() == Some(*asked)).then_some(committed)
    }

    async fn append(&self, records: Bytes, asked: &FetchPosition) -> Result<(), ErrorCode> {
        let (partition, log) = (self.partition, &*self.open.log);
        let leaders_start = || self.open.replication.borrow().log_start_to_adopt(log);
        if !records.is_empty() {
            let timestamp_ms = partition.context.timestamp_ms();
            let appended = (log.append_fetched(records, asked.leader_epoch, timestamp_ms)).await;
            let now_ms = partition.env().steady_ms();
            partition.step(self.open, |it| it.handle_written(log, now_ms));
            // The next fetch acknowledges these records, so it has to wait for the fsync anyway.
            self.flusher.sync_if_awaited().await;
            self.flusher.after_write(now_ms);
            if partition.is_in_isr() {
                log.end_first_copy();
            }
            match appended {
                Ok(()) => self.failures.note_success(partition),
                Err(CopyError::Storage(error)) => {
                    self.free_space(&error, leaders_start()).await;
                    return Err(self.failures.note_failure(partition, &error));
                }
                Err(error @ CopyError::MissedDeletes) => {
                    warn!("{partition} is fetched anew: {error}");
                    return Box::pin(self.truncate(Offset(0), Some(&ProducerState::default())))
                        .await;
                }
                Err(error) => {
                    let leader = asked.leader;
                    warn!("{partition} refuses what node {leader} sent: {error}");
                    return Err(ErrorCode::CorruptMessage);
                }
            }
        }
        if let Some(start) = leaders_start() {
            let deleted = Box::pin(log.delete_before(start)).await;
            deleted.map_err(|error| error.code())?;
            retention::apply_in_background(partition);
        }
        Ok(())
    }

    /// A follower has no retention of its own, so on a full disk it must still follow its leader's.
    async fn free_space(&self, error: &LogError, start: Option<Offset>) {
        if let Some(start) = start.filter(|_| error.is_disk_full()) {
            let timestamp_ms = self.partition.context.timestamp_ms();
            // The failed write is tried again, and reports any fault that remains.
            let _ = Box::pin(self.open.log.remove_segments_up_to(start, timestamp_ms)).await;
        }
    }

    /// Truncates the log to `offset`. With `producers`, drops all of it and starts again at `offset`
    /// with that state.
    async fn truncate(
        &self,
        offset: Offset,
        producers: Option<&ProducerState>,
    ) -> Result<(), ErrorCode> {
        let (partition, log) = (self.partition, &*self.open.log);
        let (old_end, committed) = (log.log_end(), partition.high_watermark());
        let timestamp_ms = partition.context.timestamp_ms();
        let restart = producers.is_some();
        let outcome = match producers {
            Some(producers) => log.restart_with(offset, producers, timestamp_ms).await,
            None => log.truncate(offset, timestamp_ms).await,
        };
        if let Err(error) = &outcome {
            partition.report_log_error(error);
            // A log that lacked records which its leader has could still be elected.
            self.free_space(error, restart.then_some(old_end.min(offset)))
                .await;
        }
        partition.step(self.open, |it| it.handle_truncated(log));
        drop(partition.write_checkpoints(CheckpointWrite::Soon));
        // A log that is fetched anew from 0 gets its records back.
        if log.log_end() < committed && !(restart && offset == Offset(0)) {
            warn!(
                "{partition} has lost committed records, up to offset {committed}, that its leader lacks"
            );
        }
        outcome.map_err(|error| self.failures.note_failure(partition, &error))?;
        let (start, end) = (log.log_start(), log.log_end());
        info!(
            "{partition} ended at offset {old_end}; to agree with its leader it now holds {start}..{end}"
        );
        Ok(())
    }
}
