//! Serves one partition of a Fetch: finds the range of a segment file to send, or parks the fetch.
//!
//! Consumers read up to the high watermark or the last stable offset, and followers up to the log end.
//! A consumer may read from an in-sync follower in its rack, and stops at that follower's own bounds.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{AbortedTransaction, EpochEndOffset, PartitionData};

use super::env::{Environment, FileOf};
use super::state::Partition;
use super::throttle::ThrottleSide;
use super::tiering;
use super::watchers::LastFetchTime;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use crate::replication::{BrokerStatus, FetchPosition, FetchReply, FollowerFetch};
use crate::safety_rule::SafetyRule;
use crate::storage::transactions::AbortedTxn;
use crate::storage::{FileRange, Log, ReadError};

/// The isolation level at which a consumer sees no further than the last stable offset.
pub const READ_COMMITTED: i8 = 1;

/// What a request asks of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionFetch {
    pub offset: Offset,
    pub max_bytes: usize,
    pub current_leader_epoch: LeaderEpoch,
    pub last_fetched_epoch: LeaderEpoch,
    /// A follower's own log start.
    pub log_start: Offset,
    pub read_committed: bool,
    pub locality: Locality,
}

/// What a consumer's rack means for where it reads (KIP-392).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locality {
    /// It names no rack, and so reads only from the leader.
    Leader,
    /// This replica serves it, whether it leads or follows.
    Here,
    /// This follower is in its rack, and the leader is not.
    Prefers(NodeId),
}

impl PartitionFetch {
    pub fn from_wire(partition: &FetchPartition, isolation_level: i8) -> Self {
        Self {
            offset: Offset(partition.fetch_offset),
            max_bytes: usize::try_from(partition.partition_max_bytes).unwrap_or(0),
            current_leader_epoch: LeaderEpoch(partition.current_leader_epoch),
            last_fetched_epoch: LeaderEpoch(partition.last_fetched_epoch),
            log_start: Offset(partition.log_start_offset),
            read_committed: isolation_level == READ_COMMITTED,
            locality: Locality::Leader,
        }
    }
}

/// One partition of a fetch, with the waker to register if it has too few bytes.
pub struct WatchedFetch<W> {
    pub partition: PartitionId,
    pub fetch: PartitionFetch,
    pub waker: W,
}

/// The limits of a whole request.
#[derive(Clone, Copy, Debug)]
pub struct FetchLimits {
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub max_wait: Duration,
}

/// A broker that fetches as a replica.
#[derive(Clone)]
pub struct FetchingFollower {
    pub node: NodeId,
    pub broker_epoch: i64,
    pub last_fetch: LastFetchTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogBounds {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub last_stable: Offset,
}

/// Why the fetch cannot go on from its position in this log.
#[derive(Clone, Copy)]
enum Mismatch {
    /// The last epoch that the two logs may share, and where it ends on the leader.
    Diverging(LeaderEpoch, Offset),
    /// For a follower, which needs the bounds in order to start again.
    OutOfRange,
    /// The same, where the records below the local log start are in the remote store.
    MovedToRemote,
    /// The consumer is to read from this follower instead.
    Redirect(NodeId),
}

/// What one partition has for a fetch. `F` is the type of the segment's file.
pub struct PartitionRead<F> {
    pub bounds: LogBounds,
    pub range: Option<FileRange<F>>,
    /// Whether the same fetch would find nothing new until its waker is woken.
    pub is_idle: bool,
    /// Whether `range` is of remote records. Waiting would not make it longer.
    pub is_remote: bool,
    /// How long a replication throttle keeps records from this follower.
    pub throttled_for: Option<Duration>,
    /// Whether consumers wait at followers for each new high watermark.
    pub has_follower_readers: bool,
    /// Under `read_committed`, the aborted transactions that may have records in `range`.
    aborted: Vec<AbortedTxn>,
    mismatch: Option<Mismatch>,
}

impl<F> PartitionRead<F> {
    pub fn idle(bounds: LogBounds) -> Self {
        Self {
            bounds,
            range: None,
            is_idle: true,
            is_remote: false,
            throttled_for: None,
            has_follower_readers: false,
            aborted: Vec::new(),
            mismatch: None,
        }
    }

    /// Whether the reader has to truncate its log or move its position.
    pub fn is_mismatch(&self) -> bool {
        self.mismatch.is_some()
    }

