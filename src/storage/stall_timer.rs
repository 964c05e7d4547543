//! Distinguishes a hung disk from a slow one. No I/O.
//!
//! A disk counts as hung if it completes nothing for a while, or leaves one operation pending while
//! it completes later ones. Slow fsyncs raise the timeout for a minute, but a single hang does not.

use std::collections::VecDeque;
use std::time::Duration;

use crate::runtime::DiskSample;

/// Heartbeats stop when the broker has not shown progress for this long.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer gap between two ticks is a pause of the process, which is not the disk's fault.
const LONGEST_TICK: Duration = Duration::from_millis(250);
const SHORTEST_LIMIT: Duration = Duration::from_secs(3);
/// Disks that stall together stop, and start again, within this time of each other.
pub const MARGIN: Duration = Duration::from_secs(1);
/// How long a slow sync is remembered.
const SLOW_SYNC_WINDOW: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskState {
    #[default]
    Working,
    /// Close to the timeout, and so unfit to take over from another node.
    Stalling,
    Hung,
    /// An fsync has hung, and the next ones have yet to show whether the disk is only slow. A node
    /// that had itself fenced stays fenced, so that a second slow fsync does not fence it again.
    Recovering,
}

struct SlowSync {
    ended: Duration,
    length: Duration,
    has_hung: bool,
}

#[derive(Default)]
pub struct StallTimer {
    limit: Duration,
    now: Duration,
    progress: u64,
    /// The time since the disk last completed an operation.
    gap: Duration,
    /// The age of the probe's pending fsync, or of an operation that later ones have overtaken.
    wait: Duration,
    /// Whether `wait` has counted as a hang.
    has_hung: bool,
    /// The slow fsyncs of the last [`SLOW_SYNC_WINDOW`], oldest first.
    slow_syncs: VecDeque<SlowSync>,
    recovering_until: Option<Duration>,
}

impl StallTimer {
    pub fn new(session_timeout: Duration) -> Self {
        Self {
            limit: SHORTEST_LIMIT.max(session_timeout + MARGIN),
            ..Self::default()
        }
    }

    pub fn advance(&mut self, elapsed: Duration, sample: DiskSample) -> DiskState {
        let tick = elapsed.min(LONGEST_TICK);
        self.now += elapsed;
        self.gap += tick;
        if std::mem::replace(&mut self.progress, sample.progress) != sample.progress {
            self.gap = Duration::ZERO;
        }
        (self.slow_syncs).retain(|sync| self.now - sync.ended <= SLOW_SYNC_WINDOW);
        let sync_gap = if sample.is_syncing {
            self.gap
        } else {
            Duration::ZERO
        };
        let wait = sync_gap.max(sample.overtaken);
        if wait < self.wait {
            self.end_wait();
        }
        // After a file system is unfrozen or the process resumes, operations complete in any order.
        // Capping the growth of `wait` ignores such brief overtaking.
        self.wait = wait.min(self.wait + 2 * tick);
        self.has_hung |= self.wait >= self.sync_limit();

        let longest = self.gap.max(self.wait);
        (self.recovering_until).take_if(|until| self.now >= *until && 2 * longest < self.limit);
        if self.has_hung || !sample.is_syncing && self.gap >= self.limit {
            DiskState::Hung
        } else if self.recovering_until.is_some() {
            DiskState::Recovering
        } else if longest + MARGIN >= self.limit {
            DiskState::Stalling
        } else {
            DiskState::Working
        }
    }

    fn end_wait(&mut self) {
        let length = std::mem::take(&mut self.wait);
        let has_hung = std::mem::take(&mut self.has_hung);
        if 2 * length > self.limit {
            self.slow_syncs.push_back(SlowSync {
                ended: self.now,
                length,
                has_hung,
            });
        }
        if has_hung {
            self.recovering_until = (length >= self.sync_limit()).then(|| self.now + self.limit);
        }
    }

    /// Twice the slowest sync of the last minute, not counting the longest hang.
    fn sync_limit(&self) -> Duration {
        let hangs = self.slow_syncs.iter().filter(|sync| sync.has_hung);
        let outlier = hangs.max_by_key(|sync| sync.length).map(|sync| sync.ended);
        let others = (self.slow_syncs.iter()).filter(|sync| Some(sync.ended) != outlier);
        let slowest = others.map(|sync| sync.length).max().unwrap_or_default();
        self.limit.max(STALL_TIMEOUT.min(2 * slowest))
    }
}

