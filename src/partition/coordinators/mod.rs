//! Runs a coordinator for each partition of an internal topic that a manager leads. A new kind of coordinator needs a [`HostedCoordinator`], a field in
//! [`Coordinators`], and a line in its `apply_image`.

mod host;
mod load;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

pub use self::host::CoordinatorHost;
use super::env::{Environment, ReplicaEvent};
use super::retention::delete_records;
use super::state::Partition;
use crate::coordinator::group::GroupCoordinator;
use crate::coordinator::share::ShareCoordinator;
use crate::coordinator::transaction::{PendingMarkers, TopicPartitionSet, TransactionCoordinator};
use crate::coordinator::{CoordinatorEvent, StateMachine};
use crate::metadata::{ClusterImage, TopicChange};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, NodeId, PartitionId};
use crate::runtime::oneshot;

/// A coordinator's state machine, with what ties it to a manager.
pub trait HostedCoordinator: StateMachine {
    fn hosts<E: Environment>(all: &Coordinators<E>) -> &Hosts<E, Self>;

    /// Runs after every event, to start what the state machine wants done in other partitions, and
    /// to pass on what it has for the metrics.
    fn send_requests<E: Environment>(&mut self, _host: &Rc<CoordinatorHost<E, Self>>) {}
}

impl HostedCoordinator for GroupCoordinator {
    fn hosts<E: Environment>(all: &Coordinators<E>) -> &Hosts<E, Self> {
        &all.groups
    }

    fn send_requests<E: Environment>(&mut self, host: &Rc<CoordinatorHost<E, Self>>) {
        record(host.partition.env(), self.take_events());
    }
}

impl HostedCoordinator for TransactionCoordinator {
    fn hosts<E: Environment>(all: &Coordinators<E>) -> &Hosts<E, Self> {
        &all.transactions
    }

    fn send_requests<E: Environment>(&mut self, host: &Rc<CoordinatorHost<E, Self>>) {
        record(host.partition.env(), self.take_events());
        for markers in self.take_markers() {
            send_markers(host, markers);
        }
    }
}

impl HostedCoordinator for ShareCoordinator {
    fn hosts<E: Environment>(all: &Coordinators<E>) -> &Hosts<E, Self> {
        &all.shares
    }

    /// If the deletion fails, the next one covers it.
    fn send_requests<E: Environment>(&mut self, host: &Rc<CoordinatorHost<E, Self>>) {
        if let Some(offset) = self.prune(host.partition.high_watermark()) {
            let deleted = delete_records(host.partition.clone(), offset, Duration::ZERO);
            host.partition.env().spawn(async move { _ = deleted.await });
        }
    }
}

fn record(env: &impl Environment, events: Vec<CoordinatorEvent>) {
    (events.into_iter()).for_each(|event| env.record(ReplicaEvent::Coordinator(event)));
}

/// The coordinators of one manager.
pub struct Coordinators<E: Environment> {
    groups: Hosts<E, GroupCoordinator>,
    transactions: Hosts<E, TransactionCoordinator>,
    shares: Hosts<E, ShareCoordinator>,
}

impl<E: Environment> Default for Coordinators<E> {
    fn default() -> Self {
        Self {
            groups: Hosts(RefCell::default()),
            transactions: Hosts(RefCell::default()),
            shares: Hosts(RefCell::default()),
        }
    }
}

impl<E: Environment> Coordinators<E> {
    /// Call when `new` has been published in place of `old`. `find` gives the manager's replicas.
    pub(super) fn apply_image(
        &self,
        old: &ClusterImage,
        new: &ClusterImage,
        find: impl Fn(PartitionId) -> Option<Rc<Partition<E>>>,
    ) {
        self.groups.apply_image(new, &find);
        self.transactions.apply_image(new, &find);
        self.shares.apply_image(new, &find);
        self.tell_groups_of_topic_changes(old, new);
    }

