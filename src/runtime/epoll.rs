//! Socket readiness on a shard that has no ring. Its file operations go to [`super::workers`].

use std::cell::RefCell;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::task::{Context, Poll};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Token};
use slab::Slab;
use socket2::SockRef;

use super::pending_events::PendingEvents;
use crate::log_throttle::warn_throttled;

const EVENTS_PER_TURN: usize = 1024;

struct Epoll {
    poll: mio::Poll,
    events: Events,
    watches: Slab<Readiness>,
}

#[derive(Default)]
struct Readiness {
    is_registered: bool,
    input: PendingEvents,
    output: PendingEvents,
}

impl Readiness {
    fn note(&mut self, is_readable: bool, has_ended: bool, is_writable: bool) {
        if is_readable || has_ended {
            let end = if has_ended { libc::POLLRDHUP } else { 0 };
            self.input.add((libc::POLLIN | end) as u32);
        }
        if is_writable {
            self.output.add(libc::POLLOUT as u32);
        }
    }
}

thread_local! {
    static EPOLL: RefCell<Option<Epoll>> = const { RefCell::new(None) };
}

fn with_epoll<T>(use_epoll: impl FnOnce(&mut Epoll) -> T) -> T {
    EPOLL.with_borrow_mut(|epoll| use_epoll(epoll.as_mut().expect("I/O runs on a shard")))
}

pub(super) fn install() -> io::Result<()> {
    EPOLL.set(Some(Epoll {
        poll: mio::Poll::new()?,
        events: Events::with_capacity(EVENTS_PER_TURN),
        watches: Slab::new(),
    }));
    Ok(())
}

pub(super) fn uninstall() {
    EPOLL.take();
}

/// Wakes the tasks whose descriptors are ready. `timeout` is rounded up to a millisecond.
pub(super) fn turn(timeout: Option<Duration>) {
    with_epoll(|epoll| {
        match epoll.poll.poll(&mut epoll.events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
            result => result.expect("epoll_wait is given valid arguments"),
        }
        for event in &epoll.events {
            epoll.watches[event.token().0].note(
                event.is_readable(),
                event.is_read_closed() || event.is_error(),
                event.is_writable() || event.is_write_closed() || event.is_error(),
            );
        }
    });
}

/// An edge-triggered registration, made by the first poll at the latest. Its owner must drop it
/// before closing the descriptor.
pub(super) struct EpollWatch {
    key: usize,
    fd: RawFd,
}

impl EpollWatch {
    pub(super) fn new(fd: RawFd) -> Self {
        let key = with_epoll(|epoll| epoll.watches.insert(Readiness::default()));
        Self { key, fd }
    }

    pub(super) fn poll_events(&self, cx: &Context<'_>) -> Poll<u32> {
        self.with_readiness(|readiness| readiness.input.poll(cx))
    }

    /// Call only once a send has been refused, or a connect has begun: otherwise no edge need follow.
    pub(super) fn poll_writable(&self, cx: &Context<'_>) -> Poll<u32> {
        self.with_readiness(|readiness| readiness.output.poll(cx))
    }

    pub(super) fn register(&self) -> io::Result<()> {
        with_epoll(|epoll| {
            if std::mem::replace(&mut epoll.watches[self.key].is_registered, true) {
                return Ok(());
            }
            let (token, interest) = (Token(self.key), Interest::READABLE | Interest::WRITABLE);
            (epoll.poll.registry()).register(&mut SourceFd(&self.fd), token, interest)
        })
    }

    fn with_readiness<T>(&self, look: impl FnOnce(&mut Readiness) -> T) -> T {
        if let Err(error) = self.register() {
            warn_throttled!("closing a connection that epoll cannot watch: {error}");
            // SAFETY: the descriptor is open for as long as the watch exists.
            let socket = unsafe { BorrowedFd::borrow_raw(self.fd) };
            let _ = SockRef::from(&socket).shutdown(std::net::Shutdown::Both);
            with_epoll(|epoll| epoll.watches[self.key].note(true, true, true));
        }
        with_epoll(|epoll| look(&mut epoll.watches[self.key]))
    }
}

impl Drop for EpollWatch {
    fn drop(&mut self) {
        with_epoll(|epoll| {
            // Closing would not do, since another thread may hold the socket or a duplicate.
            if epoll.watches.remove(self.key).is_registered {
                let _ = epoll.poll.registry().deregister(&mut SourceFd(&self.fd));
            }
        });
    }
}
