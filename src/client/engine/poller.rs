//! The epoll wait, which is the only place where a client thread sleeps. It collects readiness
//! events for any number of engines, and each engine takes its own when it is next driven.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::client::{Error, ErrorKind};

const WAKER: Token = Token(usize::MAX);
const TIMER: Token = Token(usize::MAX - 1);
/// A token holds the engine's id above these bits, and the link's index in them.
const LINK_BITS: u32 = 20;
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// Identifies an engine to its poller.
#[derive(Clone, Copy)]
pub(super) struct EngineId(usize);

impl EngineId {
    fn token(self, link: usize) -> Token {
        Token(self.0 << LINK_BITS | link)
    }
}

/// What a socket became ready for.
#[derive(Clone, Copy)]
pub(super) struct Readiness {
    pub link: usize,
    pub readable: bool,
    pub writable: bool,
    pub closed: bool,
}

/// Waits for the sockets and deadlines of the engines that were made with it.
pub(crate) struct Poller {
    poll: Poll,
    events: Events,
    waker: Arc<Waker>,
    /// A timerfd, for waits shorter than a millisecond.
    timer: OwnedFd,
    ready: Vec<Vec<Readiness>>,
    earliest: Option<Instant>,
}

fn failure(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot wait for sockets: {error}"))
}

impl Poller {
    pub(crate) fn new() -> Result<Self, Error> {
        let poll = Poll::new().map_err(failure)?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKER).map_err(failure)?);
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, flags).map_err(|it| failure(it.into()))?;
        poll.registry()
            .register(&mut SourceFd(&timer.as_raw_fd()), TIMER, Interest::READABLE)
            .map_err(failure)?;
        let events = Events::with_capacity(512);
        Ok(Self {
            poll,
            events,
            waker,
            timer,
            ready: Vec::new(),
            earliest: None,
        })
    }

    /// Sleeps until a socket is ready, an engine that was driven since the last wait has something
    /// due, or `timeout` has passed. It may return sooner.
    pub(crate) fn wait(&mut self, mut timeout: Duration) -> Result<(), Error> {
        if let Some(due) = self.earliest.take().filter(|_| !timeout.is_zero()) {
            timeout = timeout.min(due.saturating_duration_since(Instant::now()));
        }
        // epoll's timeout is in whole milliseconds. Rounding down leaves the remainder to the
        // caller's next wait, which uses the timerfd.
        let mut whole_ms = timeout.as_millis().min(i32::MAX as u128) as u64;
        if whole_ms == 0 && !timeout.is_zero() {
            self.set_timer(timeout).map_err(failure)?;
            whole_ms = 1;
        }
        match self
            .poll
            .poll(&mut self.events, Some(Duration::from_millis(whole_ms)))
        {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            outcome => outcome.map_err(failure)?,
        }
        for event in &self.events {
            let Token(token) = event.token();
            // The tokens of the waker and the timer match no engine.
            if let Some(ready) = self.ready.get_mut(token >> LINK_BITS) {
                let closed = event.is_read_closed() || event.is_error();
                ready.push(Readiness {
                    link: token & ((1 << LINK_BITS) - 1),
                    readable: event.is_readable() || closed,
                    writable: event.is_writable() || closed,
                    closed,
                });
            }
        }
        Ok(())
    }

    /// Setting a timerfd also clears its last expiry, so it is never read. Zero would disarm it.
    fn set_timer(&self, after: Duration) -> io::Result<()> {
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: after.try_into().map_err(io::Error::other)?,
        };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }

    /// Lets another thread end a wait.
    pub(in crate::client) fn waker(&self) -> PollerWaker {
        PollerWaker(Arc::clone(&self.waker))
    }

    /// Makes the next wait end by `due`.
    pub(super) fn wake_by(&mut self, due: Instant) {
        super::no_later_than(&mut self.earliest, due);
    }

    pub(super) fn register_engine(&mut self) -> EngineId {
        self.ready.push(Vec::new());
        EngineId(self.ready.len() - 1)
    }

    pub(super) fn ready(&mut self, engine_id: EngineId) -> &mut Vec<Readiness> {
        &mut self.ready[engine_id.0]
    }

    pub(super) fn watch(
        &self,
        stream: &mut TcpStream,
        engine_id: EngineId,
        link: usize,
    ) -> io::Result<()> {
        (self.poll.registry()).register(stream, engine_id.token(link), BOTH_WAYS)
    }

    /// Gives a socket's events to another link. What it is ready for now is reported again.
    pub(super) fn rewatch(
        &self,
        stream: &mut TcpStream,
        engine_id: EngineId,
        link: usize,
    ) -> io::Result<()> {
        (self.poll.registry()).reregister(stream, engine_id.token(link), BOTH_WAYS)
    }
}

/// Ends a [`Poller`]'s present or next wait.
#[derive(Clone)]
pub(in crate::client) struct PollerWaker(Arc<Waker>);

impl PollerWaker {
    pub(in crate::client) fn wake(&self) {
        // Writing to an eventfd fails only when its count is full, and then it is awake already.
        let _ = self.0.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wait_below_a_millisecond_is_ended_by_the_timerfd() {
        let mut poller = Poller::new().unwrap();
        for _ in 0..3 {
            let started = Instant::now();
            poller.wait(Duration::from_micros(200)).unwrap();
            assert!(started.elapsed() >= Duration::from_micros(200));
            assert!(poller.events.iter().any(|event| event.token() == TIMER));
        }
    }
}
