//! Share groups and their start offsets.

use kafka_protocol::messages::alter_share_group_offsets_request::{
    AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::describe_share_group_offsets_response::DescribeShareGroupOffsetsResponseGroup;
use kafka_protocol::messages::share_group_describe_response::DescribedGroup;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest,
    DescribeShareGroupOffsetsRequest, GroupId, ShareGroupDescribeRequest,
};

use super::groups::{about, assigned_partitions, member_info};
use super::{Admin, AdminTarget, Effect, GroupInfo, GroupKind, MemberInfo, only};
use crate::client::engine::wire::text;
use crate::client::{Error, TopicPartition};

const SHARE: &str = "share";

/// How far a share group has got in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShareOffset {
    /// The partition.
    pub partition: TopicPartition,
    /// Every record before it is finished. `None` until the broker has stored one.
    pub start_offset: Option<i64>,
    /// The offsets from there to the end that are not finished, if the broker knows.
    pub lag: Option<i64>,
}

impl GroupInfo {
    /// Whether it is a share group.
    pub fn is_share_group(&self) -> bool {
        self.protocol_type == SHARE
    }

    pub(super) fn of_share(group: DescribedGroup) -> Result<Self, Error> {
        Error::check(group.error_code, None)?;
        let members = (group.members.iter())
            .map(|member| member_info!(member, None::<&str>, assigned_partitions!(member)));
        let names = [
            group.group_id.as_str(),
            &group.group_state,
            SHARE,
            &group.assignor_name,
        ];
        Ok(Self::new(GroupKind::Share, names, members))
    }
}

pub(super) fn share_offsets_request(groups: &[GroupId]) -> DescribeShareGroupOffsetsRequest {
    let groups = groups.iter().map(|id| {
        DescribeShareGroupOffsetsRequestGroup::default()
            .with_group_id(id.clone())
            .with_topics(None)
    });
    DescribeShareGroupOffsetsRequest::default().with_groups(groups.collect())
}

pub(super) fn read_share_offsets(
    found: &DescribeShareGroupOffsetsResponseGroup,
) -> Result<Vec<ShareOffset>, Error> {
    Error::check(found.error_code, found.error_message.as_deref())?;
    let mut offsets = Vec::new();
    for topic in &found.topics {
        for each in &topic.partitions {
            Error::check(each.error_code, each.error_message.as_deref())
                .map_err(|error| error.at(&topic.topic_name, each.partition_index))?;
            offsets.push(ShareOffset {
                partition: TopicPartition::new(topic.topic_name.as_str(), each.partition_index),
                start_offset: Some(each.start_offset).filter(|offset| *offset >= 0),
                lag: Some(each.lag).filter(|lag| *lag >= 0),
            });
        }
    }
    offsets.sort_by(|a, b| a.partition.cmp(&b.partition));
    Ok(offsets)
}

impl Admin {
    /// The ids of the share groups, in order. [`group`](Self::group) describes one, and
    /// [`delete_group`](Self::delete_group) deletes it.
    pub fn share_groups(&mut self) -> Result<Vec<String>, Error> {
        self.groups_where(|protocol_type| protocol_type == SHARE)
    }

    pub(super) fn share_group(&mut self, id: &str) -> Result<GroupInfo, Error> {
        let request = ShareGroupDescribeRequest::default().with_group_ids(vec![text(id)]);
        self.ask_coordinator(id, &request, |reply| {
            GroupInfo::of_share(only(reply.groups)?)
        })
    }

    /// A share group's start offsets and lag, ordered by partition.
    pub fn share_offsets(&mut self, group: &str) -> Result<Vec<ShareOffset>, Error> {
        let request = share_offsets_request(&[text(group)]);
        let found = self.ask_coordinator(group, &request, |reply| {
            read_share_offsets(&only(reply.groups)?)
        });
        found.map_err(about(group))
    }

    /// Sets start offsets of a share group that has no members, creating the group if need be. All
    /// records from there on are delivered anew. After an error, other partitions may have been set.
    pub fn alter_share_offsets(
        &mut self,
        group: &str,
        offsets: &[(TopicPartition, i64)],
    ) -> Result<(), Error> {
        let mut offsets = Vec::from_iter(offsets);
        offsets.sort();
        let topics = offsets.chunk_by(|a, b| a.0.topic == b.0.topic).map(|run| {
            let partitions = run.iter().map(|(each, offset)| {
                AlterShareGroupOffsetsRequestPartition::default()
                    .with_partition_index(each.partition)
                    .with_start_offset(*offset)
            });
            AlterShareGroupOffsetsRequestTopic::default()
                .with_topic_name(text(&run[0].0.topic))
                .with_partitions(partitions.collect())
        });
        let request = AlterShareGroupOffsetsRequest::default()
            .with_group_id(text(group))
            .with_topics(topics.collect());
        self.ask_coordinator(group, &request, |reply| {
            Error::check(reply.error_code, reply.error_message.as_deref())?;
            for topic in &reply.responses {
                for each in &topic.partitions {
                    Error::check(each.error_code, each.error_message.as_deref())
                        .map_err(|error| error.at(&topic.topic_name, each.partition_index))?;
                }
            }
            Ok(())
        })
        .map_err(about(group))
    }

    /// Deletes all that a share group without members knows of one topic.
    pub fn delete_share_offsets(&mut self, group: &str, topic: &str) -> Result<(), Error> {
        let topic = DeleteShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic));
        let request = DeleteShareGroupOffsetsRequest::default()
            .with_group_id(text(group))
            .with_topics(vec![topic]);
        let target = AdminTarget::Coordinator(group);
        self.call(target, Effect::NotIdempotent, &request, |reply| {
            Error::check(reply.error_code, reply.error_message.as_deref())?;
            let result = only(reply.responses)?;
            Error::check(result.error_code, result.error_message.as_deref())
        })
        .map_err(about(group))
    }
}
