//! Reports side by side: a row for each workload, label and differing settings, over all of its runs.

use std::collections::BTreeMap;

use serde::Serialize;

use super::chart::{Bar, bar_chart};
use super::runs::{Figure, Runs, Settings, cell, distinct, in_words, remarks_on};
use super::{Report, html, percent, to_json};
use crate::load::{Error, MIB};
use crate::table::{Table, TableFormat};

const PERCENTILES: [&str; 4] = ["p50", "p99", "p99.9", "max"];
/// The higher ones rest on too few records for a gate.
const GATED_PERCENTILES: [&str; 2] = ["p50", "p99"];

#[derive(Serialize)]
struct Row<'a> {
    workload: &'a str,
    settings: Settings,
    label: &'a str,
    commits: Vec<&'a str>,
    limits: Vec<&'static str>,
    runs: usize,
    records_per_sec: Option<Figure>,
    mib_per_sec: Option<Figure>,
    work: Option<Figure>,
    cpu_secs_per_gib: Option<Figure>,
    cpu_secs_per_million_records: Option<Figure>,
    peak_rss_mib: Option<Figure>,
    generator_busy: Option<Figure>,
    /// Only runs at a fixed rate say anything about latency.
    latencies: Vec<LatencyRow>,
    #[serde(skip)]
    case: String,
    /// It has the baseline's label, and another row's ratios are to it.
    #[serde(skip)]
    is_base: bool,
}

#[derive(Serialize)]
struct LatencyRow {
    kind: &'static str,
    /// By percentile.
    ms: BTreeMap<&'static str, Option<Figure>>,
}

impl<'a> Row<'a> {
    fn new(runs: &Runs<'a>, base: Option<&Runs<'a>>) -> Self {
        let figure = |value: fn(&Report) -> Option<f64>| runs.figure(base, value);
        let is_paced = |runs: &&Runs<'_>| runs.reports.iter().all(|it| it.fixed_rate);
        let latency = |(kind, _)| {
            let at = |name| runs.figure(base.filter(is_paced), |it| it.latency_ms(kind, name));
            LatencyRow {
                kind,
                ms: PERCENTILES.map(|name| (name, at(name))).into(),
            }
        };
        Self {
            workload: runs.workload,
            settings: runs.settings.clone(),
            label: runs.name,
            commits: distinct(runs.reports.iter().filter_map(|it| it.commit.as_deref())),
            limits: distinct(runs.reports.iter().map(|it| it.limit.name())),
            runs: runs.reports.len(),
            records_per_sec: figure(|it| Some(it.rate())),
            mib_per_sec: figure(|it| Some(it.mib_rate())),
            work: figure(Report::work),
            cpu_secs_per_gib: figure(|it| it.broker.as_ref()?.cpu_secs_per_gib),
            cpu_secs_per_million_records: figure(|it| {
                it.broker.as_ref()?.cpu_secs_per_million_records
            }),
            peak_rss_mib: figure(|it| Some(it.broker.as_ref()?.peak_rss_bytes? as f64 / MIB)),
            generator_busy: figure(|it| Some(it.generator.busy)),
            latencies: runs.reports[0]
                .latencies()
                .filter(|_| is_paced(&runs))
                .map(latency)
                .collect(),
            case: runs.case(),
            is_base: false,
        }
    }

    fn broker(&self) -> String {
        match self.commits.iter().all(|it| *it == self.label) {
            true => self.label.to_owned(),
            false => format!("{} ({})", self.label, self.commits.join(", ")),
        }
    }

    fn names(&self) -> [String; 2] {
        [self.case.clone(), self.broker()]
    }
}

#[derive(Serialize)]
pub struct Comparison<'a> {
    baseline: &'a str,
    rows: Vec<Row<'a>>,
    remarks: Vec<String>,
    #[serde(skip)]
    failure: Option<String>,
}

