//! The controller's choice of the voters, and its removal of the learners that have gone.
//!
//! Every node joins as a learner. It becomes a voter when the leader's voter list names it, the
//! controller has registered it and it has caught up. Without a list, that takes a request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::ChangeMembers;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::decisions::QuorumController;
use super::description::{MemberState, QuorumDescription};
use super::leader::{CHANGE_TIMEOUT, TRANSFER_TIMEOUT};
use super::peers::STATUS_TIMEOUT;
use super::types::RaftId;
use super::wire::{NodeStatus, VoterChange};
use crate::metadata::{Command, Refusal};
use crate::protocol::{ErrorCode, NodeId};

const INTERVAL: Duration = Duration::from_millis(100);
const FORMAT_INTERVAL: Duration = Duration::from_secs(1);
/// A learner that is this many entries behind counts as caught up.
const TOLERATED_LAG: u64 = 8;

impl QuorumController {
    /// Whether a member is registered, has caught up, and answers.
    fn is_ready(&self, description: &QuorumDescription, state: &MemberState) -> bool {
        self.is_registered(state.id)
            && (state.log_end).is_some_and(|end| end + TOLERATED_LAG >= description.committed)
            && (state.silent_ms)
                .is_some_and(|ms| Duration::from_millis(ms) < self.quorum.election_timeout())
    }

    fn is_registered(&self, id: RaftId) -> bool {
        (self.quorum.image().node(id.node)).is_some_and(|node| node.directory() == id.directory)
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
        let would_found_alone = self.quorum.would_found_alone().await;
        let (code, problem) = match change {
            _ if !self.quorum.config.has_dynamic_quorum() => (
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
            VoterChange::Add(_) if would_found_alone => (
                ErrorCode::InvalidRequest,
                "The controller is its own only bootstrap server, so after losing its disk it could \
                 found a second, empty cluster. First restart it with all intended voters in \
                 controller.quorum.bootstrap.servers.",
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
            VoterChange::Remove(id) if id == self.quorum.id => {
                self.quorum.resign().await;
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
        let deadline = Instant::now() + self.quorum.election_timeout();
        loop {
            let description = self.quorum.description()?;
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
            .quorum
            .peers
            .fetch_status(self.quorum.peers.address_of(id)?, STATUS_TIMEOUT);
        asked.await.ok().filter(|status| status.id == id)
    }

    async fn set_voters(&self, wanted: BTreeSet<RaftId>) -> Result<(), String> {
        let nodes: Vec<_> = wanted.iter().map(|id| id.node.0).collect();
        (self
            .quorum
            .change_members(ChangeMembers::ReplaceAllVoters(wanted)))
        .await?;
        info!("the voters are now nodes {nodes:?}");
        Ok(())
    }

    /// Lets the cluster use the records of format 2, once every member has said that it reads them.
    pub async fn finalize_format(self: Arc<Self>) {
        while !self.quorum.image().has_format_2() {
            sleep(FORMAT_INTERVAL).await;
            let Ok(description) = self.quorum.description() else {
                continue;
            };
            let others = description
                .members
                .iter()
                .filter(|it| it.id != self.quorum.id);
            let others = others.filter(|it| it.is_voter || self.is_registered(it.id));
            let asked = others.map(|it| self.status_of(it.id));
            let answers = join_all(Vec::from_iter(asked)).await;
            if !self.quorum.image().cluster_id().is_empty()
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
        let mut leader = self.quorum.leader.subscribe();
        let mut first_seen = BTreeMap::new();
        loop {
            if self.quorum.leader() != Some(self.quorum.id) {
                first_seen.clear();
                let _ = leader
                    .wait_for(|leader| *leader == Some(self.quorum.id))
                    .await;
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
        let (description, image) = (self.quorum.description()?, self.quorum.image());
        let members = self.quorum.member()?.metrics().membership_config;
        if members.membership().get_joint_config().len() > 1 {
            // An earlier leader left a joint configuration behind. An empty change completes it.
            let nothing = ChangeMembers::AddVoterIds(BTreeSet::new());
            return self.quorum.change_members(nothing).await;
        }
        let listed: Vec<_> = match &self.quorum.config.controller_quorum_voters[..] {
            [] => members.voter_ids().map(|id| id.node).collect(),
            listed => listed.iter().map(|voter| voter.id).collect(),
        };
        let is_ready = |state: &MemberState| self.is_ready(&description, state);
        let mut wanted = wanted_voters(&description, &listed, is_ready);
        // A leader that must lose its vote leaves that change to its successor.
        let must_lose_vote = wanted.insert(self.quorum.id);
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
            self.quorum.resign().await;
            return Ok(());
        }

        first_seen.retain(|id, _| members.get_node(id).is_some());
        let mut gone = BTreeSet::new();
        for state in &description.members {
            let known_for = first_seen.entry(state.id).or_insert_with(Instant::now);
            let silence = (state.silent_ms).map_or(known_for.elapsed(), Duration::from_millis);
            let was_replaced = (description.members.iter())
                .any(|other| other.id.node == state.id.node && other.is_voter)
                && silence > self.quorum.election_timeout();
            let has_left = silence > 5 * self.quorum.election_timeout();
            if !state.is_voter && !self.is_registered(state.id) && (was_replaced || has_left) {
                gone.insert(state.id);
            }
        }
        if gone.is_empty() {
            return Ok(());
        }
        self.quorum
            .change_members(ChangeMembers::RemoveNodes(gone))
            .await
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
