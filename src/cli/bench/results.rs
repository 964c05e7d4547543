//! `hayase bench compare` and `hayase bench history`, which read the results of earlier runs.

use std::path::PathBuf;

use super::super::Failure;
use super::super::output::escaped_json;
use super::output::{one_line, print};
use crate::load::{Comparison, History, read_results};
use crate::table::TableFormat;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Markdown,
    Html,
    Json,
}

impl Format {
    fn of_table(self) -> Option<TableFormat> {
        match self {
            Self::Text => Some(TableFormat::Text),
            Self::Markdown => Some(TableFormat::Markdown),
            Self::Html => Some(TableFormat::Html),
            Self::Json => None,
        }
    }
}

#[derive(clap::Args)]
pub(super) struct CompareArgs {
    /// Files from --json. Those of one workload, label and settings are repeats, paired in this order
    #[arg(required = true, value_name = "FILE")]
    results: Vec<PathBuf>,
    /// The label that ratios are to [default: that of the first file]
    #[arg(long, value_name = "LABEL")]
    baseline: Option<String>,
    /// The form of the output
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Fail if a whole 95% interval shows a loss of more than this
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..100))]
    fail_on_loss: Option<u8>,
    /// Fail if a whole 95% interval shows that the broker's CPU time for a record has risen by more than this
    #[arg(long, value_name = "PERCENT")]
    fail_on_cost: Option<u32>,
    /// Fail if a whole 95% interval shows that p50 or p99 has risen by more than this
    #[arg(long, value_name = "PERCENT")]
    fail_on_latency: Option<u32>,
}

#[derive(clap::Args)]
pub(super) struct HistoryArgs {
    /// Every file from --json in it, and in the folders below, is read
    #[arg(value_name = "DIR")]
    dir: PathBuf,
    /// The form of the output
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

/// JSON that a terminal can show.
fn safe(json: &str) -> String {
    json.lines()
        .map(|line| escaped_json(line.to_owned()) + "\n")
        .collect()
}

pub(super) fn compare(args: &CompareArgs) -> Result<(), Failure> {
    let mut reports = Vec::new();
    for path in &args.results {
        reports.extend(read_results(path).map_err(one_line)?);
    }
    let comparison = Comparison::new(&reports, args.baseline.as_deref()).map_err(one_line)?;
    print(
        &(args.format.of_table())
            .map_or_else(|| safe(&comparison.to_json()), |it| comparison.render(it)),
    )?;
    let mut findings = Vec::new();
    if let Some(percent) = args.fail_on_loss {
        findings.extend(
            comparison
                .losses(f64::from(percent) / 100.0)
                .map_err(one_line)?,
        );
    }
    if let Some(percent) = args.fail_on_cost {
        findings.extend(
            comparison
                .cost_rises(f64::from(percent) / 100.0)
                .map_err(one_line)?,
        );
    }
    if let Some(percent) = args.fail_on_latency {
        findings.extend(
            comparison
                .latency_rises(f64::from(percent) / 100.0)
                .map_err(one_line)?,
        );
    }
    match findings.is_empty() {
        true => Ok(()),
        false => Err(one_line(findings.join("; "))),
    }
}

pub(super) fn history(args: &HistoryArgs) -> Result<(), Failure> {
    let history = History::read(&args.dir).map_err(one_line)?;
    print(
        &(args.format.of_table()).map_or_else(|| safe(&history.to_json()), |it| history.render(it)),
    )
}
