//! Iterates over the batches of a segment file through a bounded buffer. It treats the file's
//! contents as untrusted, and stops at the first damage.

use std::ops::Range;

use bytes::Bytes;

use super::error::{AtPath, Damage, LogError, none_if_damaged};
use super::folder::{Folder, LOG, file_name};
use super::transactions::TxnRole;
use crate::protocol::Offset;
use crate::protocol::batch::{BatchHeader, HEADER_BYTES};
use crate::protocol::crc::crc32c_append;
use crate::runtime::{Disk, DiskFile, ReadSource};

/// Enough to get from one index entry to the next at the default interval.
const FIRST_READ_BYTES: usize = 4096 + 2 * HEADER_BYTES;
const MAX_READ_BYTES: usize = 256 << 10;
/// An unreadable sector makes its whole page unreadable.
pub(super) const PAGE_BYTES: u64 = 4096;

/// A batch and where it starts in its file.
#[derive(Clone, Copy, Debug)]
pub(super) struct LocatedBatch {
    pub position: u64,
    pub header: BatchHeader,
}

impl LocatedBatch {
    pub fn end(&self) -> u64 {
        self.position + self.header.size_bytes() as u64
    }
}

pub(super) struct Scanner<'a, D: Disk> {
    folder: &'a Folder<D>,
    pub base: Offset,
    file: D::File,
    pub source: ReadSource,
    /// The bytes still to be scanned. The range starts at a batch boundary.
    pub rest: Range<u64>,
    /// The offset at which `rest` should start, if it is known.
    pub next_offset: Option<Offset>,
    /// The offset at which the batch last returned should have started, if it is known.
    pub previous_end: Option<Offset>,
    buffer: Bytes,
    buffer_at: u64,
    read_bytes: usize,
    /// Whether EIO on a read counts as damage. Recovery leaves this off, because EIO must never be
    /// mistaken for a torn write.
    pub treats_eio_as_damage: bool,
}

impl<'a, D: Disk> Scanner<'a, D> {
    pub fn new(folder: &'a Folder<D>, base: Offset, file: D::File, rest: Range<u64>) -> Self {
        Self {
            folder,
            base,
            file,
            source: ReadSource::Cache,
            next_offset: (rest.start == 0).then_some(base),
            previous_end: None,
            rest,
            buffer: Bytes::new(),
            buffer_at: 0,
            read_bytes: FIRST_READ_BYTES,
            treats_eio_as_damage: false,
        }
    }

    pub fn fault(&self, position: u64, reason: impl ToString) -> Damage {
        Damage {
            file: self.folder.path(&file_name(self.base, LOG)),
            position,
            reason: reason.to_string(),
        }
    }

    pub fn damage(&self, position: u64, reason: impl ToString) -> LogError {
        self.fault(position, reason).into()
    }

    /// Yields to the shard's other tasks if the time slice is used up.
    pub async fn yield_if_needed(&self) {
        self.folder.disk.yield_if_needed().await;
    }

    /// The batch at `position`, with only its framing checked.
    pub async fn batch_at(&mut self, position: u64) -> Result<LocatedBatch, LogError> {
        if position + HEADER_BYTES as u64 > self.rest.end {
            return Err(self.damage(position, "the file ends inside a batch header"));
        }
        self.yield_if_needed().await;
        let bytes = self.read(position, HEADER_BYTES).await?;
        let header = BatchHeader::parse(&bytes).map_err(|error| self.damage(position, error))?;
        let batch = LocatedBatch { position, header };
        match batch.end() > self.rest.end {
            true => Err(self.damage(position, "the file ends inside a batch")),
            false => Ok(batch),
        }
    }

    /// From now on reads what is stored, and not its copy in the tail cache. Fails unless that has
    /// `batch`, which was the last one found.
    pub async fn bypass_cache(&mut self, batch: &LocatedBatch) -> Result<(), LogError> {
        self.source = ReadSource::File;
        if self.file.tail().is_empty() {
            return Ok(());
        }
        self.buffer.clear();
        match self.batch_at(batch.position).await?.header == batch.header {
            true => Ok(()),
            false => Err(self.damage(batch.position, "a batch's header has changed")),
        }
    }

    /// Whether the batch's offsets, relative to this segment's base, fit an index entry.
    pub fn has_room_for(&self, header: &BatchHeader) -> bool {
        header.base_offset >= self.base
            && header.last_offset_delta >= 0
            && header.base_offset - self.base <= i64::from(i32::MAX - header.last_offset_delta)
    }

