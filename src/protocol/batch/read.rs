//! Borrowed views of batches and records, for bytes from a log or a Fetch response.

use super::header::CHECKED_FROM;
use super::walk::{RecordInput, split_record, walk};
use super::{BatchError, BatchHeader, Compression, HEADER_BYTES};
use crate::protocol::Offset;
use crate::protocol::codec::{MAX_DECOMPRESSED_BYTES, decompress};
use crate::protocol::crc::crc32c;

/// The whole batches at the start of some bytes.
///
/// A last batch that is cut short ends the iteration without an error, since a Fetch response may end
/// in a partial batch. Any other error is yielded once, and ends the iteration.
#[derive(Clone)]
pub struct Batches<'a> {
    rest: &'a [u8],
}

impl<'a> Batches<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<Batch<'a>, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let parsed = Batch::parse(self.rest);
        self.rest = match &parsed {
            Ok(batch) => &self.rest[batch.bytes.len()..],
            Err(BatchError::Truncated) => return None,
            Err(_) => &[],
        };
        Some(parsed)
    }
}

/// One batch whose bytes are all present. Its checksum is checked only on request.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub header: BatchHeader,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batch at the start of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let header = BatchHeader::parse(bytes)?;
        let bytes = bytes
            .get(..header.size_bytes())
            .ok_or(BatchError::Truncated)?;
        Ok(Self { header, bytes })
    }

    /// The whole batch, header included.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    pub fn verify_checksum(&self) -> Result<(), BatchError> {
        let stored = self.header.crc;
        let computed = crc32c(&self.bytes[CHECKED_FROM..]);
        if stored != computed {
            return Err(BatchError::Checksum { stored, computed });
        }
        Ok(())
    }

    /// The records. They borrow from the batch or, if it is compressed, from `scratch`, whose
    /// contents are then replaced.
    pub fn records<'s>(&self, scratch: &'s mut Vec<u8>) -> Result<Records<'s>, BatchError>
    where
        'a: 's,
    {
        let stored = &self.bytes[HEADER_BYTES..];
        let plain = match self.header.compression()? {
            Compression::None => stored,
            compression => {
                scratch.clear();
                decompress(compression, stored, scratch)?;
                scratch
            }
        };
        Ok(Records::new(self.header, plain))
    }

    /// Visits each record's offset and timestamp, without holding the decompressed batch.
    pub fn for_each_timestamp(&self, mut visit: impl FnMut(Offset, i64)) -> Result<(), BatchError> {
        let header = &self.header;
        let records = &self.bytes[HEADER_BYTES..];
        walk(header, records, MAX_DECOMPRESSED_BYTES, |_, record| {
            visit(
                header.offset_at(record.offset_delta),
                header.timestamp_at(record.timestamp_delta_ms),
            );
        })
    }
}

/// The records of one batch. An error is yielded once, and ends the iteration.
#[derive(Clone)]
pub struct Records<'a> {
    header: BatchHeader,
    rest: &'a [u8],
    index: i32,
}

impl<'a> Records<'a> {
    /// Reads records that are not, or no longer, compressed.
    pub fn new(header: BatchHeader, plain: &'a [u8]) -> Self {
        Self {
            header,
            rest: plain,
            index: 0,
        }
    }

    /// How much of the uncompressed records has not been read yet.
    pub fn unread_bytes(&self) -> usize {
        self.rest.len()
    }

    #[inline]
    fn read(&mut self) -> Option<Record<'a>> {
        let mut fields = split_record(&mut self.rest)?;
        fields.byte()?;
        let timestamp_ms = self.header.timestamp_at(fields.signed::<64>()?);
        let offset = self.header.offset_at(fields.signed::<32>()? as i32);
        let key = take_nullable(&mut fields)?;
        let value = take_nullable(&mut fields)?;
        let headers = fields;
        fields.skip_headers()?;
        fields.is_empty().then_some(Record {
            offset,
            timestamp_ms,
            key,
            value,
            headers,
        })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let index = self.index;
        if index < self.header.record_count {
            if let Some(record) = self.read() {
                self.index += 1;
                return Some(Ok(record));
            }
        } else if self.rest.is_empty() {
            return None;
        }
        (self.index, self.rest) = (i32::MAX, &[]);
        Some(Err(BatchError::MalformedRecord { index }))
    }
}

/// One record, with its absolute offset and timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The count and the headers, still encoded, and known to be well formed.
    pub(super) headers: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn headers(&self) -> Headers<'a> {
        let mut rest = self.headers;
        let left = rest.size().unwrap_or(0);
        Headers { rest, left }
    }
}

/// One header of a record. Kafka does not check that the key is UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

/// The headers of one record.
#[derive(Clone, Debug)]
pub struct Headers<'a> {
    rest: &'a [u8],
    left: usize,
}

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    fn next(&mut self) -> Option<Header<'a>> {
        self.left = self.left.checked_sub(1)?;
        let key = take_nullable(&mut self.rest)??;
        let value = take_nullable(&mut self.rest)?;
        Some(Header { key, value })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Headers<'_> {}

#[inline]
fn take_nullable<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match bytes.signed::<32>()? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}
