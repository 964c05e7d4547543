//! Reads: finds file ranges by offset, and offsets by timestamp.
//!
//! Reads take no lock. A read restarts if its segment is removed or replaced meanwhile.

use std::ops::Range;
use std::rc::Rc;

use super::{Log, LogStatus};
use crate::protocol::batch::{Batch, BatchHeader};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;
use crate::storage::error::{LogError, ReadError, none_if_damaged};
use crate::storage::file_range::FileRange;
use crate::storage::index::TimeEntry;
use crate::storage::scan::{LocatedBatch, Scanner};
use crate::storage::segment::Segment;

/// The result of a look-up by timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp_ms: i64,
    pub leader_epoch: LeaderEpoch,
}

impl<D: Disk> Log<D> {
    /// Up to `max_bytes` of one segment, starting with the first batch that ends at or after
    /// `from`, and excluding every batch that reaches `below`. If the first batch alone exceeds
    /// `max_bytes`, it is returned only with `at_least_one`.
    pub async fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Option<FileRange<D::File>>, ReadError> {
        let limit = |first_bytes: u64, available: u64| match max_bytes as u64 {
            max_bytes if first_bytes <= max_bytes => max_bytes.min(available),
            _ if at_least_one => first_bytes.min(available),
            _ => 0,
        };
        self.check_in_range(from)?;
        let below = below.min(self.log_end());
        if from >= below || max_bytes == 0 && !at_least_one {
            return Ok(None);
        }
        let range = match self.read_recent(from, below, max_bytes as u64, limit) {
            Some(range) => Some(range),
            None => Box::pin(self.read_by_index(from, below, limit)).await?,
        };
        let range = range.filter(|range| range.length > 0);
        Ok(range.inspect(|range| self.note_read(from, range)))
    }

    pub(super) fn check_in_range(&self, offset: Offset) -> Result<(), ReadError> {
        let state = self.state.borrow();
        // The active segment is retired while a truncation is in progress.
        if state.status == LogStatus::Closed || state.active.segment.is_retired() {
            return Err(LogError::Closed.into());
        }
        match (state.start..=state.end).contains(&offset) {
            true => Ok(()),
            false => Err(ReadError::OutOfRange),
        }
    }

    /// Serves the read without an index look-up, if the positions are in memory.
    fn read_recent(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: u64,
        limit: impl Fn(u64, u64) -> u64,
    ) -> Option<FileRange<D::File>> {
        let end = self.known_position(below)?;
        let active = &mut self.state.borrow_mut().active;
        if active.segment.has_holes() {
            return None;
        }
        let base = active.segment.base;
        let (position, length, min_length) = match active.recent.batch_with(from - base) {
            Some(first) => {
                let first_bytes = first.end - first.start;
                (
                    first.start,
                    limit(first_bytes, end - first.start),
                    first_bytes,
                )
            }
            None => {
                let position = active.recent.read_end_at(from - base)?;
                let all = Some(end - position).filter(|all| *all <= max_bytes)?;
                (position, all, all)
            }
        };
        assert!(
            position + length <= active.size_bytes(),
            "a read passes the log end"
        );
        if position + length == end {
            active.recent.note_read_end(below - base, end);
        }
        Some(FileRange {
            file: active.file.clone()?,
            position,
            length: length as usize,
            min_length: min_length as usize,
        })
    }

    /// The position in the active segment of the batch with `offset`, or of the log end, if it is
    /// in memory.
    fn known_position(&self, offset: Offset) -> Option<u64> {
        let state = self.state.borrow();
        if offset == state.end {
            return Some(state.active.size_bytes());
        }
        let relative_offset = offset - state.active.segment.base;
        Some(state.active.recent.batch_with(relative_offset)?.start)
    }

