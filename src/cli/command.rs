//! The top-level parser, and the dispatch to subcommands.

use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use super::options::AdminArgs;
use super::{
    Failure, acl, bench, cluster, completions, config, console, consume, dev, dump_log, group,
    health, migrate, produce, profile, quota, repair, serve, topic, transaction, tune, user,
};
use crate::escape::escaped_except;

#[derive(Parser)]
#[command(name = "hayase", version = crate::load::VERSION, about)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    Serve(serve::Args),
    Dev(dev::Args),
    Console(console::Args),
    Bench(Box<bench::Args>),
    /// Write each line of standard input to a topic
    Produce(produce::Args),
    /// Print the records of topics
    Consume(consume::Args),
    /// Create, list, describe, alter, trim and delete topics
    #[command(after_help = topic::EXAMPLES)]
    Topic(AdminArgs<topic::Action>),
    /// List, describe, move, alter and delete consumer groups and share groups
    #[command(after_help = group::EXAMPLES)]
    Group(AdminArgs<group::Action>),
    /// Describe a cluster, elect leaders, and move replicas
    #[command(after_help = cluster::EXAMPLES)]
    Cluster(AdminArgs<cluster::Action>),
    /// Create, list and delete users, and set their passwords
    #[command(after_help = user::EXAMPLES)]
    User(AdminArgs<user::Action>),
    /// Add, remove and list the rules of who may do what
    #[command(after_help = acl::EXAMPLES)]
    Acl(AdminArgs<acl::Action>),
    /// Show and change the settings of topics, groups and brokers, and log levels
    #[command(after_help = config::EXAMPLES)]
    Config(AdminArgs<config::Action>),
    /// List, set and remove the quotas of users, client ids and addresses
    #[command(after_help = quota::EXAMPLES)]
    Quota(AdminArgs<quota::Action>),
    /// List and describe transactions, find hanging ones, and abort them
    #[command(after_help = transaction::EXAMPLES)]
    Transaction(AdminArgs<transaction::Action>),
    /// Keep the addresses and logins of clusters under names
    Profile(profile::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Print and verify log segments, their indexes and producer snapshots
    DumpLog(dump_log::Args),
    Migrate(migrate::Args),
    Repair(repair::Args),
    Tune(tune::Args),
    Health(health::Args),
}

/// Parses the process's arguments and runs the subcommand that they name.
pub fn run() -> ExitCode {
    let result = match Cli::parse().command {
        CliCommand::Serve(args) => serve::run(args),
        CliCommand::Bench(args) => bench::run(*args),
        CliCommand::Dev(args) => dev::run(args),
        CliCommand::Console(args) => console::run(args),
        CliCommand::Cluster(args) => cluster::run(args),
        CliCommand::Produce(args) => produce::run(args),
        CliCommand::Consume(args) => consume::run(args),
        CliCommand::Topic(args) => topic::run(args),
        CliCommand::Group(args) => group::run(args),
        CliCommand::User(args) => user::run(args),
        CliCommand::Acl(args) => acl::run(args),
        CliCommand::Config(args) => config::run(args),
        CliCommand::Quota(args) => quota::run(args),
        CliCommand::Transaction(args) => transaction::run(args),
        CliCommand::Profile(args) => profile::run(args),
        CliCommand::Completions(args) => completions::run(args, Cli::command()),
        CliCommand::DumpLog(args) => dump_log::run(args),
        CliCommand::Migrate(args) => migrate::run(args),
        CliCommand::Repair(args) => repair::run(args),
        CliCommand::Tune(args) => tune::run(args),
        CliCommand::Health(args) => health::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Usage(message)) => Cli::command()
            .error(ErrorKind::ArgumentConflict, message)
            .exit(),
        Err(Failure::Error(message)) => {
            let message = escaped_except(&message, &['\n']);
            let _ = writeln!(std::io::stderr(), "error: {message}");
            ExitCode::FAILURE
        }
    }
}
