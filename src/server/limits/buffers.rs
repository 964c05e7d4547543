//! A shard's pool of network buffers.
//!
//! Frames are slices of pooled buffers. A buffer returns to the pool while its frames may still be
//! on their way to a log, and is reused once they have all been dropped. A buffer that stays unused
//! for a few seconds is freed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use bytes::BytesMut;

use super::MemoryBudget;
use crate::runtime::{self, Permit, Semaphore, Signal};

/// Frames up to this size share a buffer and are read many at a time.
pub const SMALL_FRAME_BYTES: usize = 32 * 1024;
const SMALLEST_BUFFER_BYTES: usize = 128 * 1024;
/// Size classes double from the smallest. Larger buffers are not pooled.
const SIZE_CLASSES: usize = 6;
pub const LARGEST_BUFFER_BYTES: usize = SMALLEST_BUFFER_BYTES << (SIZE_CLASSES - 1);
/// How many of the newest buffers are tried before a new one is made.
const SEARCH_DEPTH: usize = 32;
/// A buffer is freed when it has not been used for a whole period.
const TRIM_PERIOD: Duration = Duration::from_secs(2);
/// Freeing less than this is not worth a call to the allocator.
const MIN_RELEASE_BYTES: usize = 1 << 20;

/// An empty or partly filled buffer. `size` is that of its allocation, or 0 if it did not come from
/// the pool.
#[derive(Default)]
pub struct PooledBuffer {
    pub bytes: BytesMut,
    size: usize,
    read_ahead_permit: Option<Permit>,
}

impl PooledBuffer {
    /// An unpooled buffer of exactly this capacity.
    pub fn exact(capacity: usize) -> Self {
        Self {
            bytes: BytesMut::with_capacity(capacity),
            ..Self::default()
        }
    }

    pub fn is_read_ahead(&self) -> bool {
        self.read_ahead_permit.is_some()
    }
}

pub struct BufferPool {
    /// By size class and oldest first, each with the trim period in which it was returned.
    free: RefCell<[VecDeque<(BytesMut, u64)>; SIZE_CLASSES]>,
    pooled_bytes: Cell<usize>,
    max_pooled_bytes: usize,
    read_ahead_permits: Semaphore,
    period: Cell<u64>,
    /// Bytes freed since the allocator was last asked to return memory to the kernel.
    freed_bytes: Cell<usize>,
    has_memory_to_release: Signal,
}

impl BufferPool {
    pub fn new(budget: &MemoryBudget) -> Self {
        Self {
            free: RefCell::default(),
            pooled_bytes: Cell::new(0),
            max_pooled_bytes: budget.pool_bytes,
            read_ahead_permits: Semaphore::new(budget.read_ahead_bytes / SMALLEST_BUFFER_BYTES),
            period: Cell::new(0),
            freed_bytes: Cell::new(0),
            has_memory_to_release: Signal::default(),
        }
    }

    /// The size of the buffer that [`BufferPool::take`] gives for this capacity.
    pub fn size_for(capacity: usize) -> usize {
        match capacity {
            ..=LARGEST_BUFFER_BYTES => capacity.next_power_of_two().max(SMALLEST_BUFFER_BYTES),
            _ => capacity,
        }
    }

    /// An empty buffer with at least this capacity. The caller accounts for its memory.
    pub fn take(&self, capacity: usize) -> PooledBuffer {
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
        PooledBuffer {
            bytes: reused.map_or_else(|| BytesMut::with_capacity(size), |(bytes, _)| bytes),
            size,
            read_ahead_permit: None,
        }
    }

    /// A buffer of the smallest class, for reading ahead. A semaphore limits their number, but a
    /// buffer that replaces a read-ahead buffer takes over its permit.
    pub fn take_read_ahead(
        &self,
        capacity: usize,
        replaced: &mut PooledBuffer,
    ) -> Option<PooledBuffer> {
        debug_assert!(capacity <= SMALLEST_BUFFER_BYTES);
        let read_ahead_permit = Some(
            (replaced.read_ahead_permit.take())
                .or_else(|| self.read_ahead_permits.try_acquire(1))?,
        );
        Some(PooledBuffer {
            read_ahead_permit,
            ..self.take(capacity)
        })
    }

    pub fn give_back(&self, buffer: PooledBuffer) {
        let PooledBuffer {
            mut bytes, size, ..
        } = buffer;
        let Some(class) = class_of(size) else {
            return self.note_freed(size);
        };
        let mut free = self.free.borrow_mut();
        bytes.clear();
        free[class].push_back((bytes, self.period.get()));
        if self.pooled_bytes.get() == 0 {
            self.has_memory_to_release.notify();
        }
        let mut pooled_bytes = self.pooled_bytes.get() + size;
        while pooled_bytes > self.max_pooled_bytes {
            let fullest = (0..SIZE_CLASSES).max_by_key(|&class| free[class].len() << class);
            let fullest = fullest.unwrap_or(class);
            free[fullest].pop_front();
            pooled_bytes -= SMALLEST_BUFFER_BYTES << fullest;
            self.note_freed(SMALLEST_BUFFER_BYTES << fullest);
        }
        self.pooled_bytes.set(pooled_bytes);
    }

    /// Records freed memory, which the allocator of an idle shard would otherwise keep.
    pub fn note_freed(&self, bytes: usize) {
        let before = self.freed_bytes.replace(self.freed_bytes.get() + bytes);
        if before < MIN_RELEASE_BYTES && before + bytes >= MIN_RELEASE_BYTES {
            self.has_memory_to_release.notify();
        }
    }

    /// Returns memory to the kernel after a burst. Sets no timer while there is nothing to return.
    pub async fn release_idle_memory(&self) {
        let is_worth_releasing = || self.freed_bytes.get() >= MIN_RELEASE_BYTES;
        loop {
            (self.has_memory_to_release)
                .wait_until(|| self.pooled_bytes.get() > 0 || is_worth_releasing())
                .await;
            runtime::sleep(TRIM_PERIOD).await;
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

    /// Ends a trim period, and frees the buffers that were not used in it.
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

    fn buffers() -> BufferPool {
        BufferPool::new(&MemoryBudget::new(&BrokerConfig::default(), 1 << 39, 1))
    }

    fn held_bytes(buffers: &BufferPool) -> usize {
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
