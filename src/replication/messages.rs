//! The messages between a follower, its leader and the controller.

use crate::metadata::ClusterImage;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

/// What a follower fetches next, and from which leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    pub leader: NodeId,
    pub leader_epoch: LeaderEpoch,
    /// The follower's log end offset. Fetching it acknowledges every record before it.
    pub offset: Offset,
    /// The leader epoch of the follower's last record.
    pub last_epoch: LeaderEpoch,
    pub log_start: Offset,
}

/// One partition of a follower's Fetch request, as the leader receives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerFetch {
    pub follower: NodeId,
    pub broker_epoch: i64,
    pub position: FetchPosition,
}

/// The registration of a follower's broker, according to the leader's metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokerStatus {
    pub broker_epoch: i64,
    /// Whether the broker is neither fenced nor shutting down, and so may join the ISR.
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
    /// The logs match up to the fetch offset. The reply carries any records from that offset on.
    Records {
        high_watermark: Offset,
        log_start: Offset,
    },
    /// The leader's largest epoch that is not above the follower's last epoch, and its end offset.
    Diverging { epoch: LeaderEpoch, end: Offset },
    /// The logs have no offset in common.
    OutOfRange { log_start: Offset },
    /// The same, but the records below the leader's local log start are in the remote store.
    MovedToRemote { log_start: Offset },
}

/// What a follower must do with its log after a [`FetchReply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowerAction {
    /// The reply is stale: the leader, the epoch or the log has changed since the fetch.
    Ignore,
    Append,
    Truncate(Offset),
    /// Delete every record, and continue from this offset.
    Restart(Offset),
    /// Delete every record, and continue from the end of a remote segment, at or above this offset.
    RestartFromRemote(Offset),
}

/// An ISR that a leader asks the controller to commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsrProposal {
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// Each member with a broker epoch: for a new member the epoch under which it caught up, and
    /// for the others -1.
    pub isr: Vec<(NodeId, i64)>,
}

/// The result of sending an [`IsrProposal`]. The new ISR itself arrives with the metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProposalOutcome {
    Committed,
    Refused(ErrorCode),
    /// The request was certainly not acted on by any controller.
    NotAttempted,
    /// The controller may have committed the proposal, or may still do so.
    Unknown,
}

/// The end of a replica's log, for the controller's unclean recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogReport {
    /// The partition's leader epoch. It has no leader, so the log cannot change during it.
    pub leader_epoch: LeaderEpoch,
    pub last_epoch: LeaderEpoch,
    pub log_end: Offset,
}
