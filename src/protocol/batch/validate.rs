//! Validation of a producer's batch: what Kafka checks before an append, in the same order.

use bytes::{Buf, Bytes};

use super::walk::walk;
use super::{
    Batch, BatchError, BatchHeader, Compression, HEADER_BYTES, NO_TIMESTAMP, RecordError,
    RecordFault, TimestampType,
};
use crate::protocol::Offset;
use crate::protocol::codec::{Decoder, Encoder, Levels, MAX_DECOMPRESSED_BYTES};

/// Each refused record costs a message in the reply, so a long list could be far larger than the request.
const MAX_RECORD_ERRORS: usize = 32;

/// What the topic and the request's version allow. The defaults are Kafka's.
#[derive(Clone, Copy, Debug)]
pub struct BatchRules {
    /// `max.message.bytes`. It applies to the batch as sent, and again after recompression.
    pub max_bytes: usize,
    pub max_decompressed_bytes: usize,
    /// `max.decompressed.message.bytes`, for each record of a compressed batch.
    pub max_record_bytes: usize,
    pub timestamp_type: TimestampType,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    /// True of a compacted topic.
    pub require_keys: bool,
    /// False below Produce version 7.
    pub allow_zstd: bool,
    /// The topic's `compression.type`. `None` keeps the producer's.
    pub target_compression: Option<Compression>,
    pub levels: Levels,
}

impl Default for BatchRules {
    fn default() -> Self {
        Self {
            max_bytes: 1_048_588,
            max_decompressed_bytes: MAX_DECOMPRESSED_BYTES,
            timestamp_type: TimestampType::CreateTime,
            timestamp_before_max_ms: i64::MAX,
            timestamp_after_max_ms: 3_600_000,
            require_keys: false,
            allow_zstd: true,
            target_compression: None,
            levels: Levels::DEFAULT,
            max_record_bytes: usize::MAX,
        }
    }
}

impl BatchRules {
    /// Whether recompressing one batch can take a large part of a second.
    pub fn compresses_slowly(&self) -> bool {
        match self.target_compression {
            Some(Compression::Lz4) => self.levels.lz4 > Levels::DEFAULT.lz4,
            Some(Compression::Zstd) => self.levels.zstd > 9,
            _ => false,
        }
    }
}

/// A batch that may be appended. Its length and checksum match its records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValidBatch {
    pub header: BatchHeader,
    /// The bytes after the header: a slice of the receive buffer, unless they were recompressed.
    pub records: Bytes,
    /// A marker's [`bumps_epoch`](super::Marker::bumps_epoch). False for any other batch.
    pub bumps_epoch: bool,
}

impl ValidBatch {
    /// The caller vouches for the header's length and checksum.
    pub fn new(header: BatchHeader, records: Bytes) -> Self {
        Self {
            header,
            records,
            bumps_epoch: false,
        }
    }

    /// Gives every record the broker's time.
    pub fn stamp_log_append_time(&mut self, now_ms: i64) {
        self.header.set_timestamp_type(TimestampType::LogAppendTime);
        self.header.max_timestamp_ms = now_ms;
        self.header.seal(&self.records);
    }

    /// A copy of the batch in one piece.
    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn to_bytes(&self) -> Bytes {
        [&self.header.encode(), &self.records[..]].concat().into()
    }
}

/// Checks the `records` field of one partition in a Produce request.
///
/// The result has the true largest timestamp and the topic's codec. Offsets, the leader epoch and
/// LogAppendTime are left to the log. A batch that keeps its codec is not copied.
pub fn validate(
    mut bytes: Bytes,
    rules: &BatchRules,
    now_ms: i64,
) -> Result<ValidBatch, BatchError> {
    let batch = Batch::parse(&bytes)?;
    let mut header = batch.header;
    let compression = header.compression()?;
    if compression == Compression::Zstd && !rules.allow_zstd {
        return Err(BatchError::ZstdNotAllowed);
    }
    if batch.bytes().len() < bytes.len() {
        return Err(BatchError::Invalid(
            "a partition's data must be exactly one batch",
        ));
    }
    if header.base_offset != Offset(0) {
        return Err(BatchError::Invalid("the batch's base offset must be 0"));
    }
    check_size(bytes.len(), rules)?;
    batch.verify_checksum()?;
    check_header(&header)?;

    bytes.advance(HEADER_BYTES);
    let mut records = bytes;
    let max_timestamp_ms = check_records(&header, &records, rules, now_ms)?;

    if rules.max_record_bytes < rules.max_decompressed_bytes && compression != Compression::None {
        check_record_sizes(&header, &records, rules)?;
    }

    let as_sent = header;
    if rules.timestamp_type == TimestampType::CreateTime {
        // Some clients leave the largest timestamp at -1, and retention and look-ups rely on it.
        header.max_timestamp_ms = max_timestamp_ms;
        header.set_timestamp_type(TimestampType::CreateTime);
    }
    if let Some(target) = rules.target_compression.filter(|&t| t != compression) {
        records = recompress(&records, compression, target, rules)?;
        header.set_compression(target);
    }
    if header != as_sent {
        header.seal(&records);
    }
    Ok(ValidBatch::new(header, records))
}

