//! What every part of a run shares: the clock, the one source of chance, the events to come, the
//! network, the checks and the trace.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use hayase::protocol::NodeId;

use crate::message::{Message, Party};
use crate::oracle::Oracle;
use crate::plan::Plan;
use crate::progress::Progress;

pub const MOST_NODES: usize = 5;
const LONGEST_DELAY_MS: i64 = 2_000;

/// Adds a line to the trace. The arguments cost nothing in a run that keeps none.
macro_rules! trace {
    ($env:expr, $($line:tt)*) => {
        if let Some(trace) = &mut $env.trace {
            trace.push(format!("{:>6} {}", $env.now_ms, format_args!($($line)*)));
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
    /// The timer that this party had set for this time.
    Alarm(Party, i64),
    QuorumAlarm(i64),
    Start(NodeId),
    Fault,
    /// Time to see whether the cluster has come back.
    Inspection,
}

pub struct Env {
    pub plan: Plan,
    pub now_ms: i64,
    pub rng: Rng,
    /// The faults are over.
    pub is_calm: bool,
    /// The cluster has come back, and is looked at for the last time.
    pub is_at_rest: bool,
    pub oracle: Oracle,
    pub progress: Progress,
    pub trace: Option<Vec<String>>,
    /// Until when nothing passes from one node to another.
    cut_until_ms: [[i64; MOST_NODES]; MOST_NODES],
    /// Each event's time, and its place in `events`, which also breaks ties.
    agenda: BinaryHeap<Reverse<(i64, usize)>>,
    events: Vec<Option<Box<Event>>>,
    last_id: u64,
}

impl Env {
    pub fn new(plan: Plan, rng: Rng, traced: bool) -> Self {
        Self {
            oracle: Oracle::new(&plan),
            plan,
            now_ms: 0,
            rng,
            is_calm: false,
            is_at_rest: false,
            progress: Progress::default(),
            trace: traced.then(Vec::new),
            cut_until_ms: Default::default(),
            agenda: BinaryHeap::new(),
            events: Vec::new(),
            last_id: 0,
        }
    }

    pub fn schedule(&mut self, at_ms: i64, event: Event) {
        (self.agenda).push(Reverse((at_ms.max(self.now_ms), self.events.len())));
        self.events.push(Some(Box::new(event)));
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
    pub fn mishap(&mut self, chance: u32) -> bool {
        !self.is_calm && self.rng.u32(..1000) < chance
    }

    pub fn cut(&mut self, from: NodeId, to: NodeId, until_ms: i64) {
        self.cut_until_ms[place_of(from)][place_of(to)] = until_ms;
    }

    pub fn reaches(&self, from: NodeId, to: NodeId) -> bool {
        self.is_calm || self.cut_until_ms[place_of(from)][place_of(to)] <= self.now_ms
    }

    /// Clients reach every node, so that a leader that is cut off goes on taking writes.
    pub fn send(&mut self, from: Party, to: Party, message: Message) {
        let is_cut = matches!((from, to), (Party::Node(a), Party::Node(b)) if !self.reaches(a, b));
        if is_cut || self.mishap(self.plan.lost) {
            trace!(self, "{from} -x {to} {message}");
            return;
        }
        let is_unique = matches!(
            message,
            Message::Call {
                may_be_duplicated: false,
                ..
            }
        );
        if !is_unique && self.mishap(self.plan.duplicated) {
            let (at_ms, message) = (self.within(LONGEST_DELAY_MS), message.clone());
            self.schedule(at_ms, Event::Arrival { from, to, message });
        }
        let is_delayed = self.mishap(self.plan.delayed);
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

/// Runs an operation on a simulated disk, which yields but never waits.
pub fn finish<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut context) = (pin!(future), Context::from_waker(Waker::noop()));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return output;
        }
    }
}
