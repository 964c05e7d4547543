//! `hayase migrate`: takes over a stopped Kafka node in place, or hands one back.

use std::fmt::Write as _;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use super::Failure;
use super::logging::{self, LogFormat, LogLevel};
use super::output::counted;
use crate::config::{self, Sources};
use crate::escape::escaped_except;
use crate::migrate::{self, Direction, Outcome, Report};

/// Take over a stopped Apache Kafka's data in place, or hand it back
#[derive(clap::Args)]
#[command(after_help = "\
Stop every node, run the command on each, and then start the other broker on each.

Examples:
  hayase migrate from-kafka server.properties
  hayase migrate from-kafka server.properties --execute
  hayase migrate to-kafka server.properties --execute")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a stopped Kafka node's directories Hayase's
    FromKafka(NodeArgs),
    /// Make a stopped Hayase node's directories Kafka's
    ToKafka(NodeArgs),
}

#[derive(clap::Args)]
struct NodeArgs {
    /// The node's settings
    #[arg(value_name = "server.properties")]
    file: PathBuf,
    /// Make the changes, and do not only print them
    #[arg(long)]
    execute: bool,
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    let (direction, NodeArgs { file, execute }) = match args.action {
        Action::FromKafka(node) => (Direction::FromKafka, node),
        Action::ToKafka(node) => (Direction::ToKafka, node),
    };
    logging::start(LogFormat::Text, LogLevel::Warn);
    let name = file.display().to_string();
    let bytes =
        std::fs::read(&file).map_err(|e| Failure::new(format!("cannot read {name}: {e}")))?;
    let loaded = config::open(Sources {
        file: Some((name.clone(), bytes)),
        env: config::environment(),
        flags: Vec::new(),
    });
    let loaded = loaded.map_err(Failure::new)?;
    let warnings = Vec::from_iter(loaded.warnings.iter().map(ToString::to_string));
    let warnings = if direction == Direction::FromKafka {
        &warnings[..]
    } else {
        &[]
    };
    let show = |report: &Report| print(&describe(report, warnings));
    let outcome = migrate::run(Arc::new(loaded.config), direction, execute, show);
    let next = match direction {
        Direction::FromKafka => format!("Hayase's. Start it with `hayase serve {name}`."),
        Direction::ToKafka => "Kafka's. Start it as before.".to_owned(),
    };
    print(&match outcome.map_err(Failure::new)? {
        Outcome::Planned => "Nothing was changed. To go ahead, add --execute.".to_owned(),
        Outcome::Interrupted(direction) => format!(
            "A {} was interrupted, and neither broker can start. To finish it, add --execute.",
            if direction == Direction::FromKafka {
                "take-over"
            } else {
                "hand-back"
            }
        ),
        Outcome::Executed => format!("The node is now {next}"),
        Outcome::AlreadyDone => format!("Nothing to do: the node is already {next}"),
    });
    Ok(())
}

/// A migration goes on if nobody reads its output.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", escaped_except(text, &['\n']));
}

fn describe(report: &Report, warnings: &[String]) -> String {
    let summary = &report.summary;
    let role = if summary.is_controller {
        ", a controller"
    } else {
        ""
    };
    let mut text = format!(
        "Node {} of cluster {}{role}\n",
        summary.node, summary.cluster_id
    );
    for (heading, counts) in [
        ("Cluster:  ", &summary.in_cluster),
        ("This node:", &summary.on_node),
    ] {
        let counts = Vec::from_iter(counts.iter().map(|(count, noun)| counted(*count, noun)));
        if !counts.is_empty() {
            let _ = writeln!(text, "  {heading} {}", counts.join(", "));
        }
    }
    let notes = [warnings, &report.notes].concat();
    for (heading, lines) in [("Take note", &notes), ("Plan", &report.actions)] {
        if !lines.is_empty() {
            let _ = writeln!(text, "\n{heading}:\n  - {}", lines.join("\n  - "));
        }
    }
    text
}
