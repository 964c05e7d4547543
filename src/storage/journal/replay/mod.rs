//! Replay: copies the records of a data directory's journals into the segments of logs that are not
//! open. It reads every journal, since a log may have been on any thread.
//!
//! A crash at any point is harmless. A journal marker is removed only after its segments are fsynced,
//! and a journal file only after the markers of its records.

mod log;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use tracing::error;

use self::log::LogReplay;
use super::files::parse_name;
use super::frame;
use super::member::is_marker;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::safety_rule::SafetyRule;
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::{Folder, FolderName};
use crate::storage::open_files::small_file_permit;

/// So much of the journal is held in memory, so that a segment's records go out in few writes.
const BATCH_BYTES: usize = 32 << 20;
const CONCURRENT_LOGS: usize = 8;

/// A replay whose records are in their segments. [`Replay::finish`] then lets the logs open.
pub struct Replay<D> {
    data_dir: Folder<D>,
    logs: Vec<LogReplay<D>>,
    /// Each journal file, with the indexes of the logs that have records in it.
    files: Vec<(String, BTreeSet<usize>)>,
}

impl<D: Disk> Replay<D> {
    /// Whether the data directory has a journal file.
    pub async fn has_journal(disk: &D, data_dir: &Path) -> Result<bool, LogError> {
        let entries = disk.list_dir(data_dir).await.at(|| data_dir)?;
        Ok(entries.iter().any(|it| parse_name(&it.name).is_some()))
    }

    /// Whether the folder has a journal marker.
    pub async fn is_needed(disk: &D, folder: &Path) -> Result<bool, LogError> {
        match disk.list_dir(folder).await.at(|| folder) {
            Err(error) if error.is_not_found() => Ok(false),
            listed => Ok(listed?.iter().any(|it| is_marker(&it.name))),
        }
    }

    /// Replays into these partitions' folders. None of their logs may be open.
    pub async fn run(disk: D, data_dir: &Path, folders: Vec<(PartitionId, PathBuf)>) -> Self {
        let folders = folders.into_iter().map(|(id, dir)| (dir, Some(id)));
        Self::run_on(disk, data_dir, folders.collect()).await
    }

    /// Replays into every partition's folder, including stray ones. No log may be open. `known` names
    /// the partitions that the caller wants to hear of.
    pub async fn run_all(
        disk: D,
        data_dir: &Path,
        known: Vec<(PartitionId, PathBuf)>,
    ) -> Result<Self, LogError> {
        let mut folders = BTreeMap::new();
        for entry in disk.list_dir(data_dir).await.at(|| data_dir)? {
            let name = FolderName::parse(&entry.name);
            if entry.is_dir && matches!(name, FolderName::Partition { .. } | FolderName::Stray) {
                folders.insert(data_dir.join(&entry.name), None);
            }
        }
        folders.extend(known.into_iter().map(|(id, dir)| (dir, Some(id))));
        Ok(Self::run_on(disk, data_dir, folders).await)
    }

    async fn run_on(
        disk: D,
        data_dir: &Path,
        folders: BTreeMap<PathBuf, Option<PartitionId>>,
    ) -> Self {
        let list = |(dir, id)| {
            let disk = disk.clone();
            LogReplay::list(Folder { disk, dir }, id)
        };
        let logs = stream::iter(folders).map(list).buffered(CONCURRENT_LOGS);
        let logs = logs.filter_map(std::future::ready).collect().await;
        let dir = data_dir.to_owned();
        let mut replay = Self {
            data_dir: Folder { disk, dir },
            logs,
            files: Vec::new(),
        };
        let read = replay.read_files().await;
        replay.for_each_log(async |log| log.write(true).await).await;
        if let Err(error) = read {
            (replay.logs.iter_mut()).for_each(|log| log.fail(&error));
        }
        replay
    }

    /// Reads all files that it can, and gives the last error.
    async fn read_files(&mut self) -> Result<(), LogError> {
        let mut entries = self.data_dir.list().await?;
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        // Copies of one folder share their marker.
        let mut by_marker = BTreeMap::<u64, Vec<usize>>::new();
        let mut by_partition = BTreeMap::new();
        for (index, log) in self.logs.iter().enumerate() {
            (log.markers.iter()).for_each(|id| by_marker.entry(*id).or_default().push(index));
            if !log.is_listed || !SafetyRule::JournalMarkers.holds() {
                by_partition.extend(log.partition.map(|id| (id, index)));
            }
        }
        let (mut held_bytes, mut outcome) = (0, Ok(()));
        for entry in entries {
            let Some(key) = parse_name(&entry.name) else {
                continue;
            };
            let read = match self.logs.is_empty() {
                true => Ok(Bytes::new()),
                false => self.read_file(&entry.name, entry.size_bytes).await,
            };
            let mut needed_by = BTreeSet::new();
            let bytes = read.unwrap_or_else(|error| {
                outcome = Err(error);
                needed_by.extend(0..self.logs.len());
                Bytes::new()
            });
            held_bytes += bytes.len();
            for (header, record) in frame::records(bytes, key, D::BLOCK_BYTES) {
                let marked = by_marker.get(&header.marker_id).into_iter().flatten();
                for &index in marked.chain(by_partition.get(&header.partition)) {
                    self.logs[index].take(&header, &record);
                    needed_by.insert(index);
                }
            }
            self.files.push((entry.name, needed_by));
            if held_bytes >= BATCH_BYTES {
                self.for_each_log(async |log| log.write(false).await).await;
                held_bytes = 0;
            }
        }
        outcome
    }

