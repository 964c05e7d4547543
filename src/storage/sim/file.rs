//! Reads, writes and fsyncs of one file on the simulated disk.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::{Change, Inode, SECTOR_BYTES, SimDisk};
use crate::runtime::{Disk, DiskFile, FileTail, ReadSource};
use crate::storage::error::EIO;

/// An open file of a [`SimDisk`].
#[derive(Clone)]
pub struct SimFile {
    pub(super) disk: SimDisk,
    pub(super) inode: Rc<RefCell<Inode>>,
    pub(super) is_segment: bool,
    pub(super) is_direct: bool,
    /// Shared by the clones of one open file, so that open files can be counted by it.
    pub(super) tail: Arc<FileTail>,
}

impl SimFile {
    async fn read_file(
        &self,
        buffer: &mut BytesMut,
        position: u64,
        length: usize,
    ) -> io::Result<usize> {
        self.disk.begin().await?;
        let inode = self.inode.borrow();
        if let Some((at, size_bytes)) = self.disk.faults().bad_sector
            && inode.cached.len() as u64 == size_bytes
            && (position..position + length as u64).contains(&at)
        {
            return Err(io::Error::from_raw_os_error(EIO));
        }
        let rest = inode.cached.get(position as usize..).unwrap_or_default();
        let bytes = &rest[..length.min(rest.len())];
        buffer.extend_from_slice(bytes);
        let counts = &mut self.disk.0.borrow_mut().counts;
        counts.reads += 1;
        counts.read_bytes += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl DiskFile for SimFile {
    async fn size_bytes(&self) -> io::Result<u64> {
        self.disk.begin().await?;
        Ok(self.inode.borrow().cached.len() as u64)
    }

    fn tail(&self) -> &Arc<FileTail> {
        &self.tail
    }

    async fn reopen_direct(&self) -> Option<Self> {
        self.disk.begin_change().await.ok()?;
        let mut direct = self.clone();
        direct.is_direct = true;
        Some(direct)
    }

    async fn read_from(
        &self,
        source: ReadSource,
        position: u64,
        length: usize,
    ) -> io::Result<Bytes> {
        let mut buffer = BytesMut::new();
        let read_file = async |buffer: &mut _, at, length| self.read_file(buffer, at, length).await;
        // A checker sees what is stored.
        let is_observed = self.disk.0.borrow().is_observed;
        let source = if is_observed {
            ReadSource::File
        } else {
            source
        };
        (self
            .tail
            .read(&mut buffer, position, length, source, read_file))
        .await?;
        Ok(buffer.freeze())
    }

    async fn write_at(&self, position: u64, parts: Vec<Bytes>) -> io::Result<()> {
        let mut edges = parts.iter().map(Bytes::len).chain([position as usize]);
        assert!(!self.is_direct || edges.all(|at| at.is_multiple_of(SimDisk::BLOCK_BYTES)));
        let operation = self.disk.begin().await?;
        self.disk.0.borrow_mut().counts.writes += 1;
        self.disk.0.borrow_mut().counts.direct_segment_writes +=
            u64::from(self.is_direct && self.is_segment);
        let mut bytes = parts.concat();
        let mut result = self.disk.risk(|faults| faults.writes);
        if result.is_err() {
            bytes.truncate(self.disk.0.borrow_mut().rng.usize(..=bytes.len()));
        }
        let limit = self.inode.borrow().used_bytes() + self.disk.free_bytes();
        if position + bytes.len() as u64 > limit {
            bytes.truncate(limit.saturating_sub(position) as usize);
            result = Err(ErrorKind::StorageFull.into());
        }
        if !bytes.is_empty() {
            let write = Change::Write(position as usize, bytes);
            self.inode.borrow_mut().change(operation, write);
        }
        result
    }

    async fn sync_data(&self) -> io::Result<()> {
        let asked = self.disk.now();
        self.disk.begin_operation(true).await?;
        self.disk.0.borrow_mut().counts.file_syncs += 1;
        let result = self.disk.risk(|faults| faults.syncs);
        let Inode {
            cached,
            durable,
            unsynced,
            ..
        } = &mut *self.inode.borrow_mut();
        // Write-back loses what has arrived by the time it fails, whenever the sync was asked for.
        let covered = |(made, _): &mut (u64, Change)| *made <= asked || result.is_err();
        for (_, change) in unsynced.extract_if(.., covered) {
            match change {
                Change::Write(at, bytes) if result.is_err() => {
                    durable.resize(durable.len().max(at + bytes.len()), 0);
                }
                // A sector is written whole, with any bytes of it that a failed fsync had dropped.
                Change::Write(at, mut bytes) => {
                    let end = at + bytes.len();
                    let rest = end..end.next_multiple_of(SECTOR_BYTES).min(durable.len());
                    bytes.extend(cached.get(rest).unwrap_or_default());
                    Change::Write(at, bytes).apply(durable);
                }
                change => change.apply(durable),
            }
        }
        result
    }

    async fn write_synced(&self, position: u64, bytes: Bytes) -> io::Result<()> {
        self.write_at(position, vec![bytes]).await?;
        self.sync_data().await
    }

    async fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        let operation = self.disk.begin_change().await?;
        let mut inode = self.inode.borrow_mut();
        let splits_page = self.is_segment
            && size_bytes < inode.cached.len() as u64
            && !size_bytes.is_multiple_of(SimDisk::largest_page_bytes());
        self.disk.0.borrow_mut().counts.split_pages += u64::from(splits_page);
        inode.change(operation, Change::Resize(size_bytes as usize));
        inode.reserved_bytes = 0;
        Ok(())
    }

    async fn honours_reservations(&self) -> bool {
        true
    }

    async fn reserve(&self, position: u64, length: u64) -> io::Result<()> {
        self.disk.begin_change().await?;
        let limit = self.inode.borrow().used_bytes() + self.disk.free_bytes();
        let reserved_bytes = &mut self.inode.borrow_mut().reserved_bytes;
        *reserved_bytes = limit.min(position + length).max(*reserved_bytes);
        match position + length > limit {
            true => Err(ErrorKind::StorageFull.into()),
            false => Ok(()),
        }
    }
}
