//! What a consumer group shows of itself: to administrators, and to offset retention.

use std::collections::BTreeSet;

use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use super::Consumers;
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::classic::CONSUMER;
use crate::coordinator::group::offsets::InUse;
use crate::coordinator::group::record::consumer::{Partition, Progress};
use crate::coordinator::{TopicLookup, by_topic, own};
use crate::protocol::PartitionId;

impl Consumers {
    fn state_name(&self) -> StrBytes {
        let target_epoch = self.live.target.epoch;
        let mut holdings = self.live.holdings.values();
        StrBytes::from_static_str(if self.is_empty() {
            "Empty"
        } else if target_epoch < self.live.group.epoch {
            "Assigning"
        } else if holdings.all(|it| it.progress == Progress::Stable && it.epoch == target_epoch) {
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
            let (holding, subscription) = (self.live.holding(id), &profile.subscription);
            let held = holding.assigned.keys().chain(holding.revoking.keys());
            let names = subscription.names.iter().cloned().map(TopicName);
            Member::default()
                .with_member_id(id.clone())
                .with_instance_id(profile.instance_id.clone())
                .with_rack_id(profile.rack_id.clone())
                .with_member_epoch(holding.epoch)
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

    /// The partitions that its members hold.
    pub fn owned_partitions(&self) -> Vec<PartitionId> {
        let holdings = self.live.holdings.values();
        let held = holdings.flat_map(|it| it.assigned.keys().chain(it.revoking.keys()));
        held.map(|&(topic, index)| PartitionId { topic, index })
            .collect()
    }

    pub fn topics_in_use(&self) -> InUse {
        let names = (self.index.subscribers.keys()).flat_map(|it| it.names.iter().cloned());
        InUse::Topics(
            names.collect(),
            self.patterns
                .values()
                .map(|it| it.pattern.clone())
                .collect(),
        )
    }

    /// From when, at the earliest, the retention of offsets that are not in use runs.
    pub fn retention_starts_ms(&self) -> i64 {
        match self.is_empty() {
            true => self.live.target.made_ms,
            false => i64::MIN,
        }
    }
}

/// Leaves out deleted topics.
fn named<'a>(
    partitions: impl Iterator<Item = &'a Partition>,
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
