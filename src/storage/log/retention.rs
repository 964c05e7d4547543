//! Retention and DeleteRecords: advances the log start, and deletes the segments below it.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Log;
use crate::config::Retention;
use crate::protocol::Offset;
use crate::protocol::batch::HEADER_BYTES;
use crate::runtime::Disk;
use crate::storage::bounds::Bounds;
use crate::storage::error::{LogError, ReadError};
use crate::storage::expected_segments;
use crate::storage::folder::{LOG, file_name};
use crate::storage::index::newest_record_ms;
use crate::storage::segment::Segment;

#[derive(Clone, Copy, Default)]
struct RetentionLimits {
    /// A segment expires if it ends at or before this offset or the log start.
    start: Offset,
    /// A segment expires if the log is at least this large without it.
    size_bytes: Option<u64>,
    /// A segment expires if all its records are older than this.
    before_ms: Option<i64>,
}

/// A damaged segment counts as empty: its length may be anything, and must not expire good
/// segments.
fn counted_bytes<D: Disk>(segment: &Segment<D>) -> u64 {
    match segment.damage() {
        Some(_) => 0,
        None => segment.size_bytes.get(),
    }
}

impl<D: Disk> Log<D> {
    /// Deletes the oldest segments while they exceed `retention.ms` or `retention.bytes`, or lie
    /// wholly below the log start. Records at or above `below` are kept. Returns the number
    /// deleted.
    pub async fn apply_retention(&self, below: Offset, now_ms: i64) -> Result<usize, LogError> {
        self.apply_limits(self.config().retention(), below, now_ms)
            .await
    }

    /// Like [`Self::apply_retention`], with other limits.
    pub async fn apply_limits(
        &self,
        Retention { ms, bytes }: Retention,
        below: Offset,
        now_ms: i64,
    ) -> Result<usize, LogError> {
        let limits = RetentionLimits {
            start: Offset(0),
            size_bytes: bytes.map(|bytes| bytes as u64),
            before_ms: ms.map(|age_ms| now_ms.saturating_sub(age_ms)),
        };
        self.remove_expired(limits, below, now_ms).await
    }

    /// Deletes exactly the segments that end at or before `start`. This works on a full disk.
    pub async fn remove_segments_up_to(
        &self,
        start: Offset,
        now_ms: i64,
    ) -> Result<usize, LogError> {
        let limits = RetentionLimits {
            start,
            ..RetentionLimits::default()
        };
        self.remove_expired(limits, start, now_ms).await
    }

    async fn remove_expired(
        &self,
        limits: RetentionLimits,
        below: Offset,
        now_ms: i64,
    ) -> Result<usize, LogError> {
        let _guard = self.maintenance.lock().await;
        self.check_writable()?;
        let mut new_start = Offset(0);
        // Segments found expired before an error are still deleted, since freeing space may cure
        // the error.
        let searched = self
            .find_expired(&mut new_start, limits, below, now_ms)
            .await;
        let removed = self.remove_segments_before(new_start).await?;
        searched.map(|()| removed)
    }

    /// Whether retention, compaction, mending or a truncation is running, so that another would
    /// wait.
    pub fn is_under_maintenance(&self) -> bool {
        self.maintenance.try_lock().is_err()
    }

    /// Advances `new_start` past the expired segments, and rolls the active segment if it has
    /// expired.
    async fn find_expired(
        &self,
        new_start: &mut Offset,
        limits: RetentionLimits,
        below: Offset,
        now_ms: i64,
    ) -> Result<(), LogError> {
        let is_large = |bytes: u64| limits.size_bytes.is_some_and(|limit| bytes >= limit);
        // Each size is taken once. If damage were found between adding a size and subtracting it, the
        // rest of the log would seem larger than it is.
        let sizes = match is_large(self.size_bytes()) {
            true => self.checked_sizes().await,
            false => BTreeMap::new(),
        };
        let mut left_bytes: u64 = sizes.values().sum();
        loop {
            let (segment, end) = self.state.borrow().segment_with(*new_start);
            if end > below || end == segment.base {
                return Ok(());
            }
            left_bytes -= sizes.get(&segment.base).unwrap_or(&0);
            let is_expired = end <= self.log_start().max(limits.start)
                || is_large(left_bytes)
                || match limits.before_ms {
                    Some(before_ms) => self.is_older(&segment, end, before_ms).await?,
                    None => false,
                };
            if !is_expired || !self.close_segment(&segment, end, now_ms).await? {
                return Ok(());
            }
            *new_start = end;
            self.folder.disk.yield_if_needed().await;
        }
    }

