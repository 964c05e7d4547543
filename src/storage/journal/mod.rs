//! The journal, which makes the small appends of many logs durable with one disk write.
//!
//! A log copies each append into the journal's pending frame, and writes it to its segment, at once or
//! within a second, without an fsync. One frame is written at a time, and what arrives meanwhile forms
//! the next. A journal file is reused once the logs that have records in it are flushed.
//!
//! A record says "these bytes belong at this position of this segment", under the id of a *journal
//! marker*, an empty file in the log's folder. A log flushes and removes its marker before any stored
//! byte changes or moves. So any record whose marker exists is safe to replay, however old, in any order.
//!
//! The journal is only a shortcut: when it is full or fails, each log falls back to its own fsync.

mod cache;
mod files;
mod frame;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod limits;
mod member;
mod replay;
mod tails;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;

pub use self::cache::TailCache;
pub use self::files::JournalFiles;
use self::frame::{FrameBuffer, RecordHeader};
pub use self::limits::JournalLimits;
pub(super) use self::member::{Member, is_marker};
pub use self::replay::Replay;
pub use self::tails::Tails;
use super::synced::SyncedOffsets;
use crate::log_throttle::warn_throttled;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, Signal};

/// One buffer is filled while another is written.
const SPARE_FRAMES: usize = 2;

/// One thread's journal in one data directory. Its owner runs [`Journal::commit_next`] in a loop.
pub struct Journal<D: Disk> {
    pub files: JournalFiles<D>,
    pub tails: Tails,
    pub cache: TailCache,
    pub synced_offsets: SyncedOffsets<D>,
    pub(super) limits: JournalLimits,
    marker_ids: RefCell<Rng>,
    pending: RefCell<VecDeque<Frame>>,
    spare: RefCell<Vec<Frame>>,
    frame_started: Signal,
    /// How many frames have been started, and how many of those are written or dropped.
    started_frames: Cell<u64>,
    ended_frames: Cell<u64>,
    frame_ended: Signal,
    counts: RefCell<JournalUsage>,
}

/// A journal's figures for the metrics.
#[derive(Clone, Copy, Debug, Default)]
pub struct JournalUsage {
    /// The writes of logs that it has taken, and their size.
    pub appends: u64,
    pub appended_bytes: u64,
    /// Those that it had no room for.
    pub overflows: u64,
    /// The part of its files that cannot be written again yet, and the limit of that.
    pub used_bytes: u64,
    pub max_bytes: u64,
}

struct Frame {
    buffer: FrameBuffer,
    /// For each record, its log and the offset after its last batch.
    appends: Vec<(Rc<Member>, Offset)>,
}

/// Bytes that a log has just written to a segment.
pub(super) struct SegmentWrite<'a> {
    pub segment: Offset,
    pub position: u64,
    pub parts: &'a [Bytes],
    /// The offset after the last batch.
    pub end: Offset,
}

