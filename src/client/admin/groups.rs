//! Groups of every kind and their settings, and the committed offsets of consumer groups.

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest,
    consumer_group_describe_response, describe_groups_response,
};

use super::{Admin, AdminTarget, ConfigResource, Effect, Setting, only};
use crate::client::engine::OffsetAndEpoch;
use crate::client::engine::group::messages::{
    CONSUMER, check_commit, commit_request, committed, decode_assignment, offsets_request,
};
use crate::client::engine::wire::{ClientRequest, text};
use crate::client::{Error, ErrorKind, TopicPartition};
use crate::protocol::ErrorCode;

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
    pub(crate) kind: GroupKind,
}

/// The protocol by which a group's members come by their partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GroupKind {
    /// Also a group that only stores offsets.
    Classic,
    Consumer,
    Share,
    /// Only Kafka has these.
    Streams,
    Other,
}

impl GroupKind {
    /// Whether this client can ask for the members of such a group.
    pub(super) fn can_be_described(self) -> bool {
        !matches!(self, Self::Streams | Self::Other)
    }

    /// Before version 5, ListGroups gives no type.
    pub(super) fn of_listed(group: &ListedGroup) -> Self {
        match group.group_type.to_ascii_lowercase().as_str() {
            "" | "classic" => Self::Classic,
            "consumer" => Self::Consumer,
            "share" => Self::Share,
            "streams" => Self::Streams,
            _ => Self::Other,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
            Self::Share => "share",
            Self::Streams => "streams",
            Self::Other => "other",
        }
    }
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

impl GroupInfo {
    pub(super) fn new(
        kind: GroupKind,
        [id, state, protocol_type, assignor]: [&str; 4],
        members: impl Iterator<Item = MemberInfo>,
    ) -> Self {
        let mut members = Vec::from_iter(members);
        members.sort_by(|a, b| a.id.cmp(&b.id));
        Self {
            id: id.to_owned(),
            state: state.to_owned(),
            protocol_type: protocol_type.to_owned(),
            assignor: assignor.to_owned(),
            members,
            kind,
        }
    }

    pub(super) fn of_listed(group: &ListedGroup) -> Self {
        let names = [
            group.group_id.as_str(),
            &group.group_state,
            &group.protocol_type,
            "",
        ];
        Self::new(GroupKind::of_listed(group), names, [].into_iter())
    }

    pub(super) fn of_consumer(
        group: consumer_group_describe_response::DescribedGroup,
    ) -> Result<Self, Error> {
        Error::check(group.error_code, None)?;
        let members = (group.members.into_iter())
            .map(|member| member_info!(member, member.instance_id, assigned_partitions!(member)));
        let names = [
            group.group_id.as_str(),
            &group.group_state,
            CONSUMER,
            &group.assignor_name,
        ];
        Ok(Self::new(GroupKind::Consumer, names, members))
    }

    pub(super) fn of_classic(
        group: describe_groups_response::DescribedGroup,
    ) -> Result<Self, Error> {
        Error::check(group.error_code, None)?;
        if group.group_state.as_str() == "Dead" {
            return Err(Error::refusal(ErrorCode::GroupIdNotFound, None));
        }
        let reads_topics = group.protocol_type.as_str() == CONSUMER;
        let members = group.members.into_iter().map(|member| {
            // Assignments are whatever the group's leader wrote.
            let partitions = match reads_topics {
                true => decode_assignment(member.member_assignment).unwrap_or_default(),
                false => Vec::new(),
            };
            member_info!(member, member.group_instance_id, partitions)
        });
        let names = [
            group.group_id.as_str(),
            &group.group_state,
            &group.protocol_type,
            &group.protocol_data,
        ];
        Ok(Self::new(GroupKind::Classic, names, members))
    }
}

impl Admin {
    /// The ids of all groups, in order.
    pub fn groups(&mut self) -> Result<Vec<String>, Error> {
        self.groups_where(|_| true)
    }

    /// Those whose protocol type is `wanted`.
    pub(super) fn groups_where(&mut self, wanted: fn(&str) -> bool) -> Result<Vec<String>, Error> {
        let listed = self
            .listed_groups()?
            .into_iter()
            .flat_map(|(_, groups)| groups);
        let listed = listed.filter(|group| wanted(&group.protocol_type));
        let mut ids = Vec::from_iter(listed.map(|group| group.group_id.to_string()));
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    /// Each live broker, and the groups that it coordinates.
    pub(super) fn listed_groups(&mut self) -> Result<Vec<(i32, Vec<ListedGroup>)>, Error> {
        self.ask_each_broker(&ListGroupsRequest::default(), |reply| {
            Error::check(reply.error_code, None).map(|()| reply.groups)
        })
    }

    /// One consumer group or share group. If it does not exist, the error's [code](Error::code) is 69.
    pub fn group(&mut self, id: &str) -> Result<GroupInfo, Error> {
        let is_missing = |error: &Error| error.refused_with() == Some(ErrorCode::GroupIdNotFound);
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
        outcome.map_err(about(id))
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
        self.ask_coordinator(id, &request, |reply| {
            GroupInfo::of_consumer(only(reply.groups)?)
        })
    }

    fn classic_group(&mut self, id: &str) -> Result<GroupInfo, Error> {
        let request = DescribeGroupsRequest::default().with_groups(vec![text(id)]);
        self.ask_coordinator(id, &request, |reply| {
            GroupInfo::of_classic(only(reply.groups)?)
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
        let request = commit_request(group, &OffsetAndEpoch::without_epochs(offsets));
        self.ask_coordinator(group, &request, |reply| check_commit(&reply))
            .map_err(about(group))
    }

    /// All settings of a group, ordered by name. The group need not exist.
    pub fn group_config(&mut self, id: &str) -> Result<Vec<Setting>, Error> {
        self.config(ConfigResource::Group(id))
    }

    /// Changes the named settings of a group, such as `share.auto.offset.reset`, all or none. A value
    /// of `None` returns a setting to the broker's default. The group need not exist.
    pub fn alter_group_config(
        &mut self,
        id: &str,
        changes: &[(&str, Option<&str>)],
    ) -> Result<(), Error> {
        self.change_config(ConfigResource::Group(id), changes)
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
