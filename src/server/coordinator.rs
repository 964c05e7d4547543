//! Routes a request from any shard to the coordinator of its group or transactional id.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashSet;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::GroupId;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use super::shard::Shard;
use super::view::Route;
use crate::coordinator::group::{GroupCoordinator, GroupRequest};
use crate::coordinator::{Now, ReplySender, partition_of};
use crate::partition::HostedCoordinator;
use crate::protocol::{ErrorCode, Offset, PartitionId};
use crate::runtime;

/// How many of one request's groups or transactions are on their way to their coordinators at a time.
const KEYS_IN_FLIGHT: usize = 64;

/// Hands the coordinator of `key` a request that it may park, and waits for the answer.
pub async fn ask_for<C: HostedCoordinator, T: Send + 'static>(
    shard: &Rc<Shard>,
    key: &str,
    request: impl FnOnce(&mut C, ReplySender<T>, Now<'_>) + Send + 'static,
) -> Result<T, ErrorCode> {
    let (owner, id) = route::<C>(shard, key)?;
    let ask =
        move |shard: Rc<Shard>| async move { shard.replicas.coordinator(id)?.ask(request).await };
    shard.call(owner, ask).await
}

/// Calls `work` on the coordinator of `key`, for what it can answer at once.
pub async fn visit_for<C: HostedCoordinator, T: Send + 'static>(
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

/// Joins the lists of this broker's coordinators. A partial list would mislead, so any error is the
/// answer.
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

/// The answers for the groups or transactions of one request, in their order.
pub async fn gather<F: Future>(answers: impl Iterator<Item = F>) -> Vec<F::Output> {
    let answers = stream::iter(answers).buffered(KEYS_IN_FLIGHT);
    answers.collect().await
}

fn route<C: HostedCoordinator>(shard: &Shard, key: &str) -> Result<Route, ErrorCode> {
    let view = shard.view();
    let partitions = view.image.topic(C::TOPIC).map(|it| it.partitions.len());
    partitions
        .and_then(|count| view.route(C::TOPIC, partition_of(key, count)).ok())
        .ok_or(ErrorCode::NotCoordinator)
}

/// Hands the group's coordinator a request that may be parked, and waits for the answer.
pub async fn ask<T: Send + 'static>(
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

/// Calls `work` on the group's coordinator, for what it can answer at once.
pub async fn visit<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    work: impl FnOnce(&mut GroupCoordinator, Now<'_>) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    visit_for(shard, group, work).await
}

/// Every group that this broker coordinates.
pub async fn list(shard: &Rc<Shard>) -> Result<Vec<ListedGroup>, ErrorCode> {
    list_all(shard, |groups: &GroupCoordinator, _| {
        groups.list().collect()
    })
    .await
}

/// A group, and its committed offsets. `None` for a partition that it owns and has none for.
pub type Commits = (StrBytes, BTreeMap<PartitionId, Option<Offset>>);

/// Those of every group that this shard coordinates now. It gives way between groups.
pub async fn commits(shard: &Rc<Shard>) -> Vec<Commits> {
    let mut all = Vec::<Commits>::new();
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

/// Each group once, in the order of first mention.
pub fn distinct(groups: Vec<GroupId>) -> impl Iterator<Item = GroupId> {
    let mut seen = HashSet::default();
    groups.into_iter().filter(move |id| seen.insert(id.clone()))
}
