//! A decision under construction: its records so far, and the image with those records applied.

use super::change::PartitionChange;
use crate::config::{Layers, Overrides, TopicConfig};
use crate::metadata::{ClusterImage, Record, Refusal};
use crate::protocol::PartitionId;

/// Each item of a command sees the effect of those before it.
pub(super) struct Draft {
    pub image: ClusterImage,
    pub records: Vec<Record>,
    pub new_partitions: usize,
}

impl Draft {
    pub fn new(image: &ClusterImage) -> Self {
        Self {
            image: image.clone(),
            records: Vec::new(),
            new_partitions: 0,
        }
    }

    pub fn push(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.image
            .apply(&record)
            .expect("a record is checked against the image before it is made");
        self.records.push(record);
    }

    /// The settings of a topic with these overrides, on this node.
    pub fn topic_config(&self, overrides: &Overrides) -> TopicConfig {
        TopicConfig::resolve(&Layers {
            topic: overrides,
            ..self.image.layers()
        })
    }

    /// Applies `edit` to one partition, unless `edit` returns an error.
    pub fn change(
        &mut self,
        id: PartitionId,
        edit: impl FnOnce(&mut PartitionChange<'_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Some((topic, state)) = self.image.partition(id) else {
            return Err(match self.image.topic_by_id(id.topic) {
                Some(_) => Refusal::unknown_partition(),
                None => Refusal::unknown_topic_id(),
            });
        };
        let mut change = PartitionChange::new(&self.image, topic, id.index, state);
        edit(&mut change)?;
        if let Some(record) = change.finish() {
            self.push(record);
        }
        Ok(())
    }

    /// Applies `edit` to every partition. Leaderless partitions get a leader if one is now
    /// available, even if `edit` leaves them unchanged.
    pub fn change_all(&mut self, mut edit: impl FnMut(&mut PartitionChange<'_>)) {
        let mut records = Vec::new();
        for topic in self.image.topics_by_name() {
            for (index, state) in (0..).zip(&topic.partitions) {
                let mut change = PartitionChange::new(&self.image, topic, index, state);
                edit(&mut change);
                records.extend(change.finish());
            }
        }
        for record in records {
            self.push(record);
        }
    }

    /// Empties the ELRs of the topics whose `min.insync.replicas` differs from that in `before`.
    pub fn handle_min_isr_change(&mut self, before: &ClusterImage) {
        let differs = |topic: &crate::metadata::Topic| {
            let old = before.topic_by_id(topic.id);
            old.is_some_and(|old| old.configured_min_isr != topic.configured_min_isr)
        };
        let changes = self.image.changes_since(before);
        if (changes.iter().filter_map(|it| it.new)).any(|topic| differs(topic)) {
            self.change_all(|change| {
                if differs(change.topic) {
                    change.demote_elr();
                }
            });
        }
    }
}
