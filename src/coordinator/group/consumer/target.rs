//! The target assignment: when the group epoch is bumped, and when the assignor runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use kafka_protocol::protocol::StrBytes;

use super::assignor::{AssignorMember, ServerAssignor, TopicIdAndSize};
use super::matcher::RegexMatcher;
use super::{ConsumerGroup, metadata_hash};
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::activity::Reason;
use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, GroupEpoch, MemberProfile, Subscription, TargetEpoch, TopicIdPartitions,
};
use crate::coordinator::group::tables::hash_topics;
use crate::coordinator::{GroupType, Now, RebalanceCause, TopicLookup};
use crate::protocol::pattern::Pattern;

impl ConsumerGroup {
    /// The group refreshes its topics lazily, at its next heartbeat, to spread the work of many
    /// groups over time.
    pub fn topics_changed(&mut self) {
        self.are_topics_current = false;
        self.patterns.values_mut().for_each(RegexMatcher::forget);
    }

    /// Adds or updates a member. Returns whether its target assignment lost topics as a result.
    pub(super) fn set_profile(
        &mut self,
        id: &StrBytes,
        profile: MemberProfile,
        clients_reason: &Option<StrBytes>,
        now: Now<'_>,
    ) -> bool {
        let old = self.live.profiles.get(id).cloned();
        if old.as_deref() == Some(&profile) {
            return false;
        }
        let is_new = old.is_none();
        let (old, new) = (old.unwrap_or_default(), Arc::new(profile));
        self.change(ConsumerGroupRecord::MemberProfile(
            id.clone(),
            Some(new.clone()),
        ));
        if old.subscription != new.subscription || old.assignor != new.assignor {
            let name = new.name(id);
            let reason = match old.subscription == new.subscription {
                _ if is_new => Reason::joined(name),
                true => {
                    Reason::of_member(RebalanceCause::Subscription, name, "changed its assignor")
                }
                false => Reason::resubscribed(name),
            };
            self.bump_epoch(reason.with_clients_reason(clients_reason), now);
        }
        let target = self.live.target_of(id);
        if old.subscription == new.subscription || target.is_empty() {
            return false;
        }
        // The assignor may not run for a while, and the member must not get topics that it has
        // unsubscribed from.
        let topics = self.topics_of(&new.subscription, now.topics);
        let wanted: HashSet<_> = topics.map(|(id, _)| id).collect();
        let kept = target.iter().filter(|(topic, _)| wanted.contains(topic));
        let kept: TopicIdPartitions = kept.copied().collect();
        let has_lost = kept.len() < target.len();
        if has_lost {
            self.change(ConsumerGroupRecord::Target(
                id.clone(),
                Some(Arc::new(kept)),
            ));
        }
        has_lost
    }

    pub(super) fn bump_epoch(&mut self, reason: Reason, now: Now<'_>) {
        let topics_hash = self.refresh_topics(now.topics);
        let epoch = self.live.group.epoch.saturating_add(1);
        self.activity.rebalance(GroupType::Consumer, epoch, reason);
        self.change(ConsumerGroupRecord::Epoch(Some(GroupEpoch {
            epoch,
            topics_hash,
        })));
    }

