//! The broker that is measured: one that runs already, or one that is started for each run.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::super::Failure;
use super::super::options::configure;
use super::output::one_line;
use super::run_args::RunArgs;
use crate::client::ConnectionConfig;
use crate::load::{
    self, DriverFile, LocalBroker, Report, RunSetup, SpawnedBrokers, TimeSpan, Token, Workload,
};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("running").multiple(true).conflicts_with_all(["dir", "broker_cores", "broker_config", "broker_binary"])))]
pub(super) struct TargetArgs {
    /// The broker to measure [default: one for each replica is started for the run]
    #[arg(short, long, value_name = "HOST:PORT", group = "running")]
    bootstrap_server: Option<String>,
    /// Kafka client properties for that broker, for TLS and SASL
    #[arg(long, value_name = "FILE", group = "running")]
    command_config: Option<PathBuf>,
    /// An OpenMessaging driver file, for the broker's address and the settings of clients and topics
    #[arg(long, value_name = "FILE", group = "running")]
    driver: Option<PathBuf>,
    /// Make the load on these `hayase bench worker`s, separated by commas
    #[arg(
        long,
        value_name = "HOST:PORT",
        value_delimiter = ',',
        requires = "running"
    )]
    workers: Vec<String>,
    /// The workers' token [default: $BENCH_TOKEN]
    #[arg(long, value_name = "FILE", requires = "workers")]
    token_file: Option<PathBuf>,
    /// The process of a broker on this machine, to report its CPU and memory; may be repeated
    #[arg(long, value_name = "PID", requires = "running")]
    broker_pid: Vec<u32>,
    /// Its data directory, to watch its disk and evict a backlog from the page cache; may be repeated
    #[arg(long, value_name = "DIR", requires = "running")]
    broker_data_dir: Vec<PathBuf>,
    /// Start the broker from another build of hayase
    #[arg(long, value_name = "FILE")]
    broker_binary: Option<PathBuf>,
    /// The commit of the broker's build [default: that of a broker that the run starts]
    #[arg(long, value_name = "ID")]
    commit: Option<String>,
    /// The topic to use, which is created if it is missing [default: a new name]
    #[arg(long)]
    topic: Option<String>,
    /// Keep the topics, groups and data that the run creates
    #[arg(long)]
    keep: bool,
    /// How long to wait for a broker that makes no progress [default: 30s]
    #[arg(long, value_name = "TIME")]
    timeout: Option<TimeSpan>,
    /// Write each second's latencies as an HdrHistogram log
    #[arg(long, value_name = "FILE")]
    histogram_log: Option<PathBuf>,
}

impl TargetArgs {
    pub fn read_driver(&self) -> Result<Option<DriverFile>, Failure> {
        self.driver
            .as_deref()
            .map(DriverFile::read)
            .transpose()
            .map_err(one_line)
    }
}

/// The connection of a generator, before any file or flag.
pub(super) fn default_connection() -> ConnectionConfig {
    let mut connection = ConnectionConfig::new("");
    "hayase-bench".clone_into(&mut connection.client_id);
    connection
}

/// How to start the broker of a run.
struct OwnBroker {
    binary: PathBuf,
    dir: PathBuf,
    cores: Vec<usize>,
}

pub(super) struct Target {
    setup: RunSetup,
    own: Option<OwnBroker>,
    label: String,
    commit: Option<String>,
}

impl Target {
    pub fn new(
        args: TargetArgs,
        driver: Option<&DriverFile>,
        run: &RunArgs,
        interrupted: Arc<AtomicBool>,
    ) -> Result<Self, Failure> {
        let (file, servers) = (
            args.command_config.as_deref(),
            args.bootstrap_server.as_deref(),
        );
        let common = driver.into_iter().flat_map(|it| &it.common);
        let connection = (default_connection().with_properties(common))
            .and_then(|it| configure(it, file, servers, args.timeout.map(|span| span.0)))
            .map_err(Failure::new)?;
        let broker = LocalBroker {
            pids: args.broker_pid,
            data_dirs: args.broker_data_dir,
        };
        let own = match file.is_some() || servers.is_some() || driver.is_some() {
            true if servers.is_none() && connection.bootstrap_servers.is_empty() => {
                return Err(Failure::new(
                    "name the broker with -b, or with bootstrap.servers in the file",
                ));
            }
            true => None,
            false => Some(OwnBroker {
                binary: (args.broker_binary.map_or_else(std::env::current_exe, Ok))
                    .map_err(Failure::new)?,
                dir: run.dir(),
                cores: run.broker_cores()?,
            }),
        };
        let broker_cores = own.as_ref().map(|it| it.cores.clone()).or(broker.cores());
        let cores = run.generator_cores(&broker_cores.unwrap_or_default())?;
        let default_label = match &own {
            Some(_) => "hayase",
            None => driver
                .and_then(|it| it.name.as_ref())
                .unwrap_or(&connection.bootstrap_servers),
        };
        let workers = match args.workers.is_empty() {
            true => None,
            false => Some((
                args.workers,
                Token::load(args.token_file.as_deref()).map_err(one_line)?,
            )),
        };
        Ok(Self {
            label: run
                .label
                .clone()
                .unwrap_or_else(|| default_label.to_owned()),
            commit: args
                .commit
                .or_else(|| load::commit_of(&own.as_ref()?.binary)),
            setup: RunSetup {
                broker,
                broker_is_disposable: own.is_some(),
                workers,
                topic: args.topic,
                keep: args.keep,
                histogram_log: args.histogram_log,
                interrupted,
                ..RunSetup::new(connection, cores)
            },
            own,
        })
    }

    /// Makes one run.
    pub fn measure(&self, mut workload: Workload) -> Result<Report, Failure> {
        let mut setup = self.setup.clone();
        let count = workload.replication_factor.max(1).into();
        let start = |it: &OwnBroker| {
            SpawnedBrokers::start(
                &it.binary,
                &it.dir,
                count,
                &it.cores,
                &workload.broker_config,
            )
        };
        let own = self
            .own
            .as_ref()
            .map(start)
            .transpose()
            .map_err(Failure::new)?;
        if let Some(own) = &own {
            (setup.broker, setup.connection.bootstrap_servers) =
                (own.local(), own.bootstrap_servers());
        } else {
            let expected = workload.broker_config.iter();
            workload.notes.extend(expected.map(|(key, value)| {
                format!("this workload expects the broker to have {key}={value}")
            }));
        }
        // A run pins its thread, and the next broker must not inherit that.
        let run = std::thread::scope(|scope| scope.spawn(|| load::run(workload, &setup)).join());
        let mut report = run
            .map_err(|_| Failure::new("the run panicked"))?
            .map_err(one_line)?;
        if let Some(own) = own {
            if report.error.is_some() {
                (report.notes).extend(
                    own.log_tail()
                        .lines()
                        .map(|line| format!("the broker said: {line}")),
                );
            }
            if setup.keep {
                report.notes.push(format!("kept {}", own.keep().display()));
            }
        }
        (report.label, report.commit) = (self.label.clone(), self.commit.clone());
        Ok(report)
    }
}
