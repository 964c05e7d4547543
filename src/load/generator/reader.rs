//! One consumer of a run. It checks every record that it reads, and measures its latency.

use std::time::Instant;

use super::shared::{RunPhase, RunState, ThreadCounters};
use crate::client::engine::{ConsumerEngine, GroupEngine, Poller, ShareEngine};
use crate::client::{
    self, ConsumerConfig, ErrorKind, GroupConfig, IsolationLevel, OffsetReset, Position, Record,
    ShareConfig, TopicPartition,
};
use crate::load::payload::Payloads;
use crate::load::stamp::Stamp;
use crate::load::{Error, lock};

enum ConsumerKind {
    Assigned {
        engine: Box<ConsumerEngine>,
        partitions: usize,
    },
    Group(Box<GroupEngine>),
    Share(Box<ShareEngine>),
}

impl ConsumerKind {
    fn drive(&mut self, poller: &mut Poller, now: Instant) {
        match self {
            Self::Assigned { engine, .. } => engine.drive(poller, now),
            Self::Group(engine) => engine.drive(poller, now),
            Self::Share(engine) => engine.drive(poller, now),
        }
    }

    /// `None` for a share group's worker, which has no positions.
    fn engine(&self) -> Option<&ConsumerEngine> {
        match self {
            Self::Assigned { engine, .. } => Some(engine),
            Self::Group(engine) => Some(engine.consumer()),
            Self::Share(_) => None,
        }
    }

    fn read_batch(
        &mut self,
        now: Instant,
        visit: impl FnMut(Record<'_>),
    ) -> Result<bool, client::Error> {
        match self {
            Self::Assigned { engine, .. } => engine.read_batch(visit),
            Self::Group(engine) => engine.read_batch(visit),
            Self::Share(engine) => engine.read_batch(now, visit),
        }
    }
}

pub(super) struct LoadConsumer<'a> {
    shared: &'a RunState<'a>,
    source: ConsumerKind,
    /// The index of its topic's partition 0 among the run's partitions, and among the checkers.
    first_partition_index: usize,
    first_checker: usize,
}

impl<'a> LoadConsumer<'a> {
    /// `number` counts the consumers of all topics and readers.
    pub fn new(
        shared: &'a RunState<'a>,
        poller: &mut Poller,
        number: usize,
    ) -> Result<Self, Error> {
        let workload = shared.workload;
        let (subscription, member) = (number / workload.consumers, number % workload.consumers);
        let topic = subscription % workload.topics;
        let (name, first_partition_index) = (
            shared.topics.names[topic].as_str(),
            topic * workload.partitions,
        );
        let mut config = ConsumerConfig::new(shared.setup.connection.clone());
        config.partition_max_bytes = workload.fetch_size.0 as usize;
        config.fetch_max_bytes = config.fetch_max_bytes.max(config.partition_max_bytes);
        config.reset = OffsetReset::Fail;
        if workload.has_transactions() {
            config.isolation_level = IsolationLevel::ReadCommitted;
        }
        let source = if workload.is_queue() {
            let mut share =
                ShareConfig::new(config.connection, &shared.topics.groups[subscription]);
            (share.max_records, share.acquire_mode) =
                (workload.max_records, workload.acquire_mode.0);
            share.fetch_max_bytes = config.partition_max_bytes;
            ConsumerKind::Share(Box::new(ShareEngine::new(poller, share, name)?))
        } else if shared.consumes_in_groups() {
            let mut group = GroupConfig::new(
                shared.setup.connection.clone(),
                &shared.topics.groups[subscription],
            );
            (group.consumer, group.protocol) = (config, workload.group_protocol.0);
            // Writing a backlog may keep a member from reading for any length of time.
            group.max_poll_interval = group
                .max_poll_interval
                .max(std::time::Duration::from_secs(24 * 3600));
            ConsumerKind::Group(Box::new(GroupEngine::new(poller, group, &[name])?))
        } else {
            let mut engine = Box::new(ConsumerEngine::new(poller, config)?);
            let mine = (member..workload.partitions).step_by(workload.consumers);
            let partitions = mine.len();
            for partition in mine {
                let start = shared.topics.start_offsets[first_partition_index + partition];
                engine.assign(name, partition as i32, Position::Offset(start));
            }
            ConsumerKind::Assigned { engine, partitions }
        };
        Ok(Self {
            shared,
            source,
            first_partition_index,
            first_checker: subscription * workload.partitions,
        })
    }

    /// How many partitions it holds, or `None` while its group is rebalancing.
    pub fn assigned(&self) -> Option<usize> {
        let workload = self.shared.workload;
        match &self.source {
            ConsumerKind::Assigned { partitions, .. } => Some(*partitions),
            // Under KIP-848 a member is stable before the others have given it its share.
            ConsumerKind::Group(engine) => (engine.generation())
                .map(|_| engine.consumer().assignment().len())
                .filter(|count| *count >= workload.partitions / workload.consumers),
            ConsumerKind::Share(engine) => Some(engine.assigned_count()).filter(|count| *count > 0),
        }
    }

