//! The record format, and a streaming pass over a batch that checks it without keeping any record.
//!
//! A record is: length, attributes, timestamp delta, offset delta, key, value, headers. Numbers and
//! lengths are zigzag varints, and a length of -1 means null.

use super::{BatchError, BatchHeader, Compression};
use crate::protocol::codec::{CodecError, Decoder};

/// The fields of a record that validation needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RecordSummary {
    pub timestamp_delta_ms: i64,
    pub offset_delta: i32,
    pub has_key: bool,
    /// Without its length.
    pub size_bytes: usize,
}

/// Encoded records to read from. `None` means that the input is truncated or malformed.
pub(super) trait RecordInput {
    fn byte(&mut self) -> Option<u8>;
    fn skip(&mut self, count: usize) -> Option<()>;

    /// A varint of up to `BITS` bits, still in zigzag form.
    #[inline(always)]
    fn zigzag<const BITS: u32>(&mut self) -> Option<u64> {
        let first = self.byte()?;
        if first < 0x80 {
            return Some(first.into());
        }
        let second = self.byte()?;
        let mut value = u64::from(first & 0x7f) | u64::from(second & 0x7f) << 7;
        if second < 0x80 {
            return Some(value);
        }
        let mut shift = 14;
        while shift < BITS {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                // Clients disagree on what surplus bits mean, so there must be none.
                return (shift + 7 <= BITS || byte >> (BITS - shift) == 0).then_some(value);
            }
            shift += 7;
        }
        None
    }

    #[inline(always)]
    fn signed<const BITS: u32>(&mut self) -> Option<i64> {
        let zigzag = self.zigzag::<BITS>()?;
        Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// A length or count that cannot be null.
    #[inline(always)]
    fn size(&mut self) -> Option<usize> {
        let zigzag = self.zigzag::<32>()?;
        (zigzag & 1 == 0).then_some((zigzag >> 1) as usize)
    }

    /// Skips a key or a value. Returns false if it is null.
    #[inline(always)]
    fn skip_nullable(&mut self) -> Option<bool> {
        let zigzag = self.zigzag::<32>()?;
        if zigzag & 1 == 0 {
            self.skip((zigzag >> 1) as usize).map(|()| true)
        } else {
            (zigzag == 1).then_some(false)
        }
    }

    /// Skips a header count and that many headers.
    #[inline(always)]
    fn skip_headers(&mut self) -> Option<()> {
        for _ in 0..self.size()? {
            let key_bytes = self.size()?;
            self.skip(key_bytes)?;
            self.skip_nullable()?;
        }
        Some(())
    }

    /// Reads one record, starting after its length, which was `size_bytes`.
    #[inline(always)]
    fn summary(&mut self, size_bytes: usize) -> Option<RecordSummary> {
        self.byte()?;
        let timestamp_delta_ms = self.signed::<64>()?;
        let offset_delta = self.signed::<32>()? as i32;
        let has_key = self.skip_nullable()?;
        self.skip_nullable()?;
        self.skip_headers()?;
        Some(RecordSummary {
            timestamp_delta_ms,
            offset_delta,
            has_key,
            size_bytes,
        })
    }
}

impl RecordInput for &[u8] {
    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.split_off_first().copied()
    }

    #[inline(always)]
    fn skip(&mut self, count: usize) -> Option<()> {
        *self = self.get(count..)?;
        Some(())
    }
}

/// Reads a record that spans the end of the decoder's window.
struct SplitRecord<'a, 'b> {
    decoder: &'a mut Decoder<'b>,
    left_bytes: usize,
    failure: Option<CodecError>,
}

impl SplitRecord<'_, '_> {
    fn window(&mut self) -> Option<&[u8]> {
        match self.decoder.fill() {
            Ok(window) => (!window.is_empty()).then_some(window),
            Err(error) => {
                self.failure = Some(error);
                None
            }
        }
    }

    fn record(&mut self) -> Option<RecordSummary> {
        self.left_bytes = self.size()?;
        self.summary(self.left_bytes)
            .filter(|_| self.left_bytes == 0)
    }
}

impl RecordInput for SplitRecord<'_, '_> {
    fn byte(&mut self) -> Option<u8> {
        self.left_bytes = self.left_bytes.checked_sub(1)?;
        let byte = self.window()?[0];
        self.decoder.consume(1);
        Some(byte)
    }

    fn skip(&mut self, mut count: usize) -> Option<()> {
        self.left_bytes = self.left_bytes.checked_sub(count)?;
        while count > 0 {
            let step = self.window()?.len().min(count);
            self.decoder.consume(step);
            count -= step;
        }
        Some(())
    }
}

/// Splits off the next record, without its length, if `bytes` holds all of it.
#[inline(always)]
pub(super) fn split_record<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut after_length = *bytes;
    let length = after_length.size()?;
    let (record, rest) = after_length.split_at_checked(length)?;
    *bytes = rest;
    Some(record)
}

/// Four varints of three bytes, the attributes, and the longest key whose length takes one byte.
const HEAD_BYTES: usize = 4 * 3 + 1 + 1 + 63;

