//! Keeps leadership off the brokers in `drained.brokers`.
//!
//! A drained broker stays in its ISRs, and leads only where no other replica can.

use super::Controller;
use super::draft::Draft;
use crate::config::{DRAINED_BROKERS, Edit};
use crate::metadata::{ClusterImage, ConfigChange, Refusal, Resource};
use crate::protocol::NodeId;

/// How often the controller looks for a replica that has caught up with a drained leader.
const HAND_OVER_INTERVAL_MS: i64 = 1000;

impl Controller {
    /// Gives each partition that a drained broker leads to another replica in its ISR, if there is one.
    pub(super) fn hand_over_drained(&mut self, draft: &mut Draft, now_ms: i64) {
        self.drained_ms = now_ms;
        if draft.image.local().drained_brokers.is_empty() {
            return;
        }
        draft.change_all(|change| {
            let (image, state) = (change.image, change.old);
            if !state.leader.is_some_and(|node| image.is_drained(node)) {
                return;
            }
            let can_take_over = |node: &NodeId| {
                state.isr.contains(node)
                    && image.is_active(*node)
                    && !image.is_drained(*node)
                    && !self.failures.contains_key(&(change.id(), *node))
            };
            if let Some(node) = state.replicas.iter().copied().find(can_take_over) {
                change.edit().leader = Some(node);
            }
        });
    }

    pub(super) fn hand_over_due_ms(&self, image: &ClusterImage) -> Option<i64> {
        let has_drained = !image.local().drained_brokers.is_empty();
        has_drained.then_some(self.drained_ms + HAND_OVER_INTERVAL_MS)
    }
}

impl Draft {
    /// For a broker that is unregistered, so that a new one with its id may lead.
    pub(super) fn undrain(&mut self, node: NodeId) -> Result<(), Refusal> {
        if !self.image.is_drained(node) {
            return Ok(());
        }
        self.alter_config(&ConfigChange {
            resource: Resource::Cluster,
            replace: false,
            edits: vec![(DRAINED_BROKERS.into(), Edit::Subtract(node.to_string()))],
        })
    }
}
