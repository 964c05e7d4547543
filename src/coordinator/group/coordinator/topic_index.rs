//! Which groups a change of topics concerns, so that it need not visit the others.

use std::collections::BTreeSet;

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::offsets::GroupOffsets;
use crate::coordinator::own;

#[derive(Default)]
pub(super) struct TopicIndex {
    /// Each topic name, with each group that has a committed offset or share state under it.
    offsets: BTreeSet<(StrBytes, StrBytes)>,
    /// The consumer groups and share groups that may have looked at the topics since those last changed.
    subscribers: BTreeSet<StrBytes>,
}

impl TopicIndex {
    /// Call when `group` may have got its first offset in `topic`, or lost its last.
    pub fn update(&mut self, topic: &StrBytes, group: &StrBytes, offsets: &GroupOffsets) {
        self.set(topic, group, offsets.has_topic(topic));
    }

    pub fn set(&mut self, topic: &StrBytes, group: &StrBytes, has_offsets: bool) {
        let entry = (topic.clone(), group.clone());
        if !has_offsets {
            self.offsets.remove(&entry);
        } else if !self.offsets.contains(&entry) {
            self.offsets.insert((entry.0, own(group)));
        }
    }

    pub fn groups_with_offsets(&self, topic: &str) -> Vec<StrBytes> {
        let from = self.offsets.range((own(topic), StrBytes::default())..);
        let of_topic = from.take_while(|(name, _)| name.as_str() == topic);
        of_topic.map(|(_, group)| group.clone()).collect()
    }

    pub fn add_subscriber(&mut self, group: &StrBytes) {
        if !self.subscribers.contains(group) {
            self.subscribers.insert(own(group));
        }
    }

    pub fn remove_subscriber(&mut self, group: &StrBytes) {
        self.subscribers.remove(group);
    }

    pub fn take_subscribers(&mut self) -> BTreeSet<StrBytes> {
        std::mem::take(&mut self.subscribers)
    }
}
