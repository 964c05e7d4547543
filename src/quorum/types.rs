//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::format::StoredId;
use crate::metadata::Record;
use crate::protocol::NodeId;

/// A member of the Raft group. A node that comes back with an empty disk has a new directory id,
/// so it is not mistaken for the member whose votes and entries it has forgotten.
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

/// The records of one decision, which commit together or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change(pub Arc<[Record]>);

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records", self.0.len())
    }
}

openraft::declare_raft_types!(pub Types: D = Change, R = (), NodeId = RaftId);

pub type Entry = EntryOf<Types>;
pub type LogId = LogIdOf<Types>;
/// A term, with the one node that leads in it.
pub type Term = LeaderIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type SnapshotMeta = SnapshotMetaOf<Types>;
