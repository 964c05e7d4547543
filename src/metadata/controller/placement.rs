//! Chooses brokers for new replicas: on different racks first, then evenly within the topic, then
//! evenly over the cluster.

use std::collections::BTreeMap;

use super::draft::Draft;
use crate::metadata::{ClusterImage, OFFSETS_TOPIC, Refusal, RegisteredBroker, TRANSACTIONS_TOPIC};
use crate::protocol::{ErrorCode, NodeId};

/// The replication factor by default, if there are as many voters.
const USUAL_FACTOR: usize = 3;

/// What each broker holds of some set of partitions.
#[derive(Default)]
pub(super) struct Load(BTreeMap<NodeId, Share>);

#[derive(Clone, Copy, Default)]
struct Share {
    /// As the preferred leader.
    leads: usize,
    replicas: usize,
}

impl Load {
    fn of<'a>(placement: impl Iterator<Item = &'a Vec<NodeId>>) -> Self {
        let mut load = Self::default();
        for (position, &node) in placement.flat_map(|replicas| replicas.iter().enumerate()) {
            load.add(node, position == 0);
        }
        load
    }

    fn add(&mut self, node: NodeId, leads: bool) {
        let share = self.0.entry(node).or_default();
        share.leads += usize::from(leads);
        share.replicas += 1;
    }

    fn share(&self, node: NodeId) -> Share {
        self.0.get(&node).copied().unwrap_or_default()
    }
}

struct Placer<'a> {
    image: &'a ClusterImage,
    cluster: &'a mut Load,
    topic: Load,
    /// How often the second follows the first directly. Spreading these spreads the partitions
    /// that a failed broker leaves behind.
    heirs: BTreeMap<(NodeId, NodeId), usize>,
}

impl Placer<'_> {
    fn count(&mut self, node: NodeId, leads: bool) {
        self.cluster.add(node, leads);
        self.topic.add(node, leads);
    }

    fn next_leader(&mut self) -> Option<NodeId> {
        let active = self.image.brokers().filter(|broker| broker.is_active());
        let leader = active.map(|broker| broker.id).min_by_key(|&node| {
            let cluster = self.cluster.share(node);
            (
                self.topic.share(node).leads,
                cluster.leads,
                cluster.replicas,
            )
        })?;
        self.count(leader, true);
        Some(leader)
    }

    /// Adds followers from the brokers that `admits` lets in, until there are `factor` replicas
    /// or no more brokers.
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
                    self.topic.share(broker.id).replicas,
                    self.cluster.share(broker.id).replicas,
                    self.heirs.get(&(leader, broker.id)),
                )
            });
            let Some(node) = best.map(|broker| broker.id) else {
                break;
            };
            self.count(node, false);
            replicas.push(node);
        }
        if given == 1 && replicas.len() > 1 {
            replicas[1..].sort_by_key(|&node| self.heirs.get(&(leader, node)).copied());
            *self.heirs.entry((leader, replicas[1])).or_default() += 1;
        }
    }
}

impl Draft {
    pub(super) fn default_factor(&self) -> usize {
        USUAL_FACTOR.min(self.image.voter_count())
    }

    /// The fewest replicas that an internal topic is to have.
    pub(super) fn internal_factor(&self, name: &str) -> usize {
        let given = match name {
            OFFSETS_TOPIC => self.image.local().offsets_topic_replication_factor,
            TRANSACTIONS_TOPIC => self.image.local().transaction_log_replication_factor,
            _ => None,
        };
        given.map_or(self.default_factor(), |factor| factor as usize)
    }

    fn placer(&mut self, topic: Load) -> Placer<'_> {
        let image = &self.image;
        let cluster = self.load.get_or_insert_with(|| {
            let topics = image.topics().filter(|_| image.has_several_brokers());
            let partitions = topics.flat_map(|topic| &topic.partitions);
            Load::of(partitions.map(|state| &state.replicas))
        });
        Placer {
            image,
            cluster,
            topic,
            heirs: BTreeMap::new(),
        }
    }

    /// The replicas of `count` more partitions of a topic that has `existing`. Each is led by an
    /// active broker. A fenced one is used only for want of another, or of another rack.
    pub(super) fn place<'a>(
        &mut self,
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
        let mut placer = self.placer(Load::of(existing));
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
    pub(super) fn widen(&mut self, placement: &mut [Vec<NodeId>], factor: usize) {
        let mut placer = self.placer(Load::of(placement.iter()));
        for replicas in placement {
            placer.fill(replicas, factor, RegisteredBroker::is_active);
        }
    }
}

/// Checks one partition's replicas as a client chose them.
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
