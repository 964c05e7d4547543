//! The five records that hold a group of the consumer protocol (KIP-848).
//!
//! Kafka has a sixth, for the topics that a regular expression matches. We work those out from the
//! cluster's metadata, and do not write it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{FormatError, MemberProtocol};
use crate::protocol::TopicId;
use crate::protocol::fields::{
    FieldReader, put_compact_bytes, put_compact_string, put_string, put_tagged_field, put_varint,
};

const EPOCH_KEY: i16 = 3;
const PROFILE_KEY: i16 = 5;
const TARGET_EPOCH_KEY: i16 = 6;
const TARGET_KEY: i16 = 7;
const CURRENT_ASSIGNMENT_KEY: i16 = 8;
pub(super) const VERSION: i16 = 0;

pub type TopicIdPartition = (TopicId, i32);
pub type TopicIdPartitions = BTreeSet<TopicIdPartition>;
/// Each partition with the member epoch at which the member got it.
pub type PartitionEpochs = BTreeMap<TopicIdPartition, i32>;

/// The strings are member ids. `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConsumerGroupRecord {
    Epoch(Option<GroupEpoch>),
    MemberProfile(StrBytes, Option<Arc<MemberProfile>>),
    TargetEpoch(Option<TargetEpoch>),
    /// What the assignor wants the member to have.
    Target(StrBytes, Option<Arc<TopicIdPartitions>>),
    CurrentAssignment(StrBytes, Option<Arc<CurrentAssignment>>),
}

/// Bumped by every change that requires a new assignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupEpoch {
    pub epoch: i32,
    /// A hash of the ids and partition counts of the subscribed topics.
    pub topics_hash: i64,
}

/// The group epoch for which the target assignment was computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TargetEpoch {
    pub epoch: i32,
    /// Wall-clock time.
    pub assigned_at_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subscription {
    pub names: BTreeSet<StrBytes>,
    /// Empty for none.
    pub regex: StrBytes,
}

/// The fields that a member has sent in its heartbeats. Kafka's ConsumerGroupMemberMetadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberProfile {
    pub instance_id: Option<StrBytes>,
    pub rack_id: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub subscription: Arc<Subscription>,
    pub rebalance_timeout_ms: i32,
    pub assignor: Option<StrBytes>,
    /// `Some` if the member uses the classic protocol.
    pub classic: Option<ClassicProfile>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClassicProfile {
    pub session_timeout_ms: i32,
    /// Most preferred first.
    pub protocols: Vec<MemberProtocol>,
}

/// A member's reconciliation state, with Kafka's numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReconciliationState {
    #[default]
    Stable = 0,
    /// The member has partitions to revoke, and stays in its epoch until it has revoked them.
    UnrevokedPartitions = 1,
    /// Other members still own part of the member's target.
    UnreleasedPartitions = 2,
}

/// The partitions that a member may be reading. Kafka's ConsumerGroupCurrentMemberAssignment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CurrentAssignment {
    pub epoch: i32,
    /// The epoch that the client still has if it missed the last response.
    pub previous_epoch: i32,
    pub state: ReconciliationState,
    pub assigned: PartitionEpochs,
    pub revoking: PartitionEpochs,
}

impl ConsumerGroupRecord {
    pub fn is_tombstone(&self) -> bool {
        matches!(
            self,
            Self::Epoch(None)
                | Self::MemberProfile(_, None)
                | Self::TargetEpoch(None)
                | Self::Target(_, None)
                | Self::CurrentAssignment(_, None)
        )
    }

    pub(super) fn encode_key(&self, group: &str, out: &mut BytesMut) -> Result<(), FormatError> {
        let (kind, member) = match self {
            Self::Epoch(_) => (EPOCH_KEY, None),
            Self::MemberProfile(member, _) => (PROFILE_KEY, Some(member)),
            Self::TargetEpoch(_) => (TARGET_EPOCH_KEY, None),
            Self::Target(member, _) => (TARGET_KEY, Some(member)),
            Self::CurrentAssignment(member, _) => (CURRENT_ASSIGNMENT_KEY, Some(member)),
        };
        out.put_i16(kind);
        put_string(out, Some(group))?;
        member.map_or(Ok(()), |member| put_string(out, Some(member)))
    }

