//! The metadata as one broker sees it: the cluster's image, and which shard has each partition.

use std::sync::Arc;

use foldhash::HashMap;
use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::shard::ShardId;
use crate::metadata::{ClusterImage, Topic};
use crate::protocol::{ErrorCode, PartitionId, TopicId};

/// A partition and its owner.
pub type Route = (ShardId, PartitionId);

/// How a request names a topic.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(StrBytes),
    Id(TopicId),
}

impl TopicRef {
    pub fn new(name: &TopicName, id: Uuid, by_id: bool) -> Self {
        match by_id {
            true => Self::Id(TopicId(id)),
            false => Self::Name(name.0.clone()),
        }
    }

    /// A copy that does not hold on to the request's buffer.
    pub fn detached(&self) -> Self {
        match self {
            Self::Name(name) => Self::Name(name.to_string().into()),
            Self::Id(id) => Self::Id(*id),
        }
    }

    /// The name and id fields of a response, of which each version has one.
    pub fn to_wire(&self) -> (TopicName, Uuid) {
        match self {
            Self::Name(name) => (TopicName(name.clone()), Uuid::nil()),
            Self::Id(id) => (TopicName::default(), id.0),
        }
    }
}

#[derive(Clone)]
pub struct HostedTopic {
    pub topic: Arc<Topic>,
    /// By partition index.
    pub owners: Arc<[ShardId]>,
}

impl HostedTopic {
    pub fn route(&self, index: i32) -> Result<Route, ErrorCode> {
        let owner = usize::try_from(index)
            .ok()
            .and_then(|index| self.owners.get(index));
        let topic = self.topic.id;
        Ok((
            *owner.ok_or(ErrorCode::UnknownTopicOrPartition)?,
            PartitionId { topic, index },
        ))
    }
}

/// Immutable, and shared by all shards.
pub struct View {
    pub image: Arc<ClusterImage>,
    pub topics: HashMap<TopicId, HostedTopic>,
}

impl View {
    /// A view of `image` that has placed nothing yet.
    pub fn unplaced(image: Arc<ClusterImage>) -> Self {
        Self {
            image,
            topics: HashMap::default(),
        }
    }

    /// Partitions that this view has keep their shards. Each new one goes to the shard with the fewest
    /// of its topic, and then the fewest in all, so that both one topic and the whole are even.
    pub fn follow(&self, image: Arc<ClusterImage>, shard_count: usize) -> Self {
        let mut totals = vec![0_usize; shard_count];
        let kept = self
            .topics
            .iter()
            .filter(|(id, _)| image.topic_by_id(**id).is_some());
        kept.flat_map(|(_, topic)| topic.owners.iter())
            .for_each(|owner| totals[owner.0] += 1);
        let host = |topic: &Arc<Topic>| {
            let known = self.topics.get(&topic.id).map(|known| known.owners.clone());
            let owners = place(
                known.unwrap_or_default(),
                topic.partitions.len(),
                &mut totals,
            );
            (
                topic.id,
                HostedTopic {
                    topic: topic.clone(),
                    owners,
                },
            )
        };
        let topics = image.topics().map(host).collect();
        Self { image, topics }
    }

    pub fn topic(&self, topic: &TopicRef) -> Result<&HostedTopic, ErrorCode> {
        match topic {
            TopicRef::Name(name) => self.topic_by_name(name),
            TopicRef::Id(id) => self.topics.get(id).ok_or(ErrorCode::UnknownTopicId),
        }
    }

    fn topic_by_name(&self, name: &str) -> Result<&HostedTopic, ErrorCode> {
        let topic = self
            .image
            .topic(name)
            .and_then(|topic| self.topics.get(&topic.id));
        topic.ok_or(ErrorCode::UnknownTopicOrPartition)
    }

    pub fn route(&self, topic: &str, index: i32) -> Result<Route, ErrorCode> {
        self.topic_by_name(topic)?.route(index)
    }
}

fn place(known: Arc<[ShardId]>, partition_count: usize, totals: &mut [usize]) -> Arc<[ShardId]> {
    if known.len() == partition_count {
        return known;
    }
    let mut of_topic = vec![0_usize; totals.len()];
    known.iter().for_each(|owner| of_topic[owner.0] += 1);
    let added = (known.len()..partition_count).map(|_| {
        let emptiest = (0..totals.len()).min_by_key(|&shard| (of_topic[shard], totals[shard]));
        let shard = emptiest.unwrap_or_default();
        of_topic[shard] += 1;
        totals[shard] += 1;
        ShardId(shard)
    });
    known.iter().copied().chain(added).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_topic_and_the_whole_are_even_and_nothing_moves() {
        let mut totals = [0; 3];
        let singles: Vec<_> = (0..4)
            .map(|_| place(Arc::default(), 1, &mut totals)[0].0)
            .collect();
        assert_eq!(singles, [0, 1, 2, 0]);
        let small = place(Arc::default(), 2, &mut totals);
        assert_eq!(*small, [1, 2].map(ShardId));
        let grown = place(small, 6, &mut totals);
        assert_eq!(*grown, [1, 2, 0, 1, 2, 0].map(ShardId));
        assert_eq!(totals, [4, 3, 3]);
    }
}
