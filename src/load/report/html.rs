//! A report as one HTML file, with its charts inline and no scripts.

use super::chart::{Line, LineChart, XAxis};
use super::{IntervalLatency, Report, TimelinePoint};
use crate::table::{Table, TableFormat};

pub(super) fn page(title: &str, body: &str) -> String {
    let (title, style) = (TableFormat::Html.escape(title), include_str!("page.css"));
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
}

fn side_by_side(charts: impl IntoIterator<Item = String>) -> String {
    format!(
        "<div class=\"charts\">\n{}</div>\n",
        String::from_iter(charts)
    )
}

pub(super) fn failure(text: &str) -> String {
    format!(
        "<p class=\"failure\">{}</p>\n",
        TableFormat::Html.escape(text)
    )
}

/// Tables and remarks in any format. Only a page has the title and the charts.
pub(super) fn document(
    format: TableFormat,
    title: &str,
    tables: &[Table],
    charts: impl FnOnce() -> Vec<String>,
    remarks: &[String],
) -> String {
    let tables = tables.iter().filter(|table| !table.is_empty());
    let mut parts = Vec::from_iter(tables.map(|table| table.render(format)));
    let remarks = remarks
        .iter()
        .map(|remark| format.paragraph(remark))
        .collect();
    match format {
        TableFormat::Html => page(
            title,
            &[side_by_side(charts()), parts.concat(), remarks].concat(),
        ),
        _ => {
            parts.push(remarks);
            parts.join("\n")
        }
    }
}

impl Report {
    pub fn to_html(&self) -> String {
        let mut body = TableFormat::Html.paragraph(&format!(
            "hayase bench {}, {}",
            self.version, self.started_at
        ));
        body.extend(self.verdict().map(|it| failure(&it)));
        body.extend(
            self.tables()
                .iter()
                .map(|table| table.render(TableFormat::Html)),
        );
        body += &side_by_side([
            self.throughput_chart(),
            self.percentile_chart(),
            self.latency_chart("Produce latency over time", |it| it.produce_latency_us),
            self.latency_chart("End-to-end latency over time", |it| {
                it.end_to_end_latency_us
            }),
        ]);
        let mut settings = Table::new(2, []);
        for (key, value) in self.flat_settings() {
            settings.push([key, value]);
        }
        body += &format!("<h2>Settings</h2>\n{}", settings.render(TableFormat::Html));
        page(&self.title(), &body)
    }

    fn over_time(&self) -> LineChart<'static> {
        LineChart {
            x_title: "seconds",
            band: Some((
                self.measured_from_secs,
                self.measured_from_secs + self.measured_secs,
            )),
            ..LineChart::default()
        }
    }

    fn throughput_chart(&self) -> String {
        // The last point ends the run, and may follow the one before at once.
        let points = self.timeline.split_last().map_or(&[][..], |it| it.1);
        let steps = points
            .windows(2)
            .map(|pair| (pair[1].secs, pair[1].rates_since(pair[0])));
        let (written, read) = steps
            .map(|(secs, (written, read))| ((secs, written), (secs, read)))
            .unzip();
        let line = |(name, points): (&str, _)| Line {
            name: name.to_owned(),
            points,
        };
        LineChart {
            heading: "Throughput over time",
            caption: "The tinted part was measured.",
            lines: [("written", written), ("read", read)].map(line).into(),
            y_title: "records per second",
            ..self.over_time()
        }
        .render()
    }

    fn latency_chart(
        &self,
        heading: &str,
        kind: fn(&TimelinePoint) -> Option<IntervalLatency>,
    ) -> String {
        let line = |name: &str, pick: fn(IntervalLatency) -> u64| Line {
            name: name.to_owned(),
            points: (self.timeline.iter())
                .filter_map(|point| Some((point.secs, pick(kind(point)?) as f64 / 1e3)))
                .collect(),
        };
        LineChart {
            heading,
            caption: "Of the records that arrived in each interval, so a pause shows as a peak at its end.",
            lines: vec![line("p50", |it| it.p50), line("p99", |it| it.p99), line("max", |it| it.max)],
            y_title: "milliseconds",
            spans_decades: true,
            ..self.over_time()
        }
        .render()
    }

    fn percentile_chart(&self) -> String {
        let in_ms = |(nines, us): &(f64, u64)| (*nines, *us as f64 / 1e3);
        let lines = self.latencies().map(|(name, times)| Line {
            name: name.to_owned(),
            points: times.curve.iter().map(in_ms).collect(),
        });
        LineChart {
            heading: "Latency by percentile",
            caption: match self.fixed_rate {
                true => "From when each record was due.",
                false => "This run kept its queues full to find the peak. Give a fixed rate to measure latency.",
            },
            lines: lines.collect(),
            x_title: "percentile",
            x_axis: XAxis::Nines,
            y_title: "milliseconds",
            ..LineChart::default()
        }
        .render()
    }
}
