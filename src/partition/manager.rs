//! The replicas that one thread runs, and the entry points for the requests to them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::sync::Mutex;

use super::checkpoint_files::Checkpoints;
use super::context::{Context, ManagerConfig};
use super::coordinators::{self, CoordinatorHost, Coordinators, HostedCoordinator};
use super::env::{Environment, FileOf, FixedMap};
use super::move_gate::MoveGate;
use super::open_log::{AppendOptions, PendingAcks};
use super::read::{FetchLimits, FetchingFollower, PartitionRead, PartitionReader, WatchedFetch};
use super::rejected_batches::TopicKey;
use super::shares::Shares;
use super::state::Partition;
use super::verification::VerificationGuard;
use super::{append, flush, mend, read};
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, ImageVersion, OFFSETS_TOPIC};
use crate::protocol::batch::{BatchHeader, Marker, ValidBatch};
use crate::protocol::{ErrorCode, PartitionId, ProducerId};
use crate::replication::BrokerStatus;
use crate::runtime::{DiskSpace, Semaphore, Sender, Signal};
use crate::storage::replica_dirs::ReplicaDirs;
use crate::storage::{FileRange, SegmentOpenBudget};

/// The replicas that one metadata image takes from a manager and gives to it.
pub(super) struct ReplicaDelta<E: Environment> {
    pub removed: Vec<Rc<Partition<E>>>,
    /// Each with the signal that lets its task open the log.
    pub added: Vec<(Rc<Partition<E>>, Sender<()>)>,
}

/// How far the work on folders for one image has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FolderWork {
    Releasing,
    Opening,
}

/// The first manager's record of applying metadata.
pub(super) struct MetadataProgress {
    /// Held while an image is applied, and for good once the broker stops.
    pub lock: Semaphore,
    /// Held while a replica moves to another manager.
    pub handover: Semaphore,
    /// The images whose work on folders has not ended.
    pub unfinished: RefCell<BTreeMap<ImageVersion, FolderWork>>,
    pub changed: Signal,
}

/// The first manager's knowledge of where replicas are, and may go.
pub(super) struct Homes<D> {
    /// `None` unless homes are recorded.
    pub file: Mutex<Option<ReplicaDirs<D>>>,
    /// The directories that were asked for before their replicas came.
    pub preferred: RefCell<FixedMap<PartitionId, usize>>,
    /// What the last probe of each directory has measured.
    pub space: Vec<Cell<Option<DiskSpace>>>,
}

/// The replicas of one thread. [`super::start`] gives it its replicas and starts its tasks.
pub struct ReplicaManager<E: Environment> {
    pub(super) context: Rc<Context<E>>,
    pub(super) partitions: RefCell<FixedMap<PartitionId, Rc<Partition<E>>>>,
    pub(super) deltas: RefCell<BTreeMap<ImageVersion, ReplicaDelta<E>>>,
    pub(super) coordinators: Coordinators<E>,
    pub shares: Shares<E>,
    pub gate: MoveGate,
    /// These three are used on the first manager only.
    pub(super) checkpoints: Checkpoints<E::Disk>,
    pub(super) homes: Homes<E::Disk>,
    pub(super) progress: MetadataProgress,
}

impl<E: Environment> ReplicaManager<E> {
    pub fn new(env: E, config: ManagerConfig, image: Arc<ClusterImage>) -> Rc<Self> {
        let context = Rc::new(Context::new(env, config, image));
        Rc::new(Self {
            checkpoints: Checkpoints::new(&context.dirs),
            homes: Homes {
                file: Mutex::new(None),
                preferred: RefCell::default(),
                space: vec![Cell::new(None); context.dirs.len()],
            },
            context,
            partitions: RefCell::default(),
            deltas: RefCell::default(),
            coordinators: Coordinators::default(),
            shares: Shares::default(),
            gate: MoveGate::default(),
            progress: MetadataProgress {
                lock: Semaphore::new(1),
                handover: Semaphore::new(1),
                unfinished: RefCell::default(),
                changed: Signal::default(),
            },
        })
    }

    pub(super) fn env(&self) -> &E {
        &self.context.env
    }

    pub(super) fn broker_config(&self) -> &BrokerConfig {
        &self.context.config.broker
    }

    pub fn partition(&self, id: PartitionId) -> Option<Rc<Partition<E>>> {
        self.partitions.borrow().get(&id).cloned()
    }

    pub fn partitions(&self) -> Vec<Rc<Partition<E>>> {
        self.partitions.borrow().values().cloned().collect()
    }

    /// The [load](super::load_of) of each replica that has had any since the last call.
    pub fn take_loads(&self) -> Vec<(PartitionId, u64)> {
        let partitions = self.partitions.borrow();
        let loads = partitions
            .values()
            .map(|it| (it.id, it.traffic.take_load()));
        loads.filter(|(_, load)| *load > 0).collect()
    }

    /// Waits until this manager has published the image `version`. The first manager also waits until
    /// all managers have opened and removed the folders that it calls for.
    pub async fn wait_until_applied(&self, version: ImageVersion) {
        let is_published = || self.context.image().version() >= version;
        self.context.image_changed.wait_until(is_published).await;
        let unfinished = &self.progress.unfinished;
        let is_finished = || unfinished.borrow().range(..=version).next().is_none();
        self.progress.changed.wait_until(is_finished).await;
    }

