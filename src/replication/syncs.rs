//! Which writes wait for a sync, and when the next sync is due.

use std::collections::VecDeque;

use super::LogView;
use crate::protocol::Offset;

/// When the log must be synced. Transactional batches and markers wait for a sync under any policy:
/// a power cut could otherwise take one partition's part of a committed transaction, or the marker
/// of one that the coordinator has completed.
#[derive(Clone, Copy, Debug)]
pub struct FlushPolicy {
    /// The append that brings the unsynced records to this many waits for a sync.
    pub messages: i64,
    /// A record is synced, in the background, no later than this after it was appended.
    pub interval_ms: i64,
}

#[derive(Debug)]
pub(super) struct Syncs {
    pub log_end: Offset,
    /// Records from here on count towards `flush.messages`.
    counted_from: Offset,
    /// The start and end of each write that waits for a sync, oldest first.
    held: VecDeque<(Offset, Offset)>,
    /// When the oldest record that no sync has set out to cover was appended.
    unsynced_since_ms: Option<i64>,
}

impl Syncs {
    pub fn new(synced: Offset) -> Self {
        Self {
            log_end: synced,
            counted_from: synced,
            held: VecDeque::new(),
            unsynced_since_ms: None,
        }
    }

    /// The end of what this replica may vouch for: all before the first write that waits.
    pub fn stored_end(&self) -> Offset {
        self.held.front().map_or(self.log_end, |&(start, _)| start)
    }

    pub fn handle_written(&mut self, log: &impl LogView, policy: FlushPolicy, now_ms: i64) {
        let log_end = log.log_end();
        if log_end == self.log_end {
            return;
        }
        if log_end - self.counted_from >= policy.messages || log.transactional_end() > self.log_end
        {
            self.held.push_back((self.log_end, log_end));
            self.counted_from = log_end;
        }
        self.unsynced_since_ms.get_or_insert(now_ms);
        self.log_end = log_end;
    }

    pub fn handle_truncated(&mut self, log_end: Offset, synced: Offset) {
        self.log_end = log_end;
        self.counted_from = synced.min(log_end);
        self.held.clear();
    }

    pub fn due_ms(&self, policy: FlushPolicy) -> Option<i64> {
        // The count is reached without a write when `flush.messages` is lowered.
        if !self.held.is_empty() || self.log_end - self.counted_from >= policy.messages {
            return Some(i64::MIN);
        }
        let due_ms = self.unsynced_since_ms?.saturating_add(policy.interval_ms);
        (due_ms < i64::MAX).then_some(due_ms)
    }

    pub fn handle_started(&mut self) {
        self.unsynced_since_ms = None;
    }

    pub fn handle_synced(&mut self, synced: Offset) {
        self.counted_from = self.counted_from.max(synced.min(self.log_end));
        while self.held.pop_front_if(|(_, end)| *end <= synced).is_some() {}
    }
}
