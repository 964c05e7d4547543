//! A leader's answers to the coordinators' clients and to other leaders, and its own calls to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use hayase::coordinator::ReplySender;
use hayase::coordinator::group::{self, ClassicJoin, ConsumerHeartbeat, TxnCommitGuard};
use hayase::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use hayase::partition::{VerificationGuard as Guard, VerificationState as Gate};
use hayase::protocol::batch::ValidBatch;
use hayase::protocol::{ErrorCode, LeaderEpoch};
use hayase::replication::Acks;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use kafka_protocol::protocol::StrBytes;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::hosting::{Machine, now};
use super::{Host, Partition, Waiter};
use crate::coordinators::{Answer, Author, Call, DATA, GROUP, Outcome, REPLICATED, TRANSACTIONS};
use crate::env::Env;
use crate::message::{Caller, Message, Party};
use crate::oracle::Checked;
use crate::plan::Omission;
use crate::progress::Step;
use crate::quorum::partition_id;
use crate::records::{self, Value};

const PATIENCE_MS: i64 = 400;

/// What waits for another leader's answer.
pub enum Awaited {
    Marker(StrBytes, (StrBytes, i32)),
    Produce(Caller, (Author, i32, Value), Guard),
    Commit(Caller, Arc<OffsetCommitRequest>, TxnCommitGuard),
}

/// Gives a coordinator's answer, once there is one.
type Pending = Box<dyn FnMut() -> Option<Outcome>>;

/// What a leader keeps for one leader epoch.
pub struct Desk {
    pub epoch: LeaderEpoch,
    pub machine: Option<Machine>,
    gate: Gate,
    replies: Vec<(Caller, Pending)>,
    /// By the call's number, with when to give up.
    pub awaited: BTreeMap<u64, (i64, Awaited)>,
    pub audit_ms: i64,
}

fn checked<T>(code: i16, answer: T) -> Result<T, ErrorCode> {
    ErrorCode::try_from_code(code).map_or(Ok(answer), Err)
}

/// A reply that goes to `caller`, in the form that `answer` gives it.
fn reply<T: 'static>(
    replies: &mut Vec<(Caller, Pending)>,
    caller: Caller,
    answer: fn(T) -> Outcome,
) -> ReplySender<T> {
    let (reply, mut receiver) = oneshot::channel::<Result<T, ErrorCode>>();
    let pending = move || match receiver.try_recv() {
        Ok(outcome) => Some(outcome.and_then(answer)),
        Err(TryRecvError::Empty) => None,
        Err(TryRecvError::Closed) => Some(Err(ErrorCode::NotCoordinator)),
    };
    replies.push((caller, Box::new(pending)));
    reply
}

fn committed(response: OffsetCommitResponse) -> Outcome {
    checked(response.topics[0].partitions[0].error_code, Answer::Done)
}

impl Desk {
    pub fn new(epoch: LeaderEpoch) -> Self {
        Self {
            epoch,
            machine: None,
            gate: Gate::default(),
            replies: Vec::new(),
            awaited: BTreeMap::new(),
            audit_ms: 0,
        }
    }

