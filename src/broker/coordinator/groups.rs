//! The group coordinator in its host, and the ways for requests to reach it.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashSet;
use kafka_protocol::messages::GroupId;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use super::{Hosts, Machine, ask_at, ask_for, list_all, visit_for};
use crate::broker::shard::Shard;
use crate::broker::view::{HostedTopic, View};
use crate::coordinator::group::{GroupCoordinator, GroupRequest};
use crate::coordinator::{Now, ReplySender};
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, Offset, PartitionId};
use crate::runtime;

impl Machine for GroupCoordinator {
    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.coordinators.groups
    }
}

/// Tells this shard's coordinators of the topics that have changed since `old`.
pub(super) fn follow(shard: &Rc<Shard>, old: &View) {
    let view = shard.view();
    // ACLs decide which topics a regular expression takes in.
    let has_same_acls = old.image.acls().is_same(view.image.acls());
    let (old, new) = (&old.topics, &view.topics);
    let has_lost = old.keys().any(|id| !new.contains_key(id));
    let size = |topic: &HostedTopic| topic.owners.len();
    if !has_lost
        && has_same_acls
        && new
            .iter()
            .all(|(id, it)| old.get(id).map(size) == Some(size(it)))
    {
        return;
    }
    for host in shard.coordinators.groups.all() {
        // One that is still loading looks at the topics when it starts.
        host.step(shard, |groups, now| {
            groups.topics_changed();
            if has_lost {
                groups.forget_deleted_topics(now);
            }
        });
    }
}

/// Writes a marker to a partition of `__consumer_offsets` through its coordinator, which has offsets
/// that wait for it.
pub async fn write_marker(shard: &Rc<Shard>, index: i32, marker: Marker) -> Result<(), ErrorCode> {
    let route = shard.view().route(OFFSETS_TOPIC, index)?;
    let write =
        move |groups: &mut GroupCoordinator, reply, _: Now<'_>| groups.write_marker(marker, reply);
    ask_at(shard, route, write)
        .await
        .map_err(|error| match error {
            ErrorCode::NotCoordinator
            | ErrorCode::CoordinatorLoadInProgress
            | ErrorCode::CoordinatorNotAvailable => ErrorCode::NotLeaderOrFollower,
            _ => error,
        })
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
    for host in shard.coordinators.groups.all() {
        let mut last = None;
        while let Some(Some(next)) = host.step(shard, |groups, now| {
            groups.commits_after(last.as_ref(), now.topics)
        }) {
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
