//! Scans the whole of a log that fails to open, and maps its good batches and its holes. Mending
//! and repair both start from this map. Nothing here writes.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;

use super::bounds::Bounds;
use super::checkpoint::Checkpoint;
use super::error::{AtPath, Damage, LogError, none_if_damaged};
use super::expected_segments::{ExpectedSegments, newest_resume_after};
use super::file_range::FileRange;
use super::folder::{Folder, LOG, file_name};
use super::index::{IndexEntry, OffsetEntry, TimeEntry};
use super::listing::Listing;
use super::scan::Scanner;
use super::transactions::TXNINDEX;
use super::truncation::Truncation;
use super::validator::{BatchExpectations, Checked, Hole, SegmentValidator};
use crate::protocol::batch::{Batch, Batches};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::{Disk, DiskFile, OpenMode};

const RUN_BYTES: u64 = 1 << 20;

/// Consecutive good batches in one segment.
struct GoodRun {
    segment: Offset,
    bytes: Range<u64>,
    offsets: Range<Offset>,
}

pub struct DamageMap<D> {
    pub(super) folder: Folder<D>,
    pub(super) listing: Listing,
    pub(super) expectations: BatchExpectations,
    pub(super) holes: Vec<Hole>,
    /// How the segment files differ from [`ExpectedSegments`]. The holes may not account for it.
    pub(super) mismatch: Option<Damage>,
    pub(super) forgotten_start: Option<Offset>,
    runs: Vec<GoodRun>,
    pub(super) start: Offset,
    pub(super) flushed: Offset,
    last_base: Offset,
    /// The offset after the last segment's good batches.
    pub(super) good_end: Offset,
    pub(super) stale_through: Offset,
    /// The base offsets in the names of the index files.
    pub(super) segment_bases: BTreeSet<Offset>,
}

impl<D: Disk> DamageMap<D> {
    /// `latest_epoch` is the partition's current leader epoch.
    pub async fn scan(
        disk: D,
        dir: PathBuf,
        checkpoint: Checkpoint,
        latest_epoch: LeaderEpoch,
    ) -> Result<Self, LogError> {
        let folder = Folder { disk, dir };
        let entries = folder.list().await?;
        // Damage in these files is ignored, since the good batches can still mend other replicas.
        let bounds = none_if_damaged(Bounds::read(&folder).await)?.unwrap_or_default();
        let truncation = none_if_damaged(Truncation::last(&folder, &entries).await)?.flatten();
        let listing = Listing::new(&entries);
        Self::scan_with(
            folder,
            listing,
            bounds,
            truncation,
            checkpoint,
            latest_epoch,
        )
        .await
    }

    pub(super) async fn scan_with(
        folder: Folder<D>,
        listing: Listing,
        bounds: Bounds,
        truncation: Option<Truncation>,
        checkpoint: Checkpoint,
        latest_epoch: LeaderEpoch,
    ) -> Result<Self, LogError> {
        let expected =
            ExpectedSegments::read(&folder, &listing, &bounds, truncation.as_ref(), checkpoint)
                .await?;
        let resume = newest_resume_after(&folder, &listing, Offset(0)).await?;
        let resume = resume.unwrap_or_default();
        let mismatch = expected.check(&folder, &listing).err();
        let compacted = expected.compacted.unwrap_or_default();
        let mut bases: BTreeSet<_> = listing.of(LOG).map(|(base, _)| base).collect();
        bases.extend(compacted.keys());
        let start = expected.start.or(bases.first().copied());
        let start = start.unwrap_or(checkpoint.log_start);
        if bases.first().is_none_or(|first| start < *first) {
            bases.insert(start);
        }
        if bases
            .last()
            .is_some_and(|last| *last < resume.point.segment)
        {
            bases.insert(resume.point.segment);
        }
        let derived = [OffsetEntry::SUFFIX, TimeEntry::SUFFIX, TXNINDEX];
        let segment_bases = derived.iter().flat_map(|suffix| listing.of(suffix));
        let mut damage_map = Self {
            segment_bases: segment_bases.map(|(base, _)| base).collect(),
            flushed: expected.flushed.max(resume.point.offset),
            expectations: BatchExpectations {
                gaps_below: bounds.gaps_below,
                epochs: resume.epochs,
                epochs_below: resume.point.offset,
                latest_epoch,
                ..BatchExpectations::permissive()
            },
            mismatch,
            forgotten_start: expected.forgotten_start,
            folder,
            listing,
            holes: Vec::new(),
            runs: Vec::new(),
            start,
            last_base: bases.last().copied().unwrap_or(start),
            good_end: start,
            stale_through: truncation.map_or(Offset(0), |truncation| truncation.stale_through),
        };
        damage_map.validate_all(bases, &compacted).await?;
        Ok(damage_map)
    }

