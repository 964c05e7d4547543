//! A follower's appends: the leader's batches are written unchanged, straight from the receive
//! buffer.
//!
//! Recovery treats missing offsets as a torn tail unless `log-bounds` allows gaps there. So batches
//! with compaction gaps are written, then fsynced, then allowed in `log-bounds`, and only then does
//! the log end move.

use bytes::Bytes;

use super::append::PendingWrite;
use super::{Log, LogState};
use crate::protocol::batch::{BatchHeader, Batches, HEADER_BYTES, ValidBatch};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::safety_rule::SafetyRule;
use crate::storage::bounds::Bounds;
use crate::storage::error::{AtPath, CopyError, LogError};
use crate::storage::folder::{LOG, file_name, parent_of};
use crate::storage::recent_batches::RecentBatches;
use crate::storage::transactions::TxnRole;

/// No real log reaches this offset, and sums of offsets below it cannot overflow.
const LAST_OFFSET: Offset = Offset(i64::MAX / 2);

impl<D: Disk> Log<D> {
    /// The epoch of the last record.
    #[cfg(test)]
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.epoch_at(self.log_end() + -1)
    }

    /// Appends the complete batches of a Fetch response, up to the first invalid one. They keep
    /// their offsets and epochs. Calls must not overlap each other or [`Self::append`].
    pub async fn append_fetched(
        &self,
        records: Bytes,
        fetched_under: LeaderEpoch,
        now_ms: i64,
    ) -> Result<(), CopyError> {
        let end = self.log_end();
        let is_empty = self.log_start() == end;
        let (headers, outcome) = check(&records, end, is_empty, fetched_under);
        if let Some(first) = headers.first().filter(|first| first.base_offset < end) {
            // DeleteRecords can leave the leader's log start inside a batch.
            self.restart_at(first.base_offset, now_ms).await?;
        }
        if is_empty {
            self.begin_first_copy(now_ms);
        }
        let is_compacted = self.config().cleanup_policy.compact;
        let has_removed_records =
            |it: &BatchHeader| is_compacted && it.record_count <= it.last_offset_delta;
        if (last_gap(end, headers.iter()).is_some() || headers.iter().any(has_removed_records))
            && SafetyRule::MissedDeletes.holds()
            && Box::pin(self.may_have_missed_deletes(now_ms)).await?
        {
            return Err(CopyError::MissedDeletes);
        }
        self.copy(&headers, records, now_ms).await?;
        outcome
    }

    /// Appends validated batches unchanged.
    pub(super) async fn copy(
        &self,
        mut rest: &[BatchHeader],
        mut records: Bytes,
        now_ms: i64,
    ) -> Result<(), LogError> {
        while !rest.is_empty() {
            let copied = self.copy_to_segment(rest, &mut records, now_ms).await?;
            rest = &rest[copied..];
            if !rest.is_empty() && self.has_too_many_rolled() {
                Box::pin(self.flush_rolled_inline()).await;
            }
        }
        Ok(())
    }

    /// Writes as many batches as fit the active segment, and returns the count. If none fits, it
    /// rolls.
    async fn copy_to_segment(
        &self,
        headers: &[BatchHeader],
        records: &mut Bytes,
        now_ms: i64,
    ) -> Result<usize, LogError> {
        let _snapshotter = match last_gap(self.log_end(), headers.iter()) {
            Some(_) => Some(self.snapshotter.lock().await),
            None => None,
        };
        let _writer = self.writer.lock().await;
        self.check_writable()?;
        let pending = self.state.borrow().plan_copy(headers, records, now_ms);
        if pending.batches.is_empty() {
            let is_empty = self.state.borrow().active.size_bytes() == 0;
            match is_empty {
                true => Box::pin(self.skip_to(headers[0].base_offset, now_ms)).await?,
                false => Box::pin(self.roll(now_ms)).await?,
            }
            return Ok(0);
        }
        let bytes = records.split_to(pending.size_bytes as usize);
        match last_gap(self.log_end(), pending.batches.iter().map(|at| &at.header)) {
            Some(gap_end) => {
                Box::pin(self.copy_with_gaps(&pending, bytes, gap_end, now_ms)).await?
            }
            None => {
                (self.write_batches(pending.size_bytes, vec![bytes], pending.end(), now_ms))
                    .await?;
                self.state.borrow_mut().commit_copy(&pending, now_ms);
            }
        }
        Ok(pending.batches.len())
    }

    async fn copy_with_gaps(
        &self,
        pending: &PendingWrite,
        bytes: Bytes,
        gap_end: Offset,
        now_ms: i64,
    ) -> Result<(), LogError> {
        self.undo_failed_write().await?;
        self.flush().await?;
        let _flusher = self.flusher.lock().await;
        self.sync_metadata().await?;
        self.write(pending.size_bytes, vec![bytes]).await?;
        let (file, segment) = {
            let active = &self.state.borrow().active;
            (active.open_file(), active.segment.clone())
        };
        if let Err(error) = file.sync_data().await.at(|| segment.path()) {
            // Recovery would read these bytes from the page cache, and assume that they are
            // durable.
            self.state.borrow_mut().active.has_trailing_bytes = true;
            let _ = self.truncate_trailing_bytes().await;
            return Err(self.fail(error));
        }
        self.allow_gaps_below(gap_end).await?;
        let state = &mut *self.state.borrow_mut();
        state.commit_copy(pending, now_ms);
        state.active.recent = RecentBatches::default();
        state.active.synced_bytes = state.active.size_bytes();
        state.raise_recovery_point(state.end);
        state.assert_invariants();
        Ok(())
    }

    /// Starts a segment at `base`, after a gap too wide for an index entry's relative offset.
    async fn skip_to(&self, base: Offset, now_ms: i64) -> Result<(), LogError> {
        self.leave_journal().await?;
        self.flush().await?;
        let _flusher = self.flusher.lock().await;
        self.sync_metadata().await?;
        self.truncate_trailing_bytes().await?;
        let skip = async {
            let name = file_name(base, LOG);
            self.folder.open(&name, OpenMode::Replace).await?;
            self.folder.sync().await?;
            self.allow_gaps_below(base).await?;
            self.state.borrow_mut().end = base;
            self.roll(now_ms).await
        };
        skip.await.map_err(|error| self.fail(error))
    }

    /// The log must be durable up to `offset`. The caller holds `snapshotter`.
    async fn allow_gaps_below(&self, offset: Offset) -> Result<(), LogError> {
        let bounds = Bounds {
            gaps_below: offset,
            ..self.state.borrow().bounds
        };
        // After an error the file may hold the old or the new value, so the log needs recovery.
        let written = bounds.write(&self.folder).await;
        written.map_err(|error| self.fail(error))?;
        self.state.borrow_mut().bounds = bounds;
        Ok(())
    }

    /// Makes `partition.metadata`, the folder's entries and the folder itself durable. The caller
    /// holds `writer` and `flusher`.
    pub(super) async fn sync_metadata(&self) -> Result<(), LogError> {
        self.check_writable()?;
        if self.state.borrow().unsynced.partition_metadata {
            self.sync_partition_metadata().await?;
        }
        let unsynced = self.state.borrow().unsynced;
        if unsynced.dir_entries {
            self.folder.sync().await.map_err(|error| self.fail(error))?;
        }
        if unsynced.folder {
            let parent = parent_of(&self.folder.dir);
            let synced = self.folder.disk.sync_dir(parent).await.at(|| parent);
            synced.map_err(|error| self.fail(error))?;
        }
        let unsynced = &mut self.state.borrow_mut().unsynced;
        (unsynced.dir_entries, unsynced.folder) = (false, false);
        Ok(())
    }
}

