//! The shape of one run, drawn from its seed. Each run leaves some kinds of fault out, so that the
//! others get to go deep.

use fastrand::Rng;
use hayase::safety_rule::SafetyRule;

use crate::coordinators::{self, TRANSACTIONS};
use crate::directories::DirectoryFault;
use crate::faults::Fault;
use crate::node::Crash;
use crate::tiering::TieringPlan;

/// `broker.session.timeout.ms`.
pub const SESSION_TIMEOUT_MS: i64 = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Records,
    /// Transactions and a group.
    Coordinators,
    /// Producers and a share group.
    Queue,
}

/// What a seed's plan is drawn for.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub load: Load,
    /// The rule whose fault the run should provoke.
    pub focus: Option<SafetyRule>,
    /// Whether the machines have several disks for partitions.
    pub has_directories: bool,
    /// Whether replicas keep moving between their nodes' managers.
    pub has_shard_moves: bool,
    /// Whether the controller rebalances by itself, and brokers are drained.
    pub is_rebalancing: bool,
    pub is_tiered: bool,
}

impl Scenario {
    pub fn of(load: Load) -> Self {
        Self {
            load,
            focus: None,
            has_directories: false,
            has_shard_moves: false,
            is_rebalancing: false,
            is_tiered: false,
        }
    }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleanup {
    /// The default retention of seven days, which only a wrong clock can reach.
    None,
    RetentionMs(i64),
    RetentionBytes(usize),
    Compact,
}

impl Cleanup {
    pub fn is_retention(self) -> bool {
        matches!(self, Self::RetentionMs(_) | Self::RetentionBytes(_))
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub load: Load,
    pub regime: Regime,
    pub nodes: usize,
    /// 0 if everything is in one directory.
    pub directories: usize,
    pub has_shard_moves: bool,
    /// Whether those moves are all that happens to the cluster.
    pub is_calm: bool,
    pub is_rebalancing: bool,
    pub partitions: usize,
    pub replicas: usize,
    pub min_isr: usize,
    pub cleanup: Cleanup,
    pub segment_bytes: u32,
    pub fetch_bytes: i32,
    pub lag_max_ms: i64,
    pub max_producers: usize,
    pub scrub_interval_ms: u64,
    pub shuffles_tasks: bool,
    /// Chances in 1000: for a message, for an fsync, and for an idle producer.
    pub lost: u32,
    pub delayed: u32,
    pub duplicated: u32,
    pub slow_syncs: u32,
    pub producer_restarts: u32,
    /// The chance that a share coordinator's answer takes longer than a lease lasts.
    pub late_leases: u32,
    pub longest_fault_gap_ms: i64,
    pub faults: Vec<Fault>,
    pub tiering: Option<TieringPlan>,
}

impl Plan {
    pub fn draw(
        rng: &mut Rng,
        Scenario {
            load,
            focus,
            has_directories,
            has_shard_moves,
            is_rebalancing,
            is_tiered,
        }: Scenario,
    ) -> Self {
        use Regime::{Cached, Reckless, Synced};
        let mut nodes = pick(rng, &[3, 3, 4, 4, 5]);
        let (replicas, min_isr) = match rng.u8(..14) {
            0 => (1, 1),
            1 if load == Load::Records => {
                nodes = 1;
                (1, 1)
            }
            2 | 3 => (2, rng.usize(1..=2)),
            4 => (3, pick(rng, &[1, 3])),
            5 => (nodes, rng.usize(2..=3)),
            _ => (3, 2),
        };
        let mut faults = Fault::ALL.to_vec();
        rng.shuffle(&mut faults);
        faults.truncate(rng.usize(4..=faults.len()));
        let cleanups = [
            Cleanup::RetentionMs(3_000),
            Cleanup::RetentionBytes(2_000),
            Cleanup::Compact,
        ];
        let mut plan = Self {
            load,
            regime: pick(rng, &[Cached, Cached, Synced, Synced, Synced, Reckless]),
            nodes,
            directories: 0,
            has_shard_moves,
            is_calm: false,
            is_rebalancing,
            partitions: pick(rng, &[1, 1, 1, 2]).max(if nodes == 1 { 2 } else { 1 }),
            replicas,
            min_isr,
            cleanup: if rng.bool() {
                pick(rng, &cleanups)
            } else {
                Cleanup::None
            },
            segment_bytes: pick(rng, &[1_000, 3_000, 1 << 20]),
            fetch_bytes: pick(rng, &[1, 300, 1 << 20, 1 << 20]),
            lag_max_ms: pick(rng, &[400, 800, 2_000]),
            max_producers: pick(rng, &[4, usize::MAX, usize::MAX, usize::MAX, usize::MAX]),
            scrub_interval_ms: pick(rng, &[1_500, 5_000]),
            shuffles_tasks: rng.bool(),
            lost: pick(rng, &[0, 5, 40]),
            delayed: pick(rng, &[0, 10, 60]),
            duplicated: pick(rng, &[0, 10, 60]),
            slow_syncs: pick(rng, &[0, 10, 50]),
            producer_restarts: pick(rng, &[0, 30, 300]),
            late_leases: 0,
            longest_fault_gap_ms: pick(rng, &[500, 1_200, 2_000]),
            faults,
            tiering: None,
        };
        if has_directories || is_tiered && load == Load::Records && rng.u8(..5) == 0 {
            plan.add_directories(rng);
        }
        if has_shard_moves && load == Load::Records && rng.u8(..8) == 0 {
            plan.calm_down();
        }
        if is_rebalancing {
            plan.add_rebalancing(rng);
        }
        if let Some(rule) = focus {
            plan.focus_on(rule);
        }
        if plan.cleanup != Cleanup::None {
            plan.segment_bytes = pick(rng, &[400, 1_000]);
        }
        if load == Load::Coordinators {
            plan.adapt_to_coordinators(rng);
        }
        if load == Load::Queue {
            plan.adapt_to_coordinators(rng);
            (plan.partitions, plan.cleanup) = (coordinators::SHARE_STATE + 1, Cleanup::None);
            plan.faults.retain(|it| !it.damages_files());
            plan.faults.push(Fault::Crash(Crash::Kill));
            plan.late_leases = pick(rng, &[0, 0, 1000]);
        }
        if is_tiered {
            plan.add_tiering(rng, focus);
        }
        plan
    }

