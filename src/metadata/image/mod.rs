//! The cluster's metadata at one point of its log.

pub(super) mod access;
mod broker;
mod changes;
pub(super) mod features;
pub(super) mod load;
mod records;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::{HashTrieMapSync, HashTrieSetSync, RedBlackTreeMapSync};
use serde::{Deserialize, Serialize};

use self::access::AccessControl;
pub use self::broker::RegisteredBroker;
pub use self::changes::TopicChange;
use self::changes::TopicHistory;
use self::load::BrokerLoad;
use super::record::{FeatureLevel, KafkaOrigin, Recovered};
use super::topic::{PartitionState, Topic};
use crate::config::{BrokerConfig, Layers, Overrides, TopicConfig};
use crate::protocol::{NodeId, PartitionId, TopicId};

/// Every Produce and Fetch looks its topics up, so the hasher is a fast one.
type TopicMap<K, V> = HashTrieMapSync<K, V, foldhash::quality::RandomState>;

/// Counts the log entries that an image reflects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImageVersion(pub u64);

/// An immutable view of the metadata. A clone shares everything, and a change copies only the
/// topic that it touches, so an unchanged topic is the same `Arc` in the next image.
#[derive(Clone, Debug)]
pub struct ClusterImage {
    version: ImageVersion,
    cluster_id: Arc<str>,
    cluster_name: Option<Arc<str>>,
    recovery: Option<Recovered>,
    kafka_origin: Option<Arc<KafkaOrigin>>,
    brokers: Arc<BTreeMap<NodeId, RegisteredBroker>>,
    /// The seed is fixed, since no client chooses ids, so the order of topics is reproducible.
    by_id: HashTrieMapSync<TopicId, Arc<Topic>, foldhash::quality::FixedState>,
    by_name: TopicMap<Arc<str>, TopicId>,
    /// The topic names that contain `.` or `_`, by [`collision_key`].
    by_collision_key: TopicMap<String, Arc<str>>,
    history: TopicHistory,
    /// Over all partitions.
    load: Arc<BrokerLoad>,
    deleted: HashTrieSetSync<TopicId>,
    /// The names of those. A snapshot does not carry them.
    deleted_names: HashTrieSetSync<Arc<str>>,
    /// Numbered from the oldest. Dropping a queue of rpds could recurse once for each entry.
    deletion_order: RedBlackTreeMapSync<u64, (TopicId, Option<Arc<str>>)>,
    remote_deletions: RedBlackTreeMapSync<TopicId, String>,
    remote_segment_count: usize,
    /// The key `None` holds the defaults for every broker.
    broker_settings: Arc<BTreeMap<Option<NodeId>, Overrides>>,
    pub(super) group_settings: RedBlackTreeMapSync<String, Overrides>,
    features: Arc<BTreeMap<String, FeatureLevel>>,
    pub(super) access: AccessControl,
    next_producer_id: i64,
    voter_count: u32,
    /// The highest `min.insync.replicas` that is configured on any broker.
    broker_min_isr: Option<u32>,
    /// This node's settings, under the dynamic configs. The static ones are not replicated, but are
    /// inherited by each topic's `config`.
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
            cluster_name: None,
            recovery: None,
            kafka_origin: None,
            brokers: Arc::default(),
            by_id: Default::default(),
            by_name: TopicMap::default(),
            by_collision_key: TopicMap::default(),
            history: TopicHistory::default(),
            load: Arc::default(),
            deleted: HashTrieSetSync::new_sync(),
            deleted_names: HashTrieSetSync::new_sync(),
            deletion_order: RedBlackTreeMapSync::new_sync(),
            remote_deletions: RedBlackTreeMapSync::new_sync(),
            remote_segment_count: 0,
            broker_settings: Arc::default(),
            group_settings: RedBlackTreeMapSync::new_sync(),
            features: Arc::default(),
            access: AccessControl::default(),
            next_producer_id: 0,
            voter_count: 1,
            broker_min_isr: None,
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

