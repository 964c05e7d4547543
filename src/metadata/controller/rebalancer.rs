//! `auto.replica.rebalance.enable`: decides when to plan, and starts the plan's moves a few at a time.
//!
//! All of this is soft state. A new controller lets the moves in progress end, and plans afresh.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use tracing::{info, warn};

use super::draft::Draft;
use super::survey::{Move, Proposal, Survey};
use crate::metadata::ClusterImage;
use crate::metadata::balance::LoadReport;
use crate::protocol::NodeId;

/// The copies that one broker sends and receives at a time.
const MAX_COPIES_PER_BROKER: usize = 16;
/// How many waiting moves one tick looks at.
const MOVES_PER_TICK: usize = 256;
/// These three count `auto.replica.rebalance.interval.ms`. Balancing waits after a broker has come or
/// gone, and longer after moves, until traffic has been measured under the new leaders.
const QUIET_AFTER_BROKER_CHANGE: i64 = 2;
const QUIET_AFTER_MOVES: i64 = 5;
const REPORT_LIFETIME: i64 = 3;
/// So that a short interval does not take a busy broker for a silent one.
const SHORTEST_REPORT_LIFETIME_MS: i64 = 10_000;

#[derive(Debug, Default)]
pub(super) struct Rebalancer {
    /// Each with the time of its arrival.
    reports: BTreeMap<NodeId, (i64, Arc<LoadReport>)>,
    /// The brokers that are active and not drained.
    available: BTreeSet<NodeId>,
    /// For the brokers that have replicas, and are neither active nor drained.
    down_since_ms: BTreeMap<NodeId, i64>,
    waiting: VecDeque<Move>,
    copying: Vec<Move>,
    surveyed_ms: i64,
    /// Whether a survey has yet to be accepted.
    is_planning: bool,
    /// Until then, only urgent moves are planned.
    quiet_until_ms: i64,
    /// What was last logged as being beyond repair.
    problems: Vec<String>,
}

impl Rebalancer {
    pub fn note_report(&mut self, node: NodeId, report: &LoadReport, now_ms: i64) {
        self.reports.insert(node, (now_ms, report.clone().into()));
    }

    pub fn tick(&mut self, draft: &mut Draft, now_ms: i64) {
        let image = &draft.image;
        if !image.rebalances_by_itself() {
            // They have lost their throttle. One whose partition needs it by now goes on.
            for each in std::mem::take(self).copying {
                if each.is_in_progress(&draft.image) {
                    _ = draft.cancel_reassignment(each.partition);
                }
            }
            return;
        }
        self.watch_brokers(image, now_ms);
        if !self.copying.is_empty() || !self.waiting.is_empty() {
            self.stay_quiet(image, QUIET_AFTER_MOVES, now_ms);
        }
        self.copying.retain(|it| it.is_in_progress(image));
        self.start_moves(draft);
    }

    fn stay_quiet(&mut self, image: &ClusterImage, intervals: i64, now_ms: i64) {
        let until_ms = now_ms + intervals * image.local().auto_rebalance_interval_ms;
        self.quiet_until_ms = self.quiet_until_ms.max(until_ms);
    }

    fn watch_brokers(&mut self, image: &ClusterImage, now_ms: i64) {
        let is_down = |node: &NodeId| !image.is_active(*node) && !image.is_drained(*node);
        let since_ms = |node| (node, *self.down_since_ms.get(&node).unwrap_or(&now_ms));
        self.down_since_ms = (image.load().brokers().filter(is_down).map(since_ms)).collect();
        let active = image.brokers().filter(|it| it.is_active()).map(|it| it.id);
        let available = active.filter(|node| !image.is_drained(*node)).collect();
        if self.available != available {
            self.available = available;
            self.waiting.clear();
            self.stay_quiet(image, QUIET_AFTER_BROKER_CHANGE, now_ms);
        }
    }

