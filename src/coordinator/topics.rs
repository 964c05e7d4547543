//! The coordinators' view of the cluster's topics.

use crate::config::{GroupConfig, ShareConfig};
use crate::metadata::ClusterImage;
use crate::protocol::{PartitionId, TopicId};
use crate::security::acl::Acls;

/// The topic metadata that a coordinator reads.
pub trait TopicLookup {
    /// The id and the partition count of the topic that currently has this name.
    fn find(&self, name: &str) -> Option<(TopicId, usize)>;

    fn name_of(&self, id: TopicId) -> Option<&str>;

    /// Every topic's name, id and partition count. The order is arbitrary and may differ between
    /// runs, so no result may depend on it.
    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_>;

    /// One for each of its replicas that has a rack.
    fn racks(&self, _partition: PartitionId) -> Vec<&str> {
        Vec::new()
    }

    /// `None` if there is no authorizer.
    fn acls_in_force(&self) -> Option<&Acls> {
        None
    }

    fn group_config(&self, _group: &str) -> GroupConfig {
        GroupConfig::default()
    }

    /// `None` stands for the broker's settings.
    fn share_config(&self, _group: &str) -> Option<ShareConfig> {
        None
    }
}

impl TopicLookup for ClusterImage {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        let topic = self.topic(name)?;
        Some((topic.id, topic.partitions.len()))
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        Some(&self.topic_by_id(id)?.name)
    }

    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_> {
        Box::new((self.topics()).map(|topic| (&*topic.name, (topic.id, topic.partitions.len()))))
    }

    fn racks(&self, partition: PartitionId) -> Vec<&str> {
        let replicas = (self.partition(partition).into_iter()).flat_map(|(_, it)| &it.replicas);
        Vec::from_iter(replicas.filter_map(|&id| self.broker(id)?.rack()))
    }

    fn acls_in_force(&self) -> Option<&Acls> {
        self.local().has_authorizer().then(|| self.acls())
    }

    fn group_config(&self, group: &str) -> GroupConfig {
        ClusterImage::group_config(self, group)
    }

    fn share_config(&self, group: &str) -> Option<ShareConfig> {
        Some(ClusterImage::share_config(self, group))
    }
}

/// Groups sorted pairs of topic and partition index by topic.
pub fn by_topic<'a, T: Clone + PartialEq + 'a>(
    sorted: impl IntoIterator<Item = &'a (T, i32)>,
) -> Vec<(T, Vec<i32>)> {
    let mut topics: Vec<(T, Vec<i32>)> = Vec::new();
    for (topic, index) in sorted {
        match topics.last_mut() {
            Some((last, indexes)) if last == topic => indexes.push(*index),
            _ => topics.push((topic.clone(), vec![*index])),
        }
    }
    topics
}
