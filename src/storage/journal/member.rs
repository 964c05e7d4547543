//! What one log and the journal know of each other while the log's journal marker exists. No I/O.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use crate::protocol::{Offset, PartitionId};
use crate::runtime::Signal;
use crate::safety_rule::SafetyRule;

const MARKER_PREFIX: &str = "log-journal.";

/// Whether a file of this name says that the journal may hold bytes that its folder's segments lack.
pub fn is_marker(name: &str) -> bool {
    parse_marker(name).is_some()
}

pub(super) fn marker_name(id: u64) -> String {
    format!("{MARKER_PREFIX}{id:016x}")
}

pub(super) fn parse_marker(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_prefix(MARKER_PREFIX)?, 16).ok()
}

/// A log that writes through the journal. All offsets are those after the last batch of a write.
pub struct Member {
    pub(super) partition: PartitionId,
    pub(super) marker_id: u64,
    pub marker: PathBuf,
    /// The last write that only an fsync of the log can make durable.
    unjournaled_end: Cell<Offset>,
    /// The last write that was copied into a frame, and the last whose frame is on disk.
    appended_end: Cell<Offset>,
    committed_end: Cell<Offset>,
    /// The log's recovery point.
    flushed_end: Cell<Offset>,
    /// The end of the unbroken run of writes that are flushed or committed.
    durable_end: Cell<Offset>,
    /// The durable end that `synced-offsets` has been given.
    recorded_end: Cell<Offset>,
    /// False once the log has been closed, or has left the journal.
    is_current: Cell<bool>,
    changed: Signal,
    /// The sequence number of the last active journal file that has listed this log as a member.
    pub(super) listed_in: Cell<u64>,
}

impl Member {
    pub(super) fn new(partition: PartitionId, folder: &Path, marker_id: u64) -> Self {
        Self {
            partition,
            marker_id,
            marker: folder.join(marker_name(marker_id)),
            unjournaled_end: Cell::default(),
            appended_end: Cell::default(),
            committed_end: Cell::default(),
            flushed_end: Cell::default(),
            durable_end: Cell::default(),
            recorded_end: Cell::default(),
            is_current: Cell::new(true),
            changed: Signal::default(),
            listed_in: Cell::new(0),
        }
    }

    /// Everything below this offset is in fsynced segments or in the journal's files.
    pub fn durable_end(&self) -> Offset {
        self.durable_end.get()
    }

    pub(super) fn appended_end(&self) -> Offset {
        self.appended_end.get()
    }

    pub(super) fn flushed_end(&self) -> Offset {
        self.flushed_end.get()
    }

    /// Later records in the journal are of no use until the write before them is fsynced.
    fn needs_fsync(&self) -> bool {
        self.unjournaled_end.get() > self.flushed_end.get()
            && (SafetyRule::JournalAfterFsync.holds()
                || self.unjournaled_end.get() >= self.appended_end())
    }

    /// Whether the journal has yet to make the log durable below `end`, and needs no fsync for that.
    pub fn is_pending(&self, end: Offset) -> bool {
        self.durable_end() < end && !self.needs_fsync()
    }

    /// Waits until the log is durable below `end`. False as soon as that takes an fsync.
    pub async fn wait_until_durable(&self, end: Offset) -> bool {
        self.changed.wait_until(|| !self.is_pending(end)).await;
        self.durable_end() >= end
    }

    pub fn note_unjournaled(&self, end: Offset) {
        self.unjournaled_end.update(|known| known.max(end));
        self.changed.notify();
    }

    pub fn note_flushed(&self, end: Offset) {
        self.flushed_end.set(end);
        self.advance();
        self.changed.notify();
    }

    /// Gives the offset below which the log is durable once this write's frame is.
    pub(super) fn note_appended(&self, end: Offset) -> Offset {
        assert!(
            end > self.appended_end.get(),
            "an offset is journaled twice"
        );
        self.appended_end.set(end);
        match self.needs_fsync() {
            true => self.durable_end(),
            false => end,
        }
    }

    /// Gives the new durable end. Waiters are woken by [`Self::note_recorded`].
    pub(super) fn note_committed(&self, end: Offset) -> Offset {
        self.committed_end.set(end);
        self.advance();
        self.durable_end()
    }

    pub(super) fn note_recorded(&self, end: Offset) {
        self.recorded_end.set(end);
        self.changed.notify();
    }

    pub fn is_recorded(&self) -> bool {
        self.recorded_end.get() >= self.durable_end()
    }

    pub(super) fn is_current(&self) -> bool {
        self.is_current.get()
    }

    /// Frames that are still in flight then leave the log's synced offset alone.
    pub fn retire(&self) {
        self.is_current.set(false);
    }

    /// None of the uncommitted writes will reach the journal's files.
    pub(super) fn note_dropped(&self) {
        self.note_unjournaled(self.appended_end.get());
    }

    fn advance(&self) {
        let mut end = self.durable_end().max(self.flushed_end.get());
        if !self.needs_fsync() {
            end = end.max(self.committed_end.get());
        }
        self.durable_end.set(end);
    }
}
