//! Latencies as a report keeps them: for the whole measurement, and over time. All in microseconds.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LatencySummary {
    pub count: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub p9999: u64,
    pub max: u64,
    /// Pairs of a number of nines and the latency there: 2.0 is p99.
    #[serde(skip)]
    pub(super) curve: Vec<(f64, u64)>,
}

impl LatencySummary {
    pub(in crate::load) fn of(histogram: &Histogram<u64>) -> Self {
        let at = |quantile| histogram.value_at_quantile(quantile);
        let nines = (1..=100)
            .map(|step| f64::from(step) / 20.0)
            .filter(|_| !histogram.is_empty());
        Self {
            count: histogram.len(),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            p9999: at(0.9999),
            max: histogram.max(),
            curve: nines
                .map(|nines| (nines, at(1.0 - 10f64.powf(-nines))))
                .collect(),
        }
    }

    pub(in crate::load) fn percentiles(&self) -> [(&'static str, u64); 6] {
        [
            ("p50", self.p50),
            ("p90", self.p90),
            ("p99", self.p99),
            ("p99.9", self.p999),
            ("p99.99", self.p9999),
            ("max", self.max),
        ]
    }

    /// The percentile of that name, in milliseconds.
    pub(super) fn ms_at(&self, name: &str) -> Option<f64> {
        let found = self.percentiles().into_iter().find(|it| it.0 == name);
        found
            .filter(|_| self.count > 0)
            .map(|(_, us)| us as f64 / 1e3)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IntervalLatency {
    pub p50: u64,
    pub p99: u64,
    pub max: u64,
}

impl IntervalLatency {
    pub(in crate::load) fn of(histogram: &Histogram<u64>) -> Option<Self> {
        (!histogram.is_empty()).then(|| Self {
            p50: histogram.value_at_quantile(0.5),
            p99: histogram.value_at_quantile(0.99),
            max: histogram.max(),
        })
    }

    fn worse_of(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        one.into_iter().chain(other).reduce(|one, other| Self {
            p50: one.p50.max(other.p50),
            p99: one.p99.max(other.p99),
            max: one.max.max(other.max),
        })
    }
}

/// The totals at a moment of the run, and the latencies since the point before.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TimelinePoint {
    pub secs: f64,
    pub acked: u64,
    pub consumed: u64,
    pub produce_latency_us: Option<IntervalLatency>,
    pub end_to_end_latency_us: Option<IntervalLatency>,
}

impl TimelinePoint {
    /// Records written and read per second.
    pub(in crate::load) fn rates_since(self, earlier: Self) -> (f64, f64) {
        let rate =
            |now: u64, then: u64| now.saturating_sub(then) as f64 / (self.secs - earlier.secs);
        (
            rate(self.acked, earlier.acked),
            rate(self.consumed, earlier.consumed),
        )
    }

    /// One point for both intervals.
    pub(in crate::load) fn followed_by(self, next: Self) -> Self {
        Self {
            produce_latency_us: IntervalLatency::worse_of(
                self.produce_latency_us,
                next.produce_latency_us,
            ),
            end_to_end_latency_us: IntervalLatency::worse_of(
                self.end_to_end_latency_us,
                next.end_to_end_latency_us,
            ),
            ..next
        }
    }
}
