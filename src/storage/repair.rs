//! Repair: makes a damaged log usable by giving up the records that cannot be read. Every good
//! batch keeps its offset, and the original of every changed segment is kept under another name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;

use super::bounds::{BOUNDS_FILE, Bounds};
use super::checkpoint::Checkpoint;
use super::damage_map::DamageMap;
use super::error::{AtPath, Damage, LogError, none_if_damaged};
use super::folder::{
    Durability, Folder, LOG, PARTITION_METADATA_FILE, file_name, parent_of,
    partition_metadata_text, read_owner,
};
use super::index::{IndexEntry, OffsetEntry};
use super::listing::Listing;
use super::log::CLEANED;
use super::lost;
use super::markers::{InDoubtTransaction, RepairMarkers, unflipped_marker};
use super::mend::{read_damaged, remove_indexes};
use super::snapshot::{RESUME, SNAPSHOT};
use super::truncation::Truncation;
use super::validator::Hole;
use super::{expected_segments, journal, log};
use crate::protocol::batch::{BatchHeader, Batches, HEADER_BYTES};
use crate::protocol::{LeaderEpoch, Offset, TopicId};
use crate::runtime::{Disk, DiskFile, OpenMode};

const COPY_BYTES: u64 = 1 << 20;
/// A longer hole cannot be just one or two batches with a damaged header.
const MAX_RESTORED_BYTES: u64 = 64 << 20;

/// What a repair is told about the partition, by the broker's other files and by the operator.
#[derive(Clone, Copy, Debug)]
pub struct RepairInput {
    pub topic: TopicId,
    pub is_compacted: bool,
    pub leader_epoch: LeaderEpoch,
    pub checkpoint: Checkpoint,
    /// Offsets below this are known to have been assigned to records.
    pub assigned_end: Offset,
    /// The operator's minimum for the next record's offset, whether or not the log's tail is lost.
    pub least_next_offset: Offset,
    /// The operator states that the transactions in doubt were committed.
    pub commits_in_doubt: bool,
}

/// One piece of damage, and the offsets that the repair gives up for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepairFinding {
    pub damage: Damage,
    /// The offsets that are known to be lost.
    pub lost: Range<Offset>,
    /// The newest segment is gone, so records beyond `lost` may be lost too.
    pub is_open_ended: bool,
}

pub struct Repair<D> {
    damage_map: DamageMap<D>,
    input: RepairInput,
    bounds: Bounds,
    /// Damage in the log's metadata files, as opposed to its segments.
    bad_files: Vec<Damage>,
    /// The corrected batches of each hole that [`restore`] can correct, by the hole's index.
    restored: BTreeMap<usize, Bytes>,
    markers: RepairMarkers,
    /// The offset after the last batch that is kept.
    end: Offset,
    skips_offsets: bool,
    /// The journal may hold some of what seems lost, and must be replayed before a repair.
    pub needs_replay: bool,
    /// The offset that the next record will get.
    pub next_offset: Offset,
}

