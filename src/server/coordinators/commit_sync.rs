//! Fsyncs the records below an offset commit, on topics that do not fsync every write.
//!
//! An offset commit is always durable. If a power failure then lost the records below it, new
//! records would reuse their offsets, and the group would skip them. So every replica in the ISR
//! fsyncs its log before the commit goes to the coordinator. A topic with `flush.messages=1` costs
//! only a look-up.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::protocol::StrBytes;

use super::routing::gather;
use crate::coordinator::own;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::partition::SYNC_ONLY;
use crate::protocol::{ErrorCode, NodeId};
use crate::runtime;
use crate::server::shard::{Shard, write_marker};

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
                // The coordinator rejects an unknown partition.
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
    // An older broker answers INVALID_REQUEST, and commits must continue during a rolling upgrade.
    let has_failed = |outcome| !matches!(outcome, Ok(()) | Err(ErrorCode::InvalidRequest));
    let results = partitions.into_iter().zip(outcomes);
    results
        .filter_map(|((topic, _), outcome)| has_failed(outcome).then_some(topic))
        .collect()
}
