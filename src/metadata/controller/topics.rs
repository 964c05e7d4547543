//! Creates, grows and deletes topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::draft::Draft;
use super::placement::{bad_assignment, check_replicas};
use crate::config::{Edit, Overrides};
use crate::log_throttle::warn_throttled;
use crate::metadata::{
    MorePartitions, NewTopic, Refusal, RestoredLog, Topic, TopicRef, TopicSummary,
    check_topic_name, is_internal, record,
};
use crate::protocol::{ErrorCode, NodeId, TopicId};

/// The most partitions that one command may create, as in Kafka.
pub const MAX_NEW_PARTITIONS: usize = 10_000;
/// The longest topic name leaves five digits for the index in a folder's name.
const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;
/// A folder of this topic would make the data directory look like Apache Kafka's.
const KAFKA_METADATA_TOPIC: &str = "__cluster_metadata";

impl Draft {
    pub(super) fn create_topics(
        &mut self,
        topics: &[NewTopic],
        mut fresh_id: impl FnMut() -> TopicId,
    ) -> Vec<Result<TopicSummary, Refusal>> {
        // As in Kafka, a request for too many partitions is refused as a whole.
        let sizes = topics.iter().map(NewTopic::size);
        let fits = check_size(sizes.fold(0, usize::saturating_add));
        let create = |topic| {
            fits.clone()
                .and_then(|()| self.create_topic(topic, fresh_id()))
        };
        topics.iter().map(create).collect()
    }

    fn topic(&self, name: &str) -> Result<Arc<Topic>, Refusal> {
        self.image
            .topic(name)
            .cloned()
            .ok_or_else(Refusal::unknown_topic)
    }

    fn create_topic(&mut self, new: &NewTopic, id: TopicId) -> Result<TopicSummary, Refusal> {
        let name = &new.name;
        self.check_new_name(name)?;
        let edits = new.configs.iter().map(|(key, value)| match value {
            Some(value) => Ok((key.clone(), Edit::Set(value.clone()))),
            None => Err(Refusal::new(
                ErrorCode::InvalidConfig,
                "A topic config cannot be null.",
            )),
        });
        let edits = edits.collect::<Result<Vec<_>, _>>()?;
        let overrides = self.edit_topic(Overrides::new(), &edits)?;
        self.check_new_tiering(new, &overrides)?;
        // Groups and transactions must work even at `max.partitions`.
        if !is_internal(name) {
            self.check_limit(new.size())?;
        }
        let placement = if new.assignments.is_empty() {
            self.place_new_topic(new)?
        } else {
            self.check_new_assignments(new)?
        };

        let topic = id.0.into_bytes();
        self.push(record::TopicAdded {
            topic,
            name: name.clone(),
        });
        if !overrides.is_empty() {
            self.push(record::TopicSettings {
                topic,
                values: Vec::from_iter(overrides),
            });
        }
        self.add_partitions(id, 0, placement, &new.restored);
        self.restore_remote_logs(id, &new.restored);
        Ok(self.topic(name)?.summary())
    }

    fn check_limit(&self, added: usize) -> Result<(), Refusal> {
        let now = self.image.load().partition_count();
        let limit = self.image.local().max_partitions;
        if now + added <= limit {
            return Ok(());
        }
        let problem = format!("The cluster has {now} partitions, and max.partitions is {limit}.");
        warn_throttled!("refused {added} more partition(s). {problem}");
        Err(Refusal::new(ErrorCode::PolicyViolation, problem))
    }

    fn check_new_name(&self, name: &str) -> Result<(), Refusal> {
        check_topic_name(name)?;
        let (code, problem) = if name == KAFKA_METADATA_TOPIC {
            (ErrorCode::InvalidRequest, "is reserved".to_owned())
        } else if self.image.topic(name).is_some() {
            (ErrorCode::TopicAlreadyExists, "already exists".to_owned())
        } else if let Some(other) = self.image.colliding_name(name) {
            (
                ErrorCode::InvalidTopicException,
                format!("collides with existing topic '{other}'"),
            )
        } else {
            return Ok(());
        };
        Err(Refusal::new(code, format!("Topic '{name}' {problem}.")))
    }

    fn place_new_topic(&self, new: &NewTopic) -> Result<Vec<Vec<NodeId>>, Refusal> {
        let factor = match new.replication_factor {
            -1 if is_internal(&new.name) => 1,
            -1 => self.image.default_factor(),
            factor @ 1.. => factor as usize,
            _ => {
                let problem = "The replication factor must be above 0, or -1 for the default.";
                return Err(Refusal::new(ErrorCode::InvalidReplicationFactor, problem));
            }
        };
        let Ok(count @ 1..) = usize::try_from(new.partitions) else {
            let problem = "The number of partitions must be above 0, or -1 for the default.";
            return Err(Refusal::new(ErrorCode::InvalidPartitions, problem));
        };
        let factor = factor.max(self.min_factor(&new.name));
        self.place(std::iter::empty(), count, factor)
    }

