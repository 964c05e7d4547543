//! Tells each log when it was last known to hold every committed record. After an absence, that time
//! decides whether the follower can catch up with a compacted leader.

use std::rc::Rc;
use std::time::Duration;

use crate::broker::shard::Shard;
use crate::broker::time;
use crate::runtime::{self, steady_ms};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn run(shard: Rc<Shard>) {
    loop {
        runtime::sleep(INTERVAL).await;
        // A paused or cut-off node may have left an ISR since the controller last confirmed its metadata.
        let unconfirmed_ms = steady_ms().saturating_sub(shard.node.control.confirmed_ms());
        if unconfirmed_ms > shard.config().broker_session_timeout_ms {
            continue;
        }
        let time_ms = time::now().earliest_ms - unconfirmed_ms;
        for partition in shard.partitions() {
            if let Some(log) = partition.log().ok().filter(|_| partition.is_in_sync()) {
                log.note_caught_up(partition.high_watermark(), time_ms);
                log.store_caught_up_if_due().await;
            }
            runtime::yield_if_needed().await;
        }
    }
}
