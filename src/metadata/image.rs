//! The cluster's metadata at one point of its log.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::{HashTrieMapSync, HashTrieSetSync, QueueSync};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::access::Access;
use super::record::{self, Id, Record};
use super::topic::{MIN_ISR_KEY, PartitionState, Topic, given_min_isr, usual_min_isr};
use crate::config::{BrokerConfig, Description, Endpoint, Layers, Overrides, TopicConfig};
use crate::protocol::{NodeId, PartitionId, TopicId};

/// A folder of a topic that was deleted longer ago than this many deletions is set aside instead
/// of removed.
const REMEMBERED_DELETIONS: usize = 100_000;

/// Every Produce and Fetch looks its topics up, so the hasher is a fast one.
type Map<K, V> = HashTrieMapSync<K, V, foldhash::quality::RandomState>;

/// Counts the log entries that an image reflects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImageVersion(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broker {
    pub id: NodeId,
    pub(super) registration: record::Registration,
    run: Option<record::Run>,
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

    pub fn is_shutting_down(&self) -> bool {
        self.registration.shutting_down
    }

    /// Whether the broker may lead and be in an ISR.
    pub fn is_active(&self) -> bool {
        !self.is_fenced() && !self.is_shutting_down()
    }

    pub fn directory(&self) -> Uuid {
        Uuid::from_bytes(self.registration.directory)
    }

    pub(super) fn is_run(&self, incarnation: Id) -> bool {
        let run = self.run.as_ref();
        run.is_some_and(|run| run.incarnation == incarnation)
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
    pub(super) access: Access,
    next_producer_id: i64,
    voter_count: u32,
    /// The highest `min.insync.replicas` that any broker has been given.
    default_min_isr: Option<u32>,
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
            access: Access::default(),
            next_producer_id: 0,
            voter_count: 1,
            default_min_isr: None,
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

    /// See [`Broker::is_active`].
    pub fn is_active(&self, id: NodeId) -> bool {
        self.broker(id).is_some_and(Broker::is_active)
    }

    pub fn has_several_brokers(&self) -> bool {
        self.brokers.len() > 1
    }

    pub fn voter_count(&self) -> usize {
        self.voter_count as usize
    }

    pub fn local(&self) -> &BrokerConfig {
        &self.local
    }

    pub fn partition(&self, id: PartitionId) -> Option<(&Arc<Topic>, &PartitionState)> {
        let topic = self.topic_by_id(id.topic)?;
        Some((
            topic,
            topic.partitions.get(usize::try_from(id.index).ok()?)?,
        ))
    }

    pub fn topics_by_name(&self) -> Vec<&Arc<Topic>> {
        let mut topics: Vec<_> = self.topics().collect();
        topics.sort_unstable_by_key(|topic| &topic.name);
        topics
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

    /// Every setting of a topic with these overrides and this replication factor.
    pub fn describe_topic(&self, overrides: &Overrides, factor: usize) -> Vec<Description> {
        let layers = Layers {
            topic: overrides,
            ..self.layers()
        };
        let mut settings = layers.describe_topic();
        let min_isr = given_min_isr(overrides).or(self.default_min_isr);
        for setting in settings.iter_mut().filter(|it| it.name == MIN_ISR_KEY) {
            setting.value = Some(min_isr.unwrap_or(usual_min_isr(factor)).to_string());
        }
        settings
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
                let run = self.broker(id).and_then(|old| old.run.clone());
                Arc::make_mut(&mut self.brokers).insert(
                    id,
                    Broker {
                        id,
                        registration,
                        run,
                    },
                );
            }
            Record::Run(run) => {
                let broker = Arc::make_mut(&mut self.brokers).get_mut(&NodeId(run.node))?;
                broker.run = Some(run.clone());
                self.resolve_min_isr();
            }
            Record::Unregistered(gone) => {
                Arc::make_mut(&mut self.brokers).remove(&NodeId(gone.node))?;
                self.resolve_min_isr();
            }
            Record::Voters(voters) => self.voter_count = voters.count,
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
                let min_isr = given_min_isr(&overrides).or(self.default_min_isr);
                let topic = self.topic_mut(topic_id(settings.topic))?;
                topic.given_min_isr = min_isr;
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
                self.resolve_min_isr();
            }
            Record::User(user) => self.access.set_user(user)?,
            Record::Acl(acl) => self.access.set_acl(acl)?,
            Record::Quota(quota) => self.access.set_quota(quota)?,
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

    fn resolve_min_isr(&mut self) {
        let of_broker = |broker: &Broker| {
            given_min_isr(self.broker_settings(Some(broker.id)))
                .or(given_min_isr(self.broker_settings(None)))
                .or(broker.run.as_ref().and_then(|run| run.min_isr))
        };
        let default = self.brokers().filter_map(of_broker).max();
        if default != std::mem::replace(&mut self.default_min_isr, default) {
            for id in self.by_id.keys().copied().collect::<Vec<_>>() {
                if let Some(topic) = self.topic_mut(id) {
                    topic.given_min_isr = given_min_isr(&topic.overrides).or(default);
                }
            }
        }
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
            given_min_isr: self.default_min_isr,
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
        if self.voter_count != 1 {
            let count = self.voter_count;
            records.push(record::Voters { count }.into());
        }
        for broker in self.brokers() {
            records.push(broker.registration.clone().into());
            records.extend(broker.run.clone().map(Record::from));
        }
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
        for topic in self.topics_by_name() {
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
        records.extend(self.access.to_records());
        records
    }
}

fn topic_id(bytes: Id) -> TopicId {
    TopicId(Uuid::from_bytes(bytes))
}

fn lookalike_key(name: &str) -> Option<String> {
    name.contains(['.', '_']).then(|| name.replace('.', "_"))
}
