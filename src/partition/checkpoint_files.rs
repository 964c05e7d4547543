//! The contents of each directory's three checkpoint files: recovery points, log starts and high
//! watermarks. The first manager keeps them for all partitions.
//!
//! The files name partitions by topic name, not id. So an entry must be off the disk before a new log
//! of the same name is created, or a restart would take that log for one that has lost its records.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use tracing::warn;

use super::folders::PartitionName;
use super::log_dir::LogDir;
use crate::metadata::ClusterImage;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, Semaphore, Signal};
use crate::storage::checkpoint::{FILES, HIGH_WATERMARKS, LOG_STARTS, RECOVERY_POINTS};
use crate::storage::synced::PreviousSyncedOffsets;
use crate::storage::{Checkpoint, LogError, checkpoint};

#[derive(Default)]
struct CheckpointFile {
    /// A partition gets its entry once its offset is not 0.
    entries: BTreeMap<PartitionName, Offset>,
    is_dirty: bool,
}

pub(super) struct CheckpointFiles<D> {
    disk: D,
    data_dir: PathBuf,
    files: RefCell<[CheckpointFile; 3]>,
    has_stale_entries: Cell<bool>,
}

pub(super) struct Checkpoints<D> {
    pub dirs: Vec<CheckpointFiles<D>>,
    /// Held from gathering the offsets until they are written, and while entries are removed.
    pub lock: Semaphore,
    pub is_write_requested: Cell<bool>,
    pub write_requested: Signal,
}

impl<D: Disk> Checkpoints<D> {
    pub fn new(dirs: &[LogDir<D>]) -> Self {
        let files = |dir: &LogDir<D>| CheckpointFiles {
            disk: dir.disk.clone(),
            data_dir: dir.path().into(),
            files: RefCell::default(),
            has_stale_entries: Cell::new(false),
        };
        Self {
            dirs: dirs.iter().map(files).collect(),
            lock: Semaphore::new(1),
            is_write_requested: Cell::new(false),
            write_requested: Signal::default(),
        }
    }

    /// No manager may still have these partitions.
    pub async fn remove(&self, names: impl Iterator<Item = &PartitionName>) {
        let _lock = self.lock.acquire(1).await;
        names.for_each(|name| self.dirs.iter().for_each(|files| files.remove(name)));
    }
}

/// What the start has found beside the entries.
pub(super) struct LoadedCheckpoints<D> {
    /// Every start writes the recovery points, so without that file any folder may have had records.
    pub is_missing: bool,
    synced_offsets: PreviousSyncedOffsets<D>,
}

impl<D: Disk> CheckpointFiles<D> {
    /// Reads the files, and raises the recovery points to the last run's synced offsets. A damaged
    /// file is an error, since a guess could truncate records or bring deleted ones back.
    pub async fn load(&self, image: &ClusterImage) -> io::Result<LoadedCheckpoints<D>> {
        let names = self.disk.list_dir(&self.data_dir).await?;
        let is_missing = names.iter().all(|it| it.name != FILES[RECOVERY_POINTS]);
        for (index, name) in FILES.into_iter().enumerate() {
            let entries = checkpoint::read(&self.disk, &self.data_dir.join(name)).await;
            let entries = entries.map_err(|error| {
                let advice = "restore it, or remove it to have the logs scanned from their start";
                io::Error::other(format!("{error}; {advice}"))
            })?;
            let entries =
                (entries.into_iter()).map(|(topic, index, offset)| ((topic, index), offset));
            self.files.borrow_mut()[index].entries = entries.collect();
        }
        let synced_offsets = PreviousSyncedOffsets::read(self.disk.clone(), &self.data_dir).await;
        let synced_offsets = synced_offsets.map_err(io::Error::other)?;
        self.files.borrow_mut()[RECOVERY_POINTS].is_dirty = is_missing;
        for (&id, &synced) in &synced_offsets.offsets {
            self.raise_recovery_point(image, id, synced);
        }
        Ok(LoadedCheckpoints {
            is_missing,
            synced_offsets,
        })
    }

