//! Options and value formats that the client subcommands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Failure;
use super::output::{Output, Stop, print_note, with_output};
use super::profiles::{Profiles, problem};
use crate::client::{Admin, ConnectionConfig, Error};
use crate::config::CLIENT_VARIABLES;
pub(super) use crate::tools::values::parse_pair;
use crate::tools::values::parse_setting;

pub(super) const POSITION_HELP: &str = "start, end, an offset, a date (2026-01-31), a time \
    (2026-01-31T12:00+09:00, or UTC without an offset), @MILLISECONDS or an age (15m)";

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct ConnectionArgs {
    /// Brokers to find the cluster through, separated by commas [env: HAYASE_BOOTSTRAP_SERVERS]
    /// [default: the profile's, or 127.0.0.1:9092]
    #[arg(short, long, global = true, value_name = "HOST[:PORT]")]
    bootstrap_server: Option<String>,
    /// Kafka client properties, for TLS and SASL
    #[arg(long, global = true, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// Connect as this profile says; see `hayase profile` [env: HAYASE_PROFILE]
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        conflicts_with = "command_config"
    )]
    profile: Option<String>,
    /// How long to wait for a broker [default: 30s]
    #[arg(long, global = true, value_name = "TIME", value_parser = crate::tools::values::parse_duration)]
    timeout: Option<Duration>,
}

impl ConnectionArgs {
    /// Reads the properties file, which may be a pipe, so call only once.
    pub fn config(&self) -> Result<ConnectionConfig, Error> {
        let [servers, server, profile] = CLIENT_VARIABLES
            .map(|name| std::env::var(name).ok().filter(|it| !it.trim().is_empty()));
        let servers = servers.or(server);
        let config = match self.profile(profile, servers.is_some())? {
            Some(name) => read_profile(
                &Profiles::locate()?.find(&name)?,
                &format!("profile {name}"),
            )?,
            None => ConnectionConfig::new(servers.as_deref().unwrap_or("127.0.0.1")),
        };
        configure(
            config,
            self.command_config.as_deref(),
            self.bootstrap_server.as_deref(),
            self.timeout,
        )
    }

    /// A profile's login must not reach another cluster, so any other way of naming one turns off a
    /// profile that was not named by the flag.
    fn profile(
        &self,
        of_variable: Option<String>,
        has_servers_variable: bool,
    ) -> Result<Option<String>, Error> {
        if self.profile.is_some()
            || self.bootstrap_server.is_some()
            || self.command_config.is_some()
        {
            return Ok(self.profile.clone());
        }
        match (of_variable, has_servers_variable) {
            (Some(_), true) => Err(problem(
                "both HAYASE_PROFILE and HAYASE_BOOTSTRAP_SERVERS name a cluster; unset one",
            )),
            (None, false) => Profiles::locate().map_or(Ok(None), |profiles| profiles.current()),
            (name, _) => Ok(name),
        }
    }
}

/// Messages call the file `name`.
pub(super) fn read_profile(path: &Path, name: &str) -> Result<ConnectionConfig, Error> {
    let config = read_connection(ConnectionConfig::new(""), path, name)?;
    if config.bootstrap_servers.is_empty() {
        return Err(problem(format_args!("{name} has no bootstrap.servers")));
    }
    Ok(config)
}

fn read_connection(
    config: ConnectionConfig,
    path: &Path,
    name: &str,
) -> Result<ConnectionConfig, Error> {
    let (config, unused) = config.read_file(path, name)?;
    if !unused.is_empty() {
        let unused = unused.join(", ");
        print_note(format_args!(
            "warning: {name}: only the settings of this kind of connection are used, and not {unused}"
        ));
    }
    Ok(config)
}

/// The flags win over the file, and the file over `config`.
pub(super) fn configure(
    mut config: ConnectionConfig,
    file: Option<&Path>,
    bootstrap_servers: Option<&str>,
    timeout: Option<Duration>,
) -> Result<ConnectionConfig, Error> {
    if let Some(path) = file {
        config = read_connection(config, path, &path.display().to_string())?;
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

/// `NAME=VALUE`, with a duration or a size in the setting's own unit.
pub(super) fn parse_setting_pair(text: &str) -> Result<(String, String), String> {
    let (name, value) = parse_pair(text)?;
    parse_setting(&name, &value).map(|value| (name, value))
}

/// Whether the value of a setting or a client property must not be shown.
pub(super) fn is_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words = ["password", "secret", "jaas", "credential", "passphrase"];
    words.iter().any(|word| name.contains(word))
        || [".key", ".key.pem", ".token", ".user.info"]
            .iter()
            .any(|end| name.ends_with(end))
}
