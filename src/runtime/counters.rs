//! Per-shard I/O counters: bytes by the path that they took, fsyncs, mailbox messages and allocations.

use std::cell::RefCell;
use std::ops::Add;

use super::allocator::allocations;

/// What one shard, or the sum of several, has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Written to the page cache by `Writev` on the ring.
    pub ring_write_bytes: u64,
    /// Written to files by a plain `pwritev`.
    pub syscall_write_bytes: u64,
    /// Written to segments past the page cache, also on the ring.
    pub direct_write_bytes: u64,
    /// Sent to sockets straight from the tails of files.
    pub tail_send_bytes: u64,
    /// Sent from files to sockets by `Splice` on the ring.
    pub ring_splice_bytes: u64,
    /// Sent from files to sockets by `sendfile`.
    pub sendfile_bytes: u64,
    /// Read from files into a response, because the range was too small to be worth a splice.
    pub gathered_bytes: u64,
    /// Received, and then copied from one buffer to another.
    pub copied_bytes: u64,
    /// `fdatasync` calls on files.
    pub file_syncs: u64,
    /// Messages taken from the mailbox.
    pub messages: u64,
    pub allocations: u64,
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            ring_write_bytes: self.ring_write_bytes + other.ring_write_bytes,
            syscall_write_bytes: self.syscall_write_bytes + other.syscall_write_bytes,
            direct_write_bytes: self.direct_write_bytes + other.direct_write_bytes,
            tail_send_bytes: self.tail_send_bytes + other.tail_send_bytes,
            ring_splice_bytes: self.ring_splice_bytes + other.ring_splice_bytes,
            sendfile_bytes: self.sendfile_bytes + other.sendfile_bytes,
            gathered_bytes: self.gathered_bytes + other.gathered_bytes,
            copied_bytes: self.copied_bytes + other.copied_bytes,
            file_syncs: self.file_syncs + other.file_syncs,
            messages: self.messages + other.messages,
            allocations: self.allocations + other.allocations,
        }
    }
}

/// The operations of one shard on its ring and its I/O threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingUse {
    /// Since the shard started.
    pub submitted: u64,
    /// Those that a task waits for. Multishot polls are not counted.
    pub in_flight: u64,
}

thread_local! {
    static COUNTERS: RefCell<Counters> = RefCell::default();
}

/// Updates this shard's counters.
pub fn count(update: impl FnOnce(&mut Counters)) {
    COUNTERS.with_borrow_mut(update);
}

/// This shard's counters.
pub fn counters() -> Counters {
    COUNTERS.with_borrow(|counters| Counters {
        allocations: allocations(),
        ..*counters
    })
}
