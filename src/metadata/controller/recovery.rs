//! Unclean recovery: elects a leader for a partition with an empty ISR and ELR, by comparing the
//! logs that its replicas report.

use std::collections::BTreeMap;

use super::Controller;
use super::change::PartitionChange;
use super::draft::Draft;
use super::leaders::{check_leader_epoch, check_replica, not_needed};
use crate::metadata::{ClusterImage, LogSummary, Refusal, ReplicaFailure};
use crate::protocol::{ErrorCode, NodeId, PartitionId};

/// How long a recovery waits for other live replicas once the whole last known ELR has reported.
const GRACE_MS: i64 = 5000;

#[derive(Debug, Default)]
pub(super) struct UncleanRecoveries(BTreeMap<PartitionId, UncleanRecovery>);

#[derive(Debug, Default)]
struct UncleanRecovery {
    /// Each replica's report, with the broker epoch of its sender.
    reports: BTreeMap<NodeId, (i64, LogSummary)>,
    /// The replicas that have reported a lost log, each with its broker epoch.
    lost: BTreeMap<NodeId, i64>,
    /// When the reports of the last known ELR became complete.
    all_reported_ms: Option<i64>,
}

impl UncleanRecoveries {
    /// The active replica with the best log, once each of `awaited` has reported a log or its loss.
    pub fn best_once_reported(
        &self,
        change: &PartitionChange<'_>,
        mut awaited: impl Iterator<Item = NodeId>,
    ) -> Option<NodeId> {
        let (recovery, image) = (self.0.get(&change.id())?, change.image);
        let has_reported =
            |node| recovery.log(change, node).is_some() || recovery.is_lost(image, node);
        let best = recovery.best(change, |node, _| image.is_active(node))?;
        awaited.all(has_reported).then_some(best.0)
    }

    /// Whether the replica has reported a lost log since the partition last had a leader.
    pub fn is_lost(&self, change: &PartitionChange<'_>, node: NodeId) -> bool {
        (self.0.get(&change.id())).is_some_and(|it| it.is_lost(change.image, node))
    }

    pub fn forget_finished(&mut self, image: &ClusterImage) {
        self.0.retain(|&id, _| {
            let partition = image.partition(id);
            partition.is_some_and(|(_, state)| state.leader.is_none())
        });
    }
}

impl UncleanRecovery {
    /// The report of `node`, unless its log may have changed since.
    fn log(&self, change: &PartitionChange<'_>, node: NodeId) -> Option<&LogSummary> {
        let (broker_epoch, log) = self.reports.get(&node)?;
        let is_current = log.leader_epoch == change.old.leader_epoch
            && change.image.broker(node)?.epoch() == *broker_epoch;
        is_current.then_some(log)
    }

    fn is_lost(&self, image: &ClusterImage, node: NodeId) -> bool {
        let broker = image.broker(node);
        broker.is_none_or(|broker| self.lost.get(&node) == Some(&broker.epoch()))
    }

    /// The best log for which `admits` is true. Ties go to an active broker, then to the earlier
    /// replica in the assignment.
    fn best(
        &self,
        change: &PartitionChange<'_>,
        admits: impl Fn(NodeId, &LogSummary) -> bool,
    ) -> Option<(NodeId, &LogSummary)> {
        let replicas = change.old.replicas.iter().rev();
        replicas
            .filter_map(|&node| Some((node, self.log(change, node)?)))
            .filter(|&(node, log)| admits(node, log))
            .max_by_key(|&(node, log)| (log.rank(), change.image.is_active(node)))
    }

    /// The replica to elect, or `None` while the recovery must wait.
    fn winner(
        &mut self,
        change: &PartitionChange<'_>,
        is_live: impl Fn(NodeId) -> bool,
        now_ms: i64,
    ) -> Option<NodeId> {
        let (members, image) = (&awaited(change), change.image);
        if members.iter().any(|&node| self.log(change, node).is_none()) {
            self.all_reported_ms = None;
            return None;
        }
        let in_grace_period = now_ms - *self.all_reported_ms.get_or_insert(now_ms) < GRACE_MS;
        let is_ready = |node| image.is_active(node) && self.log(change, node).is_some();
        let mut replicas = change.old.replicas.iter();
        if in_grace_period && replicas.any(|&node| is_live(node) && !is_ready(node)) {
            return None;
        }
        // If any awaited replica kept its log, the best of their logs has every committed record.
        // Another replica can rank higher and still lack some, with a record from a leader that was
        // deposed before it committed anything. So such a replica wins only if it contains that
        // best log.
        let best_awaited = self.best(change, |node, _| members.contains(&node));
        let best = self.best(change, |node, log| {
            image.is_active(node)
                && best_awaited.is_none_or(|(_, best_awaited)| log.contains(best_awaited))
        });
        best.map(|(node, _)| node)
    }
}

