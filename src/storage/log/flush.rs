//! Flushing: the fsyncs that advance the recovery point, followed by the indexes and snapshots that
//! let recovery skip the flushed part.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tracing::warn;

use super::{Log, LogState, LogStatus, TailPart};
use crate::protocol::Offset;
use crate::runtime::{Disk, DiskFile};
use crate::storage::epochs::LeaderEpochCache;
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::{Durability, file_name, parent_of};
use crate::storage::open_files::small_file_permit;
use crate::storage::producers::Producers;
use crate::storage::segment::Segment;
use crate::storage::snapshot::{RESUME, Resume, ResumePoint, SNAPSHOT, encode_snapshot};
use crate::storage::transactions::Transactions;

/// The active segment's indexes are written once this many offset entries are only in memory.
const INDEX_STEP_ENTRIES: usize = 1024;
/// A resume point inside the active segment is due after this many flushed bytes and
/// [`RESUME_STEP_MS`].
const RESUME_STEP_BYTES: u64 = 1 << 20;
/// The minimum time between two resume points inside the active segment.
const RESUME_STEP_MS: i64 = 30_000;
pub(super) const REWRITE_BYTES: u64 = 1 << 20;
/// How many rolled segments may await the background flush before appends get backpressure. Each
/// holds an open file and a copy of the producer state.
pub(super) const MAX_PENDING_ROLLED: usize = 8;

/// A closed segment whose bytes, indexes or snapshots are not yet durable.
pub(super) struct RolledSegment<D: Disk> {
    pub segment: Rc<Segment<D>>,
    /// The open file and its durable length. `None` once the whole file is fsynced.
    pub unsynced: Option<(D::File, u64)>,
    pub end: Offset,
    pub capture: Option<CapturedState>,
}

/// The encoded snapshots for one offset, to be written once the log is flushed that far.
#[derive(Clone)]
pub(super) struct CapturedState {
    point: ResumePoint,
    snapshot: Bytes,
    resume: Bytes,
}

