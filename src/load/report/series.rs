//! The runs of a sweep or of a search for the highest rate: a row for each, and charts over one setting.

use serde::Serialize;

use super::chart::{Line, LineChart, XAxis, text_bar};
use super::runs::{Settings, distinct, grouped, in_words};
use super::{Report, amount, html, percent, to_json};
use crate::table::{Table, TableFormat};

/// The outcome of one search.
#[derive(Serialize)]
pub struct HighestRate {
    /// The swept values, if any.
    pub case: String,
    pub records_per_sec: Option<u64>,
    /// How long the confirming run measured, which a limit on bytes can shorten.
    pub confirmed_secs: f64,
}

#[derive(Serialize)]
pub struct Series {
    /// The settings that vary. The last is the charts' x axis.
    pub keys: Vec<String>,
    pub highest_rates: Vec<HighestRate>,
    pub runs: Vec<Report>,
    /// The percentiles that the charts show.
    #[serde(skip)]
    pub percentiles: Vec<&'static str>,
}

impl HighestRate {
    pub fn in_words(&self) -> String {
        let case = if self.case.is_empty() {
            String::new()
        } else {
            format!(" with {}", self.case)
        };
        match self.records_per_sec {
            Some(rate) => format!(
                "The highest rate within the bounds{case} is {} records/s, confirmed over {:.1} s.",
                amount(rate as f64),
                self.confirmed_secs
            ),
            None => format!("No rate stayed within the bounds{case}."),
        }
    }
}

impl Series {
    /// The run's values of [`Self::keys`].
    fn values(&self, run: &Report) -> Vec<String> {
        let settings = run.flat_settings();
        // Only the first part of a key may have been typed with underscores.
        let value = |key: &String| settings.get(key).or(settings.get(&key.replace('_', "-")));
        self.keys
            .iter()
            .map(|key| match key == "rate" && !run.fixed_rate {
                true => "peak".to_owned(),
                false => value(key).cloned().unwrap_or_default(),
            })
            .collect()
    }

    fn table(&self, format: TableFormat) -> Table {
        let percentiles = distinct(
            ["p50", "p99"]
                .iter()
                .chain(&self.percentiles)
                .chain(&["max"])
                .copied(),
        );
        let has_latency = self.runs.iter().any(|run| run.fixed_rate);
        let percentiles = if has_latency { &percentiles[..] } else { &[] };
        let titles = Vec::from_iter(percentiles.iter().map(|name| format!("{name}, ms")));
        // The bar shows latency if every run has one, and otherwise the rate.
        let charts_latency = self
            .runs
            .iter()
            .all(|run| run.fixed_rate || !self.highest_rates.is_empty());
        let (bar_title, bar_value) = (
            if charts_latency {
                self.percentiles[0]
            } else {
                "Rate"
            },
            |run: &Report| match charts_latency {
                true => run.worst_latency_ms(self.percentiles[0]).unwrap_or(0.0),
                false => run.rate(),
            },
        );
        let longest = self.runs.iter().map(bar_value).fold(0.0, f64::max);
        let has_bars = format != TableFormat::Html;
        let header = (self.keys.iter().map(String::as_str))
            .chain(["Result", "Limit", "Seconds", "Records/s", "MiB/s"])
            .chain(titles.iter().map(String::as_str))
            .chain(["Broker busy", "Generator busy"])
            .chain(has_bars.then_some(bar_title));
        let mut table = Table::new(self.keys.len() + 2, header);
        for run in &self.runs {
            let result = match (run.failure(), run.missed_rate, run.breaches.is_empty()) {
                (Some(_), ..) => "failed",
                (_, Some(_), _) => "missed its rate",
                (.., false) => "out of bounds",
                _ => "ok",
            };
            let latency = |name: &&str| run.worst_latency_ms(name).map(amount).unwrap_or_default();
            let broker_busy = run.broker.as_ref().map(|it| percent(it.busy));
            table.push(
                (self.values(run).into_iter())
                    .chain([result.to_owned(), run.limit.name().to_owned()])
                    .chain([
                        format!("{:.1}", run.measured_secs),
                        amount(run.rate()),
                        amount(run.mib_rate()),
                    ])
                    .chain(percentiles.iter().map(latency))
                    .chain([broker_busy.unwrap_or_default(), percent(run.generator.busy)])
                    .chain(has_bars.then(|| text_bar(bar_value(run), longest))),
            );
        }
        table
    }