    /// Hands the coordinator a call that needs no other leader. Gives the answer, if it is ready.
    fn pass_on(&mut self, env: &Env, caller: Caller, call: Call) -> Option<Outcome> {
        let (now, replies) = (now(env), &mut self.replies);
        let groups = match (&mut self.machine, &call) {
            (Some(Machine::Groups(groups)), _) => groups,
            (Some(Machine::Transactions(coordinator)), Call::Transaction(id, request)) => {
                let reply = reply(replies, caller, |it| Ok(Answer::Producer(it)));
                coordinator.handle(id, request.clone(), reply, now);
                return None;
            }
            (Some(Machine::Transactions(coordinator)), Call::Verify(author, index)) => {
                let partitions = [(REPLICATED.0.into(), *index as i32)].into();
                let reply = reply(replies, caller, |found: Vec<bool>| match found[0] {
                    true => Ok(Answer::Done),
                    false => Err(ErrorCode::TransactionAbortable),
                });
                coordinator.verify(&author.id, author.producer, &partitions, reply);
                return None;
            }
            _ => return Some(Err(ErrorCode::CoordinatorLoadInProgress)),
        };
        let request = match call {
            Call::Heartbeat(request) => {
                return Some(groups.heartbeat(&request, now).map(|()| Answer::Done));
            }
            Call::Marker(marker) => {
                groups.write_marker(marker, reply(replies, caller, |()| Ok(Answer::Done)));
                return None;
            }
            Call::Commit(_, request) => {
                group::GroupRequest::Commit(request, 9, reply(replies, caller, committed))
            }
            Call::Join(request) => {
                let join = ClassicJoin {
                    request,
                    version: 5,
                    client_id: "c".into(),
                    client_host: "h".into(),
                };
                group::GroupRequest::Join(join, reply(replies, caller, |it| Ok(Answer::Joined(it))))
            }
            Call::Sync(request) => group::GroupRequest::Sync(
                request,
                reply(replies, caller, |it| {
                    checked(it.error_code, Answer::Synced(it.assignment))
                }),
            ),
            Call::Leave(id) => group::GroupRequest::Leave(
                vec![MemberIdentity::default().with_member_id(id)],
                reply(replies, caller, |_| Ok(Answer::Done)),
            ),
            Call::ConsumerHeartbeat(request, connection) => {
                let beat = ConsumerHeartbeat {
                    request,
                    version: 1,
                    client_id: "c".into(),
                    client_host: "h".into(),
                    connection,
                    authorizer: None,
                };
                group::GroupRequest::ConsumerHeartbeat(
                    beat,
                    reply(replies, caller, |it| {
                        checked(it.error_code, Answer::Beat(it))
                    }),
                )
            }
            other => unreachable!("{other:?} is not for groups"),
        };
        groups.handle(&GROUP, request, now);
        None
    }
}

impl Partition {
    pub(super) fn desk(&mut self) -> &mut Desk {
        self.desk.as_mut().expect("a leader has one")
    }

    /// Whether this node leads in the newest epoch that the quorum has committed.
    pub(super) fn is_current(&self, env: &Env) -> bool {
        let state = env.oracle.partitions[self.index].state.as_ref();
        let epoch = self.desk.as_ref().map(|desk| desk.epoch);
        epoch.is_some() && epoch == state.map(|it| it.leader_epoch)
    }

    pub(super) fn answer(&self, host: &mut Host<'_>, caller: Caller, outcome: Outcome) {
        let message = Message::Answer {
            partition: caller.partition,
            id: caller.id,
            outcome: Box::new(outcome),
            is_current: self.is_current(host.env),
        };
        host.send(caller.party, message);
    }

    pub(super) fn send_replies(&mut self, host: &mut Host<'_>) {
        let mut replies = std::mem::take(&mut self.desk().replies);
        replies.retain_mut(|(caller, pending)| {
            (pending().map(|outcome| self.answer(host, *caller, outcome))).is_none()
        });
        self.desk().replies = replies;
    }

    pub(super) fn handle_call(
        &mut self,
        host: &mut Host<'_>,
        caller: Caller,
        call: Call,
    ) -> Checked {
        let (index, now_ms) = (self.index, host.env.now_ms);
        let Some(desk) = &mut self.desk else {
            self.answer(host, caller, Err(ErrorCode::NotLeaderOrFollower));
            return Ok(());
        };
        match (call, &mut desk.machine) {
            (Call::Marker(marker), _) if DATA.contains(&index) => {
                desk.gate.end(&marker, now_ms);
                return self.append_for(host, caller, marker.to_batch(now_ms));
            }
            (Call::Produce(author, sequence, value), _) => {
                let producer = author.producer;
                let guard = (desk.gate).guard(producer.id, producer.epoch, desk.epoch, now_ms);
                let is_trusted = author.protocol == TransactionProtocol::V1
                    && host.env.plan.omission == Some(Omission::Verification);
                let awaited = Awaited::Produce(caller, (author.clone(), sequence, value), guard);
                if !guard.needs_check || is_trusted {
                    return self.resume(host, awaited, Ok(()));
                }
                self.verify(host, author, awaited);
            }
            (Call::Commit(Some(author), request), Some(Machine::Groups(groups))) => {
                let ticket = groups.txn_commit_guard(author.producer);
                self.verify(host, author, Awaited::Commit(caller, request, ticket));
            }
            (call, _) => {
                if let Some(outcome) = desk.pass_on(host.env, caller, call) {
                    self.answer(host, caller, outcome);
                }
            }
        }
        Ok(())
    }

