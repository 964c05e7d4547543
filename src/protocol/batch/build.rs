//! Writes batches: new ones for producers and coordinators, and filtered copies for compaction.

use bytes::Bytes;

use super::{
    BatchHeader, Compression, HEADER_BYTES, Header, NO_TIMESTAMP, Record, TimestampType, ValidBatch,
};
use crate::protocol::codec::Encoder;
use crate::protocol::{LeaderEpoch, Offset, ProducerId};

/// Buffers records uncompressed, and compresses them once at the end.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    header: BatchHeader,
    /// `None` if the records are already encoded, as the header says.
    compression: Option<Compression>,
    /// Room for the header, then the records.
    buffer: Vec<u8>,
}

impl BatchBuilder {
    pub fn new(compression: Compression) -> Self {
        Self::with_capacity(compression, 0)
    }

    /// Reserves room for a batch of this size before compression.
    pub fn with_capacity(compression: Compression, capacity_bytes: usize) -> Self {
        Self::in_buffer(
            compression,
            Vec::with_capacity(capacity_bytes.max(HEADER_BYTES)),
        )
    }

    /// Reuses an earlier batch's buffer.
    pub fn in_buffer(compression: Compression, mut buffer: Vec<u8>) -> Self {
        buffer.clear();
        buffer.resize(HEADER_BYTES, 0);
        Self {
            header: BatchHeader::BLANK,
            compression: Some(compression),
            buffer,
        }
    }

    /// Takes over a whole batch, whose header is to become `header`. No record may be added.
    #[cfg(feature = "cli")]
    pub fn encoded(header: BatchHeader, buffer: Vec<u8>) -> Self {
        Self {
            header,
            compression: None,
            buffer,
        }
    }

    /// Starts a batch that will hold some of `original`'s records, or none, added by [`Self::keep`].
    /// It has the same offset range, leader epoch, producer and flags. A delete horizon that the
    /// original has already takes precedence over `delete_horizon_ms`.
    pub fn retaining(original: &BatchHeader, delete_horizon_ms: Option<i64>) -> Self {
        let mut builder = Self::new(original.compression().unwrap_or_default());
        builder.header = BatchHeader {
            record_count: 0,
            base_timestamp_ms: NO_TIMESTAMP,
            ..*original
        };
        if let Some(horizon_ms) = original.delete_horizon_ms().or(delete_horizon_ms) {
            builder.header.set_delete_horizon(horizon_ms);
        }
        builder
    }

    /// Makes the batch idempotent.
    pub fn set_producer(&mut self, id: ProducerId, epoch: i16, base_sequence: i32) {
        self.header.producer_id = id;
        self.header.producer_epoch = epoch;
        self.header.base_sequence = base_sequence;
    }

    /// Makes the batch part of its producer's transaction.
    pub fn set_transactional(&mut self) {
        self.header.set_transactional(false);
    }

    pub(super) fn set_control(&mut self) {
        self.header.set_transactional(true);
    }

    /// Starts a batch of a KRaft log or snapshot, whose offset and epoch no leader assigns.
    pub fn for_kraft(base_offset: Offset, epoch: LeaderEpoch, is_control: bool) -> Self {
        let mut builder = Self::new(Compression::None);
        (builder.header.base_offset, builder.header.leader_epoch) = (base_offset, epoch);
        if is_control {
            builder.header.set_control();
        }
        builder
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn record_count(&self) -> usize {
        self.header.record_count as usize
    }

    /// The size of the batch so far, header included, before compression.
    pub fn size_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The most that pushing this record can add to [`Self::size_bytes`].
    pub fn record_bound_bytes(
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) -> usize {
        // The length, attributes, timestamp delta and offset delta at their longest.
        const FIXED_BYTES: usize = 5 + 1 + 10 + 5;
        FIXED_BYTES + field_bytes(key) + field_bytes(value) + headers_bytes(headers)
    }

    /// Adds a record at the next offset.
    #[inline]
    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) {
        let offset_delta = self.header.record_count;
        self.put_up_to_headers(
            offset_delta,
            timestamp_ms,
            key,
            value,
            headers_bytes(headers),
        );
        put_varint(&mut self.buffer, headers.len() as i64);
        for header in headers {
            put_field(&mut self.buffer, Some(header.key));
            put_field(&mut self.buffer, header.value);
        }
    }

