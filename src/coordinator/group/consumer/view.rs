//! Read-only views of a consumer group, for the admin APIs and offset retention.

use std::collections::BTreeSet;

use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use super::ConsumerGroup;
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::classic::CONSUMER;
use crate::coordinator::group::offsets::TopicsInUse;
use crate::coordinator::group::record::consumer::{ReconciliationState, TopicIdPartition};
use crate::coordinator::{TopicLookup, by_topic, own};
use crate::protocol::PartitionId;

impl ConsumerGroup {
    fn state_name(&self) -> StrBytes {
        let target_epoch = self.live.target.epoch;
        let mut current_assignments = self.live.current_assignments.values();
        StrBytes::from_static_str(if self.is_empty() {
            "Empty"
        } else if target_epoch < self.live.group.epoch {
            "Assigning"
        } else if current_assignments
            .all(|it| it.state == ReconciliationState::Stable && it.epoch == target_epoch)
        {
            "Stable"
        } else {
            "Reconciling"
        })
    }

    pub fn listed(&self) -> ListedGroup {
        ListedGroup::default()
            .with_protocol_type(CONSUMER)
            .with_group_state(self.state_name())
            .with_group_type(CONSUMER)
    }

    pub fn described(&self, settings: &GroupSettings, topics: &dyn TopicLookup) -> DescribedGroup {
        let members = self.live.profiles.iter().map(|(id, profile)| {
            let (current, subscription) = (self.live.current_assignment(id), &profile.subscription);
            let held = current.assigned.keys().chain(current.revoking.keys());
            let names = subscription.names.iter().cloned().map(TopicName);
            Member::default()
                .with_member_id(id.clone())
                .with_instance_id(profile.instance_id.clone())
                .with_rack_id(profile.rack_id.clone())
                .with_member_epoch(current.epoch)
                .with_client_id(profile.client_id.clone())
                .with_client_host(profile.client_host.clone())
                .with_subscribed_topic_names(names.collect())
                .with_subscribed_topic_regex(Some(subscription.regex.clone()))
                .with_assignment(named(held.collect::<BTreeSet<_>>().into_iter(), topics))
                .with_target_assignment(named(self.live.target_of(id).iter(), topics))
                .with_member_type(profile.classic.is_none().into())
        });
        DescribedGroup::default()
            .with_group_state(self.state_name())
            .with_group_epoch(self.live.group.epoch)
            .with_assignment_epoch(self.live.target.epoch)
            .with_assignor_name(self.assignor(settings).name().into())
            .with_members(members.collect())
    }

    /// The partitions that the members own, including those being revoked.
    pub fn owned_partitions(&self) -> Vec<PartitionId> {
        let current_assignments = self.live.current_assignments.values();
        let held = current_assignments.flat_map(|it| it.assigned.keys().chain(it.revoking.keys()));
        held.map(|&(topic, index)| PartitionId { topic, index })
            .collect()
    }

    pub fn topics_in_use(&self) -> TopicsInUse {
        let names = (self.index.subscribers.keys()).flat_map(|it| it.names.iter().cloned());
        TopicsInUse::Topics(
            names.collect(),
            self.patterns
                .values()
                .map(|it| it.pattern.clone())
                .collect(),
        )
    }

    /// The earliest start of retention for offsets that are not in use.
    pub fn retention_starts_ms(&self) -> i64 {
        match self.is_empty() {
            true => self.live.target.assigned_at_ms,
            false => i64::MIN,
        }
    }
}

/// Leaves out deleted topics.
fn named<'a>(
    partitions: impl Iterator<Item = &'a TopicIdPartition>,
    topics: &dyn TopicLookup,
) -> Assignment {
    let named = by_topic(partitions)
        .into_iter()
        .filter_map(|(id, indexes)| {
            let topic = TopicPartitions::default()
                .with_topic_id(id.0)
                .with_topic_name(TopicName(own(topics.name_of(id)?)));
            Some(topic.with_partitions(indexes))
        });
    Assignment::default().with_topic_partitions(named.collect())
}
