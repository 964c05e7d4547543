//! The keys and values of `__consumer_offsets`, in Kafka's format.
//!
//! A key opens with its record type and a value with its version. We write the versions that
//! Kafka 4.4 writes, and read every version of these two types.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{own, own_bytes};
use crate::protocol::TopicId;

const LEGACY_OFFSET_KEY: i16 = 0;
const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
const FIRST_FLEXIBLE_VERSION: i16 = 4;
const NEWEST_VERSION: i16 = 4;
const TOPIC_ID_TAG: usize = 0;

/// One change to one group. A value of `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    Offset {
        topic: StrBytes,
        partition: i32,
        value: Option<Committed>,
    },
    Group(Option<StoredGroup>),
}

/// A committed offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: StrBytes,
    pub commit_ms: i64,
    /// Set only by the retention time of OffsetCommit v2 to v4.
    pub expire_ms: Option<i64>,
    /// The only value version that holds `expire_ms` has no room for this.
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

/// A record as the log holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    pub key: Bytes,
    pub value: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("a field runs past the end of the record")]
    Truncated,
    #[error("a string is not UTF-8")]
    NotUtf8,
    #[error("a required field is null")]
    Null,
    #[error("a field is too long for the record format")]
    TooLong,
    #[error("record type {0} is not known to this version")]
    UnknownType(i16),
    #[error("value version {0} is not known to this version")]
    UnknownVersion(i16),
}

impl Record {
    /// The key and value are cut from `buffer`, so that a write's records share one allocation.
    pub fn encode(&self, group: &str, buffer: &mut BytesMut) -> Result<Encoded, FormatError> {
        buffer.clear();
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
        };
        Ok(Encoded {
            key: buffer.split_to(key_bytes).freeze(),
            value: has_value.then(|| buffer.split().freeze()),
        })
    }

    /// Gives the group's id and the change.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<(StrBytes, Self), FormatError> {
        let mut key = Reader::new(key);
        match key.i16()? {
            LEGACY_OFFSET_KEY | OFFSET_KEY => Ok((
                key.string()?,
                Self::Offset {
                    topic: key.string()?,
                    partition: key.i32()?,
                    value: value.map(Committed::decode).transpose()?,
                },
            )),
            GROUP_KEY => Ok((
                key.string()?,
                Self::Group(value.map(StoredGroup::decode).transpose()?),
            )),
            other => Err(FormatError::UnknownType(other)),
        }
    }
}