    fn tell_groups_of_topic_changes(&self, old: &ClusterImage, new: &ClusterImage) {
        let hosts = self.groups.all();
        if hosts.is_empty() {
            return;
        }
        let changes = new.changes_since(old);
        // ACLs decide which topics a regular expression subscribes to.
        if old.acls().is_same(new.acls()) && !changes.iter().any(TopicChange::changes_size) {
            return;
        }
        for host in hosts {
            // A coordinator that is still loading reads the topics when it starts.
            host.step(|groups, now| {
                groups.topics_changed();
                for topic in changes.iter().filter_map(TopicChange::deleted) {
                    groups.forget_deleted_topic(&topic.name, now);
                }
            });
        }
    }
}

/// The hosts for one internal topic.
pub struct Hosts<E: Environment, C>(RefCell<BTreeMap<PartitionId, Rc<CoordinatorHost<E, C>>>>);

impl<E: Environment, C: HostedCoordinator> Hosts<E, C> {
    pub(super) fn get(&self, id: PartitionId) -> Result<Rc<CoordinatorHost<E, C>>, ErrorCode> {
        (self.0.borrow().get(&id).cloned()).ok_or(ErrorCode::NotCoordinator)
    }

    pub(super) fn all(&self) -> Vec<Rc<CoordinatorHost<E, C>>> {
        self.0.borrow().values().cloned().collect()
    }

    /// Keeps one host for each of the manager's replicas of the topic.
    fn apply_image(
        &self,
        image: &ClusterImage,
        find: impl Fn(PartitionId) -> Option<Rc<Partition<E>>>,
    ) {
        let mut hosts = self.0.borrow_mut();
        hosts.retain(|_, host| !host.partition.is_stopping());
        let Some(topic) = image.topic(C::TOPIC) else {
            return;
        };
        let (topic, indexes) = (topic.id, 0..topic.partitions.len() as i32);
        for partition in indexes.filter_map(|index| find(PartitionId { topic, index })) {
            (hosts.entry(partition.id)).or_insert_with(|| CoordinatorHost::start(partition));
        }
    }
}

/// Takes markers to the leaders of their partitions, and the results back to the coordinator.
fn send_markers<E: Environment>(
    host: &Rc<CoordinatorHost<E, TransactionCoordinator>>,
    markers: PendingMarkers,
) {
    let image = host.partition.context.image();
    let mut by_leader: BTreeMap<Option<NodeId>, TopicPartitionSet> = BTreeMap::new();
    for (topic, index) in markers.partitions {
        let state = (image.topic(&topic)).and_then(|it| it.partitions.get(index as usize));
        let led = by_leader.entry(state.and_then(|it| it.leader));
        led.or_default().insert((topic, index));
    }
    for (leader, partitions) in by_leader {
        let (owned, generation, id) = (host.clone(), host.generation(), markers.id.clone());
        host.partition.env().spawn(async move {
            let env = owned.partition.env();
            let results = match leader {
                Some(leader) => env.write_marker(leader, markers.marker, &partitions).await,
                None => vec![Err(ErrorCode::LeaderNotAvailable); partitions.len()],
            };
            // A coordinator that was loaded since has not sent these markers.
            if owned.generation() == generation {
                owned.step(|coordinator, now| {
                    for (partition, result) in partitions.into_iter().zip(results) {
                        coordinator.marker_ended(&id, partition, result, now);
                    }
                });
            }
        });
    }
}

/// Starts to write a marker to a partition of `__consumer_offsets`. It goes through the group
/// coordinator, which has pending offsets that wait for it.
pub(super) fn write_offsets_marker<E: Environment>(
    host: Result<Rc<CoordinatorHost<E, GroupCoordinator>>, ErrorCode>,
    marker: Marker,
) -> impl Future<Output = Result<(), ErrorCode>> + use<E> {
    let (done, written) = oneshot();
    if let Ok(host) = host {
        let owned = host.clone();
        host.partition.env().spawn(async move {
            done.send(
                owned
                    .ask(|it, reply, _| it.write_marker(marker, reply))
                    .await,
            );
        });
    }
    async move {
        let result = written.await.unwrap_or(Err(ErrorCode::NotCoordinator));
        result.map_err(|code| match code {
            ErrorCode::NotCoordinator
            | ErrorCode::CoordinatorLoadInProgress
            | ErrorCode::CoordinatorNotAvailable => ErrorCode::NotLeaderOrFollower,
            code => code,
        })
    }
}
