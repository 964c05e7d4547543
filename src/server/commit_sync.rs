//! Syncs the records below an offset commit, on topics that do not sync every write.
//!
//! A commit is always synced. If a power cut then took the records below it, new records would get
//! their offsets, and the group would skip those. So every replica in the ISR syncs its log before
//! the commit goes to the coordinator. A topic with `flush.messages=1` costs one look-up.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::protocol::StrBytes;

use super::coordinator::gather;
use super::shard::Shard;
use super::transactions::write_marker;
use crate::coordinator::own;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::partition::SYNC_ONLY;
use crate::protocol::{ErrorCode, NodeId};
use crate::runtime;

/// Returns the topics of which some partition could not be synced.
pub async fn sync_topics(
    shard: &Rc<Shard>,
    topics: &[OffsetCommitRequestTopic],
) -> BTreeSet<StrBytes> {
    let image = shard.image();
    let mut unsynced = BTreeSet::new();
    let mut by_replica: BTreeMap<NodeId, TopicPartitionSet> = BTreeMap::new();
    for asked in topics {
        let topic = image.topic(&asked.name);
        let Some(topic) = topic.filter(|topic| topic.config.flush_messages > 1) else {
            continue;
        };
        let name = own(&asked.name);
        for index in asked.partitions.iter().map(|it| it.partition_index) {
            match topic.partitions.get(index as usize) {
                // The coordinator refuses it.
                None => {}
                Some(state) if state.leader.is_none() => _ = unsynced.insert(name.clone()),
                Some(state) => state.isr.iter().for_each(|&node| {
                    (by_replica.entry(node).or_default()).insert((name.clone(), index));
                }),
            }
        }
    }
    if !by_replica.is_empty() {
        let syncs = (by_replica.into_iter()).map(|(node, asked)| sync_on(shard, node, asked));
        unsynced.extend(Box::pin(gather(syncs)).await.into_iter().flatten());
    }
    unsynced
}

/// Returns the topic of each partition that `node` has not synced in time.
async fn sync_on(shard: &Rc<Shard>, node: NodeId, partitions: TopicPartitionSet) -> Vec<StrBytes> {
    let timed_out = async {
        let timeout_ms = shard.config().offsets_commit_timeout_ms;
        runtime::sleep(Duration::from_millis(timeout_ms as u64)).await;
        vec![Err(ErrorCode::RequestTimedOut); partitions.len()]
    };
    let synced = write_marker(shard, node, SYNC_ONLY, &partitions);
    let outcomes = synced.or(timed_out).await;
    // Commits must go on during a rolling upgrade, while some brokers cannot be asked.
    let has_failed = |outcome| !matches!(outcome, Ok(()) | Err(ErrorCode::InvalidRequest));
    let results = partitions.into_iter().zip(outcomes);
    results
        .filter_map(|((topic, _), outcome)| has_failed(outcome).then_some(topic))
        .collect()
}
