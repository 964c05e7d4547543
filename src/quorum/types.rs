//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::metadata::Record;
use crate::metadata::record::Id;
use crate::protocol::NodeId;

/// A member of the Raft group. A node that restarts with an empty disk has a new directory id, so
/// it is not mistaken for the member whose votes and entries it has lost.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "StoredId", into = "StoredId")]
pub struct RaftId {
    pub node: NodeId,
    pub directory: Uuid,
}

impl fmt::Display for RaftId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.directory)
    }
}

/// [`RaftId`] as it is stored and sent. Frozen, like the structs in `format`.
#[derive(
    rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, Clone, Copy, Debug, Serialize, Deserialize,
)]
pub struct StoredId {
    node: i32,
    directory: Id,
}

impl From<&RaftId> for StoredId {
    fn from(id: &RaftId) -> Self {
        Self {
            node: id.node.0,
            directory: id.directory.into_bytes(),
        }
    }
}

impl From<RaftId> for StoredId {
    fn from(id: RaftId) -> Self {
        Self::from(&id)
    }
}

impl From<StoredId> for RaftId {
    fn from(id: StoredId) -> Self {
        Self {
            node: NodeId(id.node),
            directory: Uuid::from_bytes(id.directory),
        }
    }
}

/// The records of one decision, which commit together or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MetadataBatch(pub Arc<[Record]>);

impl fmt::Display for MetadataBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records", self.0.len())
    }
}

openraft::declare_raft_types!(pub RaftTypes: D = MetadataBatch, R = (), NodeId = RaftId);

pub type Entry = EntryOf<RaftTypes>;
pub type LogId = LogIdOf<RaftTypes>;
/// A term, with the one node that leads in it.
pub type Term = LeaderIdOf<RaftTypes>;
pub type Vote = VoteOf<RaftTypes>;
pub type SnapshotMeta = SnapshotMetaOf<RaftTypes>;
