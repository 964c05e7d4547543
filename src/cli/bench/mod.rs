//! `hayase bench`: measures a broker, the floor, or compares results.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Failure;
use super::options::configure;
use super::output::with_output;
use crate::client::ConnectionConfig;
use crate::escape::escaped;
use crate::load::{
    self, Comparison, LocalBroker, Overrides, Report, RunSetup, SpawnedBrokers, TimeSpan, Workload,
};
use crate::runtime::{CoreSelection, allowed_cores, stop_signals};
use crate::table::TableFormat;

/// Measure this or any Kafka-compatible broker, and check every record
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "\
Flags replace the settings of the workload.

Examples:
  hayase bench
  hayase bench latency --rate 20000 --html report.html
  hayase bench unbatched -b 127.0.0.1:9092 --broker-pid 4242 --label kafka --json kafka.json
  hayase bench -b broker.example:9093 --command-config client.properties
  hayase bench compare kafka.json hayase.json"
)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Option<BenchCommand>,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(clap::Subcommand)]
enum BenchCommand {
    /// Set results side by side, with medians, spread and ratios
    Compare(Compare),
    /// Measure a bare loop that only receives, checksums, writes and sends a workload's bytes
    Floor(Box<RunArgs>),
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("running").multiple(true).conflicts_with_all(["dir", "broker_cores", "broker_config", "broker_binary"])))]
struct TargetArgs {
    /// The broker to measure [default: one for each replica is started for the run]
    #[arg(short, long, value_name = "HOST:PORT", group = "running")]
    bootstrap_server: Option<String>,
    /// Kafka client properties for that broker, for TLS and SASL
    #[arg(long, value_name = "FILE", group = "running")]
    command_config: Option<PathBuf>,
    /// The process of a broker on this machine, to report its CPU and memory; may be repeated
    #[arg(long, value_name = "PID", requires = "running")]
    broker_pid: Vec<u32>,
    /// Its data directory, to watch its disk and evict a backlog from the page cache; may be repeated
    #[arg(long, value_name = "DIR", requires = "running")]
    broker_data_dir: Vec<PathBuf>,
    /// Start the broker from another build of hayase
    #[arg(long, value_name = "FILE")]
    broker_binary: Option<PathBuf>,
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

#[derive(clap::Args)]
struct RunArgs {
    /// A file in our format or OpenMessaging's, or one of: bulk, small, unbatched, keyed, latency,
    /// durable, durable-1, durable-100, compressed, compressed-zstd, fan-out, backlog, backlog-none,
    /// retention, retention-paced, retention-none, replicated
    #[arg(default_value = "bulk")]
    workload: String,
    /// The generator's cores [default: those that the broker leaves]
    #[arg(long, value_name = "N|LIST")]
    cores: Option<CoreSelection>,
    /// The cores of the broker that the run starts [default: half of them]
    #[arg(long, value_name = "N|LIST")]
    broker_cores: Option<CoreSelection>,
    /// Where that broker's directory is made [default: $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The name of this result in a comparison [default: the broker]
    #[arg(long)]
    label: Option<String>,
    /// Write the result, the settings and the hardware as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(clap::Args)]
struct Compare {
    /// Files from --json. Those of one workload and label are repeats, paired in this order
    #[arg(required = true, value_name = "FILE")]
    results: Vec<PathBuf>,
    /// The label that ratios are to [default: that of the first file]
    #[arg(long, value_name = "LABEL")]
    baseline: Option<String>,
    /// The form of the output
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
    /// Fail if a whole 95% interval shows a loss of more than this
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..100))]
    fail_on_loss: Option<u8>,
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    match args.command {
        Some(BenchCommand::Compare(args)) => compare(&args),
        Some(BenchCommand::Floor(run)) => floor(*run),
        None => bench(args.target, args.run),
    }
}

fn bench(target: TargetArgs, mut run: RunArgs) -> Result<(), Failure> {
    let (mut workload, interrupted) = run.begin()?;
    let mut broker = LocalBroker {
        pids: target.broker_pid,
        data_dirs: target.broker_data_dir,
    };
    let mut connection = ConnectionConfig::new("");
    "hayase-bench".clone_into(&mut connection.client_id);
    let (file, servers) = (
        target.command_config.as_deref(),
        target.bootstrap_server.as_deref(),
    );
    let timeout = target.timeout.map(|span| span.0);
    let mut connection = configure(connection, file, servers, timeout).map_err(Failure::new)?;
    let (own, label, cores) = if file.is_some() || servers.is_some() {
        if servers.is_none() && connection.bootstrap_servers.is_empty() {
            return Err(Failure::new(
                "name the broker with -b, or with bootstrap.servers in the file",
            ));
        }
        for (key, value) in &workload.broker_config {
            workload.notes.push(format!(
                "this workload expects the broker to have {key}={value}"
            ));
        }
        let cores = run.generator_cores(&broker.cores().unwrap_or_default())?;
        (None, connection.bootstrap_servers.clone(), cores)
    } else {
        let broker_cores = run.broker_cores()?;
        let cores = run.generator_cores(&broker_cores)?;
        let binary = target
            .broker_binary
            .map_or_else(std::env::current_exe, Ok)
            .map_err(Failure::new)?;
        let count = workload.replication_factor.max(1).into();
        let own = SpawnedBrokers::start(
            &binary,
            &run.dir(),
            count,
            &broker_cores,
            &workload.broker_config,
        )
        .map_err(Failure::new)?;
        broker = own.local();
        connection.bootstrap_servers = own.bootstrap_servers();
        (Some(own), "hayase".to_owned(), cores)
    };
    let setup = RunSetup {
        connection,
        broker,
        broker_is_disposable: own.is_some(),
        cores,
        topic: target.topic,
        keep: target.keep,
        histogram_log: target.histogram_log,
        interrupted,
    };
    let mut report = load::run(workload, &setup).map_err(one_line)?;
    if let Some(own) = own {
        if report.error.is_some() {
            report.notes.extend(
                own.log_tail()
                    .lines()
                    .map(|line| format!("the broker said: {line}")),
            );
        }
        if target.keep {
            report.notes.push(format!("kept {}", own.keep().display()));
        }
    }
    run.conclude(report, &label)
}

