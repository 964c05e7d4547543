//! Fills the known holes of an open log from other replicas. Reads and appends continue meanwhile.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::Log;
use crate::runtime::{Disk, ReadSource};
use crate::storage::error::LogError;
use crate::storage::folder::LOG;
use crate::storage::listing::Listing;
use crate::storage::mend::{MendError, Mender, PeerReplica};
use crate::storage::segment::Segment;
use crate::storage::validator::{BatchExpectations, Hole};

impl<D: Disk> Log<D> {
    pub async fn mend(&self, peers: &mut [impl PeerReplica]) -> Result<(), MendError> {
        let _guard = self.maintenance.lock().await;
        let has_holes = |at: &&Rc<Segment<D>>| at.end_of_hole(self.log_start()).is_some();
        let segments: Vec<_> =
            (self.state.borrow().segments().filter(has_holes).cloned()).collect();
        let mut outcome = Ok(());
        for segment in segments {
            match self.mend_segment(&segment, peers).await {
                Ok(()) => {}
                Err(MendError::Unavailable) if outcome.is_err() => {}
                failed => outcome = failed,
            }
        }
        outcome
    }

    async fn mend_segment(
        &self,
        segment: &Rc<Segment<D>>,
        peers: &mut [impl PeerReplica],
    ) -> Result<(), MendError> {
        let is_active = Rc::ptr_eq(segment, &self.state.borrow().active.segment);
        self.check_writable()?;
        if !is_active {
            self.flush_rolled().await?;
            // A lost segment may come back as several.
            self.void_journal_records().await?;
        }
        let (expectations, start) = (self.expectations(), self.log_start());
        let mut holes = segment.holes();
        holes.retain(|hole| hole.offsets.end > start);
        for hole in &mut holes {
            // Only a closed segment can already have been too short when the log was opened. One that
            // was active when the hole was found may have grown since, and must keep those records.
            hole.is_open_ended &= !is_active
                && hole.offsets.start >= expectations.gaps_below
                && hole.offsets.end >= self.segment_end(segment);
        }
        let mender = Mender {
            folder: &self.folder,
            expectations: &expectations,
            segment_bases: &BTreeSet::new(),
            segment_bytes: self.config().segment_bytes,
        };
        let before = holes.clone();
        let mended = mender.mend(&mut holes, peers).await;
        if holes == before && !is_first_batch_valid(segment, holes.first(), &expectations).await {
            return mended;
        }
        let segments = match is_active {
            true => vec![segment.clone()],
            false => self.reload(segment).await?,
        };
        for segment in &segments {
            self.map_segment_holes(segment).await?;
        }
        match segments.iter().any(|at| at.end_of_hole(start).is_some()) {
            true => mended.and(Err(MendError::Mismatch)),
            false => Ok(()),
        }
    }

    /// Replaces a closed segment with the segment files that now cover its offsets.
    async fn reload(&self, old: &Rc<Segment<D>>) -> Result<Vec<Rc<Segment<D>>>, LogError> {
        let listing = Listing::new(&self.folder.list().await?);
        let offsets = old.base..self.segment_end(old);
        let files = listing.of(LOG).filter(|(base, _)| offsets.contains(base));
        let new = |(base, size)| Segment::new(&self.folder, base, size, old.written_ms.get());
        let segments: Vec<_> = files.map(new).collect();
        if segments.is_empty() {
            return Err(old.note_missing(offsets.end).into());
        }
        {
            let closed = &mut self.state.borrow_mut().closed;
            let mut later = closed.split_off(closed.partition_point(|at| at.base < old.base));
            let replaced = later.pop_front();
            assert!(
                replaced.is_some_and(|it| Rc::ptr_eq(&it, old)),
                "segments changed during mending"
            );
            closed.extend(segments.iter().cloned().chain(later));
        }
        old.retire().await;
        old.close_file();
        Ok(segments)
    }
}

/// Whether the hole's first batch is now valid, as it is after a transient read error.
async fn is_first_batch_valid<D: Disk>(
    segment: &Rc<Segment<D>>,
    hole: Option<&Hole>,
    expectations: &BatchExpectations,
) -> bool {
    let check = async {
        let hole = hole?;
        let mut scanner = segment.scan_from(hole.bytes.start).await.ok()?;
        scanner.source = ReadSource::File;
        let batch = scanner.next().await.ok()??;
        scanner.verify(&batch).await.ok()?;
        expectations.check_epoch(&batch.header).ok()?;
        Some(batch.header.base_offset == hole.offsets.start)
    };
    check.await == Some(true)
}
