//! The sizes of topics and partitions on the brokers' own disks, without a remote store's part.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::client::{Admin, Error, LogDirUse, PartitionInfo, TopicInfo};

/// What the brokers said of their replicas. A size is `None` if no broker that has it answered.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// By topic, then by partition and broker.
    bytes: HashMap<String, BTreeMap<(i32, i32), u64>>,
    /// For each live broker that did not answer, or that this user may not ask.
    pub failures: Vec<Error>,
}

impl Sizes {
    /// Asks each live broker about one topic or all.
    pub fn gather(admin: &mut Admin, only: Option<&TopicInfo>) -> Result<Self, Error> {
        let mut sizes = Self::default();
        for broker in admin.cluster()?.brokers {
            sizes.add(broker.id, admin.log_dirs_once(broker.id, only));
        }
        Ok(sizes)
    }

    pub(crate) fn add(&mut self, broker: i32, answer: Result<Vec<LogDirUse>, Error>) {
        match answer {
            Ok(dirs) => {
                for replica in dirs.into_iter().flat_map(|dir| dir.replicas) {
                    let topic = self.bytes.entry(replica.partition.topic).or_default();
                    topic.insert((replica.partition.partition, broker), replica.size_bytes);
                }
            }
            Err(error) => self.failures.push(error),
        }
    }

    /// The size of one broker's copy.
    fn replica(&self, topic: &str, partition: i32, broker: i32) -> Option<u64> {
        self.bytes.get(topic)?.get(&(partition, broker)).copied()
    }

    /// The size of the leader's copy, or else of the largest.
    pub fn partition(&self, topic: &str, partition: &PartitionInfo) -> Option<u64> {
        let on = |broker: &i32| self.replica(topic, partition.index, *broker);
        let largest = || partition.replicas.iter().filter_map(on).max();
        partition.leader.as_ref().and_then(on).or_else(largest)
    }

    /// One copy of each partition.
    pub fn topic(&self, topic: &TopicInfo) -> Option<u64> {
        let partitions = topic.partitions.iter();
        partitions.map(|it| self.partition(&topic.name, it)).sum()
    }

    /// All copies on the brokers that answered.
    pub fn all_replicas(&self, topic: &str) -> Option<u64> {
        Some(self.bytes.get(topic)?.values().sum())
    }
}
