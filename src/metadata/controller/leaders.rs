//! ISR changes and failure reports from replicas, and preferred leader elections.

use std::cmp::Ordering;

use super::change::PartitionChange;
use super::draft::Draft;
use crate::metadata::{IsrChange, PartitionState, Refusal, ReplicaFailure};
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, PartitionId};

impl Draft {
    pub(super) fn alter_isr(&mut self, sender: NodeId, asked: &IsrChange) -> Result<(), Refusal> {
        self.change(asked.partition, |change| {
            let old = change.old;
            check_leader_epoch(old, asked.leader_epoch)?;
            check_partition_epoch(old, asked.partition_epoch)?;
            let isr: Vec<_> = asked.isr.iter().map(|&(node, _)| node).collect();
            let members = old.replicas.iter().filter(|node| isr.contains(node));
            if old.leader != Some(sender) || !isr.contains(&sender) || members.count() != isr.len()
            {
                let problem = "An ISR comes from the leader, and holds it and other replicas once.";
                return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
            }
            for &(node, epoch) in asked.isr.iter().filter(|(node, _)| !old.isr.contains(node)) {
                // A restarted broker may have lost what it had fetched.
                let broker = change.image.broker(node);
                if !broker.is_some_and(|broker| broker.is_active() && broker.epoch() == epoch) {
                    let problem = format!("Broker {node} is fenced, stopping or restarted.");
                    return Err(Refusal::new(ErrorCode::IneligibleReplica, problem));
                }
            }
            for &node in old.isr.iter().filter(|node| !isr.contains(node)) {
                change.leave_isr(node);
            }
            change.edit().isr = isr;
            // Even for an unchanged ISR: that is how a leader fences a proposal whose outcome is
            // unknown.
            change.bump_partition_epoch();
            Ok(())
        })
    }

    pub(super) fn fail_replica(
        &mut self,
        node: NodeId,
        failure: &ReplicaFailure,
    ) -> Result<(), Refusal> {
        self.change(failure.partition, |change| {
            let old = change.old;
            check_partition_epoch(old, failure.partition_epoch)?;
            check_replica(old, node)?;
            // A member of the last known ELR counts: it may have exactly the records that this log
            // has lost.
            let is_peer = |&other: &NodeId| other != node && old.in_isr_or_elr(other);
            let has_peer = old.replicas.iter().any(is_peer);
            // The last replica that had every record stays in the last known ELR, so that recovery
            // waits for its repair. A sole replica does not: it would be re-elected at once, and
            // recovery waits for it in any case.
            if failure.is_lost && (has_peer || old.replicas.len() == 1) {
                change.lose_log(node);
            } else if failure.is_lost || has_peer || old.leader != Some(node) {
                change.lose_tail(node);
            }
            // The log may have shrunk under an unchanged broker epoch. A new leader epoch
            // invalidates everything from before: the leader's record of its offsets, log reports,
            // proposals and delayed fetches.
            change.bump_leader_epoch();
            Ok(())
        })
    }

    pub(super) fn elect_preferred(&mut self, id: PartitionId) -> Result<(), Refusal> {
        self.change(id, |change| {
            if change.old.leader == change.old.replicas.first().copied() {
                return Err(not_needed());
            }
            let preferred = electable_preferred(change).ok_or_else(|| {
                let problem = "The preferred replica is not in sync, or its broker is drained.";
                Refusal::new(ErrorCode::PreferredLeaderNotAvailable, problem)
            })?;
            change.edit().leader = Some(preferred);
            Ok(())
        })
    }

    pub(super) fn return_to_preferred(
        &mut self,
        is_electable: impl Fn(PartitionId, NodeId) -> bool,
    ) {
        self.change_all(|change| {
            if let Some(preferred) = electable_preferred(change)
                && change.old.leader != Some(preferred)
                && !change.old.is_reassigning()
                && is_electable(change.id(), preferred)
            {
                change.edit().leader = Some(preferred);
            }
        });
    }
}

fn electable_preferred(change: &PartitionChange<'_>) -> Option<NodeId> {
    let preferred = *change.old.replicas.first()?;
    let may_lead = change.image.is_active(preferred) && !change.image.is_drained(preferred);
    (may_lead && change.old.isr.contains(&preferred)).then_some(preferred)
}

pub(super) fn not_needed() -> Refusal {
    let problem = "Leader election not needed for topic partition.";
    Refusal::new(ErrorCode::ElectionNotNeeded, problem)
}

pub(super) fn check_replica(state: &PartitionState, node: NodeId) -> Result<(), Refusal> {
    if !state.replicas.contains(&node) {
        let problem = format!("Broker {node} holds no replica of this partition.");
        return Err(Refusal::new(ErrorCode::NotLeaderOrFollower, problem));
    }
    Ok(())
}

pub(super) fn check_leader_epoch(state: &PartitionState, seen: LeaderEpoch) -> Result<(), Refusal> {
    let code = match seen.cmp(&state.leader_epoch) {
        Ordering::Equal => return Ok(()),
        Ordering::Less => ErrorCode::FencedLeaderEpoch,
        Ordering::Greater => ErrorCode::UnknownLeaderEpoch,
    };
    let problem = format!("The leader epoch is {}.", state.leader_epoch);
    Err(Refusal::new(code, problem))
}

fn check_partition_epoch(state: &PartitionState, seen: i32) -> Result<(), Refusal> {
    if seen != state.partition_epoch {
        let problem = format!("The partition epoch is {}.", state.partition_epoch);
        return Err(Refusal::new(ErrorCode::InvalidUpdateVersion, problem));
    }
    Ok(())
}
