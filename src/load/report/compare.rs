//! Reports side by side: a row for each workload and label, over all of its runs.

use super::statistics::{median, ratio_interval, spread};
use super::{Report, amount, html, percent};
use crate::load::{Error, MIB};
use crate::table::{Table, TableFormat};

/// The runs of one workload under one label that did not fail, in the order given.
struct Runs<'a> {
    workload: &'a str,
    label: &'a str,
    reports: Vec<&'a Report>,
}

impl Runs<'_> {
    fn values(&self, figure: impl Fn(&Report) -> Option<f64>) -> Vec<f64> {
        self.reports
            .iter()
            .filter_map(|report| figure(report))
            .collect()
    }

    fn rates(&self) -> Vec<f64> {
        self.values(|run| {
            Some(if run.drains_backlog {
                run.consumed_records_per_sec
            } else {
                run.records_per_sec
            })
        })
    }

    /// Records produced and consumed per CPU-second of the broker.
    fn work(&self) -> Option<f64> {
        median(&self.values(|run| {
            let records = (run.records_per_sec + run.consumed_records_per_sec) * run.measured_secs;
            let cpu_secs = run.broker.as_ref()?.cpu_secs;
            (cpu_secs > 0.0).then(|| records / cpu_secs)
        }))
    }

    fn cell(&self, figure: impl Fn(&Report) -> Option<f64>) -> String {
        median(&self.values(figure)).map(amount).unwrap_or_default()
    }

    fn names(&self) -> [String; 2] {
        [self.workload.to_owned(), self.label.to_owned()]
    }
}

pub struct Comparison<'a> {
    reports: &'a [Report],
    baseline: &'a str,
    rows: Vec<Runs<'a>>,
}

fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}

impl<'a> Comparison<'a> {
    /// Ratios are to the label `baseline`, or to that of the first report.
    pub fn new(reports: &'a [Report], baseline: Option<&'a str>) -> Result<Self, Error> {
        let labels = distinct(reports.iter().map(|report| report.label.as_str()));
        let baseline = baseline.or(labels.first().copied()).unwrap_or_default();
        if !labels.contains(&baseline) {
            return Err(Error(format!(
                "no result is labelled {baseline}; the labels are {}",
                labels.join(", ")
            )));
        }
        let mut rows = Vec::new();
        for workload in distinct(reports.iter().map(|report| report.workload.as_str())) {
            for &label in &labels {
                let belongs = |run: &&Report| {
                    run.workload == workload && run.label == label && run.failure().is_none()
                };
                rows.push(Runs {
                    workload,
                    label,
                    reports: reports.iter().filter(belongs).collect(),
                });
            }
        }
        rows.retain(|runs| !runs.reports.is_empty());
        Ok(Self {
            reports,
            baseline,
            rows,
        })
    }

