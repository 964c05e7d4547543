//! The records of `__share_group_state`, in Kafka's format.

use bytes::{BufMut, BytesMut};
use uuid::Uuid;

use super::call::ShareKey;
use super::state::{DeliveryState, ShareState, StateBatch};
use crate::protocol::fields::{
    EncodedRecord, FieldReader, FormatError, put_string, put_tagged_field, put_varint,
};
use crate::protocol::{LeaderEpoch, Offset, PartitionId, TopicId};

const SNAPSHOT: i16 = 0;
const UPDATE: i16 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Snapshot {
    /// Counts the snapshots of its key.
    pub epoch: i32,
    pub created_ms: i64,
    pub state: ShareState,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum ShareRecord {
    Snapshot(Snapshot),
    /// Changes since the last snapshot. It has no state epoch.
    Update(ShareState),
    Tombstone,
}

fn encode_key(kind: i16, key: &ShareKey) -> bytes::Bytes {
    let mut out = BytesMut::new();
    out.put_i16(kind);
    put_string(&mut out, Some(&key.group)).expect("the coordinator refuses longer ids");
    out.put_slice(key.partition.topic.0.as_bytes());
    out.put_i32(key.partition.index);
    out.freeze()
}

/// With `changes` an update, and otherwise the snapshot itself.
pub(super) fn encode(
    key: &ShareKey,
    Snapshot {
        epoch,
        created_ms,
        state,
    }: &Snapshot,
    changes: Option<&[StateBatch]>,
    now_ms: i64,
) -> EncodedRecord {
    let (mut out, batches) = (BytesMut::new(), changes.unwrap_or(&state.batches));
    out.put_i16(0);
    out.put_i32(*epoch);
    if changes.is_none() {
        out.put_i32(state.state_epoch);
    }
    out.put_i32(state.leader_epoch.0);
    out.put_i64(state.start.0);
    if changes.is_none() {
        out.put_i64(*created_ms);
        out.put_i64(now_ms);
    }
    put_varint(&mut out, batches.len() + 1);
    for batch in batches {
        out.put_i64(batch.first.0);
        out.put_i64(batch.last.0);
        out.put_u8(batch.state as u8);
        out.put_i16(batch.deliveries);
        put_tagged_field(&mut out, None);
    }
    let finished = i32::try_from(state.finished()).unwrap_or(i32::MAX);
    put_tagged_field(&mut out, Some(&finished.to_be_bytes()));
    EncodedRecord {
        key: encode_key(changes.map_or(SNAPSHOT, |_| UPDATE), key),
        value: Some(out.freeze()),
    }
}

pub(super) fn tombstone(key: &ShareKey) -> EncodedRecord {
    EncodedRecord {
        key: encode_key(SNAPSHOT, key),
        value: None,
    }
}

pub(super) fn decode(
    key: &[u8],
    value: Option<&[u8]>,
) -> Result<(ShareKey, ShareRecord), FormatError> {
    let mut fields = FieldReader::new(key);
    let is_snapshot = match fields.i16()? {
        kind @ (SNAPSHOT | UPDATE) => kind == SNAPSHOT,
        kind => return Err(FormatError::UnknownType(kind)),
    };
    let key = ShareKey {
        group: fields.string()?.as_str().into(),
        partition: PartitionId {
            topic: TopicId(Uuid::from_bytes(fields.fixed()?)),
            index: fields.i32()?,
        },
    };
    let Some(value) = value else {
        return Ok((key, ShareRecord::Tombstone));
    };
    let (mut fields, _) = FieldReader::versioned(value, 0)?;
    let epoch = fields.i32()?;
    let state_epoch = if is_snapshot { fields.i32()? } else { -1 };
    let (leader_epoch, start) = (LeaderEpoch(fields.i32()?), Offset(fields.i64()?));
    let times = is_snapshot
        .then(|| Ok((fields.i64()?, fields.i64()?)))
        .transpose()?;
    let batches = fields.array(decode_batch)?;
    let state = ShareState {
        state_epoch,
        leader_epoch,
        start,
        batches,
    };
    let record = match times {
        Some((created_ms, _)) => ShareRecord::Snapshot(Snapshot {
            epoch,
            created_ms,
            state,
        }),
        None => ShareRecord::Update(state),
    };
    Ok((key, record))
}

fn decode_batch(fields: &mut FieldReader<'_>) -> Result<StateBatch, FormatError> {
    let batch = StateBatch {
        first: Offset(fields.i64()?),
        last: Offset(fields.i64()?),
        state: match fields.fixed()? {
            [0 | 1] => DeliveryState::Available,
            [2] => DeliveryState::Acknowledged,
            [3] => DeliveryState::Archiving,
            [4] => DeliveryState::Archived,
            [other] => return Err(FormatError::UnknownState(other)),
        },
        deliveries: fields.i16()?,
    };
    fields.tagged_field().map(|_| batch)
}
