//! The file `replica-dirs`, which says in which of a broker's directories each replica is.
//!
//! A directory that has been away may hold an outdated copy of a replica that was rebuilt elsewhere,
//! and a replica that is not found may be in a directory that is away. Only this file tells such cases
//! apart. It is kept with the metadata. It has one slot for each replica, which is overwritten in
//! place, so a replica can move while this file's disk is full.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use uuid::Uuid;

use super::error::{AtPath, LogError};
use super::folder::{Folder, replace_file};
use super::snapshot::{decode_checksummed, encode_checksummed};
use crate::protocol::{PartitionId, TopicId};
use crate::runtime::{Disk, DiskFile, OpenMode};

pub const FILE: &str = "replica-dirs";
const VERSION: i16 = 1;
/// A version, a checksum, a topic id, a partition index and a directory id.
const USED_BYTES: usize = 42;

pub struct ReplicaDirs<D> {
    folder: Folder<D>,
    /// Each replica's slot and directory id.
    entries: BTreeMap<PartitionId, (usize, Uuid)>,
    bytes: Vec<u8>,
    free: BTreeSet<usize>,
    /// The slots that may differ on disk.
    changed: BTreeSet<usize>,
    exists: bool,
    stored_bytes: usize,
    /// Whether a replica without an entry is known to have no folder.
    pub is_complete: bool,
}

impl<D: Disk> ReplicaDirs<D> {
    /// A divisor of the sector size, so that a power cut cannot tear a slot.
    const SLOT_BYTES: usize = if D::SECTOR_BYTES < 64 {
        D::SECTOR_BYTES as usize
    } else {
        64
    };

    /// The entries of the file's undamaged slots.
    pub fn parse(bytes: &[u8]) -> BTreeMap<PartitionId, Uuid> {
        (bytes.chunks_exact(Self::SLOT_BYTES).filter_map(decode)).collect()
    }

    pub async fn load(disk: D, metadata_dir: &Path) -> Result<Self, LogError> {
        let dir = metadata_dir.to_owned();
        let folder = Folder { disk, dir };
        let read = folder.read(FILE).await?;
        let mut loaded = Self {
            folder,
            entries: BTreeMap::new(),
            free: BTreeSet::new(),
            changed: BTreeSet::new(),
            exists: read.is_some(),
            stored_bytes: 0,
            is_complete: read.is_some(),
            bytes: read.unwrap_or_default().into(),
        };
        let size_bytes = loaded.bytes.len().next_multiple_of(Self::SLOT_BYTES);
        loaded.bytes.resize(size_bytes, 0);
        loaded.stored_bytes = size_bytes;
        for (slot, bytes) in loaded.bytes.chunks_exact_mut(Self::SLOT_BYTES).enumerate() {
            // What was read may be only in the page cache, so the first commit writes it all.
            loaded.changed.insert(slot);
            match decode(bytes) {
                Some((id, dir)) if !loaded.entries.contains_key(&id) => {
                    loaded.entries.insert(id, (slot, dir));
                }
                _ => {
                    loaded.is_complete &= bytes.iter().all(|byte| *byte == 0);
                    bytes.fill(0);
                    loaded.free.insert(slot);
                }
            }
        }
        Ok(loaded)
    }

    pub fn get(&self, id: PartitionId) -> Option<Uuid> {
        self.entries.get(&id).map(|(_, dir)| *dir)
    }

    pub fn entries(&self) -> impl Iterator<Item = (PartitionId, Uuid)> {
        self.entries.iter().map(|(id, (_, dir))| (*id, *dir))
    }

    pub fn set(&mut self, id: PartitionId, dir: Uuid) {
        let slot = match self.entries.get(&id) {
            Some((slot, _)) => *slot,
            None => (self.free.pop_first()).unwrap_or(self.bytes.len() / Self::SLOT_BYTES),
        };
        self.entries.insert(id, (slot, dir));
        let bytes = encode_checksummed(VERSION, |out| {
            out.put_u128(id.topic.0.as_u128());
            out.put_i32(id.index);
            out.put_u128(dir.as_u128());
        });
        self.fill(slot, &bytes);
    }

    pub fn remove(&mut self, id: PartitionId) {
        if let Some((slot, _)) = self.entries.remove(&id) {
            self.fill(slot, &[0; USED_BYTES]);
        }
    }

    fn fill(&mut self, slot: usize, bytes: &[u8]) {
        let start = slot * Self::SLOT_BYTES;
        (self.bytes).resize(self.bytes.len().max(start + Self::SLOT_BYTES), 0);
        self.bytes[start..start + USED_BYTES].copy_from_slice(bytes);
        self.changed.insert(slot);
    }

    /// Makes the changes durable. After an error each of them may be. The next call writes them again,
    /// but for new entries that would lengthen the file, and so fail again on a full disk.
    pub async fn commit(&mut self) -> Result<(), LogError> {
        let written = self.write().await;
        if written.is_err() {
            let slots = self.stored_bytes / Self::SLOT_BYTES;
            self.bytes.truncate(self.stored_bytes);
            self.entries.retain(|_, (slot, _)| *slot < slots);
            self.changed.retain(|slot| *slot < slots);
        }
        self.stored_bytes = self.bytes.len();
        written
    }

    async fn write(&mut self) -> Result<(), LogError> {
        let path = self.folder.path(FILE);
        let slots = self.changed.first().zip(self.changed.last());
        if !self.exists {
            replace_file(&self.folder.disk, &path, self.bytes.clone().into()).await?;
        } else if let Some((first, last)) = slots {
            let range = first * Self::SLOT_BYTES..(last + 1) * Self::SLOT_BYTES;
            let file = self.folder.open(FILE, OpenMode::Existing).await?;
            let (position, bytes) = (
                range.start as u64,
                Bytes::copy_from_slice(&self.bytes[range]),
            );
            file.write_at(position, vec![bytes]).await.at(|| &path)?;
            file.sync_data().await.at(|| &path)?;
        }
        self.exists = true;
        for slot in std::mem::take(&mut self.changed) {
            if decode(&self.bytes[slot * Self::SLOT_BYTES..]).is_none() {
                self.free.insert(slot);
            }
        }
        Ok(())
    }
}

fn decode(slot: &[u8]) -> Option<(PartitionId, Uuid)> {
    let mut body = decode_checksummed(VERSION, &slot[..USED_BYTES]).ok()?;
    let id = PartitionId {
        topic: TopicId(Uuid::from_u128(body.get_u128())),
        index: body.get_i32(),
    };
    Some((id, Uuid::from_u128(body.get_u128())))
}
