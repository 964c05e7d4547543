//! A broker process. Its replicas and coordinators are the real `hayase::partition`. What stands here
//! takes the place of the control thread and of `hayase::server`.

mod calls;
mod environment;
mod fetch;
mod lifecycle;
mod moves;
mod requests;
mod scan;
mod shares;
mod store;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::FutureExt;
use hayase::config::BrokerConfig;
use hayase::metadata::{ClusterImage, ImageVersion};
use hayase::partition::{Partition, ReplicaManager};
use hayase::protocol::{NodeId, PartitionId};
use hayase::runtime::{Sender, Signal, oneshot};
use hayase::storage::sim::SimDisk;

use self::environment::SimEnvironment;
pub use self::lifecycle::{Exit, HEARTBEAT_MS};
pub use self::store::SimStore;
use crate::clocks::Clocks;
use crate::directories::Directory;
use crate::executor::Executor;
use crate::message::{Message, Party, Request, Response};
use crate::quorum::partition_id;
use crate::sim::Sim;

pub type Manager = ReplicaManager<SimEnvironment>;
pub type Replica = Partition<SimEnvironment>;

/// What a process gets from its machine.
#[derive(Clone)]
pub struct Machine {
    pub config: Arc<BrokerConfig>,
    pub disk: SimDisk,
    pub directories: Rc<[Directory]>,
    /// Tasks borrow it. So nothing that holds it may poll them.
    pub sim: Rc<RefCell<Sim>>,
    pub clocks: Rc<RefCell<Clocks>>,
}

pub struct Process {
    id: NodeId,
    machine: Machine,
    pub executor: Executor,
    managers: OnceCell<Vec<Rc<Manager>>>,
    manager_count: usize,
    /// The replicas that are no longer on their first manager, as published.
    moved: RefCell<BTreeMap<PartitionId, usize>>,
    moving: Cell<Option<PartitionId>>,
    /// The newest metadata that has arrived.
    pub image: RefCell<Option<Arc<ClusterImage>>>,
    /// The version of the image that the managers have published.
    applied: Cell<ImageVersion>,
    pub broker_epoch: Cell<Option<i64>>,
    confirmed_ms: Cell<i64>,
    /// Its logs are open, and it takes requests.
    pub is_serving: Cell<bool>,
    wants_shutdown: Cell<bool>,
    may_shut_down: Cell<bool>,
    pub exit: Cell<Option<Exit>>,
    /// Notified when any of the above changes.
    changed: Signal,
    awaited: RefCell<BTreeMap<u64, Sender<Rc<Response>>>>,
    connections: requests::Connections,
    fetch_sessions: fetch::Sessions,
    /// By tiered partition.
    is_scanning: [Cell<bool>; 2],
    /// The directories that were offline when it had opened its logs.
    pub has_started_without: RefCell<Vec<usize>>,
    pub disk_operations_in_flight: Cell<usize>,
}

impl Process {
    pub fn handle_metadata(&self, image: Arc<ClusterImage>) {
        if self.metadata_version() < image.version() {
            self.image.replace(Some(image));
            self.changed.notify();
        }
    }

    pub fn metadata_version(&self) -> ImageVersion {
        (self.image.borrow().as_ref()).map_or(ImageVersion(0), |it| it.version())
    }

    pub fn handle_response(&self, id: u64, response: Rc<Response>) {
        if let Some(waiter) = self.awaited.borrow_mut().remove(&id) {
            waiter.send(response);
        }
    }

    fn manager_index(&self, id: PartitionId) -> usize {
        self.manager_index_in(&self.moved.borrow(), id)
    }

    fn manager_index_in(&self, moved: &BTreeMap<PartitionId, usize>, id: PartitionId) -> usize {
        let first = (id.index as usize + id.topic.0.as_u128() as usize) % self.manager_count;
        moved.get(&id).copied().unwrap_or(first)
    }

    /// The manager that would have the partition. `None` until the process has registered.
    pub fn manager(&self, id: PartitionId) -> Option<&Rc<Manager>> {
        Some(&self.managers.get()?[self.manager_index(id)])
    }

    pub fn replica(&self, partition: usize) -> Option<Rc<Replica>> {
        let id = partition_id(partition);
        self.manager(id)?.partition(id)
    }

    pub fn leader_of(&self, partition: usize) -> Option<NodeId> {
        let image = self.image.borrow();
        image.as_ref()?.partition(partition_id(partition))?.1.leader
    }

    fn send(&self, to: Party, message: Message) {
        (self.machine.sim.borrow_mut()).send(Party::Node(self.id), to, message);
    }

    fn respond(&self, to: Party, id: u64, response: Response) {
        self.send(to, Message::Response(id, response.into()));
    }

    fn new_id(&self) -> u64 {
        self.machine.sim.borrow_mut().new_id()
    }

    /// `None` after the timeout.
    async fn call(&self, to: NodeId, request: Request, timeout_ms: i64) -> Option<Rc<Response>> {
        let (id, (waiter, response)) = (self.new_id(), oneshot());
        self.awaited.borrow_mut().insert(id, waiter);
        self.send(Party::Node(to), Message::Request(id, request.into()));
        let timed_out = async {
            self.executor.sleep(timeout_ms).await;
            None
        };
        response.or(timed_out).await
    }
}
