//! One core's share of the broker, and the routing of work to other shards.
//!
//! Shards share only [`Node`]. Work is sent to another shard as a closure in its mailbox, and the
//! closures from one shard run in the order in which they were sent.

mod drain;
mod environment;
mod leader_calls;
mod markers;
mod producer_ids;

use std::cell::RefCell;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use self::drain::RequestCounter;
pub use self::drain::{InFlightRequest, drain};
use self::environment::ShardEnvironment;
pub use self::leader_calls::{call_leader, call_local_leader};
pub use self::markers::{write_local_markers, write_marker};
use self::producer_ids::ProducerIdAllocator;
pub use self::producer_ids::next_producer_id;
use super::affinity::ShardTraffic;
use super::auth::StoredUserLogins;
use super::client_traffic::ClientTraffic;
use super::fetch_wakers::FetchWakers;
use super::limits::{BufferPool, ShardMemory};
use super::node::Node;
use super::peers::Peers;
use super::stats::ShardStats;
use super::view::{CurrentView, Route, ShardId, ShardView, View};
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, Command, ImageVersion, Outcome};
use crate::partition::{ManagerConfig, ReplicaManager, RequestKind, TieringLimits};
use crate::protocol::{ErrorCode, NodeId, Offset, PartitionId};
use crate::quorum::ControlError;
use crate::storage::journal::JournalLimits;
use crate::{runtime, storage};

pub type Partition = crate::partition::Partition<ShardEnvironment>;

pub struct Shard {
    pub id: ShardId,
    pub node: Arc<Node>,
    pub buffers: Rc<BufferPool>,
    pub memory: Rc<ShardMemory>,
    pub fetch_wakers: FetchWakers,
    pub logins: StoredUserLogins,
    pub requests: RequestCounter,
    pub stats: ShardStats,
    pub traffic: ShardTraffic,
    pub clients: ClientTraffic,
    /// The timestamps that the last measurement of lag has used, kept for the next one.
    pub record_times: RefCell<HashMap<(PartitionId, Offset), i64>>,
    pub replicas: Rc<ReplicaManager<ShardEnvironment>>,
    pub peers: Peers,
    pub current_view: Rc<CurrentView>,
    producer_ids: ProducerIdAllocator,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Shard>>> = const { RefCell::new(None) };
}

impl Shard {
    /// Creates the shard `id` on this thread, and starts its background tasks.
    pub fn install(id: ShardId, node: Arc<Node>, view: Arc<View>) -> Rc<Self> {
        storage::limit_open_files(node.connection_limiter.descriptors.clone());
        let config = ManagerConfig {
            broker: node.config.clone(),
            metadata_dir: node.metadata_dir.clone(),
            log_dirs: node.log_dirs.clone(),
            records_homes: node.records_homes,
            index: id.0,
            count: node.mailboxes.len(),
            compaction_bytes: node.budget.compaction_bytes,
            journal: JournalLimits::within(node.budget.journal_bytes / node.log_dirs.len()),
            tiering: TieringLimits::new(
                node.budget.transfer_bytes,
                node.config.remote_cache_bytes / node.mailboxes.len(),
                node.connection_limiter.descriptors.remote_chunks(),
            ),
            shared: node.replicas.clone(),
        };
        let buffers = Rc::new(BufferPool::new(&node.budget));
        let current_view = Rc::new(CurrentView::new(view));
        let shard = Rc::new_cyclic(|shard| Self {
            id,
            peers: Peers::new(node.clone(), buffers.clone(), current_view.clone()),
            buffers,
            memory: ShardMemory::new(node.budget),
            replicas: ReplicaManager::new(
                ShardEnvironment {
                    node: node.clone(),
                    shard: shard.clone(),
                },
                config,
                current_view.image(),
            ),
            node,
            fetch_wakers: FetchWakers::default(),
            logins: StoredUserLogins::default(),
            requests: RequestCounter::default(),
            stats: ShardStats::default(),
            traffic: ShardTraffic::default(),
            clients: ClientTraffic::default(),
            record_times: RefCell::default(),
            producer_ids: ProducerIdAllocator::default(),
            current_view,
        });
        runtime::spawn(shard.memory.clone().run_eviction());
        let owner = shard.clone();
        runtime::spawn(async move { owner.buffers.release_idle_memory().await });
        // A task clears the thread-local, so that the shard is dropped while the runtime still
        // exists.
        struct Installed;
        impl Drop for Installed {
            fn drop(&mut self) {
                CURRENT.take();
            }
        }
        CURRENT.set(Some(shard.clone()));
        let installed = Installed;
        runtime::spawn(async move {
            let _installed = installed;
            pending().await
        });
        shard
    }

