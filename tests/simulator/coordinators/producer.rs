//! A transactional producer that commits, aborts, gives up on requests, stalls and is restarted.

use std::collections::VecDeque;
use std::sync::Arc;

use hayase::coordinator::ProducerIdAndEpoch;
use hayase::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use hayase::protocol::{ErrorCode, ProducerId};

use super::channel::Channel;
use super::ledger::Resolution;
use super::{Answer, Call, DATA, OFFSETS, Outcome, TRANSACTIONS, TransactionOwner, committing};
use crate::node::Node;
use crate::progress::Step;
use crate::quorum::wire_name;
use crate::records::Value;
use crate::sim::Sim;

const REQUEST_TIMEOUT_MS: i64 = 350;
const TRANSACTION_TIMEOUT_MS: i32 = 2_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Behaviour {
    V2,
    /// Asks for a new epoch after any request that went unanswered. Only so does the first protocol
    /// keep such a request out of the next transaction.
    CarefulV1,
    /// Does not, so all that it is promised is that nothing hangs.
    CarelessV1,
}

#[derive(Clone, Copy)]
enum Task {
    /// As the same instance, or as a new one.
    Init {
        is_same: bool,
    },
    /// Under another transactional id, so that no later marker ends what this one has left open.
    Retire,
    Add(usize),
    Write(usize, Value),
    End {
        commit: bool,
    },
}

pub struct TransactionalProducer {
    channel: Channel,
    behaviour: Behaviour,
    owner: TransactionOwner,
    sequences: [i32; DATA.len()],
    tasks: VecDeque<Task>,
    /// The ledger's number for the transaction at hand.
    number: u32,
    has_unanswered: bool,
    began_after_faults: bool,
    pub is_done: bool,
}

impl TransactionalProducer {
    pub fn new(sim: &mut Sim, place: usize, behaviour: Behaviour) -> Self {
        let owner = TransactionOwner {
            id: format!("k{place}").into(),
            producer: ProducerIdAndEpoch {
                id: ProducerId(-1),
                epoch: -1,
            },
            protocol: match behaviour {
                Behaviour::V2 => TransactionProtocol::V2,
                _ => TransactionProtocol::V1,
            },
        };
        Self {
            channel: Channel::new(sim, place),
            behaviour,
            owner,
            sequences: Default::default(),
            tasks: [Task::Init { is_same: false }].into(),
            number: 0,
            has_unanswered: false,
            began_after_faults: false,
            is_done: false,
        }
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, nodes: &[Node], set_for_ms: i64) {
        let Some(timed_out) = self.channel.fire(set_for_ms).filter(|_| !self.is_done) else {
            return;
        };
        self.has_unanswered |= timed_out;
        if timed_out && matches!(self.tasks.front(), Some(Task::Write(..))) && sim.chance(500) {
            self.tasks = [Task::End { commit: false }].into();
            self.tasks.extend(sim.rng.bool().then_some(Task::Retire));
        } else if sim.chance(5) {
            self.tasks = [Task::Retire].into();
        } else if sim.chance(15) {
            self.tasks = [Task::Init { is_same: false }].into();
        } else if sim.chance(10) {
            return self
                .channel
                .wait(sim, 2 * i64::from(TRANSACTION_TIMEOUT_MS));
        }
        match self.tasks.front_mut() {
            None => self.plan(sim),
            Some(task @ Task::Retire) => {
                self.owner.id = format!("k{}", sim.new_id()).into();
                *task = Task::Init { is_same: false };
            }
            Some(_) => {}
        }
        let (call, is_careful) = (self.call(sim), self.behaviour == Behaviour::CarefulV1);
        (self.channel).call(sim, nodes, call, REQUEST_TIMEOUT_MS, !is_careful);
    }

