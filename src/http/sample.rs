//! One shard's figures for a scrape. Collecting them yields often, so that requests are not
//! delayed.

use std::rc::Rc;
use std::time::Duration;

use super::lag;
use crate::partition::{describe_dirs, probed_space};
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{self, Counters, DiskSpace, RingUse, ThreadId};
use crate::server::shard::Shard;
use crate::server::stats::ShardCounts;

#[derive(Default)]
pub(super) struct ShardSample {
    pub counts: ShardCounts,
    pub memory_waiters: usize,
    pub io: Counters,
    pub ring: RingUse,
    pub thread: ThreadId,
    pub cpu_time: Duration,
    pub replicas: Vec<ReplicaSample>,
    /// The number of logs that are damaged or offline.
    pub failed_logs: usize,
    /// Whether each of `log.dirs` is online. The first shard also knows the sizes of several.
    pub dirs: Vec<(bool, Option<DiskSpace>)>,
    /// The lags of the groups that the shard coordinates.
    pub lags: Vec<(lag::GroupTopic, lag::Lag)>,
}

pub(super) struct ReplicaSample {
    pub id: PartitionId,
    pub size_bytes: u64,
    pub high_watermark: Offset,
    /// Of a tiered partition's leader: the bytes in the remote store, and those of the closed segments
    /// that are not.
    pub tiered_bytes: Option<(u64, u64)>,
}

pub(super) async fn take(shard: &Rc<Shard>) -> ShardSample {
    let lags = lag::measure(shard).await;
    let (mut replicas, mut failed_logs) = (Vec::new(), 0);
    for partition in shard.replicas.partitions() {
        failed_logs += usize::from(partition.is_impaired());
        replicas.extend(partition.log().map(|log| ReplicaSample {
            id: partition.id,
            size_bytes: log.size_bytes(),
            high_watermark: partition.high_watermark(),
            tiered_bytes: (partition.config().is_tiered && partition.leader_log().is_ok()).then(
                || {
                    let remote = partition.remote_log();
                    (remote.size_bytes, log.closed_bytes_above(remote.end))
                },
            ),
        }));
        runtime::yield_if_needed().await;
    }
    let dirs = describe_dirs(&shard.replicas).into_iter().enumerate();
    ShardSample {
        counts: shard.stats.counts(),
        memory_waiters: shard.memory.waiters(),
        io: runtime::counters(),
        ring: runtime::ring_use(),
        thread: runtime::thread_id(),
        cpu_time: runtime::thread_cpu_time(),
        replicas,
        failed_logs,
        dirs: dirs
            .map(|(index, dir)| (dir.is_online, probed_space(&shard.replicas, index)))
            .collect(),
        lags,
    }
}
