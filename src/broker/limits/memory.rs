//! One shard's part of the memory budget, and what each of its connections holds of it.
//!
//! A frame's size is known beforehand, so it waits for a permit. What is made of it (the decoded
//! request, the reply) is charged afterwards, and while those charges fill their part no connection
//! starts another request. Whoever waits here has [`super::eviction`] look for the cause.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Instant;

use slab::Slab;

use super::Budget;
use crate::broker::connection::{LARGEST_BUFFER_BYTES, SMALL_FRAME_BYTES};
use crate::runtime::{Permit, Semaphore, Signal};

/// Small, pooled and larger frames are apart, so that a few huge ones cannot hold up ordinary ones.
const SIZES: usize = 3;
const RESERVE_DIVISOR: usize = 16;
/// A frame has made progress when a quarter of it has come, within these bounds.
const LEAST_STEP_BYTES: usize = 64 << 10;
const LARGEST_STEP_BYTES: usize = 4 << 20;

/// The connections that wait for one part of the budget.
#[derive(Default)]
pub(super) struct Queue {
    pub waiting: Cell<usize>,
    /// Since it was last found empty.
    pub longest: Cell<usize>,
}

struct Place<'a>(&'a Queue);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.waiting.set(self.0.waiting.get() - 1);
    }
}

/// The room for frames of one size.
pub(super) struct Part {
    permits: Semaphore,
    pub queue: Queue,
    /// How much of it slow frames may hold without being what others wait for.
    pub harmless_bytes: usize,
}

pub struct Memory {
    pub budget: Budget,
    /// One for each size, and then the same again for fetches, markers and transactions' checks when
    /// those are spent. The writes that hold them may be waiting for that very request.
    pub(super) parts: [Part; 2 * SIZES],
    pub(super) work_bytes: Cell<usize>,
    pub(super) work_queue: Queue,
    /// Lets those in `work_queue` through one by one, so that each sees the charge of the last.
    turnstile: Semaphore,
    freed: Signal,
    session_bytes: Cell<usize>,
    pub(super) holders: RefCell<Slab<Weak<Holder>>>,
    pub(super) pressed: Signal,
    /// The turn to check a batch that decompresses to very much.
    pub dense_batches: Semaphore,
}

impl Memory {
    pub fn new(budget: Budget) -> Rc<Self> {
        let part = |index: usize| {
            let divisor = if index < SIZES { 1 } else { RESERVE_DIVISOR };
            let bytes = budget.frame_bytes / SIZES / divisor;
            let largest = [SMALL_FRAME_BYTES, LARGEST_BUFFER_BYTES, usize::MAX][index % SIZES];
            Part {
                permits: Semaphore::new(bytes),
                queue: Queue::default(),
                harmless_bytes: bytes.saturating_sub(largest) / 2,
            }
        };
        Rc::new(Self {
            budget,
            parts: std::array::from_fn(part),
            work_bytes: Cell::new(0),
            work_queue: Queue::default(),
            turnstile: Semaphore::new(1),
            freed: Signal::default(),
            session_bytes: Cell::new(0),
            holders: RefCell::default(),
            pressed: Signal::default(),
            dense_batches: Semaphore::new(1),
        })
    }

    /// The account of a new connection.
    pub fn holder(self: &Rc<Self>) -> Rc<Holder> {
        Rc::new_cyclic(|holder| Holder {
            memory: self.clone(),
            key: self.holders.borrow_mut().insert(holder.clone()),
            is_peer: Cell::new(false),
            is_sending: Cell::new(false),
            session_bytes: Cell::new(0),
            work_bytes: Cell::new(0),
            work_stuck: Cell::new(None),
            arrival: Cell::new(None),
            is_evicted: Cell::new(false),
            evicted: Signal::default(),
        })
    }

    /// Whether requests have to wait for replies to be sent.
    pub fn is_full(&self) -> bool {
        self.work_bytes.get() >= self.budget.work_bytes
    }

    pub fn has_room_for_sessions(&self) -> bool {
        self.session_bytes.get() < self.budget.session_bytes / 8 * 7
    }

    fn join<'a>(&self, queue: &'a Queue) -> Place<'a> {
        queue.waiting.set(queue.waiting.get() + 1);
        let longest = queue.longest.get().max(queue.waiting.get());
        queue.longest.set(longest);
        self.pressed.notify();
        Place(queue)
    }
}

/// A frame that has its permit and is not all there yet.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub part: usize,
    pub bytes: usize,
    /// Since the last progress.
    received_bytes: usize,
    pub stuck: Option<Instant>,
}