    fn charts(&self) -> Vec<String> {
        let Some((x_key, other_keys)) = self.keys.split_last() else {
            return Vec::new();
        };
        let runs = self.runs.iter().filter(|run| run.failure().is_none());
        let runs = Vec::from_iter(runs.map(|run| (self.values(run), run)));
        let names = distinct(
            runs.iter()
                .map(|(values, _)| values[other_keys.len()].clone()),
        );
        let is_by_rate = x_key == "rate";
        let x_of = |name: &String| match is_by_rate {
            true => name.parse().ok(),
            false => names.iter().position(|it| it == name).map(|it| it as f64),
        };
        let cases = grouped(runs.iter().map(|(values, run)| {
            let case = Settings::from_iter(other_keys.iter().cloned().zip(values.clone()));
            (in_words(&case), (x_of(&values[other_keys.len()]), *run))
        }));
        let lines = |name: &str, value: &dyn Fn(&Report) -> Option<f64>| {
            Vec::from_iter(cases.iter().map(|(case, runs)| {
                let mut points = Vec::from_iter(
                    runs.iter()
                        .filter_map(|(x, run)| Some(((*x)?, value(run)?))),
                );
                points.sort_by(|a, b| a.0.total_cmp(&b.0));
                Line {
                    name: format!("{name} {case}"),
                    points,
                }
            }))
        };
        let chart = || LineChart {
            x_title: if is_by_rate {
                "offered records per second"
            } else {
                x_key
            },
            x_axis: if is_by_rate {
                XAxis::Number
            } else {
                XAxis::Names(names.clone())
            },
            ..LineChart::default()
        };
        let percentiles = distinct(self.percentiles.iter().chain(&["p50"]).copied());
        let latencies = percentiles
            .into_iter()
            .flat_map(|name| lines(name, &|run| run.worst_latency_ms(name)));
        let latency = LineChart {
            heading: "Latency",
            caption: "The higher of the produce and the end-to-end latency.",
            lines: latencies.collect(),
            y_title: "milliseconds",
            spans_decades: true,
            ..chart()
        };
        let throughput = LineChart {
            heading: "Throughput",
            lines: lines("achieved", &|run| Some(run.rate())),
            y_title: "records per second",
            ..chart()
        };
        let found = self
            .highest_rates
            .iter()
            .map(|it| TableFormat::Html.paragraph(&it.in_words()));
        found
            .chain([latency.render(), throughput.render()])
            .collect()
    }

    pub fn render(&self, format: TableFormat) -> String {
        // A page has these above its charts.
        let found = self
            .highest_rates
            .iter()
            .filter(|_| format != TableFormat::Html);
        let mut remarks = Vec::from_iter(found.map(HighestRate::in_words));
        for run in &self.runs {
            let case = || in_words(&self.keys.iter().cloned().zip(self.values(run)).collect());
            remarks.extend(
                run.failure()
                    .map(|why| format!("The run with {} failed: {why}.", case())),
            );
        }
        if self.runs.iter().any(|run| run.fixed_rate) {
            remarks.push("Latency is the higher of produce and end-to-end.".to_owned());
        }
        remarks.extend(
            self.runs
                .iter()
                .flat_map(|run| &run.notes)
                .map(|note| format!("Note: {note}.")),
        );
        remarks.extend(
            self.runs
                .first()
                .map(|run| format!("Hardware: {}.", run.hardware)),
        );
        let title = self.runs.first().map(Report::title).unwrap_or_default();
        html::document(
            format,
            &title,
            &[self.table(format)],
            || self.charts(),
            &distinct(remarks),
        )
    }

    pub fn to_json(&self) -> String {
        to_json(self)
    }
}
