//! What a run must achieve, beyond losing nothing.

use super::report::{LatencySummary, Report, amount};
use super::workload::{Count, TimeSpan};
use super::{Error, Workload};

/// The latency bounds hold for produce and end-to-end latency alike.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Bounds")]
pub struct Bounds {
    /// Fail if the median latency is higher
    #[arg(long, value_name = "TIME")]
    max_p50: Option<TimeSpan>,
    /// Fail if the 90th percentile is higher
    #[arg(long, value_name = "TIME")]
    max_p90: Option<TimeSpan>,
    /// Fail if the 99th percentile is higher
    #[arg(long, value_name = "TIME")]
    max_p99: Option<TimeSpan>,
    /// Fail if the 99.9th percentile is higher
    #[arg(long, value_name = "TIME")]
    max_p999: Option<TimeSpan>,
    /// Fail if the 99.99th percentile is higher
    #[arg(long, value_name = "TIME")]
    max_p9999: Option<TimeSpan>,
    /// Fail if any record takes longer
    #[arg(long, value_name = "TIME")]
    max_latency: Option<TimeSpan>,
    /// Fail below this many records per second
    #[arg(long, value_name = "N", conflicts_with = "find_rate")]
    min_rate: Option<Count>,
    /// Do not fail a run that falls behind its fixed rate
    #[arg(long, conflicts_with = "find_rate")]
    allow_missed_rate: bool,
}

impl Bounds {
    /// In the order of [`LatencySummary::percentiles`].
    fn latencies(&self) -> [Option<TimeSpan>; 6] {
        [
            self.max_p50,
            self.max_p90,
            self.max_p99,
            self.max_p999,
            self.max_p9999,
            self.max_latency,
        ]
    }

    /// The names of the percentiles that have a bound.
    pub fn bounded_percentiles(&self) -> impl Iterator<Item = &'static str> {
        let all = LatencySummary::default()
            .percentiles()
            .into_iter()
            .zip(self.latencies());
        all.filter_map(|((name, _), bound)| bound.map(|_| name))
    }

    /// Fails if a run of the workload measures no latency to hold against a bound.
    pub fn check_applicable(&self, workload: &Workload) -> Result<(), Error> {
        match workload.rate.0 == 0 && self.bounded_percentiles().next().is_some() {
            true => Err(Error(
                "a bound on latency needs a fixed rate: give --rate, or --find-rate".to_owned(),
            )),
            false => Ok(()),
        }
    }

    /// Notes in the report each bound that the run broke.
    pub fn judge(&self, report: &mut Report) {
        let mut breaches = Vec::new();
        if let Some(wanted) = report.missed_rate.filter(|_| !self.allow_missed_rate) {
            let (written, read) = (
                amount(report.records_per_sec),
                amount(report.consumed_records_per_sec),
            );
            breaches.push(format!(
                "it missed its rate of {}: it wrote {written} records/s, and read {read}",
                amount(wanted as f64)
            ));
        }
        if let Some(Count(least)) = self.min_rate.filter(|it| report.rate() < it.0 as f64) {
            breaches.push(format!(
                "{} records/s are below {}",
                amount(report.rate()),
                amount(least as f64)
            ));
        }
        if report.latencies().next().is_none() && self.bounded_percentiles().next().is_some() {
            breaches.push("no latency was measured".to_owned());
        }
        for (kind, times) in report.latencies() {
            for ((name, us), bound) in times.percentiles().into_iter().zip(self.latencies()) {
                if let Some(bound) = bound.filter(|bound| u128::from(us) > bound.0.as_micros()) {
                    breaches.push(format!(
                        "{kind} {name} is {} ms, above {bound}",
                        amount(us as f64 / 1e3)
                    ));
                }
            }
        }
        report.breaches = breaches;
    }
}
