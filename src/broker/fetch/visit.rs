//! The owner's side of a fetch: finds the file ranges, and notes who waits for more.

use std::rc::Rc;
use std::time::Duration;

use super::{Limits, Watcher};
use crate::broker::LogRange;
use crate::broker::partition::{Partition, Pulse};
use crate::broker::shard::Shard;
use crate::broker::throttle::Side;
use crate::log_throttle::warn_throttled;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::replication::{BrokerStatus, FetchPosition, FetchReply, FollowerFetch};
use crate::runtime::{self, RingDisk};
use crate::storage::transactions::AbortedTxn;
use crate::storage::{Log, ReadError, SegmentOpenBudget};

/// The isolation level at which a consumer sees no further than the last stable offset.
pub const READ_COMMITTED: i8 = 1;

/// What a client asks of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub offset: Offset,
    pub max_bytes: usize,
    pub current_leader_epoch: LeaderEpoch,
    pub last_fetched_epoch: LeaderEpoch,
    /// A follower's own.
    pub log_start: Offset,
    pub committed_only: bool,
}

/// A broker that fetches as a replica.
#[derive(Clone)]
pub(super) struct Follower {
    pub node: NodeId,
    pub broker_epoch: i64,
    pub pulse: Pulse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub last_stable: Offset,
}

pub struct Found {
    pub bounds: Bounds,
    pub range: Option<LogRange>,
    /// For a reader of committed records, the aborted transactions that may have some in `range`.
    pub aborted: Vec<AbortedTxn>,
    pub mismatch: Option<Mismatch>,
    /// Whether another visit, with the same question, is needless until the bell rings.
    pub is_idle: bool,
    /// How long a throttle keeps records from this follower.
    pub held_back: Option<Duration>,
}

