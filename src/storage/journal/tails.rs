//! Which logs have journaled bytes in memory that their segments lack, and how many. No I/O.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use super::JournalLimits;
use crate::protocol::PartitionId;
use crate::runtime::Signal;

pub struct Tails {
    limits: JournalLimits,
    held_bytes: Cell<u64>,
    logs: RefCell<BTreeSet<PartitionId>>,
    log_added: Signal,
}

impl Tails {
    pub(super) fn new(limits: JournalLimits) -> Self {
        Self {
            limits,
            held_bytes: Cell::new(0),
            logs: RefCell::default(),
            log_added: Signal::default(),
        }
    }

    /// Whether a write may join a tail of `tail_bytes`.
    pub(in crate::storage) fn has_room(&self, tail_bytes: u64, size_bytes: u64) -> bool {
        let limits = &self.limits;
        size_bytes <= limits.max_deferred_bytes
            && tail_bytes + size_bytes <= limits.tail_bytes
            // A tail's buffer grows by doubling.
            && 2 * (self.held_bytes.get() + size_bytes) <= limits.memory_bytes
    }

    pub(in crate::storage) fn hold(&self, size_bytes: u64) {
        self.held_bytes.update(|held| held + size_bytes);
    }

    pub(in crate::storage) fn add_log(&self, id: PartitionId) {
        if self.logs.borrow_mut().insert(id) {
            self.log_added.notify();
        }
    }

    pub(in crate::storage) fn release(&self, size_bytes: u64) {
        self.held_bytes.update(|held| held - size_bytes);
    }

    pub async fn wait_for_any(&self) {
        let has_any = || !self.logs.borrow().is_empty();
        self.log_added.wait_until(has_any).await;
    }

    /// The logs that have been added since the last call.
    pub fn take_logs(&self) -> BTreeSet<PartitionId> {
        self.logs.take()
    }
}
