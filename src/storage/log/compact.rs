//! Compaction: builds the offset map of the dirty range, then rewrites the closed segments, oldest
//! first.
//!
//! Each group of segments is replaced separately, and the order matters for crashes. A key's older
//! records must be removed before its tombstone gets a delete horizon, and a transaction's records
//! before its marker gets one.

use std::ops::Range;
use std::rc::Rc;

use super::{Log, swap};
use crate::clock::Time;
use crate::protocol::Offset;
use crate::protocol::batch::{Batch, BatchHeader};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::storage::cleaner::{AbortedRanges, CleanedBatch, Cleaner, OffsetMap};
use crate::storage::error::{AtPath, LogError};
use crate::storage::expected_segments;
use crate::storage::folder::{Durability, file_name};
use crate::storage::index::Indexes;
use crate::storage::segment::Segment;

const WRITE_BYTES: usize = 1 << 20;

/// The total size of the segments that a pass covered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Compacted {
    pub before_bytes: u64,
    pub after_bytes: u64,
}

/// Consecutive segments that are cleaned into one.
struct SegmentGroup<D: Disk> {
    segments: Vec<Rc<Segment<D>>>,
    offsets: Range<Offset>,
    size_bytes: u64,
}

/// The segment that replaces a group, while it is being written.
struct CleanedSegment<D: Disk> {
    segment: Rc<Segment<D>>,
    file: D::File,
    indexes: Indexes,
    unwritten: Vec<u8>,
}

impl<D: Disk> CleanedSegment<D> {
    fn push(&mut self, header: &BatchHeader, bytes: &[u8], interval_bytes: u32) {
        let position = self.segment.size_bytes.get() + self.unwritten.len() as u64;
        let base = self.segment.base;
        self.indexes.add(base, position, header, interval_bytes);
        self.unwritten.extend_from_slice(bytes);
    }

    async fn write(&mut self) -> std::io::Result<()> {
        let (bytes, size_bytes) = (
            std::mem::take(&mut self.unwritten),
            &self.segment.size_bytes,
        );
        let position = size_bytes.replace(size_bytes.get() + bytes.len() as u64);
        self.file.write_at(position, vec![bytes.into()]).await
    }
}

impl<D: Disk> Log<D> {
    /// The log's dirty ratio, if compaction is due: by that ratio, by `max.compaction.lag.ms`, or
    /// because a delete horizon has passed. Rolls an active segment that is older than the maximum
    /// lag.
    pub async fn compaction_due(
        &self,
        below: Offset,
        now: impl Into<Time>,
    ) -> Result<Option<f64>, LogError> {
        let (config, now) = (self.config(), now.into());
        if !config.cleanup_policy.compact {
            return Ok(None);
        }
        let _guard = self.maintenance.lock().await;
        self.check_writable()?;
        let is_overdue = |first_ms: i64| {
            first_ms >= 0 && now.latest_ms - first_ms > config.max_compaction_lag_ms
        };
        if is_overdue(self.state.borrow().active.first_timestamp_ms) {
            let (active, end) = self.state.borrow().segment_with(self.log_end());
            self.close_segment(&active, end, now.latest_ms).await?;
        }
        let dirty = self.dirty_offsets(below, now.earliest_ms).await?;
        let tombstones_due_ms = self.state.borrow().bounds.tombstones_due_ms;
        let mut is_due = tombstones_due_ms.is_some_and(|due_ms| due_ms <= now.earliest_ms);
        if dirty.is_empty() {
            return Ok(is_due.then_some(0.0));
        }
        let first_dirty = self.state.borrow().segment_with(dirty.start).0;
        let later_bytes = self.closed_bytes_above(dirty.end);
        let bytes_from = |offset| self.closed_bytes_above(offset) - later_bytes;
        let share = bytes_from(dirty.start) as f64 / bytes_from(Offset(0)).max(1) as f64;
        is_due = is_due
            || share >= config.min_cleanable_dirty_ratio
            || (config.max_compaction_lag_ms < i64::MAX
                && is_overdue(first_dirty.first_timestamp_ms().await?));
        Ok(is_due.then_some(share))
    }

    /// The size of the closed segments that have not been compacted yet.
    pub fn dirty_bytes(&self) -> u64 {
        let first_dirty = self.state.borrow().bounds.first_dirty;
        self.closed_bytes_above(first_dirty.max(self.log_start()))
    }

    /// The cleanable dirty range: in closed segments, below `below`, and older than
    /// `min.compaction.lag.ms`.
    async fn dirty_offsets(&self, below: Offset, now_ms: i64) -> Result<Range<Offset>, LogError> {
        let start = self.state.borrow().bounds.first_dirty.max(self.log_start());
        let min_lag_ms = self.config().min_compaction_lag_ms;
        let mut dirty = start..start;
        while dirty.end < self.state.borrow().active.segment.base {
            let (segment, end) = self.state.borrow().segment_with(dirty.end);
            if end > below
                || min_lag_ms > 0
                    && now_ms.saturating_sub(self.newest_ms(&segment).await?) < min_lag_ms
            {
                break;
            }
            dirty.end = end;
        }
        Ok(dirty)
    }

