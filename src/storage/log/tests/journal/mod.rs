//! Several logs that share a journal, against a model of what has been acknowledged.

mod cases;
mod direct;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use futures_lite::FutureExt;
use futures_lite::future::{poll_once, yield_now, zip};
use futures_util::future::join_all;

use super::model::for_each_seed;
use super::*;
use crate::storage::journal::{JournalLimits, Replay};

const LOGS: usize = 3;
/// The last log is compacted.
const COMPACTED: usize = LOGS - 1;
const LIMITS: JournalLimits = JournalLimits {
    max_append_bytes: 200,
    max_deferred_bytes: 150,
    tail_bytes: 400,
    direct_bytes: 2 * SimDisk::BLOCK_BYTES as u64,
    memory_bytes: 3200,
    cache_bytes: 800,
    frame_bytes: 4 * SimDisk::BLOCK_BYTES,
    file_bytes: 8 * SimDisk::BLOCK_BYTES as u64,
    max_files: 4,
    reclaim_bytes_per_log: 500,
};

fn folder_of(index: usize) -> (PartitionId, PathBuf) {
    let id = PartitionId {
        topic: TOPIC,
        index: index as i32,
    };
    (id, format!("/t-{index}").into())
}

fn record(number: u64, value_bytes: usize) -> OwnedRecord {
    let value = format!("{number:value_bytes$}");
    item(NOW_MS, &(number % 4).to_string(), Some(&value))
}

#[derive(Default)]
struct Model {
    /// The last record that was sent for each offset.
    written: BTreeMap<i64, OwnedRecord>,
    acknowledged_end: i64,
    checkpoint: Checkpoint,
}

/// A disk and its logs' models, which outlast crashes.
struct Machine {
    disk: SimDisk,
    rng: RefCell<Rng>,
    models: [RefCell<Model>; LOGS],
    now_ms: Cell<i64>,
}

/// One run of a broker.
struct Run<'a> {
    machine: &'a Machine,
    journal: Rc<Journal<SimDisk>>,
    logs: [RefCell<Option<Rc<SimLog>>>; LOGS],
}

impl Machine {
    fn new(seed: u64) -> Self {
        Self {
            disk: SimDisk::new(seed),
            rng: RefCell::new(Rng::with_seed(seed)),
            models: Default::default(),
            now_ms: Cell::new(NOW_MS),
        }
    }

    fn roll(&self, below: u64) -> u64 {
        self.rng.borrow_mut().u64(..below)
    }

    async fn replay(&self, indexes: impl Iterator<Item = usize>) -> Replay<SimDisk> {
        let folders = indexes.map(folder_of).collect();
        let mut replay = Replay::run(self.disk.clone(), Path::new("/"), folders).await;
        for (id, end) in replay.durable_ends() {
            let checkpoint = &mut self.models[id.index as usize].borrow_mut().checkpoint;
            checkpoint.recovery_point = checkpoint.recovery_point.max(end);
        }
        replay.finish().await;
        replay
    }

    fn start(&self) -> Run<'_> {
        let _ = block_on(async { self.replay(0..LOGS).await.remove_files(|_| true).await });
        let journal = Journal::new(
            self.disk.clone(),
            Path::new("/"),
            0,
            LIMITS,
            self.roll(1 << 60),
        );
        Run {
            machine: self,
            journal: Rc::new(journal),
            logs: Default::default(),
        }
    }

    fn journal_files(&self) -> Vec<PathBuf> {
        let entries = block_on(self.disk.list_dir(Path::new("/"))).unwrap();
        let files = entries
            .into_iter()
            .filter(|it| it.name.starts_with("journal."));
        files.map(|it| Path::new("/").join(it.name)).collect()
    }

    /// Starts without faults, and opens every log, which compares it with its model.
    fn verify(&self) {
        *self.disk.faults() = Default::default();
        let run = self.start();
        (0..LOGS).for_each(|index| _ = block_on(run.open(index)).unwrap());
    }

    /// Runs until the disk has done `operations` more, or the load has ended. True in the first case.
    fn run_and_crash(&self, operations: u64, steps: usize) -> bool {
        self.disk.faults().operations_left = Some(operations);
        let run = self.start();
        let load = (0..LOGS).map(|index| run.load(index, steps));
        run.drive(join_all(load));
        let has_crashed = self.disk.faults().operations_left == Some(0);
        if self.roll(4) > 0 {
            self.disk.cut_power();
        }
        has_crashed
    }
}

