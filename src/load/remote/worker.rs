//! `hayase bench worker`: makes its share of a coordinator's load, one run at a time.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::channel::Channel;
use super::messages::{Ending, Hello, Order, PROTOCOL, Plan, Status, encode};
use crate::client::ConnectionConfig;
use crate::load::generator::{self, GeneratorThread, RunPhase, RunState, Totals};
use crate::load::payload::Payloads;
use crate::load::{Error, RunSetup, Token, Workload, cannot, lock};
use crate::runtime::raise_open_file_limit;

/// Further connections are closed at once, so that strangers cannot use up the threads.
const MAX_CONNECTIONS: usize = 32;
/// A coordinator may be back for its next run just before the last has been cleared away.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);

pub struct WorkerServer {
    listener: TcpListener,
    token: Token,
    /// Each run gives the timeout, and the servers if this has none.
    connection: ConnectionConfig,
    cores: Vec<usize>,
    connections: AtomicUsize,
    is_busy: Mutex<bool>,
    became_idle: Condvar,
}

/// Marks the server as busy until it is dropped.
struct Busy<'a>(&'a WorkerServer);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        *lock(&self.0.is_busy) = false;
        self.0.became_idle.notify_one();
    }
}

impl WorkerServer {
    pub fn bind(
        address: &str,
        token: Token,
        connection: ConnectionConfig,
        cores: Vec<usize>,
    ) -> Result<Self, Error> {
        raise_open_file_limit();
        Ok(Self {
            listener: TcpListener::bind(address).map_err(cannot(format!("listen on {address}")))?,
            token,
            connection,
            cores,
            connections: 0.into(),
            is_busy: false.into(),
            became_idle: Condvar::new(),
        })
    }

    pub fn address(&self) -> Result<SocketAddr, Error> {
        self.listener
            .local_addr()
            .map_err(cannot("find the address"))
    }

    /// Serves for good. `log` gets each coordinator's address, and how its connection ended.
    pub fn serve(&self, log: impl Fn(SocketAddr, Result<(), Error>) + Sync) -> ! {
        let log = &log;
        thread::scope(|scope| {
            loop {
                let Ok((stream, peer)) = self.listener.accept() else {
                    thread::sleep(Duration::from_millis(100));
                    continue;
                };
                if self.connections.load(Relaxed) < MAX_CONNECTIONS {
                    self.connections.fetch_add(1, Relaxed);
                    scope.spawn(move || {
                        log(peer, self.converse(stream));
                        self.connections.fetch_sub(1, Relaxed);
                    });
                }
            }
        })
    }

    fn converse(&self, stream: TcpStream) -> Result<(), Error> {
        let mut channel = Channel::open(stream, &self.token, true).map_err(cannot("accept it"))?;
        let outcome = self
            .reserve()
            .and_then(|_busy| self.take_orders(&mut channel));
        if let Err(Error(cause)) = &outcome {
            let _ = channel.send(&Err::<(), _>(cause));
        }
        outcome
    }

    fn reserve(&self) -> Result<Busy<'_>, Error> {
        let waited =
            (self.became_idle).wait_timeout_while(lock(&self.is_busy), BUSY_PATIENCE, |it| *it);
        let (mut is_busy, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match std::mem::replace(&mut *is_busy, true) {
            true => Err(Error("it is busy with another run".to_owned())),
            false => Ok(Busy(self)),
        }
    }

    fn take_orders(&self, channel: &mut Channel) -> Result<(), Error> {
        let (protocol, threads) = (PROTOCOL.to_owned(), self.cores.len());
        let greeted_at = Instant::now();
        answer(channel, &Hello { protocol, threads })?;
        loop {
            match next_order(channel)? {
                Order::Time => answer(channel, &(greeted_at.elapsed().as_micros() as u64))?,
                Order::Start(plan) => return self.run(channel, &plan, greeted_at),
                Order::Tick { .. } => return Err(out_of_turn()),
            }
        }
    }

