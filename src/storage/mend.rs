//! Mending: fills the holes of a log in place, with the original batches from other replicas.
//! Unlike a repair, it loses nothing.
//!
//! Two logs that have a record with the same offset and leader epoch are identical up to that
//! record. Such a record in or after a peer's batch therefore proves that the batch is the lost
//! one. A crash while mending leaves a smaller hole.

// The futures never leave their shard, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use tracing::info;

use super::damage_map::DamageMap;
use super::error::{AtPath, LogError};
use super::folder::{Folder, LOG, file_name};
use super::index::{IndexEntry, OffsetEntry, TimeEntry};
use super::truncation::{Keep, Truncation};
use super::validator::{BatchExpectations, Hole};
use crate::protocol::Offset;
use crate::protocol::batch::{BatchHeader, Batches, HEADER_BYTES};
use crate::runtime::{Disk, DiskFile, OpenMode};

/// Another replica of the partition.
pub trait PeerReplica: std::fmt::Display {
    /// Stored batches, including the first that ends at or after `offset`. Empty beyond the peer's
    /// log end.
    async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError>;

    /// Whether the peer had an open log with every committed record when it last answered.
    fn is_complete(&self) -> bool;
}

/// Why a hole could not be filled.
#[derive(Debug, thiserror::Error)]
pub enum MendError {
    #[error("no other replica can give those records now")]
    Unavailable,
    /// The peer's log differs at those offsets: it is compacted, truncated or of other epochs.
    #[error("the other replicas do not hold the same batches")]
    Mismatch,
    #[error(transparent)]
    Storage(#[from] LogError),
}

pub(super) struct Mender<'a, D> {
    pub folder: &'a Folder<D>,
    pub expectations: &'a BatchExpectations,
    /// When whole segments are restored, a new one starts at each of these offsets, and at
    /// `segment_bytes`.
    pub segment_bases: &'a BTreeSet<Offset>,
    pub segment_bytes: u32,
}

