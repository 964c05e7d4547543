//! A member's side of KIP-848, where the coordinator computes the assignment. No I/O.
//!
//! The member first gives up the partitions that are not in its target, and then takes the new ones.
//! It reports a partition as its own until the offsets of that partition have been committed.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_group_heartbeat_response::Assignment;
use uuid::Uuid;

use super::super::topics::TopicCache;
use crate::client::TopicPartition;

type PartitionIds = BTreeSet<(Uuid, i32)>;

#[derive(Default)]
pub(super) struct ServerAssignment {
    target: PartitionIds,
    /// The consumer's partitions, with the ids of their topics.
    owned: BTreeMap<TopicPartition, Uuid>,
    /// What heartbeats say that the member owns.
    reported: PartitionIds,
    /// Whether all three agree.
    is_reconciled: bool,
}

impl ServerAssignment {
    pub fn set_target(&mut self, assignment: &Assignment) {
        let topics = assignment.topic_partitions.iter();
        self.target = topics
            .flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|index| (topic.topic_id, *index))
            })
            .collect();
        self.is_reconciled &= self.target == self.reported;
    }

    pub fn is_reconciled(&self) -> bool {
        self.is_reconciled
    }

    /// The partitions that the consumer must give up.
    pub fn surplus(&self) -> Vec<TopicPartition> {
        let owned = self.owned.iter();
        let surplus = owned.filter(|(it, id)| !self.target.contains(&(**id, it.partition)));
        surplus.map(|(partition, _)| partition.clone()).collect()
    }

    pub fn release(&mut self, partitions: &[TopicPartition]) {
        partitions.iter().for_each(|it| _ = self.owned.remove(it));
    }

    /// Takes the target's new partitions, as far as `topics` knows their names, and returns them in
    /// order. Also returns whether the report has changed. There must be no surplus.
    pub fn acquire(&mut self, topics: &TopicCache) -> (Vec<TopicPartition>, bool) {
        let mut added = Vec::new();
        for topic in topics.iter() {
            for (id, index) in self.target.range((topic.id, 0)..=(topic.id, i32::MAX)) {
                let partition = TopicPartition::new(&topic.name, *index);
                if self.owned.insert(partition.clone(), *id).is_none() {
                    added.push(partition);
                }
            }
        }
        added.sort();
        let owned = self.owned.iter().map(|(it, id)| (*id, it.partition));
        let before = std::mem::replace(&mut self.reported, owned.collect());
        self.is_reconciled = self.reported == self.target;
        (added, before != self.reported)
    }

    pub fn report(&self) -> Vec<TopicPartitions> {
        let reported = Vec::from_iter(&self.reported);
        let of_topic = |run: &[&(Uuid, i32)]| {
            TopicPartitions::default()
                .with_topic_id(run[0].0)
                .with_partitions(run.iter().map(|it| it.1).collect())
        };
        reported.chunk_by(|a, b| a.0 == b.0).map(of_topic).collect()
    }
}
