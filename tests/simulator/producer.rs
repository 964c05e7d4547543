//! The producers of a run without coordinators.
//!
//! An idempotent one behaves as Java's does. It has up to five batches in flight from its very first,
//! sends new ones to whichever broker it takes for the leader, and sends a retry only in order.

use std::collections::VecDeque;

use hayase::protocol::batch::ValidBatch;
use hayase::protocol::{ErrorCode, NodeId, Offset};
use hayase::replication::Acks;

use crate::message::{Message, Party, Position, Request};
use crate::node::{Node, find_leader};
use crate::oracle::{Checked, ensure};
use crate::plan::{Cleanup, pick};
use crate::progress::Step;
use crate::records::{BatchPlan, KEYS, Value};
use crate::sim::{Event, MOST_NODES, START_MS, Sim, place_of, trace};

/// As many batches as a log remembers of a producer.
const MOST_IN_FLIGHT: usize = 5;
const REQUEST_TIMEOUT_MS: i64 = 400;
/// Marks the records of a batch that reuses the sequence numbers of other records.
const IMPOSTOR: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    New,
    InFlight {
        request: u64,
        node: NodeId,
        connection: u64,
        deadline_ms: i64,
        was_first: bool,
    },
    ToRetry,
}

struct PendingBatch {
    first: Value,
    batch: ValidBatch,
    delivery: Delivery,
    attempts: u32,
}

/// With `Acks::All` it is idempotent and retries for ever. With `Acks::Leader` it sends once, which
/// leaves records on a leader that no other replica will have.
pub struct Producer {
    place: usize,
    pub partition: usize,
    pub acks: Acks,
    /// The producers of different partitions share their ids, as those of one client do.
    id: u32,
    next_number: u32,
    longest_gap_ms: i64,
    leader: Option<NodeId>,
    connections: [Option<Position>; MOST_NODES],
    pending: VecDeque<PendingBatch>,
    /// The sequence numbers of its acknowledged batches.
    acknowledged: Vec<std::ops::Range<u32>>,
    /// Where its latest acknowledged batch begins. Deleting that would make a log forget it.
    pub last_offset: Option<Offset>,
    has_written_after_faults: bool,
    /// Its last answer told it to wait, as one that the log may not know.
    pub is_held: bool,
}

impl Producer {
    pub fn new(sim: &mut Sim, place: usize, partition: usize, acks: Acks) -> Self {
        let at_ms = sim.within(20);
        sim.schedule(at_ms, Event::Alarm(Party::Producer(place), at_ms));
        Self {
            place,
            partition,
            acks,
            id: 1000 * (1 + place as u32 % 2),
            next_number: 0,
            longest_gap_ms: pick(&mut sim.rng, &[200, 400, 800]) * sim.plan.partitions as i64,
            leader: None,
            connections: Default::default(),
            pending: VecDeque::new(),
            acknowledged: Vec::new(),
            last_offset: None,
            has_written_after_faults: false,
            is_held: false,
        }
    }

    /// Everything is acknowledged, including a write that began after the faults.
    pub fn is_done(&self) -> bool {
        self.has_written_after_faults && self.pending.is_empty()
    }