    async fn read_file(&self, name: &str, size_bytes: u64) -> Result<Bytes, LogError> {
        let (path, _permit) = (self.data_dir.path(name), small_file_permit().await);
        let length = size_bytes as usize / D::BLOCK_BYTES * D::BLOCK_BYTES;
        let opened = self.data_dir.disk.open_direct(&path, OpenMode::Existing);
        let file = match opened.await.at(|| &path) {
            // A running journal has removed it, so no log needs it.
            Err(error) if error.is_not_found() => return Ok(Bytes::new()),
            opened => opened?,
        };
        let error = match file.read_at(0, length).await.at(|| &path) {
            Err(error) if error.is_unreadable() => error,
            read => return read,
        };
        // A bad block costs its own frame, as a flipped bit does. A log that then lacks durable
        // records finds that out when it opens.
        let (mut bytes, mut bad_blocks) = (BytesMut::zeroed(length), 0);
        for (number, block) in bytes.chunks_mut(D::BLOCK_BYTES).enumerate() {
            let position = (number * D::BLOCK_BYTES) as u64;
            match file.read_at(position, block.len()).await {
                Ok(read) => block[..read.len()].copy_from_slice(&read),
                Err(_) => bad_blocks += 1,
            }
        }
        // Then the whole disk is more likely at fault, and it may recover.
        if bad_blocks * D::BLOCK_BYTES > length / 2 {
            return Err(error);
        }
        error!("replaying the journal without {bad_blocks} unreadable blocks: {error}");
        Ok(bytes.freeze())
    }

    async fn for_each_log(&mut self, step: impl AsyncFn(&mut LogReplay<D>)) {
        let steps = stream::iter(&mut self.logs).map(async |log| step(log).await);
        steps.buffer_unordered(CONCURRENT_LOGS).count().await;
    }

    /// For each named partition, an offset below which the journal shows its log to have been durable.
    /// A log that now has less is damaged. Store them before [`Self::finish`] voids the records.
    pub fn durable_ends(&self) -> impl Iterator<Item = (PartitionId, Offset)> {
        (self.logs.iter()).filter_map(|log| log.partition.zip(log.durable_end()))
    }

    /// Treats these partitions as replayed even if the disk could not read all that the replay needed.
    /// Gives the errors that this clears. Call only for a loss that has been accepted.
    pub fn accept_unreadable(&mut self, ids: &[PartitionId]) -> Vec<(PartitionId, LogError)> {
        let accept = |log: &mut LogReplay<D>| {
            let id = log.partition.filter(|id| ids.contains(id))?;
            Some((id, log.accept_unreadable()?))
        };
        self.logs.iter_mut().filter_map(accept).collect()
    }

    /// Removes the markers, and gives the errors of the named partitions that keep theirs.
    pub async fn finish(&mut self) -> Vec<(PartitionId, LogError)> {
        self.for_each_log(async |log| log.remove_markers().await)
            .await;
        let failure = |log: &LogReplay<D>| Some((log.partition?, log.failure()?.clone()));
        self.logs.iter().filter_map(failure).collect()
    }

    /// Removes the journal files that no log needs any more, and says whether any are left. A missing
    /// folder may be restored, and so needs its records while `is_assigned` holds for its partition.
    /// Call only after [`Self::run_all`] and [`Self::finish`].
    pub async fn remove_files(
        &mut self,
        is_assigned: impl Fn(PartitionId) -> bool,
    ) -> Result<bool, LogError> {
        let mut waiting = BTreeSet::new();
        for (index, log) in self.logs.iter().enumerate() {
            if log.needs_records(&is_assigned).await {
                waiting.insert(index);
            }
        }
        for (name, needed_by) in &self.files {
            if needed_by.is_disjoint(&waiting) {
                self.data_dir.remove(name).await?;
            }
        }
        (self.files).retain(|(_, needed_by)| !needed_by.is_disjoint(&waiting));
        Ok(!self.files.is_empty())
    }
}
