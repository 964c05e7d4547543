//! Validates every batch of a segment file. After damage it searches for the next good batch,
//! reports the hole, and continues.

use std::cell::Cell;
use std::ops::Range;

use super::epochs::LeaderEpochCache;
use super::error::{Damage, LogError, none_if_damaged};
use super::scan::{LocatedBatch, PAGE_BYTES, Scanner};
use crate::protocol::batch::{BatchHeader, HEADER_BYTES};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;

/// The offsets and leader epochs that batches may have. The CRC covers neither field.
#[derive(Clone, Debug)]
pub(super) struct BatchExpectations {
    /// Compaction may have removed offsets below this.
    pub gaps_below: Offset,
    pub epochs: LeaderEpochCache,
    /// `epochs` is authoritative only below this offset.
    pub epochs_below: Offset,
    pub latest_epoch: LeaderEpoch,
    /// Where the next segment starts.
    pub segment_end: Offset,
}

impl BatchExpectations {
    /// Requires only that offsets and epochs ascend.
    pub fn permissive() -> Self {
        Self {
            gaps_below: Offset(i64::MAX),
            epochs: LeaderEpochCache::default(),
            epochs_below: Offset(0),
            latest_epoch: LeaderEpoch(i32::MAX),
            segment_end: Offset(i64::MAX),
        }
    }

    pub fn known_epoch(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs
            .at(offset)
            .filter(|_| offset < self.epochs_below)
    }

    pub fn may_follow(&self, end: Offset, next: Offset) -> bool {
        next == end || end < next && next <= self.gaps_below
    }

    /// Fails with the reason if the batch's leader epoch is not the expected one.
    pub fn check_epoch(&self, header: &BatchHeader) -> Result<(), String> {
        let (found, latest) = (header.leader_epoch, self.latest_epoch);
        match self.known_epoch(header.last_offset()) {
            Some(known) if known != found => {
                Err(format!("a batch has leader epoch {found}, not {known}"))
            }
            _ if found < LeaderEpoch(-1) => Err(format!("a batch has leader epoch {found}")),
            _ if found > latest => Err(format!(
                "a batch has leader epoch {found}, and the partition only {latest}"
            )),
            _ => Ok(()),
        }
    }
}

/// An unreadable range of a log, between good batches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hole {
    pub damage: Damage,
    pub segment: Offset,
    /// Empty where a file is missing or too short.
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
    /// The leader epochs of the good batches before and after the hole.
    pub epoch_before: Option<LeaderEpoch>,
    pub epoch_after: Option<LeaderEpoch>,
    /// No good batch follows in the file, and the file's original length is unknown.
    pub is_open_ended: bool,
}

impl Hole {
    /// For a segment whose file is missing. `size_bytes` is 0 if it is not known.
    pub fn whole(damage: Damage, offsets: Range<Offset>, size_bytes: u64) -> Self {
        Self {
            damage,
            segment: offsets.start,
            bytes: 0..size_bytes,
            offsets,
            epoch_before: None,
            epoch_after: None,
            is_open_ended: size_bytes == 0,
        }
    }
}

pub(super) enum Checked {
    Batch(LocatedBatch),
    Hole(Hole),
}

/// The end of the last good batch.
#[derive(Clone, Copy)]
struct Cursor {
    position: u64,
    offset: Offset,
    epoch: Option<LeaderEpoch>,
}

impl Cursor {
    fn after(batch: &LocatedBatch) -> Self {
        Self {
            position: batch.end(),
            offset: batch.header.last_offset() + 1,
            epoch: Some(batch.header.leader_epoch),
        }
    }
}

pub(super) struct SegmentValidator<'a, D: Disk> {
    scanner: Scanner<'a, D>,
    expectations: &'a BatchExpectations,
    base: Offset,
    /// A cell, because the active segment grows during validation.
    size_bytes: &'a Cell<u64>,
    cursor: Cursor,
    /// The last good batch and the cursor before it, held back until the next batch confirms its
    /// offset and epoch.
    unconfirmed: Option<(LocatedBatch, Cursor)>,
    pending_hole: Option<Hole>,
}

