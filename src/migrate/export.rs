//! Turns our metadata into Kafka's. No I/O. The result depends only on the replicated metadata, so
//! controllers with the same log give the same.

use super::acls;
use super::error::MigrateError;
use super::import::CLIENT_FEATURES;
use super::kraft::{
    KraftBroker, KraftImage, KraftPartition, KraftTopic, METADATA_VERSION, resource,
};
use crate::metadata::record::{self, KafkaOrigin, Record};
use crate::metadata::{ClusterImage, TRANSACTIONS_TOPIC};
use crate::protocol::LeaderEpoch;

const ELR_VERSION: &str = "eligible.leader.replicas.version";
/// The levels of `metadata.version` that add SCRAM, and Kafka 4.0's features.
const WITH_SCRAM: i16 = 11;
const KAFKA_4_0: i16 = 25;

/// Our markers can bear a coordinator epoch above the leader epoch of their coordinator's partition.
/// Kafka's bear that leader epoch, and would be fenced without this jump.
const COORDINATOR_EPOCH_GAP: i32 = 1_000_000;

/// More entries than a deposed leader can have uncommitted, since it makes one decision at a time.
const EPOCHS_PER_TERM: u64 = 16;
/// The epochs that are set aside for the logs of one hand-back.
const LOG_EPOCHS: i32 = 1 << 26;

/// The epoch of the log that a controller writes, and the epoch that its quorum starts from.
///
/// Each controller writes the metadata as it has it, as a log of one epoch that grows with its own
/// term and index. Kafka's election then chooses as ours would, and the others copy the winner's log.
pub fn epochs(
    image: &ClusterImage,
    term: u64,
    index: u64,
) -> Result<(LeaderEpoch, LeaderEpoch), MigrateError> {
    let (before, first_index) = image
        .kafka_origin()
        .map_or((0, 0), |it| (it.epoch, it.first_index));
    let progress =
        (term.saturating_mul(EPOCHS_PER_TERM)).saturating_add(index.saturating_sub(first_index));
    match (i32::try_from(progress), before.checked_add(2 * LOG_EPOCHS)) {
        (Ok(progress @ ..LOG_EPOCHS), Some(_)) => Ok((
            LeaderEpoch(before + 1 + progress),
            LeaderEpoch(before + 1 + LOG_EPOCHS),
        )),
        _ => Err(MigrateError::new(
            "the metadata has changed too often for Kafka's 32-bit epochs",
        )),
    }
}

/// What changes on the way is added to `notes`, and what would widen access is an error.
pub fn to_kafka(image: &ClusterImage, notes: &mut Vec<String>) -> Result<KraftImage, MigrateError> {
    if let Some(topic) = image.topics().find(|it| it.config.is_tiered) {
        return Err(MigrateError::new(format!(
            "the topic {} is tiered, and Kafka's plug-ins cannot read our remote store",
            topic.name
        )));
    }
    let mut kafka = KraftImage::default();
    set_features(&mut kafka, image);
    for broker in image.brokers() {
        let (epoch, rack) = (broker.epoch(), broker.rack().map(str::to_owned));
        kafka
            .brokers
            .insert(broker.id.0, KraftBroker { epoch, rack });
    }
    for kept in image.kafka_origin().into_iter().flat_map(|it| &it.settings) {
        let setting = [(kept.key.clone(), kept.value.clone())];
        configure(&mut kafka, kept.resource_type, &kept.resource, setting);
    }
    for record in image.to_records() {
        add(&mut kafka, record, notes)?;
    }
    Ok(kafka)
}

/// The levels stay those that Kafka had, so that the same release can start again.
fn set_features(kafka: &mut KraftImage, image: &ClusterImage) {
    let before = image
        .kafka_origin()
        .map(|it: &KafkaOrigin| it.features.clone());
    kafka.features.extend(before.unwrap_or_default());
    let level = kafka
        .features
        .entry(METADATA_VERSION.to_owned())
        .or_insert(KAFKA_4_0);
    if image.has_users() {
        *level = WITH_SCRAM.max(*level);
    }
    if *level >= KAFKA_4_0 {
        let levels = CLIENT_FEATURES.map(|name| (name.to_owned(), image.feature_level(name)));
        kafka.features.extend(levels);
        kafka.features.retain(|_, level| *level > 0);
    }
}

