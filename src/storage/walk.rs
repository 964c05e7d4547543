//! Checks every batch of a segment file. Behind a bad stretch it finds the next good batch, and goes on.

use std::cell::Cell;
use std::ops::Range;

use super::epochs::Epochs;
use super::error::{Damage, LogError};
use super::scan::{Located, PAGE_BYTES, Scanner};
use crate::protocol::batch::{BatchHeader, HEADER_BYTES};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;

/// What a batch's offset and leader epoch must be, since its checksum covers neither.
#[derive(Clone, Debug)]
pub(super) struct Rules {
    /// Compaction may have removed offsets below this.
    pub gaps_below: Offset,
    pub epochs: Epochs,
    /// `epochs` says nothing from here on.
    pub epochs_below: Offset,
    pub latest_epoch: LeaderEpoch,
    /// Where the next segment starts.
    pub segment_end: Offset,
}

impl Rules {
    /// Offsets and epochs only have to rise.
    pub fn loose() -> Self {
        Self {
            gaps_below: Offset(i64::MAX),
            epochs: Epochs::default(),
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

    /// Why the batch cannot have its epoch.
    pub fn check_epoch(&self, header: &BatchHeader) -> Result<(), String> {
        let (found, latest) = (header.leader_epoch, self.latest_epoch);
        match self.known_epoch(header.last_offset()) {
            Some(known) if known != found => {
                Err(format!("a batch has leader epoch {found}, not {known}"))
            }
            _ if found > latest => Err(format!(
                "a batch has leader epoch {found}, and the partition only {latest}"
            )),
            _ => Ok(()),
        }
    }
}

/// A stretch of a log that cannot be read, between good batches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hole {
    pub damage: Damage,
    pub segment: Offset,
    /// Empty where a file is missing or too short.
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
    /// Of the good batches on either side.
    pub epoch_before: Option<LeaderEpoch>,
    pub epoch_after: Option<LeaderEpoch>,
    /// Nothing good follows in its file, and how long that file was is not known.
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

pub(super) enum Found {
    Batch(Located),
    Hole(Hole),
}

/// Where the good batches so far end.
#[derive(Clone, Copy)]
struct Mark {
    position: u64,
    offset: Offset,
    epoch: Option<LeaderEpoch>,
}

impl Mark {
    fn after(batch: &Located) -> Self {
        Self {
            position: batch.end(),
            offset: batch.header.last_offset() + 1,
            epoch: Some(batch.header.leader_epoch),
        }
    }
}

pub(super) struct Walk<'a, D: Disk> {
    scanner: Scanner<'a, D>,
    rules: &'a Rules,
    base: Offset,
    /// The active segment grows meanwhile.
    size_bytes: &'a Cell<u64>,
    mark: Mark,
    /// The last good batch, and the mark before it. It is held until the next one bears it out.
    held: Option<(Located, Mark)>,
    ready: Option<Hole>,
}

impl<'a, D: Disk> Walk<'a, D> {
    /// Starts at the scanner's position, where `offset` comes next.
    pub fn new(
        scanner: Scanner<'a, D>,
        offset: Offset,
        size_bytes: &'a Cell<u64>,
        rules: &'a Rules,
    ) -> Self {
        Self {
            mark: Mark {
                position: scanner.rest.start,
                offset,
                epoch: None,
            },
            base: scanner.base,
            scanner,
            rules,
            size_bytes,
            held: None,
            ready: None,
        }
    }

    /// A hole that reaches the end of the file has no offsets yet: see [`Self::close`].
    pub async fn next(&mut self) -> Result<Option<Found>, LogError> {
        while self.ready.is_none() && self.mark.position < self.size_bytes.get() {
            let position = self.mark.position;
            let damage = match self.whole_batch_at(position).await {
                Ok(batch) => match self.check_place(&batch.header) {
                    Ok(()) => {
                        let before = std::mem::replace(&mut self.mark, Mark::after(&batch));
                        match self.held.replace((batch, before)) {
                            Some((earlier, _)) => return Ok(Some(Found::Batch(earlier))),
                            None => continue,
                        }
                    }
                    Err(reason) => self.blame(&batch, reason),
                },
                Err(LogError::Damaged(damage)) => damage,
                Err(error) => return Err(error),
            };
            self.ready = Some(self.pass_over(damage).await?);
        }
        let batch = self.held.take().map(|(batch, _)| Found::Batch(batch));
        Ok(batch.or_else(|| self.ready.take().map(Found::Hole)))
    }