    fn base_of(&self, runs: &Runs<'_>) -> Option<&Runs<'a>> {
        let mut others = self.rows.iter().filter(|other| other.label != runs.label);
        others.find(|other| other.workload == runs.workload && other.label == self.baseline)
    }

    /// Describes each row whose whole interval shows a loss of more than `threshold`, a share.
    /// It is an error if the runs could not have shown one.
    pub fn losses(&self, threshold: f64) -> Result<Vec<String>, Error> {
        if let Some(failure) = self.reports.iter().find_map(Report::failure) {
            return Err(Error(format!("a run failed: {failure}")));
        }
        let mut losses = Vec::new();
        for runs in &self.rows {
            let Runs {
                workload, label, ..
            } = runs;
            let is_alone = self
                .rows
                .iter()
                .filter(|other| other.workload == *workload)
                .count()
                == 1;
            if *label == self.baseline && !is_alone {
                continue;
            }
            let interval = self
                .base_of(runs)
                .and_then(|base| ratio_interval(&base.rates(), &runs.rates()));
            let (_, high) = interval.ok_or_else(|| {
                Error(format!("{workload} needs the same number of runs, two or more, under the baseline and another label"))
            })?;
            if high < 1.0 - threshold {
                losses.push(format!(
                    "{workload} on {label} is at least {} slower than on {}",
                    percent(1.0 - high),
                    self.baseline
                ));
            }
        }
        Ok(losses)
    }

    fn throughput(&self) -> Table {
        let header = [
            "Workload",
            "Broker",
            "Limit",
            "Runs",
            "Records/s",
            "Spread",
            "MiB/s",
            "Ratio",
            "95% interval",
            "Work",
            "Work ratio",
            "CPU-s/GiB",
            "CPU-s/M records",
            "RSS MiB",
            "Generator busy",
        ];
        let mut table = Table::new(3, header);
        for runs in &self.rows {
            let (rates, base) = (runs.rates(), self.base_of(runs).map(Runs::rates));
            let ratio = base
                .as_ref()
                .and_then(|base| Some(median(&rates)? / median(base)?));
            let interval = base.and_then(|base| ratio_interval(&base, &rates));
            let work_ratio =
                (self.base_of(runs)).and_then(|base| Some(runs.work()? / base.work()?));
            let two_places =
                |ratio: Option<f64>| ratio.map(|it| format!("{it:.2}")).unwrap_or_default();
            table.push(
                runs.names().into_iter().chain([
                    distinct(runs.reports.iter().map(|run| run.limit.name())).join(", "),
                    rates.len().to_string(),
                    median(&rates).map(amount).unwrap_or_default(),
                    spread(&rates)
                        .map(|share| format!("±{}", percent(share)))
                        .unwrap_or_default(),
                    runs.cell(|run| {
                        Some(if run.drains_backlog {
                            run.consumed_mib_per_sec
                        } else {
                            run.mib_per_sec
                        })
                    }),
                    two_places(ratio),
                    interval
                        .map(|(low, high)| format!("{low:.2} to {high:.2}"))
                        .unwrap_or_default(),
                    runs.work().map(amount).unwrap_or_default(),
                    two_places(work_ratio),
                    runs.cell(|run| run.broker.as_ref()?.cpu_secs_per_gib),
                    runs.cell(|run| run.broker.as_ref()?.cpu_secs_per_million_records),
                    runs.cell(|run| Some(run.broker.as_ref()?.peak_rss_bytes? as f64 / MIB)),
                    median(&runs.values(|run| Some(run.generator.busy)))
                        .map(percent)
                        .unwrap_or_default(),
                ]),
            );
        }
        table
    }

    /// Only runs at a fixed rate say anything about latency.
    fn latency(&self) -> Table {
        let header = [
            "Workload",
            "Broker",
            "Latency, ms",
            "p50",
            "p99",
            "p99.9",
            "max",
        ];
        let mut table = Table::new(3, header);
        for runs in self
            .rows
            .iter()
            .filter(|runs| runs.reports.iter().all(|run| run.fixed_rate))
        {
            for (kind, _) in runs.reports[0].latencies() {
                let cells = [0, 1, 2, 3].map(|column| {
                    runs.cell(|run| {
                        let (_, times) = run.latencies().find(|(name, _)| *name == kind)?;
                        Some([times.p50, times.p99, times.p999, times.max][column] as f64 / 1e3)
                    })
                });
                table.push(
                    runs.names()
                        .into_iter()
                        .chain([kind.to_owned()])
                        .chain(cells),
                );
            }
        }
        table
    }

    fn remarks(&self) -> Vec<String> {
        let mut remarks = vec![format!(
            "Figures are medians, spread is half the range, and ratios are to {}.",
            self.baseline
        )];
        if self.rows.iter().any(|runs| runs.work().is_some()) {
            remarks.push(
                "Work is records produced and consumed per CPU-second of the broker.".to_owned(),
            );
        }
        // The limit on bytes follows the free space, and the floor takes no broker settings.
        let load = |run: &Report| {
            let mut settings = run.settings.as_object().cloned().unwrap_or_default();
            settings.retain(|key, _| key != "max_bytes" && key != "broker_config");
            settings
        };
        for run in self.reports {
            let first = self
                .reports
                .iter()
                .find(|first| first.workload == run.workload);
            if first.is_some_and(|first| load(first) != load(run)) {
                remarks.push(format!(
                    "The runs of {} differ in their settings.",
                    run.workload
                ));
            }
            if run.drains_backlog {
                remarks.push(format!(
                    "The rates and costs of {} are those of reading.",
                    run.workload
                ));
            }
            remarks.extend(run.failure().map(|why| {
                format!(
                    "Left out: a run of {} on {}: {why}.",
                    run.workload, run.label
                )
            }));
        }
        remarks.extend(
            self.reports
                .iter()
                .map(|run| format!("Hardware: {}.", run.hardware)),
        );
        distinct(remarks.into_iter())
    }

    pub fn render(&self, format: TableFormat) -> String {
        let tables = [self.throughput(), self.latency()];
        let mut parts: Vec<_> = tables
            .iter()
            .filter(|table| !table.is_empty())
            .map(|table| table.render(format))
            .collect();
        parts.push(
            self.remarks()
                .iter()
                .map(|remark| format.paragraph(remark))
                .collect(),
        );
        match format {
            TableFormat::Html => html::page("Benchmark comparison", &parts.concat()),
            _ => parts.join("\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reports(base: &[f64], new: &[f64]) -> Vec<Report> {
        let run = |label: &str, rate: &f64| Report {
            workload: "bulk".into(),
            label: label.into(),
            records_per_sec: *rate,
            ..Report::default()
        };
        base.iter()
            .map(|rate| run("base", rate))
            .chain(new.iter().map(|rate| run("new", rate)))
            .collect()
    }

    fn losses(reports: &[Report]) -> Result<usize, Error> {
        Ok(Comparison::new(reports, None)?.losses(0.25)?.len())
    }

    #[test]
    fn only_a_loss_that_the_whole_interval_shows_counts() {
        let base = [100.0, 102.0, 98.0];
        assert_eq!(losses(&reports(&base, &[50.0, 52.0, 49.0])).unwrap(), 1);
        assert_eq!(losses(&reports(&base, &[80.0, 82.0, 79.0])).unwrap(), 0);
        assert_eq!(losses(&reports(&base, &[40.0, 95.0, 60.0])).unwrap(), 0);
    }

    #[test]
    fn runs_that_could_not_show_a_loss_do_not_pass() {
        assert!(losses(&reports(&[100.0], &[10.0])).is_err());
        assert!(losses(&reports(&[100.0, 100.0], &[])).is_err());
    }

    #[test]
    fn work_counts_what_is_written_and_what_is_read_per_cpu_second() {
        let mut all = reports(&[100.0], &[100.0]);
        for (run, cpu_secs) in all.iter_mut().zip([2.0, 0.5]) {
            (run.consumed_records_per_sec, run.measured_secs) = (400.0, 2.0);
            run.broker.get_or_insert_default().cpu_secs = cpu_secs;
        }
        let markdown = Comparison::new(&all, None)
            .unwrap()
            .render(TableFormat::Markdown);
        assert!(
            markdown.contains("| 1.00 |  | 2,000 | 4.00 |"),
            "{markdown}"
        );
    }

    #[test]
    fn a_failed_run_is_named_and_left_out_of_the_medians() {
        let mut all = reports(&[90.0, 100.0, 130.0], &[200.0, 9000.0]);
        all[4].faults.lost = 3;
        let markdown = Comparison::new(&all, None)
            .unwrap()
            .render(TableFormat::Markdown);
        assert!(
            markdown.contains("| bulk | base | broker | 3 | 100 | ±20% |"),
            "{markdown}"
        );
        assert!(
            markdown.contains("| bulk | new | broker | 1 | 200 |  | 0 | 2.00 |"),
            "{markdown}"
        );
        assert!(markdown.contains("Left out: a run of bulk on new: the check failed: 3 lost"));
        assert!(losses(&all).is_err());
    }
}
