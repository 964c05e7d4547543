//! Rebuilds a segment's indexes from its log file. If the log file itself is damaged, the segment
//! remembers the holes and indexes the good batches.

use std::cell::Ref;
use std::rc::Rc;

use tracing::{error, warn};

use super::Segment;
use crate::protocol::Offset;
use crate::runtime::{Disk, ReadSource};
use crate::storage::error::{Damage, LogError};
use crate::storage::folder::Durability;
use crate::storage::index::Indexes;
use crate::storage::validator::{BatchExpectations, Checked, Hole, SegmentValidator};

/// The holes that a rebuild found in the log file.
pub(super) struct KnownHoles {
    /// In order, and at least one.
    holes: Vec<Hole>,
    /// Whether the rebuild knew the segment's end offset and leader epochs: see
    /// [`Segment::map_holes`].
    is_mapped: bool,
}

impl<D: Disk> Segment<D> {
    pub async fn rebuild(self: &Rc<Self>, interval_bytes: u32) -> Result<(), LogError> {
        let _guard = self.index_files.lock().await;
        Box::pin(self.rebuild_locked(interval_bytes)).await
    }

    /// Rebuilds the indexes after `fault`, unless it is damage in a log file with known holes.
    pub(super) async fn rebuild_after(
        self: &Rc<Self>,
        fault: LogError,
        interval_bytes: u32,
    ) -> Result<(), LogError> {
        let _guard = self.index_files.lock().await;
        if self.is_in_log(&fault) && self.holes.borrow().is_some() {
            return Ok(());
        }
        Box::pin(self.rebuild_locked(interval_bytes)).await
    }

    pub(super) fn is_in_log(&self, fault: &LogError) -> bool {
        matches!(fault, LogError::Damaged(damage) if damage.file == self.path())
    }

    fn known_holes(&self) -> Ref<'_, [Hole]> {
        Ref::map(self.holes.borrow(), |known| {
            known.as_ref().map_or(&[][..], |known| &known.holes)
        })
    }

    pub fn has_holes(&self) -> bool {
        self.holes.borrow().is_some()
    }

    pub fn holes(&self) -> Vec<Hole> {
        self.known_holes().to_vec()
    }

    /// The first damage that a rebuild has found in the log file.
    pub fn damage(&self) -> Option<Damage> {
        self.known_holes().first().map(|hole| hole.damage.clone())
    }

    /// Where the first known damage after `position` starts.
    pub fn damage_after(&self, position: u64) -> Option<u64> {
        let holes = self.known_holes();
        let next = holes.get(holes.partition_point(|hole| hole.bytes.start <= position));
        next.map(|hole| hole.bytes.start)
    }

    /// How many of the known holes lie wholly below `offset`.
    fn holes_below(&self, offset: Offset) -> usize {
        (self.known_holes()).partition_point(|hole| hole.offsets.end <= offset)
    }

    pub fn end_of_hole(&self, offset: Offset) -> Option<Offset> {
        let next = self.holes_below(offset);
        self.known_holes().get(next).map(|hole| hole.offsets.end)
    }

    /// The position and the offset after the last known hole below `offset`.
    pub(super) fn last_hole_below(&self, offset: Offset) -> Option<(u64, Offset)> {
        let last = &self.known_holes()[self.holes_below(offset).checked_sub(1)?];
        Some((last.bytes.end, last.offsets.end))
    }

    pub(super) fn check_readable(&self, offset: Offset) -> Result<(), LogError> {
        match self.known_holes().get(self.holes_below(offset)) {
            Some(hole) if hole.offsets.start <= offset => Err(hole.damage.clone().into()),
            _ => Ok(()),
        }
    }

    /// Whether [`Self::map_holes`] has found damage at this position.
    pub fn has_mapped(&self, position: u64) -> bool {
        let starts_here = |hole: &Hole| hole.damage.position == position;
        (self.holes.borrow().as_ref())
            .is_some_and(|known| known.is_mapped && known.holes.iter().any(starts_here))
    }

    /// Marks the whole segment, which ends at `end`, as a hole.
    pub fn note_missing(&self, end: Offset) -> Damage {
        let damage = Damage {
            file: self.path(),
            position: 0,
            reason: "the file is missing".to_owned(),
        };
        let hole = Hole::whole(damage.clone(), self.base..end, self.size_bytes.get());
        self.indexes.borrow_mut().get_or_insert_default();
        self.holes.replace(Some(Box::new(KnownHoles {
            holes: vec![hole],
            is_mapped: true,
        })));
        damage
    }

    /// Rebuilds the indexes, and also checks offsets and epochs against `expectations` and `end`.
    pub async fn map_holes(
        self: &Rc<Self>,
        interval_bytes: u32,
        expectations: &BatchExpectations,
        end: impl Fn() -> Offset,
    ) -> Result<(), LogError> {
        let _guard = self.index_files.lock().await;
        Box::pin(self.index_log(interval_bytes, expectations, || Some(end()))).await
    }

    pub(super) async fn rebuild_locked(
        self: &Rc<Self>,
        interval_bytes: u32,
    ) -> Result<(), LogError> {
        (self.index_log(interval_bytes, &BatchExpectations::permissive(), || None)).await
    }

    /// Indexes the good batches, and records the holes between them.
    async fn index_log(
        self: &Rc<Self>,
        interval_bytes: u32,
        expectations: &BatchExpectations,
        end: impl Fn() -> Option<Offset>,
    ) -> Result<(), LogError> {
        self.check_live()?;
        let (mut indexes, mut holes) = (Indexes::default(), Vec::new());
        let mut scanner = self.scan_from(0).await?;
        scanner.source = ReadSource::File;
        let mut validator =
            SegmentValidator::new(scanner, self.base, &self.size_bytes, expectations);
        while let Some(found) = validator.next().await? {
            match found {
                Checked::Batch(at) => {
                    indexes.add(self.base, at.position, &at.header, interval_bytes)
                }
                Checked::Hole(hole) => holes.push(hole),
            }
        }
        self.check_live()?;
        let end = end();
        // If the segment's end is unknown, a hole at the end of the file covers all later offsets.
        validator.close(&mut holes, end.unwrap_or(Offset(i64::MAX)));
        indexes.note_largest();
        self.indexes.replace(Some(Box::new(indexes)));
        let is_mapped = end.is_some();
        let known = (!holes.is_empty()).then(|| Box::new(KnownHoles { holes, is_mapped }));
        self.holes.replace(known);
        if let Some(damage) = self.damage() {
            // The old index files are kept, since they will match again once the log file is
            // mended.
            error!("{damage}");
            return Ok(());
        }
        warn!("rebuilt the indexes of {}", self.path().display());
        if let Err(error) = self.store_locked(Durability::Synced).await {
            warn!("keeping rebuilt indexes in memory: {error}");
        }
        Ok(())
    }
}
