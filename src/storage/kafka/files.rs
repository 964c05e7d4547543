//! The files of one of Kafka's partition folders, as they are once an interrupted compaction or
//! deletion is finished. Nothing here writes.
//!
//! Kafka's cleaner writes `*.cleaned` files, renames them to `*.swap` from the highest offset down,
//! renames the old segments to `*.deleted`, and then drops the suffix `.swap`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;

use super::edit::FileEdit;
use crate::protocol::Offset;
use crate::runtime::{DirEntry, Disk, OpenMode};
use crate::storage::error::LogError;
use crate::storage::folder::{Folder, LOG, file_name, parse_file_name};
use crate::storage::scan::Scanner;

const SWAP: &str = ".swap";
const CLEANED: &str = ".cleaned";
const DELETED: &str = ".deleted";

struct StoredFile {
    /// The name that the file has now.
    name: String,
    size_bytes: u64,
}

pub(super) struct KafkaFiles<D> {
    pub folder: Folder<D>,
    /// The files that are named after an offset, by their final suffix and that offset.
    files: BTreeMap<(String, Offset), StoredFile>,
    /// The names of the files that Kafka would delete at its next start.
    obsolete: Vec<String>,
    pub entries: Vec<DirEntry>,
}

impl<D: Disk> KafkaFiles<D> {
    pub async fn list(folder: Folder<D>) -> Result<Self, LogError> {
        let entries = folder.list().await?;
        let named = (entries.iter()).filter_map(|it| Some((parse_file_name(&it.name)?, it)));
        let cleaned = named
            .clone()
            .filter(|((_, suffix), _)| suffix.ends_with(CLEANED));
        let first_cleaned = cleaned.map(|((offset, _), _)| offset).min();
        let (mut files, mut swaps, mut obsolete) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for ((offset, suffix), entry) in named {
            let (name, size_bytes) = (entry.name.clone(), entry.size_bytes);
            let file = StoredFile { name, size_bytes };
            match suffix.strip_suffix(SWAP) {
                Some(_) if first_cleaned.is_some_and(|it| it <= offset) => obsolete.push(file.name),
                Some(suffix) => _ = swaps.insert((suffix.to_owned(), offset), file),
                None if suffix.ends_with(CLEANED) || suffix.ends_with(DELETED) => {
                    obsolete.push(file.name)
                }
                None => _ = files.insert((suffix.to_owned(), offset), file),
            }
        }
        let replaced = replaced_offsets(&folder, &swaps).await?;
        let is_replaced = |key: &(String, Offset), _: &mut StoredFile| {
            // A producer snapshot stays true of its offset, whatever compaction removes.
            replaced.contains(&key.1) && !swaps.contains_key(key) && key.0 != "snapshot"
        };
        obsolete.extend(files.extract_if(.., is_replaced).map(|(_, file)| file.name));
        files.extend(swaps);
        Ok(Self {
            folder,
            files,
            obsolete,
            entries,
        })
    }

    /// The edits that give each file its final name, once the folder is at `dir`.
    pub fn clean_up(&self, dir: &Path) -> Vec<FileEdit> {
        let removals = (self.obsolete.iter()).map(|name| FileEdit::remove_file(dir.join(name)));
        let renames = self.files.values().filter_map(|file| {
            let to = dir.join(file.name.strip_suffix(SWAP)?);
            Some(FileEdit::rename_over(dir.join(&file.name), to))
        });
        removals.chain(renames).collect()
    }

    /// Each file's offset and final suffix.
    pub fn all(&self) -> impl Iterator<Item = (Offset, &str)> {
        self.files
            .keys()
            .map(|(suffix, offset)| (*offset, &**suffix))
    }

    /// The offsets of the files with this suffix, in ascending order.
    pub fn offsets(&self, suffix: &str) -> Vec<Offset> {
        let found = self.all().filter(|(_, other)| *other == suffix);
        found.map(|(offset, _)| offset).collect()
    }

    fn get(&self, offset: Offset, suffix: &str) -> Option<&StoredFile> {
        self.files.get(&(suffix.to_owned(), offset))
    }

    pub fn size_bytes(&self, offset: Offset, suffix: &str) -> Option<u64> {
        self.get(offset, suffix).map(|file| file.size_bytes)
    }

    pub async fn open(&self, offset: Offset, suffix: &str) -> Result<D::File, LogError> {
        let stored = self.get(offset, suffix).map(|file| file.name.clone());
        let name = stored.unwrap_or_else(|| file_name(offset, suffix));
        self.folder.open(&name, OpenMode::Existing).await
    }

    /// A missing file is empty.
    pub async fn read(&self, offset: Offset, suffix: &str) -> Result<Bytes, LogError> {
        match self.get(offset, suffix).filter(|file| file.size_bytes > 0) {
            Some(file) => Ok(self.folder.read(&file.name).await?.unwrap_or_default()),
            None => Ok(Bytes::new()),
        }
    }
}

/// From the first offset of the swapped segments to the end of their last batch.
async fn replaced_offsets<D: Disk>(
    folder: &Folder<D>,
    swaps: &BTreeMap<(String, Offset), StoredFile>,
) -> Result<Range<Offset>, LogError> {
    let mut replaced = Offset(i64::MAX)..Offset(0);
    for ((_, base), swap) in swaps.iter().filter(|((suffix, _), _)| suffix == LOG) {
        let file = folder.open(&swap.name, OpenMode::Existing).await?;
        let mut scanner = Scanner::new(folder, *base, file, 0..swap.size_bytes);
        while scanner.next().await?.is_some() {}
        let end = scanner.next_offset.unwrap_or(*base);
        replaced = replaced.start.min(*base)..replaced.end.max(end);
    }
    Ok(replaced)
}
