//! Recovery: scans a log from its resume point to its end, and distinguishes a torn tail from
//! damage.

use std::collections::VecDeque;
use std::convert::identity;
use std::rc::Rc;

use tracing::warn;

use super::flush::{REWRITE_BYTES, rewrite, sync_or_rewrite};
use super::{ActiveSegment, CapturedState, RolledSegment};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::storage::epochs::LeaderEpochCache;
use crate::storage::error::{AtPath, Damage, LogError};
use crate::storage::folder::{Durability, Folder, LOG, file_name};
use crate::storage::index::{Fingerprint, Index, IndexEntry, Indexes, OffsetEntry};
use crate::storage::producers::Producers;
use crate::storage::scan::{LocatedBatch, Scanner};
use crate::storage::segment::Segment;
use crate::storage::snapshot::{Resume, ResumePoint};
use crate::storage::transactions::{Transactions, TxnRole};
use crate::storage::validator::{BatchExpectations, Checked, SegmentValidator};

/// A segment up to this size is checked from its start, since one read fetches it all.
const CHECK_WHOLE_BYTES: u64 = 256 << 10;
/// How many scanned segments may await the background flush, each with an open file and its indexes
/// in memory.
const WAITING_SEGMENTS: usize = 4;

pub(super) struct Recovery<'a, D> {
    pub folder: &'a Rc<Folder<D>>,
    pub interval_bytes: u32,
    pub max_producers: usize,
    /// Everything below this offset was once durable, so a bad batch there is damage.
    pub flushed: Offset,
    pub nothing_is_torn: bool,
    pub syncs_every_write: bool,
    pub gaps_below: Offset,
    /// Below this offset, compaction has removed all aborted records and may have removed markers.
    pub aborts_from: Offset,
    pub now_ms: i64,
}

pub(super) struct Recovered<D: Disk> {
    pub closed: VecDeque<Rc<Segment<D>>>,
    pub rolled: VecDeque<RolledSegment<D>>,
    pub active: ActiveSegment<D>,
    pub end: Offset,
    pub epochs: LeaderEpochCache,
    pub producers: Producers,
    pub transactions: Transactions,
}

/// The state of the scan of one segment.
struct SegmentProgress {
    base: Offset,
    indexes: Indexes,
    /// The indexes were loaded for the batches before this position.
    indexed_bytes: u64,
    /// The end of the last good batch.
    good_bytes: u64,
    end: Offset,
    synced_bytes: u64,
    /// The leader epoch of the last good batch.
    epoch: Option<LeaderEpoch>,
    /// The scan has stopped at a fault that no torn write can cause.
    is_corrupt: bool,
}