    async fn read_by_index(
        &self,
        from: Offset,
        below: Offset,
        limit: impl Fn(u64, u64) -> u64,
    ) -> Result<Option<FileRange<D::File>>, ReadError> {
        let mut next = from;
        while next < below.min(self.log_end()) {
            self.check_in_range(from)?;
            let (segment, end) = self.state.borrow().segment_with(next);
            let found = self.read_segment(&segment, end, next..below, &limit).await;
            match found {
                _ if segment.is_retired() => next = from,
                Ok(None) => next = end,
                found => return Ok(found?),
            }
        }
        Ok(None)
    }

    /// `None` if the segment, which ends at `segment_end`, has no batch at or after the first offset.
    async fn read_segment(
        &self,
        segment: &Rc<Segment<D>>,
        segment_end: Offset,
        offsets: Range<Offset>,
        limit: impl Fn(u64, u64) -> u64,
    ) -> Result<Option<FileRange<D::File>>, LogError> {
        let is_active = Rc::ptr_eq(segment, &self.state.borrow().active.segment);
        let known_end = match offsets.end {
            below if below >= segment_end => Some(segment.size_bytes.get()),
            below if is_active => self.known_position(below),
            _ => None,
        };
        let interval_bytes = self.interval_bytes();
        let Some((first, _)) = self
            .seek_checked(segment, offsets.start, segment_end)
            .await?
        else {
            return Ok(None);
        };
        let end = match known_end {
            Some(end) => end,
            None => match segment.seek(offsets.end, interval_bytes).await {
                Ok(Some((batch, _))) => batch.position,
                Ok(None) => segment.size_bytes.get(),
                Err(LogError::Damaged(damage)) if damage.position > first.position => {
                    damage.position
                }
                Err(error) => return Err(error),
            },
        };
        let end = end.min(segment.damage_after(first.position).unwrap_or(end));
        let available = end.saturating_sub(first.position);
        Ok(Some(FileRange {
            file: segment.file().await?,
            position: first.position,
            length: limit(first.header.size_bytes() as u64, available) as usize,
            min_length: first.header.size_bytes(),
        }))
    }

