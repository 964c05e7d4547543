//! One producer of a run: when its records are due, where they go, and which were acknowledged.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::acks::AckedBatch;
use super::keys::KeySequence;
use super::schedule::Schedule;
use super::shared::{AckedRecords, RunPhase, RunState, ThreadCounters};
use super::transactions::TransactionCycle;
use crate::client::engine::{Poller, ProducerEngine, SendError, TopicKey};
use crate::client::{self, ProducerConfig, ProducerRecord, TransactionalConfig, partition_for_key};
use crate::load::payload::{self, Payloads};
use crate::load::stamp::{ABORTED_SEQUENCE, Stamp};
use crate::load::{Error, Workload};

/// Takes the place of the due time for a record that is to be aborted.
const ABORTED_TAG: u64 = u64::MAX;
const MAX_QUEUED_WINDOWS: usize = 64;

pub(super) struct LoadProducer<'a> {
    shared: &'a RunState<'a>,
    engine: ProducerEngine,
    topic: TopicKey,
    sent: AckedRecords,
    /// The next sequence number, by partition.
    sequences: Vec<u64>,
    schedule: Option<Schedule>,
    scheduled: u64,
    /// Whether some records are due and not yet queued.
    has_due_records: bool,
    keys: Option<KeySequence>,
    transactions: Option<TransactionCycle>,
    /// Records without a key stay on a partition until its batch is full or has lingered.
    partition: usize,
    sticky_us: Range<u64>,
    sticky_records: usize,
    batch_records: usize,
    /// At peak rate: how many records are queued in one go, and how many may be unacknowledged.
    burst: usize,
    window: usize,
}

fn producer_config(shared: &RunState<'_>, window: usize) -> ProducerConfig {
    let workload = shared.workload;
    let mut config = ProducerConfig::new(shared.setup.connection.clone());
    config.acks = workload.acks.0;
    config.idempotent = workload.is_idempotent();
    config.compression = workload.codec.0;
    config.linger = workload.linger.0;
    config.batch_records = workload.batch_records();
    config.request_bytes = workload.request_size.0 as usize;
    config.max_in_flight = workload.in_flight;
    config.buffer_bytes +=
        2 * (window * workload.stored_record_bytes() + workload.largest_record_bytes());
    config.delivery_timeout = shared.setup.connection.request_timeout + config.linger;
    config.create_topics = false;
    if workload.is_unbatched() {
        config.request_batches = 1;
    } else {
        config.batch_bytes = (workload.batch_size.0 as usize).max(1024);
    }
    config
}

fn burst_and_window(workload: &Workload) -> (usize, usize) {
    if workload.is_unbatched() {
        return (workload.in_flight, workload.in_flight);
    }
    // One request more than may be in flight, so that the next is ready when a reply comes.
    (
        workload.request_records(),
        (workload.in_flight + 1) * workload.request_records(),
    )
}

impl<'a> LoadProducer<'a> {
    /// `number` counts the producers of all topics.
    pub fn new(
        shared: &'a RunState<'a>,
        poller: &mut Poller,
        number: usize,
    ) -> Result<Self, Error> {
        let workload = shared.workload;
        let (topic, producer) = (number / workload.producers, number % workload.producers);
        let (burst, window) = burst_and_window(workload);
        let config = producer_config(shared, window);
        let mut engine = if workload.has_transactions() {
            let id = format!("{}-{number}", shared.topics.run_name());
            let mut transactional = TransactionalConfig::new("", id);
            transactional.producer = config;
            ProducerEngine::transactional(poller, transactional)?
        } else {
            ProducerEngine::new(poller, config)?
        };
        let partitions = workload.partitions;
        Ok(Self {
            shared,
            topic: engine.topic(&shared.topics.names[topic]),
            engine,
            sent: AckedRecords {
                topic,
                producer,
                acked: vec![0; partitions],
                ends: vec![0; partitions],
            },
            sequences: vec![0; partitions],
            schedule: Schedule::new(workload, number),
            scheduled: 0,
            has_due_records: false,
            keys: KeySequence::new(workload),
            transactions: TransactionCycle::new(workload),
            partition: producer % partitions,
            sticky_us: 0..0,
            sticky_records: 0,
            // Atomicity shows only in a transaction that spans partitions.
            batch_records: match workload.transaction_records.0 as usize {
                0 => workload.batch_records(),
                records => workload.batch_records().min(records.div_ceil(partitions)),
            },
            burst,
            window,
        })
    }

