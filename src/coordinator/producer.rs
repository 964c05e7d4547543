//! The identity of a transactional producer, as both coordinators know it.

use crate::protocol::ProducerId;

/// One incarnation of a transactional producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: ProducerId,
    pub epoch: i16,
}

impl ProducerIdAndEpoch {
    /// Whether the epoch can be bumped. The highest epoch is reserved for fencing this producer.
    pub fn has_epochs_left(self) -> bool {
        self.epoch < i16::MAX - 1
    }
}
