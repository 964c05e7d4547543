//! The controller's decisions: which records, if any, a command leads to.

use std::collections::BTreeMap;
use std::sync::Arc;

use uuid::Uuid;

use super::command::{
    Command, ConfigChange, MorePartitions, NewTopic, Outcome, Refusal, Resource, TopicRef,
};
use super::image::ClusterImage;
use super::record::{self, Record};
use super::topic::{Topic, check_topic_name, is_internal};
use crate::config::{BrokerConfig, Edit, Endpoint, Layers, Overrides, Scope, TopicConfig};
use crate::protocol::{ErrorCode, NodeId, TopicId};

/// The most partitions that one command may create, as in Kafka.
pub const MAX_NEW_PARTITIONS: usize = 10_000;
/// Five digits are what the longest topic name leaves of a folder's name.
const MAX_PARTITIONS_PER_TOPIC: usize = 100_000;
const PRODUCER_ID_BLOCK: i64 = 1000;
/// A folder of this topic would make the data directory look like Apache Kafka's.
const KAFKA_METADATA_TOPIC: &str = "__cluster_metadata";

/// The answer to a command. It holds only once the records are committed.
#[derive(Debug)]
pub struct Decision {
    pub records: Vec<Record>,
    pub outcome: Outcome,
}

/// Decides `command` against `image`, which must reflect every earlier decision.
pub fn decide(
    image: &ClusterImage,
    command: &Command,
    mut fresh_id: impl FnMut() -> TopicId,
) -> Decision {
    let mut draft = Draft {
        image: image.clone(),
        records: Vec::new(),
        new_partitions: 0,
    };
    let (outcome, validate_only) = match command {
        Command::CreateTopics {
            topics,
            validate_only,
        } => {
            // Kafka refuses such a request whole.
            let fits = check_size(
                topics
                    .iter()
                    .map(NewTopic::size)
                    .fold(0, usize::saturating_add),
            );
            let create = |topic| {
                fits.clone()
                    .and_then(|()| draft.create_topic(topic, fresh_id()))
            };
            (
                Outcome::Topics(topics.iter().map(create).collect()),
                *validate_only,
            )
        }
        Command::DeleteTopics(topics) => {
            let results = topics.iter().map(|topic| draft.delete_topic(topic));
            (Outcome::Topics(results.collect()), false)
        }
        Command::CreatePartitions {
            topics,
            validate_only,
        } => {
            let results = topics.iter().map(|more| draft.create_partitions(more));
            (Outcome::Topics(results.collect()), *validate_only)
        }
        Command::AlterConfigs {
            changes,
            validate_only,
        } => {
            let results = changes.iter().map(|change| draft.alter_config(change));
            (Outcome::Configs(results.collect()), *validate_only)
        }
        Command::AllocateProducerIds => {
            let block = image.next_producer_id()..image.next_producer_id() + PRODUCER_ID_BLOCK;
            draft.push(record::ProducerIds { next: block.end });
            (Outcome::ProducerIds(block), false)
        }
    };
    let records = if validate_only {
        Vec::new()
    } else {
        draft.records
    };
    Decision { records, outcome }
}

/// The records with which a broker starts a run.
///
/// Its partitions get a new leader epoch, because a crash may have cut their logs: the same
/// offsets must not be written twice under one epoch.
pub fn register(
    image: &ClusterImage,
    config: &BrokerConfig,
    directory: Uuid,
    endpoints: &[Endpoint],
    fresh_id: impl FnOnce() -> TopicId,
) -> Vec<Record> {
    let node = config.node_id.0;
    let listeners = endpoints
        .iter()
        .cloned()
        .map(|Endpoint { name, host, port }| record::Listener {
            name,
            host,
            port,
            security_protocol: 0,
        });
    let registration = record::Registration {
        node,
        epoch: image.version().0.cast_signed(),
        directory: directory.into_bytes(),
        rack: config.broker_rack.clone(),
        listeners: listeners.collect(),
        fenced: false,
        shutting_down: false,
    };
    let mut records = vec![
        registration.into(),
        record::LeadershipRenewed { node }.into(),
    ];
    if image.cluster_id().is_empty() {
        // A cluster's id has the same form as a topic's.
        records.insert(
            0,
            record::Founded {
                cluster_id: fresh_id().to_string(),
            }
            .into(),
        );
    }
    records
}

