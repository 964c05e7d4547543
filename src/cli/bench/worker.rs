//! `hayase bench worker`.

use std::path::PathBuf;

use super::super::Failure;
use super::super::options::configure;
use super::super::output::print_note;
use super::output::{one_line, print};
use super::target::default_connection;
use crate::load::{Token, WorkerServer};
use crate::runtime::{CoreSelection, allowed_cores, usable_core_count};

#[derive(clap::Args)]
pub(super) struct WorkerArgs {
    /// Where to take orders. Other machines need an address that is not loopback
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9091")]
    listen: String,
    /// The token that a coordinator must have [default: $BENCH_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Kafka client properties, for TLS and SASL. A coordinator sends none
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// The cores that make the load [default: all, within the CPU quota]
    #[arg(long, value_name = "N|LIST")]
    cores: Option<CoreSelection>,
}

pub(super) fn serve(args: WorkerArgs) -> Result<(), Failure> {
    let token = Token::load(args.token_file.as_deref()).map_err(one_line)?;
    let connection = configure(
        default_connection(),
        args.command_config.as_deref(),
        None,
        None,
    );
    let chosen = args
        .cores
        .unwrap_or(CoreSelection::Count(usable_core_count()));
    let cores = chosen.resolve(&allowed_cores());
    let (connection, cores) = (
        connection.map_err(Failure::new)?,
        cores.map_err(Failure::new)?,
    );
    let server = WorkerServer::bind(&args.listen, token, connection, cores).map_err(one_line)?;
    print(&format!(
        "listening on {}\n",
        server.address().map_err(one_line)?
    ))?;
    server.serve(|peer, outcome| match outcome {
        Ok(()) => print_note(format_args!("{peer}: the run has ended")),
        Err(error) => print_note(format_args!("{peer}: {error}")),
    })
}
