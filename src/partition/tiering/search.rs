//! Searches by time, over the remote log and then the local one.

use std::rc::Rc;

use super::download;
use super::read::{log_at, wait_for};
use crate::partition::env::Environment;
use crate::partition::state::Partition;
use crate::protocol::{ErrorCode, Offset};
use crate::storage::{Log, TimedOffset};

/// The first record below `below` whose timestamp is at least `timestamp_ms`.
pub async fn offset_for_time<E: Environment>(
    partition: &Rc<Partition<E>>,
    local: &Rc<Log<E::Disk>>,
    timestamp_ms: i64,
    below: Offset,
) -> Result<Option<TimedOffset>, ErrorCode> {
    let mut found = None;
    let visit = async |log: &Rc<Log<E::Disk>>| {
        let searched = log.offset_for_time(timestamp_ms, below).await;
        found = searched.map_err(|error| partition.read_failed(log, &error))?;
        Ok(found.is_some())
    };
    search(partition, local, timestamp_ms, visit).await?;
    Ok(found)
}

/// The first of the records below `below` that have the largest timestamp.
pub async fn largest_timestamp<E: Environment>(
    partition: &Rc<Partition<E>>,
    local: &Rc<Log<E::Disk>>,
    below: Offset,
) -> Result<Option<TimedOffset>, ErrorCode> {
    // The newest segments are looked at first. One or two usually settle it.
    let remote = partition.remote_log();
    let mut bounds = Vec::from_iter(remote.segments().map(|it| it.newest_ms));
    bounds.sort_unstable();
    bounds.dedup();
    loop {
        let (least_ms, mut best) = (bounds.pop().unwrap_or(i64::MIN), None::<TimedOffset>);
        let visit = async |log: &Rc<Log<E::Disk>>| {
            let searched = log.largest_timestamp(below).await;
            let found = searched.map_err(|error| partition.read_failed(log, &error))?;
            let time_of = |it: Option<TimedOffset>| it.map(|it| it.timestamp_ms);
            best = if time_of(found) > time_of(best) {
                found
            } else {
                best
            };
            Ok(false)
        };
        search(partition, local, least_ms, visit).await?;
        if best.map_or(i64::MIN, |it| it.timestamp_ms) >= least_ms {
            return Ok(best);
        }
    }
}

/// Visits, in order, the chunks that may have a timestamp of at least `least_ms`, and the local log,
/// until `visit` returns true.
async fn search<E: Environment>(
    partition: &Rc<Partition<E>>,
    local: &Rc<Log<E::Disk>>,
    least_ms: i64,
    mut visit: impl AsyncFnMut(&Rc<Log<E::Disk>>) -> Result<bool, ErrorCode>,
) -> Result<(), ErrorCode> {
    let mut next = Offset(0);
    loop {
        let (start, local_start) = (partition.log_start(local), local.log_start());
        let remote = partition.remote_log();
        next = next.max(start);
        let segments = remote
            .segments_from(next)
            .take_while(|it| it.name.from.max(next) < local_start);
        for segment in segments.filter(|it| it.newest_ms >= least_ms) {
            let index = wait_for(partition, || download::index(partition, segment));
            let index = Box::pin(index).await?;
            for chunk in &index.manifest.chunks {
                let from = chunk.offsets.start.max(next);
                if chunk.newest_ms >= least_ms && from < chunk.offsets.end.min(local_start) {
                    let log = Box::pin(log_at(partition, local, from)).await?;
                    if !Rc::ptr_eq(&log, local) && visit(&log).await? {
                        return Ok(());
                    }
                }
            }
        }
        if start < local_start && remote.end < local_start {
            return Err(ErrorCode::ReplicaNotAvailable);
        }
        next = next.max(local_start);
        // Records that have left the local log meanwhile are looked for in the remote one.
        let has_moved =
            || local.log_start() != local_start && partition.log_start(local) < local.log_start();
        if !has_moved() {
            visit(local).await?;
        }
        if !has_moved() {
            return Ok(());
        }
    }
}