    /// Fills in all of `data` but its records, and gives the range that holds those.
    pub fn into_wire(self, data: &mut PartitionData, isolation_level: i8) -> Option<FileRange<F>> {
        data.records = Some(Bytes::new());
        data.high_watermark = self.bounds.high_watermark.0;
        data.last_stable_offset = self.bounds.last_stable.0;
        data.log_start_offset = self.bounds.log_start.0;
        match self.mismatch {
            Some(Mismatch::Diverging(epoch, end)) => {
                data.diverging_epoch = EpochEndOffset::default()
                    .with_epoch(epoch.0)
                    .with_end_offset(end.0);
            }
            Some(Mismatch::OutOfRange) => data.error_code = ErrorCode::OffsetOutOfRange.code(),
            Some(Mismatch::MovedToRemote) => {
                data.error_code = ErrorCode::OffsetMovedToTieredStorage.code()
            }
            Some(Mismatch::Redirect(node)) => data.preferred_read_replica = node.0.into(),
            None => {}
        }
        let range = self.range.filter(|range| range.length > 0);
        let aborted = self.aborted.iter().filter(|_| range.is_some()).map(|it| {
            AbortedTransaction::default()
                .with_producer_id(it.producer_id.0.into())
                .with_first_offset(it.first_offset.0)
        });
        data.aborted_transactions = (isolation_level == READ_COMMITTED).then(|| aborted.collect());
        range
    }
}

/// All that a read depends on. If it changes during the read, no waker was there to be woken.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ReadSnapshot {
    bounds: LogBounds,
    /// Where this reader must stop.
    end: Offset,
    /// False for a follower outside the ISR.
    is_in_sync: bool,
    leader_epoch: LeaderEpoch,
}

pub(super) struct PartitionReader<'a, E: Environment> {
    pub partition: &'a Rc<Partition<E>>,
    pub fetch: PartitionFetch,
    pub waker: E::FetchWaker,
    pub follower: Option<(&'a FetchingFollower, BrokerStatus)>,
}

