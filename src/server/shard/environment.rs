//! The real broker's [`Environment`] for a shard's replicas: io_uring, the control thread, and
//! connections to other brokers.

use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::{Shard, call_leader, write_marker};
use crate::clock::Time;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::metadata::{ClusterImage, Command, ImageVersion, Outcome};
use crate::partition::{
    CommandError, Environment, LeaderCall, LeaderReply, Managers, ReplicaEvent, ReplicaManager,
};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, NodeId, PartitionId};
use crate::remote::Bucket;
use crate::runtime::{self, Permit, RingDisk};
use crate::server::fetch_wakers::FetchWaker;
use crate::server::node::Node;
use crate::server::peers::{FETCH_VERSION, PeerConnection};
use crate::server::stats::Event;
use crate::server::view::{ShardId, View};

pub struct ShardEnvironment {
    pub(super) node: Arc<Node>,
    /// Weak, because the shard owns the replica manager, which owns this.
    pub(super) shard: Weak<Shard>,
}

impl ShardEnvironment {
    fn shard(&self) -> Rc<Shard> {
        (self.shard.upgrade()).expect("tasks run only while their shard lives")
    }
}

impl Environment for ShardEnvironment {
    type Disk = RingDisk;
    type Manager = ReplicaManager<Self>;
    type Placement = Arc<View>;
    type FetchWaker = FetchWaker;
    type Peer = PeerConnection;
    type Store = Bucket;

    fn disk(&self) -> RingDisk {
        RingDisk::default()
    }

    fn log_disk(&self, index: usize) -> RingDisk {
        let isolated = self.node.isolated_disks.get(index).cloned();
        isolated.map_or_else(RingDisk::default, RingDisk::isolated)
    }

    fn store(&self) -> Option<&Bucket> {
        self.node.remote_store.as_ref()
    }

    fn now(&self) -> Time {
        self.node.control.clock().now()
    }

    fn steady_ms(&self) -> i64 {
        runtime::steady_ms()
    }

    fn instant(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        runtime::sleep(duration)
    }

    fn random_seed(&self) -> u64 {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        high ^ low
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        runtime::spawn(task);
    }

    fn spawn_background(&self, task: impl Future<Output = ()> + 'static) {
        runtime::spawn_background(task);
    }

    async fn yield_if_needed(&self) {
        runtime::yield_if_needed().await;
    }