/// The baseline's runs with the same settings, or else its only runs of the workload.
fn base_of(runs: &Runs<'_>, all: &[Runs<'_>], baseline: &str) -> Option<usize> {
    let is_candidate =
        |it: &Runs<'_>| it.workload == runs.workload && it.name == baseline && it.name != runs.name;
    let candidates = Vec::from_iter((0..all.len()).filter(|it| is_candidate(&all[*it])));
    match candidates[..] {
        [only] => Some(only),
        _ => candidates
            .into_iter()
            .find(|it| all[*it].settings == runs.settings),
    }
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
        let all = Runs::sort(reports, |it| &it.label);
        let bases = Vec::from_iter(all.iter().map(|runs| base_of(runs, &all, baseline)));
        let mut rows = Vec::from_iter(
            (all.iter().zip(&bases)).map(|(runs, base)| Row::new(runs, base.map(|it| &all[it]))),
        );
        let mut remarks = vec![format!(
            "Figures are medians, spread is half the range, and ratios are to {baseline}."
        )];
        if rows.iter().any(|row| row.work.is_some()) {
            remarks.push(
                "Work is records produced and consumed per CPU-second of the broker.".to_owned(),
            );
        }
        for (index, base) in bases
            .into_iter()
            .enumerate()
            .filter_map(|(index, base)| Some((index, base?)))
        {
            rows[base].is_base = true;
            if rows[base].settings != rows[index].settings {
                let (own, base) = (&rows[index], &rows[base].case);
                remarks.push(format!(
                    "{} on {} is set against {base}, whose settings differ.",
                    own.case, own.label
                ));
            }
        }
        remarks.extend(remarks_on(reports.iter()));
        let failure = reports.iter().find_map(Report::failure);
        Ok(Self {
            baseline,
            rows,
            remarks,
            failure,
        })
    }

    /// The rows that a gate judges. It is an error if any run failed.
    fn candidates(&self) -> Result<impl Iterator<Item = &Row<'a>>, Error> {
        match &self.failure {
            Some(failure) => Err(Error(format!("a run failed: {failure}"))),
            None => Ok(self.rows.iter().filter(|row| !row.is_base)),
        }
    }

    /// Describes each row whose whole interval shows a loss of more than `threshold`, a share.
    /// It is an error if the runs could not have shown one.
    pub fn losses(&self, threshold: f64) -> Result<Vec<String>, Error> {
        let mut losses = Vec::new();
        for row in self.candidates()? {
            let (_, high) = required_interval(row, row.records_per_sec)?;
            if high < 1.0 - threshold {
                let (loss, baseline) = (percent(1.0 - high), self.baseline);
                losses.push(format!(
                    "{} on {} is at least {loss} slower than on {baseline}",
                    row.case, row.label
                ));
            }
        }
        Ok(losses)
    }

    /// As [`Self::losses`], for a rise in the broker's CPU time for a record.
    pub fn cost_rises(&self, threshold: f64) -> Result<Vec<String>, Error> {
        let mut rises = Vec::new();
        for row in self.candidates()? {
            let unknown = || {
                Error(format!(
                    "{} has no CPU time: give its runs --broker-pid",
                    row.case
                ))
            };
            let (_, high) = required_interval(row, Some(row.work.ok_or_else(unknown)?))?;
            if 1.0 / high > 1.0 + threshold {
                let (rise, baseline) = (percent(1.0 / high - 1.0), self.baseline);
                rises.push(format!(
                    "{} on {} takes at least {rise} more CPU time than on {baseline}",
                    row.case, row.label
                ));
            }
        }
        Ok(rises)
    }

    /// As [`Self::losses`], for a rise in latency.
    pub fn latency_rises(&self, threshold: f64) -> Result<Vec<String>, Error> {
        if self.candidates()?.all(|row| row.latencies.is_empty()) {
            return Err(Error(
                "only runs at a fixed rate measure latency, and there are none".to_owned(),
            ));
        }
        let mut rises = Vec::new();
        for row in self.candidates()? {
            for (LatencyRow { kind, ms }, name) in row
                .latencies
                .iter()
                .flat_map(|it| GATED_PERCENTILES.map(|name| (it, name)))
            {
                let (low, _) = required_interval(row, ms[name])?;
                if low > 1.0 + threshold {
                    let (rise, baseline) = (percent(low - 1.0), self.baseline);
                    rises.push(format!("the {kind} {name} of {} on {} is at least {rise} higher than on {baseline}", row.case, row.label));
                }
            }
        }
        Ok(rises)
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
            "95% interval",
            "CPU-s/GiB",
            "CPU-s/M records",
            "RSS MiB",
            "Generator busy",
        ];
        let mut table = Table::new(3, header);
        for row in &self.rows {
            table.push(
                row.names().into_iter().chain([
                    row.limits.join(", "),
                    row.runs.to_string(),
                    cell::median(row.records_per_sec),
                    cell::spread(row.records_per_sec),
                    cell::median(row.mib_per_sec),
                    cell::ratio(row.records_per_sec),
                    cell::interval(row.records_per_sec),
                    cell::median(row.work),
                    cell::ratio(row.work),
                    cell::interval(row.work),
                    cell::median(row.cpu_secs_per_gib),
                    cell::median(row.cpu_secs_per_million_records),
                    cell::median(row.peak_rss_mib),
                    row.generator_busy
                        .map(|it| percent(it.median))
                        .unwrap_or_default(),
                ]),
            );
        }
        table
    }

    fn latency(&self) -> Table {
        let ratios = ["p50 ratio", "95% interval", "p99 ratio", "95% interval"];
        let header = ["Workload", "Broker", "Latency, ms"]
            .into_iter()
            .chain(PERCENTILES)
            .chain(ratios);
        let mut table = Table::new(3, header);
        for row in &self.rows {
            for LatencyRow { kind, ms } in &row.latencies {
                let medians = PERCENTILES.map(|name| cell::median(ms[name]));
                let ratios =
                    GATED_PERCENTILES.map(|name| [cell::ratio(ms[name]), cell::interval(ms[name])]);
                let names = row.names().into_iter().chain([(*kind).to_owned()]);
                table.push(names.chain(medians).chain(ratios.concat()));
            }
        }
        table
    }

    fn charts(&self) -> Vec<String> {
        let chart = |heading, direction, pick: fn(&Row<'_>) -> Option<Figure>| {
            let bar = |row: &Row<'_>| {
                let (Figure { median, range, .. }, settings) =
                    (pick(row)?, in_words(&row.settings));
                let name = format!("{} {settings}", row.broker());
                Some(Bar {
                    group: row.workload.to_owned(),
                    name,
                    value: median,
                    range,
                })
            };
            let caption =
                format!("{direction} is better. The line spans the lowest run to the highest.");
            bar_chart(
                heading,
                &caption,
                &Vec::from_iter(self.rows.iter().filter_map(bar)),
            )
        };
        vec![
            chart("Records per second", "Longer", |row| row.records_per_sec),
            chart("Records per CPU-second", "Longer", |row| row.work),
            chart("Latency at p50, ms", "Shorter", |row| {
                row.latencies.last()?.ms["p50"]
            }),
            chart("Latency at p99, ms", "Shorter", |row| {
                row.latencies.last()?.ms["p99"]
            }),
        ]
    }

    pub fn render(&self, format: TableFormat) -> String {
        let tables = [self.throughput(), self.latency()];
        html::document(
            format,
            "Benchmark comparison",
            &tables,
            || self.charts(),
            &self.remarks,
        )
    }

    pub fn to_json(&self) -> String {
        to_json(self)
    }
}

