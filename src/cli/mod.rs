//! The command line: one file per subcommand.

mod bench;
mod cluster;
mod completions;
mod consume;
mod dev;
mod dump_log;
mod group;
mod options;
mod output;
mod produce;
mod serve;
mod topic;
mod tune;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "hayase", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Args),
    Dev(dev::Args),
    Bench(Box<bench::Args>),
    /// Write each line of standard input to a topic
    Produce(produce::Args),
    /// Print the records of topics
    Consume(consume::Args),
    /// Create, list, describe, alter and delete topics
    Topic(topic::Args),
    /// List, describe, reset and delete consumer groups
    Group(group::Args),
    /// Describe a cluster, and move replicas between its brokers
    Cluster(cluster::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Print and verify log segments, their indexes and producer snapshots
    DumpLog(dump_log::Args),
    Tune(tune::Args),
}

/// Why a subcommand failed. It is printed, and the exit code is 1.
struct Failure(String);

impl Failure {
    fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

/// Parses the process's arguments and runs the subcommand that they name.
pub fn run() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Bench(args) => bench::run(*args),
        Command::Dev(args) => dev::run(args),
        Command::Cluster(args) => cluster::run(args),
        Command::Produce(args) => produce::run(args),
        Command::Consume(args) => consume::run(args),
        Command::Topic(args) => topic::run(args),
        Command::Group(args) => group::run(args),
        Command::Completions(args) => completions::run(args),
        Command::DumpLog(args) => dump_log::run(args),
        Command::Tune(args) => tune::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(message)) => {
            let _ = writeln!(std::io::stderr(), "error: {message}");
            ExitCode::FAILURE
        }
    }
}
