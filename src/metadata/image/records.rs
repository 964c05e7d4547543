//! Applies records to an image, and turns an image back into the records of a snapshot.

use std::sync::Arc;

use uuid::Uuid;

use super::{ClusterImage, RegisteredBroker, collision_key};
use crate::config::{Layers, Overrides, TopicConfig};
use crate::metadata::record::{self, Id, Record};
use crate::metadata::remote_log::RemoteLog;
use crate::metadata::topic::{PartitionState, Topic, configured_min_isr, effective_overrides};
use crate::protocol::{NodeId, PartitionId, TopicId};

/// How many topic deletions the image remembers. The folder of a topic whose deletion is forgotten
/// is set aside instead of removed.
const REMEMBERED_DELETIONS: usize = 100_000;

/// A record that contradicts the image, such as a partition of an unknown topic.
#[derive(Debug, thiserror::Error)]
#[error("a record does not fit the metadata before it: {0:?}")]
pub struct InapplicableRecord(Box<Record>);

impl ClusterImage {
    fn config_for(&self, name: &str, overrides: &Overrides) -> Arc<TopicConfig> {
        let overrides = &*effective_overrides(name, overrides);
        if overrides.is_empty() {
            return self.default_config.clone();
        }
        Arc::new(TopicConfig::resolve(&Layers {
            topic: overrides,
            ..self.layers()
        }))
    }

    /// Applies one record. After an error the image is unchanged.
    pub fn apply(&mut self, record: &Record) -> Result<(), InapplicableRecord> {
        self.try_apply(record)
            .ok_or_else(|| InapplicableRecord(Box::new(record.clone())))
    }

