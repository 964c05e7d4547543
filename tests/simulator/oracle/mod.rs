//! The invariants, checked by one who sees every log and the newest metadata at once.
//!
//! A record counts as committed as soon as any replica's high watermark has passed it. That is no
//! later than its acknowledgement or its first reader, so a fault shows where it happens.

mod history;
mod observer;

use hayase::protocol::{ErrorCode, NodeId};

pub use self::history::History;
pub use self::observer::Observer;
use crate::coordinators::{Deliveries, Ledger};
use crate::plan::Plan;
use crate::sim::{MOST_NODES, place_of};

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
    /// A batch is acknowledged as a duplicate only if the log has its records.
    Idempotence,
    /// A record is removed only on request, by the leader's retention, or by compaction's rules.
    Retention,
    /// No deleted key comes back.
    Compaction,
    /// When the faults stop, every partition takes writes and every replica is whole and catches up.
    Liveness,
    /// A log works as long as its disk does, whatever crash came before, and is not taken for damaged.
    Storage,
    /// `read_committed` shows all of a transaction once, or none, and all if its commit was acknowledged.
    Atomicity,
    /// When the faults stop, every transaction ends.
    NoHanging,
    /// An acknowledged offset stays.
    Offsets,
    /// No two members of a group work on one partition, or hold one record under one leader.
    Ownership,
    /// A share group gets no record after its acknowledgement was answered, or beyond its limit.
    Queue,
    /// Where nothing else goes wrong, no request fails while its replica moves between shards.
    Availability,
    /// The catalogue lists only what the store has and was committed, and readers get exactly that.
    Tiering,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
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

pub struct Oracle {
    pub partitions: Vec<History>,
    pub ledger: Ledger,
    pub deliveries: [Deliveries; 2],
    /// The nodes whose files a fault has ever changed.
    pub was_damaged: [bool; MOST_NODES],
    /// The nodes that a replica has been moved away from. If it comes back, its old checkpoints may
    /// have outlived its folder.
    pub was_unassigned: [bool; MOST_NODES],
    /// A node that has found damage although its files were left alone.
    false_alarm: Option<NodeId>,
    pub failed_by_move: Option<(NodeId, ErrorCode)>,
    /// Found by a task, which has no caller to return it to.
    pub violation: Option<Violation>,
}

impl Oracle {
    pub fn new(plan: &Plan) -> Self {
        Self {
            partitions: (0..plan.partitions)
                .map(|it| History::new(plan, it))
                .collect(),
            ledger: Ledger::default(),
            deliveries: Default::default(),
            was_damaged: Default::default(),
            was_unassigned: Default::default(),
            false_alarm: None,
            failed_by_move: None,
            violation: None,
        }
    }

    pub fn note_damage_found(&mut self, node: NodeId) {
        if !self.was_damaged[place_of(node)] && !self.was_unassigned[place_of(node)] {
            self.false_alarm = Some(node);
        }
    }

    pub fn check_availability(&self) -> Checked {
        let failed = self.failed_by_move;
        ensure!(failed.is_none(), Availability, "a move causes {failed:?}");
        Ok(())
    }

    pub fn check_false_alarms(&self) -> Checked {
        let node = self.false_alarm;
        ensure!(
            node.is_none(),
            Storage,
            "{node:?} finds damage that no fault has done"
        );
        Ok(())
    }
}
