//! Opens a log: checks the folder's topic id, finds the resume point, runs recovery, and cleans up
//! the indexes and snapshots.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use tracing::{error, warn};

use super::recover::Recovery;
use super::{Log, LogState, LogStatus, UnsyncedMetadata, aborts, swap};
use crate::config::TopicConfig;
use crate::protocol::{Offset, TopicId};
use crate::runtime::{DirEntry, Disk, OpenMode};
use crate::storage::bounds::Bounds;
use crate::storage::checkpoint::Checkpoint;
use crate::storage::error::{AtPath, LogError};
use crate::storage::expected_segments::{self, ExpectedSegments};
use crate::storage::folder::{
    Durability, Folder, LOG, PARTITION_METADATA_FILE, file_name, partition_metadata_text,
    read_owner,
};
use crate::storage::index::{IndexEntry, OffsetEntry, TimeEntry};
use crate::storage::listing::Listing;
use crate::storage::open_files::OpenFilePermit;
use crate::storage::segment::Segment;
use crate::storage::snapshot::{RESUME, Resume, ResumePoint, SNAPSHOT};
use crate::storage::transactions::TXNINDEX;
use crate::storage::truncation::{self, Truncation};
use crate::storage::{journal, lost};

impl Listing {
    fn has_whole_entries<E: IndexEntry>(&self, base: Offset) -> bool {
        let size_bytes = self.size_bytes(base, E::SUFFIX);
        size_bytes.is_some_and(|size_bytes| size_bytes.is_multiple_of(E::BYTES as u64))
    }

    /// Whether the segments still have the bytes before this point.
    fn reaches(&self, point: &ResumePoint, bounds: &Bounds) -> bool {
        let mut bases = self.of(LOG).map(|(base, _)| base);
        let deleted = bases.next().is_some_and(|first| first >= point.offset);
        let size_bytes = self.size_bytes(point.segment, LOG);
        deleted
            || point.offset <= bounds.gaps_below
            || size_bytes.is_some_and(|size_bytes| size_bytes >= point.position)
    }
}

impl<D: Disk> Log<D> {
    /// Creates the log, or recovers it. A torn tail is truncated. Damage below the recovery point
    /// is an error, and the damaged bytes are left unchanged.
    pub async fn open(
        disk: D,
        dir: PathBuf,
        topic: TopicId,
        config: Arc<TopicConfig>,
        checkpoint: Checkpoint,
        now_ms: i64,
    ) -> Result<Self, LogError> {
        let folder = Rc::new(Folder { disk, dir });
        let (listing, truncation) = prepare_folder(&folder, topic, checkpoint).await?;
        let bounds = Bounds::read(&folder).await?;
        if bounds.gaps_below > checkpoint.recovery_point {
            // The recovery point will now rely on `log-bounds`, whose rename a crash may have left
            // unsynced.
            folder.sync().await?;
        }
        let expected =
            ExpectedSegments::read(&folder, &listing, &bounds, truncation.as_ref(), checkpoint)
                .await?;
        if let Err(damage) = expected.check(&folder, &listing) {
            // A format 1 log's start is known only while the clean shutdown marker exists, so
            // record it now.
            if let (None, Some(start)) = (listing.recorded_start, expected.start) {
                expected_segments::record_start(&folder, None, start).await?;
            }
            return Err(damage.into());
        }
        if listing.has_lost_tail {
            lost::read_tail(&folder).await?;
        }
        let resume = newest_resume(&folder, &listing, &bounds).await?;
        let resumed = resume.point;
        let unreached =
            expected_segments::newest_resume_after(&folder, &listing, resumed.offset).await?;
        let newest = unreached.map_or(resumed, |it| it.point);
        if listing.of(LOG).all(|(base, _)| base < newest.segment) {
            let file = folder.path(&file_name(newest.segment, LOG));
            return Err(LogError::damaged(file, 0, "the file is missing"));
        }
        let flushed = expected.flushed.max(newest.offset);
        let segments = listing.of(LOG);
        let recovery = Recovery {
            folder: &folder,
            interval_bytes: config.index_interval_bytes,
            max_producers: config.max_producer_ids_per_partition,
            flushed,
            // A checkpointed recovery point is better evidence than the marker, since this log may
            // not have been open at the shutdown.
            nothing_is_torn: checkpoint.clean_shutdown && checkpoint.recovery_point.0 == 0,
            syncs_every_write: config.flush_messages == 1,
            gaps_below: bounds.gaps_below,
            aborts_from: bounds.aborts_from,
            now_ms,
        };
        let segments = segments.map(|(base, size)| Segment::new(&folder, base, size, now_ms));
        let mut found = recovery.run(segments.collect(), resume).await?;

        let first = found.closed.front().unwrap_or(&found.active.segment).base;
        let start = bounds.log_start.max(first);
        let recorded_start =
            expected_segments::record_start(&folder, listing.recorded_start, first).await?;
        found.epochs.truncate_from_start(start);
        let state = LogState {
            config,
            status: LogStatus::Open,
            closed: found.closed,
            active: found.active,
            file_permit: OpenFilePermit::try_long_lived(),
            start,
            recorded_start,
            end: found.end,
            has_lost_tail: listing.has_lost_tail,
            recovery_point: flushed.max(first),
            membership: None,
            traffic: Default::default(),
            journal_after: Offset(0),
            bounds,
            epochs: found.epochs,
            producers: found.producers,
            transactions: found.transactions,
            rolled: found.rolled,
            resume: resumed,
            resume_ms: now_ms,
            unsynced: UnsyncedMetadata {
                partition_metadata: found.end.0 == 0,
                dir_entries: true,
                folder: flushed.0 == 0,
            },
            epochs_file_is_stale: true,
            stale_through: truncation.map_or(Offset(0), |truncation| truncation.stale_through),
            stops_maintenance: false,
        };
        state.check_recovered()?;
        let log = Self::with_state(folder, topic, state);
        log.remove_stale_files(&listing).await?;
        log.rebuild_unusable_indexes(&listing).await;
        if expected.compacted.is_none() {
            log.record_compacted().await;
        }
        if log.state.borrow().file_permit.is_none() {
            log.close_active_file().await?;
        }
        Ok(log)
    }

