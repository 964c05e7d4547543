//! Applies Kafka's metadata records to a [`KraftImage`]. Unknown tagged fields are skipped, and an
//! unknown type or version is an error.

use super::error::KraftError;
use super::image::{
    FRAME_VERSION, KraftBroker, KraftImage, KraftPartition, KraftTopic, kind, resource,
};
use crate::metadata::record::{Acl, Id, Scram};
use crate::protocol::fields::{FieldReader, FormatError};

/// The default of a PartitionChangeRecord's leader.
const NO_LEADER_CHANGE: i32 = -2;
/// The states of a migration from ZooKeeper in which none is under way: none, and finished.
const SETTLED_MIGRATION_STATES: [i8; 2] = [0, 3];

/// A record's type and version, and a reader of its fields.
pub(super) fn open(value: &[u8]) -> Result<(usize, usize, FieldReader<'_>), KraftError> {
    let mut fields = FieldReader::flexible(value);
    let (frame, kind, version) = (fields.varint()?, fields.varint()?, fields.varint()?);
    let newest = match kind {
        kind::REGISTER_BROKER => Some(4),
        kind::BROKER_CHANGE => Some(3),
        kind::PARTITION | kind::PARTITION_CHANGE => Some(2),
        // Kafka has retired these numbers.
        6 | 13 | 16 => None,
        _ => (kind <= kind::UNREGISTER_CONTROLLER).then_some(0),
    };
    match frame == FRAME_VERSION && Some(version) <= newest {
        true => Ok((kind, version, fields)),
        false => Err(KraftError::UnknownRecord { kind, version }),
    }
}

impl KraftImage {
    /// Applies a record that neither begins nor ends a metadata transaction.
    pub(super) fn apply(&mut self, value: &[u8]) -> Result<(), KraftError> {
        let (kind, version, mut reader) = open(value)?;
        let fields = &mut reader;
        match kind {
            kind::REGISTER_BROKER => self.register_broker(version, fields)?,
            kind::UNREGISTER_BROKER => _ = self.brokers.remove(&fields.i32()?),
            kind::TOPIC => {
                let (name, partitions) = (text(fields)?, Default::default());
                let topic = KraftTopic { name, partitions };
                if self.topics.insert(fields.fixed()?, topic).is_some() {
                    return Err(KraftError::inconsistent("a topic id is used twice"));
                }
            }
            kind::REMOVE_TOPIC => {
                let topic = self.topics.remove(&fields.fixed()?).ok_or_else(no_topic)?;
                self.configs.remove(&(resource::TOPIC, topic.name));
            }
            kind::PARTITION => {
                let (index, topic): (_, Id) = (fields.i32()?, fields.fixed()?);
                let topic = self.topics.get_mut(&topic).ok_or_else(no_topic)?;
                topic.partitions.insert(index, partition(version, fields)?);
            }
            kind::PARTITION_CHANGE => {
                let (index, topic): (_, Id) = (fields.i32()?, fields.fixed()?);
                let topic = self.topics.get_mut(&topic);
                let partition = topic.and_then(|topic| topic.partitions.get_mut(&index));
                change_partition(partition.ok_or_else(no_topic)?, fields)?;
            }
            kind::CLEAR_ELR => {
                let name = text(fields)?;
                let topics = self.topics.values_mut();
                for topic in topics.filter(|topic| name.is_empty() || topic.name == name) {
                    let with_elr = topic
                        .partitions
                        .values_mut()
                        .filter(|it| !it.elr.is_empty());
                    for partition in with_elr {
                        partition.elr.clear();
                        partition.partition_epoch = partition.partition_epoch.saturating_add(1);
                    }
                }
            }
            kind::CONFIG => self.set_config(fields)?,
            kind::ACL => _ = self.acls.insert(fields.fixed()?, acl(fields)?),
            kind::REMOVE_ACL => _ = self.acls.remove(&fields.fixed()?),
            kind::SCRAM => {
                let (user, scram) = (text(fields)?, scram(fields)?);
                self.credentials.insert((user, scram.mechanism), scram);
            }
            kind::REMOVE_SCRAM => _ = self.credentials.remove(&(text(fields)?, byte(fields)?)),
            kind::CLIENT_QUOTA => self.set_quota(fields)?,
            kind::FEATURE_LEVEL => match (text(fields)?, fields.i16()?) {
                (name, 0) => _ = self.features.remove(&name),
                (name, level) => _ = self.features.insert(name, level),
            },
            kind::PRODUCER_IDS => {
                let (_broker, _broker_epoch) = (fields.i32()?, fields.i64()?);
                self.next_producer_id = self.next_producer_id.max(fields.i64()?);
            }
            kind::DELEGATION_TOKEN => {
                let (_owner, _requester) = (text(fields)?, text(fields)?);
                let (_renewers, _times) = (fields.array(text)?, fields.fixed::<24>()?);
                self.tokens.insert(text(fields)?);
            }
            kind::REMOVE_DELEGATION_TOKEN => _ = self.tokens.remove(&text(fields)?),
            kind::ZK_MIGRATION_STATE => {
                self.is_migrating_from_zookeeper =
                    !SETTLED_MIGRATION_STATES.contains(&byte(fields)?);
            }
            // Every node is stopped, and registers again.
            kind::FENCE_BROKER
            | kind::UNFENCE_BROKER
            | kind::BROKER_CHANGE
            | kind::REGISTER_CONTROLLER
            | kind::UNREGISTER_CONTROLLER
            | kind::NO_OP => {}
            _ => return Err(KraftError::UnknownRecord { kind, version }),
        }
        Ok(())
    }

