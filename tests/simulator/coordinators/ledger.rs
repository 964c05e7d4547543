//! What the coordinators' clients were told, against what partitions and coordinators show.

use super::{OFFSETS, PARTITIONS};
use crate::oracle::{Checked, ensure};
use crate::records::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// Its producer has not asked for a commit.
    Uncommitted,
    MayCommit,
    /// Its producer was told so, or a part of it has been seen.
    Committed,
}

/// A transaction, or a member's commit of an offset.
struct Deed {
    /// By the numbers of its writes.
    partitions: Vec<usize>,
    is_transaction: bool,
    is_checked: bool,
    fate: Fate,
}

/// What the group's coordinator says of one offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sight {
    Absent,
    Pending,
    Present,
}

#[derive(Default)]
pub struct Ledger {
    deeds: Vec<Deed>,
}

impl Ledger {
    pub fn begin(&mut self, partitions: &[usize], is_checked: bool) -> u32 {
        self.deeds.push(Deed {
            partitions: partitions.into(),
            is_transaction: true,
            is_checked,
            fate: Fate::Uncommitted,
        });
        self.count() - 1
    }

    pub fn decide(&mut self, number: u32, fate: Fate) {
        let known = &mut self.deeds[number as usize].fate;
        *known = fate.max(*known);
    }

    pub fn begin_commit(&mut self) -> u32 {
        self.deeds.push(Deed {
            partitions: vec![OFFSETS],
            is_transaction: false,
            is_checked: true,
            fate: Fate::MayCommit,
        });
        self.count() - 1
    }

    pub fn acknowledge_commit(&mut self, number: u32) {
        self.decide(number, Fate::Committed);
    }

    pub fn count(&self) -> u32 {
        self.deeds.len() as u32
    }

    fn see(&mut self, number: u32, partition: usize) -> Checked {
        let deed = &mut self.deeds[number as usize];
        ensure!(
            !deed.is_checked || deed.fate > Fate::Uncommitted,
            Atomicity,
            "t-{partition} shows transaction {number}, which nobody asked to commit"
        );
        deed.fate = Fate::Committed;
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
        let mut counts = vec![[0; PARTITIONS]; self.deeds.len()];
        for value in shown {
            self.see(value.producer, partition)?;
            counts[value.producer as usize][value.number as usize] += 1;
        }
        for (number, deed) in self.deeds.iter().enumerate().filter(|it| it.1.is_checked) {
            let is_due = is_settled && deed.fate == Fate::Committed;
            for (write, _) in (deed.partitions.iter().enumerate()).filter(|it| *it.1 == partition) {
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

    /// `sights` are the rightful coordinator's, by number.
    pub fn check_offsets(&mut self, sights: &[Sight]) -> Checked {
        for (number, &sight) in (0..).zip(sights) {
            if sight == Sight::Present {
                self.see(number, OFFSETS)?;
            }
            let deed = &self.deeds[number as usize];
            let is_due = deed.is_checked && deed.fate == Fate::Committed;
            let is_lost = is_due && sight == Sight::Absent && deed.partitions.contains(&OFFSETS);
            ensure!(
                !is_lost || deed.is_transaction,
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
