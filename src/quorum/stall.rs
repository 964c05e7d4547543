//! Takes a broker out of service while its disk hangs, and puts it back afterwards.
//!
//! The disk counts as hung when it has finished no sync and written nothing for a while. The broker
//! then resigns as controller, has itself fenced, and has its clients disconnected.
//! It does so only if a majority of the voters can commit that without it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::plane::Plane;
use super::session::{STALL_LIMIT, Session};
use super::wire::{Call, Greeting, Reply};
use crate::metadata::{ClusterImage, Command, Outcome};
use crate::protocol::NodeId;
use crate::runtime::steady_ms;

const TICK: Duration = Duration::from_millis(50);
/// A longer gap between two ticks is a pause of the process, which is not the disk's fault.
const LONGEST_TICK: Duration = Duration::from_millis(250);
const SHORTEST_LIMIT: Duration = Duration::from_secs(3);
/// Disks that stop together reach their limits within this time of each other.
const MARGIN: Duration = Duration::from_secs(1);
/// A shorter gap is quick, and this long a run of quick ones ends a slow spell.
const QUICK: Duration = Duration::from_secs(1);
const FENCE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskState {
    #[default]
    Working,
    /// Close to the limit, and so unfit to take over from another node.
    Stalling,
    Hung,
}

/// Judges the disk by the gaps in its progress. No I/O.
#[derive(Default)]
struct StallTimer {
    limit: Duration,
    gap: Duration,
    /// The longest gap of the present slow spell. It raises the limit, so that a disk whose syncs all
    /// take longer than the limit is not fenced for each.
    slowest: Duration,
    quick_for: Duration,
}

impl StallTimer {
    fn new(session_timeout: Duration) -> Self {
        Self {
            limit: SHORTEST_LIMIT.max(session_timeout + MARGIN),
            ..Self::default()
        }
    }

    fn advance(&mut self, elapsed: Duration, has_progressed: bool) -> DiskState {
        self.gap += elapsed.min(LONGEST_TICK);
        if has_progressed {
            match std::mem::take(&mut self.gap) {
                gap if gap < QUICK => self.quick_for += gap,
                gap => (self.slowest, self.quick_for) = (self.slowest.max(gap), Duration::ZERO),
            }
            if self.quick_for >= QUICK {
                self.slowest = Duration::ZERO;
            }
        }
        let limit = (self.slowest * 3 / 2).min(STALL_LIMIT).max(self.limit);
        match self.gap {
            gap if gap >= limit => DiskState::Hung,
            gap if gap + MARGIN >= self.limit => DiskState::Stalling,
            _ => DiskState::Working,
        }
    }
}

impl Plane {
    /// Keeps `disk` up to date. `progress` changes whenever the disk gets something done.
    pub async fn time_disk(self: Arc<Self>, progress: impl Fn() -> u64) {
        let mut timer = StallTimer::new(self.session_timeout());
        let (mut last_count, mut last_tick) = (0, Instant::now());
        loop {
            sleep(2 * TICK).await;
            let (count, now) = (progress(), Instant::now());
            let state = timer.advance(now - last_tick, count != last_count);
            (last_count, last_tick) = (count, now);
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
        let mut resignation = None;
        loop {
            sleep(2 * TICK).await;
            if !self.is_hung() || plane.working_majority().await.is_none() || !self.is_hung() {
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
        while self.is_hung() {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// For each gap between two syncs, whether the disk counted as hung during it.
    fn hangs<const N: usize>(gaps_ms: [u64; N]) -> [bool; N] {
        let mut timer = StallTimer::new(Duration::from_secs(2));
        gaps_ms.map(|gap_ms| {
            let states = (1..gap_ms / 50).map(|_| timer.advance(TICK, false));
            let has_hung = states.last() == Some(DiskState::Hung);
            assert_eq!(timer.advance(TICK, true), DiskState::Working);
            has_hung
        })
    }

    #[test]
    fn a_slow_disk_hangs_once_at_most_and_a_quick_one_gets_its_limit_back() {
        assert_eq!(hangs([500, 2500, 100, 2500, 2900]), [false; 5]);
        let slow = hangs([4000, 100, 100, 4000, 5000, 9000]);
        assert_eq!(slow, [true, false, false, false, false, true]);
        let twice = hangs([20_000, 500, 500, 3100]);
        assert_eq!(twice, [true, false, false, true]);
    }

    #[test]
    fn a_pause_of_the_process_is_no_stall() {
        let mut timer = StallTimer::new(Duration::from_secs(2));
        let state = timer.advance(Duration::from_secs(60), false);
        assert_eq!(state, DiskState::Working);
    }
}
