//! The records of a run: how they are written, and read back from a real log.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use hayase::coordinator::ProducerIdAndEpoch;
use hayase::protocol::batch::{BatchBuilder, Batches, Compression, ValidBatch};
use hayase::protocol::{LeaderEpoch, Offset, ProducerId};
use hayase::runtime::DiskFile;
use hayase::storage::Log;
use hayase::storage::sim::SimDisk;

use crate::env::finish;
use crate::oracle::Violation;

/// A record's value: who wrote it, and how many that producer wrote before. Each transaction counts
/// as a producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub producer: u32,
    pub number: u32,
}

impl Value {
    fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.producer) << 32 | u64::from(self.number)).to_be_bytes()
    }

    /// A marker or a coordinator's record has a key, and is known by its checksums.
    fn of(key: Option<&[u8]>, value: &[u8]) -> Self {
        let (producer, number) = match key {
            Some(key) => (crc32c::crc32c(key), crc32c::crc32c(value)),
            None => {
                let both = u64::from_be_bytes(value.try_into().unwrap());
                ((both >> 32) as u32, both as u32)
            }
        };
        Self { producer, number }
    }
}

/// A record as a log holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Value,
    pub epoch: LeaderEpoch,
    pub is_idempotent: bool,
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

pub fn batch(producer: u32, numbers: Range<u32>, is_idempotent: bool, now_ms: i64) -> ValidBatch {
    let mut builder = BatchBuilder::with_capacity(Compression::None, 128);
    if is_idempotent {
        builder.set_producer(ProducerId(producer.into()), 0, numbers.start as i32);
    }
    for number in numbers {
        builder.push(
            now_ms,
            None,
            Some(&Value { producer, number }.to_bytes()),
            &[],
        );
    }
    builder.finish_valid()
}

pub fn transactional(
    producer: ProducerIdAndEpoch,
    sequence: i32,
    value: Value,
    now_ms: i64,
) -> ValidBatch {
    let mut builder = BatchBuilder::with_capacity(Compression::None, 128);
    builder.set_producer(producer.id, producer.epoch, sequence);
    builder.set_transactional();
    builder.push(now_ms, None, Some(&value.to_bytes()), &[]);
    builder.finish_valid()
}

/// Hands over the records of each whole batch, from `from` on.
pub fn decode(bytes: &[u8], from: Offset, mut visit: impl FnMut(Offset, Entry)) {
    for batch in Batches::new(bytes) {
        let batch = batch.unwrap();
        for record in batch.records(&mut Vec::new()).unwrap() {
            let record = record.unwrap();
            let entry = Entry {
                value: Value::of(record.key, record.value.unwrap_or_default()),
                epoch: batch.header.leader_epoch,
                is_idempotent: batch.header.has_producer_id() && !batch.header.is_transactional(),
            };
            if record.offset >= from {
                visit(record.offset, entry);
            }
        }
    }
}

/// What a fetch of these offsets gets. It may end in the middle of a batch.
pub fn read(
    log: &Log<SimDisk>,
    offsets: Range<Offset>,
    max_bytes: usize,
) -> Result<Bytes, Violation> {
    let range = finish(log.read(offsets.start, offsets.end, max_bytes, true));
    let Some(range) = range.map_err(Violation::of_storage)? else {
        return Ok(Bytes::new());
    };
    finish(range.file.read_at(range.position, range.length)).map_err(Violation::of_storage)
}
