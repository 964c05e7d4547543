//! The surroundings of a shard's replicas in the real broker: io_uring, the control thread, and
//! connections to other brokers.

use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::Shard;
use crate::clock::Time;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::metadata::{ClusterImage, Command, ImageVersion, Outcome};
use crate::partition::{CommandError, Environment, Managers, ReplicaEvent, ReplicaManager};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, NodeId, PartitionId};
use crate::runtime::{self, Permit, RingDisk};
use crate::server::fetch::Watcher;
use crate::server::link::{FETCH_VERSION, Link};
use crate::server::shard::{Node, ShardId};
use crate::server::stats::Event;
use crate::server::transactions;
use crate::server::view::View;

pub struct ShardEnvironment {
    pub(super) node: Arc<Node>,
    /// The shard owns its replicas, and so this.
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
    type FetchWaker = Watcher;
    type Peer = Link;

    fn disk(&self) -> RingDisk {
        RingDisk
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
            Managers::OwnerOf(id) => shard.view().owner_of(id),
        };
        match target {
            Some(target) => vec![shard.call(target, work).await],
            None => Vec::new(),
        }
    }

    fn place(&self, image: &Arc<ClusterImage>) -> Arc<View> {
        let (node_id, shards) = (self.node.config.node_id, self.node.mailboxes.len());
        Arc::new(self.shard().view().follow(image.clone(), node_id, shards))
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

    async fn open_peer(&self, node: NodeId, timeout: Duration) -> io::Result<Link> {
        let (shard, listener) = (self.shard(), self.node.config.inter_broker_listener());
        let endpoint = (shard.image().broker(node)).and_then(|it| it.endpoint(listener));
        let endpoint =
            endpoint.ok_or_else(|| io::Error::other("it has no listener for brokers"))?;
        Link::connect(&shard, &endpoint, timeout).await
    }

    async fn read_from_peer(
        &self,
        link: &mut Link,
        request: &FetchRequest,
    ) -> io::Result<FetchResponse> {
        (link.call(request, FETCH_VERSION, &self.shard().buffers)).await
    }

    async fn fetch_from_leader(
        &self,
        link: &mut Link,
        request: &FetchRequest,
        interrupt: impl Future<Output = ()>,
    ) -> io::Result<(FetchResponse, Permit)> {
        link.fetch(request, &self.shard(), interrupt).await
    }

    async fn write_marker(
        &self,
        leader: NodeId,
        marker: Marker,
        partitions: &TopicPartitionSet,
    ) -> Vec<Result<(), ErrorCode>> {
        transactions::write_marker(&self.shard(), leader, marker, partitions).await
    }

    fn wake(&self, waker: Watcher) {
        waker.ring(&self.shard());
    }

    fn record(&self, event: ReplicaEvent) {
        match event {
            ReplicaEvent::Appended {
                topic,
                bytes,
                records,
            } => self.shard().stats.appended(topic, bytes, records),
            ReplicaEvent::IsrShrank => Event::IsrShrank.count(),
            ReplicaEvent::IsrExpanded => Event::IsrExpanded.count(),
            ReplicaEvent::DamageFound => Event::DamageFound.count(),
            ReplicaEvent::Mended => Event::Mended.count(),
            ReplicaEvent::ScrubPassEnded => Event::Scrubbed.count(),
        }
    }
}
