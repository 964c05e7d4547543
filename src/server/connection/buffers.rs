//! A shard's receive buffers.
//!
//! Frames are slices of pooled buffers. A buffer goes back into the pool while its frames may still
//! be on their way to a log, and is handed out again once they have all been dropped. One that nobody
//! has wanted for a few seconds is freed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use bytes::BytesMut;

use crate::runtime::{self, Permit, Semaphore, Signal};
use crate::server::limits::Budget;

/// Frames up to this size share a buffer and are read many at a time.
pub const SMALL_FRAME_BYTES: usize = 32 * 1024;
const SMALLEST_BUFFER_BYTES: usize = 128 * 1024;
/// Sizes double from the smallest. Larger buffers are not kept.
const SIZES: usize = 6;
pub const LARGEST_BUFFER_BYTES: usize = SMALLEST_BUFFER_BYTES << (SIZES - 1);
/// How many of the newest buffers are tried before a new one is made.
const SEARCH_DEPTH: usize = 32;
/// A buffer is freed when it has not been used for a whole period.
const PERIOD: Duration = Duration::from_secs(2);
/// Less than this is not worth a call on the allocator.
const WORTH_RELEASING_BYTES: usize = 1 << 20;

/// An empty or partly read buffer, with the size of its allocation if that is the pool's.
#[derive(Default)]
pub struct Buffer {
    pub bytes: BytesMut,
    size: usize,
    loan: Option<Permit>,
}

impl Buffer {
    /// One that has nothing to do with the pool, and is no larger than asked.
    pub(super) fn exact(capacity: usize) -> Self {
        Self {
            bytes: BytesMut::with_capacity(capacity),
            ..Self::default()
        }
    }

    pub(super) fn is_lent(&self) -> bool {
        self.loan.is_some()
    }
}

pub struct Buffers {
    /// Oldest first, each with the period in which it was given back.
    free: RefCell<[VecDeque<(BytesMut, u64)>; SIZES]>,
    pooled_bytes: Cell<usize>,
    most_pooled_bytes: usize,
    loans: Semaphore,
    period: Cell<u64>,
    /// Since the allocator was last asked to give memory back.
    freed_bytes: Cell<usize>,
    untidy: Signal,
}

impl Buffers {
    pub fn new(budget: &Budget) -> Self {
        Self {
            free: RefCell::default(),
            pooled_bytes: Cell::new(0),
            most_pooled_bytes: budget.pool_bytes,
            loans: Semaphore::new(budget.read_ahead_bytes / SMALLEST_BUFFER_BYTES),
            period: Cell::new(0),
            freed_bytes: Cell::new(0),
            untidy: Signal::default(),
        }
    }

    /// The size of the buffer that [`Buffers::take`] gives for this capacity.
    pub fn size_for(capacity: usize) -> usize {
        match capacity {
            ..=LARGEST_BUFFER_BYTES => capacity.next_power_of_two().max(SMALLEST_BUFFER_BYTES),
            _ => capacity,
        }
    }

    /// An empty buffer with at least this capacity. The caller answers for its memory.
    pub fn take(&self, capacity: usize) -> Buffer {
        let size = Self::size_for(capacity);
        let mut free = self.free.borrow_mut();
        let reused = class_of(size).and_then(|class| {
            // Newest first: it is the likeliest to be in the CPU's cache.
            let mut newest = free[class].iter_mut().enumerate().rev().take(SEARCH_DEPTH);
            let (index, _) = newest.find_map(|(index, (bytes, _))| {
                (bytes.try_reclaim(size) || bytes.capacity() >= capacity).then_some((index, ()))
            })?;
            self.pooled_bytes.set(self.pooled_bytes.get() - size);
            free[class].remove(index)
        });
        Buffer {
            bytes: reused.map_or_else(|| BytesMut::with_capacity(size), |(bytes, _)| bytes),
            size,
            loan: None,
        }
    }

    /// One of the smallest buffers, to read ahead into. Only so many are out at a time, but one
    /// that replaces a lent buffer takes over its loan.
    pub(super) fn lend(&self, capacity: usize, replaced: &mut Buffer) -> Option<Buffer> {
        debug_assert!(capacity <= SMALLEST_BUFFER_BYTES);
        let loan = Some((replaced.loan.take()).or_else(|| self.loans.try_acquire(1))?);
        Some(Buffer {
            loan,
            ..self.take(capacity)
        })
    }