impl CapturedState {
    pub fn new(
        point: ResumePoint,
        epochs: &LeaderEpochCache,
        producers: &Producers,
        transactions: &Transactions,
    ) -> Self {
        Self {
            point,
            snapshot: encode_snapshot(producers).into(),
            resume: Resume::encode(&point, epochs, producers, transactions).into(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SyncScope {
    RolledSegments,
    LogEnd,
}

impl<D: Disk> LogState<D> {
    fn index_step_is_due(&self) -> bool {
        self.active.segment.indexes().offsets.unstored_entries() >= INDEX_STEP_ENTRIES
    }

    fn resume_step_is_due(&self) -> bool {
        let segment = &self.active.segment;
        let saved_bytes = match self.resume.segment == segment.base {
            true => self.resume.position,
            false => 0,
        };
        self.active.synced_bytes >= saved_bytes + RESUME_STEP_BYTES
            && segment.written_ms.get() - self.resume_ms >= RESUME_STEP_MS
    }

    /// `segment` was active when its fsync began, and may have rolled since.
    fn note_synced(&mut self, segment: &Rc<Segment<D>>, bytes: u64) {
        if Rc::ptr_eq(segment, &self.active.segment) {
            self.active.synced_bytes = bytes;
        } else if let Some(rolled) = self
            .rolled
            .iter_mut()
            .rfind(|at| Rc::ptr_eq(segment, &at.segment))
            && let Some((_, synced_bytes)) = &mut rolled.unsynced
        {
            *synced_bytes = bytes;
        }
    }

    /// Captures the state at the log end. The caller holds `writer`.
    fn capture(&self) -> CapturedState {
        let segment = &self.active.segment;
        let indexes = segment.indexes();
        let point = ResumePoint {
            offset: self.end,
            segment: segment.base,
            position: segment.size_bytes.get(),
            offsets: indexes.offsets.fingerprint(),
            times: indexes.times.fingerprint(),
            largest: indexes.largest,
        };
        self.capture_at(point)
    }

    pub(super) fn capture_at(&self, point: ResumePoint) -> CapturedState {
        CapturedState::new(point, &self.epochs, &self.producers, &self.transactions)
    }
}

impl<D: Disk> Log<D> {
    /// Fsyncs everything appended before the call, and returns the new recovery point. After a
    /// failure the log takes no more writes.
    pub async fn flush(&self) -> Result<Offset, LogError> {
        self.sync(SyncScope::LogEnd).await?;
        Ok(self.recovery_point())
    }

    /// The end of the last transactional batch or marker. It may be 0 if all of those are durable.
    pub fn transactional_end(&self) -> Offset {
        self.state.borrow().transactions.written_end
    }

    /// Flushes a newly opened log whose unsynced tail would hold back the replica's high watermark.
    /// Some of those records may already have been acknowledged.
    pub async fn flush_recovered(&self) -> Result<(), LogError> {
        let synced = self.recovery_point();
        if self.log_end() - synced >= self.config().flush_messages
            || self.transactional_end() > synced
        {
            self.flush().await?;
        }
        Ok(())
    }

    /// Whether [`Self::flush_rolled`] has work to do. Check after each append and each flush.
    pub fn has_rolled_segments_to_flush(&self) -> bool {
        let state = self.state.borrow();
        state.status == LogStatus::Open
            && (!state.rolled.is_empty()
                || state.has_temporary_permit()
                || state.transactions.may_be_unwritten
                || state.index_step_is_due()
                || state.resume_step_is_due())
    }

    /// The background work after appends: fsyncs rolled segments, which advances the recovery
    /// point, and writes indexes and snapshots. After an error that does not fail the log, such as
    /// a full disk, the next call continues the work.
    pub async fn flush_rolled(&self) -> Result<(), LogError> {
        let _guard = self.snapshotter.lock().await;
        if self.state.borrow().has_temporary_permit() {
            self.close_active_file().await?;
        }
        self.finish_rolled().await?;
        if self.state.borrow().resume_step_is_due() {
            let (capture, segment) = {
                let _writer = self.writer.lock().await;
                let state = self.state.borrow();
                (state.capture(), state.active.segment.clone())
            };
            self.flush().await?;
            // A segment may have rolled before the capture, and must be finished before a later
            // point is saved.
            self.finish_rolled().await?;
            if capture.point.offset > self.state.borrow().resume.offset {
                segment.store_indexes(Durability::Synced).await?;
                self.save(capture, Durability::Synced).await?;
            }
        }
        if self.state.borrow().index_step_is_due() {
            let segment = self.state.borrow().active.segment.clone();
            segment.store_indexes(Durability::Cached).await?;
        }
        if self.state.borrow().transactions.may_be_unwritten {
            self.store_aborts(Durability::Cached).await?;
        }
        Ok(())
    }

    pub(super) fn has_too_many_rolled(&self) -> bool {
        self.state.borrow().rolled.len() > MAX_PENDING_ROLLED
    }

    /// Backpressure: an append that has outrun the background flush does that work itself.
    pub(super) async fn flush_rolled_inline(&self) {
        let _guard = self.snapshotter.lock().await;
        // A failed fsync has already failed the log. After any other error, such as a full disk,
        // the files are fsynced and closed, and the background flush reports the error and retries.
        // The append continues, and only the newest snapshot is kept, to bound memory.
        if self.finish_rolled().await.is_err() {
            for rolled in self.state.borrow_mut().rolled.iter_mut().rev().skip(1) {
                rolled.capture = None;
            }
        }
    }

    /// Fsyncs the rolled segments, and the directory entry of the segment after them.
    pub(super) async fn sync_rolled(&self) -> Result<(), LogError> {
        self.sync(SyncScope::RolledSegments).await
    }

    /// Fsyncs the rolled segments, and writes their indexes and snapshots. The caller holds
    /// `snapshotter`.
    async fn finish_rolled(&self) -> Result<(), LogError> {
        self.check_writable()?;
        while !self.state.borrow().rolled.is_empty() {
            self.sync_rolled().await?;
            let (segment, capture) = {
                let rolled = &self.state.borrow().rolled[0];
                (rolled.segment.clone(), rolled.capture.clone())
            };
            segment.store_indexes(Durability::Synced).await?;
            if let Some(capture) = capture {
                self.save(capture, Durability::Synced).await?;
            }
            self.state.borrow_mut().rolled.pop_front();
        }
        Ok(())
    }

    /// Writes the `.snapshot` and `.resume` files. The log and its indexes are durable up to their
    /// offset.
    async fn save(&self, capture: CapturedState, durability: Durability) -> Result<(), LogError> {
        let offset = capture.point.offset;
        assert!(
            offset <= self.recovery_point(),
            "snapshot {offset} is above the recovery point"
        );
        // Always fsynced, so that recovery can treat a matching `.txnindex` file as durable.
        self.store_aborts(Durability::Synced).await?;
        for (suffix, bytes) in [(SNAPSHOT, capture.snapshot), (RESUME, capture.resume)] {
            let name = file_name(offset, suffix);
            if let Err(error) = self.folder.write(&name, bytes, durability).await {
                let _ = self.folder.remove(&name).await;
                return Err(error);
            }
        }
        if durability == Durability::Synced {
            self.folder.sync().await.map_err(|error| self.fail(error))?;
        }
        let old = {
            let state = &mut *self.state.borrow_mut();
            state.resume_ms = state.active.segment.written_ms.get();
            std::mem::replace(&mut state.resume, capture.point)
        };
        // A snapshot at a segment's base offset is kept as long as the segment, as in Kafka.
        if old.position > 0 && old.offset < offset && !self.starts_segment(old.offset) {
            for suffix in [RESUME, SNAPSHOT] {
                self.folder.remove(&file_name(old.offset, suffix)).await?;
            }
        }
        Ok(())
    }

    fn starts_segment(&self, offset: Offset) -> bool {
        self.state.borrow().segment_with(offset).0.base == offset
    }

    async fn sync(&self, scope: SyncScope) -> Result<(), LogError> {
        let _guard = self.flusher.lock().await;
        self.state.borrow().check_status()?;
        let synced = self.sync_locked(scope).await;
        synced.map_err(|error| self.fail(error))
    }

    async fn sync_locked(&self, scope: SyncScope) -> Result<(), LogError> {
        let (rolled, active, end, unsynced) = {
            let state = &mut *self.state.borrow_mut();
            let rolled: Vec<_> = (state.rolled.iter())
                .filter_map(|at| Some((at.segment.clone(), at.unsynced.clone()?, at.end)))
                .collect();
            let active = &state.active;
            let active = (scope == SyncScope::LogEnd && active.synced_bytes < active.size_bytes())
                .then(|| {
                    let bytes = active.synced_bytes..active.size_bytes();
                    (active.segment.clone(), active.open_file(), bytes)
                });
            let end = match (scope, rolled.last()) {
                (SyncScope::LogEnd, _) if active.is_some() => state.end,
                (_, Some((.., end))) => *end,
                (SyncScope::LogEnd, None) => {
                    assert_eq!(
                        state.recovery_point, state.end,
                        "a flush found nothing to fsync"
                    );
                    return Ok(());
                }
                (SyncScope::RolledSegments, None) => return Ok(()),
            };
            let unsynced = state.unsynced;
            (state.unsynced.dir_entries, state.unsynced.folder) = (false, false);
            (rolled, active, end, unsynced)
        };
        for (segment, (file, synced_bytes), _) in &rolled {
            segment.trim(file).await;
            sync_or_rewrite(segment, file, *synced_bytes, |error| self.fail(error)).await?;
        }
        if let Some((segment, file, bytes)) = &active {
            self.write_tail(TailPart::All).await?;
            sync_or_rewrite(segment, file, bytes.start, |error| self.fail(error)).await?;
        }
        if unsynced.dir_entries {
            self.folder.sync().await?;
        }
        if unsynced.folder {
            let _permit = small_file_permit().await;
            let parent = parent_of(&self.folder.dir);
            self.folder.disk.sync_dir(parent).await.at(|| parent)?;
        }

        let state = &mut *self.state.borrow_mut();
        let last_rolled = rolled.last().map(|(.., end)| *end);
        for done in state.rolled.iter_mut() {
            if Some(done.end) <= last_rolled && done.unsynced.take().is_some() {
                done.segment.unpin();
            }
        }
        if let Some((segment, _, bytes)) = active {
            state.note_synced(&segment, bytes.end);
        }
        state.raise_recovery_point(end);
        state.assert_invariants();
        Ok(())
    }

    pub(super) async fn sync_truncation(&self) -> Result<(), LogError> {
        let _guard = self.flusher.lock().await;
        let (segment, file, synced_bytes) = {
            let state = self.state.borrow();
            state.check_status()?;
            let active = &state.active;
            (
                active.segment.clone(),
                active.open_file(),
                active.synced_bytes,
            )
        };
        sync_or_rewrite(&segment, &file, synced_bytes, |error| self.fail(error)).await?;
        self.state.borrow_mut().active.has_unsynced_truncation = false;
        Ok(())
    }

    pub(super) async fn flush_for_close(&self) -> Result<(), LogError> {
        let _guards = (self.snapshotter.lock().await, self.writer.lock().await);
        self.check_writable()?;
        self.write_tail(TailPart::All).await?;
        self.truncate_trailing_bytes().await?;
        let (segment, file) = {
            let active = &self.state.borrow().active;
            (active.segment.clone(), active.file.clone())
        };
        if let Some(file) = file {
            segment.trim(&file).await;
        }
        self.flush().await?;
        self.leave_journal().await?;
        // The records are now durable. The rest only saves the next start a scan, so it needs no
        // fsync, and a full disk must not make the shutdown unclean.
        let save_resume_point = async {
            self.finish_rolled().await?;
            if self.state.borrow().resume.offset < self.log_end() {
                segment.indexes().note_largest();
                let capture = self.state.borrow().capture();
                segment.store_indexes(Durability::Cached).await?;
                self.save(capture, Durability::Cached).await?;
            }
            Ok::<_, LogError>(())
        };
        if let Err(error) = save_resume_point.await {
            warn!("the next start will have to scan this log: {error}");
        }
        self.write_epochs_file().await;
        // Set while `writer` is held, or a waiting append could write after the last flush.
        self.state.borrow_mut().status = LogStatus::Closed;
        Ok(())
    }
}

/// Fsyncs a segment whose first `synced_bytes` are already durable. On an error, `fail` is called
/// before [`rewrite_unsynced`], which may take long.
pub(super) async fn sync_or_rewrite<D: Disk>(
    segment: &Segment<D>,
    file: &D::File,
    synced_bytes: u64,
    fail: impl FnOnce(LogError) -> LogError,
) -> Result<(), LogError> {
    let synced = file.sync_data().await.at(|| segment.path()).map_err(fail);
    if synced.is_err() {
        Box::pin(rewrite_unsynced(segment, file, synced_bytes)).await;
    }
    synced
}

/// After a failed fsync, Linux keeps the unwritten pages and marks them clean. Recovery would read
/// them from the page cache, and the next fsync would skip them. Rewriting the bytes makes the
/// pages dirty again. If that fails too, the bytes are truncated.
async fn rewrite_unsynced<D: Disk>(segment: &Segment<D>, file: &D::File, synced_bytes: u64) {
    if let Err(error) = rewrite(file, synced_bytes..segment.size_bytes.get()).await {
        let kept_bytes = synced_bytes.max(segment.protected_bytes.get());
        let path = segment.path();
        warn!(
            "cutting {} at position {kept_bytes}, after which it cannot be written: {error}",
            path.display()
        );
        let _ = file.truncate(kept_bytes).await;
    }
}

/// Writes the bytes over themselves, so that the next fsync covers them.
pub(super) async fn rewrite(file: &impl DiskFile, bytes: Range<u64>) -> io::Result<()> {
    for position in bytes.clone().step_by(REWRITE_BYTES as usize) {
        let length = REWRITE_BYTES.min(bytes.end - position);
        let part = file.read_at(position, length as usize).await?;
        file.write_at(position, vec![part]).await?;
    }
    Ok(())
}
