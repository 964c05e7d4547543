//! One shard's share of the memory budget.
//!
//! The size of a frame or a send buffer is known in advance, so each waits for a permit from a
//! pool. Decoded requests and responses are charged to the work budget afterwards, and while that
//! is full no client starts another request. Connections use this through a [`ConnectionMemory`],
//! and any wait triggers [`super::eviction`].

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use slab::Slab;

use super::buffers::{LARGEST_BUFFER_BYTES, SMALL_FRAME_BYTES};
use super::{ConnectionMemory, MemoryBudget};
use crate::runtime::{Semaphore, Signal};

const RESERVE_DIVISOR: usize = 16;
/// A Fetch response's gather buffer, plus the buffer that TLS encrypts it into.
const LARGEST_SEND_BYTES: usize = 512 << 10;
/// How many large responses may be under construction, and so not yet charged, at once.
const MAX_LARGE_RESPONSES: usize = 4;

/// What a permit is for. Frames have a pool for each size, so that huge ones cannot block small
/// ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryUse {
    SmallFrame,
    PooledFrame,
    HugeFrame,
    Send,
}

impl MemoryUse {
    pub fn of_frame(bytes: usize) -> Self {
        match bytes {
            ..=SMALL_FRAME_BYTES => Self::SmallFrame,
            _ if bytes <= LARGEST_BUFFER_BYTES => Self::PooledFrame,
            _ => Self::HugeFrame,
        }
    }
}

/// Counts the connections that wait for one pool, or for the work budget.
#[derive(Default)]
pub(super) struct WaitQueue {
    pub waiting: Cell<usize>,
    /// The greatest length since the queue was last found empty.
    pub peak: Cell<usize>,
}

pub(super) struct WaitGuard<'a>(&'a WaitQueue);

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.waiting.set(self.0.waiting.get() - 1);
    }
}

/// The permits for one [`MemoryUse`].
pub(super) struct MemoryPool {
    pub permits: Semaphore,
    pub queue: WaitQueue,
    /// While transfers hold no more than this, they are not why others wait, and none is evicted.
    pub eviction_threshold_bytes: usize,
}

pub struct ShardMemory {
    pub budget: MemoryBudget,
    /// For each use, a main pool and a reserve. The reserve is for the inter-broker requests that
    /// parked writes wait for, since those writes may hold all of the main pool.
    pub(super) pools: [[MemoryPool; 2]; 4],
    pub(super) work_bytes: Cell<usize>,
    /// The share of `work_bytes` that is charged to other brokers.
    pub(super) peers_work_bytes: Cell<usize>,
    pub(super) work_queue: WaitQueue,
    /// Admits the clients in `work_queue` one at a time, so that each sees the previous one's
    /// charge.
    pub(super) work_lock: Semaphore,
    pub(super) freed: Signal,
    /// The memory of clients' fetch sessions, and of peers'.
    pub(super) session_bytes: [Cell<usize>; 2],
    pub(super) connections: RefCell<Slab<Weak<ConnectionMemory>>>,
    pub(super) under_pressure: Signal,
    /// Limits the validation of highly compressed batches to one at a time.
    pub dense_batches: Semaphore,
    /// Limits how many potentially large responses are built at once.
    pub large_responses: Semaphore,
    /// For the responses that this broker fetches as a follower. A holder waits only for a leader
    /// or the disk, never for another pool, so it cannot deadlock.
    pub fetched: Semaphore,
}

impl ShardMemory {
    pub fn new(budget: MemoryBudget) -> Rc<Self> {
        let third = budget.frame_bytes / 3;
        let sizes = [
            (third, SMALL_FRAME_BYTES),
            (third, LARGEST_BUFFER_BYTES),
            (third, usize::MAX),
            (budget.send_bytes, LARGEST_SEND_BYTES),
        ];
        let with_reserve = |(bytes, largest): (usize, usize)| {
            [bytes, bytes / RESERVE_DIVISOR].map(|bytes| MemoryPool {
                permits: Semaphore::new(bytes),
                queue: WaitQueue::default(),
                eviction_threshold_bytes: bytes.saturating_sub(largest) / 2,
            })
        };
        Rc::new(Self {
            budget,
            pools: sizes.map(with_reserve),
            work_bytes: Cell::new(0),
            peers_work_bytes: Cell::new(0),
            work_queue: WaitQueue::default(),
            work_lock: Semaphore::new(1),
            freed: Signal::default(),
            session_bytes: Default::default(),
            connections: RefCell::default(),
            under_pressure: Signal::default(),
            dense_batches: Semaphore::new(1),
            large_responses: Semaphore::new(MAX_LARGE_RESPONSES),
            fetched: Semaphore::new(budget.fetched_bytes),
        })
    }

    /// Whether the work budget is used up, so that clients' requests must wait.
    pub fn is_full(&self) -> bool {
        self.work_bytes.get() >= self.budget.work_bytes
    }

    /// How many connections wait for any part of the budget.
    pub fn waiters(&self) -> usize {
        self.queues().map(|queue| queue.waiting.get()).sum()
    }

    pub fn is_half_full(&self) -> bool {
        self.work_bytes.get() >= self.budget.work_bytes / 2
    }

    /// Writes that wait for followers may fill the work budget, so peers may always use a quarter
    /// of it.
    pub(super) fn is_full_for_peers(&self) -> bool {
        self.is_full() && self.peers_work_bytes.get() >= self.budget.work_bytes / 4
    }

    pub(super) fn join<'a>(&self, queue: &'a WaitQueue) -> WaitGuard<'a> {
        queue.waiting.set(queue.waiting.get() + 1);
        let peak = queue.peak.get().max(queue.waiting.get());
        queue.peak.set(peak);
        self.under_pressure.notify();
        WaitGuard(queue)
    }
}
