//! The owner's side of a fetch: finds the file ranges, and notes who waits for more.

use std::rc::Rc;

use tracing::error;

use super::{Limits, Watcher};
use crate::broker::LogRange;
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use crate::runtime;

/// What a client asks of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub offset: Offset,
    pub max_bytes: usize,
    pub current_leader_epoch: LeaderEpoch,
    pub last_fetched_epoch: LeaderEpoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub log_start: Offset,
    pub high_watermark: Offset,
}

pub struct Found {
    pub bounds: Bounds,
    pub range: Option<LogRange>,
    /// Where the client's log parts from ours.
    pub diverging: Option<(LeaderEpoch, Offset)>,
}

pub(super) struct Visit {
    pub partition: PartitionId,
    pub wanted: Wanted,
    pub watcher: Watcher,
}

/// Reads this shard's part of a fetch. It may use the whole of the request's limit, since it cannot
/// know what other shards find; the reader trims the sum.
pub(super) async fn visit_all(
    shard: Rc<Shard>,
    visits: Vec<Visit>,
    limits: Limits,
) -> Vec<Result<Found, ErrorCode>> {
    let mut results = Vec::with_capacity(visits.len());
    let mut found_bytes = 0;
    for visit in visits {
        let result = match shard.partition(visit.partition) {
            Some(partition) => read(&partition, visit, limits, found_bytes).await,
            None => Err(ErrorCode::NotLeaderOrFollower),
        };
        if let Ok(Found {
            range: Some(range), ..
        }) = &result
        {
            found_bytes += range.length;
            runtime::yield_if_needed().await;
        }
        results.push(result);
    }
    results
}

async fn read(
    partition: &Partition,
    Visit {
        wanted, watcher, ..
    }: Visit,
    limits: Limits,
    found_bytes: usize,
) -> Result<Found, ErrorCode> {
    loop {
        partition.check_epoch(wanted.current_leader_epoch)?;
        let log = partition.log()?;
        let look = || Bounds {
            log_start: log.log_start(),
            high_watermark: partition.high_watermark(),
        };
        let mut found = Found {
            bounds: look(),
            range: None,
            diverging: None,
        };
        if wanted.offset < log.log_start() {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        if wanted.last_fetched_epoch.0 >= 0 {
            let end = partition.end_of_epoch(wanted.last_fetched_epoch)?;
            let (epoch, end) = end.ok_or(ErrorCode::OffsetOutOfRange)?;
            if epoch < wanted.last_fetched_epoch || end < wanted.offset {
                found.diverging = Some((epoch, end));
                return Ok(found);
            }
        }
        if wanted.offset > log.log_end() {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        if wanted.offset < found.bounds.high_watermark {
            let max_bytes = wanted
                .max_bytes
                .min(limits.max_bytes.saturating_sub(found_bytes));
            let below = found.bounds.high_watermark;
            let range = log
                .read(wanted.offset, below, max_bytes, found_bytes == 0)
                .await;
            found.range = range.map_err(|error| {
                if error.code() == ErrorCode::KafkaStorageError {
                    error!("cannot read {partition}: {error}");
                }
                error.code()
            })?;
        }
        if found
            .range
            .as_ref()
            .is_some_and(|range| range.length >= limits.min_bytes)
        {
            return Ok(found);
        }
        // A change during the read rang no bell of ours, so it has to be looked at now.
        if look() == found.bounds {
            partition.watch(watcher);
        } else if found.range.is_none() {
            continue;
        } else {
            watcher.ring(&Shard::current());
        }
        return Ok(found);
    }
}