    fn try_apply(&mut self, record: &Record) -> Option<()> {
        match record {
            Record::ClusterCreated(founded) => self.cluster_id = founded.cluster_id.as_str().into(),
            Record::ClusterNamed(named) => self.cluster_name = Some(named.name.as_str().into()),
            Record::Recovered(recovered) => self.recovery = Some(recovered.clone()),
            Record::KafkaOrigin(origin) => self.kafka_origin = Some(Arc::new(origin.clone())),
            Record::Registration(registration) => {
                let (id, registration) = (NodeId(registration.node), registration.clone());
                let incarnation = self.node(id).and_then(|old| old.incarnation.clone());
                let is_broker = self.node(id).is_none_or(|old| old.is_broker);
                Arc::make_mut(&mut self.brokers).insert(
                    id,
                    RegisteredBroker {
                        id,
                        is_broker,
                        registration,
                        incarnation,
                    },
                );
            }
            Record::BrokerIncarnation(incarnation) => {
                let broker = Arc::make_mut(&mut self.brokers).get_mut(&NodeId(incarnation.node))?;
                (broker.incarnation, broker.is_broker) = (Some(incarnation.clone()), true);
                self.resolve_min_isr();
            }
            Record::DedicatedController(controller) => {
                let node = Arc::make_mut(&mut self.brokers).get_mut(&NodeId(controller.node))?;
                node.is_broker = false;
            }
            Record::FeatureLevel(feature) => {
                Arc::make_mut(&mut self.features).insert(feature.name.clone(), feature.clone());
            }
            Record::GroupSettings(record::GroupSettings { group, values }) => match &values[..] {
                [] => _ = self.group_settings.remove_mut(group),
                _ => (self.group_settings)
                    .insert_mut(group.clone(), values.iter().cloned().collect()),
            },
            Record::Unregistered(gone) => {
                Arc::make_mut(&mut self.brokers).remove(&NodeId(gone.node))?;
                self.resolve_min_isr();
            }
            Record::Voters(voters) => self.voter_count = voters.count,
            Record::TopicAdded(added) => self.add_topic(topic_id(added.topic), &added.name)?,
            Record::Partition(partition) => self.set_partition(partition)?,
            Record::TopicRemoved(removed) => self.remove_topic(topic_id(removed.topic)),
            Record::TopicSettings(settings) => {
                let overrides = settings.values.iter().cloned().collect();
                let name = &self.topic_by_id(topic_id(settings.topic))?.name;
                let config = self.config_for(name, &overrides);
                let min_isr = configured_min_isr(&overrides).or(self.broker_min_isr);
                let topic = self.topic_mut(topic_id(settings.topic))?;
                topic.configured_min_isr = min_isr;
                (topic.overrides, topic.config) = (overrides, config);
            }
            Record::BrokerSettings(settings) => {
                let values = settings.values.iter().cloned().collect();
                Arc::make_mut(&mut self.broker_settings).insert(settings.node.map(NodeId), values);
                if settings
                    .node
                    .is_none_or(|node| node == self.local.node_id.0)
                {
                    self.local = Arc::new(self.local.with_dynamic(&self.layers()));
                }
                self.default_config = Arc::new(TopicConfig::resolve(&self.layers()));
                let configs = self
                    .topics()
                    .map(|topic| (topic.id, self.config_for(&topic.name, &topic.overrides)));
                for (id, config) in configs.collect::<Vec<_>>() {
                    self.topic_mut(id)?.config = config;
                }
                self.resolve_min_isr();
            }
            Record::RemoteBounds(bounds) => {
                let id = topic_id(bounds.topic);
                self.change_remote_log(id, bounds.index, |log| log.set_bounds(bounds))?;
            }
            Record::RemoteSegment(segment) => {
                let id = topic_id(segment.topic);
                self.change_remote_log(id, segment.index, |log| log.insert(segment))?;
            }
            Record::RemoteDeletion(deletion) => {
                match (topic_id(deletion.topic), deletion.is_done) {
                    (id, true) => _ = self.remote_deletions.remove_mut(&id),
                    (id, false) => self.remote_deletions.insert_mut(id, deletion.name.clone()),
                }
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
        let of_broker = |broker: &RegisteredBroker| {
            configured_min_isr(self.broker_settings(Some(broker.id)))
                .or(configured_min_isr(self.broker_settings(None)))
                .or(broker
                    .incarnation
                    .as_ref()
                    .and_then(|incarnation| incarnation.min_isr))
        };
        let default = self.nodes().filter_map(of_broker).max();
        if default != std::mem::replace(&mut self.broker_min_isr, default) {
            for id in self.by_id.keys().copied().collect::<Vec<_>>() {
                if let Some(topic) = self.topic_mut(id) {
                    topic.configured_min_isr = configured_min_isr(&topic.overrides).or(default);
                }
            }
        }
    }

    pub(super) fn topic_mut(&mut self, id: TopicId) -> Option<&mut Topic> {
        self.history.push(id, self.by_id.size());
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    fn change_remote_log(
        &mut self,
        id: TopicId,
        index: i32,
        change: impl FnOnce(&mut RemoteLog),
    ) -> Option<()> {
        self.partition(PartitionId { topic: id, index })?;
        let logs = &mut self.topic_mut(id)?.remote_logs;
        let mut log = logs.get(&index).cloned().unwrap_or_default();
        let old_count = log.len();
        change(&mut log);
        let new_count = log.len();
        logs.insert_mut(index, log);
        self.remote_segment_count = self.remote_segment_count - old_count + new_count;
        Some(())
    }

    fn set_partition(&mut self, partition: &record::Partition) -> Option<()> {
        let partitions = &mut self.topic_mut(topic_id(partition.topic))?.partitions;
        let (index, state) = (
            partition.index as usize,
            PartitionState::from_record(partition),
        );
        let replicas = state.replicas.clone();
        let old_replicas = if index == partitions.len() {
            partitions.push(state);
            Vec::new()
        } else {
            std::mem::replace(partitions.get_mut(index)?, state).replicas
        };
        if replicas != old_replicas {
            let load = Arc::make_mut(&mut self.load);
            load.remove_partition(&old_replicas);
            load.add_partition(&replicas);
        }
        Some(())
    }

    fn add_topic(&mut self, id: TopicId, name: &str) -> Option<()> {
        if self.by_id.contains_key(&id) || self.by_name.contains_key(name) {
            return None;
        }
        let name: Arc<str> = name.into();
        if let Some(key) = collision_key(&name) {
            self.by_collision_key.insert_mut(key, name.clone());
        }
        self.by_name.insert_mut(name.clone(), id);
        let config = self.config_for(&name, Layers::NONE.topic);
        let topic = Topic {
            id,
            name,
            partitions: Vec::new(),
            overrides: Overrides::new(),
            config,
            remote_logs: Default::default(),
            configured_min_isr: self.broker_min_isr,
        };
        self.history.push(id, self.by_id.size());
        self.by_id.insert_mut(id, Arc::new(topic));
        Some(())
    }

    /// The topic need not exist, which lets a snapshot carry past deletions.
    fn remove_topic(&mut self, id: TopicId) {
        let name = self.topic_by_id(id).map(|topic| topic.name.clone());
        if let Some(topic) = self.topic_by_id(id).cloned() {
            self.deleted_names.insert_mut(topic.name.clone());
            self.remote_segment_count -= topic
                .remote_logs
                .values()
                .map(RemoteLog::len)
                .sum::<usize>();
            let load = Arc::make_mut(&mut self.load);
            (topic.partitions.iter()).for_each(|state| load.remove_partition(&state.replicas));
            self.history.push(id, self.by_id.size());
            self.by_id.remove_mut(&id);
            self.by_name.remove_mut(&topic.name);
            if let Some(key) = collision_key(&topic.name) {
                self.by_collision_key.remove_mut(&key);
            }
        }
        self.deleted.insert_mut(id);
        let number = self.deletion_order.last().map_or(0, |(last, _)| last + 1);
        self.deletion_order.insert_mut(number, (id, name));
        if self.deletion_order.size() > REMEMBERED_DELETIONS
            && let Some((&number, (oldest, name))) = self.deletion_order.first()
        {
            self.deleted.remove_mut(oldest);
            name.as_ref().map(|it| self.deleted_names.remove_mut(it));
            self.deletion_order.remove_mut(&number);
        }
    }

    /// Records that rebuild this image from an empty one. Equal images give equal records.
    pub fn to_records(&self) -> Vec<Record> {
        let mut records: Vec<Record> = vec![
            record::ClusterCreated {
                cluster_id: self.cluster_id.to_string(),
            }
            .into(),
            record::ProducerIds {
                next: self.next_producer_id,
            }
            .into(),
        ];
        let name = self.cluster_name.as_deref().map(str::to_owned);
        records.extend(name.map(|name| record::ClusterNamed { name }.into()));
        records.extend(self.recovery.clone().map(Record::from));
        records.extend(self.kafka_origin().cloned().map(Record::from));
        if self.voter_count != 1 {
            let count = self.voter_count;
            records.push(record::Voters { count }.into());
        }
        records.extend(self.features.values().cloned().map(Record::from));
        for broker in self.nodes() {
            records.push(broker.registration.clone().into());
            records.extend(broker.incarnation.clone().map(Record::from));
            let node = broker.id.0;
            records
                .extend((!broker.is_broker).then(|| record::DedicatedController { node }.into()));
        }
        for (group, values) in &self.group_settings {
            let (group, values) = (group.clone(), Vec::from_iter(values.clone()));
            records.push(record::GroupSettings { group, values }.into());
        }
        for (node, values) in self.broker_settings.iter() {
            let (node, values) = (node.map(|node| node.0), Vec::from_iter(values.clone()));
            records.push(record::BrokerSettings { node, values }.into());
        }
        for (id, _) in self.deletion_order.values() {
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
            for (&index, log) in &topic.remote_logs {
                records.extend(log.to_records(PartitionId {
                    topic: topic.id,
                    index,
                }));
            }
        }
        for (id, name) in &self.remote_deletions {
            let (topic, name, is_done) = (id.0.into_bytes(), name.clone(), false);
            records.push(
                record::RemoteDeletion {
                    topic,
                    name,
                    is_done,
                }
                .into(),
            );
        }
        records.extend(self.access.to_records());
        records
    }
}

fn topic_id(bytes: Id) -> TopicId {
    TopicId(Uuid::from_bytes(bytes))
}
