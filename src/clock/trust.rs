//! Decides how far the wall clock is to be believed. No I/O.
//!
//! The trusted time advances with the monotonic clock. It takes over a step of the wall clock only
//! when the other nodes' clocks show the same, or, if none answers, when the step has lasted.

use serde::{Deserialize, Serialize};

/// Clocks that differ by no more than this agree.
pub const TOLERANCE_MS: i64 = 2_000;
/// The wait for a step that a stop can explain. Also the largest jump that needs no longer wait.
const SHORT_WAIT_MS: i64 = 3_600_000;
/// The longest default retention. What was stamped before a jump has expired by then anyway.
const LONG_WAIT_MS: i64 = 7 * 86_400_000;
/// The most that the trusted time advances between two updates. A virtual machine's monotonic clock
/// can jump too, so the rest of a longer gap counts as a step.
pub const LONGEST_GAP_MS: i64 = 10_000;

/// The bounds of the present, in milliseconds since 1970. They are equal unless a clock is in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time {
    /// For deciding that something has expired.
    pub earliest_ms: i64,
    /// For timestamps from which an expiry will count.
    pub latest_ms: i64,
}

impl From<i64> for Time {
    fn from(now_ms: i64) -> Self {
        Self {
            earliest_ms: now_ms,
            latest_ms: now_ms,
        }
    }
}

/// What a node tells the others of its clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub wall_ms: i64,
    pub trusted_ms: i64,
    /// Whether most clocks have shown the trusted time, and it has run on unbroken since. A time that
    /// was only read from a file is behind by the length of the stop.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_confirmed: bool,
}

/// A difference between the wall clock and the trusted time that is not believed yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// The least that it has been all the while. Negative if the wall clock is behind.
    pub size_ms: i64,
    pub lasted_ms: i64,
    /// Whether the wall clock jumped far ahead while the node ran. If that was a correction, what was
    /// stamped just before is still fresh, however old it looks by the new time.
    pub is_jump: bool,
}

