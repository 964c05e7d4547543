//! What the replicas of one manager share: the environment, the metadata, limits on concurrent disk
//! work, and queues to the manager's background tasks.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::env::Environment;
use super::log_dir::LogDir;
use super::rejected_batches::RejectedFirstBatches;
use super::remote_cache::{RemoteCache, TieringLimits};
use super::throttle::{Copying, Throttle, Throttles};
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, ImageVersion, ReplicaFailure};
use crate::protocol::{NodeId, PartitionId};
use crate::replication::IsrProposal;
use crate::runtime::{Receiver, Semaphore, Sender, Signal, oneshot};
use crate::storage::LogError;
use crate::storage::data_dir::LogDirInfo;
use crate::storage::journal::{Journal, JournalLimits};

/// What all managers of a broker share across threads.
#[derive(Default)]
pub struct SharedState {
    pub(super) throttles: Throttles,
    pub(super) rejected_first_batches: RejectedFirstBatches,
}

pub struct ManagerConfig {
    pub broker: Arc<BrokerConfig>,
    pub metadata_dir: PathBuf,
    pub log_dirs: Vec<LogDirInfo>,
    /// Whether each replica's directory is recorded. It must be if there are several.
    pub records_homes: bool,
    /// This manager's number, from 0, and how many the broker has.
    pub index: usize,
    pub count: usize,
    /// This manager's part of the memory budget for compaction.
    pub compaction_bytes: usize,
    /// For each directory.
    pub journal: JournalLimits,
    pub tiering: TieringLimits,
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

/// With the index of the directory whose files matter.
pub(super) type CheckpointRequest = (usize, CheckpointWrite, Sender<Result<(), LogError>>);

/// A replica that needs a directory for a new log, or has been copied to one.
#[derive(Clone)]
pub(super) struct HomeRequest {
    pub id: PartitionId,
    pub topic: Arc<str>,
    pub moved_to: Option<usize>,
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
    pub homes: WorkQueue<(HomeRequest, Sender<Option<usize>>)>,
}

pub(super) struct Context<E: Environment> {
    pub env: E,
    pub config: ManagerConfig,
    /// Those of `log.dirs`. If homes are recorded, a last one that is never online stands for all that
    /// have been taken out of that list.
    pub dirs: Vec<LogDir<E::Disk>>,
    pub queues: Queues,
    pub image_changed: Signal,
    /// Held while a log is searched for the original of a retried batch.
    pub retry_searches: Semaphore,
    /// Held while a log is copied to another directory.
    pub moves: Semaphore,
    /// Bytes of memory for uploads. All that a leader asks of the remote store takes some.
    pub uploads: Semaphore,
    pub remote_cache: RemoteCache<E::Disk>,
    image: RefCell<Arc<ClusterImage>>,
}

impl<E: Environment> Context<E> {
    pub fn new(env: E, config: ManagerConfig, image: Arc<ClusterImage>) -> Self {
        let listed =
            (config.log_dirs.iter().enumerate()).map(|(at, it)| (it.clone(), env.log_disk(at)));
        let removed = LogDirInfo {
            path: "its former directory".into(),
            id: Uuid::nil(),
            problem: Some("it is not in log.dirs".into()),
        };
        let all = listed.chain(config.records_homes.then(|| (removed, env.disk())));
        let dirs = all.enumerate().map(|(index, (info, disk))| {
            let (limits, seed) = (config.journal, env.random_seed());
            let journal = Journal::new(disk.clone(), &info.path, config.index, limits, seed);
            LogDir::new(index, info, disk, journal, env.steady_ms())
        });
        Self {
            dirs: dirs.collect(),
            uploads: Semaphore::new(config.tiering.memory_bytes),
            remote_cache: RemoteCache::new(config.tiering),
            env,
            config,
            queues: Queues::default(),
            image_changed: Signal::default(),
            retry_searches: Semaphore::new(1),
            moves: Semaphore::new(1),
            image: RefCell::new(image),
        }
    }

    pub fn has_several_dirs(&self) -> bool {
        self.config.log_dirs.len() > 1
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

    /// The broker's limit at present, if it has one.
    pub fn throttle(&self, copying: Copying) -> Option<Throttle<'_>> {
        (self.config.shared.throttles).for_copying(copying, self.image().local())
    }

    pub fn charge(&self, copying: Copying, size_bytes: usize) {
        if let Some(throttle) = self.throttle(copying) {
            throttle.charge(size_bytes, false, self.env.instant());
        }
    }

    /// Waits until the rate has caught up with all that was charged.
    pub async fn wait_for_rate(&self, copying: Copying) {
        while let Some(delay) = self
            .throttle(copying)
            .and_then(|it| it.delay(self.env.instant()))
        {
            self.env.sleep(delay).await;
        }
    }

    /// Call before a transfer of `size_bytes`.
    pub async fn pace(&self, copying: Copying, size_bytes: usize) {
        self.wait_for_rate(copying).await;
        self.charge(copying, size_bytes);
    }

    /// Makes one attempt. If the controller commits the report, gives an image version that shows it.
    pub fn send_log_failure(&self, failure: ReplicaFailure) -> Receiver<ImageVersion> {
        let (sender, receiver) = oneshot();
        self.queues.log_failures.push((failure, sender));
        receiver
    }

    /// Durably records the directory that a replica has moved to, or else one for its new log. Without
    /// an answer, the record may or may not have changed.
    pub async fn record_home(
        &self,
        id: PartitionId,
        topic: &Arc<str>,
        moved_to: Option<usize>,
    ) -> Option<usize> {
        let ((sender, receiver), topic) = (oneshot(), topic.clone());
        self.queues.homes.push((
            HomeRequest {
                id,
                topic,
                moved_to,
            },
            sender,
        ));
        receiver.await.flatten()
    }

    /// Queues the request now. The future only waits for its result.
    pub fn write_checkpoints(
        &self,
        dir: usize,
        when: CheckpointWrite,
    ) -> impl Future<Output = Result<(), LogError>> + use<E> {
        let (sender, receiver) = oneshot();
        self.queues.checkpoints.push((dir, when, sender));
        async { receiver.await.unwrap_or(Err(LogError::Closed)) }
    }
}