    pub fn raise_recovery_point(&self, image: &ClusterImage, id: PartitionId, synced: Offset) {
        if let Some((topic, _)) = image.partition(id) {
            let file = &mut self.files.borrow_mut()[RECOVERY_POINTS];
            let name = (topic.name.to_string(), id.index);
            let known = file.entries.entry(name).or_default();
            file.is_dirty |= synced > *known;
            *known = synced.max(*known);
        }
    }

    /// Writes what the start has learnt, before any log opens. A full disk must not stop the start.
    pub async fn finish_loading(&self, loaded: LoadedCheckpoints<D>) {
        let written = async {
            self.write_all().await?;
            loaded.synced_offsets.remove().await
        };
        if let Err(error) = written.await {
            warn!("cannot write the checkpoint files: {error}");
        }
    }

    /// What to open a log with, and its last known high watermark.
    pub fn get(&self, name: &PartitionName, clean_shutdown: bool) -> (Checkpoint, Offset) {
        let offset = |file: usize| self.files.borrow()[file].entries.get(name).copied();
        let checkpoint = Checkpoint {
            clean_shutdown,
            recovery_point: offset(RECOVERY_POINTS).unwrap_or_default(),
            log_start: offset(LOG_STARTS).unwrap_or_default(),
        };
        (checkpoint, offset(HIGH_WATERMARKS).unwrap_or_default())
    }

    pub fn set(&self, name: &PartitionName, checkpoint: Checkpoint, high_watermark: Offset) {
        let offsets = [
            (RECOVERY_POINTS, checkpoint.recovery_point),
            (LOG_STARTS, checkpoint.log_start),
            (HIGH_WATERMARKS, high_watermark),
        ];
        for (file, offset) in offsets {
            let file = &mut self.files.borrow_mut()[file];
            if file.entries.get(name).copied().unwrap_or_default() != offset {
                file.entries.insert(name.clone(), offset);
                file.is_dirty = true;
            }
        }
    }

    /// Whether the partition is known to have had a folder here.
    pub fn contains(&self, name: &PartitionName) -> bool {
        (self.files.borrow().iter()).any(|file| file.entries.contains_key(name))
    }

    /// Makes [`Self::contains`] true, also after the next start.
    pub fn insert_if_absent(&self, name: &PartitionName) {
        let file = &mut self.files.borrow_mut()[RECOVERY_POINTS];
        file.entries.entry(name.clone()).or_default();
        file.is_dirty = true;
    }

    /// The partitions with an entry, once for each file that has one.
    pub fn names(&self) -> Vec<PartitionName> {
        let files = self.files.borrow();
        (files.iter().flat_map(|file| file.entries.keys()).cloned()).collect()
    }

    pub fn remove(&self, name: &PartitionName) {
        for file in self.files.borrow_mut().iter_mut() {
            if file.entries.remove(name).is_some() {
                file.is_dirty = true;
                self.has_stale_entries.set(true);
            }
        }
    }

    /// Whether the disk has an entry that has been removed here.
    pub fn has_stale_entries(&self) -> bool {
        self.has_stale_entries.get()
    }

    pub async fn write_all(&self) -> Result<(), LogError> {
        for file in 0..FILES.len() {
            self.write(file).await?;
        }
        self.has_stale_entries.set(false);
        Ok(())
    }

    /// Writes one of [`FILES`], if it has changed.
    pub async fn write(&self, file: usize) -> Result<(), LogError> {
        let text = match &self.files.borrow()[file] {
            file if file.is_dirty => checkpoint::encode(
                (file.entries.iter()).map(|((topic, index), offset)| (topic, *index, *offset)),
            ),
            _ => return Ok(()),
        };
        checkpoint::write(&self.disk, &self.data_dir.join(FILES[file]), text).await?;
        self.files.borrow_mut()[file].is_dirty = false;
        Ok(())
    }
}
