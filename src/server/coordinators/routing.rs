//! Routes a request from any shard to the coordinator of its group or transactional id.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashSet;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::GroupId;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::{GroupCoordinator, GroupRequest};
use crate::coordinator::{Now, ReplySender, partition_of};
use crate::partition::HostedCoordinator;
use crate::protocol::{ErrorCode, Offset, PartitionId};
use crate::runtime;
use crate::server::shard::Shard;
use crate::server::view::Route;

/// How many of one request's groups or transactional ids are sent to coordinators concurrently.
const KEYS_IN_FLIGHT: usize = 64;

/// Sends the coordinator of `key` a request that it may park, and waits for the reply.
pub(super) async fn ask_for<C: HostedCoordinator, T: Send + 'static>(
    shard: &Rc<Shard>,
    key: &str,
    request: impl FnOnce(&mut C, ReplySender<T>, Now<'_>) + Send + 'static,
) -> Result<T, ErrorCode> {
    let (owner, id) = route::<C>(shard, key)?;
    let ask =
        move |shard: Rc<Shard>| async move { shard.replicas.coordinator(id)?.ask(request).await };
    shard.call(owner, ask).await
}

/// Calls `work` on the coordinator of `key`, for a query that needs no waiting.
pub async fn with_coordinator<C: HostedCoordinator, T: Send + 'static>(
    shard: &Rc<Shard>,
    key: &str,
    work: impl FnOnce(&mut C, Now<'_>) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    let (owner, id) = route::<C>(shard, key)?;
    let call = move |shard: Rc<Shard>| async move {
        shard.replicas.coordinator(id)?.when_loaded(work).await
    };
    shard.call(owner, call).await
}

/// Concatenates the lists of all of this broker's coordinators. Any error fails the whole call,
/// since a partial list would mislead.
pub async fn list_all<C: HostedCoordinator, T: Send + 'static>(
    shard: &Rc<Shard>,
    list: impl Fn(&C, Now<'_>) -> Vec<T> + Clone + Send + 'static,
) -> Result<Vec<T>, ErrorCode> {
    let lists = shard.call_all(|shard| async move {
        let mut all = Vec::new();
        for host in shard.replicas.coordinators::<C>() {
            match host.when_loaded(|it, now| list(it, now)).await {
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

/// Runs one request's futures, a bounded number at a time, and returns their results in order.
pub async fn gather<F: Future>(answers: impl Iterator<Item = F>) -> Vec<F::Output> {
    let answers = stream::iter(answers).buffered(KEYS_IN_FLIGHT);
    answers.collect().await
}

pub(super) fn route<C: HostedCoordinator>(shard: &Shard, key: &str) -> Result<Route, ErrorCode> {
    let view = shard.view();
    let partitions = view.image.topic(C::TOPIC).map(|it| it.partitions.len());
    partitions
        .and_then(|count| view.route(C::TOPIC, partition_of(key, count)).ok())
        .ok_or(ErrorCode::NotCoordinator)
}

/// Sends the group's coordinator a request that it may park, and waits for the reply.
pub async fn ask_group<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    request: impl FnOnce(ReplySender<T>) -> GroupRequest + Send + 'static,
) -> Result<T, ErrorCode> {
    let id = group.clone();
    ask_for(
        shard,
        group,
        move |groups: &mut GroupCoordinator, reply, now| {
            groups.handle(&id, request(reply), now);
        },
    )
    .await
}

/// Calls `work` on the group's coordinator, for a query that needs no waiting.
pub async fn with_group<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    work: impl FnOnce(&mut GroupCoordinator, Now<'_>) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    with_coordinator(shard, group, work).await
}

/// Every group that this broker coordinates.
pub async fn list_groups(shard: &Rc<Shard>) -> Result<Vec<ListedGroup>, ErrorCode> {
    list_all(shard, |groups: &GroupCoordinator, _| {
        groups.list().collect()
    })
    .await
}

/// A group and its committed offsets. `None` marks an assigned partition without a commit.
pub type CommittedOffsets = (StrBytes, BTreeMap<PartitionId, Option<Offset>>);

/// The committed offsets of every group that this shard coordinates. Yields between groups.
pub async fn committed_offsets(shard: &Rc<Shard>) -> Vec<CommittedOffsets> {
    let mut all = Vec::<CommittedOffsets>::new();
    for host in shard.replicas.coordinators::<GroupCoordinator>() {
        let mut last = None;
        while let Some(Some(next)) =
            host.step(|groups, now| groups.commits_after(last.as_ref(), now.topics))
        {
            last = Some(next.0.clone());
            all.push(next);
            runtime::yield_if_needed().await;
        }
    }
    all
}

/// Every share group that this shard coordinates, with the partitions in which it has state.
pub fn share_partitions(shard: &Shard) -> Vec<(StrBytes, Vec<PartitionId>)> {
    let hosts = shard
        .replicas
        .coordinators::<GroupCoordinator>()
        .into_iter();
    let lists = hosts.filter_map(|host| host.step(|groups, _| groups.all_share_partitions()));
    lists.flatten().collect()
}

/// Removes repeated groups, and keeps the order.
pub fn distinct(groups: Vec<GroupId>) -> impl Iterator<Item = GroupId> {
    let mut seen = HashSet::default();
    groups.into_iter().filter(move |id| seen.insert(id.clone()))
}
