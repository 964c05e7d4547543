//! Options and value formats that the client subcommands share.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::Failure;
use super::output::{Output, Stop, print_note, with_output};
use crate::client::{Admin, ConnectionConfig, Error, Position};
pub(super) use crate::load::parse_pair;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct ConnectionArgs {
    /// Brokers to find the cluster through, separated by commas [default: 127.0.0.1:9092]
    #[arg(short, long, global = true, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// Kafka client properties, for TLS and SASL
    #[arg(long, global = true, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// How long to wait for a broker [default: 30s]
    #[arg(long, global = true, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

impl ConnectionArgs {
    /// Reads the properties file, which may be a pipe, so call only once.
    pub fn config(&self) -> Result<ConnectionConfig, Error> {
        configure(
            ConnectionConfig::new("127.0.0.1:9092"),
            self.command_config.as_deref(),
            self.bootstrap_server.as_deref(),
            self.timeout,
        )
    }
}

/// The flags win over the file, and the file over `config`.
pub(super) fn configure(
    mut config: ConnectionConfig,
    file: Option<&Path>,
    bootstrap_servers: Option<&str>,
    timeout: Option<Duration>,
) -> Result<ConnectionConfig, Error> {
    if let Some(path) = file {
        let unused;
        (config, unused) = config.read_file(path)?;
        if !unused.is_empty() {
            let (path, unused) = (path.display(), unused.join(", "));
            print_note(format_args!(
                "warning: {path}: only the settings of this kind of connection are used, and not {unused}"
            ));
        }
    }
    if let Some(servers) = bootstrap_servers {
        servers.clone_into(&mut config.bootstrap_servers);
    }
    config.request_timeout = timeout.unwrap_or(config.request_timeout);
    Ok(config)
}

// The arguments of a subcommand that manages a cluster. A doc comment would become its help.
#[derive(clap::Args)]
pub(super) struct AdminArgs<A: clap::Subcommand> {
    #[command(subcommand)]
    action: A,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl<A: clap::Subcommand> AdminArgs<A> {
    /// For an action that needs no broker: what it is, and whether to print JSON.
    pub fn offline(&self) -> (&A, bool) {
        (&self.action, self.json)
    }

    /// Connects, and calls `act`. Its last argument says whether to print JSON.
    pub fn run(
        self,
        act: impl FnOnce(A, &mut Admin, &mut Output, bool) -> Result<(), Stop>,
    ) -> Result<(), Failure> {
        with_output(|out| {
            let mut admin = Admin::connect(self.connection.config()?)?;
            act(self.action, &mut admin, out, self.json)
        })
    }
}

/// `--config` and `--unset` as [`Admin`] takes them.
pub(super) fn setting_changes<'a>(
    set: &'a [(String, String)],
    unset: &'a [String],
) -> Vec<(&'a str, Option<&'a str>)> {
    let set = (set.iter()).map(|(name, value)| (name.as_str(), Some(value.as_str())));
    set.chain(unset.iter().map(|name| (name.as_str(), None)))
        .collect()
}

pub(super) fn parse_position(text: &str) -> Result<Position, String> {
    let since_epoch = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH)
            .map_or(0, |time| time.as_millis() as i64)
    };
    let count = |digits: &str| digits.parse::<i64>().ok().filter(|number| *number >= 0);
    let position = match text {
        "start" | "beginning" | "earliest" => Some(Position::Start),
        "end" | "latest" => Some(Position::End),
        _ => count(text).map(Position::Offset).or_else(|| {
            let ago = || {
                Some(
                    SystemTime::now()
                        .checked_sub(humantime::parse_duration(text).ok()?)
                        .map_or(0, since_epoch),
                )
            };
            let date = || humantime::parse_rfc3339_weak(text).ok().map(since_epoch);
            text.strip_prefix('@')
                .and_then(count)
                .or_else(date)
                .or_else(ago)
                .map(Position::Time)
        }),
    };
    position.ok_or_else(|| {
        "expected start, end, an offset, a UTC time (2026-01-31T12:00:00Z), @MILLISECONDS or an age (15m)".to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_in_every_form() {
        assert_eq!(parse_position("start"), Ok(Position::Start));
        assert_eq!(parse_position("end"), Ok(Position::End));
        assert_eq!(parse_position("0"), Ok(Position::Offset(0)));
        assert_eq!(parse_position("@1500"), Ok(Position::Time(1500)));
        assert_eq!(
            parse_position("1970-01-01T00:00:01.5Z"),
            Ok(Position::Time(1500))
        );
        assert_eq!(parse_position("1000years"), Ok(Position::Time(0)));
        for bad in ["", "-1", "@", "@-5", "yesterday", "99999999999999999999"] {
            assert!(parse_position(bad).is_err(), "{bad:?}");
        }
    }
}
