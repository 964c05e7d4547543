//! The data directory's three checkpoint files, which the first shard keeps for all partitions, and
//! each shard's record of the syncs since.
//!
//! The files name partitions by topic name, not id. So an entry must be off the disk before a new log of
//! the same name is created, or a restart would take that log for one that has lost its records.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::warn;

use super::shard::{Shard, ShardId};
use crate::log_throttle::warn_throttled;
use crate::metadata::ClusterImage;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{self, RingDisk, Semaphore, Signal};
use crate::storage::checkpoint::{FILES, HIGH_WATERMARKS, LOG_STARTS, RECOVERY_POINTS};
use crate::storage::synced::{PreviousSyncedOffsets, SyncedOffsets};
use crate::storage::{Checkpoint, LogError, checkpoint};

/// The least time between two writes that are asked for, and between two syncs of a shard's record.
const GATHERING: Duration = Duration::from_millis(500);

/// A topic's name and a partition's index.
type Name = (String, i32);

#[derive(Default)]
struct File {
    /// A partition gets its entry once its offset is not 0.
    entries: BTreeMap<Name, Offset>,
    unwritten: bool,
}

pub struct Checkpoints {
    files: RefCell<[File; 3]>,
    /// Whether the disk has an entry for a partition that is gone.
    stale: Cell<bool>,
    wanted: Cell<bool>,
    signal: Signal,
    turn: Semaphore,
}

pub(super) struct Loaded {
    /// Every start writes the recovery points, so without that file any folder may have had records.
    pub is_missing: bool,
    earlier: PreviousSyncedOffsets<RingDisk>,
}

pub struct Synced {
    offsets: SyncedOffsets<RingDisk>,
    sync_is_due: Cell<bool>,
}

impl Synced {
    pub(super) fn new(data_dir: &Path, shard: ShardId) -> Self {
        Self {
            offsets: SyncedOffsets::new(RingDisk, data_dir, shard.0),
            sync_is_due: Cell::new(false),
        }
    }
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self {
            files: RefCell::default(),
            stale: Cell::new(false),
            wanted: Cell::new(false),
            signal: Signal::default(),
            turn: Semaphore::new(1),
        }
    }
}

impl Checkpoints {
    /// Reads the files. Guessing at a damaged one could cut records or bring deleted ones back.
    pub(super) async fn load(&self, shard: &Shard, image: &ClusterImage) -> io::Result<Loaded> {
        let data_dir = &shard.node.data_dir;
        let is_missing = !std::fs::exists(data_dir.join(FILES[RECOVERY_POINTS]))?;
        for (index, name) in FILES.into_iter().enumerate() {
            let path = data_dir.join(name);
            let entries = checkpoint::read(&RingDisk, &path).await.map_err(|error| {
                let advice = "restore it, or remove it to have the logs scanned from their start";
                io::Error::other(format!("{error}; {advice}"))
            })?;
            let entries = entries
                .into_iter()
                .map(|(topic, index, offset)| ((topic, index), offset));
            self.files.borrow_mut()[index].entries = entries.collect();
        }
        let earlier = PreviousSyncedOffsets::read(RingDisk, data_dir).await;
        let earlier = earlier.map_err(io::Error::other)?;
        let file = &mut self.files.borrow_mut()[RECOVERY_POINTS];
        file.unwritten = is_missing;
        for (&id, &synced) in &earlier.offsets {
            if let Some((topic, _)) = image.partition(id) {
                let name = (topic.name.to_string(), id.index);
                let known = file.entries.entry(name).or_default();
                file.unwritten |= synced > *known;
                *known = synced.max(*known);
            }
        }
        Ok(Loaded {
            is_missing,
            earlier,
        })
    }

    /// Writes down what the start has learnt, before any log opens. A full disk must not stop that.
    pub(super) async fn settle(&self, shard: &Shard, loaded: Loaded) {
        let settle = async {
            self.write_files(shard).await?;
            loaded.earlier.remove().await
        };
        if let Err(error) = settle.await {
            warn!("cannot write the checkpoint files: {error}");
        }
    }

    /// What to open a log with, and its last known high watermark.
    pub(super) fn of(&self, name: &Name, clean_shutdown: bool) -> (Checkpoint, Offset) {
        let offset = |file: usize| self.files.borrow()[file].entries.get(name).copied();
        let checkpoint = Checkpoint {
            clean_shutdown,
            recovery_point: offset(RECOVERY_POINTS).unwrap_or_default(),
            log_start: offset(LOG_STARTS).unwrap_or_default(),
        };
        (checkpoint, offset(HIGH_WATERMARKS).unwrap_or_default())
    }

    /// Whether the partition is known to have had a folder here.
    pub(super) fn knows(&self, name: &Name) -> bool {
        (self.files.borrow().iter()).any(|file| file.entries.contains_key(name))
    }

    /// Makes [`Self::knows`] true, also after the next start.
    pub(super) fn note(&self, name: &Name) {
        let file = &mut self.files.borrow_mut()[RECOVERY_POINTS];
        file.entries.entry(name.clone()).or_default();
        file.unwritten = true;
    }

    /// Forgets the partitions that `keep` refuses. No shard may still have them.
    pub(super) async fn retain(&self, keep: impl Fn(&Name) -> bool) {
        let _turn = self.turn.acquire(1).await;
        for file in self.files.borrow_mut().iter_mut() {
            let before = file.entries.len();
            file.entries.retain(|name, _| keep(name));
            if file.entries.len() < before {
                file.unwritten = true;
                self.stale.set(true);
            }
        }
    }

