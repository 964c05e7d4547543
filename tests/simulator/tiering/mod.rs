//! The runs in which the topic `t` is tiered: their settings, and when they are over.

mod catalogue;
mod store;

use std::ops::Range;

use fastrand::Rng;
use hayase::config::BrokerConfig;
use hayase::partition::TieringLimits;
use hayase::protocol::Offset;
use hayase::safety_rule::SafetyRule;

pub use self::catalogue::check_catalogue;
pub use self::store::{Objects, StoreFault, StoreState, Write};
use crate::coordinators::DATA;
use crate::faults::Fault;
use crate::node::Crash;
use crate::oracle::Checked;
use crate::plan::{Cleanup, Load, Plan, Regime, pick};
use crate::records::Value;
use crate::sim::{Event, Sim, place_of};
use crate::world::World;

/// Beyond the usual time for recovery. A chunk that its reader has left keeps its place in the cache
/// for seconds, and the leader lists the store only now and then.
pub const CATCH_UP_MS: i64 = 20_000;

#[derive(Clone, Debug)]
pub struct TieringPlan {
    pub segment_bytes: u32,
    local_retention_ms: i64,
    local_retention_bytes: i64,
    fetches_last_tiered_offset: bool,
    pub limits: TieringLimits,
    faults: Vec<StoreFault>,
}

pub enum TieringEvent {
    Fault,
    Write(Write),
    /// Time for each leader's log to be read from its start.
    Scan,
}

/// What a reader has got of a whole partition.
pub struct Scan {
    pub end: Offset,
    /// What `read_committed` shows of it.
    pub shown: Vec<Value>,
}

impl TieringPlan {
    pub fn configure(&self, config: &mut BrokerConfig) {
        config.remote_storage_system_enable = true;
        config.remote_task_interval_ms = 200;
        config.remote_list_offsets_timeout_ms = 1_000;
        config.follower_fetches_last_tiered_offset = self.fetches_last_tiered_offset;
    }

    pub fn topic_configs(&self) -> [(&'static str, String); 3] {
        let (ms, bytes) = (self.local_retention_ms, self.local_retention_bytes);
        [
            ("remote.storage.enable", "true".into()),
            ("local.retention.ms", ms.to_string()),
            ("local.retention.bytes", bytes.to_string()),
        ]
    }
}

impl Plan {
    pub fn add_tiering(&mut self, rng: &mut Rng, focus: Option<SafetyRule>) {
        let mut faults = StoreFault::ALL.to_vec();
        rng.shuffle(&mut faults);
        faults.truncate(rng.usize(2..=faults.len()));
        // It damages the same offsets everywhere, and so needs replicas that have them all.
        self.faults.retain(|it| *it != Fault::DamageAll);
        self.faults.push(Fault::Reassign);
        // Its metadata would outlive the record of its directories, which is on the same disk.
        if self.nodes == 1 && self.directories > 0 {
            self.faults.retain(|it| *it != Fault::Crash(Crash::Wipe));
        }
        if (self.load, self.cleanup) == (Load::Records, Cleanup::Compact) {
            self.cleanup = Cleanup::None;
        }
        if let Some(rule) = focus {
            (self.regime, self.cleanup) = (Regime::Synced, Cleanup::None);
            (self.nodes, self.replicas, self.min_isr) = (4, 3, 2);
            (self.max_producers, self.delayed) = (usize::MAX, 60);
            faults = match rule {
                SafetyRule::VerifiedUploads => vec![StoreFault::ChangesWrites],
                SafetyRule::SweepOnlyObsolete => vec![StoreFault::ChangesReads],
                _ => faults,
            };
            self.faults = match rule {
                SafetyRule::SweepOnlyObsolete => vec![Fault::DeposeController],
                _ => vec![Fault::Reassign, Fault::Split, Fault::Crash(Crash::Kill)],
            };
        }
        self.tiering = Some(TieringPlan {
            segment_bytes: pick(rng, &[400, 1_000]),
            local_retention_ms: pick(rng, &[200, 600, 1_500]),
            local_retention_bytes: pick(rng, &[-2, -2, 0, 600]),
            fetches_last_tiered_offset: rng.bool(),
            limits: TieringLimits {
                memory_bytes: pick(rng, &[500, 64 << 20]),
                cache_bytes: pick(rng, &[1, 3_000, 1 << 20]),
                max_chunks: pick(rng, &[4, 64, 64]),
                chunk_bytes: pick(rng, &[1, 250, 1 << 20]),
            },
            faults,
        });
        self.has_shard_moves |= focus.is_none() && rng.u8(..4) == 0;
    }

