//! One partition's log.
//!
//! A log belongs to one shard. Its methods take `&self` and lock internally, so reads, an append, a
//! flush and maintenance may all be in progress at once. A future that changes the log is not
//! cancellation-safe: it must be polled to completion.
//!
//! The lock order is `maintenance`, `snapshotter`, `writer`, `flusher`, `tail_writer`. Reads take no lock.

mod aborts;
mod active_file;
mod append;
mod caught_up;
mod chunk;
mod compact;
mod copy;
mod direct;
mod export;
mod flush;
mod folder_copy;
mod hand_back;
mod headers;
mod invariants;
mod journaling;
mod lost_tail;
mod mend;
mod open;
mod read;
mod recover;
mod retention;
mod retries;
mod swap;
mod tail;
#[cfg(test)]
mod tests;
mod traffic;
mod truncate;
mod verify;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Mutex;

pub use self::append::AppendError;
use self::caught_up::CaughtUp;
pub use self::compact::Compacted;
use self::direct::DirectFile;
pub use self::export::Export;
use self::flush::{CapturedState, RolledSegment};
pub use self::folder_copy::{CopyPace, FolderCopy};
use self::journaling::Membership;
pub(super) use self::open::has_unfinished_work;
pub use self::read::TimedOffset;
pub use self::retries::Lookup;
pub(super) use self::swap::CLEANED;
pub use self::tail::TailPart;
use self::traffic::Traffic;
use super::bounds::Bounds;
use super::checkpoint::Checkpoint;
use super::epochs::{EPOCHS_FILE, LeaderEpochCache};
use super::error::LogError;
use super::folder::{Durability, Folder};
use super::journal::Journal;
use super::open_files::OpenFilePermit;
use super::producers::Producers;
use super::recent_batches::RecentBatches;
use super::segment::Segment;
use super::snapshot::{self, ResumePoint, SnapshotEntry};
use super::transactions::Transactions;
use crate::config::TopicConfig;
use crate::protocol::{LeaderEpoch, Offset, PartitionId, ProducerId, TopicId};
use crate::runtime::Disk;

/// A log with no write for this long frees its caches.
const IDLE_AFTER_MS: i64 = 60_000;

pub struct Log<D: Disk> {
    folder: Rc<Folder<D>>,
    topic: TopicId,
    journal: Option<(Rc<Journal<D>>, PartitionId)>,
    state: RefCell<LogState<D>>,
    caught_up: Cell<CaughtUp>,
    /// Held while segments are removed or replaced.
    maintenance: Mutex<()>,
    /// Held while snapshots, `.txnindex` files and `log-bounds` are written.
    snapshotter: Mutex<()>,
    /// Held by an append or a roll. Meanwhile the producer state may be ahead of the log end.
    writer: Mutex<()>,
    /// Held during an fsync. Of two concurrent fsyncs, only one would be told of a writeback error.
    flusher: Mutex<()>,
    /// Held while deferred bytes are written to the active segment.
    tail_writer: Mutex<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LogStatus {
    Open,
    /// Serves reads only.
    Failed,
    Closed,
}

struct LogState<D: Disk> {
    config: Arc<TopicConfig>,
    status: LogStatus,
    /// The segments before the active one, oldest first.
    closed: VecDeque<Rc<Segment<D>>>,
    active: ActiveSegment<D>,
    file_permit: Option<OpenFilePermit>,
    start: Offset,
    /// The offset in the name of the `log-start` file.
    recorded_start: Option<Offset>,
    end: Offset,
    has_lost_tail: bool,
    recovery_point: Offset,
    membership: Option<Membership>,
    /// No write is journaled until the recovery point reaches this, which makes the marker durable.
    journal_after: Offset,
    traffic: Traffic,
    bounds: Bounds,
    epochs: LeaderEpochCache,
    producers: Producers,
    transactions: Transactions,
    /// Closed segments whose bytes, indexes or snapshots are not yet durable, oldest first.
    rolled: VecDeque<RolledSegment<D>>,
    /// Where recovery would start.
    resume: ResumePoint,
    resume_ms: i64,
    unsynced: UnsyncedMetadata,
    epochs_file_is_stale: bool,
    /// Checkpoints up to this offset may be from before a truncation.
    stale_through: Offset,
    /// Set while a truncation waits for `maintenance`, so that a compaction pass aborts.
    stops_maintenance: bool,
}

/// Which of the log's metadata may still need an fsync.
#[derive(Clone, Copy, Debug, Default)]
struct UnsyncedMetadata {
    /// The contents of `partition.metadata`.
    partition_metadata: bool,
    /// The directory entries of the segments.
    dir_entries: bool,
    /// The folder's own entry in the data directory.
    folder: bool,
}

/// The segment that takes the appends.
struct ActiveSegment<D: Disk> {
    segment: Rc<Segment<D>>,
    /// `None` while the log has no [`OpenFilePermit`].
    file: Option<D::File>,
    direct: Option<DirectFile<D::File>>,
    recent: RecentBatches,
    synced_bytes: u64,
    /// How many of the last bytes are in the file's tail, and not yet in the file.
    tail_bytes: u64,
    /// How far preallocation was asked for, and whether that space is still set aside.
    reserved_bytes: u64,
    has_reservation: bool,
    /// The largest timestamp of the first batch, or -1. The segment's age counts from it.
    first_timestamp_ms: i64,
    created_ms: i64,
    /// The fraction of `segment.jitter.ms` by which this segment rolls early.
    jitter: f64,
    /// A failed write may have left bytes after the log end.
    has_trailing_bytes: bool,
    has_unsynced_truncation: bool,
    /// A failed roll may have created the next segment's file, so this segment must not grow.
    must_roll: bool,
}

impl<D: Disk> ActiveSegment<D> {
    fn new(segment: Rc<Segment<D>>, file: D::File, now_ms: i64) -> Self {
        Self {
            segment,
            file: Some(file),
            direct: None,
            recent: RecentBatches::default(),
            synced_bytes: 0,
            tail_bytes: 0,
            reserved_bytes: 0,
            has_reservation: false,
            first_timestamp_ms: -1,
            created_ms: now_ms,
            jitter: fastrand::f64(),
            has_trailing_bytes: false,
            has_unsynced_truncation: false,
            must_roll: false,
        }
    }

