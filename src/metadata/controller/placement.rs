//! Chooses brokers for new replicas: on different racks first, then evenly within the topic, then
//! evenly over the cluster.

use std::collections::BTreeMap;

use super::draft::Draft;
use crate::metadata::image::load::BrokerLoad;
use crate::metadata::{
    ClusterImage, OFFSETS_TOPIC, Refusal, RegisteredBroker, SHARE_STATE_TOPIC, TRANSACTIONS_TOPIC,
};
use crate::protocol::{ErrorCode, NodeId};

struct Placer<'a> {
    image: &'a ClusterImage,
    cluster: BrokerLoad,
    topic: BrokerLoad,
    /// For each pair of brokers, in how many assignments they are the first two replicas. Balancing
    /// these counts spreads a failed broker's leaderships over the others.
    first_pairs: BTreeMap<(NodeId, NodeId), usize>,
}

impl Placer<'_> {
    fn count(&mut self, node: NodeId, leads: bool) {
        self.cluster.add(node, leads);
        self.topic.add(node, leads);
    }

    fn next_leader(&mut self) -> Option<NodeId> {
        let active = self.image.brokers().filter(|broker| broker.is_active());
        let leader = active.map(|broker| broker.id).min_by_key(|&node| {
            let cluster = self.cluster.counts(node);
            (
                self.image.is_drained(node),
                self.topic.counts(node).leads,
                cluster.leads,
                cluster.replicas,
            )
        })?;
        self.count(leader, true);
        Some(leader)
    }

    /// Adds followers from the brokers for which `admits` is true, until there are `factor`
    /// replicas or no more brokers.
    fn fill(
        &mut self,
        replicas: &mut Vec<NodeId>,
        factor: usize,
        admits: fn(&RegisteredBroker) -> bool,
    ) {
        let (image, leader, given) = (self.image, replicas[0], replicas.len());
        while replicas.len() < factor {
            let free = image
                .brokers()
                .filter(|broker| admits(broker) && !replicas.contains(&broker.id));
            let best = free.min_by_key(|broker| {
                let shares_rack = |node: &&NodeId| {
                    let rack = image.broker(**node).and_then(RegisteredBroker::rack);
                    rack.is_some() && rack == broker.rack()
                };
                (
                    replicas.iter().filter(shares_rack).count(),
                    !broker.is_active(),
                    image.is_drained(broker.id),
                    self.topic.counts(broker.id).replicas,
                    self.cluster.counts(broker.id).replicas,
                    self.first_pairs.get(&(leader, broker.id)),
                )
            });
            let Some(node) = best.map(|broker| broker.id) else {
                break;
            };
            self.count(node, false);
            replicas.push(node);
        }
        if given == 1 && replicas.len() > 1 {
            replicas[1..].sort_by_key(|&node| self.first_pairs.get(&(leader, node)).copied());
            *self.first_pairs.entry((leader, replicas[1])).or_default() += 1;
        }
    }
}

impl Draft {
    /// The minimum replication factor of an internal topic.
    pub(super) fn internal_factor(&self, name: &str) -> usize {
        let given = match name {
            OFFSETS_TOPIC => self.image.local().offsets_topic_replication_factor,
            TRANSACTIONS_TOPIC => self.image.local().transaction_log_replication_factor,
            SHARE_STATE_TOPIC => self.image.local().share_state_replication_factor,
            _ => None,
        };
        given.map_or(self.image.default_factor(), |factor| factor as usize)
    }

    fn placer(&self, topic: BrokerLoad) -> Placer<'_> {
        Placer {
            image: &self.image,
            cluster: self.image.load().clone(),
            topic,
            first_pairs: BTreeMap::new(),
        }
    }

    /// Assigns `count` more partitions of a topic whose assignment so far is `existing`. Each gets
    /// an active leader. A fenced or drained broker is used only if no other broker, or no other rack, is
    /// left.
    pub(super) fn place<'a>(
        &self,
        existing: impl Iterator<Item = &'a Vec<NodeId>>,
        count: usize,
        factor: usize,
    ) -> Result<Vec<Vec<NodeId>>, Refusal> {
        let refuse = |problem| Refusal::new(ErrorCode::InvalidReplicationFactor, problem);
        let brokers = self.image.brokers().count();
        if factor > brokers {
            return Err(refuse(format!(
                "A replication factor of {factor} cannot be reached with {brokers} broker(s)."
            )));
        }
        let mut placer = self.placer(BrokerLoad::of(existing));
        // All leaders first, so that followers are chosen knowing every broker's final share.
        let leaders = (0..count).map(|_| Some(vec![placer.next_leader()?]));
        let mut placement: Vec<_> = leaders
            .collect::<Option<_>>()
            .ok_or_else(|| refuse("Every broker is fenced or shutting down.".into()))?;
        for replicas in &mut placement {
            placer.fill(replicas, factor, |_| true);
        }
        Ok(placement)
    }

    /// Brings a topic's partitions as near to `factor` replicas as the active brokers allow.
    pub(super) fn add_replicas(&self, placement: &mut [Vec<NodeId>], factor: usize) {
        let mut placer = self.placer(BrokerLoad::of(placement.iter()));
        for replicas in placement {
            placer.fill(replicas, factor, RegisteredBroker::is_active);
        }
    }
}

/// Validates a manual assignment of one partition.
pub(super) fn check_replicas(image: &ClusterImage, replicas: &[NodeId]) -> Result<(), Refusal> {
    if replicas.is_empty() {
        return Err(bad_assignment("A partition needs at least one replica."));
    }
    for (position, &node) in replicas.iter().enumerate() {
        if image.broker(node).is_none() {
            return Err(bad_assignment(format!("There is no broker {node}.")));
        }
        if replicas[..position].contains(&node) {
            return Err(bad_assignment(format!("Broker {node} is named twice.")));
        }
    }
    Ok(())
}

pub(super) fn bad_assignment(problem: impl Into<String>) -> Refusal {
    Refusal::new(ErrorCode::InvalidReplicaAssignment, problem)
}