    fn verify(&mut self, host: &mut Host<'_>, author: Author, awaited: Awaited) {
        let add = TransactionRequest::Add {
            producer: author.producer,
            partitions: [(REPLICATED.0.into(), self.index as i32)].into(),
            protocol: TransactionProtocol::V2,
        };
        let call = match author.protocol {
            TransactionProtocol::V1 => Call::Verify(author, self.index),
            TransactionProtocol::V2 => Call::Transaction(author.id, add),
        };
        self.call(host, TRANSACTIONS, call, awaited);
    }

    /// Calls the leader of `partition`. It is given up on if there is none.
    pub(super) fn call(
        &mut self,
        host: &mut Host<'_>,
        partition: usize,
        call: Call,
        awaited: Awaited,
    ) {
        let caller = Caller {
            party: Party::Node(host.node),
            partition: self.index,
            id: host.env.new_id(),
        };
        let until_ms = host.env.now_ms + PATIENCE_MS;
        self.desk().awaited.insert(caller.id, (until_ms, awaited));
        if let Some(leader) = host
            .image
            .partition(partition_id(partition))
            .unwrap()
            .1
            .leader
        {
            let message = Message::Call {
                partition,
                caller,
                // A connection never repeats what it carries, and markers rely on that.
                may_be_duplicated: !matches!(call, Call::Marker(_)),
                call: Box::new(call),
            };
            host.send(Party::Node(leader), message);
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        host: &mut Host<'_>,
        id: u64,
        outcome: Outcome,
    ) -> Checked {
        let awaited = self.desk.as_mut().and_then(|desk| desk.awaited.remove(&id));
        awaited.map_or(Ok(()), |it| self.resume(host, it.1, outcome.map(drop)))
    }

    pub(super) fn give_up_on_calls(&mut self, host: &mut Host<'_>) -> Checked {
        let code = match host.env.plan.omission {
            Some(Omission::MarkerFencing) => ErrorCode::RequestTimedOut,
            _ => ErrorCode::NetworkException,
        };
        while let Some(first) = self.desk().awaited.first_entry()
            && first.get().0 <= host.env.now_ms
        {
            let awaited = first.remove().1;
            self.resume(host, awaited, Err(code))?;
        }
        Ok(())
    }

    fn resume(
        &mut self,
        host: &mut Host<'_>,
        awaited: Awaited,
        outcome: Result<(), ErrorCode>,
    ) -> Checked {
        let (desk, now) = (self.desk(), now(host.env));
        match (awaited, &mut desk.machine, outcome) {
            (Awaited::Marker(id, partition), Some(Machine::Transactions(coordinator)), _) => {
                if outcome.is_err() {
                    host.env.progress.note(Step::MarkerRepeated);
                }
                coordinator.marker_ended(&id, partition, outcome, now);
            }
            (Awaited::Produce(caller, (author, sequence, value), guard), _, _) => {
                let producer = author.producer;
                match outcome.and_then(|()| desk.gate.admit(producer.id, producer.epoch, &guard)) {
                    Err(code) => self.answer(host, caller, Err(code)),
                    Ok(()) => {
                        let batch = records::transactional(producer, sequence, value, now.wall_ms);
                        return self.append_for(host, caller, batch);
                    }
                }
            }
            (Awaited::Commit(caller, request, ticket), Some(Machine::Groups(groups)), Ok(())) => {
                let reply = reply(&mut desk.replies, caller, committed);
                let request = group::GroupRequest::TxnCommit(request, ticket, reply);
                groups.handle(&GROUP, request, now);
            }
            (Awaited::Commit(caller, ..), _, _) => {
                self.answer(host, caller, outcome.and(Err(ErrorCode::NotCoordinator)));
            }
            (Awaited::Marker(..), _, _) => unreachable!("they go with their coordinator"),
        }
        Ok(())
    }

    fn append_for(&mut self, host: &mut Host<'_>, caller: Caller, batch: ValidBatch) -> Checked {
        if let Err(code) = self.append(host, batch, Acks::All, |_| Waiter::Caller(caller))? {
            self.answer(host, caller, Err(code));
        }
        Ok(())
    }
}
