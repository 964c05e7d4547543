//! How a starting node finds and joins its cluster, or bootstraps a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use openraft::BasicNode;

use super::member::LocalMember;
use super::peers::{address, unexpected};
use super::recover::{exclusion, generation};
use super::state::QuorumState;
use super::wire::{NodeStatus, QuorumCall, QuorumReply};

pub const STATUS_TIMEOUT: Duration = Duration::from_millis(500);
const JOIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Why an attempt to join or to register did not succeed.
pub enum JoinError {
    /// Retry. The text says what the node is waiting for.
    Waiting(String),
    /// The node must stop, for this reason.
    Refused(String),
}

use JoinError::{Refused, Waiting};

impl QuorumState {
    /// One attempt to become a member, to which the leader replicates its log. It is idempotent.
    pub async fn join(&self) -> Result<(), JoinError> {
        let member = self.member().map_err(Waiting)?;
        if self.config.is_alone() {
            return Ok(());
        }
        let (mut others, unreachable) = self.fetch_voter_statuses().await;
        let me = self.status(&member);
        self.check_cluster(&member, &me, &others)?;
        check_recovery(&me, &others)?;
        if me.is_empty && others.iter().all(|other| other.is_empty) {
            return Err(match unreachable.is_empty() {
                true => self.bootstrap(&member, &me, &others).await,
                false => Waiting(format!(
                    "every voter to answer, since none that does has any metadata ({unreachable})"
                )),
            });
        }

        // An empty node must not join nodes that a quorum recovery has excluded.
        let generations = others
            .iter()
            .map(|other| generation(other.recovery.as_ref()));
        let latest = generations.max().filter(|_| me.cluster.is_empty());
        others.retain(|other| match latest {
            Some(latest) => generation(other.recovery.as_ref()) == latest,
            None => other.is_in_same_cluster(&me),
        });
        let known = others.iter().chain([&me]);
        let claims = known.filter_map(|node| Some((node.id, node.leader.as_ref()?)));
        // Prefer a node's claim about itself to another node's hint.
        let claim = claims
            .filter(|(by, (leader, _))| *leader != self.id || *by == self.id)
            .min_by_key(|(by, (leader, _))| by != leader);
        let no_controller = |reason: String| {
            let separator = if unreachable.is_empty() { "" } else { "; " };
            Waiting(format!(
                "a controller, which needs a majority of the voters ({reason}{separator}{unreachable})"
            ))
        };
        let Some((_, (leader, hinted))) = claim else {
            return Err(no_controller("none is elected".into()));
        };
        let (address, process_id) = (self.address.clone(), self.process_id);
        let reply = if *leader == self.id {
            self.add_learner(self.id, address, process_id).await
        } else {
            let at = self.peers.address_of(*leader).unwrap_or(hinted.clone());
            let call = QuorumCall::Join {
                address,
                process_id,
            };
            let reply = (self.peers).call_at(at, Some(*leader), call, &[], JOIN_TIMEOUT);
            reply.await.map_err(|error| error.to_string())
        };
        match reply.map_err(no_controller)? {
            QuorumReply::Done => Ok(()),
            QuorumReply::MustStop(reason) => Err(Refused(reason)),
            other => Err(no_controller(unexpected(&other).to_string())),
        }
    }

    /// The status of each other listed voter that answers, and a message about those that do not.
    pub async fn fetch_voter_statuses(&self) -> (Vec<NodeStatus>, String) {
        let voters = self.config.controller_quorum_voters.iter();
        let voters: Vec<_> = voters.filter(|voter| voter.id != self.id.node).collect();
        let fetch_status = |at| self.peers.fetch_status(at, STATUS_TIMEOUT);
        let addresses = voters.iter().map(|voter| address(&voter.host, voter.port));
        let answers = join_all(addresses.map(fetch_status).collect::<Vec<_>>()).await;
        let (mut statuses, mut unreachable) = (Vec::new(), Vec::new());
        for (voter, answer) in voters.iter().zip(answers) {
            match answer {
                Ok(status) if status.id.node == voter.id => statuses.push(status),
                Ok(NodeStatus { id, .. }) => unreachable.push(format!(
                    "node {} answers at the address of node {}",
                    id.node, voter.id
                )),
                Err(error) => unreachable.push(format!("node {}: {error}", voter.id)),
            }
        }
        (statuses, unreachable.join("; "))
    }

    /// Checks that this node belongs to the listed voters' cluster. A single voter from another
    /// cluster must not keep the others from starting.
    fn check_cluster(
        &self,
        member: &LocalMember,
        me: &NodeStatus,
        others: &[NodeStatus],
    ) -> Result<(), JoinError> {
        let foreign = others
            .iter()
            .filter(|other| !other.cluster.is_empty() && other.cluster != me.cluster);
        if me.cluster.is_empty() {
            let clusters = BTreeSet::from_iter(foreign.map(|other| other.cluster.as_str()));
            return match clusters.len() {
                0 | 1 => Ok(()),
                _ => Err(Waiting(format!(
                    "the voters to agree on their cluster; they belong to {}",
                    Vec::from_iter(clusters).join(" and ")
                ))),
            };
        }
        let members = member.metrics().membership_config;
        let is_outvoted = 2 * foreign.clone().count() > self.config.voter_count();
        let has_peer_in_cluster = others.iter().any(|other| other.cluster == me.cluster);
        let was_never_ours =
            |other: &NodeStatus| members.voter_ids().all(|id| id.node != other.id.node);
        let mut foreign = foreign;
        match foreign.find(|other| is_outvoted || (!has_peer_in_cluster && was_never_ours(other))) {
            None => Ok(()),
            Some(other) => Err(Refused(format!(
                "its data directory belongs to another cluster, {}, while node {} is in cluster \
                 {}; correct controller.quorum.voters, or start with an empty data directory",
                me.cluster, other.id.node, other.cluster
            ))),
        }
    }

    /// Initializes Raft once every listed voter is known to be empty. Only the voter with the
    /// lowest id does so, so that it happens once.
    async fn bootstrap(
        &self,
        member: &LocalMember,
        me: &NodeStatus,
        others: &[NodeStatus],
    ) -> JoinError {
        if let Some(other) = others.iter().find(|other| other.listed != me.listed) {
            return Waiting(format!(
                "the same controller.quorum.voters on every node: this one lists {:?}, and node {} \
                 lists {:?}",
                me.listed, other.id.node, other.listed
            ));
        }
        if me.listed.first() != Some(&self.id.node.0) {
            return Waiting("the voter with the lowest id to found the cluster".into());
        }
        let voters = others.iter().chain([me]).map(|voter| {
            let address = self.peers.address_of(voter.id).unwrap_or_default();
            (voter.id, BasicNode::new(address))
        });
        let voters = BTreeMap::from_iter(voters);
        match member.raft.initialize(voters).await {
            Ok(()) => Waiting("the first election".into()),
            Err(error) => Waiting(format!("the cluster's founding ({error})")),
        }
    }
}

/// Refuses to start a node that a quorum recovery of its cluster has excluded.
fn check_recovery(me: &NodeStatus, others: &[NodeStatus]) -> Result<(), JoinError> {
    let apart = |other: &&NodeStatus| other.cluster == me.cluster && !other.is_in_same_cluster(me);
    let mut recoveries = (others.iter().filter(apart)).filter_map(|other| other.recovery.as_ref());
    // If two nodes were each recovered, the one that is already running stays.
    match recoveries.find(|theirs| theirs.generation >= generation(me.recovery.as_ref())) {
        Some(recovery) => Err(Refused(exclusion(me.id.node, recovery))),
        None => Ok(()),
    }
}
