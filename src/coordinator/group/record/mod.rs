//! The keys and values of `__consumer_offsets`, in Kafka's format.
//!
//! A key opens with its record type and a value with its version. We write the versions that
//! Kafka 4.4 writes, and read every version of these types.

pub mod consumer;
pub mod share;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use self::consumer::ConsumerGroupRecord;
use self::share::ShareGroupRecord;
use crate::protocol::TopicId;
use crate::protocol::fields::{
    FieldReader, put_compact_string, put_length, put_string, put_tagged_field,
};

pub use crate::protocol::fields::{EncodedRecord, FormatError};

const LEGACY_OFFSET_KEY: i16 = 0;
const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
/// The newest value version of both offsets and classic groups.
const NEWEST_VERSION: i16 = 4;
/// Records are cut from a buffer of this size, until it may have no room for an offset's record.
const BUFFER_BYTES: usize = 2048;
const MIN_SPARE_BYTES: usize = 128;

/// One change to one group. A value of `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupRecord {
    Offset {
        topic: StrBytes,
        partition: i32,
        value: Option<CommittedOffset>,
    },
    Group(Option<StoredGroup>),
    Consumer(ConsumerGroupRecord),
    Share(ShareGroupRecord),
}

/// A committed offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommittedOffset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: StrBytes,
    pub commit_ms: i64,
    /// Set only by the retention time of OffsetCommit v2 to v4.
    pub expire_ms: Option<i64>,
    /// `None` if `expire_ms` is set: the only value version with an expiry time has no topic id.
    pub topic_id: Option<TopicId>,
}

/// One generation of a classic group, with its assignment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredGroup {
    pub protocol_type: StrBytes,
    pub generation: i32,
    pub protocol: Option<StrBytes>,
    pub leader: Option<StrBytes>,
    pub state_since_ms: Option<i64>,
    pub members: Vec<StoredMember>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredMember {
    pub id: StrBytes,
    pub instance_id: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
    pub subscription: Bytes,
    pub assignment: Bytes,
}

/// An assignor that a classic member offers, with its metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberProtocol {
    pub name: StrBytes,
    pub metadata: Bytes,
}

impl GroupRecord {
    /// The key and value are cut from `buffer`, so that a write's records share one allocation.
    pub fn encode(&self, group: &str, buffer: &mut BytesMut) -> Result<EncodedRecord, FormatError> {
        buffer.clear();
        if buffer.capacity() < MIN_SPARE_BYTES {
            buffer.reserve(BUFFER_BYTES);
        }
        let (key_bytes, has_value) = match self {
            Self::Offset {
                topic,
                partition,
                value,
            } => {
                buffer.put_i16(OFFSET_KEY);
                put_string(buffer, Some(group))?;
                put_string(buffer, Some(topic))?;
                buffer.put_i32(*partition);
                let key_bytes = buffer.len();
                value.as_ref().map_or(Ok(()), |v| v.encode(buffer))?;
                (key_bytes, value.is_some())
            }
            Self::Group(value) => {
                buffer.put_i16(GROUP_KEY);
                put_string(buffer, Some(group))?;
                let key_bytes = buffer.len();
                value.as_ref().map_or(Ok(()), |v| v.encode(buffer))?;
                (key_bytes, value.is_some())
            }
            Self::Consumer(change) => {
                change.encode_key(group, buffer)?;
                let key_bytes = buffer.len();
                change.encode_value(buffer)?;
                (key_bytes, !change.is_tombstone())
            }
            Self::Share(change) => {
                change.encode_key(group, buffer)?;
                let key_bytes = buffer.len();
                change.encode_value(buffer)?;
                (key_bytes, !change.is_tombstone())
            }
        };
        Ok(EncodedRecord {
            key: buffer.split_to(key_bytes).freeze(),
            value: has_value.then(|| buffer.split().freeze()),
        })
    }

    /// Whether the key is of a type that only Kafka uses: state that it can work out again, or that
    /// of Streams groups. A Streams group's offsets are ordinary ones.
    pub fn is_kafkas_own(key: &[u8]) -> bool {
        matches!(FieldReader::new(key).i16(), Ok(4 | 9 | 16..=23))
    }

