//! The records that the metadata log and its snapshots are made of.
//!
//! **A kind's struct is frozen once released**: rkyv's layout depends on every field. To store
//! something new, add a kind with a new number. A reader fails on a number that it does not know,
//! since it would otherwise run on incomplete metadata.

use std::fmt;

use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::de::Pool;
use rkyv::rancor::{self, Strategy};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Deserialize, Serialize};

/// A UUID's bytes.
pub type Id = [u8; 16];

/// The directory in a registration that was imported from Kafka, until the broker registers itself.
pub const ANY_DIRECTORY: Id = [0; 16];

/// The first record of every cluster.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ClusterCreated {
    pub cluster_id: String,
}

/// The `cluster.id` that the cluster was founded with, which clients see. Nodes tell clusters apart by
/// the id in [`ClusterCreated`], since many clusters may be given the same name.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ClusterNamed {
    pub name: String,
}

/// A broker's whole registration. It replaces any earlier one.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub node: i32,
    pub epoch: i64,
    pub directory: Id,
    pub rack: Option<String>,
    pub listeners: Vec<Listener>,
    pub fenced: bool,
    pub shutting_down: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub name: String,
    pub host: String,
    pub port: u16,
    /// Reserved for Kafka's number of the security protocol. It is written as -1, "not stated", and
    /// never read: a node takes a listener's protocol from its own settings. Format 1 may also hold
    /// 0 for any listener, so 0 does not mean PLAINTEXT there.
    pub security_protocol: i16,
}

/// Adds a topic. Its partitions follow in [`Partition`] records.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicAdded {
    pub topic: Id,
    pub name: String,
}

/// A partition's whole state. It replaces the earlier one, or adds the topic's next partition.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub topic: Id,
    pub index: u32,
    pub leader: Option<i32>,
    pub leader_epoch: i32,
    pub partition_epoch: i32,
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
    pub elr: Vec<i32>,
    pub last_known_elr: Vec<i32>,
    pub adding: Vec<i32>,
    pub removing: Vec<i32>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicRemoved {
    pub topic: Id,
}

/// All of a topic's overrides.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    pub topic: Id,
    pub values: Vec<(String, String)>,
}

/// All dynamic configs of one broker or, without a node, the defaults for every broker.
#[derive(Archive, Serialize, Deserialize, Clone, PartialEq, Eq)]
pub struct BrokerSettings {
    pub node: Option<i32>,
    pub values: Vec<(String, String)>,
}

/// Hides the values, one of which may be the secret for SCRAM decoys.
impl fmt::Debug for BrokerSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = Vec::from_iter(self.values.iter().map(|(key, _)| key));
        write!(f, "BrokerSettings({:?}, {keys:?})", self.node)
    }
}

/// Every producer id below `next` has been handed to a broker.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ProducerIds {
    pub next: i64,
}

/// Bumps the leader epoch and the partition epoch of every partition that `node` leads. The
/// record's size does not depend on their number, so a restart fits in the space that the metadata
/// file reserves for a full disk.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct LeadershipRenewed {
    pub node: i32,
}

/// Identifies the broker process that made the last [`Registration`] with a new broker epoch.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct BrokerIncarnation {
    pub node: i32,
    pub incarnation: Id,
    /// The `min.insync.replicas` that the broker was started with.
    pub min_isr: Option<u32>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Unregistered {
    pub node: i32,
}

/// How many nodes vote in the quorum. Without this record, one does.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Voters {
    pub count: u32,
}

/// `hayase cluster recover` made `node` the only voter after the quorum was lost. Nodes that lack
/// this record are rejected.
#[derive(
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
    Clone,
    Debug,
    PartialEq,
    Eq,
)]
pub struct Recovered {
    /// Counts the cluster's recoveries.
    pub generation: u32,
    /// Random, to tell two recoveries of one generation apart.
    pub id: Id,
    pub node: i32,
}

/// All of a user's credentials. An empty list deletes the user.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub credentials: Vec<Scram>,
}

#[derive(
    Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize, Clone, PartialEq, Eq,
)]
pub struct Scram {
    /// Kafka's number for the mechanism.
    pub mechanism: i8,
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl fmt::Debug for Scram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scram({}, [hidden])", self.mechanism)
    }
}

/// Adds or removes an ACL. The numbers are Kafka's.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Acl {
    pub resource_type: i8,
    pub name: String,
    pub pattern_type: i8,
    pub principal: String,
    pub host: String,
    pub operation: i8,
    pub permission: i8,
    pub exists: bool,
}

/// All of an entity's quotas. An empty list deletes the entity.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Quota {
    /// Each component's Kafka entity type, and its name unless it is the default.
    pub entity: Vec<(String, Option<String>)>,
    /// Each key, and the bits of its `f64`.
    pub values: Vec<(String, u64)>,
}

