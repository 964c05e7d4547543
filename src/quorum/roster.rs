//! The leader's care of the group: who is a member, who votes, and who leads next.
//!
//! Every node joins as a learner. It becomes a voter when the leader's voter list names it, the
//! controller has registered it and it has caught up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::describe::{MemberState, QuorumDescription};
use super::join::GREETING_PATIENCE;
use super::plane::Plane;
use super::types::RaftId;
use super::wire::{Call, Reply};
use crate::metadata::Command;
use crate::protocol::NodeId;

const INTERVAL: Duration = Duration::from_millis(100);
const CHANGE_PATIENCE: Duration = Duration::from_secs(2);
const TRANSFER_PATIENCE: Duration = Duration::from_secs(1);
/// A learner that is this many entries behind counts as caught up.
const TOLERATED_LAG: u64 = 8;

impl Plane {
    /// Starts sending the log to `id`, unless another running node has its node id.
    pub async fn admit(&self, id: RaftId, address: String, run: u64) -> Result<Reply, String> {
        let (member, _) = self.mandate()?;
        let members = member.metrics().membership_config;
        let namesakes = members.nodes().filter(|(other, _)| other.node == id.node);
        let namesakes: Vec<_> = namesakes.map(|(other, _)| *other).collect();
        for namesake in namesakes {
            let Some(at) = self.peers.address_of(namesake) else {
                continue;
            };
            let other_run = match namesake == self.id {
                true => Some(self.run),
                false => (self.peers.greet(at.clone(), GREETING_PATIENCE).await.ok())
                    .filter(|greeting| greeting.id == namesake)
                    .map(|greeting| greeting.run),
            };
            if other_run.is_some_and(|other| other != run) {
                return Ok(Reply::Taken(format!(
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
        Ok(Reply::Done)
    }

    async fn change_members(&self, change: ChangeMembers<RaftId, BasicNode>) -> Result<(), String> {
        let (member, _) = self.mandate()?;
        // A change of voters takes up to two entries, which must all find room.
        let members = member.metrics().membership_config.nodes().count() as u64;
        let room = (member.store).make_room((members + 1) * 1024, self.spare_for_upkeep());
        room.await.map_err(|error| error.to_string())?;
        match timeout(CHANGE_PATIENCE, member.raft.change_membership(change, true)).await {
            Ok(changed) => changed.map(drop).map_err(|error| error.to_string()),
            Err(_) => Err("no majority has confirmed the change of members".into()),
        }
    }

    pub async fn keep_roster(self: Arc<Self>) {
        let mut leader = self.leader.subscribe();
        let mut first_seen = BTreeMap::new();
        loop {
            if self.leader() != Some(self.id) {
                first_seen.clear();
                let _ = leader.wait_for(|leader| *leader == Some(self.id)).await;
            }
            // What fails here is tried again in the next round.
            let _ = self.tend_roster(&mut first_seen).await;
            sleep(INTERVAL).await;
        }
    }

    async fn tend_roster(
        self: &Arc<Self>,
        first_seen: &mut BTreeMap<RaftId, Instant>,
    ) -> Result<(), String> {
        let (quorum, image) = (self.description()?, self.image());
        let members = self.member()?.metrics().membership_config;
        if members.membership().get_joint_config().len() > 1 {
            // An earlier leader left this change half done.
            let nothing = ChangeMembers::AddVoterIds(BTreeSet::new());
            return self.change_members(nothing).await;
        }
        let is_registered = |id: RaftId| {
            (image.broker(id.node)).is_some_and(|broker| broker.directory() == id.directory)
        };
        let listed = self.config.controller_quorum_voters.iter();
        let listed: Vec<_> = listed.map(|voter| voter.id).collect();
        let is_ready = |state: &MemberState| {
            is_registered(state.id)
                && (state.log_end).is_some_and(|end| end + TOLERATED_LAG >= quorum.committed)
                && (state.silent_ms)
                    .is_some_and(|ms| Duration::from_millis(ms) < self.election_time())
        };
        let mut wanted = wanted_voters(&quorum, &listed, is_ready);
        // A leader that is to lose its vote leaves that step to its successor.
        let is_unwanted = wanted.insert(self.id);
        if wanted != members.voter_ids().collect() {
            let nodes: Vec<_> = wanted.iter().map(|id| id.node.0).collect();
            (self.change_members(ChangeMembers::ReplaceAllVoters(wanted))).await?;
            info!("the voters are now nodes {nodes:?}");
            return Ok(());
        }
        if image.voter_count() != wanted.len() && !image.cluster_id().is_empty() {
            let (command, deadline) = (
                Command::SetVoterCount(wanted.len()),
                Instant::now() + CHANGE_PATIENCE,
            );
            let answer = self.decide(&command, deadline).await;
            return answer.map(drop).map_err(|error| error.to_string());
        }
        if is_unwanted {
            sleep(TRANSFER_PATIENCE).await;
            self.abdicate().await;
            return Ok(());
        }

        first_seen.retain(|id, _| members.get_node(id).is_some());
        let mut gone = BTreeSet::new();
        for state in &quorum.members {
            let known_for = first_seen.entry(state.id).or_insert_with(Instant::now);
            let silence = (state.silent_ms).map_or(known_for.elapsed(), Duration::from_millis);
            let was_replaced = (quorum.members.iter())
                .any(|other| other.id.node == state.id.node && other.is_voter)
                && silence > self.election_time();
            let has_left = silence > 5 * self.election_time();
            if !state.is_voter && !is_registered(state.id) && (was_replaced || has_left) {
                gone.insert(state.id);
            }
        }
        if gone.is_empty() {
            return Ok(());
        }
        self.change_members(ChangeMembers::RemoveNodes(gone)).await
    }

    /// Has another voter take over, if this node leads and one is fit to. Says whether one did.
    pub async fn abdicate(&self) -> bool {
        let (Ok(member), Ok(quorum)) = (self.member(), self.description()) else {
            return false;
        };
        let mut heirs = quorum.members;
        heirs.retain(|heir| heir.is_voter && heir.id != self.id);
        heirs.sort_by_key(|heir| Reverse(heir.log_end));
        let ask = |id| self.peers.call(id, Call::CanLead, &[], GREETING_PATIENCE);
        let asked: Vec<_> = heirs.iter().map(|heir| ask(heir.id)).collect();
        let answers = join_all(asked).await;
        let Some((heir, _)) = heirs.iter().zip(answers).find(|(_, fit)| fit.is_ok()) else {
            return false;
        };
        if member
            .raft
            .trigger()
            .transfer_leader(heir.id)
            .await
            .is_err()
        {
            return false;
        }
        let mut leader = self.leader.subscribe();
        let succeeded = leader.wait_for(|leader| leader.is_some_and(|leader| leader != self.id));
        timeout(TRANSFER_PATIENCE, succeeded).await.is_ok()
    }
}

/// The voters that the group should have now. A registered learner that has caught up takes the
/// place of its node's old id at once. Nodes are added and dropped only when every listed one is
/// there, so that a group of one never depends on two.
fn wanted_voters(
    quorum: &QuorumDescription,
    listed: &[NodeId],
    is_ready: impl Fn(&MemberState) -> bool,
) -> BTreeSet<RaftId> {
    let best = |node: NodeId| {
        let mut namesakes = quorum.members.iter().filter(|state| state.id.node == node);
        let ready = namesakes.clone().find(|state| is_ready(state));
        Some(ready.or(namesakes.find(|state| state.is_voter))?.id)
    };
    let whole_list: Option<_> = listed.iter().map(|&node| best(node)).collect();
    whole_list.unwrap_or_else(|| {
        let voters = quorum.members.iter().filter(|state| state.is_voter);
        voters.filter_map(|state| best(state.id.node)).collect()
    })
}
