//! The control thread: it takes commands one at a time, commits what the controller decides, and
//! publishes each new image.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use tokio::sync::{mpsc, oneshot, watch};

use super::journal::RESERVE_BYTES;
use super::types::RaftId;
use super::voter::Voter;
use crate::config::{BrokerConfig, Endpoint};
use crate::metadata::{
    Applicant, ClusterImage, Command, Controller, Decision, ImageVersion, Outcome,
};
use crate::protocol::{ErrorCode, TopicId};
use crate::storage::DataDir;

/// The part of the reserve that only starts may use: enough for a hundred of them.
const START_RESERVE_BYTES: u64 = 64 << 10;

/// Why a command got no outcome.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ControlError {
    #[error("nothing was changed, because the metadata cannot be written: {0}")]
    NotWritten(String),
    #[error("the change may or may not have been made, because writing the metadata failed: {0}")]
    Unknown(String),
    #[error("the broker is stopping")]
    Stopped,
}

impl ControlError {
    /// Every one of these tells a client that it may try again.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::NotWritten(_) => ErrorCode::KafkaStorageError,
            Self::Unknown(_) => ErrorCode::RequestTimedOut,
            Self::Stopped => ErrorCode::NotController,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("metadata file {}: {cause}", path.display())]
pub struct StartError {
    path: PathBuf,
    cause: io::Error,
}

type Answer = Result<(Outcome, ImageVersion), ControlError>;
type Images = watch::Receiver<Arc<ClusterImage>>;

enum Message {
    Submit(Command, oneshot::Sender<Answer>),
    Stop,
}

