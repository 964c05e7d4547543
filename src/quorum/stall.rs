//! Has a broker fenced while its disk hangs, and lets it rejoin afterwards.
//!
//! [`StallTimer`] decides when the disk counts as hung. The broker then resigns as controller, has
//! itself fenced, and has its clients disconnected. It does so only if a majority of the voters can
//! commit that without it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::lifecycle::BrokerLifecycle;
use super::state::QuorumState;
use super::wire::{NodeStatus, QuorumCall, QuorumReply};
use crate::metadata::{ClusterImage, Command, Outcome};
use crate::protocol::NodeId;
use crate::runtime::{DiskSample, steady_ms};
use crate::storage::stall_timer::{DiskState, MARGIN, StallTimer};

const TICK: Duration = Duration::from_millis(50);
const FENCE_TIMEOUT: Duration = Duration::from_millis(500);

impl QuorumState {
    /// Keeps `disk` up to date.
    pub async fn time_disk(self: Arc<Self>, sample: impl Fn() -> DiskSample) {
        let (mut timer, mut last_tick) = (StallTimer::new(self.session_timeout()), Instant::now());
        loop {
            sleep(2 * TICK).await;
            let state = timer.advance(last_tick.elapsed(), sample());
            last_tick = Instant::now();
            // A campaign would block on the disk, and depose the controller once the disk responds.
            if self.disk.send_replace(state) != state
                && let Ok(member) = self.member()
            {
                let may_campaign = state != DiskState::Hung && !self.is_shutting_down.load(Relaxed);
                member.raft.runtime_config().elect(may_campaign);
            }
        }
    }

    pub fn is_disk_stalling(&self) -> bool {
        *self.disk.borrow() != DiskState::Working
    }

    /// The other voters whose disks work, or `None` unless they are a majority.
    async fn working_majority(&self) -> Option<Vec<NodeStatus>> {
        let me = self.status(&self.member().ok()?);
        let (mut voters, _) = self.fetch_voter_statuses().await;
        voters.retain(|voter| voter.is_in_same_cluster(&me) && !voter.is_disk_stalling);
        let known = self.voters();
        voters.retain(|voter| known.iter().any(|(id, _)| id.node == voter.id.node));
        (2 * voters.len() > self.image().voter_count()).then_some(voters)
    }
}

impl BrokerLifecycle {
    pub fn is_hung(&self) -> bool {
        *self.quorum.disk.borrow() == DiskState::Hung || self.is_stalled()
    }

    pub async fn fence_self_when_hung(self: Arc<Self>) {
        let quorum = &self.quorum;
        let (mut resignation, mut not_before) = (None, Instant::now());
        loop {
            sleep(2 * TICK).await;
            if !quorum.is_disk_stalling() && !self.is_hung() {
                continue;
            }
            if quorum.working_majority().await.is_none() {
                not_before = Instant::now() + MARGIN;
            }
            if Instant::now() < not_before || !self.is_hung() {
                continue;
            }
            self.resign_in_background(&mut resignation);
            if has_only_sole_copies(&quorum.image(), quorum.id.node) {
                continue;
            }
            warn!(
                "the disk or a shard hangs; this broker hands its partitions over and closes its \
                 connections until that ends"
            );
            quorum.is_self_fenced.store(true, Relaxed);
            self.stay_fenced(&mut resignation).await;
            quorum.is_self_fenced.store(false, Relaxed);
            info!("the disk and the shards work again; this broker rejoins the cluster");

            // Until the shards have current metadata, they would still act as leaders.
            let (since_ms, deadline) = (steady_ms(), Instant::now() + 2 * quorum.session_timeout());
            while self.confirmed_ms.load(Relaxed) < since_ms && Instant::now() < deadline {
                sleep(TICK).await;
            }
            self.refuses_clients.send_replace(false);
        }
    }

    /// Resigns as controller in a task of its own, since Raft cannot store its vote for the
    /// successor on a hung disk.
    fn resign_in_background(&self, resignation: &mut Option<JoinHandle<bool>>) {
        let quorum = self.quorum.clone();
        if quorum.leader_lease().is_ok() && resignation.as_ref().is_none_or(JoinHandle::is_finished)
        {
            *resignation = Some(tokio::spawn(async move { quorum.resign().await }));
        }
    }

    /// Repeats the request to be fenced, since a heartbeat that was still in flight can undo it.
    async fn stay_fenced(&self, resignation: &mut Option<JoinHandle<bool>>) {
        let quorum = &self.quorum;
        let session_end = Instant::now() + quorum.session_timeout();
        while self.is_hung() || *quorum.disk.borrow() == DiskState::Recovering {
            if let Some(voters) = quorum.working_majority().await {
                self.resign_in_background(resignation);
                if self.ask_to_be_fenced(&voters).await || Instant::now() >= session_end {
                    self.refuses_clients.send_replace(true);
                }
            }
            let pause = match *self.refuses_clients.borrow() {
                true => 5 * TICK,
                false => TICK,
            };
            sleep(pause).await;
        }
    }

    /// Takes the controller's identity from `voters`, since this node's Raft may be blocked in a
    /// write.
    async fn ask_to_be_fenced(&self, voters: &[NodeStatus]) -> bool {
        let Some(controller) = voters.iter().find(|voter| voter.claims_to_lead()) else {
            return false;
        };
        let call = QuorumCall::Submit {
            command: Command::Fence {
                node: self.quorum.id.node,
                broker_epoch: self.broker_epoch,
            },
            timeout_ms: FENCE_TIMEOUT.as_millis() as u64,
        };
        let reply = (self.quorum.peers).call(controller.id, call, &[], 2 * FENCE_TIMEOUT);
        matches!(
            reply.await,
            Ok(QuorumReply::Decided {
                outcome: Outcome::Done,
                ..
            })
        )
    }
}

/// Whether fencing `node` would only take partitions offline, since it is the whole ISR of each
/// partition that has it in sync.
fn has_only_sole_copies(image: &ClusterImage, node: NodeId) -> bool {
    let partitions = image.topics().flat_map(|topic| &topic.partitions);
    let in_sync = partitions.filter(|state| state.isr.contains(&node));
    in_sync.map(|state| state.isr.len()).max() == Some(1)
}