fn floor(mut run: RunArgs) -> Result<(), Failure> {
    let (workload, interrupted) = run.begin()?;
    if workload.replication_factor > 1 {
        return Err(Failure::new(
            "the floor writes one copy, so it has no figure for replicas",
        ));
    }
    let server_core = run.broker_cores()?[0];
    let feeder_core = run.generator_cores(&[server_core])?[0];
    let report = load::measure_floor(
        &workload,
        &run.dir(),
        server_core,
        feeder_core,
        &interrupted,
    );
    run.conclude(report.map_err(Failure::new)?, "floor")
}

fn compare(args: &Compare) -> Result<(), Failure> {
    let reports: Result<Vec<_>, _> = args.results.iter().map(|path| Report::read(path)).collect();
    let reports = reports.map_err(one_line)?;
    let comparison = Comparison::new(&reports, args.baseline.as_deref()).map_err(one_line)?;
    print(&comparison.render(args.format))?;
    let Some(percent) = args.fail_on_loss else {
        return Ok(());
    };
    match comparison
        .losses(f64::from(percent) / 100.0)
        .map_err(one_line)?
    {
        losses if losses.is_empty() => Ok(()),
        losses => Err(one_line(losses.join("; "))),
    }
}

impl RunArgs {
    /// Validates all that can be validated before the run, and installs the signal handlers.
    fn begin(&mut self) -> Result<(Workload, Arc<AtomicBool>), Failure> {
        let workload = Workload::load(&self.workload, std::mem::take(&mut self.overrides))
            .map_err(Failure::new)?;
        for path in self.json.iter().chain(&self.html) {
            if path.is_dir() || !path.with_file_name(".").is_dir() {
                return Err(cannot_write(
                    path,
                    "that is not a file in an existing directory",
                ));
            }
        }
        let interrupted = Arc::default();
        for signal in stop_signals() {
            signal_hook::flag::register(signal, Arc::clone(&interrupted)).map_err(Failure::new)?;
        }
        Ok((workload, interrupted))
    }

    fn dir(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(std::env::temp_dir)
    }

    fn broker_cores(&self) -> Result<Vec<usize>, Failure> {
        let allowed = allowed_cores();
        match (&self.broker_cores, &self.cores) {
            (Some(chosen), _) => chosen.resolve(&allowed),
            (None, Some(CoreSelection::List(taken))) => {
                CoreSelection::All.resolve(&cores_besides(taken))
            }
            (None, _) => CoreSelection::Count(allowed.len().div_ceil(2).max(1)).resolve(&allowed),
        }
        .map_err(Failure::new)
    }

    fn generator_cores(&self, broker_cores: &[usize]) -> Result<Vec<usize>, Failure> {
        let free = cores_besides(broker_cores);
        match self.cores.clone().unwrap_or_default() {
            chosen @ CoreSelection::List(_) => chosen.resolve(&allowed_cores()),
            chosen => chosen
                .resolve(&free)
                .or_else(|_| chosen.resolve(&allowed_cores())),
        }
        .map_err(Failure::new)
    }

    /// Writes every output, and fails if the run did.
    fn conclude(self, mut report: Report, default_label: &str) -> Result<(), Failure> {
        report.label = self.label.unwrap_or_else(|| default_label.to_owned());
        let mut outcome = print(&report.to_text());
        let files = [(self.json, report.to_json()), (self.html, report.to_html())];
        for (path, text) in files {
            if let Some(path) = path {
                outcome = outcome
                    .and(std::fs::write(&path, text).map_err(|cause| cannot_write(&path, cause)));
            }
        }
        report
            .failure()
            .map_or(outcome, |failure| Err(one_line(failure)))
    }
}

/// The allowed cores that are not `taken`, or all of them if that leaves none.
fn cores_besides(taken: &[usize]) -> Vec<usize> {
    let mut free = allowed_cores();
    free.retain(|core| !taken.contains(core));
    if free.is_empty() {
        allowed_cores()
    } else {
        free
    }
}

/// For a cause that may hold names from a broker or from a result's file.
fn one_line(cause: impl std::fmt::Display) -> Failure {
    Failure::new(escaped(cause))
}

fn cannot_write(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::new(format!("cannot write {}: {cause}", path.display()))
}

fn print(text: &str) -> Result<(), Failure> {
    with_output(|out| Ok(out.write_all(text.as_bytes())?))
}