#[cfg(test)]
mod tests {
    use super::DiskState::*;
    use super::*;

    const TICK_MS: u64 = 100;
    const TICK: Duration = Duration::from_millis(TICK_MS);

    #[derive(Clone, Copy, PartialEq)]
    enum Stall {
        Frozen,
        InSync,
        /// While the probe's syncs finish, one every 500 ms.
        Overtaken,
    }

    /// A node that steps down when its disk hangs, and stays down while that recovers.
    struct Node {
        timer: StallTimer,
        is_down: bool,
    }

    impl Node {
        fn new() -> Self {
            Self {
                timer: StallTimer::new(Duration::from_secs(2)),
                is_down: false,
            }
        }

        /// How many milliseconds into the stall the node stepped down, if it did.
        fn stall(&mut self, stall: Stall, length_ms: u64) -> Option<u64> {
            let mut stepped_down_ms = None;
            for age_ms in (TICK_MS..=length_ms).step_by(TICK_MS as usize) {
                let has_ended = age_ms == length_ms;
                let is_overtaken = stall == Stall::Overtaken && !has_ended;
                let sample = DiskSample {
                    progress: self.timer.progress + u64::from(has_ended || is_overtaken),
                    is_syncing: stall == Stall::InSync,
                    overtaken: Duration::from_millis(age_ms / 500 * 500) * is_overtaken.into(),
                };
                let state = self.timer.advance(TICK, sample);
                if state == Hung && !self.is_down {
                    stepped_down_ms = Some(age_ms);
                }
                self.is_down = state == Hung || self.is_down && state == Recovering;
            }
            stepped_down_ms
        }

        fn work(&mut self, length_ms: u64) {
            for _ in 0..length_ms / 500 {
                assert_eq!(self.stall(Stall::InSync, 500), None);
            }
            assert!(!self.is_down);
        }
    }

    #[test]
    fn one_hang_does_not_delay_the_answer_to_the_next() {
        let stalls = [
            (Stall::Frozen, 3000),
            (Stall::InSync, 3000),
            (Stall::Overtaken, 3200),
        ];
        for (stall, limit_ms) in stalls {
            let mut node = Node::new();
            for _ in 0..2 {
                assert_eq!(node.stall(stall, 20_000), Some(limit_ms));
                node.work(3000);
            }
        }
    }

    #[test]
    fn a_slow_disk_is_fenced_once() {
        for (stall, length_ms) in [
            (Stall::InSync, 4000),
            (Stall::InSync, 20_000),
            (Stall::Overtaken, 5000),
        ] {
            let mut node = Node::new();
            assert!(node.stall(stall, length_ms).is_some());
            for _ in 0..100 {
                assert_eq!(node.stall(Stall::InSync, 500), None);
                assert_eq!(node.stall(stall, length_ms), None);
                assert!(!node.is_down);
            }
        }
    }

    #[test]
    fn slow_syncs_raise_the_limit_for_syncs_alone() {
        let mut node = Node::new();
        for length_ms in [2500, 4000, 7000] {
            assert_eq!(node.stall(Stall::InSync, length_ms), None);
        }
        assert_eq!(node.stall(Stall::Frozen, 9000), Some(3000));
        assert_eq!(node.stall(Stall::InSync, 20_000), Some(13_800));
    }

    #[test]
    fn only_the_last_minutes_syncs_count() {
        let mut node = Node::new();
        for length_ms in [2500, 4000, 7000].into_iter().chain([1700; 40]) {
            assert_eq!(node.stall(Stall::InSync, length_ms), None);
        }
        assert_eq!(node.stall(Stall::InSync, 20_000), Some(3200));
    }

    #[test]
    fn a_pause_of_the_process_is_no_stall() {
        let pause = Duration::from_secs(60);
        let sample = DiskSample {
            overtaken: pause,
            ..DiskSample::default()
        };
        assert_eq!(Node::new().timer.advance(pause, sample), Working);
    }
}
