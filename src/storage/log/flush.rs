//! Makes a log durable: the syncs that move the recovery point, and behind them the indexes and
//! snapshots that let recovery skip what is flushed.

use std::rc::Rc;

use bytes::Bytes;
use tracing::warn;

use super::{Log, LogState, LogStatus};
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

/// The active offset index is written out once memory holds this many of its entries.
const INDEX_STEP_ENTRIES: usize = 1024;
/// A resume point is saved inside the active segment once this much has been flushed since the last,
const RESUME_STEP_BYTES: u64 = 1 << 20;
/// and this much time has passed.
const RESUME_STEP_MS: i64 = 30_000;
const REWRITE_BYTES: u64 = 1 << 20;
/// So many rolled segments may wait for the background, each with a file and a copy of the producers.
pub(super) const MAX_PENDING_ROLLED: usize = 8;

/// A closed segment that still needs work.
pub(super) struct RolledSegment<D: Disk> {
    pub segment: Rc<Segment<D>>,
    /// Its file and how much of it is durable, until all is.
    pub unsynced: Option<(D::File, u64)>,
    pub end: Offset,
    pub capture: Option<CapturedState>,
}

/// The log's state at one offset, waiting for the log to be flushed that far.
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

    /// The segment was the active one when its sync began, and may have rolled since.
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

    /// The state at the log end. The caller is the writer.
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
    /// Makes durable all that was appended before the call, and gives the new recovery point.
    /// After a failure the log takes no more writes.
    pub async fn flush(&self) -> Result<Offset, LogError> {
        self.sync(SyncScope::LogEnd).await?;
        Ok(self.recovery_point())
    }

    /// The end of the last transactional batch or marker. It may be 0 if all of those are durable.
    pub fn transactional_end(&self) -> Offset {
        self.state.borrow().transactions.written_end
    }

    /// Syncs a log that has just been opened, if its replica would hold back the unsynced tail. Some
    /// of those records may have been acknowledged already.
    pub async fn flush_recovered(&self) -> Result<(), LogError> {
        let synced = self.recovery_point();
        if self.log_end() - synced >= self.config().flush_messages
            || self.transactional_end() > synced
        {
            self.flush().await?;
        }
        Ok(())
    }

    /// Whether [`Self::flush_rolled`] has work to do. An append or a flush can make it so.
    pub fn has_rolled_segments_to_flush(&self) -> bool {
        let state = self.state.borrow();
        state.status == LogStatus::Open
            && (!state.rolled.is_empty()
                || state.has_temporary_permit()
                || state.transactions.may_be_unwritten
                || state.index_step_is_due()
                || state.resume_step_is_due())
    }

    /// The background work behind appends: syncs rolled segments, which moves the recovery point,
    /// and writes indexes and snapshots. After an error that has not failed the log, such as a full
    /// disk, the rest of the work waits for another call.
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
            // A roll may have come first, and its segment must be whole below this point.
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

    /// Finishes with the rolled segments for an append that has outrun the background.
    pub(super) async fn flush_rolled_inline(&self) {
        let _guard = self.snapshotter.lock().await;
        // A failed sync has failed the log. After any other error, such as a full disk, the files
        // are synced and closed, and the background reports it and tries again. The append goes on,
        // and the newest snapshot stands in for the others.
        if self.finish_rolled().await.is_err() {
            for rolled in self.state.borrow_mut().rolled.iter_mut().rev().skip(1) {
                rolled.capture = None;
            }
        }
    }

    /// Makes the closed segments durable, and the name of the one after them.
    pub(super) async fn sync_rolled(&self) -> Result<(), LogError> {
        self.sync(SyncScope::RolledSegments).await
    }

    /// Finishes with the rolled segments. The caller holds the upkeep turn.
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

    /// Writes the snapshots of a point up to which the log and its indexes are durable.
    async fn save(&self, capture: CapturedState, durability: Durability) -> Result<(), LogError> {
        // Always synced, so that what the next start finds true of them needs no other sync.
        self.store_aborts(Durability::Synced).await?;
        let offset = capture.point.offset;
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
        // Those at the start of a segment stay as long as it does, as Kafka's do.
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
                _ => return Ok(()),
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
                done.segment.close_file();
            }
        }
        if let Some((segment, _, bytes)) = active {
            state.note_synced(&segment, bytes.end);
        }
        state.recovery_point = state.recovery_point.max(end);
        Ok(())
    }

    pub(super) async fn flush_for_close(&self) -> Result<(), LogError> {
        let _guards = (self.snapshotter.lock().await, self.writer.lock().await);
        self.check_writable()?;
        self.truncate_trailing_bytes().await?;
        let (segment, file) = {
            let active = &self.state.borrow().active;
            (active.segment.clone(), active.file.clone())
        };
        if let Some(file) = file {
            segment.trim(&file).await;
        }
        self.flush().await?;
        // The records are safe. The rest only spares the next start a scan, so it needs no sync,
        // and a full disk must not make the shutdown unclean.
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
        // A write that waits for its turn would otherwise come after the last flush.
        self.state.borrow_mut().status = LogStatus::Closed;
        Ok(())
    }
}

/// Syncs a segment of which `synced_bytes` are durable already. `fail` hears of an error at once,
/// since the rewrite may take long.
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

/// After a failed sync Linux keeps the pages that it could not write, and calls them clean. Recovery
/// would read them back, and the next sync would pass over a hole. Writing the same bytes again makes
/// them dirty; if that fails, they have to go.
async fn rewrite_unsynced<D: Disk>(segment: &Segment<D>, file: &D::File, synced_bytes: u64) {
    let rewrite = async {
        let mut position = synced_bytes;
        while position < segment.size_bytes.get() {
            let length = REWRITE_BYTES.min(segment.size_bytes.get() - position);
            let bytes = file.read_at(position, length as usize).await?;
            file.write_at(position, vec![bytes]).await?;
            position += length;
        }
        Ok::<_, std::io::Error>(())
    };
    if let Err(error) = rewrite.await {
        // The checkpoint lags, so what recovery found behind it may be durable and acknowledged.
        let kept_bytes = synced_bytes.max(segment.size_at_open_bytes.get());
        let path = segment.path();
        warn!(
            "cutting {} at position {kept_bytes}, after which it cannot be written: {error}",
            path.display()
        );
        let _ = file.truncate(kept_bytes).await;
    }
}
