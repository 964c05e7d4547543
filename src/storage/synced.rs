//! The `synced-offsets` files, which hold each log's recovery point as of its last sync. The
//! checkpoint file lags behind them.
//!
//! Without these files, synced records that are lost or damaged after a crash would look like a
//! torn write, and a removed folder like one that was never created. Each shard has a file with one
//! slot for each partition. A slot is written after the sync and before the acknowledgement, so it
//! never overstates what is durable.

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
use crate::log_throttle::warn_throttled;
use crate::protocol::{Offset, PartitionId, TopicId};
use crate::runtime::{Disk, DiskFile, Signal};
use crate::safety_rule::SafetyRule;

const PREFIX: &str = "synced-offsets.";
const VERSION: i16 = 1;
/// A divisor of the sector size, so that a power cut cannot tear a slot.
const SLOT_BYTES: usize = 64;
const PADDING_BYTES: usize = 30;
/// Writing the unchanged slots in a gap of this size costs less than another system call.
const MAX_GAP_BYTES: usize = 16 << 10;

/// One shard's file. The records are on disk either way, so a failure here only weakens the checks of
/// the next recovery, and is only logged.
pub struct SyncedOffsets<D: Disk> {
    data_dir: Folder<D>,
    name: String,
    /// With the position of this run's first slot.
    file: OnceCell<(D::File, u64)>,
    slots: RefCell<Slots>,
    /// Held while slots are written, so that an older offset cannot land on a newer one.
    slot_writer: Mutex<()>,
    needs_sync: Cell<bool>,
    written: Signal,
}

/// This run's part of the file. Slots are known by their position in it.
#[derive(Default)]
struct Slots {
    bytes: Vec<u8>,
    positions: HashMap<PartitionId, usize>,
    free: Vec<usize>,
    changed: Vec<usize>,
}

impl Slots {
    fn replace(&mut self, position: usize, slot: &[u8]) {
        let end = position + SLOT_BYTES;
        self.bytes.resize(self.bytes.len().max(end), 0);
        self.bytes[position..end].copy_from_slice(slot);
        self.changed.push(position);
    }

    fn change_all(&mut self) {
        self.changed
            .extend((0..self.bytes.len()).step_by(SLOT_BYTES));
    }

    /// The runs of bytes to write, with their positions.
    fn take_changes(&mut self) -> Vec<(usize, Bytes)> {
        self.changed.sort_unstable();
        self.changed.dedup();
        let runs = self.changed.chunk_by(|a, b| b - a <= MAX_GAP_BYTES);
        let copy = |run: &[usize]| {
            let bytes = &self.bytes[run[0]..run[run.len() - 1] + SLOT_BYTES];
            (run[0], Bytes::copy_from_slice(bytes))
        };
        let changes = runs.map(copy).collect();
        self.changed.clear();
        changes
    }
}

impl<D: Disk> SyncedOffsets<D> {
    pub fn new(disk: D, data_dir: &Path, shard: usize) -> Self {
        let dir = data_dir.to_owned();
        Self {
            data_dir: Folder { disk, dir },
            name: format!("{PREFIX}{shard}"),
            file: OnceCell::new(),
            slots: RefCell::default(),
            slot_writer: Mutex::new(()),
            needs_sync: Cell::new(false),
            written: Signal::default(),
        }
    }

    /// Call after each sync of a log, before any write that it covers is acknowledged. The offset
    /// survives a process crash at once, and a power cut after [`Self::sync_after`].
    pub async fn record(&self, id: PartitionId, synced: Offset) {
        self.record_all([(id, synced)]).await;
    }

    pub async fn record_all(&self, offsets: impl IntoIterator<Item = (PartitionId, Offset)>) {
        (offsets.into_iter()).for_each(|(id, synced)| self.set(id, synced));
        self.write_changes().await;
    }