    /// This thread's shard. Only for the start of a message from another thread: all other code is
    /// passed the shard.
    pub fn current() -> Rc<Self> {
        CURRENT.with_borrow(|shard| {
            shard
                .clone()
                .expect("messages are read only while the shard lives")
        })
    }

    pub fn config(&self) -> &BrokerConfig {
        &self.node.config
    }

    pub fn node_id(&self) -> NodeId {
        self.config().node_id
    }

    pub fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.node.mailboxes.len()).map(ShardId)
    }

    pub fn view(&self) -> ShardView {
        self.current_view.get()
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.current_view.image()
    }

    /// Whether routes from `view` can be used without [`Self::refresh_routes`].
    pub fn routes_by(&self, view: &ShardView) -> bool {
        self.current_view.is(view) && self.replicas.gate.held(RequestKind::Other).is_none()
    }

    /// Waits while any of the partitions moves between shards, and gives each route its present owner.
    /// No await may come between this and sending the work.
    pub async fn refresh_routes<T>(&self, items: &mut [T], route_of: fn(&mut T) -> &mut Route) {
        let gate = &self.replicas.gate;
        while let Some(held) = gate.held(RequestKind::Other)
            && items.iter_mut().any(|it| route_of(it).1 == held)
        {
            gate.pass(RequestKind::Other, |id| id == held).await;
        }
        let view = self.view();
        for (owner, id) in items.iter_mut().map(route_of) {
            *owner = view.owner_of(*id).unwrap_or(*owner);
        }
    }

    fn publish(&self, view: Arc<View>) {
        self.stats.forget_deleted_topics(&view.image);
        self.logins.close_deleted_users(&view.image);
        self.current_view.replace(view);
    }

    /// Submits `command` to the controller, and waits until every local shard has applied the
    /// result.
    pub async fn submit(self: &Rc<Self>, command: Command) -> Result<Outcome, ControlError> {
        let (outcome, version) = runtime::bridge(self.node.control.submit(command)).await?;
        self.wait_until_applied(version).await;
        Ok(outcome)
    }

    /// Waits until every local shard has applied the image `version`.
    pub async fn wait_until_applied(self: &Rc<Self>, version: ImageVersion) {
        self.call_all(move |shard| async move {
            shard.replicas.wait_until_applied(version).await;
        })
        .await;
    }

    /// Runs `work` on `target`, through its mailbox.
    pub fn post(&self, target: ShardId, work: impl FnOnce(Rc<Self>) + Send + 'static) {
        self.node.mailboxes[target.0].post(move || work(Self::current()));
    }

    /// Like [`Self::post`], but runs `work` at once if `target` is this shard.
    pub fn run_on(self: &Rc<Self>, target: ShardId, work: impl FnOnce(Rc<Self>) + Send + 'static) {
        match target == self.id {
            true => work(self.clone()),
            false => self.post(target, work),
        }
    }

    /// Calls `work` on `target`, and runs its future to completion even if the caller stops
    /// waiting. The message is sent before this returns, and if `target` is this shard, `work` is
    /// called before it returns.
    pub fn call<T, F, W>(
        self: &Rc<Self>,
        target: ShardId,
        work: W,
    ) -> impl Future<Output = T> + use<T, F, W>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        W: FnOnce(Rc<Self>) -> F + Send + 'static,
    {
        let (reply, answer) = runtime::reply();
        let start = move |shard| {
            let future = work(shard);
            runtime::spawn(async move { reply.send(future.await) });
        };
        self.run_on(target, start);
        async move {
            match answer.await {
                Some(value) => value,
                // The target has stopped, and this shard is about to.
                None => pending().await,
            }
        }
    }

    /// [`Shard::call`] on every shard at once. The results are in the order of the shards.
    pub async fn call_all<T, F>(
        self: &Rc<Self>,
        work: impl FnOnce(Rc<Self>) -> F + Clone + Send + 'static,
    ) -> Vec<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let calls = self.shard_ids().map(|id| self.call(id, work.clone()));
        in_order(calls.collect()).await
    }

    /// Sends each shard its items in one message, and gathers the results in the items' order. `work`
    /// gives one result per item. This shard's own part runs inside the returned future.
    pub fn scatter<I, R, F, W>(
        self: &Rc<Self>,
        items: Vec<(ShardId, I)>,
        work: W,
    ) -> impl Future<Output = Vec<R>> + use<I, R, F, W>
    where
        I: Send + 'static,
        R: Send + 'static,
        F: Future<Output = Vec<R>> + 'static,
        W: Fn(Rc<Self>, Vec<I>) -> F + Clone + Send + 'static,
    {
        // Group 0 is this shard's.
        let mut groups: SmallVec<[(ShardId, Vec<I>); 2]> =
            smallvec::smallvec![(self.id, Vec::new())];
        let mut group_of_item: SmallVec<[u16; 8]> = SmallVec::with_capacity(items.len());
        for (owner, item) in items {
            let group = groups
                .iter()
                .position(|(id, _)| *id == owner)
                .unwrap_or_else(|| {
                    groups.push((owner, Vec::new()));
                    groups.len() - 1
                });
            groups[group].1.push(item);
            group_of_item.push(group as u16);
        }
        let remote = groups.drain(1..).map(|(owner, items)| {
            let work = work.clone();
            self.call(owner, move |shard| work(shard, items))
        });
        let mut remote: SmallVec<[_; 1]> = remote.collect();
        let own = std::mem::take(&mut groups[0].1);
        let local = (remote.is_empty() || !own.is_empty()).then(|| work(self.clone(), own));
        async move {
            let local = match local {
                Some(local) => local.await,
                None if remote.len() == 1 => return remote.remove(0).await,
                None => Vec::new(),
            };
            if remote.is_empty() {
                return local;
            }
            let mut results: SmallVec<[_; 2]> = smallvec::smallvec![local.into_iter()];
            for call in remote {
                results.push(call.await.into_iter());
            }
            let next = |group: u16| {
                results[usize::from(group)]
                    .next()
                    .expect("one result per item")
            };
            group_of_item.into_iter().map(next).collect()
        }
    }

    /// Calls `work` for each item on the shard that owns its partition, in the items' order.
    pub async fn on_owners<I, F, W>(
        self: &Rc<Self>,
        mut items: Vec<(Route, I)>,
        work: W,
    ) -> Vec<F::Output>
    where
        I: Send + 'static,
        F: Future<Output: Send> + 'static,
        W: Fn(&Self, PartitionId, I) -> F + Clone + Send + 'static,
    {
        self.refresh_routes(&mut items, |it| &mut it.0).await;
        let items = items
            .into_iter()
            .map(|((owner, id), item)| (owner, (id, item)));
        self.scatter(
            items.collect(),
            move |shard, items: Vec<(PartitionId, I)>| {
                let start = |(id, item)| work(&shard, id, item);
                in_order(items.into_iter().map(start).collect())
            },
        )
        .await
    }

    /// [`Shard::try_on_owners`] for work that needs only the partition.
    pub async fn try_on_partitions<I, R, F>(
        self: &Rc<Self>,
        items: Vec<Result<(Route, I), ErrorCode>>,
        work: impl Fn(Rc<Partition>, I) -> F + Clone + Send + 'static,
    ) -> Vec<Result<R, ErrorCode>>
    where
        I: Send + 'static,
        R: Send + 'static,
        F: Future<Output = Result<R, ErrorCode>> + 'static,
    {
        let on_partition = move |shard: &Self, id, item| {
            let partition = shard.replicas.partition(id);
            let in_progress = partition.as_ref().and_then(|it| it.begin_request());
            let started = partition.map(|partition| work(partition, item));
            async move {
                let _in_progress = in_progress;
                started.ok_or(ErrorCode::NotLeaderOrFollower)?.await
            }
        };
        self.try_on_owners(items, on_partition).await
    }

    /// [`Shard::on_owners`] for a list in which some items have already failed.
    pub async fn try_on_owners<I, R, F>(
        self: &Rc<Self>,
        items: Vec<Result<(Route, I), ErrorCode>>,
        work: impl Fn(&Self, PartitionId, I) -> F + Clone + Send + 'static,
    ) -> Vec<Result<R, ErrorCode>>
    where
        I: Send + 'static,
        R: Send + 'static,
        F: Future<Output = Result<R, ErrorCode>> + 'static,
    {
        let failures: Vec<_> = items
            .iter()
            .map(|item| item.as_ref().err().copied())
            .collect();
        let routed = items.into_iter().flatten().collect();
        let mut results = self.on_owners(routed, work).await.into_iter();
        let merge = |failure: Option<_>| failure.map(Err).or_else(|| results.next());
        failures.into_iter().filter_map(merge).collect()
    }
}

async fn in_order<F: Future>(futures: Vec<F>) -> Vec<F::Output> {
    let mut outputs = Vec::with_capacity(futures.len());
    for future in futures {
        outputs.push(future.await);
    }
    outputs
}
