//! Computes consumer group lag. The coordinator has the committed offsets, and asks the leaders for
//! their log start offsets and high watermarks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::lag_of;
use crate::protocol::TopicId;
use crate::runtime;
use crate::server::shard::Shard;
use crate::server::{coordinators, log_ranges};

/// Bounds the number of series, since clients choose how many groups and topics there are.
const MAX_REPORTED: usize = 10_000;

/// A group and a topic.
pub(super) type GroupTopic = (StrBytes, TopicId);

/// One group's lag on one topic.
#[derive(Default)]
pub(super) struct Lag {
    pub records: i64,
    /// The partitions that `records` leaves out, because their lag is unknown.
    pub unknown: usize,
}

/// Keeps the largest lags, sorted by group and topic, and returns how many it dropped.
pub(super) fn keep_greatest(lags: &mut Vec<&(GroupTopic, Lag)>) -> usize {
    let left_out = lags.len().saturating_sub(MAX_REPORTED);
    if left_out > 0 {
        lags.sort_by_key(|(_, lag)| Reverse((lag.records, lag.unknown)));
        lags.truncate(MAX_REPORTED);
    }
    lags.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    left_out
}

/// The lags of the groups that this shard coordinates.
pub(super) async fn measure(shard: &Rc<Shard>) -> Vec<(GroupTopic, Lag)> {
    // Read the commits first, so that none is ahead of the high watermark it is compared with.
    let commits = coordinators::committed_offsets(shard).await;
    let partitions = commits.iter().flat_map(|(_, offsets)| offsets.keys());
    let logs = log_ranges::ask_leaders(shard, partitions.copied()).await;
    let mut lags = Vec::new();
    for (group, offsets) in commits {
        let mut by_topic = BTreeMap::<_, Lag>::new();
        for (id, committed) in offsets {
            let lag = by_topic.entry((group.clone(), id.topic)).or_default();
            match (logs.get(&id)).and_then(|log| lag_of(committed.map(|it| it.0), log)) {
                Some(records) => lag.records = lag.records.saturating_add(records),
                None => lag.unknown += 1,
            }
            runtime::yield_if_needed().await;
        }
        lags.extend(by_topic);
    }
    lags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_lags_are_dropped_beyond_the_limit() {
        let names = Vec::from_iter((0..MAX_REPORTED + 2).map(|index| format!("{index:05}")));
        let lag = |records| Lag {
            records,
            unknown: 0,
        };
        let pairs = names
            .iter()
            .map(|name| (StrBytes::from(name.clone()), TopicId(uuid::Uuid::nil())));
        let all = Vec::from_iter(pairs.zip((0..).map(lag)));
        let mut lags = Vec::from_iter(&all);
        assert_eq!(keep_greatest(&mut lags), 2);
        assert_eq!((lags.len(), lags[0].0.0.as_str()), (MAX_REPORTED, "00002"));
        assert_eq!(keep_greatest(&mut lags), 0);
    }
}
