//! The leader epoch cache: the first offset of each leader epoch. No I/O.

use std::fmt::Write;

use super::checkpoint;
use crate::protocol::{LeaderEpoch, Offset};

pub(super) const EPOCHS_FILE: &str = "leader-epoch-checkpoint";

/// Both the epochs and their offsets are strictly ascending.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct LeaderEpochCache {
    pub starts: Vec<(LeaderEpoch, Offset)>,
}

impl LeaderEpochCache {
    /// Records that `epoch` starts at `offset`, unless it or a later epoch has started. Returns
    /// whether the cache changed.
    pub fn begin(&mut self, epoch: LeaderEpoch, offset: Offset) -> bool {
        if epoch.0 < 0 || self.starts.last().is_some_and(|last| last.0 >= epoch) {
            return false;
        }
        // An epoch without records is replaced, as in Kafka.
        self.starts.retain(|start| start.1 < offset);
        self.starts.push((epoch, offset));
        assert!(self.is_ascending(), "leader epochs are out of order");
        true
    }

    pub fn is_ascending(&self) -> bool {
        self.starts.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1)
    }

    /// Removes the epochs that start at or after `offset`. Returns whether the cache changed.
    pub fn truncate_from_end(&mut self, offset: Offset) -> bool {
        let before = self.starts.len();
        self.starts.retain(|start| start.1 < offset);
        self.starts.len() < before
    }

    /// Removes an epoch without records if it is later than `epoch`. A leader that wrote nothing
    /// may become a follower and fetch batches of an earlier epoch than its own.
    pub fn drop_unwritten_after(&mut self, epoch: LeaderEpoch, log_end: Offset) -> bool {
        self.starts.last().is_some_and(|last| last.0 > epoch) && self.truncate_from_end(log_end)
    }

    /// Removes the part before `log_start`. Returns whether the cache changed.
    pub fn truncate_from_start(&mut self, log_start: Offset) -> bool {
        let begun = self.starts.partition_point(|start| start.1 <= log_start);
        if begun == 0 || self.starts[0].1 == log_start {
            return false;
        }
        self.starts.drain(..begun - 1);
        self.starts[0].1 = log_start;
        true
    }

    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let begun = self.starts.partition_point(|start| start.1 <= offset);
        Some(self.starts[begun.checked_sub(1)?].0)
    }

    /// The answer to OffsetForLeaderEpoch.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> Option<(LeaderEpoch, Offset)> {
        if epoch.0 < 0 {
            return None;
        }
        if self.starts.last()?.0 == epoch {
            return Some((epoch, log_end));
        }
        let later = self.starts.partition_point(|start| start.0 <= epoch);
        let end = self.starts.get(later)?.1;
        Some((
            later.checked_sub(1).map_or(epoch, |i| self.starts[i].0),
            end,
        ))
    }

    /// Reads [`EPOCHS_FILE`] as Kafka has left it.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut epochs = Self::default();
        for line in checkpoint::lines(bytes)? {
            let (epoch, offset) = line.split_once(' ')?;
            epochs.begin(
                LeaderEpoch(epoch.parse().ok()?),
                Offset(offset.parse().ok()?),
            );
        }
        Some(epochs)
    }

    /// The contents of [`EPOCHS_FILE`].
    pub fn to_text(&self) -> String {
        let mut text = format!("0\n{}\n", self.starts.len());
        for (epoch, offset) in &self.starts {
            let _ = writeln!(text, "{epoch} {offset}");
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epochs(starts: &[(i32, i64)]) -> LeaderEpochCache {
        let mut epochs = LeaderEpochCache::default();
        for &(epoch, offset) in starts {
            epochs.begin(LeaderEpoch(epoch), Offset(offset));
        }
        epochs
    }

    #[test]
    fn an_epoch_ends_where_the_next_known_one_starts() {
        let epochs = epochs(&[(2, 10), (3, 20), (4, 20), (7, 30)]);
        let end = |epoch| {
            let (epoch, offset) = epochs.end_of(LeaderEpoch(epoch), Offset(35))?;
            Some((epoch.0, offset.0))
        };
        assert_eq!(end(7), Some((7, 35)));
        assert_eq!(end(5), Some((4, 30)));
        assert_eq!(end(3), Some((2, 20)));
        assert_eq!(end(1), Some((1, 10)));
        assert_eq!((end(8), end(-1)), (None, None));
    }

    #[test]
    fn the_epoch_that_holds_the_log_start_moves_up_to_it() {
        let mut epochs = epochs(&[(0, 0), (1, 10), (2, 20)]);
        assert!(epochs.truncate_from_start(Offset(15)));
        assert!(!epochs.truncate_from_start(Offset(15)));
        assert_eq!(epochs.to_text(), "0\n2\n1 15\n2 20\n");
        assert_eq!(epochs.at(Offset(14)), None);
        assert_eq!(epochs.at(Offset(19)), Some(LeaderEpoch(1)));
    }
}
