//! The tail cache: bytes that were written past the page cache stay in their files' tails, for the
//! readers that keep up. The oldest of a shard go first. No I/O.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use crate::runtime::{FileTail, Signal};

pub struct TailCache {
    max_bytes: u64,
    /// Oldest first.
    ranges: RefCell<VecDeque<(Weak<FileTail>, Range<u64>)>>,
    /// The total bytes ever added, and ever evicted.
    added_bytes: Cell<u64>,
    evicted_bytes: Cell<u64>,
    range_added: Signal,
}

impl TailCache {
    pub(super) fn new(max_bytes: u64) -> Self {
        Self {
            max_bytes,
            ranges: RefCell::default(),
            added_bytes: Cell::new(0),
            evicted_bytes: Cell::new(0),
            range_added: Signal::default(),
        }
    }

    /// Keeps a range that has just been written.
    pub(in crate::storage) fn add(&self, tail: &Arc<FileTail>, range: Range<u64>) {
        (self.added_bytes).update(|added| added + range.end - range.start);
        (self.ranges.borrow_mut()).push_back((Arc::downgrade(tail), range));
        self.evict_up_to(self.added_bytes.get().saturating_sub(self.max_bytes));
        self.range_added.notify();
    }

    /// Waits until the cache holds something, and evicts that once `delay` has ended.
    pub async fn expire_after(&self, delay: impl AsyncFnOnce()) {
        let has_any = || !self.ranges.borrow().is_empty();
        self.range_added.wait_until(has_any).await;
        let added_bytes = self.added_bytes.get();
        delay().await;
        self.evict_up_to(added_bytes);
    }

    fn evict_up_to(&self, total_bytes: u64) {
        let is_due = |_: &mut _| self.evicted_bytes.get() < total_bytes;
        while let Some((tail, range)) = self.ranges.borrow_mut().pop_front_if(is_due) {
            (self.evicted_bytes).update(|evicted| evicted + range.end - range.start);
            if let Some(tail) = tail.upgrade() {
                tail.evict_below(range.end);
            }
        }
    }
}