impl Committed {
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
        // Kafka's readers hold compact strings to the same limit as the others.
        i16::try_from(self.metadata.len()).map_err(|_| FormatError::TooLong)?;
        put_varint(out, self.metadata.len() + 1);
        out.put_slice(self.metadata.as_bytes());
        out.put_i64(self.commit_ms);
        put_varint(out, usize::from(self.topic_id.is_some()));
        if let Some(TopicId(id)) = self.topic_id {
            put_varint(out, TOPIC_ID_TAG);
            put_varint(out, id.as_bytes().len());
            out.put_slice(id.as_bytes());
        }
        Ok(())
    }

    fn decode(value: &[u8]) -> Result<Self, FormatError> {
        let (mut value, version) = Reader::versioned(value)?;
        Ok(Self {
            offset: value.i64()?,
            leader_epoch: if version >= 3 { value.i32()? } else { -1 },
            metadata: value.string()?,
            commit_ms: value.i64()?,
            expire_ms: if version == 1 { value.time()? } else { None },
            topic_id: value
                .tagged_fields(TOPIC_ID_TAG)?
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
        let (mut value, version) = Reader::versioned(value)?;
        Ok(Self {
            protocol_type: value.string()?,
            generation: value.i32()?,
            protocol: value.nullable_string()?,
            leader: value.nullable_string()?,
            state_since_ms: if version >= 2 { value.time()? } else { None },
            members: (0..value.length()?)
                .map(|_| StoredMember::decode(&mut value, version))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl StoredMember {
    fn decode(value: &mut Reader<'_>, version: i16) -> Result<Self, FormatError> {
        let id = value.string()?;
        let instance_id = match version {
            3.. => value.nullable_string()?,
            _ => None,
        };
        let (client_id, client_host) = (value.string()?, value.string()?);
        // Version 0 has one time-out, which serves as both.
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
        value.tagged_fields(0)?;
        Ok(member)
    }
}

fn put_string(out: &mut BytesMut, text: Option<&str>) -> Result<(), FormatError> {
    let length = text.map_or(Ok(-1), |text| i16::try_from(text.len()));
    out.put_i16(length.map_err(|_| FormatError::TooLong)?);
    out.put_slice(text.unwrap_or_default().as_bytes());
    Ok(())
}

fn put_length(out: &mut BytesMut, length: usize) -> Result<(), FormatError> {
    out.put_i32(i32::try_from(length).map_err(|_| FormatError::TooLong)?);
    Ok(())
}

fn put_varint(out: &mut BytesMut, mut value: usize) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

/// Reads fields in either of Kafka's two encodings. Allocates only for bytes that are there.
struct Reader<'a> {
    rest: &'a [u8],
    flexible: bool,
}

impl<'a> Reader<'a> {
    fn new(rest: &'a [u8]) -> Self {
        Self {
            rest,
            flexible: false,
        }
    }

    fn versioned(value: &'a [u8]) -> Result<(Self, i16), FormatError> {
        let mut reader = Self::new(value);
        let version = reader.i16()?;
        if !(0..=NEWEST_VERSION).contains(&version) {
            return Err(FormatError::UnknownVersion(version));
        }
        reader.flexible = version >= FIRST_FLEXIBLE_VERSION;
        Ok((reader, version))
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], FormatError> {
        self.rest.split_off(..length).ok_or(FormatError::Truncated)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        self.take(N)?.try_into().map_err(|_| FormatError::Truncated)
    }

    fn i16(&mut self) -> Result<i16, FormatError> {
        self.fixed().map(i16::from_be_bytes)
    }

    fn i32(&mut self) -> Result<i32, FormatError> {
        self.fixed().map(i32::from_be_bytes)
    }

    fn i64(&mut self) -> Result<i64, FormatError> {
        self.fixed().map(i64::from_be_bytes)
    }

    fn time(&mut self) -> Result<Option<i64>, FormatError> {
        Ok(Some(self.i64()?).filter(|&ms| ms != -1))
    }

    fn varint(&mut self) -> Result<usize, FormatError> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let [byte] = self.fixed()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(FormatError::TooLong)
    }

    /// The length of an array or of bytes.
    fn length(&mut self) -> Result<usize, FormatError> {
        let length = match self.flexible {
            true => self.varint()?.checked_sub(1),
            false => usize::try_from(self.i32()?).ok(),
        };
        length.ok_or(FormatError::Null)
    }

    fn bytes(&mut self) -> Result<Bytes, FormatError> {
        let length = self.length()?;
        self.take(length).map(own_bytes)
    }

    fn nullable_string(&mut self) -> Result<Option<StrBytes>, FormatError> {
        let length = match self.flexible {
            true => self.varint()?.checked_sub(1),
            false => usize::try_from(self.i16()?).ok(),
        };
        let Some(length) = length else {
            return Ok(None);
        };
        let text = str::from_utf8(self.take(length)?).map_err(|_| FormatError::NotUtf8)?;
        Ok(Some(own(text)))
    }

    fn string(&mut self) -> Result<StrBytes, FormatError> {
        self.nullable_string()?.ok_or(FormatError::Null)
    }

    /// Passes over a struct's tagged fields, and gives the one tagged `wanted`.
    fn tagged_fields(&mut self, wanted: usize) -> Result<Option<&'a [u8]>, FormatError> {
        let count = if self.flexible { self.varint()? } else { 0 };
        let mut found = None;
        for _ in 0..count {
            let (tag, length) = (self.varint()?, self.varint()?);
            let field = self.take(length)?;
            found = found.or((tag == wanted).then_some(field));
        }
        Ok(found)
    }
}