impl<'a, D: Disk> SegmentValidator<'a, D> {
    /// Starts at the scanner's position, where `offset` is expected.
    pub fn new(
        scanner: Scanner<'a, D>,
        offset: Offset,
        size_bytes: &'a Cell<u64>,
        expectations: &'a BatchExpectations,
    ) -> Self {
        Self {
            cursor: Cursor {
                position: scanner.rest.start,
                offset,
                epoch: None,
            },
            base: scanner.base,
            scanner,
            expectations,
            size_bytes,
            unconfirmed: None,
            pending_hole: None,
        }
    }

    /// A hole that reaches the end of the file gets its end offset only from [`Self::close`].
    pub async fn next(&mut self) -> Result<Option<Checked>, LogError> {
        while self.pending_hole.is_none() && self.cursor.position < self.size_bytes.get() {
            let position = self.cursor.position;
            let damage = match self.whole_batch_at(position).await {
                Ok(batch) => match self.check_place(&batch.header) {
                    Ok(()) => {
                        let before = std::mem::replace(&mut self.cursor, Cursor::after(&batch));
                        match self.unconfirmed.replace((batch, before)) {
                            Some((earlier, _)) => return Ok(Some(Checked::Batch(earlier))),
                            None => continue,
                        }
                    }
                    Err(reason) => self.locate_fault(&batch, reason),
                },
                Err(LogError::Damaged(damage)) => damage,
                Err(error) => return Err(error),
            };
            self.pending_hole = Some(self.skip_hole(damage).await?);
        }
        let batch = self
            .unconfirmed
            .take()
            .map(|(batch, _)| Checked::Batch(batch));
        Ok(batch.or_else(|| self.pending_hole.take().map(Checked::Hole)))
    }

    /// Extends `holes` to cover all missing offsets below `end`. Call after the last
    /// [`Self::next`].
    pub fn close(&self, holes: &mut Vec<Hole>, end: Offset) {
        let Cursor {
            position, offset, ..
        } = self.cursor;
        let last = holes.last_mut();
        match last.filter(|last| last.segment == self.base && last.is_open_ended) {
            Some(last) => last.offsets.end = end.max(offset),
            None if offset >= end || self.expectations.may_follow(offset, end) => {}
            None => {
                let reason = format!("offsets {offset} to {} are missing", end + -1);
                let mut hole = self.hole_to(self.scanner.fault(position, reason), None);
                hole.offsets.end = end;
                holes.push(hole);
            }
        }
    }

    /// The offset after the last good batch.
    pub fn good_end(&self) -> Offset {
        self.cursor.offset
    }

    async fn whole_batch_at(&mut self, position: u64) -> Result<LocatedBatch, LogError> {
        self.scanner.rest.end = self.size_bytes.get();
        let batch = self.scanner.batch_at(position).await?;
        self.scanner.verify(&batch).await?;
        Ok(batch)
    }

    fn fits_segment(&self, header: &BatchHeader) -> bool {
        self.scanner.has_room_for(header) && header.last_offset() < self.expectations.segment_end
    }

    fn check_place(&self, header: &BatchHeader) -> Result<(), String> {
        let (expected, found) = (self.cursor.offset, header.base_offset);
        if !self.expectations.may_follow(expected, found) || !self.fits_segment(header) {
            return Err(format!("offset {expected} should come next, not {found}"));
        }
        match self.cursor.epoch {
            Some(before) if header.leader_epoch < before => Err(format!(
                "a batch has leader epoch {}, after one with {before}",
                header.leader_epoch
            )),
            _ => self.expectations.check_epoch(header),
        }
    }

    /// Decides which of two batches with valid CRCs but conflicting headers is damaged. It is the
    /// first if that one's offset or epoch jumped ahead of its predecessor's.
    fn locate_fault(&mut self, second: &LocatedBatch, reason: String) -> Damage {
        let header = &second.header;
        let jumped = |(first, before): &mut (LocatedBatch, Cursor)| {
            let first = &first.header;
            let by_offset = first.base_offset > before.offset
                && (before.offset + 1..=first.last_offset()).contains(&header.base_offset);
            let by_epoch = self.expectations.known_epoch(first.last_offset()).is_none()
                && header.leader_epoch < first.leader_epoch
                && before.epoch <= Some(header.leader_epoch);
            by_offset || by_epoch
        };
        let Some((first, before)) = self.unconfirmed.take_if(jumped) else {
            return self.scanner.fault(second.position, reason);
        };
        self.cursor = before;
        let (offset, epoch) = (first.header.base_offset, first.header.leader_epoch);
        let reason =
            format!("a batch with offset {offset} and leader epoch {epoch} is out of place");
        self.scanner.fault(first.position, reason)
    }

