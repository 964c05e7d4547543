//! Read-only views of a classic group, for the admin APIs and offset retention.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
use kafka_protocol::protocol::StrBytes;

use super::{ClassicGroup, ClassicState};
use crate::coordinator::TopicLookup;
use crate::coordinator::group::offsets::TopicsInUse;
use crate::protocol::PartitionId;
use crate::protocol::frame::decode_consumer_payload;

impl ClassicGroup {
    fn state_name(&self) -> StrBytes {
        StrBytes::from_static_str(match self.state {
            ClassicState::Empty => "Empty",
            ClassicState::Preparing { .. } => "PreparingRebalance",
            ClassicState::Completing => "CompletingRebalance",
            ClassicState::Stable => "Stable",
        })
    }

    pub fn listed(&self) -> ListedGroup {
        ListedGroup::default()
            .with_protocol_type(self.protocol_type.clone())
            .with_group_state(self.state_name())
            .with_group_type(StrBytes::from_static_str("classic"))
    }

    /// The protocol and the members' metadata are shown only while stable.
    pub fn described(&self) -> DescribedGroup {
        let protocol =
            (self.protocol.as_ref()).filter(|_| matches!(self.state, ClassicState::Stable));
        let members = self.members.iter().map(|(id, member)| {
            let profile = &member.profile;
            DescribedGroupMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(profile.instance_id.clone())
                .with_client_id(profile.client_id.clone())
                .with_client_host(profile.client_host.clone())
                .with_member_metadata(profile.metadata(protocol).cloned().unwrap_or_default())
                .with_member_assignment(member.assignment.clone())
        });
        DescribedGroup::default()
            .with_group_state(self.state_name())
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_data(protocol.cloned().unwrap_or_default())
            .with_members(members.collect())
    }

    /// The partitions assigned to the members, if they are consumers. The group leader wrote the
    /// assignment, so partitions that do not exist are dropped.
    pub fn owned_partitions(&self, topics: &dyn TopicLookup) -> Vec<PartitionId> {
        let members = self.members.values().filter(|_| self.is_of_consumers());
        let assignments = members.flat_map(|member| {
            decode_consumer_payload::<ConsumerProtocolAssignment>(member.assignment.clone())
        });
        let mut owned = Vec::new();
        for assigned in assignments.flat_map(|(_, it)| it.assigned_partitions) {
            if let Some((topic, count)) = topics.find(&assigned.topic) {
                let exists = |index: &i32| usize::try_from(*index).is_ok_and(|it| it < count);
                let indexes = assigned.partitions.into_iter().filter(exists);
                owned.extend(indexes.map(|index| PartitionId { topic, index }));
            }
        }
        owned
    }

    pub fn topics_in_use(&self) -> TopicsInUse {
        if !self.is_empty() && !self.is_of_consumers() {
            return TopicsInUse::Unknown;
        }
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            let metadata = member.profile.metadata(self.protocol.as_ref()).cloned();
            match metadata.map(decode_consumer_payload::<ConsumerProtocolSubscription>) {
                Some(Ok((_, subscription))) => topics.extend(subscription.topics),
                _ => return TopicsInUse::AnyTopic,
            }
        }
        TopicsInUse::Topics(topics, Vec::new())
    }

    /// The earliest start of retention for offsets that are not in use. `None` during a rebalance,
    /// when nothing expires.
    pub fn retention_starts_ms(&self) -> Option<i64> {
        match self.state {
            ClassicState::Empty => Some(self.state_since_ms.unwrap_or(i64::MIN)),
            ClassicState::Stable => Some(i64::MIN),
            ClassicState::Preparing { .. } | ClassicState::Completing => None,
        }
    }
}