    pub fn is_ready(&mut self) -> Result<bool, Error> {
        Ok(self.engine.partition_count(self.topic)?.is_some() && self.is_settled())
    }

    pub fn is_settled(&self) -> bool {
        !self.has_due_records
            && self.engine.unacknowledged() == 0
            && self
                .transactions
                .as_ref()
                .is_none_or(TransactionCycle::is_idle)
    }

    pub fn obstacle(&self) -> Option<&client::Error> {
        self.engine.last_error()
    }

    pub fn sent(&self) -> AckedRecords {
        self.sent.clone()
    }

    /// Processes responses and sends what is due. Returns when the next record is due, unless that
    /// depends on a response. Updates `now` after any real work.
    pub fn turn(
        &mut self,
        poller: &mut Poller,
        payloads: &mut Payloads,
        counters: &mut ThreadCounters,
        phase: RunPhase,
        now: &mut Instant,
    ) -> Result<Option<Instant>, Error> {
        self.engine.drive(poller, *now);
        self.take_acks(counters, now)?;
        let before = self.engine.unacknowledged();
        let wake_at = match (phase, self.schedule) {
            (RunPhase::Run | RunPhase::Finish, Some(schedule)) => {
                self.send_due(schedule, payloads, *now)?
            }
            (RunPhase::Run | RunPhase::Fill, _) => self.send_burst(payloads, phase, *now)?,
            _ => None,
        };
        let is_stopping = matches!(phase, RunPhase::Hold | RunPhase::Finish);
        if is_stopping {
            self.engine.flush();
        }
        let queued = (self.engine.unacknowledged() - before) as u64;
        if queued > 0 {
            self.shared.totals.queued.fetch_add(queued, Relaxed);
        }
        let has_more = self.transactions.is_some()
            && self.continue_transaction(payloads, queued, is_stopping, *now)?;
        if queued > 0 || has_more {
            self.engine.drive(poller, *now);
            *now = Instant::now();
            // With acks=0 no reply will come to end the wait.
            if self.take_acks(counters, now)? {
                return Ok(Some(*now));
            }
        }
        Ok(wake_at)
    }

    /// Fills a transaction that is to be aborted, and ends any that is complete. Returns whether that
    /// left the engine something to do.
    fn continue_transaction(
        &mut self,
        payloads: &mut Payloads,
        queued: u64,
        is_stopping: bool,
        now: Instant,
    ) -> Result<bool, Error> {
        let room = self.transactions.as_ref().map_or(0, |it| it.room(false));
        let (mut aborted, now_us) = (0, self.shared.micros(now));
        while aborted < room && self.send(payloads, ABORTED_TAG, now_us, now)? {
            aborted += 1;
        }
        let are_last = self.run_allowance() == 0 || is_stopping && !self.has_due_records;
        let ending = (self.transactions.as_mut()).and_then(|it| it.add(queued + aborted, are_last));
        ending.inspect(|commits| self.engine.end_transaction(*commits));
        Ok(aborted > 0 || ending.is_some())
    }

