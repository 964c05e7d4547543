//! What a shard waits in: its ring, or else epoll.

use std::io;
use std::os::fd::RawFd;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use smallvec::SmallVec;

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

/// The operations of one shard on its ring and its I/O threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingUse {
    /// Since the shard started.
    pub submitted: u64,
    /// Those that a task waits for. Multishot polls are not counted.
    pub in_flight: u64,
}

pub fn ring_use() -> RingUse {
    let ring = has_ring().then(ring::usage).unwrap_or_default();
    let threads = workers::usage();
    RingUse {
        submitted: ring.submitted + threads.submitted,
        in_flight: ring.in_flight + threads.in_flight,
    }
}

/// The `poll(2)` events that no task has taken yet, and the tasks that wait for some.
#[derive(Default)]
pub(super) struct PendingEvents {
    events: u32,
    wakers: SmallVec<[Waker; 1]>,
}

impl PendingEvents {
    /// Wakes every waiter. The first to poll takes the events.
    pub fn add(&mut self, events: u32) {
        self.events |= events;
        self.wakers.drain(..).for_each(Waker::wake);
    }

    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<u32> {
        if self.events != 0 {
            return Poll::Ready(std::mem::take(&mut self.events));
        }
        // Not `will_wake`, which may deny that two wakers are the same, and so grow the list.
        match (self.wakers.iter_mut()).find(|it| it.data() == cx.waker().data()) {
            Some(waker) => waker.clone_from(cx.waker()),
            None => self.wakers.push(cx.waker().clone()),
        }
        Poll::Pending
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