/// What one connection holds. Only eviction reads the clock: it notes when it first saw the
/// connection where it is, and progress wipes the note.
pub struct Holder {
    memory: Rc<Memory>,
    key: usize,
    /// Another broker of the cluster. It goes first, and may go a quarter beyond each part.
    pub is_peer: Cell<bool>,
    pub is_sending: Cell<bool>,
    session_bytes: Cell<usize>,
    pub(super) work_bytes: Cell<usize>,
    pub(super) work_stuck: Cell<Option<Instant>>,
    pub(super) arrival: Cell<Option<Arrival>>,
    pub(super) is_evicted: Cell<bool>,
    pub(super) evicted: Signal,
}

impl Holder {
    /// Room for a frame that takes `bytes`, if that needs no wait. Until [`Holder::arrived`], the
    /// connection answers for the time that it takes.
    pub fn try_admit(&self, bytes: usize) -> Option<Permit> {
        let part = size_of_frame(bytes);
        let permit = self.memory.parts[part].permits.try_acquire(bytes)?;
        self.expect(part, bytes);
        Some(permit)
    }

    /// Waits until there is room for a frame that [`Holder::try_admit`] has refused.
    pub async fn admit(&self, bytes: usize, releases_writes: bool) -> Permit {
        let index = size_of_frame(bytes) + if releases_writes { SIZES } else { 0 };
        let part = &self.memory.parts[index];
        let _place = self.memory.join(&part.queue);
        let permit = part.permits.acquire(bytes).await;
        self.expect(index, bytes);
        permit
    }

    fn expect(&self, part: usize, bytes: usize) {
        self.arrival.set(Some(Arrival {
            part,
            bytes,
            received_bytes: 0,
            stuck: None,
        }));
    }

    pub fn note_received(&self, bytes: usize) {
        if let Some(mut arrival) = self.arrival.get() {
            arrival.received_bytes += bytes;
            let step = (arrival.bytes / 4).clamp(LEAST_STEP_BYTES, LARGEST_STEP_BYTES);
            if arrival.received_bytes >= step {
                (arrival.received_bytes, arrival.stuck) = (0, None);
            }
            self.arrival.set(Some(arrival));
        }
    }

    pub fn arrived(&self) {
        self.arrival.set(None);
    }

    /// A piece of a reply has left.
    pub fn note_sent(&self) {
        self.work_stuck.set(None);
    }

    /// Waits until the shard can afford another request or reply.
    pub async fn room(&self) {
        let memory = &*self.memory;
        let has_room = match self.is_peer.get() {
            true => memory.work_bytes.get() < memory.budget.work_bytes / 4 * 5,
            false => !memory.is_full() && memory.work_queue.waiting.get() == 0,
        };
        if !has_room {
            // Boxed, or every connection would have room for it twice.
            Box::pin(async {
                let _place = memory.join(&memory.work_queue);
                let _turn = memory.turnstile.acquire(1).await;
                memory.freed.wait_until(|| !memory.is_full()).await;
            })
            .await;
        }
    }

    /// Counts `bytes` against the connection until the result is dropped.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge {
            holder: self.clone(),
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }

    /// Whether the connection may remember this much from one fetch to the next. If not, it is taken
    /// to remember nothing.
    pub fn may_keep_session(&self, bytes: usize) -> bool {
        let (all, most) = (&self.memory.session_bytes, self.memory.budget.session_bytes);
        let others = all.get() - self.session_bytes.get();
        let may = others + bytes <= most + usize::from(self.is_peer.get()) * most / 4;
        self.session_bytes.set(if may { bytes } else { 0 });
        all.set(others + self.session_bytes.get());
        may
    }

    /// Completes when the connection has to make way.
    pub fn evicted(&self) -> impl Future<Output = ()> {
        self.evicted.wait_until(|| self.is_evicted.get())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let all = &self.memory.session_bytes;
        all.set(all.get() - self.session_bytes.get());
        self.memory.holders.borrow_mut().remove(self.key);
    }
}

/// Memory that a connection's request or reply takes.
pub struct Charge {
    holder: Rc<Holder>,
    bytes: usize,
}

impl Charge {
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let (holder, memory) = (&*self.holder, &*self.holder.memory);
        let was_full = memory.is_full();
        for sum in [&holder.work_bytes, &memory.work_bytes] {
            sum.set(sum.get() + bytes - before);
        }
        // A client that reads no reply is not excused by sending further requests.
        if bytes < before && !holder.is_sending.get() {
            holder.work_stuck.set(None);
        }
        match (was_full, memory.is_full()) {
            (false, true) => memory.pressed.notify(),
            (true, false) => memory.freed.notify(),
            _ => {}
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

fn size_of_frame(bytes: usize) -> usize {
    usize::from(bytes > SMALL_FRAME_BYTES) + usize::from(bytes > LARGEST_BUFFER_BYTES)
}