/// The fast path: the summary and size of the record at the start of `bytes`, if it has short varints,
/// a short key, a value and no headers. The fixed size of `head` removes the bounds check on each
/// byte. `None` means that the record needs the general path, not that it is malformed.
#[inline(always)]
fn summarize_fast(head: &[u8; HEAD_BYTES], bytes: &[u8]) -> Option<(RecordSummary, usize)> {
    let short = |at: usize| {
        let part = |index: usize| usize::from(head[at + index]);
        if part(0) < 0x80 {
            Some((part(0), at + 1))
        } else if part(1) < 0x80 {
            Some((part(0) - 0x80 + (part(1) << 7), at + 2))
        } else {
            let value = part(0) - 0x80 + ((part(1) - 0x80) << 7) + (part(2) << 14);
            (part(2) < 0x80).then_some((value, at + 3))
        }
    };
    let (length, start) = short(0)?;
    let (timestamp, at) = short(start + 1)?;
    let (offset, at) = short(at)?;
    let key = usize::from(head[at]);
    if key >= 0x80 || key & 1 == 1 && key != 1 {
        return None;
    }
    let (value, at) = short(at + 1 + (key >> 1))?;
    let end = start + (length >> 1);
    let is_simple = (length | offset | value) & 1 == 0
        && at + (value >> 1) + 1 == end
        && bytes.get(end - 1) == Some(&0);
    let summary = RecordSummary {
        timestamp_delta_ms: (timestamp >> 1) as i64 ^ -((timestamp & 1) as i64),
        offset_delta: (offset >> 1) as i32,
        has_key: key != 1,
        size_bytes: length >> 1,
    };
    is_simple.then_some((summary, end))
}

/// Visits the whole records at the start of `bytes`, and returns how many bytes they took.
#[inline(always)]
fn walk_whole_records(
    bytes: &[u8],
    next_index: &mut i32,
    visit: &mut impl FnMut(i32, RecordSummary),
) -> Result<usize, BatchError> {
    let mut rest = bytes;
    let mut index = *next_index;
    loop {
        while let Some((summary, size_bytes)) = rest
            .first_chunk()
            .and_then(|head| summarize_fast(head, rest))
        {
            visit(index, summary);
            rest = &rest[size_bytes..];
            index += 1;
        }
        let Some(mut record) = split_record(&mut rest) else {
            break;
        };
        match record.summary(record.len()) {
            Some(summary) if record.is_empty() => visit(index, summary),
            _ => return Err(BatchError::MalformedRecord { index }),
        }
        index += 1;
    }
    *next_index = index;
    Ok(bytes.len() - rest.len())
}

/// Checks that `records` holds exactly the header's count of well-formed records, and visits each
/// with its index. Compressed records pass through the decoder's window and are not kept.
#[inline]
pub(super) fn walk(
    header: &BatchHeader,
    records: &[u8],
    max_decompressed_bytes: usize,
    mut visit: impl FnMut(i32, RecordSummary),
) -> Result<(), BatchError> {
    let mut index = 0;
    match header.compression()? {
        Compression::None => {
            if walk_whole_records(records, &mut index, &mut visit)? < records.len() {
                return Err(BatchError::MalformedRecord { index });
            }
        }
        compression => {
            let mut decoder = Decoder::new(compression, records);
            decoder.limit(max_decompressed_bytes);
            while let window @ [_, ..] = decoder.fill()? {
                let taken = walk_whole_records(window, &mut index, &mut visit)?;
                let is_split = taken < window.len();
                decoder.consume(taken);
                if is_split {
                    visit(index, walk_split_record(&mut decoder, index)?);
                    index += 1;
                }
            }
        }
    }
    if index != header.record_count {
        return Err(BatchError::Invalid(
            "the batch does not hold the number of records that it claims",
        ));
    }
    Ok(())
}

fn walk_split_record(decoder: &mut Decoder<'_>, index: i32) -> Result<RecordSummary, BatchError> {
    let mut source = SplitRecord {
        decoder,
        left_bytes: usize::MAX,
        failure: None,
    };
    source.record().ok_or_else(|| match source.failure {
        Some(error) => error.into(),
        None => BatchError::MalformedRecord { index },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::fields::put_varint;

    /// A record with numbers of one to four bytes, followed by padding.
    fn random_record(rng: &mut fastrand::Rng) -> Vec<u8> {
        let (mut body, mut record) = (bytes::BytesMut::from(&[0][..]), bytes::BytesMut::new());
        for _ in 0..2 {
            let bits = rng.u32(1..24);
            put_varint(&mut body, rng.usize(..1 << bits));
        }
        for longest in [70, 200] {
            let length = rng.usize(..longest).checked_sub(10);
            put_varint(&mut body, length.map_or(1, |length| 2 * length));
            body.extend(std::iter::repeat_with(|| rng.u8(..)).take(length.unwrap_or(0)));
        }
        body.extend([0]);
        put_varint(&mut record, 2 * body.len());
        [&record[..], &body, &[rng.u8(..2); HEAD_BYTES]].concat()
    }

    #[test]
    fn the_fast_path_accepts_only_what_the_general_path_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..50_000 {
            let mut bytes = random_record(&mut rng);
            for _ in 0..rng.usize(..3) {
                let near = if rng.bool() { 12 } else { bytes.len() };
                bytes[rng.usize(..near)] ^= 1 << rng.u8(..8);
            }
            let Some(fast) = summarize_fast(bytes.first_chunk().unwrap(), &bytes) else {
                continue;
            };
            let mut rest = &bytes[..];
            let mut record = split_record(&mut rest).unwrap();
            assert_eq!(
                fast,
                (
                    record.summary(record.len()).unwrap(),
                    bytes.len() - rest.len()
                )
            );
            assert!(record.is_empty());
            accepted += 1;
        }
        assert!(accepted > 5000, "{accepted}");
    }
}
