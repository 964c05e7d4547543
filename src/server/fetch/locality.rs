//! Chooses the replica that a consumer with a rack reads from (KIP-392).

use crate::metadata::{ClusterImage, PartitionState};
use crate::partition::Locality;
use crate::protocol::NodeId;

/// A consumer that has named its rack.
pub struct ConsumerPlace<'a> {
    pub rack: &'a str,
    pub listener: &'a str,
}

impl ConsumerPlace<'_> {
    /// As Kafka's RackAwareReplicaSelector: the leader if it is in the rack, else an in-sync follower
    /// there. The partition's `index` spreads the choice among several.
    pub(super) fn locality(
        &self,
        image: &ClusterImage,
        state: &PartitionState,
        index: i32,
    ) -> Locality {
        let is_near = |node: &&NodeId| {
            let broker = image
                .broker(**node)
                .filter(|it| it.rack() == Some(self.rack));
            broker.is_some_and(|it| it.is_active() && it.endpoint(self.listener).is_some())
        };
        let config = image.local();
        if !config.has_rack_selector() || is_near(&&config.node_id) {
            return Locality::Here;
        }
        let near = || state.isr.iter().filter(is_near);
        let chosen = near().nth(index as usize % near().count().max(1));
        chosen.map_or(Locality::Here, |node| Locality::Prefers(*node))
    }
}
