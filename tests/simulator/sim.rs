//! What every part of a run shares: virtual time, the seeded generator, the event queue, the network,
//! the oracle and the trace.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use fastrand::Rng;
use hayase::protocol::NodeId;

use crate::message::{Message, Party};
use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::progress::Progress;
use crate::tiering::{StoreState, TieringEvent};

pub const MOST_NODES: usize = 5;
/// The true time at which a run starts, in milliseconds since 1970.
pub const START_MS: i64 = 1_800_000_000_000;
const LONGEST_DELAY_MS: i64 = 2_000;

/// Adds a line to the trace. The arguments cost nothing in a run that keeps none.
macro_rules! trace {
    ($sim:expr, $($line:tt)*) => {
        if let Some(trace) = &mut $sim.trace {
            trace.extend($crate::product_log::take());
            trace.push(format!("{:>6} {}", $sim.now_ms, format_args!($($line)*)));
        }
    };
}
pub(crate) use trace;

pub enum Event {
    Arrival {
        from: Party,
        to: Party,
        message: Message,
    },
    /// The timer that this client had set for this time.
    Alarm(Party, i64),
    QuorumAlarm(i64),
    Start(NodeId),
    Fault,
    /// A disk that was failing works again.
    DiskRecovers(NodeId),
    /// With its index in `log.dirs`.
    DirectoryRecovers(NodeId, usize),
    /// Time to look at transactions and offsets as their readers would.
    Audit,
    Undrain,
    /// Time to see whether the cluster has come back.
    Inspection,
    Tiering(TieringEvent),
}

pub struct Sim {
    pub plan: Plan,
    pub now_ms: i64,
    pub rng: Rng,
    /// The faults are over.
    pub faults_are_over: bool,
    /// The cluster has come back, and is looked at for the last time.
    pub is_at_rest: bool,
    pub oracle: Oracle,
    pub store: StoreState,
    pub progress: Progress,
    pub trace: Option<Vec<String>>,
    /// The node that runs the controller now.
    pub controller: Option<NodeId>,
    /// From when until when nothing passes from one node to another.
    cuts: [[Range<i64>; MOST_NODES]; MOST_NODES],
    /// Until when each node is paused. `i64::MAX` while its process is down.
    pub asleep_until_ms: [i64; MOST_NODES],
    /// Each event's time, and its place in `events`, which also breaks ties.
    agenda: BinaryHeap<Reverse<(i64, usize)>>,
    events: Vec<Option<Box<Event>>>,
    last_id: u64,
}

impl Sim {
    pub fn new(plan: Plan, rng: Rng, traced: bool) -> Self {
        Self {
            oracle: Oracle::new(&plan),
            plan,
            now_ms: 0,
            rng,
            faults_are_over: false,
            is_at_rest: false,
            store: StoreState::default(),
            progress: Progress::default(),
            trace: traced.then(Vec::new),
            controller: None,
            cuts: Default::default(),
            asleep_until_ms: [i64::MAX; MOST_NODES],
            agenda: BinaryHeap::new(),
            events: Vec::new(),
            last_id: 0,
        }
    }

    pub fn schedule(&mut self, at_ms: i64, event: Event) {
        (self.agenda).push(Reverse((at_ms.max(self.now_ms), self.events.len())));
        self.events.push(Some(Box::new(event)));
    }

    pub fn next_event_ms(&self) -> i64 {
        self.agenda.peek().expect("an inspection is always due").0.0
    }

    /// Moves the clock to the next event.
    pub fn next_event(&mut self) -> Event {
        let Reverse((at_ms, place)) = self.agenda.pop().expect("an inspection is always due");
        self.now_ms = at_ms;
        *self.events[place].take().unwrap()
    }

    /// Whether a timer that is set for `alarm_ms` must be set anew for `due_ms`, as it now is.
    pub fn brings_forward(&self, alarm_ms: &mut i64, due_ms: i64) -> bool {
        let due_ms = due_ms.max(self.now_ms + 1);
        let is_earlier = due_ms < *alarm_ms;
        *alarm_ms = due_ms.min(*alarm_ms);
        is_earlier
    }

    /// A time that is at most `longest_ms` away.
    pub fn within(&mut self, longest_ms: i64) -> i64 {
        self.now_ms + self.rng.i64(1..=longest_ms)
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn any_node(&mut self) -> NodeId {
        node_at(self.rng.usize(..self.plan.nodes))
    }

    pub fn any_partition(&mut self) -> usize {
        self.rng.usize(..self.plan.partitions)
    }

    /// True so many times in 1000, while the faults last.
    pub fn chance(&mut self, chance: u32) -> bool {
        !self.faults_are_over && self.rng.u32(..1000) < chance
    }

    pub fn cut(&mut self, from: NodeId, to: NodeId, until_ms: i64) {
        self.cuts[place_of(from)][place_of(to)] = self.now_ms..until_ms;
    }

    /// For how long no other node has reached `node`.
    pub fn isolated_ms(&self, node: NodeId) -> i64 {
        let others = (0..self.plan.nodes).map(node_at).filter(|it| *it != node);
        let cut_ms = |other| match self.reaches(other, node) {
            true => 0,
            false => self.now_ms - self.cuts[place_of(other)][place_of(node)].start,
        };
        others.map(cut_ms).min().unwrap_or(0)
    }

    pub fn is_awake(&self, node: NodeId) -> bool {
        self.asleep_until_ms[place_of(node)] <= self.now_ms
    }

    /// Whether both nodes run, and each reaches the other.
    pub fn are_connected(&self, a: NodeId, b: NodeId) -> bool {
        self.is_awake(a) && self.is_awake(b) && self.reaches(a, b) && self.reaches(b, a)
    }

    pub fn reaches(&self, from: NodeId, to: NodeId) -> bool {
        self.faults_are_over || self.cuts[place_of(from)][place_of(to)].end <= self.now_ms
    }

    /// Clients reach every node, so that a leader that is cut off goes on taking writes.
    pub fn send(&mut self, from: Party, to: Party, message: Message) {
        let is_cut = matches!((from, to), (Party::Node(a), Party::Node(b)) if !self.reaches(a, b));
        if is_cut || self.chance(self.plan.lost) {
            trace!(self, "{from} -x {to} {message}");
            return;
        }
        if message.may_be_duplicated() && self.chance(self.plan.duplicated) {
            let (at_ms, message) = (self.within(LONGEST_DELAY_MS), message.clone());
            self.schedule(at_ms, Event::Arrival { from, to, message });
        }
        let is_delayed = self.chance(self.plan.delayed);
        let at_ms = self.within(if is_delayed { LONGEST_DELAY_MS } else { 12 });
        self.schedule(at_ms, Event::Arrival { from, to, message });
    }
}

pub fn node_at(place: usize) -> NodeId {
    NodeId(place as i32 + 1)
}

pub fn place_of(node: NodeId) -> usize {
    node.0 as usize - 1
}