    /// Shares its limit with the validation of dense batches, since both decompress.
    async fn compute<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let shard = self.shard();
        let _permit = shard.memory.dense_batches.acquire(1).await;
        runtime::compute(job).await
    }

    async fn call_managers<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        targets: Managers,
        work: impl FnOnce(Rc<Self::Manager>) -> F + Clone + Send + 'static,
    ) -> Vec<T> {
        let (shard, work) = (self.shard(), |it: Rc<Shard>| work(it.replicas.clone()));
        let target = match targets {
            Managers::All => return shard.call_all(work).await,
            Managers::First => Some(ShardId::FIRST),
            Managers::At(index) => Some(ShardId(index)),
            Managers::OwnerOf(id) => shard.view().owner_of(id),
        };
        match target {
            Some(target) => vec![shard.call(target, work).await],
            None => Vec::new(),
        }
    }

    fn place(&self, image: &Arc<ClusterImage>) -> Arc<View> {
        let (node_id, shards) = (self.node.config.node_id, self.node.mailboxes.len());
        Arc::new(
            self.shard()
                .view()
                .with_image(image.clone(), node_id, shards),
        )
    }

    fn place_on(&self, id: PartitionId, shard: usize) -> Arc<View> {
        Arc::new(self.shard().view().with_owner(id, ShardId(shard)))
    }

    fn owns(&self, view: &Arc<View>, id: PartitionId) -> bool {
        view.owner_of(id) == Some(self.shard().id)
    }

    fn publish(&self, view: Arc<View>) {
        self.shard().publish(view);
    }

    async fn next_image(&self, current: &Arc<ClusterImage>) -> Arc<ClusterImage> {
        let mut images = self.node.control.images();
        loop {
            let latest = images.borrow_and_update().clone();
            if !Arc::ptr_eq(&latest, current) {
                return latest;
            }
            if runtime::bridge(images.changed()).await.is_err() {
                // The control thread has stopped, and the shards are about to.
                std::future::pending::<()>().await;
            }
        }
    }

    async fn submit(&self, command: Command) -> Result<(Outcome, ImageVersion), CommandError> {
        let answer = runtime::bridge(self.node.control.submit(command)).await;
        answer.map_err(|error| match error.was_not_attempted() {
            true => CommandError::NotAttempted,
            false => CommandError::Unknown,
        })
    }

    fn broker_epoch(&self) -> i64 {
        self.node.control.broker_epoch()
    }

    fn metadata_confirmed_ms(&self) -> i64 {
        self.node.control.confirmed_ms()
    }

    async fn open_peer(&self, node: NodeId, timeout: Duration) -> io::Result<PeerConnection> {
        self.shard().peers.connect(node, timeout).await
    }

    async fn read_from_peer(
        &self,
        peer: &mut PeerConnection,
        request: &FetchRequest,
    ) -> io::Result<FetchResponse> {
        peer.call(request, FETCH_VERSION).await
    }

    async fn fetch_from_leader(
        &self,
        peer: &mut PeerConnection,
        request: &FetchRequest,
        interrupt: impl Future<Output = ()>,
    ) -> io::Result<(FetchResponse, Permit)> {
        (peer.fetch(request, &self.shard().memory.fetched, interrupt)).await
    }

    async fn write_marker(
        &self,
        leader: NodeId,
        marker: Marker,
        partitions: &TopicPartitionSet,
    ) -> Vec<Result<(), ErrorCode>> {
        write_marker(&self.shard(), leader, marker, partitions).await
    }

    async fn call_leader(&self, id: PartitionId, call: LeaderCall) -> LeaderReply {
        call_leader(&self.shard(), id, call).await
    }

    fn wake(&self, waker: FetchWaker) {
        let shard = self.shard();
        if waker.shard == shard.id {
            shard.fetch_wakers.wake(waker);
        } else {
            shard.post(waker.shard, move |shard| shard.fetch_wakers.wake(waker));
        }
    }

    fn record(&self, event: ReplicaEvent) {
        match event {
            ReplicaEvent::Appended {
                topic,
                bytes,
                records,
            } => self.shard().stats.appended(topic, bytes, records),
            ReplicaEvent::Delivered {
                records,
                is_repeated,
            } => {
                Event::ShareDelivered.add(records);
                Event::ShareRedelivered.add(records * u64::from(is_repeated));
            }
            ReplicaEvent::DeadLettered { records } => Event::DeadLettered.add(records),
            ReplicaEvent::Uploaded(bytes) => Event::RemoteUploaded.add(bytes),
            ReplicaEvent::Downloaded(bytes) => Event::RemoteDownloaded.add(bytes),
            ReplicaEvent::RemoteFailed => Event::RemoteFailed.count(),
            ReplicaEvent::IsrShrank => Event::IsrShrank.count(),
            ReplicaEvent::IsrExpanded => Event::IsrExpanded.count(),
            ReplicaEvent::DamageFound => Event::DamageFound.count(),
            ReplicaEvent::Mended => Event::Mended.count(),
            ReplicaEvent::Moved => Event::Moved.count(),
            ReplicaEvent::MovedToShard => Event::MovedToShard.count(),
            ReplicaEvent::ShardMoveCalledOff => Event::ShardMoveCalledOff.count(),
            ReplicaEvent::RebuildStarted => Event::RebuildStarted.count(),
            ReplicaEvent::ScrubPassEnded => self.shard().stats.scrub_ended(runtime::now_ms()),
            ReplicaEvent::Scrubbed(bytes) => Event::ScrubbedBytes.add(bytes),
            ReplicaEvent::Compacted(done) => {
                Event::Compacted.count();
                Event::CompactedBytes.add(done.before_bytes);
                Event::CompactionKeptBytes.add(done.after_bytes);
            }
            ReplicaEvent::CompactionFailed => Event::CompactionFailed.count(),
            ReplicaEvent::Coordinator(event) => self.shard().stats.coordinated(event),
            ReplicaEvent::JournalSynced(took) => self.shard().stats.journal_synced(took),
            ReplicaEvent::LogSynced(took) => self.shard().stats.log_synced(took),
        }
    }
}