    /// Counts the acknowledgements that have arrived, and returns whether there were any.
    fn take_acks(
        &mut self,
        counters: &mut ThreadCounters,
        now: &mut Instant,
    ) -> Result<bool, Error> {
        let (shared, mut now_us, mut failure) = (self.shared, None, None);
        let mut read_clock = || {
            *now_us.get_or_insert_with(|| {
                *now = Instant::now();
                shared.micros(*now)
            })
        };
        self.engine.take_acks(|ack| {
            let base_offset = match ack.result {
                Ok(base_offset) if failure.is_none() => base_offset,
                // The checker needs a contiguous prefix, so acknowledgements after a failure do not
                // count.
                Ok(_) => return,
                Err(error) => return failure = failure.take().or(Some(error)),
            };
            let (partition, now_us) = (ack.partition as usize, read_clock());
            match &mut self.transactions {
                None => self.sent.count(
                    &AckedBatch {
                        partition,
                        base_offset,
                        due_us: ack.tags,
                    },
                    now_us,
                    counters,
                ),
                Some(_) if ack.tags[0] == ABORTED_TAG => {}
                Some(cycle) => cycle.uncommitted.push(AckedBatch {
                    partition,
                    base_offset,
                    due_us: ack.tags.to_vec(),
                }),
            }
        });
        if let Some(error) = failure {
            return Err(Error(format!("a write failed: {error}")));
        }
        if let Some(cycle) = &mut self.transactions
            && let Some(outcome) = self.engine.take_transaction_outcome()
        {
            outcome.map_err(|error| Error(format!("a transaction failed: {error}")))?;
            let now_us = read_clock();
            (cycle.uncommitted.drain(..))
                .for_each(|batch| self.sent.count(&batch, now_us, counters));
            cycle.begin();
        }
        Ok(now_us.is_some())
    }

    /// How many more records the run may write.
    fn run_allowance(&self) -> u64 {
        let max_records = self.shared.controls.max_records.load(Relaxed);
        max_records.saturating_sub(self.shared.totals.queued.load(Relaxed))
    }

    /// How many records may be queued now.
    fn allowance(&self) -> u64 {
        let room = self
            .transactions
            .as_ref()
            .map_or(u64::MAX, |it| it.room(true));
        self.run_allowance().min(room)
    }

    /// The closed loop: as much as the window allows, each record due when it is queued.
    fn send_burst(
        &mut self,
        payloads: &mut Payloads,
        phase: RunPhase,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let workload = self.shared.workload;
        let room = self.window.saturating_sub(self.engine.unacknowledged());
        // Whole batches only, or lingering would cut them short.
        let unit = if self.keys.is_some() || self.transactions.is_some() {
            1
        } else {
            self.batch_records
        };
        if room < unit {
            return Ok(None);
        }
        if phase == RunPhase::Run
            && workload.backlog.0 == 0
            // The readers cannot pass an open transaction.
            && self.transactions.as_ref().is_none_or(TransactionCycle::is_idle)
            && self.shared.lag() > workload.records_in(workload.max_lag)
        {
            // The readers may be on another thread, which does not wake this one.
            return Ok(Some(now + Duration::from_millis(1)));
        }
        let count = ((room.min(self.burst) / unit * unit) as u64).min(self.allowance()) as usize;
        let now_us = self.shared.micros(now);
        let mut left = count;
        while left > 0 {
            left -= match self.send_from_template(payloads, left, now_us, now) {
                Some(Ok(())) => self.batch_records,
                Some(Err(SendError::Failed(error))) => return Err(error.into()),
                None if self.send(payloads, now_us, now_us, now)? => 1,
                Some(Err(SendError::Busy)) | None => return Ok(None),
            };
        }
        Ok((count > 0 && room - count >= unit).then_some(now))
    }

