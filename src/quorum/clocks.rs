//! Compares this node's clock with the other members', whose greetings carry their readings.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::join::GREETING_PATIENCE;
use super::plane::Plane;
use super::types::RaftId;
use crate::clock::Reading;
use crate::runtime::steady_ms;

const INTERVAL: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// Enough for a sound median, and a bound on the traffic in a large cluster.
const MOST_PEERS: usize = 6;

impl Plane {
    /// Compares the clocks once, and then goes on doing so in the background.
    pub async fn start_comparing_clocks(self: &Arc<Self>) {
        self.compare_clocks().await;
        let plane = self.clone();
        tokio::spawn(async move {
            loop {
                let owner = plane.clone();
                let (saving, began) = (spawn_blocking(move || owner.clock.save()), Instant::now());
                // A hung disk must not stop the comparisons.
                while began.elapsed() < SAVE_INTERVAL || !saving.is_finished() {
                    sleep(INTERVAL).await;
                    plane.compare_clocks().await;
                }
            }
        });
    }

    async fn compare_clocks(&self) {
        let peers = self.clock_peers().into_iter();
        let readings = join_all(peers.map(|peer| self.read_clock(peer))).await;
        self.clock.update(readings.into_iter().flatten());
    }

    /// One member for each other node. Unfenced brokers come first, since they are likely to answer.
    fn clock_peers(&self) -> Vec<RaftId> {
        let Ok(member) = self.member() else {
            return Vec::new();
        };
        let (members, image) = (member.metrics().membership_config, self.image());
        let mut peers: Vec<_> = members.nodes().map(|(id, _)| *id).collect();
        peers.retain(|peer| peer.node != self.id.node);
        peers.sort_by_key(|peer| (!image.is_active(peer.node), peer.node));
        peers.dedup_by_key(|peer| peer.node);
        peers.truncate(MOST_PEERS);
        peers
    }

    /// The reading, and when it came on the monotonic clock.
    async fn read_clock(&self, peer: RaftId) -> Option<(Reading, i64)> {
        let (address, asked) = (self.peers.address_of(peer)?, Instant::now());
        let greeting = self.peers.greet(address, GREETING_PATIENCE).await.ok()?;
        // If this process was paused meanwhile, the reading is of unknown age.
        let is_fresh = asked.elapsed() <= 2 * GREETING_PATIENCE;
        let reading = greeting.clock?;
        (is_fresh && greeting.id.node == peer.node).then(|| (reading, steady_ms()))
    }
}
