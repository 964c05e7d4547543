//! Starts and cancels partition reassignments. [`PartitionChange::finish`] completes them.
//!
//! During a reassignment, `replicas` holds the target followed by `removing`. The original replicas
//! are those that are not in `adding`.

use super::change::PartitionChange;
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
            set_target_replicas(change, target);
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

    /// Adds active brokers to those partitions of internal topics that are below their replication
    /// factor.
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
            self.add_replicas(&mut placement, factor);
            for index in short {
                let id = PartitionId {
                    topic: topic.id,
                    index,
                };
                let grown = self.change(id, |change| {
                    set_target_replicas(change, &placement[index as usize]);
                    Ok(())
                });
                grown.expect("the partition was just seen");
            }
        }
    }
}

fn set_target_replicas(change: &mut PartitionChange<'_>, target: &[NodeId]) {
    let old = change.old;
    // A replica that a superseded reassignment was adding is dropped at once, unless it is in the
    // ISR or an ELR.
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
