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
/// Disks that stall together stop, and start again, within this time of each other.
const MARGIN: Duration = Duration::from_secs(1);
/// How long a slow sync is remembered.
const SLOW_SPELL: Duration = Duration::from_secs(60);
const FENCE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskState {
    #[default]
    Working,
    /// Close to the limit, and so unfit to take over from another node.
    Stalling,
    Hung,
}

/// What the watchdog sees of the disk.
#[derive(Clone, Copy, Default)]
pub struct DiskSample {
    /// Changes whenever the disk gets something done.
    pub progress: u64,
    /// Whether the probe waits in its fsync, as on a slow device. A frozen file system stops it earlier.
    pub is_syncing: bool,
}

/// Judges the disk by the gaps in its progress. No I/O.
#[derive(Default)]
struct StallTimer {
    limit: Duration,
    last: DiskSample,
    gap: Duration,
    /// The limit for fsyncs after slow ones, so that a slow device is not fenced for each.
    raised_limit: Duration,
    since_slow_sync: Duration,
}

impl StallTimer {
    fn new(session_timeout: Duration) -> Self {
        Self {
            limit: SHORTEST_LIMIT.max(session_timeout + MARGIN),
            ..Self::default()
        }
    }

    fn advance(&mut self, elapsed: Duration, sample: DiskSample) -> DiskState {
        let last = std::mem::replace(&mut self.last, sample);
        self.gap += elapsed.min(LONGEST_TICK);
        self.since_slow_sync += elapsed;
        if sample.progress != last.progress {
            let needed = (2 * std::mem::take(&mut self.gap)).min(STALL_LIMIT);
            if last.is_syncing && needed > self.limit {
                self.raised_limit = self.raised_limit.max(needed);
                self.since_slow_sync = Duration::ZERO;
            } else if self.since_slow_sync > SLOW_SPELL {
                self.raised_limit = Duration::ZERO;
            }
        }
        let limit = match sample.is_syncing {
            true => self.limit.max(self.raised_limit),
            false => self.limit,
        };
        match self.gap {
            gap if gap >= limit => DiskState::Hung,
            gap if gap + MARGIN >= self.limit => DiskState::Stalling,
            _ => DiskState::Working,
        }
    }
}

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

    /// For each gap in the disk's progress, whether it counted as hung by the end of that.
    fn hangs<const N: usize>(
        timer: &mut StallTimer,
        is_syncing: bool,
        gaps_ms: [u64; N],
    ) -> [bool; N] {
        gaps_ms.map(|gap_ms| {
            let progress = timer.last.progress;
            let mut tick = |progress| {
                timer.advance(
                    TICK,
                    DiskSample {
                        progress,
                        is_syncing,
                    },
                )
            };
            let state = (1..gap_ms / 50).fold(DiskState::Working, |_, _| tick(progress));
            assert_eq!(tick(progress + 1), DiskState::Working);
            state == DiskState::Hung
        })
    }

    #[test]
    fn slow_syncs_raise_the_limit_for_syncs_alone_and_for_a_while() {
        let timer = &mut StallTimer::new(Duration::from_secs(2));
        assert_eq!(hangs(timer, false, [2900, 9000, 3100]), [false, true, true]);
        let slow = hangs(timer, true, [4000, 100, 4000, 7000, 15_000]);
        assert_eq!(slow, [true, false, false, false, true]);
        assert_eq!(hangs(timer, false, [3100]), [true]);
        assert_eq!(hangs(timer, true, [500; 120]), [false; 120]);
        assert_eq!(hangs(timer, true, [3100]), [true]);
    }

    #[test]
    fn a_pause_of_the_process_is_no_stall() {
        let mut timer = StallTimer::new(Duration::from_secs(2));
        let state = timer.advance(Duration::from_secs(60), DiskSample::default());
        assert_eq!(state, DiskState::Working);
    }
}
