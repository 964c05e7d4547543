//! A client's way to the cluster: one request at a time, and one timer.

use super::Call;
use crate::clients::find_leader;
use crate::env::{Env, Event};
use crate::message::{Caller, Message, Party};
use crate::node::Node;

pub struct Line {
    party: Party,
    alarm_ms: i64,
    awaited: Option<u64>,
    pub sent_ms: i64,
}

impl Line {
    pub fn new(env: &mut Env, place: usize) -> Self {
        let mut line = Self {
            party: Party::Client(place),
            alarm_ms: 0,
            awaited: None,
            sent_ms: 0,
        };
        line.rest(env, 300);
        line
    }

    pub fn rest(&mut self, env: &mut Env, longest_ms: i64) {
        let at_ms = env.within(longest_ms);
        self.wake_at(env, at_ms);
    }

    fn wake_at(&mut self, env: &mut Env, at_ms: i64) {
        self.alarm_ms = at_ms;
        env.schedule(at_ms, Event::Alarm(self.party, at_ms));
    }

    /// `None` for a timer that has been set anew. Else whether a request has gone unanswered.
    pub fn ring(&mut self, set_for_ms: i64) -> Option<bool> {
        (set_for_ms == self.alarm_ms).then(|| {
            self.alarm_ms = i64::MAX;
            self.awaited.take().is_some()
        })
    }

    /// Whether this is the first answer to the request that is being waited for.
    pub fn accept(&mut self, id: u64) -> bool {
        self.awaited.take_if(|awaited| *awaited == id).is_some()
    }

    /// Without a known leader nothing is sent, and the timer rings soon.
    pub fn call(
        &mut self,
        env: &mut Env,
        nodes: &[Node],
        (partition, call): (usize, Call),
        patience_ms: i64,
        may_be_duplicated: bool,
    ) {
        let Some(leader) = find_leader(env, nodes, partition) else {
            return self.rest(env, 200);
        };
        let caller = Caller {
            party: self.party,
            partition,
            id: env.new_id(),
        };
        (self.awaited, self.sent_ms) = (Some(caller.id), env.now_ms);
        let message = Message::Call {
            partition,
            caller,
            call: Box::new(call),
            may_be_duplicated,
        };
        env.send(self.party, Party::Node(leader), message);
        self.wake_at(env, env.now_ms + patience_ms);
    }
}
