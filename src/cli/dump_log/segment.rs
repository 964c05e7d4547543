//! Reads a segment's batches, and checks the entries of its indexes against them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use crate::protocol::Offset;
use crate::protocol::batch::{Batch, BatchHeader, HEADER_BYTES, Marker};
use crate::storage::index::{IndexEntry, OffsetEntry, TimeEntry};
use crate::storage::transactions::AbortedTxn;

/// Reads a segment batch by batch.
pub(super) struct LogReader {
    file: io::Result<BufReader<File>>,
    position: u64,
    batch: Vec<u8>,
}

impl LogReader {
    pub fn new(path: &Path) -> Self {
        Self {
            file: File::open(path).map(|file| BufReader::with_capacity(1 << 16, file)),
            position: 0,
            batch: Vec::new(),
        }
    }

    /// The next batch and its position. After an error the rest of the file cannot be found.
    pub fn next(&mut self) -> Result<Option<(u64, Batch<'_>)>, String> {
        let position = self.position;
        let at = |reason: &dyn Display| format!("at position {position}: {reason}");
        let file = self.file.as_mut().map_err(|error| error.to_string())?;
        // The buffer grows with what is really there, not with what a damaged length claims.
        let mut read = |length: usize, into: &mut Vec<u8>| {
            let read = file.by_ref().take(length as u64).read_to_end(into);
            read.map_err(|error| at(&error))
        };
        self.batch.clear();
        if read(HEADER_BYTES, &mut self.batch)? == 0 {
            return Ok(None);
        }
        let header = BatchHeader::parse(&self.batch).map_err(|error| at(&error))?;
        read(header.size_bytes() - HEADER_BYTES, &mut self.batch)?;
        let batch = Batch::parse(&self.batch).map_err(|error| at(&error))?;
        self.position += header.size_bytes() as u64;
        Ok(Some((position, batch)))
    }

    pub fn reaches_marker_of(&mut self, aborted: &AbortedTxn) -> bool {
        while let Ok(Some((_, batch))) = self.next() {
            if batch.header.base_offset >= aborted.last_offset {
                let marker = Marker::read(&batch).map(|it| (it.producer_id, it.commit));
                return batch.header.base_offset == aborted.last_offset
                    && marker == Some((aborted.producer_id, false));
            }
        }
        false
    }
}

/// An index entry that can be verified against the batch that it points to.
pub(super) trait VerifiableEntry: IndexEntry {
    fn relative_offset(&self) -> u32;

    fn detail(&self) -> String;

    fn matches(&self, position: u64, header: &BatchHeader) -> bool;

    fn offset(&self, base: Offset) -> Offset {
        Offset(base.0.saturating_add(self.relative_offset().into()))
    }
}

impl VerifiableEntry for OffsetEntry {
    fn relative_offset(&self) -> u32 {
        self.relative_offset
    }

    fn detail(&self) -> String {
        format!("position: {}", self.position)
    }

    fn matches(&self, position: u64, _: &BatchHeader) -> bool {
        position == u64::from(self.position)
    }
}

impl VerifiableEntry for TimeEntry {
    fn relative_offset(&self) -> u32 {
        self.relative_offset
    }

    fn detail(&self) -> String {
        format!("timestamp: {}", self.timestamp_ms)
    }

    fn matches(&self, _: u64, header: &BatchHeader) -> bool {
        header.max_timestamp_ms == self.timestamp_ms
    }
}

/// The index of the first entry that does not match the log.
pub(super) fn first_mismatch<E: VerifiableEntry>(
    entries: &[E],
    base: Offset,
    log: &Path,
) -> Option<usize> {
    let mut reader = LogReader::new(log);
    entries.iter().position(|entry| {
        while let Ok(Some((position, Batch { header, .. }))) = reader.next() {
            if header.last_offset() >= entry.offset(base) {
                return header.last_offset() != entry.offset(base)
                    || !entry.matches(position, &header);
            }
        }
        true
    })
}
