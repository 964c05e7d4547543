//! Turns Kafka's metadata into our records. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::acls;
use super::error::MigrateError;
use super::kraft::{KraftImage, KraftLog, KraftPartition, KraftTopic, METADATA_VERSION, resource};
use crate::config::{BrokerConfig, ConfigScope, Edit, Layers, Overrides};
use crate::metadata::record::{self, Id, KafkaSetting, Record};
use crate::metadata::{ClusterImage, FORMAT_FEATURE, check_topic_name};

/// The features whose level decides which protocols clients use, and so must not change under them.
pub const CLIENT_FEATURES: [&str; 2] = ["group.version", "transaction.version"];
const TIERED: &str = "remote.storage.enable";
/// Higher numbers come only from damage, and could overflow later.
const MAX_EPOCH: i32 = i32::MAX - (1 << 20);
const MAX_COUNT: i64 = 1 << 60;

/// The records of a new cluster's first snapshot, apart from its id. What has no effect in Hayase is
/// added to `notes`, and what it would be unsafe to lose is an error.
pub fn to_records(
    log: &KraftLog,
    config: &Arc<BrokerConfig>,
    notes: &mut Vec<String>,
) -> Result<Vec<Record>, MigrateError> {
    let kafka = &log.image;
    if kafka.is_migrating_from_zookeeper {
        return Err(MigrateError::new(
            "the migration from ZooKeeper is not finished; finish it first",
        ));
    }
    if !kafka.tokens.is_empty() {
        notes.push(format!(
            "delegation tokens are lost: {}",
            kafka.tokens.len()
        ));
    }
    // A broker epoch is an index of the log, and the next must be higher.
    let epochs = kafka.brokers.values().map(|broker| broker.epoch);
    let first_index = epochs.fold(log.end.0, i64::max);
    if first_index > MAX_COUNT || kafka.next_producer_id > MAX_COUNT {
        return Err(MigrateError::new(
            "a broker epoch or a producer id is out of range",
        ));
    }
    let mut importer = Importer {
        image: ClusterImage::empty(config.clone()),
        records: Vec::new(),
        kept: Vec::new(),
        notes,
    };
    let levels = CLIENT_FEATURES.map(|name| (name, kafka.feature_level(name)));
    for (name, level) in levels.into_iter().chain([(FORMAT_FEATURE, 2)]) {
        // Clients keep the levels with the highest epoch, which in Kafka is an offset of the log.
        let (name, epoch) = (name.to_owned(), first_index);
        importer.push(record::FeatureLevel { name, level, epoch })?;
    }
    let next = kafka.next_producer_id;
    importer.push(record::ProducerIds { next })?;
    importer.add_brokers(kafka, config)?;
    importer.add_settings(kafka, config)?;
    for (id, topic) in &kafka.topics {
        let settings = kafka.configs.get(&(resource::TOPIC, topic.name.clone()));
        importer.add_topic(*id, topic, settings)?;
    }
    importer.add_access(kafka)?;
    let origin = record::KafkaOrigin {
        epoch: log.epoch.0,
        first_index: first_index.max(0).unsigned_abs(),
        features: Vec::from_iter(kafka.features.clone()),
        settings: std::mem::take(&mut importer.kept),
    };
    importer.push(origin)?;
    Ok(importer.records)
}

struct Importer<'a> {
    /// The result of `records`, which shows that they can be applied.
    image: ClusterImage,
    records: Vec<Record>,
    kept: Vec<KafkaSetting>,
    notes: &'a mut Vec<String>,
}

