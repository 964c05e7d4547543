//! `hayase bench`: measures a broker or the floor, and compares results.

mod output;
mod results;
mod run_args;
mod series;
mod target;
mod worker;

use self::output::one_line;
use self::run_args::RunArgs;
use self::series::SeriesArgs;
use self::target::{Target, TargetArgs};
use super::Failure;
use crate::load::{self, Bounds, Count};

/// Measure this or any Kafka-compatible broker, and check every record
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "\
Flags replace the settings of the workload.

Examples:
  hayase bench
  hayase bench latency --rate 20k --max-p99 5ms --html report.html
  hayase bench latency --find-rate --max-p99 5ms
  hayase bench --sweep record-size=100,1KiB --sweep acks=1,all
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
    series: SeriesArgs,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    bounds: Bounds,
}

#[derive(clap::Subcommand)]
enum BenchCommand {
    /// Set results side by side, with medians, spread and ratios
    Compare(results::CompareArgs),
    /// Chart a folder of results by commit
    History(results::HistoryArgs),
    /// Make a share of the load of runs that name this machine in --workers
    Worker(worker::WorkerArgs),
    /// Measure a bare loop that only receives, checksums, writes and sends a workload's bytes
    Floor(Box<RunArgs>),
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    match args.command {
        Some(BenchCommand::Compare(args)) => results::compare(&args),
        Some(BenchCommand::History(args)) => results::history(&args),
        Some(BenchCommand::Worker(args)) => worker::serve(args),
        Some(BenchCommand::Floor(run)) => floor(*run),
        None => bench(args),
    }
}

fn bench(
    Args {
        target,
        series,
        mut run,
        bounds,
        ..
    }: Args,
) -> Result<(), Failure> {
    let driver = target.read_driver()?;
    let (mut workload, interrupted) = run.begin(driver.as_ref())?;
    if series.find_rate {
        // The search sets the rate. Any will do for checking the other settings.
        workload.rate = Count(1);
    }
    let mut cases = workload.swept(&series.sweep).map_err(one_line)?;
    for case in &cases {
        bounds.check_applicable(&case.workload).map_err(one_line)?;
    }
    let target = Target::new(target, driver.as_ref(), &run, interrupted)?;
    if !series.is_single() {
        return series.run(cases, &target, &bounds, &run);
    }
    let mut report = target.measure(cases.remove(0).workload)?;
    bounds.judge(&mut report);
    run.conclude(&report)
}

fn floor(mut run: RunArgs) -> Result<(), Failure> {
    let (workload, interrupted) = run.begin(None)?;
    let workload = workload.swept(&[]).map_err(one_line)?.remove(0).workload;
    let server_core = run.broker_cores()?[0];
    let feeder_core = run.generator_cores(&[server_core])?[0];
    let report = load::measure_floor(
        &workload,
        &run.dir(),
        server_core,
        feeder_core,
        &interrupted,
    );
    let mut report = report.map_err(Failure::new)?;
    report.label = run.label.clone().unwrap_or_else(|| "floor".to_owned());
    run.conclude(&report)
}