    /// Whether it has got to where its partitions ended before the run.
    pub fn has_read_old_records(&self) -> bool {
        let (Some(engine), ends) = (self.source.engine(), &self.shared.topics.end_offsets) else {
            return false;
        };
        let has_ended = |it: &TopicPartition| {
            let end = ends.get(self.first_partition_index + it.partition as usize);
            engine.position(&it.topic, it.partition) >= end.copied()
        };
        self.assigned().is_some() && engine.assignment().iter().all(has_ended)
    }

    /// Reads what has arrived, until `until`. Updates `now` after any real work.
    pub fn turn(
        &mut self,
        poller: &mut Poller,
        payloads: &Payloads,
        counters: &mut ThreadCounters,
        phase: RunPhase,
        now: &mut Instant,
        until: Option<Instant>,
    ) -> Result<(), Error> {
        let reads = !matches!(phase, RunPhase::Connect | RunPhase::Fill | RunPhase::Hold);
        self.source.drive(poller, *now);
        self.attend_to_share_group(reads)?;
        if !reads {
            return Ok(());
        }
        let mut arrived_us = None;
        while self.read_batch(payloads, counters, *now, &mut arrived_us)? {
            *now = Instant::now();
            if until.is_some_and(|until| *now >= until) {
                break;
            }
        }
        self.source.drive(poller, *now);
        if until.is_some() {
            *now = Instant::now();
        }
        Ok(())
    }

    /// Tells the checkers which acknowledgements were answered. That comes before the records of the
    /// same response are read. The records of one that failed come again, and are counted then.
    fn attend_to_share_group(&mut self, reads: bool) -> Result<(), Error> {
        let ConsumerKind::Share(engine) = &mut self.source else {
            return Ok(());
        };
        // Records that were acquired before the reading starts would outlast their locks.
        engine.set_fetching(reads);
        while let Some(outcome) = engine.take_outcome() {
            let partition = outcome.partition() as usize;
            if outcome.result.is_ok() && partition < self.shared.workload.partitions {
                lock(&self.shared.checkers[self.first_checker + partition])
                    .on_acknowledged(outcome.offsets());
            }
        }
        (engine.take_error()).map_or(Ok(()), |error| {
            Err(Error(format!("a read failed: {error}")))
        })
    }

    /// `arrived_us` is read from the clock at the first record, and serves the rest of the turn.
    fn read_batch(
        &mut self,
        payloads: &Payloads,
        counters: &mut ThreadCounters,
        now: Instant,
        arrived_us: &mut Option<u64>,
    ) -> Result<bool, Error> {
        let shared = self.shared;
        let may_repeat = shared.consumes_in_groups();
        let mut checker = None;
        let (mut consumed, mut foreign_bytes) = (0, 0);
        // Adjacent records mostly have the same due time, and go into the histogram as one run.
        let (mut run_due_us, mut run_length) = (0, 0);
        let mut end_run = |due_us: u64, length: u64| {
            if length > 0 {
                let now_us = *arrived_us.get_or_insert_with(|| shared.micros(Instant::now()));
                if due_us >= counters.counted_from_us {
                    counters
                        .latencies
                        .end_to_end
                        .saturating_record_n(now_us.saturating_sub(due_us), length);
                }
            }
        };
        let result = self.source.read_batch(now, |record| {
            let partition = record.partition() as usize;
            if partition >= shared.workload.partitions {
                return;
            }
            let checker = checker
                .get_or_insert_with(|| lock(&shared.checkers[self.first_checker + partition]));
            if !checker.admit(record.offset(), may_repeat) {
                return;
            }
            let check = payloads.read(
                self.first_partition_index + partition,
                record.key(),
                record.value(),
            );
            // If this was a record of ours, it is found to be lost. A foreign one's hash may match by chance.
            let is_ours = |stamp: Stamp| stamp.producer < shared.workload.producers;
            if shared.topics.may_have_other_writers && !check.stamp().is_some_and(is_ours) {
                checker.progress.foreign += 1;
                consumed += u64::from(shared.workload.only_reads());
                foreign_bytes += record.value().map_or(0, <[u8]>::len) as u64;
                return;
            }
            consumed += 1;
            if let Some(due_us) = checker.observe(check) {
                if due_us != run_due_us {
                    end_run(run_due_us, run_length);
                    (run_due_us, run_length) = (due_us, 0);
                }
                run_length += 1;
            }
        });
        end_run(run_due_us, run_length);
        counters.totals.consumed += consumed;
        counters.totals.foreign_bytes += foreign_bytes;
        result.map_err(|error| {
            counters.totals.unreadable += u64::from(error.kind() == ErrorKind::Corrupt);
            Error(format!("a read failed: {error}"))
        })
    }

    pub fn leave(&mut self) {
        match &mut self.source {
            ConsumerKind::Assigned { .. } => {}
            ConsumerKind::Group(engine) => engine.leave(),
            ConsumerKind::Share(engine) => engine.leave(),
        }
    }

    pub fn is_leaving(&mut self, poller: &mut Poller) -> bool {
        self.source.drive(poller, Instant::now());
        match &self.source {
            ConsumerKind::Assigned { .. } => false,
            ConsumerKind::Group(engine) => !engine.has_left(),
            ConsumerKind::Share(engine) => !engine.has_left(),
        }
    }
}
