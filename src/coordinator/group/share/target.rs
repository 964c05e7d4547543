//! A share group's target assignment: when the group epoch is bumped, and when the assignor runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::protocol::StrBytes;

use super::{ShareGroup, assignor};
use crate::coordinator::group::activity::Reason;
use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, GroupEpoch, TargetEpoch, TopicIdPartition, TopicIdPartitions,
};
use crate::coordinator::group::settings::ShareSettings;
use crate::coordinator::group::tables::hash_topics;
use crate::coordinator::{GroupType, Now, TopicLookup};
use crate::protocol::TopicId;

impl ShareGroup {
    /// The group refreshes its topics at its next heartbeat.
    pub fn topics_changed(&mut self) {
        self.are_topics_current = false;
    }

    pub(super) fn bump_epoch(&mut self, reason: Reason, now: Now<'_>) {
        let topics_hash = self.refresh_topics(now.topics);
        let epoch = self.epoch().saturating_add(1);
        self.activity.rebalance(GroupType::Share, epoch, reason);
        self.change(ConsumerGroupRecord::Epoch(Some(GroupEpoch {
            epoch,
            topics_hash,
        })));
    }

    /// Refreshes the topics, and runs the assignor if the target epoch is behind the group epoch,
    /// at most once per `share.assignment.interval.ms`.
    pub(super) fn update_targets(&mut self, settings: &ShareSettings, now: Now<'_>) {
        if !self.are_topics_current
            && self.refresh_topics(now.topics) != self.live.members.group.topics_hash
        {
            self.bump_epoch(Reason::topics_changed(), now);
        }
        if self.target_epoch() >= self.epoch() || now.monotonic_ms < self.next_assignment_ms {
            return;
        }
        let targets = self.assign(now.topics);
        // A run with nothing to assign does not delay the one that follows the initialization.
        if targets.iter().any(|(_, target)| !target.is_empty()) {
            self.next_assignment_ms = now.monotonic_ms + settings.assignment_interval_ms;
        }
        for (id, target) in targets {
            if self.live.members.targets.get(&id).map(|old| &**old) != Some(&target) {
                self.change(ConsumerGroupRecord::Target(id, Some(Arc::new(target))));
            }
        }
        self.change(ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch {
            epoch: self.epoch(),
            assigned_at_ms: now.wall_ms,
        })));
    }

    fn assign(&self, topics: &dyn TopicLookup) -> Vec<(StrBytes, TopicIdPartitions)> {
        let members = &self.live.members;
        let mut subscribers = BTreeMap::<&StrBytes, Vec<usize>>::new();
        for (number, profile) in members.profiles.values().enumerate() {
            for name in &profile.subscription.names {
                subscribers.entry(name).or_default().push(number);
            }
        }
        let mut pools = assignor::Pools::new();
        for (name, numbers) in subscribers {
            if let Some((topic, size)) = topics.find(name) {
                let pool = pools.entry(numbers).or_default();
                pool.extend(self.initialized_in(topic, size));
            }
        }
        let previous = Vec::from_iter(members.profiles.keys().map(|id| members.target_of(id)));
        let ids = members.profiles.keys().cloned();
        ids.zip(assignor::assign(pools, &previous)).collect()
    }

    /// The assignable partitions of a topic that has `size` partitions.
    pub(super) fn initialized_in(
        &self,
        topic: TopicId,
        size: usize,
    ) -> impl Iterator<Item = TopicIdPartition> {
        let known = self.live.topics.as_ref().and_then(|it| it.get(&topic));
        let indexes = known.map(|it| it.initialized.range(0..size as i32));
        (indexes.into_iter().flatten()).map(move |&index| (topic, index))
    }

    /// Hashes the subscribed topics, with how many partitions each has and how many are assignable.
    fn refresh_topics(&mut self, topics: &dyn TopicLookup) -> i64 {
        let mut lacks_state = false;
        let subscribed = self.subscribers.keys().filter_map(|name| topics.find(name));
        let hash = hash_topics(subscribed.map(|(topic, size)| {
            let assignable = self.initialized_in(topic, size).count();
            lacks_state |= assignable < size;
            (topic, (size as u64) << 31 | assignable as u64)
        }));
        (self.are_topics_current, self.lacks_state) = (true, lacks_state);
        hash
    }
}
