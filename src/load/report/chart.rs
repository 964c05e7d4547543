//! Charts for HTML pages. They are narrow enough to be read on a phone, and stand side by side on
//! a wider screen.

use plotters::prelude::*;

use super::amount;
use crate::table::TableFormat;

/// These stay distinct with colour blindness. Further lines repeat them, dashed.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];
const FONT: (&str, u32) = ("sans-serif", 21);
/// A line of more points than this gets no markers.
const MAX_MARKERS: usize = 30;
const MAX_X_LABELS: usize = 5;
const MAX_LABEL_CHARS: usize = 10;

pub(super) struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

#[derive(Default)]
pub(super) enum XAxis {
    #[default]
    Number,
    /// 2 stands for 99%.
    Nines,
    /// A point's x is its index here.
    Names(Vec<String>),
}

#[derive(Default)]
pub(super) struct LineChart<'a> {
    pub heading: &'a str,
    pub caption: &'a str,
    pub lines: Vec<Line>,
    pub x_title: &'a str,
    pub x_axis: XAxis,
    pub y_title: &'a str,
    /// Whether the y axis is logarithmic.
    pub spans_decades: bool,
    /// A stretch of the x axis to tint.
    pub band: Option<(f64, f64)>,
}

/// A number as an axis shows it, such as `0.5`, `20k` or `1.5M`.
fn brief(value: f64) -> String {
    let (scale, suffix) = match value {
        1e6.. => (1e6, "M"),
        1e4.. => (1e3, "k"),
        _ => (1.0, ""),
    };
    format!("{}{suffix}", (value / scale * 1e4).round() / 1e4)
}

fn figure(heading: &str, content: &str, caption: &str) -> String {
    let (heading, caption) = (
        TableFormat::Html.escape(heading),
        TableFormat::Html.escape(caption),
    );
    format!(
        "<figure>\n<h2>{heading}</h2>\n{content}<figcaption>{caption}</figcaption>\n</figure>\n"
    )
}