    /// Records the compacted segments, so that losing one is not mistaken for a compaction gap.
    pub(super) async fn record_compacted(&self) {
        let (first_dirty, segments) = {
            let state = self.state.borrow();
            let first_dirty = state.bounds.first_dirty;
            let is_clean = |at: &&Rc<Segment<D>>| state.segment_with(at.base).1 <= first_dirty;
            let clean = state.closed.iter().take_while(is_clean);
            let sizes = clean.map(|segment| (segment.base, segment.size_bytes.get()));
            (first_dirty, sizes.collect())
        };
        expected_segments::record_compacted(&self.folder, first_dirty, segments).await;
    }

    /// Removes the indexes of segments that are gone, and snapshots that recovery would not use.
    async fn remove_stale_files(&self, listing: &Listing) -> Result<(), LogError> {
        let mut removed = false;
        for (suffix, offset) in listing.sizes.keys() {
            let is_stale = {
                let state = &mut *self.state.borrow_mut();
                let starts_segment = state.segment_with(*offset).0.base == *offset;
                match suffix.as_str() {
                    OffsetEntry::SUFFIX | TimeEntry::SUFFIX => !starts_segment,
                    TXNINDEX => state.transactions.index_of(*offset).is_none(),
                    RESUME | SNAPSHOT if *offset < state.resume.offset => !starts_segment,
                    RESUME | SNAPSHOT => *offset > state.resume.offset,
                    _ => false,
                }
            };
            if is_stale {
                self.folder.remove(&file_name(*offset, suffix)).await?;
                removed = true;
            }
        }
        // A snapshot beyond the log end must not reappear after a power cut, once its offsets are
        // reused.
        if removed {
            self.folder.sync().await?;
        }
        Ok(())
    }

    /// Rebuilds the indexes that are missing or end inside an entry. The rest are validated on
    /// first use, so that the time to open a log does not grow with its size.
    async fn rebuild_unusable_indexes(&self, listing: &Listing) {
        let (unusable, active) = {
            let state = self.state.borrow();
            let unusable = state.closed.iter().filter(|segment| {
                !(segment.has_indexes()
                    || listing.has_whole_entries::<OffsetEntry>(segment.base)
                        && listing.has_whole_entries::<TimeEntry>(segment.base))
            });
            let unusable: Vec<_> = unusable.cloned().collect();
            (unusable, state.active.segment.clone())
        };
        for segment in unusable {
            // The other segments are still served, and a read of this one retries the rebuild.
            if let Err(fault) = segment.rebuild(self.interval_bytes()).await {
                error!("{fault}");
            }
            segment.close_file();
        }
        if let Err(fault) = active.store_indexes(Durability::Cached).await {
            warn!("keeping indexes in memory: {fault}");
        }
    }
}

