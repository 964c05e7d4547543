//! Turns a [`KraftImage`] into Kafka's metadata records. Each is written in the oldest version that
//! can hold it, which every later Kafka reads.

use bytes::{BufMut, Bytes, BytesMut};

use super::image::{FRAME_VERSION, KraftImage, KraftPartition, METADATA_VERSION, kind};
use crate::metadata::record::Id;
use crate::protocol::fields::{FormatError, put_compact_bytes, put_compact_string, put_varint};

#[derive(Default)]
struct RecordWriter {
    buffer: BytesMut,
    values: Vec<Bytes>,
}

impl RecordWriter {
    /// Adds a record of version 0 without tagged fields.
    fn push(
        &mut self,
        kind: usize,
        fill: impl FnOnce(&mut BytesMut) -> Result<(), FormatError>,
    ) -> Result<(), FormatError> {
        self.push_versioned(kind, 0, |out| fill(out).map(|()| out.put_u8(0)))
    }

    fn push_versioned(
        &mut self,
        kind: usize,
        version: usize,
        fill: impl FnOnce(&mut BytesMut) -> Result<(), FormatError>,
    ) -> Result<(), FormatError> {
        for number in [FRAME_VERSION, kind, version] {
            put_varint(&mut self.buffer, number);
        }
        fill(&mut self.buffer)?;
        self.values.push(self.buffer.split().freeze());
        Ok(())
    }
}

impl KraftImage {
    /// The records that build this image, in an order that Kafka can replay. Every broker is fenced.
    pub fn to_values(&self) -> Result<Vec<Bytes>, FormatError> {
        let mut writer = RecordWriter::default();
        let mut features = Vec::from_iter(&self.features);
        features.sort_by_key(|(name, _)| *name != METADATA_VERSION);
        for (name, level) in features {
            writer.push(kind::FEATURE_LEVEL, |out| {
                put_text(out, name).map(|()| out.put_i16(*level))
            })?;
        }
        for (node, broker) in &self.brokers {
            writer.push(kind::REGISTER_BROKER, |out| {
                out.put_i32(*node);
                // No process has this incarnation id.
                out.put_slice(&Id::default());
                out.put_i64(broker.epoch);
                // The lists of endpoints and features are empty.
                out.put_slice(&[1, 1]);
                put_compact_string(out, broker.rack.as_deref())?;
                let is_fenced = true;
                out.put_u8(is_fenced.into());
                Ok(())
            })?;
        }
        for (id, topic) in &self.topics {
            writer.push(kind::TOPIC, |out| {
                put_text(out, &topic.name).map(|()| out.put_slice(id))
            })?;
            for (index, partition) in &topic.partitions {
                let version = if partition.elr.is_empty() { 0 } else { 2 };
                writer.push_versioned(kind::PARTITION, version, |out| {
                    put_partition(out, id, *index, partition);
                    Ok(())
                })?;
            }
        }
        for ((resource_type, name), values) in &self.configs {
            for (key, value) in values {
                writer.push(kind::CONFIG, |out| {
                    out.put_i8(*resource_type);
                    [name, key, value]
                        .iter()
                        .try_for_each(|it| put_text(out, it))
                })?;
            }
        }
        self.write_access(&mut writer)?;
        if self.next_producer_id > 0 {
            writer.push(kind::PRODUCER_IDS, |out| {
                // The block belongs to no broker and no broker epoch.
                out.put_i32(-1);
                out.put_i64(-1);
                out.put_i64(self.next_producer_id);
                Ok(())
            })?;
        }
        Ok(writer.values)
    }

    fn write_access(&self, writer: &mut RecordWriter) -> Result<(), FormatError> {
        for ((entity, key), bits) in &self.quotas {
            writer.push(kind::CLIENT_QUOTA, |out| {
                put_varint(out, entity.len() + 1);
                for (entity_type, name) in entity {
                    put_text(out, entity_type)?;
                    put_compact_string(out, name.as_deref())?;
                    out.put_u8(0);
                }
                put_text(out, key)?;
                out.put_u64(*bits);
                let is_removal = false;
                out.put_u8(is_removal.into());
                Ok(())
            })?;
        }
        for (id, acl) in &self.acls {
            writer.push(kind::ACL, |out| {
                out.put_slice(id);
                out.put_i8(acl.resource_type);
                put_text(out, &acl.name)?;
                out.put_i8(acl.pattern_type);
                put_text(out, &acl.principal)?;
                put_text(out, &acl.host)?;
                out.put_i8(acl.operation);
                out.put_i8(acl.permission);
                Ok(())
            })?;
        }
        for ((user, _), scram) in &self.credentials {
            writer.push(kind::SCRAM, |out| {
                put_text(out, user)?;
                out.put_i8(scram.mechanism);
                for bytes in [&scram.salt, &scram.stored_key, &scram.server_key] {
                    put_compact_bytes(out, bytes);
                }
                out.put_u32(scram.iterations);
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// Version 0, or version 2 if the partition has an ELR.
fn put_partition(out: &mut BytesMut, topic: &Id, index: i32, partition: &KraftPartition) {
    out.put_i32(index);
    out.put_slice(topic);
    let KraftPartition { replicas, isr, .. } = partition;
    for nodes in [replicas, isr, &partition.removing, &partition.adding] {
        put_nodes(out, nodes);
    }
    out.put_i32(partition.leader);
    out.put_i32(partition.leader_epoch);
    out.put_i32(partition.partition_epoch);
    if partition.elr.is_empty() {
        return out.put_u8(0);
    }
    // A directory id of zeros makes each broker report where it has the replica.
    put_varint(out, replicas.len() + 1);
    out.put_bytes(0, replicas.len() * size_of::<Id>());
    // If no member of the ELR stopped cleanly, Kafka elects the one that it finds as the last leader.
    let (elr, last_leader) = (&partition.elr[..], &partition.elr[..1]);
    let tagged = [(1, elr), (2, last_leader)];
    put_varint(out, tagged.len());
    for (tag, nodes) in tagged {
        let mut field = BytesMut::new();
        put_nodes(&mut field, nodes);
        put_varint(out, tag);
        put_varint(out, field.len());
        out.put_slice(&field);
    }
}

fn put_nodes(out: &mut BytesMut, nodes: &[i32]) {
    put_varint(out, nodes.len() + 1);
    nodes.iter().for_each(|node| out.put_i32(*node));
}

pub(super) fn put_text(out: &mut BytesMut, text: &str) -> Result<(), FormatError> {
    put_compact_string(out, Some(text))
}
