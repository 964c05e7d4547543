//! Computes groups' lag. The coordinator has the committed offsets. It asks the state coordinators for
//! share groups' progress, and the leaders for their log start offsets and high watermarks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::{lag_of, share_lag_of};
use crate::protocol::{Offset, PartitionId, TopicId};
use crate::runtime;
use crate::server::shard::Shard;
use crate::server::share_state::{self, ShareSummary};
use crate::server::stream::with_timeout;
use crate::server::{coordinators, log_ranges};

/// For all share groups together.
const SHARE_STATE_TIMEOUT: Duration = Duration::from_secs(1);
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

/// How far a group is in a partition, if that is known.
enum Progress {
    Committed(Option<Offset>),
    Shared(Option<ShareSummary>),
}

impl Progress {
    fn lag(self, log: &Range<i64>) -> Option<i64> {
        match self {
            Self::Committed(offset) => lag_of(offset.map(|it| it.0), log),
            Self::Shared(summary) => {
                summary.and_then(|it| share_lag_of(it.start, it.finished, log))
            }
        }
    }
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
    // Read the groups' progress first, so that none is ahead of the high watermark it is compared
    // with.
    let mut groups = share_progress(shard).await;
    for (group, offsets) in coordinators::committed_offsets(shard).await {
        let offsets = offsets
            .into_iter()
            .map(|(id, it)| (id, Progress::Committed(it)));
        groups.push((group, offsets.collect()));
        runtime::yield_if_needed().await;
    }
    let partitions = groups.iter().flat_map(|(_, progress)| progress);
    let logs = log_ranges::ask_leaders(shard, partitions.map(|(id, _)| *id)).await;
    let mut lags = Vec::new();
    for (group, progress) in groups {
        let mut by_topic = BTreeMap::<_, Lag>::new();
        for (id, progress) in progress {
            let lag = by_topic.entry((group.clone(), id.topic)).or_default();
            match logs.get(&id).and_then(|log| progress.lag(log)) {
                Some(records) => lag.records = lag.records.saturating_add(records),
                None => lag.unknown += 1,
            }
            runtime::yield_if_needed().await;
        }
        lags.extend(by_topic);
    }
    lags
}

/// Asks the state coordinators of the share groups that this shard coordinates.
async fn share_progress(shard: &Rc<Shard>) -> Vec<(StrBytes, Vec<(PartitionId, Progress)>)> {
    let mut groups = coordinators::share_partitions(shard);
    groups.retain(|(_, partitions)| !partitions.is_empty());
    let deadline = Instant::now() + SHARE_STATE_TIMEOUT;
    let answers = groups.into_iter().map(async |(group, partitions)| {
        let left = deadline.saturating_duration_since(Instant::now());
        let ask = async { Ok(share_state::summarize(shard, &group, partitions.clone()).await) };
        let mut summaries = with_timeout(left, ask).await.into_iter().flatten();
        let mut next = || Progress::Shared(summaries.next().and_then(Result::ok));
        let progress = partitions.into_iter().map(|id| (id, next())).collect();
        (group, progress)
    });
    coordinators::gather(answers).await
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
