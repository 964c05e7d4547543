//! The fixed 61 bytes in front of a batch's records.

use bytes::{Buf, BufMut};

use super::{BatchError, Compression};
use crate::protocol::crc::{crc32c, crc32c_append};
use crate::protocol::{LeaderEpoch, Offset, ProducerId};

pub const HEADER_BYTES: usize = 61;
/// The base offset and the length field, which the length excludes.
const LENGTH_PREFIX_BYTES: usize = 12;
/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

const MAGIC: i8 = 2;
const MAGIC_AT: usize = 16;
/// The checksum covers everything from the attributes on.
pub(super) const CHECKED_FROM: usize = 21;

const CODEC_BITS: i16 = 0b111;
const LOG_APPEND_TIME: i16 = 1 << 3;
const TRANSACTIONAL: i16 = 1 << 4;
const CONTROL: i16 = 1 << 5;
const DELETE_HORIZON: i16 = 1 << 6;

/// Whose clock a record's timestamp comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimestampType {
    #[default]
    CreateTime,
    LogAppendTime,
}

/// Whether `bytes` begin a message of magic 0 or 1 that fits in `available_bytes`. Zeros do not.
pub fn is_old_message(bytes: &[u8], available_bytes: u64) -> bool {
    // A checksum, the magic, the attributes, and the lengths of the key and the value.
    const MIN_LENGTH: u64 = 14;
    let Some([.., a, b, c, d, _, _, _, _, 0 | 1]) = bytes.first_chunk::<{ MAGIC_AT + 1 }>() else {
        return false;
    };
    let room = available_bytes.saturating_sub(LENGTH_PREFIX_BYTES as u64);
    (MIN_LENGTH..=room).contains(&u32::from_be_bytes([*a, *b, *c, *d]).into())
}

