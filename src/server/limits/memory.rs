//! One shard's share of the memory budget.
//!
//! The size of a frame, or of a buffer to send from, is known beforehand, so it waits for a permit.
//! What is made of a frame (the decoded request, the reply) is charged afterwards, and while those
//! charges fill their part no client starts another request. Connections come here through a
//! [`Holder`], and whoever has to wait has [`super::eviction`] look for the cause.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use slab::Slab;

use super::{Budget, Holder};
use crate::runtime::{Semaphore, Signal};
use crate::server::connection::{LARGEST_BUFFER_BYTES, SMALL_FRAME_BYTES};

const RESERVE_DIVISOR: usize = 16;
/// A buffer that a Fetch response is gathered in, with the one that TLS seals it into.
const LARGEST_SEND_BYTES: usize = 512 << 10;
/// How many large replies may be in the making at once, and so not yet charged.
const GATHERERS: usize = 4;

/// What a permit is for. Frames are apart by size, so that huge ones cannot hold up ordinary ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    SmallFrame,
    PooledFrame,
    HugeFrame,
    Send,
}

impl Use {
    pub fn of_frame(bytes: usize) -> Self {
        match bytes {
            ..=SMALL_FRAME_BYTES => Self::SmallFrame,
            _ if bytes <= LARGEST_BUFFER_BYTES => Self::PooledFrame,
            _ => Self::HugeFrame,
        }
    }
}

/// The connections that wait for one part of the budget.
#[derive(Default)]
pub(super) struct Queue {
    pub waiting: Cell<usize>,
    /// Since it was last found empty.
    pub longest: Cell<usize>,
}

pub(super) struct Place<'a>(&'a Queue);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.waiting.set(self.0.waiting.get() - 1);
    }
}

/// The room for one [`Use`].
pub(super) struct Part {
    pub permits: Semaphore,
    pub queue: Queue,
    /// How much of it slow connections may hold without being what others wait for.
    pub harmless_bytes: usize,
}

pub struct Memory {
    pub budget: Budget,
    /// For each use, its part and then a reserve for when that is spent. The reserve is for what
    /// parked writes may be waiting for, since it may be they that hold the part.
    pub(super) parts: [[Part; 2]; 4],
    pub(super) work_bytes: Cell<usize>,
    /// How much of that is other brokers'.
    pub(super) peers_work_bytes: Cell<usize>,
    pub(super) work_queue: Queue,
    /// Lets the clients in `work_queue` through one by one, so that each sees the last one's charge.
    pub(super) turnstile: Semaphore,
    pub(super) freed: Signal,
    /// Clients' and peers'.
    pub(super) session_bytes: [Cell<usize>; 2],
    pub(super) holders: RefCell<Slab<Weak<Holder>>>,
    pub(super) pressed: Signal,
    /// The turn to check a batch that decompresses to very much.
    pub dense_batches: Semaphore,
    /// The turns to build a reply that may be large.
    pub gatherers: Semaphore,
    /// Whoever holds of this waits only for a leader or for the disk, never for the other parts.
    pub fetched: Semaphore,
}

impl Memory {
    pub fn new(budget: Budget) -> Rc<Self> {
        let third = budget.frame_bytes / 3;
        let sizes = [
            (third, SMALL_FRAME_BYTES),
            (third, LARGEST_BUFFER_BYTES),
            (third, usize::MAX),
            (budget.send_bytes, LARGEST_SEND_BYTES),
        ];
        let with_reserve = |(bytes, largest): (usize, usize)| {
            [bytes, bytes / RESERVE_DIVISOR].map(|bytes| Part {
                permits: Semaphore::new(bytes),
                queue: Queue::default(),
                harmless_bytes: bytes.saturating_sub(largest) / 2,
            })
        };
        Rc::new(Self {
            budget,
            parts: sizes.map(with_reserve),
            work_bytes: Cell::new(0),
            peers_work_bytes: Cell::new(0),
            work_queue: Queue::default(),
            turnstile: Semaphore::new(1),
            freed: Signal::default(),
            session_bytes: Default::default(),
            holders: RefCell::default(),
            pressed: Signal::default(),
            dense_batches: Semaphore::new(1),
            gatherers: Semaphore::new(GATHERERS),
            fetched: Semaphore::new(budget.fetched_bytes),
        })
    }

    /// Whether clients' requests have to wait for replies to be sent.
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

    /// Writes that wait for followers may be what fills the part, so peers always have a quarter.
    pub(super) fn is_full_for_peers(&self) -> bool {
        self.is_full() && self.peers_work_bytes.get() >= self.budget.work_bytes / 4
    }

    pub(super) fn join<'a>(&self, queue: &'a Queue) -> Place<'a> {
        queue.waiting.set(queue.waiting.get() + 1);
        let longest = queue.longest.get().max(queue.waiting.get());
        queue.longest.set(longest);
        self.pressed.notify();
        Place(queue)
    }
}