    fn plan(&mut self, sim: &mut Sim) {
        if self.has_unanswered && self.behaviour == Behaviour::CarefulV1 {
            return self.tasks.push_back(Task::Init { is_same: true });
        }
        let mut partitions = [DATA[0], DATA[1], DATA[sim.rng.usize(..2)], OFFSETS];
        sim.rng.shuffle(&mut partitions);
        let partitions = &partitions[..sim.rng.usize(1..=3)];
        let is_checked = self.behaviour != Behaviour::CarelessV1;
        self.number = sim.oracle.ledger.begin(partitions, is_checked);
        self.began_after_faults = sim.faults_are_over;
        for (number, &partition) in (0..).zip(partitions) {
            if self.owner.protocol == TransactionProtocol::V1 {
                self.tasks.push_back(Task::Add(partition));
            }
            let producer = self.number;
            (self.tasks).push_back(Task::Write(partition, Value { producer, number }));
        }
        let commit = !sim.chance(300);
        self.tasks.push_back(Task::End { commit });
    }

    fn call(&self, sim: &mut Sim) -> (usize, Call) {
        let owner = self.owner.clone();
        let (producer, protocol) = (owner.producer, owner.protocol);
        let unused_id = ProducerId(sim.new_id() as i64);
        let request = match self.tasks[0] {
            Task::Write(OFFSETS, _) => {
                let request = Arc::new(committing(self.number));
                return (OFFSETS, Call::Commit(Some(owner), request));
            }
            Task::Write(index, value) => {
                return (index, Call::Produce(owner, self.sequences[index], value));
            }
            Task::Init { is_same } => TransactionRequest::Init {
                timeout_ms: TRANSACTION_TIMEOUT_MS,
                current: is_same.then_some(producer),
                unused_id,
            },
            Task::Retire => unreachable!("it takes no request"),
            Task::Add(index) => TransactionRequest::Add {
                producer,
                partitions: [wire_name(index)].into(),
                protocol,
            },
            Task::End { commit } => {
                if commit {
                    sim.oracle.ledger.decide(self.number, Resolution::MayCommit);
                }
                TransactionRequest::End {
                    producer,
                    commit,
                    protocol,
                    unused_id: Some(unused_id),
                }
            }
        };
        (TRANSACTIONS, Call::Transaction(owner.id, request))
    }

    pub fn handle_answer(&mut self, sim: &mut Sim, id: u64, outcome: Outcome) {
        use ErrorCode::*;
        if !self.channel.accept(id) {
            return;
        }
        let is_quick = outcome.is_ok() && sim.rng.bool();
        self.channel.wait(sim, if is_quick { 3 } else { 120 });
        match (self.tasks[0], outcome) {
            (task, Ok(answer)) => self.finish(sim, task, answer),
            (
                task,
                Err(
                    ProducerFenced
                    | InvalidProducerEpoch
                    | InvalidProducerIdMapping
                    | InvalidTxnState
                    | TransactionAbortable
                    | OutOfOrderSequenceNumber,
                ),
            ) => {
                sim.progress.note(Step::ProducerRefused);
                let is_same = !matches!(task, Task::Init { .. });
                self.tasks = [Task::Init { is_same }].into();
            }
            // The leader may have a request to the coordinator on its way.
            (_, Err(_)) => self.has_unanswered = true,
        }
    }

    fn finish(&mut self, sim: &mut Sim, task: Task, answer: Answer) {
        self.tasks.pop_front();
        if let Answer::Producer(next) = answer
            && next != self.owner.producer
        {
            self.owner.producer = next;
            (self.sequences, self.has_unanswered) = Default::default();
        }
        match task {
            Task::Write(index, _) if index != OFFSETS => self.sequences[index] += 1,
            Task::End { commit: true } => {
                sim.progress.note(Step::Committed);
                sim.oracle.ledger.decide(self.number, Resolution::Committed);
                self.is_done = self.began_after_faults;
            }
            Task::End { commit: false } => sim.progress.note(Step::Aborted),
            _ => {}
        }
    }
}
