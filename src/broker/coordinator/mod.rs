//! Runs a group coordinator for each partition of `__consumer_offsets` that this broker leads, on the
//! shard that owns the partition, and takes requests to it from any shard.

mod host;
mod load;

use std::cell::RefCell;
use std::future::ready;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::GroupId;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;
use tokio::sync::oneshot;

use self::host::Host;
use super::shard::Shard;
use super::view::{Route, View};
use crate::group::{Coordinator, Now, Reply, Request, Topics, partition_of};
use crate::metadata::{ClusterImage, OFFSETS_TOPIC};
use crate::protocol::{ErrorCode, PartitionId, TopicId};

/// How many of one request's groups are on their way to their coordinators at a time.
const GROUPS_IN_FLIGHT: usize = 64;

/// The coordinators of one shard.
#[derive(Default)]
pub struct Coordinators(RefCell<HashMap<PartitionId, Rc<Host>>>);

/// Call when the shard has published a new view in place of `old`.
pub(super) fn follow(shard: &Rc<Shard>, old: &View) {
    let view = shard.view();
    let mut hosts = shard.coordinators.0.borrow_mut();
    hosts.retain(|_, host| !host.is_stopped());
    if old.topics.keys().any(|id| !view.topics.contains_key(id)) {
        for host in hosts.values() {
            // One that is still loading looks for them when it starts.
            host.step(shard, Coordinator::forget_deleted_topics);
        }
    }
    let count = view
        .image
        .topic(OFFSETS_TOPIC)
        .map_or(0, |it| it.partitions.len());
    let routes = (0..count as i32).filter_map(|index| view.route(OFFSETS_TOPIC, index).ok());
    for partition in routes.filter_map(|(_, id)| shard.partition(id)) {
        let host = hosts.entry(partition.id);
        host.or_insert_with(|| Host::start(shard, partition));
    }
}

/// Hands the group's coordinator a request that may be parked, and waits for the answer.
pub async fn ask<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    request: impl FnOnce(Reply<T>) -> Request + Send + 'static,
) -> Result<T, ErrorCode> {
    let id = group.clone();
    let work = move |coordinator: &mut Coordinator, now: Now<'_>| {
        let (reply, answer) = oneshot::channel();
        coordinator.handle(&id, request(reply), now);
        // An unloaded coordinator drops the replies that it still held.
        async move { answer.await.unwrap_or(Err(ErrorCode::NotCoordinator)) }
    };
    on_owner(shard, route(shard, group)?, work).await?
}

/// Calls `work` on the group's coordinator, for what it can answer at once.
pub async fn visit<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    work: impl FnOnce(&mut Coordinator, Now<'_>) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    let route = route(shard, group)?;
    on_owner(shard, route, |groups, now| ready(work(groups, now))).await
}

/// Every group that this broker coordinates. A list with some missing would mislead, so any error is the answer.
pub async fn list(shard: &Rc<Shard>) -> Result<Vec<ListedGroup>, ErrorCode> {
    let lists = shard.call_all(|shard| async move {
        let hosts: Vec<_> = shard.coordinators.0.borrow().values().cloned().collect();
        let mut groups = Vec::new();
        for host in hosts {
            let listed =
                host.when_loaded(&shard, |coordinator, _| groups.extend(coordinator.list()));
            match listed.await {
                Ok(()) | Err(ErrorCode::NotCoordinator) => {}
                Err(code) => return Err(code),
            }
        }
        Ok(groups)
    });
    let lists: Result<Vec<_>, ErrorCode> = lists.await.into_iter().collect();
    Ok(lists?.into_iter().flatten().collect())
}

/// The answers for the groups of one request, in their order.
pub async fn gather<F: Future>(answers: impl Iterator<Item = F>) -> Vec<F::Output> {
    let answers = stream::iter(answers).buffered(GROUPS_IN_FLIGHT);
    answers.collect().await
}

/// Each group once, in the order of first mention.
pub fn distinct(groups: Vec<GroupId>) -> impl Iterator<Item = GroupId> {
    let mut seen = HashSet::default();
    groups.into_iter().filter(move |id| seen.insert(id.clone()))
}

fn route(shard: &Shard, group: &str) -> Result<Route, ErrorCode> {
    let view = shard.view();
    let partitions = view.image.topic(OFFSETS_TOPIC).map(|t| t.partitions.len());
    partitions
        .and_then(|count| view.route(OFFSETS_TOPIC, partition_of(group, count)).ok())
        .ok_or(ErrorCode::NotCoordinator)
}

/// Calls `work` on the owner, and runs there the future that it returns.
async fn on_owner<F: Future<Output: Send + 'static> + 'static>(
    shard: &Rc<Shard>,
    (owner, id): Route,
    work: impl FnOnce(&mut Coordinator, Now<'_>) -> F + Send + 'static,
) -> Result<F::Output, ErrorCode> {
    let call = shard.call(owner, move |shard| async move {
        let host = shard.coordinators.0.borrow().get(&id).cloned();
        let host = host.ok_or(ErrorCode::NotCoordinator)?;
        Ok(host.when_loaded(&shard, work).await?.await)
    });
    call.await
}

impl Topics for ClusterImage {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        let topic = self.topic(name)?;
        Some((topic.id, topic.partitions.len()))
    }
}
