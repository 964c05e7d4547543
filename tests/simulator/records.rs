//! The records of a run: how they are written, and read back from a real log.

use std::fmt;
use std::ops::Range;

use hayase::coordinator::ProducerIdAndEpoch;
use hayase::protocol::batch::{Batch, BatchBuilder, Compression, ValidBatch};
use hayase::protocol::{LeaderEpoch, Offset, ProducerId};

/// How many keys the records of a compacted topic share.
pub const KEYS: usize = 12;

/// A record's identity: who wrote it, and how many that producer wrote before. Each transaction
/// counts as a producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub producer: u32,
    pub number: u32,
}

impl Value {
    fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.producer) << 32 | u64::from(self.number)).to_be_bytes()
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let both = u64::from_be_bytes(bytes.try_into().unwrap());
        Self {
            producer: (both >> 32) as u32,
            number: both as u32,
        }
    }
}

/// A record as a log holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Value,
    pub epoch: LeaderEpoch,
    pub is_idempotent: bool,
    /// In a compacted topic of the run's own.
    pub key: Option<u8>,
    pub is_tombstone: bool,
    /// The size and the timestamp of its batch. Both are 0 where compaction could change them, and the
    /// size counts for the last record only.
    pub size_bytes: usize,
    pub timestamp_ms: i64,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Value { producer, number } = self.value;
        write!(
            f,
            "record {number} of producer {producer} (epoch {})",
            self.epoch
        )
    }
}

/// What a producer puts in a batch.
pub struct BatchPlan {
    /// The producer id in the header, if the batch is idempotent.
    pub id: Option<u32>,
    /// The producer in the records' values.
    pub producer: u32,
    pub numbers: Range<u32>,
    pub timestamp_ms: i64,
}

impl BatchPlan {
    /// `key` gives each record's key, and whether it is a tombstone.
    pub fn build(&self, mut key: impl FnMut() -> Option<(u8, bool)>) -> ValidBatch {
        let mut builder = BatchBuilder::with_capacity(Compression::None, 128);
        if let Some(id) = self.id {
            builder.set_producer(ProducerId(id.into()), 0, self.numbers.start as i32);
        }
        for number in self.numbers.clone() {
            let (key, is_tombstone) = key().map(|(key, it)| ([key], it)).unzip();
            let value = Value {
                producer: self.producer,
                number,
            }
            .to_bytes();
            let value = Some(&value[..]).filter(|_| is_tombstone != Some(true));
            builder.push(
                self.timestamp_ms,
                key.as_ref().map(|it| &it[..]),
                value,
                &[],
            );
        }
        builder.finish_valid()
    }
}

pub fn transactional(
    producer: ProducerIdAndEpoch,
    sequence: i32,
    value: Value,
    timestamp_ms: i64,
) -> ValidBatch {
    let mut builder = BatchBuilder::with_capacity(Compression::None, 128);
    builder.set_producer(producer.id, producer.epoch, sequence);
    builder.set_transactional();
    builder.push(timestamp_ms, None, Some(&value.to_bytes()), &[]);
    builder.finish_valid()
}

/// Hands over the batch's records from `from` on.
pub fn decode(batch: &Batch<'_>, from: Offset, mut visit: impl FnMut(Offset, Entry)) {
    let header = &batch.header;
    for record in batch.records(&mut Vec::new()).unwrap() {
        let record = record.unwrap();
        let value = match (record.key, record.value) {
            (None | Some([_]), Some(value)) => Value::from_bytes(value),
            (Some([_]), None) => Value {
                producer: header.producer_id.0 as u32,
                number: header.base_sequence as u32 + (record.offset - header.base_offset) as u32,
            },
            // A marker or a coordinator's record is known by its checksums.
            (key, value) => Value {
                producer: crc32c::crc32c(key.unwrap()),
                number: crc32c::crc32c(value.unwrap_or_default()),
            },
        };
        let is_unkeyed = record.key.is_none();
        let entry = Entry {
            value,
            epoch: header.leader_epoch,
            is_idempotent: header.has_producer_id() && !header.is_transactional(),
            key: record.key.filter(|key| key.len() == 1).map(|key| key[0]),
            is_tombstone: record.value.is_none(),
            size_bytes: match is_unkeyed && record.offset == header.last_offset() {
                true => header.size_bytes(),
                false => 0,
            },
            timestamp_ms: if is_unkeyed {
                header.max_timestamp_ms
            } else {
                0
            },
        };
        if record.offset >= from {
            visit(record.offset, entry);
        }
    }
}
