//! How a starting node finds and joins its cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;

use super::member::LocalMember;
use super::peers::{STATUS_TIMEOUT, address, unexpected};
use super::recover::{exclusion, generation};
use super::state::QuorumState;
use super::wire::{NodeStatus, QuorumCall, QuorumReply};
use crate::protocol::NodeId;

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
        if !self.config.has_role("controller")
            && self.config.has_dynamic_quorum()
            && self.voters().iter().any(|(id, _)| *id == self.id)
        {
            return Err(Refused(
                "it is a voter, so it needs the role controller, and one of \
                 controller.listener.names in listeners"
                    .into(),
            ));
        }
        let (mut others, unreachable) = self.fetch_voter_statuses().await;
        let me = self.status(&member);
        self.check_cluster(&member, &me, &others)?;
        check_recovery(&me, &others)?;
        if me.is_empty && others.iter().all(|other| other.is_empty) {
            return Err(Waiting(match unreachable.is_empty() {
                true => self.found(&member, &me, &others).await,
                false => format!(
                    "every voter to answer, since none that does has any metadata ({unreachable})"
                ),
            }));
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

    /// The status of each other listed voter that answers, and a message about those that do not. Without
    /// a list, these are the bootstrap servers and the voters that this node knows.
    pub async fn fetch_voter_statuses(&self) -> (Vec<NodeStatus>, String) {
        let listed = self.config.controller_quorum_voters.iter();
        let mut targets =
            BTreeMap::from_iter(listed.map(|it| (address(&it.host, it.port), Some(it.id))));
        if self.config.has_dynamic_quorum() {
            targets.extend((self.voters().into_iter()).map(|(id, at)| (at, Some(id.node))));
            targets.extend((self.peers.bootstrap_servers().into_iter()).map(|at| (at, None)));
        }
        if let Some(import) = self
            .founding
            .import
            .as_ref()
            .filter(|_| self.peers.cluster().is_empty())
        {
            let voters = import.voters().iter();
            targets.extend(voters.map(|(node, at)| (at.clone(), Some(NodeId(*node)))));
        }
        targets.retain(|_, node| *node != Some(self.id.node));
        let fetch_status = |at: &String| self.peers.fetch_status(at.clone(), STATUS_TIMEOUT);
        let answers = join_all(targets.keys().map(fetch_status).collect::<Vec<_>>()).await;
        let (mut statuses, mut unreachable) = (Vec::<NodeStatus>::new(), Vec::new());
        for (expected, answer) in targets.into_values().zip(answers) {
            match (answer, expected) {
                (Ok(NodeStatus { id, .. }), Some(node)) if id.node != node => unreachable.push(
                    format!("node {} answers at the address of node {node}", id.node),
                ),
                (Ok(status), _) => {
                    let known = statuses.iter().map(|it| it.process_id);
                    if !known
                        .chain([self.process_id])
                        .any(|it| it == status.process_id)
                    {
                        statuses.push(status);
                    }
                }
                (Err(error), Some(node)) => unreachable.push(format!("node {node}: {error}")),
                (Err(error), None) => unreachable.push(error.to_string()),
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
            // In any other cluster, every partition folder here would be set aside as a stray.
            if let Some(import) = &self.founding.import
                && let Some(other) = foreign.clone().next()
                && !foreign.clone().any(|it| import.is_of(&it.cluster))
            {
                return Err(Refused(format!(
                    "it was taken over from Kafka's cluster {}, and node {} is in cluster {}",
                    import.cluster_id, other.id.node, other.cluster
                )));
            }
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
        let voter_count = match self.config.has_dynamic_quorum() {
            true => members.voter_ids().count(),
            false => self.config.voter_count(),
        };
        let is_outvoted = 2 * foreign.clone().count() > voter_count;
        let has_peer_in_cluster = others.iter().any(|other| other.cluster == me.cluster);
        let was_never_ours =
            |other: &NodeStatus| members.voter_ids().all(|id| id.node != other.id.node);
        let mut foreign = foreign;
        match foreign.find(|other| is_outvoted || (!has_peer_in_cluster && was_never_ours(other))) {
            None => Ok(()),
            Some(other) => Err(Refused(format!(
                "its data directory belongs to another cluster, {}, while node {} is in cluster \
                 {}. If that node has lost its disk, keep this directory for `hayase cluster recover`. \
                 Otherwise correct controller.quorum.voters, or start with an empty data directory",
                me.cluster, other.id.node, other.cluster
            ))),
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