impl<D: Disk> Repair<D> {
    /// Reads the whole log, and changes nothing.
    pub async fn plan(disk: D, dir: PathBuf, input: RepairInput) -> Result<Self, LogError> {
        let folder = Folder { disk, dir };
        let mut bad_files = Vec::new();
        let entries = match folder.list().await {
            Err(error) if error.is_not_found() => Vec::new(),
            listed => listed?,
        };
        if log::has_unfinished_work(&entries) {
            return Err(LogError::Unfinished);
        }
        let listing = Listing::new(&entries);
        match read_owner(&folder.disk, &folder.dir, input.topic).await? {
            Some(owner) if owner != input.topic => return Err(LogError::OtherTopic(owner)),
            None if listing.of(LOG).any(|(base, size)| base.0 > 0 || size > 0) => {
                bad_files.push(bad_file(
                    &folder,
                    PARTITION_METADATA_FILE,
                    "it names no topic id",
                ));
            }
            _ => {}
        }
        let truncation =
            collect_damage(Truncation::last(&folder, &entries).await, &mut bad_files)?.flatten();
        let stored = collect_damage(Bounds::read(&folder).await, &mut bad_files)?;
        let damage_map = async |bounds| {
            let (disk, dir) = (folder.disk.clone(), folder.dir.clone());
            let (folder, listing) = (Folder { disk, dir }, Listing::new(&entries));
            let (checkpoint, epoch) = (input.checkpoint, input.leader_epoch);
            DamageMap::scan_with(
                folder,
                listing,
                bounds,
                truncation.clone(),
                checkpoint,
                epoch,
            )
            .await
        };
        let mut bounds = stored.unwrap_or_default();
        let mut found = damage_map(bounds).await?;
        if input.is_compacted && bounds == Bounds::default() && !found.holes.is_empty() {
            let guess = Bounds {
                gaps_below: listing.of(LOG).next_back().unwrap_or_default().0,
                ..bounds
            };
            let with_gaps = damage_map(guess).await?;
            if with_gaps.holes.len() < found.holes.len() {
                let reason = "without it, missing offsets cannot be told from compaction's gaps";
                bad_files.push(bad_file(&folder, BOUNDS_FILE, reason));
                (bounds, found) = (guess, with_gaps);
            }
        }
        bounds.log_start = found.forgotten_start.unwrap_or(bounds.log_start);
        let is_explained = |mismatch: &Damage| {
            let holes = found.holes.iter().map(|hole| &hole.damage);
            (holes.chain(&bad_files)).any(|it| it.file == mismatch.file)
        };
        let unexplained = found.mismatch.clone().filter(|it| !is_explained(it));
        bad_files.extend(unexplained);
        let mut repair = Self {
            end: found.good_end,
            next_offset: Offset(0),
            skips_offsets: false,
            needs_replay: entries.iter().any(|it| journal::is_marker(&it.name)),
            damage_map: found,
            input,
            bounds,
            bad_files,
            restored: BTreeMap::new(),
            markers: RepairMarkers::default(),
        };
        let without_markers = repair.assess().await?;
        if !repair.is_unnecessary() || !repair.lost_tail().is_empty() {
            repair.markers = repair.plan_markers(&without_markers).await?;
        }
        Ok(repair)
    }

    /// Restores what it can and chooses the next offset. For each hole, returns the offset up to
    /// which the surviving headers prove that it held no marker.
    async fn assess(&mut self) -> Result<Vec<Offset>, LogError> {
        let mut without_markers = Vec::new();
        let damage_map = &self.damage_map;
        let known_end = self.input.assigned_end.max(damage_map.flushed);
        let tail_end = collect_damage(
            lost::tail_end(&damage_map.folder).await,
            &mut self.bad_files,
        )?;
        let mut assigned_end = tail_end.unwrap_or(known_end);
        for (number, hole) in damage_map.holes.iter().enumerate() {
            let is_tail = damage_map.is_tail(hole);
            let Range { start, end } = hole.bytes;
            let bytes = start..end.min(start + MAX_RESTORED_BYTES);
            let bytes = read_damaged(&damage_map.folder, hole.segment, bytes).await?;
            let plain = claimed_headers(hole, &bytes).take_while(|it| !it.is_control());
            without_markers.push(end_of(hole, plain));
            match restore(hole, &bytes, is_tail, damage_map) {
                Some((bytes, end)) => {
                    self.restored.insert(number, bytes);
                    self.end = self.end.max(end);
                }
                None if is_tail => {
                    assigned_end = assigned_end.max(end_of(hole, claimed_headers(hole, &bytes)))
                }
                None => {}
            }
            if is_tail {
                assigned_end = assigned_end
                    .max(known_end)
                    .max(indexed_end(damage_map).await?);
            }
        }
        self.skips_offsets = self.input.least_next_offset > assigned_end.max(self.end);
        self.next_offset = assigned_end.max(self.end).max(self.input.least_next_offset);
        Ok(without_markers)
    }