    /// Refreshes the topics, and runs the assignor if the target epoch is behind the group epoch.
    /// The assignor runs at most once per `group.consumer.assignment.interval.ms`, so members that
    /// join together share a run.
    pub(super) fn update_targets(&mut self, settings: &GroupSettings, now: Now<'_>) {
        if !self.are_topics_current
            && self.refresh_topics(now.topics) != self.live.group.topics_hash
            && self.format_1_hash(now.topics) != self.live.group.topics_hash
        {
            self.bump_epoch(Reason::topics_changed(), now);
        }
        let epoch = self.live.group.epoch;
        if self.live.target.epoch >= epoch || now.monotonic_ms < self.next_assignment_ms {
            return;
        }
        self.next_assignment_ms = now.monotonic_ms + settings.consumer.assignment_interval_ms;
        for (id, target) in self.assign(settings, now.topics) {
            if self.live.targets.get(&id).map(|old| &**old) != Some(&target) {
                self.change(ConsumerGroupRecord::Target(id, Some(Arc::new(target))));
            }
        }
        let assigned_at_ms = now.wall_ms;
        self.change(ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch {
            epoch,
            assigned_at_ms,
        })));
    }

    /// The assignor that most members request. A tie goes by the order of
    /// `group.consumer.assignors`.
    pub(super) fn assignor(&self, settings: &GroupSettings) -> ServerAssignor {
        let asked = (self.live.profiles.values()).filter_map(|it| it.assignor.as_deref());
        let votes =
            |assignor: &ServerAssignor| asked.clone().filter(|it| *it == assignor.name()).count();
        let offered = settings.consumer.assignors.iter().copied();
        offered
            .rev()
            .max_by_key(votes)
            .unwrap_or(ServerAssignor::Uniform)
    }

    /// Compiles the regular expressions of members that were loaded from the log.
    pub(super) fn compile_patterns(&mut self) {
        for Subscription { regex, .. } in self.index.subscribers.keys().map(|it| &**it) {
            if !regex.is_empty()
                && !self.patterns.contains_key(regex)
                && let Ok(pattern) = Pattern::new(regex)
            {
                self.patterns
                    .insert(regex.clone(), RegexMatcher::new(pattern));
            }
        }
    }

    fn assign(
        &self,
        settings: &GroupSettings,
        topics: &dyn TopicLookup,
    ) -> Vec<(StrBytes, TopicIdPartitions)> {
        let nothing = TopicIdPartitions::new();
        let mut subscriptions = Vec::new();
        let mut members = Vec::new();
        for (number, (subscription, ids)) in self.index.subscribers.iter().enumerate() {
            subscriptions.push(self.topics_of(subscription, topics).collect());
            members.extend(ids.iter().map(|id| {
                let instance_id =
                    (self.live.profiles.get(id)).and_then(|it| it.instance_id.as_ref());
                let member = AssignorMember {
                    subscription: number,
                    previous: self.live.targets.get(id).map_or(&nothing, |it| it),
                };
                // A static member keeps its place in the order when its member id changes.
                ((instance_id.is_none(), instance_id, id), member)
            }));
        }
        members.sort_unstable_by_key(|(order, _)| *order);
        let (ids, members): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let targets = self.assignor(settings).assign(&subscriptions, &members);
        let ids = ids.into_iter().map(|(_, _, id)| id.clone());
        ids.zip(targets).collect()
    }

    /// Brings the regular expressions' matches up to date, and hashes all subscribed topics.
    fn refresh_topics(&mut self, topics: &dyn TopicLookup) -> i64 {
        let subscriptions = self.index.subscribers.keys();
        let regexes: BTreeSet<_> = subscriptions.map(|it| &it.regex).collect();
        self.patterns.retain(|regex, _| regexes.contains(regex));
        self.resolve_patterns(topics);
        self.are_topics_current = true;
        metadata_hash::of_topics(self.subscribed(topics), topics)
    }

    /// The hash that format 1 stored. A group keeps it until its epoch is bumped for another reason.
    fn format_1_hash(&self, topics: &dyn TopicLookup) -> i64 {
        let distinct: HashSet<_> = self.subscribed(topics).collect();
        hash_topics(distinct.into_iter().map(|(id, size)| (id, size as u64)))
    }

    fn subscribed(&self, topics: &dyn TopicLookup) -> impl Iterator<Item = TopicIdAndSize> {
        (self.index.subscribers.keys()).flat_map(|it| self.topics_of(it, topics))
    }

    /// Yields a topic twice if it is both named and matched.
    fn topics_of(
        &self,
        subscription: &Subscription,
        topics: &dyn TopicLookup,
    ) -> impl Iterator<Item = TopicIdAndSize> {
        let named = (subscription.names.iter()).filter_map(|name| topics.find(name));
        let pattern = self.patterns.get(&subscription.regex);
        named.chain(pattern.into_iter().flat_map(RegexMatcher::topics))
    }
}