fn add(
    kafka: &mut KraftImage,
    record: Record,
    notes: &mut Vec<String>,
) -> Result<(), MigrateError> {
    let level = kafka.feature_level(METADATA_VERSION);
    match record {
        Record::TopicAdded(record::TopicAdded { topic, name }) => {
            let partitions = Default::default();
            kafka.topics.insert(topic, KraftTopic { name, partitions });
        }
        Record::Partition(partition) => add_partition(kafka, partition, notes),
        Record::TopicSettings(settings) => {
            let name = kafka.topics[&settings.topic].name.clone();
            configure(kafka, resource::TOPIC, &name, settings.values);
        }
        // An impossible node id holds Hayase's own secrets.
        Record::BrokerSettings(settings) if settings.node.is_none_or(|node| node >= 0) => {
            let name = settings.node.map(|it| it.to_string()).unwrap_or_default();
            configure(kafka, resource::BROKER, &name, settings.values);
        }
        Record::GroupSettings(settings) if level >= KAFKA_4_0 => {
            configure(kafka, resource::GROUP, &settings.group, settings.values);
        }
        Record::GroupSettings(record::GroupSettings { group, .. }) => {
            notes.push(format!(
                "group {group} loses its settings, which need Kafka 4.0"
            ));
        }
        Record::ProducerIds(ids) => kafka.next_producer_id = ids.next,
        Record::User(user) => {
            let by_mechanism = |it: record::Scram| ((user.name.clone(), it.mechanism), it);
            kafka
                .credentials
                .extend(user.credentials.into_iter().map(by_mechanism));
        }
        Record::Acl(acl) => {
            let acl = acls::export(acl, level, notes)?;
            // Kafka reserves the lowest ids.
            let id = (1 << 64) + kafka.acls.len() as u128;
            kafka.acls.insert(id.to_be_bytes(), acl);
        }
        Record::Quota(record::Quota { mut entity, values }) => {
            entity.sort_unstable();
            let by_key = |(key, bits)| ((entity.clone(), key), bits);
            kafka.quotas.extend(values.into_iter().map(by_key));
        }
        _ => {}
    }
    Ok(())
}

fn configure(
    kafka: &mut KraftImage,
    resource_type: i8,
    name: &str,
    values: impl IntoIterator<Item = (String, String)>,
) {
    for (key, value) in values {
        let resource = (resource_type, name.to_owned());
        kafka
            .configs
            .entry(resource)
            .or_default()
            .insert(key, value);
    }
}

fn add_partition(kafka: &mut KraftImage, ours: record::Partition, notes: &mut Vec<String>) {
    let has_elr = kafka.feature_level(ELR_VERSION) > 0;
    let topic = kafka
        .topics
        .get_mut(&ours.topic)
        .expect("a topic precedes its partitions");
    let is_whole = |node: &i32| {
        let is_only_copy = ours.replicas.len() == 1 && ours.last_known_elr.contains(node);
        ours.isr.contains(node) || ours.elr.contains(node) || is_only_copy
    };
    let mut isr = Vec::from_iter(ours.replicas.iter().copied().filter(is_whole));
    isr.sort_by_key(|node| Some(*node) != ours.leader);
    if isr.is_empty() {
        notes.push(format!(
            "no replica of {}-{} is known to have every record, so Kafka will wait for an unclean \
             election; to avoid that, run Hayase until the partition has a leader",
            topic.name, ours.index
        ));
    }
    // This is how Kafka leaves a partition once all its brokers are fenced. It elects any member of the
    // ELR that returns, but from an ISR only the last member.
    let elr = if has_elr {
        std::mem::take(&mut isr)
    } else {
        Vec::new()
    };
    let gap = if topic.name == TRANSACTIONS_TOPIC {
        COORDINATOR_EPOCH_GAP
    } else {
        1
    };
    let partition = KraftPartition {
        leader: -1,
        leader_epoch: ours.leader_epoch.saturating_add(gap),
        partition_epoch: ours.partition_epoch.saturating_add(1),
        replicas: ours.replicas,
        isr,
        elr,
        removing: ours.removing,
        adding: ours.adding,
        directories: Vec::new(),
    };
    topic.partitions.insert(ours.index.cast_signed(), partition);
}