impl<D: Disk> Mender<'_, D> {
    /// Removes the filled holes from `holes`, and shrinks those filled in part. The error is
    /// [`MendError::Mismatch`] only if a complete peer has other batches.
    pub async fn mend(
        &self,
        holes: &mut Vec<Hole>,
        peers: &mut [impl PeerReplica],
    ) -> Result<(), MendError> {
        let mut outcome = Ok(());
        for mut hole in std::mem::take(holes) {
            // An empty last segment would let the log open with the holes before it, and pass for whole.
            if outcome.is_err() && hole.is_open_ended && hole.offsets.is_empty() {
                holes.push(hole);
                continue;
            }
            match self.mend_one(&mut hole, peers).await {
                Ok(()) => continue,
                Err(MendError::Unavailable) if outcome.is_err() => {}
                failed => outcome = failed,
            }
            holes.push(hole);
        }
        outcome
    }

    async fn mend_one(
        &self,
        hole: &mut Hole,
        peers: &mut [impl PeerReplica],
    ) -> Result<(), MendError> {
        let (offsets, dir) = (hole.offsets.clone(), self.folder.dir.display());
        loop {
            let (before, mut error) = (hole.offsets.start, MendError::Unavailable);
            for peer in peers.iter_mut() {
                match self.mend_from(hole, peer).await {
                    Ok(()) => {
                        let (first, end) = (offsets.start, offsets.end);
                        info!("mended offsets {first}..{end} of {dir} from {peer}");
                        return Ok(());
                    }
                    Err(MendError::Mismatch) if peer.is_complete() => error = MendError::Mismatch,
                    Err(MendError::Mismatch | MendError::Unavailable) => {}
                    Err(error) => return Err(error),
                }
            }
            // Repeat while there is progress, since each peer may have a different part.
            if hole.offsets.start == before {
                return Err(error);
            }
        }
    }

    async fn mend_from(
        &self,
        hole: &mut Hole,
        peer: &mut impl PeerReplica,
    ) -> Result<(), MendError> {
        let has_gaps = hole.offsets.start < self.expectations.gaps_below;
        let cannot_be_filled = match hole.is_open_ended {
            true => has_gaps,
            false => hole.offsets.is_empty() && !hole.bytes.is_empty(),
        };
        if cannot_be_filled {
            // Only a peer that has answered counts as complete.
            peer.read(hole.offsets.start).await?;
            return Err(MendError::Mismatch);
        }
        if !has_gaps {
            return self.copy(hole, peer, CopyPass::Write(None)).await;
        }
        // Replicas compact independently. Batches from a differently compacted log could bring back
        // a deleted key or an aborted record, so they are accepted only if they fill the hole
        // exactly.
        let mut crcs = Vec::new();
        self.copy(&mut hole.clone(), peer, CopyPass::Measure(&mut crcs))
            .await?;
        self.copy(&mut hole.clone(), peer, CopyPass::Write(Some(&crcs)))
            .await
    }

    async fn copy(
        &self,
        hole: &mut Hole,
        peer: &mut impl PeerReplica,
        mut pass: CopyPass<'_>,
    ) -> Result<(), MendError> {
        let has_gaps = hole.offsets.start < self.expectations.gaps_below;
        let mut has_next_batch = false;
        while !hole.offsets.is_empty() {
            let mut batches = read_valid_batches(peer, hole.offsets.start)
                .await?
                .into_iter();
            let (mut parts, mut crcs) = (Vec::new(), Vec::new());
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
                    && self.expectations.check_epoch(&header).is_ok();
                let is_confirmed_by_epoch = self.is_confirmed_by_epoch(&header, &rest);
                if fits && !has_next_batch && !is_confirmed_by_epoch {
                    has_next_batch = self::has_next_batch(peer, &rest).await?;
                }
                if !fits
                    || !(has_next_batch
                        || is_confirmed_by_epoch
                        || self.matches_damaged_header(&header, &rest, peer).await?)
                {
                    match parts.is_empty() {
                        true => return Err(MendError::Mismatch),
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
                crcs.push(header.crc);
            }
            if let CopyPass::Write(Some(measured)) = &mut pass {
                // The peer may have compacted since.
                *measured = (measured.strip_prefix(&crcs[..])).ok_or(MendError::Unavailable)?;
            }
            match &mut pass {
                CopyPass::Measure(measured) => measured.extend(crcs),
                CopyPass::Write(_) if parts.is_empty() => {}
                CopyPass::Write(_) => self.write(hole, parts).await?,
            }
            *hole = rest;
        }
        match (hole.is_open_ended, hole.bytes.is_empty(), pass) {
            (false, false, _) => Err(MendError::Mismatch),
            (_, _, CopyPass::Measure(_)) => Ok(()),
            (_, _, CopyPass::Write(_)) => Ok(self.finish(hole).await?),
        }
    }

    /// Whether this log is known to have had a record of the batch's epoch at or after its last
    /// offset.
    fn is_confirmed_by_epoch(&self, header: &BatchHeader, hole: &Hole) -> bool {
        let known = self.expectations.known_epoch(header.last_offset());
        [known, hole.epoch_after].contains(&Some(header.leader_epoch))
    }

    /// Whether the damaged bytes still identify the batch, by its offset and epoch or by its CRC.
    ///
    /// A producer's retry can give a later leader the same batch at the same offset. Copying that one
    /// would hide that the logs diverge before it, so a batch of a new epoch must follow the same epoch
    /// in both logs.
    async fn matches_damaged_header(
        &self,
        header: &BatchHeader,
        hole: &Hole,
        peer: &mut impl PeerReplica,
    ) -> Result<bool, LogError> {
        let bytes = hole.bytes.start..hole.bytes.start + HEADER_BYTES as u64;
        let stored = read_damaged(self.folder, hole.segment, bytes).await?;
        let Some(stored) = BatchHeader::parse_unchecked(&stored) else {
            return Ok(false);
        };
        let has_epoch = stored.leader_epoch == header.leader_epoch;
        if !(has_epoch && stored.base_offset == header.base_offset || stored.crc == header.crc) {
            return Ok(false);
        }
        let Some(before) = (hole.epoch_before).filter(|it| *it != header.leader_epoch) else {
            return Ok(true);
        };
        let previous = read_valid_batches(peer, header.base_offset + -1).await;
        Ok(match previous.as_deref() {
            Ok([(previous, _), ..]) if previous.base_offset < header.base_offset => {
                previous.leader_epoch == before
            }
            _ => has_epoch,
        })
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

    /// Completes the hole's current segment file, and fsyncs the folder.
    async fn finish(&self, hole: &Hole) -> Result<(), LogError> {
        if hole.is_open_ended {
            end_segment(self.folder, hole.segment, hole.bytes.start).await?;
        }
        self.folder.sync().await
    }
}

enum CopyPass<'a> {
    /// Writes nothing, and collects the CRCs of the batches.
    Measure(&'a mut Vec<u32>),
    /// With the CRCs that the remaining batches must have, if they were measured.
    Write(Option<&'a [u32]>),
}

/// One or more of the peer's batches from `offset` on, each with a valid CRC.
async fn read_valid_batches(
    peer: &mut impl PeerReplica,
    offset: Offset,
) -> Result<Vec<(BatchHeader, Bytes)>, MendError> {
    let records = peer.read(offset).await?;
    if records.is_empty() {
        return Err(MendError::Mismatch);
    }
    let whole = Batches::new(&records).map_while(|batch| {
        let batch = batch.ok().filter(|batch| batch.verify_checksum().is_ok())?;
        Some((batch.header, records.slice_ref(batch.bytes())))
    });
    let wanted: Vec<_> = whole.skip_while(|at| at.0.last_offset() < offset).collect();
    match wanted.is_empty() {
        true => Err(MendError::Unavailable),
        false => Ok(wanted),
    }
}

/// Reads `offsets` from the peer, advancing the range's start as it goes. Returns false if the peer
/// has a hole there or does not answer.
pub async fn has_no_hole(peer: &mut impl PeerReplica, offsets: &mut Range<Offset>) -> bool {
    while !offsets.is_empty() {
        match read_valid_batches(peer, offsets.start).await {
            Ok(batches) => offsets.start = batches[batches.len() - 1].0.last_offset() + 1,
            Err(MendError::Mismatch) => break,
            Err(_) => return false,
        }
    }
    true
}

/// Whether the peer has the good batch that follows the hole.
async fn has_next_batch(peer: &mut impl PeerReplica, hole: &Hole) -> Result<bool, MendError> {
    let Some(epoch) = hole.epoch_after else {
        return Ok(false);
    };
    let next = match read_valid_batches(peer, hole.offsets.end).await {
        // The peer's log ends before it.
        Err(MendError::Mismatch) => return Ok(false),
        read => read?[0].0,
    };
    Ok((next.base_offset, next.leader_epoch) == (hole.offsets.end, epoch))
}

/// Reads as much of the range as the file still has. A missing or unreadable file gives no bytes.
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

/// Truncates a segment's file to `size_bytes`, and removes its indexes so that they are rebuilt.
async fn end_segment<D: Disk>(
    folder: &Folder<D>,
    base: Offset,
    size_bytes: u64,
) -> Result<(), LogError> {
    remove_indexes(folder, base).await?;
    let name = file_name(base, LOG);
    let file = folder.open_or_create(&name).await?;
    let truncate = async {
        file.truncate(size_bytes).await?;
        file.sync_data().await
    };
    truncate.await.at(|| folder.path(&name))
}

pub(super) async fn remove_indexes<D: Disk>(
    folder: &Folder<D>,
    base: Offset,
) -> Result<(), LogError> {
    folder.remove(&file_name(base, OffsetEntry::SUFFIX)).await?;
    folder.remove(&file_name(base, TimeEntry::SUFFIX)).await
}

/// The holes that remain to be filled in a log that fails to open.
pub struct MendPlan<'a, D> {
    damage_map: &'a DamageMap<D>,
    holes: Vec<Hole>,
}

impl<'a, D: Disk> MendPlan<'a, D> {
    /// `None` if the map has no hole that explains why the log fails to open.
    pub fn of(damage_map: &'a DamageMap<D>) -> Option<Self> {
        let is_needed =
            |hole: &&Hole| hole.offsets.end > damage_map.start || damage_map.is_tail(hole);
        let holes: Vec<_> = damage_map.holes.iter().filter(is_needed).cloned().collect();
        (!holes.is_empty()).then_some(Self { damage_map, holes })
    }

    pub async fn mend(
        &mut self,
        peers: &mut [impl PeerReplica],
        segment_bytes: u32,
    ) -> Result<(), MendError> {
        let mender = Mender {
            folder: &self.damage_map.folder,
            expectations: &self.damage_map.expectations,
            segment_bases: &self.damage_map.segment_bases,
            segment_bytes,
        };
        mender.mend(&mut self.holes, peers).await
    }

    pub fn lacks_only_its_tail(&self) -> bool {
        matches!(&self.holes[..], [only] if self.damage_map.is_tail(only))
    }

    /// Truncates the log before its last hole, for a follower that will fetch the rest.
    pub async fn cut_tail(&self) -> Result<(), LogError> {
        let Some(tail) = self.holes.last() else {
            return Ok(());
        };
        end_segment(&self.damage_map.folder, tail.segment, tail.bytes.start).await?;
        self.damage_map.end_at(tail.offsets.start).await
    }
}

impl<D: Disk> DamageMap<D> {
    /// Records a truncation to `end`, where the segment files now end. That overrides every
    /// checkpoint and snapshot with a higher offset.
    pub(super) async fn end_at(&self, end: Offset) -> Result<(), LogError> {
        let truncation = Truncation {
            end,
            stale_through: self.stale_through.max(self.flushed),
            keep: Keep::Segments,
            resume: Default::default(),
        };
        truncation.write_plan(&self.folder).await?;
        Truncation::commit(&self.folder).await?;
        let entries = self.folder.list().await?;
        Truncation::recover(&self.folder, &entries).await.map(drop)
    }
}
