//! Removes expired segments and forgets expired producers, every `log.retention.check.interval.ms`.

use std::rc::Rc;
use std::time::Duration;

use tracing::{info, warn};

use super::report;
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::runtime::{self, now_ms};

/// A broker that is restarted more often than the interval must still get to its first check.
const FIRST_CHECK: Duration = Duration::from_secs(30);

pub(super) async fn run(shard: Rc<Shard>) {
    let interval = Duration::from_millis(shard.config().log_retention_check_interval_ms);
    runtime::sleep(interval.min(FIRST_CHECK)).await;
    loop {
        for partition in shard.partitions() {
            let Ok(log) = partition.log() else {
                continue;
            };
            log.tidy(now_ms());
            // Waiting for a compaction would hold up the others. It ends with a check of its own.
            if !log.is_under_maintenance() {
                retain(&partition).await;
            }
            runtime::yield_if_needed().await;
        }
        runtime::sleep(interval).await;
    }
}

/// Applies retention to one partition now.
pub(in crate::broker) async fn retain(partition: &Partition) {
    let Ok(log) = partition.log() else {
        return;
    };
    let old_start = log.log_start();
    let longest_ms = i64::from(Shard::current().config().transaction_max_timeout_ms);
    let idle = log.transaction_idle_since(now_ms() - longest_ms);
    // A replica that lags may just not have copied the marker yet.
    let below = match idle.filter(|_| partition.is_in_sync()) {
        None => partition.last_stable_offset(&log),
        // It must not fill the disk.
        Some((producer, start)) => {
            warn!(
                "the transaction of producer {producer} at offset {start} of {partition} has been \
                 open for longer than transaction.max.timeout.ms; `kafka-transactions.sh abort` ends it"
            );
            partition.high_watermark()
        }
    };
    let removed = log.apply_retention(below, now_ms());
    match removed.await {
        Ok(0) => {}
        Ok(count) => info!(
            "removed {count} segments of {partition}, which now starts at offset {}",
            log.log_start()
        ),
        Err(fault) => report(partition, "apply retention to", &fault),
    }
    if log.log_start() != old_start {
        partition.wake_readers();
    }
}