fn check_size(size_bytes: usize, rules: &BatchRules) -> Result<(), BatchError> {
    let max_bytes = rules.max_bytes;
    if size_bytes > max_bytes {
        return Err(BatchError::TooLarge {
            size_bytes,
            max_bytes,
        });
    }
    Ok(())
}

fn check_header(header: &BatchHeader) -> Result<(), BatchError> {
    let fault = if header.record_count <= 0 {
        "the batch has no records"
    } else if header.last_offset_delta != header.record_count - 1 {
        "the batch's last offset delta does not match its record count"
    } else if header.has_producer_id() && header.base_sequence < 0 {
        "a batch with a producer id needs a sequence number"
    } else if header.is_control() {
        "clients may not write control batches"
    } else {
        return Ok(());
    };
    Err(BatchError::Invalid(fault))
}

/// Returns the largest timestamp.
fn check_records(
    header: &BatchHeader,
    records: &[u8],
    rules: &BatchRules,
    now_ms: i64,
) -> Result<i64, BatchError> {
    // This is the broker's hottest loop, so it only tracks minima and maxima, without branching.
    // On failure a second walk finds the offending records.
    let base_ms = header.base_timestamp_ms;
    let (mut smallest_ms, mut largest_ms) = (i64::MAX, NO_TIMESTAMP);
    let mut misplaced = 0;
    let mut all_keyed = true;
    let max_bytes = rules.max_decompressed_bytes;
    walk(header, records, max_bytes, |index, record| {
        let timestamp_ms = base_ms.wrapping_add(record.timestamp_delta_ms);
        smallest_ms = smallest_ms.min(timestamp_ms);
        largest_ms = largest_ms.max(timestamp_ms);
        misplaced |= record.offset_delta ^ index;
        all_keyed &= record.has_key;
    })?;
    if misplaced != 0 {
        return Err(BatchError::Invalid(
            "the records' offset deltas must count up from 0",
        ));
    }

    let (earliest_ms, latest_ms) = match rules.timestamp_type {
        TimestampType::CreateTime => (
            now_ms.saturating_sub(rules.timestamp_before_max_ms),
            now_ms.saturating_add(rules.timestamp_after_max_ms),
        ),
        TimestampType::LogAppendTime => (i64::MIN, i64::MAX),
    };
    let claims_append_time = rules.timestamp_type == TimestampType::LogAppendTime
        && header.timestamp_type() == TimestampType::LogAppendTime;
    let in_range = earliest_ms <= smallest_ms && largest_ms <= latest_ms;
    if in_range && !claims_append_time && (all_keyed || !rules.require_keys) {
        return Ok(largest_ms);
    }

    let mut errors = Vec::new();
    walk(header, records, max_bytes, |index, record| {
        let timestamp_ms = base_ms.wrapping_add(record.timestamp_delta_ms);
        let in_range = (earliest_ms..=latest_ms).contains(&timestamp_ms);
        let fault = if rules.require_keys && !record.has_key {
            RecordFault::MissingKey
        } else if claims_append_time {
            RecordFault::ClaimsLogAppendTime
        } else if !in_range && timestamp_ms != NO_TIMESTAMP {
            RecordFault::TimestampOutOfRange {
                timestamp_ms,
                earliest_ms,
                latest_ms,
            }
        } else {
            return;
        };
        if errors.len() < MAX_RECORD_ERRORS {
            errors.push(RecordError { index, fault });
        }
    })?;
    if errors.is_empty() {
        return Ok(largest_ms);
    }
    Err(BatchError::Records(errors))
}

/// A pass of its own, so that the hot loop pays nothing for a limit that few topics have.
#[cold]
fn check_record_sizes(
    header: &BatchHeader,
    records: &[u8],
    rules: &BatchRules,
) -> Result<(), BatchError> {
    let mut largest_bytes = 0;
    walk(
        header,
        records,
        rules.max_decompressed_bytes,
        |_, record| {
            largest_bytes = largest_bytes.max(record.size_bytes);
        },
    )?;
    match largest_bytes > rules.max_record_bytes {
        true => Err(BatchError::Invalid(
            "a record is above max.decompressed.message.bytes",
        )),
        false => Ok(()),
    }
}

/// Streams from one codec into the other, and stops as soon as the result is too large.
fn recompress(
    records: &[u8],
    from: Compression,
    to: Compression,
    rules: &BatchRules,
) -> Result<Bytes, BatchError> {
    let mut decoder = Decoder::new(from, records);
    let mut encoder = Encoder::with_levels(to, rules.levels, Vec::new());
    while let window @ [_, ..] = decoder.fill()? {
        encoder.write(window);
        let taken = window.len();
        decoder.consume(taken);
        check_size(HEADER_BYTES + encoder.written_bytes(), rules)?;
    }
    let recompressed = encoder.finish();
    check_size(HEADER_BYTES + recompressed.len(), rules)?;
    Ok(recompressed.into())
}
