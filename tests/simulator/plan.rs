//! The shape of one run, drawn from its seed. Each run leaves some kinds of fault out, so that the
//! others get to go deep.

use fastrand::Rng;

use crate::coordinators;
use crate::faults::Fault;

/// A safety rule that a run goes without, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    TruncationByEpoch,
    MaximalIsr,
    CleanShutdown,
    /// Of the first protocol's batches.
    Verification,
    /// By a higher coordinator epoch, of markers that may still be on their way.
    MarkerFencing,
    /// By the coordinators, before they answer.
    WaitingForReplicas,
    /// A new coordinator's knowledge of the group's members.
    StoredMembership,
}

/// What the cluster is put to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Records,
    /// Transactions and a group.
    Coordinators,
}

/// How much the faults may destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regime {
    /// No fsync. At most min ISR - 1 nodes at a time have lost their page cache or their disk.
    Cached,
    /// `flush.messages=1`. Any number lose power, and at most min ISR - 1 their disk.
    Synced,
    /// No fsync and no limit. Records may be lost, but order must hold and the cluster must return.
    Reckless,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub load: Load,
    pub regime: Regime,
    pub nodes: usize,
    pub partitions: usize,
    pub replicas: usize,
    pub min_isr: usize,
    pub segment_bytes: u32,
    pub fetch_bytes: usize,
    pub lag_max_ms: i64,
    /// The chances, in 1000, of what befalls a message.
    pub lost: u32,
    pub delayed: u32,
    pub duplicated: u32,
    pub longest_fault_gap_ms: i64,
    pub faults: Vec<Fault>,
    pub omission: Option<Omission>,
}

impl Plan {
    pub fn draw(rng: &mut Rng, load: Load, omission: Option<Omission>) -> Self {
        use Regime::{Cached, Reckless, Synced};
        let nodes = pick(rng, &[3, 3, 4, 4, 5]);
        let (replicas, min_isr) = match rng.u8(..12) {
            0 => (1, 1),
            1 => (2, rng.usize(1..=2)),
            2 => (3, pick(rng, &[1, 3])),
            3 => (nodes, rng.usize(2..=3)),
            _ => (3, 2),
        };
        let mut faults = Fault::ALL.to_vec();
        rng.shuffle(&mut faults);
        faults.truncate(rng.usize(4..=faults.len()));
        let mut plan = Self {
            load,
            regime: pick(rng, &[Cached, Cached, Cached, Synced, Synced, Reckless]),
            nodes,
            partitions: pick(rng, &[1, 1, 1, 2]),
            replicas,
            min_isr,
            segment_bytes: pick(rng, &[1_000, 3_000, 1 << 20, 1 << 20]),
            fetch_bytes: pick(rng, &[1, 300, 1 << 20, 1 << 20]),
            lag_max_ms: pick(rng, &[400, 800, 2_000]),
            lost: pick(rng, &[0, 5, 40]),
            delayed: pick(rng, &[0, 10, 60]),
            duplicated: pick(rng, &[0, 10, 60]),
            longest_fault_gap_ms: pick(rng, &[500, 1_200, 2_000]),
            faults,
            omission,
        };
        if load == Load::Coordinators {
            plan.partitions = coordinators::PARTITIONS;
            plan.faults.retain(|fault| *fault != Fault::DeleteRecords);
            // A change to a whole group is one batch, which must fit a segment.
            plan.segment_bytes = plan.segment_bytes.max(6_000);
            // Coordinators promise nothing once their logs have lost what was committed.
            if plan.regime == Reckless {
                plan.regime = Cached;
            }
        }
        plan
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
