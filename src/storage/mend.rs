//! Fills the holes of a log with the same batches from other replicas, in place.
//!
//! Two logs that have a record with the same offset and leader epoch agree up to that record, so
//! such a record at or behind a batch shows that a peer's batch is the one that was lost. A crash in
//! the middle leaves a smaller hole.

// The futures stay on the shard that made them.
#![allow(async_fn_in_trait)]

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use tracing::info;

use super::cut::{Cut, Keep};
use super::error::{AtPath, LogError};
use super::folder::{Folder, LOG, file_name};
use super::index::{Entry, OffsetEntry, TimeEntry};
use super::survey::Survey;
use super::walk::{Hole, Rules};
use crate::protocol::Offset;
use crate::protocol::batch::{BatchHeader, Batches, HEADER_BYTES};
use crate::runtime::{Disk, DiskFile, OpenMode};

/// Another replica of the partition.
pub trait Peer: std::fmt::Display {
    /// Stored batches, among them the first that ends at or after `offset`. Empty past its log's end.
    async fn read(&mut self, offset: Offset) -> Result<Bytes, Obstacle>;

    /// Whether it had every committed record, and an open log, when it last answered.
    fn is_whole(&self) -> bool;
}

/// Why a hole is still there.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("no other replica can give those records now")]
    Unavailable,
    /// Its log is another there: compacted, truncated or of other epochs.
    #[error("the other replicas do not hold the same batches")]
    Differs,
    #[error(transparent)]
    Storage(#[from] LogError),
}

pub(super) struct Mender<'a, D> {
    pub folder: &'a Folder<D>,
    pub rules: &'a Rules,
    /// Lost segments are divided at these offsets, and by this size.
    pub segment_bases: &'a BTreeSet<Offset>,
    pub segment_bytes: u32,
}