    async fn plan_markers(&self, without_markers: &[Offset]) -> Result<RepairMarkers, LogError> {
        let (damage_map, listing) = (&self.damage_map, &self.damage_map.listing);
        let aborts_from = (listing.first_base().min(damage_map.start)).max(self.bounds.aborts_from);
        let commits = self.input.commits_in_doubt;
        let mut markers =
            RepairMarkers::load(&damage_map.folder, listing, aborts_from, commits).await?;
        let mut holes = damage_map.holes.iter().enumerate().peekable();
        let mut pass_holes = |markers: &mut RepairMarkers, below: Offset| {
            while let Some((number, hole)) = holes.next_if(|it| it.1.offsets.end <= below) {
                if let Some(restored) = self.restored.get(&number) {
                    let batches = Batches::new(restored).flatten();
                    batches.for_each(|batch| markers.note_batch(&batch.header));
                } else if !damage_map.is_tail(hole) && without_markers[number] < hole.offsets.end {
                    markers.note_loss(&(without_markers[number]..hole.offsets.end));
                }
            }
        };
        let visit = damage_map.for_each_batch(|batch| {
            pass_holes(&mut markers, batch.header.base_offset);
            markers.note_batch(&batch.header);
        });
        visit.await?;
        pass_holes(&mut markers, Offset(i64::MAX));
        let plain_end = without_markers.last().copied().unwrap_or_default();
        let tail = self.end.max(plain_end)..self.next_offset;
        if !tail.is_empty() {
            markers.note_loss(&tail);
        }
        markers.finish();
        Ok(markers)
    }

    pub fn transactions_in_doubt(&self) -> &[InDoubtTransaction] {
        &self.markers.in_doubt
    }

    /// Whether the broker can serve the whole log without a repair.
    pub fn is_unnecessary(&self) -> bool {
        let damage_map = &self.damage_map;
        let is_torn = |hole: &Hole| {
            let is_synced =
                hole.offsets.start < damage_map.flushed || self.input.checkpoint.clean_shutdown;
            damage_map.is_tail(hole) && !is_synced
        };
        let has_segment = damage_map.listing.of(LOG).next().is_some();
        has_segment
            && !self.skips_offsets
            && self.bad_files.is_empty()
            && damage_map.holes.iter().all(is_torn)
    }

    pub fn findings(&self) -> Vec<RepairFinding> {
        let files = self.bad_files.iter().map(|damage| RepairFinding {
            damage: damage.clone(),
            lost: self.end..self.end,
            is_open_ended: false,
        });
        let holes = self
            .damage_map
            .holes
            .iter()
            .enumerate()
            .map(|(number, hole)| RepairFinding {
                damage: hole.damage.clone(),
                lost: match self.restored.contains_key(&number) {
                    _ if self.damage_map.is_tail(hole) => self.lost_tail(),
                    true => hole.offsets.end..hole.offsets.end,
                    false => hole.offsets.clone(),
                },
                is_open_ended: self.damage_map.is_tail(hole)
                    && (self.damage_map.listing.size_bytes(hole.segment, LOG)).is_none(),
            });
        files.chain(holes).collect()
    }

    /// Applies the repair, and returns the paths of the damaged originals. It is safe to repeat
    /// after a crash.
    pub async fn execute(&self, now_ms: i64) -> Result<Vec<PathBuf>, LogError> {
        self.check_replayed()?;
        let (damage_map, folder) = (&self.damage_map, &self.damage_map.folder);
        let (dir, parent) = (&folder.dir, parent_of(&folder.dir));
        folder.disk.create_dir(dir).await.at(|| dir)?;
        folder.disk.sync_dir(parent).await.at(|| parent)?;
        let identity = partition_metadata_text(self.input.topic);
        folder
            .write(PARTITION_METADATA_FILE, identity, Durability::Synced)
            .await?;
        self.skip_lost_tail(now_ms).await?;
        expected_segments::forget_compacted(folder).await?;
        let is_bounds = |bad: &Damage| bad.file.ends_with(BOUNDS_FILE);
        if self.bad_files.iter().any(is_bounds) || damage_map.forgotten_start.is_some() {
            self.bounds.write(folder).await?;
        }
        let mut kept = Vec::new();
        let holes: Vec<_> = damage_map.holes.iter().enumerate().collect();
        for holes in holes.chunk_by(|a, b| a.1.segment == b.1.segment) {
            kept.extend(self.rewrite(holes, now_ms).await?);
        }
        damage_map.end_at(self.end).await?;
        Ok(kept)
    }

    fn check_replayed(&self) -> Result<(), LogError> {
        match self.needs_replay {
            true => Err(LogError::NeedsReplay),
            false => Ok(()),
        }
    }

    /// The offsets between the log's last good record and its next record.
    pub fn lost_tail(&self) -> Range<Offset> {
        self.end..self.next_offset
    }

    /// Keeps new records out of [`Self::lost_tail`], without repairing any damage.
    pub async fn skip_lost_tail(&self, now_ms: i64) -> Result<(), LogError> {
        self.check_replayed()?;
        let batches = self.markers.fill(self.lost_tail(), now_ms);
        lost::write_tail(&self.damage_map.folder, batches).await
    }

