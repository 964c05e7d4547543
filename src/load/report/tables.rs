//! One run's report as tables, for the terminal and for its page.

use super::{GeneratorUse, Report, amount, percent};
use crate::load::MIB;
use crate::table::{Table, TableFormat};

/// The kernel counts stolen time in hundredths of a second.
const NOTABLE_STEAL_SECS: f64 = 0.02;

impl Report {
    pub(super) fn title(&self) -> String {
        let partial = if self.error.is_some() {
            " (partial results)"
        } else {
            ""
        };
        let commit = self.commit.iter().map(|it| format!(" at {it}"));
        format!(
            "{} on {}{}{partial}",
            self.workload,
            self.label,
            String::from_iter(commit)
        )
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

    pub(super) fn tables(&self) -> Vec<Table> {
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
            let values = times.percentiles().map(|(_, us)| us);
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

    fn findings(&self) -> Table {
        let mut table = Table::new(2, []);
        let mut row = |name: &str, value: String| table.push([name.to_owned(), value]);
        let (acked, deleted) = (
            indicatif::HumanCount(self.records_acked),
            indicatif::HumanCount(self.records_deleted),
        );
        row(
            "Records",
            match self.settings["producers"] == 0 {
                true => format!(
                    "{} read, whose contents are not checked",
                    indicatif::HumanCount(self.records_consumed)
                ),
                false => format!("{acked} acknowledged: {}", self.faults),
            },
        );
        if self.records_deleted > 0 {
            row(
                "Retention",
                format!("{deleted} records deleted during the run"),
            );
        }
        if self.measured_secs > 0.0 {
            row("Limit", self.limit.name().to_owned());
            let GeneratorUse {
                workers,
                cores,
                busy,
                ..
            } = &self.generator;
            let place = match workers.is_empty() {
                true => format!("on cores {cores:?}"),
                false => format!("at most, on the workers {}", workers.join(", ")),
            };
            row("Generator", format!("{} busy {place}", percent(*busy)));
        }
        if let Some(us) = self
            .clock_error_us
            .filter(|_| self.end_to_end_latency_us.count > 0)
        {
            row(
                "Clocks",
                format!(
                    "end-to-end latency may be off by up to {} ms between workers",
                    amount(us as f64 / 1e3)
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
