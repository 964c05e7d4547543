//! The `synced-offsets` files, which hold each log's recovery point as of its last fsync. The
//! checkpoint file lags behind them.
//!
//! Without these files, synced records that are lost or damaged after a crash would look like a
//! torn write, and a removed folder like one that was never created. Each shard has a file with one
//! slot for each partition. A slot is written after the fsync and before the acknowledgement, so it
//! never overstates what is durable. The journal has the same evidence for its own records, so their
//! slots are written lazily.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;
use tokio::sync::{Mutex, OnceCell};
use uuid::Uuid;

use super::error::{AtPath, LogError};
use super::folder::Folder;
use super::snapshot::{decode_checksummed, encode_checksummed};
use crate::protocol::{Offset, PartitionId, TopicId};
use crate::runtime::{Disk, DiskFile};

const PREFIX: &str = "synced-offsets.";
const VERSION: i16 = 1;
/// A divisor of the sector size, so that a power cut cannot tear a slot.
const SLOT_BYTES: usize = 64;
const PADDING_BYTES: usize = 30;

/// One shard's file.
pub struct SyncedOffsets<D: Disk> {
    data_dir: Folder<D>,
    name: String,
    file: OnceCell<D::File>,
    positions: RefCell<HashMap<PartitionId, u64>>,
    free: RefCell<Vec<u64>>,
    end: Cell<u64>,
    /// The offsets that wait for the next [`Self::sync`].
    unwritten: RefCell<BTreeMap<PartitionId, Offset>>,
    /// Held while a slot is written, so that an older offset cannot land on a newer or a freed one.
    slot_writer: Mutex<()>,
}

impl<D: Disk> SyncedOffsets<D> {
    pub fn new(disk: D, data_dir: &Path, shard: usize) -> Self {
        let dir = data_dir.to_owned();
        Self {
            data_dir: Folder { disk, dir },
            name: format!("{PREFIX}{shard}"),
            file: OnceCell::new(),
            positions: RefCell::default(),
            free: RefCell::default(),
            end: Cell::new(0),
            unwritten: RefCell::default(),
            slot_writer: Mutex::new(()),
        }
    }

    /// The offset survives a process crash at once, and a power cut after [`Self::sync`].
    pub async fn record(&self, id: PartitionId, synced: Offset) -> Result<(), LogError> {
        let _slots = self.slot_writer.lock().await;
        self.unwritten.borrow_mut().remove(&id);
        self.write_slot(id, synced).await
    }

    /// The offset is written by the next [`Self::sync`].
    pub fn record_lazily(&self, id: PartitionId, synced: Offset) {
        self.unwritten.borrow_mut().insert(id, synced);
    }

    async fn write_slot(&self, id: PartitionId, synced: Offset) -> Result<(), LogError> {
        self.file.get_or_try_init(|| self.open()).await?;
        let new = || self.end.replace(self.end.get() + SLOT_BYTES as u64);
        let position = *(self.positions.borrow_mut().entry(id))
            .or_insert_with(|| self.free.borrow_mut().pop().unwrap_or_else(new));
        let slot = encode_checksummed(VERSION, |out| {
            out.put_u128(id.topic.0.as_u128());
            out.put_i32(id.index);
            out.put_i64(synced.0);
            out.put_bytes(0, PADDING_BYTES);
        });
        self.write(position, slot.into()).await
    }

    /// Frees the slot. Call when the partition's folder is deleted or set aside.
    pub async fn forget(&self, id: PartitionId) -> Result<(), LogError> {
        let _slots = self.slot_writer.lock().await;
        self.unwritten.borrow_mut().remove(&id);
        let Some(position) = self.positions.borrow_mut().remove(&id) else {
            return Ok(());
        };
        let written = self.write(position, vec![0; SLOT_BYTES].into()).await;
        self.free.borrow_mut().push(position);
        written
    }

    /// Makes the lazily recorded offsets survive a process crash.
    pub async fn write_lazy_records(&self) -> Result<(), LogError> {
        let ids = Vec::from_iter(self.unwritten.borrow().keys().copied());
        for id in ids {
            let _slots = self.slot_writer.lock().await;
            let synced = self.unwritten.borrow_mut().remove(&id);
            if let Some(synced) = synced {
                self.write_slot(id, synced).await?;
            }
            self.data_dir.disk.yield_if_needed().await;
        }
        Ok(())
    }

    pub async fn sync(&self) -> Result<(), LogError> {
        self.write_lazy_records().await?;
        let Some(file) = self.file.get() else {
            return Ok(());
        };
        file.sync_data().await.at(|| self.data_dir.path(&self.name))
    }

    /// Keeps the previous run's slots, since a full disk may have kept them out of the checkpoint.
    async fn open(&self) -> Result<D::File, LogError> {
        let file = self.data_dir.open_or_create(&self.name).await?;
        let size_bytes = file.size_bytes().await;
        let size_bytes = size_bytes.at(|| self.data_dir.path(&self.name))?;
        self.end.set(size_bytes.next_multiple_of(SLOT_BYTES as u64));
        self.data_dir.sync().await?;
        Ok(file)
    }

    async fn write(&self, position: u64, slot: Bytes) -> Result<(), LogError> {
        let file = self
            .file
            .get()
            .expect("it is opened before a slot is taken");
        let written = file.write_at(position, vec![slot]).await;
        written.at(|| self.data_dir.path(&self.name))
    }
}

/// The synced offsets that the shards of previous runs left.
pub struct PreviousSyncedOffsets<D> {
    data_dir: Folder<D>,
    names: Vec<String>,
    pub offsets: BTreeMap<PartitionId, Offset>,
}

impl<D: Disk> PreviousSyncedOffsets<D> {
    /// Skips slots that fail their checksum.
    pub async fn read(disk: D, data_dir: &Path) -> Result<Self, LogError> {
        let dir = data_dir.to_owned();
        let (data_dir, mut offsets) = (Folder { disk, dir }, BTreeMap::new());
        let names = data_dir.list().await?.into_iter().map(|entry| entry.name);
        let names: Vec<_> = names.filter(|name| name.starts_with(PREFIX)).collect();
        for name in &names {
            let bytes = data_dir.read(name).await?.unwrap_or_default();
            let slots = bytes.chunks_exact(SLOT_BYTES);
            for mut slot in slots.filter_map(|slot| decode_checksummed(VERSION, slot).ok()) {
                let id = PartitionId {
                    topic: TopicId(Uuid::from_u128(slot.get_u128())),
                    index: slot.get_i32(),
                };
                let known: &mut Offset = offsets.entry(id).or_default();
                *known = Offset(slot.get_i64()).max(*known);
            }
        }
        Ok(Self {
            data_dir,
            names,
            offsets,
        })
    }

    /// Removes the files. Call once their offsets are in the checkpoint file.
    pub async fn remove(self) -> Result<(), LogError> {
        for name in &self.names {
            self.data_dir.remove(name).await?;
        }
        Ok(())
    }
}
