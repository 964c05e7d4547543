//! One core's share of the broker, and the ways to reach the other shards.
//!
//! Shards share only the counters and tables in [`Node`]. Work crosses as a closure in the owner's
//! inbox, and closures from one shard run in the order in which they were sent.

mod environment;

use std::cell::RefCell;
use std::future::pending;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use foldhash::HashMap;
use smallvec::SmallVec;

use self::environment::ShardEnvironment;
use super::api::ProducerIds;
use super::connection::{Buffers, Logins};
use super::drain::Requests;
use super::fetch::Bells;
use super::limits::{Budget, Connections, Memory, SharedLedger};
use super::link::Link;
use super::passwords::Passwords;
use super::stats::Stats;
use super::transactions::Peers;
use super::view::{Route, View};
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, Command, Outcome};
use crate::partition::{ManagerConfig, ReplicaManager, SharedState};
use crate::protocol::{ErrorCode, NodeId, PartitionId};
use crate::quorum::{Control, ControlError};
use crate::runtime::{self, Mailbox, Signal};
use crate::security::Listeners;
use crate::storage;

pub type Partition = crate::partition::Partition<ShardEnvironment>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShardId(pub usize);

impl ShardId {
    /// The shard that also accepts connections, applies metadata and writes the checkpoints.
    pub const FIRST: Self = Self(0);
}

/// What all shards of a broker share.
pub struct Node {
    pub config: Arc<BrokerConfig>,
    pub data_dir: PathBuf,
    pub control: Control,
    /// By shard, as is `connections`.
    pub mailboxes: Vec<Mailbox>,
    pub connections: Vec<AtomicUsize>,
    pub budget: Budget,
    pub admission: Arc<Connections>,
    pub ledger: SharedLedger,
    pub fetch_sessions: AtomicUsize,
    pub replicas: Arc<SharedState>,
    pub listeners: Listeners,
    pub passwords: Passwords,
}

pub struct Shard {
    pub id: ShardId,
    pub node: Arc<Node>,
    pub buffers: Buffers,
    pub memory: Rc<Memory>,
    pub bells: Bells,
    pub logins: Logins,
    pub requests: Requests,
    pub stats: Stats,
    pub replicas: Rc<ReplicaManager<ShardEnvironment>>,
    pub peers: Peers,
    pub producer_ids: ProducerIds,
    /// The connections to other brokers that the last scrape of the metrics used.
    pub lag_links: RefCell<HashMap<NodeId, Link>>,
    /// Notified when a new view has been published.
    pub view_changed: Signal,
    view: RefCell<Arc<View>>,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Shard>>> = const { RefCell::new(None) };
}

impl Shard {
    /// Makes this thread the shard `id`.
    pub fn install(id: ShardId, node: Arc<Node>, view: Arc<View>) -> Rc<Self> {
        storage::limit_open_files(node.admission.descriptors.clone());
        let config = ManagerConfig {
            broker: node.config.clone(),
            data_dir: node.data_dir.clone(),
            index: id.0,
            count: node.mailboxes.len(),
            compaction_bytes: node.budget.compaction_bytes,
            shared: node.replicas.clone(),
        };
        let shard = Rc::new_cyclic(|shard| Self {
            id,
            buffers: Buffers::new(&node.budget),
            memory: Memory::new(node.budget),
            replicas: ReplicaManager::new(
                ShardEnvironment {
                    node: node.clone(),
                    shard: shard.clone(),
                },
                config,
                view.image.clone(),
            ),
            node,
            bells: Bells::default(),
            logins: Logins::default(),
            requests: Requests::default(),
            stats: Stats::default(),

            peers: Peers::default(),
            producer_ids: ProducerIds::default(),
            lag_links: RefCell::default(),
            view_changed: Signal::default(),
            view: RefCell::new(view),
        });
        runtime::spawn(shard.memory.clone().relieve());
        let owner = shard.clone();
        runtime::spawn(async move { owner.buffers.tidy().await });
        // A task owns the installation, so that it ends while the runtime is still there.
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

    /// The shard of this thread.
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

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.view.borrow().image.clone()
    }

    pub fn has_quotas(&self) -> bool {
        !self.view.borrow().image.quotas().is_empty()
    }

    pub(super) fn publish(&self, view: Arc<View>) {
        self.stats.forget_deleted_topics(&view.image);
        self.logins.end_those_of_deleted_users(&view.image);
        self.view.replace(view);
        self.view_changed.notify();
    }

    /// Has the controller carry out `command`, and waits until every local shard has the change.
    pub async fn submit(self: &Rc<Self>, command: Command) -> Result<Outcome, ControlError> {
        let (outcome, version) = runtime::bridge(self.node.control.submit(command)).await?;
        self.call_all(move |shard| async move {
            shard.replicas.wait_until_applied(version).await;
        })
        .await;
        Ok(outcome)
    }

    /// Has `target` run `work`, through its inbox.
    pub fn post(&self, target: ShardId, work: impl FnOnce(Rc<Self>) + Send + 'static) {
        self.node.mailboxes[target.0].post(move || work(Self::current()));
    }

    /// Has `target` call `work` and run the future that it returns, to the end even if the caller
    /// stops waiting. The message is sent now, and work for this shard is called now.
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
        if target == self.id {
            start(self.clone());
        } else {
            self.post(target, start);
        }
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
    pub fn on_owners<I, F, W>(
        self: &Rc<Self>,
        items: Vec<(Route, I)>,
        work: W,
    ) -> impl Future<Output = Vec<F::Output>> + use<I, F, W>
    where
        I: Send + 'static,
        F: Future<Output: Send> + 'static,
        W: Fn(&Self, PartitionId, I) -> F + Clone + Send + 'static,
    {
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
            let started = shard
                .replicas
                .partition(id)
                .map(|partition| work(partition, item));
            async move { started.ok_or(ErrorCode::NotLeaderOrFollower)?.await }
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