    fn restart(&mut self, sim: &mut Sim) {
        (self.id, self.next_number, self.last_offset) = (self.id + 1, 0, None);
        self.has_written_after_faults = false;
        self.pending.clear();
        self.acknowledged.clear();
        trace!(sim, "p{} goes on as producer {}", self.place, self.id);
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, nodes: &[Node]) {
        self.expire_requests(sim.now_ms);
        let has_retries = self
            .pending
            .iter()
            .any(|it| it.delivery == Delivery::ToRetry);
        if self.leader.is_none() || self.pending.is_empty() || has_retries || sim.chance(300) {
            // Before the topic exists any broker is as good as another.
            let is_early = sim.oracle.partitions[self.partition].state.is_none();
            self.leader =
                find_leader(sim, nodes, self.partition).or(is_early.then(|| sim.any_node()));
        }
        if self.pending.is_empty()
            && self.acks == Acks::All
            && sim.chance(sim.plan.producer_restarts)
        {
            self.restart(sim);
        }
        let is_burst = self.acks == Acks::All && (self.next_number == 0 || sim.chance(50));
        for _ in 0..if is_burst { MOST_IN_FLIGHT } else { 1 } {
            self.add_batch(sim);
        }
        if let Some(leader) = self.leader {
            self.send_pending(sim, nodes, leader);
            if self.acks == Acks::All && !sim.plan.may_forget_producers() && sim.chance(40) {
                self.send_impostor(sim, leader);
            }
        }
        if self.acks == Acks::Leader {
            self.pending.clear();
        }
        if !self.is_done() {
            let is_busy = sim.faults_are_over || is_burst;
            let at_ms = sim.within(if is_busy { 150 } else { self.longest_gap_ms });
            sim.schedule(at_ms, Event::Alarm(Party::Producer(self.place), at_ms));
        }
    }

    /// A timeout closes the connection, with every request on it.
    fn expire_requests(&mut self, now_ms: i64) {
        for batch in &self.pending {
            if let Delivery::InFlight {
                node,
                connection,
                deadline_ms,
                ..
            } = batch.delivery
            {
                (self.connections[place_of(node)])
                    .take_if(|it| it.connection == connection && deadline_ms <= now_ms);
            }
        }
        for batch in &mut self.pending {
            if let Delivery::InFlight {
                node, connection, ..
            } = batch.delivery
                && self.connections[place_of(node)].is_none_or(|it| it.connection != connection)
            {
                batch.delivery = Delivery::ToRetry;
            }
        }
    }

    fn add_batch(&mut self, sim: &mut Sim) {
        if self.pending.len() == MOST_IN_FLIGHT || self.has_written_after_faults {
            return;
        }
        let numbers = self.next_number..self.next_number + sim.rng.u32(1..=3);
        let first = Value {
            producer: self.id,
            number: numbers.start,
        };
        self.next_number = numbers.end;
        self.has_written_after_faults = sim.faults_are_over;
        self.pending.push_back(PendingBatch {
            first,
            batch: self.build(sim, self.id, numbers),
            delivery: Delivery::New,
            attempts: 0,
        });
    }

    fn build(&self, sim: &mut Sim, producer: u32, numbers: std::ops::Range<u32>) -> ValidBatch {
        let id = (self.acks == Acks::All).then_some(self.id);
        let plan = BatchPlan {
            id,
            producer,
            numbers,
            timestamp_ms: START_MS + sim.now_ms,
        };
        let (is_keyed, may_delete) = (sim.plan.cleanup == Cleanup::Compact, id == Some(producer));
        plan.build(|| {
            is_keyed.then(|| {
                // Some keys are rare, so that a tombstone stays their last record for long.
                let key = sim.rng.u8(..KEYS as u8).min(sim.rng.u8(..KEYS as u8));
                (
                    key.min(sim.rng.u8(..KEYS as u8)),
                    may_delete && sim.rng.u8(..3) == 0,
                )
            })
        })
    }

