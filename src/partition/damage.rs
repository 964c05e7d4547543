//! Signs of damage that reads have met in an open log, until `mend` has examined them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use crate::protocol::Offset;
use crate::runtime::Signal;
use crate::storage::Damage;

/// A fetch that waits for more bytes, or is cut short, also reads one offset a few times.
const HARMLESS_REPEATS: u32 = 2;
const REMEMBERED_OFFSETS: usize = 8;
/// Many consumers of one partition look the same as one that is stuck, so checks are rate-limited.
const CHECK_INTERVAL_MS: i64 = 1000;

/// At most one report for each segment.
#[derive(Default)]
pub(super) struct DamageReports {
    reports: RefCell<VecDeque<Damage>>,
    added: Signal,
    /// Whether a task is mending this log.
    pub is_being_mended: Cell<bool>,
}

impl DamageReports {
    /// False if the segment has been reported already.
    pub fn add(&self, damage: Damage) -> bool {
        let reports = &mut *self.reports.borrow_mut();
        let is_new = reports.iter().all(|known| known.file != damage.file);
        if is_new {
            reports.push_back(damage);
            self.added.notify();
        }
        is_new
    }

    pub fn first(&self) -> Option<Damage> {
        self.reports.borrow().front().cloned()
    }

    pub fn remove_first(&self) {
        self.reports.borrow_mut().pop_front();
    }

    pub fn clear(&self) {
        self.reports.take();
    }

    pub async fn wait_for_one(&self) {
        let has_one = || !self.reports.borrow().is_empty();
        self.added.wait_until(has_one).await;
    }
}

/// Fetches send records unchecked, and a client that finds a bad CRC fetches the same offset again.
/// So repeated fetches of one offset are a sign of damage.
#[derive(Default)]
pub(super) struct RepeatedFetches {
    /// Offsets and their counts, most recent first.
    recent: [(Offset, u32); REMEMBERED_OFFSETS],
    next_check_ms: i64,
}

impl RepeatedFetches {
    /// Counts a fetch from `offset`. True if the batch there should be verified now.
    pub fn count(&mut self, offset: Offset, now_ms: impl FnOnce() -> i64) -> bool {
        let known = self.recent.iter().position(|it| it.0 == offset);
        let count = known.map_or(1, |at| self.recent[at].1.saturating_add(1));
        self.recent[..=known.unwrap_or(REMEMBERED_OFFSETS - 1)].rotate_right(1);
        self.recent[0] = (offset, count);
        if count <= HARMLESS_REPEATS {
            return false;
        }
        let now_ms = now_ms();
        let is_due = now_ms >= self.next_check_ms;
        if is_due {
            self.next_check_ms = now_ms + CHECK_INTERVAL_MS;
        }
        is_due
    }
}