    /// After the last [`Self::next`]: makes `holes` account for all offsets below `end`.
    pub fn close(&self, holes: &mut Vec<Hole>, end: Offset) {
        let Mark {
            position, offset, ..
        } = self.mark;
        let last = holes.last_mut();
        match last.filter(|last| last.segment == self.base && last.is_open_ended) {
            Some(last) => last.offsets.end = end.max(offset),
            None if offset >= end || self.rules.may_follow(offset, end) => {}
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
        self.mark.offset
    }

    async fn whole_batch_at(&mut self, position: u64) -> Result<Located, LogError> {
        self.scanner.rest.end = self.size_bytes.get();
        let batch = self.scanner.batch_at(position).await?;
        self.scanner.verify(&batch).await?;
        Ok(batch)
    }

    fn fits_segment(&self, header: &BatchHeader) -> bool {
        self.scanner.has_room_for(header) && header.last_offset() < self.rules.segment_end
    }

    fn check_place(&self, header: &BatchHeader) -> Result<(), String> {
        let (expected, found) = (self.mark.offset, header.base_offset);
        if !self.rules.may_follow(expected, found) || !self.fits_segment(header) {
            return Err(format!("offset {expected} should come next, not {found}"));
        }
        match self.mark.epoch {
            Some(before) if header.leader_epoch < before => Err(format!(
                "a batch has leader epoch {}, after one with {before}",
                header.leader_epoch
            )),
            _ => self.rules.check_epoch(header),
        }
    }

    /// Of two whole batches that disagree, the first is wrong if it jumped ahead of its own forerunner.
    fn blame(&mut self, second: &Located, reason: String) -> Damage {
        let header = &second.header;
        let jumped = |(first, before): &mut (Located, Mark)| {
            let first = &first.header;
            let by_offset = first.base_offset > before.offset
                && (before.offset + 1..=first.last_offset()).contains(&header.base_offset);
            let by_epoch = self.rules.known_epoch(first.last_offset()).is_none()
                && header.leader_epoch < first.leader_epoch
                && before.epoch <= Some(header.leader_epoch);
            by_offset || by_epoch
        };
        let Some((first, before)) = self.held.take_if(jumped) else {
            return self.scanner.fault(second.position, reason);
        };
        self.mark = before;
        let (offset, epoch) = (first.header.base_offset, first.header.leader_epoch);
        let reason =
            format!("a batch with offset {offset} and leader epoch {epoch} is out of place");
        self.scanner.fault(first.position, reason)
    }

    async fn pass_over(&mut self, mut damage: Damage) -> Result<Hole, LogError> {
        damage.position = self.mark.position;
        let next = self.find_next_good().await?;
        let hole = self.hole_to(damage, next);
        (self.mark.position, self.mark.offset) = (hole.bytes.end, hole.offsets.end);
        Ok(hole)
    }

    fn hole_to(&self, damage: Damage, next: Option<Located>) -> Hole {
        let Mark {
            position,
            offset,
            epoch,
        } = self.mark;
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

    /// Goes by the lengths for as long as they lead anywhere, since a record's value may itself look
    /// like a batch. Failing that it tries every position.
    async fn find_next_good(&mut self) -> Result<Option<Located>, LogError> {
        let start = self.mark.position;
        // Batches may be gone without a trace, and the one that is here be right.
        if let Some(here) = readable(self.scanner.batch_at(start).await)?
            && here.header.base_offset > self.mark.offset
            && self.is_good(&here, true).await?
        {
            return Ok(Some(here));
        }
        let mut position = start;
        while let Some(bad) = readable(self.scanner.batch_at(position).await)? {
            // A wrong length can reach over good batches, so the next header must fit this one.
            let span = i64::from(bad.header.last_offset_delta) + 1;
            let next = readable(self.scanner.batch_at(bad.end()).await)?;
            let follows = |next: &Located| {
                let (first, next) = (bad.header.base_offset.0, next.header.base_offset);
                next.0 == first.wrapping_add(span) || next == self.mark.offset + span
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
                    && let candidate = (Located { position, header })
                    && self.is_good(&candidate, false).await?
                {
                    return Ok(Some(candidate));
                }
                position += 1;
            }
            self.scanner.pause().await;
        }
        Ok(None)
    }

    /// Whether the walk can go on from this batch. The header after it must not contradict it, and
    /// with `needs_witness` must continue it.
    async fn is_good(&mut self, batch: &Located, needs_witness: bool) -> Result<bool, LogError> {
        let header = &batch.header;
        let is_plausible = header.base_offset >= self.mark.offset
            && self.fits_segment(header)
            && batch.end() <= self.size_bytes.get()
            && self.mark.epoch <= Some(header.leader_epoch)
            && self.rules.check_epoch(header).is_ok();
        if !is_plausible {
            return Ok(false);
        }
        let end = header.last_offset() + 1;
        let is_borne_out = match readable(self.scanner.batch_at(batch.end()).await)? {
            Some(next) if needs_witness => next.header.base_offset == end,
            Some(next) => self.rules.may_follow(end, next.header.base_offset),
            None => !needs_witness && batch.end() == self.size_bytes.get(),
        };
        Ok(is_borne_out && readable(self.scanner.verify(batch).await)?.is_some())
    }
}

/// `None` for damage. Any other error stays one.
pub(super) fn readable<T>(result: Result<T, LogError>) -> Result<Option<T>, LogError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(LogError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
