//! The six records that hold a share group (KIP-932).
//!
//! Five hold its membership. Their fields are a subset of a consumer group's, so in memory they are
//! [`ConsumerGroupRecord`]s whose other fields have their defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::FormatError;
use super::consumer::{
    ConsumerGroupRecord, CurrentAssignment, GroupEpoch, MemberProfile, ReconciliationState,
    Subscription, VERSION, put_partitions, read_partitions, read_target, read_target_epoch,
};
use crate::protocol::TopicId;
use crate::protocol::fields::{
    FieldReader, put_compact_string, put_string, put_tagged_field, put_varint,
};

const PROFILE_KEY: i16 = 10;
const EPOCH_KEY: i16 = 11;
const TARGET_EPOCH_KEY: i16 = 12;
const TARGET_KEY: i16 = 13;
const CURRENT_ASSIGNMENT_KEY: i16 = 14;
const TOPICS_KEY: i16 = 15;
pub(super) const KEYS: RangeInclusive<i16> = PROFILE_KEY..=TOPICS_KEY;

/// `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ShareGroupRecord {
    Membership(ConsumerGroupRecord),
    Topics(Option<Arc<ShareTopics>>),
}

/// The topics in which the group has, or may have, state in `__share_group_state`. Kafka's
/// ShareGroupStatePartitionMetadata.
pub type ShareTopics = BTreeMap<TopicId, ShareTopic>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShareTopic {
    pub name: StrBytes,
    /// The partitions whose state has been requested, and may exist.
    pub initializing: BTreeSet<i32>,
    /// The partitions whose state exists. Only these are assigned.
    pub initialized: BTreeSet<i32>,
    /// The deletion of the topic's state has begun, and some of it may remain.
    pub is_deleting: bool,
}

impl ShareGroupRecord {
    pub fn is_tombstone(&self) -> bool {
        match self {
            Self::Membership(change) => change.is_tombstone(),
            Self::Topics(topics) => topics.is_none(),
        }
    }

    pub(super) fn encode_key(&self, group: &str, out: &mut BytesMut) -> Result<(), FormatError> {
        use ConsumerGroupRecord::*;
        let (kind, member) = match self {
            Self::Membership(MemberProfile(member, _)) => (PROFILE_KEY, Some(member)),
            Self::Membership(Epoch(_)) => (EPOCH_KEY, None),
            Self::Membership(TargetEpoch(_)) => (TARGET_EPOCH_KEY, None),
            Self::Membership(Target(member, _)) => (TARGET_KEY, Some(member)),
            Self::Membership(CurrentAssignment(member, _)) => {
                (CURRENT_ASSIGNMENT_KEY, Some(member))
            }
            Self::Topics(_) => (TOPICS_KEY, None),
        };
        out.put_i16(kind);
        put_string(out, Some(group))?;
        member.map_or(Ok(()), |member| put_string(out, Some(member)))
    }

    /// Writes nothing for a tombstone.
    pub(super) fn encode_value(&self, out: &mut BytesMut) -> Result<(), FormatError> {
        use ConsumerGroupRecord::*;
        match self {
            Self::Membership(MemberProfile(_, Some(profile))) => {
                out.put_i16(VERSION);
                profile.encode_client(out)?;
            }
            Self::Membership(Epoch(Some(it))) => {
                out.put_i16(VERSION);
                out.put_i32(it.epoch);
                out.put_i64(it.topics_hash);
            }
            Self::Membership(CurrentAssignment(_, Some(current))) => {
                out.put_i16(VERSION);
                out.put_i32(current.epoch);
                out.put_i32(current.previous_epoch);
                out.put_i8(ReconciliationState::Stable as i8);
                put_partitions(out, current.assigned.keys().map(|&it| (it, None)));
            }
            // The target assignment has the same values as a consumer group's.
            Self::Membership(other) => return other.encode_value(out),
            Self::Topics(Some(topics)) => put_topics(out, topics)?,
            Self::Topics(None) => return Ok(()),
        }
        put_tagged_field(out, None);
        Ok(())
    }