    /// Runs one pass, over as many dirty keys as fit in `memory_bytes`. Records at or above
    /// `below`, which must not exceed the last stable offset, are ignored. `throttle` is called
    /// with the bytes read and written, and may sleep.
    pub async fn compact(
        &self,
        below: Offset,
        memory_bytes: u64,
        now: impl Into<Time>,
        mut throttle: impl AsyncFnMut(usize),
    ) -> Result<Compacted, LogError> {
        let now = now.into();
        // The pass discards the list of compacted segments, which would show a lost one after a restart.
        self.verify_files_exist().await?;
        let _guard = self.maintenance.lock().await;
        // Only a durable record may supersede another, or a power cut could lose both.
        self.flush_rolled().await?;
        let flushed_end = self.state.borrow().rolled.front().map(|at| at.segment.base);
        let flushed_end = flushed_end.unwrap_or(self.state.borrow().active.segment.base);
        let dirty = self
            .dirty_offsets(below.min(flushed_end), now.earliest_ms)
            .await?;

        let mut keys = OffsetMap::new(dirty.clone(), memory_bytes);
        let aborts = {
            let state = self.state.borrow();
            let aborted = state.transactions.aborted_from(Offset(0));
            AbortedRanges::new(aborted, state.bounds.aborts_from)
        };
        let mapped_below = self
            .map_keys(&mut keys, &aborts, dirty, &mut throttle)
            .await?;
        let delete_retention_ms = self.config().delete_retention_ms;
        let mut cleaner = Cleaner::new(keys, aborts, mapped_below, now, delete_retention_ms);
        let groups = self.groups_below(mapped_below.min(flushed_end), below);
        let end = groups.last().map_or(Offset(0), |last| last.offsets.end);

        let mut total = Compacted::default();
        for group in groups {
            if !self.config().cleanup_policy.compact {
                return Ok(total);
            }
            let name = file_name(group.offsets.start, swap::CLEANED);
            let cleaned = self.clean_group(&group, &name, end, &mut cleaner, &mut throttle);
            total.before_bytes += group.size_bytes;
            total.after_bytes += match cleaned.await {
                Ok(Some(output)) => self.replace_group(&group, output).await?,
                unused => {
                    self.folder.remove(&name).await?;
                    unused.map(|_| group.size_bytes)?
                }
            };
            let first = (self.state.borrow().transactions.aborted.front()).map(|at| at.segment);
            if first.is_some_and(|segment| segment < group.offsets.end) {
                self.forget_aborts_below(group.offsets.end).await?;
            }
        }
        self.change_bounds(|bounds| {
            bounds.gaps_below = bounds.gaps_below.max(end);
            bounds.first_dirty = bounds.first_dirty.max(mapped_below.min(end));
            bounds.aborts_from = bounds.aborts_from.max(end);
            bounds.tombstones_due_ms = cleaner.tombstones_due_ms;
        })
        .await?;
        self.record_compacted().await;
        Ok(total)
    }

    /// Adds the keys of `dirty` until the map is full, and returns the offset reached.
    async fn map_keys(
        &self,
        keys: &mut OffsetMap,
        aborts: &AbortedRanges,
        dirty: Range<Offset>,
        throttle: &mut impl AsyncFnMut(usize),
    ) -> Result<Offset, LogError> {
        let mut decompressed = Vec::new();
        let mut next = dirty.start;
        while next < dirty.end {
            let (segment, end) = self.state.borrow().segment_with(next);
            let found = segment.seek(next, self.interval_bytes()).await?;
            let position = found.map_or(segment.size_bytes.get(), |(batch, _)| batch.position);
            let mut scanner = segment.scan_from(position).await?;
            while let Some(located) = scanner.next().await? {
                self.check_writable()?;
                if located.header.is_control() || aborts.covers(&located.header) {
                    continue;
                }
                let bytes = scanner.load(&located).await?;
                let damaged = |error| scanner.damage(located.position, error);
                let batch = Batch::parse(&bytes).map_err(damaged)?;
                for record in batch.records(&mut decompressed).map_err(damaged)? {
                    let record = record.map_err(damaged)?;
                    if let Some(key) = record.key
                        && record.offset >= dirty.start
                        && !keys.insert(key, record.offset)
                    {
                        return Ok(record.offset);
                    }
                }
                throttle(bytes.len()).await;
            }
            next = end;
        }
        Ok(dirty.end)
    }

