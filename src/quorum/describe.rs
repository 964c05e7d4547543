//! The leader's view of the quorum, for DescribeQuorum.

use openraft::{Instant, LogIdOptionExt};
use serde::{Deserialize, Serialize};

use super::plane::Plane;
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
    /// How many entries it is known to have.
    pub log_end: Option<u64>,
    /// How long ago it last answered the leader.
    pub silent_ms: Option<u64>,
}

impl Plane {
    /// Only the controller has one.
    pub fn description(&self) -> Result<QuorumDescription, String> {
        let (member, term) = self.mandate()?;
        let metrics = member.metrics();
        let members = &metrics.membership_config;
        let state = |(id, node): (&RaftId, &openraft::BasicNode)| {
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(id)?);
            let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(id)?);
            let silence = heard.map(|at| at.into_inner().elapsed());
            let (log_end, silent_ms) = match *id == self.id {
                true => (metrics.last_log_index.map(|last| last + 1), Some(0)),
                false => (
                    matched.map(|last| last.index() + 1),
                    silence.map(|silence| silence.as_millis() as u64),
                ),
            };
            MemberState {
                id: *id,
                is_voter: members.voter_ids().any(|voter| voter == *id),
                address: node.addr.clone(),
                log_end,
                silent_ms,
            }
        };
        Ok(QuorumDescription {
            leader: self.id,
            term: term.term,
            committed: metrics.last_applied.next_index(),
            members: members.nodes().map(state).collect(),
        })
    }
}