impl Step {
    /// How long it must last to be believed.
    fn wait_ms(&self) -> i64 {
        match self.size_ms {
            ..0 => LONG_WAIT_MS.min(-self.size_ms),
            0..=SHORT_WAIT_MS => self.size_ms,
            _ if self.is_jump => LONG_WAIT_MS,
            _ => SHORT_WAIT_MS,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Trust {
    /// The monotonic clock at the last update, to which the times below belong.
    steady_ms: i64,
    trusted_ms: i64,
    /// Below `trusted_ms` while another node trusts an earlier time and no majority decides.
    agreed_ms: i64,
    /// The later clock of an undecided dispute. It still counts when the other node stops answering.
    disputed_ms: Option<i64>,
    /// `None` before the first update.
    wall_ms: Option<i64>,
    /// See [`Reading::is_confirmed`].
    is_confirmed: bool,
    step: Step,
}

impl Trust {
    /// Goes on from what [`Self::to_store`] gave, as if no time had passed since.
    pub fn resume(trusted_ms: i64, step: Step, steady_ms: i64) -> Self {
        Self {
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
        (steady_ms - self.steady_ms).clamp(0, LONGEST_GAP_MS)
    }

    fn is_confirmed_at(&self, steady_ms: i64) -> bool {
        self.is_confirmed && steady_ms - self.steady_ms <= LONGEST_GAP_MS
    }

    pub fn to_store(self, steady_ms: i64) -> (i64, Step) {
        (self.agreed_ms + self.elapsed_ms(steady_ms), self.step)
    }

    pub fn reading(&self, wall_ms: i64, steady_ms: i64) -> Reading {
        Reading {
            wall_ms,
            trusted_ms: self.trusted_ms + self.elapsed_ms(steady_ms),
            is_confirmed: self.is_confirmed_at(steady_ms),
        }
    }

    /// `peers` are the readings of the other nodes that have just answered.
    pub fn update(&mut self, wall_ms: i64, steady_ms: i64, peers: &[Reading]) -> Time {
        let elapsed_ms = self.elapsed_ms(steady_ms);
        if let Some(last_ms) = self.wall_ms.replace(wall_ms) {
            self.step.is_jump |= wall_ms - last_ms - (steady_ms - self.steady_ms) > SHORT_WAIT_MS;
        }
        self.is_confirmed = self.is_confirmed_at(steady_ms);
        self.steady_ms = steady_ms;
        self.trusted_ms += elapsed_ms;
        self.agreed_ms += elapsed_ms;
        self.disputed_ms = self.disputed_ms.map(|time_ms| time_ms + elapsed_ms);
        match peers {
            [] => self.wait_out_step(wall_ms, elapsed_ms),
            _ => self.follow_median(wall_ms, peers),
        }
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
        self.step = Step {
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
    fn follow_median(&mut self, wall_ms: i64, peers: &[Reading]) -> Time {
        let (low_ms, high_ms) = middle_two(wall_ms, peers.iter().map(|it| it.wall_ms));
        let bounded = |time_ms: i64| time_ms.clamp(low_ms, high_ms);
        self.move_trusted_time(bounded(self.trusted_ms));
        self.is_confirmed |= high_ms - low_ms <= TOLERANCE_MS;
        let trusted = peers.iter().map(|it| bounded(it.trusted_ms));
        let (earliest_ms, _) = middle_two(self.trusted_ms, trusted);

        let upper_bound = |it: &Reading| match it.is_confirmed {
            true => bounded(it.trusted_ms),
            false => high_ms,
        };
        let own = self.reading(wall_ms, self.steady_ms);
        let (_, upper_ms) = middle_two(upper_bound(&own), peers.iter().map(upper_bound));
        let is_low_borne_out = upper_ms - low_ms <= TOLERANCE_MS;
        let latest_ms = if is_low_borne_out { upper_ms } else { high_ms };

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

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400_000;
    const HOUR: i64 = SHORT_WAIT_MS;
    const SECOND: i64 = 1000;

    /// Nodes that all hear each other. The true time is `now_ms`.
    struct Nodes {
        now_ms: i64,
        trusts: Vec<Trust>,
    }

    impl Nodes {
        /// Each starts out trusting a time that is off by so much.
        fn trusting(errors: &[i64]) -> Self {
            let now_ms = 20_000 * DAY;
            let trust = |error| Trust::resume(now_ms + error, Step::default(), now_ms);
            let trusts = errors.iter().map(trust).collect();
            Self { now_ms, trusts }
        }

        /// Runs the first nodes with wall clocks that are off by `errors`. Gives the errors of each
        /// node's earliest and latest time.
        fn run(&mut self, duration_ms: i64, errors: &[i64]) -> Vec<(i64, i64)> {
            let mut times = Vec::new();
            for _ in 0..duration_ms / SECOND {
                self.now_ms += SECOND;
                let now_ms = self.now_ms;
                let nodes = self.trusts.iter().zip(errors);
                let all = Vec::from_iter(nodes.map(|(it, off)| it.reading(now_ms + off, now_ms)));
                let update = |(index, trust): (usize, &mut Trust)| {
                    let mut peers = all.clone();
                    let time = trust.update(peers.remove(index).wall_ms, now_ms, &peers);
                    (time.earliest_ms - now_ms, time.latest_ms - now_ms)
                };
                let running = self.trusts.iter_mut().take(errors.len());
                times = running.enumerate().map(update).collect();
            }
            times
        }

        fn stop_for(&mut self, duration_ms: i64) {
            for trust in &mut self.trusts {
                let (trusted_ms, step) = trust.to_store(self.now_ms);
                *trust = Trust::resume(trusted_ms, step, self.now_ms + duration_ms);
            }
            self.now_ms += duration_ms;
        }
    }

    #[test]
    fn a_lone_node_believes_a_step_only_after_it_has_lasted() {
        for (size, wait) in [
            (8 * DAY, 7 * DAY),
            (2 * HOUR, 7 * DAY),
            (-8 * DAY, 7 * DAY),
            (-2 * HOUR, 2 * HOUR),
            (60_000, 60_000),
        ] {
            let mut lone = Nodes::trusting(&[0]);
            lone.run(SECOND, &[0]);
            let in_doubt = [(size.min(0), size.max(0))];
            assert_eq!(lone.run(wait, &[size]), in_doubt);
            assert_eq!(lone.run(SECOND, &[0]), [(0, 0)]);
            assert_eq!(lone.run(wait, &[size]), in_doubt);
            assert_eq!(lone.run(SECOND, &[size]), [(size, size)]);
        }
    }

    #[test]
    fn a_jump_of_the_monotonic_clock_bears_nothing_out() {
        let mut lone = Nodes::trusting(&[0]);
        lone.now_ms += DAY;
        assert_eq!(lone.run(SECOND, &[0]), [(LONGEST_GAP_MS - SECOND - DAY, 0)]);
    }

    #[test]
    fn a_second_jump_gains_nothing_from_the_wait_for_the_first() {
        let mut lone = Nodes::trusting(&[0]);
        lone.run(SECOND, &[0]);
        lone.run(7 * DAY - SECOND, &[DAY]);
        assert_eq!(lone.run(DAY, &[9 * DAY]), [(DAY, 9 * DAY)]);
    }

    #[test]
    fn correcting_a_clock_that_stood_still_in_a_stop_ages_nothing_that_it_stamped() {
        let mut lone = Nodes::trusting(&[0]);
        lone.stop_for(8 * DAY);
        assert_eq!(lone.run(HOUR, &[-8 * DAY]), [(-8 * DAY, -8 * DAY)]);
        assert_eq!(lone.run(DAY, &[0]), [(-8 * DAY, 0)]);
        lone.stop_for(0);
        assert_eq!(lone.run(6 * DAY, &[0]), [(-8 * DAY, 0)]);
        assert_eq!(lone.run(SECOND, &[0]), [(0, 0)]);
    }

    #[test]
    fn a_node_that_is_cut_off_keeps_the_time_of_the_majority() {
        for error in [8 * DAY, -8 * DAY] {
            let mut three = Nodes::trusting(&[0; 3]);
            three.run(SECOND, &[0; 3]);
            three.run(SECOND, &[error, 0, 0]);
            assert_eq!(three.run(DAY, &[error]), [(error.min(0), error.max(0))]);
        }
    }

    #[test]
    fn after_a_stop_no_trusted_time_bears_out_the_earlier_of_two_clocks() {
        for error in [8 * DAY, -8 * DAY] {
            let mut three = Nodes::trusting(&[0; 3]);
            three.run(SECOND, &[0; 3]);
            three.stop_for(8 * DAY);
            let both = (error.min(0), error.max(0));
            assert_eq!(three.run(2 * HOUR, &[error, 0]), [both; 2]);
            assert_eq!(three.run(HOUR / 2, &[error]), [both], "without its peer");
            assert_eq!(three.run(SECOND, &[error, 0, 0]), [(0, 0); 3]);
        }
    }

    #[test]
    fn nor_does_it_after_a_pause() {
        let mut two = Nodes::trusting(&[0, 0]);
        two.run(SECOND, &[0, 0]);
        two.now_ms += 8 * DAY;
        let behind = LONGEST_GAP_MS - SECOND - 8 * DAY;
        assert_eq!(two.run(HOUR, &[behind, 0]), [(behind, 0); 2]);
    }

    #[test]
    fn a_long_stop_is_believed_even_if_no_run_is_long() {
        let mut lone = Nodes::trusting(&[0]);
        lone.stop_for(30 * DAY);
        assert_eq!(lone.run(HOUR * 2 / 3, &[0]), [(-30 * DAY, 0)]);
        lone.stop_for(DAY);
        assert_eq!(lone.run(HOUR * 2 / 3, &[0]), [(-DAY, 0)]);
    }

    #[test]
    fn a_majority_decides_at_once_and_for_good() {
        for error in [8 * DAY, -8 * DAY] {
            let mut three = Nodes::trusting(&[error, 0, 0]);
            assert_eq!(three.run(SECOND, &[error, 0, 0]), [(0, 0); 3]);
            assert_eq!(three.run(2 * HOUR, &[error, 0, 0]), [(0, 0); 3]);
            three.stop_for(30 * DAY);
            assert_eq!(three.run(SECOND, &[error, 0, 0]), [(0, 0); 3]);
            assert_eq!(three.run(SECOND, &[error; 3]), [(error, error); 3]);
        }
    }

    #[test]
    fn of_two_nodes_the_one_whose_clock_did_not_jump_is_right() {
        for error in [8 * DAY, -8 * DAY] {
            let mut two = Nodes::trusting(&[0, 0]);
            two.run(SECOND, &[0, 0]);
            assert_eq!(two.run(2 * HOUR, &[error, 0]), [(0, 0); 2]);
            two.stop_for(DAY);
            assert_eq!(two.run(SECOND, &[0, 0]), [(0, 0); 2]);
        }
    }

    #[test]
    fn two_nodes_that_never_agreed_expire_by_the_earlier_clock_and_stamp_by_the_later() {
        for error in [8 * DAY, -8 * DAY] {
            let mut two = Nodes::trusting(&[error, 0]);
            let both = (error.min(0), error.max(0));
            assert_eq!(two.run(2 * HOUR, &[error, 0]), [both; 2]);
            assert_eq!(two.run(HOUR / 2, &[error]), [both], "without its peer");
        }
    }
}
