//! [`TrustedClock`], the state machine that decides how far to trust the wall clock. No I/O.
//!
//! The trusted time advances with the monotonic clock. It adopts a step of the wall clock only when
//! the other nodes' clocks show the same step or, if no node answers, when the step has persisted.

#[cfg(test)]
mod tests;

use super::bounds::{MAX_UPDATE_GAP_MS, TOLERANCE_MS, Time, TimeOffsets};
use super::sample::{ClockReading, ClockSample};

/// The wait for a step that downtime can explain. Also the largest jump that needs no longer wait.
const SHORT_WAIT_MS: i64 = 3_600_000;
/// The longest default retention. Anything stamped before a jump has expired by then anyway.
const LONG_WAIT_MS: i64 = 7 * 86_400_000;

/// The part of a [`TrustedClock`] that survives a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockCheckpoint {
    pub trusted_ms: i64,
    pub step: PendingStep,
}

impl ClockCheckpoint {
    /// Trusts `trusted_ms`, with no step pending.
    pub fn at(trusted_ms: i64) -> Self {
        let step = PendingStep::default();
        Self { trusted_ms, step }
    }
}

/// A difference between the wall clock and the trusted time that has not been adopted yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PendingStep {
    /// The smallest difference seen since the step began. Negative if the wall clock is behind.
    pub size_ms: i64,
    pub lasted_ms: i64,
    /// Whether the wall clock jumped far ahead while the node ran. If that was a correction, records
    /// stamped just before the jump are still fresh, however old they look by the new time.
    pub is_jump: bool,
}

impl PendingStep {
    /// How long the step must persist before it is adopted.
    fn wait_ms(&self) -> i64 {
        match self.size_ms {
            ..0 => LONG_WAIT_MS.min(-self.size_ms),
            0..=SHORT_WAIT_MS => self.size_ms,
            _ if self.is_jump => LONG_WAIT_MS,
            _ => SHORT_WAIT_MS,
        }
    }
}

/// One node's trusted time. Every method takes the wall clock and the monotonic (`steady`) clock as
/// arguments.
///
/// Every [`UPDATE_INTERVAL_MS`](super::UPDATE_INTERVAL_MS), ask the nodes that
/// [`peers_to_sample`](super::peers_to_sample) names for their [`Self::reading`], and pass the
/// replies to [`Self::update`].
#[derive(Clone, Copy, Debug)]
pub struct TrustedClock {
    /// The monotonic clock at the last update, to which the times below belong.
    steady_ms: i64,
    trusted_ms: i64,
    /// Below `trusted_ms` while another node trusts an earlier time and no majority decides.
    agreed_ms: i64,
    /// The later clock of an undecided dispute. It still counts when the other node stops answering.
    disputed_ms: Option<i64>,
    /// `None` before the first update.
    wall_ms: Option<i64>,
    /// See [`ClockReading::is_confirmed`].
    is_confirmed: bool,
    step: PendingStep,
    offsets: TimeOffsets,
}

impl TrustedClock {
    /// Continues from `checkpoint`, as if no time had passed since it was taken.
    pub fn resume(checkpoint: ClockCheckpoint, steady_ms: i64) -> Self {
        let ClockCheckpoint { trusted_ms, step } = checkpoint;
        Self {
            offsets: TimeOffsets::new(trusted_ms.into(), steady_ms),
            steady_ms,
            trusted_ms,
            agreed_ms: trusted_ms,
            disputed_ms: None,
            wall_ms: None,
            is_confirmed: false,
            step,
        }
    }

    fn elapsed_ms(&self, steady_ms: i64) -> i64 {
        (steady_ms - self.steady_ms).clamp(0, MAX_UPDATE_GAP_MS)
    }

