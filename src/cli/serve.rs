//! `hayase serve`: runs a broker until it is told to stop.

use std::io::Write;
use std::path::PathBuf;

use signal_hook::iterator::Signals;

use super::Failure;
use super::logging::{self, LogFormat, LogLevel};
use super::options::parse_pair;
use crate::broker::Broker;
use crate::runtime::{self, CoreSelection};

/// Run a broker
#[derive(clap::Args)]
#[command(after_help = "\
Flags win over HAYASE_* variables, those over KAFKA_* variables, and those over the file.

Examples:
  hayase serve
  hayase serve --check server.properties
  hayase serve server.properties --cores 0-3 --http 127.0.0.1:9404 --log-format json
  hayase serve --listen 0.0.0.0:9092 --data-dir /var/lib/hayase --set num.partitions=8
  hayase serve --listen h1:9092 --set node.id=1 \\
    --set controller.quorum.voters=1@h1:9093,2@h2:9093,3@h3:9093")]
pub(super) struct Args {
    /// Settings in the form of Kafka's server.properties
    #[arg(value_name = "FILE.properties")]
    file: Option<PathBuf>,
    /// Report all problems of the settings, and start nothing
    #[arg(long)]
    check: bool,
    /// Where the data is kept [default: ./hayase-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    /// The address for clients [default: 127.0.0.1:9092]
    #[arg(long, value_name = "HOST:PORT", value_parser = without_protocol)]
    listen: Option<String>,
    /// A number of shards such as 2, or cores to pin them to such as 0-3,8 [default: all allowed cores, within the CPU quota and the memory budget]
    #[arg(long, value_name = "N|LIST")]
    cores: Option<CoreSelection>,
    /// Serve /metrics, /healthz and /readyz here [default: nowhere]
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// The form of the log on standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least that is logged
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "info")]
    log_level: LogLevel,
    /// Any setting, by its Kafka name; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    set: Vec<(String, String)>,
}

fn without_protocol(text: &str) -> Result<String, &'static str> {
    match text.contains("://") {
        true => Err("it takes HOST:PORT; for a protocol, use --set listeners=NAME://HOST:PORT"),
        false => Ok(text.to_owned()),
    }
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    let format = args.log_format;
    logging::start(format, args.log_level);
    logging::abort_on_panic();
    match serve(args) {
        // Whatever reads this log expects nothing but JSON in it.
        Err(Failure::Error(message)) if format == LogFormat::Json => {
            tracing::error!("{message}");
            std::process::exit(1)
        }
        outcome => outcome,
    }
}

fn serve(args: Args) -> Result<(), Failure> {
    // Caught from here on, so that a signal during recovery also ends in a clean stop.
    let stop_signals = runtime::stop_signals();
    let mut signals = Signals::new(&stop_signals).map_err(Failure::new)?;

    let mut builder = Broker::builder();
    builder.cores = args.cores.unwrap_or_default();
    builder.sources.flags = args.set;
    builder.sources.env = crate::config::environment();
    if let Some(path) = args.file {
        let name = path.display().to_string();
        let bytes =
            std::fs::read(&path).map_err(|e| Failure::new(format!("cannot read {name}: {e}")))?;
        builder.sources.file = Some((name, bytes));
    }
    if let Some(data_dir) = args.data_dir {
        builder = builder.data_dir(data_dir);
    }
    if let Some(address) = args.listen {
        builder = builder.listen(address);
    }
    if let Some(address) = args.http {
        builder = builder.set("http.address", address);
    }

    if args.check {
        builder.check().map_err(Failure::new)?;
        let _ = writeln!(std::io::stdout(), "the settings are valid");
        return Ok(());
    }

    for signal in stop_signals {
        signal_hook::flag::register(signal, builder.interrupted.clone()).map_err(Failure::new)?;
    }
    let broker = match builder.start() {
        Err(error) if error.was_interrupted => {
            tracing::info!("{error}");
            return Ok(());
        }
        started => started.map_err(Failure::new)?,
    };
    let waiting = signals.handle();
    broker.on_deregistration(move || waiting.close());
    let addresses: Vec<_> = broker.addresses.iter().map(ToString::to_string).collect();
    // A broker whose output nobody reads goes on serving.
    let _ = writeln!(
        std::io::stdout(),
        "hayase ready on {} ({})",
        addresses.join(" and "),
        broker.summary()
    );
    signals.forever().next();
    broker.stop().map_err(Failure::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_with_a_protocol_is_sent_to_the_setting() {
        let refusal = without_protocol("SASL_SSL://h:9092").unwrap_err();
        assert!(refusal.contains("--set listeners="));
        assert_eq!(without_protocol("[::1]:9092").unwrap(), "[::1]:9092");
    }
}