/// The replicas whose reports a recovery waits for: the last known ELR or, if that is empty, all
/// replicas. A replica that has lost its log sends no report until an operator has accepted the
/// loss.
fn awaited(change: &PartitionChange<'_>) -> Vec<NodeId> {
    let state = change.old;
    if !state.last_known_elr.is_empty() {
        return state.last_known_elr.clone();
    }
    let registered = (state.replicas.iter()).filter(|node| change.image.broker(**node).is_some());
    let (adding, original): (Vec<_>, Vec<_>) =
        registered.partition(|node| state.adding.contains(node));
    // A replica that is being added may be empty, and must not win while the original replicas are
    // damaged.
    if original.is_empty() {
        adding
    } else {
        original
    }
}

impl Controller {
    /// Brokers repeat their reports, so a recovery needs no timer and survives a change of
    /// controller.
    pub(super) fn report_log(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        broker_epoch: i64,
        log: &LogSummary,
        now_ms: i64,
    ) -> Result<(), Refusal> {
        draft.change(log.partition, |change| {
            check_leader_epoch(change.old, log.leader_epoch)?;
            check_replica(change.old, node)?;
            if !change.old.needs_recovery() {
                return Err(not_needed());
            }
            let recovery = self.recoveries.0.entry(log.partition).or_default();
            recovery.lost.remove(&node);
            recovery.reports.insert(node, (broker_epoch, log.clone()));
            let is_live = |node| self.sessions.is_live(node, now_ms);
            if let Some(winner) = recovery.winner(change, is_live, now_ms) {
                let why = "it has the best log, and no in-sync replica stopped cleanly";
                change.warn_of_loss(winner, why);
                // The others stay in the last known ELR: the winner may crash again before they
                // have caught up, and lose what only its page cache held.
                change.elect_outside_isr(winner);
            }
            Ok(())
        })
    }

    /// Also records a lost log of a leaderless partition, so that an unclean election prefers other replicas.
    pub(super) fn report_failure(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        broker_epoch: i64,
        failure: &ReplicaFailure,
    ) -> Result<(), Refusal> {
        let id = failure.partition;
        draft.fail_replica(node, failure)?;
        let state = draft.image.partition(id);
        if failure.is_lost && state.is_some_and(|(_, state)| state.leader.is_none()) {
            let recovery = self.recoveries.0.entry(id).or_default();
            recovery.lost.insert(node, broker_epoch);
        }
        Ok(())
    }

    /// Elects a live replica without waiting for those that may have more records.
    pub(super) fn elect_unclean(&self, draft: &mut Draft, id: PartitionId) -> Result<(), Refusal> {
        draft.change(id, |change| {
            let (old, image) = (change.old, change.image);
            if old.leader.is_some() {
                return Err(not_needed());
            }
            let recovery = self.recoveries.0.get(&id);
            let best = recovery.and_then(|it| it.best(change, |node, _| image.is_active(node)));
            let likeliest_first = old.last_known_elr.iter().chain(&old.replicas).copied();
            let live = likeliest_first.filter(|&node| image.is_active(node));
            let is_lost = |node: &NodeId| self.recoveries.is_lost(change, *node);
            let winner = best
                .map(|(node, _)| node)
                .or_else(|| live.min_by_key(is_lost))
                .ok_or_else(|| {
                    let problem = "No replica is on a live broker.";
                    Refusal::new(ErrorCode::EligibleLeadersNotAvailable, problem)
                })?;
            change.elect_unclean(winner, "an unclean election was asked for");
            Ok(())
        })
    }
}
