//! Takes a broker out of service while its disk hangs, and puts it back afterwards.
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

use super::plane::Plane;
use super::session::Session;
use super::stall_timer::{DiskSample, DiskState, MARGIN, StallTimer};
use super::wire::{Call, Greeting, Reply};
use crate::metadata::{ClusterImage, Command, Outcome};
use crate::protocol::NodeId;
use crate::runtime::steady_ms;

const TICK: Duration = Duration::from_millis(50);
const FENCE_TIMEOUT: Duration = Duration::from_millis(500);

impl Plane {
    /// Keeps `disk` up to date.
    pub async fn time_disk(self: Arc<Self>, sample: impl Fn() -> DiskSample) {
        let (mut timer, mut last_tick) = (StallTimer::new(self.session_timeout()), Instant::now());
        loop {
            sleep(2 * TICK).await;
            let state = timer.advance(last_tick.elapsed(), sample());
            last_tick = Instant::now();
            // A candidacy would wait for the disk, and unseat the controller once that answers.
            if self.disk.send_replace(state) != state
                && let Ok(member) = self.member()
            {
                let may_stand = state != DiskState::Hung && !self.is_leaving.load(Relaxed);
                member.raft.runtime_config().elect(may_stand);
            }
        }
    }

    pub fn is_disk_stalling(&self) -> bool {
        *self.disk.borrow() != DiskState::Working
    }

    /// The other voters whose disks work, if they are a majority.
    async fn working_majority(&self) -> Option<Vec<Greeting>> {
        let me = self.greeting(&self.member().ok()?);
        let (mut voters, _) = self.greet_voters().await;
        voters.retain(|voter| voter.is_with(&me) && !voter.is_disk_stalling);
        (2 * voters.len() > self.image().voter_count()).then_some(voters)
    }
}

impl Session {
    pub fn is_hung(&self) -> bool {
        *self.plane.disk.borrow() == DiskState::Hung || self.is_stalled()
    }

    pub async fn step_down_when_hung(self: Arc<Self>) {
        let plane = &self.plane;
        let (mut resignation, mut not_before) = (None, Instant::now());
        loop {
            sleep(2 * TICK).await;
            if !plane.is_disk_stalling() && !self.is_hung() {
                continue;
            }
            if plane.working_majority().await.is_none() {
                not_before = Instant::now() + MARGIN;
            }
            if Instant::now() < not_before || !self.is_hung() {
                continue;
            }
            self.resign(&mut resignation);
            if has_only_sole_copies(&plane.image(), plane.id.node) {
                continue;
            }
            warn!(
                "the disk or a shard hangs; this broker hands its partitions over and closes its \
                 connections until that ends"
            );
            plane.has_stepped_down.store(true, Relaxed);
            self.stay_fenced(&mut resignation).await;
            plane.has_stepped_down.store(false, Relaxed);
            info!("the disk and the shards work again; this broker rejoins the cluster");

            // Until the shards have the present metadata, they would serve as the leaders they were.
            let (since_ms, deadline) = (steady_ms(), Instant::now() + 2 * plane.session_timeout());
            while self.confirmed_ms.load(Relaxed) < since_ms && Instant::now() < deadline {
                sleep(TICK).await;
            }
            self.refuses_clients.send_replace(false);
        }
    }

    /// In the background, since Raft cannot note its successor on a hung disk.
    fn resign(&self, resignation: &mut Option<JoinHandle<bool>>) {
        let plane = self.plane.clone();
        if plane.mandate().is_ok() && resignation.as_ref().is_none_or(JoinHandle::is_finished) {
            *resignation = Some(tokio::spawn(async move { plane.abdicate().await }));
        }
    }

    /// The request is repeated, since a heartbeat that was still on its way can undo it.
    async fn stay_fenced(&self, resignation: &mut Option<JoinHandle<bool>>) {
        let plane = &self.plane;
        let session_end = Instant::now() + plane.session_timeout();
        while self.is_hung() || *plane.disk.borrow() == DiskState::Recovering {
            if let Some(voters) = plane.working_majority().await {
                self.resign(resignation);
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

    /// The voters say who the controller is, since this node's Raft may be stuck in a write.
    async fn ask_to_be_fenced(&self, voters: &[Greeting]) -> bool {
        let Some(controller) = voters.iter().find(|voter| voter.claims_to_lead()) else {
            return false;
        };
        let call = Call::Submit {
            command: Command::Fence {
                node: self.plane.id.node,
                broker_epoch: self.broker_epoch,
            },
            patience_ms: FENCE_TIMEOUT.as_millis() as u64,
        };
        let reply = (self.plane.peers).call(controller.id, call, &[], 2 * FENCE_TIMEOUT);
        matches!(
            reply.await,
            Ok(Reply::Decided {
                outcome: Outcome::Done,
                ..
            })
        )
    }
}

/// Whether fencing `node` would take partitions offline and free none.
fn has_only_sole_copies(image: &ClusterImage, node: NodeId) -> bool {
    let partitions = image.topics().flat_map(|topic| &topic.partitions);
    let in_sync = partitions.filter(|state| state.isr.contains(&node));
    in_sync.map(|state| state.isr.len()).max() == Some(1)
}