    /// Like [`Segment::seek`], but fails instead of skipping offsets that should exist.
    pub(super) async fn seek_checked<'a>(
        &self,
        segment: &'a Rc<Segment<D>>,
        offset: Offset,
        segment_end: Offset,
    ) -> Result<Option<(LocatedBatch, Scanner<'a, D>)>, LogError> {
        let mut found = match segment.seek(offset, self.interval_bytes()).await {
            Err(error) if error.is_not_found() && !segment.is_retired() => {
                return Err(segment.note_missing(segment_end).into());
            }
            found => found?,
        };
        let first = found.as_ref().map(|(batch, _)| batch);
        let reached = first.map_or(segment_end, |batch| batch.header.base_offset);
        let position = first.map_or(segment.size_bytes.get(), |batch| batch.position);
        // A batch whose base offset was raised can seem to hold `offset`, but leaves a gap before it.
        let previous_end = found.as_ref().and_then(|(_, scanner)| scanner.previous_end);
        let gap = previous_end.map_or(offset, |end| end.min(offset))..reached;
        self.check_gap(segment, position, gap.clone())?;
        if let Some((batch, scanner)) = found.as_mut().filter(|_| !gap.is_empty()) {
            self.check_batch_after_gap(segment, scanner, batch).await?;
        }
        Ok(found)
    }

    /// Fails if the batch overlaps the offsets of whatever follows it. Its base offset is then
    /// damaged, and the gap before it is not from compaction.
    pub(super) async fn check_batch_after_gap(
        &self,
        segment: &Segment<D>,
        scanner: &mut Scanner<'_, D>,
        batch: &LocatedBatch,
    ) -> Result<(), LogError> {
        let is_next_known_bad = segment.damage_after(batch.position) == Some(batch.end());
        let next =
            none_if_damaged(scanner.batch_at(batch.end()).await)?.filter(|_| !is_next_known_bad);
        let limit = next.map_or(self.segment_end(segment), |next| next.header.base_offset);
        if batch.header.last_offset() < limit {
            return Ok(());
        }
        let offset = batch.header.base_offset;
        let reason = format!("a batch at offset {offset} is out of place");
        Err(scanner.damage(batch.position, reason))
    }

    /// Whether compaction or deletion can explain that these offsets are missing.
    pub fn may_have_gap(&self, gap: Range<Offset>) -> bool {
        let state = self.state.borrow();
        gap.end <= gap.start.max(state.bounds.gaps_below).max(state.start)
    }

    /// Missing offsets are damage, unless compaction or deletion can explain them.
    pub(super) fn check_gap(
        &self,
        segment: &Segment<D>,
        position: u64,
        gap: Range<Offset>,
    ) -> Result<(), LogError> {
        if self.may_have_gap(gap.clone()) {
            return Ok(());
        }
        let reason = format!("offsets {} to {} are missing", gap.start, gap.end + -1);
        Err(LogError::damaged(segment.path(), position, reason))
    }

    /// The first record below `below` whose timestamp is at least `timestamp_ms`.
    pub async fn offset_for_time(
        &self,
        timestamp_ms: i64,
        below: Offset,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let mut found = None;
        self.search_segments(Offset(0)..below, async |segment, offsets| {
            found = self
                .first_at_or_after(segment, offsets, timestamp_ms)
                .await?;
            Ok(found.is_some())
        })
        .await?;
        Ok(found)
    }

    /// The header of the first batch in `offsets` that has records for a consumer.
    pub async fn first_data_batch(
        &self,
        offsets: Range<Offset>,
    ) -> Result<Option<BatchHeader>, ReadError> {
        let mut found = None;
        self.search_segments(offsets, async |segment, within| {
            let Some((first, mut scanner)) =
                segment.seek(within.start, self.interval_bytes()).await?
            else {
                return Ok(false);
            };
            let mut next = Some(first);
            while let Some(LocatedBatch { header, .. }) =
                next.filter(|it| it.header.base_offset < within.end)
            {
                if !header.is_control() && header.record_count > 0 {
                    found = Some(header);
                    break;
                }
                next = scanner.next().await?;
            }
            Ok(found.is_some())
        })
        .await?;
        Ok(found)
    }

    /// The first of the records below `below` that have the largest timestamp.
    pub async fn largest_timestamp(&self, below: Offset) -> Result<Option<TimedOffset>, ReadError> {
        let mut largest_ms = -1;
        self.search_segments(Offset(0)..below, async |segment, offsets| {
            largest_ms = self.largest_in(segment, offsets, largest_ms).await?;
            Ok(false)
        })
        .await?;
        match largest_ms {
            0.. => self.offset_for_time(largest_ms, below).await,
            _ => Ok(None),
        }
    }

    /// Calls `visit` with each segment and its readable part of `offsets`, in order, until it returns true.
    async fn search_segments(
        &self,
        offsets: Range<Offset>,
        mut visit: impl AsyncFnMut(&Rc<Segment<D>>, Range<Offset>) -> Result<bool, LogError>,
    ) -> Result<(), ReadError> {
        let (mut next, below) = (offsets.start, offsets.end.min(self.log_end()));
        loop {
            next = next.max(self.log_start());
            self.check_in_range(next)?;
            if next >= below.min(self.log_end()) {
                return Ok(());
            }
            let (segment, end) = self.state.borrow().segment_with(next);
            match visit(&segment, next..end.min(below)).await {
                Err(_) if segment.is_retired() => {}
                Ok(false) => next = end,
                done => return Ok(done.map(drop)?),
            }
            self.folder.disk.yield_if_needed().await;
        }
    }

    async fn first_at_or_after(
        &self,
        segment: &Rc<Segment<D>>,
        offsets: Range<Offset>,
        target_ms: i64,
    ) -> Result<Option<TimedOffset>, LogError> {
        let largest = segment.largest(self.interval_bytes()).await?;
        if largest.is_none_or(|largest| largest.timestamp_ms < target_ms) {
            return match segment.damage() {
                Some(damage) if target_ms < self.newest_ms(segment).await? => Err(damage.into()),
                _ => Ok(None),
            };
        }
        let is_low = |entry: &TimeEntry| entry.timestamp_ms <= target_ms;
        let mut found = None;
        self.walk_times(segment, offsets, is_low, target_ms, |record| {
            found = found.or(Some(record));
            None
        })
        .await?;
        Ok(found)
    }

    /// The largest timestamp among these offsets, or `to_beat_ms` if that is larger.
    async fn largest_in(
        &self,
        segment: &Rc<Segment<D>>,
        offsets: Range<Offset>,
        to_beat_ms: i64,
    ) -> Result<i64, LogError> {
        let largest = segment.largest(self.interval_bytes()).await?;
        let Some(largest) = largest.filter(|largest| largest.timestamp_ms > to_beat_ms) else {
            return Ok(to_beat_ms);
        };
        let is_whole = offsets.start <= segment.base;
        if is_whole && segment.offset_of(largest.relative_offset) < offsets.end {
            return Ok(largest.timestamp_ms);
        }
        // If the segment's first records are deleted, the time index may lack the maximum of the
        // rest.
        let below = offsets.end;
        let is_low =
            |entry: &TimeEntry| is_whole && segment.offset_of(entry.relative_offset) < below;
        let mut largest_ms = to_beat_ms;
        self.walk_times(segment, offsets, is_low, to_beat_ms + 1, |record| {
            largest_ms = largest_ms.max(record.timestamp_ms);
            largest_ms.checked_add(1)
        })
        .await?;
        Ok(largest_ms)
    }

    /// Calls `visit` for the records with a timestamp of at least `min_ms`, starting at the last
    /// time index entry that `is_low` accepts. `visit` returns the new minimum, or `None` to stop.
    async fn walk_times(
        &self,
        segment: &Rc<Segment<D>>,
        offsets: Range<Offset>,
        is_low: impl Fn(&TimeEntry) -> bool + Copy,
        min_ms: i64,
        mut visit: impl FnMut(TimedOffset) -> Option<i64>,
    ) -> Result<(), LogError> {
        let interval_bytes = self.interval_bytes();
        let first = match segment.seek_time(is_low, interval_bytes).await? {
            Some(floor) if floor.0.header.base_offset >= offsets.start => Some(floor),
            _ => (segment.seek(offsets.start.max(segment.base), interval_bytes)).await?,
        };
        let Some((first, mut scanner)) = first else {
            return Ok(());
        };
        let (mut next, mut wanted_ms) = (Some(first), Some(min_ms));
        while let Some(batch) = next.filter(|batch| batch.header.base_offset < offsets.end) {
            if wanted_ms.is_some_and(|min_ms| batch.header.max_timestamp_ms >= min_ms) {
                each_timestamp(&mut scanner, &batch, |record| {
                    if offsets.contains(&record.offset)
                        && wanted_ms.is_some_and(|min_ms| record.timestamp_ms >= min_ms)
                    {
                        wanted_ms = visit(record);
                    }
                })
                .await?;
            }
            if wanted_ms.is_none() {
                break;
            }
            next = scanner.next().await?;
        }
        Ok(())
    }
}

async fn each_timestamp<D: Disk>(
    scanner: &mut Scanner<'_, D>,
    batch: &LocatedBatch,
    mut visit: impl FnMut(TimedOffset),
) -> Result<(), LogError> {
    let bytes = scanner.load(batch).await?;
    let leader_epoch = batch.header.leader_epoch;
    let walked = Batch::parse(&bytes).and_then(|whole| {
        whole.for_each_timestamp(|offset, timestamp_ms| {
            visit(TimedOffset {
                offset,
                timestamp_ms,
                leader_epoch,
            });
        })
    });
    walked.map_err(|error| scanner.damage(batch.position, error))
}
