//! What a broker tells the controller about itself and its replicas.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::record::Id;
use super::topic::given_min_isr;
use crate::config::{BrokerConfig, Endpoint};
use crate::protocol::{LeaderEpoch, NodeId, Offset, PartitionId};

/// Bounds a [`LogSummary`]. A log that lags by more epochs is taken to have diverged.
const MAX_EARLIER_EPOCHS: usize = 16;

/// One run of a broker that asks to be registered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegistrationRequest {
    pub node: NodeId,
    pub directory: Id,
    /// Random for each run, so that a repeated request is not taken for a restart.
    pub incarnation: Id,
    /// The cluster that the data directory belongs to, if it belongs to one yet.
    pub cluster_id: Option<String>,
    pub rack: Option<String>,
    pub endpoints: Vec<Endpoint>,
    /// The broker epoch in the clean-shutdown marker.
    pub clean_shutdown_epoch: Option<i64>,
    /// The voter count of a cluster that this registration founds.
    pub listed_voters: usize,
    /// The `min.insync.replicas` that the broker was started with.
    pub min_isr: Option<u32>,
}

impl RegistrationRequest {
    /// An applicant that knows no cluster and did not shut down cleanly.
    pub fn new(
        config: &BrokerConfig,
        directory: Uuid,
        incarnation: Uuid,
        endpoints: Vec<Endpoint>,
    ) -> Self {
        Self {
            node: config.node_id,
            directory: directory.into_bytes(),
            incarnation: incarnation.into_bytes(),
            cluster_id: None,
            rack: config.broker_rack.clone(),
            endpoints,
            clean_shutdown_epoch: None,
            listed_voters: config.voter_count(),
            min_isr: given_min_isr(&config.start_up),
        }
    }
}

/// A leader's proposal, made against the state with these epochs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// Each replica that is added comes with the broker epoch under which it caught up.
    pub isr: Vec<(NodeId, i64)>,
}

/// A replica that cannot do its work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaFailure {
    pub partition: PartitionId,
    /// Keeps a late copy of this report from removing a replica that has recovered since.
    pub partition_epoch: i32,
    /// The log is damaged, is gone or will not open. Otherwise it lacks at most its unsynced tail.
    pub is_lost: bool,
}

/// How far a replica's log goes, for a partition that needs recovery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogSummary {
    pub partition: PartitionId,
    /// The partition's, in the state that has no leader. No log grows during that epoch.
    pub leader_epoch: LeaderEpoch,
    /// Negative for a log that has none.
    pub last_epoch: LeaderEpoch,
    pub log_end: Offset,
    /// The epochs before the last with their ends, the latest first.
    pub earlier_epochs: Vec<(LeaderEpoch, Offset)>,
}

impl LogSummary {
    /// `end_of_epoch` gives the log's largest epoch that is not above its argument, and its end.
    pub fn new(
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        last_epoch: LeaderEpoch,
        log_end: Offset,
        end_of_epoch: impl Fn(LeaderEpoch) -> Option<(LeaderEpoch, Offset)>,
    ) -> Self {
        let before = |epoch: LeaderEpoch| {
            let earlier = (epoch.0 > 0).then(|| LeaderEpoch(epoch.0 - 1));
            earlier.and_then(&end_of_epoch)
        };
        let earlier = std::iter::successors(before(last_epoch), |&(epoch, _)| before(epoch));
        Self {
            partition,
            leader_epoch,
            last_epoch,
            log_end,
            earlier_epochs: earlier.take(MAX_EARLIER_EPOCHS).collect(),
        }
    }

    /// Orders logs: the highest epoch, then the highest offset.
    pub(super) fn rank(&self) -> (LeaderEpoch, Offset) {
        (self.last_epoch, self.log_end)
    }

    /// Whether this log is known to hold every record of `other`.
    pub(super) fn contains(&self, other: &Self) -> bool {
        let mut epochs = self.earlier_epochs.iter().copied().chain([self.rank()]);
        other.last_epoch.0 < 0
            || other.log_end == Offset(0)
            || epochs.any(|(epoch, end)| epoch == other.last_epoch && end >= other.log_end)
    }
}
