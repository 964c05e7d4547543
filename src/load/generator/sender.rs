//! One producer of a run: when its records are due, where they go, and which were acknowledged.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::shared::{RunPhase, RunState, ThreadCounters};
use crate::client::engine::{Poller, ProducerEngine, SendError, TopicKey};
use crate::client::{self, Acks, ProducerConfig, ProducerRecord, partition_for_key};
use crate::load::payload::{self, Payloads};
use crate::load::stamp::Stamp;
use crate::load::{Error, Workload};

/// What one producer had acknowledged, by partition of its topic.
#[derive(Clone)]
pub(in crate::load) struct AckedRecords {
    pub topic: usize,
    pub producer: usize,
    pub acked: Vec<u64>,
    /// The offset after the last record acknowledged, or 0 if the broker named none.
    pub ends: Vec<i64>,
}

/// At a higher rate than one record in this time, records are due together at its multiples. The
/// generator could otherwise never sleep, and its own queueing would hide the broker's latency.
const TICK_US: u64 = 200;

/// The schedule of a fixed rate. Producers are interleaved in it, so their records are evenly
/// spaced.
#[derive(Clone, Copy)]
struct Schedule {
    rate: u64,
    producers: u64,
    turn: u64,
}

impl Schedule {
    /// When this producer's record `index` is due, in microseconds from the start.
    fn due_us(self, index: u64) -> u64 {
        let number = u128::from(index * self.producers + self.turn);
        let due_us = (number * 1_000_000 / u128::from(self.rate)) as u64;
        match self.rate > 1_000_000 / TICK_US {
            true => due_us - due_us % TICK_US,
            false => due_us,
        }
    }
}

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
    next_key: u32,
    /// Records without a key stay on a partition until its batch is full or has lingered.
    partition: usize,
    sticky_us: Range<u64>,
    batch_records: usize,
    /// At peak rate: how many records are queued in one go, and how many may be unacknowledged.
    burst: usize,
    window: usize,
}

fn producer_config(shared: &RunState<'_>, window: usize) -> ProducerConfig {
    let workload = shared.workload;
    let mut config = ProducerConfig::new(shared.setup.connection.clone());
    config.acks = workload.acks.0;
    config.idempotent = config.acks == Acks::All && workload.in_flight <= 5;
    config.compression = workload.codec.0;
    config.linger = workload.linger.0;
    config.batch_records = workload.batch_records();
    config.request_bytes = workload.request_size.0 as usize;
    config.max_in_flight = workload.in_flight;
    config.buffer_bytes += 2 * window * workload.stored_record_bytes();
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
        let mut engine = ProducerEngine::new(poller, producer_config(shared, window))?;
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
            schedule: (workload.rate > 0).then_some(Schedule {
                rate: workload.rate,
                producers: (workload.topics * workload.producers) as u64,
                turn: number as u64,
            }),
            scheduled: 0,
            has_due_records: false,
            next_key: fastrand::u32(..workload.keys.max(1)),
            partition: producer % partitions,
            sticky_us: 0..0,
            batch_records: workload.batch_records(),
            burst,
            window,
        })
    }

    pub fn is_ready(&mut self) -> Result<bool, Error> {
        Ok(self.engine.partition_count(self.topic)?.is_some())
    }

    pub fn is_settled(&self) -> bool {
        !self.has_due_records && self.engine.unacknowledged() == 0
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
        if matches!(phase, RunPhase::Hold | RunPhase::Finish) {
            self.engine.flush();
        }
        let queued = self.engine.unacknowledged() - before;
        if queued > 0 {
            self.shared.queued.fetch_add(queued as u64, Relaxed);
            self.engine.drive(poller, *now);
            *now = Instant::now();
            // With acks=0 no reply will come to end the wait.
            if self.take_acks(counters, now)? {
                return Ok(Some(*now));
            }
        }
        Ok(wake_at)
    }

    /// Counts the acknowledgements that have arrived, and returns whether there were any.
    fn take_acks(
        &mut self,
        counters: &mut ThreadCounters,
        now: &mut Instant,
    ) -> Result<bool, Error> {
        let (mut now_us, mut failure) = (None, None);
        self.engine.take_acks(|ack| {
            let base_offset = match ack.result {
                Ok(base_offset) if failure.is_none() => base_offset,
                // The checker needs a contiguous prefix, so acknowledgements after a failure do not
                // count.
                Ok(_) => return,
                Err(error) => return failure = failure.take().or(Some(error)),
            };
            let now_us = *now_us.get_or_insert_with(|| {
                *now = Instant::now();
                self.shared.micros(*now)
            });
            let (partition, count) = (ack.partition as usize, ack.tags.len());
            self.sent.acked[partition] += count as u64;
            if let Some(base_offset) = base_offset {
                let end = &mut self.sent.ends[partition];
                *end = base_offset.saturating_add(count as i64).max(*end);
            }
            counters.acked += count as u64;
            for run in ack
                .tags
                .chunk_by(|a, b| a == b)
                .filter(|run| run[0] >= counters.counted_from_us)
            {
                counters
                    .latencies
                    .produce
                    .saturating_record_n(now_us.saturating_sub(run[0]), run.len() as u64);
            }
        });
        failure.map_or(Ok(now_us.is_some()), |error| {
            Err(Error(format!("a write failed: {error}")))
        })
    }

    /// How many more records the run may write.
    fn allowance(&self) -> u64 {
        self.shared
            .max_records
            .load(Relaxed)
            .saturating_sub(self.shared.queued.load(Relaxed))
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
        let unit = if workload.keys > 0 {
            1
        } else {
            self.batch_records
        };
        if room < unit {
            return Ok(None);
        }
        if phase == RunPhase::Run
            && workload.backlog.0 == 0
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
            shared.pace_from_us.load(Relaxed),
            shared.pace_until_us.load(Relaxed),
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
            if !self.send(payloads, due_us, now_us, now)? {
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
        let key = (workload.keys > 0).then(|| payload::key(self.next_key));
        if let Some(key) = &key {
            self.partition = partition_for_key(key, workload.partitions as i32) as usize;
        } else if !self.sticky_us.contains(&now_us) {
            self.partition = (self.partition + 1) % workload.partitions;
            self.sticky_us = now_us..now_us + (workload.linger.0.as_micros() as u64).max(1);
        }
        let partition = self.partition;
        let stamp = Stamp {
            producer: self.sent.producer,
            sequence: self.sequences[partition],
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
            Ok(queued) if queued.index + 1 == self.batch_records => self.sticky_us = 0..0,
            Ok(_) => {}
            Err(SendError::Busy) => return Ok(false),
            Err(SendError::Failed(error)) => return Err(error.into()),
        }
        self.sequences[partition] += 1;
        self.next_key = if self.next_key + 1 < workload.keys {
            self.next_key + 1
        } else {
            0
        };
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn producers_take_turns_and_the_schedule_does_not_drift() {
        let schedule = |turn| Schedule {
            rate: 3000,
            producers: 3,
            turn,
        };
        assert_eq!(
            [0, 1, 2].map(|turn| schedule(turn).due_us(1)),
            [1000, 1333, 1666]
        );
        assert_eq!(schedule(0).due_us(86_400_000), 86_400_000_000);
    }

    #[test]
    fn at_a_high_rate_records_are_due_in_ticks() {
        let schedule = Schedule {
            rate: 10_000,
            producers: 1,
            turn: 0,
        };
        let due_us = [0, 1, 2, 3, 10_000].map(|index| schedule.due_us(index));
        assert_eq!(due_us, [0, 0, 200, 200, 1_000_000]);
    }
}