/// Ensures that the folder exists, belongs to `topic` and has a segment, and completes an
/// interrupted compaction or truncation. Returns the listing and the last truncation.
async fn prepare_folder<D: Disk>(
    folder: &Folder<D>,
    topic: TopicId,
    checkpoint: Checkpoint,
) -> Result<(Listing, Option<Truncation>), LogError> {
    let expected = checkpoint.recovery_point.max(checkpoint.log_start);
    let (mut entries, owner) = match folder.list().await {
        Err(fault) if fault.is_not_found() => (Vec::new(), None),
        listed => (listed?, read_owner(&folder.disk, &folder.dir, topic).await?),
    };
    let mut listing = Listing::new(&entries);
    match owner {
        Some(owner) if owner != topic => return Err(LogError::OtherTopic(owner)),
        _ if entries.iter().any(|it| journal::is_marker(&it.name)) => {
            return Err(LogError::NeedsReplay);
        }
        None if listing.of(LOG).any(|(base, size)| base.0 > 0 || size > 0) => {
            let reason = "it is missing or names no topic id";
            return Err(LogError::damaged(
                folder.path(PARTITION_METADATA_FILE),
                0,
                reason,
            ));
        }
        _ => {}
    }
    let swapped = swap::recover(folder, &entries).await?;
    if Truncation::recover(folder, &entries).await? || swapped {
        entries = folder.list().await?;
        listing = Listing::new(&entries);
    }
    let has_segment = listing.of(LOG).next().is_some();
    let first = file_name(Offset(0), LOG);
    if !has_segment && expected.0 > 0 {
        let reason = format!("no segment is left of a log that was flushed to offset {expected}");
        return Err(LogError::damaged(folder.path(&first), 0, reason));
    }
    if owner.is_none() {
        let created = folder.disk.create_dir(&folder.dir).await;
        created.at(|| &folder.dir)?;
        // The first append rewrites the file durably, so a full disk need not stop the log from
        // opening.
        let write_metadata = folder.write(
            PARTITION_METADATA_FILE,
            partition_metadata_text(topic),
            Durability::Cached,
        );
        let _ = write_metadata.await;
    }
    if !has_segment {
        folder.open(&first, OpenMode::Replace).await?;
        listing.sizes.insert((LOG.to_owned(), Offset(0)), 0);
    }
    Ok((listing, Truncation::last(folder, &entries).await?))
}

/// Whether opening the log would first complete a compaction or a truncation.
pub fn has_unfinished_work(entries: &[DirEntry]) -> bool {
    (entries.iter()).any(|entry| entry.name == truncation::PENDING || swap::is_decided(&entry.name))
}

/// The newest valid `.resume` file that matches the segments and their `.txnindex` files, or else
/// the state of an empty log.
async fn newest_resume<D: Disk>(
    folder: &Folder<D>,
    listing: &Listing,
    bounds: &Bounds,
) -> Result<Resume, LogError> {
    let first = listing.first_base();
    let mut usable_through = Offset(i64::MAX);
    for (offset, _) in listing.of(RESUME).rev() {
        if offset > usable_through {
            continue;
        }
        let name = file_name(offset, RESUME);
        let bytes = folder.read(&name).await?;
        let parsed = Resume::parse(&bytes.unwrap_or_default()).inspect_err(|fault| {
            let path = folder.path(&name);
            warn!("recovering without {}: {fault}", path.display());
        });
        if let Ok(mut resume) = parsed
            && resume.point.offset == offset
            && listing.reaches(&resume.point, bounds)
        {
            let needed = (resume.aborts.iter()).filter(|at| at.0 >= first.max(bounds.aborts_from));
            match aborts::load(folder, needed).await? {
                Ok(aborted) => {
                    let transactions = &mut resume.transactions;
                    transactions.may_be_unwritten = aborted.iter().any(|at| !at.is_written());
                    transactions.aborted = aborted;
                    return Ok(resume);
                }
                Err(segment) => {
                    let path = folder.path(&file_name(segment, TXNINDEX));
                    warn!("{} is missing or wrong, and is rebuilt", path.display());
                    usable_through = segment;
                }
            }
        }
    }
    Ok(Resume::default())
}
