//! What is stored of a share partition.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::protocol::{LeaderEpoch, Offset};

/// The start of a share partition that has not been read yet.
pub const NO_START: Offset = Offset(-1);

/// Ordered by progress. That a record is acquired is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DeliveryState {
    Available = 0,
    Acknowledged = 2,
    /// It waits for its dead letter to be written.
    Archiving = 3,
    Archived = 4,
}

impl DeliveryState {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Acknowledged | Self::Archived)
    }
}

/// Consecutive offsets with the same state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateBatch {
    pub first: Offset,
    pub last: Offset,
    pub state: DeliveryState,
    pub deliveries: i16,
}

impl StateBatch {
    fn rank(&self) -> (i16, DeliveryState) {
        (self.deliveries, self.state)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareState {
    /// Rises when an operator sets the start.
    pub state_epoch: i32,
    pub leader_epoch: LeaderEpoch,
    /// Every record below it is finished.
    pub start: Offset,
    /// An offset that none of them covers has not been delivered.
    pub batches: Vec<StateBatch>,
}

impl ShareState {
    pub fn starting_at(state_epoch: i32, start: Offset) -> Self {
        Self {
            state_epoch,
            leader_epoch: LeaderEpoch(-1),
            start,
            batches: Vec::new(),
        }
    }

    /// How many records beyond the start are finished.
    pub fn finished(&self) -> i64 {
        let finished = self.batches.iter().filter(|it| it.state.is_finished());
        finished.fold(0, |sum, it| sum.saturating_add(it.last - it.first + 1))
    }

    /// Adds changes, and leaves the batches sorted and disjoint. As in Kafka, each offset keeps its
    /// highest delivery count, and then its furthest state. So changes may come twice, or out of order.
    pub fn merge(&mut self, start: Offset, changes: &[StateBatch]) {
        self.start = self.start.max(start);
        let mut edges = Vec::with_capacity(2 * (self.batches.len() + changes.len()));
        for batch in self.batches.iter().chain(changes) {
            let first = batch.first.max(self.start).max(Offset(0));
            if first <= batch.last && batch.last < Offset(i64::MAX) {
                edges.extend([
                    (first, true, batch.rank()),
                    (batch.last + 1, false, batch.rank()),
                ]);
            }
        }
        edges.sort_unstable();
        self.batches.clear();
        // How many batches of each rank cover the offsets from `first` on.
        let (mut open, mut first) = (BTreeMap::<_, usize>::new(), self.start);
        for (edge, opens, rank) in edges {
            if let Some((&(deliveries, state), _)) = open.last_key_value().filter(|_| first < edge)
            {
                let last = edge + -1;
                push_joined(
                    &mut self.batches,
                    StateBatch {
                        first,
                        last,
                        state,
                        deliveries,
                    },
                );
            }
            first = edge;
            match (open.entry(rank).or_default(), opens) {
                (count, true) => *count += 1,
                (1, false) => _ = open.remove(&rank),
                (count, false) => *count -= 1,
            }
        }
    }
}

/// Appends `next`, or extends the last batch if `next` continues it.
pub(super) fn push_joined(batches: &mut Vec<StateBatch>, next: StateBatch) {
    match batches.last_mut() {
        Some(last) if last.last + 1 == next.first && last.rank() == next.rank() => {
            last.last = next.last
        }
        _ => batches.push(next),
    }
}
