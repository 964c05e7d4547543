//! Starts and stops a broker.

use std::fmt;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::watchdog::{self, Watchdog};
use super::{first_user, insecure_listeners};
use crate::config::{self, BrokerConfig, Endpoint, Loaded, Sources};
use crate::http::{self, BrokerMonitor};
use crate::partition::{self, CloseOutcome};
use crate::quorum::{Control, ControlOptions, QuorumStartError};
use crate::remote::Bucket;
use crate::runtime::{
    self, Acceptor, BlockDevice, CoreSelection, Counters, IoMode, IsolatedDisk, ShardGroup,
    ShardThread,
};
use crate::security::Listeners;
use crate::server::auth::PasswordVerifier;
use crate::server::balancer;
use crate::server::limits::{ConnectionLimiter, MemoryBudget, SharedQuotaTracker};
use crate::server::listener::{self, ClientSockets};
use crate::server::node::Node;
use crate::server::reconfigure::Reconfigurer;
use crate::server::shard::{self, Shard};
use crate::server::view::{ShardId, View};
use crate::storage::{DataDir, DescriptorPool};

/// Why a broker could not start, or could not stop cleanly. The text says what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct BrokerError {
    message: String,
    pub(crate) was_interrupted: bool,
}

fn error(cause: impl ToString) -> BrokerError {
    BrokerError {
        message: cause.to_string(),
        was_interrupted: false,
    }
}

fn not_started(cause: QuorumStartError) -> BrokerError {
    BrokerError {
        was_interrupted: matches!(cause, QuorumStartError::Interrupted),
        ..error(cause)
    }
}

/// The settings of a [`Broker`] that is about to start.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BrokerBuilder {
    pub(crate) sources: Sources,
    pub(crate) cores: CoreSelection,
    /// Setting this makes a start stop waiting for other nodes.
    pub(crate) interrupted: Arc<AtomicBool>,
}

impl BrokerBuilder {
    /// Sets any key of `server.properties`.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.sources.flags.push((key.into(), value.into()));
        self
    }

    /// Where the data is kept. The default is `./hayase-data`.
    pub fn data_dir(self, path: impl AsRef<Path>) -> Self {
        self.set("log.dirs", path.as_ref().to_string_lossy())
    }

    /// Listens on `HOST:PORT`, where port 0 takes a free one. The default is `127.0.0.1:9092`.
    pub fn listen(self, address: impl fmt::Display) -> Self {
        self.set("listeners", format!("PLAINTEXT://{address}"))
    }

    /// Runs `count` shards. The default is one for each allowed core, within the CPU quota and the memory budget.
    pub fn cores(mut self, count: usize) -> Self {
        self.cores = CoreSelection::Count(count);
        self
    }

    /// Starts the broker, and returns when it can serve. In a cluster that takes a majority of the
    /// voters, and all of them the first time, so start each on a thread of its own.
    pub fn start(self) -> Result<Broker, BrokerError> {
        let (config, listeners, cores) = self.prepare()?;
        let resolved = config.resolved.clone();
        let started = Broker::start(Arc::new(config), listeners, &cores, self.interrupted);
        started.map_err(|error| BrokerError {
            message: resolved.redact(&error.message),
            ..error
        })
    }

    /// Does all the checks of a start that need no port and no data directory.
    pub(crate) fn check(&self) -> Result<(), BrokerError> {
        let (config, _, _) = self.prepare()?;
        open_remote_store(&config, 1).map(drop)
    }

    /// Returns each shard's core last.
    fn prepare(&self) -> Result<(BrokerConfig, Listeners, Vec<Option<usize>>), BrokerError> {
        let opened = config::open(self.sources.clone());
        let warnings = opened
            .as_ref()
            .map_or_else(|it| &it.warnings, |it| &it.warnings);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let Loaded {
            config, listeners, ..
        } = opened.map_err(error)?;
        let max_shards = match config.is_broker() {
            true => MemoryBudget::max_shards(&config, runtime::default_budget_bytes()),
            false => 1,
        };
        let max_shards = max_shards.min(runtime::usable_core_count());
        let cores = self
            .cores
            .place_shards(&runtime::allowed_cores(), max_shards);
        Ok((config, listeners, cores.map_err(error)?))
    }
}

