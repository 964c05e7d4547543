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

const FILE: NumbersFile<2> = NumbersFile {
    name: "last-caught-up",
    keys: ["time_ms", "high_watermark"],
};
/// With a very short `delete.retention.ms`, a follower must still be able to copy a whole log.
const LEAST_PAUSE_MS: i64 = 60_000;
/// The file lags by at most this fraction of `delete.retention.ms`, unless that is very short.
const WRITES_PER_RETENTION: i64 = 16;
const LEAST_WRITE_INTERVAL_MS: i64 = 5_000;

/// It outlasts a truncation, unlike the log's other state.
#[derive(Clone, Copy, Default)]
pub(super) struct CaughtUp {
    /// The time, and a log end below which it does not hold. `None` until this run has noted one.
    last: Option<(i64, Offset)>,
    /// The time in the file, if this run wrote it.
    stored_ms: Option<i64>,
    /// The log was empty, and has not caught up since.
    is_first_copy: bool,
}

impl<D: Disk> Log<D> {
    /// Notes that at `time_ms` this replica was in the ISR.
    pub fn note_caught_up(&self, high_watermark: Offset, time_ms: i64) {
        self.caught_up.update(|it| CaughtUp {
            last: Some((time_ms, high_watermark)),
            is_first_copy: false,
            ..it
        });
    }

    /// An empty log holds nothing that a missed tombstone or marker could concern.
    pub(super) fn begin_first_copy(&self, now_ms: i64) {
        self.caught_up.set(CaughtUp {
            last: Some((now_ms, self.log_end())),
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
        self.store_caught_up(interval_ms.max(LEAST_WRITE_INTERVAL_MS))
            .await;
    }

    /// Writes the file of a compacted log, if that lags by `lag_ms` or more.
    pub(super) async fn store_caught_up(&self, lag_ms: i64) {
        let noted = self.caught_up.get();
        let Some((time_ms, high_watermark)) = noted.last else {
            return;
        };
        let is_due =
            (noted.stored_ms).is_none_or(|stored_ms| (time_ms - stored_ms).abs() >= lag_ms);
        if !is_due || !self.config().cleanup_policy.compact {
            return;
        }
        let _turn = self.upkeep.lock().await;
        if self.check_writable().is_ok() {
            let stored_ms = Some(time_ms);
            self.caught_up.update(|it| CaughtUp { stored_ms, ..it });
            let text = FILE.to_text([time_ms, high_watermark.0]);
            // A file that is old or lost costs at most a needless copy.
            let _ = self.folder.write(FILE.name, text, Durability::Cached).await;
        }
    }

    /// Whether compaction may have removed a tombstone or a marker that this log needs.
    pub(super) async fn may_have_missed_deletes(&self, now_ms: i64) -> Result<bool, LogError> {
        let retention_ms = self.config().delete_retention_ms;
        if !self.caught_up.get().is_first_copy {
            return Ok(now_ms.saturating_sub(self.caught_up_ms(now_ms).await?) >= retention_ms);
        }
        // A first copy may take any time, as long as it goes on and its transactions end.
        let since_ms = now_ms.saturating_sub(retention_ms.max(LEAST_PAUSE_MS));
        let written_ms = self.state.borrow().active.segment.written_ms.get();
        let has_paused = written_ms < since_ms && self.log_start() < self.log_end();
        Ok(has_paused || self.transaction_idle_since(since_ms).is_some())
    }

    /// Without a note that fits the log, the time of its newest records stands in.
    async fn caught_up_ms(&self, now_ms: i64) -> Result<i64, LogError> {
        let mut last = self.caught_up.get().last;
        if last.is_none() {
            let bytes = self.folder.read(FILE.name).await?.unwrap_or_default();
            last = (FILE.parse(&bytes)).map(|[time_ms, offset]| (time_ms, Offset(offset)));
        }
        let time_ms = match last.filter(|(_, offset)| *offset <= self.log_end()) {
            Some((time_ms, _)) => time_ms,
            None => {
                let has_batches = |it: &&Rc<Segment<D>>| it.size_bytes.get() > 0;
                let newest = (self.state.borrow().segments().filter(has_batches).last()).cloned();
                match newest {
                    Some(segment) => self.newest_ms(&segment).await?,
                    None => now_ms,
                }
            }
        };
        // What is copied from here on must not make the absence look shorter.
        let last = Some((time_ms, self.log_end()));
        self.caught_up.update(|it| CaughtUp { last, ..it });
        Ok(time_ms)
    }
}
