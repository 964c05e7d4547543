//! What a shard waits in: its ring, or else epoll.

use std::io;
use std::os::fd::RawFd;
use std::task::{Context, Poll};
use std::time::Duration;

use super::counters::RingUse;
use super::epoll::{self, EpollWatch};
use super::io_mode::has_ring;
use super::ring::{self, PollWatch};
use super::{probe, workers};

/// With a `core`, the ring's kernel workers are pinned to it.
pub(super) fn install(core: Option<usize>) -> Result<(), probe::StartError> {
    match has_ring() {
        true => ring::install(core).map_err(probe::diagnose),
        false => Ok(epoll::install()?),
    }
}

/// Waits for the operations in flight. All tasks must have ended.
pub(super) fn uninstall() {
    match has_ring() {
        true => ring::uninstall(),
        false => epoll::uninstall(),
    }
}

/// Wakes the tasks whose I/O is ready, after sleeping for at most `timeout` if there are none.
pub(super) fn turn(timeout: Option<Duration>) {
    match has_ring() {
        true => ring::turn(timeout),
        false => epoll::turn(timeout),
    }
}

pub fn ring_use() -> RingUse {
    let ring = has_ring().then(ring::usage).unwrap_or_default();
    let threads = workers::usage();
    RingUse {
        submitted: ring.submitted + threads.submitted,
        in_flight: ring.in_flight + threads.in_flight,
    }
}

/// Reports each time that a descriptor becomes readable or its peer hangs up. Its owner must drop it
/// before closing the descriptor.
pub(super) enum Watch {
    Ring(PollWatch),
    Epoll(EpollWatch),
}

impl Watch {
    pub fn new(fd: RawFd) -> Self {
        match has_ring() {
            true => Self::Ring(PollWatch::new(fd)),
            false => Self::Epoll(EpollWatch::new(fd)),
        }
    }

    /// For what the shard cannot do without. A connection that cannot be watched is only closed.
    pub fn registered(fd: RawFd) -> io::Result<Self> {
        let watch = Self::new(fd);
        if let Self::Epoll(watch) = &watch {
            watch.register()?;
        }
        Ok(watch)
    }

    /// Takes the events seen since the last call.
    pub fn poll_events(&self, cx: &Context<'_>) -> Poll<u32> {
        match self {
            Self::Ring(watch) => watch.poll_events(cx),
            Self::Epoll(watch) => watch.poll_events(cx),
        }
    }
}
