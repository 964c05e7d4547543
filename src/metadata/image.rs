//! The cluster's metadata at one point of its log.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::{HashTrieMapSync, HashTrieSetSync, QueueSync};
use uuid::Uuid;

use super::record::{self, Id, Record};
use super::topic::{PartitionState, Topic};
use crate::config::{BrokerConfig, Endpoint, Layers, Overrides, TopicConfig};
use crate::protocol::{NodeId, TopicId};

/// A folder of a topic that was deleted longer ago than this many deletions is set aside instead
/// of removed.
const REMEMBERED_DELETIONS: usize = 100_000;

/// Every Produce and Fetch looks its topics up, so the hasher is a fast one.
type Map<K, V> = HashTrieMapSync<K, V, foldhash::quality::RandomState>;

/// Counts the log entries that an image reflects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageVersion(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broker {
    pub id: NodeId,
    pub(super) registration: record::Registration,
}

impl Broker {
    /// Rises each time that the broker registers.
    pub fn epoch(&self) -> i64 {
        self.registration.epoch
    }

    pub fn rack(&self) -> Option<&str> {
        self.registration.rack.as_deref()
    }

    pub fn is_fenced(&self) -> bool {
        self.registration.fenced
    }

    /// The address for clients that came in through the listener of this name.
    pub fn endpoint(&self, listener: &str) -> Option<Endpoint> {
        let found = self
            .registration
            .listeners
            .iter()
            .find(|other| other.name == listener)?;
        Some(Endpoint {
            name: found.name.clone(),
            host: found.host.clone(),
            port: found.port,
        })
    }
}

/// A record that cannot follow those before it.
#[derive(Debug, thiserror::Error)]
#[error("a record does not fit the metadata before it: {0:?}")]
pub struct Misfit(Box<Record>);

/// An immutable view of the metadata. A clone shares everything, and a change copies only the
/// topic that it touches, so an unchanged topic is the same `Arc` in the next image.
#[derive(Clone, Debug)]
pub struct ClusterImage {
    version: ImageVersion,
    cluster_id: Arc<str>,
    brokers: Arc<BTreeMap<NodeId, Broker>>,
    by_id: Map<TopicId, Arc<Topic>>,
    by_name: Map<Arc<str>, TopicId>,
    /// The names that hold `.` or `_`, by [`lookalike_key`].
    lookalikes: Map<String, Arc<str>>,
    deleted: HashTrieSetSync<TopicId>,
    deletion_order: QueueSync<TopicId>,
    /// The key `None` holds the defaults for every broker.
    broker_settings: Arc<BTreeMap<Option<NodeId>, Overrides>>,
    next_producer_id: i64,
    /// This node's own settings, which are not replicated but shape each topic's `config`.
    local: Arc<BrokerConfig>,
    default_config: Arc<TopicConfig>,
}

impl ClusterImage {
    /// The image before the first record, as the node with these settings sees it.
    pub fn empty(local: Arc<BrokerConfig>) -> Self {
        let layers = Layers {
            start_up: &local.start_up,
            ..Layers::NONE
        };
        Self {
            version: ImageVersion::default(),
            cluster_id: Arc::default(),
            brokers: Arc::default(),
            by_id: Map::default(),
            by_name: Map::default(),
            lookalikes: Map::default(),
            deleted: HashTrieSetSync::new_sync(),
            deletion_order: QueueSync::new_sync(),
            broker_settings: Arc::default(),
            next_producer_id: 0,
            default_config: Arc::new(TopicConfig::resolve(&layers)),
            local,
        }
    }

    pub fn version(&self) -> ImageVersion {
        self.version
    }

    pub fn set_version(&mut self, version: ImageVersion) {
        self.version = version;
    }

    pub fn cluster_id(&self) -> &str {
        &self.cluster_id
    }

