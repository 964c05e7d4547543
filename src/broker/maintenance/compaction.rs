//! Compacts one log at a time, the dirtiest first, and sleeps while the shard has no compacted topic.

use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use tracing::info;

use super::{report, retain};
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::broker::time;
use crate::runtime;
use crate::storage::LogError;

/// So that a `log.cleaner.backoff.ms` of 0 does not spin.
const LEAST_BACKOFF: Duration = Duration::from_millis(10);
/// A shorter pause is saved up, since it would cost more than it is worth.
const LEAST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(86_400);

pub(super) async fn run(shard: Rc<Shard>) {
    let backoff = Duration::from_millis(shard.config().log_cleaner_backoff_ms).max(LEAST_BACKOFF);
    loop {
        let mut partitions = shard.partitions();
        partitions.retain(|partition| partition.config().cleanup_policy.compact);
        if partitions.is_empty() {
            shard.view_changed.notified().await;
            continue;
        }
        // Finding the damage again could take a whole pass.
        partitions.retain(|partition| !partition.is_impaired());
        let fail = |partition: &Partition, fault| report(partition, "compact", &fault);

        let mut due = Vec::new();
        for partition in partitions {
            if let Ok(log) = partition.log() {
                let below = partition.last_stable_offset(&log);
                let share = log.compaction_due(below, time::now());
                match share.await {
                    Ok(share) => due.extend(share.map(|share| (share, partition))),
                    Err(fault) => fail(&partition, fault),
                }
            }
            runtime::yield_if_needed().await;
        }
        due.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut has_worked = false;
        for (_, partition) in due {
            match compact(&shard, &partition).await {
                Ok(()) => has_worked = true,
                Err(fault) => fail(&partition, fault),
            }
            retain(&partition).await;
        }
        // A pass that ran out of memory for keys has left more to do.
        runtime::sleep(if has_worked { LEAST_BACKOFF } else { backoff }).await;
    }
}

async fn compact(shard: &Shard, partition: &Partition) -> Result<(), LogError> {
    let log = partition.log().map_err(|_| LogError::Closed)?;
    // The limits are the broker's, and every shard may be compacting.
    let (config, shards) = (shard.config(), shard.shard_ids().count());
    let memory_bytes = config.log_cleaner_dedupe_buffer_size / shards as u64;
    let memory_bytes = memory_bytes.min(shard.memory.budget.compaction_bytes as u64);
    let bytes_per_second = config.log_cleaner_io_max_bytes_per_second / shards as f64;
    let (started, mut moved_bytes) = (Instant::now(), 0);
    let pace = async |bytes: usize| {
        moved_bytes += bytes;
        let allowed = Duration::try_from_secs_f64(moved_bytes as f64 / bytes_per_second);
        let pause = allowed
            .unwrap_or(Duration::MAX)
            .saturating_sub(started.elapsed());
        if pause >= LEAST_PAUSE {
            // Closing the log waits for this pass, so the pause must not outlast the log.
            let closing = partition.changed.wait_until(|| partition.log().is_err());
            runtime::sleep(pause.min(LONGEST_PAUSE)).or(closing).await;
        }
    };
    let below = partition.last_stable_offset(&log);
    let pass = log.compact(below, memory_bytes, time::now(), pace);
    let done = pass.await?;
    info!(
        "compacted {partition} from {} bytes to {} in {:.1?}",
        done.before_bytes,
        done.after_bytes,
        started.elapsed(),
    );
    Ok(())
}
