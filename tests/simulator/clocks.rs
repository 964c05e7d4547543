//! Each node's wall clock, which a fault may set wrong, and the real [`TrustedClock`] on top of it.

use hayase::clock::{ClockCheckpoint, ClockSample, Time, TrustedClock, peers_to_sample};
use hayase::protocol::NodeId;

use crate::sim::{MOST_NODES, START_MS, Sim, node_at, place_of};

#[derive(Default)]
pub struct Clocks {
    /// The one node whose wall clock is wrong, and by how much.
    pub skew: Option<(NodeId, i64)>,
    /// As in `hayase.clock`.
    stored: [Option<ClockCheckpoint>; MOST_NODES],
    running: [Option<TrustedClock>; MOST_NODES],
}

impl Clocks {
    fn wall_ms(&self, node: NodeId, now_ms: i64) -> i64 {
        let skew = self.skew.filter(|(wrong, _)| *wrong == node);
        START_MS + now_ms + skew.map_or(0, |(_, skew_ms)| skew_ms)
    }

    pub fn start(&mut self, node: NodeId, now_ms: i64) {
        let first = ClockCheckpoint::at(self.wall_ms(node, now_ms));
        let checkpoint = self.stored[place_of(node)].unwrap_or(first);
        self.running[place_of(node)] = Some(TrustedClock::resume(checkpoint, now_ms));
    }

    pub fn wipe(&mut self, node: NodeId) {
        self.stored[place_of(node)] = None;
    }

    pub fn now(&self, node: NodeId, now_ms: i64) -> Time {
        let clock = self.running[place_of(node)].as_ref().unwrap();
        clock.now(self.wall_ms(node, now_ms), now_ms)
    }

    /// One round of sampling the peers, which takes no time here.
    pub fn update(&mut self, sim: &mut Sim, node: NodeId) {
        let now_ms = sim.now_ms;
        let mut peers = peers_to_sample(node, (0..sim.plan.nodes).map(node_at), |_| true);
        peers.retain(|&peer| sim.are_connected(node, peer) && !sim.chance(sim.plan.lost));
        let sample = |peer: NodeId| ClockSample {
            reading: (self.running[place_of(peer)].unwrap())
                .reading(self.wall_ms(peer, now_ms), now_ms),
            sent_ms: now_ms,
            received_ms: now_ms,
        };
        let samples = Vec::from_iter(peers.into_iter().map(sample));
        let wall_ms = self.wall_ms(node, now_ms);
        let clock = self.running[place_of(node)].as_mut().unwrap();
        clock.update(wall_ms, now_ms, &samples);
        self.stored[place_of(node)] = Some(clock.checkpoint(now_ms));
    }
}