    async fn validate_all(
        &mut self,
        bases: BTreeSet<Offset>,
        compacted: &BTreeMap<Offset, u64>,
    ) -> Result<(), LogError> {
        let mut epoch = None;
        let mut bases = bases.into_iter().peekable();
        while let Some(base) = bases.next() {
            let end = bases.peek().copied().unwrap_or(self.flushed.max(base));
            let (first_hole, epoch_before) = (self.holes.len(), epoch);
            let recorded_bytes = compacted.get(&base).copied();
            match self.listing.size_bytes(base, LOG) {
                Some(found) => {
                    let size_bytes = Cell::new(found.max(recorded_bytes.unwrap_or(0)));
                    self.validate(base..end, &size_bytes, &mut epoch).await?;
                }
                None => {
                    let damage = Damage {
                        file: self.folder.path(&file_name(base, LOG)),
                        position: 0,
                        reason: "the file is missing".to_owned(),
                    };
                    self.holes.push(Hole::whole(damage, base..end, 0));
                    self.good_end = base;
                }
            }
            for hole in &mut self.holes[first_hole..] {
                hole.epoch_before = hole.epoch_before.or(epoch_before);
                if let Some(recorded) = recorded_bytes.filter(|_| hole.is_open_ended)
                    && hole.bytes.end <= recorded
                {
                    (hole.bytes.end, hole.is_open_ended) = (recorded, false);
                }
            }
        }
        Ok(())
    }

    async fn validate(
        &mut self,
        offsets: Range<Offset>,
        size_bytes: &Cell<u64>,
        epoch: &mut Option<LeaderEpoch>,
    ) -> Result<(), LogError> {
        let (segment, name) = (offsets.start, file_name(offsets.start, LOG));
        let file = self.folder.open(&name, OpenMode::Existing).await?;
        let mut scanner = Scanner::new(&self.folder, segment, file, 0..size_bytes.get());
        scanner.treats_eio_as_damage = true;
        let mut expectations = self.expectations.clone();
        if segment < self.last_base {
            expectations.segment_end = offsets.end;
        }
        let mut validator = SegmentValidator::new(scanner, segment, size_bytes, &expectations);
        while let Some(found) = validator.next().await? {
            let batch = match found {
                Checked::Batch(batch) => batch,
                Checked::Hole(hole) => {
                    self.holes.push(hole);
                    continue;
                }
            };
            let (first, end) = (batch.header.base_offset, batch.header.last_offset() + 1);
            *epoch = Some(batch.header.leader_epoch);
            if let Some(hole) = self.holes.last_mut().filter(|it| it.offsets.end == first) {
                hole.epoch_after = *epoch;
            }
            let continues = |run: &&mut GoodRun| {
                (run.segment, run.bytes.end) == (segment, batch.position)
                    && self.expectations.may_follow(run.offsets.end, first)
                    && batch.end() - run.bytes.start <= RUN_BYTES
            };
            match self.runs.last_mut().filter(continues) {
                Some(run) => (run.bytes.end, run.offsets.end) = (batch.end(), end),
                None => self.runs.push(GoodRun {
                    segment,
                    bytes: batch.position..batch.end(),
                    offsets: first..end,
                }),
            }
        }
        validator.close(&mut self.holes, offsets.end);
        self.good_end = validator.good_end();
        Ok(())
    }

    /// From the first good batch to the end of the last.
    pub fn good_offsets(&self) -> Range<Offset> {
        let ends = self.runs.first().zip(self.runs.last());
        ends.map_or(self.start..self.start, |(first, last)| {
            first.offsets.start..last.offsets.end
        })
    }

    /// Whether no good batch follows the hole.
    pub(super) fn is_tail(&self, hole: &Hole) -> bool {
        hole.is_open_ended && hole.segment >= self.last_base
    }

    /// Calls `visit` for every good batch, in offset order.
    pub async fn for_each_batch(&self, mut visit: impl FnMut(&Batch<'_>)) -> Result<(), LogError> {
        for run in &self.runs {
            let range = self.range_of(run).await?;
            let bytes = range.file.read_at(range.position, range.length).await;
            let bytes = bytes.at(|| self.folder.path(&file_name(run.segment, LOG)))?;
            Batches::new(&bytes)
                .flatten()
                .for_each(|batch| visit(&batch));
        }
        Ok(())
    }

    /// A range of good batches that includes the first batch ending at or after `offset`. `None`
    /// after the last good batch.
    pub async fn read(&self, offset: Offset) -> Result<Option<FileRange<D::File>>, LogError> {
        let run = (self.runs).get(self.runs.partition_point(|run| run.offsets.end <= offset));
        let holes = &self.holes;
        let hole = holes.get(holes.partition_point(|hole| hole.offsets.end <= offset));
        let comes_first =
            |hole: &&Hole| run.is_none_or(|run| hole.offsets.start < run.offsets.start);
        if let Some(hole) = hole.filter(comes_first) {
            return Err(hole.damage.clone().into());
        }
        match run {
            Some(run) => self.range_of(run).await.map(Some),
            None => Ok(None),
        }
    }

    async fn range_of(&self, run: &GoodRun) -> Result<FileRange<D::File>, LogError> {
        let name = file_name(run.segment, LOG);
        let length = (run.bytes.end - run.bytes.start) as usize;
        Ok(FileRange {
            file: self.folder.open(&name, OpenMode::Existing).await?,
            position: run.bytes.start,
            length,
            min_length: length,
        })
    }
}