    fn run(&self, channel: &mut Channel, plan: &Plan, greeted_at: Instant) -> Result<(), Error> {
        let workload = Workload::from_json(&plan.settings)?;
        let sample = BASE64_STANDARD
            .decode(&plan.sample)
            .map_err(cannot("read the payload"))?;
        let payloads = &Payloads::new(&workload, plan.topics.run_id, &sample);
        let mut connection = self.connection.clone();
        // Credentials that come with an address are used nowhere else.
        if connection.bootstrap_servers.is_empty() {
            connection
                .bootstrap_servers
                .clone_from(&plan.bootstrap_servers);
        }
        connection.request_timeout = plan.timeout;
        let setup = RunSetup::new(connection, self.cores.clone());
        let mut shared = RunState::new(&workload, &setup, &plan.topics, self.cores.len());
        shared.epoch = greeted_at + Duration::from_micros(plan.epoch_us);
        shared.epoch_unix_ms = plan.epoch_unix_ms;
        (shared.places, shared.all_threads) = (plan.places.clone(), plan.all_threads);
        let shared = &shared;
        answer(channel, &())?;
        let (mut others, mut now_us) = (Totals::default(), 0);
        let outcome = thread::scope(|scope| {
            let threads = generator::start(scope, shared, payloads);
            let obeyed = obey(channel, shared, &threads, &mut others, &mut now_us);
            shared.enter(RunPhase::Stop);
            let outcome = generator::join(threads);
            obeyed.map(|()| outcome)
        })?;
        let checkers = shared
            .checkers
            .iter()
            .map(|it| lock(it).clone())
            .enumerate();
        let ending = Ending {
            error: outcome.as_ref().err().map(ToString::to_string),
            checkers: checkers.filter(|(_, it)| it.has_read()).collect(),
        };
        let last = Status {
            ending: Some(ending),
            ..status(shared, others, now_us)
        };
        answer(channel, &last).and(outcome)
    }
}

/// Follows the coordinator's ticks until the run is to stop. That tick is left unanswered.
fn obey(
    channel: &mut Channel,
    shared: &RunState<'_>,
    threads: &[GeneratorThread<'_>],
    others: &mut Totals<u64>,
    now_us: &mut u64,
) -> Result<(), Error> {
    loop {
        let Order::Tick {
            phase,
            controls,
            totals,
        } = next_order(channel)?
        else {
            return Err(out_of_turn());
        };
        *now_us = shared.micros(Instant::now());
        shared.totals.add(totals.minus(*others));
        *others = totals;
        shared.controls.store(controls);
        if phase == RunPhase::Stop || threads.iter().any(GeneratorThread::is_finished) {
            return Ok(());
        }
        shared.enter(phase);
        answer(channel, &status(shared, totals, *now_us))?;
    }
}

fn status(shared: &RunState<'_>, others: Totals<u64>, now_us: u64) -> Status {
    // Taken first, since a thread says that it is done only after it has published its counts.
    let threads = Vec::from_iter(shared.threads.iter().map(|thread| {
        let mut thread = lock(thread);
        let sent = std::mem::take(&mut thread.sent);
        generator::ThreadStatus {
            sent,
            ..thread.clone()
        }
    }));
    let is_draining = shared.phase() == RunPhase::Finish;
    let progress = shared
        .checkers
        .iter()
        .take_while(|_| is_draining)
        .map(|it| lock(it).progress);
    let progress = progress.collect();
    let latencies = shared.take_latencies();
    Status {
        now_us,
        threads,
        totals: shared.totals.load().minus(others),
        latencies: latencies.map(|it| [encode(&it.produce), encode(&it.end_to_end)]),
        progress,
        ending: None,
    }
}

fn next_order(channel: &mut Channel) -> Result<Order, Error> {
    channel.receive().map_err(cannot("hear the coordinator"))
}

fn answer(channel: &mut Channel, message: &impl serde::Serialize) -> Result<(), Error> {
    channel
        .send(&Ok::<_, ()>(message))
        .map_err(cannot("answer the coordinator"))
}

fn out_of_turn() -> Error {
    Error("an order came out of turn".to_owned())
}
