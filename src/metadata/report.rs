//! What a broker reports to the controller about itself and its replicas.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::record::Id;
use super::topic::configured_min_isr;
use crate::config::{BrokerConfig, Endpoint};
use crate::protocol::{LeaderEpoch, NodeId, Offset, PartitionId};

/// Bounds a [`LogSummary`]. A log that lags by more epochs is taken to have diverged.
const MAX_EARLIER_EPOCHS: usize = 16;

/// A broker process's request to be registered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegistrationRequest {
    pub node: NodeId,
    pub directory: Id,
    /// Random for each process, so that a retried request is not mistaken for a restart.
    pub incarnation: Id,
    /// The cluster that the data directory belongs to, if it belongs to one yet.
    pub cluster_id: Option<String>,
    pub rack: Option<String>,
    pub endpoints: Vec<Endpoint>,
    /// The broker epoch in the clean-shutdown marker.
    pub clean_shutdown_epoch: Option<i64>,
    /// The cluster's voter count, if this is its first registration.
    pub listed_voters: usize,
    /// The `min.insync.replicas` that the broker was started with.
    pub min_isr: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dedicated_controller: bool,
}

impl RegistrationRequest {
    /// A request without a cluster id or a clean shutdown.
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
            min_isr: configured_min_isr(&config.start_up),
            is_dedicated_controller: !config.is_broker(),
        }
    }
}

/// A leader's ISR proposal. It is valid only for the partition state with these epochs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// Each replica that is added comes with the broker epoch under which it caught up.
    pub isr: Vec<(NodeId, i64)>,
}

/// A replica whose log has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaFailure {
    pub partition: PartitionId,
    /// Keeps a late copy of this report from removing a replica that has recovered since.
    pub partition_epoch: i32,
    /// Whether the log is damaged, missing or cannot be opened. Otherwise it lacks at most its
    /// unsynced tail.
    pub is_lost: bool,
}

/// The epochs and end offset of a replica's log, for an unclean recovery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogSummary {
    pub partition: PartitionId,
    /// The leader epoch of the leaderless partition. No log grows during that epoch.
    pub leader_epoch: LeaderEpoch,
    /// The epoch of the last record. Negative for a log that has none.
    pub last_epoch: LeaderEpoch,
    pub log_end: Offset,
    /// The epochs before the last one, with their end offsets, latest first.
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

    /// Orders logs by last epoch, then by end offset.
    pub(super) fn rank(&self) -> (LeaderEpoch, Offset) {
        (self.last_epoch, self.log_end)
    }

    /// Whether this log is known to hold every record of `other`.
    pub(super) fn contains(&self, other: &Self) -> bool {
        let mut epochs = self.earlier_epochs.iter().copied().chain([self.rank()]);
        // A replica that has restarted at its leader's log start has no epoch, but those offsets are used.
        other.last_epoch.0 < 0 && self.log_end >= other.log_end
            || other.log_end == Offset(0)
            || epochs.any(|(epoch, end)| epoch == other.last_epoch && end >= other.log_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::TopicId;

    #[test]
    fn a_shorter_log_does_not_contain_one_that_restarted_at_its_leaders_start() {
        let log = |last_epoch, end| {
            let (topic, epoch) = (TopicId(uuid::Uuid::nil()), LeaderEpoch(last_epoch));
            let id = PartitionId { topic, index: 0 };
            LogSummary::new(id, LeaderEpoch(9), epoch, Offset(end), |_| None)
        };
        assert!(!log(3, 41).contains(&log(-1, 60)));
        assert!(log(3, 60).contains(&log(-1, 60)));
        assert!(log(-1, 60).contains(&log(-1, 60)));
    }
}
