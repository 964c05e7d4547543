//! A report as one HTML file, with its charts inline and no scripts.

use plotters::prelude::*;

use super::{Report, amount};
use crate::table::{Table, TableFormat};

const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];

type Series = (&'static str, Vec<(f64, f64)>);

pub(super) fn page(title: &str, body: &str) -> String {
    let (title, style) = (TableFormat::Html.escape(title), include_str!("page.css"));
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
}

struct Chart<'a> {
    series: Vec<Series>,
    x_title: &'a str,
    x_label: fn(&f64) -> String,
    x_labels: usize,
    y_title: &'a str,
    /// A stretch of the x axis to tint.
    band: Option<(f64, f64)>,
}

impl Chart<'_> {
    fn draw(&self, svg: &mut String) -> Result<(), Box<dyn std::error::Error>> {
        let points = self.series.iter().flat_map(|(_, points)| points);
        let (right, top) = points.fold((0.01f64, 0.01f64), |(right, top), (x, y)| {
            (right.max(*x), top.max(*y * 1.25))
        });
        let area = SVGBackend::with_string(svg, (960, 340)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .margin_right(40)
            .x_label_area_size(45)
            .y_label_area_size(100)
            .build_cartesian_2d(0.0..right, 0.0..top)?;
        let tint = |(from, to): (f64, f64)| {
            Rectangle::new(
                [(from, 0.0), (to.min(right), top)],
                COLOURS[0].mix(0.07).filled(),
            )
        };
        chart.draw_series(self.band.map(tint))?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 16))
            .x_desc(self.x_title)
            .x_labels(self.x_labels)
            .x_label_formatter(&self.x_label)
            .y_desc(self.y_title)
            .y_labels(6)
            .y_label_formatter(&|value| amount(*value))
            .draw()?;
        // The first line is wider, because the second often lies on top of it.
        let strokes = [COLOURS[0].stroke_width(4), COLOURS[1].stroke_width(2)];
        for ((name, points), stroke) in self.series.iter().zip(strokes) {
            chart
                .draw_series(LineSeries::new(points.iter().copied(), stroke))?
                .label(*name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 16))
            .draw()?;
        Ok(area.present()?)
    }

    fn section(&self, heading: &str, caption: &str) -> String {
        let mut svg = String::new();
        match self.draw(&mut svg) {
            _ if self.series.iter().all(|(_, points)| points.is_empty()) => String::new(),
            Ok(()) => format!("<h2>{heading}</h2>\n<p>{caption}</p>\n{svg}"),
            Err(error) => {
                TableFormat::Html.paragraph(&format!("{heading} could not be drawn: {error}"))
            }
        }
    }
}

impl Report {
    pub fn to_html(&self) -> String {
        let mut body = TableFormat::Html.paragraph(&format!(
            "hayase bench {}, {}",
            self.version, self.started_at
        ));
        if let Some(failure) = self.failure() {
            body += &format!(
                "<p class=\"failure\">{}</p>\n",
                TableFormat::Html.escape(&failure)
            );
        }
        body.extend(
            self.tables()
                .iter()
                .map(|table| table.render(TableFormat::Html)),
        );
        body += &self
            .throughput_chart()
            .section("Throughput over time", "The tinted part was measured.");
        let caption = match self.fixed_rate {
            true => "From when each record was due.",
            false => {
                "This run kept its queues full to find the peak. Give a fixed rate to measure latency."
            }
        };
        body += &self
            .latency_chart()
            .section("Latency by percentile", caption);
        let mut settings = Table::new(2, []);
        for (key, value) in self.settings.as_object().into_iter().flatten() {
            if !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty()) {
                settings.push([
                    key.replace('_', "-"),
                    value
                        .as_str()
                        .map_or_else(|| value.to_string(), str::to_owned),
                ]);
            }
        }
        body += &format!("<h2>Settings</h2>\n{}", settings.render(TableFormat::Html));
        page(&self.title(), &body)
    }

    fn throughput_chart(&self) -> Chart<'static> {
        let steps = self
            .timeline
            .windows(2)
            .map(|pair| (pair[1].secs, pair[1].rates_since(pair[0])));
        let (written, read) = steps
            .map(|(secs, (written, read))| ((secs, written), (secs, read)))
            .unzip();
        Chart {
            series: vec![("written", written), ("read", read)],
            x_title: "seconds",
            x_label: |secs| format!("{}", (secs * 100.0).round() / 100.0),
            x_labels: 12,
            y_title: "records per second",
            band: Some((
                self.measured_from_secs,
                self.measured_from_secs + self.measured_secs,
            )),
        }
    }

    fn latency_chart(&self) -> Chart<'static> {
        let in_ms = |curve: &[(f64, u64)]| {
            curve
                .iter()
                .map(|(nines, us)| (*nines, *us as f64 / 1e3))
                .collect()
        };
        Chart {
            series: self
                .latencies()
                .map(|(name, times)| (name, in_ms(&times.curve)))
                .collect(),
            x_title: "percentile",
            x_label: |nines| {
                format!(
                    "{:.1$}%",
                    100.0 - 100.0 * 10f64.powf(-nines),
                    (*nines as usize).saturating_sub(2)
                )
            },
            x_labels: 6,
            y_title: "milliseconds",
            band: None,
        }
    }
}
