//! Samples the other members' clocks for this node's trusted time, and checkpoints that time.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::state::QuorumState;
use super::types::RaftId;
use crate::clock::{ClockSample, SAMPLE_TIMEOUT_MS, UPDATE_INTERVAL_MS, peers_to_sample};
use crate::runtime::steady_ms;

const INTERVAL: Duration = Duration::from_millis(UPDATE_INTERVAL_MS);
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(SAMPLE_TIMEOUT_MS);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

impl QuorumState {
    /// Compares the clocks once, and then goes on doing so in the background.
    pub async fn start_comparing_clocks(self: &Arc<Self>) {
        self.compare_clocks().await;
        let quorum = self.clone();
        tokio::spawn(async move {
            loop {
                let owner = quorum.clone();
                let (saving, began) = (
                    spawn_blocking(move || owner.clock_file.save(&owner.clock)),
                    Instant::now(),
                );
                // A hung disk must not stop the comparisons.
                while began.elapsed() < SAVE_INTERVAL || !saving.is_finished() {
                    sleep(INTERVAL).await;
                    quorum.compare_clocks().await;
                }
            }
        });
    }

    async fn compare_clocks(&self) {
        let peers = self.clock_peers().into_iter();
        let samples = join_all(peers.map(|peer| self.sample_clock(peer))).await;
        (self.clock).update(&Vec::from_iter(samples.into_iter().flatten()));
    }

    fn clock_peers(&self) -> Vec<RaftId> {
        let Ok(member) = self.member() else {
            return Vec::new();
        };
        let (membership, image) = (member.metrics().membership_config, self.image());
        let members = || membership.nodes().map(|(id, _)| *id);
        let is_active = |node| image.is_active(node);
        let nodes = peers_to_sample(self.id.node, members().map(|id| id.node), is_active);
        let member_of = |node| members().find(|id| id.node == node);
        nodes.into_iter().filter_map(member_of).collect()
    }

    async fn sample_clock(&self, peer: RaftId) -> Option<ClockSample> {
        let (address, sent_ms) = (self.peers.address_of(peer)?, steady_ms());
        let status = self
            .peers
            .fetch_status(address, SAMPLE_TIMEOUT)
            .await
            .ok()?;
        // Another node may have taken over the address.
        let reading = status.clock.filter(|_| status.id.node == peer.node)?;
        Some(ClockSample {
            reading,
            sent_ms,
            received_ms: steady_ms(),
        })
    }
}
