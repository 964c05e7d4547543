//! A transactional producer that commits, aborts, gives up on requests, stalls and is restarted.

use std::collections::VecDeque;
use std::sync::Arc;

use hayase::coordinator::ProducerIdAndEpoch;
use hayase::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use hayase::protocol::{ErrorCode, ProducerId};

use super::ledger::Fate;
use super::line::Line;
use super::{Answer, Author, Call, DATA, OFFSETS, Outcome, REPLICATED, TRANSACTIONS, committing};
use crate::env::Env;
use crate::node::Node;
use crate::progress::Step;
use crate::records::Value;

const PATIENCE_MS: i64 = 350;
const TRANSACTION_TIMEOUT_MS: i32 = 2_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Habit {
    Second,
    /// Asks for a new epoch after any request that went unanswered. Only so does the first protocol
    /// keep such a request out of the next transaction.
    CarefulFirst,
    /// Does not, so all that it is promised is that nothing hangs.
    CarelessFirst,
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

pub struct Transactor {
    line: Line,
    habit: Habit,
    author: Author,
    sequences: [i32; DATA.len()],
    tasks: VecDeque<Task>,
    /// The ledger's number for the transaction at hand.
    number: u32,
    has_strays: bool,
    began_in_calm: bool,
    pub is_done: bool,
}

impl Transactor {
    pub fn new(env: &mut Env, place: usize, habit: Habit) -> Self {
        let author = Author {
            id: format!("k{place}").into(),
            producer: ProducerIdAndEpoch {
                id: ProducerId(-1),
                epoch: -1,
            },
            protocol: match habit {
                Habit::Second => TransactionProtocol::V2,
                _ => TransactionProtocol::V1,
            },
        };
        Self {
            line: Line::new(env, place),
            habit,
            author,
            sequences: Default::default(),
            tasks: [Task::Init { is_same: false }].into(),
            number: 0,
            has_strays: false,
            began_in_calm: false,
            is_done: false,
        }
    }

    pub fn handle_alarm(&mut self, env: &mut Env, nodes: &[Node], set_for_ms: i64) {
        let Some(timed_out) = self.line.ring(set_for_ms).filter(|_| !self.is_done) else {
            return;
        };
        self.has_strays |= timed_out;
        if timed_out && matches!(self.tasks.front(), Some(Task::Write(..))) && env.mishap(500) {
            self.tasks = [Task::End { commit: false }].into();
            self.tasks.extend(env.rng.bool().then_some(Task::Retire));
        } else if env.mishap(5) {
            self.tasks = [Task::Retire].into();
        } else if env.mishap(15) {
            self.tasks = [Task::Init { is_same: false }].into();
        } else if env.mishap(10) {
            return self.line.rest(env, 2 * i64::from(TRANSACTION_TIMEOUT_MS));
        }
        match self.tasks.front_mut() {
            None => self.plan(env),
            Some(task @ Task::Retire) => {
                self.author.id = format!("k{}", env.new_id()).into();
                *task = Task::Init { is_same: false };
            }
            Some(_) => {}
        }
        let (call, is_careful) = (self.call(env), self.habit == Habit::CarefulFirst);
        (self.line).call(env, nodes, call, PATIENCE_MS, !is_careful);
    }

    fn plan(&mut self, env: &mut Env) {
        if self.has_strays && self.habit == Habit::CarefulFirst {
            return self.tasks.push_back(Task::Init { is_same: true });
        }
        let mut partitions = [DATA[0], DATA[1], DATA[env.rng.usize(..2)], OFFSETS];
        env.rng.shuffle(&mut partitions);
        let partitions = &partitions[..env.rng.usize(1..=3)];
        let is_checked = self.habit != Habit::CarelessFirst;
        self.number = env.oracle.ledger.begin(partitions, is_checked);
        self.began_in_calm = env.is_calm;
        for (number, &partition) in (0..).zip(partitions) {
            if self.author.protocol == TransactionProtocol::V1 {
                self.tasks.push_back(Task::Add(partition));
            }
            let producer = self.number;
            (self.tasks).push_back(Task::Write(partition, Value { producer, number }));
        }
        let commit = !env.mishap(300);
        self.tasks.push_back(Task::End { commit });
    }

    fn call(&self, env: &mut Env) -> (usize, Call) {
        let author = self.author.clone();
        let (producer, protocol) = (author.producer, author.protocol);
        let unused_id = ProducerId(env.new_id() as i64);
        let request = match self.tasks[0] {
            Task::Write(OFFSETS, _) => {
                let request = Arc::new(committing(self.number));
                return (OFFSETS, Call::Commit(Some(author), request));
            }
            Task::Write(index, value) => {
                return (index, Call::Produce(author, self.sequences[index], value));
            }
            Task::Init { is_same } => TransactionRequest::Init {
                timeout_ms: TRANSACTION_TIMEOUT_MS,
                current: is_same.then_some(producer),
                unused_id,
            },
            Task::Retire => unreachable!("it takes no request"),
            Task::Add(index) => TransactionRequest::Add {
                producer,
                partitions: [(REPLICATED.0.into(), index as i32)].into(),
                protocol,
            },
            Task::End { commit } => {
                if commit {
                    env.oracle.ledger.decide(self.number, Fate::MayCommit);
                }
                TransactionRequest::End {
                    producer,
                    commit,
                    protocol,
                    unused_id: Some(unused_id),
                }
            }
        };
        (TRANSACTIONS, Call::Transaction(author.id, request))
    }

    pub fn handle_answer(&mut self, env: &mut Env, id: u64, outcome: Outcome) {
        use ErrorCode::*;
        if !self.line.accept(id) {
            return;
        }
        let is_quick = outcome.is_ok() && env.rng.bool();
        self.line.rest(env, if is_quick { 3 } else { 120 });
        match (self.tasks[0], outcome) {
            (task, Ok(answer)) => self.finish(env, task, answer),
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
                env.progress.note(Step::ProducerRefused);
                let is_same = !matches!(task, Task::Init { .. });
                self.tasks = [Task::Init { is_same }].into();
            }
            // The leader may have a request to the coordinator on its way.
            (_, Err(_)) => self.has_strays = true,
        }
    }

    fn finish(&mut self, env: &mut Env, task: Task, answer: Answer) {
        self.tasks.pop_front();
        if let Answer::Producer(next) = answer
            && next != self.author.producer
        {
            self.author.producer = next;
            (self.sequences, self.has_strays) = Default::default();
        }
        match task {
            Task::Write(index, _) if index != OFFSETS => self.sequences[index] += 1,
            Task::End { commit: true } => {
                env.progress.note(Step::Committed);
                env.oracle.ledger.decide(self.number, Fate::Committed);
                self.is_done = self.began_in_calm;
            }
            Task::End { commit: false } => env.progress.note(Step::Aborted),
            _ => {}
        }
    }
}
