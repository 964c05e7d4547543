//! `hayase console`: serves the web console until it is stopped.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use hyper::http::uri::Authority;
use signal_hook::iterator::Signals;

use super::Failure;
use super::options::ConnectionArgs;
use crate::console::{Console, ConsoleSettings, Sampling, TlsFiles};
use crate::runtime::stop_signals;
use crate::security::sasl::Mechanism;

pub(super) const DEFAULT_ADDRESS: &str = "127.0.0.1:8080";
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

/// Serve a web page that shows a cluster's brokers, topics, records and groups
#[derive(clap::Args)]
#[command(after_help = "\
It works with any Kafka cluster. Beyond loopback it needs TLS and --login.

Examples:
  hayase console
  hayase console -b h1:9092 --metrics h1:9404,h2:9404,h3:9404 --read-only
  hayase console -b h1:9093 --command-config tls.properties --listen 0.0.0.0:8443 \\
      --tls-cert console.crt --tls-key console.key --login SCRAM-SHA-512")]
pub(super) struct Args {
    /// Where to serve the page; port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS, value_parser = parse_listen)]
    listen: SocketAddr,
    /// Refuse all changes
    #[arg(long)]
    read_only: bool,
    /// Hayase brokers' --http addresses, for shard load and sync latency; separated by commas
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse_metrics)]
    metrics: Vec<String>,
    /// Make everybody log in as a Kafka user: PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512
    #[arg(long, value_name = "MECHANISM", value_parser = parse_mechanism)]
    login: Option<Mechanism>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<String>,
    /// The certificate's private key, in PEM [default: the one in --tls-cert]
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<String>,
    /// The pause between two samples of the cluster [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    refresh: Option<Duration>,
    /// Mark a partition as stuck once a group has had lag but no new commit for this long [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    stuck_after: Option<Duration>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// A port alone is on loopback.
pub(super) fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let resolved = match text.parse::<u16>() {
        Ok(port) => ("127.0.0.1", port).to_socket_addrs(),
        Err(_) => text.to_socket_addrs(),
    };
    let first = resolved.ok().and_then(|mut addresses| addresses.next());
    first.ok_or_else(|| format!("expected a port, or an address such as {DEFAULT_ADDRESS}"))
}

/// It also takes the URL that a broker logs.
fn parse_metrics(text: &str) -> Result<String, String> {
    let address = text.trim().trim_start_matches("http://");
    let address = address.trim_end_matches("/metrics").trim_end_matches('/');
    match address
        .parse::<Authority>()
        .is_ok_and(|it| it.port().is_some())
    {
        true => Ok(address.to_owned()),
        false => Err("expected a host and a port, such as 127.0.0.1:9404".to_owned()),
    }
}

fn parse_mechanism(text: &str) -> Result<Mechanism, String> {
    let mechanism = Mechanism::from_name(&text.to_ascii_uppercase());
    (mechanism.filter(|it| *it != Mechanism::OAuthBearer))
        .ok_or_else(|| "expected PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512".to_owned())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let time = crate::tools::values::parse_duration(text).ok();
    (time.filter(|time| (MIN_INTERVAL..=MAX_INTERVAL).contains(time)))
        .ok_or_else(|| "expected a time from 100ms to 24h, such as 10s".to_owned())
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    let mut signals = Signals::new(stop_signals()).map_err(Failure::new)?;
    let connection = args.connection.config().map_err(|error| match args.login {
        Some(_) if error.to_string().contains("sasl.") => Failure::new(format!(
            "{error}\nWith --login the console adds SASL itself: write security.protocol=SSL or \
             PLAINTEXT, and no sasl.* settings"
        )),
        _ => Failure::new(error),
    })?;
    let tls = args.tls_cert.map(|certificate| TlsFiles {
        certificate,
        key: args.tls_key,
    });
    let settings = ConsoleSettings {
        connection,
        listen: args.listen,
        tls,
        login: args.login,
        is_read_only: args.read_only,
        metrics: args.metrics,
        sampling: Sampling {
            interval: args.refresh.unwrap_or(Sampling::DEFAULT.interval),
            stuck_after: args.stuck_after.unwrap_or(Sampling::DEFAULT.stuck_after),
        },
    };
    start(Console::bind(settings).map_err(Failure::new)?)?;
    signals.forever().next();
    Ok(())
}

/// Serves in the background, and prints where.
pub(super) fn start(console: Console) -> Result<(), Failure> {
    let started = console.start();
    let url =
        started.map_err(|cause| Failure::new(format!("cannot start the console: {cause}")))?;
    let _ = writeln!(std::io::stdout(), "hayase console on {url}");
    Ok(())
}
