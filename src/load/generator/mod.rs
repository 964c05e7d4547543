//! The threads that make the load: one per core, each driving its share of the clients.

mod reader;
mod sender;
mod shared;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use self::reader::Reader;
use self::sender::Sender;
pub(super) use self::sender::Sent;
use self::shared::Tally;
pub(super) use self::shared::{Latencies, Phase, Shared};
use super::payload::Payloads;
use super::{Error, cannot, lock};
use crate::client::engine::Poller;
use crate::runtime::{pin_thread, thread_cpu_time};

/// The longest that a thread goes without looking at the phase.
const TICK: Duration = Duration::from_millis(5);
/// At a fixed rate, readers give way after this long, or their work would count as the senders' latency.
const READING_TURN: Duration = Duration::from_micros(250);
const HAND_OVER_EVERY: Duration = Duration::from_millis(250);

struct Worker<'a> {
    shared: &'a Shared<'a>,
    index: usize,
    poller: Poller,
    payloads: Payloads,
    senders: Vec<Sender<'a>>,
    readers: Vec<Reader<'a>>,
    next_reader: usize,
    tally: Tally,
}

/// The body of thread `index`. It returns once the phase is [`Phase::Stop`].
pub(super) fn work(shared: &Shared<'_>, index: usize, payloads: Payloads) -> Result<(), Error> {
    pin_thread(shared.setup.cores[index]).map_err(cannot("pin the generator"))?;
    let mut worker = Worker::new(shared, index, payloads)?;
    let result = worker.run();
    worker.hand_over();
    worker.publish_sent();
    result?;
    worker.leave_groups()
}

impl<'a> Worker<'a> {
    fn new(shared: &'a Shared<'a>, index: usize, payloads: Payloads) -> Result<Self, Error> {
        let workload = shared.workload;
        let mine = |count| (index..count).step_by(shared.threads.len());
        let mut poller = Poller::new()?;
        let senders = mine(workload.topics * workload.producers)
            .map(|number| Sender::new(shared, &mut poller, number))
            .collect::<Result<_, _>>()?;
        // Counted from the other end, so that a lone producer and a lone consumer get a core each.
        let consumers = workload.readers() * workload.topics * workload.consumers;
        let readers = (shared.threads.len() - 1 - index..consumers)
            .step_by(shared.threads.len())
            .map(|number| Reader::new(shared, &mut poller, number))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            shared,
            index,
            poller,
            payloads,
            senders,
            readers,
            next_reader: 0,
            tally: Tally::default(),
        })
    }

    fn run(&mut self) -> Result<(), Error> {
        let status = &self.shared.threads[self.index];
        let (mut ticked, mut handed_over) = (Instant::now(), Instant::now());
        loop {
            let phase = self.shared.phase();
            if phase == Phase::Stop {
                return Ok(());
            }
            self.tally.counted_from_us = self.shared.measure_from_us.load(Relaxed);
            let wake_at = self.turn(phase)?;
            let now = Instant::now();
            if now >= ticked + TICK {
                ticked = now;
                status
                    .cpu_ns
                    .store(thread_cpu_time().as_nanos() as u64, Relaxed);
                self.report_progress(phase)?;
            }
            if now >= handed_over + HAND_OVER_EVERY {
                handed_over = now;
                self.hand_over();
            }
            self.poller.wait(wake_at.saturating_duration_since(now))?;
        }
    }

    /// Gives every client a turn, and returns when the next record is due.
    fn turn(&mut self, phase: Phase) -> Result<Instant, Error> {
        let Self {
            shared,
            poller,
            payloads,
            tally,
            ..
        } = self;
        let mut now = Instant::now();
        let mut wake_at = now + TICK;
        if !matches!(phase, Phase::Fill | Phase::Hold) || shared.consumes_in_groups() {
            let until = (shared.workload.rate > 0).then(|| now + READING_TURN);
            for _ in 0..self.readers.len() {
                self.next_reader = (self.next_reader + 1) % self.readers.len();
                let reader = &mut self.readers[self.next_reader];
                reader.turn(poller, payloads, tally, phase, &mut now, until)?;
                if until.is_some_and(|until| now >= until) {
                    wake_at = now;
                    break;
                }
            }
            shared.publish(tally);
        }
        for sender in &mut self.senders {
            let due = sender.turn(poller, payloads, tally, phase, &mut now)?;
            wake_at = due.map_or(wake_at, |due| due.min(wake_at));
        }
        shared.publish(tally);
        Ok(wake_at)
    }

    /// Tells the steering thread whether this one has done what the phase asks.
    fn report_progress(&mut self, phase: Phase) -> Result<(), Error> {
        let status = &self.shared.threads[self.index];
        let done = match phase {
            Phase::Connect => {
                let assigned: Option<usize> = self.readers.iter().map(Reader::assigned).sum();
                status.assigned.store(assigned.unwrap_or(0), SeqCst);
                let mut ready = assigned.is_some();
                for sender in &mut self.senders {
                    ready &= sender.is_ready()?;
                }
                ready
            }
            Phase::Hold | Phase::Finish => self.senders.iter().all(Sender::is_settled),
            Phase::Fill | Phase::Run | Phase::Stop => false,
        };
        if done && phase == Phase::Finish && !status.has_done(phase) {
            self.publish_sent();
        }
        status.set_done(done.then_some(phase));
        let mut obstacles = self.senders.iter().filter_map(Sender::obstacle);
        *lock(&status.obstacle) = obstacles.next().cloned();
        Ok(())
    }

    fn publish_sent(&self) {
        *lock(&self.shared.threads[self.index].sent) =
            self.senders.iter().map(Sender::sent).collect();
    }

    fn hand_over(&mut self) {
        self.shared.publish(&mut self.tally);
        lock(&self.shared.latencies).take_from(&mut self.tally.latencies);
    }

    /// A group can be deleted only once it is empty.
    fn leave_groups(&mut self) -> Result<(), Error> {
        let deadline = Instant::now() + Duration::from_secs(5);
        self.readers.iter_mut().for_each(Reader::leave);
        while !self.readers.is_empty() && Instant::now() < deadline {
            self.readers
                .retain_mut(|reader| reader.is_leaving(&mut self.poller));
            self.poller.wait(TICK)?;
        }
        Ok(())
    }
}
