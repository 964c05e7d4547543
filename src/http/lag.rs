//! Computes groups' lag. The coordinator has the committed offsets. It asks the state coordinators for
//! share groups' progress, and the leaders for their log start offsets, high watermarks and timestamps.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::{lag_of, share_lag_of};
use crate::protocol::{Offset, PartitionId, TopicId};
use crate::runtime;
use crate::server::record_times::{self, Position};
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
    /// The age of the oldest record that the group has yet to read, of those whose age is known.
    pub time_ms: i64,
    /// Whether `time_ms` leaves out a partition that `records` includes.
    pub lacks_times: bool,
}

impl Lag {
    /// `None` if it would be 0 while a partition is left out, since 0 says that the group has caught up.
    pub fn known_records(&self) -> Option<i64> {
        (self.records > 0 || self.unknown == 0).then_some(self.records)
    }

    /// Likewise.
    pub fn known_seconds(&self) -> Option<f64> {
        (self.time_ms > 0 || self.unknown == 0 && !self.lacks_times)
            .then_some(self.time_ms as f64 / 1e3)
    }
}

/// How far a group is in a partition, if that is known.
enum Progress {
    Committed(Option<Offset>),
    Shared(Option<ShareSummary>),
}

impl Progress {
    /// The first offset that the group has yet to finish.
    fn position(&self) -> Option<Offset> {
        match self {
            Self::Committed(offset) => *offset,
            Self::Shared(summary) => summary.as_ref().map(|it| it.start),
        }
    }

    fn lag(&self, log: &Range<i64>) -> Option<i64> {
        match self {
            Self::Committed(offset) => lag_of(offset.map(|it| it.0), log),
            Self::Shared(summary) => summary
                .as_ref()
                .and_then(|it| share_lag_of(it.start, it.finished, log)),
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
    // The positions at which groups lag, each with its index in `lags`.
    let (mut lags, mut behind) = (Vec::new(), Vec::new());
    for (group, progress) in groups {
        let mut indexes = BTreeMap::new();
        for (id, progress) in progress {
            let index = *indexes.entry(id.topic).or_insert_with(|| {
                lags.push(((group.clone(), id.topic), Lag::default()));
                lags.len() - 1
            });
            let lag = &mut lags[index].1;
            match logs
                .get(&id)
                .and_then(|log| Some((log.start, progress.lag(log)?)))
            {
                Some((_, 0)) => {}
                Some((start, records)) => {
                    lag.records = lag.records.saturating_add(records);
                    behind.extend(
                        progress
                            .position()
                            .map(|at| (index, (id, at.max(Offset(start))))),
                    );
                }
                None => lag.unknown += 1,
            }
            runtime::yield_if_needed().await;
        }
    }
    add_times(shard, &mut lags, behind).await;
    lags
}

async fn add_times(
    shard: &Rc<Shard>,
    lags: &mut [(GroupTopic, Lag)],
    behind: Vec<(usize, Position)>,
) {
    let times = record_times::ask_leaders(shard, behind.iter().map(|(_, at)| *at)).await;
    let now_ms = runtime::now_ms();
    for (index, position) in behind {
        let lag = &mut lags[index].1;
        // A record without a timestamp has -1.
        match times.get(&position).filter(|time_ms| **time_ms >= 0) {
            Some(time_ms) => lag.time_ms = lag.time_ms.max(now_ms - time_ms),
            None => lag.lacks_times = true,
        }
        runtime::yield_if_needed().await;
    }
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
            ..Lag::default()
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