impl Importer<'_> {
    fn push(&mut self, record: impl Into<Record>) -> Result<(), MigrateError> {
        let record = record.into();
        let refusal = |_| MigrateError::new(format!("Hayase would have to drop {record:?}"));
        self.image.apply(&record).map_err(refusal)?;
        self.records.push(record);
        Ok(())
    }

    /// Each broker is fenced, and keeps its epoch, by which it can show that Kafka stopped cleanly.
    fn add_brokers(
        &mut self,
        kafka: &KraftImage,
        config: &BrokerConfig,
    ) -> Result<(), MigrateError> {
        let is_absent = |node: i32| config.is_alone() && node != config.node_id.0;
        let partitions = kafka.topics.values().flat_map(|it| it.partitions.values());
        if let Some(other) = partitions
            .flat_map(|it| &it.replicas)
            .find(|it| is_absent(**it))
        {
            return Err(MigrateError::new(format!(
                "broker {other} has replicas, and these settings are those of a lone broker; set \
                 controller.quorum.voters on every node"
            )));
        }
        for (&node, broker) in kafka.brokers.iter().filter(|(node, _)| !is_absent(**node)) {
            self.push(record::Registration {
                node,
                epoch: broker.epoch,
                directory: record::ANY_DIRECTORY,
                rack: broker.rack.clone(),
                listeners: Vec::new(),
                fenced: true,
                shutting_down: false,
            })?;
        }
        Ok(())
    }

    /// The settings of everything but topics.
    fn add_settings(
        &mut self,
        kafka: &KraftImage,
        config: &BrokerConfig,
    ) -> Result<(), MigrateError> {
        for ((resource_type, name), given) in &kafka.configs {
            let node = name.parse().ok().filter(|node| *node >= 0);
            let (scope, owner) = match *resource_type {
                resource::TOPIC => continue,
                resource::GROUP => (Some(ConfigScope::Group), format!("group {name}")),
                resource::BROKER if name.is_empty() => {
                    (Some(ConfigScope::Cluster), "all brokers".into())
                }
                resource::BROKER => (node.map(|_| ConfigScope::Broker), format!("broker {name}")),
                _ => (None, format!("the client metrics subscription {name}")),
            };
            let (mut values, unusable) = self.check_settings(scope, given, &owner);
            if scope == Some(ConfigScope::Group) {
                values.extend(unusable);
                let group = name.clone();
                self.push(record::GroupSettings { group, values })?;
                continue;
            }
            let is_in_effect_here =
                scope.is_some() && node.map_or(config.is_broker(), |node| node == config.node_id.0);
            let mut in_effect = unusable.iter().filter(|_| is_in_effect_here);
            if let Some((key, _)) = in_effect.find(|(key, value)| config.needs_in_file(key, value))
            {
                return Err(MigrateError::new(format!(
                    "Hayase cannot apply the dynamic setting {key} of {owner}, which protects access \
                     or data; put the same value in the node's file, or delete the setting in Kafka"
                )));
            }
            self.kept
                .extend(unusable.into_iter().map(|(key, value)| KafkaSetting {
                    resource_type: *resource_type,
                    resource: name.clone(),
                    key,
                    value,
                }));
            if !values.is_empty() {
                self.push(record::BrokerSettings { node, values })?;
            }
        }
        Ok(())
    }

    /// Splits settings into those that a client could set in Hayase and the others, which it notes.
    fn check_settings(
        &mut self,
        scope: Option<ConfigScope>,
        given: &Overrides,
        owner: &str,
    ) -> (Settings, Settings) {
        let is_usable = |(key, value): &(String, String)| {
            let edit = Edit::Set(value.clone());
            scope.is_some_and(|it| {
                it.edit(&mut Overrides::new(), key, &edit, &Layers::NONE)
                    .is_ok()
            })
        };
        let (usable, unusable): (Settings, Settings) =
            given.clone().into_iter().partition(is_usable);
        self.notes.extend(unusable.iter().map(|(key, _)| {
            format!("the setting {key} of {owner} has no effect, and is kept for a hand-back")
        }));
        (usable, unusable)
    }

    fn add_topic(
        &mut self,
        id: Id,
        topic: &KraftTopic,
        settings: Option<&Overrides>,
    ) -> Result<(), MigrateError> {
        let name = &topic.name;
        let refusal = |problem: &str| MigrateError::new(format!("topic {name}: {problem}"));
        check_topic_name(name).map_err(|it| refusal(&it.message))?;
        self.push(record::TopicAdded {
            topic: id,
            name: name.clone(),
        })?;
        if let Some(given) = settings {
            if given
                .get(TIERED)
                .is_some_and(|it| it.trim().eq_ignore_ascii_case("true"))
            {
                return Err(refusal(
                    "it uses tiered storage, whose records Hayase cannot read",
                ));
            }
            // All stay with the topic, where an unknown value gets a replacement that loses nothing.
            self.check_settings(Some(ConfigScope::Topic), given, &format!("topic {name}"));
            let values = Vec::from_iter(given.clone());
            self.push(record::TopicSettings { topic: id, values })?;
        }
        for (expected, (&index, partition)) in (0..).zip(&topic.partitions) {
            if index != expected || !is_consistent(partition) {
                return Err(refusal(&format!(
                    "partition {expected} is missing or inconsistent"
                )));
            }
            self.push(leaderless(id, index, partition))?;
        }
        Ok(())
    }

    fn add_access(&mut self, kafka: &KraftImage) -> Result<(), MigrateError> {
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for ((name, _), scram) in &kafka.credentials {
            users.entry(name.clone()).or_default().push(scram.clone());
        }
        for (name, credentials) in users {
            self.push(record::User { name, credentials })?;
        }
        for acl in kafka.acls.values() {
            acls::check_import(acl, kafka.feature_level(METADATA_VERSION), self.notes)?;
            self.push(acl.clone())?;
        }
        let mut quotas = BTreeMap::<_, Vec<_>>::new();
        for ((entity, key), bits) in &kafka.quotas {
            quotas
                .entry(entity.clone())
                .or_default()
                .push((key.clone(), *bits));
        }
        let mut quotas = quotas.into_iter();
        quotas.try_for_each(|(entity, values)| self.push(record::Quota { entity, values }))
    }
}

type Settings = Vec<(String, String)>;

fn is_consistent(partition: &KraftPartition) -> bool {
    let replicas = BTreeSet::from_iter(&partition.replicas);
    let is_subset = |nodes: &Vec<i32>| {
        let distinct = BTreeSet::from_iter(nodes);
        distinct.len() == nodes.len() && distinct.is_subset(&replicas)
    };
    let lists = [
        &partition.replicas,
        &partition.isr,
        &partition.adding,
        &partition.removing,
    ];
    let epochs = [partition.leader_epoch, partition.partition_epoch];
    !replicas.is_empty()
        && lists.into_iter().all(is_subset)
        && epochs.iter().all(|epoch| (-1..MAX_EPOCH).contains(epoch))
}

/// The partition as it is once every broker is fenced. Those with every committed record are in the
/// ELR, from which the first to start is elected if Kafka stopped it cleanly.
fn leaderless(topic: Id, index: i32, partition: &KraftPartition) -> record::Partition {
    let is_whole = |node: &&i32| partition.isr.contains(node) || partition.elr.contains(node);
    record::Partition {
        topic,
        index: index.cast_unsigned(),
        leader: None,
        leader_epoch: partition.leader_epoch + 1,
        partition_epoch: partition.partition_epoch + 1,
        replicas: partition.replicas.clone(),
        isr: Vec::new(),
        elr: partition
            .replicas
            .iter()
            .filter(is_whole)
            .copied()
            .collect(),
        last_known_elr: Vec::new(),
        adding: partition.adding.clone(),
        removing: partition.removing.clone(),
    }
}
