//! Verifies stored batches for the scrub and for lagging followers, since a plain fetch checks no
//! CRC. Also maps the holes around any damage found.

use std::rc::Rc;

use bytes::Bytes;

use super::Log;
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;
use crate::storage::error::{Damage, LogError, ReadError};
use crate::storage::file_range::FileRange;
use crate::storage::folder::LOG;
use crate::storage::listing::Listing;
use crate::storage::scan::LocatedBatch;
use crate::storage::segment::Segment;
use crate::storage::validator::BatchExpectations;

/// Consecutive batches that have been verified.
pub struct VerifiedRange<F> {
    pub range: FileRange<F>,
    pub end: Offset,
}

#[derive(Clone, Copy)]
enum Extent {
    /// Up to the batch with which there are this many bytes.
    Enough(u64),
    /// The batches within one read of this size.
    Loaded(u64),
}

impl<D: Disk> Log<D> {
    /// Fails if recovery found a leader epoch above the partition's `current` one. The CRC does not
    /// cover a batch's epoch.
    pub async fn verify_epochs(&self, current: LeaderEpoch) -> Result<(), LogError> {
        let last = self.state.borrow().epochs.starts.last().copied();
        let Some((found, offset)) = last.filter(|(found, _)| *found > current) else {
            return Ok(());
        };
        let (segment, _) = self.state.borrow().segment_with(offset);
        let batch = segment.seek(offset, self.interval_bytes()).await?;
        let position = batch.map_or(segment.size_bytes.get(), |it| it.0.position);
        let reason = format!("a batch has leader epoch {found}, and the partition only {current}");
        Err(LogError::damaged(segment.path(), position, reason))
    }

    /// Verifies batches of one segment, from the first that ends at or after `from`, until they add
    /// up to `enough_bytes`. Stops before a damaged batch, and fails if the first batch is damaged.
    pub async fn verify(
        &self,
        from: Offset,
        enough_bytes: u64,
    ) -> Result<Option<VerifiedRange<D::File>>, ReadError> {
        let verified = self.verify_up_to(from, Extent::Enough(enough_bytes)).await;
        Ok(verified?.map(|(range, _)| range))
    }

    /// Like [`Self::verify`], but reads the batches into memory, once: as many as fit in `max_bytes`,
    /// or else one.
    pub async fn read_verified(
        &self,
        from: Offset,
        max_bytes: u64,
    ) -> Result<Option<Bytes>, ReadError> {
        let verified = self.verify_up_to(from, Extent::Loaded(max_bytes)).await;
        Ok(verified?.map(|(verified, loaded)| loaded.slice(..verified.range.length)))
    }

    async fn verify_up_to(
        &self,
        from: Offset,
        extent: Extent,
    ) -> Result<Option<(VerifiedRange<D::File>, Bytes)>, ReadError> {
        let mut next = from;
        while self.check_in_range(from).map(|()| next < self.log_end())? {
            let (segment, end) = self.state.borrow().segment_with(next);
            match self.verify_in(&segment, next, end, extent).await {
                _ if segment.is_retired() => next = from,
                Ok(None) => next = end,
                checked => return Ok(checked?),
            }
        }
        Ok(None)
    }

