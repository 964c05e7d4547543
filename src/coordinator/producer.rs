//! The identity of a transactional producer, as both coordinators know it.

use crate::protocol::ProducerId;

/// One incarnation of a transactional producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: ProducerId,
    pub epoch: i16,
}

impl ProducerIdAndEpoch {
    /// Whether a higher epoch may be given out. The very last is kept for fencing this one.
    pub fn has_epochs_left(self) -> bool {
        self.epoch < i16::MAX - 1
    }
}