/// A broker that runs inside this process, on threads of its own. Dropping it stops it.
///
/// ```
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let directory = tempfile::tempdir()?;
/// let broker = hayase::Broker::builder()
///     .data_dir(directory.path())
///     .listen("127.0.0.1:0")
///     .cores(1)
///     .start()?;
/// std::net::TcpStream::connect(broker.address())?;
/// broker.stop()?;
/// # Ok(())
/// # }
/// ```
pub struct Broker {
    monitor: Arc<BrokerMonitor>,
    watchdog: Option<Watchdog>,
    reconfigurer: Option<Reconfigurer>,
    /// Empty once the broker has stopped.
    shards: Vec<ShardThread>,
    node: Arc<Node>,
    data_dir: DataDir,
    pub(crate) addresses: Vec<SocketAddr>,
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Broker({})", self.summary())
    }
}

impl Broker {
    /// Begins with the defaults of `hayase serve`, but reads no `HAYASE_*` variable.
    pub fn builder() -> BrokerBuilder {
        BrokerBuilder::default()
    }

    /// The address of the first listener.
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Finishes the writes in progress, syncs every log and releases the data directory. In a cluster
    /// it first hands its partitions over, which takes a few seconds at most.
    ///
    /// After an error the broker has stopped all the same, and its next start runs recovery.
    pub fn stop(mut self) -> Result<(), BrokerError> {
        self.shut_down()?;
        let deregistration_reason = self.node.control.deregistration_reason();
        deregistration_reason.map_or(Ok(()), |reason| Err(error(reason)))
    }

    /// The sums over all shards.
    #[cfg(feature = "unstable-internals")]
    pub fn counters(&self) -> Counters {
        self.sum_counters()
    }

    fn sum_counters(&self) -> Counters {
        let of_shard = |shard: &ShardThread| shard.block_on(|| async { runtime::counters() });
        self.shards
            .iter()
            .map(of_shard)
            .fold(Counters::default(), |sum, next| sum + next)
    }

    /// Calls `act` if the cluster deregisters this broker. [`Broker::stop`] then returns the
    /// reason.
    pub(crate) fn on_deregistration(&self, act: impl FnOnce() + Send + 'static) {
        self.node.control.on_deregistration(act);
    }

    pub(crate) fn summary(&self) -> String {
        let shards = match self.shards.len() {
            1 => "1 shard".to_owned(),
            count => format!("{count} shards"),
        };
        let dirs = Vec::from_iter(
            self.node
                .log_dirs
                .iter()
                .map(|it| it.path.to_string_lossy()),
        );
        let (node_id, data_dir) = (self.node.config.node_id, dirs.join(","));
        format!("node {node_id}, {shards}, data in {data_dir}")
    }

