//! Nodes on virtual time, with wall clocks that are wrong.

use super::*;

const DAY: i64 = 86_400_000;
const HOUR: i64 = SHORT_WAIT_MS;
const SECOND: i64 = 1000;

/// Nodes that all hear each other. The true time is `now_ms`.
struct Nodes {
    now_ms: i64,
    clocks: Vec<TrustedClock>,
}

impl Nodes {
    /// Each starts out trusting a time that is off by so much.
    fn trusting(errors: &[i64]) -> Self {
        let now_ms = 20_000 * DAY;
        let clock = |error| TrustedClock::resume(ClockCheckpoint::at(now_ms + error), now_ms);
        let clocks = errors.iter().map(clock).collect();
        Self { now_ms, clocks }
    }

    /// Runs the first nodes with wall clocks that are off by `errors`. Gives the errors of each
    /// node's earliest and latest time.
    fn run(&mut self, duration_ms: i64, errors: &[i64]) -> Vec<(i64, i64)> {
        let mut times = Vec::new();
        for _ in 0..duration_ms / SECOND {
            self.now_ms += SECOND;
            let now_ms = self.now_ms;
            let nodes = self.clocks.iter().zip(errors);
            let all = Vec::from_iter(nodes.map(|(it, off)| ClockSample {
                reading: it.reading(now_ms + off, now_ms),
                sent_ms: now_ms,
                received_ms: now_ms,
            }));
            let update = |(index, clock): (usize, &mut TrustedClock)| {
                let mut peers = all.clone();
                let time = clock.update(peers.remove(index).reading.wall_ms, now_ms, &peers);
                (time.earliest_ms - now_ms, time.latest_ms - now_ms)
            };
            let running = self.clocks.iter_mut().take(errors.len());
            times = running.enumerate().map(update).collect();
        }
        times
    }

    fn stop_for(&mut self, duration_ms: i64) {
        for clock in &mut self.clocks {
            *clock = TrustedClock::resume(clock.checkpoint(self.now_ms), self.now_ms + duration_ms);
        }
        self.now_ms += duration_ms;
    }
}

#[test]
fn a_lone_node_adopts_a_step_only_after_it_has_lasted() {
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
fn a_jump_of_the_monotonic_clock_confirms_nothing() {
    let mut lone = Nodes::trusting(&[0]);
    lone.now_ms += DAY;
    assert_eq!(
        lone.run(SECOND, &[0]),
        [(MAX_UPDATE_GAP_MS - SECOND - DAY, 0)]
    );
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
fn after_a_stop_no_trusted_time_confirms_the_earlier_of_two_clocks() {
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
fn after_a_pause_no_trusted_time_confirms_the_earlier_of_two_clocks() {
    let mut two = Nodes::trusting(&[0, 0]);
    two.run(SECOND, &[0, 0]);
    two.now_ms += 8 * DAY;
    let behind = MAX_UPDATE_GAP_MS - SECOND - 8 * DAY;
    assert_eq!(two.run(HOUR, &[behind, 0]), [(behind, 0); 2]);
}

#[test]
fn a_long_stop_is_adopted_even_if_no_run_is_long() {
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

#[test]
fn a_sample_is_aged_by_its_wait_and_a_late_one_is_ignored() {
    let start_ms = 20_000 * DAY;
    let earliest_after = |round_trip_ms: i64| {
        let mut clock = TrustedClock::resume(ClockCheckpoint::at(start_ms), 0);
        let peer = TrustedClock::resume(ClockCheckpoint::at(start_ms + DAY), 0);
        let sample = ClockSample {
            reading: peer.reading(start_ms + DAY, 0),
            sent_ms: -round_trip_ms,
            received_ms: 0,
        };
        clock.update(start_ms + 300, 300, &[sample; 2]);
        clock.now(start_ms + 400, 400).earliest_ms - start_ms
    };
    assert_eq!([SECOND, SECOND + 1].map(earliest_after), [DAY + 400, 400]);
}
