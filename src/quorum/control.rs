//! The control thread, and the handle through which the rest of the broker reaches it.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use futures_lite::future::Boxed;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use super::decisions::{CommandResult, QuorumController};
use super::description::QuorumDescription;
use super::error::{ControlError, QuorumStartError};
use super::import::Import;
use super::lifecycle::{self, BrokerLifecycle};
use super::lock::lock;
use super::relay::{Relay, RelayedConnection};
use super::state::QuorumState;
use super::types::RaftId;
use super::wire::VoterChange;
use super::{journal_check, peers, server};
use crate::clock::Clock;
use crate::config::{BrokerConfig, Endpoint};
use crate::metadata::{ClusterImage, Command, Refusal, RegistrationRequest};
use crate::protocol::NodeId;
use crate::runtime::DiskSample;
use crate::runtime::canonical_host_name;
use crate::security::Listener;
use crate::storage::DataDir;
use crate::storage::data_dir::names::IMPORT;

/// How often a start that waits for other nodes checks `interrupted`.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// What the control thread needs besides the settings and the data directory.
#[derive(Default)]
pub struct ControlOptions {
    /// The advertised listeners.
    pub endpoints: Vec<Endpoint>,
    /// Bound to the controller listener. A lone broker may have none.
    pub listener: Option<TcpListener>,
    /// The security settings of that listener, for accepting other nodes and for connecting to
    /// them.
    pub security: Arc<Listener>,
    /// Set to give up waiting for other nodes.
    pub interrupted: Arc<AtomicBool>,
    /// The HTTP server. It runs for the whole life of the control thread, so it also answers while
    /// the node is joining.
    pub http: Option<Boxed<()>>,
}

/// The handle of the control thread. Dropping it stops the thread.
pub struct Control {
    pub(super) lifecycle: Arc<BrokerLifecycle>,
    thread: ControlThread,
}

struct ControlThread {
    runtime: Handle,
    relay: Arc<Relay>,
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
    /// A lone broker waits for nothing but its disk, and so is never interrupted.
    interrupted: Arc<AtomicBool>,
}

impl Control {
    /// Blocks until this broker is registered, and its image has the registration.
    pub fn start(
        config: Arc<BrokerConfig>,
        data_dir: &DataDir,
        options: ControlOptions,
    ) -> Result<Self, QuorumStartError> {
        journal_check::check(data_dir, config.is_alone())?;
        let import_error = |cause| {
            let path = data_dir.path().join(IMPORT);
            QuorumStartError::Metadata { path, cause }
        };
        let import = Import::read(data_dir.path()).map_err(import_error)?;
        let has_import = import.is_some();
        if let Some(import) = import.as_ref().filter(|_| config.is_alone()) {
            import.found_alone(data_dir).map_err(import_error)?;
        }
        let mut address = String::new();
        let mut interrupted = Arc::default();
        if let Some(listener) = &options.listener {
            listener.set_nonblocking(true)?;
            let bound_port = listener.local_addr()?.port();
            let (host, port) =
                config.controller_address(bound_port, &options.endpoints, canonical_host_name);
            address = peers::address(&host, port);
        }
        if !config.is_alone() {
            interrupted = options.interrupted;
        }
        let request = RegistrationRequest {
            clean_shutdown_epoch: data_dir.clean_shutdown_epoch(),
            ..RegistrationRequest::new(&config, data_dir.id(), Uuid::new_v4(), options.endpoints)
        };
        let quorum = Arc::new(QuorumState::new(
            config,
            data_dir,
            address,
            options.security,
            import,
        ));
        let controller = Arc::new(QuorumController::new(quorum));
        let (thread, has_opened) =
            ControlThread::start(controller.clone(), options.listener, interrupted)?;
        if let Some(http) = options.http {
            thread.runtime.spawn(http);
        }
        let lifecycle = thread.wait_for(async move {
            has_opened
                .await
                .unwrap_or(Err(QuorumStartError::Interrupted))?;
            let broker_epoch = lifecycle::register(&controller, request).await?;
            let lifecycle = Arc::new(BrokerLifecycle::new(controller, broker_epoch));
            if !lifecycle.quorum.config.is_alone() {
                tokio::spawn(lifecycle.clone().run_heartbeats());
            }
            let config = &lifecycle.quorum.config;
            if config.controller_quorum_auto_join_enable
                && config.has_dynamic_quorum()
                && config.has_role("controller")
            {
                tokio::spawn(lifecycle.controller.clone().become_voter());
            }
            lifecycle.quorum.start_comparing_clocks().await;
            Ok(lifecycle)
        })?;
        if has_import {
            Import::remove(data_dir.path()).map_err(import_error)?;
        }
        Ok(Self { lifecycle, thread })
    }

