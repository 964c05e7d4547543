//! Removes expired segments and forgets expired producers, every `log.retention.check.interval.ms`.

use std::rc::Rc;
use std::time::Duration;

use tracing::{info, warn};

use super::report;
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::broker::time;
use crate::protocol::Offset;
use crate::runtime::{self, RingDisk};
use crate::storage::Log;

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
            log.expire_idle_state(time::now().earliest_ms);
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
    let (shard, now_ms) = (Shard::current(), time::now().earliest_ms);
    // A follower that went by its own clock and files could lack records when it comes to lead.
    let removed = match partition.led_log().is_ok() && !partition.may_be_deposed(&shard) {
        true => {
            let below = deletable_below(&shard, partition, &log, now_ms);
            log.apply_retention(below, now_ms).await
        }
        false => log.remove_segments_up_to(old_start, now_ms).await,
    };
    match removed {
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

/// The last stable offset, unless a transaction hangs there, which must not fill the disk.
fn deletable_below(
    shard: &Shard,
    partition: &Partition,
    log: &Log<RingDisk>,
    now_ms: i64,
) -> Offset {
    let longest_ms = i64::from(shard.config().transaction_max_timeout_ms);
    let Some((producer, start)) = log.transaction_idle_since(now_ms - longest_ms) else {
        return partition.last_stable_offset(log);
    };
    warn!(
        "the transaction of producer {producer} at offset {start} of {partition} has been \
         open for longer than transaction.max.timeout.ms; `kafka-transactions.sh abort` ends it"
    );
    partition.high_watermark()
}