fn required_interval(row: &Row<'_>, figure: Option<Figure>) -> Result<(f64, f64), Error> {
    figure.and_then(|it| it.interval).ok_or_else(|| {
        Error(format!(
            "{} needs the same number of runs, two or more, under the baseline and another label",
            row.case
        ))
    })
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
    fn a_rise_in_latency_fails_where_the_rate_is_unchanged() {
        let rises = |new_us: [u64; 3]| {
            let mut all = reports(&[100.0; 3], &[100.0; 3]);
            for (run, p99) in all.iter_mut().zip([[9000, 9400, 8800], new_us].concat()) {
                let times = &mut run.end_to_end_latency_us;
                (run.fixed_rate, times.count, times.p50, times.p99) = (true, 1, 500, p99);
            }
            assert_eq!(losses(&all).unwrap(), 0);
            Comparison::new(&all, None)
                .unwrap()
                .latency_rises(0.5)
                .unwrap()
        };
        assert!(
            rises([202_000, 180_000, 230_000])[0].starts_with("the end to end p99 of bulk on new")
        );
        assert!(rises([9100, 30_000, 8000]).is_empty());
        let at_peak = reports(&[100.0; 2], &[100.0; 2]);
        assert!(
            Comparison::new(&at_peak, None)
                .unwrap()
                .latency_rises(0.5)
                .is_err()
        );
    }

    #[test]
    fn a_rise_in_cpu_time_fails_where_the_rate_is_unchanged() {
        let mut all = reports(&[100.0; 3], &[100.0; 3]);
        assert!(
            Comparison::new(&all, None)
                .unwrap()
                .cost_rises(0.04)
                .is_err()
        );
        for (run, cpu_secs) in all.iter_mut().zip([1.0, 2.0, 1.5, 1.1, 2.21, 1.64]) {
            (
                run.measured_secs,
                run.broker.get_or_insert_default().cpu_secs,
            ) = (1.0, cpu_secs);
        }
        let rises = |threshold| {
            Comparison::new(&all, None)
                .unwrap()
                .cost_rises(threshold)
                .unwrap()
                .len()
        };
        assert_eq!((rises(0.04), rises(0.1)), (1, 0));
    }

    #[test]
    fn rows_are_split_by_the_settings_that_differ_and_paired_by_them() {
        let mut all = reports(&[10.0, 20.0], &[30.0, 20.0]);
        for (index, run) in all.iter_mut().enumerate() {
            run.settings =
                serde_json::json!({"rate": index % 2, "acks": "all", "max_bytes": index});
        }
        all[0].settings["newer"] = 1.into();
        let comparison = Comparison::new(&all, None).unwrap();
        let rows = comparison.rows.iter();
        let rows = rows.map(|it| {
            format!(
                "{} {} {}",
                it.case,
                it.label,
                cell::ratio(it.records_per_sec)
            )
        });
        assert_eq!(
            Vec::from_iter(rows),
            [
                "bulk (rate=0) base ",
                "bulk (rate=0) new 3.00",
                "bulk (rate=1) base ",
                "bulk (rate=1) new 1.00"
            ]
        );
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
