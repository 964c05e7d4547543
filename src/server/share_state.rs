//! Calls to share coordinators on behalf of the requests about share groups.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::coordinators::{gather, internal_topic};
use super::shard::{Shard, call_leader};
use crate::coordinator::share::{NO_START, ShareKey, StateCall};
use crate::metadata::{NewTopic, SHARE_STATE_TOPIC};
use crate::partition::{LeaderCall, LeaderReply, is_transient};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use crate::runtime;

const TIMEOUT: Duration = Duration::from_secs(5);
const BACKOFF: Duration = Duration::from_millis(50);

/// How far a group has come in a partition.
#[derive(Clone, Copy, Debug)]
pub struct ShareSummary {
    /// -1 if the group has not read the partition.
    pub start: Offset,
    pub leader_epoch: LeaderEpoch,
    /// The finished records beyond the start.
    pub finished: i64,
}

/// A start of -1 leaves existing state as it is. Any other replaces state of a lower epoch.
pub async fn initialize(
    shard: &Rc<Shard>,
    group: &str,
    state_epoch: i32,
    starts: Vec<(PartitionId, Offset)>,
) -> Vec<Result<(), ErrorCode>> {
    let calls = starts
        .into_iter()
        .map(|(id, start)| (id, StateCall::Initialize { state_epoch, start }));
    Vec::from_iter(
        call_all(shard, group, calls)
            .await
            .into_iter()
            .map(|it| it.map(drop)),
    )
}

pub async fn delete(
    shard: &Rc<Shard>,
    group: &str,
    partitions: Vec<PartitionId>,
) -> Vec<Result<(), ErrorCode>> {
    let calls = partitions.into_iter().map(|id| (id, StateCall::Delete));
    Vec::from_iter(
        call_all(shard, group, calls)
            .await
            .into_iter()
            .map(|it| it.map(drop)),
    )
}

pub async fn summarize(
    shard: &Rc<Shard>,
    group: &str,
    partitions: Vec<PartitionId>,
) -> Vec<Result<ShareSummary, ErrorCode>> {
    let calls = partitions.into_iter().map(|id| (id, StateCall::Describe));
    let summaries = call_all(shard, group, calls)
        .await
        .into_iter()
        .map(|reply| {
            let state = reply?;
            Ok(ShareSummary {
                start: state.as_ref().map_or(NO_START, |it| it.start),
                leader_epoch: state.as_ref().map_or(LeaderEpoch(-1), |it| it.leader_epoch),
                finished: state.map_or(0, |it| it.finished()),
            })
        });
    summaries.collect()
}

/// Only `Initialize` creates `__share_group_state`. Without that topic there is no state.
async fn call_all(
    shard: &Rc<Shard>,
    group: &str,
    calls: impl Iterator<Item = (PartitionId, StateCall)>,
) -> Vec<LeaderReply> {
    let (calls, group) = (Vec::from_iter(calls), std::sync::Arc::<str>::from(group));
    let topic = match calls.first() {
        Some((_, StateCall::Initialize { .. })) => {
            match internal_topic(shard, SHARE_STATE_TOPIC, NewTopic::share_state).await {
                Ok(topic) => Some(topic),
                Err(refusal) => return vec![Err(refusal.code); calls.len()],
            }
        }
        _ => shard.image().topic(SHARE_STATE_TOPIC).cloned(),
    };
    let Some(topic) = topic else {
        return vec![Ok(None); calls.len()];
    };
    let deadline = Instant::now() + TIMEOUT;
    let replies = calls.into_iter().map(|(partition, call)| {
        let key = ShareKey {
            group: group.clone(),
            partition,
        };
        let id = PartitionId {
            topic: topic.id,
            index: key.coordinator(topic.partitions.len()),
        };
        let call = LeaderCall::State(key, call);
        async move {
            loop {
                match call_leader(shard, id, call.clone()).await {
                    Err(code) if is_transient(code) && Instant::now() < deadline => {
                        runtime::sleep(BACKOFF).await;
                    }
                    Err(code)
                        if is_transient(code) && code != ErrorCode::UnknownTopicOrPartition =>
                    {
                        return Err(ErrorCode::CoordinatorNotAvailable);
                    }
                    reply => return reply,
                }
            }
        }
    });
    gather(replies).await
}