    pub fn tiered_partitions(&self) -> Range<usize> {
        match (&self.tiering, self.load) {
            (None, _) => 0..0,
            (Some(_), Load::Records) => 0..self.partitions,
            (Some(_), _) => 0..DATA.len(),
        }
    }
}

fn schedule(sim: &mut Sim, longest_ms: i64, event: TieringEvent) {
    let at_ms = sim.within(longest_ms);
    sim.schedule(at_ms, Event::Tiering(event));
}

pub fn begin(sim: &mut Sim) {
    if sim.plan.tiering.is_some() {
        schedule(sim, 1_000, TieringEvent::Fault);
        schedule(sim, 1_000, TieringEvent::Scan);
    }
}

impl World {
    pub fn handle_tiering(&mut self, sim: &mut Sim, event: TieringEvent) -> Checked {
        match event {
            TieringEvent::Fault if sim.faults_are_over => {}
            TieringEvent::Fault => {
                schedule(sim, 2_500, TieringEvent::Fault);
                let fault = pick(&mut sim.rng, &sim.plan.tiering.as_ref().unwrap().faults);
                fault.inflict(sim);
            }
            TieringEvent::Write(write) => write.apply(sim)?,
            TieringEvent::Scan => {
                schedule(sim, 1_500, TieringEvent::Scan);
                for partition in sim.plan.tiered_partitions() {
                    for node in &self.nodes {
                        let Some(process) = node.process.as_ref() else {
                            continue;
                        };
                        if let Some(log) = node.replica(partition).and_then(|it| it.log().ok()) {
                            if !sim.store.has_scanned(partition, log.log_end()) {
                                process.start_scan(partition);
                            }
                            sim.oracle.partitions[partition].check_producers(node.id, &log)?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// What still shows that tiering has not caught up. Every partition must have a leader.
    pub fn find_unfinished_tiering(&self, sim: &Sim) -> Option<String> {
        sim.plan.tiered_partitions().find_map(|partition| {
            let history = &sim.oracle.partitions[partition];
            let leader = history.state.as_ref()?.leader;
            let leader = leader.filter(|_| !history.is_beyond_repair)?;
            let log = self.nodes[place_of(leader)]
                .replica(partition)?
                .log()
                .ok()?;
            let problem = if log.closed_bytes_above(history.remote.end) > 0 {
                "has segments that are not uploaded".into()
            } else if !sim.store.has_scanned(partition, log.log_end()) {
                "cannot be read from its start to its end".into()
            } else {
                catalogue::find_untidy(sim, partition)?
            };
            Some(format!("t-{partition} {problem}"))
        })
    }
}

/// Shows the ledger what the last scans have read.
pub fn check_at_rest(sim: &mut Sim) -> Checked {
    let partitions = sim.plan.tiered_partitions();
    // Twice, since what one partition shows of a transaction binds the others.
    for partition in partitions.clone().chain(partitions) {
        if sim.plan.load == Load::Coordinators {
            let scan = sim.store.scans[partition].as_ref().unwrap();
            (sim.oracle.ledger).check_records(partition, &scan.shown, true)?;
        }
    }
    Ok(())
}
