//! Decides whether a follower that has lagged can safely resume fetching from a compacted leader.
//!
//! Compaction changes only committed records, and retains a tombstone or a marker for
//! `delete.retention.ms` after the first pass that sees it. So for that long after a replica last
//! had every committed record, the leader still has each tombstone and marker that the replica
//! lacks. After that, the follower could keep a deleted key, or apply a producer's next marker to
//! an earlier transaction.

use std::rc::Rc;

use super::Log;
use crate::protocol::Offset;
use crate::runtime::Disk;
use crate::storage::error::LogError;
use crate::storage::folder::Durability;
use crate::storage::numbers::NumbersFile;
use crate::storage::segment::Segment;

const FILE: NumbersFile<3> = NumbersFile {
    name: "last-caught-up",
    keys: ["time_ms", "high_watermark", "delete_retention_ms"],
};
/// The pause always allowed in a first copy, so that it can finish under a very short
/// `delete.retention.ms`.
const MIN_PAUSE_MS: i64 = 60_000;
/// The file lags by at most this fraction of `delete.retention.ms`, unless that is very short.
const WRITES_PER_RETENTION: i64 = 16;
const MIN_WRITE_INTERVAL_MS: i64 = 5_000;

/// A time at which the log held every committed record.
#[derive(Clone, Copy)]
struct CaughtUpRecord {
    time_ms: i64,
    /// The record is invalid if the log has since been truncated below this.
    high_watermark: Offset,
    /// The setting at that time. Raising it later does not bring back removed tombstones.
    delete_retention_ms: i64,
}

/// Kept outside `LogState`, which a truncation replaces.
#[derive(Clone, Copy, Default)]
pub(super) struct CaughtUp {
    /// `None` until this run has created or loaded a record.
    last: Option<CaughtUpRecord>,
    /// The time in the file, if this run wrote it.
    stored_ms: Option<i64>,
    /// The log started empty, and has not caught up since.
    is_first_copy: bool,
}

impl<D: Disk> Log<D> {
    fn record(&self, high_watermark: Offset, time_ms: i64) -> CaughtUpRecord {
        CaughtUpRecord {
            time_ms,
            high_watermark,
            delete_retention_ms: self.config().delete_retention_ms,
        }
    }

    /// Records that this replica was in the ISR at `time_ms`.
    pub fn note_caught_up(&self, high_watermark: Offset, time_ms: i64) {
        self.caught_up.update(|it| CaughtUp {
            last: Some(self.record(high_watermark, time_ms)),
            is_first_copy: false,
            ..it
        });
    }

    /// An empty log has no record that a missed tombstone or marker could apply to.
    pub(super) fn begin_first_copy(&self, now_ms: i64) {
        self.caught_up.set(CaughtUp {
            last: Some(self.record(self.log_end(), now_ms)),
            stored_ms: None,
            is_first_copy: true,
        });
    }

    /// Records that the replica has joined the ISR, at an unknown time.
    pub fn end_first_copy(&self) {
        self.caught_up.update(|it| CaughtUp {
            is_first_copy: false,
            ..it
        });
    }

    pub async fn store_caught_up_if_due(&self) {
        let interval_ms = self.config().delete_retention_ms / WRITES_PER_RETENTION;
        self.store_caught_up(interval_ms.max(MIN_WRITE_INTERVAL_MS))
            .await;
    }

    /// Writes `last-caught-up` for a compacted log, if the file lags by `lag_ms` or more.
    pub(super) async fn store_caught_up(&self, lag_ms: i64) {
        let current = self.caught_up.get();
        let Some(record @ CaughtUpRecord { time_ms, .. }) = current.last else {
            return;
        };
        let is_due =
            (current.stored_ms).is_none_or(|stored_ms| (time_ms - stored_ms).abs() >= lag_ms);
        if !is_due || !self.config().cleanup_policy.compact {
            return;
        }
        let _guard = self.snapshotter.lock().await;
        if self.check_writable().is_ok() {
            let stored_ms = Some(time_ms);
            self.caught_up.update(|it| CaughtUp { stored_ms, ..it });
            let text = FILE.to_text([time_ms, record.high_watermark.0, record.delete_retention_ms]);
            // A stale or lost file at worst makes the follower fetch the whole log again.
            let _ = self.folder.write(FILE.name, text, Durability::Cached).await;
        }
    }

    /// Whether compaction may have removed a tombstone or a marker that this log needs.
    pub(super) async fn may_have_missed_deletes(&self, now_ms: i64) -> Result<bool, LogError> {
        let retention_ms = self.config().delete_retention_ms;
        if !self.caught_up.get().is_first_copy {
            let record = self.last_record(now_ms).await?;
            let absent_ms = now_ms.saturating_sub(record.time_ms);
            return Ok(absent_ms >= retention_ms.min(record.delete_retention_ms));
        }
        // A first copy may take any time, provided that it does not pause and no transaction in it
        // stays idle.
        let since_ms = now_ms.saturating_sub(retention_ms.max(MIN_PAUSE_MS));
        let written_ms = self.state.borrow().active.segment.written_ms.get();
        let has_paused = written_ms < since_ms && self.log_start() < self.log_end();
        Ok(has_paused || self.transaction_idle_since(since_ms).is_some())
    }

    /// If there is no valid record, falls back to the timestamp of the log's newest batch.
    async fn last_record(&self, now_ms: i64) -> Result<CaughtUpRecord, LogError> {
        let mut last = self.caught_up.get().last;
        if last.is_none() {
            let bytes = self.folder.read(FILE.name).await?.unwrap_or_default();
            last =
                (FILE.parse(&bytes)).map(|[time_ms, offset, delete_retention_ms]| CaughtUpRecord {
                    time_ms,
                    high_watermark: Offset(offset),
                    delete_retention_ms,
                });
        }
        let record = match last.filter(|record| record.high_watermark <= self.log_end()) {
            Some(record) => record,
            None => {
                let has_batches = |it: &&Rc<Segment<D>>| it.size_bytes.get() > 0;
                let newest = (self.state.borrow().segments().filter(has_batches).last()).cloned();
                let time_ms = match newest {
                    Some(segment) => self.newest_ms(&segment).await?,
                    None => now_ms,
                };
                self.record(self.log_end(), time_ms)
            }
        };
        let last = Some(record);
        self.caught_up.update(|it| CaughtUp { last, ..it });
        Ok(record)
    }
}
