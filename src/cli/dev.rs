//! `hayase dev`: a cluster on this machine, each broker a child process that cannot outlive it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use signal_hook::consts::SIGUSR1;
use signal_hook::iterator::Signals;

use super::options::parse_pair;
use super::output::{counted, print_note};
use super::{Failure, console};
use crate::client::ConnectionConfig;
use crate::console::{Console, ConsoleSettings, Sampling};
use crate::load::{LocalCluster, ReservedPort};
use crate::runtime::{allowed_cores, stop_signals, terminate_child};

/// The settings that this command gives each broker, and that `--set` may not override.
const OWN_KEYS: [&str; 6] = [
    "node.id",
    "broker.id",
    "listeners",
    "log.dirs",
    "log.dir",
    "controller.quorum.voters",
];
const HTTP_KEY: &str = "http.address";

/// Run a cluster on this machine, to develop against and to try fail-over
#[derive(clap::Args)]
#[command(after_help = "\
The first three brokers are voters. If one is killed the others go on, and SIGUSR1 to this
process starts it again. Ctrl-C stops them all.

Examples:
  hayase dev
  hayase dev --console
  hayase dev --brokers 4 --data-dir ./cluster --set num.partitions=8")]
pub(super) struct Args {
    /// The number of brokers
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u16).range(1..=32))]
    brokers: u16,
    /// The first broker's port on 127.0.0.1, and the others follow it; 0 takes free ports
    #[arg(long, default_value = "9092")]
    port: u16,
    /// Keep the data, in DIR/node-1 and so on [default: a directory that is deleted at the end]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A setting for every broker, by its Kafka name; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    set: Vec<(String, String)>,
    /// Also serve the web console [default: 127.0.0.1:8080]
    #[arg(long, value_name = "HOST:PORT", num_args = 0..=1, default_missing_value = console::DEFAULT_ADDRESS, value_parser = console::parse_listen)]
    console: Option<SocketAddr>,
}

enum DevEvent {
    Ready(usize),
    /// The broker's output has ended and has all been relayed.
    Ended(usize),
    Signal(i32),
}

struct DevNode {
    command: Command,
    child: Option<Child>,
}

/// Whatever still runs is killed when this is dropped.
struct DevCluster {
    nodes: Vec<DevNode>,
    sender: Sender<DevEvent>,
    events: Receiver<DevEvent>,
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    if let Some((key, _)) = (args.set.iter()).find(|(key, _)| OWN_KEYS.contains(&key.trim())) {
        return Err(Failure::new(format!(
            "{key} cannot be set: each broker gets its own from --brokers, --port and --data-dir"
        )));
    }
    let mut signals =
        Signals::new(stop_signals().into_iter().chain([SIGUSR1])).map_err(Failure::new)?;
    let cluster = LocalCluster::new(args.brokers.into(), args.port).map_err(Failure::new)?;
    let (console, metrics_ports) = match args.console {
        Some(listen) => {
            bind_console(&args, listen, &cluster).map(|(it, ports)| (Some(it), ports))?
        }
        None => (None, Vec::new()),
    };
    let (dir, scratch) = match &args.data_dir {
        Some(dir) => (dir.clone(), None),
        None => {
            let scratch = tempfile::TempDir::with_prefix("hayase-dev-")
                .map_err(|cause| Failure::new(format!("cannot make a directory: {cause}")))?;
            (scratch.path().to_owned(), Some(scratch))
        }
    };
    let (sender, events) = channel();
    let mut nodes = DevCluster {
        nodes: Vec::new(),
        sender: sender.clone(),
        events,
    };
    thread::spawn(move || {
        (signals.forever()).try_for_each(|signal| sender.send(DevEvent::Signal(signal)))
    });
    let (program, cores) = (std::env::current_exe(), allowed_cores());
    let program = program.map_err(Failure::new)?;
    for index in 0..args.brokers.into() {
        let data_dir = dir.join(format!("node-{}", index + 1));
        let metrics = metrics_ports.get(index);
        let metrics = metrics.map(|port| (HTTP_KEY.to_owned(), port.address().to_string()));
        let settings = args.set.iter().cloned().chain(metrics);
        let command = cluster.command(index, &program, &data_dir, &cores, settings);
        let mut command = command.map_err(Failure::new)?;
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        nodes.nodes.push(DevNode {
            command,
            child: None,
        });
    }

    let ready_line = format!(
        "hayase ready on {} ({}, data in {})",
        cluster.bootstrap_servers(),
        counted(args.brokers.into(), "broker"),
        dir.display()
    );
    let outcome = nodes.supervise(&ready_line, console);
    // Data that is about to be deleted is not worth a sync.
    match scratch {
        Some(_) => outcome,
        None => outcome.and(nodes.stop()),
    }
}