/// A batch's header, field for field. `base_offset` and `leader_epoch` lie outside the checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The bytes after this field.
    pub length: i32,
    pub leader_epoch: LeaderEpoch,
    pub magic: i8,
    pub crc: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    /// -1 unless the producer is idempotent.
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl BatchHeader {
    /// The header of a batch that has no records and no producer yet.
    pub(crate) const BLANK: Self = Self {
        base_offset: Offset(0),
        length: (HEADER_BYTES - LENGTH_PREFIX_BYTES) as i32,
        leader_epoch: LeaderEpoch(-1),
        magic: MAGIC,
        crc: 0,
        attributes: 0,
        last_offset_delta: 0,
        base_timestamp_ms: NO_TIMESTAMP,
        max_timestamp_ms: NO_TIMESTAMP,
        producer_id: ProducerId(-1),
        producer_epoch: -1,
        base_sequence: -1,
        record_count: 0,
    };

    /// Reads the header at the start of `bytes`, checking only its magic and its minimum length.
    pub fn parse(bytes: &[u8]) -> Result<Self, BatchError> {
        // A message of magic 0 or 1 can be shorter than this header, so the magic is checked first.
        if let Some(&magic) = bytes.get(MAGIC_AT)
            && magic as i8 != MAGIC
        {
            return Err(BatchError::Magic(magic as i8));
        }
        let header = Self::read_fields(bytes).ok_or(BatchError::Truncated)?;
        if header.length < Self::BLANK.length {
            return Err(BatchError::Length(header.length));
        }
        Ok(header)
    }

    /// Reads a header that may be corrupt, forcing the magic to 2 and the length to at least the minimum.
    pub(crate) fn parse_unchecked(bytes: &[u8]) -> Option<Self> {
        Self::read_fields(bytes).map(|header| Self {
            magic: MAGIC,
            length: header.length.max(Self::BLANK.length),
            ..header
        })
    }

    #[inline]
    fn read_fields(bytes: &[u8]) -> Option<Self> {
        let mut fields = bytes.get(..HEADER_BYTES)?;
        Some(Self {
            base_offset: Offset(fields.get_i64()),
            length: fields.get_i32(),
            leader_epoch: LeaderEpoch(fields.get_i32()),
            magic: fields.get_i8(),
            crc: fields.get_u32(),
            attributes: fields.get_i16(),
            last_offset_delta: fields.get_i32(),
            base_timestamp_ms: fields.get_i64(),
            max_timestamp_ms: fields.get_i64(),
            producer_id: ProducerId(fields.get_i64()),
            producer_epoch: fields.get_i16(),
            base_sequence: fields.get_i32(),
            record_count: fields.get_i32(),
        })
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let mut out = &mut bytes[..];
        out.put_i64(self.base_offset.0);
        out.put_i32(self.length);
        out.put_i32(self.leader_epoch.0);
        out.put_i8(self.magic);
        out.put_u32(self.crc);
        out.put_i16(self.attributes);
        out.put_i32(self.last_offset_delta);
        out.put_i64(self.base_timestamp_ms);
        out.put_i64(self.max_timestamp_ms);
        out.put_i64(self.producer_id.0);
        out.put_i16(self.producer_epoch);
        out.put_i32(self.base_sequence);
        out.put_i32(self.record_count);
        bytes
    }

    /// The CRC-32C of this header followed by `records`. `crc32c_append` continues it.
    pub fn checksum(&self, records: &[u8]) -> u32 {
        crc32c_append(crc32c(&self.encode()[CHECKED_FROM..]), records)
    }

    /// Recomputes the length and the checksum for `records`. Call after changing any other field.
    pub fn seal(&mut self, records: &[u8]) {
        self.length = Self::BLANK.length + records.len() as i32;
        self.crc = self.checksum(records);
    }

    /// The whole batch, header included.
    pub fn size_bytes(&self) -> usize {
        LENGTH_PREFIX_BYTES + self.length as usize
    }

    pub fn last_offset(&self) -> Offset {
        self.offset_at(self.last_offset_delta)
    }

    /// Wraps, because a damaged header can hold any base offset.
    pub(super) fn offset_at(&self, delta: i32) -> Offset {
        Offset(self.base_offset.0.wrapping_add(delta.into()))
    }

    pub(super) fn timestamp_at(&self, delta_ms: i64) -> i64 {
        match self.timestamp_type() {
            TimestampType::CreateTime => self.base_timestamp_ms.wrapping_add(delta_ms),
            TimestampType::LogAppendTime => self.max_timestamp_ms,
        }
    }

    pub fn has_producer_id(&self) -> bool {
        self.producer_id.0 >= 0
    }

    /// False without a producer id, and for markers and a coordinator's batches.
    pub fn has_sequence(&self) -> bool {
        self.has_producer_id() && self.base_sequence >= 0
    }

    /// The sequence number of the last offset, or -1. Sequences wrap from `i32::MAX` to 0.
    pub fn last_sequence(&self) -> i32 {
        if self.base_sequence < 0 {
            return -1;
        }
        self.base_sequence.wrapping_add(self.last_offset_delta) & i32::MAX
    }

    pub fn compression(&self) -> Result<Compression, BatchError> {
        Compression::from_id(self.attributes & CODEC_BITS)
            .ok_or(BatchError::Invalid("the batch names an unknown codec"))
    }

    pub(super) fn set_compression(&mut self, compression: Compression) {
        self.attributes = (self.attributes & !CODEC_BITS) | compression as i16;
    }

    pub fn timestamp_type(&self) -> TimestampType {
        match self.attributes & LOG_APPEND_TIME {
            0 => TimestampType::CreateTime,
            _ => TimestampType::LogAppendTime,
        }
    }

    pub(super) fn set_timestamp_type(&mut self, timestamp_type: TimestampType) {
        match timestamp_type {
            TimestampType::CreateTime => self.attributes &= !LOG_APPEND_TIME,
            TimestampType::LogAppendTime => self.attributes |= LOG_APPEND_TIME,
        }
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub(super) fn set_transactional(&mut self, is_control: bool) {
        self.attributes |= TRANSACTIONAL | if is_control { CONTROL } else { 0 };
    }

    /// KRaft's control batches belong to no transaction.
    pub(super) fn set_control(&mut self) {
        self.attributes |= CONTROL;
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    /// When compaction may drop this batch's tombstones. Compaction sets it on its first pass.
    pub fn delete_horizon_ms(&self) -> Option<i64> {
        (self.attributes & DELETE_HORIZON != 0).then_some(self.base_timestamp_ms)
    }

    pub(super) fn set_delete_horizon(&mut self, horizon_ms: i64) {
        self.attributes |= DELETE_HORIZON;
        self.base_timestamp_ms = horizon_ms;
    }
}