    pub fn survey(&mut self, image: &ClusterImage, now_ms: i64) -> Option<Survey> {
        let (config, interval_ms) = (image.local(), image.local().auto_rebalance_interval_ms);
        if self.available.is_empty() || self.is_planning || now_ms < self.surveyed_ms + interval_ms
        {
            return None;
        }
        (self.surveyed_ms, self.is_planning) = (now_ms, true);
        let lifetime_ms = SHORTEST_REPORT_LIFETIME_MS.max(REPORT_LIFETIME * interval_ms);
        (self.reports).retain(|_, (at_ms, _)| now_ms - *at_ms <= lifetime_ms);
        let reports = self.reports.iter();
        let is_dead = |since_ms: i64| now_ms - since_ms >= config.auto_rebalance_dead_broker_ms;
        let dead = self.down_since_ms.iter().filter(|(_, it)| is_dead(**it));
        Some(Survey {
            image: image.clone(),
            reports: reports.map(|(node, it)| (*node, it.1.clone())).collect(),
            available: self.available.clone(),
            dead: dead.map(|(node, _)| *node).collect(),
            is_quiet: now_ms < self.quiet_until_ms,
        })
    }

    pub fn accept(&mut self, proposal: Proposal) {
        if !std::mem::take(&mut self.is_planning) || proposal.available != self.available {
            return;
        }
        for problem in (proposal.problems.iter()).filter(|it| !self.problems.contains(it)) {
            warn!("automatic rebalancing: {problem}");
        }
        self.problems = proposal.problems;
        let fills = |each: &Move, node| each.to.contains(node) && !each.from.contains(node);
        (self.waiting).retain(|each| !proposal.full.iter().any(|node| fills(each, node)));
        if !proposal.moves.is_empty() {
            let count = proposal.moves.len();
            info!("automatic rebalancing: planned changes to {count} partition(s)");
            self.waiting = proposal.moves.into();
        }
    }

    /// Those of a broker's copies that run together get at most half its throttle in new writes, so
    /// that they catch up.
    fn start_moves(&mut self, draft: &mut Draft) {
        let max_write_rate = draft.image.local().auto_rebalance_rate as u64 / 2;
        let mut busy = BTreeMap::<NodeId, (usize, u64)>::new();
        let occupy = |busy: &mut BTreeMap<_, (usize, u64)>, each: &Move| {
            // One that can never catch up must not keep all others waiting.
            let rate = Some(each.write_rate).filter(|rate| *rate <= max_write_rate);
            for node in &each.copiers {
                let (copies, write_rate) = busy.entry(*node).or_default();
                (*copies, *write_rate) =
                    (*copies + 1, write_rate.saturating_add(rate.unwrap_or(0)));
            }
        };
        // A copy to a broker that is down makes no progress, and must not hold up its own repair.
        let is_running =
            |each: &&Move| each.copiers.iter().all(|node| draft.image.is_active(*node));
        (self.copying.iter().filter(is_running)).for_each(|each| occupy(&mut busy, each));
        let next = Vec::from_iter(self.waiting.drain(..MOVES_PER_TICK.min(self.waiting.len())));
        let mut postponed = Vec::new();
        for each in next {
            let is_busy = |node| {
                busy.get(node).is_some_and(|&(copies, write_rate)| {
                    copies >= MAX_COPIES_PER_BROKER
                        || write_rate.saturating_add(each.write_rate) > max_write_rate
                })
            };
            if each.copiers.iter().any(is_busy) {
                postponed.push(each);
            } else if start(draft, &each) && !each.copiers.is_empty() {
                occupy(&mut busy, &each);
                self.copying.push(each);
            }
        }
        if postponed.len() == MOVES_PER_TICK {
            // Those behind them may be for other brokers.
            return self.waiting.extend(postponed);
        }
        (postponed.into_iter().rev()).for_each(|each| self.waiting.push_front(each));
    }
}

/// Does nothing if the partition has been reassigned or has lost its leader since the plan.
fn start(draft: &mut Draft, each: &Move) -> bool {
    let Some((topic, state)) = draft.image.partition(each.partition) else {
        return false;
    };
    let (name, index) = (topic.name.clone(), each.partition.index);
    let is_started = state.leader.is_some()
        && state.target_replicas() == each.from
        && draft.reassign(each.partition, &each.to, false).is_ok();
    if is_started {
        let [from, to] = [&each.from, &each.to].map(|it| Vec::from_iter(it.iter().map(|id| id.0)));
        info!("automatic rebalancing: reassigning {name}-{index} from {from:?} to {to:?}");
    }
    is_started
}
