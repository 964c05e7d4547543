//! Counts each thread's allocations.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

thread_local! {
    // Without a destructor, so it can be used until the thread's very end.
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// Of the calling thread. It stays 0 unless the program's allocator is a [`CountingAllocator`].
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// A reallocation counts too.
pub struct CountingAllocator<A>(pub A);

impl<A> CountingAllocator<A> {
    #[inline]
    fn counted(&self) -> &A {
        ALLOCATIONS.set(ALLOCATIONS.get().wrapping_add(1));
        &self.0
    }
}

// SAFETY: every call goes unchanged to `A`, and counting neither allocates nor unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this method's contract.
        unsafe { self.counted().alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this method's contract.
        unsafe { self.counted().alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller keeps this method's contract, and `A` made the block.
        unsafe { self.counted().realloc(pointer, layout, new_size) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps this method's contract, and `A` made the block.
        unsafe { self.0.dealloc(pointer, layout) }
    }
}