    /// Writes nothing for a tombstone.
    pub(super) fn encode_value(&self, out: &mut BytesMut) -> Result<(), FormatError> {
        match self {
            Self::Epoch(Some(it)) => put_epoch(out, it.epoch, it.topics_hash),
            Self::TargetEpoch(Some(it)) => put_epoch(out, it.epoch, it.assigned_at_ms),
            Self::MemberProfile(_, Some(profile)) => profile.encode(out)?,
            Self::Target(_, Some(target)) => {
                out.put_i16(VERSION);
                put_partitions(out, target.iter().map(|&it| (it, None)));
                put_tagged_field(out, None);
            }
            Self::CurrentAssignment(_, Some(current)) => {
                out.put_i16(VERSION);
                out.put_i32(current.epoch);
                out.put_i32(current.previous_epoch);
                out.put_i8(current.state as i8);
                for held in [&current.assigned, &current.revoking] {
                    put_partitions(out, held.iter().map(|(&it, &epoch)| (it, Some(epoch))));
                }
                put_tagged_field(out, None);
            }
            _ => {}
        }
        Ok(())
    }

    /// `key` starts after the record type. Also returns the group id.
    pub(super) fn decode(
        kind: i16,
        mut key: FieldReader<'_>,
        value: Option<&[u8]>,
    ) -> Result<(StrBytes, Self), FormatError> {
        if kind != EPOCH_KEY && !(PROFILE_KEY..=CURRENT_ASSIGNMENT_KEY).contains(&kind) {
            return Err(FormatError::UnknownType(kind));
        }
        let group = key.string()?;
        let value = value.map(|value| FieldReader::versioned(value, VERSION));
        let value = value.transpose()?.map(|(value, _)| value);
        let change = match kind {
            EPOCH_KEY => Self::Epoch(
                (value.map(read_epoch).transpose()?)
                    .map(|(epoch, topics_hash)| GroupEpoch { epoch, topics_hash }),
            ),
            TARGET_EPOCH_KEY => Self::TargetEpoch(value.map(read_target_epoch).transpose()?),
            PROFILE_KEY => Self::MemberProfile(key.string()?, value.map(read_profile).transpose()?),
            TARGET_KEY => Self::Target(key.string()?, value.map(read_target).transpose()?),
            _ => Self::CurrentAssignment(
                key.string()?,
                value.map(read_current_assignment).transpose()?,
            ),
        };
        Ok((group, change))
    }
}

impl MemberProfile {
    /// The fields that a share group's member has too.
    pub(super) fn encode_client(&self, out: &mut BytesMut) -> Result<(), FormatError> {
        put_compact_string(out, self.rack_id.as_deref())?;
        put_compact_string(out, Some(&self.client_id))?;
        put_compact_string(out, Some(&self.client_host))?;
        put_varint(out, self.subscription.names.len() + 1);
        for name in &self.subscription.names {
            put_compact_string(out, Some(name))?;
        }
        Ok(())
    }

    fn encode(&self, out: &mut BytesMut) -> Result<(), FormatError> {
        out.put_i16(VERSION);
        put_compact_string(out, self.instance_id.as_deref())?;
        self.encode_client(out)?;
        put_compact_string(out, Some(&self.subscription.regex))?;
        out.put_i32(self.rebalance_timeout_ms);
        put_compact_string(out, self.assignor.as_deref())?;
        let classic = self.classic.as_ref().map(ClassicProfile::encode);
        put_tagged_field(out, classic.transpose()?.as_deref());
        Ok(())
    }
}

impl ClassicProfile {
    fn encode(&self) -> Result<BytesMut, FormatError> {
        let mut out = BytesMut::new();
        // A nullable struct starts with a presence byte.
        out.put_u8(1);
        out.put_i32(self.session_timeout_ms);
        put_varint(&mut out, self.protocols.len() + 1);
        for protocol in &self.protocols {
            put_compact_string(&mut out, Some(&protocol.name))?;
            put_compact_bytes(&mut out, &protocol.metadata);
            put_tagged_field(&mut out, None);
        }
        put_tagged_field(&mut out, None);
        Ok(out)
    }

    fn decode(field: &[u8]) -> Result<Option<Self>, FormatError> {
        let mut field = FieldReader::flexible(field);
        if field.varint()? == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            session_timeout_ms: field.i32()?,
            protocols: field.array(|field| {
                let (name, metadata) = (field.string()?, field.bytes()?);
                field.tagged_field()?;
                Ok(MemberProtocol { name, metadata })
            })?,
        }))
    }
}

