//! Which logs have bytes in memory that their segments lack, and how many. No I/O.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use super::JournalLimits;
use crate::protocol::PartitionId;
use crate::runtime::{Permit, Semaphore, Signal};

/// Logs that wait for a background task.
#[derive(Default)]
pub struct LogSet {
    logs: RefCell<BTreeSet<PartitionId>>,
    log_added: Signal,
}

impl LogSet {
    pub(in crate::storage) fn add(&self, id: PartitionId) {
        if self.logs.borrow_mut().insert(id) {
            self.log_added.notify();
        }
    }

    pub async fn wait_for_any(&self) {
        let has_any = || !self.logs.borrow().is_empty();
        self.log_added.wait_until(has_any).await;
    }

    /// The logs that have been added since the last call.
    pub fn take(&self) -> BTreeSet<PartitionId> {
        self.logs.take()
    }
}

pub struct Tails {
    limits: JournalLimits,
    held_bytes: Cell<u64>,
    direct_logs: Semaphore,
    /// The logs with any unwritten bytes.
    pub started: LogSet,
    /// The logs with enough of them for a direct write.
    pub filled: LogSet,
}

impl Tails {
    pub(super) fn new(limits: JournalLimits) -> Self {
        Self {
            limits,
            held_bytes: Cell::new(0),
            direct_logs: Semaphore::new((limits.memory_bytes / 2 / limits.direct_bytes) as usize),
            started: LogSet::default(),
            filled: LogSet::default(),
        }
    }

    /// Whether a write may join a tail of `tail_bytes`.
    pub(in crate::storage) fn has_room(
        &self,
        tail_bytes: u64,
        size_bytes: u64,
        is_direct: bool,
    ) -> bool {
        let limits = &self.limits;
        let suits_log = match is_direct {
            true => tail_bytes + size_bytes <= limits.memory_bytes / 4,
            false => {
                size_bytes <= limits.max_deferred_bytes
                    && tail_bytes + size_bytes <= limits.tail_bytes
            }
        };
        // A tail's memory grows by doubling.
        suits_log && 2 * (self.held_bytes.get() + size_bytes) <= limits.memory_bytes
    }

    /// Only so many logs write directly as have room to fill their tails.
    pub(in crate::storage) fn admit_direct_log(&self) -> Option<Permit> {
        self.direct_logs.try_acquire(1)
    }

    pub(in crate::storage) fn hold(&self, size_bytes: u64) {
        self.held_bytes.update(|held| held + size_bytes);
    }

    pub(in crate::storage) fn release(&self, size_bytes: u64) {
        self.held_bytes.update(|held| held - size_bytes);
    }
}