impl<D: Disk> LogState<D> {
    /// The prefix of the batches that fits the active segment. Only control batches carry their
    /// records.
    fn plan_copy(&self, headers: &[BatchHeader], records: &Bytes, now_ms: i64) -> PendingWrite {
        let mut pending = PendingWrite::default();
        for header in headers {
            let is_too_far = header.last_offset() - self.active.segment.base > i32::MAX.into();
            if is_too_far || self.needs_roll(&pending, header, now_ms) {
                break;
            }
            let position = pending.size_bytes as usize;
            pending.size_bytes += header.size_bytes() as u64;
            pending.batches.push(ValidBatch {
                header: *header,
                records: match header.is_control() {
                    true => records.slice(position + HEADER_BYTES..pending.size_bytes as usize),
                    false => Bytes::new(),
                },
                bumps_epoch: false,
            });
        }
        pending
    }

    fn commit_copy(&mut self, pending: &PendingWrite, now_ms: i64) {
        let first_epoch = pending.batches[0].header.leader_epoch;
        self.epochs_file_is_stale |= self.epochs.drop_unwritten_after(first_epoch, self.end);
        for ValidBatch {
            header, records, ..
        } in &pending.batches
        {
            if header.has_producer_id() {
                let max_producers = self.config.max_producer_ids_per_partition;
                (self.producers).record(
                    header,
                    TxnRole::of(header, records),
                    now_ms,
                    max_producers,
                );
            }
        }
        self.apply_written(pending, now_ms);
    }
}

/// The headers of the batches that may follow a log that ends at `end`, and the error that stopped
/// at the next batch.
fn check(
    records: &[u8],
    mut end: Offset,
    is_empty: bool,
    fetched_under: LeaderEpoch,
) -> (Vec<BatchHeader>, Result<(), CopyError>) {
    let mut headers: Vec<BatchHeader> = Vec::new();
    let log_end = end;
    let outcome = Batches::new(records).try_for_each(|batch| {
        let batch = batch?;
        batch.verify_checksum()?;
        let (header, found) = (batch.header, batch.header.base_offset);
        if header.leader_epoch > fetched_under {
            return Err(CopyError::LaterEpoch {
                found: header.leader_epoch,
                fetched_under,
            });
        }
        let may_overlap = is_empty && headers.is_empty();
        let lowest = if may_overlap { Offset(0) } else { end };
        if !(lowest..LAST_OFFSET).contains(&found)
            || header.last_offset_delta < 0
            || header.last_offset() < end
        {
            return Err(CopyError::Misplaced { found, end });
        }
        end = header.last_offset() + 1;
        headers.push(header);
        Ok(())
    });
    // The CRC does not cover the base offset, so a batch after a gap is accepted only if the next
    // batch confirms it. The leader has already checked the first batch of a response.
    let follows_gap = match &headers[..] {
        [.., before, last] => last.base_offset > before.last_offset() + 1,
        [only] => only.base_offset > log_end && matches!(outcome, Err(CopyError::Misplaced { .. })),
        [] => false,
    };
    if follows_gap {
        headers.pop();
    }
    (headers, outcome)
}

/// The end of the last offset gap, if appending these batches at `end` would leave any.
fn last_gap<'a>(mut end: Offset, headers: impl Iterator<Item = &'a BatchHeader>) -> Option<Offset> {
    let mut gap_end = None;
    for header in headers {
        if header.base_offset > end {
            gap_end = Some(header.base_offset);
        }
        end = header.last_offset() + 1;
    }
    gap_end
}