    /// The data directory is opened last, so that a start that fails on a port or a limit leaves no
    /// files.
    fn start(
        config: Arc<BrokerConfig>,
        listeners: Listeners,
        cores: &[Option<usize>],
        interrupted: Arc<AtomicBool>,
    ) -> Result<Self, BrokerError> {
        let descriptors = DescriptorPool::new(runtime::raise_open_file_limit(), cores.len());
        let budget = MemoryBudget::new(&config, runtime::default_budget_bytes(), cores.len());
        let has_tls = (listeners.clients.iter()).any(|it| it.settings.protocol.has_tls());
        let default_max = budget.max_connections(has_tls);
        let connection_limiter =
            ConnectionLimiter::new(&config, default_max, descriptors).map_err(error)?;
        let remote_store = open_remote_store(&config, cores.len())?;
        let passwords = PasswordVerifier::start(&listeners).map_err(error)?;
        let shards = start_shards(&config, cores)?;
        let sockets: Vec<_> = config
            .listeners
            .iter()
            .map(|endpoint| bind(endpoint, config.is_alone(), "--listen or `listeners`"))
            .collect::<Result<_, _>>()?;
        if let Some(size_bytes) = budget.socket_buffer_bytes() {
            let fix = |socket| listener::fix_buffers(socket, size_bytes);
            sockets.iter().try_for_each(fix).map_err(error)?;
        }
        let quorum_socket = bind_controller(&config, &listeners)?;
        let addresses = sockets.iter().zip(&config.listeners);
        let addresses: io::Result<Vec<_>> = addresses.map(listener::bound_address).collect();
        let mut addresses = addresses.map_err(error)?;
        let quorum_address = quorum_socket.as_ref().and_then(|it| it.local_addr().ok());
        let for_nodes = quorum_address.filter(|_| !config.is_alone());
        for warning in
            insecure_listeners::insecure_listener_warnings(&listeners, &addresses, for_nodes)
        {
            warn!("{warning}");
        }
        let endpoints = config.advertised_endpoints(&addresses, runtime::canonical_host_name);
        addresses.extend(quorum_address.filter(|_| !config.is_broker()));
        let mailboxes: Vec<_> = shards.iter().map(|shard| shard.mailbox().clone()).collect();
        let monitor = BrokerMonitor::new(mailboxes.clone());
        let http = bind_http(&config)?.map(|socket| http::serve(monitor.clone(), socket).boxed());

        let mut data_dir = open_data_dir(&config)?;
        let clean_shutdown = data_dir.clean_shutdown_epoch().is_some();
        let start = ControlOptions {
            endpoints,
            listener: quorum_socket,
            security: listeners.quorum.clone(),
            interrupted,
            http,
        };
        let control = Control::start(config.clone(), &data_dir, start).map_err(not_started)?;
        data_dir.format_new_dirs().map_err(error)?;
        let cluster_id = control.images().borrow().public_cluster_id().to_owned();
        if let Some(given) = config.cluster_id.as_ref().filter(|it| **it != cluster_id) {
            warn!("the cluster keeps its id {cluster_id}; {given:?} would only name a new one");
        }
        if config.has_dynamic_quorum()
            && config.has_role("controller")
            && let Err(cause) = data_dir.write_meta_properties(&cluster_id)
        {
            warn!("cannot write meta.properties, which Kafka's add-controller needs: {cause}");
        }
        if remote_store.is_none() && config.is_broker() {
            check_no_tiered_topic(&control)?;
        }
        first_user::create(&config, &control).map_err(error)?;
        let (budget_mib, max_connections) = (
            budget.total_bytes >> 20,
            connection_limiter.max_connections(),
        );
        info!("memory.budget.bytes is {budget_mib} MiB, and max.connections {max_connections}");
        let node = Arc::new(Node {
            quota_tracker: SharedQuotaTracker::new(&config),
            config,
            metadata_dir: data_dir.path().to_owned(),
            log_dirs: data_dir.log_dirs().cloned().collect(),
            records_homes: data_dir.records_homes(),
            isolated_disks: isolate_disks(&data_dir),
            control,
            mailboxes,
            connection_counts: shards.iter().map(|_| AtomicUsize::new(0)).collect(),
            busy_fractions: vec![0.0; shards.len()].into(),
            budget,
            connection_limiter,
            fetch_sessions: AtomicUsize::new(0),
            share_sessions: AtomicUsize::new(0),
            replicas: Arc::default(),
            remote_store,
            listeners,
            passwords,
        });
        let mut broker = Self {
            monitor,
            watchdog: None,
            reconfigurer: None,
            shards,
            node,
            data_dir,
            addresses,
        };
        if let Err(cause) = broker.open(clean_shutdown, sockets) {
            broker.end_threads();
            return Err(cause);
        }
        if !broker.node.config.is_alone() {
            broker
                .node
                .control
                .wait_until_ready()
                .map_err(not_started)?;
        }
        broker.monitor.note_serving();
        #[cfg(feature = "unstable-internals")]
        broker.monitor.inject_fault();
        Ok(broker)
    }

