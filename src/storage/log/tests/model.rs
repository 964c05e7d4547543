//! Seeded runs of random operations, concurrent and under faults, checked against a list of records.
//!
//! `HAYASE_SEEDS=FIRST..END` chooses the seeds. A failure names its seed.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use futures_util::future::join_all;

use super::*;
use crate::storage::sim::Faults;
use crate::storage::{DescriptorPool, limit_open_files};

const STEPS: usize = 120;
const PRODUCERS: usize = 3;
const DELETE_RETENTION_MS: i64 = 300;

pub(super) fn for_each_seed(default_count: u64, run: impl Fn(u64)) {
    struct SeedReporter(u64);
    impl Drop for SeedReporter {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay with HAYASE_SEEDS={}..{}", self.0, self.0 + 1);
            }
        }
    }
    let seeds = std::env::var("HAYASE_SEEDS").map_or(0..default_count, |text| {
        let (first, end) = text.split_once("..").expect("HAYASE_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        let _reporter = SeedReporter(seed);
        fastrand::seed(seed);
        // With every third seed, the logs get only temporary open file permits.
        limit_open_files(DescriptorPool::new(1024, 1));
        if seed % 3 == 2 {
            std::iter::from_fn(OpenFilePermit::try_long_lived).for_each(std::mem::forget);
        }
        run(seed);
    }
}

#[derive(Clone, Copy, Default)]
struct Profile {
    io_errors: bool,
    retention: bool,
    compaction: bool,
}

/// A batch that an idempotent producer has made.
#[derive(Clone)]
struct Sent {
    batch: ValidBatch,
    items: Vec<OwnedRecord>,
    /// The offset in its acknowledgement.
    offset: Option<i64>,
}

#[derive(Default)]
struct Model {
    /// Every record that the log has or had, by offset.
    records: Vec<OwnedRecord>,
    /// The recovery point and the log start that the log has reported.
    durable: i64,
    start: i64,
    /// The highest offset given to DeleteRecords.
    asked_start: i64,
    /// Each producer's last batches. A producer waits while five are not durable.
    producers: [Vec<Sent>; PRODUCERS],
    /// Every record that was ever sent, by its unique timestamp.
    offered: BTreeMap<i64, OwnedRecord>,
}

struct Simulation {
    profile: Profile,
    rng: RefCell<Rng>,
    model: RefCell<Model>,
    now_ms: Cell<i64>,
}

impl Simulation {
    fn random(&self, below: usize) -> usize {
        self.rng.borrow_mut().usize(..below)
    }

    fn new_items(&self) -> Vec<OwnedRecord> {
        let item = |_| {
            self.now_ms.set(self.now_ms.get() + 1);
            // Unique, and not in order.
            let mut timestamp_ms = self.now_ms.get() - self.random(20) as i64;
            while self.model.borrow().offered.contains_key(&timestamp_ms) {
                timestamp_ms += 1;
            }
            let value = (self.random(5) > 0).then(|| "v".repeat(self.random(60)));
            let item = item(timestamp_ms, &self.random(12).to_string(), value.as_deref());
            self.model
                .borrow_mut()
                .offered
                .insert(timestamp_ms, item.clone());
            item
        };
        (0..=self.random(4)).map(item).collect()
    }

    /// Appends a new batch. An idempotent producer also resends its unacknowledged batches, and
    /// sometimes acknowledged ones.
    async fn produce(&self, log: &SimLog, epoch: LeaderEpoch) {
        let (id, items) = (self.random(PRODUCERS + 1), self.new_items());
        let codec = [Compression::None, Compression::Snappy][self.random(2)];
        let mut builder = builder_of(&items, codec);
        let mut sending = Vec::new();
        if let Some(sent) = self.model.borrow_mut().producers.get_mut(id) {
            let is_safe = |at: &Sent| at.offset.is_some_and(|at| at < log.recovery_point().0);
            let sequence = sent
                .last()
                .map_or(0, |at| at.batch.header.last_sequence() + 1);
            if sent.len() == 5 && is_safe(&sent[0]) {
                sent.remove(0);
            }
            if sent.len() < 5 {
                builder.set_producer(ProducerId(id as i64), 0, sequence);
                let batch = builder.finish_valid();
                sent.push(Sent {
                    batch,
                    items,
                    offset: None,
                });
            }
            let unanswered = sent.iter().position(|at| at.offset.is_none());
            let first = self
                .random(sent.len() + 3)
                .min(unanswered.unwrap_or(sent.len() - 1));
            // A crash on a full disk can make a log forget the batches that it has deleted.
            let is_deleted = |at: &&Sent| at.offset.is_some_and(|at| at < log.log_start().0);
            sending.extend(sent[first..].iter().skip_while(is_deleted).cloned());
        } else {
            let batch = builder.finish_valid();
            sending.push(Sent {
                batch,
                items,
                offset: None,
            });
        }
        let batches = sending.iter().map(|sent| sent.batch.clone()).collect();
        let results = log.append(batches, epoch, self.now_ms.get()).await;
        assert_eq!(results.len(), sending.len());
        let model = &mut *self.model.borrow_mut();
        for (sent, result) in sending.into_iter().zip(results) {
            let offset = match result {
                Ok(appended) => appended.base_offset.0,
                Err(AppendError::Storage(_)) => continue,
                // Recovery has read the original as compaction left it.
                Err(AppendError::PossibleRetry(_)) if self.profile.compaction => {
                    assert!(sent.offset.is_some(), "a new batch was taken for a retry");
                    continue;
                }
                Err(error) => panic!("a well-behaved producer was refused: {error}"),
            };
            match sent.offset {
                Some(original) => assert_eq!(offset, original, "a retry was appended again"),
                None => {
                    assert_eq!(offset, model.records.len() as i64);
                    model.records.extend(sent.items.clone());
                }
            }
            let mut remembered = model.producers.iter_mut().flatten();
            if let Some(same) = remembered.find(|at| at.items == sent.items) {
                same.offset = Some(offset);
            }
        }
        assert_eq!(log.log_end().0, model.records.len() as i64);
    }

    async fn consume(&self, log: &SimLog) {
        let from = self.random(log.log_end().0 as usize + 1) as i64;
        match fetch(log, Offset(from), self.random(900)).await {
            Ok(bytes) => {
                for (offset, item) in decode(&bytes).into_iter().flat_map(|batch| batch.1) {
                    // The log may already serve a write that the model has not yet recorded.
                    let records = &self.model.borrow().records;
                    assert!(records.get(offset as usize).is_none_or(|own| *own == item));
                }
            }
            Err(ReadError::OutOfRange) => assert!(from < log.log_start().0),
            Err(ReadError::Storage(LogError::Io { .. })) => {}
            // After a failed fsync, bytes that could not be rewritten are truncated.
            Err(error) => assert!(log.has_failed(), "{error}"),
        }
    }

    async fn background(&self, log: &SimLog) {
        let (end, now_ms) = (log.log_end(), self.now_ms.get());
        let result = match self.random(8) {
            0 | 1 => log.flush().await.map(|synced| assert!(synced >= end)),
            2 | 3 => log.flush_rolled().await,
            4 if self.profile.retention => log.apply_retention(end, now_ms).await.map(drop),
            5 if self.profile.retention && self.random(4) == 0 => {
                let offset = self.random(end.0 as usize + 1) as i64;
                let asked_start = self.model.borrow().asked_start.max(offset);
                self.model.borrow_mut().asked_start = asked_start;
                if log.delete_before(Offset(offset)).await.is_ok() {
                    let start = &mut self.model.borrow_mut().start;
                    *start = offset.max(*start);
                }
                Ok(())
            }
            6 | 7 if self.profile.compaction => {
                let memory_bytes = [1, 200, 1 << 20][self.random(3)];
                match log.compaction_due(end, now_ms).await {
                    Ok(Some(_)) => {
                        let pass = log.compact(end, memory_bytes, now_ms, async |_| {});
                        pass.await.map(drop)
                    }
                    other => other.map(drop),
                }
            }
            _ => Ok(()),
        };
        if let Err(error @ LogError::Damaged(_)) = result {
            assert!(log.has_failed(), "{error}");
        }
    }

    /// Checks that a restart lost only what it may, and updates the model to match the log.
    fn reconcile(&self, log: &SimLog, may_lose: bool) {
        let model = &mut *self.model.borrow_mut();
        let promised = if may_lose {
            model.durable
        } else {
            model.records.len() as i64
        };
        assert!(
            log.log_end().0 >= promised,
            "the log ends at {}, before {promised}",
            log.log_end()
        );
        let old = model.records.split_off(promised as usize);
        let mut found: BTreeMap<_, _> = read_all(log).into_iter().collect();
        for offset in promised..log.log_end().0 {
            let item = found
                .remove(&offset)
                .expect("an unflushed record is never deleted");
            assert_eq!(model.offered.get(&item.timestamp_ms), Some(&item));
            // Only a batch whose write failed can appear in place of another.
            let before = old.get((offset - promised) as usize);
            assert!(self.profile.io_errors || before.is_none_or(|before| *before == item));
            model.records.push(item);
        }
        for sent in model.producers.iter_mut().flatten() {
            let offset = model.records.iter().position(|at| *at == sent.items[0]);
            sent.offset = offset.map(|offset| offset as i64);
        }
    }

    fn check(&self, log: &SimLog, config: &TopicConfig) {
        let (model, now_ms) = (self.model.borrow(), self.now_ms.get());
        let (start, found) = (log.log_start().0, read_all(log));
        assert!(start >= model.start, "deleted records are back");
        for item in &model.records[model.asked_start.min(start) as usize..start as usize] {
            // Compaction may have left a segment with nothing but older records.
            let is_old = now_ms - item.timestamp_ms > config.retention_ms;
            assert!(self.profile.retention && (is_old || self.profile.compaction));
        }
        assert!(found.is_sorted_by(|a, b| a.0 < b.0));
        let mut times = HashSet::new();
        assert!(
            model.records.iter().all(|at| times.insert(at.timestamp_ms)),
            "a duplicate"
        );
        let present: BTreeMap<_, _> = found.iter().cloned().collect();
        for (offset, item) in (0..).zip(&model.records).skip(start as usize) {
            if let Some(stored) = present.get(&offset) {
                assert_eq!(stored, item);
                continue;
            }
            assert!(self.profile.compaction, "offset {offset} is missing");
            let later = &model.records[offset as usize + 1..];
            if later.iter().all(|later| later.key != item.key) {
                assert_eq!(item.value, None, "the latest value of a key is gone");
                assert!(
                    found.iter().all(|at| at.1.key != item.key),
                    "a deleted key is back"
                );
                assert!(now_ms - item.timestamp_ms >= DELETE_RETENTION_MS - 20);
            }
        }
        let below = Offset(self.random(log.log_end().0 as usize + 2) as i64);
        let visible = || found.iter().filter(|at| at.0 < below.0);
        let place = |at: &(i64, OwnedRecord)| (at.0, at.1.timestamp_ms);
        let answer = |at: Option<TimedOffset>| at.map(|at| (at.offset.0, at.timestamp_ms));
        let target_ms = now_ms - self.random(400) as i64;
        assert_eq!(
            answer(block_on(log.offset_for_time(target_ms, below)).unwrap()),
            visible()
                .find(|at| at.1.timestamp_ms >= target_ms)
                .map(place),
        );
        assert_eq!(
            answer(block_on(log.largest_timestamp(below)).unwrap()),
            visible().max_by_key(|at| at.1.timestamp_ms).map(place),
        );
    }

    fn choose_faults(&self, disk: &SimDisk) {
        let mut faults = Faults::default();
        match self.random(12) {
            0 | 1 => faults.operations_left = Some(self.random(70) as u64),
            2 | 3 if self.profile.io_errors => faults.writes = 0.2,
            4 if self.profile.io_errors => faults.syncs = 0.3,
            5 | 6 if self.profile.io_errors => {
                faults.capacity_bytes = Some(disk.used_bytes() + self.random(300) as u64);
            }
            _ => {}
        }
        *disk.faults() = faults;
    }

    /// Stops the log in one of three ways and opens it again, perhaps with a crash in recovery.
    fn restart(&self, fixture: &mut Fixture, log: SimLog) -> SimLog {
        let now_ms = self.now_ms.get();
        if self.random(3) == 0 && block_on(log.close()).is_ok() {
            assert_eq!(log.recovery_point(), log.log_end());
            fixture.note_checkpoint(&log);
            fixture.checkpoint.clean_shutdown = true;
        }
        self.model.borrow_mut().durable = log.recovery_point().0;
        drop(log);
        let mut may_lose = false;
        let log = loop {
            if self.random(2) == 0 {
                fixture.disk.cut_power();
                may_lose = true;
            }
            let operations_left = (self.random(4) == 0).then(|| self.random(40) as u64);
            *fixture.disk.faults() = Faults {
                operations_left,
                ..Faults::default()
            };
            let opened = fixture.try_open(now_ms);
            fixture.checkpoint.clean_shutdown = false;
            match opened {
                Ok(log) => break log,
                Err(LogError::Io { .. }) if operations_left.is_some() => {}
                Err(error) => panic!("the log does not open: {error}"),
            }
        };
        *fixture.disk.faults() = Faults::default();
        self.reconcile(&log, may_lose);
        self.check(&log, &fixture.config);
        log
    }
}

fn run(seed: u64, profile: Profile) {
    let simulation = Simulation {
        profile,
        rng: RefCell::new(Rng::with_seed(!seed)),
        model: RefCell::default(),
        now_ms: Cell::new(NOW_MS),
    };
    let mut fixture = Fixture::new(seed, |config| {
        config.segment_bytes = [500, 1500, 6000][simulation.random(3)];
        config.index_interval_bytes = [0, 200, 4096][simulation.random(3)];
        config.cleanup_policy.compact = profile.compaction;
        config.cleanup_policy.delete = profile.retention;
        config.retention_ms = 500;
        config.delete_retention_ms = DELETE_RETENTION_MS;
        config.min_cleanable_dirty_ratio = 0.1;
    });
    let (mut log, mut epoch) = (fixture.open(), LeaderEpoch(0));
    for _ in 0..STEPS {
        simulation.choose_faults(&fixture.disk);
        let tasks = (0..4).map(|task| {
            let (simulation, log) = (&simulation, &log);
            async move {
                match task {
                    0 => simulation.produce(log, epoch).await,
                    1 => simulation.consume(log).await,
                    _ => simulation.background(log).await,
                }
            }
        });
        block_on(join_all(tasks));
        if simulation.random(10) == 0 {
            fixture.note_checkpoint(&log);
        }
        if simulation.random(25) == 0 {
            simulation.now_ms.set(simulation.now_ms.get() + 400);
        }
        let is_down = fixture.disk.faults().operations_left == Some(0);
        if is_down || log.has_failed() || simulation.random(20) == 0 {
            log = simulation.restart(&mut fixture, log);
            epoch.0 += 1;
            block_on(log.begin_epoch(epoch));
        }
    }
    *fixture.disk.faults() = Faults::default();
    simulation.check(&log, &fixture.config);
    if profile.compaction {
        // With memory for one key at a time, compaction still gets to the end.
        let (end, now_ms) = (log.log_end(), simulation.now_ms.get());
        let closed = log.state.borrow().active.segment.base;
        while log.state.borrow().bounds.first_dirty < closed && log.log_start() < closed {
            block_on(log.compact(end, 1, now_ms, async |_| {})).unwrap();
        }
        simulation.check(&log, &fixture.config);
        let mut keys = HashSet::new();
        let mut cleaned = read_all(&log).into_iter().filter(|at| at.0 < closed.0);
        assert!(
            cleaned.all(|at| keys.insert(at.1.key)),
            "a key is left twice"
        );
    }
}

#[test]
fn crashes_and_power_cuts_lose_nothing_flushed_and_repeat_nothing() {
    for_each_seed(25, |seed| run(seed, Profile::default()));
}

#[test]
fn io_errors_and_a_full_disk_lose_nothing_flushed_and_repeat_nothing() {
    let profile = Profile {
        io_errors: true,
        ..Profile::default()
    };
    for_each_seed(25, |seed| run(seed, profile));
}

#[test]
fn retention_deletes_only_expired_records_and_none_reappears() {
    let profile = Profile {
        io_errors: true,
        retention: true,
        compaction: false,
    };
    for_each_seed(25, |seed| run(seed, profile));
}

#[test]
fn compaction_keeps_the_latest_record_of_every_key_through_any_crash() {
    for_each_seed(40, |seed| {
        let (io_errors, retention) = (seed % 2 == 0, seed % 3 == 0);
        run(
            seed,
            Profile {
                io_errors,
                retention,
                compaction: true,
            },
        );
    });
}