    fn send_pending(&mut self, sim: &mut Sim, nodes: &[Node], mut leader: NodeId) {
        // Once a log knows the producer, not even a network that reorders can harm it.
        let needs_connection =
            self.acknowledged.is_empty() || sim.plan.may_forget_producers_early();
        let mut earlier_are_ahead = true;
        for (index, batch) in self.pending.iter_mut().enumerate() {
            if batch.delivery == Delivery::New && index > 0 && sim.chance(100) {
                // Its metadata changes between two batches.
                let newer = find_leader(sim, nodes, self.partition).unwrap_or(leader);
                earlier_are_ahead &= newer == leader;
                leader = newer;
            }
            let new = || Position {
                connection: sim.new_id(),
                number: 0,
            };
            let next = self.connections[place_of(leader)].get_or_insert_with(new);
            match batch.delivery {
                Delivery::InFlight { connection, .. } => {
                    earlier_are_ahead &= connection == next.connection;
                    continue;
                }
                Delivery::ToRetry if !earlier_are_ahead => break,
                Delivery::ToRetry | Delivery::New => {}
            }
            let (id, position) = (sim.new_id(), needs_connection.then_some(*next));
            next.number += u32::from(needs_connection);
            batch.attempts += 1;
            batch.delivery = Delivery::InFlight {
                request: id,
                node: leader,
                connection: next.connection,
                deadline_ms: sim.now_ms + REQUEST_TIMEOUT_MS,
                was_first: index == 0,
            };
            let request = Request::Produce {
                partition: self.partition,
                batch: batch.batch.clone(),
                acks: self.acks,
                first: batch.first,
                position: position.filter(|_| self.acks == Acks::All),
            };
            sim.send(
                Party::Producer(self.place),
                Party::Node(leader),
                Message::Request(id, request.into()),
            );
        }
    }

    /// Sends other records under the sequence numbers of an acknowledged batch, as a faulty client might.
    fn send_impostor(&self, sim: &mut Sim, leader: NodeId) {
        let Some(numbers) = sim.rng.choice(&self.acknowledged).cloned() else {
            return;
        };
        let first = Value {
            producer: self.id | IMPOSTOR,
            number: numbers.start,
        };
        let request = Request::Produce {
            partition: self.partition,
            batch: self.build(sim, first.producer, numbers),
            acks: self.acks,
            first,
            position: None,
        };
        let message = Message::Request(sim.new_id(), request.into());
        sim.send(Party::Producer(self.place), Party::Node(leader), message);
    }

    pub fn handle_answer(
        &mut self,
        sim: &mut Sim,
        node: NodeId,
        id: u64,
        first: Value,
        result: Result<Offset, ErrorCode>,
    ) -> Checked {
        let result = match result {
            Err(ErrorCode::DuplicateSequenceNumber) => Ok(None),
            result => result.map(Some),
        };
        if first.producer & IMPOSTOR != 0 {
            ensure!(
                result.is_err(),
                Idempotence,
                "{first:?} is acknowledged, and was never stored"
            );
            sim.progress.note(Step::ImpostorRefused);
            return Ok(());
        }
        // Compaction may keep only a producer's last batch, which a new leader then truncates.
        let may_be_forgotten =
            sim.plan.may_forget_producers() || sim.plan.cleanup == Cleanup::Compact;
        self.is_held = result == Err(ErrorCode::NotEnoughReplicas) && may_be_forgotten;
        if let (Ok(offset), Acks::All) = (result, self.acks) {
            sim.oracle.partitions[self.partition].check_acknowledged(node, offset, first)?;
        }
        let Some(index) = self.pending.iter().position(|it| it.first == first) else {
            return Ok(());
        };
        match (result, self.pending[index].delivery) {
            (Ok(offset), _) => {
                let done = self.pending.remove(index).unwrap();
                sim.progress.note(Step::Acknowledged);
                if offset.is_none() {
                    sim.progress.note(Step::OldRetryRecognised);
                } else if done.attempts > 1 && offset < self.last_offset {
                    sim.progress.note(Step::Deduplicated);
                }
                self.last_offset = self.last_offset.max(offset);
                let count = done.batch.header.record_count as u32;
                self.acknowledged.push(first.number..first.number + count);
            }
            (
                Err(code),
                Delivery::InFlight {
                    request, was_first, ..
                },
            ) if request == id => {
                if code == ErrorCode::OutOfOrderSequenceNumber && was_first && may_be_forgotten {
                    self.restart(sim);
                    return Ok(());
                }
                if first.number > 0 && self.acknowledged.is_empty() {
                    sim.progress.note(Step::FirstBatchesHeld);
                }
                self.pending[index].delivery = Delivery::ToRetry;
            }
            (Err(_), _) => {}
        }
        Ok(())
    }
}
