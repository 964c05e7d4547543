//! Transaction markers: the control batch that commits or aborts a transaction in one partition.

use bytes::Buf;

use super::{Batch, BatchBuilder, BatchHeader, Compression, HEADER_BYTES, Records, ValidBatch};
use crate::protocol::ProducerId;

const ABORT: i16 = 0;
const COMMIT: i16 = 1;

/// The contents of a transaction marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub coordinator_epoch: i32,
    pub commit: bool,
    /// Set if the sender says that the marker is of transaction version 2, where ending a transaction
    /// raises the producer epoch (KIP-1228). It is not stored. Our coordinator leaves it unset, and
    /// fences its late markers by raising the coordinator epoch.
    pub bumps_epoch: bool,
}

impl Marker {
    pub fn to_batch(self, now_ms: i64) -> ValidBatch {
        // The key and the value each start with a version of 0.
        let (mut key, mut value) = ([0; 4], [0; 6]);
        key[2..].copy_from_slice(&if self.commit { COMMIT } else { ABORT }.to_be_bytes());
        value[2..].copy_from_slice(&self.coordinator_epoch.to_be_bytes());
        let mut builder = BatchBuilder::new(Compression::None);
        builder.set_producer(self.producer_id, self.producer_epoch, -1);
        builder.set_control();
        builder.push(now_ms, Some(&key), Some(&value), &[]);
        ValidBatch {
            bumps_epoch: self.bumps_epoch,
            ..builder.finish_valid()
        }
    }

    /// `None` for any other batch, and for a marker that Kafka's compaction has emptied.
    pub fn read(batch: &Batch<'_>) -> Option<Self> {
        Self::parse(&batch.header, &batch.bytes()[HEADER_BYTES..])
    }

    /// [`Self::read`] for a header and the bytes after it. Control batches are never compressed.
    pub fn parse(header: &BatchHeader, records: &[u8]) -> Option<Self> {
        if !header.is_control() {
            return None;
        }
        let record = Records::new(*header, records).next()?.ok()?;
        let (mut key, mut value) = (record.key?.get(2..)?, record.value?.get(2..)?);
        let commit = match key.try_get_i16().ok()? {
            ABORT => false,
            COMMIT => true,
            _ => return None,
        };
        Some(Self {
            producer_id: header.producer_id,
            producer_epoch: header.producer_epoch,
            coordinator_epoch: value.try_get_i32().ok()?,
            commit,
            bumps_epoch: false,
        })
    }
}
