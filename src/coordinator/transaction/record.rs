//! The keys and values of `__transaction_state`, in Kafka's format. A value is the whole state of
//! one transactional id.

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::StrBytes;

use super::{TopicPartitionSet, TransactionProtocol};
use crate::coordinator::{ProducerIdAndEpoch, by_topic};
use crate::protocol::ProducerId;
use crate::protocol::fields::{
    EncodedRecord, FieldReader, FormatError, put_compact_bytes, put_string, put_varint,
};

const KEY_TYPE: i16 = 0;
/// The newest version of a value, and the first flexible one.
const VERSION: i16 = 1;
const PREVIOUS_ID_TAG: usize = 0;
const NEXT_ID_TAG: usize = 1;
const PROTOCOL_TAG: usize = 2;
/// Hayase's own tags, far from Kafka's. Kafka skips unknown tags.
const PREVIOUS_EPOCH_TAG: usize = 10_000;
const MARKER_EPOCH_TAG: usize = 10_001;

/// The state of a transactional id, with Kafka's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    Empty = 0,
    Ongoing = 1,
    PrepareCommit = 2,
    PrepareAbort = 3,
    CompleteCommit = 4,
    CompleteAbort = 5,
}

impl TransactionState {
    pub const ALL: [Self; 6] = [
        Self::Empty,
        Self::Ongoing,
        Self::PrepareCommit,
        Self::PrepareAbort,
        Self::CompleteCommit,
        Self::CompleteAbort,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing => "Ongoing",
            Self::PrepareCommit => "PrepareCommit",
            Self::PrepareAbort => "PrepareAbort",
            Self::CompleteCommit => "CompleteCommit",
            Self::CompleteAbort => "CompleteAbort",
        }
    }

    /// Whether the outcome is decided, and markers are still to be written.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::PrepareAbort)
    }
}

/// A transactional id's producer, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionMetadata {
    /// In PrepareCommit and PrepareAbort, the id and epoch that the markers carry.
    pub producer: ProducerIdAndEpoch,
    /// The same client's id and epoch before the last bump, to recognise a retry after a lost
    /// response.
    pub(super) previous_producer: Option<ProducerIdAndEpoch>,
    /// Replaces a producer id whose epochs are exhausted, once the markers are written.
    pub(super) next_id: Option<ProducerId>,
    pub timeout_ms: i32,
    pub state: TransactionState,
    pub partitions: TopicPartitionSet,
    pub(super) updated_ms: i64,
    /// -1 before the producer's first transaction.
    pub started_ms: i64,
    /// The protocol of the request that led to this state. The coordinator's own aborts count as
    /// V1.
    pub(super) protocol: TransactionProtocol,
    /// The coordinator epoch in this producer's markers. It never decreases.
    pub(super) marker_epoch: i32,
}

/// `None` makes a tombstone.
pub(super) fn encode(
    id: &str,
    value: Option<&TransactionMetadata>,
) -> Result<EncodedRecord, FormatError> {
    let mut out = BytesMut::with_capacity(128 + id.len());
    out.put_i16(KEY_TYPE);
    put_string(&mut out, Some(id))?;
    let key = out.split().freeze();
    let value = value.map(|value| {
        value.encode(&mut out);
        out.freeze()
    });
    Ok(EncodedRecord { key, value })
}

pub(super) fn decode(
    key: &[u8],
    value: Option<&[u8]>,
) -> Result<(StrBytes, Option<TransactionMetadata>), FormatError> {
    let mut key = FieldReader::new(key);
    match key.i16()? {
        KEY_TYPE => Ok((
            key.string()?,
            value.map(TransactionMetadata::decode).transpose()?,
        )),
        other => Err(FormatError::UnknownType(other)),
    }
}

impl TransactionMetadata {
    /// Whether the id has no open transaction, and has not changed after `time_ms`.
    pub(super) fn is_idle_since(&self, time_ms: i64) -> bool {
        let is_open = self.state == TransactionState::Ongoing || self.state.is_ending();
        !is_open && self.updated_ms <= time_ms
    }

