//! Compares the records of two batches, whatever their codecs, through the decoders' windows.

use super::ValidBatch;
use super::walk::Source;
use crate::protocol::codec::Decoder;

/// A batch's records, decompressed as they are read.
struct Stream<'a> {
    decoder: Decoder<'a>,
    base_timestamp_ms: i64,
    taken_bytes: usize,
}

/// A record up to its key.
struct Head {
    timestamp_ms: i64,
    offset_delta: i64,
    /// The size of its key, value and headers.
    rest_bytes: usize,
}

impl<'a> Stream<'a> {
    fn new(batch: &'a ValidBatch) -> Option<Self> {
        Some(Self {
            decoder: Decoder::new(batch.header.compression().ok()?, &batch.records),
            base_timestamp_ms: batch.header.base_timestamp_ms,
            taken_bytes: 0,
        })
    }

    /// Takes at least one byte, and at most `max_bytes`, and shows them to `look`.
    fn take<T>(&mut self, max_bytes: usize, look: impl FnOnce(&[u8]) -> T) -> Option<(usize, T)> {
        let window = self.decoder.fill().ok().filter(|it| !it.is_empty())?;
        let count = window.len().min(max_bytes);
        let seen = look(&window[..count]);
        self.decoder.consume(count);
        self.taken_bytes += count;
        Some((count, seen))
    }

    fn head(&mut self) -> Option<Head> {
        let size_bytes = self.size()?;
        let end = self.taken_bytes + size_bytes;
        self.byte()?;
        Some(Head {
            timestamp_ms: self.signed::<64>()?.wrapping_add(self.base_timestamp_ms),
            offset_delta: self.signed::<32>()?,
            rest_bytes: end.checked_sub(self.taken_bytes)?,
        })
    }

    /// Passes these bytes, if they come next.
    fn expect(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let (count, is_same) = self.take(bytes.len(), |own| bytes.starts_with(own))?;
            bytes = is_same.then(|| &bytes[count..])?;
        }
        Some(())
    }
}

impl Source for Stream<'_> {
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
    /// Whether each record of `stored`, which compaction may have thinned out, is in this batch too:
    /// in the same place, with the same key, value and headers, and if asked the same create time.
    pub fn has_records_of(&self, stored: &Self, with_timestamps: bool) -> bool {
        let compare = || {
            let (mut own, mut other) = (Stream::new(self)?, Stream::new(stored)?);
            for _ in 0..stored.header.record_count {
                let (mut found, wanted) = (own.head()?, other.head()?);
                while found.offset_delta < wanted.offset_delta {
                    own.skip(found.rest_bytes)?;
                    found = own.head()?;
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
