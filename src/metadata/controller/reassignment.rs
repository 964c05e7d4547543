//! Starts and cancels moves of a partition's replicas. [`Change::finish`] completes them.
//!
//! Meanwhile `replicas` holds the target followed by `removing`, and the replicas from before the
//! move are those that are not in `adding`.

use super::change::Change;
use super::draft::Draft;
use super::placement::{bad_assignment, check_replicas};
use crate::metadata::{Refusal, is_internal};
use crate::protocol::{ErrorCode, NodeId, PartitionId};

impl Draft {
    pub(super) fn reassign(
        &mut self,
        id: PartitionId,
        target: &[NodeId],
        may_change_factor: bool,
    ) -> Result<(), Refusal> {
        self.change(id, |change| {
            check_replicas(change.image, target)?;
            let factor = change.old.target_replicas().len();
            if !may_change_factor && target.len() != factor {
                let problem = format!(
                    "The replication factor would change from {factor} to {}.",
                    target.len()
                );
                return Err(Refusal::new(ErrorCode::InvalidReplicationFactor, problem));
            }
            aim_at(change, target);
            Ok(())
        })
    }

    pub(super) fn cancel_reassignment(&mut self, id: PartitionId) -> Result<(), Refusal> {
        self.change(id, |change| {
            let old = change.old;
            if !old.is_reassigning() {
                let problem = "No partition reassignment is in progress.";
                return Err(Refusal::new(ErrorCode::NoReassignmentInProgress, problem));
            }
            let staying = without(&old.isr, &old.adding).len();
            if old.adding.iter().any(|&node| old.in_isr_or_elr(node))
                && staying < change.topic.min_isr(old)
            {
                return Err(bad_assignment(
                    "Too few of the original replicas are in sync to do without the new ones.",
                ));
            }
            change.drop_replicas(&old.adding);
            change.edit().removing.clear();
            Ok(())
        })
    }

    /// Adds active brokers to the partitions of internal topics that are below their factor.
    pub(super) fn grow_internal_topics(&mut self) {
        let topics = self.image.topics().filter(|topic| is_internal(&topic.name));
        let mut topics: Vec<_> = topics.cloned().collect();
        topics.sort_unstable_by_key(|topic| topic.id);
        let active = self.image.brokers().filter(|it| it.is_active()).count();
        for topic in topics {
            let factor = self.internal_factor(&topic.name);
            let mut placement: Vec<_> = topic
                .partitions
                .iter()
                .map(|state| state.target_replicas())
                .collect();
            let short: Vec<_> = (0..)
                .zip(&placement)
                .filter(|(_, replicas)| replicas.len() < factor)
                .map(|(index, _)| index)
                .collect();
            if short.is_empty() || active < 2 {
                continue;
            }
            self.widen(&mut placement, factor);
            for index in short {
                let id = PartitionId {
                    topic: topic.id,
                    index,
                };
                let grown = self.change(id, |change| {
                    aim_at(change, &placement[index as usize]);
                    Ok(())
                });
                grown.expect("the partition was just seen");
            }
        }
    }
}

fn aim_at(change: &mut Change<'_>, target: &[NodeId]) {
    let old = change.old;
    // A replica that an earlier move was adding goes at once, unless the partition counts on it.
    let mut abandoned = without(&old.adding, target);
    abandoned.retain(|&node| !old.in_isr_or_elr(node));
    change.drop_replicas(&abandoned);

    let state = change.edit();
    state.adding.extend(without(target, &state.replicas));
    state.removing = without(&state.replicas, target);
    state.replicas = [target, &state.removing[..]].concat();
}

fn without(nodes: &[NodeId], unwanted: &[NodeId]) -> Vec<NodeId> {
    let kept = nodes.iter().filter(|node| !unwanted.contains(node));
    kept.copied().collect()
}
