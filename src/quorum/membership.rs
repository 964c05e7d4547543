//! The Raft leader's management of the membership: adding learners, choosing voters, and
//! transferring leadership.
//!
//! Every node joins as a learner. It becomes a voter when the leader's voter list names it, the
//! controller has registered it and it has caught up. Without a list, that takes a request.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers, Instant as _, LogIdOptionExt};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::description::{MemberState, QuorumDescription};
use super::join::STATUS_TIMEOUT;
use super::state::QuorumState;
use super::types::RaftId;
use super::wire::{NodeStatus, QuorumCall, QuorumReply, VoterChange};
use crate::metadata::{Command, Refusal};
use crate::protocol::{ErrorCode, NodeId};

const INTERVAL: Duration = Duration::from_millis(100);
const FORMAT_INTERVAL: Duration = Duration::from_secs(1);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(2);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);
/// A learner that is this many entries behind counts as caught up.
const TOLERATED_LAG: u64 = 8;

impl QuorumState {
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

    async fn change_members(&self, change: ChangeMembers<RaftId, BasicNode>) -> Result<(), String> {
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

    /// Whether a member is registered, has caught up, and answers.
    fn is_ready(&self, description: &QuorumDescription, state: &MemberState) -> bool {
        self.is_registered(state.id)
            && (state.log_end).is_some_and(|end| end + TOLERATED_LAG >= description.committed)
            && (state.silent_ms)
                .is_some_and(|ms| Duration::from_millis(ms) < self.election_timeout())
    }

    fn is_registered(&self, id: RaftId) -> bool {
        (self.image().node(id.node)).is_some_and(|node| node.directory() == id.directory)
    }

    /// Carries out AddRaftVoter or RemoveRaftVoter. After the outer error, ask the next leader.
    pub async fn change_voter(&self, change: VoterChange) -> Result<Result<(), Refusal>, String> {
        let _changing = self.changing_voters.lock().await;
        let description = self.description_for(change).await?;
        let voters = || description.members.iter().filter(|state| state.is_voter);
        let is_ready = |state: &&MemberState| self.is_ready(&description, state);
        let is_controller = match change {
            VoterChange::Add(id) => self
                .status_of(id)
                .await
                .is_some_and(|it| it.founder.is_some()),
            VoterChange::Remove(_) => true,
        };
        let (code, problem) = match change {
            _ if !self.config.has_dynamic_quorum() => (
                ErrorCode::UnsupportedVersion,
                "The voters can be changed this way only in a cluster with \
                 controller.quorum.bootstrap.servers and no controller.quorum.voters.",
            ),
            VoterChange::Add(id) if voters().any(|voter| voter.id.node == id.node) => {
                (ErrorCode::DuplicateVoter, "That node is a voter already.")
            }
            VoterChange::Add(id)
                if !description
                    .members
                    .iter()
                    .filter(is_ready)
                    .any(|it| it.id == id) =>
            {
                (
                    ErrorCode::RequestTimedOut,
                    "No node with that id and directory id is running and has caught up.",
                )
            }
            _ if !is_controller => (
                ErrorCode::InvalidRequest,
                "That node needs the role controller, and controller.quorum.bootstrap.servers.",
            ),
            VoterChange::Remove(id) if voters().all(|voter| voter.id != id) => (
                ErrorCode::VoterNotFound,
                "No voter has that id and directory id.",
            ),
            VoterChange::Remove(id)
                if 2 * voters().filter(is_ready).filter(|it| it.id != id).count()
                    < voters().count() =>
            {
                (
                    ErrorCode::InvalidRequest,
                    "The running voters would be no majority without it.",
                )
            }
            VoterChange::Remove(id) if id == self.id => {
                self.resign().await;
                return Err("the controller hands over before it loses its vote".into());
            }
            VoterChange::Add(id) | VoterChange::Remove(id) => {
                // This adds or removes `id`, whichever the guards have found possible.
                let wanted = &BTreeSet::from_iter(voters().map(|it| it.id)) ^ &BTreeSet::from([id]);
                let unknown = |reason| Refusal::new(ErrorCode::RequestTimedOut, reason);
                return Ok(self.set_voters(wanted).await.map_err(unknown));
            }
        };
        Ok(Err(Refusal::new(code, problem)))
    }

    /// Waits a while for the voters after the change to be ready. A new leader has yet to hear from them.
    async fn description_for(&self, change: VoterChange) -> Result<QuorumDescription, String> {
        let deadline = Instant::now() + self.election_timeout();
        loop {
            let description = self.description()?;
            let mut voters = description.members.iter().filter(|state| match change {
                VoterChange::Add(id) => state.is_voter || state.id == id,
                VoterChange::Remove(id) => state.is_voter && state.id != id,
            });
            if voters.all(|state| self.is_ready(&description, state)) || Instant::now() >= deadline
            {
                return Ok(description);
            }
            sleep(INTERVAL).await;
        }
    }

    async fn status_of(&self, id: RaftId) -> Option<NodeStatus> {
        let asked = self
            .peers
            .fetch_status(self.peers.address_of(id)?, STATUS_TIMEOUT);
        asked.await.ok().filter(|status| status.id == id)
    }

    async fn set_voters(&self, wanted: BTreeSet<RaftId>) -> Result<(), String> {
        let nodes: Vec<_> = wanted.iter().map(|id| id.node.0).collect();
        (self.change_members(ChangeMembers::ReplaceAllVoters(wanted))).await?;
        info!("the voters are now nodes {nodes:?}");
        Ok(())
    }

    /// Lets the cluster use the records of format 2, once every member has said that it reads them.
    pub async fn finalize_format(self: Arc<Self>) {
        while !self.image().has_format_2() {
            sleep(FORMAT_INTERVAL).await;
            let Ok(description) = self.description() else {
                continue;
            };
            let others = description.members.iter().filter(|it| it.id != self.id);
            let others = others.filter(|it| it.is_voter || self.is_registered(it.id));
            let asked = others.map(|it| self.status_of(it.id));
            let answers = join_all(Vec::from_iter(asked)).await;
            if !self.image().cluster_id().is_empty()
                && answers
                    .iter()
                    .all(|it| it.as_ref().is_some_and(|it| it.reads_format_2))
            {
                let deadline = Instant::now() + CHANGE_TIMEOUT;
                _ = self.decide(&Command::FinalizeFormat, deadline).await;
            }
        }
    }

    pub async fn manage_membership(self: Arc<Self>) {
        let mut leader = self.leader.subscribe();
        let mut first_seen = BTreeMap::new();
        loop {
            if self.leader() != Some(self.id) {
                first_seen.clear();
                let _ = leader.wait_for(|leader| *leader == Some(self.id)).await;
            }
            // A failure is retried in the next round.
            let _ = self.reconcile_membership(&mut first_seen).await;
            sleep(INTERVAL).await;
        }
    }

    async fn reconcile_membership(
        self: &Arc<Self>,
        first_seen: &mut BTreeMap<RaftId, Instant>,
    ) -> Result<(), String> {
        let _changing = self.changing_voters.lock().await;
        let (description, image) = (self.description()?, self.image());
        let members = self.member()?.metrics().membership_config;
        if members.membership().get_joint_config().len() > 1 {
            // An earlier leader left a joint configuration behind. An empty change completes it.
            let nothing = ChangeMembers::AddVoterIds(BTreeSet::new());
            return self.change_members(nothing).await;
        }
        let listed: Vec<_> = match &self.config.controller_quorum_voters[..] {
            [] => members.voter_ids().map(|id| id.node).collect(),
            listed => listed.iter().map(|voter| voter.id).collect(),
        };
        let is_ready = |state: &MemberState| self.is_ready(&description, state);
        let mut wanted = wanted_voters(&description, &listed, is_ready);
        // A leader that must lose its vote leaves that change to its successor.
        let must_lose_vote = wanted.insert(self.id);
        if wanted != members.voter_ids().collect() {
            return self.set_voters(wanted).await;
        }
        if image.voter_count() != wanted.len() && !image.cluster_id().is_empty() {
            let (command, deadline) = (
                Command::SetVoterCount(wanted.len()),
                Instant::now() + CHANGE_TIMEOUT,
            );
            let answer = self.decide(&command, deadline).await;
            return answer.map(drop).map_err(|error| error.to_string());
        }
        if must_lose_vote {
            sleep(TRANSFER_TIMEOUT).await;
            self.resign().await;
            return Ok(());
        }

        first_seen.retain(|id, _| members.get_node(id).is_some());
        let mut gone = BTreeSet::new();
        for state in &description.members {
            let known_for = first_seen.entry(state.id).or_insert_with(Instant::now);
            let silence = (state.silent_ms).map_or(known_for.elapsed(), Duration::from_millis);
            let was_replaced = (description.members.iter())
                .any(|other| other.id.node == state.id.node && other.is_voter)
                && silence > self.election_timeout();
            let has_left = silence > 5 * self.election_timeout();
            if !state.is_voter && !self.is_registered(state.id) && (was_replaced || has_left) {
                gone.insert(state.id);
            }
        }
        if gone.is_empty() {
            return Ok(());
        }
        self.change_members(ChangeMembers::RemoveNodes(gone)).await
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
}

/// The target set of voters. A registered learner that has caught up replaces its node's old
/// directory id at once. Nodes are added and removed only when every listed voter is present, so
/// that a quorum of one grows to three without an interval in which it needs both of two nodes.
fn wanted_voters(
    description: &QuorumDescription,
    listed: &[NodeId],
    is_ready: impl Fn(&MemberState) -> bool,
) -> BTreeSet<RaftId> {
    let best = |node: NodeId| {
        let mut same_node = description
            .members
            .iter()
            .filter(|state| state.id.node == node);
        let ready = same_node.clone().find(|state| is_ready(state));
        Some(ready.or(same_node.find(|state| state.is_voter))?.id)
    };
    let whole_list: Option<_> = listed.iter().map(|&node| best(node)).collect();
    whole_list.unwrap_or_else(|| {
        let voters = description.members.iter().filter(|state| state.is_voter);
        voters.filter_map(|state| best(state.id.node)).collect()
    })
}
