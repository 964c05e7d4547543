//! The threads that make the load: one per core, each driving its share of the clients.

mod acks;
mod counts;
mod keys;
mod reader;
mod schedule;
mod sender;
mod shared;
mod transactions;

use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

pub(super) use self::counts::{Controls, Totals};
use self::reader::LoadConsumer;
use self::sender::LoadProducer;
use self::shared::ThreadCounters;
pub(super) use self::shared::{
    AckedRecords, Latencies, PUBLISH_INTERVAL, RunPhase, RunState, ThreadStatus,
};
use super::payload::Payloads;
use super::{Error, cannot, lock};
use crate::client::engine::Poller;
use crate::runtime::{pin_thread, thread_cpu_time};

/// The longest that a thread runs without checking the phase.
const TICK: Duration = Duration::from_millis(5);
/// At a fixed rate, consumers yield after this long, or their work would count as produce latency.
const READ_TIME_SLICE: Duration = Duration::from_micros(250);

/// One thread's producers and consumers.
struct ClientSet<'a> {
    shared: &'a RunState<'a>,
    index: usize,
    poller: Poller,
    payloads: Payloads,
    senders: Vec<LoadProducer<'a>>,
    readers: Vec<LoadConsumer<'a>>,
    next_reader: usize,
    counters: ThreadCounters,
}

pub(super) type GeneratorThread<'scope> = ScopedJoinHandle<'scope, Result<(), Error>>;

/// Starts a thread on each of the setup's cores. They end once the phase is [`RunPhase::Stop`].
pub(super) fn start<'scope>(
    scope: &'scope Scope<'scope, '_>,
    shared: &'scope RunState<'_>,
    payloads: &'scope Payloads,
) -> Vec<GeneratorThread<'scope>> {
    let start = |index| scope.spawn(move || work(shared, index, payloads.clone()));
    (0..shared.setup.cores.len()).map(start).collect()
}

/// Waits for all the threads, and returns the first error.
pub(super) fn join(threads: Vec<GeneratorThread<'_>>) -> Result<(), Error> {
    let panicked = |_| Err(Error("a thread of the generator panicked".to_owned()));
    let outcomes = Vec::from_iter(
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(panicked)),
    );
    outcomes.into_iter().collect()
}

fn work(shared: &RunState<'_>, index: usize, payloads: Payloads) -> Result<(), Error> {
    pin_thread(shared.setup.cores[index]).map_err(cannot("pin the generator"))?;
    let mut clients = ClientSet::new(shared, index, payloads)?;
    let result = clients.run();
    clients.publish_latencies();
    lock(&shared.threads[index]).sent = clients.sent();
    result?;
    clients.leave_groups()
}