impl<D: Disk> Mender<'_, D> {
    /// Removes the holes that it fills, and shrinks those that it fills in part. The error is
    /// [`Obstacle::Differs`] only if a whole peer has something else.
    pub async fn mend(
        &self,
        holes: &mut Vec<Hole>,
        peers: &mut [impl Peer],
    ) -> Result<(), Obstacle> {
        let mut outcome = Ok(());
        for mut hole in std::mem::take(holes) {
            match self.mend_one(&mut hole, peers).await {
                Ok(()) => continue,
                Err(Obstacle::Unavailable) if outcome.is_err() => {}
                failed => outcome = failed,
            }
            holes.push(hole);
        }
        outcome
    }

    async fn mend_one(&self, hole: &mut Hole, peers: &mut [impl Peer]) -> Result<(), Obstacle> {
        let (offsets, dir) = (hole.offsets.clone(), self.folder.dir.display());
        loop {
            let (before, mut obstacle) = (hole.offsets.start, Obstacle::Unavailable);
            for peer in peers.iter_mut() {
                match self.mend_from(hole, peer).await {
                    Ok(()) => {
                        let (first, end) = (offsets.start, offsets.end);
                        info!("mended offsets {first}..{end} of {dir} from {peer}");
                        return Ok(());
                    }
                    Err(Obstacle::Differs) if peer.is_whole() => obstacle = Obstacle::Differs,
                    Err(Obstacle::Differs | Obstacle::Unavailable) => {}
                    Err(error) => return Err(error),
                }
            }
            // One peer may have the part that follows another's.
            if hole.offsets.start == before {
                return Err(obstacle);
            }
        }
    }

    async fn mend_from(&self, hole: &mut Hole, peer: &mut impl Peer) -> Result<(), Obstacle> {
        if hole.offsets.start >= self.rules.gaps_below {
            return self.copy(hole, peer, Pass::Write).await;
        }
        // Replicas compact each on their own. Batches from another state than this log's could bring
        // back a deleted key or an aborted record, so they count only if they fit to the byte.
        if hole.is_open_ended {
            peer.read(hole.offsets.start).await?;
            return Err(Obstacle::Differs);
        }
        self.copy(&mut hole.clone(), peer, Pass::Measure).await?;
        self.copy(&mut hole.clone(), peer, Pass::Write).await
    }

    async fn copy(
        &self,
        hole: &mut Hole,
        peer: &mut impl Peer,
        pass: Pass,
    ) -> Result<(), Obstacle> {
        let has_gaps = hole.offsets.start < self.rules.gaps_below;
        let mut has_next_batch = false;
        while !hole.offsets.is_empty() {
            let mut batches = whole_batches(peer, hole.offsets.start).await?.into_iter();
            let mut parts = Vec::new();
            let mut rest = hole.clone();
            while let Some((header, bytes)) = batches.next().filter(|_| !rest.offsets.is_empty()) {
                let (first, end) = (header.base_offset, header.last_offset() + 1);
                if has_gaps && first >= rest.offsets.end {
                    rest.offsets.start = rest.offsets.end;
                    break;
                }
                if rest.bytes == (0..0) && rest.epoch_before.is_none() && first < rest.segment {
                    // DeleteRecords has left the log start inside this batch.
                    (rest.segment, rest.offsets.start) = (first, first);
                    (hole.segment, hole.offsets.start) = (first, first);
                }
                let is_original =
                    first == rest.offsets.start && i64::from(header.record_count) == end - first;
                let fits = (is_original || has_gaps && first >= rest.offsets.start)
                    && end <= rest.offsets.end
                    && (rest.is_open_ended
                        || bytes.len() as u64 <= rest.bytes.end - rest.bytes.start)
                    && rest.epoch_before <= Some(header.leader_epoch)
                    && self.rules.check_epoch(&header).is_ok();
                let is_own = self.is_own(&header, &rest);
                if fits && !has_next_batch && !is_own {
                    has_next_batch = self::has_next_batch(peer, &rest).await?;
                }
                if !fits || !(has_next_batch || is_own || self.was_there(&header, &rest).await?) {
                    match parts.is_empty() {
                        true => return Err(Obstacle::Differs),
                        false => break,
                    }
                }
                if self.starts_segment(&header, &rest) {
                    if !parts.is_empty() {
                        break;
                    }
                    self.finish(hole).await?;
                    (hole.segment, hole.bytes) = (first, 0..0);
                    rest = hole.clone();
                }
                rest.bytes.start += bytes.len() as u64;
                (rest.offsets.start, rest.epoch_before) = (end, Some(header.leader_epoch));
                parts.push(bytes);
            }
            if pass == Pass::Write && !parts.is_empty() {
                self.write(hole, parts).await?;
            }
            *hole = rest;
        }
        match (hole.is_open_ended, hole.bytes.is_empty(), pass) {
            (false, false, _) => Err(Obstacle::Differs),
            (_, _, Pass::Measure) => Ok(()),
            (_, _, Pass::Write) => Ok(self.finish(hole).await?),
        }
    }

    /// Whether this log is known to have had a record of the batch's epoch at or behind its offset.
    fn is_own(&self, header: &BatchHeader, hole: &Hole) -> bool {
        let known = self.rules.known_epoch(header.last_offset());
        [known, hole.epoch_after].contains(&Some(header.leader_epoch))
    }

    /// Whether the damaged bytes still show the batch: by its offset and epoch, or by its checksum.
    async fn was_there(&self, header: &BatchHeader, hole: &Hole) -> Result<bool, LogError> {
        let bytes = hole.bytes.start..hole.bytes.start + HEADER_BYTES as u64;
        let stored = read_damaged(self.folder, hole.segment, bytes).await?;
        Ok(BatchHeader::parse_unchecked(&stored).is_some_and(|stored| {
            let place = |it: &BatchHeader| (it.base_offset, it.leader_epoch);
            place(&stored) == place(header) || stored.crc == header.crc
        }))
    }

    fn starts_segment(&self, header: &BatchHeader, hole: &Hole) -> bool {
        let is_full = hole.bytes.start + header.size_bytes() as u64 > self.segment_bytes.into()
            || header.last_offset() - hole.segment > i32::MAX.into();
        hole.is_open_ended
            && header.base_offset > hole.segment
            && (is_full || self.segment_bases.contains(&header.base_offset))
    }

    async fn write(&self, hole: &Hole, parts: Vec<Bytes>) -> Result<(), LogError> {
        let name = file_name(hole.segment, LOG);
        let file = self.folder.open_or_create(&name).await?;
        let write = async {
            file.write_at(hole.bytes.start, parts).await?;
            file.sync_data().await
        };
        write.await.at(|| self.folder.path(&name))
    }

    /// Ends the work on the hole's present file.
    async fn finish(&self, hole: &Hole) -> Result<(), LogError> {
        if hole.is_open_ended {
            end_segment(self.folder, hole.segment, hole.bytes.start).await?;
        }
        self.folder.sync().await
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Measure,
    Write,
}

/// At least one of the peer's batches from `offset` on, each with the right checksum.
async fn whole_batches(
    peer: &mut impl Peer,
    offset: Offset,
) -> Result<Vec<(BatchHeader, Bytes)>, Obstacle> {
    let records = peer.read(offset).await?;
    if records.is_empty() {
        return Err(Obstacle::Differs);
    }
    let whole = Batches::new(&records).map_while(|batch| {
        let batch = batch.ok().filter(|batch| batch.verify_checksum().is_ok())?;
        Some((batch.header, records.slice_ref(batch.bytes())))
    });
    let wanted: Vec<_> = whole.skip_while(|at| at.0.last_offset() < offset).collect();
    match wanted.is_empty() {
        true => Err(Obstacle::Unavailable),
        false => Ok(wanted),
    }
}

