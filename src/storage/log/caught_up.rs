//! Decides whether a follower that was away can still catch up with a compacted leader.
//!
//! Compaction touches only committed records, and keeps a tombstone or a marker for
//! `delete.retention.ms` from the first pass that sees it. So for that long after a log last held
//! every committed record, none that it lacks can be gone. Later, the follower could keep a deleted
//! key, or take a producer's next marker for the end of an earlier transaction.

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
/// With a very short `delete.retention.ms`, a follower must still be able to copy a whole log.
const MIN_PAUSE_MS: i64 = 60_000;
/// The file lags by at most this fraction of `delete.retention.ms`, unless that is very short.
const WRITES_PER_RETENTION: i64 = 16;
const MIN_WRITE_INTERVAL_MS: i64 = 5_000;

/// A time at which the log held every committed record.
#[derive(Clone, Copy)]
struct CaughtUpRecord {
    time_ms: i64,
    /// The note does not hold for a log that has become shorter than this.
    high_watermark: Offset,
    /// As it was then. Raising it does not bring back what is gone.
    delete_retention_ms: i64,
}

/// It outlasts a truncation, unlike the log's other state.
#[derive(Clone, Copy, Default)]
pub(super) struct CaughtUp {
    /// `None` until this run has made or read one.
    last: Option<CaughtUpRecord>,
    /// The time in the file, if this run wrote it.
    stored_ms: Option<i64>,
    /// The log was empty, and has not caught up since.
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

    /// Notes that at `time_ms` this replica was in the ISR.
    pub fn note_caught_up(&self, high_watermark: Offset, time_ms: i64) {
        self.caught_up.update(|it| CaughtUp {
            last: Some(self.record(high_watermark, time_ms)),
            is_first_copy: false,
            ..it
        });
    }

    /// An empty log holds nothing that a missed tombstone or marker could concern.
    pub(super) fn begin_first_copy(&self, now_ms: i64) {
        self.caught_up.set(CaughtUp {
            last: Some(self.record(self.log_end(), now_ms)),
            stored_ms: None,
            is_first_copy: true,
        });
    }

    /// Notes that the replica has reached the ISR, at a time that is not known.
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

    /// Writes the file of a compacted log, if that lags by `lag_ms` or more.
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
            // A file that is old or lost costs at most a needless copy.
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
        // A first copy may take any time, as long as it goes on and its transactions end.
        let since_ms = now_ms.saturating_sub(retention_ms.max(MIN_PAUSE_MS));
        let written_ms = self.state.borrow().active.segment.written_ms.get();
        let has_paused = written_ms < since_ms && self.log_start() < self.log_end();
        Ok(has_paused || self.transaction_idle_since(since_ms).is_some())
    }

    /// Without a note that fits the log, the time of its newest records stands in.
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