    fn is_confirmed_at(&self, steady_ms: i64) -> bool {
        self.is_confirmed && steady_ms - self.steady_ms <= MAX_UPDATE_GAP_MS
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn now(&self, wall_ms: i64, steady_ms: i64) -> Time {
        self.offsets.time_at(wall_ms, steady_ms)
    }

    pub(super) fn offsets(&self) -> TimeOffsets {
        self.offsets
    }

    pub fn checkpoint(&self, steady_ms: i64) -> ClockCheckpoint {
        ClockCheckpoint {
            trusted_ms: self.agreed_ms + self.elapsed_ms(steady_ms),
            step: self.step,
        }
    }

    /// The reply to a peer that samples this clock.
    pub fn reading(&self, wall_ms: i64, steady_ms: i64) -> ClockReading {
        ClockReading {
            wall_ms,
            trusted_ms: self.trusted_ms + self.elapsed_ms(steady_ms),
            is_confirmed: self.is_confirmed_at(steady_ms),
        }
    }

    /// Takes the replies of one round of sampling, at most one for each peer. Late replies are ignored.
    pub fn update(&mut self, wall_ms: i64, steady_ms: i64, samples: &[ClockSample]) -> Time {
        let peers = Vec::from_iter(samples.iter().filter_map(|it| it.reading_at(steady_ms)));
        let elapsed_ms = self.elapsed_ms(steady_ms);
        if let Some(last_ms) = self.wall_ms.replace(wall_ms) {
            self.step.is_jump |= wall_ms - last_ms - (steady_ms - self.steady_ms) > SHORT_WAIT_MS;
        }
        self.is_confirmed = self.is_confirmed_at(steady_ms);
        self.steady_ms = steady_ms;
        self.trusted_ms += elapsed_ms;
        self.agreed_ms += elapsed_ms;
        self.disputed_ms = self.disputed_ms.map(|time_ms| time_ms + elapsed_ms);
        let time = match peers[..] {
            [] => self.wait_out_step(wall_ms, elapsed_ms),
            _ => self.follow_median(wall_ms, &peers),
        };
        self.offsets = TimeOffsets::new(time, steady_ms);
        time
    }

    fn wait_out_step(&mut self, wall_ms: i64, elapsed_ms: i64) -> Time {
        let (ahead_ms, step) = (wall_ms - self.agreed_ms, &mut self.step);
        step.size_ms = step.size_ms.clamp(ahead_ms.min(0), ahead_ms.max(0));
        step.lasted_ms += elapsed_ms;
        if step.lasted_ms >= step.wait_ms() {
            self.agreed_ms += step.size_ms;
            self.begin_step(wall_ms);
        }
        self.move_trusted_time(self.agreed_ms);
        let latest_ms = wall_ms.max(self.trusted_ms);
        Time {
            earliest_ms: wall_ms.min(self.trusted_ms),
            latest_ms: latest_ms.max(self.disputed_ms.unwrap_or(latest_ms)),
        }
    }

    fn begin_step(&mut self, wall_ms: i64) {
        let size_ms = wall_ms - self.agreed_ms;
        self.step = PendingStep {
            size_ms,
            lasted_ms: 0,
            is_jump: self.step.is_jump && size_ms > SHORT_WAIT_MS,
        };
    }

    fn move_trusted_time(&mut self, time_ms: i64) {
        self.is_confirmed &= (time_ms - self.trusted_ms).abs() <= TOLERANCE_MS;
        self.trusted_ms = time_ms;
    }

    /// While most clocks are right, the time lies between the two middle ones. Of an odd number those
    /// are the same clock. Otherwise the times that the nodes have trusted so far narrow it down:
    /// any of them can raise the lower bound, but only confirmed ones can lower the upper bound.
    fn follow_median(&mut self, wall_ms: i64, peers: &[ClockReading]) -> Time {
        let (low_ms, high_ms) = middle_two(wall_ms, peers.iter().map(|it| it.wall_ms));
        let bounded = |time_ms: i64| time_ms.clamp(low_ms, high_ms);
        self.move_trusted_time(bounded(self.trusted_ms));
        self.is_confirmed |= high_ms - low_ms <= TOLERANCE_MS;
        let trusted = peers.iter().map(|it| bounded(it.trusted_ms));
        let (earliest_ms, _) = middle_two(self.trusted_ms, trusted);

        let upper_bound = |it: &ClockReading| match it.is_confirmed {
            true => bounded(it.trusted_ms),
            false => high_ms,
        };
        let own = self.reading(wall_ms, self.steady_ms);
        let (_, upper_ms) = middle_two(upper_bound(&own), peers.iter().map(upper_bound));
        let is_low_confirmed = upper_ms - low_ms <= TOLERANCE_MS;
        let latest_ms = if is_low_confirmed { upper_ms } else { high_ms };

        self.agreed_ms = earliest_ms;
        self.disputed_ms = (latest_ms - earliest_ms > TOLERANCE_MS).then_some(latest_ms);
        self.begin_step(wall_ms);
        Time {
            earliest_ms,
            latest_ms,
        }
    }
}

fn middle_two(own_ms: i64, others: impl Iterator<Item = i64>) -> (i64, i64) {
    let mut all: Vec<_> = others.chain([own_ms]).collect();
    all.sort_unstable();
    (all[(all.len() - 1) / 2], all[all.len() / 2])
}
