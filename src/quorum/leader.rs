//! What only the Raft leader can do, apart from running the controller: describe the quorum, add
//! learners, and hand its leadership over.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers, Instant as _, LogIdOptionExt};
use tokio::time::timeout;

use super::description::{MemberState, QuorumDescription};
use super::member::{LocalMember, VOTE_RESERVE_BYTES};
use super::peers::STATUS_TIMEOUT;
use super::state::QuorumState;
use super::types::{RaftId, Term};
use super::wire::{QuorumCall, QuorumReply};

pub const CHANGE_TIMEOUT: Duration = Duration::from_secs(2);
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);

impl QuorumState {
    /// Succeeds while this node is the active controller. See [`LocalMember::leader_lease`].
    pub fn leader_lease(&self) -> Result<(LocalMember, Term), String> {
        let member = self.member()?;
        let node = self.id.node;
        match member.leader_lease() {
            Some(term) => Ok((member, term)),
            None if self.leader() == Some(self.id) => {
                Err(format!("node {node} leads, but hears no majority"))
            }
            None => Err(format!("node {node} is not the controller")),
        }
    }

    /// Fails unless this node is the active controller.
    pub fn description(&self) -> Result<QuorumDescription, String> {
        let (member, term) = self.leader_lease()?;
        let metrics = member.metrics();
        let members = &metrics.membership_config;
        let state = |(id, node): (&RaftId, &BasicNode)| {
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

    /// Adds `id` as a learner, unless another running process has the same node id.
    pub async fn add_learner(
        &self,
        id: RaftId,
        address: String,
        process_id: u64,
    ) -> Result<QuorumReply, String> {
        let (member, _) = self.leader_lease()?;
        let members = member.metrics().membership_config;
        let same_node = members.nodes().filter(|(other, _)| other.node == id.node);
        let same_node: Vec<_> = same_node.map(|(other, _)| *other).collect();
        for other_id in same_node {
            let Some(at) = self.peers.address_of(other_id) else {
                continue;
            };
            let other_process_id = match other_id == self.id {
                true => Some(self.process_id),
                false => (self
                    .peers
                    .fetch_status(at.clone(), STATUS_TIMEOUT)
                    .await
                    .ok())
                .filter(|status| status.id == other_id)
                .map(|status| status.process_id),
            };
            if other_process_id.is_some_and(|other| other != process_id) {
                return Ok(QuorumReply::MustStop(format!(
                    "node id {} is in use by the live node at {at}; choose another node.id",
                    id.node
                )));
            }
        }
        if members
            .get_node(&id)
            .is_none_or(|node| node.addr != address)
        {
            let node = BTreeMap::from([(id, BasicNode::new(address))]);
            self.change_members(ChangeMembers::SetNodes(node)).await?;
        }
        Ok(QuorumReply::Done)
    }

    pub async fn change_members(
        &self,
        change: ChangeMembers<RaftId, BasicNode>,
    ) -> Result<(), String> {
        let (member, _) = self.leader_lease()?;
        // A change of voters takes up to two entries, and there must be space for both.
        let members = member.metrics().membership_config.nodes().count() as u64;
        let room = (member.store).reserve((members + 1) * 1024, self.spare_for_essential_changes());
        room.await.map_err(|error| error.to_string())?;
        match timeout(CHANGE_TIMEOUT, member.raft.change_membership(change, true)).await {
            Ok(changed) => changed.map(drop).map_err(|error| error.to_string()),
            Err(_) => Err("no majority has confirmed the change of members".into()),
        }
    }

    /// Transfers leadership to another voter, if this node leads and a voter is able to. Returns
    /// whether one took over.
    pub async fn resign(&self) -> bool {
        let (Ok(member), Ok(description)) = (self.member(), self.description()) else {
            return false;
        };
        let mut candidates = description.members;
        candidates.retain(|candidate| candidate.is_voter && candidate.id != self.id);
        candidates.sort_by_key(|candidate| Reverse(candidate.log_end));
        let ask = |id| {
            self.peers
                .call(id, QuorumCall::CanLead, &[], STATUS_TIMEOUT)
        };
        let asked: Vec<_> = candidates
            .iter()
            .map(|candidate| ask(candidate.id))
            .collect();
        let answers = join_all(asked).await;
        let Some((candidate, _)) = candidates
            .iter()
            .zip(answers)
            .find(|(_, can_lead)| can_lead.is_ok())
        else {
            return false;
        };
        if member
            .raft
            .trigger()
            .transfer_leader(candidate.id)
            .await
            .is_err()
        {
            return false;
        }
        let mut leader = self.leader.subscribe();
        let succeeded = leader.wait_for(|leader| leader.is_some_and(|leader| leader != self.id));
        timeout(TRANSFER_TIMEOUT, succeeded).await.is_ok()
    }

    /// How much of the journal's reserve even a registration, an election or an ISR change leaves unused.
    pub fn spare_for_essential_changes(&self) -> u64 {
        match self.config.is_alone() {
            true => 0,
            false => VOTE_RESERVE_BYTES,
        }
    }
}
