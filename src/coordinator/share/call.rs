//! What brokers ask of a share coordinator.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::state::ShareState;
use crate::coordinator::partition_of;
use crate::protocol::{LeaderEpoch, Offset, PartitionId};

/// For how long after sending a call that succeeds a leader may deliver records. The coordinator makes
/// the next leader wait that out, so a deposed one delivers nothing that has been acknowledged since.
pub const LEASE_MS: i64 = 1000;

/// One group's progress in one partition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShareKey {
    pub group: Arc<str>,
    pub partition: PartitionId,
}

impl ShareKey {
    /// The index of its partition of `__share_group_state`, by Kafka's rule.
    pub fn coordinator(&self, partitions: usize) -> i32 {
        let PartitionId { topic, index } = self.partition;
        partition_of(&format!("{}:{topic}:{index}", self.group), partitions)
    }
}

/// Each may be repeated, and all but `Describe` are answered only once the state is replicated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StateCall {
    /// [`super::NO_START`] leaves existing state as it is. Any other start replaces it.
    Initialize {
        state_epoch: i32,
        start: Offset,
    },
    /// Fences earlier leaders, and gives the state.
    Load {
        leader_epoch: LeaderEpoch,
    },
    /// Adds the start and the batches of this state, whose epochs must be current.
    Write(ShareState),
    Describe,
    Delete,
}
