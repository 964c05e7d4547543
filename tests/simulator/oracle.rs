//! The invariants, checked by one who sees every log and the newest metadata at once.
//!
//! A record counts as committed as soon as any replica's high watermark has passed it. That is no
//! later than its acknowledgement or its first reader, so a fault shows where it happens.

use std::collections::BTreeMap;

use hayase::metadata::PartitionState;
use hayase::protocol::{LeaderEpoch, NodeId, Offset};

use crate::coordinators::Ledger;
use crate::env::{MOST_NODES, node_at, place_of};
use crate::plan::{Plan, Regime};
use crate::records::{Entry, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// Every committed record is at its offset on every replica that could be elected.
    Durability,
    /// Logs agree below their high watermarks, and wholly once the cluster is at rest.
    Agreement,
    /// No offset shows consumers two values, and the latest offset never goes back.
    StableReads,
    /// An idempotent producer's records keep their order and appear once.
    Order,
    /// When the faults stop, every partition takes writes and every replica catches up.
    Liveness,
    /// A log works as long as its disk does, whatever crash came before.
    Storage,
    /// `read_committed` shows all of a transaction once, or none, and all if its commit was acknowledged.
    Atomicity,
    /// When the faults stop, every transaction ends.
    NoHanging,
    /// An acknowledged offset stays.
    Offsets,
    /// No two members of a group work on one partition.
    Ownership,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

impl Violation {
    pub fn of_storage(error: impl ToString) -> Self {
        Self {
            invariant: Invariant::Storage,
            detail: error.to_string(),
        }
    }

    pub fn unless_of_storage(self) -> Checked {
        match self.invariant {
            Invariant::Storage => Ok(()),
            _ => Err(self),
        }
    }
}

pub type Checked = Result<(), Violation>;

macro_rules! ensure {
    ($holds:expr, $invariant:ident, $($detail:tt)*) => {
        if !$holds {
            return Err($crate::oracle::Violation {
                invariant: $crate::oracle::Invariant::$invariant,
                detail: format!($($detail)*),
            });
        }
    };
}
pub(crate) use ensure;

/// What has been read back from an open log.
#[derive(Default)]
pub struct Mirror {
    /// By offset. `None` below the log start.
    entries: Vec<Option<Entry>>,
    /// The log is known to have the committed records below this.
    agreed: usize,
}

impl Mirror {
    pub fn starting_at(start: Offset) -> Self {
        Self {
            entries: vec![None; start.0 as usize],
            agreed: 0,
        }
    }

    pub fn end(&self) -> Offset {
        Offset(self.entries.len() as i64)
    }

    pub fn push(&mut self, entry: Entry) {
        self.entries.push(Some(entry));
    }

    /// The first offset at which this log ends or departs from `committed`.
    fn agreement_with(&mut self, committed: &[Entry]) -> usize {
        let pairs = self.entries.iter().zip(committed).skip(self.agreed);
        let agreeing = pairs.take_while(|(own, entry)| own.is_none_or(|own| own == **entry));
        self.agreed += agreeing.count();
        self.agreed
    }

    fn describe(&self, offset: usize) -> String {
        let entry = self.entries.get(offset).copied().flatten();
        entry.map_or("nothing".into(), |entry| entry.to_string())
    }
}

/// The history of one partition.
#[derive(Default)]
pub struct History {
    index: usize,
    /// Whether the faults are more than replication promises to survive.
    may_lose: bool,
    /// The newest that the quorum has committed.
    pub state: Option<PartitionState>,
    logs: [Option<Mirror>; MOST_NODES],
    committed: Vec<Entry>,
    next_numbers: BTreeMap<u32, u32>,
    consumed: BTreeMap<Offset, Value>,
    /// Records below this were deleted on request.
    pub deleted_below: Offset,
}

pub struct Oracle {
    pub partitions: Vec<History>,
    pub ledger: Ledger,
}

impl Oracle {
    pub fn new(plan: &Plan) -> Self {
        let history = |index| History {
            index,
            may_lose: plan.regime == Regime::Reckless,
            ..History::default()
        };
        Self {
            partitions: (0..plan.partitions).map(history).collect(),
            ledger: Ledger::default(),
        }
    }
}

impl History {
    /// `None` while the log is not open.
    pub fn log(&mut self, node: NodeId) -> &mut Option<Mirror> {
        &mut self.logs[place_of(node)]
    }

    /// A replica that is down is checked when it has opened its log again. It has registered by
    /// then, which is the controller's chance to strike it off.
    pub fn check_electable(&mut self) -> Checked {
        let Some(state) = self.state.as_ref().filter(|_| !self.may_lose) else {
            return Ok(());
        };
        for &node in state.isr.iter().chain(&state.elr).chain(&state.leader) {
            let Some(log) = &mut self.logs[place_of(node)] else {
                continue;
            };
            let offset = log.agreement_with(&self.committed);
            ensure!(
                offset == self.committed.len(),
                Durability,
                "n{node} can lead t-{} and has {} at offset {offset}, where {} was committed",
                self.index,
                log.describe(offset),
                self.committed[offset]
            );
        }
        Ok(())
    }

    /// `node` holds that the records from `start` up to `high_watermark` are committed.
    pub fn check_committed(
        &mut self,
        node: NodeId,
        start: Offset,
        high_watermark: Offset,
    ) -> Checked {
        let (index, below) = (self.index, high_watermark.0 as usize);
        ensure!(
            start <= self.deleted_below,
            Durability,
            "t-{index} starts at {start} on n{node}, and nobody deleted that much"
        );
        let log = self.logs[place_of(node)].as_mut().unwrap();
        ensure!(
            high_watermark <= log.end(),
            Agreement,
            "the high watermark of t-{index} on n{node}, {below}, is past its log"
        );
        if self.may_lose {
            return Ok(());
        }
        for offset in self.committed.len()..below {
            let entry = log.entries[offset].expect("only committed records are deleted");
            let next = self.next_numbers.entry(entry.value.producer).or_default();
            ensure!(
                !entry.is_idempotent || entry.value.number == *next,
                Order,
                "n{node} commits {entry} at offset {offset} of t-{index}, and {next} is due"
            );
            *next += 1;
            self.committed.push(entry);
        }
        let offset = log.agreement_with(&self.committed);
        ensure!(
            offset >= below,
            Agreement,
            "n{node} has {} at offset {offset} of t-{index}, below its high watermark, and {} was committed",
            log.describe(offset),
            self.committed[offset]
        );
        Ok(())
    }

    pub fn check_acknowledged(&self, offset: Offset, value: Value) -> Checked {
        let found = self.committed.get(offset.0 as usize).map(|it| it.value);
        ensure!(
            self.may_lose || found == Some(value),
            Durability,
            "{value:?} was acknowledged at offset {offset} of t-{}, where {found:?} is committed",
            self.index
        );
        Ok(())
    }

    pub fn check_consumed(&mut self, offset: Offset, value: Value) -> Checked {
        let first = *self.consumed.entry(offset).or_insert(value);
        ensure!(
            self.may_lose || first == value,
            StableReads,
            "offset {offset} of t-{} has shown {first:?} and {value:?}",
            self.index
        );
        Ok(())
    }

    /// The leader of `epoch` would answer `latest` to ListOffsets. A deposed one may be behind.
    pub fn check_latest_offset(&self, epoch: LeaderEpoch, latest: Offset) -> Checked {
        let is_current = (self.state.as_ref()).is_some_and(|state| state.leader_epoch == epoch);
        ensure!(
            !is_current || latest.0 as usize >= self.committed.len(),
            StableReads,
            "the latest offset of t-{} went back from {} to {latest}",
            self.index,
            self.committed.len()
        );
        Ok(())
    }

    /// What must hold at rest, however much was lost.
    pub fn check_at_rest(&self) -> Checked {
        let index = self.index;
        let logs = || {
            (0..)
                .zip(&self.logs)
                .filter_map(|(at, log)| Some((node_at(at), log.as_ref()?)))
        };
        for (node, log) in logs() {
            let mut last_numbers = BTreeMap::new();
            for entry in log.entries.iter().flatten().filter(|it| it.is_idempotent) {
                let last = last_numbers.insert(entry.value.producer, entry.value.number);
                ensure!(
                    last < Some(entry.value.number),
                    Order,
                    "t-{index} on n{node} has {entry} after {last:?}"
                );
            }
            for (other_node, other) in logs().filter(|other| other.0 > node) {
                let mut pairs = log.entries.iter().zip(&other.entries);
                let differing = pairs.position(|(a, b)| a.is_some() && b.is_some() && a != b);
                ensure!(
                    differing.is_none(),
                    Agreement,
                    "t-{index} differs between n{node} and n{other_node} at offset {differing:?}"
                );
            }
        }
        Ok(())
    }
}
