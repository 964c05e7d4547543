//! Copies a log to a folder on another disk: most of it while the log is in use, and the rest once it
//! is closed.
//!
//! The bytes of a [`Segment`] never change. Whatever rewrites a file, such as compaction or a
//! truncation, makes a new `Segment`, which is then copied afresh.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use super::Log;
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::{Folder, LOG, file_name, parse_file_name};
use crate::storage::segment::Segment;

const CHUNK_BYTES: u64 = 1 << 20;
/// A larger backlog would delay the other fsyncs on the target's disk.
const MAX_UNSYNCED_BYTES: u64 = 8 << 20;
const INDEXES: [&str; 2] = ["index", "timeindex"];

/// Sets the pace of a copy.
pub trait CopyPace {
    /// The most to copy at a time.
    fn max_bytes(&self) -> u64;
    /// Called after each chunk. It may wait.
    fn note_copied(&self, size_bytes: u64) -> impl Future<Output = ()>;
}

struct FullSpeed;

impl CopyPace for FullSpeed {
    fn max_bytes(&self) -> u64 {
        CHUNK_BYTES
    }

    async fn note_copied(&self, _: u64) {}
}

pub struct FolderCopy<D: Disk> {
    target: Folder<D>,
    /// For each file, the segment that it was copied from, and its durable length.
    copied: BTreeMap<String, (Weak<Segment<D>>, u64)>,
}

impl<D: Disk> FolderCopy<D> {
    /// `dir` must be an empty folder.
    pub fn new(disk: D, dir: PathBuf) -> Self {
        Self {
            target: Folder { disk, dir },
            copied: BTreeMap::new(),
        }
    }

    /// Copies what the log has gained since the last call.
    pub async fn catch_up(&mut self, log: &Log<D>, pace: &impl CopyPace) -> Result<(), LogError> {
        let segments: Vec<_> = log.state.borrow().segments().cloned().collect();
        for (position, segment) in segments.iter().enumerate() {
            let name = file_name(segment.base, LOG);
            let rest = self.copied_bytes(&name, Some(segment))..segment.size_bytes.get();
            if rest.is_empty() {
                continue;
            }
            let file = match segment.file().await {
                Err(_) if segment.is_retired() => continue,
                opened => opened?,
            };
            (self.copy(&log.folder, &name, &file, rest.clone(), pace)).await?;
            self.copied.insert(name, (Rc::downgrade(segment), rest.end));
            if position + 1 < segments.len() {
                self.copy_indexes(log, segment).await;
            }
        }
        Ok(())
    }

    pub fn uncopied_bytes(&self, log: &Log<D>) -> u64 {
        let state = log.state.borrow();
        let copied = |segment: &Rc<Segment<D>>| {
            self.copied_bytes(&file_name(segment.base, LOG), Some(segment))
        };
        state
            .segments()
            .map(|it| it.size_bytes.get().saturating_sub(copied(it)))
            .sum()
    }

    /// This only shortens [`Self::finish`]. An index is a hint, so an outdated copy does no harm.
    async fn copy_indexes(&mut self, log: &Log<D>, segment: &Rc<Segment<D>>) {
        for name in INDEXES.map(|suffix| file_name(segment.base, suffix)) {
            if let Ok(file) = log.folder.open(&name, OpenMode::Existing).await
                && let Ok(size_bytes) = file.size_bytes().await
                && self
                    .copy(&log.folder, &name, &file, 0..size_bytes, &FullSpeed)
                    .await
                    .is_ok()
            {
                (self.copied).insert(name, (Rc::downgrade(segment), size_bytes));
            } else {
                self.copied.remove(&name);
            }
        }
    }

    /// Makes the target a durable copy of the folder of `log`, which [`Log::close`] has closed.
    pub async fn finish(&mut self, log: &Log<D>) -> Result<(), LogError> {
        let segments: BTreeMap<_, _> = (log
            .state
            .borrow()
            .segments()
            .map(|it| (it.base, it.clone())))
        .collect();
        let entries = log.folder.list().await?.into_iter();
        let files = BTreeMap::from_iter(
            entries
                .filter(|it| !it.is_dir)
                .map(|it| (it.name, it.size_bytes)),
        );
        for entry in self.target.list().await? {
            if !files.contains_key(&entry.name) {
                self.target.remove(&entry.name).await?;
            }
        }
        for (name, &size_bytes) in &files {
            let (base, suffix) = parse_file_name(name).unzip();
            let start = match self.copied_bytes(name, base.and_then(|it| segments.get(&it))) {
                copied if copied == size_bytes && copied > 0 => continue,
                copied if copied < size_bytes && suffix == Some(LOG) => copied,
                _ => 0,
            };
            let file = log.folder.open(name, OpenMode::Existing).await?;
            (self.copy(&log.folder, name, &file, start..size_bytes, &FullSpeed)).await?;
        }
        self.target.sync().await
    }

    fn copied_bytes(&self, name: &str, segment: Option<&Rc<Segment<D>>>) -> u64 {
        match self.copied.get(name).zip(segment) {
            Some(((from, size_bytes), segment)) if from.as_ptr() == Rc::as_ptr(segment) => {
                *size_bytes
            }
            _ => 0,
        }
    }

    /// Durably copies a range of `file`, which has this name in `source`. From 0, it replaces the file.
    async fn copy(
        &self,
        source: &Folder<D>,
        name: &str,
        file: &D::File,
        Range { start, end }: Range<u64>,
        pace: &impl CopyPace,
    ) -> Result<(), LogError> {
        let mode = match start {
            0 => OpenMode::Replace,
            _ => OpenMode::Existing,
        };
        let (copy, path) = (self.target.open(name, mode).await?, self.target.path(name));
        let (mut position, mut synced) = (start, start);
        while position < end {
            let length = (end - position).min(pace.max_bytes().clamp(1, CHUNK_BYTES));
            let read = file.read_at(position, length as usize).await;
            let bytes = read.at(|| source.path(name))?;
            if bytes.len() < length as usize {
                let reason = "the file has become shorter";
                return Err(LogError::damaged(source.path(name), position, reason));
            }
            copy.write_at(position, vec![bytes]).await.at(|| &path)?;
            position += length;
            if position - synced >= MAX_UNSYNCED_BYTES {
                copy.sync_data().await.at(|| &path)?;
                synced = position;
            }
            pace.note_copied(length).await;
        }
        copy.sync_data().await.at(|| &path)
    }
}