    async fn skip_hole(&mut self, mut damage: Damage) -> Result<Hole, LogError> {
        damage.position = self.cursor.position;
        let next = self.find_next_good().await?;
        let hole = self.hole_to(damage, next);
        (self.cursor.position, self.cursor.offset) = (hole.bytes.end, hole.offsets.end);
        Ok(hole)
    }

    fn hole_to(&self, damage: Damage, next: Option<LocatedBatch>) -> Hole {
        let Cursor {
            position,
            offset,
            epoch,
        } = self.cursor;
        Hole {
            damage,
            segment: self.base,
            bytes: position..next.map_or(self.size_bytes.get(), |next| next.position),
            offsets: offset..next.map_or(offset, |next| next.header.base_offset),
            epoch_before: epoch,
            epoch_after: next.map(|next| next.header.leader_epoch),
            is_open_ended: next.is_none(),
        }
    }

    /// Follows the length fields while they are plausible, since a record's value may itself look
    /// like a batch. Then falls back to trying every byte position.
    async fn find_next_good(&mut self) -> Result<Option<LocatedBatch>, LogError> {
        let start = self.cursor.position;
        // Whole batches may be missing, in which case the batch at this position is intact.
        if let Some(here) = none_if_damaged(self.scanner.batch_at(start).await)?
            && here.header.base_offset > self.cursor.offset
            && self.is_good(&here, true).await?
        {
            return Ok(Some(here));
        }
        let mut position = start;
        while let Some(bad) = none_if_damaged(self.scanner.batch_at(position).await)? {
            // A damaged length can skip good batches, so the next header must continue this one.
            let span = i64::from(bad.header.last_offset_delta) + 1;
            let next = none_if_damaged(self.scanner.batch_at(bad.end()).await)?;
            let follows = |next: &LocatedBatch| {
                let (first, next) = (bad.header.base_offset.0, next.header.base_offset);
                next.0 == first.wrapping_add(span) || next == self.cursor.offset + span
            };
            let Some(next) = next.filter(follows) else {
                break;
            };
            if self.is_good(&next, false).await? {
                return Ok(Some(next));
            }
            position = next.position;
        }
        let mut position = start + 1;
        while position + HEADER_BYTES as u64 <= self.size_bytes.get() {
            self.scanner.rest.end = self.size_bytes.get();
            let length = PAGE_BYTES.min(self.scanner.rest.end - position) as usize;
            let bytes = self.scanner.read_some(position, length).await?;
            if bytes.len() < HEADER_BYTES {
                position = (position + HEADER_BYTES as u64).next_multiple_of(PAGE_BYTES);
            }
            for window in bytes.windows(HEADER_BYTES) {
                if let Ok(header) = BatchHeader::parse(window)
                    && let candidate = (LocatedBatch { position, header })
                    && self.is_good(&candidate, false).await?
                {
                    return Ok(Some(candidate));
                }
                position += 1;
            }
            self.scanner.yield_if_needed().await;
        }
        Ok(None)
    }

    /// Whether validation can resume at this batch. The next header must not contradict it, and
    /// with `needs_successor` must follow it without a gap.
    async fn is_good(
        &mut self,
        batch: &LocatedBatch,
        needs_successor: bool,
    ) -> Result<bool, LogError> {
        let header = &batch.header;
        let is_plausible = header.base_offset >= self.cursor.offset
            && self.fits_segment(header)
            && batch.end() <= self.size_bytes.get()
            && self.cursor.epoch <= Some(header.leader_epoch)
            && self.expectations.check_epoch(header).is_ok();
        if !is_plausible {
            return Ok(false);
        }
        let end = header.last_offset() + 1;
        let is_confirmed = match none_if_damaged(self.scanner.batch_at(batch.end()).await)? {
            Some(next) if needs_successor => next.header.base_offset == end,
            Some(next) => self.expectations.may_follow(end, next.header.base_offset),
            None => !needs_successor && batch.end() == self.size_bytes.get(),
        };
        Ok(is_confirmed && none_if_damaged(self.scanner.verify(batch).await)?.is_some())
    }
}
