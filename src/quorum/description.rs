//! The leader's view of the quorum, for DescribeQuorum.

use serde::{Deserialize, Serialize};

use super::types::RaftId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuorumDescription {
    pub leader: RaftId,
    pub term: u64,
    /// How many entries are committed.
    pub committed: u64,
    pub members: Vec<MemberState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberState {
    pub id: RaftId,
    pub is_voter: bool,
    /// `HOST:PORT`. A lone broker's is empty.
    pub address: String,
    /// How many entries the member is known to have.
    pub log_end: Option<u64>,
    /// How long ago the member last answered the leader.
    pub silent_ms: Option<u64>,
}
