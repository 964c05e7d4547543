//! Whether a shard's file writes and file sends use io_uring or plain system calls.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoMode {
    /// io_uring, except where a transfer is so small that a plain system call is cheaper.
    #[default]
    Auto,
    Uring,
    /// `pwritev` and `sendfile`, which can block the shard. For benchmarks.
    Syscall,
    /// As `Auto`, with epoll and I/O threads in place of the ring.
    Epoll,
}

thread_local! {
    static IO_MODE: Cell<IoMode> = const { Cell::new(IoMode::Auto) };
}

/// The calling shard's mode.
pub fn io_mode() -> IoMode {
    IO_MODE.get()
}

pub(super) fn has_ring() -> bool {
    io_mode() != IoMode::Epoll
}

pub(super) fn set_io_mode(mode: IoMode) {
    IO_MODE.set(mode);
}