impl<D: Disk> Journal<D> {
    /// `seed` must be secret, or a client could put a forged frame in a record's value. No file is made
    /// until one is needed.
    pub fn new(disk: D, data_dir: &Path, shard: usize, limits: JournalLimits, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            synced_offsets: SyncedOffsets::new(disk.clone(), data_dir, shard),
            files: JournalFiles::new(disk, data_dir, limits, rng.u64(..)),
            tails: Tails::new(limits),
            cache: TailCache::new(limits.cache_bytes),
            limits,
            marker_ids: RefCell::new(rng),
            pending: RefCell::default(),
            spare: RefCell::default(),
            frame_started: Signal::default(),
            started_frames: Cell::new(0),
            ended_frames: Cell::new(0),
            frame_ended: Signal::default(),
            counts: RefCell::default(),
        }
    }

    pub fn usage(&self) -> JournalUsage {
        JournalUsage {
            used_bytes: self.files.used_bytes(),
            max_bytes: self.limits.file_bytes * self.limits.max_files as u64,
            ..*self.counts.borrow()
        }
    }

    /// Whether a write of this size is cheaper to copy than to fsync.
    pub(super) fn takes(&self, size_bytes: u64) -> bool {
        size_bytes <= self.limits.max_append_bytes
    }

    /// Starts a log's membership, under a new marker id. The log has yet to create the marker.
    pub(super) fn admit(&self, partition: PartitionId, folder: &Path) -> Rc<Member> {
        self.files.note_demand();
        let marker_id = self.marker_ids.borrow_mut().u64(..);
        Rc::new(Member::new(partition, folder, marker_id))
    }

    /// Copies the write into the pending frame. False if there is no room, so that it needs an fsync.
    pub(super) fn append(&self, member: &Rc<Member>, write: SegmentWrite<'_>) -> bool {
        self.files.note_demand();
        let counts = &mut *self.counts.borrow_mut();
        if !self.files.is_writable() {
            counts.overflows += 1;
            return false;
        }
        let size_bytes = write.parts.iter().map(Bytes::len).sum();
        let pending = &mut *self.pending.borrow_mut();
        if !(pending.back()).is_some_and(|frame| frame.buffer.has_room_for(size_bytes)) {
            if pending.len() == self.limits.max_pending_frames() {
                counts.overflows += 1;
                return false;
            }
            let new = || Frame {
                buffer: FrameBuffer::new(self.limits.frame_bytes),
                appends: Vec::new(),
            };
            pending.push_back(self.spare.borrow_mut().pop().unwrap_or_else(new));
            self.started_frames.update(|count| count + 1);
            self.frame_started.notify();
        }
        let header = RecordHeader {
            marker_id: member.marker_id,
            partition: member.partition,
            segment: write.segment,
            position: write.position as u32,
            durable_end: member.note_appended(write.end),
        };
        let frame = pending.back_mut().expect("a frame was just added");
        frame.buffer.push(&header, write.parts);
        frame.appends.push((member.clone(), write.end));
        counts.appends += 1;
        counts.appended_bytes += size_bytes as u64;
        true
    }

    /// Whether a full frame waits for the disk.
    pub(super) fn has_backlog(&self) -> bool {
        self.pending.borrow().len() > 1
    }

    /// Waits until the journal's files have all that they will ever have of the appends so far.
    pub async fn wait_for_pending_frames(&self) {
        let started = self.started_frames.get();
        let have_ended = || self.ended_frames.get() >= started;
        self.frame_ended.wait_until(have_ended).await;
    }

    pub async fn wait_for_frame(&self) {
        let has_frame = || !self.pending.borrow().is_empty();
        self.frame_started.wait_until(has_frame).await;
    }

    /// Waits for a frame, writes it durably, and tells its logs. Calls must not overlap.
    pub async fn commit_next(&self) {
        self.wait_for_frame().await;
        let Frame {
            buffer,
            mut appends,
        } = (self.pending.borrow_mut().pop_front()).expect("a frame is pending");
        let bytes = buffer.seal(self.files.key, D::BLOCK_BYTES);
        let members = appends.iter().map(|(member, _)| member);
        match self.files.write(bytes.clone(), members).await {
            Ok(true) => {
                self.record_durable_ends(&mut appends).await;
                (appends.drain(..)).for_each(|(member, end)| member.note_recorded(end));
            }
            failed => {
                if let Err(error) = failed {
                    warn_throttled!("cannot write the journal, so logs are synced singly: {error}");
                }
                // The `durable_end` of later frames counts on this one, so they are dropped too.
                let later = self.pending.take().into_iter().flat_map(|it| it.appends);
                (appends.drain(..).chain(later)).for_each(|(member, _)| member.note_dropped());
            }
        }
        let pending = self.pending.borrow().len() as u64;
        self.ended_frames.set(self.started_frames.get() - pending);
        self.frame_ended.notify();
        let spare = &mut *self.spare.borrow_mut();
        if let Some(buffer) = FrameBuffer::reuse(bytes, self.limits.frame_bytes)
            && spare.len() < SPARE_FRAMES
        {
            spare.push(Frame { buffer, appends });
        }
    }

    /// Without this, a frame that is damaged after a crash could pass for a torn one. Replaces each
    /// offset with the one that it has recorded.
    async fn record_durable_ends(&self, appends: &mut [(Rc<Member>, Offset)]) {
        for (member, end) in appends.iter_mut() {
            *end = member.note_committed(*end);
        }
        let current = appends.iter().filter(|(member, _)| member.is_current());
        let ends = current.map(|(member, end)| (member.partition, *end));
        self.synced_offsets.record_all(ends).await;
    }
}