    async fn write(&self, shard: &Rc<Shard>) -> Result<(), LogError> {
        let _turn = self.turn.acquire(1).await;
        self.gather(shard).await;
        self.write_files(shard).await
    }

    async fn write_files(&self, shard: &Shard) -> Result<(), LogError> {
        for file in 0..FILES.len() {
            self.write_file(shard, file).await?;
        }
        self.stale.set(false);
        Ok(())
    }

    async fn gather(&self, shard: &Rc<Shard>) {
        let gathered = shard.call_all(|shard| async move {
            let partitions = shard.partitions().into_iter().map(|partition| {
                let Checkpoint {
                    recovery_point,
                    log_start,
                    ..
                } = partition.checkpoint();
                let name = (partition.topic.to_string(), partition.id.index);
                (
                    name,
                    [recovery_point, log_start, partition.high_watermark()],
                )
            });
            partitions.collect::<Vec<_>>()
        });
        for (name, offsets) in gathered.await.into_iter().flatten() {
            for (file, offset) in self.files.borrow_mut().iter_mut().zip(offsets) {
                if file.entries.get(&name).copied().unwrap_or_default() != offset {
                    file.entries.insert(name.clone(), offset);
                    file.unwritten = true;
                }
            }
        }
    }

    async fn write_file(&self, shard: &Shard, file: usize) -> Result<(), LogError> {
        let row = |((topic, index), offset): (&Name, &Offset)| (topic.clone(), *index, *offset);
        let entries: Vec<_> = match &self.files.borrow()[file] {
            file if file.unwritten => file.entries.iter().map(row).collect(),
            _ => return Ok(()),
        };
        checkpoint::write(&RingDisk, &shard.node.data_dir.join(FILES[file]), entries).await?;
        self.files.borrow_mut()[file].unwritten = false;
        Ok(())
    }
}

/// A leader that restarts shows consumers only this much until its followers have fetched.
async fn keep_high_watermarks(shard: Rc<Shard>) {
    let checkpoints = &shard.checkpoints;
    let interval_ms = shard.config().replica_high_watermark_checkpoint_interval_ms;
    loop {
        runtime::sleep(Duration::from_millis(interval_ms)).await;
        let _turn = checkpoints.turn.acquire(1).await;
        checkpoints.gather(&shard).await;
        if let Err(error) = checkpoints.write_file(&shard, HIGH_WATERMARKS).await {
            warn!("cannot write the high watermarks down: {error}");
        }
    }
}

/// Writes the files from time to time, if they have changed.
pub(super) async fn keep(shard: Rc<Shard>) {
    if !shard.config().is_alone() {
        runtime::spawn(keep_high_watermarks(shard.clone()));
    }
    let checkpoints = &shard.checkpoints;
    let interval = Duration::from_millis(shard.config().log_flush_offset_checkpoint_interval_ms);
    loop {
        let asked = checkpoints.signal.wait_until(|| checkpoints.wanted.get());
        asked.or(runtime::sleep(interval)).await;
        checkpoints.wanted.set(false);
        if let Err(error) = checkpoints.write(&shard).await {
            warn!("cannot write the checkpoint files: {error}");
        }
        runtime::sleep(GATHERING.min(interval)).await;
    }
}

impl Shard {
    /// Makes every partition's present recovery point, log start and high watermark durable.
    pub async fn write_checkpoints(self: &Rc<Self>) -> Result<(), LogError> {
        let write = |first: Rc<Self>| async move { first.checkpoints.write(&first).await };
        self.call(ShardId::FIRST, write).await
    }

    /// Call after each sync of a log, before anything is acknowledged on the strength of it.
    pub async fn record_sync(self: &Rc<Self>, id: PartitionId, synced: Offset) {
        self.after_record(self.synced.offsets.record(id, synced).await);
    }

    /// Call when a partition's folder is given up.
    pub async fn forget_syncs(self: &Rc<Self>, id: PartitionId) {
        self.after_record(self.synced.offsets.forget(id).await);
    }

    /// The records are safe either way, so a failure only weakens the next recovery's checks.
    fn after_record(self: &Rc<Self>, written: Result<(), LogError>) {
        let report = |result: Result<(), LogError>| {
            if let Err(error) = result {
                warn_throttled!("cannot note how far a log is synced: {error}");
            }
        };
        report(written);
        if !self.synced.sync_is_due.replace(true) {
            let shard = self.clone();
            runtime::spawn(async move {
                runtime::sleep(GATHERING).await;
                shard.synced.sync_is_due.set(false);
                report(shard.synced.offsets.sync().await);
            });
        }
    }

    pub fn write_checkpoints_soon(&self) {
        self.post(ShardId::FIRST, |first| {
            first.checkpoints.wanted.set(true);
            first.checkpoints.signal.notify();
        });
    }

    /// Must succeed before a new log is created.
    pub(super) async fn erase_stale_checkpoints(self: &Rc<Self>) -> Result<(), LogError> {
        let erase = |first: Rc<Self>| async move {
            match first.checkpoints.stale.get() {
                true => first.checkpoints.write(&first).await,
                false => Ok(()),
            }
        };
        self.call(ShardId::FIRST, erase).await
    }
}
