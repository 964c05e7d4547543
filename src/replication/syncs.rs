//! Applies the flush policy: which writes wait for an fsync, and when the next fsync is due.

use std::collections::VecDeque;

use super::{FlushPolicy, LogView};
use crate::protocol::Offset;

/// As the time when an fsync is due: a write is waiting for it.
pub const SYNC_NOW: i64 = i64::MIN;

#[derive(Debug)]
pub(super) struct SyncTracker {
    pub log_end: Offset,
    /// Records from here on count towards `flush.messages`.
    counted_from: Offset,
    /// The start and end offsets of each write that waits for an fsync, oldest first.
    awaiting_sync: VecDeque<(Offset, Offset)>,
    /// The append time of the oldest record that no started fsync covers.
    unsynced_since_ms: Option<i64>,
}

impl SyncTracker {
    pub fn new(synced: Offset) -> Self {
        Self {
            log_end: synced,
            counted_from: synced,
            awaiting_sync: VecDeque::new(),
            unsynced_since_ms: None,
        }
    }

    /// The offset up to which this replica may acknowledge records: the start of the first write
    /// that waits for an fsync.
    pub fn ackable_end(&self) -> Offset {
        self.awaiting_sync
            .front()
            .map_or(self.log_end, |&(start, _)| start)
    }

    pub fn assert_invariants(&self) {
        let last_write_end = self
            .awaiting_sync
            .back()
            .map_or(self.log_end, |&(_, end)| end);
        assert!(
            self.ackable_end() <= last_write_end && last_write_end <= self.log_end,
            "the writes that wait for an fsync are in order and in the log"
        );
        assert!(
            self.counted_from <= self.log_end,
            "unsynced records are counted from inside the log"
        );
    }

    pub fn handle_written(&mut self, log: &impl LogView, policy: FlushPolicy, now_ms: i64) {
        let log_end = log.log_end();
        assert!(log_end >= self.log_end, "a write never shortens the log");
        if log_end == self.log_end {
            return;
        }
        if log_end - self.counted_from >= policy.messages || log.transactional_end() > self.log_end
        {
            self.awaiting_sync.push_back((self.log_end, log_end));
            self.counted_from = log_end;
        }
        self.unsynced_since_ms.get_or_insert(now_ms);
        self.log_end = log_end;
    }

    pub fn handle_truncated(&mut self, log_end: Offset, synced: Offset) {
        self.log_end = log_end;
        self.counted_from = synced.min(log_end);
        self.awaiting_sync.clear();
    }

    pub fn due_ms(&self, policy: FlushPolicy) -> Option<i64> {
        // The count is reached without a write when `flush.messages` is lowered.
        if !self.awaiting_sync.is_empty() || self.log_end - self.counted_from >= policy.messages {
            return Some(SYNC_NOW);
        }
        let due_ms = self.unsynced_since_ms?.saturating_add(policy.interval_ms);
        (due_ms < i64::MAX).then_some(due_ms)
    }

    pub fn handle_started(&mut self) {
        self.unsynced_since_ms = None;
    }

    pub fn handle_synced(&mut self, synced: Offset) {
        self.counted_from = self.counted_from.max(synced.min(self.log_end));
        while self
            .awaiting_sync
            .pop_front_if(|(_, end)| *end <= synced)
            .is_some()
        {}
    }
}
