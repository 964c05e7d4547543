//! A node's calls to the controller, each of which ends in an outcome or in a failure.

use std::rc::Rc;

use hayase::metadata::Command;
use hayase::protocol::NodeId;
use hayase::replication::{IsrProposal, ProposalOutcome};

use crate::env::Env;
use crate::message::{Message, Party};

const TIMEOUT_MS: i64 = 700;

pub enum Purpose {
    /// A registration or a heartbeat.
    Standing,
    Proposal(usize, IsrProposal),
    /// A partition, and the partition epoch that the report of its failure names.
    Failure(usize, i32),
    Report,
}

struct Call {
    id: u64,
    purpose: Purpose,
    deadline_ms: i64,
    /// What the caller is told at the deadline.
    failure: ProposalOutcome,
}

pub struct Uplink {
    node: NodeId,
    pub controller: Option<NodeId>,
    calls: Vec<Call>,
}

impl Uplink {
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            controller: None,
            calls: Vec::new(),
        }
    }

    pub fn call(&mut self, env: &mut Env, command: Command, purpose: Purpose) {
        let id = env.new_id();
        let (deadline_ms, failure) = match self.controller {
            Some(controller) => {
                let message = Message::Command {
                    id,
                    command: Rc::new(command),
                };
                env.send(Party::Node(self.node), Party::Node(controller), message);
                (env.now_ms + TIMEOUT_MS, ProposalOutcome::Unknown)
            }
            None => (env.within(TIMEOUT_MS), ProposalOutcome::NotAttempted),
        };
        self.calls.push(Call {
            id,
            purpose,
            deadline_ms,
            failure,
        });
    }

    /// `None` for a call that has ended already.
    pub fn take_purpose(&mut self, id: u64) -> Option<Purpose> {
        let place = self.calls.iter().position(|call| call.id == id)?;
        Some(self.calls.remove(place).purpose)
    }

    pub fn poll_failure(&mut self, now_ms: i64) -> Option<(Purpose, ProposalOutcome)> {
        let place = self.calls.iter().position(|it| it.deadline_ms <= now_ms)?;
        let call = self.calls.remove(place);
        Some((call.purpose, call.failure))
    }

    pub fn next_deadline_ms(&self) -> i64 {
        let deadlines = self.calls.iter().map(|call| call.deadline_ms);
        deadlines.min().unwrap_or(i64::MAX)
    }
}
