//! The command line: one file per subcommand.

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "hayase", version, about)]
struct Cli {}

/// Parses the process's arguments and runs the subcommand that they name.
pub fn run() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