    fn encode(&self, out: &mut BytesMut) {
        out.put_i16(VERSION);
        out.put_i64(self.producer.id.0);
        out.put_i16(self.producer.epoch);
        out.put_i32(self.timeout_ms);
        out.put_i8(self.state as i8);
        let topics = by_topic(&self.partitions);
        // Null for a producer that has had no transaction.
        let is_null = self.state == TransactionState::Empty && topics.is_empty();
        put_varint(out, topics.len() + usize::from(!is_null));
        for (topic, indexes) in topics {
            put_compact_bytes(out, topic.as_bytes());
            put_varint(out, indexes.len() + 1);
            indexes.into_iter().for_each(|index| out.put_i32(index));
            put_varint(out, 0);
        }
        out.put_i64(self.updated_ms);
        out.put_i64(self.started_ms);
        let previous_id = self.previous_producer.map(|it| it.id);
        let previous_id = previous_id.filter(|id| *id != self.producer.id);
        let previous_epoch = self.previous_producer.map(|it| it.epoch.into());
        let protocol = (self.protocol == TransactionProtocol::V2).then_some(2);
        let tags = [
            (PREVIOUS_ID_TAG, 8, previous_id.map(|id| id.0)),
            (NEXT_ID_TAG, 8, self.next_id.map(|id| id.0)),
            (PROTOCOL_TAG, 2, protocol),
            (PREVIOUS_EPOCH_TAG, 2, previous_epoch),
            (MARKER_EPOCH_TAG, 4, Some(self.marker_epoch.into())),
        ];
        put_varint(out, tags.iter().filter(|tag| tag.2.is_some()).count());
        for (tag, size, number) in tags {
            if let Some(number) = number {
                put_varint(out, tag);
                put_varint(out, size);
                out.put_int(number, size);
            }
        }
    }

    fn decode(value: &[u8]) -> Result<Self, FormatError> {
        let (mut value, _) = FieldReader::versioned(value, VERSION)?;
        let producer = ProducerIdAndEpoch {
            id: ProducerId(value.i64()?),
            epoch: value.i16()?,
        };
        let timeout_ms = value.i32()?;
        let [state] = value.fixed()?;
        let known = TransactionState::ALL.get(usize::from(state));
        let mut decoded = Self {
            producer,
            previous_producer: None,
            next_id: None,
            timeout_ms,
            state: *known.ok_or(FormatError::UnknownType(state.into()))?,
            partitions: decode_partitions(&mut value)?,
            updated_ms: value.i64()?,
            started_ms: value.i64()?,
            protocol: TransactionProtocol::V1,
            marker_epoch: 0,
        };
        let (mut id, mut epoch, mut is_kafkas) = (producer.id, None, true);
        value.tags(|tag, mut field| {
            match tag {
                PREVIOUS_ID_TAG => id = ProducerId(field.i64()?),
                NEXT_ID_TAG => decoded.next_id = Some(ProducerId(field.i64()?)),
                PROTOCOL_TAG if field.i16()? >= 2 => decoded.protocol = TransactionProtocol::V2,
                PREVIOUS_EPOCH_TAG => epoch = Some(field.i16()?),
                MARKER_EPOCH_TAG => (decoded.marker_epoch, is_kafkas) = (field.i32()?, false),
                _ => {}
            }
            Ok(())
        })?;
        decoded.previous_producer = epoch.map(|epoch| ProducerIdAndEpoch { id, epoch });
        if is_kafkas {
            decoded.adopt_kafkas_ids(id);
        }
        Ok(decoded)
    }

    /// Kafka stores no previous epoch. Under version 2 the end of a transaction raises the epoch by
    /// one, or replaces a producer id at its last epoch. `previous_id` may be -1, as may the next id.
    fn adopt_kafkas_ids(&mut self, previous_id: ProducerId) {
        self.next_id
            .take_if(|id| id.0 < 0 || !self.state.is_ending());
        let has_ended = !matches!(
            self.state,
            TransactionState::Empty | TransactionState::Ongoing
        );
        if has_ended && self.protocol == TransactionProtocol::V2 {
            let (id, epoch) = match self.producer.epoch {
                ..=0 => (previous_id, i16::MAX - 1),
                epoch => (self.producer.id, epoch - 1),
            };
            self.previous_producer = (id.0 >= 0).then_some(ProducerIdAndEpoch { id, epoch });
        }
    }
}

fn decode_partitions(value: &mut FieldReader<'_>) -> Result<TopicPartitionSet, FormatError> {
    let topics = match value.length() {
        Err(FormatError::Null) => 0,
        length => length?,
    };
    let mut partitions = TopicPartitionSet::new();
    for _ in 0..topics {
        let topic = value.string()?;
        for _ in 0..value.length()? {
            partitions.insert((topic.clone(), value.i32()?));
        }
        value.tagged_field()?;
    }
    Ok(partitions)
}
