//! One replica of one partition, as leader or follower. No I/O.
//!
//! A [`Replica`] is told of metadata, writes, syncs, fetches and the time. It says what is committed,
//! whom to answer, what to fetch or cut, and which ISR to propose. The broker and the simulator drive
//! the same code. Its times are those of any steady clock.

mod follower;
mod isr;
mod leader;
mod messages;
mod replica;
mod syncs;
#[cfg(test)]
mod tests;
mod waiters;

pub use self::messages::{
    BrokerStatus, FetchPosition, FetchReply, FollowerAction, FollowerFetch, IsrProposal, LogReport,
    ProposalOutcome,
};
pub use self::replica::Replica;
pub use self::syncs::FlushPolicy;
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;
use crate::storage::Log;

/// Stands for the epoch of the last record in a log that has none.
pub const NO_EPOCH: LeaderEpoch = LeaderEpoch(-1);

#[derive(Clone, Copy, Debug)]
pub struct ReplicaSettings {
    pub flush: FlushPolicy,
    /// As in effect for this partition, so never more than its replicas.
    pub min_isr: usize,
    /// How long a follower may go without catching up before it has to leave the ISR.
    pub lag_max_ms: i64,
}

/// Who must have a write before its producer is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Leader,
    All,
}

/// A safety rule that a test can take out, to show that its checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SafetyRule {
    TruncationByEpoch,
    MaximalIsr,
}

/// What a replica needs to know of its log.
pub trait LogView {
    fn log_start(&self) -> Offset;
    fn log_end(&self) -> Offset;
    fn recovery_point(&self) -> Offset;
    /// The end of the last transactional batch or marker.
    fn transactional_end(&self) -> Offset;
    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch>;
    /// The largest known epoch up to `epoch`, and the offset at which it ends.
    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)>;
}

impl<D: Disk> LogView for Log<D> {
    fn log_start(&self) -> Offset {
        self.log_start()
    }

    fn log_end(&self) -> Offset {
        self.log_end()
    }

    fn recovery_point(&self) -> Offset {
        self.recovery_point()
    }

    fn transactional_end(&self) -> Offset {
        self.transactional_end()
    }

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epoch_at(offset)
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        self.end_of_epoch(epoch)
    }
}