impl<D: Disk> Recovery<'_, D> {
    /// `segments` are all of the folder's segments, in order. There is at least one.
    pub async fn run(
        &self,
        segments: Vec<Rc<Segment<D>>>,
        mut resume: Resume,
    ) -> Result<Recovered<D>, LogError> {
        if segments[0].base > resume.point.offset {
            // On a full disk, retention deleted segments beyond the newest snapshot. With the stale
            // producer state, a producer's next batch would look out of order.
            resume.producers = Producers::default();
        }
        for (id, producer) in &mut resume.producers.by_id {
            // Compaction may have removed the transaction's marker. If the transaction has later
            // records, the scan reopens it.
            (producer.transaction_start).take_if(|_| resume.point.offset < self.aborts_from);
            if let Some(start) = producer.transaction_start {
                resume.transactions.begin(*id, start);
            }
        }
        let begun = segments.partition_point(|at| at.base <= resume.point.segment);
        let mut closed = VecDeque::from(segments);
        let mut later = closed.split_off(begun.saturating_sub(1));
        let mut rolled: VecDeque<RolledSegment<D>> = VecDeque::new();
        let mut epoch = Some(LeaderEpoch(-1));
        while let Some(segment) = later.pop_front() {
            if let Some(before) = rolled.back_mut().filter(|_| later.is_empty()) {
                let point = ResumePoint::segment_start(segment.base);
                before.capture = Some(CapturedState::new(
                    point,
                    &resume.epochs,
                    &resume.producers,
                    &resume.transactions,
                ));
            }
            let name = file_name(segment.base, LOG);
            let file = self.folder.open(&name, OpenMode::Existing).await?;
            let mut progress = self.start(&segment, &resume.point).await?;
            progress.epoch = epoch;
            let next = later.front().map(|next| next.base);
            match self
                .scan(&segment, &file, next, &mut progress, &mut resume)
                .await
            {
                Ok(()) => {}
                Err(LogError::Damaged(fault))
                    if self.is_torn(&progress, next)
                        && !self.is_corrupt(&segment, &progress, &file).await? =>
                {
                    self.truncate_torn_tail(&segment, &file, &progress, &fault, &mut later)
                        .await?;
                }
                Err(fault) => return Err(fault),
            }
            self.rewrite_unsynced(&segment, &file, &progress).await?;
            epoch = progress.epoch;
            segment.attach(file.clone(), progress.indexes);
            let Some(next) = later.front() else {
                let mut active = ActiveSegment::new(segment, file, self.now_ms);
                active.synced_bytes = progress.synced_bytes;
                active.first_timestamp_ms = active.segment.first_timestamp_ms().await?;
                return Ok(Recovered {
                    closed,
                    rolled,
                    active,
                    end: progress.end,
                    epochs: resume.epochs,
                    producers: resume.producers,
                    transactions: resume.transactions,
                });
            };
            segment.indexes().note_largest();
            closed.push_back(segment.clone());
            rolled.push_back(RolledSegment {
                segment,
                unsynced: Some((file, progress.synced_bytes)),
                end: next.base,
                capture: None,
            });
            if rolled.len() > WAITING_SEGMENTS {
                flush_oldest_rolled(&mut rolled).await?;
            }
        }
        unreachable!("a log has a segment, and the last one ends the loop")
    }

    /// Chooses where to start scanning: near the resume point if the index files match its
    /// fingerprints, and otherwise at the start of the segment.
    async fn start(
        &self,
        segment: &Segment<D>,
        point: &ResumePoint,
    ) -> Result<SegmentProgress, LogError> {
        let base = segment.base;
        let mut progress = SegmentProgress {
            base,
            indexes: Indexes::default(),
            indexed_bytes: 0,
            good_bytes: 0,
            end: base,
            synced_bytes: 0,
            epoch: None,
            is_corrupt: false,
        };
        if point.segment == base
            && point.position > 0
            && base >= self.gaps_below
            && let Some(offsets) = self.read_index::<OffsetEntry>(base, point.offsets).await?
            && let Some(times) = self.read_index(base, point.times).await?
            && (offsets.last()).is_none_or(|last| u64::from(last.position) < point.position)
        {
            progress.indexed_bytes = point.position;
            progress.indexes = Indexes {
                offsets,
                times,
                largest: point.largest,
            };
            if let Some(last) = progress.indexes.offsets.last()
                && point.position > CHECK_WHOLE_BYTES
            {
                progress.good_bytes = last.position.into();
            }
        }
        Ok(progress)
    }

    async fn read_index<E: IndexEntry>(
        &self,
        base: Offset,
        fingerprint: Fingerprint,
    ) -> Result<Option<Index<E>>, LogError> {
        let bytes = self.folder.read(&file_name(base, E::SUFFIX)).await?;
        Ok(bytes.and_then(|bytes| Index::from_prefix(&bytes, fingerprint)))
    }

    /// Validates the rest of a segment. `next` is the base offset of the following segment.
    async fn scan(
        &self,
        segment: &Segment<D>,
        file: &D::File,
        next: Option<Offset>,
        progress: &mut SegmentProgress,
        resume: &mut Resume,
    ) -> Result<(), LogError> {
        let bytes = progress.good_bytes..segment.size_bytes.get();
        let mut first_entry = progress.indexes.offsets.last().filter(|_| bytes.start > 0);
        // Compaction changes the positions of batches, but never in the last segment.
        let has_point = resume.point.segment == segment.base
            && (progress.indexed_bytes > 0 || segment.base < self.gaps_below && next.is_none());
        let point = has_point.then_some(resume.point);
        let mut scanner = Scanner::new(self.folder, segment.base, file.clone(), bytes);
        while let Some(batch) = scanner.next().await? {
            // The checksum does not cover the base offset.
            let found = batch.header.base_offset;
            let expected = first_entry.take().map_or(progress.end, |entry| {
                let last = segment.offset_of(entry.relative_offset);
                Offset(last.0 - i64::from(batch.header.last_offset_delta))
            });
            if !self.may_follow(expected, found) {
                let reason = format!("offset {expected} should come next, not {found}");
                return Err(scanner.damage(batch.position, reason));
            }
            let role = scanner.verify_role(&batch).await?;
            if let Some(reason) = self.mismatch(&batch, point) {
                return Err(scanner.damage(batch.position, reason));
            }
            let epoch = batch.header.leader_epoch;
            if let Some(before) = progress.epoch.replace(epoch).filter(|it| *it > epoch) {
                progress.is_corrupt = true;
                let reason = format!("a batch has leader epoch {epoch}, after one with {before}");
                return Err(scanner.damage(batch.position, reason));
            }
            self.accept(&batch, role, progress, resume);
        }
        let end = progress.end;
        let reason = match next {
            Some(next) if !self.may_follow(end, next) => {
                format!("it ends at offset {end}, and the next segment starts at {next}")
            }
            None if end < self.flushed => {
                format!(
                    "it ends at offset {end}, and was flushed to {}",
                    self.flushed
                )
            }
            _ => return Ok(()),
        };
        Err(scanner.damage(progress.good_bytes, reason))
    }

    fn may_follow(&self, end: Offset, next: Offset) -> bool {
        next == end || (end < next && next <= self.gaps_below)
    }

    /// Why a batch with a valid CRC cannot have its offsets, given the recorded batch boundaries.
    fn mismatch(&self, batch: &LocatedBatch, point: Option<ResumePoint>) -> Option<String> {
        let (first, end) = (batch.header.base_offset, batch.header.last_offset() + 1);
        if first < self.gaps_below && self.gaps_below < end {
            return Some(format!("no batch spans offset {}", self.gaps_below));
        }
        let ResumePoint {
            offset, position, ..
        } = point.filter(|point| batch.position < point.position)?;
        let by_position = batch.end().cmp(&position);
        (by_position.is_gt() || by_position != end.cmp(&offset))
            .then(|| format!("it was flushed with offset {offset} at position {position}"))
    }

    fn accept(
        &self,
        batch: &LocatedBatch,
        role: TxnRole,
        progress: &mut SegmentProgress,
        resume: &mut Resume,
    ) {
        let header = &batch.header;
        if batch.position >= progress.indexed_bytes {
            let indexes = &mut progress.indexes;
            indexes.add(progress.base, batch.position, header, self.interval_bytes);
        }
        let (base, end) = (progress.base, progress.end);
        resume.replay(base, header, role, end, self.now_ms, self.max_producers);
        (progress.good_bytes, progress.end) = (batch.end(), header.last_offset() + 1);
        if progress.end <= self.flushed {
            progress.synced_bytes = progress.good_bytes;
        }
    }

    /// Whether truncating after the last good batch would lose nothing that was flushed.
    fn is_torn(&self, progress: &SegmentProgress, next: Option<Offset>) -> bool {
        let first_lost = next.map_or(progress.end, |next| next.min(progress.end));
        !self.nothing_is_torn && !progress.is_corrupt && first_lost >= self.flushed
    }

    /// Whether the bad range is corruption rather than a torn write. A torn write leaves a short
    /// file or sectors of zeros. Any other bytes that are followed by good batches were once
    /// fsynced and have changed since. The recovery point alone cannot tell, since it may lag after
    /// a power cut.
    async fn is_corrupt(
        &self,
        segment: &Segment<D>,
        progress: &SegmentProgress,
        file: &D::File,
    ) -> Result<bool, LogError> {
        let rest = progress.good_bytes..segment.size_bytes.get();
        let scanner = || Scanner::new(self.folder, segment.base, file.clone(), rest.clone());
        // A follower writes batches with gaps before it allows the gaps in `log-bounds`.
        let expectations = BatchExpectations::permissive();
        let mut validator =
            SegmentValidator::new(scanner(), progress.end, &segment.size_bytes, &expectations);
        let Some(Checked::Hole(hole)) = validator.next().await? else {
            return Ok(false);
        };
        let (mut position, mut scanner) = (hole.bytes.start, scanner());
        while !hole.is_open_ended && position < hole.bytes.end {
            let end = (position + 1).next_multiple_of(D::SECTOR_BYTES);
            let length = (end.min(hole.bytes.end) - position) as usize;
            if (scanner.read(position, length).await?.iter()).all(|byte| *byte == 0) {
                return Ok(false);
            }
            position = end;
        }
        Ok(!hole.is_open_ended)
    }

    /// The fsync of these bytes may have failed, with no chance to rewrite them since. They would then
    /// be in the page cache only, where no later fsync looks at them. A log that has opted out of
    /// syncing may have gigabytes of them, which would take too long.
    async fn rewrite_unsynced(
        &self,
        segment: &Segment<D>,
        file: &D::File,
        progress: &SegmentProgress,
    ) -> Result<(), LogError> {
        let bytes = progress.synced_bytes..progress.good_bytes;
        if !self.syncs_every_write && bytes.end - bytes.start > REWRITE_BYTES {
            return Ok(());
        }
        match rewrite(file, bytes).await.at(|| segment.path()) {
            // On a full copy-on-write file system, the log must still open so that it can shrink.
            Err(error) if error.is_disk_full() => Ok(()),
            result => result,
        }
    }

    /// Truncates durably, so that no old batch can reappear after a new one.
    async fn truncate_torn_tail(
        &self,
        segment: &Segment<D>,
        file: &D::File,
        progress: &SegmentProgress,
        fault: &Damage,
        later: &mut VecDeque<Rc<Segment<D>>>,
    ) -> Result<(), LogError> {
        let sizes = later.iter().map(|later| later.size_bytes.get());
        let lost_bytes = segment.size_bytes.get() - progress.good_bytes + sizes.sum::<u64>();
        warn!(
            "cutting a torn tail of {lost_bytes} bytes from {} at position {} (offset {}): {}",
            fault.file.display(),
            progress.good_bytes,
            progress.end,
            fault.reason,
        );
        if !later.is_empty() {
            while let Some(last) = later.pop_back() {
                self.folder.remove(&file_name(last.base, LOG)).await?;
            }
            self.folder.sync().await?;
        }
        segment.size_bytes.set(progress.good_bytes);
        segment.protected_bytes.set(progress.good_bytes);
        let truncated = file.truncate(progress.good_bytes).await;
        truncated.at(|| segment.path())?;
        sync_or_rewrite(segment, file, progress.synced_bytes, identity).await
    }
}

/// Fsyncs and closes the oldest waiting segment, to bound the memory and open files of a long scan.
async fn flush_oldest_rolled<D: Disk>(
    rolled: &mut VecDeque<RolledSegment<D>>,
) -> Result<(), LogError> {
    let oldest = rolled.len() - WAITING_SEGMENTS - 1;
    let RolledSegment {
        segment, unsynced, ..
    } = &mut rolled[oldest];
    if let Some((file, synced_bytes)) = unsynced.take() {
        segment.trim(&file).await;
        sync_or_rewrite(segment, &file, synced_bytes, identity).await?;
    }
    segment.close_file();
    // On a full disk the indexes stay in memory, and the background flush retries.
    if segment.store_indexes(Durability::Synced).await.is_ok() {
        rolled.remove(oldest);
    }
    Ok(())
}
