//! Compacts one log at a time, the dirtiest first, and sleeps while no topic is compacted.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info};

use crate::partition::env::{Environment, ReplicaEvent};
use crate::partition::manager::ReplicaManager;
use crate::partition::retention;
use crate::partition::state::Partition;
use crate::storage::LogError;

/// So that a `log.cleaner.backoff.ms` of 0 does not spin.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
/// A shorter pause is put off until it has grown, since it would cost more than it is worth.
const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_secs(86_400);

pub(super) async fn run<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let (env, context) = (manager.env(), &manager.context);
    let backoff_ms = || context.image().local().log_cleaner_backoff_ms;
    loop {
        let mut partitions = manager.partitions();
        // A broker's default may have changed to `compact` after a topic became tiered.
        partitions.retain(|it| it.config().cleanup_policy.compact && !it.config().is_tiered);
        if partitions.is_empty() {
            wait_for_compacted_topic(&manager).await;
            continue;
        }
        // Running into the same damage again could take a whole pass.
        partitions.retain(|partition| !partition.is_impaired());
        let mut due = Vec::new();
        for partition in partitions {
            if let Ok(log) = partition.log() {
                match (log.compaction_due(partition.last_stable_offset(&log), env.now())).await {
                    Ok(dirty_ratio) => due.extend(dirty_ratio.map(|ratio| (ratio, partition))),
                    Err(error) => report_error(&partition, &error),
                }
            }
            env.yield_if_needed().await;
        }
        due.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut has_compacted = false;
        for (_, partition) in due {
            match compact(&partition).await {
                Ok(()) => has_compacted = true,
                Err(error) => report_error(&partition, &error),
            }
            retention::apply(&partition).await;
        }
        // A pass that ran out of memory for keys has left more to do.
        let (resting_ms, changed) = (backoff_ms(), &context.image_changed);
        let backoff = Duration::from_millis(if has_compacted { 0 } else { resting_ms });
        let is_reconfigured = changed.wait_until(|| backoff_ms() != resting_ms);
        env.sleep(backoff.max(MIN_BACKOFF))
            .or(is_reconfigured)
            .await;
    }
}

/// Returns when a topic that is compacted has been added or changed.
async fn wait_for_compacted_topic<E: Environment>(manager: &ReplicaManager<E>) {
    loop {
        let old = manager.context.image();
        manager.context.image_changed.notified().await;
        let new = manager.context.image();
        let mut changed = new.changes_since(&old).into_iter().filter_map(|it| it.new);
        if changed.any(|topic| topic.config.cleanup_policy.compact) {
            return;
        }
    }
}

async fn compact<E: Environment>(partition: &Partition<E>) -> Result<(), LogError> {
    let log = partition.log().map_err(|_| LogError::Closed)?;
    let (env, config) = (partition.env(), &partition.context.config);
    // The limits are the broker's, and every manager may be compacting.
    let broker = partition.context.image().local().clone();
    let memory_bytes = broker.log_cleaner_dedupe_buffer_size / config.count as u64;
    let memory_bytes = memory_bytes.min(config.compaction_bytes as u64);
    let bytes_per_second = broker.log_cleaner_io_max_bytes_per_second / config.count as f64;
    let (started, mut moved_bytes) = (env.instant(), 0);
    let pace = async |bytes: usize| {
        moved_bytes += bytes;
        let allowed = Duration::try_from_secs_f64(moved_bytes as f64 / bytes_per_second);
        let pause = (allowed.unwrap_or(Duration::MAX)).saturating_sub(env.instant() - started);
        if pause >= MIN_PAUSE {
            // Closing the log waits for this pass, so the pause must end then.
            let closing = partition.changed.wait_until(|| partition.log().is_err());
            env.sleep(pause.min(MAX_PAUSE)).or(closing).await;
        }
    };
    let below = partition.last_stable_offset(&log);
    let done = log.compact(below, memory_bytes, env.now(), pace).await?;
    env.record(ReplicaEvent::Compacted(done));
    info!(
        "compacted {partition} from {} bytes to {} in {:.1?}",
        done.before_bytes,
        done.after_bytes,
        env.instant() - started,
    );
    Ok(())
}

fn report_error<E: Environment>(partition: &Partition<E>, error: &LogError) {
    // A log that closes during maintenance is no fault.
    if !matches!(error, LogError::Closed) {
        error!("cannot compact {partition}: {error}");
        partition.env().record(ReplicaEvent::CompactionFailed);
        partition.report_log_error(error);
    }
}