    /// Every registered broker, by id.
    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values()
    }

    pub fn broker(&self, id: NodeId) -> Option<&Broker> {
        self.brokers.get(&id)
    }

    /// Every topic, in no particular order.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_id.values()
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_id.get(self.by_name.get(name)?)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    /// The topic whose name is `name` but for `.` against `_`. Kafka allows only one of the two.
    pub(super) fn lookalike(&self, name: &str) -> Option<&str> {
        self.lookalikes
            .get(&lookalike_key(name)?)
            .map(|name| &**name)
    }

    /// Whether this topic's deletion is on record, which alone permits removing its folders.
    pub fn was_deleted(&self, id: TopicId) -> bool {
        self.deleted.contains(&id)
    }

    pub(super) fn next_producer_id(&self) -> i64 {
        self.next_producer_id
    }

    /// The run-time settings of one broker, or with `None` the defaults for all.
    pub(super) fn broker_settings(&self, node: Option<NodeId>) -> &Overrides {
        self.broker_settings
            .get(&node)
            .unwrap_or(Layers::NONE.broker)
    }

    /// What a topic without overrides inherits on this node.
    pub fn layers(&self) -> Layers<'_> {
        Layers {
            broker: self.broker_settings(Some(self.local.node_id)),
            cluster: self.broker_settings(None),
            start_up: &self.local.start_up,
            ..Layers::NONE
        }
    }

    fn config_for(&self, overrides: &Overrides) -> Arc<TopicConfig> {
        if overrides.is_empty() {
            return self.default_config.clone();
        }
        Arc::new(TopicConfig::resolve(&Layers {
            topic: overrides,
            ..self.layers()
        }))
    }

    /// Applies one record. After a misfit the image is as it was.
    pub fn apply(&mut self, record: &Record) -> Result<(), Misfit> {
        self.try_apply(record)
            .ok_or_else(|| Misfit(Box::new(record.clone())))
    }

    fn try_apply(&mut self, record: &Record) -> Option<()> {
        match record {
            Record::Founded(founded) => self.cluster_id = founded.cluster_id.as_str().into(),
            Record::Registration(registration) => {
                let (id, registration) = (NodeId(registration.node), registration.clone());
                Arc::make_mut(&mut self.brokers).insert(id, Broker { id, registration });
            }
            Record::TopicAdded(added) => self.add_topic(topic_id(added.topic), &added.name)?,
            Record::Partition(partition) => {
                let partitions = &mut self.topic_mut(topic_id(partition.topic))?.partitions;
                let (index, state) = (
                    partition.index as usize,
                    PartitionState::from_record(partition),
                );
                if index == partitions.len() {
                    partitions.push(state);
                } else {
                    *partitions.get_mut(index)? = state;
                }
            }
            Record::TopicRemoved(removed) => self.remove_topic(topic_id(removed.topic)),
            Record::TopicSettings(settings) => {
                let overrides = settings.values.iter().cloned().collect();
                let config = self.config_for(&overrides);
                let topic = self.topic_mut(topic_id(settings.topic))?;
                (topic.overrides, topic.config) = (overrides, config);
            }
            Record::BrokerSettings(settings) => {
                let values = settings.values.iter().cloned().collect();
                Arc::make_mut(&mut self.broker_settings).insert(settings.node.map(NodeId), values);
                self.default_config = Arc::new(TopicConfig::resolve(&self.layers()));
                let configs = self
                    .topics()
                    .map(|topic| (topic.id, self.config_for(&topic.overrides)));
                for (id, config) in configs.collect::<Vec<_>>() {
                    self.topic_mut(id)?.config = config;
                }
            }
            Record::ProducerIds(ids) => self.next_producer_id = ids.next,
            Record::LeadershipRenewed(renewed) => {
                let leader = Some(NodeId(renewed.node));
                for id in self.by_id.keys().copied().collect::<Vec<_>>() {
                    let partitions = self.topic_mut(id)?.partitions.iter_mut();
                    for partition in partitions.filter(|partition| partition.leader == leader) {
                        partition.leader_epoch.0 += 1;
                        partition.partition_epoch += 1;
                    }
                }
            }
        }
        Some(())
    }

    fn topic_mut(&mut self, id: TopicId) -> Option<&mut Topic> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    fn add_topic(&mut self, id: TopicId, name: &str) -> Option<()> {
        if self.by_id.contains_key(&id) || self.by_name.contains_key(name) {
            return None;
        }
        let name: Arc<str> = name.into();
        if let Some(key) = lookalike_key(&name) {
            self.lookalikes.insert_mut(key, name.clone());
        }
        self.by_name.insert_mut(name.clone(), id);
        let config = self.default_config.clone();
        let topic = Topic {
            id,
            name,
            partitions: Vec::new(),
            overrides: Overrides::new(),
            config,
        };
        self.by_id.insert_mut(id, Arc::new(topic));
        Some(())
    }

    /// The topic need not exist: that is how a snapshot carries past deletions.
    fn remove_topic(&mut self, id: TopicId) {
        if let Some(name) = self.topic_by_id(id).map(|topic| topic.name.clone()) {
            self.by_id.remove_mut(&id);
            self.by_name.remove_mut(&name);
            if let Some(key) = lookalike_key(&name) {
                self.lookalikes.remove_mut(&key);
            }
        }
        self.deleted.insert_mut(id);
        self.deletion_order.enqueue_mut(id);
        if self.deletion_order.len() > REMEMBERED_DELETIONS
            && let Some(&oldest) = self.deletion_order.peek()
        {
            self.deleted.remove_mut(&oldest);
            self.deletion_order.dequeue_mut();
        }
    }

    /// Records that rebuild this image from an empty one. Equal images give equal records.
    pub fn to_records(&self) -> Vec<Record> {
        let mut records: Vec<Record> = vec![
            record::Founded {
                cluster_id: self.cluster_id.to_string(),
            }
            .into(),
            record::ProducerIds {
                next: self.next_producer_id,
            }
            .into(),
        ];
        records.extend(
            self.brokers()
                .map(|broker| broker.registration.clone().into()),
        );
        for (node, values) in self.broker_settings.iter() {
            let (node, values) = (node.map(|node| node.0), Vec::from_iter(values.clone()));
            records.push(record::BrokerSettings { node, values }.into());
        }
        for id in &self.deletion_order {
            records.push(
                record::TopicRemoved {
                    topic: id.0.into_bytes(),
                }
                .into(),
            );
        }
        let mut topics: Vec<_> = self.topics().collect();
        topics.sort_unstable_by_key(|topic| &topic.name);
        for topic in topics {
            let id = topic.id.0.into_bytes();
            records.push(
                record::TopicAdded {
                    topic: id,
                    name: topic.name.to_string(),
                }
                .into(),
            );
            if !topic.overrides.is_empty() {
                let values = Vec::from_iter(topic.overrides.clone());
                records.push(record::TopicSettings { topic: id, values }.into());
            }
            for (index, partition) in (0..).zip(&topic.partitions) {
                records.push(partition.to_record(topic.id, index).into());
            }
        }
        records
    }
}

fn topic_id(bytes: Id) -> TopicId {
    TopicId(Uuid::from_bytes(bytes))
}

fn lookalike_key(name: &str) -> Option<String> {
    name.contains(['.', '_']).then(|| name.replace('.', "_"))
}