    fn set(&self, id: PartitionId, synced: Offset) {
        if !SafetyRule::SyncedOffsets.holds() {
            return;
        }
        let slots = &mut *self.slots.borrow_mut();
        let new = || slots.free.pop().unwrap_or(slots.bytes.len());
        let position = *slots.positions.entry(id).or_insert_with(new);
        let slot = encode_checksummed(VERSION, |out| {
            out.put_u128(id.topic.0.as_u128());
            out.put_i32(id.index);
            out.put_i64(synced.0);
            out.put_bytes(0, PADDING_BYTES);
        });
        slots.replace(position, &slot);
    }

    /// Frees the slot. Call when the partition's folder is deleted or set aside.
    pub async fn forget(&self, id: PartitionId) {
        {
            let slots = &mut *self.slots.borrow_mut();
            if let Some(position) = slots.positions.remove(&id) {
                slots.replace(position, &[0; SLOT_BYTES]);
                slots.free.push(position);
            }
        }
        self.write_changes().await;
    }

    async fn write_changes(&self) {
        let _slots = self.slot_writer.lock().await;
        let changes = self.slots.borrow_mut().take_changes();
        for (position, bytes) in changes {
            let slots = (position..position + bytes.len()).step_by(SLOT_BYTES);
            let write = async {
                let (file, start) = self.file.get_or_try_init(|| Box::pin(self.open())).await?;
                let written = file.write_at(start + position as u64, vec![bytes]).await;
                written.at(|| self.data_dir.path(&self.name))
            };
            // The next write tries again, or a freed slot would keep its offset.
            let retry = |_: &_| self.slots.borrow_mut().changed.extend(slots);
            warn_of_failure(write.await.inspect_err(retry));
            if !self.needs_sync.replace(true) {
                self.written.notify();
            }
        }
    }

    /// Waits until a slot is written, and fsyncs the file once `delay` has ended.
    pub async fn sync_after(&self, delay: impl AsyncFnOnce()) {
        self.written.wait_until(|| self.needs_sync.get()).await;
        delay().await;
        self.sync().await;
    }

    /// After a failed write or fsync, it writes the slots again, which makes another sync due.
    pub async fn sync(&self) {
        self.needs_sync.set(false);
        if let Some((file, _)) = self.file.get() {
            let synced = file.sync_data().await.at(|| self.data_dir.path(&self.name));
            // Linux marks the pages clean, and would lose them when it evicts them.
            warn_of_failure(synced.inspect_err(|_| self.slots.borrow_mut().change_all()));
        }
        self.write_changes().await;
    }

    /// Keeps the previous run's slots, since a full disk may have kept them out of the checkpoint.
    async fn open(&self) -> Result<(D::File, u64), LogError> {
        let file = self.data_dir.open_or_create(&self.name).await?;
        let size_bytes = file.size_bytes().await;
        let size_bytes = size_bytes.at(|| self.data_dir.path(&self.name))?;
        self.data_dir.sync().await?;
        Ok((file, size_bytes.next_multiple_of(SLOT_BYTES as u64)))
    }
}

fn warn_of_failure(result: Result<(), LogError>) {
    if let Err(error) = result {
        warn_throttled!("cannot note how far a log is synced: {error}");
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

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;
    use crate::storage::sim::SimDisk;

    #[test]
    fn a_slot_outlasts_a_failed_write_and_a_failed_fsync() {
        for (writes, syncs) in [(1.0, 0.0), (0.0, 1.0)] {
            let (disk, root) = (SimDisk::new(0), Path::new("/"));
            let (topic, index) = (TopicId(Uuid::from_u128(7)), 0);
            let (id, synced) = (
                PartitionId { topic, index },
                SyncedOffsets::new(disk.clone(), root, 0),
            );
            block_on(synced.record(id, Offset(1)));
            disk.faults().writes = writes;
            block_on(synced.record(id, Offset(2)));
            disk.faults().syncs = syncs;
            block_on(synced.sync());
            *disk.faults() = Default::default();
            (0..2).for_each(|_| block_on(synced.sync()));
            disk.cut_power();
            let found = block_on(PreviousSyncedOffsets::read(disk, root)).unwrap();
            assert_eq!(found.offsets.get(&id), Some(&Offset(2)));
        }
    }
}
