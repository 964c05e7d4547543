//! A shard's receive buffers and the budget for them.
//!
//! Frames are slices of pooled buffers. A buffer goes back into the pool while its frames may still
//! be on their way to a log, and is handed out again once they have all been dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use bytes::BytesMut;

use crate::runtime::{Permit, Semaphore};

/// Frames up to this size share a buffer and are read many at a time.
pub(super) const SMALL_FRAME_BYTES: usize = 32 * 1024;
const SMALLEST_BUFFER_BYTES: usize = 128 * 1024;
/// Sizes double from the smallest. Larger buffers are not kept.
const SIZES: usize = 6;
pub(super) const LARGEST_BUFFER_BYTES: usize = SMALLEST_BUFFER_BYTES << (SIZES - 1);
const POOL_BYTES: usize = 64 << 20;
/// How many of the newest buffers are tried before a new one is made.
const SEARCH_DEPTH: usize = 32;
const DEFAULT_BUDGET_BYTES: usize = 384 << 20;
const RESERVE_DIVISOR: usize = 16;

/// An empty or partly read buffer, with the size of its allocation.
#[derive(Default)]
pub struct Buffer {
    pub bytes: BytesMut,
    size: usize,
}

pub struct Buffers {
    free: RefCell<[VecDeque<BytesMut>; SIZES]>,
    pooled_bytes: Cell<usize>,
    /// For small, pooled and larger frames. They are apart so that a few clients that announce huge
    /// frames and send nothing cannot hold up ordinary ones.
    budgets: [Semaphore; 3],
    /// The same again for fetches, markers and transactions' checks, when those are spent. The writes
    /// that hold them may be waiting for that very request.
    reserves: [Semaphore; 3],
}

impl Buffers {
    pub fn new(budget_bytes: Option<usize>) -> Self {
        let each = budget_bytes.unwrap_or(DEFAULT_BUDGET_BYTES) / 3;
        Self {
            free: RefCell::default(),
            pooled_bytes: Cell::new(0),
            budgets: [(); 3].map(|()| Semaphore::new(each)),
            reserves: [(); 3].map(|()| Semaphore::new(each / RESERVE_DIVISOR)),
        }
    }

    pub(super) fn try_admit(&self, frame_bytes: usize) -> Option<Permit> {
        self.budgets[budget_of(frame_bytes)].try_acquire(frame_bytes)
    }

    /// Waits until there is room for a frame that [`Self::try_admit`] has refused.
    pub(super) async fn admit(&self, frame_bytes: usize, releases_writes: bool) -> Permit {
        let budgets = if releases_writes {
            &self.reserves
        } else {
            &self.budgets
        };
        budgets[budget_of(frame_bytes)].acquire(frame_bytes).await
    }

    /// An empty buffer with at least this capacity. Its pages cost nothing until they are filled.
    pub fn take(&self, capacity: usize) -> Buffer {
        let size = match capacity {
            ..=LARGEST_BUFFER_BYTES => capacity.next_power_of_two().max(SMALLEST_BUFFER_BYTES),
            _ => capacity,
        };
        let mut free = self.free.borrow_mut();
        let reused = class_of(size).and_then(|class| {
            // Newest first: it is the likeliest to be in the CPU's cache.
            let mut newest = free[class].iter_mut().enumerate().rev().take(SEARCH_DEPTH);
            let (index, _) = newest.find_map(|(index, bytes)| {
                (bytes.try_reclaim(size) || bytes.capacity() >= capacity).then_some((index, ()))
            })?;
            self.pooled_bytes.set(self.pooled_bytes.get() - size);
            free[class].remove(index)
        });
        let bytes = reused.unwrap_or_else(|| BytesMut::with_capacity(size));
        Buffer { bytes, size }
    }

    pub fn give_back(&self, Buffer { mut bytes, size }: Buffer) {
        let Some(class) = class_of(size) else { return };
        let mut free = self.free.borrow_mut();
        bytes.clear();
        free[class].push_back(bytes);
        let mut pooled_bytes = self.pooled_bytes.get() + size;
        while pooled_bytes > POOL_BYTES {
            let fullest = (0..SIZES).max_by_key(|&class| free[class].len() << class);
            let fullest = fullest.unwrap_or(class);
            free[fullest].pop_front();
            pooled_bytes -= SMALLEST_BUFFER_BYTES << fullest;
        }
        self.pooled_bytes.set(pooled_bytes);
    }
}

fn budget_of(frame_bytes: usize) -> usize {
    usize::from(frame_bytes > SMALL_FRAME_BYTES) + usize::from(frame_bytes > LARGEST_BUFFER_BYTES)
}

fn class_of(size: usize) -> Option<usize> {
    (SMALLEST_BUFFER_BYTES..=LARGEST_BUFFER_BYTES)
        .contains(&size)
        .then(|| (size / SMALLEST_BUFFER_BYTES).ilog2() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_only_after_its_frames_are_dropped() {
        let buffers = Buffers::new(None);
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
    fn the_pool_is_bounded() {
        let buffers = Buffers::new(None);
        let taken: Vec<_> = (1..200).map(|i| buffers.take(i * 30_000)).collect();
        taken
            .into_iter()
            .for_each(|buffer| buffers.give_back(buffer));
        let free = buffers.free.borrow();
        let held: usize = free.iter().flatten().map(BytesMut::capacity).sum();
        assert!(held > POOL_BYTES / 2 && held <= POOL_BYTES, "{held}");
    }
}
