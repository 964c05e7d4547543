//! What a client knows about the topics that it uses: their partitions and leaders.

use foldhash::HashMap;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use uuid::Uuid;

use crate::client::{Error, ErrorKind};
use crate::protocol::NodeId;

const LONGEST_NAME: usize = 249;

/// Identifies a topic within one engine. Keys count from 0 in order of first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TopicKey(u32);

impl TopicKey {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub(super) struct Leader {
    pub node: Option<NodeId>,
    /// -1 if the broker is too old to say.
    pub epoch: i32,
}

pub(super) struct CachedTopic {
    pub name: String,
    pub id: Uuid,
    /// By partition. Empty until the topic has been seen.
    pub leaders: Vec<Leader>,
    /// The partitions that have a leader.
    pub available: Vec<i32>,
    /// What was wrong at the last lookup.
    pub error: Option<Error>,
    /// Whether Metadata requests include the topic. A name of invalid length is omitted.
    pub valid: bool,
    /// Whether a broker has said that it does not exist, and none has described it since.
    pub is_missing: bool,
    /// Set when it is found after having been missing.
    has_appeared: bool,
}

impl CachedTopic {
    pub fn leader(&self, partition: i32) -> Option<(NodeId, i32)> {
        let leader = self.leaders.get(usize::try_from(partition).ok()?)?;
        Some((leader.node?, leader.epoch))
    }

    /// Whether the partition is known, and has no leader.
    pub fn is_leaderless(&self, partition: i32) -> bool {
        (0..self.leaders.len() as i32).contains(&partition) && self.leader(partition).is_none()
    }

    /// The topic's error, if it is not retriable.
    pub fn fatal_error(&self) -> Option<&Error> {
        self.error.as_ref().filter(|error| !error.is_transient())
    }

    fn update(&mut self, reply: &MetadataResponseTopic) {
        self.error = Error::check(reply.error_code, None)
            .map_err(|error| error.about(format_args!("topic {}", self.name)))
            .err();
        // Epochs start again with a new topic of the same name. Without ids the two cannot be
        // told apart, so then the latest reply is believed.
        let same_topic = !reply.topic_id.is_nil() && reply.topic_id == self.id;
        if let Some(error) = &self.error {
            self.is_missing |= error.is_unknown_topic();
            self.leaders
                .iter_mut()
                .for_each(|leader| leader.node = None);
        } else {
            self.has_appeared |= std::mem::take(&mut self.is_missing);
            if !same_topic {
                self.leaders.clear();
            }
            self.id = reply.topic_id;
            let count = self.leaders.len().max(reply.partitions.len());
            self.leaders.resize(
                count,
                Leader {
                    node: None,
                    epoch: -1,
                },
            );
        }
        for partition in &reply.partitions {
            let index = usize::try_from(partition.partition_index).ok();
            // A broker whose metadata lags must not send us back to a former leader.
            if let Some(leader) = index.and_then(|index| self.leaders.get_mut(index))
                && (partition.leader_epoch >= leader.epoch || partition.leader_epoch < 0)
            {
                leader.node = (*partition.leader_id >= 0).then_some(NodeId(*partition.leader_id));
                leader.epoch = partition.leader_epoch;
            }
        }
        let partitions = (0..).zip(&self.leaders);
        self.available = partitions
            .filter_map(|(index, leader)| leader.node.map(|_| index))
            .collect();
    }
}

#[derive(Default)]
pub(super) struct TopicCache {
    all: Vec<CachedTopic>,
    keys: HashMap<String, TopicKey>,
}

impl TopicCache {
    pub fn find(&self, name: &str) -> Option<TopicKey> {
        self.keys.get(name).copied()
    }

    pub fn add(&mut self, name: &str) -> TopicKey {
        let key = TopicKey(self.all.len() as u32);
        let valid = (1..=LONGEST_NAME).contains(&name.len());
        self.keys.insert(name.to_owned(), key);
        self.all.push(CachedTopic {
            name: name.to_owned(),
            id: Uuid::nil(),
            leaders: Vec::new(),
            available: Vec::new(),
            error: (!valid).then(|| Error::config("a topic's name has 1 to 249 characters")),
            valid,
            is_missing: false,
            has_appeared: false,
        });
        key
    }

    pub fn iter(&self) -> impl Iterator<Item = &CachedTopic> {
        self.all.iter()
    }

    /// Whether the topic was created since the last call.
    pub fn take_appearance(&mut self, name: &str) -> bool {
        (self.find(name)).is_some_and(|key| std::mem::take(&mut self.all[key.index()].has_appeared))
    }

    /// Gives `error` to the topics that wait for a lookup, until one succeeds.
    pub fn fail_unknown(&mut self, error: &Error) {
        let unknown =
            (self.all.iter_mut()).filter(|topic| topic.valid && topic.available.is_empty());
        unknown.for_each(|topic| topic.error = Some(error.clone()));
    }

    /// Clears the errors of [`Self::fail_unknown`], once authentication may succeed again.
    pub fn clear_auth_errors(&mut self) {
        for topic in &mut self.all {
            (topic.error).take_if(|error| error.kind() == ErrorKind::Authentication);
        }
    }

    pub fn update(&mut self, reply: &MetadataResponseTopic) {
        if let Some(key) = reply.name.as_ref().and_then(|name| self.find(name)) {
            self.all[key.index()].update(reply);
        }
    }
}

impl std::ops::Index<TopicKey> for TopicCache {
    type Output = CachedTopic;

    fn index(&self, key: TopicKey) -> &CachedTopic {
        &self.all[key.index()]
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::metadata_response::MetadataResponsePartition;

    use super::super::wire::text;
    use super::*;

    #[test]
    fn an_older_epoch_is_believed_only_of_a_new_topic() {
        let mut topics = TopicCache::default();
        let key = topics.add("t");
        let mut hear = |id: u128, leader: i32, epoch: i32| {
            let partition = MetadataResponsePartition::default()
                .with_leader_id(leader.into())
                .with_leader_epoch(epoch);
            let topic = MetadataResponseTopic::default()
                .with_name(Some(text("t")))
                .with_topic_id(Uuid::from_u128(id));
            topics.update(&topic.with_partitions(vec![partition]));
            topics[key].leader(0)
        };
        assert_eq!(hear(7, 1, 5), Some((NodeId(1), 5)));
        assert_eq!(hear(7, 2, 4), Some((NodeId(1), 5)));
        assert_eq!(hear(7, -1, 6), None);
        assert_eq!(hear(8, 3, 0), Some((NodeId(3), 0)));
    }
}