    /// By base offset, the sizes of the segments whose files end with a complete batch.
    async fn checked_sizes(&self) -> BTreeMap<Offset, u64> {
        let segments: Vec<_> = self.state.borrow().segments().cloned().collect();
        let mut sizes = BTreeMap::new();
        for segment in segments {
            // Loading the indexes validates the end of the file, once.
            if segment.largest(self.interval_bytes()).await.is_ok() {
                sizes.insert(segment.base, counted_bytes(&segment));
            }
        }
        sizes
    }

    /// Whether all the records that the segment should have are older than `before_ms`. Followers
    /// delete whatever their leader deletes, so a file that has lost its end must not look old.
    async fn is_older(
        &self,
        segment: &Rc<Segment<D>>,
        end: Offset,
        before_ms: i64,
    ) -> Result<bool, LogError> {
        if self.newest_ms(segment).await? >= before_ms {
            return Ok(false);
        }
        let is_from_this_run = segment.began_empty && segment.size_bytes.get() > 0;
        if is_from_this_run || segment.damage().is_some() {
            return Ok(true);
        }
        let gaps_below = self.state.borrow().bounds.gaps_below;
        match self.scan_past_time_index(segment).await {
            Ok((newest_ms, _)) if newest_ms >= before_ms => Ok(false),
            Ok((_, reached)) if reached.max(gaps_below) >= end => Ok(true),
            Ok(_) | Err(LogError::Damaged(_)) => {
                Ok(self.written_before_ms(segment).await? < before_ms)
            }
            Err(error) => Err(error),
        }
    }

    /// The newest timestamp from the last time index entry on, and the offset after the last batch.
    async fn scan_past_time_index(
        &self,
        segment: &Rc<Segment<D>>,
    ) -> Result<(i64, Offset), LogError> {
        let largest = segment.largest(self.interval_bytes()).await?;
        let from = largest.map_or(segment.base, |it| segment.offset_of(it.relative_offset));
        let (mut newest_ms, mut reached) = (i64::MIN, segment.base);
        if let Some((first, mut scanner)) = segment.seek(from, self.interval_bytes()).await? {
            let mut next = Some(first);
            while let Some(batch) = next {
                newest_ms = newest_ms.max(newest_record_ms(&batch.header));
                reached = batch.header.last_offset() + 1;
                next = scanner.next().await?;
            }
        }
        Ok((newest_ms, reached))
    }

    /// The timestamp of a segment's newest record.
    pub(super) async fn newest_ms(&self, segment: &Rc<Segment<D>>) -> Result<i64, LogError> {
        let largest = segment.largest(self.interval_bytes()).await?;
        if segment.damage().is_some() {
            let readable_ms = largest.map_or(-1, |largest| largest.timestamp_ms);
            return Ok(readable_ms.max(self.written_before_ms(segment).await?));
        }
        if let Some(largest) = largest {
            return Ok(largest.timestamp_ms);
        }
        if segment.size_bytes.get() == 0 {
            return Ok(i64::MIN);
        }
        // A batch that compaction has emptied still has its timestamp.
        let first_ms = segment.first_timestamp_ms().await?;
        match first_ms {
            0.. => Ok(first_ms),
            // The segment is a single filler batch for lost offsets.
            _ if segment.size_bytes.get() == HEADER_BYTES as u64 => {
                self.written_before_ms(segment).await
            }
            _ => Ok(segment.written_ms.get()),
        }
    }