impl Run<'_> {
    fn log(&self, index: usize) -> Option<Rc<SimLog>> {
        self.logs[index].borrow().clone()
    }

    /// Runs `work` beside the journal's three loops.
    fn drive<T>(&self, work: impl Future<Output = T>) -> T {
        let flush = async |ids: Vec<PartitionId>| {
            for log in ids.iter().filter_map(|id| self.log(id.index as usize)) {
                let _ = log.flush().await;
            }
        };
        let files = &self.journal.files;
        let background = async {
            let commits = repeat(async || self.journal.commit_next().await);
            let growth = repeat(async || _ = files.grow_when_needed().await);
            let reclaims = repeat(async || files.reclaim_when_due(flush).await);
            zip(commits, zip(growth, reclaims)).await;
            unreachable!()
        };
        block_on(work.or(background))
    }

    async fn open(&self, index: usize) -> Result<Rc<SimLog>, LogError> {
        let (machine, (id, dir)) = (self.machine, folder_of(index));
        let mut config = TopicConfig::default();
        (config.segment_bytes, config.cleanup_policy.compact) = (1500, index == COMPACTED);
        let (config, model) = (Arc::new(config), &machine.models[index]);
        let open = || {
            let (disk, checkpoint) = (machine.disk.clone(), model.borrow().checkpoint);
            Log::open(disk, dir.clone(), TOPIC, config.clone(), checkpoint, NOW_MS)
        };
        let mut opened = open().await;
        if let Err(LogError::NeedsReplay) = opened {
            self.journal.wait_for_pending_frames().await;
            machine.replay(index..=index).await;
            opened = open().await;
        }
        assert!(
            !matches!(opened, Err(LogError::Damaged(_))),
            "{}",
            opened.err().unwrap()
        );
        let mut log = opened?;
        machine.disk.observe(|| compare(&log, &model.borrow()));
        log.use_journal(self.journal.clone(), id.index);
        let log = Rc::new(log);
        self.logs[index].replace(Some(log.clone()));
        Ok(log)
    }

    /// Sends one to three writes without waiting, and then waits until they are durable.
    async fn write(&self, index: usize, sizes: &[usize]) -> Result<(), LogError> {
        let (log, model) = (self.log(index).unwrap(), &self.machine.models[index]);
        for &value_bytes in sizes {
            let record = record(self.machine.roll(1 << 30), value_bytes);
            let batches = vec![batch(std::slice::from_ref(&record))];
            model.borrow_mut().written.insert(log.log_end().0, record);
            let mut results = log
                .append(batches, LeaderEpoch(0), self.machine.now_ms.get())
                .await;
            // A rejected batch can come back, so the next must not be sent for the same offset.
            results.remove(0).map_err(|_| LogError::Failed)?;
        }
        let durable = match log.wait_for_journal().await {
            Some(durable) => durable,
            None => log.flush().await?,
        };
        assert_eq!(durable, log.log_end());
        model.borrow_mut().acknowledged_end = durable.0;
        Ok(())
    }

    async fn step(&self, index: usize) -> Result<(), LogError> {
        let (machine, model) = (self.machine, &self.machine.models[index]);
        let Some(log) = self.log(index) else {
            return self.open(index).await.map(drop);
        };
        match machine.roll(28) {
            0 if index == COMPACTED => drop(log.compact(END, 1 << 16, NOW_MS, async |_| {}).await?),
            0 => {
                let offset = (log.log_end().0 - machine.roll(4) as i64).max(0);
                model.borrow_mut().acknowledged_end = offset;
                log.truncate(Offset(offset), NOW_MS).await?;
            }
            1 => log.flush_rolled().await?,
            5 if machine.roll(4) == 0 => self.journal.files.expire(),
            6 => self.journal.files.retire_expired(),
            3 => log.write_tail(TailPart::All).await?,
            4 => machine.disk.observe(|| compare(&log, &model.borrow())),
            7 => log.write_tail(TailPart::WholeBlocks).await?,
            // This ends the use of the page cache that reading a whole log brings.
            8 => machine.now_ms.update(|now_ms| now_ms + 6000),
            9 => _ = poll_once(self.journal.cache.expire_after(async || {})).await,
            2 => model.borrow_mut().checkpoint = log.checkpoint(),
            _ => {
                let size = |_| if machine.roll(8) == 0 { 300 } else { 20 };
                let sizes = Vec::from_iter((0..=machine.roll(3)).map(size));
                self.write(index, &sizes).await?;
            }
        }
        Ok(())
    }

    async fn load(&self, index: usize, steps: usize) {
        for _ in 0..steps {
            if self.step(index).await.is_err()
                && let Some(log) = self.logs[index].take()
            {
                log.abandon().await;
            }
        }
    }

    /// Opens all logs, and writes to them so that the journal takes their next writes.
    fn warm_up(&self) {
        for index in 0..LOGS {
            block_on(self.open(index)).unwrap();
            (0..2).for_each(|_| block_on(self.write(index, &[20])).unwrap());
        }
        block_on(self.journal.files.grow_when_needed()).unwrap();
    }

    /// Writes to one log, with no background work but writing the frame.
    fn write_one_frame(&self, index: usize) {
        block_on(zip(self.write(index, &[20]), self.journal.commit_next()))
            .0
            .unwrap();
    }
}