    /// Rewrites one segment, with each of its holes restored or filled.
    async fn rewrite(
        &self,
        holes: &[(usize, &Hole)],
        now_ms: i64,
    ) -> Result<Option<PathBuf>, LogError> {
        let (damage_map, folder, base) = (
            &self.damage_map,
            &self.damage_map.folder,
            holes[0].1.segment,
        );
        let (name, new_name) = (file_name(base, LOG), file_name(base, CLEANED));
        let old_bytes = damage_map.listing.size_bytes(base, LOG);
        let mut output = SegmentWriter::create(folder, &new_name).await?;
        let mut copied = 0;
        for &(number, hole) in holes {
            output.copy(&name, copied..hole.bytes.start).await?;
            copied = hole.bytes.end;
            if let Some(restored) = self.restored.get(&number) {
                output.push(restored.clone()).await?;
            } else if !damage_map.is_tail(hole) {
                // Each leader epoch must still end where it does on the other replicas.
                let starts = damage_map
                    .expectations
                    .epochs
                    .starts
                    .iter()
                    .map(|start| start.1);
                let ends = starts.filter(|start| hole.offsets.contains(start));
                let mut next = hole.offsets.start;
                let parts = ends.chain([hole.offsets.end]);
                let fill =
                    |end| (self.markers).fill(std::mem::replace(&mut next, end)..end, now_ms);
                for (first, batch) in parts.flat_map(fill) {
                    let epoch = epoch_in(hole, first, damage_map);
                    let (header, batch) = lost::with_offset_and_epoch(&batch, first, epoch);
                    if header.last_offset() - base <= i32::MAX.into() {
                        output.push(batch).await?;
                    } else {
                        let name = file_name(first, LOG);
                        folder.write(&name, batch, Durability::Synced).await?;
                    }
                }
            }
        }
        output.copy(&name, copied..old_bytes.unwrap_or(0)).await?;
        output.file.sync_data().await.at(|| &output.path)?;

        let kept = old_bytes.map(|_| folder.path(&format!("damaged.{:020}.{now_ms}", base.0)));
        if let Some(kept) = &kept {
            let linked = folder.disk.link(&folder.path(&name), kept).await;
            linked.at(|| kept)?;
        }
        // The indexes hold positions in the old file.
        remove_indexes(folder, base).await?;
        let next = (damage_map.listing.of(LOG)).find(|(next, _)| *next > base);
        let is_inside = |at| at > base && next.is_none_or(|(next, _)| at < next);
        (folder.remove_where(|at, suffix| is_inside(at) && [RESUME, SNAPSHOT].contains(&suffix)))
            .await?;
        folder.sync().await?;
        folder.rename(&new_name, &name).await?;
        folder.sync().await?;
        Ok(kept)
    }
}

struct SegmentWriter<'a, D: Disk> {
    folder: &'a Folder<D>,
    path: PathBuf,
    file: D::File,
    size_bytes: u64,
}

impl<'a, D: Disk> SegmentWriter<'a, D> {
    async fn create(folder: &'a Folder<D>, name: &str) -> Result<Self, LogError> {
        Ok(Self {
            folder,
            path: folder.path(name),
            file: folder.open(name, OpenMode::Replace).await?,
            size_bytes: 0,
        })
    }

    async fn push(&mut self, bytes: Bytes) -> Result<(), LogError> {
        let position = self.size_bytes;
        self.size_bytes += bytes.len() as u64;
        let written = self.file.write_at(position, vec![bytes]).await;
        written.at(|| &self.path)
    }

    async fn copy(&mut self, from: &str, bytes: Range<u64>) -> Result<(), LogError> {
        if bytes.is_empty() {
            return Ok(());
        }
        let source = self.folder.open(from, OpenMode::Existing).await?;
        for position in bytes.clone().step_by(COPY_BYTES as usize) {
            let length = COPY_BYTES.min(bytes.end - position) as usize;
            let read = source.read_at(position, length).await;
            self.push(read.at(|| self.folder.path(from))?).await?;
        }
        Ok(())
    }
}

fn bad_file<D: Disk>(folder: &Folder<D>, name: &str, reason: &str) -> Damage {
    Damage {
        file: folder.path(name),
        position: 0,
        reason: reason.to_owned(),
    }
}