    fn calm_down(&mut self) {
        // The preferred replica leads already, so this fault does nothing.
        (self.is_calm, self.faults) = (true, vec![Fault::ElectPreferred]);
        (self.lost, self.delayed, self.duplicated, self.slow_syncs) = (0, 0, 0, 0);
    }

    /// The faults that change files behind the broker's back know only one directory.
    fn add_directories(&mut self, rng: &mut Rng) {
        self.directories = rng.usize(2..=3);
        (self.faults).retain(|it| !it.damages_files() && *it != Fault::FailDisk);
        let mut added = DirectoryFault::ALL.map(Fault::Directory).to_vec();
        rng.shuffle(&mut added);
        added.truncate(rng.usize(2..=added.len()));
        self.faults.extend(added.repeat(3));
    }

    /// With a spare node, so that there is somewhere to move to.
    fn add_rebalancing(&mut self, rng: &mut Rng) {
        (self.nodes, self.partitions) = (rng.usize(4..=5), 2);
        self.replicas = self.replicas.min(3);
        // It counts on every replica to stay where it is.
        self.faults.retain(|it| *it != Fault::DamageAll);
        let added = [Fault::Drain, Fault::Reassign, Fault::Crash(Crash::Kill)];
        self.faults.extend(added.repeat(2));
    }

