//! What the handlers of share groups have in common: asking the group coordinator, and carrying its
//! changes of state to the state coordinators.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use crate::coordinator::group::{GroupError, GroupRequest, ShareReply, ShareRequest};
use crate::coordinator::{TopicLookup, own};
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::Operation;
use crate::server::shard::Shard;
use crate::server::{coordinators, share_state};

type TopicOutcomes = BTreeMap<TopicId, Result<(), ErrorCode>>;

pub(super) fn require_share_groups(cx: &RequestContext) -> Result<(), ErrorCode> {
    (cx.shard.image().has_share_groups().then_some(())).ok_or(ErrorCode::UnsupportedVersion)
}

/// The first checks of an admin request for a share group.
pub(super) fn admit(cx: &RequestContext, asked: Operation, group: &str) -> Result<(), ErrorCode> {
    require_share_groups(cx)?;
    cx.authorize_group(asked, group)?;
    (!group.is_empty())
        .then_some(())
        .ok_or(ErrorCode::InvalidGroupId)
}

/// The id and the partition count of a topic that the client may read.
pub(super) fn find_to_read(cx: &RequestContext, name: &str) -> Result<(TopicId, usize), ErrorCode> {
    cx.authorize_topic(Operation::Read, name)?;
    (cx.shard.image().find(name)).ok_or(ErrorCode::UnknownTopicOrPartition)
}

pub(super) async fn ask<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    request: impl FnOnce(ShareReply<T>) -> ShareRequest + Send + 'static,
) -> Result<T, GroupError> {
    coordinators::ask_group(shard, group, |reply| GroupRequest::Share(request(reply))).await?
}

/// Deletes an empty share group's state in the topics `only`, or in all. Returns the outcome for
/// each topic in which it had state.
pub(super) async fn delete_state(
    shard: &Rc<Shard>,
    group: &StrBytes,
    only: Option<BTreeSet<TopicId>>,
) -> Result<TopicOutcomes, GroupError> {
    // In a task of its own, so that the group stays locked to the end if the client disconnects.
    let group = own(group);
    let work = move |shard| async move { run_deletion(&shard, &group, only).await };
    shard.call(shard.id, work).await
}

async fn run_deletion(
    shard: &Rc<Shard>,
    group: &StrBytes,
    only: Option<BTreeSet<TopicId>>,
) -> Result<TopicOutcomes, GroupError> {
    let change = ask(shard, group, |reply| {
        ShareRequest::BeginDeletion(only, reply)
    })
    .await?;
    let mut outcomes = BTreeMap::new();
    if change.partitions.is_empty() {
        return Ok(outcomes);
    }
    let results = share_state::delete(shard, group, change.partitions.clone()).await;
    for (id, result) in change.partitions.iter().zip(results) {
        let of_topic = outcomes.entry(id.topic).or_insert(Ok(()));
        *of_topic = of_topic.and(result);
    }
    let done = outcomes.iter().filter(|(_, outcome)| outcome.is_ok());
    let done = done.map(|(&topic, _)| topic).collect();
    let end = |reply| ShareRequest::EndDeletion(change.lock, done, reply);
    ask(shard, group, end).await?;
    Ok(outcomes)
}