    async fn verify_in(
        &self,
        segment: &Rc<Segment<D>>,
        from: Offset,
        segment_end: Offset,
        extent: Extent,
    ) -> Result<Option<(VerifiedRange<D::File>, Bytes)>, LogError> {
        let Some((first, mut scanner)) = self.seek_checked(segment, from, segment_end).await?
        else {
            return Ok(None);
        };
        scanner.bypass_cache(&first).await?;
        let (enough_bytes, loaded) = match extent {
            Extent::Enough(enough_bytes) => (enough_bytes, None),
            Extent::Loaded(max_bytes) => {
                (max_bytes, Some(scanner.load_from(&first, max_bytes).await?))
            }
        };
        let fits = |batch: &LocatedBatch| {
            (loaded.as_ref()).is_none_or(|it| batch.end() - first.position <= it.len() as u64)
        };
        let expectations = self.expectations();
        let (mut next, mut good) = (Some(first), None);
        while let Some(batch) = next {
            let checked = scanner.verify(&batch).await.and_then(|()| {
                let epoch = expectations.check_epoch(&batch.header);
                epoch.map_err(|reason| scanner.damage(batch.position, reason))
            });
            match checked {
                Err(error) if good.is_none() => return Err(error),
                Err(_) => break,
                Ok(()) => good = Some(batch),
            }
            if batch.end() - first.position >= enough_bytes {
                break;
            }
            let end = batch.header.last_offset() + 1;
            next = scanner.next().await.ok().flatten().filter(fits);
            next = next.filter(|next| expectations.may_follow(end, next.header.base_offset));
            if let Some(after_gap) = next.filter(|next| next.header.base_offset > end) {
                let checked = self.check_batch_after_gap(segment, &mut scanner, &after_gap);
                next = checked.await.ok().and(next);
            }
        }
        let last = good.unwrap_or(first);
        let length = (last.end() - first.position) as usize;
        let range = FileRange {
            file: segment.file().await?,
            position: first.position,
            length,
            min_length: length,
        };
        let end = last.header.last_offset() + 1;
        Ok(Some((
            VerifiedRange { range, end },
            loaded.unwrap_or_default(),
        )))
    }

    pub(super) fn segment_end(&self, segment: &Segment<D>) -> Offset {
        self.state.borrow().segment_with(segment.base).1
    }

    pub(super) fn expectations(&self) -> BatchExpectations {
        let state = self.state.borrow();
        BatchExpectations {
            gaps_below: state.bounds.gaps_below,
            epochs: state.epochs.clone(),
            epochs_below: state.end,
            ..BatchExpectations::permissive()
        }
    }

    /// Detects segment files that have been unlinked, which open handles would hide. If the active
    /// segment is missing, the log fails, so that it acknowledges no more writes.
    pub async fn verify_files_exist(&self) -> Result<(), LogError> {
        let Ok(_guard) = self.maintenance.try_lock() else {
            return Ok(());
        };
        self.check_writable()?;
        let segments: Vec<_> = self.state.borrow().segments().cloned().collect();
        let listing = match self.folder.list().await {
            Err(error) if error.is_not_found() => Listing::new(&[]),
            listed => Listing::new(&listed?),
        };
        let mut outcome = Ok(());
        for (number, segment) in segments.iter().enumerate() {
            if listing.size_bytes(segment.base, LOG).is_none() {
                let fault = LogError::from(segment.note_missing(self.segment_end(segment)));
                if number + 1 == segments.len() {
                    return Err(self.fail(fault));
                }
                outcome = outcome.and(Err(fault));
            }
        }
        outcome
    }

    /// Scans the whole segment in which a read found `damage`, unless the damage is already mapped.
    /// Afterwards reads of the holes fail, and the rest of the segment is served.
    pub async fn map_holes(&self, damage: &Damage) -> Result<(), LogError> {
        let is_named = |segment: &&Rc<Segment<D>>| segment.path() == damage.file;
        let segment = self.state.borrow().segments().find(is_named).cloned();
        match segment.filter(|segment| !segment.has_mapped(damage.position)) {
            Some(segment) => self.map_segment_holes(&segment).await,
            None => Ok(()),
        }
    }

    pub(super) async fn map_segment_holes(&self, segment: &Rc<Segment<D>>) -> Result<(), LogError> {
        let (mut expectations, end) = (self.expectations(), || self.segment_end(segment));
        if !Rc::ptr_eq(segment, &self.state.borrow().active.segment) {
            expectations.segment_end = end();
        }
        segment
            .map_holes(self.interval_bytes(), &expectations, end)
            .await
    }

    /// The offset at which to continue after [`Self::verify`] has failed at `offset`.
    pub fn end_of_fault(&self, offset: Offset) -> Offset {
        let (segment, end) = self.state.borrow().segment_with(offset);
        segment.end_of_hole(offset).map_or(end, |it| it.min(end))
    }

    /// Where the first known hole at or after `offset` ends.
    pub fn end_of_hole(&self, offset: Offset) -> Option<Offset> {
        let state = self.state.borrow();
        let offset = offset.max(state.start);
        let mut ends = state.segments().filter_map(|at| at.end_of_hole(offset));
        ends.next()
    }
}