impl<E: Environment> PartitionReader<'_, E> {
    /// `found_bytes` is what the request has read from other partitions so far.
    pub async fn read(
        &self,
        limits: FetchLimits,
        found_bytes: usize,
    ) -> Result<PartitionRead<FileOf<E>>, ErrorCode> {
        let (partition, fetch) = (self.partition, self.fetch);
        loop {
            partition.wait_for_epoch_start().await;
            partition.check_epoch(fetch.current_leader_epoch)?;
            let reads_follower = fetch.locality != Locality::Leader && !partition.is_leader();
            let log = match reads_follower {
                true => self.follower_log()?,
                false => partition.leader_log()?,
            };
            let mismatch = match self.follower {
                Some((follower, status)) => self.handle_follower_fetch(follower, status)?,
                None if reads_follower => None,
                None => {
                    check_consumer_position(partition, &log, fetch)?.or_else(|| self.redirect())
                }
            };
            let before = self.snapshot(&log);
            let mut read = PartitionRead {
                // A follower outside the ISR is read at every fetch, since any of them may let it in.
                is_idle: mismatch.is_none() && before.is_in_sync && fetch.offset >= before.end,
                mismatch,
                has_follower_readers: partition.has_follower_readers.get(),
                ..PartitionRead::idle(before.bounds)
            };
            if mismatch.is_some() {
                return Ok(read);
            }
            if fetch.offset < before.end {
                let room_bytes = limits.max_bytes.saturating_sub(found_bytes);
                (self.find_range(&log, before, room_bytes, found_bytes == 0, &mut read)).await?;
                if read.throttled_for.is_some() {
                    return Ok(read);
                }
            }
            let (after, length) = (self.snapshot(&log), read.range.as_ref().map(|it| it.length));
            // After a change of leader the range may hold records that replaced those asked for.
            if after.leader_epoch != before.leader_epoch || after != before && length.is_none() {
                continue;
            }
            if length.is_none_or(|length| length < limits.min_bytes) {
                self.park(after != before);
            }
            return Ok(read);
        }
    }

    /// Only the leader can say that a position is wrong, so in any doubt the consumer is sent back there.
    fn follower_log(&self) -> Result<Rc<Log<E::Disk>>, ErrorCode> {
        let open = self.partition.open_log().ok().filter(|open| {
            // An emptied log knows no epoch, and the leader would only send the consumer here again.
            let is_at_empty_log =
                [open.log.log_start(), open.log.log_end()] == [self.fetch.offset; 2];
            !open.role_is_stale.get()
                && self.partition.is_in_isr()
                && (is_at_empty_log
                    || self.fetch.offset >= open.log.log_start()
                        && matches!(
                            check_consumer_position(self.partition, &open.log, self.fetch),
                            Ok(None)
                        ))
        });
        Ok(open.ok_or(ErrorCode::NotLeaderOrFollower)?.log.clone())
    }

    /// To a follower that is in touch, and has the consumer's position.
    fn redirect(&self) -> Option<Mismatch> {
        let (partition, offset) = (self.partition, self.fetch.offset);
        let Locality::Prefers(node) = self.fetch.locality else {
            return None;
        };
        let timeout_ms = partition.context.config.broker.broker_session_timeout_ms;
        let since_ms = partition.env().steady_ms() - timeout_ms;
        let start = partition.watchers.borrow().log_start_of(node, since_ms)?;
        (start..=partition.high_watermark())
            .contains(&offset)
            .then(|| {
                partition.has_follower_readers.set(true);
                Mismatch::Redirect(node)
            })
    }

    fn snapshot(&self, log: &Log<E::Disk>) -> ReadSnapshot {
        let partition = self.partition;
        let bounds = LogBounds {
            // Followers keep locally what their leader does.
            log_start: self
                .follower
                .map_or_else(|| partition.log_start(log), |_| log.log_start()),
            high_watermark: partition.high_watermark(),
            last_stable: partition.last_stable_offset(log),
        };
        let state = partition.assignment();
        let (end, is_in_sync) = match self.follower {
            Some((follower, _)) => (log.log_end(), state.isr.contains(&follower.node)),
            None if self.fetch.read_committed => (bounds.last_stable, true),
            None => (bounds.high_watermark, true),
        };
        ReadSnapshot {
            bounds,
            end,
            is_in_sync,
            leader_epoch: state.leader_epoch,
        }
    }

    /// Only the `is_first` range of a response may exceed the limits, by one batch.
    async fn find_range(
        &self,
        log: &Rc<Log<E::Disk>>,
        ReadSnapshot {
            end, is_in_sync, ..
        }: ReadSnapshot,
        room_bytes: usize,
        is_first: bool,
        read: &mut PartitionRead<FileOf<E>>,
    ) -> Result<(), ErrorCode> {
        let (partition, offset) = (self.partition, self.fetch.offset);
        let throttle =
            (self.follower).and_then(|(it, _)| partition.throttle(ThrottleSide::Leader, it.node));
        let mut max_bytes = self.fetch.max_bytes.min(room_bytes);
        if let Some(throttle) = throttle.as_ref().filter(|_| !is_in_sync) {
            read.throttled_for = throttle.delay(partition.env().instant());
            if read.throttled_for.is_some() {
                return Ok(());
            }
            max_bytes = throttle.limit(max_bytes);
        }
        let chunk;
        let (local, mut log, mut offset) = (log, log, offset);
        if offset < log.log_start() && self.follower.is_none() {
            // The download goes on if this fetch ends, and wakes the fetches that wait.
            let Ok(Some(found)) = tiering::try_log_at(partition, log, offset) else {
                return Ok(());
            };
            (read.is_remote, chunk) = (!Rc::ptr_eq(&found, log), found);
            (log, offset) = (&chunk, offset.max(chunk.log_start()));
        }
        let failed = |error| match error {
            // Local retention has overtaken this read. The consumer asks again.
            ReadError::OutOfRange
                if (partition.log_start(local)..local.log_start()).contains(&offset) =>
            {
                ErrorCode::ReplicaNotAvailable
            }
            error => partition.read_failed(log, &error),
        };
        let end = end.min(log.log_end());
        if self.fetch.read_committed && self.follower.is_none() {
            let found = log.read_committed(offset..end, max_bytes, is_first).await;
            if let Some((range, aborted)) = found.map_err(failed)? {
                (read.range, read.aborted) = (Some(range), aborted);
            }
        } else {
            read.range = (log.read(offset, end, max_bytes, is_first).await).map_err(failed)?;
        }
        let Some(range) = &mut read.range else {
            return Ok(());
        };
        if !is_in_sync && SafetyRule::VerifiedCatchUp.holds() {
            // No CRC covers offsets and epochs, and a follower that catches up reads old bytes.
            let verified = Box::pin(log.verify(offset, range.length as u64)).await;
            let good_bytes = verified.map_err(failed)?.map_or(0, |it| it.range.length);
            range.length = range.length.min(good_bytes.max(range.min_length));
        }
        if self.follower.is_none() {
            partition.traffic.note_read(range.length as u64);
        }
        if !read.is_remote {
            self.verify_if_fetched_repeatedly(log);
        }
        if let Some(throttle) = throttle {
            throttle.charge(range.length, is_in_sync, partition.env().instant());
        }
        Ok(())
    }

    fn verify_if_fetched_repeatedly(&self, log: &Rc<Log<E::Disk>>) {
        let (env, offset) = (self.partition.env(), self.fetch.offset);
        if (self.partition.repeated_fetches.borrow_mut()).count(offset, || env.steady_ms()) {
            let (partition, log) = (self.partition.clone(), log.clone());
            env.spawn(async move {
                if let Err(ReadError::Storage(error)) = log.verify(offset, 0).await {
                    partition.report_log_error(&error);
                }
            });
        }
    }

    /// Registers a one-shot wake-up for the next change that this reader can see.
    fn park(&self, has_changed: bool) {
        let watchers = &self.partition.watchers;
        match self.follower {
            _ if has_changed => self.partition.env().wake(self.waker),
            Some(_) => watchers.borrow_mut().set_follower_parked(self.waker, true),
            None => watchers.borrow_mut().park_consumer(self.waker),
        }
    }

    /// A follower's fetch acknowledges all records before its offset, if the logs agree that far.
    fn handle_follower_fetch(
        &self,
        follower: &FetchingFollower,
        status: BrokerStatus,
    ) -> Result<Option<Mismatch>, ErrorCode> {
        let (partition, asked) = (self.partition, self.fetch);
        let fetch = FollowerFetch {
            follower: follower.node,
            broker_epoch: follower.broker_epoch,
            position: FetchPosition {
                leader: partition.context.node_id(),
                leader_epoch: asked.current_leader_epoch,
                offset: asked.offset,
                last_epoch: asked.last_fetched_epoch,
                log_start: asked.log_start,
            },
        };
        let (open, now_ms) = (partition.open_log()?, partition.env().steady_ms());
        // This fetch may move the high watermark, which its own response reports anyway.
        (partition.watchers.borrow_mut()).set_follower_parked(self.waker, false);
        let reply = partition.step(&open, |it| {
            it.handle_fetch(&fetch, status, &*open.log, now_ms)
        })?;
        let (node, last_fetch) = (follower.node, &follower.last_fetch);
        let watchers = &mut *partition.watchers.borrow_mut();
        if watchers.note_follower(node, self.waker, last_fetch, asked.log_start) {
            partition.changed.notify();
        }
        Ok(match reply {
            FetchReply::Records { .. } => None,
            FetchReply::Diverging { epoch, end } => Some(Mismatch::Diverging(epoch, end)),
            FetchReply::OutOfRange { log_start } if partition.log_start(&open.log) >= log_start => {
                Some(Mismatch::OutOfRange)
            }
            FetchReply::OutOfRange { .. } | FetchReply::MovedToRemote { .. } => {
                Some(Mismatch::MovedToRemote)
            }
        })
    }
}