    /// The open loop: a record keeps the time that it was due, however late it is queued.
    fn send_due(
        &mut self,
        schedule: Schedule,
        payloads: &mut Payloads,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let shared = self.shared;
        let (from_us, until_us) = (
            shared.controls.pace_from_us.load(Relaxed),
            shared.controls.pace_until_us.load(Relaxed),
        );
        let (now_us, allowance) = (shared.micros(now), self.allowance());
        for _ in 0..allowance.min(self.burst as u64) {
            let due_us = from_us.saturating_add(schedule.due_us(self.scheduled));
            self.has_due_records = due_us < until_us;
            if !self.has_due_records {
                return Ok(None);
            }
            if due_us > now_us {
                return Ok(Some(shared.epoch + Duration::from_micros(due_us)));
            }
            // The client's buffer holds so many single records that they would time out in it.
            let is_backed_up = shared.workload.is_unbatched()
                && self.engine.unacknowledged() >= MAX_QUEUED_WINDOWS * self.window;
            if is_backed_up || !self.send(payloads, due_us, now_us, now)? {
                return Ok(None);
            }
            self.scheduled += 1;
        }
        self.has_due_records = allowance > 0;
        Ok(self.has_due_records.then_some(now))
    }

    /// Queues a full batch for the next partition. `None` if that takes single records.
    fn send_from_template(
        &mut self,
        payloads: &Payloads,
        most_records: usize,
        now_us: u64,
        now: Instant,
    ) -> Option<Result<(), SendError>> {
        let (shared, records) = (self.shared, self.batch_records);
        let partition = (self.partition + 1) % shared.workload.partitions;
        let (first, is_between_batches) = (self.sequences[partition], self.sticky_us.is_empty());
        let template = payloads.template_at(first);
        let template = template.filter(|_| most_records >= records && is_between_batches)?;
        let partition_index = self.sent.topic * shared.workload.partitions + partition;
        let stamp_of = |index: usize| {
            let stamp = Stamp {
                producer: self.sent.producer,
                sequence: first + index as u64,
                due_us: now_us,
            };
            payloads.encode_stamp(stamp, partition_index, None)
        };
        let timestamp_ms = shared.epoch_unix_ms + (now_us / 1000) as i64;
        let build = |buffer| template.stamp(buffer, timestamp_ms, stamp_of);
        let (target, size) = (
            (self.topic, partition as i32),
            (records, template.plain_bytes),
        );
        let queued = self.engine.send_batch(target, size, now_us, now, build);
        if queued.is_ok() {
            (self.partition, self.sequences[partition]) = (partition, first + records as u64);
        }
        Some(queued)
    }

    /// Queues one record. False if the client has no room for it yet.
    #[inline]
    fn send(
        &mut self,
        payloads: &mut Payloads,
        due_us: u64,
        now_us: u64,
        now: Instant,
    ) -> Result<bool, Error> {
        let workload = self.shared.workload;
        let key = self.keys.as_ref().map(|keys| payload::key(keys.current));
        if let Some(key) = &key {
            self.partition = partition_for_key(key, workload.partitions as i32) as usize;
        } else if !self.sticky_us.contains(&now_us) {
            self.partition = (self.partition + 1) % workload.partitions;
            self.sticky_us = now_us..now_us + (workload.linger.0.as_micros() as u64).max(1);
            self.sticky_records = 0;
        }
        let (partition, is_aborted) = (self.partition, due_us == ABORTED_TAG);
        let stamp = Stamp {
            producer: self.sent.producer,
            sequence: if is_aborted {
                ABORTED_SEQUENCE
            } else {
                self.sequences[partition]
            },
            due_us,
        };
        let value = payloads.value(
            stamp,
            self.sent.topic * workload.partitions + partition,
            key,
        );
        let record = ProducerRecord::new()
            .value(value)
            .partition(partition as i32)
            .timestamp_ms(self.shared.epoch_unix_ms + (now_us / 1000) as i64);
        let record = key.as_ref().map_or(record, |key| record.key(key));
        match self.engine.send(self.topic, &record, due_us, now) {
            Ok(_) => self.sticky_records += 1,
            Err(SendError::Busy) => return Ok(false),
            Err(SendError::Failed(error)) => return Err(error.into()),
        }
        if self.sticky_records >= self.batch_records {
            self.sticky_us = 0..0;
        }
        self.sequences[partition] += u64::from(!is_aborted);
        self.keys.iter_mut().for_each(KeySequence::advance);
        Ok(true)
    }
}
