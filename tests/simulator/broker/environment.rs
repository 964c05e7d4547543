//! The surroundings that the simulator gives the real replica managers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future};
use futures_util::future::join_all;
use hayase::clock::Time;
use hayase::coordinator::share::LEASE_MS;
use hayase::coordinator::transaction::TopicPartitionSet;
use hayase::metadata::{ClusterImage, Command, ImageVersion, Outcome};
use hayase::partition::{
    CommandError, Environment, LeaderCall, LeaderReply, Managers, ReplicaEvent,
};
use hayase::protocol::batch::Marker;
use hayase::protocol::{ErrorCode, NodeId, PartitionId};
use hayase::runtime::{Permit, Semaphore, oneshot};
use hayase::storage::sim::SimDisk;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::{Manager, Process, SimStore};
use crate::coordinators::{self, Call};
use crate::message::{Message, Party, Position, Request, Response};
use crate::progress::Step;
use crate::quorum::wire_name;
use crate::sim::trace;

pub struct SimEnvironment {
    process: Weak<Process>,
    manager_index: usize,
    published: RefCell<Option<Arc<ClusterImage>>>,
    store: Option<SimStore>,
}

pub struct PeerConnection {
    node: NodeId,
    next: Position,
    timeout_ms: i64,
}

fn whole_ms(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros().div_ceil(1000)).unwrap_or(i64::MAX)
}

impl SimEnvironment {
    pub fn new(process: &Rc<Process>, manager_index: usize) -> Self {
        Self {
            process: Rc::downgrade(process),
            manager_index,
            published: RefCell::default(),
            store: SimStore::new(process),
        }
    }

    fn process(&self) -> Rc<Process> {
        self.process.upgrade().unwrap()
    }

    fn one_in(&self, count: u8) -> bool {
        self.process().machine.sim.borrow_mut().rng.u8(..count) == 0
    }
}

impl Environment for SimEnvironment {
    type Disk = SimDisk;
    type Manager = Manager;
    /// With the replicas that have moved.
    type Placement = (Arc<ClusterImage>, BTreeMap<PartitionId, usize>);
    /// A connection and a partition.
    type FetchWaker = (u64, PartitionId);
    type Peer = PeerConnection;
    type Store = SimStore;

    fn log_disk(&self, index: usize) -> SimDisk {
        match self.process().machine.directories.get(index) {
            Some(directory) => self.disk().through(directory.volume.clone()),
            None => self.disk(),
        }
    }

    fn disk(&self) -> SimDisk {
        self.process().machine.disk.clone()
    }

    fn store(&self) -> Option<&SimStore> {
        self.store.as_ref()
    }

    fn now(&self) -> Time {
        let process = self.process();
        (process.machine.clocks.borrow()).now(process.id, self.steady_ms())
    }

    fn steady_ms(&self) -> i64 {
        self.process().executor.now_ms()
    }

    fn instant(&self) -> Instant {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        *ORIGIN + Duration::from_millis(self.steady_ms() as u64)
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.process().executor.sleep(whole_ms(duration))
    }

    fn random_seed(&self) -> u64 {
        self.process().machine.sim.borrow_mut().rng.u64(..)
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.process().executor.spawn(task);
    }

    fn spawn_background(&self, task: impl Future<Output = ()> + 'static) {
        self.spawn(task);
    }

    async fn yield_if_needed(&self) {
        if self.one_in(8) {
            future::yield_now().await;
        }
    }