    fn open(&mut self, clean_shutdown: bool, sockets: Vec<TcpListener>) -> Result<(), BrokerError> {
        let is_alone = self.node.config.is_alone();
        if !is_alone || matches!(self.node.config.http_endpoint(), Ok(Some(_))) {
            self.watchdog = Some(Watchdog::start(self.node.clone()).map_err(error)?);
        }
        self.reconfigurer = Some(Reconfigurer::start(self.node.clone()).map_err(error)?);
        let clients = Arc::<ClientSockets>::default();
        if !is_alone {
            // `Acceptor::new` makes each socket non-blocking, and its duplicate shares that flag.
            let copies: io::Result<_> = sockets.iter().map(TcpListener::try_clone).collect();
            let (control, copies) = (&self.node.control, copies.map_err(error)?);
            control.spawn(
                clients
                    .clone()
                    .refuse_while(control.refuses_clients(), copies),
            );
        }
        self.data_dir.upgrade_format().map_err(error)?;
        self.data_dir.clear_clean_shutdown().map_err(error)?;
        let view = Arc::new(View::unplaced(self.node.control.images().borrow().clone()));
        for (index, thread) in self.shards.iter().enumerate() {
            let (node, view) = (self.node.clone(), view.clone());
            thread
                .block_on(move || async move { drop(Shard::install(ShardId(index), node, view)) });
        }
        self.monitor.note_installed(self.node.clone());
        let open = move || async move {
            let first = Shard::current();
            partition::start(first.replicas.clone(), clean_shutdown).await?;
            for (index, socket) in sockets.into_iter().enumerate() {
                let endpoint = &first.config().listeners[index];
                listener::listen(&socket).map_err(|cause| {
                    io::Error::other(format!("cannot listen on {endpoint}: {cause}"))
                })?;
                runtime::spawn(listener::accept(
                    first.clone(),
                    Acceptor::new(socket)?,
                    index,
                    clients.clone(),
                ));
            }
            let mailbox = first.node.mailboxes[ShardId::FIRST.0].clone();
            first.node.control.relay_to(move |relayed| {
                mailbox.post(|| runtime::spawn(listener::serve_relayed(Shard::current(), relayed)));
            });
            balancer::start(&first);
            if !is_alone {
                runtime::spawn(partition::report_load(first.replicas.clone()));
                runtime::spawn(watchdog::report_images(first));
            }
            io::Result::Ok(())
        };
        self.shards[ShardId::FIRST.0].block_on(open).map_err(error)
    }

    fn shut_down(&mut self) -> Result<(), BrokerError> {
        let Some(first) = self.shards.get(ShardId::FIRST.0) else {
            return Ok(());
        };
        self.monitor.note_stopping();
        if !self.node.config.is_alone() {
            self.node.control.controlled_shutdown();
            first.block_on(|| shard::drain(Shard::current()));
        }
        let outcome = first.block_on(|| partition::stop(Shard::current().replicas.clone()));
        let Counters {
            file_syncs,
            messages,
            ..
        } = self.sum_counters();
        info!("stopping after {file_syncs} syncs and {messages} messages between threads");
        self.end_threads();
        match outcome {
            CloseOutcome::Clean => {
                let marked = self
                    .data_dir
                    .mark_clean_shutdown(self.node.control.broker_epoch());
                if let Err(error) = marked {
                    warn!("every log is synced, but that could not be noted: {error}");
                }
                Ok(())
            }
            CloseOutcome::NeedsRecovery => Ok(()),
            CloseOutcome::NotSynced => Err(error(
                "not every log could be synced; the next start will recover them",
            )),
        }
    }

    fn end_threads(&mut self) {
        (self.watchdog, self.reconfigurer) = (None, None);
        self.shards.clear();
        self.node.remote_store.iter().for_each(Bucket::stop);
        self.node.control.stop();
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            warn!("{error}");
        }
    }
}

/// A URL is checked even if it is not used, since DescribeConfigs would show a credential in it.
fn open_remote_store(config: &BrokerConfig, shards: usize) -> Result<Option<Bucket>, BrokerError> {
    let opened = (config.remote_storage_url.as_ref()).map(|url| Bucket::open(url, shards));
    let bucket = opened
        .transpose()
        .map_err(|it| error(format!("remote.log.storage.url: {it}")))?;
    Ok(bucket.filter(|_| config.remote_storage_system_enable))
}

