//! Runs a coordinator for each partition of `__consumer_offsets` and `__transaction_state` that this
//! broker leads, on the shard that owns the partition, and takes requests to it from any shard.

mod groups;
mod host;
mod load;

use std::cell::RefCell;
use std::future::ready;
use std::rc::Rc;

use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

pub use self::groups::{Commits, ask, commits, distinct, list, visit, write_marker};
pub use self::host::Caller;
use self::host::Host;
use super::shard::Shard;
use super::view::{Route, View};
use crate::coordinator::group::GroupCoordinator;
use crate::coordinator::transaction::TransactionCoordinator;
use crate::coordinator::{Now, ReplySender, StateMachine, partition_of};
use crate::protocol::{ErrorCode, PartitionId};

/// How many of one request's groups or transactions are on their way to their coordinators at a time.
const KEYS_IN_FLIGHT: usize = 64;

/// What a coordinator needs of the shard that hosts it.
pub trait Machine: StateMachine {
    fn hosts(shard: &Shard) -> &Hosts<Self>;
    /// Follows every event, to start what the machine wants done in other partitions.
    fn send(&mut self, _shard: &Rc<Shard>, _caller: &dyn Fn() -> Caller<Self>) {}
}

/// The coordinators of one shard.
#[derive(Default)]
pub struct Coordinators {
    groups: Hosts<GroupCoordinator>,
    pub transactions: Hosts<TransactionCoordinator>,
}

/// Those of one kind.
pub struct Hosts<M>(RefCell<HashMap<PartitionId, Rc<Host<M>>>>);

impl<M> Default for Hosts<M> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<M: Machine> Hosts<M> {
    fn all(&self) -> Vec<Rc<Host<M>>> {
        self.0.borrow().values().cloned().collect()
    }

    /// Has a host for each of the topic's partitions on this shard.
    fn follow(&self, shard: &Rc<Shard>) {
        let view = shard.view();
        let mut hosts = self.0.borrow_mut();
        hosts.retain(|_, host| !host.is_stopped());
        let topic = view.image.topic(M::TOPIC);
        let indexes = 0..topic.map_or(0, |it| it.partitions.len()) as i32;
        let routes = indexes.filter_map(|index| view.route(M::TOPIC, index).ok());
        for partition in routes.filter_map(|(_, id)| shard.partition(id)) {
            let host = hosts.entry(partition.id);
            host.or_insert_with(|| Host::start(shard, partition));
        }
    }
}

/// Call when the shard has published a new view in place of `old`.
pub(super) fn follow(shard: &Rc<Shard>, old: &View) {
    shard.coordinators.groups.follow(shard);
    shard.coordinators.transactions.follow(shard);
    groups::follow(shard, old);
}

/// Hands the coordinator of `key` a request that may be parked, and waits for the answer.
pub async fn ask_for<M: Machine, T: Send + 'static>(
    shard: &Rc<Shard>,
    key: &str,
    request: impl FnOnce(&mut M, ReplySender<T>, Now<'_>) + Send + 'static,
) -> Result<T, ErrorCode> {
    ask_at(shard, route::<M>(shard, key)?, request).await
}

async fn ask_at<M: Machine, T: Send + 'static>(
    shard: &Rc<Shard>,
    route: Route,
    request: impl FnOnce(&mut M, ReplySender<T>, Now<'_>) + Send + 'static,
) -> Result<T, ErrorCode> {
    let work = move |coordinator: &mut M, now: Now<'_>| {
        let (reply, answer) = oneshot::channel();
        request(coordinator, reply, now);
        // An unloaded coordinator drops the replies that it still held.
        async move { answer.await.unwrap_or(Err(ErrorCode::NotCoordinator)) }
    };
    on_owner(shard, route, work).await?
}

/// Calls `work` on the coordinator of `key`, for what it can answer at once.
pub async fn visit_for<M: Machine, T: Send + 'static>(
    shard: &Rc<Shard>,
    key: &str,
    work: impl FnOnce(&mut M, Now<'_>) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    let route = route::<M>(shard, key)?;
    on_owner(shard, route, |machine, now| ready(work(machine, now))).await
}

/// Joins the lists of this broker's coordinators. One with some missing would mislead, so any error
/// is the answer.
pub async fn list_all<M: Machine, T: Send + 'static>(
    shard: &Rc<Shard>,
    list: impl Fn(&M, Now<'_>) -> Vec<T> + Clone + Send + 'static,
) -> Result<Vec<T>, ErrorCode> {
    let lists = shard.call_all(|shard| async move {
        let mut all = Vec::new();
        for host in M::hosts(&shard).all() {
            match host.when_loaded(&shard, |it, now| list(it, now)).await {
                Ok(listed) => all.extend(listed),
                Err(ErrorCode::NotCoordinator) => {}
                Err(code) => return Err(code),
            }
        }
        Ok(all)
    });
    let lists: Result<Vec<_>, ErrorCode> = lists.await.into_iter().collect();
    Ok(lists?.into_iter().flatten().collect())
}

/// The answers for the groups or transactions of one request, in their order.
pub async fn gather<F: Future>(answers: impl Iterator<Item = F>) -> Vec<F::Output> {
    let answers = stream::iter(answers).buffered(KEYS_IN_FLIGHT);
    answers.collect().await
}

fn route<M: Machine>(shard: &Shard, key: &str) -> Result<Route, ErrorCode> {
    let view = shard.view();
    let partitions = view.image.topic(M::TOPIC).map(|it| it.partitions.len());
    partitions
        .and_then(|count| view.route(M::TOPIC, partition_of(key, count)).ok())
        .ok_or(ErrorCode::NotCoordinator)
}

/// Calls `work` on the owner, and runs there the future that it returns.
async fn on_owner<M: Machine, F: Future<Output: Send + 'static> + 'static>(
    shard: &Rc<Shard>,
    (owner, id): Route,
    work: impl FnOnce(&mut M, Now<'_>) -> F + Send + 'static,
) -> Result<F::Output, ErrorCode> {
    let call = shard.call(owner, move |shard| async move {
        let host = M::hosts(&shard).0.borrow().get(&id).cloned();
        let host = host.ok_or(ErrorCode::NotCoordinator)?;
        Ok(host.when_loaded(&shard, work).await?.await)
    });
    call.await
}
