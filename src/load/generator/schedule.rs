//! When the records of a fixed rate are due.

use crate::load::Workload;

/// At a higher rate than one record in this time, records are due together at its multiples. The
/// generator could otherwise never sleep, and its own queueing would hide the broker's latency.
const TICK_US: u64 = 200;

/// Producers are interleaved in the schedule, so their records are evenly spaced.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    rate: u64,
    producers: u64,
    turn: u64,
    /// The records of each period are due within its first `burst_us`. 0 for a steady rate.
    period_us: u64,
    burst_us: u64,
}

impl Schedule {
    /// `None` at peak rate. `number` counts the producers of all topics.
    pub fn new(workload: &Workload, number: usize) -> Option<Self> {
        (workload.rate.0 > 0).then(|| Self {
            rate: workload.rate.0,
            producers: (workload.topics * workload.producers) as u64,
            turn: number as u64,
            period_us: workload.burst_period.0.as_micros() as u64,
            burst_us: workload.burst_length.0.as_micros() as u64,
        })
    }

    /// When this producer's record `index` is due, in microseconds from the start.
    pub fn due_us(self, index: u64) -> u64 {
        let number = u128::from(index * self.producers + self.turn);
        let mut due_us = (number * 1_000_000 / u128::from(self.rate)) as u64;
        if let Some(late_us) = due_us.checked_rem(self.period_us) {
            let squeezed =
                u128::from(late_us) * u128::from(self.burst_us) / u128::from(self.period_us);
            due_us -= late_us - squeezed as u64;
        }
        match self.rate > 1_000_000 / TICK_US {
            true => due_us - due_us % TICK_US,
            false => due_us,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(settings: &[(&str, &str)], number: usize) -> Schedule {
        Schedule::new(&Workload::with(settings), number).unwrap()
    }

    #[test]
    fn producers_take_turns_and_the_schedule_does_not_drift() {
        let schedule = |turn| schedule(&[("rate", "3k"), ("producers", "3")], turn);
        assert_eq!(
            [0, 1, 2].map(|turn| schedule(turn).due_us(1)),
            [1000, 1333, 1666]
        );
        assert_eq!(schedule(0).due_us(86_400_000), 86_400_000_000);
    }

    #[test]
    fn at_a_high_rate_records_are_due_in_ticks() {
        let schedule = schedule(&[("rate", "10k")], 0);
        let due_us = [0, 1, 2, 3, 10_000].map(|index| schedule.due_us(index));
        assert_eq!(due_us, [0, 0, 200, 200, 1_000_000]);
    }

    #[test]
    fn bursts_keep_the_mean_rate() {
        let settings = [
            ("rate", "4"),
            ("burst-period", "1s"),
            ("burst-length", "100ms"),
        ];
        let due_ms = [0, 1, 3, 4, 5].map(|index| schedule(&settings, 0).due_us(index) / 1000);
        assert_eq!(due_ms, [0, 25, 75, 1000, 1025]);
    }
}