fn check_no_tiered_topic(control: &Control) -> Result<(), BrokerError> {
    let image = control.images().borrow().clone();
    let Some(topic) = image.topics().find(|it| it.config.is_tiered) else {
        return Ok(());
    };
    control.stop();
    Err(error(format!(
        "the topic {} is tiered, so remote.log.storage.system.enable must be true",
        topic.name
    )))
}

fn open_data_dir(config: &BrokerConfig) -> Result<DataDir, BrokerError> {
    let only_metadata_dir = [config.metadata_dir().to_owned()];
    let log_dirs = match config.is_broker() {
        true => &config.log_dirs[..],
        false => &only_metadata_dir,
    };
    let data_dir = DataDir::open_all(config.metadata_dir(), log_dirs, config.node_id);
    let data_dir = data_dir.map_err(error)?;
    for dir in data_dir.log_dirs() {
        if let Some(problem) = &dir.problem {
            let path = dir.path.display();
            error!("the directory {path} is offline until the next start: {problem}");
        }
    }
    Ok(data_dir)
}

fn isolate_disks(data_dir: &DataDir) -> Vec<Arc<IsolatedDisk>> {
    let has_several = data_dir.log_dirs().count() > 1;
    let dirs = data_dir.log_dirs().filter(|_| has_several);
    let devices = dirs.map(|dir| match dir.problem {
        None => BlockDevice::under(&dir.path).ok(),
        Some(_) => None,
    });
    devices.map(IsolatedDisk::new).collect()
}

fn start_shards(
    config: &BrokerConfig,
    cores: &[Option<usize>],
) -> Result<Vec<ShardThread>, BrokerError> {
    let mode = match config.io_mode {
        config::IoMode::Auto => IoMode::Auto,
        config::IoMode::Uring => IoMode::Uring,
        config::IoMode::Syscall => IoMode::Syscall,
        config::IoMode::Epoll => IoMode::Epoll,
    };
    let group = ShardGroup::start("hayase-shard", cores, mode).map_err(error)?;
    if let Some(refusal) = group.ring_refusal {
        info!("running on epoll, since {refusal}");
    }
    Ok(group.shards)
}

fn bind(endpoint: &Endpoint, listen: bool, setting: &str) -> Result<TcpListener, BrokerError> {
    listener::bind(endpoint, listen).map_err(|cause| {
        let advice = match cause.kind() {
            io::ErrorKind::AddrInUse => "Stop the program that has the port, or choose another",
            io::ErrorKind::PermissionDenied => "Choose a port above 1023",
            _ => "Choose an address that this machine has",
        };
        error(format!(
            "cannot listen on {endpoint}: {cause}. {advice} with {setting}"
        ))
    })
}

/// A lone broker has that listener only for Kafka's tools, and serves without it.
fn bind_controller(
    config: &BrokerConfig,
    listeners: &Listeners,
) -> Result<Option<TcpListener>, BrokerError> {
    let Some(endpoint) = config.controller_listener() else {
        return Ok(None);
    };
    if !listeners.has_controller_listener {
        info!(
            "{endpoint} stays closed, since it would be a way around the other listeners' logins"
        );
        return Ok(None);
    }
    match bind(&endpoint, true, "`controller.quorum.voters` or `listeners`") {
        Err(error) if config.is_alone() => {
            warn!("{error}");
            Ok(None)
        }
        bound => bound.map(Some),
    }
}

fn bind_http(config: &BrokerConfig) -> Result<Option<TcpListener>, BrokerError> {
    let Some(endpoint) = config.http_endpoint().map_err(error)? else {
        return Ok(None);
    };
    let socket = bind(&endpoint, true, "--http or `http.address`")?;
    socket.set_nonblocking(true).map_err(error)?;
    let address = socket.local_addr().map_err(error)?;
    info!("metrics are at http://{address}/metrics");
    Ok(Some(socket))
}
