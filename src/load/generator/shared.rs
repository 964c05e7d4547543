//! The state that the generator's threads share with the run's driver.
//!
//! Counters are published once a turn and a checker is locked once a batch, never per record.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Instant;

use hdrhistogram::Histogram;

use super::AckedRecords;
use crate::client;
use crate::load::checker::Checker;
use crate::load::topics::RunTopics;
use crate::load::workload::Consume;
use crate::load::{RunSetup, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// What one thread has counted and not yet published.
#[derive(Default)]
pub(super) struct ThreadCounters {
    pub acked: u64,
    pub consumed: u64,
    /// Records that were due before this belong to the warm-up.
    pub counted_from_us: u64,
    pub latencies: Latencies,
}

#[derive(Default)]
pub(in crate::load) struct ThreadStatus {
    pub cpu_ns: AtomicU64,
    /// The partitions that its consumers hold.
    pub assigned: AtomicUsize,
    /// Why one of its producers is retrying.
    pub obstacle: Mutex<Option<client::Error>>,
    /// Filled in when its producers have finished.
    pub sent: Mutex<Vec<AckedRecords>>,
    done: AtomicU8,
}

impl ThreadStatus {
    pub(super) fn set_done(&self, phase: Option<RunPhase>) {
        self.done
            .store(phase.map_or(0, |phase| phase as u8 + 1), SeqCst);
    }

    pub fn has_done(&self, phase: RunPhase) -> bool {
        self.done.load(SeqCst) == phase as u8 + 1
    }
}

pub(in crate::load) struct RunState<'a> {
    pub workload: &'a Workload,
    pub setup: &'a RunSetup,
    pub topics: &'a RunTopics,
    /// Times in microseconds count from here.
    pub epoch: Instant,
    pub epoch_unix_ms: i64,
    phase: AtomicU8,
    /// The schedule of a fixed rate runs between these two.
    pub pace_from_us: AtomicU64,
    pub pace_until_us: AtomicU64,
    pub measure_from_us: AtomicU64,
    /// Producers stop when `queued` reaches this.
    pub max_records: AtomicU64,
    pub queued: AtomicU64,
    pub acked: AtomicU64,
    /// Summed over readers.
    pub consumed: AtomicU64,
    /// Batches that failed their CRC or could not be parsed.
    pub unreadable: AtomicU64,
    pub latencies: Mutex<Latencies>,
    /// By reader, then by partition in the order of [`RunTopics::partitions`]. Shared, because a
    /// group may move a partition to another thread.
    pub checkers: Vec<Mutex<Checker>>,
    pub threads: Vec<ThreadStatus>,
}

impl<'a> RunState<'a> {
    pub fn new(workload: &'a Workload, setup: &'a RunSetup, topics: &'a RunTopics) -> Self {
        let starts = (0..workload.readers()).flat_map(|_| &topics.start_offsets);
        Self {
            workload,
            setup,
            topics,
            epoch: Instant::now(),
            epoch_unix_ms: crate::runtime::now_ms(),
            phase: AtomicU8::new(RunPhase::Connect as u8),
            pace_from_us: u64::MAX.into(),
            pace_until_us: u64::MAX.into(),
            measure_from_us: u64::MAX.into(),
            max_records: 0.into(),
            queued: 0.into(),
            acked: 0.into(),
            consumed: 0.into(),
            unreadable: 0.into(),
            latencies: Mutex::default(),
            checkers: starts
                .map(|start| Mutex::new(Checker::new(workload.producers, *start)))
                .collect(),
            threads: setup
                .cores
                .iter()
                .map(|_| ThreadStatus::default())
                .collect(),
        }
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
        let consumed = self
            .consumed
            .load(Relaxed)
            .checked_div(self.workload.readers() as u64);
        consumed.map_or(0, |consumed| {
            self.acked.load(Relaxed).saturating_sub(consumed)
        })
    }

    pub(super) fn consumes_in_groups(&self) -> bool {
        self.workload.consume == Consume::Group
    }

    pub(super) fn publish(&self, counters: &mut ThreadCounters) {
        for (total, count) in [
            (&self.acked, &mut counters.acked),
            (&self.consumed, &mut counters.consumed),
        ] {
            if *count > 0 {
                total.fetch_add(std::mem::take(count), Relaxed);
            }
        }
    }
}
