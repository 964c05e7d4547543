//! The metrics of the group and transaction coordinators, apart from lag.

use std::collections::BTreeMap;
use std::fmt;

use kafka_protocol::protocol::StrBytes;

use super::encoder::MetricsEncoder;
use crate::coordinator::group::GroupCoordinator;
use crate::coordinator::transaction::{TransactionCoordinator, TransactionState};
use crate::coordinator::{GroupType, RebalanceCause};
use crate::runtime;
use crate::server::shard::Shard;
use crate::server::stats::ShardCounts;

#[derive(Default)]
pub(super) struct CoordinatorSample {
    /// The number of groups, by type and state.
    groups: BTreeMap<(StrBytes, StrBytes), usize>,
    transactional_ids: usize,
    open_transactions: usize,
    oldest_transaction_ms: i64,
}

pub(super) async fn sample(shard: &Shard) -> CoordinatorSample {
    let mut sample = CoordinatorSample::default();
    for host in shard.replicas.coordinators::<GroupCoordinator>() {
        host.step(|groups, _| {
            for group in groups.list() {
                *sample
                    .groups
                    .entry((group.group_type, group.group_state))
                    .or_default() += 1;
            }
        });
        runtime::yield_if_needed().await;
    }
    for host in shard.replicas.coordinators::<TransactionCoordinator>() {
        host.step(|transactions, now| {
            for (_, it) in transactions.list() {
                sample.transactional_ids += 1;
                if it.state == TransactionState::Ongoing || it.state.is_ending() {
                    sample.open_transactions += 1;
                    let age_ms = now.wall_ms.saturating_sub(it.started_ms);
                    sample.oldest_transaction_ms = sample.oldest_transaction_ms.max(age_ms);
                }
            }
        });
        runtime::yield_if_needed().await;
    }
    sample
}

pub(super) fn encode<'a>(
    out: &mut MetricsEncoder<'_>,
    counts: &ShardCounts,
    samples: impl Iterator<Item = &'a CoordinatorSample> + Clone,
) -> fmt::Result {
    let rebalances = GroupType::ALL.into_iter().flat_map(|group_type| {
        RebalanceCause::ALL.map(|cause| {
            let labels = [("type", group_type.name()), ("cause", cause.name())];
            (
                labels,
                counts.rebalances[group_type as usize][cause as usize],
            )
        })
    });
    let help = "Rebalances of the groups that this broker coordinates.";
    out.counters("hayase_group_rebalances", help, rebalances)?;
    let mut groups = BTreeMap::<_, usize>::new();
    for ((group_type, state), count) in samples.clone().flat_map(|it| &it.groups) {
        *groups
            .entry([("type", group_type.as_str()), ("state", state.as_str())])
            .or_default() += count;
    }
    out.gauges(
        "hayase_groups",
        "The groups that this broker coordinates.",
        groups,
    )?;
    let sum = |value: fn(&CoordinatorSample) -> usize| samples.clone().map(value).sum::<usize>();
    let help = "The transactional ids that this broker coordinates.";
    out.gauge(
        "hayase_transactional_ids",
        help,
        sum(|it| it.transactional_ids),
    )?;
    let help = "Those with a transaction that has not ended in all its partitions.";
    out.gauge(
        "hayase_transactions_open",
        help,
        sum(|it| it.open_transactions),
    )?;
    let oldest_ms = samples
        .map(|it| it.oldest_transaction_ms)
        .max()
        .unwrap_or(0);
    let help = "The age of the oldest of those transactions.";
    out.gauge(
        "hayase_transaction_oldest_seconds",
        help,
        oldest_ms as f64 / 1e3,
    )
}
