//! What the coordinators' clients were told, against what partitions and coordinators show.

use super::{OFFSETS, PARTITIONS};
use crate::oracle::{Checked, ensure};
use crate::records::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resolution {
    /// Its producer has not asked for a commit.
    Uncommitted,
    MayCommit,
    /// Its producer was told so, or a part of it has been seen.
    Committed,
}

/// A transaction, or a member's commit of an offset.
struct Attempt {
    /// By the numbers of its writes.
    partitions: Vec<usize>,
    is_transaction: bool,
    is_checked: bool,
    resolution: Resolution,
}

/// What the group's coordinator says of one offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OffsetState {
    Absent,
    Pending,
    Present,
}

#[derive(Default)]
pub struct Ledger {
    attempts: Vec<Attempt>,
}

impl Ledger {
    pub fn begin(&mut self, partitions: &[usize], is_checked: bool) -> u32 {
        self.attempts.push(Attempt {
            partitions: partitions.into(),
            is_transaction: true,
            is_checked,
            resolution: Resolution::Uncommitted,
        });
        self.count() - 1
    }

    pub fn decide(&mut self, number: u32, resolution: Resolution) {
        let known = &mut self.attempts[number as usize].resolution;
        *known = resolution.max(*known);
    }

    pub fn begin_commit(&mut self) -> u32 {
        self.attempts.push(Attempt {
            partitions: vec![OFFSETS],
            is_transaction: false,
            is_checked: true,
            resolution: Resolution::MayCommit,
        });
        self.count() - 1
    }

    pub fn acknowledge_commit(&mut self, number: u32) {
        self.decide(number, Resolution::Committed);
    }

    pub fn count(&self) -> u32 {
        self.attempts.len() as u32
    }

    fn see(&mut self, number: u32, partition: usize) -> Checked {
        let attempt = &mut self.attempts[number as usize];
        ensure!(
            !attempt.is_checked || attempt.resolution > Resolution::Uncommitted,
            Atomicity,
            "t-{partition} shows transaction {number}, which nobody asked to commit"
        );
        attempt.resolution = Resolution::Committed;
        Ok(())
    }

    /// `shown` is all that `read_committed` gives of a partition. `is_settled` if no transaction is
    /// open in it or on its way to the high watermark.
    pub fn check_records(
        &mut self,
        partition: usize,
        shown: &[Value],
        is_settled: bool,
    ) -> Checked {
        let mut counts = vec![[0; PARTITIONS]; self.attempts.len()];
        for value in shown {
            self.see(value.producer, partition)?;
            counts[value.producer as usize][value.number as usize] += 1;
        }
        for (number, attempt) in self
            .attempts
            .iter()
            .enumerate()
            .filter(|it| it.1.is_checked)
        {
            let is_due = is_settled && attempt.resolution == Resolution::Committed;
            for (write, _) in
                (attempt.partitions.iter().enumerate()).filter(|it| *it.1 == partition)
            {
                let count = counts[number][write];
                ensure!(
                    count == 1 || (count == 0 && !is_due),
                    Atomicity,
                    "t-{partition} shows write {write} of the committed transaction {number} {count} times"
                );
            }
        }
        Ok(())
    }

    /// `states` are the rightful coordinator's, by number.
    pub fn check_offsets(&mut self, states: &[OffsetState]) -> Checked {
        for (number, &state) in (0..).zip(states) {
            if state == OffsetState::Present {
                self.see(number, OFFSETS)?;
            }
            let attempt = &self.attempts[number as usize];
            let is_due = attempt.is_checked && attempt.resolution == Resolution::Committed;
            let is_lost =
                is_due && state == OffsetState::Absent && attempt.partitions.contains(&OFFSETS);
            ensure!(
                !is_lost || attempt.is_transaction,
                Offsets,
                "the acknowledged offset {number} is gone"
            );
            ensure!(
                !is_lost,
                Atomicity,
                "the offset of the committed transaction {number} is gone"
            );
        }
        Ok(())
    }
}

/// `held` has what each member works on now.
pub fn check_owners<'a>(held: impl Iterator<Item = &'a [i32]>) -> Checked {
    let mut taken = 0u32;
    for partition in held.flatten() {
        ensure!(
            taken & 1 << partition == 0,
            Ownership,
            "two members own partition {partition}"
        );
        taken |= 1 << partition;
    }
    Ok(())
}