    /// Returns the group id and the record.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<(StrBytes, Self), FormatError> {
        let mut key = FieldReader::new(key);
        match key.i16()? {
            LEGACY_OFFSET_KEY | OFFSET_KEY => Ok((
                key.string()?,
                Self::Offset {
                    topic: key.string()?,
                    partition: key.i32()?,
                    value: value.map(CommittedOffset::decode).transpose()?,
                },
            )),
            GROUP_KEY => Ok((
                key.string()?,
                Self::Group(value.map(StoredGroup::decode).transpose()?),
            )),
            kind if share::KEYS.contains(&kind) => {
                let (group, change) = ShareGroupRecord::decode(kind, key, value)?;
                Ok((group, Self::Share(change)))
            }
            other => {
                let (group, change) = ConsumerGroupRecord::decode(other, key, value)?;
                Ok((group, Self::Consumer(change)))
            }
        }
    }
}

impl CommittedOffset {
    fn encode(&self, out: &mut BytesMut) -> Result<(), FormatError> {
        if let Some(expire_ms) = self.expire_ms {
            out.put_i16(1);
            out.put_i64(self.offset);
            put_string(out, Some(&self.metadata))?;
            out.put_i64(self.commit_ms);
            out.put_i64(expire_ms);
            return Ok(());
        }
        out.put_i16(4);
        out.put_i64(self.offset);
        out.put_i32(self.leader_epoch);
        put_compact_string(out, Some(&self.metadata))?;
        out.put_i64(self.commit_ms);
        put_tagged_field(out, self.topic_id.as_ref().map(|id| &id.0.as_bytes()[..]));
        Ok(())
    }

    fn decode(value: &[u8]) -> Result<Self, FormatError> {
        let (mut value, version) = FieldReader::versioned(value, NEWEST_VERSION)?;
        Ok(Self {
            offset: value.i64()?,
            leader_epoch: if version >= 3 { value.i32()? } else { -1 },
            metadata: value.string()?,
            commit_ms: value.i64()?,
            expire_ms: if version == 1 { value.time()? } else { None },
            topic_id: value
                .tagged_field()?
                .and_then(|id| Uuid::from_slice(id).ok())
                .filter(|id| !id.is_nil())
                .map(TopicId),
        })
    }
}

impl StoredGroup {
    fn encode(&self, out: &mut BytesMut) -> Result<(), FormatError> {
        out.put_i16(3);
        put_string(out, Some(&self.protocol_type))?;
        out.put_i32(self.generation);
        put_string(out, self.protocol.as_deref())?;
        put_string(out, self.leader.as_deref())?;
        out.put_i64(self.state_since_ms.unwrap_or(-1));
        put_length(out, self.members.len())?;
        for member in &self.members {
            put_string(out, Some(&member.id))?;
            put_string(out, member.instance_id.as_deref())?;
            put_string(out, Some(&member.client_id))?;
            put_string(out, Some(&member.client_host))?;
            out.put_i32(member.rebalance_timeout_ms);
            out.put_i32(member.session_timeout_ms);
            for bytes in [&member.subscription, &member.assignment] {
                put_length(out, bytes.len())?;
                out.put_slice(bytes);
            }
        }
        Ok(())
    }

    fn decode(value: &[u8]) -> Result<Self, FormatError> {
        let (mut value, version) = FieldReader::versioned(value, NEWEST_VERSION)?;
        Ok(Self {
            protocol_type: value.string()?,
            generation: value.i32()?,
            protocol: value.nullable_string()?,
            leader: value.nullable_string()?,
            state_since_ms: if version >= 2 { value.time()? } else { None },
            members: value.array(|value| StoredMember::decode(value, version))?,
        })
    }
}

impl StoredMember {
    fn decode(value: &mut FieldReader<'_>, version: i16) -> Result<Self, FormatError> {
        let id = value.string()?;
        let instance_id = match version {
            3.. => value.nullable_string()?,
            _ => None,
        };
        let (client_id, client_host) = (value.string()?, value.string()?);
        // Version 0 has one timeout, which serves as both.
        let first_timeout_ms = value.i32()?;
        let member = Self {
            id,
            instance_id,
            client_id,
            client_host,
            rebalance_timeout_ms: first_timeout_ms,
            session_timeout_ms: match version {
                0 => first_timeout_ms,
                _ => value.i32()?,
            },
            subscription: value.bytes()?,
            assignment: value.bytes()?,
        };
        value.tagged_field()?;
        Ok(member)
    }
}
