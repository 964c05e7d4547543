//! A partition's folder: Kafka's names for the folder and its files, and whole-file I/O.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::error::{AtPath, LogError};
use super::open_files::small_file_permit;
use crate::protocol::{Offset, TopicId};
use crate::runtime::{DirEntry, Disk, DiskFile, OpenMode};

pub const LOG: &str = "log";
pub(super) const PARTITION_METADATA_FILE: &str = "partition.metadata";

const MAX_NAME_BYTES: usize = 255;
/// The bits in two base64 characters of a topic id.
const MAX_CORRUPT_BITS: u32 = 12;

/// The kind of a folder in the data directory, by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderName<'a> {
    Partition {
        topic: &'a str,
        index: i32,
    },
    /// Renamed because the cluster metadata has no such replica.
    Stray,
    /// A replica on its way from another directory. A long topic name is cut short.
    Future {
        topic: &'a str,
        index: i32,
    },
    /// Waiting to be removed.
    Deleted,
    Other,
}

impl<'a> FolderName<'a> {
    pub fn parse(name: &'a str) -> Self {
        match name.rsplit_once('-') {
            Some((rest, "stray")) if has_unique_part(rest) => Self::Stray,
            Some((rest, "delete")) if has_unique_part(rest) => Self::Deleted,
            Some((rest, "future")) if has_unique_part(rest) => {
                match rest.rsplit_once('.').map(|(name, _)| Self::parse(name)) {
                    Some(Self::Partition { topic, index }) => Self::Future { topic, index },
                    _ => Self::Other,
                }
            }
            Some((topic, digits)) if !topic.is_empty() => match digits.parse::<i32>() {
                Ok(index) if index.to_string() == digits => Self::Partition { topic, index },
                _ => Self::Other,
            },
            _ => Self::Other,
        }
    }
}