/// The partition has left the fetch session of `waker`.
pub(super) fn unwatch<E: Environment>(partition: &Partition<E>, waker: E::FetchWaker) {
    let removed = partition.watchers.borrow_mut().remove(waker);
    if let (Some((follower, at_ms)), Ok(open)) = (removed, partition.open_log()) {
        partition.step(&open, |it| it.handle_still_fetching(follower, at_ms));
    }
}

fn check_consumer_position<E: Environment>(
    partition: &Partition<E>,
    log: &Log<E::Disk>,
    fetch: PartitionFetch,
) -> Result<Option<Mismatch>, ErrorCode> {
    if fetch.offset < partition.log_start(log) {
        return Err(ErrorCode::OffsetOutOfRange);
    }
    if fetch.last_fetched_epoch.0 >= 0 {
        let end = partition.end_of_epoch(log, fetch.last_fetched_epoch);
        let (epoch, end) = end.ok_or(ErrorCode::OffsetOutOfRange)?;
        if epoch < fetch.last_fetched_epoch || end < fetch.offset {
            return Ok(Some(Mismatch::Diverging(epoch, end)));
        }
    }
    match fetch.offset > log.log_end() {
        true => Err(ErrorCode::OffsetOutOfRange),
        false => Ok(None),
    }
}
