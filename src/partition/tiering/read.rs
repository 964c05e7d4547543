//! Finds the log that serves an offset: the local one, or that of a downloaded chunk.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::download::{self, Cached};
use crate::metadata::RemoteLog;
use crate::partition::env::Environment;
use crate::partition::state::Partition;
use crate::protocol::{ErrorCode, Offset};
use crate::safety_rule::SafetyRule;
use crate::storage::Log;
use crate::storage::snapshot::ProducerState;

/// For a reader that has come from the chunk before. Any other gets one.
const READ_AHEAD_CHUNKS: usize = 12;
/// A waiting request asks again this often, which shows that its download is still wanted.
const ASK_INTERVAL: Duration = Duration::from_secs(1);

/// The log with the first batch that ends at or after `offset`. It starts above `offset` if compaction
/// has left a gap there, or the offset has been deleted.
pub(in crate::partition) fn try_log_at<E: Environment>(
    partition: &Rc<Partition<E>>,
    local: &Rc<Log<E::Disk>>,
    offset: Offset,
) -> Cached<Rc<Log<E::Disk>>> {
    let start = partition.log_start(local);
    if offset.max(start) >= local.log_start() {
        return Ok(Some(local.clone()));
    }
    let (remote, cache) = (partition.remote_log(), &partition.context.remote_cache);
    for segment in remote.segments_from(offset) {
        let Some(index) = download::index(partition, segment)? else {
            return Ok(None);
        };
        let chunks = &index.manifest.chunks;
        let Some(chunk) = chunks.get(chunks.partition_point(|it| it.offsets.end <= offset)) else {
            continue;
        };
        if chunk.offsets.start >= local.log_start() {
            break;
        }
        let before = cache
            .chunks
            .find(&(partition.id, (remote.generation, chunk.offsets.start)));
        before.iter().for_each(|entry| cache.pass(entry));
        let log = download::chunk(partition, (segment, &index, chunk), None)?;
        let count = before.map_or(1, |_| READ_AHEAD_CHUNKS);
        read_ahead(
            partition,
            &remote,
            chunk.offsets.end..local.log_start(),
            count,
        );
        return Ok(log.inspect(|log| log.hide_below(start)));
    }
    // What lies between the two logs is soon either found in the store, or recorded as deleted.
    Ok((remote.end >= local.log_start()).then(|| local.clone()))
}

/// Starts to download the first `count` chunks of `offsets`, as far as the cache has room to spare.
fn read_ahead<E: Environment>(
    partition: &Rc<Partition<E>>,
    remote: &RemoteLog,
    offsets: std::ops::Range<Offset>,
    count: usize,
) {
    let (cache, mut left) = (&partition.context.remote_cache, count);
    let segments = remote.segments_from(offsets.start).take(count);
    for segment in segments.take_while(|it| it.name.from < offsets.end) {
        let Ok(Some(index)) = download::index(partition, segment) else {
            left = left.saturating_sub(1);
            continue;
        };
        let chunks = &index.manifest.chunks;
        let later = &chunks[chunks.partition_point(|it| it.offsets.end <= offsets.start)..];
        for chunk in later
            .iter()
            .take(left)
            .take_while(|it| it.offsets.start < offsets.end)
        {
            left -= 1;
            if (cache
                .chunks
                .find(&(partition.id, (remote.generation, chunk.offsets.end))))
            .is_none()
            {
                let Some(place) = cache.try_spare_place(chunk.size_bytes()) else {
                    return;
                };
                let _ = download::chunk(partition, (segment, &index, chunk), Some(place));
            }
        }
        if left == 0 {
            return;
        }
    }
}

/// Like [`try_log_at`], but waits for the store.
pub(in crate::partition) async fn log_at<E: Environment>(
    partition: &Rc<Partition<E>>,
    local: &Rc<Log<E::Disk>>,
    offset: Offset,
) -> Result<Rc<Log<E::Disk>>, ErrorCode> {
    wait_for(partition, || try_log_at(partition, local, offset)).await
}

pub(super) async fn wait_for<E: Environment, T>(
    partition: &Partition<E>,
    ask: impl Fn() -> Cached<T>,
) -> Result<T, ErrorCode> {
    let (context, began_ms) = (&partition.context, partition.env().steady_ms());
    loop {
        if let Some(found) = ask().map_err(|_| ErrorCode::ReplicaNotAvailable)? {
            return Ok(found);
        }
        let timeout_ms = context.image().local().remote_list_offsets_timeout_ms;
        if context.env.steady_ms() - began_ms >= timeout_ms {
            return Err(ErrorCode::RequestTimedOut);
        }
        (context
            .remote_cache
            .changed
            .notified()
            .or(context.env.sleep(ASK_INTERVAL)))
        .await;
    }
}

/// Where a follower begins whose leader has only the offsets from `lowest` locally, and the producers'
/// state there. Without that state it could not tell a retry from a new batch, once it leads.
/// `None` until the state is here.
pub(in crate::partition) fn restart_point<E: Environment>(
    partition: &Rc<Partition<E>>,
    lowest: Offset,
) -> Option<(Offset, ProducerState)> {
    let remote = Some(partition.remote_log()).filter(|it| it.end >= lowest)?;
    let mut usable = remote
        .segments_from(lowest + -1)
        .filter(|it| it.has_snapshot);
    let segment = match partition
        .context
        .image()
        .local()
        .follower_fetches_last_tiered_offset
    {
        true => usable.last(),
        false => usable.next(),
    };
    match segment.filter(|_| SafetyRule::RemoteProducerState.holds()) {
        Some(segment) => Some((segment.end, download::producers(partition, segment).ok()??)),
        None => Some((lowest, ProducerState::default())),
    }
}
