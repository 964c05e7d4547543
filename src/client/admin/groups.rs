//! Groups of every kind and their settings, and the committed offsets of consumer groups.

use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest,
};

use super::{Admin, AdminTarget, Effect, Setting, only};
use crate::client::engine::group::messages::{
    CONSUMER, check_commit, commit_request, committed, decode_assignment, offsets_request,
};
use crate::client::engine::wire::{ClientRequest, text};
use crate::client::engine::{NO_EPOCH, OffsetAndEpoch};
use crate::client::{Error, ErrorKind, TopicPartition};
use crate::protocol::ErrorCode;

const GROUP_RESOURCE: i8 = 32;
const SOURCE_GROUP: i8 = 8;

/// A group and its members.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// Its id.
    pub id: String,
    /// `Empty`, `PreparingRebalance`, `CompletingRebalance` or `Stable`. Under the consumer protocol
    /// the two in the middle are `Assigning` and `Reconciling`.
    pub state: String,
    /// `consumer` or `share` for a group that reads topics. Empty if it only stores offsets.
    pub protocol_type: String,
    /// The assignor in use. Empty while a classic group is not stable.
    pub assignor: String,
    /// Ordered by id.
    pub members: Vec<MemberInfo>,
}

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberInfo {
    /// Its id in the group.
    pub id: String,
    /// Its `group.instance.id`, if it is a static member.
    pub instance_id: Option<String>,
    /// Its `client.id`.
    pub client_id: String,
    /// The address that it connects from.
    pub host: String,
    /// The partitions that it is assigned, in order.
    pub partitions: Vec<TopicPartition>,
}

/// The protocols describe a member in different types, with fields of nearly the same names.
macro_rules! member_info {
    ($member:ident, $instance_id:expr, $partitions:expr) => {
        MemberInfo {
            id: $member.member_id.to_string(),
            instance_id: $instance_id.map(|id| id.to_string()),
            client_id: $member.client_id.to_string(),
            host: $member.client_host.trim_start_matches('/').to_owned(),
            partitions: $partitions,
        }
    };
}

pub(super) use member_info;

/// The partitions of a member whose assignment the coordinator computes, in order.
macro_rules! assigned_partitions {
    ($member:ident) => {{
        let mut partitions = Vec::new();
        for topic in &$member.assignment.topic_partitions {
            let partition = |&number| TopicPartition::new(topic.topic_name.as_str(), number);
            partitions.extend(topic.partitions.iter().map(partition));
        }
        partitions.sort();
        partitions
    }};
}
pub(super) use assigned_partitions;

pub(super) fn about(id: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("group {id}"))
}

impl Admin {
    /// The ids of all groups, in order.
    pub fn groups(&mut self) -> Result<Vec<String>, Error> {
        self.groups_where(|_| true)
    }

