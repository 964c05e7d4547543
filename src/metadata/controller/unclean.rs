//! `unclean.leader.election.enable`: elects a replica that is out of sync when no other can lead.

use super::Controller;
use super::change::PartitionChange;
use super::draft::Draft;
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, PartitionId};

impl Controller {
    pub(super) fn elect_where_loss_is_allowed(&mut self, draft: &mut Draft, now_ms: i64) {
        // What a draft has changed may never be committed, so only the image itself is searched.
        if !draft.records.is_empty() {
            return;
        }
        if self.leaderless.0 != draft.image.version() {
            self.leaderless = (draft.image.version(), leaderless(&draft.image));
        }
        for &id in &self.leaderless.1 {
            let elected = draft.change(id, |change| {
                if let Some(winner) = self.unclean_winner(change, now_ms) {
                    change.elect_unclean(winner, "unclean.leader.election.enable is true");
                }
                Ok(())
            });
            elected.expect("the partition is in this image");
        }
    }

    /// `None` while a replica that is running may turn out to lose less.
    fn unclean_winner(&self, change: &PartitionChange<'_>, now_ms: i64) -> Option<NodeId> {
        let (state, image) = (change.old, change.image);
        let is_starting = |node| {
            self.sessions.is_live(node, now_ms)
                && image
                    .broker(node)
                    .is_some_and(|it| it.is_fenced() && !it.is_shutting_down())
        };
        if state.leader.is_some()
            || (state.replicas.iter()).any(|&node| state.in_isr_or_elr(node) && is_starting(node))
        {
            return None;
        }
        let has_failed = |node| self.failures.contains_key(&(change.id(), node));
        let replicas = state.replicas.iter().copied();
        let usable = replicas.filter(|&node| image.is_active(node) && !has_failed(node));
        match state.needs_recovery() {
            true => self.recoveries.best_once_reported(change, usable),
            false => usable.min_by_key(|node| {
                (
                    self.recoveries.is_lost(change, *node),
                    !state.last_known_elr.contains(node),
                    state.adding.contains(node),
                )
            }),
        }
    }
}

fn leaderless(image: &ClusterImage) -> Vec<PartitionId> {
    let topics = image
        .topics()
        .filter(|it| it.config.unclean_leader_election_enable);
    let of_topics = topics.flat_map(|topic| {
        let states = (0..).zip(&topic.partitions);
        let id = |(index, _)| PartitionId {
            topic: topic.id,
            index,
        };
        states.filter(|(_, state)| state.leader.is_none()).map(id)
    });
    of_topics.collect()
}