    pub fn give_back(&self, buffer: Buffer) {
        let Buffer {
            mut bytes, size, ..
        } = buffer;
        let Some(class) = class_of(size) else {
            return self.note_freed(size);
        };
        let mut free = self.free.borrow_mut();
        bytes.clear();
        free[class].push_back((bytes, self.period.get()));
        if self.pooled_bytes.get() == 0 {
            self.untidy.notify();
        }
        let mut pooled_bytes = self.pooled_bytes.get() + size;
        while pooled_bytes > self.most_pooled_bytes {
            let fullest = (0..SIZES).max_by_key(|&class| free[class].len() << class);
            let fullest = fullest.unwrap_or(class);
            free[fullest].pop_front();
            pooled_bytes -= SMALLEST_BUFFER_BYTES << fullest;
            self.note_freed(SMALLEST_BUFFER_BYTES << fullest);
        }
        self.pooled_bytes.set(pooled_bytes);
    }

    /// Tells of memory that the allocator has got back, and would keep on an idle shard.
    pub fn note_freed(&self, bytes: usize) {
        let before = self.freed_bytes.replace(self.freed_bytes.get() + bytes);
        if before < WORTH_RELEASING_BYTES && before + bytes >= WORTH_RELEASING_BYTES {
            self.untidy.notify();
        }
    }

    /// Gives memory back after a burst. It sets no timer once there is none left to give.
    pub async fn tidy(&self) {
        let is_worth_releasing = || self.freed_bytes.get() >= WORTH_RELEASING_BYTES;
        loop {
            (self.untidy)
                .wait_until(|| self.pooled_bytes.get() > 0 || is_worth_releasing())
                .await;
            runtime::sleep(PERIOD).await;
            self.trim();
            // Under a steady load the pages would only have to be faulted in again.
            let pooled_bytes = self.pooled_bytes.get();
            if is_worth_releasing() && self.freed_bytes.get() > pooled_bytes {
                runtime::release_free_memory();
            } else if pooled_bytes == 0 {
                continue;
            }
            self.freed_bytes.set(0);
        }
    }

    /// Ends a period.
    fn trim(&self) {
        let ended = self.period.replace(self.period.get() + 1);
        for (class, free) in self.free.borrow_mut().iter_mut().enumerate() {
            while free.pop_front_if(|(_, used)| *used < ended).is_some() {
                let size = SMALLEST_BUFFER_BYTES << class;
                self.pooled_bytes.set(self.pooled_bytes.get() - size);
                self.note_freed(size);
            }
        }
    }
}

fn class_of(size: usize) -> Option<usize> {
    (SMALLEST_BUFFER_BYTES..=LARGEST_BUFFER_BYTES)
        .contains(&size)
        .then(|| (size / SMALLEST_BUFFER_BYTES).ilog2() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BrokerConfig;

    const POOL_BYTES: usize = 64 << 20;

    fn buffers() -> Buffers {
        Buffers::new(&Budget::new(&BrokerConfig::default(), 1 << 39, 1))
    }

    fn held_bytes(buffers: &Buffers) -> usize {
        let free = buffers.free.borrow();
        free.iter().flatten().map(|it| it.0.capacity()).sum()
    }

    #[test]
    fn a_buffer_is_reused_only_after_its_frames_are_dropped() {
        let buffers = buffers();
        let mut first = buffers.take(1 << 20);
        first.bytes.resize(900_000, 7);
        let frame = first.bytes.split().freeze();
        let address = frame.as_ptr();
        buffers.give_back(first);
        assert_ne!(buffers.take(1 << 20).bytes.as_ptr(), address);
        drop(frame);
        assert_eq!(buffers.take(1 << 20).bytes.as_ptr(), address);
    }

    #[test]
    fn the_pool_is_bounded_and_keeps_only_what_is_used() {
        let buffers = buffers();
        let taken: Vec<_> = (1..200).map(|i| buffers.take(i * 30_000)).collect();
        taken
            .into_iter()
            .for_each(|buffer| buffers.give_back(buffer));
        buffers.trim();
        let held = held_bytes(&buffers);
        assert!(held > POOL_BYTES / 2 && held <= POOL_BYTES, "{held}");
        buffers.give_back(buffers.take(1 << 20));
        buffers.trim();
        assert_eq!(held_bytes(&buffers), 1 << 20);
        buffers.trim();
        assert_eq!((held_bytes(&buffers), buffers.pooled_bytes.get()), (0, 0));
    }
}