/// A feature's level. It replaces the earlier one.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct FeatureLevel {
    pub name: String,
    pub level: i16,
    /// Rises with each of these records.
    pub epoch: i64,
}

/// Follows the [`BrokerIncarnation`] of a process that holds no partitions.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct DedicatedController {
    pub node: i32,
}

/// All of a group's overrides.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct GroupSettings {
    pub group: String,
    pub values: Vec<(String, String)>,
}

/// What a cluster that was taken over from Kafka needs only to be handed back.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct KafkaOrigin {
    /// The last epoch of Kafka's metadata log.
    pub epoch: i32,
    /// The index of the snapshot that the cluster was founded with.
    pub first_index: u64,
    /// Kafka's feature levels.
    pub features: Vec<(String, i16)>,
    pub settings: Vec<KafkaSetting>,
}

/// One of Kafka's dynamic configs that has no place here.
#[derive(Archive, Serialize, Deserialize, Clone, PartialEq, Eq)]
pub struct KafkaSetting {
    pub resource_type: i8,
    pub resource: String,
    pub key: String,
    pub value: String,
}

/// Hides the value, which may be a password.
impl fmt::Debug for KafkaSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KafkaSetting({:?}, {:?})", self.resource, self.key)
    }
}

/// The offsets of a partition's remote log. The segments that end at or below `start` go, and with a
/// new generation all do.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct RemoteBounds {
    pub topic: Id,
    pub index: i32,
    pub generation: u32,
    pub start: i64,
    pub end: i64,
}

/// Adds a segment to a partition's remote log, or replaces the one with the same end.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct RemoteSegment {
    pub topic: Id,
    pub index: i32,
    pub from: i64,
    pub generation: u32,
    pub random: u64,
    pub end: i64,
    pub size_bytes: u64,
    pub newest_ms: i64,
    pub epochs: Vec<(i32, i64)>,
    pub has_snapshot: bool,
    pub source: Option<String>,
}

/// A deleted topic whose objects are yet to be removed from the remote store, or have been.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct RemoteDeletion {
    pub topic: Id,
    pub name: String,
    pub is_done: bool,
}

/// A record as stored: its kind, and the rkyv form of that kind's struct.
#[derive(Archive, Serialize, Deserialize)]
pub struct Envelope {
    pub kind: u16,
    pub body: Vec<u8>,
}

/// Shows the decoded record, since the raw bytes may hold a credential.
impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_record().fmt(f)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it holds a record of kind {0}, which only a later release of Hayase can read")]
    UnknownKind(u16),
    #[error("a record is malformed")]
    Malformed,
}

macro_rules! kinds {
    ($($number:literal => $kind:ident,)*) => {
        /// One change to the cluster's metadata.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Record {
            $($kind($kind),)*
        }

        $(impl From<$kind> for Record {
            fn from(record: $kind) -> Self {
                Self::$kind(record)
            }
        })*

        impl Record {
            pub fn to_envelope(&self) -> Envelope {
                match self {
                    $(Self::$kind(record) => Envelope { kind: $number, body: encode(record) },)*
                }
            }
        }

        impl Envelope {
            pub fn to_record(&self) -> Result<Record, DecodeError> {
                match self.kind {
                    $($number => decode(&self.body).map(Record::$kind),)*
                    kind => Err(DecodeError::UnknownKind(kind)),
                }
            }
        }
    };
}

kinds! {
    1 => ClusterCreated,
    2 => Registration,
    3 => TopicAdded,
    4 => Partition,
    5 => TopicRemoved,
    6 => TopicSettings,
    7 => BrokerSettings,
    8 => ProducerIds,
    9 => LeadershipRenewed,
    10 => BrokerIncarnation,
    11 => Unregistered,
    12 => Voters,
    13 => User,
    14 => Acl,
    15 => Quota,
    16 => Recovered,
    17 => ClusterNamed,
    18 => FeatureLevel,
    19 => DedicatedController,
    20 => GroupSettings,
    21 => KafkaOrigin,
    22 => RemoteBounds,
    23 => RemoteSegment,
    24 => RemoteDeletion,
}

pub fn encode<T>(value: &T) -> Vec<u8>
where
    T: for<'a> Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::Error>>,
{
    let bytes = rkyv::to_bytes(value).expect("metadata is far below rkyv's limit of 2 GiB");
    bytes.into_vec()
}

/// Validates `bytes`, which need not be aligned, before reading them.
pub fn decode<T>(bytes: &[u8]) -> Result<T, DecodeError>
where
    T: Archive,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>
        + Deserialize<T, Strategy<Pool, rancor::Error>>,
{
    let mut aligned = AlignedVec::<16>::with_capacity(bytes.len());
    aligned.extend_from_slice(bytes);
    rkyv::from_bytes(&aligned).map_err(|_| DecodeError::Malformed)
}
