//! One step of one partition's state. Every change goes through [`Change::finish`], which alone
//! elects from the ISR and the ELR, completes reassignments and raises epochs.
//!
//! A replica has at most one of three standings:
//! - In the ISR it has every committed record, and its broker is active.
//! - In the ELR it has them too. It left an ISR that fell below the minimum, and nothing is
//!   committed until that has recovered.
//! - In the last known ELR it had them, but may since have lost what it had not synced.

use std::borrow::Cow;

use crate::metadata::{ClusterImage, PartitionState, Topic, record};
use crate::protocol::{NodeId, PartitionId};

pub(super) struct Change<'a> {
    pub image: &'a ClusterImage,
    pub topic: &'a Topic,
    pub index: i32,
    pub old: &'a PartitionState,
    /// Most partitions are untouched by a pass over all of them, and are not copied.
    new: Cow<'a, PartitionState>,
}

impl<'a> Change<'a> {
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

    /// Raises the partition epoch even if nothing else changes.
    pub fn touch(&mut self) {
        self.edit().partition_epoch = self.old.partition_epoch + 1;
    }

    /// Raises the leader epoch even if the leader stays.
    pub fn renew_leadership(&mut self) {
        self.edit().leader_epoch.0 = self.old.leader_epoch.0 + 1;
    }

    /// `node` is out of sync or out of service, with its log intact.
    pub fn leave_isr(&mut self, node: NodeId) {
        if self.new.isr.contains(&node) {
            let state = self.edit();
            state.isr.retain(|&other| other != node);
            state.elr.push(node);
        }
    }

    /// `node` may have lost what it had not synced.
    pub fn lose_tail(&mut self, node: NodeId) {
        if self.new.in_isr_or_elr(node) {
            self.strip(node);
            self.edit().last_known_elr.push(node);
        }
    }

    /// `node` may have lost anything, so no recovery waits for it.
    pub fn lose_log(&mut self, node: NodeId) {
        if self.new.in_isr_or_elr(node) {
            self.strip(node);
        }
    }

    /// The ELR was earned under another minimum. With no leader nothing is committed under the
    /// new one either, so there it stays, and spares the partition an unclean recovery.
    pub fn distrust_elr(&mut self) {
        if self.new.leader.is_some() && !self.new.elr.is_empty() {
            let state = self.edit();
            state.last_known_elr.append(&mut state.elr);
        }
    }

    /// Takes `nodes` out of the partition altogether.
    pub fn drop_replicas(&mut self, nodes: &[NodeId]) {
        for &node in nodes {
            self.strip(node);
            let state = self.edit();
            for list in [&mut state.replicas, &mut state.adding, &mut state.removing] {
                list.retain(|&other| other != node);
            }
            // Its log will be deleted, so the leader must forget how far it had come.
            self.renew_leadership();
        }
    }

    fn strip(&mut self, node: NodeId) {
        let state = self.edit();
        for list in [&mut state.isr, &mut state.elr, &mut state.last_known_elr] {
            list.retain(|&other| other != node);
        }
        state.leader.take_if(|leader| *leader == node);
    }

    /// Makes `node`, from outside the ISR, the leader and the whole ISR.
    pub fn start_over_with(&mut self, node: NodeId) {
        let state = self.edit();
        (state.leader, state.isr) = (Some(node), vec![node]);
    }

    /// The record of the new state, unless that is the old one.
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
            self.renew_leadership();
        }
        if *self.new == *self.old {
            return None;
        }
        self.touch();
        Some(self.new.to_record(self.topic.id, self.index as u32))
    }

    fn elect(&mut self) {
        let state = self.state();
        if state.leader.is_some_and(|node| state.isr.contains(&node)) {
            return;
        }
        let first_active = |among: &[NodeId]| {
            let mut by_preference = state.replicas.iter().copied();
            by_preference.find(|node| among.contains(node) && self.image.is_active(*node))
        };
        if let Some(node) = first_active(&state.isr) {
            self.edit().leader = Some(node);
        } else if let Some(node) = first_active(&state.elr) {
            self.start_over_with(node);
        } else if let (&[only], Some(_)) =
            (&state.replicas[..], first_active(&state.last_known_elr))
        {
            self.warn_of_loss(only, "it is the only replica, and did not stop cleanly");
            self.start_over_with(only);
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
            self.renew_leadership();
        }
        is_done
    }
}