/// Why the client's log cannot be continued with ours.
#[derive(Clone, Copy)]
pub enum Mismatch {
    /// The last epoch that they may share, and where it ends here.
    Diverging(LeaderEpoch, Offset),
    /// For a follower, which needs the bounds to start again.
    OutOfRange,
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
    follower: Option<Follower>,
) -> Vec<Result<Found, ErrorCode>> {
    let follower = (follower.as_ref()).map(|it| (it, BrokerStatus::of(&shard.image(), it.node)));
    let mut results = Vec::with_capacity(visits.len());
    let (mut found_bytes, allowance) = (0, SegmentOpenBudget::default());
    for visit in visits {
        let result = match shard.partition(visit.partition) {
            Some(partition) => read(&partition, visit, follower, limits, found_bytes).await,
            None => Err(ErrorCode::NotLeaderOrFollower),
        };
        if let Ok(Found {
            range: Some(range), ..
        }) = &result
        {
            found_bytes += range.length;
            if allowance.is_spent() {
                found_bytes = found_bytes.max(limits.max_bytes);
            }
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
    follower: Option<(&Follower, BrokerStatus)>,
    limits: Limits,
    found_bytes: usize,
) -> Result<Found, ErrorCode> {
    loop {
        partition.in_office().await;
        partition.check_epoch(wanted.current_leader_epoch)?;
        let log = partition.led_log()?;
        let mismatch = match follower {
            Some((follower, broker_status)) => {
                check_follower(partition, wanted, watcher, follower, broker_status)?
            }
            None => check_consumer(&log, wanted)?,
        };
        // All that a visit depends on: the bounds, where this reader must stop, whether it is content
        // with being there, and the term of office.
        let look = || {
            let bounds = Bounds {
                log_start: log.log_start(),
                high_watermark: partition.high_watermark(),
                last_stable: partition.last_stable_offset(&log),
            };
            // One outside the ISR is looked at in each fetch, since any of them may let it in.
            let (end, is_content) = match follower {
                Some((follower, _)) => (log.log_end(), partition.has_in_sync(follower.node)),
                None if wanted.committed_only => (bounds.last_stable, true),
                None => (bounds.high_watermark, true),
            };
            (bounds, end, is_content, partition.leader_epoch())
        };
        let seen @ (bounds, end, is_content, _) = look();
        let mut found = Found {
            bounds,
            range: None,
            aborted: Vec::new(),
            mismatch,
            is_idle: mismatch.is_none() && is_content && wanted.offset >= end,
            held_back: None,
        };
        if mismatch.is_some() {
            return Ok(found);
        }
        if wanted.offset < end {
            let mut max_bytes = wanted.max_bytes;
            if follower.is_some() {
                found.held_back = Side::Leader.delay(partition, is_content);
                if found.held_back.is_some() {
                    return Ok(found);
                }
                max_bytes = Side::Leader.portion(partition, is_content, max_bytes);
            }
            let max_bytes = max_bytes.min(limits.max_bytes.saturating_sub(found_bytes));
            let (is_first, refuse) = (found_bytes == 0, |error| refuse(partition, &error));
            if wanted.committed_only && follower.is_none() {
                let read = log.read_committed(wanted.offset..end, max_bytes, is_first);
                if let Some((range, aborted)) = read.await.map_err(refuse)? {
                    (found.range, found.aborted) = (Some(range), aborted);
                }
            } else {
                let range = log.read(wanted.offset, end, max_bytes, is_first);
                found.range = range.await.map_err(refuse)?;
            }
            if let Some(range) = found.range.as_mut().filter(|_| !is_content) {
                // A follower cannot check offsets and epochs, and one that catches up reads old bytes.
                let verified = Box::pin(log.verify(wanted.offset, range.length as u64)).await;
                let good_bytes = verified.map_err(refuse)?.map_or(0, |it| it.range.length);
                range.length = range.length.min(good_bytes.max(range.min_length));
            }
            if let Some(range) = &found.range {
                partition.notice_read(wanted.offset);
                if follower.is_some() {
                    Side::Leader.charge(partition, is_content, range.length);
                }
            }
        }
        // A change during the read rang no bell of ours, so it has to be looked at now. After a change
        // of leader the range may even be of records that have replaced those asked for.
        let now = look();
        let length = found.range.as_ref().map(|range| range.length);
        if now.3 != seen.3 || now != seen && length.is_none() {
            continue;
        }
        if length.is_some_and(|length| length >= limits.min_bytes) {
            return Ok(found);
        }
        if now != seen {
            watcher.ring(&Shard::current());
        } else if follower.is_some() {
            partition.set_waiting(watcher, true);
        } else {
            partition.watch(watcher);
        }
        return Ok(found);
    }
}

fn check_consumer(log: &Log<RingDisk>, wanted: Wanted) -> Result<Option<Mismatch>, ErrorCode> {
    if wanted.offset < log.log_start() {
        return Err(ErrorCode::OffsetOutOfRange);
    }
    if wanted.last_fetched_epoch.0 >= 0 {
        let end = log.end_of_epoch(wanted.last_fetched_epoch);
        let (epoch, end) = end.ok_or(ErrorCode::OffsetOutOfRange)?;
        if epoch < wanted.last_fetched_epoch || end < wanted.offset {
            return Ok(Some(Mismatch::Diverging(epoch, end)));
        }
    }
    match wanted.offset > log.log_end() {
        true => Err(ErrorCode::OffsetOutOfRange),
        false => Ok(None),
    }
}

fn check_follower(
    partition: &Partition,
    wanted: Wanted,
    watcher: Watcher,
    follower: &Follower,
    broker_status: BrokerStatus,
) -> Result<Option<Mismatch>, ErrorCode> {
    let fetch = FollowerFetch {
        follower: follower.node,
        broker_epoch: follower.broker_epoch,
        position: FetchPosition {
            leader: partition.leader().ok_or(ErrorCode::NotLeaderOrFollower)?,
            leader_epoch: wanted.current_leader_epoch,
            offset: wanted.offset,
            last_epoch: wanted.last_fetched_epoch,
            log_start: wanted.log_start,
        },
    };
    let reply = partition.serve_follower(&fetch, broker_status, (watcher, &follower.pulse))?;
    Ok(match reply {
        FetchReply::Records { .. } => None,
        FetchReply::Diverging { epoch, end } => Some(Mismatch::Diverging(epoch, end)),
        FetchReply::OutOfRange { .. } => Some(Mismatch::OutOfRange),
    })
}

fn refuse(partition: &Partition, error: &ReadError) -> ErrorCode {
    if error.code() == ErrorCode::KafkaStorageError {
        warn_throttled!("cannot read {partition}: {error}");
    }
    if let ReadError::Storage(fault) = error {
        partition.notice_fault(fault);
    }
    error.code()
}
