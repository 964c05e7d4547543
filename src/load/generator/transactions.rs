//! Divides a producer's records into transactions. No I/O.
//!
//! The transactions that are aborted come in addition, so every count and rate is of committed records.

use super::acks::AckedBatch;
use crate::load::Workload;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Waits for the producer id, or for the end of a transaction.
    Waiting,
    Filling {
        records: u64,
        commits: bool,
    },
}

pub(super) struct TransactionCycle {
    size_records: u64,
    aborts_per_commit: f64,
    aborts_due: f64,
    stage: Stage,
    /// The batches of a transaction that is to be committed. They count once it is.
    pub uncommitted: Vec<AckedBatch<Vec<u64>>>,
}

impl TransactionCycle {
    /// `None` without transactions.
    pub fn new(workload: &Workload) -> Option<Self> {
        workload.has_transactions().then(|| Self {
            size_records: workload.transaction_records.0,
            aborts_per_commit: workload.abort_share / (1.0 - workload.abort_share),
            aborts_due: 0.0,
            stage: Stage::Waiting,
            uncommitted: Vec::new(),
        })
    }

    /// Call when the producer is ready for the next transaction.
    pub fn begin(&mut self) {
        let commits = self.aborts_due < 1.0;
        self.aborts_due += if commits {
            self.aborts_per_commit
        } else {
            -1.0
        };
        self.stage = Stage::Filling {
            records: 0,
            commits,
        };
    }

    /// How many more records the open transaction takes, if it is of this kind.
    pub fn room(&self, is_committed: bool) -> u64 {
        match self.stage {
            Stage::Filling { records, commits } if commits == is_committed => {
                self.size_records - records
            }
            _ => 0,
        }
    }

    /// Counts queued records. If the transaction is now to end, returns whether by a commit.
    pub fn add(&mut self, queued: u64, are_last: bool) -> Option<bool> {
        let Stage::Filling { records, commits } = &mut self.stage else {
            return None;
        };
        *records += queued;
        let ends = *records == self.size_records || are_last && *commits && *records > 0;
        ends.then_some(*commits)
            .inspect(|_| self.stage = Stage::Waiting)
    }

    /// Whether the producer is ready, and no transaction is open.
    pub fn is_idle(&self) -> bool {
        self.room(true) == self.size_records
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_of_aborts_is_kept() {
        let workload = Workload::with(&[("transaction-records", "5"), ("abort-share", "0.2")]);
        let mut cycle = TransactionCycle::new(&workload).unwrap();
        let outcomes = [(); 10].map(|()| {
            cycle.begin();
            assert_eq!(cycle.add(4, false), None);
            cycle.add(1, false).map(u8::from).unwrap()
        });
        assert_eq!(outcomes, [1, 1, 1, 1, 0, 1, 1, 1, 1, 0]);
    }
}