fn has_unique_part(name: &str) -> bool {
    name.rsplit_once('.')
        .is_some_and(|(_, id)| id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

pub fn partition_name(topic: &str, index: i32) -> String {
    format!("{topic}-{index}")
}

/// A unique name for a folder that the cluster metadata does not account for.
pub fn stray_name(topic: &str, index: i32) -> String {
    unique_name(topic, index, "stray")
}

/// A unique name for a folder that is waiting to be removed.
pub fn deleted_name(topic: &str, index: i32) -> String {
    unique_name(topic, index, "delete")
}

/// A unique name for the copy of a replica that is moving to another directory.
pub fn future_name(topic: &str, index: i32) -> String {
    unique_name(topic, index, "future")
}

fn unique_name(topic: &str, index: i32, state: &str) -> String {
    // `fastrand` can be seeded, so that a simulation replays with the same names.
    let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid();
    let suffix = format!("-{index}.{}-{state}", id.simple());
    let kept = topic.floor_char_boundary(MAX_NAME_BYTES - suffix.len());
    format!("{}{suffix}", &topic[..kept])
}

/// The topic id in the folder's `partition.metadata`. `None` if there is none, as after a crash
/// while the folder was being created.
pub async fn read_topic_id<D: Disk>(disk: &D, dir: &Path) -> Result<Option<TopicId>, LogError> {
    let bytes = read_file(disk, &dir.join(PARTITION_METADATA_FILE)).await?;
    Ok(bytes.and_then(|bytes| parse_topic_id(&bytes)))
}

/// Like [`read_topic_id`], but an id that differs from `expected` in only a few bits counts as a
/// damaged file and gives `None`. Two random topic ids differ in about 60 bits.
pub async fn read_owner<D: Disk>(
    disk: &D,
    dir: &Path,
    expected: TopicId,
) -> Result<Option<TopicId>, LogError> {
    let differing_bits = |id: &TopicId| (id.0.as_u128() ^ expected.0.as_u128()).count_ones();
    let id = read_topic_id(disk, dir).await?;
    Ok(id.filter(|id| !(1..=MAX_CORRUPT_BITS).contains(&differing_bits(id))))
}

pub(super) fn parse_topic_id(identity: &[u8]) -> Option<TopicId> {
    let text = str::from_utf8(identity).ok()?;
    TopicId::parse(text.strip_prefix("version: 0\ntopic_id: ")?.trim_end())
}

pub(super) fn partition_metadata_text(topic: TopicId) -> String {
    format!("version: 0\ntopic_id: {topic}")
}

pub fn file_name(offset: Offset, suffix: &str) -> String {
    format!("{:020}.{suffix}", offset.0)
}

/// Splits `00000000000000000042.log` into its offset and all that follows the first dot.
pub fn parse_file_name(name: &str) -> Option<(Offset, &str)> {
    let (digits, suffix) = name.split_once('.')?;
    if digits.len() != 20 || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some((Offset(digits.parse().ok()?), suffix))
}

/// The whole file, or `None` if it is missing.
pub(super) async fn read_file<D: Disk>(disk: &D, path: &Path) -> Result<Option<Bytes>, LogError> {
    let read = async {
        let file = disk.open(path, OpenMode::Existing).await?;
        match file.size_bytes().await? {
            0 => Ok(Bytes::new()),
            size_bytes => file.read_at(0, size_bytes as usize).await,
        }
    };
    match read.await.at(|| path) {
        Err(error) if error.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}

/// Whether a write is followed by an fsync of the file. The directory entry needs its own fsync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Durability {
    Synced,
    Cached,
}

impl Durability {
    async fn apply(self, file: &impl DiskFile) -> std::io::Result<()> {
        match self {
            Self::Synced => file.sync_data().await,
            Self::Cached => Ok(()),
        }
    }
}

async fn write_file<D: Disk>(
    disk: &D,
    path: &Path,
    bytes: Bytes,
    durability: Durability,
) -> Result<(), LogError> {
    let write = async {
        let file = disk.open(path, OpenMode::Replace).await?;
        file.write_at(0, vec![bytes]).await?;
        durability.apply(&file).await
    };
    write.await.at(|| path)
}

/// Replaces a file durably. A crash leaves the old contents or the new.
pub(super) async fn replace_file<D: Disk>(
    disk: &D,
    path: &Path,
    bytes: Bytes,
) -> Result<(), LogError> {
    let temporary = path.with_added_extension("tmp");
    write_file(disk, &temporary, bytes, Durability::Synced).await?;
    disk.rename(&temporary, path).await.at(|| path)?;
    let dir = parent_of(path);
    disk.sync_dir(dir).await.at(|| dir)
}

pub(super) fn parent_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// One partition's folder on a disk.
pub(super) struct Folder<D> {
    pub disk: D,
    pub dir: PathBuf,
}

impl<D: Disk> Folder<D> {
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub async fn open(&self, name: &str, mode: OpenMode) -> Result<D::File, LogError> {
        let path = self.path(name);
        self.disk.open(&path, mode).await.at(|| &path)
    }

    pub async fn open_or_create(&self, name: &str) -> Result<D::File, LogError> {
        match self.open(name, OpenMode::Existing).await {
            Err(error) if error.is_not_found() => self.open(name, OpenMode::Replace).await,
            opened => opened,
        }
    }

    pub async fn list(&self) -> Result<Vec<DirEntry>, LogError> {
        self.disk.list_dir(&self.dir).await.at(|| &self.dir)
    }

    pub async fn read(&self, name: &str) -> Result<Option<Bytes>, LogError> {
        read_file(&self.disk, &self.path(name)).await
    }

    pub async fn write(
        &self,
        name: &str,
        bytes: impl Into<Bytes>,
        durability: Durability,
    ) -> Result<(), LogError> {
        let _permit = small_file_permit().await;
        write_file(&self.disk, &self.path(name), bytes.into(), durability).await
    }

    /// Durably replaces a file of less than a sector. It is never emptied first, so if it already has
    /// these bytes, no failure or crash can take them.
    pub async fn overwrite(&self, name: &str, bytes: impl Into<Bytes>) -> Result<(), LogError> {
        let (bytes, _permit) = (bytes.into(), small_file_permit().await);
        let (file, size_bytes) = (self.open_or_create(name).await?, bytes.len() as u64);
        let write = async {
            file.write_at(0, vec![bytes]).await?;
            if file.size_bytes().await? > size_bytes {
                file.truncate(size_bytes).await?;
            }
            file.sync_data().await
        };
        write.await.at(|| self.path(name))
    }

    /// Writes `bytes` at `position`, keeping what is before it. With `has_trailing_bytes` the file
    /// may be longer than `position`, and is truncated first.
    pub async fn write_from(
        &self,
        name: &str,
        position: u64,
        bytes: Bytes,
        has_trailing_bytes: bool,
        durability: Durability,
    ) -> Result<(), LogError> {
        let mode = match position {
            0 => OpenMode::Replace,
            _ => OpenMode::Existing,
        };
        let file = self.open(name, mode).await?;
        let write = async {
            if has_trailing_bytes {
                file.truncate(position).await?;
            }
            if !bytes.is_empty() {
                file.write_at(position, vec![bytes]).await?;
            }
            durability.apply(&file).await
        };
        write.await.at(|| self.path(name))
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<(), LogError> {
        let (from, to) = (self.path(from), self.path(to));
        self.disk.rename(&from, &to).await.at(|| &from)
    }

    /// Succeeds if the file is gone already.
    pub async fn remove(&self, name: &str) -> Result<(), LogError> {
        let path = self.path(name);
        match self.disk.remove_file(&path).await.at(|| &path) {
            Err(error) if error.is_not_found() => Ok(()),
            result => result,
        }
    }

    /// Removes those files named `OFFSET.SUFFIX` that `should_remove` selects.
    pub async fn remove_where(
        &self,
        should_remove: impl Fn(Offset, &str) -> bool,
    ) -> Result<(), LogError> {
        for entry in self.list().await? {
            if parse_file_name(&entry.name)
                .is_some_and(|(offset, suffix)| should_remove(offset, suffix))
            {
                self.remove(&entry.name).await?;
            }
        }
        Ok(())
    }

    pub async fn sync(&self) -> Result<(), LogError> {
        let _permit = small_file_permit().await;
        self.disk.sync_dir(&self.dir).await.at(|| &self.dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folder_names_are_told_apart() {
        let partition = |topic, index| FolderName::Partition { topic, index };
        assert_eq!(FolderName::parse("a-b-12"), partition("a-b", 12));
        assert_eq!(FolderName::parse("x-delete-0"), partition("x-delete", 0));
        assert_eq!(FolderName::parse(&stray_name("t", 3)), FolderName::Stray);
        let (topic, index) = ("a.b", 3);
        let future = FolderName::Future { topic, index };
        assert_eq!(FolderName::parse(&future_name(topic, index)), future);
        for other in ["lost+found", "-1", "t-01", "t-+1", "t-", "notes-delete"] {
            assert_eq!(FolderName::parse(other), FolderName::Other, "{other}");
        }
    }

    #[test]
    fn the_longest_topic_still_gets_a_legal_name_for_deletion() {
        let name = deleted_name(&"t".repeat(249), 99_999);
        assert_eq!(name.len(), MAX_NAME_BYTES);
        assert_eq!(FolderName::parse(&name), FolderName::Deleted);
    }
}