    /// `kind` is one of `KEYS`, and `key` starts after it. Also returns the group id.
    pub(super) fn decode(
        kind: i16,
        mut key: FieldReader<'_>,
        value: Option<&[u8]>,
    ) -> Result<(StrBytes, Self), FormatError> {
        use ConsumerGroupRecord::*;
        let group = key.string()?;
        let value = value.map(|value| FieldReader::versioned(value, VERSION));
        let value = value.transpose()?.map(|(value, _)| value);
        let change = match kind {
            PROFILE_KEY => MemberProfile(key.string()?, value.map(read_profile).transpose()?),
            EPOCH_KEY => Epoch(value.map(read_epoch).transpose()?),
            TARGET_EPOCH_KEY => TargetEpoch(value.map(read_target_epoch).transpose()?),
            TARGET_KEY => Target(key.string()?, value.map(read_target).transpose()?),
            CURRENT_ASSIGNMENT_KEY => {
                CurrentAssignment(key.string()?, value.map(read_assignment).transpose()?)
            }
            _ => return Ok((group, Self::Topics(value.map(read_topics).transpose()?))),
        };
        Ok((group, Self::Membership(change)))
    }
}

fn read_profile(mut value: FieldReader<'_>) -> Result<Arc<MemberProfile>, FormatError> {
    let profile = MemberProfile {
        rack_id: value.nullable_string()?,
        client_id: value.string()?,
        client_host: value.string()?,
        subscription: Arc::new(Subscription {
            names: value.array(FieldReader::string)?.into_iter().collect(),
            regex: StrBytes::default(),
        }),
        ..MemberProfile::default()
    };
    value.tagged_field()?;
    Ok(Arc::new(profile))
}

fn read_epoch(mut value: FieldReader<'_>) -> Result<GroupEpoch, FormatError> {
    let (epoch, topics_hash) = (value.i32()?, value.i64()?);
    value.tagged_field()?;
    Ok(GroupEpoch { epoch, topics_hash })
}

fn read_assignment(mut value: FieldReader<'_>) -> Result<Arc<CurrentAssignment>, FormatError> {
    // A share group revokes nothing, so a member's state is always stable.
    let (epoch, previous_epoch, [_state]) = (value.i32()?, value.i32()?, value.fixed()?);
    let assigned = read_partitions(&mut value, 0)?;
    value.tagged_field()?;
    Ok(Arc::new(CurrentAssignment {
        epoch,
        previous_epoch,
        assigned,
        ..CurrentAssignment::default()
    }))
}

fn put_topics(out: &mut BytesMut, topics: &ShareTopics) -> Result<(), FormatError> {
    out.put_i16(VERSION);
    let lists: [fn(&ShareTopic) -> &BTreeSet<i32>; 2] =
        [|it| &it.initializing, |it| &it.initialized];
    for partitions_of in lists {
        let listed = (topics.iter()).filter(|(_, topic)| !partitions_of(topic).is_empty());
        put_varint(out, listed.clone().count() + 1);
        for (id, topic) in listed {
            out.put_slice(id.0.as_bytes());
            put_compact_string(out, Some(&topic.name))?;
            put_varint(out, partitions_of(topic).len() + 1);
            partitions_of(topic).iter().for_each(|&it| out.put_i32(it));
            put_tagged_field(out, None);
        }
    }
    let deleting = topics.iter().filter(|(_, topic)| topic.is_deleting);
    put_varint(out, deleting.clone().count() + 1);
    for (id, topic) in deleting {
        out.put_slice(id.0.as_bytes());
        put_compact_string(out, Some(&topic.name))?;
        put_tagged_field(out, None);
    }
    Ok(())
}

fn read_topics(mut value: FieldReader<'_>) -> Result<Arc<ShareTopics>, FormatError> {
    enum List {
        Initializing,
        Initialized,
        Deleting,
    }
    let mut topics = ShareTopics::new();
    for list in [List::Initializing, List::Initialized, List::Deleting] {
        for _ in 0..value.length()? {
            let id = TopicId(Uuid::from_bytes(value.fixed()?));
            let topic = topics.entry(id).or_default();
            topic.name = value.string()?;
            match list {
                List::Initializing => topic.initializing.extend(value.array(FieldReader::i32)?),
                List::Initialized => topic.initialized.extend(value.array(FieldReader::i32)?),
                List::Deleting => topic.is_deleting = true,
            }
            value.tagged_field()?;
        }
    }
    value.tagged_field()?;
    Ok(Arc::new(topics))
}
