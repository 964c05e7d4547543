//! The record batches that a coordinator asks its host to append.

use super::ProducerIdAndEpoch;
use crate::protocol::batch::{BatchBuilder, Compression, Marker, ValidBatch};
use crate::protocol::fields::EncodedRecord;

/// The coordinator appends a producer's offsets on its behalf and never retries the append, so the
/// batch needs no sequence number.
const NO_SEQUENCE: i32 = -1;

/// What a coordinator wants appended to its partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteBatch {
    Plain(Vec<EncodedRecord>),
    Transactional(ProducerIdAndEpoch, Vec<EncodedRecord>),
    Marker(Marker),
}

impl WriteBatch {
    pub fn build(self, now_ms: i64) -> ValidBatch {
        let mut batch = BatchBuilder::new(Compression::None);
        let records = match self {
            Self::Marker(marker) => return marker.to_batch(now_ms),
            Self::Plain(records) => records,
            Self::Transactional(ProducerIdAndEpoch { id, epoch }, records) => {
                batch.set_producer(id, epoch, NO_SEQUENCE);
                batch.set_transactional();
                records
            }
        };
        for EncodedRecord { key, value } in &records {
            batch.push(now_ms, Some(key), value.as_deref(), &[]);
        }
        batch.finish_valid()
    }
}
