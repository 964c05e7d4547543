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

use super::describe::QuorumDescription;
use super::error::{ControlError, QuorumStartError};
use super::office::Answer;
use super::plane::Plane;
use super::session::{self, Session};
use super::stall_timer::DiskSample;
use super::{lock, peers, server, state_file};
use crate::clock::Clock;
use crate::config::{BrokerConfig, Endpoint};
use crate::metadata::{ClusterImage, Command, RegistrationRequest};
use crate::protocol::NodeId;
use crate::security::Listener;
use crate::storage::DataDir;

/// How often a start that waits for other nodes looks whether it was interrupted.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// What a node brings to its start, beside its settings and its data directory.
#[derive(Default)]
pub struct ControlOptions {
    /// What clients are told.
    pub endpoints: Vec<Endpoint>,
    /// Bound to the controller listener. A lone broker has none.
    pub listener: Option<TcpListener>,
    /// What that listener demands, and how to get in at those of the other nodes.
    pub security: Arc<Listener>,
    /// Set to give up waiting for other nodes.
    pub interrupted: Arc<AtomicBool>,
    /// Runs on the control thread for as long as that does, and so also while the node is joining.
    pub http: Option<Boxed<()>>,
}

/// The handle of the control thread. Dropping it stops the thread.
pub struct Control {
    pub(super) session: Arc<Session>,
    thread: Thread,
}

struct Thread {
    runtime: Handle,
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
    /// A lone broker waits for nothing but its disk, and so is never interrupted.
    interrupted: Arc<AtomicBool>,
}

impl Control {
    /// Blocks until this run of the broker is registered, and the image has the registration.
    pub fn start(
        config: Arc<BrokerConfig>,
        data_dir: &DataDir,
        start: ControlOptions,
    ) -> Result<Self, QuorumStartError> {
        state_file::check(data_dir, config.is_alone())?;
        let mut address = String::new();
        let mut interrupted = Arc::default();
        if let Some(listener) = &start.listener {
            listener.set_nonblocking(true)?;
            let bound_port = listener.local_addr()?.port();
            let (host, port) = config.controller_address(bound_port, &start.endpoints);
            (address, interrupted) = (peers::address(&host, port), start.interrupted);
        }
        let applicant = RegistrationRequest {
            clean_shutdown_epoch: data_dir.clean_shutdown_epoch(),
            ..RegistrationRequest::new(&config, data_dir.id(), Uuid::new_v4(), start.endpoints)
        };
        let plane = Arc::new(Plane::new(config, data_dir, address, start.security));
        let (thread, has_opened) = Thread::start(plane.clone(), start.listener, interrupted)?;
        if let Some(http) = start.http {
            thread.runtime.spawn(http);
        }
        let session = thread.wait_for(async move {
            has_opened
                .await
                .unwrap_or(Err(QuorumStartError::Interrupted))?;
            let broker_epoch = session::register(&plane, applicant).await?;
            let session = Arc::new(Session::new(plane, broker_epoch));
            if !session.plane.config.is_alone() {
                tokio::spawn(session.clone().keep());
            }
            session.plane.start_comparing_clocks().await;
            Ok(session)
        })?;
        Ok(Self { session, thread })
    }

    /// The latest image. Each is published before the command that led to it is answered.
    pub fn images(&self) -> watch::Receiver<Arc<ClusterImage>> {
        self.session.plane.images.subscribe()
    }

    pub fn clock(&self) -> &Clock {
        &self.session.plane.clock
    }

    /// The epoch under which this run is registered.
    pub fn broker_epoch(&self) -> i64 {
        self.session.broker_epoch
    }

    /// The last controller that this node has heard of.
    pub fn controller(&self) -> Option<NodeId> {
        self.session.plane.leader().map(|leader| leader.node)
    }

    /// Raft's term, or 0 while Raft is not running, and whether this node is the controller in it.
    pub fn term(&self) -> (u64, bool) {
        let plane = &self.session.plane;
        let term = plane.member().map(|it| it.metrics().vote.leader_id.term);
        (term.unwrap_or_default(), plane.mandate().is_ok())
    }

