//! A client's channel to the cluster: one request at a time, and one timer.

use super::Call;
use crate::message::{Message, Party, Request};
use crate::node::{Node, find_leader};
use crate::sim::{Event, Sim};

pub struct Channel {
    party: Party,
    alarm_ms: i64,
    awaited: Option<u64>,
    pub sent_ms: i64,
}

impl Channel {
    pub fn new(sim: &mut Sim, place: usize) -> Self {
        let mut channel = Self {
            party: Party::Client(place),
            alarm_ms: 0,
            awaited: None,
            sent_ms: 0,
        };
        channel.wait(sim, 300);
        channel
    }

    pub fn wait(&mut self, sim: &mut Sim, longest_ms: i64) {
        let at_ms = sim.within(longest_ms);
        self.wake_at(sim, at_ms);
    }

    fn wake_at(&mut self, sim: &mut Sim, at_ms: i64) {
        self.alarm_ms = at_ms;
        sim.schedule(at_ms, Event::Alarm(self.party, at_ms));
    }

    /// `None` for a timer that has been set anew. Else whether a request has gone unanswered.
    pub fn fire(&mut self, set_for_ms: i64) -> Option<bool> {
        (set_for_ms == self.alarm_ms).then(|| {
            self.alarm_ms = i64::MAX;
            self.awaited.take().is_some()
        })
    }

    /// Whether this is the first answer to the request that is being waited for.
    pub fn accept(&mut self, id: u64) -> bool {
        self.awaited.take_if(|awaited| *awaited == id).is_some()
    }

    /// Without a known leader nothing is sent, and the timer fires soon.
    pub fn call(
        &mut self,
        sim: &mut Sim,
        nodes: &[Node],
        (partition, call): (usize, Call),
        timeout_ms: i64,
        may_be_duplicated: bool,
    ) {
        let Some(leader) = find_leader(sim, nodes, partition) else {
            return self.wait(sim, 200);
        };
        let id = sim.new_id();
        (self.awaited, self.sent_ms) = (Some(id), sim.now_ms);
        let request = Request::Call {
            partition,
            call,
            may_be_duplicated,
        };
        let message = Message::Request(id, request.into());
        sim.send(self.party, Party::Node(leader), message);
        self.wake_at(sim, sim.now_ms + timeout_ms);
    }
}