    /// For the simulator, whose segments and limits are smaller than any setting allows.
    #[cfg(feature = "unstable-internals")]
    pub fn override_topic_config(&mut self, id: TopicId, config: TopicConfig) {
        if let Some(topic) = self.topic_mut(id) {
            topic.config = Arc::new(config);
        }
    }

    pub fn cluster_id(&self) -> &str {
        &self.cluster_id
    }

    /// The cluster's id as clients see it.
    pub fn public_cluster_id(&self) -> &str {
        self.cluster_name.as_deref().unwrap_or(&self.cluster_id)
    }

    /// The last recovery from a lost quorum.
    pub fn recovery(&self) -> Option<&Recovered> {
        self.recovery.as_ref()
    }

    /// `None` unless the cluster was taken over from Kafka.
    pub fn kafka_origin(&self) -> Option<&KafkaOrigin> {
        self.kafka_origin.as_deref()
    }

    /// Every registered broker, by id.
    pub fn brokers(&self) -> impl Iterator<Item = &RegisteredBroker> {
        self.nodes().filter(|node| node.is_broker)
    }

    pub fn broker(&self, id: NodeId) -> Option<&RegisteredBroker> {
        self.node(id).filter(|node| node.is_broker)
    }

    /// The brokers and the dedicated controllers, which register likewise and stay fenced.
    pub fn nodes(&self) -> impl Iterator<Item = &RegisteredBroker> {
        self.brokers.values()
    }

    pub fn node(&self, id: NodeId) -> Option<&RegisteredBroker> {
        self.brokers.get(&id)
    }

    /// Whether the node is an active broker, or a dedicated controller.
    pub fn is_at_work(&self, id: NodeId) -> bool {
        (self.node(id)).is_some_and(|node| node.is_active() || !node.is_broker)
    }

    /// See [`RegisteredBroker::is_active`].
    pub fn is_active(&self, id: NodeId) -> bool {
        self.broker(id).is_some_and(RegisteredBroker::is_active)
    }

    /// Whether the broker is to lead only where no other replica can.
    pub fn is_drained(&self, id: NodeId) -> bool {
        self.local.drained_brokers.contains(&id)
    }

    /// The first of `candidates` that is active, and if possible not drained.
    pub(super) fn best_leader(&self, candidates: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        let active = candidates.filter(|node| self.is_active(*node));
        active.min_by_key(|node| self.is_drained(*node))
    }

    /// Dedicated controllers count.
    pub fn has_several_brokers(&self) -> bool {
        self.brokers.len() > 1
    }

    pub fn voter_count(&self) -> usize {
        self.voter_count as usize
    }

    pub fn local(&self) -> &Arc<BrokerConfig> {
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

    pub fn topic_count(&self) -> usize {
        self.by_id.size()
    }

    pub(super) fn load(&self) -> &BrokerLoad {
        &self.load
    }

    pub fn topic_id(&self, name: &str) -> Option<TopicId> {
        self.by_name.get(name).copied()
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topic_by_id(self.topic_id(name)?)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    /// The topic whose name differs from `name` at most in `.` against `_`. Kafka allows only one
    /// of the two.
    pub(super) fn colliding_name(&self, name: &str) -> Option<&str> {
        self.by_collision_key
            .get(&collision_key(name)?)
            .map(|name| &**name)
    }

    /// Whether this topic's deletion is recorded. Only then may its folders be removed.
    pub fn was_deleted(&self, id: TopicId) -> bool {
        self.deleted.contains(&id)
    }

    /// Whether this node has lately seen the deletion of a topic with this name.
    pub fn was_name_deleted(&self, name: &str) -> bool {
        self.deleted_names.contains(name)
    }

    /// The deleted topics that may still have objects in the remote store, with their names.
    pub fn remote_deletions(&self) -> &RedBlackTreeMapSync<TopicId, String> {
        &self.remote_deletions
    }

    /// Over all partitions.
    pub fn remote_segment_count(&self) -> usize {
        self.remote_segment_count
    }

    pub(super) fn next_producer_id(&self) -> i64 {
        self.next_producer_id
    }
}

fn collision_key(name: &str) -> Option<String> {
    name.contains(['.', '_']).then(|| name.replace('.', "_"))
}
