//! The state that the generator's threads share with the run's driver.
//!
//! Counters are published once a turn and a checker is locked once a batch, never per record.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::counts::{Controls, Totals};
use crate::load::checker::Checker;
use crate::load::topics::RunTopics;
use crate::load::workload::Consume;
use crate::load::{RunSetup, Workload, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::load) enum RunPhase {
    /// Clients find their brokers and join their groups.
    Connect,
    /// The backlog is written at peak rate, and nothing is read.
    Fill,
    /// Nothing is written or read, so that the page cache can be emptied.
    Hold,
    /// The warm-up and the measurement.
    Run,
    /// Records that were already due are sent, and readers catch up.
    Finish,
    Stop,
}

/// Threads publish their latencies at the multiples of this since the epoch.
pub(in crate::load) const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);

/// In microseconds.
pub(in crate::load) struct Latencies {
    pub produce: Histogram<u64>,
    pub end_to_end: Histogram<u64>,
}

impl Default for Latencies {
    fn default() -> Self {
        const DAY_US: u64 = 24 * 3600 * 1_000_000;
        let new = || Histogram::new_with_max(DAY_US, 3).expect("the bounds are valid");
        Self {
            produce: new(),
            end_to_end: new(),
        }
    }
}

impl Latencies {
    /// Moves all that `other` holds into this.
    pub fn take_from(&mut self, other: &mut Self) {
        for (to, from) in [
            (&mut self.produce, &mut other.produce),
            (&mut self.end_to_end, &mut other.end_to_end),
        ] {
            to.add(&*from).expect("the bounds are the same");
            from.reset();
        }
    }
}

/// What one producer had acknowledged, by partition of its topic.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::load) struct AckedRecords {
    pub topic: usize,
    pub producer: usize,
    pub acked: Vec<u64>,
    /// The offset after the last record acknowledged, or 0 if the broker named none.
    pub ends: Vec<i64>,
}

/// What one thread has counted and not yet published.
#[derive(Default)]
pub(super) struct ThreadCounters {
    pub totals: Totals<u64>,
    /// Records that were due before this belong to the warm-up.
    pub counted_from_us: u64,
    pub latencies: Latencies,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::load) struct ThreadStatus {
    pub cpu: Duration,
    /// The partitions that its consumers hold.
    pub assigned: usize,
    /// Why one of its producers is retrying.
    pub obstacle: Option<String>,
    /// Filled in when its producers have finished.
    pub sent: Vec<AckedRecords>,
    /// The phase in which it has nothing left to do.
    pub done: Option<RunPhase>,
}

pub(in crate::load) struct RunState<'a> {
    pub workload: &'a Workload,
    pub setup: &'a RunSetup,
    pub topics: &'a RunTopics,
    /// Times in microseconds count from here, on every machine of the run.
    pub epoch: Instant,
    pub epoch_unix_ms: i64,
    phase: AtomicU8,
    pub controls: Controls<AtomicU64>,
    pub totals: Totals<AtomicU64>,
    pub latencies: Mutex<Latencies>,
    /// By reader, then by partition in the order of [`RunTopics::partitions`]. Shared, because a
    /// group may move a partition to another thread.
    pub checkers: Vec<Mutex<Checker>>,
    pub threads: Vec<Mutex<ThreadStatus>>,
    /// On a worker, the places of `threads` among those of all workers.
    pub places: Vec<usize>,
    pub all_threads: usize,
    /// On a coordinator, for each worker that has reported in full, how far its clock may have been off.
    pub clock_errors_us: Mutex<Vec<u64>>,
}

impl<'a> RunState<'a> {
    pub fn new(
        workload: &'a Workload,
        setup: &'a RunSetup,
        topics: &'a RunTopics,
        threads: usize,
    ) -> Self {
        let starts = (0..workload.readers()).flat_map(|_| &topics.start_offsets);
        let new_checker = match workload.is_queue() {
            true => Checker::for_queue,
            false => Checker::new,
        };
        Self {
            workload,
            setup,
            topics,
            epoch: Instant::now(),
            epoch_unix_ms: crate::runtime::now_ms(),
            phase: AtomicU8::new(RunPhase::Connect as u8),
            controls: Controls::before_start(),
            totals: Totals::default(),
            latencies: Mutex::default(),
            checkers: starts
                .map(|start| Mutex::new(new_checker(workload.producers, *start)))
                .collect(),
            threads: (0..threads).map(|_| Mutex::default()).collect(),
            places: (0..threads).collect(),
            all_threads: threads,
            clock_errors_us: Mutex::default(),
        }
    }

    pub fn all_have_done(&self, phase: RunPhase) -> bool {
        self.threads.iter().all(|it| lock(it).done == Some(phase))
    }

    /// The latencies that have been published since the last call, if any.
    pub fn take_latencies(&self) -> Option<Latencies> {
        let mut latencies = lock(&self.latencies);
        let is_empty = latencies.produce.is_empty() && latencies.end_to_end.is_empty();
        (!is_empty).then(|| std::mem::take(&mut *latencies))
    }

    pub fn phase(&self) -> RunPhase {
        use RunPhase::{Connect, Fill, Finish, Hold, Run, Stop};
        [Connect, Fill, Hold, Run, Finish, Stop][usize::from(self.phase.load(SeqCst))]
    }

    pub fn enter(&self, phase: RunPhase) {
        self.phase.store(phase as u8, SeqCst);
    }

    pub fn micros(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.epoch).as_micros() as u64
    }

    /// How many acknowledged records the average reader has yet to read.
    pub fn lag(&self) -> u64 {
        let consumed = (self.totals.consumed)
            .load(Relaxed)
            .checked_div(self.workload.readers() as u64);
        consumed.map_or(0, |consumed| {
            self.totals.acked.load(Relaxed).saturating_sub(consumed)
        })
    }

    pub(super) fn consumes_in_groups(&self) -> bool {
        self.workload.consume != Consume::Assign
    }

    pub(super) fn publish(&self, counters: &mut ThreadCounters) {
        self.totals.add(std::mem::take(&mut counters.totals));
    }
}
