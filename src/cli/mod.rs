//! The command line: one file per subcommand.

mod acl;
mod bench;
mod cluster;
mod completions;
mod consume;
mod dev;
mod dump_log;
mod group;
mod logging;
mod offline;
mod options;
mod output;
mod produce;
mod repair;
mod serve;
mod topic;
mod tune;
mod user;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::options::Managing;
use crate::escape::escaped_except;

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
    #[command(after_help = topic::EXAMPLES)]
    Topic(Managing<topic::Action>),
    /// List, describe, reset and delete consumer groups
    #[command(after_help = group::EXAMPLES)]
    Group(Managing<group::Action>),
    /// Describe a cluster, and move replicas between its brokers
    #[command(after_help = cluster::EXAMPLES)]
    Cluster(Managing<cluster::Action>),
    /// Create, list and delete users, and set their passwords
    #[command(after_help = user::EXAMPLES)]
    User(Managing<user::Action>),
    /// Add, remove and list the rules of who may do what
    #[command(after_help = acl::EXAMPLES)]
    Acl(Managing<acl::Action>),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Print and verify log segments, their indexes and producer snapshots
    DumpLog(dump_log::Args),
    Repair(repair::Args),
    Tune(tune::Args),
}

/// Why a subcommand failed. It is printed, and the exit code is 1.
struct Failure(String);

impl Failure {
    fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

/// Ends the process as clap does, for a mistake that it cannot find by itself.
fn refuse_arguments(why: impl Display) -> ! {
    let kind = clap::error::ErrorKind::ArgumentConflict;
    Cli::command().error(kind, why).exit()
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
        Command::User(args) => user::run(args),
        Command::Acl(args) => acl::run(args),
        Command::Completions(args) => completions::run(args),
        Command::DumpLog(args) => dump_log::run(args),
        Command::Repair(args) => repair::run(args),
        Command::Tune(args) => tune::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(message)) => {
            let message = escaped_except(&message, &['\n']);
            let _ = writeln!(std::io::stderr(), "error: {message}");
            ExitCode::FAILURE
        }
    }
}
