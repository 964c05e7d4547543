//! What one shard hands over for a scrape. It is gathered a slice at a time, between other work.

use std::rc::Rc;
use std::time::Duration;

use super::lag;
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{self, Counters, RingUse};
use crate::server::shard::Shard;
use crate::server::stats::Counts;

#[derive(Default)]
pub(super) struct Sample {
    pub counts: Counts,
    pub memory_waiters: usize,
    pub io: Counters,
    pub ring: RingUse,
    pub cpu_time: Duration,
    pub replicas: Vec<Replica>,
    /// How many of its logs are damaged, or out of service for a fault.
    pub failed_logs: usize,
    /// Of the groups that it coordinates.
    pub lags: Vec<(lag::Pair, lag::Lag)>,
}

pub(super) struct Replica {
    pub id: PartitionId,
    pub size_bytes: u64,
    pub high_watermark: Offset,
}

pub(super) async fn take(shard: &Rc<Shard>) -> Sample {
    let lags = lag::measure(shard).await;
    let (mut replicas, mut failed_logs) = (Vec::new(), 0);
    for partition in shard.replicas.partitions() {
        failed_logs += usize::from(partition.is_impaired());
        replicas.extend(partition.log().map(|log| Replica {
            id: partition.id,
            size_bytes: log.size_bytes(),
            high_watermark: partition.high_watermark(),
        }));
        runtime::yield_if_needed().await;
    }
    Sample {
        counts: shard.stats.counts(),
        memory_waiters: shard.memory.waiters(),
        io: runtime::counters(),
        ring: runtime::ring_use(),
        cpu_time: runtime::thread_cpu_time(),
        replicas,
        failed_logs,
        lags,
    }
}
