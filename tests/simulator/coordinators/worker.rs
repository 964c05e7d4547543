//! Members of a share group, and the record of what they were given.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Weak;

use hayase::coordinator::share::{
    Acknowledgement, AcquireLimits, Acquired, Holder, ShareKey, StateCall,
};
use hayase::partition::LeaderCall;
use hayase::protocol::{NodeId, Offset};

use super::channel::Channel;
use super::{Answer, Call, DATA, GROUP, Outcome, SHARE_STATE};
use crate::node::Node;
use crate::oracle::{Checked, Invariant, Violation};
use crate::plan::pick;
use crate::progress::Step;
use crate::quorum::partition_id;
use crate::sim::Sim;

pub const LOCK_MS: i64 = 700;
pub const DELIVERY_LIMIT: i16 = 4;
const TIMEOUT_MS: i64 = 600;
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;

pub fn share_key(partition: usize) -> ShareKey {
    ShareKey {
        group: GROUP.as_str().into(),
        partition: partition_id(partition),
    }
}

pub struct Worker {
    channel: Channel,
    holder: Holder,
    partition: usize,
    initialized: [bool; DATA.len()],
    held: Vec<Range<Offset>>,
}

impl Worker {
    pub fn new(sim: &mut Sim, place: usize) -> Self {
        Self {
            channel: Channel::new(sim, place),
            holder: Self::new_holder(sim),
            partition: 0,
            initialized: Default::default(),
            held: Vec::new(),
        }
    }

    fn new_holder(sim: &mut Sim) -> Holder {
        let connection = sim.new_id();
        let member = format!("w{connection}").into();
        Holder { member, connection }
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, nodes: &[Node], set_for_ms: i64) {
        if self.channel.fire(set_for_ms).is_none() {
            return;
        }
        let held = std::mem::take(&mut self.held);
        let call = if !held.is_empty() && sim.chance(100) {
            // It is killed, and its broker may or may not notice.
            sim.progress.note(Step::WorkerKilled);
            let holder = std::mem::replace(&mut self.holder, Self::new_holder(sim));
            if sim.rng.bool() {
                return self.channel.wait(sim, 50);
            }
            (self.partition, Call::Release(holder))
        } else if !held.is_empty() {
            let mut acknowledge = |offsets: Range<Offset>| {
                let mut kind = |_| pick(&mut sim.rng, &[ACCEPT, ACCEPT, ACCEPT, RELEASE, REJECT]);
                Acknowledgement {
                    first: offsets.start,
                    last: offsets.end + -1,
                    types: (offsets.start.0..offsets.end.0).map(&mut kind).collect(),
                }
            };
            let all = held.into_iter().map(&mut acknowledge).collect();
            (self.partition, Call::Acknowledge(self.holder.clone(), all))
        } else {
            self.partition = pick(&mut sim.rng, &DATA);
            self.next_call(sim)
        };
        self.channel.call(sim, nodes, call, TIMEOUT_MS, false);
    }

    fn next_call(&self, sim: &mut Sim) -> (usize, Call) {
        if !self.initialized[self.partition] {
            let (state_epoch, start) = (1, Offset(0));
            let call = StateCall::Initialize { state_epoch, start };
            return (
                SHARE_STATE,
                Call::Leader(LeaderCall::State(share_key(self.partition), call)),
            );
        }
        let limits = AcquireLimits {
            max_records: sim.rng.i64(1..12),
            batch_size: 5,
            is_exact: sim.rng.bool(),
        };
        (self.partition, Call::Acquire(self.holder.clone(), limits))
    }

    pub fn handle_answer(&mut self, sim: &mut Sim, id: u64, outcome: Outcome) {
        if !self.channel.accept(id) {
            return;
        }
        match outcome {
            Ok(Answer::State(_)) => self.initialized[self.partition] = true,
            Ok(Answer::Acquired(held)) => self.held = held,
            _ => {}
        }
        let longest_ms = if sim.chance(30) { 2 * LOCK_MS } else { 60 };
        self.channel.wait(sim, longest_ms);
    }
}

/// What the brokers have done with one partition's records, noted at the moment that they did it.
#[derive(Default)]
pub struct Deliveries {
    /// A member has accepted or rejected them, or they have had their last delivery.
    finished: BTreeSet<Offset>,
    /// Those whose acceptance or rejection has been answered, and when.
    answered: BTreeMap<Offset, i64>,
    /// For each broker, the share partition that it last delivered from, and its locks with their ends.
    locks: BTreeMap<NodeId, (Weak<dyn Any>, Locks)>,
    violation: Option<Violation>,
}

type Locks = BTreeMap<Offset, (Holder, i64)>;

fn each(all: &[Acknowledgement]) -> impl Iterator<Item = (Offset, i8)> {
    (all.iter()).flat_map(|it| (it.first.0..).map(Offset).zip(it.types.iter().copied()))
}

impl Deliveries {
    pub fn note_acquired(
        &mut self,
        node: NodeId,
        host: Weak<dyn Any>,
        holder: &Holder,
        acquired: &Acquired,
        (asked_ms, now_ms): (i64, i64),
    ) {
        use Invariant::{Ownership, Queue};
        let (known, locks) = self
            .locks
            .entry(node)
            .or_insert_with(|| (host.clone(), Locks::new()));
        if !std::mem::replace(known, host.clone()).ptr_eq(&host) {
            locks.clear();
        }
        for offset in (acquired.offsets.start.0..acquired.offsets.end.0).map(Offset) {
            let other = locks.insert(offset, (holder.clone(), now_ms + LOCK_MS));
            let problem = match other.filter(|(_, until_ms)| now_ms < *until_ms) {
                Some((other, _)) => Some((Ownership, format!("which {} holds", other.member))),
                None if self.answered.get(&offset).is_some_and(|&ms| ms <= asked_ms) => {
                    Some((Queue, "after its acknowledgement".into()))
                }
                None => (acquired.deliveries > DELIVERY_LIMIT).then(|| (Queue, "too often".into())),
            };
            if let Some((invariant, problem)) = problem {
                let detail = format!("n{node} delivers offset {offset} {problem}");
                self.violation = Some(Violation { invariant, detail });
            }
            self.finished
                .extend((acquired.deliveries == DELIVERY_LIMIT).then_some(offset));
        }
    }

    /// The broker may yet refuse them.
    pub fn note_received(&mut self, node: NodeId, holder: &Holder, all: &[Acknowledgement]) {
        let Some((_, locks)) = self.locks.get_mut(&node) else {
            return;
        };
        for (offset, kind) in each(all) {
            if locks.get(&offset).is_some_and(|it| it.0 == *holder) {
                locks.remove(&offset);
                self.finished.extend((kind != RELEASE).then_some(offset));
            }
        }
    }

    pub fn note_answered(&mut self, all: &[Acknowledgement], now_ms: i64) {
        for (offset, _) in each(all).filter(|it| it.1 != RELEASE) {
            self.answered.entry(offset).or_insert(now_ms);
        }
    }

    pub fn note_released(&mut self, node: NodeId, holder: &Holder) {
        (self.locks.get_mut(&node).into_iter())
            .for_each(|it| it.1.retain(|_, lock| lock.0 != *holder));
    }

    pub fn check(&self) -> Checked {
        self.violation.clone().map_or(Ok(()), Err)
    }

    pub fn first_unfinished(&self, end: Offset) -> Option<Offset> {
        (0..end.0)
            .map(Offset)
            .find(|it| !self.finished.contains(it))
    }
}