impl<'a> ClientSet<'a> {
    fn new(shared: &'a RunState<'a>, index: usize, payloads: Payloads) -> Result<Self, Error> {
        let workload = shared.workload;
        let (place, threads) = (shared.places[index], shared.all_threads);
        let mine = |count| (place..count).step_by(threads);
        let mut poller = Poller::new()?;
        let senders = mine(workload.topics * workload.producers)
            .map(|number| LoadProducer::new(shared, &mut poller, number))
            .collect::<Result<_, _>>()?;
        // Counted from the other end, so that a lone producer and a lone consumer get a core each.
        let consumers = workload.readers() * workload.topics * workload.consumers;
        let readers = (threads - 1 - place..consumers)
            .step_by(threads)
            .map(|number| LoadConsumer::new(shared, &mut poller, number))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            shared,
            index,
            poller,
            payloads,
            senders,
            readers,
            next_reader: 0,
            counters: ThreadCounters::default(),
        })
    }

    fn run(&mut self) -> Result<(), Error> {
        let shared = self.shared;
        let (mut ticked, mut published) = (Instant::now(), 0);
        let mut now = ticked;
        loop {
            let (mut phase, mut starts_at) = (shared.phase(), None);
            let from_us = shared.controls.pace_from_us.load(SeqCst);
            match phase {
                RunPhase::Stop => return Ok(()),
                // All threads, on all machines, start together.
                RunPhase::Run if shared.micros(now) < from_us => {
                    (phase, starts_at) = (
                        RunPhase::Hold,
                        Some(shared.epoch + Duration::from_micros(from_us)),
                    );
                }
                _ => {}
            }
            self.counters.counted_from_us = shared.controls.measure_from_us.load(SeqCst);
            let wake_at = self.turn(phase)?;
            let wake_at = starts_at.map_or(wake_at, |at| at.min(wake_at));
            now = Instant::now();
            if now >= ticked + TICK {
                ticked = now;
                self.report_progress(phase)?;
                let interval = shared.micros(now) / PUBLISH_INTERVAL.as_micros() as u64;
                if std::mem::replace(&mut published, interval) != interval {
                    self.publish_latencies();
                }
            }
            self.poller.wait(wake_at.saturating_duration_since(now))?;
        }
    }

    /// Drives every client once, and returns when the next record is due.
    fn turn(&mut self, phase: RunPhase) -> Result<Instant, Error> {
        let Self {
            shared,
            poller,
            payloads,
            counters,
            ..
        } = self;
        let mut now = Instant::now();
        let mut wake_at = now + TICK;
        // Old records that were fetched before the start would be read in no time.
        let is_early = match phase {
            RunPhase::Connect => shared.workload.reads_old_records(),
            RunPhase::Fill | RunPhase::Hold => true,
            _ => false,
        };
        if !is_early || shared.consumes_in_groups() {
            let until = (shared.workload.rate.0 > 0).then(|| now + READ_TIME_SLICE);
            for _ in 0..self.readers.len() {
                self.next_reader = (self.next_reader + 1) % self.readers.len();
                let reader = &mut self.readers[self.next_reader];
                reader.turn(poller, payloads, counters, phase, &mut now, until)?;
                if until.is_some_and(|until| now >= until) {
                    wake_at = now;
                    break;
                }
            }
            shared.publish(counters);
        }
        for sender in &mut self.senders {
            let due = sender.turn(poller, payloads, counters, phase, &mut now)?;
            wake_at = due.map_or(wake_at, |due| due.min(wake_at));
        }
        shared.publish(counters);
        Ok(wake_at)
    }

    /// Tells the run's driver whether this thread has completed the phase.
    fn report_progress(&mut self, phase: RunPhase) -> Result<(), Error> {
        let mut assigned = None;
        let done = match phase {
            RunPhase::Connect => {
                assigned = self.readers.iter().map(LoadConsumer::assigned).sum();
                let mut ready = assigned.is_some();
                for sender in &mut self.senders {
                    ready &= sender.is_ready()?;
                }
                ready
            }
            RunPhase::Hold | RunPhase::Finish => self.senders.iter().all(LoadProducer::is_settled),
            RunPhase::Run if self.shared.workload.reads_old_records() => {
                self.readers.iter().all(LoadConsumer::has_read_old_records)
            }
            RunPhase::Fill | RunPhase::Run | RunPhase::Stop => false,
        };
        let mut status = lock(&self.shared.threads[self.index]);
        if done && phase == RunPhase::Finish && status.done != Some(phase) {
            status.sent = self.sent();
        }
        (status.cpu, status.done) = (thread_cpu_time(), done.then_some(phase));
        status.assigned = assigned.unwrap_or(0);
        status.obstacle = self
            .senders
            .iter()
            .find_map(LoadProducer::obstacle)
            .map(ToString::to_string);
        Ok(())
    }

    fn sent(&self) -> Vec<AckedRecords> {
        self.senders.iter().map(LoadProducer::sent).collect()
    }

    fn publish_latencies(&mut self) {
        self.shared.publish(&mut self.counters);
        lock(&self.shared.latencies).take_from(&mut self.counters.latencies);
    }

    /// A group can be deleted only once it is empty.
    fn leave_groups(&mut self) -> Result<(), Error> {
        let deadline = Instant::now() + Duration::from_secs(5);
        self.readers.iter_mut().for_each(LoadConsumer::leave);
        while !self.readers.is_empty() && Instant::now() < deadline {
            self.readers
                .retain_mut(|reader| reader.is_leaving(&mut self.poller));
            self.poller.wait(TICK)?;
        }
        Ok(())
    }
}
