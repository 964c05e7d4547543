//! How a starting node finds its cluster, or founds it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use openraft::BasicNode;

use super::member::Member;
use super::peers::{address, unexpected};
use super::plane::Plane;
use super::recover::{exclusion, generation};
use super::wire::{Call, Greeting, Reply};

pub const GREETING_PATIENCE: Duration = Duration::from_millis(500);
const JOIN_PATIENCE: Duration = Duration::from_secs(3);

/// Why a step of the start did not succeed.
pub enum Setback {
    /// What the node is waiting for.
    Waiting(String),
    Refused(String),
}

use Setback::{Refused, Waiting};

impl Plane {
    /// One attempt to become a member that the leader sends its log to. Repeating it does no harm.
    pub async fn join(&self) -> Result<(), Setback> {
        let member = self.member().map_err(Waiting)?;
        if self.config.is_alone() {
            return Ok(());
        }
        let (mut others, silent) = self.greet_voters().await;
        let me = self.greeting(&member);
        self.check_cluster(&member, &me, &others)?;
        check_recovery(&me, &others)?;
        if me.is_empty && others.iter().all(|other| other.is_empty) {
            return Err(match silent.is_empty() {
                true => self.found(&member, &me, &others).await,
                false => Waiting(format!(
                    "every voter to answer, since none that does has any metadata ({silent})"
                )),
            });
        }

        // An empty node must not join those that a recovery has left out.
        let generations = others
            .iter()
            .map(|other| generation(other.recovery.as_ref()));
        let latest = generations.max().filter(|_| me.cluster.is_empty());
        others.retain(|other| match latest {
            Some(latest) => generation(other.recovery.as_ref()) == latest,
            None => other.is_with(&me),
        });
        let known = others.iter().chain([&me]);
        let claims = known.filter_map(|node| Some((node.id, node.leader.as_ref()?)));
        // A node knows best whether it leads.
        let claim = claims
            .filter(|(by, (leader, _))| *leader != self.id || *by == self.id)
            .min_by_key(|(by, (leader, _))| by != leader);
        let no_controller = |reason: String| {
            let separator = if silent.is_empty() { "" } else { "; " };
            Waiting(format!(
                "a controller, which needs a majority of the voters ({reason}{separator}{silent})"
            ))
        };
        let Some((_, (leader, hinted))) = claim else {
            return Err(no_controller("none is elected".into()));
        };
        let (address, run) = (self.address.clone(), self.run);
        let reply = if *leader == self.id {
            self.admit(self.id, address, run).await
        } else {
            let at = self.peers.address_of(*leader).unwrap_or(hinted.clone());
            let call = Call::Join { address, run };
            let reply = (self.peers).call_at(at, Some(*leader), call, &[], JOIN_PATIENCE);
            reply.await.map_err(|error| error.to_string())
        };
        match reply.map_err(no_controller)? {
            Reply::Done => Ok(()),
            Reply::Taken(reason) => Err(Refused(reason)),
            other => Err(no_controller(unexpected(&other).to_string())),
        }
    }

    /// What the other listed voters say, and in words which of them say nothing.
    pub async fn greet_voters(&self) -> (Vec<Greeting>, String) {
        let voters = self.config.controller_quorum_voters.iter();
        let voters: Vec<_> = voters.filter(|voter| voter.id != self.id.node).collect();
        let greet = |at| self.peers.greet(at, GREETING_PATIENCE);
        let addresses = voters.iter().map(|voter| address(&voter.host, voter.port));
        let answers = join_all(addresses.map(greet).collect::<Vec<_>>()).await;
        let (mut greetings, mut silent) = (Vec::new(), Vec::new());
        for (voter, answer) in voters.iter().zip(answers) {
            match answer {
                Ok(greeting) if greeting.id.node == voter.id => greetings.push(greeting),
                Ok(Greeting { id, .. }) => silent.push(format!(
                    "node {} answers at the address of node {}",
                    id.node, voter.id
                )),
                Err(error) => silent.push(format!("node {}: {error}", voter.id)),
            }
        }
        (greetings, silent.join("; "))
    }

    /// One stranger among the listed voters must not keep the rightful ones from starting.
    fn check_cluster(
        &self,
        member: &Member,
        me: &Greeting,
        others: &[Greeting],
    ) -> Result<(), Setback> {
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
        let has_company = others.iter().any(|other| other.cluster == me.cluster);
        let was_never_ours =
            |other: &Greeting| members.voter_ids().all(|id| id.node != other.id.node);
        let mut foreign = foreign;
        match foreign.find(|other| is_outvoted || (!has_company && was_never_ours(other))) {
            None => Ok(()),
            Some(other) => Err(Refused(format!(
                "its data directory belongs to another cluster, {}, while node {} is in cluster \
                 {}; correct controller.quorum.voters, or start with an empty data directory",
                me.cluster, other.id.node, other.cluster
            ))),
        }
    }

    /// Every listed voter is empty. Only the one with the lowest id acts, so that there is one founding.
    async fn found(&self, member: &Member, me: &Greeting, others: &[Greeting]) -> Setback {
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
        let founders = others.iter().chain([me]).map(|founder| {
            let address = self.peers.address_of(founder.id).unwrap_or_default();
            (founder.id, BasicNode::new(address))
        });
        let founders = BTreeMap::from_iter(founders);
        match member.raft.initialize(founders).await {
            Ok(()) => Waiting("the first election".into()),
            Err(error) => Waiting(format!("the cluster's founding ({error})")),
        }
    }
}

/// Refuses a node that a recovery of its cluster has left out.
fn check_recovery(me: &Greeting, others: &[Greeting]) -> Result<(), Setback> {
    let apart = |other: &&Greeting| other.cluster == me.cluster && !other.is_with(me);
    let mut recoveries = (others.iter().filter(apart)).filter_map(|other| other.recovery.as_ref());
    // Of two nodes that were each recovered, the one that runs already stays.
    match recoveries.find(|theirs| theirs.generation >= generation(me.recovery.as_ref())) {
        Some(recovery) => Err(Refused(exclusion(me.id.node, recovery))),
        None => Ok(()),
    }
}
