//! A decision in the making: its records so far, and the image that they lead to.

use super::change::Change;
use super::placement::Load;
use crate::metadata::{ClusterImage, Record, Refusal};
use crate::protocol::PartitionId;

/// Each item of a command sees the effect of those before it.
pub(super) struct Draft {
    pub image: ClusterImage,
    pub records: Vec<Record>,
    pub new_partitions: usize,
    /// Counted when this decision is first asked for more.
    pub old_partitions: Option<usize>,
    /// Counted when this decision first places a replica.
    pub load: Option<Load>,
}

impl Draft {
    pub fn new(image: &ClusterImage) -> Self {
        Self {
            image: image.clone(),
            records: Vec::new(),
            new_partitions: 0,
            old_partitions: None,
            load: None,
        }
    }

    pub fn push(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.image
            .apply(&record)
            .expect("a record is checked against the image before it is made");
        self.records.push(record);
    }

    /// Lets `edit` change one partition, or refuse to.
    pub fn change(
        &mut self,
        id: PartitionId,
        edit: impl FnOnce(&mut Change<'_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Some((topic, state)) = self.image.partition(id) else {
            return Err(match self.image.topic_by_id(id.topic) {
                Some(_) => Refusal::unknown_partition(),
                None => Refusal::unknown_topic_id(),
            });
        };
        let mut change = Change::new(&self.image, topic, id.index, state);
        edit(&mut change)?;
        if let Some(record) = change.finish() {
            self.push(record);
        }
        Ok(())
    }

    /// Lets `edit` change every partition. Those that it leaves alone still get a leader if they
    /// can have one by now.
    pub fn change_all(&mut self, mut edit: impl FnMut(&mut Change<'_>)) {
        let mut records = Vec::new();
        for topic in self.image.topics_by_name() {
            for (index, state) in (0..).zip(&topic.partitions) {
                let mut change = Change::new(&self.image, topic, index, state);
                edit(&mut change);
                records.extend(change.finish());
            }
        }
        for record in records {
            self.push(record);
        }
    }

    /// Empties the ELRs of the topics whose `min.insync.replicas` differs from that in `before`.
    pub fn follow_min_isr(&mut self, before: &ClusterImage) {
        let differs = |topic: &crate::metadata::Topic| {
            let old = before.topic_by_id(topic.id);
            old.is_some_and(|old| old.given_min_isr != topic.given_min_isr)
        };
        if self.image.topics().any(|topic| differs(topic)) {
            self.change_all(|change| {
                if differs(change.topic) {
                    change.distrust_elr();
                }
            });
        }
    }
}