    /// The latest image. Each is published before the command that led to it is answered.
    pub fn images(&self) -> watch::Receiver<Arc<ClusterImage>> {
        self.lifecycle.quorum.images.subscribe()
    }

    pub fn clock(&self) -> &Clock {
        &self.lifecycle.quorum.clock
    }

    /// The broker epoch of this process's registration.
    pub fn broker_epoch(&self) -> i64 {
        self.lifecycle.broker_epoch
    }

    /// The last controller that this node has heard of.
    pub fn controller(&self) -> Option<NodeId> {
        self.lifecycle.quorum.leader().map(|leader| leader.node)
    }

    /// Raft's term, or 0 while Raft is not running, and whether this node is the controller in it.
    pub fn term(&self) -> (u64, bool) {
        let quorum = &self.lifecycle.quorum;
        let term = quorum.member().map(|it| it.metrics().vote.leader_id.term);
        (term.unwrap_or_default(), quorum.leader_lease().is_ok())
    }

    /// Runs `task` on the control thread, which never blocks on a shard or on the disk.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.thread.runtime.spawn(task);
    }

    /// Sends `command` to the controller at once. The future completes when the change is
    /// committed, and gives the version of an image that has it. Any executor can poll it.
    pub fn submit(&self, command: Command) -> impl Future<Output = CommandResult> + Send + use<> {
        self.ask(self.lifecycle.controller.clone().submit(command))
    }

    /// The controller's view of the quorum.
    pub fn describe(
        &self,
    ) -> impl Future<Output = Result<QuorumDescription, ControlError>> + Send + use<> {
        self.ask(self.lifecycle.controller.clone().describe())
    }

    pub fn change_voter(
        &self,
        change: VoterChange,
    ) -> impl Future<Output = Result<Result<(), Refusal>, ControlError>> + Send + use<> {
        self.ask(
            self.lifecycle
                .controller
                .clone()
                .request_voter_change(change),
        )
    }

    /// Each voter that has a controller listener, with its host and port.
    pub fn voters(&self) -> Vec<(NodeId, String, u16)> {
        let located = |(id, address): (RaftId, String)| {
            peers::split_address(&address).map(|(host, port)| (id.node, host, port))
        };
        (self
            .lifecycle
            .quorum
            .voters()
            .into_iter()
            .filter_map(located))
        .collect()
    }

    /// The same for the voters of `quorum`, which this node may not have heard of yet.
    pub fn voters_of(&self, quorum: &QuorumDescription) -> Vec<(NodeId, String, u16)> {
        let known = self.voters();
        let voters = quorum.members.iter().filter(|member| member.is_voter);
        let located = voters.filter_map(|voter| {
            let node = voter.id.node;
            let given =
                || peers::split_address(&voter.address).map(|(host, port)| (node, host, port));
            known.iter().find(|it| it.0 == node).cloned().or_else(given)
        });
        located.collect()
    }

    /// From now on, `serve` gets the connections on the controller listener that speak Kafka's protocol.
    pub fn relay_to(&self, serve: impl Fn(RelayedConnection) + Send + Sync + 'static) {
        _ = self.thread.relay.receiver.set(Box::new(serve));
    }

    fn ask<T, F>(&self, work: F) -> impl Future<Output = F::Output> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, ControlError>> + Send + 'static,
    {
        let task = self.thread.runtime.spawn(work);
        async { task.await.unwrap_or(Err(ControlError::Stopped)) }
    }

    /// Records that the shards have applied `image`. The first call lets this broker be unfenced.
    pub fn note_applied(&self, image: Arc<ClusterImage>) {
        self.lifecycle.note_applied(image);
    }

    /// The last time, on the monotonic clock, at which the shards' metadata was known to be up to
    /// date with the controller's.
    pub fn confirmed_ms(&self) -> i64 {
        (self.lifecycle.confirmed_ms).load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Records that every shard and the disk still worked `age` ago. Heartbeats stop when this call
    /// is overdue.
    pub fn note_progress(&self, age: Duration) {
        self.lifecycle.note_progress(age);
    }

    /// Has this broker fenced whenever `sample` shows that its disk hangs.
    pub fn watch_disk(&self, sample: impl Fn() -> DiskSample + Send + 'static) {
        self.spawn(self.lifecycle.quorum.clone().time_disk(sample));
        self.spawn(self.lifecycle.clone().fence_self_when_hung());
    }

    /// True while this broker is fenced because its disk hangs, and so must disconnect its clients.
    pub fn refuses_clients(&self) -> watch::Receiver<bool> {
        self.lifecycle.refuses_clients.subscribe()
    }

    /// Whether the disk hangs, or [`Self::note_progress`] is overdue.
    pub fn is_stalled(&self) -> bool {
        self.lifecycle.is_hung()
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn pretend_stall(&self) {
        self.lifecycle.pretend_stall();
    }

    /// Blocks until this broker is unfenced and, if it is a listed voter, votes.
    pub fn wait_until_ready(&self) -> Result<(), QuorumStartError> {
        self.thread.wait_for(self.lifecycle.clone().ready())
    }

    /// Why the controller no longer accepts this registration, after which the broker can only
    /// stop.
    pub fn deregistration_reason(&self) -> Option<String> {
        self.lifecycle.deregistration_reason()
    }

    /// Calls `act` on the control thread once there is a [`Control::deregistration_reason`].
    pub fn on_deregistration(&self, act: impl FnOnce() + Send + 'static) {
        let lifecycle = self.lifecycle.clone();
        (self.thread.runtime).spawn(lifecycle.after_deregistration(Box::new(act)));
    }

    /// Moves the leadership of this node's partitions, and of the quorum, to other nodes. Blocks
    /// for a few seconds at most.
    pub fn controlled_shutdown(&self) {
        let task = self
            .thread
            .runtime
            .spawn(self.lifecycle.clone().controlled_shutdown());
        // The task fails only if the thread has ended, and then there is nothing to shut down.
        let _ = futures_lite::future::block_on(task);
    }

    /// Blocks until the thread has ended.
    pub fn stop(&self) {
        self.thread.stop();
    }
}

type HasOpened = oneshot::Receiver<Result<(), QuorumStartError>>;

impl ControlThread {
    fn start(
        controller: Arc<QuorumController>,
        listener: Option<TcpListener>,
        interrupted: Arc<AtomicBool>,
    ) -> Result<(Self, HasOpened), QuorumStartError> {
        let (quorum, relay) = (controller.quorum.clone(), Arc::<Relay>::default());
        let mut builder = tokio::runtime::Builder::new_current_thread();
        if listener.is_some() || quorum.config.http_address.is_some() {
            builder.enable_io();
        }
        let runtime = builder.enable_time().build()?;
        let listener = {
            let _context = runtime.enter();
            let listener = listener.map(tokio::net::TcpListener::from_std);
            listener.transpose()?
        };
        let (handle, listeners_relay) = (runtime.handle().clone(), relay.clone());
        let ((stop, must_stop), (opened, has_opened)) = (oneshot::channel(), oneshot::channel());
        let run = async move {
            let member = match quorum.start_member().await {
                Ok(member) => member,
                Err(cause) => {
                    let path = quorum.path.clone();
                    let _ = opened.send(Err(QuorumStartError::Metadata { path, cause }));
                    // The runtime must stay alive until the error has been received.
                    return drop(must_stop.await);
                }
            };
            let _ = opened.send(Ok(()));
            tokio::spawn(controller.clone().run_timers());
            if let Some(listener) = listener {
                tokio::spawn(server::serve(controller.clone(), listeners_relay, listener));
            }
            if !quorum.config.is_alone() {
                tokio::spawn(controller.clone().manage_membership());
                tokio::spawn(controller.clone().finalize_format());
            }
            tokio::select! {
                () = quorum.supervise(member) => {}
                _ = must_stop => {}
            }
            quorum.stop_member("it is stopping".into()).await;
            quorum.clock_file.save(&quorum.clock);
        };
        let builder = std::thread::Builder::new().name("control".into());
        let thread = builder.spawn(move || runtime.block_on(run))?;
        let thread = Self {
            runtime: handle,
            relay,
            running: Mutex::new(Some((stop, thread))),
            interrupted,
        };
        Ok((thread, has_opened))
    }

    /// Runs a step of the start on the control thread, and blocks until it ends or the start is
    /// interrupted.
    fn wait_for<T: Send + 'static>(
        &self,
        step: impl Future<Output = Result<T, QuorumStartError>> + Send + 'static,
    ) -> Result<T, QuorumStartError> {
        let (done, result) = mpsc::channel();
        (self.runtime).spawn(async move { drop(done.send(step.await)) });
        loop {
            match result.recv_timeout(INTERRUPT_INTERVAL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) if !self.interrupted.load(Ordering::Relaxed) => {}
                Err(RecvTimeoutError::Timeout) => return Err(QuorumStartError::Interrupted),
                Err(error) => return Err(std::io::Error::other(error).into()),
            }
        }
    }

    fn stop(&self) {
        let Some((stop, thread)) = lock(&self.running).take() else {
            return;
        };
        drop(stop);
        if thread.join().is_err() {
            tracing::error!("the control thread panicked");
        }
    }
}

/// The data directory must not be unlocked while the thread may still write.
impl Drop for ControlThread {
    fn drop(&mut self) {
        self.stop();
    }
}