    /// Copies a record of the batch given to [`Self::retaining`], at its own offset.
    pub fn keep(&mut self, record: &Record<'_>) {
        self.put_up_to_headers(
            (record.offset - self.header.base_offset) as i32,
            record.timestamp_ms,
            record.key,
            record.value,
            record.headers.len(),
        );
        self.buffer.extend_from_slice(record.headers);
    }

    #[inline]
    fn put_up_to_headers(
        &mut self,
        offset_delta: i32,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers_bytes: usize,
    ) {
        let header = &mut self.header;
        if header.record_count == 0 {
            if header.delete_horizon_ms().is_none() {
                header.base_timestamp_ms = timestamp_ms;
            }
            if header.timestamp_type() == TimestampType::CreateTime {
                header.max_timestamp_ms = timestamp_ms;
            }
        }
        header.record_count += 1;
        header.last_offset_delta = header.last_offset_delta.max(offset_delta);
        header.max_timestamp_ms = header.max_timestamp_ms.max(timestamp_ms);

        let timestamp_delta_ms = timestamp_ms.wrapping_sub(header.base_timestamp_ms);
        let length = 1
            + varint_bytes(timestamp_delta_ms)
            + varint_bytes(offset_delta.into())
            + field_bytes(key)
            + field_bytes(value)
            + headers_bytes;
        let out = &mut self.buffer;
        out.reserve(varint_bytes(length as i64) + length);
        put_varint(out, length as i64);
        out.push(0);
        put_varint(out, timestamp_delta_ms);
        put_varint(out, offset_delta.into());
        put_field(out, key);
        put_field(out, value);
    }

    /// The finished batch in one piece.
    pub fn finish(self) -> Bytes {
        self.finish_recycling(drop)
    }

    /// Like [`Self::finish`]. If compression leaves the first buffer unused, `recycle` gets it.
    pub fn finish_recycling(self, recycle: impl FnOnce(Vec<u8>)) -> Bytes {
        self.seal(recycle).1
    }

    /// The finished batch, ready to append to a log.
    pub fn finish_valid(self) -> ValidBatch {
        let (header, bytes) = self.seal(drop);
        let records = bytes.slice(HEADER_BYTES..);
        ValidBatch::new(header, records)
    }

    fn seal(self, recycle: impl FnOnce(Vec<u8>)) -> (BatchHeader, Bytes) {
        let (mut header, mut buffer) = (self.header, self.buffer);
        // Kafka writes a batch without records as a bare header.
        let compression = self.compression.map(|chosen| match header.record_count {
            0 => Compression::None,
            _ => chosen,
        });
        if let Some(compression) = compression.filter(|it| *it != Compression::None) {
            let mut encoder = Encoder::new(compression, vec![0; HEADER_BYTES]);
            encoder.write(&buffer[HEADER_BYTES..]);
            recycle(std::mem::replace(&mut buffer, encoder.finish()));
        }
        (compression.into_iter()).for_each(|it| header.set_compression(it));
        header.seal(&buffer[HEADER_BYTES..]);
        buffer[..HEADER_BYTES].copy_from_slice(&header.encode());
        (header, buffer.into())
    }
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn varint_bytes(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_bytes(bytes.len() as i64) + bytes.len())
}

fn headers_bytes(headers: &[Header<'_>]) -> usize {
    let each = |header: &Header<'_>| field_bytes(Some(header.key)) + field_bytes(header.value);
    varint_bytes(headers.len() as i64) + headers.iter().map(each).sum::<usize>()
}

#[inline]
fn put_varint(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[inline]
fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}