/// The handle of the control thread. Dropping it stops the thread.
#[derive(Debug)]
pub struct Control {
    /// Unbounded, since each sender waits for its answer and connections bound the senders.
    inbox: mpsc::UnboundedSender<Message>,
    images: Images,
    broker_epoch: i64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Control {
    /// Blocks until the metadata is loaded and this run of the broker is registered in it.
    pub fn start(
        config: Arc<BrokerConfig>,
        data_dir: &DataDir,
        endpoints: Vec<Endpoint>,
    ) -> Result<Self, StartError> {
        let node = config.node_id;
        let id = RaftId {
            node,
            directory: data_dir.id(),
        };
        let worker = Worker {
            path: data_dir.metadata_path(),
            id,
            config,
            voter: None,
        };
        let failed = |cause| StartError {
            path: data_dir.metadata_path(),
            cause,
        };
        let (inbox, messages) = mpsc::unbounded_channel();
        let (started, has_started) = std::sync::mpsc::channel();
        let run = move || match tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
        {
            Ok(runtime) => runtime.block_on(worker.run(&endpoints, messages, started)),
            Err(error) => drop(started.send(Err(error))),
        };
        let thread = std::thread::Builder::new()
            .name("control".into())
            .spawn(run)
            .map_err(failed)?;
        match has_started
            .recv()
            .unwrap_or_else(|error| Err(io::Error::other(error)))
        {
            Ok(images) => {
                let broker_epoch = images
                    .borrow()
                    .broker(node)
                    .map_or(-1, |broker| broker.epoch());
                Ok(Self {
                    inbox,
                    images,
                    broker_epoch,
                    thread: Mutex::new(Some(thread)),
                })
            }
            Err(cause) => {
                // The data directory must not be unlocked while the thread may still write.
                let _ = thread.join();
                Err(failed(cause))
            }
        }
    }

    /// The latest image. Each is published before the command that led to it is answered.
    pub fn images(&self) -> Images {
        self.images.clone()
    }

    /// The epoch under which this run is registered.
    pub fn broker_epoch(&self) -> i64 {
        self.broker_epoch
    }

    /// The node that leads the quorum.
    pub fn controller(&self) -> Option<crate::protocol::NodeId> {
        self.images
            .borrow()
            .brokers()
            .next()
            .map(|broker| broker.id)
    }

    /// Queues `command` at once. The answer comes when its effect is on disk, with the version of
    /// the first image that has it. Any executor can wait for it.
    pub fn submit(&self, command: Command) -> impl Future<Output = Answer> + Send + use<> {
        let (reply, answer) = oneshot::channel();
        // If the thread is gone the reply is dropped with the message, which gives `Stopped`.
        let _ = self.inbox.send(Message::Submit(command, reply));
        async { answer.await.unwrap_or(Err(ControlError::Stopped)) }
    }

    /// Blocks until the commands already queued are done and the thread has ended.
    pub fn stop(&self) {
        let _ = self.inbox.send(Message::Stop);
        let thread = self.thread.lock().ok().and_then(|mut thread| thread.take());
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the control thread panicked");
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Worker {
    path: PathBuf,
    id: RaftId,
    config: Arc<BrokerConfig>,
    /// Absent after a failed write, until the journal has been opened again.
    voter: Option<Voter>,
}

impl Worker {
    async fn run(
        mut self,
        endpoints: &[Endpoint],
        mut messages: mpsc::UnboundedReceiver<Message>,
        started: std::sync::mpsc::Sender<io::Result<Images>>,
    ) {
        match self.register(endpoints).await {
            Err(error) => drop(started.send(Err(error))),
            Ok(image) => {
                let (images, receiver) = watch::channel(Arc::new(image));
                let _ = started.send(Ok(receiver));
                while let Some(Message::Submit(command, reply)) = messages.recv().await {
                    let answer = self.execute(&command, &images).await;
                    if let Err(error) = &answer {
                        tracing::warn!("{}: {error}", self.path.display());
                    }
                    let _ = reply.send(answer);
                }
            }
        }
        self.stop_voter().await;
    }

    async fn voter(&mut self) -> io::Result<&mut Voter> {
        let voter = match self.voter.take() {
            Some(voter) => voter,
            None => {
                Voter::start(
                    &self.path,
                    self.id,
                    ClusterImage::empty(self.config.clone()),
                )
                .await?
            }
        };
        Ok(self.voter.insert(voter))
    }

    async fn stop_voter(&mut self) {
        if let Some(voter) = self.voter.take() {
            voter.stop().await;
        }
    }

    async fn register(&mut self, endpoints: &[Endpoint]) -> io::Result<ClusterImage> {
        let (config, directory) = (self.config.clone(), self.id.directory);
        let voter = self.voter().await?;
        let run = uuid::Uuid::new_v4();
        let command = Command::Register(Applicant::new(&config, directory, run, endpoints.into()));
        let image = voter.image();
        let Decision { records, .. } =
            Controller::new(&image, 0).decide(&image, &command, 0, TopicId::random);
        voter.commit(records, 0).await.map_err(io::Error::other)?;
        Ok(voter.image())
    }

    async fn execute(
        &mut self,
        command: &Command,
        images: &watch::Sender<Arc<ClusterImage>>,
    ) -> Answer {
        let publish = |image: ClusterImage| {
            if image.version() > images.borrow().version() {
                images.send_replace(Arc::new(image));
            }
        };
        let voter = self
            .voter()
            .await
            .map_err(|error| ControlError::NotWritten(error.to_string()))?;
        let image = voter.image();
        let Decision { records, outcome } =
            Controller::new(&image, 0).decide(&image, command, 0, TopicId::random);
        // Reopening may have found a change whose write had seemed to fail.
        publish(image);
        if !records.is_empty() {
            match voter.commit(records, spare_bytes(command)).await {
                Ok(()) => publish(voter.image()),
                Err(error @ ControlError::Unknown(_)) => {
                    self.stop_voter().await;
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
        Ok((outcome, images.borrow().version()))
    }
}

/// How much of the journal's reserve a command must leave unused when the disk is full.
fn spare_bytes(command: &Command) -> u64 {
    match command {
        Command::CreateTopics { .. } | Command::CreatePartitions { .. } => RESERVE_BYTES,
        // Deleting a topic and shortening retention are how an operator makes room.
        _ => START_RESERVE_BYTES,
    }
}