/// Also reserves a port for each broker's metrics, which the console reads.
fn bind_console(
    args: &Args,
    listen: SocketAddr,
    cluster: &LocalCluster,
) -> Result<(Console, Vec<ReservedPort>), Failure> {
    if !listen.ip().is_loopback() {
        return Err(Failure::new(
            "--console takes a loopback address, since these brokers have no logins",
        ));
    }
    if args.set.iter().any(|(key, _)| key.trim() == HTTP_KEY) {
        return Err(Failure::new(format!(
            "{HTTP_KEY} cannot be set: with --console each broker gets its own"
        )));
    }
    let ports: Result<Vec<_>, _> = (0..args.brokers).map(|_| ReservedPort::new()).collect();
    let ports = ports.map_err(|cause| Failure::new(format!("cannot find a free port: {cause}")))?;
    let console = Console::bind(ConsoleSettings {
        connection: ConnectionConfig::new(cluster.bootstrap_servers()),
        listen,
        tls: None,
        login: None,
        is_read_only: false,
        metrics: ports.iter().map(|it| it.address().to_string()).collect(),
        sampling: Sampling::DEFAULT,
    });
    Ok((console.map_err(Failure::new)?, ports))
}

impl DevCluster {
    /// Returns when it is told to stop, or when there is no cluster to keep.
    fn supervise(&mut self, ready_line: &str, mut console: Option<Console>) -> Result<(), Failure> {
        self.start_missing()?;
        let mut awaited: Vec<_> = (0..self.nodes.len()).collect();
        while let Ok(event) = self.events.recv() {
            match event {
                DevEvent::Ready(_) if awaited.is_empty() => {}
                DevEvent::Ready(index) => {
                    awaited.retain(|other| *other != index);
                    if awaited.is_empty() {
                        let _ = writeln!(std::io::stdout(), "{ready_line}");
                        console.take().map(console::start).transpose()?;
                    }
                }
                DevEvent::Ended(index) if !awaited.is_empty() => {
                    let (_, ending) = self.reap(index);
                    return Err(Failure::new(format!(
                        "{ending} before the cluster was ready"
                    )));
                }
                DevEvent::Ended(index) => {
                    let ((_, ending), pid) = (self.reap(index), std::process::id());
                    print_note(format_args!("{ending}; `kill -USR1 {pid}` starts it again"));
                }
                DevEvent::Signal(SIGUSR1) => {
                    if let Err(Failure::Error(message)) = self.start_missing() {
                        print_note(message);
                    }
                }
                DevEvent::Signal(_) => break,
            }
        }
        Ok(())
    }

    /// A child dies with the thread that started it, so only the main thread may call this.
    fn start_missing(&mut self) -> Result<(), Failure> {
        for (index, node) in self.nodes.iter_mut().enumerate() {
            if node.child.is_some() {
                continue;
            }
            let id = index + 1;
            let mut child = (node.command.spawn())
                .map_err(|cause| Failure::new(format!("cannot start node {id}: {cause}")))?;
            print_note(format_args!("node {id} is process {}", child.id()));
            let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
            node.child = Some(child);
            let sender = self.sender.clone();
            thread::spawn(move || {
                let log = thread::spawn(move || relay(id, stderr, || {}));
                // A broker prints only its ready line on standard output.
                relay(id, stdout, || drop(sender.send(DevEvent::Ready(index))));
                let _ = (log.join(), sender.send(DevEvent::Ended(index)));
            });
        }
        Ok(())
    }

    /// Returns whether the node exited successfully, and a description of the exit.
    fn reap(&mut self, index: usize) -> (bool, String) {
        let id = index + 1;
        match self.nodes[index].child.take().map(|mut child| child.wait()) {
            Some(Ok(status)) => (status.success(), format!("node {id} ended ({status})")),
            _ => (false, format!("node {id} ended")),
        }
    }

    /// Stops every broker cleanly, unless another signal says not to wait.
    fn stop(&mut self) -> Result<(), Failure> {
        let mut outcome = Ok(());
        for child in self.nodes.iter().filter_map(|node| node.child.as_ref()) {
            terminate_child(child).map_err(Failure::new)?;
        }
        while self.nodes.iter().any(|node| node.child.is_some()) {
            match self.events.recv() {
                Ok(DevEvent::Ended(index)) => {
                    if let (false, ending) = self.reap(index) {
                        outcome = Err(Failure::new(ending));
                    }
                }
                Ok(DevEvent::Ready(_) | DevEvent::Signal(SIGUSR1)) => {}
                _ => return Err(Failure::new("the brokers were killed before they stopped")),
            }
        }
        outcome
    }
}

impl Drop for DevCluster {
    fn drop(&mut self) {
        for child in self.nodes.iter_mut().filter_map(|node| node.child.as_mut()) {
            let _ = (child.kill(), child.wait());
        }
    }
}

/// Copies a broker's lines to standard error, prefixed with its id. Write errors are ignored.
fn relay(id: usize, output: Option<impl Read>, mut after_line: impl FnMut()) {
    let lines = output
        .into_iter()
        .flat_map(|o| BufReader::new(o).split(b'\n'));
    for line in lines.map_while(Result::ok) {
        let line = format!("node {id} | {}\n", String::from_utf8_lossy(&line));
        let _ = std::io::stderr().write_all(line.as_bytes());
        after_line();
    }
}
