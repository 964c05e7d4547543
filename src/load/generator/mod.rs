//! The threads that make the load: one per core, each driving its share of the clients.

mod reader;
mod sender;
mod shared;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use self::reader::LoadConsumer;
pub(super) use self::sender::AckedRecords;
use self::sender::LoadProducer;
use self::shared::ThreadCounters;
pub(super) use self::shared::{Latencies, RunPhase, RunState};
use super::payload::Payloads;
use super::{Error, cannot, lock};
use crate::client::engine::Poller;
use crate::runtime::{pin_thread, thread_cpu_time};

/// The longest that a thread runs without checking the phase.
const TICK: Duration = Duration::from_millis(5);
/// At a fixed rate, consumers yield after this long, or their work would count as produce latency.
const READ_TIME_SLICE: Duration = Duration::from_micros(250);
const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);

struct Worker<'a> {
    shared: &'a RunState<'a>,
    index: usize,
    poller: Poller,
    payloads: Payloads,
    senders: Vec<LoadProducer<'a>>,
    readers: Vec<LoadConsumer<'a>>,
    next_reader: usize,
    counters: ThreadCounters,
}

/// The body of thread `index`. It returns once the phase is [`RunPhase::Stop`].
pub(super) fn work(shared: &RunState<'_>, index: usize, payloads: Payloads) -> Result<(), Error> {
    pin_thread(shared.setup.cores[index]).map_err(cannot("pin the generator"))?;
    let mut worker = Worker::new(shared, index, payloads)?;
    let result = worker.run();
    worker.publish_latencies();
    worker.publish_sent();
    result?;
    worker.leave_groups()
}

impl<'a> Worker<'a> {
    fn new(shared: &'a RunState<'a>, index: usize, payloads: Payloads) -> Result<Self, Error> {
        let workload = shared.workload;
        let mine = |count| (index..count).step_by(shared.threads.len());
        let mut poller = Poller::new()?;
        let senders = mine(workload.topics * workload.producers)
            .map(|number| LoadProducer::new(shared, &mut poller, number))
            .collect::<Result<_, _>>()?;
        // Counted from the other end, so that a lone producer and a lone consumer get a core each.
        let consumers = workload.readers() * workload.topics * workload.consumers;
        let readers = (shared.threads.len() - 1 - index..consumers)
            .step_by(shared.threads.len())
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
        let status = &self.shared.threads[self.index];
        let (mut ticked, mut published) = (Instant::now(), Instant::now());
        loop {
            let phase = self.shared.phase();
            if phase == RunPhase::Stop {
                return Ok(());
            }
            self.counters.counted_from_us = self.shared.measure_from_us.load(Relaxed);
            let wake_at = self.turn(phase)?;
            let now = Instant::now();
            if now >= ticked + TICK {
                ticked = now;
                status
                    .cpu_ns
                    .store(thread_cpu_time().as_nanos() as u64, Relaxed);
                self.report_progress(phase)?;
            }
            if now >= published + PUBLISH_INTERVAL {
                published = now;
                self.publish_latencies();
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
        if !matches!(phase, RunPhase::Fill | RunPhase::Hold) || shared.consumes_in_groups() {
            let until = (shared.workload.rate > 0).then(|| now + READ_TIME_SLICE);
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
        let status = &self.shared.threads[self.index];
        let done = match phase {
            RunPhase::Connect => {
                let assigned: Option<usize> = self.readers.iter().map(LoadConsumer::assigned).sum();
                status.assigned.store(assigned.unwrap_or(0), SeqCst);
                let mut ready = assigned.is_some();
                for sender in &mut self.senders {
                    ready &= sender.is_ready()?;
                }
                ready
            }
            RunPhase::Hold | RunPhase::Finish => self.senders.iter().all(LoadProducer::is_settled),
            RunPhase::Fill | RunPhase::Run | RunPhase::Stop => false,
        };
        if done && phase == RunPhase::Finish && !status.has_done(phase) {
            self.publish_sent();
        }
        status.set_done(done.then_some(phase));
        let mut obstacles = self.senders.iter().filter_map(LoadProducer::obstacle);
        *lock(&status.obstacle) = obstacles.next().cloned();
        Ok(())
    }

    fn publish_sent(&self) {
        *lock(&self.shared.threads[self.index].sent) =
            self.senders.iter().map(LoadProducer::sent).collect();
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