    fn min_factor(&self, name: &str) -> usize {
        if is_internal(name) {
            self.internal_factor(name)
        } else {
            1
        }
    }

    fn check_new_assignments(&self, new: &NewTopic) -> Result<Vec<Vec<NodeId>>, Refusal> {
        if new.partitions != -1 || new.replication_factor != -1 {
            let problem = "With a manual assignment, partitions and replication factor must be -1.";
            return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
        }
        let by_index: BTreeMap<_, _> = new.assignments.iter().cloned().collect();
        if !by_index
            .keys()
            .copied()
            .eq((0..).take(new.assignments.len()))
        {
            return Err(bad_assignment(
                "Partitions must be numbered from 0, each once.",
            ));
        }
        let placement: Vec<_> = by_index.into_values().collect();
        let factor = placement[0].len().max(self.min_factor(&new.name));
        self.check_placement(&placement, factor)?;
        Ok(placement)
    }

    fn check_placement(&self, placement: &[Vec<NodeId>], factor: usize) -> Result<(), Refusal> {
        for replicas in placement {
            check_replicas(&self.image, replicas)?;
            if !replicas.iter().any(|&node| self.image.is_active(node)) {
                return Err(bad_assignment(
                    "Every broker of a partition is fenced or shutting down.",
                ));
            }
            if replicas.len() != factor {
                return Err(bad_assignment(format!(
                    "Every partition needs {factor} replica(s)."
                )));
            }
        }
        Ok(())
    }

    fn add_partitions(
        &mut self,
        topic: TopicId,
        first: usize,
        placement: Vec<Vec<NodeId>>,
        restored: &[RestoredLog],
    ) {
        self.new_partitions += placement.len();
        for (index, replicas) in (first as u32..).zip(placement) {
            let active = replicas.iter().filter(|&&node| self.image.is_active(node));
            let isr: Vec<_> = active.map(|node| node.0).collect();
            let leader = self.image.best_leader(replicas.iter().copied());
            self.push(record::Partition {
                topic: topic.0.into_bytes(),
                index,
                leader: leader.map(|node| node.0),
                leader_epoch: restored
                    .get(index as usize)
                    .map_or(0, |it| it.next_epoch().0),
                partition_epoch: 0,
                replicas: replicas.iter().map(|node| node.0).collect(),
                isr,
                elr: Vec::new(),
                last_known_elr: Vec::new(),
                adding: Vec::new(),
                removing: Vec::new(),
            });
        }
    }

    pub(super) fn delete_topic(&mut self, topic: &TopicRef) -> Result<TopicSummary, Refusal> {
        let topic = match topic {
            TopicRef::Name(name) => self.topic(name)?,
            TopicRef::Id(id) => self
                .image
                .topic_by_id(*id)
                .cloned()
                .ok_or_else(Refusal::unknown_topic_id)?,
        };
        self.push(record::TopicRemoved {
            topic: topic.id.0.into_bytes(),
        });
        self.begin_remote_deletion(&topic);
        Ok(topic.summary())
    }

    pub(super) fn create_partitions(
        &mut self,
        more: &MorePartitions,
    ) -> Result<TopicSummary, Refusal> {
        let topic = self.topic(&more.name)?;
        let (now, wanted) = (
            topic.partitions.len(),
            usize::try_from(more.count).unwrap_or(0),
        );
        let invalid = |problem| Err(Refusal::new(ErrorCode::InvalidPartitions, problem));
        if wanted <= now {
            return invalid(format!("The topic already has {now} partition(s)."));
        }
        if is_internal(&topic.name) {
            return invalid(
                "More partitions would part this topic's keys from their state.".into(),
            );
        }
        check_size(self.new_partitions + (wanted - now))?;
        if wanted > MAX_PARTITIONS_PER_TOPIC {
            return invalid(format!(
                "A topic has at most {MAX_PARTITIONS_PER_TOPIC} partitions."
            ));
        }
        self.check_limit(wanted - now)?;
        let factor = topic.replication_factor();
        let existing = topic.partitions.iter().map(|state| &state.replicas);
        let placement = match &more.assignments {
            None => self.place(existing, wanted - now, factor)?,
            Some(placement) if placement.len() == wanted - now => {
                self.check_placement(placement, factor)?;
                placement.clone()
            }
            Some(placement) => {
                let (added, given) = (wanted - now, placement.len());
                return Err(bad_assignment(format!(
                    "{added} partition(s) are added, but {given} assigned."
                )));
            }
        };
        self.add_partitions(topic.id, now, placement, &[]);
        Ok(self.topic(&more.name)?.summary())
    }
}

fn check_size(new_partitions: usize) -> Result<(), Refusal> {
    if new_partitions > MAX_NEW_PARTITIONS {
        let problem = format!("One request may create at most {MAX_NEW_PARTITIONS} partitions.");
        return Err(Refusal::new(ErrorCode::PolicyViolation, problem));
    }
    Ok(())
}
