//! One shard's figures for a scrape. Collecting them yields often, so that requests are not
//! delayed.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::coordinators::{self, CoordinatorSample};
use super::lag;
use crate::partition::{describe_dirs, probed_space};
use crate::protocol::{NodeId, Offset, PartitionId};
use crate::runtime::{self, Counters, DiskSpace, RingUse, ThreadId};
use crate::server::client_traffic::{Amounts, ClientKey};
use crate::server::shard::Shard;
use crate::server::stats::ShardCounts;
use crate::storage::journal::JournalUsage;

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
    pub coordinators: CoordinatorSample,
    /// The traffic since the last sample.
    pub clients: Vec<(ClientKey, Amounts)>,
    pub journals: Vec<JournalUsage>,
    /// What compaction has yet to cover.
    pub dirty_bytes: u64,
    /// The number of led partitions that have one.
    pub hanging_transactions: usize,
    pub followers: FollowerLags,
}

/// For each follower, the sum of its lags in records, and the largest in milliseconds.
#[derive(Default)]
pub(super) struct FollowerLags(pub BTreeMap<NodeId, (i64, i64)>);

impl FollowerLags {
    pub fn add(&mut self, node: NodeId, (records, time_ms): (i64, i64)) {
        let all = self.0.entry(node).or_default();
        *all = (all.0.saturating_add(records), all.1.max(time_ms));
    }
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
    let (mut dirty_bytes, mut hanging_transactions) = (0, 0);
    let mut followers = FollowerLags::default();
    for partition in shard.replicas.partitions() {
        for lag in partition.follower_lags() {
            followers.add(lag.node, (lag.records, lag.time_ms));
        }
        hanging_transactions += usize::from(partition.has_hanging_transaction());
        if partition.config().cleanup_policy.compact {
            dirty_bytes += partition.log().map_or(0, |log| log.dirty_bytes());
        }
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
    let coordinators = coordinators::sample(shard).await;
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
        coordinators,
        clients: shard.clients.take(),
        journals: shard.replicas.journal_usage().collect(),
        dirty_bytes,
        hanging_transactions,
        followers,
    }
}