    fn size_bytes(&self) -> u64 {
        self.segment.size_bytes.get()
    }
}

impl<D: Disk> LogState<D> {
    fn check_writable(&self) -> Result<(), LogError> {
        self.check_status()?;
        match self.stops_maintenance {
            true => Err(LogError::Closed),
            false => Ok(()),
        }
    }

    fn check_status(&self) -> Result<(), LogError> {
        match self.status {
            LogStatus::Open => Ok(()),
            LogStatus::Failed => Err(LogError::Failed),
            LogStatus::Closed => Err(LogError::Closed),
        }
    }

    fn segments(&self) -> impl Iterator<Item = &Rc<Segment<D>>> {
        self.closed.iter().chain([&self.active.segment])
    }

    /// The segment that covers `offset`, and its end offset. An offset below all segments gives the
    /// first.
    fn segment_with(&self, offset: Offset) -> (Rc<Segment<D>>, Offset) {
        let active = &self.active.segment;
        if offset >= active.base || self.closed.is_empty() {
            return (active.clone(), self.end);
        }
        let next = self.closed.partition_point(|at| at.base <= offset).max(1);
        let end = self.closed.get(next).unwrap_or(active).base;
        (self.closed[next - 1].clone(), end)
    }
}

impl<D: Disk> Log<D> {
    fn with_state(folder: Rc<Folder<D>>, topic: TopicId, state: LogState<D>) -> Self {
        Self {
            folder,
            topic,
            journal: None,
            state: RefCell::new(state),
            caught_up: Default::default(),
            maintenance: Mutex::new(()),
            snapshotter: Mutex::new(()),
            writer: Mutex::new(()),
            flusher: Mutex::new(()),
            tail_writer: Mutex::new(()),
        }
    }

    pub fn config(&self) -> Arc<TopicConfig> {
        self.state.borrow().config.clone()
    }

    pub fn set_config(&self, config: Arc<TopicConfig>) {
        self.state.borrow_mut().config = config;
    }

    pub fn log_start(&self) -> Offset {
        self.state.borrow().start
    }

    /// The offset that the next record gets.
    pub fn log_end(&self) -> Offset {
        self.state.borrow().end
    }

    /// Everything below this offset is in fsynced segments.
    pub fn recovery_point(&self) -> Offset {
        self.state.borrow().recovery_point
    }

    /// What the checkpoint files should say of this log now. It holds after a replay of the journal.
    pub fn checkpoint(&self) -> Checkpoint {
        let state = self.state.borrow();
        Checkpoint {
            clean_shutdown: false,
            recovery_point: state.durable_end(),
            log_start: state.start,
        }
    }