    /// Some rules matter in one plan of thousands. This makes their case a common one.
    fn focus_on(&mut self, rule: SafetyRule) {
        use Fault::*;
        const KILL: Fault = Fault::Crash(self::Crash::Kill);
        let (cleanup, faults): (_, &[_]) = match rule {
            SafetyRule::MaximalIsr => (Cleanup::None, &[CutLink, Split, Pause, DeposeController]),
            SafetyRule::EpochCheckOnOpen => (Cleanup::None, &[FlipBit]),
            SafetyRule::VerifiedCatchUp => (Cleanup::None, &[FlipBit, Reassign]),
            SafetyRule::ReportBeforeReplacing => (Cleanup::Compact, &[FlipBit]),
            SafetyRule::LeaderCheckBeforeReplacing => (Cleanup::None, &[DamageAll]),
            SafetyRule::NoRetentionByStaleLeader => (Cleanup::RetentionMs(3_000), &[Split]),
            SafetyRule::RefetchAboveHighWatermark => {
                (Cleanup::Compact, &[Split, Reassign, ElectPreferred])
            }
            SafetyRule::ShareLeaderFencing => {
                (Cleanup::None, &[LagMetadata, Reassign, ElectPreferred])
            }
            SafetyRule::MissedDeletes => (Cleanup::Compact, &[KILL, Split]),
            SafetyRule::FirstBatchElsewhere => {
                (Cleanup::None, &[CleanRestart, Reassign, LagMetadata])
            }
            SafetyRule::RecordedHomes | SafetyRule::PeerBeforeRebuilding => {
                const UNMOUNT: Fault = Directory(DirectoryFault::Unmount);
                (self.nodes, self.replicas, self.min_isr) = (3, 2, 1);
                (self.regime, self.faults) = (Regime::Synced, vec![UNMOUNT, UNMOUNT, KILL]);
                return;
            }
            SafetyRule::RequestsWaitForMove => return self.calm_down(),
            SafetyRule::RejectionsByPartition => {
                (self.nodes, self.partitions, self.replicas, self.min_isr) = (1, 2, 1, 1);
                return;
            }
            _ => return,
        };
        (self.regime, self.cleanup, self.faults) = (Regime::Synced, cleanup, faults.into());
        (self.nodes, self.partitions, self.replicas, self.min_isr) = (4, 1, 3, 2);
        match rule {
            SafetyRule::NoRetentionByStaleLeader => {
                (self.delayed, self.duplicated, self.slow_syncs) = (0, 0, 0)
            }
            SafetyRule::LeaderCheckBeforeReplacing => (self.replicas, self.min_isr) = (2, 1),
            SafetyRule::FirstBatchElsewhere => {
                (self.producer_restarts, self.longest_fault_gap_ms) = (600, 500)
            }
            SafetyRule::MaximalIsr | SafetyRule::ReportBeforeReplacing => {
                (self.lag_max_ms, self.delayed, self.longest_fault_gap_ms) = (400, 60, 500)
            }
            _ => {}
        }
    }

    fn adapt_to_coordinators(&mut self, rng: &mut Rng) {
        self.partitions = coordinators::PARTITIONS;
        self.faults.retain(|fault| *fault != Fault::DeleteRecords);
        self.cleanup = pick(rng, &[Cleanup::None, Cleanup::Compact]);
        self.max_producers = usize::MAX;
        // A change to a whole group is one batch, which must fit a segment.
        self.segment_bytes = self.segment_bytes.max(6_000);
        // Coordinators promise nothing once their logs have lost what was committed.
        if self.regime == Regime::Reckless {
            self.regime = Regime::Cached;
        }
    }

    /// With coordinators, only the internal topics are compacted.
    pub fn cleanup_of(&self, partition: usize) -> Cleanup {
        match self.load == Load::Coordinators && partition < TRANSACTIONS {
            true => Cleanup::None,
            false => self.cleanup,
        }
    }

    /// Whether retention or the limit on producer ids can make a log forget a producer.
    pub fn may_forget_producers_early(&self) -> bool {
        self.cleanup.is_retention() || self.max_producers < usize::MAX
    }

    /// The same, for any reason. A retry cannot be compared with a batch that has left the local log.
    pub fn may_forget_producers(&self) -> bool {
        self.may_forget_producers_early()
            || self.tiering.is_some()
            || self.regime == Regime::Reckless
            || self.faults.contains(&Fault::DeleteRecords)
    }

    /// Whether no message, fsync or process is ever held up for long.
    pub fn is_punctual(&self) -> bool {
        self.delayed + self.duplicated + self.slow_syncs == 0
            && !self.faults.contains(&Fault::Pause)
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
