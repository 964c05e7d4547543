//! The control batch that ends a transaction in one partition.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;

use super::{Batch, BatchBuilder, BatchHeader, Compression, HEADER_BYTES, Records, ValidBatch};
use crate::protocol::ProducerId;

const ABORT: i16 = 0;
const COMMIT: i16 = 1;
/// WriteTxnMarkers has a field for the transaction version only from version 2, which the codec
/// lacks. Between our brokers it travels under a tag that is far from any of Kafka's.
const VERSION_TAG: i32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub coordinator_epoch: i32,
    pub commit: bool,
    /// From 2 on, the marker's epoch is above that of the batches it ends. It is not stored.
    pub transaction_version: i8,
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
        builder.finish_valid()
    }

    /// `None` for any other batch, and for a marker that compaction has emptied.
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
            transaction_version: 0,
        })
    }

    /// The highest producer epoch whose transaction this marker can end.
    pub fn ends_epoch(&self) -> i16 {
        match self.transaction_version {
            2.. => self.producer_epoch.saturating_sub(1),
            _ => self.producer_epoch,
        }
    }

    /// An entry of WriteTxnMarkers, with no partitions yet.
    pub fn to_wire(self) -> WritableTxnMarker {
        let version = Bytes::copy_from_slice(&self.transaction_version.to_be_bytes());
        WritableTxnMarker::default()
            .with_producer_id(self.producer_id.0.into())
            .with_producer_epoch(self.producer_epoch)
            .with_coordinator_epoch(self.coordinator_epoch)
            .with_transaction_result(self.commit)
            .with_unknown_tagged_field(VERSION_TAG, version)
    }

    pub fn from_wire(wire: &WritableTxnMarker) -> Self {
        let version = wire.unknown_tagged_fields.get(&VERSION_TAG);
        Self {
            producer_id: ProducerId(wire.producer_id.0),
            producer_epoch: wire.producer_epoch,
            coordinator_epoch: wire.coordinator_epoch,
            commit: wire.transaction_result,
            transaction_version: version.and_then(|it| it.first()).map_or(0, |it| *it as i8),
        }
    }
}
