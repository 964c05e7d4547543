//! Sampling the other nodes' clocks: whom to ask, how often, and which replies count. No I/O.

use serde::{Deserialize, Serialize};

use crate::protocol::NodeId;

/// The pause between two rounds of sampling.
pub const UPDATE_INTERVAL_MS: u64 = 1_000;
/// How long a round waits for each peer's reply.
pub const SAMPLE_TIMEOUT_MS: u64 = 500;
/// A reply that took longer means that this process was paused, so its age is unknown.
const MAX_ROUND_TRIP_MS: i64 = 2 * SAMPLE_TIMEOUT_MS as i64;
/// Enough for a sound median, and a bound on the traffic in a large cluster.
const MAX_PEERS: usize = 6;

/// What a node reports of its clock. The field names are part of the protocol between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    pub wall_ms: i64,
    pub trusted_ms: i64,
    /// Whether a majority of the clocks has shown the trusted time, and it has advanced without a gap
    /// since. A time that only comes from a checkpoint is behind by the node's downtime.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_confirmed: bool,
}

/// A peer's reading, with the times of the request and the reply on this node's monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct ClockSample {
    pub reading: ClockReading,
    pub sent_ms: i64,
    pub received_ms: i64,
}

impl ClockSample {
    pub(super) fn is_timely(&self) -> bool {
        self.received_ms - self.sent_ms <= MAX_ROUND_TRIP_MS
    }

    /// What the peer's clock shows at `steady_ms`, or `None` if the reply was late.
    pub(super) fn reading_at(&self, steady_ms: i64) -> Option<ClockReading> {
        let age_ms = steady_ms - self.received_ms;
        self.is_timely().then(|| ClockReading {
            wall_ms: self.reading.wall_ms.saturating_add(age_ms),
            trusted_ms: self.reading.trusted_ms.saturating_add(age_ms),
            ..self.reading
        })
    }
}

/// The quorum `members` that node `own` asks in one round, each once. Active brokers come first, since
/// they are likely to answer.
pub fn peers_to_sample(
    own: NodeId,
    members: impl IntoIterator<Item = NodeId>,
    is_active: impl Fn(NodeId) -> bool,
) -> Vec<NodeId> {
    let mut peers = Vec::from_iter(members.into_iter().filter(|&node| node != own));
    peers.sort_by_key(|&node| (!is_active(node), node));
    peers.dedup();
    peers.truncate(MAX_PEERS);
    peers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_other_nodes_are_sampled_once_each_and_active_ones_first() {
        let members = [1, 2, 3, 4, 5, 6, 7, 8, 9, 9].map(NodeId);
        let peers = peers_to_sample(NodeId(2), members, |node| node.0 >= 8);
        assert_eq!(peers, [8, 9, 1, 3, 4, 5].map(NodeId));
    }
}