    /// Enqueues the batch, which fixes its order, and adds its acknowledgement to `acks`. A
    /// transactional batch comes with its guard.
    pub fn append(
        &self,
        id: PartitionId,
        batch: ValidBatch,
        options: AppendOptions,
        guard: Option<VerificationGuard>,
        acks: &PendingAcks,
    ) {
        let (ack, partitions) = (acks.0.sender(), self.partitions.borrow());
        let Some(partition) = partitions.get(&id) else {
            self.note_rejection(TopicKey::Id(id.topic), id.index, &batch.header);
            return ack.send(Err(ErrorCode::NotLeaderOrFollower));
        };
        match guard.map(|guard| append::check_guard(partition, &batch.header, guard)) {
            Some(Err(code)) => ack.send(Err(code)),
            _ => append::enqueue(partition, batch, options, ack),
        }
    }

    /// Call, on any manager, for a batch that is rejected before it reaches [`Self::append`]. It keeps
    /// the producer's later batches from overtaking this one.
    pub fn note_rejection(&self, topic: TopicKey<'_>, index: i32, header: &BatchHeader) {
        let rejected = &self.context.config.shared.rejected_first_batches;
        rejected.note(topic, index, header, self.env().steady_ms());
    }

    /// Call before asking the coordinator whether the partition is in the producer's transaction.
    pub fn verification_guard(
        &self,
        id: PartitionId,
        producer_id: ProducerId,
        producer_epoch: i16,
    ) -> Result<VerificationGuard, ErrorCode> {
        let partition = self.partition(id).filter(|it| it.is_leader());
        let partition = partition.ok_or(ErrorCode::NotLeaderOrFollower)?;
        let (leader_epoch, now_ms) = (partition.leader_epoch(), self.env().steady_ms());
        let state = partition.verification.borrow();
        Ok(state.guard(producer_id, producer_epoch, leader_epoch, now_ms))
    }

    /// Starts to write a transaction marker, or on [`append::SYNC_ONLY`] to sync the log. The future
    /// waits until the marker is committed.
    pub fn write_marker(
        &self,
        id: PartitionId,
        marker: Marker,
    ) -> Pin<Box<dyn Future<Output = Result<(), ErrorCode>>>> {
        match self.partition(id) {
            None => Box::pin(std::future::ready(Err(ErrorCode::NotLeaderOrFollower))),
            Some(partition) if &*partition.topic == OFFSETS_TOPIC => Box::pin(
                coordinators::write_offsets_marker(self.coordinator(id), marker),
            ),
            Some(partition) if marker == append::SYNC_ONLY => {
                Box::pin(flush::sync_on_request(&partition))
            }
            Some(partition) => {
                let written = append::enqueue_marker(&partition, marker);
                Box::pin(async move { written.await.map(drop) })
            }
        }
    }

    /// Reads this manager's part of a Fetch. It may use the whole of the request's limit, since it
    /// cannot know what other managers find, so the caller trims the sum.
    pub async fn read_partitions(
        &self,
        fetches: Vec<WatchedFetch<E::FetchWaker>>,
        limits: FetchLimits,
        follower: Option<&FetchingFollower>,
    ) -> Vec<Result<PartitionRead<FileOf<E>>, ErrorCode>> {
        let _in_progress = self.gate.begin_request();
        let follower = follower.map(|it| (it, BrokerStatus::of(&self.context.image(), it.node)));
        let mut results = Vec::with_capacity(fetches.len());
        let (mut found_bytes, allowance) = (0, SegmentOpenBudget::default());
        for watched in fetches {
            let Some(partition) = &self.partition(watched.partition) else {
                results.push(Err(ErrorCode::NotLeaderOrFollower));
                continue;
            };
            let reader = PartitionReader {
                partition,
                fetch: watched.fetch,
                waker: watched.waker,
                follower,
            };
            let result = reader.read(limits, found_bytes).await;
            if let Some(range) = result.as_ref().ok().and_then(|it| it.range.as_ref()) {
                found_bytes += range.length;
                partition.traffic.add_load(1, range.length);
                if allowance.is_spent() {
                    found_bytes = found_bytes.max(limits.max_bytes);
                }
                self.env().yield_if_needed().await;
            }
            results.push(result);
        }
        results
    }

    /// Call when the partition leaves the fetch session of `waker`, or that session ends.
    pub fn unwatch(&self, id: PartitionId, waker: E::FetchWaker) {
        if let Some(partition) = self.partition(id) {
            read::unwatch(&partition, waker);
        }
    }

    /// Answers a Fetch from [`super::ANY_REPLICA`], with which a peer mends its log. Gives the response
    /// but for its records, and the range that holds those.
    pub async fn read_for_peer(
        &self,
        id: PartitionId,
        asked: &FetchPartition,
    ) -> (PartitionData, Option<FileRange<FileOf<E>>>) {
        let _in_progress = self.gate.begin_request();
        mend::read_for_peer(self.partition(id).as_deref(), asked).await
    }

    /// The host of the coordinator for a partition of `C`'s internal topic.
    pub fn coordinator<C: HostedCoordinator>(
        &self,
        id: PartitionId,
    ) -> Result<Rc<CoordinatorHost<E, C>>, ErrorCode> {
        C::hosts(&self.coordinators).get(id)
    }

    /// The hosts of all this manager's replicas of `C`'s internal topic, whether they lead or not.
    pub fn coordinators<C: HostedCoordinator>(&self) -> Vec<Rc<CoordinatorHost<E, C>>> {
        C::hosts(&self.coordinators).all()
    }
}
