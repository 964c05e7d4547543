//! The one place where a thread sleeps. It gathers readiness for any number of cores, which
//! collect their share when they are next driven.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use crate::client::{Error, ErrorKind};
use crate::runtime::Alarm;

const WAKER: Token = Token(usize::MAX);
const ALARM: Token = Token(usize::MAX - 1);
/// A token is a core's number above these bits, and one of its links below.
const LINK_BITS: u32 = 20;
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// A core's place at its poller.
#[derive(Clone, Copy)]
pub(super) struct Seat(usize);

impl Seat {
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

/// Waits for the sockets and deadlines of the cores that were made with it.
pub(crate) struct Poller {
    poll: Poll,
    events: Events,
    waker: Arc<Waker>,
    alarm: Alarm,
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
        let alarm = Alarm::new().map_err(failure)?;
        poll.registry()
            .register(&mut SourceFd(&alarm.as_raw_fd()), ALARM, Interest::READABLE)
            .map_err(failure)?;
        let events = Events::with_capacity(512);
        Ok(Self {
            poll,
            events,
            waker,
            alarm,
            ready: Vec::new(),
            earliest: None,
        })
    }

    /// Sleeps until a socket is ready, a core that was driven since the last wait has something
    /// due, or `timeout` has passed. It may return sooner.
    pub(crate) fn wait(&mut self, mut timeout: Duration) -> Result<(), Error> {
        if let Some(due) = self.earliest.take().filter(|_| !timeout.is_zero()) {
            timeout = timeout.min(due.saturating_duration_since(Instant::now()));
        }
        // epoll counts whole milliseconds. Rounding down leaves the rest to the caller's next
        // wait, and the alarm serves that.
        let mut whole_ms = timeout.as_millis().min(i32::MAX as u128) as u64;
        if whole_ms == 0 && !timeout.is_zero() {
            self.alarm.set(timeout).map_err(failure)?;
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
            // The waker's and the alarm's tokens name no seat.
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

    /// Lets another thread end a wait.
    pub(in crate::client) fn waker(&self) -> Wake {
        Wake(Arc::clone(&self.waker))
    }

    /// Makes the next wait end by `due`.
    pub(super) fn wake_by(&mut self, due: Instant) {
        super::no_later_than(&mut self.earliest, due);
    }

    pub(super) fn add_seat(&mut self) -> Seat {
        self.ready.push(Vec::new());
        Seat(self.ready.len() - 1)
    }

    pub(super) fn ready(&mut self, seat: Seat) -> &mut Vec<Readiness> {
        &mut self.ready[seat.0]
    }

    pub(super) fn watch(&self, stream: &mut TcpStream, seat: Seat, link: usize) -> io::Result<()> {
        (self.poll.registry()).register(stream, seat.token(link), BOTH_WAYS)
    }

    /// Gives a socket's events to another link. What it is ready for now is reported again.
    pub(super) fn rewatch(
        &self,
        stream: &mut TcpStream,
        seat: Seat,
        link: usize,
    ) -> io::Result<()> {
        (self.poll.registry()).reregister(stream, seat.token(link), BOTH_WAYS)
    }
}

/// Ends a [`Poller`]'s present or next wait.
#[derive(Clone)]
pub(in crate::client) struct Wake(Arc<Waker>);

impl Wake {
    pub(in crate::client) fn wake(&self) {
        // Writing to an eventfd fails only when its count is full, and then it is awake already.
        let _ = self.0.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wait_below_a_millisecond_is_ended_by_the_alarm() {
        let mut poller = Poller::new().unwrap();
        for _ in 0..3 {
            let started = Instant::now();
            poller.wait(Duration::from_micros(200)).unwrap();
            assert!(started.elapsed() >= Duration::from_micros(200));
            assert!(poller.events.iter().any(|event| event.token() == ALARM));
        }
    }
}