    /// Those whose protocol type is `wanted`.
    pub(super) fn groups_where(&mut self, wanted: fn(&str) -> bool) -> Result<Vec<String>, Error> {
        let mut ids = Vec::new();
        for broker in self.cluster()?.brokers {
            let groups = self.call(
                AdminTarget::Broker(broker.id),
                Effect::Idempotent,
                &ListGroupsRequest::default(),
                |reply| Error::check(reply.error_code, None).map(|()| reply.groups),
            )?;
            let groups = groups.iter().filter(|group| wanted(&group.protocol_type));
            ids.extend(groups.map(|group| group.group_id.to_string()));
        }
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    /// One consumer group or share group. If it does not exist, the error's [code](Error::code) is 69.
    pub fn group(&mut self, id: &str) -> Result<GroupInfo, Error> {
        let is_missing = |error: &Error| error.code() == Some(ErrorCode::GroupIdNotFound.code());
        let mut outcome = self.classic_group(id);
        if outcome.as_ref().is_err_and(is_missing) {
            outcome = match self.consumer_group(id) {
                // It may have become a classic group between the two requests.
                Err(error) if is_missing(&error) => self.classic_group(id),
                Err(error) if error.kind() == ErrorKind::Unsupported => outcome,
                found => found,
            };
        }
        if outcome.as_ref().is_err_and(is_missing) {
            outcome = match self.share_group(id) {
                // Kafka serves the API and refuses it while share groups are turned off.
                Err(error)
                    if error.kind() == ErrorKind::Unsupported
                        || error.refused_with() == Some(ErrorCode::UnsupportedVersion) =>
                {
                    outcome
                }
                found => found,
            };
        }
        let mut group = outcome.map_err(about(id))?;
        group.members.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(group)
    }

    /// Sends an idempotent request to the group's coordinator.
    pub(super) fn ask_coordinator<R: ClientRequest + Clone, T>(
        &mut self,
        group: &str,
        request: &R,
        read: impl FnMut(R::Response) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.call(
            AdminTarget::Coordinator(group),
            Effect::Idempotent,
            request,
            read,
        )
    }

    fn consumer_group(&mut self, id: &str) -> Result<GroupInfo, Error> {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(id)]);
        let group = self.ask_coordinator(id, &request, |reply| {
            let group = only(reply.groups)?;
            Error::check(group.error_code, None).map(|()| group)
        })?;
        let members = (group.members.into_iter())
            .map(|member| member_info!(member, member.instance_id, assigned_partitions!(member)));
        Ok(GroupInfo {
            id: id.to_owned(),
            state: group.group_state.to_string(),
            protocol_type: CONSUMER.to_owned(),
            assignor: group.assignor_name.to_string(),
            members: members.collect(),
        })
    }

    fn classic_group(&mut self, id: &str) -> Result<GroupInfo, Error> {
        let request = DescribeGroupsRequest::default().with_groups(vec![text(id)]);
        let group = self.ask_coordinator(id, &request, |reply| {
            let group = only(reply.groups)?;
            Error::check(group.error_code, None)?;
            match group.group_state.as_str() {
                "Dead" => Err(Error::refusal(ErrorCode::GroupIdNotFound, None)),
                _ => Ok(group),
            }
        })?;
        let reads_topics = group.protocol_type.as_str() == CONSUMER;
        let members = group.members.into_iter().map(|member| {
            // Assignments are whatever the group's leader wrote.
            let partitions = match reads_topics {
                true => decode_assignment(member.member_assignment).unwrap_or_default(),
                false => Vec::new(),
            };
            member_info!(member, member.group_instance_id, partitions)
        });
        Ok(GroupInfo {
            id: id.to_owned(),
            state: group.group_state.to_string(),
            protocol_type: group.protocol_type.to_string(),
            assignor: group.protocol_data.to_string(),
            members: members.collect(),
        })
    }

    /// The offsets that a group has committed, ordered by partition.
    pub fn committed_offsets(&mut self, group: &str) -> Result<Vec<(TopicPartition, i64)>, Error> {
        let request = offsets_request(group, None);
        let found = self.ask_coordinator(group, &request, |reply| committed(&reply));
        let found = found.map_err(about(group))?.into_iter();
        Ok(found
            .map(|(partition, it)| (partition, it.offset))
            .collect())
    }

    /// Stores offsets for a group that has no members, creating the group if need be. A
    /// [`Consumer`](crate::client::Consumer) can keep its positions this way.
    pub fn commit_offsets(
        &mut self,
        group: &str,
        offsets: &[(TopicPartition, i64)],
    ) -> Result<(), Error> {
        let offsets = offsets.iter().cloned().map(|(partition, offset)| {
            let leader_epoch = NO_EPOCH;
            (
                partition,
                OffsetAndEpoch {
                    offset,
                    leader_epoch,
                },
            )
        });
        let request = commit_request(group, &Vec::from_iter(offsets));
        self.ask_coordinator(group, &request, |reply| check_commit(&reply))
            .map_err(about(group))
    }

    /// All settings of a group, ordered by name. The group need not exist.
    pub fn group_config(&mut self, id: &str) -> Result<Vec<Setting>, Error> {
        (self.describe_config(GROUP_RESOURCE, SOURCE_GROUP, id)).map_err(about(id))
    }

    /// Changes the named settings of a group, such as `share.auto.offset.reset`, all or none. A value
    /// of `None` returns a setting to the broker's default. The group need not exist.
    pub fn alter_group_config(
        &mut self,
        id: &str,
        changes: &[(&str, Option<&str>)],
    ) -> Result<(), Error> {
        self.alter_config(AdminTarget::Controller, GROUP_RESOURCE, id, changes)
            .map_err(about(id))
    }

    /// Deletes a group that has no members, and its offsets.
    pub fn delete_group(&mut self, id: &str) -> Result<(), Error> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(id)]);
        self.call(
            AdminTarget::Coordinator(id),
            Effect::NotIdempotent,
            &request,
            |reply| Error::check(only(reply.results)?.error_code, None),
        )
        .map_err(about(id))
    }
}