impl LineChart<'_> {
    fn x_label(&self, x: f64) -> String {
        match &self.x_axis {
            XAxis::Number => brief(x),
            XAxis::Nines => format!(
                "{:.1$}%",
                100.0 - 100.0 * 10f64.powf(-x),
                (x as usize).saturating_sub(2)
            ),
            XAxis::Names(names) => {
                let name = names
                    .get(x as usize)
                    .filter(|_| x >= 0.0 && x.fract() == 0.0);
                let name = crate::escape::escaped(name.map_or("", String::as_str));
                console::truncate_str(&name, MAX_LABEL_CHARS, "…").into_owned()
            }
        }
    }

    fn draw(&self, svg: &mut String) -> Result<(), Box<dyn std::error::Error>> {
        let height = |y: f64| {
            if self.spans_decades {
                y.max(1e-3).log10()
            } else {
                y
            }
        };
        let points = || self.lines.iter().flat_map(|line| &line.points);
        let right = points().fold(0.01f64, |right, point| right.max(point.0));
        let heights = || points().map(|point| height(point.1));
        let (lowest, highest) = (
            heights().fold(f64::MAX, f64::min),
            heights().fold(f64::MIN, f64::max),
        );
        let (bottom, top) = match self.spans_decades {
            true => (lowest.floor(), highest.floor() + 1.0),
            false => (0.0, highest.max(0.01) * 1.1),
        };
        let (across, x_labels) = match &self.x_axis {
            XAxis::Names(names) => (
                -0.25..names.len() as f64 - 0.75,
                MAX_X_LABELS.min(names.len() + 1),
            ),
            XAxis::Nines => (0.0..right, 6),
            XAxis::Number => (0.0..right * 1.02, 6),
        };
        let area = SVGBackend::with_string(svg, (560, 340)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .margin_right(36)
            .x_label_area_size(52)
            .y_label_area_size(76)
            .build_cartesian_2d(across, bottom..top)?;
        let tint = |(from, to): (f64, f64)| {
            Rectangle::new(
                [(from, bottom), (to.min(right), top)],
                COLOURS[0].mix(0.07).filled(),
            )
        };
        chart.draw_series(self.band.map(tint))?;
        let y_label = |y: &f64| match self.spans_decades {
            true if y.fract() == 0.0 => brief(10f64.powf(*y)),
            true => String::new(),
            false => brief(*y),
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(FONT)
            .x_desc(crate::escape::escaped(self.x_title))
            .x_labels(x_labels)
            .x_label_formatter(&|x| self.x_label(*x))
            .y_desc(self.y_title)
            .y_labels(if self.spans_decades {
                (top - bottom) as usize + 1
            } else {
                6
            })
            .y_label_formatter(&y_label)
            .draw()?;
        for (index, line) in self.lines.iter().enumerate() {
            let colour = COLOURS[index % COLOURS.len()];
            let points = Vec::from_iter(line.points.iter().map(|(x, y)| (*x, height(*y))));
            if points.len() <= MAX_MARKERS {
                chart.draw_series(points.iter().map(|at| Circle::new(*at, 4, colour.filled())))?;
            }
            // The first line is wider, because the second often lies on top of it.
            let stroke = colour.stroke_width(if index == 0 { 4 } else { 2 });
            match index < COLOURS.len() {
                true => chart.draw_series(LineSeries::new(points, stroke))?,
                false => chart.draw_series(DashedLineSeries::new(points, 6, 4, stroke))?,
            };
        }
        Ok(area.present()?)
    }

    /// Nothing, if it has no points.
    pub fn render(mut self) -> String {
        self.lines.retain(|line| !line.points.is_empty());
        let mut svg = String::new();
        if self.lines.is_empty() {
            return svg;
        }
        if let Err(error) = self.draw(&mut svg) {
            return TableFormat::Html
                .paragraph(&format!("{} could not be drawn: {error}", self.heading));
        }
        let key = |(index, line): (usize, &Line)| {
            let RGBColor(red, green, blue) = COLOURS[index % COLOURS.len()];
            let style = if index < COLOURS.len() {
                "solid"
            } else {
                "dashed"
            };
            let name = TableFormat::Html.escape(&line.name);
            format!(
                "<li><i style=\"border-top: 3px {style} rgb({red} {green} {blue})\"></i>{name}</li>"
            )
        };
        let legend = String::from_iter(self.lines.iter().enumerate().map(key));
        figure(
            self.heading,
            &format!("{svg}<ul class=\"legend\">{legend}</ul>\n"),
            self.caption,
        )
    }
}

pub(super) struct Bar {
    /// The bars of one group share a scale.
    pub group: String,
    pub name: String,
    pub value: f64,
    /// The lowest and the highest run.
    pub range: (f64, f64),
}

/// Nothing, if there are no bars.
pub(super) fn bar_chart(heading: &str, caption: &str, bars: &[Bar]) -> String {
    let (mut rows, escape) = (String::new(), |text| TableFormat::Html.escape(text));
    for group in bars.chunk_by(|a, b| a.group == b.group) {
        let longest = group
            .iter()
            .fold(f64::MIN_POSITIVE, |most, bar| most.max(bar.range.1));
        rows += &format!("<h3>{}</h3>\n", escape(&group[0].group));
        for Bar {
            name,
            value,
            range: (low, high),
            ..
        } in group
        {
            let [width, left, span] = [*value, *low, high - low].map(|it| 100.0 * it / longest);
            rows += &format!(
                "<span>{}</span><span class=\"track\"><b style=\"width: {width:.1}%\"></b>\
                 <i style=\"left: {left:.1}%; width: {span:.1}%\"></i></span><span class=\"number\">{}</span>\n",
                escape(name),
                amount(*value)
            );
        }
    }
    match bars.is_empty() {
        true => rows,
        false => figure(
            heading,
            &format!("<div class=\"bars\">\n{rows}</div>\n"),
            caption,
        ),
    }
}

/// A bar for a cell of a table, of `value` out of `most`.
pub(super) fn text_bar(value: f64, most: f64) -> String {
    const WIDTH: usize = 16;
    let filled = ((value / most * WIDTH as f64).round() as usize).min(WIDTH);
    "█".repeat(filled) + &"·".repeat(WIDTH - filled)
}
