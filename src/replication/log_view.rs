//! The read-only view of a log that replication needs, so that its tests can use a fake log.

use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;
use crate::storage::Log;

/// The last epoch of a log that has no records.
pub const NO_EPOCH: LeaderEpoch = LeaderEpoch(-1);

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