    /// The closed segments that start below `offset` and end by `limit`, in groups that each fit
    /// one segment.
    fn groups_below(&self, offset: Offset, limit: Offset) -> Vec<SegmentGroup<D>> {
        let state = self.state.borrow();
        let mut groups: Vec<SegmentGroup<D>> = Vec::new();
        for segment in state.closed.iter().take_while(|at| at.base < offset) {
            let (size_bytes, end) = (segment.size_bytes.get(), state.segment_with(segment.base).1);
            match groups.last_mut() {
                _ if end > limit => break,
                Some(group)
                    if group.size_bytes + size_bytes <= state.config.segment_bytes.into()
                        && end - group.offsets.start <= i32::MAX.into() =>
                {
                    group.segments.push(segment.clone());
                    group.offsets.end = end;
                    group.size_bytes += size_bytes;
                }
                _ => groups.push(SegmentGroup {
                    segments: vec![segment.clone()],
                    offsets: segment.base..end,
                    size_bytes,
                }),
            }
        }
        groups
    }

    /// Writes and fsyncs a group's retained batches. `None` if the group is one segment and
    /// unchanged. `gaps_below` is raised only after the scan has shown that the group lacks no
    /// offsets.
    async fn clean_group(
        &self,
        group: &SegmentGroup<D>,
        name: &str,
        pass_end: Offset,
        cleaner: &mut Cleaner,
        throttle: &mut impl AsyncFnMut(usize),
    ) -> Result<Option<CleanedSegment<D>>, LogError> {
        let written_ms = group.segments.iter().map(|at| at.written_ms.get()).max();
        let mut output = CleanedSegment {
            segment: Segment::new(
                &self.folder,
                group.offsets.start,
                0,
                written_ms.unwrap_or(0),
            ),
            file: self.folder.open(name, OpenMode::Replace).await?,
            indexes: Indexes::default(),
            unwritten: Vec::new(),
        };
        let mut changed = group.segments.len() > 1;
        for segment in &group.segments {
            let mut scanner = segment.scan_from(0).await?;
            let mut next = segment.base;
            while let Some(located) = scanner.next().await? {
                self.check_writable()?;
                self.check_gap(segment, located.position, next..located.header.base_offset)?;
                next = located.header.last_offset() + 1;
                let bytes = scanner.load(&located).await?;
                let damaged = |error| scanner.damage(located.position, error);
                let batch = Batch::parse(&bytes).map_err(damaged)?;
                // Without the last batch a consumer would never reach the end. Without a producer's
                // last batch a replica would not know its sequence number.
                let keep_bounds = batch.header.last_offset() + 1 >= pass_end
                    || self.state.borrow().producers.is_last_batch(&batch.header);
                let cleaned = cleaner.clean_batch(&batch, keep_bounds).map_err(damaged)?;
                changed |= !matches!(cleaned, CleanedBatch::Unchanged);
                let kept = match &cleaned {
                    CleanedBatch::Unchanged => Some(batch),
                    CleanedBatch::Rewritten(bytes) => Some(Batch::parse(bytes).map_err(damaged)?),
                    CleanedBatch::Dropped => None,
                };
                if let Some(kept) = kept {
                    output.push(&kept.header, kept.bytes(), self.interval_bytes());
                }
                if output.unwritten.len() >= WRITE_BYTES {
                    output.write().await.at(|| self.folder.path(name))?;
                }
                throttle(bytes.len() + kept.map_or(0, |kept| kept.bytes().len())).await;
            }
            let end = self.state.borrow().segment_with(segment.base).1;
            self.check_gap(segment, segment.size_bytes.get(), next..end)?;
        }
        if !changed {
            return Ok(None);
        }
        output.write().await.at(|| self.folder.path(name))?;
        output
            .file
            .sync_data()
            .await
            .at(|| self.folder.path(name))?;
        let end = group.offsets.end;
        self.change_bounds(|bounds| bounds.gaps_below = bounds.gaps_below.max(end))
            .await?;
        Ok(Some(output))
    }

    /// Swaps the cleaned segment in for the group, and returns its size.
    async fn replace_group(
        &self,
        group: &SegmentGroup<D>,
        mut output: CleanedSegment<D>,
    ) -> Result<u64, LogError> {
        expected_segments::forget_compacted(&self.folder).await?;
        self.void_journal_records().await?;
        // Readers switch before the rename. They use the open file, so its name does not matter
        // yet.
        let segment = output.segment;
        output.indexes.note_largest();
        segment.attach(output.file, output.indexes);
        {
            let closed = &mut self.state.borrow_mut().closed;
            let first = closed.partition_point(|at| at.base < segment.base);
            let replaced = closed.range(first..first + group.segments.len());
            assert!(
                replaced.zip(&group.segments).all(|(a, b)| Rc::ptr_eq(a, b)),
                "segments changed during compaction"
            );
            closed.drain(first + 1..first + group.segments.len());
            closed[first] = segment.clone();
        }
        for old in &group.segments {
            old.retire().await;
            old.close_file();
        }
        let committed = swap::commit(&self.folder, group.offsets.clone()).await;
        committed.map_err(|error| self.fail(error))?;
        segment.close_file();
        segment.store_indexes(Durability::Synced).await?;
        Ok(segment.size_bytes.get())
    }
}