    /// The next batch, with its framing and offsets checked but not its checksum.
    pub async fn next(&mut self) -> Result<Option<LocatedBatch>, LogError> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let batch @ LocatedBatch { position, header } = self.batch_at(self.rest.start).await?;
        if Some(header.base_offset) < self.next_offset || !self.has_room_for(&header) {
            let reason = format!("a batch at offset {} is out of place", header.base_offset);
            return Err(self.damage(position, reason));
        }
        self.rest.start = batch.end();
        self.previous_end = self.next_offset.replace(header.last_offset() + 1);
        Ok(Some(batch))
    }

    /// Verifies the batch's CRC in chunks, since a damaged length field can be huge.
    pub async fn verify(&mut self, batch: &LocatedBatch) -> Result<(), LogError> {
        let mut crc = batch.header.checksum(&[]);
        let mut position = batch.position + HEADER_BYTES as u64;
        while position < batch.end() {
            let wanted = (batch.end() - position) as usize;
            let length = match self.buffered_from(position) {
                0 => wanted.min(MAX_READ_BYTES),
                buffered => wanted.min(buffered),
            };
            crc = crc32c_append(crc, &self.read(position, length).await?);
            position += length as u64;
        }
        if crc != batch.header.crc {
            return Err(self.damage(batch.position, "a batch does not match its checksum"));
        }
        Ok(())
    }

    /// Verifies the batch, and returns its role in its producer's transaction.
    pub async fn verify_role(&mut self, batch: &LocatedBatch) -> Result<TxnRole, LogError> {
        if batch.header.is_control() {
            return Ok(TxnRole::of(
                &batch.header,
                &self.load(batch).await?[HEADER_BYTES..],
            ));
        }
        self.verify(batch).await?;
        Ok(TxnRole::of(&batch.header, &[]))
    }

    /// The whole batch, verified.
    pub async fn load(&mut self, batch: &LocatedBatch) -> Result<Bytes, LogError> {
        let size_bytes = batch.header.size_bytes();
        if size_bytes > 16 * MAX_READ_BYTES {
            self.verify(batch).await?;
            return self.read(batch.position, size_bytes).await;
        }
        let bytes = self.read(batch.position, size_bytes).await?;
        self.verify(batch).await?;
        Ok(bytes)
    }

    /// Buffers `max_bytes` from the batch on, and gives them unverified. It takes less where the scan
    /// ends, only the batch if the rest is damaged, and the whole batch in any case.
    pub async fn load_from(
        &mut self,
        first: &LocatedBatch,
        max_bytes: u64,
    ) -> Result<Bytes, LogError> {
        let length = max_bytes.min(self.rest.end - first.position) as usize;
        if length > first.header.size_bytes()
            && let Some(bytes) = none_if_damaged(self.read(first.position, length).await)?
        {
            return Ok(bytes);
        }
        self.load(first).await
    }

    fn buffered_from(&self, position: u64) -> usize {
        position.checked_sub(self.buffer_at).map_or(0, |skipped| {
            self.buffer.len().saturating_sub(skipped as usize)
        })
    }

    pub async fn read(&mut self, position: u64, length: usize) -> Result<Bytes, LogError> {
        if self.buffered_from(position) < length {
            // Read-ahead grows while the scan is sequential, and stays small while it skips large
            // batches.
            let buffer_end = self.buffer_at + self.buffer.len() as u64;
            let dense = !self.buffer.is_empty() && position <= buffer_end + FIRST_READ_BYTES as u64;
            self.read_bytes = match dense {
                true => (self.read_bytes * 4).min(MAX_READ_BYTES),
                false => FIRST_READ_BYTES,
            };
            let ahead = self.read_bytes.min((self.rest.end - position) as usize);
            self.buffer = match self.read_file(position, ahead.max(length)).await {
                Err(LogError::Damaged(_)) => self.read_file(position, length).await?,
                read => read?,
            };
            self.buffer_at = position;
            if self.buffer.len() < length {
                return Err(self.damage(position, "the file has become shorter"));
            }
        }
        let skipped = (position - self.buffer_at) as usize;
        Ok(self.buffer.slice(skipped..skipped + length))
    }

    /// Reads the range, or else the part within its first page, or else nothing.
    pub async fn read_some(&mut self, position: u64, length: usize) -> Result<Bytes, LogError> {
        let in_page = (position + 1).next_multiple_of(PAGE_BYTES) - position;
        for length in [length, length.min(in_page as usize)] {
            match self.read(position, length).await {
                Err(LogError::Damaged(_)) => {}
                read => return read,
            }
        }
        Ok(Bytes::new())
    }

    async fn read_file(&self, position: u64, length: usize) -> Result<Bytes, LogError> {
        let read = self.file.read_from(self.source, position, length).await;
        match read.at(|| self.folder.path(&file_name(self.base, LOG))) {
            Err(error) if self.treats_eio_as_damage && error.is_unreadable() => {
                Err(self.damage(position, "the disk cannot read it"))
            }
            read => read,
        }
    }
}
