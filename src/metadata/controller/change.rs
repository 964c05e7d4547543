//! One change to one partition's state. Every change ends in [`PartitionChange::finish`], which alone elects
//! from the ISR and the ELR, completes reassignments and bumps epochs.
//!
//! A replica is in at most one of three sets:
//! - In the ISR it has every committed record, and its broker is active.
//! - In the ELR it has them too. It left an ISR that fell below the minimum, and nothing is
//!   committed until that has recovered.
//! - In the last known ELR it had them, but may since have lost what it had not synced.

use std::borrow::Cow;

use crate::metadata::{ClusterImage, PartitionState, Topic, record};
use crate::protocol::{NodeId, PartitionId};

pub(super) struct PartitionChange<'a> {
    pub image: &'a ClusterImage,
    pub topic: &'a Topic,
    pub index: i32,
    pub old: &'a PartitionState,
    /// Copied on write, since a pass over all partitions leaves most of them unchanged.
    new: Cow<'a, PartitionState>,
}

impl<'a> PartitionChange<'a> {
    pub fn new(
        image: &'a ClusterImage,
        topic: &'a Topic,
        index: i32,
        old: &'a PartitionState,
    ) -> Self {
        Self {
            image,
            topic,
            index,
            old,
            new: Cow::Borrowed(old),
        }
    }

    pub fn id(&self) -> PartitionId {
        PartitionId {
            topic: self.topic.id,
            index: self.index,
        }
    }

    pub fn state(&self) -> &PartitionState {
        &self.new
    }

    pub fn edit(&mut self) -> &mut PartitionState {
        self.new.to_mut()
    }

    /// Bumps the partition epoch even if nothing else changes.
    pub fn bump_partition_epoch(&mut self) {
        self.edit().partition_epoch = self.old.partition_epoch + 1;
    }

    /// Bumps the leader epoch even if the leader stays.
    pub fn bump_leader_epoch(&mut self) {
        self.edit().leader_epoch.0 = self.old.leader_epoch.0 + 1;
    }

    /// Moves `node`, which lags or is offline but has an intact log, from the ISR to the ELR.
    pub fn leave_isr(&mut self, node: NodeId) {
        if self.new.isr.contains(&node) {
            let state = self.edit();
            state.isr.retain(|&other| other != node);
            state.elr.push(node);
        }
    }

    /// Moves `node`, which may have lost its unsynced records, to the last known ELR.
    pub fn lose_tail(&mut self, node: NodeId) {
        if self.new.in_isr_or_elr(node) {
            self.remove_from_isr_and_elrs(node);
            self.edit().last_known_elr.push(node);
        }
    }

    /// Removes `node`, which may have lost any record, from all three sets. No unclean recovery
    /// waits for it.
    pub fn lose_log(&mut self, node: NodeId) {
        if self.new.in_isr_or_elr(node) {
            self.remove_from_isr_and_elrs(node);
        }
    }

    /// Moves the ELR to the last known ELR, since `min.insync.replicas` has changed. A leaderless
    /// partition commits nothing under the new value, so it keeps its ELR and avoids an unclean
    /// recovery.
    pub fn demote_elr(&mut self) {
        if self.new.leader.is_some() && !self.new.elr.is_empty() {
            let state = self.edit();
            state.last_known_elr.append(&mut state.elr);
        }
    }

    /// Removes `nodes` from the partition's assignment.
    pub fn drop_replicas(&mut self, nodes: &[NodeId]) {
        for &node in nodes {
            self.remove_from_isr_and_elrs(node);
            let state = self.edit();
            for list in [&mut state.replicas, &mut state.adding, &mut state.removing] {
                list.retain(|&other| other != node);
            }
            // The replica's log will be deleted, so the leader must forget its progress.
            self.bump_leader_epoch();
        }
    }

    fn remove_from_isr_and_elrs(&mut self, node: NodeId) {
        let state = self.edit();
        for list in [&mut state.isr, &mut state.elr, &mut state.last_known_elr] {
            list.retain(|&other| other != node);
        }
        state.leader.take_if(|leader| *leader == node);
    }

