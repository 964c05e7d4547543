//! Bounds the closed segments that one shard keeps open, across all of its logs.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Weak;

pub(super) const OPEN_SEGMENTS_PER_SHARD: usize = 128;

/// Holds a file that it can open again.
pub(super) trait Release {
    /// Whether the file was used since the last call.
    fn take_used(&self) -> bool;

    fn release(&self);
}

thread_local! {
    static HOLDERS: RefCell<VecDeque<Weak<dyn Release>>> = const { RefCell::new(VecDeque::new()) };
}

/// Counts `holder` in, and has one that was not used lately let go if there are too many.
pub(super) fn admit(holder: Weak<dyn Release>) {
    HOLDERS.with_borrow_mut(|holders| {
        while holders.len() >= OPEN_SEGMENTS_PER_SHARD {
            let Some(oldest) = holders.pop_front() else {
                break;
            };
            match oldest.upgrade() {
                Some(live) if live.take_used() => holders.push_back(oldest),
                Some(live) => live.release(),
                None => {}
            }
        }
        holders.push_back(holder);
    });
}