/// Like [`none_if_damaged`], and adds the damage to `all`.
fn collect_damage<T>(
    result: Result<T, LogError>,
    all: &mut Vec<Damage>,
) -> Result<Option<T>, LogError> {
    if let Err(LogError::Damaged(damage)) = &result {
        all.push(damage.clone());
    }
    none_if_damaged(result)
}

/// A lower bound on the old log end, from the name and the last entry of the newest offset index.
async fn indexed_end<D: Disk>(damage_map: &DamageMap<D>) -> Result<Offset, LogError> {
    let Some((base, _)) = damage_map.listing.of(OffsetEntry::SUFFIX).next_back() else {
        return Ok(Offset(0));
    };
    let name = file_name(base, OffsetEntry::SUFFIX);
    let bytes = damage_map.folder.read(&name).await?.unwrap_or_default();
    let last = bytes.chunks_exact(OffsetEntry::BYTES).next_back();
    Ok(base
        + last.map_or(0, |last| {
            i64::from(OffsetEntry::parse(last).relative_offset) + 1
        }))
}

/// The headers that still parse at the start of a hole, while their offsets are consecutive.
fn claimed_headers(hole: &Hole, mut bytes: &[u8]) -> impl Iterator<Item = BatchHeader> {
    let mut end = hole.offsets.start;
    std::iter::from_fn(move || {
        let header = BatchHeader::parse(bytes).ok().filter(|header| {
            let span = i64::from(header.last_offset_delta) + 1;
            header.base_offset == end && span > 0 && i64::from(header.record_count) == span
        })?;
        end = header.last_offset() + 1;
        bytes = bytes.get(header.size_bytes()..).unwrap_or_default();
        Some(header)
    })
}

fn end_of(hole: &Hole, headers: impl Iterator<Item = BatchHeader>) -> Offset {
    (headers.last()).map_or(hole.offsets.start, |last| last.last_offset() + 1)
}

fn epoch_in<D>(hole: &Hole, offset: Offset, damage_map: &DamageMap<D>) -> LeaderEpoch {
    let known = damage_map.expectations.known_epoch(offset);
    (known.or(hole.epoch_before).or(hole.epoch_after)).unwrap_or_default()
}

/// The hole's corrected batches and their end offset, if the damage is confined to header fields
/// outside the CRC, or is one flipped bit in a marker.
fn restore<D>(
    hole: &Hole,
    mut bytes: &[u8],
    is_tail: bool,
    damage_map: &DamageMap<D>,
) -> Option<(Bytes, Offset)> {
    let is_complete = bytes.len() as u64 == hole.bytes.end - hole.bytes.start;
    let (mut restored, mut next) = (Vec::new(), hole.offsets.start);
    let mut has_moved_one = false;
    while !bytes.is_empty() {
        let marker = whole_batch(bytes)
            .is_none()
            .then(|| unflipped_marker(bytes));
        let marker = marker.flatten();
        let (mut header, records) = whole_batch(marker.as_deref().unwrap_or(bytes))?;
        if header.base_offset != next {
            // In a segment file with the wrong name, the batches' own offsets are the right ones.
            let starts_file = hole.bytes.start == 0 && restored.is_empty();
            let names_a_file = damage_map
                .listing
                .size_bytes(header.base_offset, LOG)
                .is_some();
            if std::mem::replace(&mut has_moved_one, true) || starts_file && names_a_file {
                return None;
            }
        }
        header.seal(records);
        (header.base_offset, header.leader_epoch) = (next, epoch_in(hole, next, damage_map));
        next = header.last_offset() + 1;
        restored.extend(header.encode().iter().chain(records));
        bytes = &bytes[HEADER_BYTES + records.len()..];
    }
    let adds_up = next == hole.offsets.end || is_tail && !restored.is_empty();
    (is_complete && adds_up).then(|| (restored.into(), next))
}

/// The first batch, if its CRC matches for the length in its header or for all of `bytes`.
fn whole_batch(bytes: &[u8]) -> Option<(BatchHeader, &[u8])> {
    let header = BatchHeader::parse_unchecked(bytes)?;
    let lengths = [header.size_bytes(), bytes.len()];
    let mut candidates = (lengths.iter()).filter_map(|end| bytes.get(HEADER_BYTES..*end));
    let records = candidates.find(|records| header.checksum(records) == header.crc)?;
    Some((header, records))
}
