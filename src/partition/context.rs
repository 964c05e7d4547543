//! What the replicas of one manager share: the environment, the metadata, limits on concurrent disk
//! work, and queues to the manager's background tasks.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::env::Environment;
use super::rejected_batches::RejectedFirstBatches;
use super::throttle::Throttles;
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, ImageVersion, ReplicaFailure};
use crate::protocol::{NodeId, Offset, PartitionId};
use crate::replication::IsrProposal;
use crate::runtime::{Receiver, Semaphore, Sender, Signal, oneshot};
use crate::storage::LogError;
use crate::storage::journal::{Journal, JournalLimits};

const CONCURRENT_OPENS: usize = 8;
const CONCURRENT_MENDS: usize = 4;

/// What all managers of a broker share across threads.
#[derive(Default)]
pub struct SharedState {
    pub(super) throttles: Throttles,
    pub(super) rejected_first_batches: RejectedFirstBatches,
}

pub struct ManagerConfig {
    pub broker: Arc<BrokerConfig>,
    pub data_dir: PathBuf,
    /// This manager's number, from 0, and how many the broker has.
    pub index: usize,
    pub count: usize,
    /// This manager's part of the memory budget for compaction.
    pub compaction_bytes: usize,
    pub journal: JournalLimits,
    pub shared: Arc<SharedState>,
}

/// Items for one background task, which takes all that have gathered at once.
pub(super) struct WorkQueue<T> {
    items: RefCell<Vec<T>>,
    filled: Signal,
}

impl<T> Default for WorkQueue<T> {
    fn default() -> Self {
        Self {
            items: RefCell::default(),
            filled: Signal::default(),
        }
    }
}

impl<T> WorkQueue<T> {
    pub fn push(&self, item: T) {
        self.items.borrow_mut().push(item);
        self.filled.notify();
    }

    pub async fn take(&self) -> Vec<T> {
        let is_filled = || !self.items.borrow().is_empty();
        self.filled.wait_until(is_filled).await;
        self.items.take()
    }
}

/// When the checkpoint files are to be written, least urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CheckpointWrite {
    /// In the background.
    Soon,
    /// Now, if the files still have an entry for a partition that is gone.
    IfStale,
    Now,
}

pub(super) type CheckpointRequest = (CheckpointWrite, Sender<Result<(), LogError>>);

/// A replica that waits for the journals to be replayed into its folder.
pub(super) struct ReplayRequest {
    pub id: PartitionId,
    pub folder: PathBuf,
    /// Gets the offset below which the log was durable, and the outcome.
    pub done: Sender<(Offset, Result<(), LogError>)>,
}

/// The work that replicas hand to their manager's background tasks.
#[derive(Default)]
pub(super) struct Queues {
    pub isr_proposals: WorkQueue<(PartitionId, IsrProposal)>,
    pub log_failures: WorkQueue<(ReplicaFailure, Sender<ImageVersion>)>,
    /// Leaderless partitions whose log ends the controller needs for an election.
    pub leaderless: WorkQueue<PartitionId>,
    /// Partitions whose next fetch, or whose leader, may have changed.
    pub fetch_changes: WorkQueue<PartitionId>,
    /// Partitions whose open log may be damaged.
    pub damaged: WorkQueue<PartitionId>,
    pub checkpoints: WorkQueue<CheckpointRequest>,
}

pub(super) struct Context<E: Environment> {
    pub env: E,
    pub config: ManagerConfig,
    pub journal: Rc<Journal<E::Disk>>,
    pub queues: Queues,
    pub image_changed: Signal,
    /// Held while a log is opened or closed.
    pub opens: Semaphore,
    /// Held while a damaged log is scanned, or filled from its peers.
    pub mends: Semaphore,
    /// Held while a log is searched for the original of a retried batch.
    pub retry_searches: Semaphore,
    /// Held while the journals are replayed into logs that have failed.
    pub replays: Semaphore,
    pub replay_requests: RefCell<Vec<ReplayRequest>>,
    image: RefCell<Arc<ClusterImage>>,
}

impl<E: Environment> Context<E> {
    pub fn new(env: E, config: ManagerConfig, image: Arc<ClusterImage>) -> Self {
        let seed = env.random_seed();
        Self {
            journal: Rc::new(Journal::new(
                env.disk(),
                &config.data_dir,
                config.index,
                config.journal,
                seed,
            )),
            env,
            config,
            queues: Queues::default(),
            image_changed: Signal::default(),
            opens: Semaphore::new(CONCURRENT_OPENS),
            mends: Semaphore::new(CONCURRENT_MENDS),
            retry_searches: Semaphore::new(1),
            replays: Semaphore::new(1),
            replay_requests: RefCell::default(),
            image: RefCell::new(image),
        }
    }

    pub fn node_id(&self) -> NodeId {
        self.config.broker.node_id
    }

    /// The image that requests are routed by. A partition may have newer metadata of its own.
    pub fn image(&self) -> Arc<ClusterImage> {
        self.image.borrow().clone()
    }

    pub fn set_image(&self, image: Arc<ClusterImage>) {
        self.image.replace(image);
        self.image_changed.notify();
    }

    /// The time to stamp a write with. It is never too early, so nothing expires early because of it.
    pub fn timestamp_ms(&self) -> i64 {
        self.env.now().latest_ms
    }

    /// Sleeps for ever on `None`.
    pub async fn sleep_ms(&self, duration_ms: Option<i64>) {
        match duration_ms {
            Some(ms) => (self.env.sleep(Duration::from_millis(ms.max(0) as u64))).await,
            None => std::future::pending().await,
        }
    }

    /// Makes one attempt. If the controller commits the report, gives an image version that shows it.
    pub fn send_log_failure(&self, failure: ReplicaFailure) -> Receiver<ImageVersion> {
        let (sender, receiver) = oneshot();
        self.queues.log_failures.push((failure, sender));
        receiver
    }

    /// Queues the request now. The future only waits for its result.
    pub fn write_checkpoints(
        &self,
        when: CheckpointWrite,
    ) -> impl Future<Output = Result<(), LogError>> + use<E> {
        let (sender, receiver) = oneshot();
        self.queues.checkpoints.push((when, sender));
        async { receiver.await.unwrap_or(Err(LogError::Closed)) }
    }
}
