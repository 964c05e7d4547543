//! Producers whose acknowledgements wait for an offset, such as the high watermark, to pass their
//! records.

use std::collections::VecDeque;

use crate::protocol::{ErrorCode, Offset};

#[derive(Debug)]
struct PendingAck<W> {
    last_offset: Offset,
    deadline_ms: i64,
    waiter: W,
}

#[derive(Debug)]
pub(super) struct Waiters<W> {
    /// Sorted by offset.
    waiting: VecDeque<PendingAck<W>>,
    failed: VecDeque<(W, ErrorCode)>,
    /// A lower bound on the deadlines. It is recomputed only when it has passed.
    earliest_ms: i64,
}

impl<W> Waiters<W> {
    pub fn new() -> Self {
        Self {
            waiting: VecDeque::new(),
            failed: VecDeque::new(),
            earliest_ms: i64::MAX,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.failed.is_empty()
    }

    pub fn add(&mut self, last_offset: Offset, deadline_ms: i64, waiter: W) {
        let waiting = PendingAck {
            last_offset,
            deadline_ms,
            waiter,
        };
        self.earliest_ms = match self.waiting.is_empty() {
            true => deadline_ms,
            false => self.earliest_ms.min(deadline_ms),
        };
        let is_before = |other: &PendingAck<W>| other.last_offset <= last_offset;
        if self.waiting.back().is_none_or(is_before) {
            self.waiting.push_back(waiting);
        } else {
            let place = self.waiting.partition_point(is_before);
            self.waiting.insert(place, waiting);
        }
    }

    /// The next waiter whose records lie below `safe_end`, or that has failed.
    pub fn poll(&mut self, safe_end: Offset) -> Option<(W, Result<(), ErrorCode>)> {
        match self.waiting.pop_front_if(|it| it.last_offset < safe_end) {
            Some(safe) => Some((safe.waiter, Ok(()))),
            None => (self.failed.pop_front()).map(|(waiter, code)| (waiter, Err(code))),
        }
    }

    /// Fails every waiter whose last record is at or above `safe_end`.
    pub fn fail_from(&mut self, safe_end: Offset, code: ErrorCode) {
        let safe = (self.waiting).partition_point(|it| it.last_offset < safe_end);
        let failed = self.waiting.drain(safe..).map(|it| (it.waiter, code));
        self.failed.extend(failed);
    }

    pub fn next_deadline_ms(&self) -> Option<i64> {
        (!self.waiting.is_empty() && self.earliest_ms < i64::MAX).then_some(self.earliest_ms)
    }

    pub fn expire(&mut self, now_ms: i64) {
        if now_ms < self.earliest_ms {
            return;
        }
        self.earliest_ms = i64::MAX;
        for waiting in std::mem::take(&mut self.waiting) {
            if waiting.deadline_ms <= now_ms {
                (self.failed).push_back((waiting.waiter, ErrorCode::RequestTimedOut));
            } else {
                self.earliest_ms = self.earliest_ms.min(waiting.deadline_ms);
                self.waiting.push_back(waiting);
            }
        }
    }
}
