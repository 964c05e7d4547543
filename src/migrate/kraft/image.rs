//! The state of a KRaft cluster, as far as a migration needs it, and the numbers of its record types.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Overrides;
use crate::metadata::record::{Acl, Id, Scram};

/// The `apiKey` of each of Kafka's metadata records.
pub(super) mod kind {
    pub const REGISTER_BROKER: usize = 0;
    pub const UNREGISTER_BROKER: usize = 1;
    pub const TOPIC: usize = 2;
    pub const PARTITION: usize = 3;
    pub const CONFIG: usize = 4;
    pub const PARTITION_CHANGE: usize = 5;
    pub const FENCE_BROKER: usize = 7;
    pub const UNFENCE_BROKER: usize = 8;
    pub const REMOVE_TOPIC: usize = 9;
    pub const DELEGATION_TOKEN: usize = 10;
    pub const SCRAM: usize = 11;
    pub const FEATURE_LEVEL: usize = 12;
    pub const CLIENT_QUOTA: usize = 14;
    pub const PRODUCER_IDS: usize = 15;
    pub const BROKER_CHANGE: usize = 17;
    pub const ACL: usize = 18;
    pub const REMOVE_ACL: usize = 19;
    pub const NO_OP: usize = 20;
    pub const ZK_MIGRATION_STATE: usize = 21;
    pub const REMOVE_SCRAM: usize = 22;
    pub const BEGIN_TRANSACTION: usize = 23;
    pub const END_TRANSACTION: usize = 24;
    pub const ABORT_TRANSACTION: usize = 25;
    pub const REMOVE_DELEGATION_TOKEN: usize = 26;
    pub const REGISTER_CONTROLLER: usize = 27;
    pub const CLEAR_ELR: usize = 28;
    pub const UNREGISTER_CONTROLLER: usize = 29;
}

pub const METADATA_VERSION: &str = "metadata.version";

/// The first varint of every record's value.
pub(super) const FRAME_VERSION: usize = 1;

/// The types of the resources that have dynamic configs.
pub mod resource {
    pub const TOPIC: i8 = 2;
    /// Named by its id, or by the empty string for the defaults of all brokers.
    pub const BROKER: i8 = 4;
    pub const GROUP: i8 = 32;
}

/// Each component's entity type, and its name unless it is the default. Sorted.
pub type QuotaEntity = Vec<(String, Option<String>)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KraftImage {
    /// No level is 0.
    pub features: BTreeMap<String, i16>,
    pub brokers: BTreeMap<i32, KraftBroker>,
    pub topics: BTreeMap<Id, KraftTopic>,
    /// By resource type and name.
    pub configs: BTreeMap<(i8, String), Overrides>,
    pub acls: BTreeMap<Id, Acl>,
    /// By user and mechanism.
    pub credentials: BTreeMap<(String, i8), Scram>,
    /// The bits of each `f64`, by entity and key.
    pub quotas: BTreeMap<(QuotaEntity, String), u64>,
    pub next_producer_id: i64,
    /// The ids of the delegation tokens.
    pub tokens: BTreeSet<String>,
    pub is_migrating_from_zookeeper: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KraftBroker {
    pub epoch: i64,
    pub rack: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KraftTopic {
    pub name: String,
    pub partitions: BTreeMap<i32, KraftPartition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KraftPartition {
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
    pub elr: Vec<i32>,
    pub removing: Vec<i32>,
    pub adding: Vec<i32>,
    /// -1 if there is none.
    pub leader: i32,
    pub leader_epoch: i32,
    pub partition_epoch: i32,
    /// The log directory of each of `replicas`. Empty if none is known. It is not written back.
    pub directories: Vec<Id>,
}

impl KraftImage {
    pub fn feature_level(&self, name: &str) -> i16 {
        self.features.get(name).copied().unwrap_or(0)
    }

    /// The log directory to which `node`'s replica of a partition is assigned.
    pub fn directory_of(&self, topic: &Id, index: i32, node: i32) -> Option<Id> {
        let partition = self.topics.get(topic)?.partitions.get(&index)?;
        let position = partition.replicas.iter().position(|it| *it == node)?;
        partition.directories.get(position).copied()
    }
}
