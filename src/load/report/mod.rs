//! The result of a run. Its JSON form is what `--json` writes and `compare` reads.

mod compare;
mod html;
mod limit;
mod statistics;

use std::path::Path;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

pub use self::compare::Comparison;
pub use self::limit::Limit;
use super::checker::RecordFaults;
use super::hardware::Hardware;
use super::{Error, MIB, Workload, cannot};
use crate::table::{Table, TableFormat};

/// The kernel counts stolen time in hundredths of a second.
const NOTABLE_STEAL_SECS: f64 = 0.02;

/// Bytes are those of the records' values, before compression. Rates cover the measurement, and
/// counts the whole run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub workload: String,
    /// What was measured, such as a broker's name or a commit.
    pub label: String,
    pub version: String,
    pub started_at: String,
    /// Why the run was cut short. The figures are then partial.
    pub error: Option<String>,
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
    pub limit: Limit,
    pub generator: GeneratorUse,
    pub broker: Option<BrokerUse>,
    pub disk_busy: Option<f64>,
    /// The CPU time that the hypervisor stole, summed over the cores.
    pub stolen_secs: Option<f64>,
    pub settings: serde_json::Value,
    pub hardware: Hardware,
    pub timeline: Vec<TimelinePoint>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GeneratorUse {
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

impl Report {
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
}

/// The totals at a moment of the run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TimelinePoint {
    pub secs: f64,
    pub acked: u64,
    pub consumed: u64,
}

impl TimelinePoint {
    /// Records written and read per second.
    pub(super) fn rates_since(self, earlier: Self) -> (f64, f64) {
        let rate =
            |now: u64, then: u64| now.saturating_sub(then) as f64 / (self.secs - earlier.secs);
        (
            rate(self.acked, earlier.acked),
            rate(self.consumed, earlier.consumed),
        )
    }
}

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
    curve: Vec<(f64, u64)>,
}

impl LatencySummary {
    pub(super) fn of(histogram: &Histogram<u64>) -> Self {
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

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

impl Report {
    pub(super) fn new(workload: &Workload, data_dir: Option<&Path>) -> Self {
        Self {
            workload: workload.name.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            started_at: humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            notes: workload.notes.clone(),
            fixed_rate: workload.rate > 0,
            drains_backlog: workload.backlog.0 > 0,
            settings: serde_json::to_value(workload).unwrap_or_default(),
            hardware: Hardware::detect(data_dir),
            ..Self::default()
        }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let action = format!("read the result {}", path.display());
        let bytes = std::fs::read(path).map_err(cannot(&action))?;
        serde_json::from_slice(&bytes).map_err(cannot(&action))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    /// Why the run counts as failed, if it does.
    pub fn failure(&self) -> Option<String> {
        let found = RecordFaults {
            unchecked: 0,
            ..self.faults
        } != RecordFaults::default();
        let faults = found.then(|| format!("the check failed: {}", self.faults));
        let causes: Vec<_> = self.error.iter().cloned().chain(faults).collect();
        (!causes.is_empty()).then(|| causes.join("; "))
    }

    fn title(&self) -> String {
        let partial = if self.error.is_some() {
            " (partial results)"
        } else {
            ""
        };
        format!("{} on {}{partial}", self.workload, self.label)
    }

    pub fn to_text(&self) -> String {
        let tables: Vec<_> = self
            .tables()
            .iter()
            .map(|table| table.render(TableFormat::Text))
            .collect();
        format!(
            "{}\n\n{}",
            TableFormat::Text.escape(&self.title()),
            tables.join("\n")
        )
    }

    fn tables(&self) -> Vec<Table> {
        let kind = if self.fixed_rate {
            "Throughput"
        } else {
            "Peak throughput"
        };
        let title = format!("{kind} over {:.1} s", self.measured_secs);
        let mut throughput = Table::new(1, [&title, "records/s", "MiB/s"]);
        throughput.push([
            "written".to_owned(),
            amount(self.records_per_sec),
            amount(self.mib_per_sec),
        ]);
        throughput.push([
            "read".to_owned(),
            amount(self.consumed_records_per_sec),
            amount(self.consumed_mib_per_sec),
        ]);

        let title = if self.fixed_rate {
            "Latency, ms"
        } else {
            "Time in full queues, ms"
        };
        let mut latency = Table::new(1, [title, "p50", "p90", "p99", "p99.9", "p99.99", "max"]);
        for (name, times) in self.latencies() {
            let values = [
                times.p50,
                times.p90,
                times.p99,
                times.p999,
                times.p9999,
                times.max,
            ];
            latency.push(
                [name.to_owned()]
                    .into_iter()
                    .chain(values.map(|us| amount(us as f64 / 1e3))),
            );
        }
        let measured = [throughput, latency]
            .into_iter()
            .filter(|table| self.measured_secs > 0.0 && !table.is_empty());
        measured.chain([self.findings()]).collect()
    }

    fn latencies(&self) -> impl Iterator<Item = (&'static str, &LatencySummary)> {
        let both = [
            ("produce", &self.produce_latency_us),
            ("end to end", &self.end_to_end_latency_us),
        ];
        both.into_iter().filter(|(_, times)| times.count > 0)
    }

    fn findings(&self) -> Table {
        let mut table = Table::new(2, []);
        let mut row = |name: &str, value: String| table.push([name.to_owned(), value]);
        let (acked, deleted) = (
            indicatif::HumanCount(self.records_acked),
            indicatif::HumanCount(self.records_deleted),
        );
        row("Records", format!("{acked} acknowledged: {}", self.faults));
        if self.records_deleted > 0 {
            row(
                "Retention",
                format!("{deleted} records deleted during the run"),
            );
        }
        if self.measured_secs > 0.0 {
            row("Limit", self.limit.name().to_owned());
            row(
                "Generator",
                format!(
                    "{} busy on cores {:?}",
                    percent(self.generator.busy),
                    self.generator.cores
                ),
            );
        }
        if let Some(broker) = &self.broker {
            let costs = [
                (broker.cpu_secs_per_gib, "CPU-s/GiB"),
                (broker.cpu_secs_per_million_records, "CPU-s/million records"),
                (
                    (broker.write_back_cpu_secs).map(|secs| 100.0 * secs / broker.cpu_secs),
                    "percent of that in write-back",
                ),
                (
                    broker.peak_rss_bytes.map(|bytes| bytes as f64 / MIB),
                    "MiB peak RSS",
                ),
            ];
            let costs = costs
                .into_iter()
                .filter_map(|(value, unit)| Some(format!(", {} {unit}", amount(value?))));
            row(
                "Broker",
                format!(
                    "{} busy on cores {:?}{}",
                    percent(broker.busy),
                    broker.cores,
                    costs.collect::<String>()
                ),
            );
        }
        if let Some(busy) = self.disk_busy {
            row("Disk", format!("{} busy", percent(busy)));
        }
        if let Some(secs) = self.stolen_secs.filter(|secs| *secs >= NOTABLE_STEAL_SECS) {
            let ms = amount(secs * 1e3);
            row(
                "Host",
                format!("held this machine's cores back for {ms} ms, which the latencies include"),
            );
        }
        row("Hardware", self.hardware.to_string());
        self.notes.iter().for_each(|note| row("Note", note.clone()));
        table
    }
}
