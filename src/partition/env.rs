//! The one trait through which replicas reach the disk, clocks, tasks, the controller and peers.

// The futures stay on the thread that made them, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

use std::hash::Hash;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::leader_call::{LeaderCall, LeaderReply};
use crate::clock::Time;
use crate::coordinator::CoordinatorEvent;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::metadata::{ClusterImage, Command, ImageVersion, Outcome};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, NodeId, PartitionId, TopicId};
use crate::remote::Store;
use crate::runtime::{Disk, Permit};
use crate::storage::Compacted;

/// The surroundings of one replica manager. The broker and the simulator each implement it.
pub trait Environment: Sized + 'static {
    type Disk: Disk;
    /// Always `ReplicaManager<Self>`, which this module cannot name without an import cycle.
    type Manager;
    /// Which manager owns each local replica, as of one metadata image.
    type Placement: Clone + Send + 'static;
    /// Identifies a parked fetch's interest in one partition.
    type FetchWaker: Copy + Eq + Hash + 'static;
    /// A channel to another broker that carries one request at a time.
    type Peer;
    type Store: Store;

    /// The disk with the metadata.
    fn disk(&self) -> Self::Disk;
    /// The disk of the directory with this index in `log.dirs`. A manager asks once for each.
    fn log_disk(&self, index: usize) -> Self::Disk;
    /// The remote store of tiered topics, if the broker has one.
    fn store(&self) -> Option<&Self::Store>;

    /// The trusted time. Nothing is stamped or expired by the bare wall clock.
    fn now(&self) -> Time;
    /// The monotonic clock, which all managers of a broker share.
    fn steady_ms(&self) -> i64;
    /// The same clock at full resolution, for pacing.
    fn instant(&self) -> Instant;
    fn sleep(&self, duration: Duration) -> impl Future<Output = ()>;
    /// An unpredictable seed.
    fn random_seed(&self) -> u64;

    /// Starts a task behind those that are ready to run.
    fn spawn(&self, task: impl Future<Output = ()> + 'static);
    /// Starts a low-priority task, which must call [`Self::yield_if_needed`] often.
    fn spawn_background(&self, task: impl Future<Output = ()> + 'static);
    async fn yield_if_needed(&self);
    /// Runs a long computation without blocking other tasks.
    async fn compute<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T;

    /// Runs `work` on the thread of each of `targets`, to its end even if the caller stops waiting.
    async fn call_managers<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        targets: Managers,
        work: impl FnOnce(Rc<Self::Manager>) -> F + Clone + Send + 'static,
    ) -> Vec<T>;
    /// Assigns the local replicas in `image` to managers. A replica keeps the manager that it has.
    fn place(&self, image: &Arc<ClusterImage>) -> Self::Placement;
    /// The published placement, but with this replica on the manager with the index `manager`.
    fn place_on(&self, id: PartitionId, manager: usize) -> Self::Placement;
    /// Whether `placement` gives the replica to this manager.
    fn owns(&self, placement: &Self::Placement, id: PartitionId) -> bool;
    /// From now on requests are to be routed by `placement` and its image.
    fn publish(&self, placement: Self::Placement);

    /// The latest metadata, once it is another image than `current`.
    async fn next_image(&self, current: &Arc<ClusterImage>) -> Arc<ClusterImage>;
    /// Sends a command to the controller. The version is that of an image that shows its result.
    async fn submit(&self, command: Command) -> Result<(Outcome, ImageVersion), CommandError>;
    fn broker_epoch(&self) -> i64;
    /// When, by [`Self::steady_ms`], the controller last confirmed this broker's metadata as current.
    fn metadata_confirmed_ms(&self) -> i64;

    /// A request on the channel fails once `node` has been silent for `timeout`.
    async fn open_peer(&self, node: NodeId, timeout: Duration) -> io::Result<Self::Peer>;
    /// Sends a Fetch that the peer answers at once.
    async fn read_from_peer(
        &self,
        peer: &mut Self::Peer,
        request: &FetchRequest,
    ) -> io::Result<FetchResponse>;
    /// Sends a follower's Fetch. When `interrupt` completes, the leader is told to stop waiting for
    /// records. The permit is the response's share of the memory budget.
    async fn fetch_from_leader(
        &self,
        peer: &mut Self::Peer,
        request: &FetchRequest,
        interrupt: impl Future<Output = ()>,
    ) -> io::Result<(FetchResponse, Permit)>;
    /// Has `leader`, which may be this broker, write the marker. Gives a result for each partition.
    async fn write_marker(
        &self,
        leader: NodeId,
        marker: Marker,
        partitions: &TopicPartitionSet,
    ) -> Vec<Result<(), ErrorCode>>;

    /// Makes one attempt to have the partition's leader, which may be this broker, serve the call.
    async fn call_leader(&self, id: PartitionId, call: LeaderCall) -> LeaderReply;

    /// Has a parked fetch read the partition again.
    fn wake(&self, waker: Self::FetchWaker);
    fn record(&self, event: ReplicaEvent);
}

/// The targets of [`Environment::call_managers`].
#[derive(Clone, Copy)]
pub enum Managers {
    /// The one that does the broker-wide work: applying metadata, checkpoints and the scrub.
    First,
    /// None, if the broker has no such replica.
    OwnerOf(PartitionId),
    At(usize),
    All,
}

/// Why the controller's answer to a command is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandError {
    /// The command never left this broker.
    NotAttempted,
    /// It may have been carried out, or may yet be.
    Unknown,
}

/// What replicas report to the metrics.
#[derive(Clone, Copy, Debug)]
pub enum ReplicaEvent {
    /// A leader's write. Retries that were not written again do not count.
    Appended {
        topic: TopicId,
        bytes: u64,
        records: u64,
    },
    IsrShrank,
    IsrExpanded,
    DamageFound,
    Mended,
    ScrubPassEnded,
    /// To another of the broker's directories.
    Moved,
    MovedToShard,
    /// Requests were held for a move to another shard, and the replica has stayed.
    ShardMoveCalledOff,
    /// A replica has given up its offline directory.
    RebuildStarted,
    /// To a member of a share group.
    Delivered {
        records: u64,
        is_repeated: bool,
    },
    DeadLettered {
        records: u64,
    },
    /// Bytes of segments that are now recorded in the remote store.
    Uploaded(u64),
    /// Bytes of segments that were fetched from there for readers.
    Downloaded(u64),
    RemoteFailed,
    Coordinator(CoordinatorEvent),
    /// One pass over a log, with the size of the segments that it covered.
    Compacted(Compacted),
    CompactionFailed,
    /// Bytes that the scrub has verified.
    Scrubbed(u64),
    /// How long a frame of the journal took to become durable.
    JournalSynced(Duration),
    /// The same for a log that was synced by itself.
    LogSynced(Duration),
}

/// A file of the environment's disk.
pub(super) type FileOf<E> = <<E as Environment>::Disk as Disk>::File;

/// Maps with a fixed seed, so that their order is the same in each replay of a simulation. They are
/// for keys that no client chooses.
pub(super) type FixedMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
pub(super) type FixedSet<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;