fn read_profile(mut value: FieldReader<'_>) -> Result<Arc<MemberProfile>, FormatError> {
    Ok(Arc::new(MemberProfile {
        instance_id: value.nullable_string()?,
        rack_id: value.nullable_string()?,
        client_id: value.string()?,
        client_host: value.string()?,
        subscription: Arc::new(Subscription {
            names: value.array(FieldReader::string)?.into_iter().collect(),
            regex: value.nullable_string()?.unwrap_or_default(),
        }),
        rebalance_timeout_ms: value.i32()?,
        assignor: value.nullable_string()?,
        classic: (value.tagged_field()?).map_or(Ok(None), ClassicProfile::decode)?,
    }))
}

pub(super) fn read_target(
    mut value: FieldReader<'_>,
) -> Result<Arc<TopicIdPartitions>, FormatError> {
    let target = read_partitions(&mut value, 0)?.into_keys().collect();
    value.tagged_field()?;
    Ok(Arc::new(target))
}

pub(super) fn read_target_epoch(value: FieldReader<'_>) -> Result<TargetEpoch, FormatError> {
    let (epoch, assigned_at_ms) = read_epoch(value)?;
    Ok(TargetEpoch {
        epoch,
        assigned_at_ms,
    })
}

fn read_current_assignment(
    mut value: FieldReader<'_>,
) -> Result<Arc<CurrentAssignment>, FormatError> {
    let epoch = value.i32()?;
    let current = CurrentAssignment {
        epoch,
        previous_epoch: value.i32()?,
        state: match value.fixed()? {
            [0] => ReconciliationState::Stable,
            [1] => ReconciliationState::UnrevokedPartitions,
            [2] => ReconciliationState::UnreleasedPartitions,
            [other] => return Err(FormatError::UnknownState(other)),
        },
        assigned: read_partitions(&mut value, epoch.max(0))?,
        revoking: read_partitions(&mut value, epoch.max(0))?,
    };
    value.tagged_field()?;
    Ok(Arc::new(current))
}

fn put_epoch(out: &mut BytesMut, epoch: i32, tagged: i64) {
    out.put_i16(VERSION);
    out.put_i32(epoch);
    put_tagged_field(out, (tagged != 0).then_some(&tagged.to_be_bytes()[..]));
}

fn read_epoch(mut value: FieldReader<'_>) -> Result<(i32, i64), FormatError> {
    let epoch = value.i32()?;
    let tagged = value
        .tagged_field()?
        .map(|it| FieldReader::flexible(it).i64());
    Ok((epoch, tagged.transpose()?.unwrap_or(0)))
}

/// `partitions` are sorted, and either all have an epoch or none has.
pub(super) fn put_partitions(
    out: &mut BytesMut,
    partitions: impl Iterator<Item = (TopicIdPartition, Option<i32>)>,
) {
    let partitions: Vec<_> = partitions.collect();
    let topics = partitions.chunk_by(|((a, _), _), ((b, _), _)| a == b);
    put_varint(out, topics.clone().count() + 1);
    let mut epochs = BytesMut::new();
    for topic in topics {
        let ((TopicId(id), _), first_epoch) = topic[0];
        out.put_slice(id.as_bytes());
        put_varint(out, topic.len() + 1);
        epochs.clear();
        put_varint(&mut epochs, topic.len() + 1);
        for &((_, index), epoch) in topic {
            out.put_i32(index);
            epochs.put_i32(epoch.unwrap_or_default());
        }
        put_tagged_field(out, first_epoch.map(|_| &epochs[..]));
    }
}

pub(super) fn read_partitions(
    value: &mut FieldReader<'_>,
    default_epoch: i32,
) -> Result<PartitionEpochs, FormatError> {
    let mut held = PartitionEpochs::new();
    for _ in 0..value.length()? {
        let topic = TopicId(Uuid::from_bytes(value.fixed()?));
        let indexes = value.array(FieldReader::i32)?;
        let epochs =
            (value.tagged_field()?).map(|it| FieldReader::flexible(it).array(FieldReader::i32));
        let mut epochs = epochs.transpose()?.into_iter().flatten();
        for index in indexes {
            held.insert((topic, index), epochs.next().unwrap_or(default_epoch));
        }
    }
    Ok(held)
}
