//! What a partition does as follower: says what to fetch, and carries out the leader's replies.

use bytes::Bytes;
use tracing::{info, warn};

use super::Partition;
use super::writer::Writer;
use crate::broker::time::stamp_ms;
use crate::metadata::LogSummary;
use crate::protocol::{ErrorCode, Offset};
use crate::replication::{FetchPosition, FetchReply, FollowerAction};
use crate::runtime::{self, Sender, steady_ms};
use crate::storage::{CopyError, LogError};

pub(super) struct Fetched {
    asked: FetchPosition,
    reply: FetchReply,
    records: Bytes,
    done: Sender<Result<(), ErrorCode>>,
}

impl Partition {
    /// `None` unless this is a follower whose log is open and not being changed.
    pub fn next_fetch(&self) -> Option<FetchPosition> {
        if self.role_is_stale.get() || !self.fetched.borrow().is_empty() {
            return None;
        }
        let log = self.log().ok().filter(|log| !log.has_failed())?;
        self.ask(|replica| replica.next_fetch(&*log))?
    }

    /// Queues the leader's reply now. The future waits until it has been carried out, along with any
    /// sync that `flush.messages` asks for.
    pub fn handle_fetched(
        &self,
        asked: FetchPosition,
        reply: FetchReply,
        records: Bytes,
    ) -> impl Future<Output = Result<(), ErrorCode>> + use<> {
        let (done, outcome) = runtime::oneshot();
        if self.log().is_ok() {
            self.fetched.borrow_mut().push(Fetched {
                asked,
                reply,
                records,
                done,
            });
            self.work.notify();
        }
        async move { outcome.await.unwrap_or(Err(ErrorCode::KafkaStorageError)) }
    }

    /// How far the log reaches, if the controller needs to know.
    pub(in crate::broker) fn log_summary(&self) -> Option<LogSummary> {
        let log = self.log().ok().filter(|_| !self.role_is_stale.get())?;
        let report = self.ask(|replica| replica.log_report(&*log))??;
        Some(LogSummary::new(
            self.id,
            report.leader_epoch,
            report.last_epoch,
            report.log_end,
            |epoch| log.end_of_epoch(epoch),
        ))
    }
}

impl Writer<'_> {
    /// Carries out the first of the queued replies. False if there is none.
    pub(super) async fn follow(&self) -> bool {
        let Self { partition, log, .. } = *self;
        let take = |it: &mut Fetched| (it.asked, it.reply, std::mem::take(&mut it.records));
        let first = partition.fetched.borrow_mut().first_mut().map(take);
        let Some((asked, reply, records)) = first else {
            return false;
        };
        let step = partition.step(|replica| replica.handle_reply(&asked, reply, log));
        let outcome = match step.unwrap_or(FollowerAction::Ignore) {
            FollowerAction::Ignore => Ok(()),
            FollowerAction::Append => self.append_fetched(records, &asked).await,
            step @ (FollowerAction::Truncate(offset) | FollowerAction::Restart(offset)) => {
                let cut = Box::pin(self.cut(offset, step == FollowerAction::Restart(offset))).await;
                cut.map_err(|error| self.failed_to_write(&error))
            }
        };
        let fetched = partition.fetched.borrow_mut().remove(0);
        fetched.done.send(outcome);
        true
    }

    async fn append_fetched(&self, records: Bytes, asked: &FetchPosition) -> Result<(), ErrorCode> {
        let Self { partition, log, .. } = *self;
        if !records.is_empty() {
            let appended = log
                .append_fetched(records, asked.leader_epoch, stamp_ms())
                .await;
            let now_ms = steady_ms();
            partition.step(|replica| replica.handle_written(log, now_ms));
            // The next fetch has to wait for it anyway.
            if self.sync_due_ms() == Some(i64::MIN) {
                self.sync_now().await;
            }
            self.after_write(now_ms);
            if partition.is_in_sync() {
                log.end_first_copy();
            }
            match appended {
                Ok(()) => self.wrote(),
                Err(CopyError::Storage(error)) => {
                    let start = partition.ask(|it| it.log_start_to_adopt(log)).flatten();
                    self.make_room(&error, start).await;
                    return Err(self.failed_to_write(&error));
                }
                Err(error @ CopyError::MissedDeletes) => {
                    warn!("{partition} is fetched anew: {error}");
                    let cut = Box::pin(self.cut(Offset(0), true)).await;
                    return cut.map_err(|error| self.failed_to_write(&error));
                }
                Err(error) => {
                    warn!(
                        "{partition} refuses what node {} sent: {error}",
                        asked.leader
                    );
                    return Err(ErrorCode::CorruptMessage);
                }
            }
        }
        if let Some(start) = partition.ask(|it| it.log_start_to_adopt(log)).flatten() {
            let deleted = Box::pin(log.delete_before(start)).await;
            deleted.map_err(|error| error.code())?;
            partition.free_deleted_records(self.shard);
        }
        Ok(())
    }

    /// A follower has no retention of its own, so on a full disk it must still follow its leader's.
    async fn make_room(&self, error: &LogError, start: Option<Offset>) {
        if let Some(start) = start.filter(|_| error.is_disk_full()) {
            // The write that failed is tried again, and reports any fault that remains.
            let _ = Box::pin(self.log.remove_segments_up_to(start, stamp_ms())).await;
        }
    }

    async fn cut(&self, offset: Offset, restart: bool) -> Result<(), LogError> {
        let Self { partition, log, .. } = *self;
        let (old_end, committed) = (log.log_end(), partition.high_watermark());
        let outcome = match restart {
            true => log.restart_at(offset, stamp_ms()).await,
            false => log.truncate(offset, stamp_ms()).await,
        };
        if let Err(error) = &outcome {
            self.make_room(error, restart.then_some(old_end)).await;
        }
        partition.step(|replica| replica.handle_truncated(log));
        self.shard.write_checkpoints_soon();
        // A log that is fetched anew from 0 gets its records back.
        if log.log_end() < committed && !(restart && offset == Offset(0)) {
            warn!(
                "{partition} has lost committed records, up to offset {committed}, that its leader lacks"
            );
        }
        if outcome.is_ok() {
            let (start, end) = (log.log_start(), log.log_end());
            info!(
                "{partition} ended at offset {old_end}; to agree with its leader it now holds {start}..{end}"
            );
        }
        outcome
    }
}