/// A decision in the making. Each item of a command sees the effect of those before it.
struct Draft {
    image: ClusterImage,
    records: Vec<Record>,
    new_partitions: usize,
}

impl Draft {
    fn push(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.image
            .apply(&record)
            .expect("a record is checked against the image before it is made");
        self.records.push(record);
    }

    fn topic(&self, name: &str) -> Result<Arc<Topic>, Refusal> {
        self.image
            .topic(name)
            .cloned()
            .ok_or_else(Refusal::unknown_topic)
    }

    fn create_topic(&mut self, new: &NewTopic, id: TopicId) -> Result<Arc<Topic>, Refusal> {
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
        self.add_partitions(id, 0, placement);
        self.topic(name)
    }

    fn check_new_name(&self, name: &str) -> Result<(), Refusal> {
        check_topic_name(name)?;
        let (code, problem) = if name == KAFKA_METADATA_TOPIC {
            (ErrorCode::InvalidRequest, "is reserved".to_owned())
        } else if self.image.topic(name).is_some() {
            (ErrorCode::TopicAlreadyExists, "already exists".to_owned())
        } else if let Some(other) = self.image.lookalike(name) {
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
        let Ok(factor @ 1..) = usize::try_from(new.replication_factor) else {
            let problem = "The replication factor must be above 0, or -1 for the default.";
            return Err(Refusal::new(ErrorCode::InvalidReplicationFactor, problem));
        };
        let Ok(count @ 1..) = usize::try_from(new.partitions) else {
            let problem = "The number of partitions must be above 0, or -1 for the default.";
            return Err(Refusal::new(ErrorCode::InvalidPartitions, problem));
        };
        self.place(0..count, factor)
    }

    /// Deals the partitions' replicas out to the brokers in turn.
    fn place(
        &self,
        partitions: std::ops::Range<usize>,
        factor: usize,
    ) -> Result<Vec<Vec<NodeId>>, Refusal> {
        let brokers: Vec<_> = self.image.brokers().map(|broker| broker.id).collect();
        if factor > brokers.len() {
            let problem = format!(
                "A replication factor of {factor} cannot be reached with {} broker(s).",
                brokers.len()
            );
            return Err(Refusal::new(ErrorCode::InvalidReplicationFactor, problem));
        }
        let replicas = |first| {
            (first..first + factor)
                .map(|n| brokers[n % brokers.len()])
                .collect()
        };
        Ok(partitions.map(replicas).collect())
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
                "Partitions must be numbered from 0, each once.".into(),
            ));
        }
        let placement: Vec<_> = by_index.into_values().collect();
        self.check_placement(&placement, placement[0].len())?;
        Ok(placement)
    }

    fn check_placement(&self, placement: &[Vec<NodeId>], factor: usize) -> Result<(), Refusal> {
        for replicas in placement {
            if replicas.is_empty() {
                return Err(bad_assignment(
                    "A partition needs at least one replica.".into(),
                ));
            }
            for (position, &node) in replicas.iter().enumerate() {
                if self.image.broker(node).is_none() {
                    return Err(bad_assignment(format!("There is no broker {node}.")));
                }
                if replicas[..position].contains(&node) {
                    return Err(bad_assignment(format!("Broker {node} is named twice.")));
                }
            }
            if replicas.len() != factor {
                return Err(bad_assignment(format!(
                    "Every partition needs {factor} replica(s)."
                )));
            }
        }
        Ok(())
    }

    fn add_partitions(&mut self, topic: TopicId, first: usize, placement: Vec<Vec<NodeId>>) {
        self.new_partitions += placement.len();
        for (index, replicas) in (first as u32..).zip(placement) {
            let replicas: Vec<_> = replicas.into_iter().map(|node| node.0).collect();
            self.push(record::Partition {
                topic: topic.0.into_bytes(),
                index,
                leader: replicas.first().copied(),
                leader_epoch: 0,
                partition_epoch: 0,
                isr: replicas.clone(),
                replicas,
                elr: Vec::new(),
                last_known_elr: Vec::new(),
                adding: Vec::new(),
                removing: Vec::new(),
            });
        }
    }

    fn delete_topic(&mut self, topic: &TopicRef) -> Result<Arc<Topic>, Refusal> {
        let topic =
            match topic {
                TopicRef::Name(name) => self.topic(name)?,
                TopicRef::Id(id) => self.image.topic_by_id(*id).cloned().ok_or_else(|| {
                    Refusal::new(ErrorCode::UnknownTopicId, "No topic has this id.")
                })?,
            };
        self.push(record::TopicRemoved {
            topic: topic.id.0.into_bytes(),
        });
        Ok(topic)
    }

    fn create_partitions(&mut self, more: &MorePartitions) -> Result<Arc<Topic>, Refusal> {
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
        let factor = topic
            .partitions
            .first()
            .map_or(1, |partition| partition.replicas.len());
        let placement = match &more.assignments {
            None => self.place(now..wanted, factor)?,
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
        self.add_partitions(topic.id, now, placement);
        self.topic(&more.name)
    }

    fn alter_config(&mut self, change: &ConfigChange) -> Result<(), Refusal> {
        let start = |now: &Overrides| {
            if change.replace {
                Overrides::new()
            } else {
                now.clone()
            }
        };
        let node = match &change.resource {
            Resource::Topic(name) => {
                let topic = self.topic(name)?;
                let overrides = self.edit_topic(start(&topic.overrides), &change.edits)?;
                if overrides != topic.overrides {
                    let (topic, values) = (topic.id.0.into_bytes(), Vec::from_iter(overrides));
                    self.push(record::TopicSettings { topic, values });
                }
                return Ok(());
            }
            Resource::Broker(node) => Some(*node),
            Resource::Cluster => None,
        };

        let now = self.image.broker_settings(node);
        let mut overrides = start(now);
        let mut layers = Layers {
            broker: Layers::NONE.broker,
            ..self.image.layers()
        };
        if node.is_none() {
            layers.cluster = Layers::NONE.cluster;
        }
        for (key, edit) in &change.edits {
            // For a broker's key Kafka has this code instead of INVALID_CONFIG.
            let edited = Scope::Broker.edit(&mut overrides, key, edit, &layers);
            edited.map_err(|error| Refusal::new(ErrorCode::InvalidRequest, error.to_string()))?;
        }
        TopicConfig::resolve(&Layers {
            broker: &overrides,
            ..layers
        })
        .check()?;
        if overrides != *now {
            let (node, values) = (node.map(|node| node.0), Vec::from_iter(overrides));
            self.push(record::BrokerSettings { node, values });
        }
        Ok(())
    }

    fn edit_topic(
        &self,
        mut overrides: Overrides,
        edits: &[(String, Edit)],
    ) -> Result<Overrides, Refusal> {
        let layers = self.image.layers();
        for (key, edit) in edits {
            Scope::Topic.edit(&mut overrides, key, edit, &layers)?;
        }
        if !overrides.is_empty() {
            TopicConfig::resolve(&Layers {
                topic: &overrides,
                ..layers
            })
            .check()?;
        }
        Ok(overrides)
    }
}

fn check_size(new_partitions: usize) -> Result<(), Refusal> {
    if new_partitions > MAX_NEW_PARTITIONS {
        let problem = format!("One request may create at most {MAX_NEW_PARTITIONS} partitions.");
        return Err(Refusal::new(ErrorCode::PolicyViolation, problem));
    }
    Ok(())
}

fn bad_assignment(problem: String) -> Refusal {
    Refusal::new(ErrorCode::InvalidReplicaAssignment, problem)
}