    fn register_broker(
        &mut self,
        version: usize,
        fields: &mut FieldReader<'_>,
    ) -> Result<(), FormatError> {
        let node = fields.i32()?;
        if version >= 2 {
            let _is_zookeeper_broker = byte(fields)?;
        }
        let (_incarnation, epoch) = (fields.fixed::<16>()?, fields.i64()?);
        // An endpoint has a name and a host, and a feature a name. Both end in two 16-bit numbers.
        for strings in [2, 1] {
            fields.array(|item| {
                (0..strings).try_for_each(|_| item.nullable_text().map(drop))?;
                item.fixed::<4>()?;
                item.tagged_field().map(drop)
            })?;
        }
        let rack = nullable_text(fields)?;
        self.brokers.insert(node, KraftBroker { epoch, rack });
        Ok(())
    }

    fn set_config(&mut self, fields: &mut FieldReader<'_>) -> Result<(), FormatError> {
        let (resource, key) = ((byte(fields)?, text(fields)?), text(fields)?);
        let values = self.configs.entry(resource.clone()).or_default();
        match nullable_text(fields)? {
            Some(value) => values.insert(key, value),
            None => values.remove(&key),
        };
        if values.is_empty() {
            self.configs.remove(&resource);
        }
        Ok(())
    }

    fn set_quota(&mut self, fields: &mut FieldReader<'_>) -> Result<(), FormatError> {
        let mut entity = fields.array(|part| {
            let component = (text(part)?, nullable_text(part)?);
            part.tagged_field().map(|_| component)
        })?;
        entity.sort_unstable();
        let (key, bits) = ((entity, text(fields)?), fields.i64()?.cast_unsigned());
        match byte(fields)? {
            0 => self.quotas.insert(key, bits),
            _ => self.quotas.remove(&key),
        };
        Ok(())
    }
}

fn no_topic() -> KraftError {
    KraftError::inconsistent("a record names a topic or a partition that does not exist")
}

fn partition(version: usize, fields: &mut FieldReader<'_>) -> Result<KraftPartition, FormatError> {
    let mut partition = KraftPartition {
        replicas: fields.array(FieldReader::i32)?,
        isr: fields.array(FieldReader::i32)?,
        removing: fields.array(FieldReader::i32)?,
        adding: fields.array(FieldReader::i32)?,
        leader: fields.i32()?,
        leader_epoch: fields.i32()?,
        partition_epoch: fields.i32()?,
        ..KraftPartition::default()
    };
    if version >= 1 {
        partition.directories = fields.array(FieldReader::fixed)?;
        if partition.directories.iter().all(|id| *id == Id::default()) {
            partition.directories.clear();
        }
    }
    fields.tags(|tag, mut field| match tag {
        1 => replace(&mut partition.elr, field.array(FieldReader::i32)),
        _ => Ok(()),
    })?;
    Ok(partition)
}

/// The record holds no epochs. They follow from the number and the kind of the changes.
fn change_partition(
    partition: &mut KraftPartition,
    fields: &mut FieldReader<'_>,
) -> Result<(), FormatError> {
    partition.partition_epoch = partition.partition_epoch.saturating_add(1);
    fields.tags(|tag, mut field| match tag {
        0 => replace(&mut partition.isr, field.array(FieldReader::i32)),
        1 => field.i32().map(|leader| {
            if leader != NO_LEADER_CHANGE {
                partition.leader = leader;
                partition.leader_epoch = partition.leader_epoch.saturating_add(1);
            }
        }),
        2 => replace(&mut partition.replicas, field.array(FieldReader::i32)),
        3 => replace(&mut partition.removing, field.array(FieldReader::i32)),
        4 => replace(&mut partition.adding, field.array(FieldReader::i32)),
        6 => replace(&mut partition.elr, field.array(FieldReader::i32)),
        8 => replace(&mut partition.directories, field.array(FieldReader::fixed)),
        _ => Ok(()),
    })
}

/// A null list means no change.
fn replace<T>(list: &mut Vec<T>, read: Result<Vec<T>, FormatError>) -> Result<(), FormatError> {
    match read {
        Err(FormatError::Null) => Ok(()),
        read => read.map(|new| *list = new),
    }
}

fn acl(fields: &mut FieldReader<'_>) -> Result<Acl, FormatError> {
    Ok(Acl {
        resource_type: byte(fields)?,
        name: text(fields)?,
        pattern_type: byte(fields)?,
        principal: text(fields)?,
        host: text(fields)?,
        operation: byte(fields)?,
        permission: byte(fields)?,
        exists: true,
    })
}

fn scram(fields: &mut FieldReader<'_>) -> Result<Scram, FormatError> {
    Ok(Scram {
        mechanism: byte(fields)?,
        salt: fields.bytes()?.into(),
        stored_key: fields.bytes()?.into(),
        server_key: fields.bytes()?.into(),
        iterations: fields.i32()?.cast_unsigned(),
    })
}

fn byte(fields: &mut FieldReader<'_>) -> Result<i8, FormatError> {
    fields.fixed().map(i8::from_be_bytes)
}

pub(super) fn text(fields: &mut FieldReader<'_>) -> Result<String, FormatError> {
    fields.string().map(|text| text.to_string())
}

fn nullable_text(fields: &mut FieldReader<'_>) -> Result<Option<String>, FormatError> {
    Ok(fields.nullable_string()?.map(|text| text.to_string()))
}
