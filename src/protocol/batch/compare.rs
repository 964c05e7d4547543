//! Compares the records of two batches, whatever their codecs, without decompressing either in full.

use super::ValidBatch;
use super::walk::RecordInput;
use crate::protocol::codec::Decoder;

/// A batch's records, decompressed as they are read.
struct RecordStream<'a> {
    decoder: Decoder<'a>,
    base_timestamp_ms: i64,
    taken_bytes: usize,
}

/// A record's fields before its key.
struct RecordPrefix {
    timestamp_ms: i64,
    offset_delta: i64,
    /// The size of its key, value and headers.
    rest_bytes: usize,
}

impl<'a> RecordStream<'a> {
    fn new(batch: &'a ValidBatch) -> Option<Self> {
        Some(Self {
            decoder: Decoder::new(batch.header.compression().ok()?, &batch.records),
            base_timestamp_ms: batch.header.base_timestamp_ms,
            taken_bytes: 0,
        })
    }

    /// Takes at least one byte, and at most `max_bytes`, and passes them to `inspect`.
    fn take<T>(
        &mut self,
        max_bytes: usize,
        inspect: impl FnOnce(&[u8]) -> T,
    ) -> Option<(usize, T)> {
        let window = self.decoder.fill().ok().filter(|it| !it.is_empty())?;
        let count = window.len().min(max_bytes);
        let seen = inspect(&window[..count]);
        self.decoder.consume(count);
        self.taken_bytes += count;
        Some((count, seen))
    }

    fn prefix(&mut self) -> Option<RecordPrefix> {
        let size_bytes = self.size()?;
        let end = self.taken_bytes + size_bytes;
        self.byte()?;
        Some(RecordPrefix {
            timestamp_ms: self.signed::<64>()?.wrapping_add(self.base_timestamp_ms),
            offset_delta: self.signed::<32>()?,
            rest_bytes: end.checked_sub(self.taken_bytes)?,
        })
    }

    /// Consumes `bytes`. `None` if the stream continues differently.
    fn expect(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let (count, is_same) = self.take(bytes.len(), |own| bytes.starts_with(own))?;
            bytes = is_same.then(|| &bytes[count..])?;
        }
        Some(())
    }
}

impl RecordInput for RecordStream<'_> {
    fn byte(&mut self) -> Option<u8> {
        Some(self.take(1, |bytes| bytes[0])?.1)
    }

    fn skip(&mut self, mut count: usize) -> Option<()> {
        while count > 0 {
            count -= self.take(count, |_| ())?.0;
        }
        Some(())
    }
}

impl ValidBatch {
    /// Whether each record of `stored`, from which compaction may have removed some, is in this batch
    /// too: at the same offset delta, with the same key, value and headers, and with
    /// `with_timestamps` the same create time.
    pub fn has_records_of(&self, stored: &Self, with_timestamps: bool) -> bool {
        let compare = || {
            let (mut own, mut other) = (RecordStream::new(self)?, RecordStream::new(stored)?);
            for _ in 0..stored.header.record_count {
                let (mut found, wanted) = (own.prefix()?, other.prefix()?);
                while found.offset_delta < wanted.offset_delta {
                    own.skip(found.rest_bytes)?;
                    found = own.prefix()?;
                }
                if (found.offset_delta, found.rest_bytes)
                    != (wanted.offset_delta, wanted.rest_bytes)
                    || with_timestamps && found.timestamp_ms != wanted.timestamp_ms
                {
                    return None;
                }
                let mut left_bytes = wanted.rest_bytes;
                while left_bytes > 0 {
                    let (count, matched) = other.take(left_bytes, |bytes| own.expect(bytes))?;
                    matched?;
                    left_bytes -= count;
                }
            }
            Some(())
        };
        compare().is_some()
    }
}
