//! The leader's state of one partition: which appends are committed. No I/O.
//!
//! With one replica, a write is committed once it is in the file and any sync that `flush.messages`
//! asks for has completed. Only then is it acknowledged or shown to consumers.

use std::collections::VecDeque;

use crate::protocol::Offset;

/// When the log must be synced.
#[derive(Clone, Copy, Debug)]
pub struct FlushPolicy {
    /// The append that brings the unsynced records to this many waits for a sync.
    pub messages: i64,
    /// A record is synced, in the background, no later than this after it was appended.
    pub interval_ms: i64,
}

/// Tracks the high watermark, and the producers (`W`) that wait for it.
#[derive(Debug)]
pub struct Leader<W> {
    log_end: Offset,
    /// Records from here on count towards `flush.messages`.
    counted_from: Offset,
    /// The start and end of each write that waits for a sync, oldest first.
    held: VecDeque<(Offset, Offset)>,
    /// When the oldest record that no sync has set out to cover was appended.
    unsynced_since_ms: Option<i64>,
    waiters: VecDeque<(Offset, W)>,
}

impl<W> Leader<W> {
    /// For a log that is known to be on disk up to `synced`. What lies between that and `log_end` is
    /// treated as one write, so that a retry of it is not acknowledged before its sync.
    pub fn new(synced: Offset, log_end: Offset, policy: FlushPolicy, now_ms: i64) -> Self {
        let mut leader = Self {
            log_end: synced,
            counted_from: synced,
            held: VecDeque::new(),
            unsynced_since_ms: None,
            waiters: VecDeque::new(),
        };
        leader.handle_written(log_end, policy, now_ms);
        leader
    }

    pub fn high_watermark(&self) -> Offset {
        self.held.front().map_or(self.log_end, |&(start, _)| start)
    }

    /// A write has completed, and the log now ends at `log_end`.
    pub fn handle_written(&mut self, log_end: Offset, policy: FlushPolicy, now_ms: i64) {
        if log_end == self.log_end {
            return;
        }
        if log_end - self.counted_from >= policy.messages {
            self.held.push_back((self.log_end, log_end));
            self.counted_from = log_end;
        }
        self.unsynced_since_ms.get_or_insert(now_ms);
        self.log_end = log_end;
    }

    /// Holds `waiter` until the record at `last_offset` is committed.
    pub fn wait_for(&mut self, last_offset: Offset, waiter: W) {
        self.waiters.push_back((last_offset, waiter));
    }

    /// The next waiter whose records are committed, in the order in which they came.
    pub fn poll_committed(&mut self) -> Option<W> {
        let high_watermark = self.high_watermark();
        let committed = |(last_offset, _): &mut (Offset, W)| *last_offset < high_watermark;
        self.waiters
            .pop_front_if(committed)
            .map(|(_, waiter)| waiter)
    }

    /// When the next sync should start, if one is needed at all. It may be in the past.
    pub fn sync_due_ms(&self, policy: FlushPolicy) -> Option<i64> {
        if !self.held.is_empty() {
            return Some(i64::MIN);
        }
        self.unsynced_since_ms?.checked_add(policy.interval_ms)
    }

    /// A sync of everything written so far is starting.
    pub fn handle_sync_started(&mut self) {
        self.unsynced_since_ms = None;
    }

    /// The log is on disk below `synced`.
    pub fn handle_synced(&mut self, synced: Offset) {
        self.counted_from = self.counted_from.max(synced);
        while self.held.pop_front_if(|(_, end)| *end <= synced).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn policy(messages: i64, interval_ms: i64) -> FlushPolicy {
        FlushPolicy {
            messages,
            interval_ms,
        }
    }

    fn append(leader: &mut Leader<i64>, last: i64, policy: FlushPolicy) {
        leader.handle_written(Offset(last + 1), policy, 1000);
        leader.wait_for(Offset(last), last);
    }

    fn committed(leader: &mut Leader<i64>) -> Vec<i64> {
        std::iter::from_fn(|| leader.poll_committed()).collect()
    }

    #[test]
    fn without_a_policy_a_write_commits_at_once_and_is_never_synced() {
        let never = policy(i64::MAX, i64::MAX);
        let mut leader = Leader::new(Offset(0), Offset(5), never, 1000);
        append(&mut leader, 9, never);
        assert_eq!(committed(&mut leader), [9]);
        assert_eq!(leader.sync_due_ms(never), None);
    }

    #[test]
    fn one_sync_commits_the_writes_before_it_and_no_others() {
        let each = policy(1, i64::MAX);
        let mut leader = Leader::new(Offset(0), Offset(0), each, 1000);
        append(&mut leader, 0, each);
        append(&mut leader, 1, each);
        assert_eq!(leader.high_watermark(), Offset(0));
        leader.handle_sync_started();
        append(&mut leader, 2, each);
        assert!(committed(&mut leader).is_empty());
        leader.handle_synced(Offset(2));
        assert_eq!(committed(&mut leader), [0, 1]);
        assert_eq!(leader.high_watermark(), Offset(2));
        assert!(leader.sync_due_ms(each).is_some());
    }

    #[test]
    fn the_write_that_reaches_the_count_holds_up_those_behind_it() {
        let third = policy(3, i64::MAX);
        let mut leader = Leader::new(Offset(0), Offset(0), third, 1000);
        (0..4).for_each(|last| append(&mut leader, last, third));
        assert_eq!(committed(&mut leader), [0, 1]);
        leader.handle_synced(Offset(3));
        assert_eq!(committed(&mut leader), [2, 3]);
        assert_eq!(leader.sync_due_ms(third), None);
    }

    #[test]
    fn a_retry_of_a_recovered_write_waits_for_its_sync() {
        let each = policy(1, i64::MAX);
        let mut leader = Leader::new(Offset(4), Offset(8), each, 1000);
        leader.wait_for(Offset(7), 7);
        assert!(committed(&mut leader).is_empty());
        leader.handle_synced(Offset(8));
        assert_eq!(committed(&mut leader), [7]);
    }

    #[test]
    fn the_interval_counts_from_the_oldest_unsynced_record() {
        let timed = policy(i64::MAX, 50);
        let mut leader = Leader::<()>::new(Offset(0), Offset(0), timed, 900);
        assert_eq!(leader.sync_due_ms(timed), None);
        leader.handle_written(Offset(1), timed, 1000);
        leader.handle_written(Offset(2), timed, 1040);
        assert_eq!(leader.sync_due_ms(timed), Some(1050));
        leader.handle_sync_started();
        assert_eq!(leader.sync_due_ms(timed), None);
    }
}