    async fn compute<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        self.sleep(Duration::from_millis(5)).await;
        job()
    }

    async fn call_managers<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        targets: Managers,
        work: impl FnOnce(Rc<Manager>) -> F + Clone + Send + 'static,
    ) -> Vec<T> {
        let process = self.process();
        let all = process.managers.get().unwrap();
        let indexes = match targets {
            Managers::First => 0..=0,
            Managers::OwnerOf(id) => process.manager_index(id)..=process.manager_index(id),
            Managers::At(index) => index..=index,
            Managers::All => 0..=all.len() - 1,
        };
        let calls = indexes.map(|index| {
            let ((reply, answer), manager, work) = (oneshot(), all[index].clone(), work.clone());
            // Another thread may be busy.
            let delay =
                (index != self.manager_index && self.one_in(4)).then(|| process.executor.sleep(2));
            self.spawn(async move {
                if let Some(delay) = delay {
                    delay.await;
                }
                reply.send(work(manager).await);
            });
            answer
        });
        let mut results = Vec::new();
        for call in Vec::from_iter(calls) {
            results.push(call.await.unwrap());
        }
        results
    }

    fn place(&self, image: &Arc<ClusterImage>) -> Self::Placement {
        let process = self.process();
        if process.disk_operations_in_flight.get() > 0 {
            (process.machine.sim.borrow_mut().progress).note(Step::MetadataInsideWrite);
        }
        (image.clone(), process.moved.borrow().clone())
    }

    fn place_on(&self, id: PartitionId, manager: usize) -> Self::Placement {
        let mut moved = self.process().moved.borrow().clone();
        moved.insert(id, manager);
        (self.published.borrow().clone().unwrap(), moved)
    }

    fn owns(&self, (image, moved): &Self::Placement, id: PartitionId) -> bool {
        let process = self.process();
        process.manager_index_in(moved, id) == self.manager_index
            && (image.partition(id)).is_some_and(|(_, state)| state.replicas.contains(&process.id))
    }

    fn publish(&self, (image, moved): Self::Placement) {
        if self.manager_index == 0 {
            self.process().applied.set(image.version());
            self.process().moved.replace(moved);
            self.published.replace(Some(image));
        }
    }

    async fn next_image(&self, current: &Arc<ClusterImage>) -> Arc<ClusterImage> {
        let process = self.process();
        let is_newer = || process.metadata_version() > current.version();
        process.changed.wait_until(is_newer).await;
        process.image.borrow().clone().unwrap()
    }

    async fn submit(&self, command: Command) -> Result<(Outcome, ImageVersion), CommandError> {
        self.process().submit(command).await
    }

    fn broker_epoch(&self) -> i64 {
        self.process().broker_epoch.get().unwrap()
    }

    fn metadata_confirmed_ms(&self) -> i64 {
        self.process().confirmed_ms.get()
    }

    async fn open_peer(&self, node: NodeId, timeout: Duration) -> io::Result<PeerConnection> {
        let connection = self.process().new_id();
        Ok(PeerConnection {
            node,
            next: Position {
                connection,
                number: 0,
            },
            timeout_ms: whole_ms(timeout),
        })
    }

    async fn read_from_peer(
        &self,
        peer: &mut PeerConnection,
        request: &FetchRequest,
    ) -> io::Result<FetchResponse> {
        let request = Request::Fetch(request.clone(), peer.next);
        peer.next.number += 1;
        let response = self
            .process()
            .call(peer.node, request, peer.timeout_ms)
            .await;
        match response.map(Rc::try_unwrap) {
            Some(Ok(Response::Fetched(response))) => Ok(response),
            Some(Err(duplicated)) => match &*duplicated {
                Response::Fetched(response) => Ok(response.clone()),
                _ => Err(io::ErrorKind::ConnectionRefused.into()),
            },
            Some(Ok(_)) => Err(io::ErrorKind::ConnectionRefused.into()),
            None => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    async fn fetch_from_leader(
        &self,
        peer: &mut PeerConnection,
        request: &FetchRequest,
        interrupt: impl Future<Output = ()>,
    ) -> io::Result<(FetchResponse, Permit)> {
        let (leader, connection) = (Party::Node(peer.node), peer.next.connection);
        let interrupted = async {
            interrupt.await;
            self.process().send(leader, Message::Interrupt(connection));
            std::future::pending().await
        };
        let response = self.read_from_peer(peer, request).or(interrupted).await?;
        Ok((response, Semaphore::new(1).acquire(1).await))
    }

    async fn write_marker(
        &self,
        leader: NodeId,
        marker: Marker,
        partitions: &TopicPartitionSet,
    ) -> Vec<Result<(), ErrorCode>> {
        let process = &self.process();
        let write = async |name| {
            let partition = (0..coordinators::PARTITIONS).find(|&it| wire_name(it) == name);
            let result = process
                .call_node(leader, partition.unwrap(), Call::Marker(marker))
                .await;
            if result.is_err() {
                (process.machine.sim.borrow_mut().progress).note(Step::MarkerRepeated);
            }
            result.map(drop)
        };
        join_all(partitions.iter().cloned().map(write)).await
    }

    async fn call_leader(&self, _: PartitionId, call: LeaderCall) -> LeaderReply {
        let (process, partition) = (self.process(), coordinators::SHARE_STATE);
        let leader = process
            .leader_of(partition)
            .ok_or(ErrorCode::LeaderNotAvailable)?;
        let answer = process
            .call_node(leader, partition, Call::Leader(call))
            .await?;
        let is_late = {
            let sim = &mut *process.machine.sim.borrow_mut();
            sim.chance(sim.plan.late_leases)
        };
        if is_late {
            process.executor.sleep(LEASE_MS + 100).await;
        }
        match answer {
            coordinators::Answer::State(state) => Ok(state),
            other => unreachable!("{other:?}"),
        }
    }

    fn wake(&self, (connection, id): (u64, PartitionId)) {
        self.process().fetch_sessions.wake(connection, id);
    }

    fn record(&self, event: ReplicaEvent) {
        let step = match event {
            ReplicaEvent::DamageFound => Step::DamageFound,
            ReplicaEvent::Mended => Step::Mended,
            ReplicaEvent::Moved => Step::Moved,
            ReplicaEvent::MovedToShard => Step::MovedToShard,
            ReplicaEvent::ShardMoveCalledOff => Step::ShardMoveCalledOff,
            ReplicaEvent::RebuildStarted => Step::Rebuilt,
            _ => return,
        };
        let process = self.process();
        let sim = &mut *process.machine.sim.borrow_mut();
        trace!(sim, "n{}: {step:?}", process.id);
        sim.progress.note(step);
        if matches!(step, Step::DamageFound) {
            sim.oracle.note_damage_found(process.id);
        }
    }
}
