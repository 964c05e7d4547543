//! The load. Clients take a partition's leader from the metadata of any node, however stale.

use std::collections::VecDeque;
use std::ops::Range;

use hayase::protocol::batch::ValidBatch;
use hayase::protocol::{ErrorCode, NodeId, Offset};
use hayase::replication::Acks;

use crate::env::{Env, Event, place_of, trace};
use crate::message::{Message, Party};
use crate::node::Node;
use crate::oracle::Checked;
use crate::plan::{Regime, pick};
use crate::progress::Step;
use crate::records::{self, Value};

/// As many batches as a log remembers of a producer.
const MOST_IN_FLIGHT: usize = 5;
const REQUEST_TIMEOUT_MS: i64 = 400;

pub fn find_leader(env: &mut Env, nodes: &[Node], partition: usize) -> Option<NodeId> {
    nodes[place_of(env.any_node())].leader_of(partition)
}

fn set_alarm(env: &mut Env, party: Party, longest_ms: i64) {
    let at_ms = env.within(longest_ms);
    env.schedule(at_ms, Event::Alarm(party, at_ms));
}

struct Unanswered {
    numbers: Range<u32>,
    batch: ValidBatch,
    /// When to send it, or send it again.
    due_ms: i64,
    is_acknowledged: bool,
}

/// With `Acks::All` it is idempotent and retries for ever. With `Acks::Leader` it sends once, which
/// leaves records on a leader that no other replica will have.
pub struct Producer {
    party: Party,
    pub partition: usize,
    pub acks: Acks,
    id: u32,
    next_number: u32,
    longest_gap_ms: i64,
    leader: Option<NodeId>,
    window: VecDeque<Unanswered>,
    /// Where its latest acknowledged batch begins. Deleting that would make a log forget it.
    pub last_offset: Option<Offset>,
    /// The first record that it wrote after the faults had stopped.
    first_in_calm: Option<u32>,
}

impl Producer {
    pub fn new(env: &mut Env, place: usize, partition: usize, acks: Acks) -> Self {
        let party = Party::Producer(place);
        set_alarm(env, party, 100);
        Self {
            party,
            partition,
            acks,
            id: env.new_id() as u32,
            next_number: 0,
            longest_gap_ms: pick(&mut env.rng, &[200, 400, 800]) * env.plan.partitions as i64,
            leader: None,
            window: VecDeque::new(),
            last_offset: None,
            first_in_calm: None,
        }
    }

    /// Everything is acknowledged, including a write that began after the faults.
    pub fn is_done(&self) -> bool {
        self.first_in_calm.is_some() && self.window.is_empty()
    }

    pub fn handle_alarm(&mut self, env: &mut Env, nodes: &[Node]) {
        let now_ms = env.now_ms;
        if self.leader.is_none() || self.window.front().is_none_or(|it| it.due_ms <= now_ms) {
            self.leader = find_leader(env, nodes, self.partition);
        }
        // A log lets a producer that it does not know start anywhere, so the first batch goes alone.
        let limit = self.last_offset.map_or(1, |_| MOST_IN_FLIGHT);
        if self.window.len() < limit && self.first_in_calm.is_none() {
            let numbers = self.next_number..self.next_number + env.rng.u32(1..=3);
            self.next_number = numbers.end;
            self.first_in_calm = env.is_calm.then_some(numbers.start);
            self.window.push_back(Unanswered {
                batch: records::batch(self.id, numbers.clone(), self.acks == Acks::All, now_ms),
                numbers,
                due_ms: now_ms,
                is_acknowledged: false,
            });
        }
        if let Some(leader) = self.leader {
            let is_due = |it: &&mut Unanswered| !it.is_acknowledged && it.due_ms <= now_ms;
            for unanswered in self.window.iter_mut().filter(is_due) {
                unanswered.due_ms = now_ms + REQUEST_TIMEOUT_MS;
                let message = Message::Produce {
                    partition: self.partition,
                    first: Value {
                        producer: self.id,
                        number: unanswered.numbers.start,
                    },
                    batch: unanswered.batch.clone(),
                    acks: self.acks,
                };
                env.send(self.party, Party::Node(leader), message);
            }
        }
        if self.acks == Acks::Leader {
            self.window.clear();
        }
        if !self.is_done() {
            let longest_ms = if env.is_calm {
                150
            } else {
                self.longest_gap_ms
            };
            set_alarm(env, self.party, longest_ms);
        }
    }

    pub fn handle_answer(
        &mut self,
        env: &mut Env,
        first: Value,
        result: Result<Offset, ErrorCode>,
    ) -> Checked {
        if let (Ok(offset), Acks::All) = (result, self.acks) {
            env.oracle.partitions[self.partition].check_acknowledged(offset, first)?;
        }
        let is_it = |it: &Unanswered| first.producer == self.id && it.numbers.start == first.number;
        let Some(place) = self.window.iter().position(is_it) else {
            return Ok(());
        };
        match result {
            Ok(offset) => {
                self.window[place].is_acknowledged = true;
                self.last_offset = self.last_offset.max(Some(offset));
                while self.window.pop_front_if(|it| it.is_acknowledged).is_some() {
                    env.progress.note(Step::Acknowledged);
                }
            }
            Err(ErrorCode::OutOfOrderSequenceNumber)
                if place == 0 && env.plan.regime == Regime::Reckless =>
            {
                self.id = env.new_id() as u32;
                (self.next_number, self.last_offset, self.first_in_calm) = (0, None, None);
                self.window.clear();
                trace!(
                    env,
                    "{} has lost records, and goes on as {}", self.party, self.id
                );
            }
            Err(_) => self.window[place].due_ms = env.now_ms,
        }
        Ok(())
    }
}

/// Reads a partition, and now and then goes back to read some of it again.
pub struct Consumer {
    partition: usize,
    next: Offset,
}

impl Consumer {
    pub fn new(env: &mut Env, partition: usize) -> Self {
        set_alarm(env, Party::Consumer(partition), 100);
        Self {
            partition,
            next: Offset(0),
        }
    }

    pub fn handle_alarm(&mut self, env: &mut Env, nodes: &[Node]) {
        let (partition, party) = (self.partition, Party::Consumer(self.partition));
        if env.rng.u8(..3) == 0 {
            self.next = (self.next + env.rng.i64(-20..0)).max(Offset(0));
        }
        if let Some(leader) = find_leader(env, nodes, partition) {
            let from = self.next;
            env.send(
                party,
                Party::Node(leader),
                Message::Consume { partition, from },
            );
        }
        set_alarm(env, party, 700);
    }

    pub fn handle_records(&mut self, env: &mut Env, from: Offset, bytes: &[u8]) -> Checked {
        let mut checked = Ok(());
        records::decode(bytes, from, |offset, entry| {
            env.progress.note(Step::Consumed);
            self.next = offset + 1;
            if checked.is_ok() {
                checked = env.oracle.partitions[self.partition].check_consumed(offset, entry.value);
            }
        });
        checked
    }
}
