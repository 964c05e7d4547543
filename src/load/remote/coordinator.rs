//! The coordinator's end of one worker: it starts the worker's threads, and mirrors their state.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{io, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;

use super::channel::{Channel, HANDSHAKE_TIMEOUT};
use super::messages::{Hello, Order, PROTOCOL, Plan, Status, decode};
use crate::load::generator::{RunState, Totals};
use crate::load::{Error, Token, lock};

const TICK: Duration = Duration::from_millis(5);
const CLOCK_SAMPLES: usize = 50;
/// Each stretch of this length bounds the clock's error by its quickest exchange.
const CLOCK_WINDOW_US: u64 = 1_000_000;

pub(in crate::load) struct RemoteWorker {
    address: String,
    channel: Channel,
    threads: usize,
    places: Vec<usize>,
    /// The same moment on our clock, and in the worker's microseconds.
    same_time: (Instant, u64),
}

impl RemoteWorker {
    pub fn connect(address: &str, token: &Token) -> Result<Self, Error> {
        let open = || {
            let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
            for candidate in address.to_socket_addrs()? {
                stream =
                    stream.or_else(|_| TcpStream::connect_timeout(&candidate, HANDSHAKE_TIMEOUT));
            }
            Channel::open(stream?, token, false).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => error,
                _ => io::Error::other("it does not answer as `hayase bench worker` does"),
            })
        };
        let mut worker = Self {
            address: address.to_owned(),
            channel: open().map_err(|cause| failure(address, cause))?,
            threads: 0,
            places: Vec::new(),
            same_time: (Instant::now(), 0),
        };
        let Hello { protocol, threads } = worker.receive()?;
        if protocol != PROTOCOL {
            return Err(failure(
                address,
                format!("it has version {protocol}, and this program {PROTOCOL}"),
            ));
        }
        worker.threads = threads;
        let mut quickest = Duration::MAX;
        for _ in 0..CLOCK_SAMPLES {
            let asked_at = Instant::now();
            let (their_us, round_trip) = (worker.ask(&Order::Time)?, asked_at.elapsed());
            if round_trip < quickest {
                (quickest, worker.same_time) = (round_trip, (asked_at + round_trip / 2, their_us));
            }
        }
        Ok(worker)
    }

    fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T, Error> {
        (self.channel.send(order)).map_err(|cause| failure(&self.address, cause))?;
        self.receive()
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let answer = self.channel.receive::<Result<T, String>>();
        (answer.unwrap_or_else(|error| Err(error.to_string())))
            .map_err(|cause| failure(&self.address, cause))
    }

    /// Gives each worker's threads their places among all. The workers take turns, so that even a few
    /// clients are spread over them.
    pub fn deal_places(workers: &mut [Self]) -> usize {
        let mut count = 0;
        for round in 0..workers.iter().map(|it| it.threads).max().unwrap_or(0) {
            for worker in workers.iter_mut().filter(|it| round < it.threads) {
                worker.places.push(count);
                count += 1;
            }
        }
        count
    }

    /// Stands in for the worker's threads, until it has stopped them.
    pub fn follow(mut self, shared: &RunState<'_>, sample: &[u8]) -> Result<(), Error> {
        let (ours, their_us) = self.same_time;
        self.ask::<()>(&Order::Start(Box::new(Plan {
            settings: shared.workload.to_json(),
            sample: BASE64_STANDARD.encode(sample),
            topics: shared.topics.clone(),
            bootstrap_servers: shared.setup.connection.bootstrap_servers.clone(),
            timeout: shared.setup.connection.request_timeout,
            epoch_us: their_us + (shared.epoch - ours).as_micros() as u64,
            epoch_unix_ms: shared.epoch_unix_ms,
            places: self.places.clone(),
            all_threads: shared.threads.len(),
        })))?;
        let (mut own, mut clock) = (Totals::default(), ClockError::default());
        loop {
            let order = Order::Tick {
                phase: shared.phase(),
                controls: shared.controls.load(),
                totals: shared.totals.load().minus(own),
            };
            let asked_us = shared.micros(Instant::now());
            let mut status: Status = self.ask(&order)?;
            clock.observe(asked_us, status.now_us, shared.micros(Instant::now()));
            shared.totals.add(status.totals.minus(own));
            own = status.totals;
            let ending = status.ending.take();
            mirror(status, shared, &self.places)
                .ok_or_else(|| failure(&self.address, "its status is malformed"))?;
            if let Some(ending) = ending {
                for (index, checker) in ending.checkers {
                    shared
                        .checkers
                        .get(index)
                        .inspect(|own| lock(own).merge(&checker));
                }
                lock(&shared.clock_errors_us).push(clock.bound_us());
                return ending
                    .error
                    .map_or(Ok(()), |cause| Err(failure(&self.address, cause)));
            }
            thread::sleep(TICK);
        }
    }
}

fn failure(address: &str, cause: impl std::fmt::Display) -> Error {
    Error(format!("the worker at {address}: {cause}"))
}

fn mirror(status: Status, shared: &RunState<'_>, places: &[usize]) -> Option<()> {
    if let Some([produce, end_to_end]) = &status.latencies {
        let (produce, end_to_end) = (decode(produce)?, decode(end_to_end)?);
        let mut latencies = lock(&shared.latencies);
        latencies.produce.add(produce).ok()?;
        latencies.end_to_end.add(end_to_end).ok()?;
    }
    for (checker, progress) in shared.checkers.iter().zip(status.progress) {
        lock(checker).progress.advance_to(progress);
    }
    for (place, mut reported) in places.iter().zip(status.threads) {
        let mut thread = lock(&shared.threads[*place]);
        if reported.sent.is_empty() {
            reported.sent = std::mem::take(&mut thread.sent);
        }
        *thread = reported;
    }
    Some(())
}

/// How far a worker's clock can be from ours. It read its time between our question and its answer.
#[derive(Default)]
struct ClockError {
    /// The present window's start, and its tightest bound.
    window_us: Option<(u64, u64)>,
    worst_us: Option<u64>,
}

impl ClockError {
    fn observe(&mut self, asked_us: u64, their_us: u64, answered_us: u64) {
        let bound_us = their_us
            .abs_diff(asked_us)
            .max(their_us.abs_diff(answered_us));
        let (from_us, tightest_us) = self.window_us.get_or_insert((asked_us, bound_us));
        *tightest_us = bound_us.min(*tightest_us);
        if asked_us >= *from_us + CLOCK_WINDOW_US {
            self.worst_us = self.worst_us.max(Some(*tightest_us));
            self.window_us = None;
        }
    }

    fn bound_us(&self) -> u64 {
        (self.worst_us.or(self.window_us.map(|it| it.1))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_covers_drift_and_ignores_slow_exchanges() {
        let mut clock = ClockError::default();
        for tick in 0..2000 {
            let (asked_us, drift_us) = (tick * 5000, tick / 4);
            let delay_us = if tick % 10 == 0 { 40 } else { 3000 };
            clock.observe(
                asked_us,
                asked_us + delay_us + drift_us,
                asked_us + 2 * delay_us,
            );
        }
        assert!(
            (430..=540).contains(&clock.bound_us()),
            "{}",
            clock.bound_us()
        );
    }
}
