//! What replicas tell each other and the controller.

use crate::metadata::ClusterImage;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

/// Where a follower stands, and whom it asks for more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    pub leader: NodeId,
    pub leader_epoch: LeaderEpoch,
    /// The follower's log end. Asking for it acknowledges all before it.
    pub offset: Offset,
    /// The epoch of the follower's last record.
    pub last_epoch: LeaderEpoch,
    pub log_start: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerFetch {
    pub follower: NodeId,
    pub broker_epoch: i64,
    pub position: FetchPosition,
}

/// What the leader's metadata says of a follower's broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokerStatus {
    pub broker_epoch: i64,
    /// It is neither fenced nor shutting down.
    pub is_active: bool,
}

impl BrokerStatus {
    pub fn of(image: &ClusterImage, follower: NodeId) -> Self {
        let broker = image.broker(follower);
        Self {
            broker_epoch: broker.map_or(-1, |broker| broker.epoch()),
            is_active: image.is_active(follower),
        }
    }
}

/// A leader's answer to a [`FollowerFetch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchReply {
    /// The logs agree so far. Any records from the follower's offset on come with this.
    Records {
        high_watermark: Offset,
        log_start: Offset,
    },
    /// The leader's largest epoch that is not above the follower's last, and where it ends.
    Diverging { epoch: LeaderEpoch, end: Offset },
    /// The logs have no offset in common.
    OutOfRange { log_start: Offset },
}

/// What a follower is to do with its log after a [`FetchReply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowerAction {
    /// The reply is to a question that no longer stands.
    Ignore,
    Append,
    Truncate(Offset),
    /// Drop every record, and go on from this offset.
    Restart(Offset),
}

/// An ISR that a leader asks the controller to commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsrProposal {
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// A replica that joins has the broker epoch under which it caught up. Those that stay have -1.
    pub isr: Vec<(NodeId, i64)>,
}

/// What became of a [`IsrProposal`]. The new ISR itself comes with the metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProposalOutcome {
    Committed,
    Refused(ErrorCode),
    /// It never left this node.
    NotAttempted,
    Unknown,
}

/// How far a log reaches, for a controller that has to pick the best of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogReport {
    /// The partition's leader epoch, under which the log no longer changes.
    pub leader_epoch: LeaderEpoch,
    pub last_epoch: LeaderEpoch,
    pub log_end: Offset,
}