    /// Estimates the age of unreadable records from the next segment's first batch, or else from
    /// the segment's last write.
    async fn written_before_ms(&self, segment: &Rc<Segment<D>>) -> Result<i64, LogError> {
        let next = {
            let state = self.state.borrow();
            state.segment_with(state.segment_with(segment.base).1).0
        };
        if next.base > segment.base {
            match next.first_timestamp_ms().await {
                Ok(first_ms @ 0..) => return Ok(first_ms),
                Ok(_) | Err(LogError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(segment.written_ms.get())
    }

    /// Rolls the segment if it is active. Returns false if it no longer ends at `end`.
    pub(super) async fn close_segment(
        &self,
        segment: &Rc<Segment<D>>,
        end: Offset,
        now_ms: i64,
    ) -> Result<bool, LogError> {
        let is_active = || Rc::ptr_eq(segment, &self.state.borrow().active.segment);
        if is_active() {
            let _writer = self.writer.lock().await;
            if is_active() && self.log_end() == end {
                self.roll(now_ms).await?;
            }
        }
        Ok(!is_active() && self.state.borrow().segment_with(segment.base).1 == end)
    }

    /// The caller holds `maintenance`.
    async fn remove_segments_before(&self, offset: Offset) -> Result<usize, LogError> {
        // A segment that rolls after this point is not covered by the fsync below, and keeps its
        // file open.
        let offset = offset.min(self.state.borrow().active.segment.base);
        let oldest = || {
            let state = self.state.borrow();
            let (segment, end) = state.segment_with(state.closed.front()?.base);
            (end <= offset).then_some((segment, end))
        };
        if oldest().is_none() {
            return Ok(0);
        }
        // The log start must not pass the recovery point, and producer state must be saved before
        // its records are deleted. But a disk too full for snapshots must not block the deletion
        // that frees space.
        let flushed = match self.flush_rolled().await {
            Err(error) if !error.is_disk_full() => return Err(error),
            flushed => flushed,
        };
        self.sync_rolled().await?;
        let (recorded, first_kept) = {
            let state = self.state.borrow();
            (state.recorded_start, state.segment_with(offset).0.base)
        };
        let recorded = expected_segments::record_start(&self.folder, recorded, first_kept).await;
        self.state.borrow_mut().recorded_start = recorded.map_err(|error| self.fail(error))?;
        self.folder.sync().await.map_err(|error| self.fail(error))?;
        let mut removed = 0;
        while let Some((segment, end)) = oldest() {
            self.check_writable()?;
            assert!(
                end <= self.recovery_point(),
                "a segment is deleted before it is flushed"
            );
            self.state.borrow_mut().closed.pop_front();
            self.move_start(end);
            segment.retire().await;
            // The segment may still be in `rolled`, and an open file keeps its disk space.
            segment.close_file();
            // One fsync for each segment, so that a power cut cannot leave a hole in the log.
            let remove = async {
                self.folder.remove(&file_name(segment.base, LOG)).await?;
                self.folder.sync().await
            };
            remove.await.map_err(|error| self.fail(error))?;
            removed += 1;
        }
        let first = self.state.borrow().segment_with(Offset(0)).0.base;
        (self.state.borrow_mut().transactions).forget_aborts_before(first);
        if flushed.is_err() {
            self.flush_rolled().await?;
        }
        self.folder.remove_where(|at, _| at < first).await?;
        let _writer = self.writer.lock().await;
        self.write_epochs_file().await;
        Ok(removed)
    }

    pub(super) fn move_start(&self, offset: Offset) {
        let state = &mut *self.state.borrow_mut();
        state.start = state.start.max(offset);
        state.epochs_file_is_stale |= state.epochs.truncate_from_start(state.start);
        state.assert_invariants();
    }

    /// DeleteRecords: durably raises the log start to `offset`, and returns the new log start.
    /// [`Self::apply_retention`] then frees the space.
    pub async fn delete_before(&self, offset: Offset) -> Result<Offset, ReadError> {
        self.check_writable()?;
        if offset.0 < 0 || offset > self.log_end() {
            return Err(ReadError::OutOfRange);
        }
        if offset > self.recovery_point() {
            self.flush().await?;
        }
        // A truncation may lower the log end while this waits for a lock.
        let raise = |bounds: &mut Bounds| {
            if offset <= self.log_end() {
                bounds.log_start = bounds.log_start.max(offset);
            }
        };
        if self.change_bounds(raise).await.is_err() {
            // The disk may be full. Deleting whole segments first makes room for `log-bounds`.
            let _guard = self.maintenance.lock().await;
            self.remove_segments_before(offset).await?;
            self.change_bounds(raise).await?;
        }
        if offset > self.log_end() {
            return Err(ReadError::OutOfRange);
        }
        self.move_start(offset);
        Ok(self.log_start())
    }

    pub(super) async fn change_bounds(
        &self,
        change: impl FnOnce(&mut Bounds),
    ) -> Result<(), LogError> {
        let _guard = self.snapshotter.lock().await;
        self.check_writable()?;
        let mut bounds = self.state.borrow().bounds;
        change(&mut bounds);
        if bounds != self.state.borrow().bounds {
            bounds.write(&self.folder).await?;
            self.state.borrow_mut().bounds = bounds;
        }
        Ok(())
    }
}