    /// Runs `task` on the control thread, which no shard and no disk holds up.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.thread.runtime.spawn(task);
    }

    /// Sends `command` on its way at once. The answer comes when a majority has its effect on disk,
    /// with the version of an image that has it. Any executor can wait for it.
    pub fn submit(&self, command: Command) -> impl Future<Output = Answer> + Send + use<> {
        self.ask(self.session.plane.clone().submit(command))
    }

    /// The controller's view of the quorum.
    pub fn describe(
        &self,
    ) -> impl Future<Output = Result<QuorumDescription, ControlError>> + Send + use<> {
        self.ask(self.session.plane.clone().describe())
    }

    fn ask<T, F>(&self, work: F) -> impl Future<Output = F::Output> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, ControlError>> + Send + 'static,
    {
        let task = self.thread.runtime.spawn(work);
        async { task.await.unwrap_or(Err(ControlError::Stopped)) }
    }

    /// Says that the shards have applied `image`. The first call lets this broker be unfenced.
    pub fn note_applied(&self, image: Arc<ClusterImage>) {
        self.session.note_applied(image);
    }

    /// When, on the steady clock, the shards' metadata was last known to be the controller's.
    pub fn confirmed_ms(&self) -> i64 {
        (self.session.confirmed_ms).load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Says that every shard and the disk still worked `age` ago. Heartbeats stop when this is overdue.
    pub fn note_progress(&self, age: Duration) {
        self.session.note_progress(age);
    }

    /// Takes this broker out of service whenever `sample` shows that its disk hangs.
    pub fn watch_disk(&self, sample: impl Fn() -> DiskSample + Send + 'static) {
        self.spawn(self.session.plane.clone().time_disk(sample));
        self.spawn(self.session.clone().step_down_when_hung());
    }

    /// Holds while others have taken over from this broker because its disk hangs.
    pub fn refuses_clients(&self) -> watch::Receiver<bool> {
        self.session.refuses_clients.subscribe()
    }

    /// Whether the disk hangs, or [`Self::note_progress`] is overdue.
    pub fn is_stalled(&self) -> bool {
        self.session.is_hung()
    }

    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn pretend_stall(&self) {
        self.session.pretend_stall();
    }

    /// Blocks until this broker is unfenced, and votes if it is to.
    pub fn wait_until_ready(&self) -> Result<(), QuorumStartError> {
        self.thread.wait_for(self.session.clone().ready())
    }

    /// Why the controller no longer knows this run, after which the broker can only stop.
    pub fn deregistration_reason(&self) -> Option<String> {
        self.session.deregistration_reason()
    }

    /// Calls `act` on the control thread once there is a [`Control::deregistration_reason`].
    pub fn on_deregistration(&self, act: impl FnOnce() + Send + 'static) {
        let session = self.session.clone();
        (self.thread.runtime).spawn(session.after_deregistration(Box::new(act)));
    }

    /// Blocks, for a few seconds at most, until other nodes lead this one's partitions and the quorum.
    pub fn controlled_shutdown(&self) {
        let task = self
            .thread
            .runtime
            .spawn(self.session.clone().controlled_shutdown());
        // It fails only if the thread has ended, and then there is nothing to hand over.
        let _ = futures_lite::future::block_on(task);
    }

    /// Blocks until the thread has ended.
    pub fn stop(&self) {
        self.thread.stop();
    }
}

type HasOpened = oneshot::Receiver<Result<(), QuorumStartError>>;

impl Thread {
    fn start(
        plane: Arc<Plane>,
        listener: Option<TcpListener>,
        interrupted: Arc<AtomicBool>,
    ) -> Result<(Self, HasOpened), QuorumStartError> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        if listener.is_some() || plane.config.http_address.is_some() {
            builder.enable_io();
        }
        let runtime = builder.enable_time().build()?;
        let listener = {
            let _context = runtime.enter();
            let listener = listener.map(tokio::net::TcpListener::from_std);
            listener.transpose()?
        };
        let handle = runtime.handle().clone();
        let ((stop, must_stop), (opened, has_opened)) = (oneshot::channel(), oneshot::channel());
        let run = async move {
            let member = match plane.start_member().await {
                Ok(member) => member,
                Err(cause) => {
                    let path = plane.path.clone();
                    let _ = opened.send(Err(QuorumStartError::Metadata { path, cause }));
                    // The runtime must live until that has been read.
                    return drop(must_stop.await);
                }
            };
            let _ = opened.send(Ok(()));
            tokio::spawn(plane.clone().govern());
            if let Some(listener) = listener {
                tokio::spawn(server::serve(plane.clone(), listener));
                tokio::spawn(plane.clone().keep_roster());
            }
            tokio::select! {
                () = plane.supervise(member) => {}
                _ = must_stop => {}
            }
            plane.stop_member("it is stopping".into()).await;
            plane.clock_file.save(&plane.clock);
        };
        let builder = std::thread::Builder::new().name("control".into());
        let thread = builder.spawn(move || runtime.block_on(run))?;
        let thread = Self {
            runtime: handle,
            running: Mutex::new(Some((stop, thread))),
            interrupted,
        };
        Ok((thread, has_opened))
    }

    /// Runs a step of the start on the thread.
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
impl Drop for Thread {
    fn drop(&mut self) {
        self.stop();
    }
}
