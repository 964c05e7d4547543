//! The result of a run. Its JSON form is what `--json` writes and `compare` reads.

mod chart;
mod compare;
mod files;
mod history;
mod html;
mod latency;
mod limit;
mod runs;
mod series;
mod statistics;
mod tables;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::compare::Comparison;
pub use self::files::read_results;
pub use self::history::History;
pub use self::latency::{IntervalLatency, LatencySummary, TimelinePoint};
pub use self::limit::Limit;
pub use self::series::{HighestRate, Series};
use super::Workload;
use super::checker::RecordFaults;
use super::hardware::Hardware;
use super::version::VERSION;
use super::workload::setting_text;

/// The error of a run that a signal ended.
pub(super) const INTERRUPTED: &str = "interrupted";

/// Bytes are those of the records' values, before compression. Rates cover the measurement, and
/// counts the whole run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub workload: String,
    /// What was measured, such as a broker's name or a commit.
    pub label: String,
    /// Of the measured broker's build, if it is known.
    pub commit: Option<String>,
    /// Of the generator.
    pub version: String,
    pub started_at: String,
    /// Why the run was cut short. The figures are then partial.
    pub error: Option<String>,
    /// The bounds that the run broke.
    #[serde(default)]
    pub breaches: Vec<String>,
    /// The fixed rate, if the run fell behind it.
    pub missed_rate: Option<u64>,
    pub notes: Vec<String>,
    pub records_acked: u64,
    pub records_consumed: u64,
    pub records_deleted: u64,
    pub measured_from_secs: f64,
    pub measured_secs: f64,
    pub records_per_sec: f64,
    pub mib_per_sec: f64,
    /// Summed over readers.
    pub consumed_records_per_sec: f64,
    pub consumed_mib_per_sec: f64,
    /// Records were due on a schedule. Otherwise the run sought the peak, and its latency is
    /// mostly the time spent in the queues that it kept full.
    pub fixed_rate: bool,
    /// The rate of reading is the result, and costs are per byte read.
    pub drains_backlog: bool,
    #[serde(flatten)]
    pub faults: RecordFaults,
    pub produce_latency_us: LatencySummary,
    pub end_to_end_latency_us: LatencySummary,
    /// The most that the clocks of workers can have changed an end-to-end latency.
    pub clock_error_us: Option<u64>,
    pub limit: Limit,
    pub generator: GeneratorUse,
    pub broker: Option<BrokerUse>,
    pub disk_busy: Option<f64>,
    /// The CPU time that the hypervisor stole, summed over the cores.
    pub stolen_secs: Option<f64>,
    pub settings: Value,
    pub hardware: Hardware,
    pub timeline: Vec<TimelinePoint>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GeneratorUse {
    /// The addresses of the workers that made the load. `cores` is then empty.
    #[serde(default)]
    pub workers: Vec<String>,
    pub cores: Vec<usize>,
    pub cpu_secs: f64,
    /// The share of the time that its busiest thread ran.
    pub busy: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BrokerUse {
    pub cores: Vec<usize>,
    /// This and the costs below include `write_back_cpu_secs`.
    pub cpu_secs: f64,
    pub write_back_cpu_secs: Option<f64>,
    /// The share of its cores' time that its own process ran.
    pub busy: f64,
    pub cpu_secs_per_gib: Option<f64>,
    pub cpu_secs_per_million_records: Option<f64>,
    pub peak_rss_bytes: Option<u64>,
}

/// A number with about three significant digits, or all of its whole ones, in groups of three.
pub(super) fn amount(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => indicatif::HumanCount(value.round() as u64).to_string(),
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("every key is a string") + "\n"
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

impl Report {
    pub(super) fn new(workload: &Workload, data_dir: Option<&Path>) -> Self {
        Self {
            workload: workload.name.clone(),
            version: VERSION.to_owned(),
            started_at: humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            notes: workload.notes.clone(),
            fixed_rate: workload.rate.0 > 0,
            drains_backlog: workload.backlog.0 > 0 || workload.only_reads(),
            settings: workload.to_json(),
            hardware: Hardware::detect(data_dir),
            ..Self::default()
        }
    }

    /// Charges the broker for the measured records' share of `spent`, which was for `records` in all.
    pub(super) fn add_write_back(&mut self, spent: std::time::Duration, records: u64) {
        let Some(broker) = self.broker.as_mut().filter(|it| it.cpu_secs > 0.0) else {
            return;
        };
        let share = self.records_per_sec * self.measured_secs / records.max(1) as f64;
        let secs = spent.as_secs_f64() * share;
        let growth = 1.0 + secs / broker.cpu_secs;
        broker.cpu_secs += secs;
        broker.write_back_cpu_secs = Some(secs);
        let costs = [
            &mut broker.cpu_secs_per_gib,
            &mut broker.cpu_secs_per_million_records,
        ];
        costs.into_iter().flatten().for_each(|cost| *cost *= growth);
    }

    pub fn to_json(&self) -> String {
        to_json(self)
    }

    /// Why the run's figures do not count, if they do not.
    pub fn failure(&self) -> Option<String> {
        let faults = (self.faults.has_any()).then(|| format!("the check failed: {}", self.faults));
        let causes: Vec<_> = self.error.iter().cloned().chain(faults).collect();
        (!causes.is_empty()).then(|| causes.join("; "))
    }

    /// Its failure, or else the bounds that it broke.
    pub fn verdict(&self) -> Option<String> {
        (self.failure()).or_else(|| (!self.breaches.is_empty()).then(|| self.breaches.join("; ")))
    }

    /// Whether more runs make no sense after this one.
    pub fn ends_series(&self) -> bool {
        self.faults.has_any() || self.error.as_deref() == Some(INTERRUPTED)
    }

    /// Records per second: those read where that is the result, and otherwise those written.
    pub fn rate(&self) -> f64 {
        match self.drains_backlog {
            true => self.consumed_records_per_sec,
            false => self.records_per_sec,
        }
    }

    fn mib_rate(&self) -> f64 {
        match self.drains_backlog {
            true => self.consumed_mib_per_sec,
            false => self.mib_per_sec,
        }
    }

    /// Records produced and consumed per CPU-second of the broker.
    fn work(&self) -> Option<f64> {
        let records = (self.records_per_sec + self.consumed_records_per_sec) * self.measured_secs;
        let cpu_secs = self.broker.as_ref()?.cpu_secs;
        (cpu_secs > 0.0).then(|| records / cpu_secs)
    }

    fn latency_ms(&self, kind: &str, percentile: &str) -> Option<f64> {
        self.latencies()
            .find(|it| it.0 == kind)?
            .1
            .ms_at(percentile)
    }

    /// The higher of the produce and the end-to-end latency, if the rate was fixed.
    fn worst_latency_ms(&self, percentile: &str) -> Option<f64> {
        let both = self.latencies().filter(|_| self.fixed_rate);
        both.filter_map(|it| it.1.ms_at(percentile))
            .reduce(f64::max)
    }

    /// By the keys that `--sweep` takes.
    fn flat_settings(&self) -> BTreeMap<String, String> {
        let mut flat = BTreeMap::new();
        for (key, value) in self.settings.as_object().into_iter().flatten() {
            match (key.replace('_', "-"), value) {
                (_, Value::Null) => {}
                (key, Value::Object(map)) => flat.extend(
                    map.iter()
                        .map(|(name, it)| (format!("{key}.{name}"), setting_text(it))),
                ),
                (key, value) => _ = flat.insert(key, setting_text(value)),
            }
        }
        flat
    }

    pub(super) fn latencies(&self) -> impl Iterator<Item = (&'static str, &LatencySummary)> {
        let both = [
            ("produce", &self.produce_latency_us),
            ("end to end", &self.end_to_end_latency_us),
        ];
        both.into_iter().filter(|(_, times)| times.count > 0)
    }
}