    /// The size of the `.log` files.
    pub fn size_bytes(&self) -> u64 {
        let state = self.state.borrow();
        state.segments().map(|at| at.size_bytes.get()).sum()
    }

    /// Whether an I/O error has left the files in an unknown state. The log then takes no writes
    /// until it is opened again.
    pub fn has_failed(&self) -> bool {
        self.state.borrow().status == LogStatus::Failed
    }

    /// Records that leader epoch `epoch` starts at the log end.
    pub async fn begin_epoch(&self, epoch: LeaderEpoch) {
        let _guard = self.writer.lock().await;
        {
            let state = &mut *self.state.borrow_mut();
            state.epochs_file_is_stale |= state.epochs.begin(epoch, state.end);
        }
        self.write_epochs_file().await;
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.state.borrow().epochs.at(offset)
    }

    /// The largest known epoch up to `epoch`, and the offset at which it ends.
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        let state = self.state.borrow();
        state.epochs.end_of(epoch, state.end)
    }

    pub fn knows_producer(&self, id: ProducerId) -> bool {
        self.state.borrow().producers.by_id.contains_key(&id)
    }

    /// Whether a producer's state can be missing before it expires: because it was evicted, or
    /// because its batches were deleted before this replica fetched them.
    pub fn may_forget_producers_early(&self) -> bool {
        let state = self.state.borrow();
        let max_producers = state.config.max_producer_ids_per_partition;
        state.producers.by_id.len() >= max_producers || state.start > Offset(0)
    }

    /// The producers that have written and not expired, by id.
    pub fn producers(&self) -> Vec<SnapshotEntry> {
        snapshot::entries(&self.state.borrow().producers)
    }

    /// Expires producers, and frees the caches of an idle log.
    pub fn expire_idle_state(&self, now_ms: i64) {
        let state = &mut *self.state.borrow_mut();
        let expiration_ms = state.config.producer_id_expiration_ms;
        state.producers.expire(now_ms, expiration_ms);
        if now_ms - state.active.segment.written_ms.get() >= IDLE_AFTER_MS {
            (state.active.recent, state.active.direct) = (RecentBatches::default(), None);
            state.active.segment.drop_pages();
        }
    }

    /// Only Kafka's tools read this file. Recovery takes the epochs from `.resume` and the batches,
    /// so the file needs no fsync, and a failed write is retried later. The caller holds `writer`.
    async fn write_epochs_file(&self) {
        let text = {
            let state = self.state.borrow();
            if !state.epochs_file_is_stale || state.status == LogStatus::Closed {
                return;
            }
            state.epochs.to_text()
        };
        self.state.borrow_mut().epochs_file_is_stale = false;
        let written = self.folder.write(EPOCHS_FILE, text, Durability::Cached);
        if written.await.is_err() {
            self.state.borrow_mut().epochs_file_is_stale = true;
        }
    }

    fn interval_bytes(&self) -> u32 {
        self.state.borrow().config.index_interval_bytes
    }

    fn check_writable(&self) -> Result<(), LogError> {
        self.state.borrow().check_writable()
    }

    /// Marks the log as failed, because the state of its files is no longer known.
    pub fn fail(&self, error: LogError) -> LogError {
        let status = &mut self.state.borrow_mut().status;
        if *status == LogStatus::Open {
            *status = LogStatus::Failed;
        }
        error
    }

    /// Flushes everything and saves a resume point, so that the next open needs no scan. After `Ok`
    /// the recovery point is the log end. Whatever the result, the log is then as after
    /// [`Self::abandon`].
    pub async fn close(&self) -> Result<(), LogError> {
        self.store_caught_up(1).await;
        let result = self.flush_for_close().await;
        self.abandon().await;
        result
    }

    /// Closes the log without flushing. Waits for the changes in progress, so that the folder can
    /// then be renamed or opened again. Each `FileRange` already returned stays readable.
    pub async fn abandon(&self) {
        self.state.borrow_mut().status = LogStatus::Closed;
        let _guards = (
            self.maintenance.lock().await,
            self.snapshotter.lock().await,
            self.writer.lock().await,
            self.flusher.lock().await,
            self.tail_writer.lock().await,
        );
        let tail_bytes = self.state.borrow().active.tail_bytes;
        self.release_tail(tail_bytes);
        let segments: Vec<_> = self.state.borrow().segments().cloned().collect();
        for segment in segments {
            segment.retire().await;
            segment.close_file();
        }
        let state = &mut *self.state.borrow_mut();
        (state.membership.iter()).for_each(|it| it.member.retire());
        (state.file_permit, state.active.direct) = (None, None);
    }
}