async fn repeat(work: impl AsyncFn()) {
    loop {
        work().await;
        yield_now().await;
    }
}

fn compare(log: &SimLog, model: &Model) {
    let stored = BTreeMap::from_iter(read_all(log));
    assert!(
        log.log_end().0 >= model.acknowledged_end,
        "records are lost"
    );
    for (offset, record) in model.written.range(..model.acknowledged_end) {
        let mut later = stored.range(offset + 1..).map(|(_, it)| &it.key);
        let is_superseded =
            log.config().cleanup_policy.compact && later.any(|it| *it == record.key);
        let found = stored.get(offset);
        assert!(
            found == Some(record) || found.is_none() && is_superseded,
            "offset {offset} has {found:?}"
        );
    }
}

#[test]
fn a_crash_at_any_step_of_writing_and_reuse_loses_nothing() {
    for_each_seed(1, |seed| {
        for operations in 0.. {
            let machine = Machine::new(seed);
            let has_crashed = machine.run_and_crash(operations, 30);
            machine.verify();
            if !has_crashed {
                return assert!(operations > 300);
            }
        }
    });
}

#[test]
fn a_crash_at_any_step_of_a_replay_loses_nothing() {
    for_each_seed(3, |seed| {
        for operations in 0..80 {
            let machine = Machine::new(seed);
            machine.run_and_crash(u64::MAX, 15);
            machine.run_and_crash(operations, 3);
            machine.verify();
        }
    });
}

#[test]
fn io_errors_and_a_full_disk_between_crashes_lose_nothing() {
    let direct_writes = AtomicU64::new(0);
    for_each_seed(60, |seed| {
        let machine = Machine::new(seed);
        for _ in 0..4 {
            let chance = || [0.0, 0.01, 0.05][machine.roll(3) as usize];
            let room_bytes = machine.disk.used_bytes() + machine.roll(40_000);
            *machine.disk.faults() = crate::storage::sim::Faults {
                writes: chance(),
                syncs: chance(),
                capacity_bytes: Some(room_bytes),
                ..Default::default()
            };
            machine.run_and_crash(machine.roll(1500), 60);
        }
        machine.verify();
        direct_writes.fetch_add(machine.disk.take_counts().direct_segment_writes, Relaxed);
    });
    assert!(direct_writes.into_inner() > 0);
}
