//! Read-only views of a share group, for the admin APIs.

use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::share_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::protocol::StrBytes;

use super::{ShareGroup, assignor};
use crate::coordinator::group::record::consumer::PartitionEpochs;
use crate::coordinator::{TopicLookup, by_topic, own};
use crate::protocol::PartitionId;

const SHARE: StrBytes = StrBytes::from_static_str("share");

impl ShareGroup {
    fn state_name(&self) -> StrBytes {
        StrBytes::from_static_str(if self.is_empty() { "Empty" } else { "Stable" })
    }

    pub fn listed(&self) -> ListedGroup {
        ListedGroup::default()
            .with_protocol_type(SHARE)
            .with_group_state(self.state_name())
            .with_group_type(SHARE)
    }

    pub fn described(&self, topics: &dyn TopicLookup) -> DescribedGroup {
        let members = self.live.members.profiles.iter().map(|(id, profile)| {
            let current = self.live.members.current_assignment(id);
            let names = profile.subscription.names.iter().cloned().map(TopicName);
            Member::default()
                .with_member_id(id.clone())
                .with_rack_id(profile.rack_id.clone())
                .with_member_epoch(current.epoch)
                .with_client_id(profile.client_id.clone())
                .with_client_host(profile.client_host.clone())
                .with_subscribed_topic_names(names.collect())
                .with_assignment(named(&current.assigned, topics))
        });
        DescribedGroup::default()
            .with_group_state(self.state_name())
            .with_group_epoch(self.epoch())
            .with_assignment_epoch(self.target_epoch())
            .with_assignor_name(assignor::NAME.into())
            .with_members(members.collect())
    }

    /// The partitions in which the group has state, sorted.
    pub fn initialized_partitions(&self) -> Vec<PartitionId> {
        let topics = self.stored.topics();
        let partitions = topics.iter().flat_map(|(&topic, known)| {
            (known.initialized.iter()).map(move |&index| PartitionId { topic, index })
        });
        partitions.collect()
    }
}

/// Leaves out deleted topics.
fn named(assigned: &PartitionEpochs, topics: &dyn TopicLookup) -> Assignment {
    let named = (by_topic(assigned.keys()).into_iter()).filter_map(|(id, indexes)| {
        let topic = TopicPartitions::default()
            .with_topic_id(id.0)
            .with_topic_name(TopicName(own(topics.name_of(id)?)));
        Some(topic.with_partitions(indexes))
    });
    Assignment::default().with_topic_partitions(named.collect())
}