/// Reads `offsets` from the peer, and leaves in them what it has not got to. False if the peer has a
/// hole there, or does not answer.
pub async fn has_no_hole(peer: &mut impl Peer, offsets: &mut Range<Offset>) -> bool {
    while !offsets.is_empty() {
        match whole_batches(peer, offsets.start).await {
            Ok(batches) => offsets.start = batches[batches.len() - 1].0.last_offset() + 1,
            Err(Obstacle::Differs) => break,
            Err(_) => return false,
        }
    }
    true
}

/// Whether the peer has the good batch that follows the hole.
async fn has_next_batch(peer: &mut impl Peer, hole: &Hole) -> Result<bool, Obstacle> {
    let Some(epoch) = hole.epoch_after else {
        return Ok(false);
    };
    let (next, _) = whole_batches(peer, hole.offsets.end).await?[0];
    Ok((next.base_offset, next.leader_epoch) == (hole.offsets.end, epoch))
}

/// As much of the range as is left of the file.
pub(super) async fn read_damaged<D: Disk>(
    folder: &Folder<D>,
    segment: Offset,
    bytes: Range<u64>,
) -> Result<Bytes, LogError> {
    let (name, length) = (file_name(segment, LOG), (bytes.end - bytes.start) as usize);
    let read = async {
        let file = folder.open(&name, OpenMode::Existing).await?;
        let read = file.read_at(bytes.start, length).await;
        read.at(|| folder.path(&name))
    };
    match read.await {
        Err(error) if error.is_not_found() || error.is_unreadable() => Ok(Bytes::new()),
        read => read,
    }
}

/// Cuts a segment's file at `size_bytes`. Its indexes will be rebuilt.
async fn end_segment<D: Disk>(
    folder: &Folder<D>,
    base: Offset,
    size_bytes: u64,
) -> Result<(), LogError> {
    remove_indexes(folder, base).await?;
    let name = file_name(base, LOG);
    let file = folder.open_or_create(&name).await?;
    let cut = async {
        file.truncate(size_bytes).await?;
        file.sync_data().await
    };
    cut.await.at(|| folder.path(&name))
}

pub(super) async fn remove_indexes<D: Disk>(
    folder: &Folder<D>,
    base: Offset,
) -> Result<(), LogError> {
    folder.remove(&file_name(base, OffsetEntry::SUFFIX)).await?;
    folder.remove(&file_name(base, TimeEntry::SUFFIX)).await
}

/// What is left to do for a log that will not open.
pub struct Mending<'a, D> {
    survey: &'a Survey<D>,
    holes: Vec<Hole>,
}

impl<'a, D: Disk> Mending<'a, D> {
    /// `None` if the survey does not explain why the log will not open.
    pub fn of(survey: &'a Survey<D>) -> Option<Self> {
        let is_needed = |hole: &&Hole| hole.offsets.end > survey.start || survey.is_tail(hole);
        let holes: Vec<_> = survey.holes.iter().filter(is_needed).cloned().collect();
        (!holes.is_empty()).then_some(Self { survey, holes })
    }

    pub async fn mend(
        &mut self,
        peers: &mut [impl Peer],
        segment_bytes: u32,
    ) -> Result<(), Obstacle> {
        let mender = Mender {
            folder: &self.survey.folder,
            rules: &self.survey.rules,
            segment_bases: &self.survey.segment_bases,
            segment_bytes,
        };
        mender.mend(&mut self.holes, peers).await
    }

    pub fn lacks_only_its_tail(&self) -> bool {
        matches!(&self.holes[..], [only] if self.survey.is_tail(only))
    }

    /// Ends the log before its last hole, for a follower that will fetch the rest.
    pub async fn cut_tail(&self) -> Result<(), LogError> {
        let Some(tail) = self.holes.last() else {
            return Ok(());
        };
        end_segment(&self.survey.folder, tail.segment, tail.bytes.start).await?;
        self.survey.end_at(tail.offsets.start).await
    }
}

impl<D: Disk> Survey<D> {
    /// Overrules all that says that the log once went beyond `end`, where its files now end.
    pub(super) async fn end_at(&self, end: Offset) -> Result<(), LogError> {
        let cut = Cut {
            end,
            stale_through: self.stale_through.max(self.flushed),
            keep: Keep::Segments,
        };
        cut.draft(&self.folder).await?;
        Cut::decide(&self.folder).await?;
        let entries = self.folder.list().await?;
        Cut::recover(&self.folder, &entries).await.map(drop)
    }
}