    /// Makes `node`, from outside the ISR, the leader and the whole ISR.
    pub fn elect_outside_isr(&mut self, node: NodeId) {
        let state = self.edit();
        (state.leader, state.isr) = (Some(node), vec![node]);
    }

    /// Elects `node`, and gives up the records that only other replicas have.
    pub fn elect_unclean(&mut self, node: NodeId, why: &str) {
        self.warn_of_loss(node, why);
        self.elect_outside_isr(node);
        self.edit().elr.clear();
        self.edit().last_known_elr.clear();
    }

    /// The record of the new state, or `None` if nothing has changed.
    pub fn finish(mut self) -> Option<record::Partition> {
        self.elect();
        if self.complete_reassignment() {
            self.elect();
        }
        if !self.new.elr.is_empty() || !self.new.last_known_elr.is_empty() {
            let has_recovered = self.new.isr.len() >= self.topic.min_isr(&self.new);
            let state = self.edit();
            for list in [&mut state.elr, &mut state.last_known_elr] {
                list.retain(|node| !has_recovered && !state.isr.contains(node));
            }
        }
        if self.new.leader != self.old.leader {
            self.bump_leader_epoch();
        }
        if *self.new == *self.old {
            return None;
        }
        self.bump_partition_epoch();
        self.assert_invariants();
        Some(self.new.to_record(self.topic.id, self.index as u32))
    }

    /// What [`Self::finish`] guarantees, whatever the old state and the command were.
    fn assert_invariants(&self) {
        let (old, new) = (self.old, self.state());
        assert!(
            new.leader.is_none_or(|leader| new.isr.contains(&leader)),
            "the leader is in the ISR: {new:?}"
        );
        let mut eligible = new.elr.iter().chain(&new.last_known_elr);
        assert!(
            eligible.all(|node| !new.isr.contains(node)),
            "no member of the ISR is in an ELR: {new:?}"
        );
        // The old epoch comes from the disk, and may be anywhere in its range.
        let epoch_bump = new.leader_epoch.0.wrapping_sub(old.leader_epoch.0);
        assert!(
            epoch_bump == 1 || (epoch_bump == 0 && new.leader == old.leader),
            "a leader epoch has one leader and never goes back: {old:?} to {new:?}"
        );
    }

    fn elect(&mut self) {
        let state = self.state();
        if state.leader.is_some_and(|node| state.isr.contains(&node)) {
            return;
        }
        let best_leader = |among: &[NodeId]| {
            let by_preference = state.replicas.iter().copied();
            (self.image).best_leader(by_preference.filter(|node| among.contains(node)))
        };
        if let Some(node) = best_leader(&state.isr) {
            self.edit().leader = Some(node);
        } else if let Some(node) = best_leader(&state.elr) {
            self.elect_outside_isr(node);
        } else if let (&[only], Some(_)) = (&state.replicas[..], best_leader(&state.last_known_elr))
        {
            self.warn_of_loss(only, "it is the only replica, and did not stop cleanly");
            self.elect_outside_isr(only);
        } else if state.leader.is_some() {
            self.edit().leader = None;
        }
    }

    pub fn warn_of_loss(&self, leader: NodeId, why: &str) {
        tracing::warn!(
            "{}-{} may have lost records: electing broker {leader}, because {why}",
            self.topic.name,
            self.index
        );
    }

    fn complete_reassignment(&mut self) -> bool {
        let state = self.state();
        if !state.is_reassigning() {
            return false;
        }
        let target = state.target_replicas();
        let is_in_sync = |node: &&NodeId| state.isr.contains(node);
        let mut added = state.adding.iter().filter(|node| target.contains(node));
        let is_done = added.all(|node| is_in_sync(&node))
            && target.iter().filter(is_in_sync).count() >= self.topic.min_isr_of(target.len());
        if is_done {
            let removed = state.removing.clone();
            self.drop_replicas(&removed);
            self.edit().adding.clear();
            self.bump_leader_epoch();
        }
        is_done
    }
}
