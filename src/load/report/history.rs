//! A folder of results, charted by commit.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::chart::{Line, LineChart, XAxis, text_bar};
use super::runs::{Figure, Runs, cell, remarks_on};
use super::{Report, html, read_results, to_json};
use crate::load::{Error, cannot};
use crate::table::{Table, TableFormat};

/// The runs of one workload at one commit. Ratios are to the commit before.
#[derive(Serialize)]
struct Entry {
    /// With the settings that differ.
    workload: String,
    commit: String,
    first_run_at: String,
    runs: usize,
    records_per_sec: Option<Figure>,
    work: Option<Figure>,
    p99_ms: Option<Figure>,
}

#[derive(Serialize)]
pub struct History {
    /// By workload, and then by the time of each commit's first run.
    entries: Vec<Entry>,
    remarks: Vec<String>,
}

/// Links to folders are not followed, so the walk ends.
fn json_files(dir: &Path, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in std::fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            json_files(&entry.path(), found)?;
        } else if entry
            .path()
            .extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("json"))
        {
            found.push(entry.path());
        }
    }
    Ok(())
}

impl History {
    /// Reads every result in `dir` and below. A result without a commit goes by its label.
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let (mut files, mut reports, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
        json_files(dir, &mut files).map_err(cannot(format!("read {}", dir.display())))?;
        files.sort();
        for file in files {
            match read_results(&file) {
                Ok(runs) => reports.extend(runs.into_iter().map(|it| Report {
                    timeline: Vec::new(),
                    ..it
                })),
                Err(error) => skipped.push(format!("Left out: {error}.")),
            }
        }
        if reports.is_empty() {
            let cause = skipped.first().map_or("", String::as_str);
            return Err(Error(format!(
                "{} has no result of `hayase bench --json`. {cause}",
                dir.display()
            )));
        }
        reports.sort_by(|a, b| a.started_at.cmp(&b.started_at));
        let all = Runs::sort(&reports, |it| it.commit.as_ref().unwrap_or(&it.label));
        let entry = |(index, runs): (usize, &Runs<'_>)| {
            let before = all[..index].last().filter(|it| it.case() == runs.case());
            // Runs at different times are no pairs.
            let figure = |value: fn(&Report) -> Option<f64>| {
                runs.figure(before, value).map(|it| Figure {
                    interval: None,
                    ..it
                })
            };
            Entry {
                workload: runs.case(),
                commit: runs.name.to_owned(),
                first_run_at: runs.reports[0].started_at.clone(),
                runs: runs.reports.len(),
                records_per_sec: figure(|it| Some(it.rate())),
                work: figure(Report::work),
                p99_ms: figure(|it| it.worst_latency_ms("p99")),
            }
        };
        let method =
            "Figures are medians, spread is half the range, and ratios are to the row above.";
        Ok(Self {
            entries: all.iter().enumerate().map(entry).collect(),
            remarks: [vec![method.to_owned()], skipped, remarks_on(reports.iter())].concat(),
        })
    }

    fn by_workload(&self) -> impl Iterator<Item = &[Entry]> {
        self.entries.chunk_by(|a, b| a.workload == b.workload)
    }

    fn table(&self, has_bars: bool) -> Table {
        let header = [
            "Workload",
            "Commit",
            "First run",
            "Runs",
            "Records/s",
            "Spread",
            "Ratio",
            "Work",
            "Ratio",
            "p99, ms",
            "Ratio",
        ];
        let mut table = Table::new(3, header.into_iter().chain(has_bars.then_some("Rate")));
        for entries in self.by_workload() {
            let rate = |entry: &Entry| entry.records_per_sec.map_or(0.0, |it| it.median);
            let highest = entries.iter().map(rate).fold(0.0, f64::max);
            for entry in entries {
                let cells = [
                    entry.workload.clone(),
                    entry.commit.clone(),
                    entry.first_run_at.clone(),
                    entry.runs.to_string(),
                    cell::median(entry.records_per_sec),
                    cell::spread(entry.records_per_sec),
                    cell::ratio(entry.records_per_sec),
                    cell::median(entry.work),
                    cell::ratio(entry.work),
                    cell::median(entry.p99_ms),
                    cell::ratio(entry.p99_ms),
                ];
                table.push(
                    cells
                        .into_iter()
                        .chain(has_bars.then(|| text_bar(rate(entry), highest))),
                );
            }
        }
        table
    }

    fn charts(&self) -> Vec<String> {
        let mut charts = Vec::new();
        for entries in self.by_workload() {
            let chart = |y_title, pick: fn(&Entry) -> Option<Figure>| {
                let line = |name: &str, part: fn(Figure) -> f64| {
                    let point = |(index, entry)| Some((index as f64, part(pick(entry)?)));
                    Line {
                        name: name.to_owned(),
                        points: entries.iter().enumerate().filter_map(point).collect(),
                    }
                };
                LineChart {
                    heading: &entries[0].workload,
                    lines: vec![
                        line("median", |it| it.median),
                        line("lowest", |it| it.range.0),
                        line("highest", |it| it.range.1),
                    ],
                    x_title: "commit",
                    x_axis: XAxis::Names(
                        entries
                            .iter()
                            .map(|it| it.commit.chars().take(7).collect())
                            .collect(),
                    ),
                    y_title,
                    ..LineChart::default()
                }
                .render()
            };
            charts.push(match entries[0].p99_ms {
                Some(_) => chart("p99, milliseconds", |it| it.p99_ms),
                None => chart("records per second", |it| it.records_per_sec),
            });
            charts.push(chart("records per CPU-second", |it| it.work));
        }
        charts
    }

    pub fn render(&self, format: TableFormat) -> String {
        let table = self.table(format != TableFormat::Html);
        html::document(
            format,
            "Benchmark history",
            &[table],
            || self.charts(),
            &self.remarks,
        )
    }

    pub fn to_json(&self) -> String {
        to_json(self)
    }
}
