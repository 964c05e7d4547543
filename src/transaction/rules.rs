//! What each request does to one transactional id, as functions from its stored state to the next.

use super::record::{State, Transaction};
use super::{Partitions, Producer, Protocol, Request};
use crate::protocol::{ErrorCode, ProducerId};

pub(super) enum Step {
    /// Nothing changes, and the request has succeeded.
    Done(Producer),
    /// The request has succeeded once this is stored.
    Store(Transaction),
    /// The request is looked at again once this transaction has been aborted.
    Abort(Transaction),
    /// The request is looked at again once the markers are written.
    Wait,
}

pub(super) fn decide(
    stored: Option<&Transaction>,
    request: &Request,
    now_ms: i64,
) -> Result<Step, ErrorCode> {
    let known = || stored.ok_or(ErrorCode::InvalidProducerIdMapping);
    match *request {
        Request::Init {
            timeout_ms,
            current,
            spare,
        } => init(stored, timeout_ms, current, spare, now_ms),
        Request::Add {
            producer,
            ref partitions,
            protocol,
        } => known()?.add(producer, partitions, protocol, now_ms),
        Request::End {
            producer,
            commit,
            protocol: Protocol::First,
            ..
        } => known()?.end_keeping_epoch(producer, commit),
        Request::End {
            producer,
            commit,
            protocol: Protocol::Second,
            spare,
        } => known()?.end_raising_epoch(producer, commit, spare, now_ms),
    }
}

fn init(
    stored: Option<&Transaction>,
    timeout_ms: i32,
    current: Option<Producer>,
    spare: ProducerId,
    now_ms: i64,
) -> Result<Step, ErrorCode> {
    let producer = match stored {
        // Also for a producer whose id has expired.
        None => first_epoch(spare),
        Some(stored) => {
            let holder = stored.holder();
            let is_repeat = current.is_some() && current == stored.predecessor;
            if current.is_some_and(|it| it != holder) && !is_repeat {
                return Err(ErrorCode::ProducerFenced);
            }
            match stored.state {
                State::Ongoing => return Ok(Step::Abort(stored.fenced(current))),
                state if state.is_ending() => return Ok(Step::Wait),
                _ if is_repeat && holder.epoch < i16::MAX => holder,
                _ if holder.has_epochs_left() => next_epoch(holder),
                _ => first_epoch(spare),
            }
        }
    };
    Ok(Step::Store(Transaction {
        producer,
        predecessor: current,
        next_id: None,
        timeout_ms,
        state: State::Empty,
        partitions: Partitions::new(),
        updated_ms: now_ms,
        started_ms: -1,
        protocol: Protocol::First,
        marker_epoch: stored.map_or(0, |it| it.marker_epoch),
    }))
}

impl Transaction {
    /// The id and epoch that the client is to use.
    pub(super) fn holder(&self) -> Producer {
        self.next_id.map_or(self.producer, first_epoch)
    }

    pub(super) fn check(&self, producer: Producer) -> Result<(), ErrorCode> {
        let holder = self.holder();
        if producer.id != holder.id {
            Err(ErrorCode::InvalidProducerIdMapping)
        } else if producer.epoch != holder.epoch || producer.epoch == i16::MAX {
            Err(ErrorCode::ProducerFenced)
        } else {
            Ok(())
        }
    }

    fn add(
        &self,
        producer: Producer,
        partitions: &Partitions,
        protocol: Protocol,
        now_ms: i64,
    ) -> Result<Step, ErrorCode> {
        self.check(producer)?;
        let is_ongoing = self.state == State::Ongoing;
        if self.state.is_ending() {
            return Ok(Step::Wait);
        }
        if is_ongoing && partitions.is_subset(&self.partitions) {
            return Ok(Step::Done(producer));
        }
        Ok(Step::Store(Self {
            // The client has shown that it knows its epoch.
            predecessor: None,
            state: State::Ongoing,
            partitions: &self.partitions | partitions,
            started_ms: if is_ongoing { self.started_ms } else { now_ms },
            protocol,
            ..self.clone()
        }))
    }

    fn end_keeping_epoch(&self, producer: Producer, commit: bool) -> Result<Step, ErrorCode> {
        self.check(producer)?;
        match self.state {
            State::Ongoing => Ok(Step::Store(Self {
                state: prepared(commit),
                protocol: Protocol::First,
                ..self.clone()
            })),
            // Only a write shows that no successor has begun the transaction that is meant.
            _ => match self.repeat_end(commit)? {
                Step::Done(_) => Ok(Step::Store(self.clone())),
                step => Ok(step),
            },
        }
    }

    fn end_raising_epoch(
        &self,
        producer: Producer,
        commit: bool,
        spare: Option<ProducerId>,
        now_ms: i64,
    ) -> Result<Step, ErrorCode> {
        if self.predecessor == Some(producer) && self.state != State::Empty {
            // It has timed out. Clients can recover from this code, and not from INVALID_TXN_STATE.
            if commit && self.protocol == Protocol::First {
                return Err(ErrorCode::ProducerFenced);
            }
            return match self.repeat_end(commit)? {
                // A time-out took the last epoch.
                Step::Done(holder) if holder.epoch == i16::MAX => Ok(Step::Store(Self {
                    producer: first_epoch(spare.ok_or(ErrorCode::ProducerFenced)?),
                    ..self.clone()
                })),
                step => Ok(step),
            };
        }
        self.check(producer)?;
        let started_ms = match self.state {
            State::Ongoing => self.started_ms,
            state if state.is_ending() => return Ok(Step::Wait),
            _ if commit => return Err(ErrorCode::InvalidTxnState),
            // The client cannot know whether a Produce that failed began a transaction, or still may.
            _ => now_ms,
        };
        let next_id = match producer.has_epochs_left() {
            true => None,
            false => Some(spare.ok_or(ErrorCode::CoordinatorNotAvailable)?),
        };
        Ok(Step::Store(Self {
            producer: next_epoch(producer),
            predecessor: Some(producer),
            next_id,
            state: prepared(commit),
            started_ms,
            protocol: Protocol::Second,
            ..self.clone()
        }))
    }

    fn repeat_end(&self, commit: bool) -> Result<Step, ErrorCode> {
        match (self.state, commit) {
            (State::PrepareCommit, true) | (State::PrepareAbort, false) => Ok(Step::Wait),
            (State::CompleteCommit, true) | (State::CompleteAbort, false) => {
                Ok(Step::Done(self.producer))
            }
            _ => Err(ErrorCode::InvalidTxnState),
        }
    }

    /// Aborts an ongoing transaction under an epoch that no client has. `heir` may ask for it.
    pub(super) fn fenced(&self, heir: Option<Producer>) -> Self {
        Self {
            producer: next_epoch(self.producer),
            predecessor: heir,
            state: State::PrepareAbort,
            protocol: Protocol::First,
            ..self.clone()
        }
    }

    pub(super) fn complete(&mut self, now_ms: i64) {
        self.producer = self.holder();
        self.next_id = None;
        self.state = match self.state {
            State::PrepareCommit => State::CompleteCommit,
            _ => State::CompleteAbort,
        };
        self.partitions.clear();
        self.updated_ms = now_ms;
    }
}

fn prepared(commit: bool) -> State {
    match commit {
        true => State::PrepareCommit,
        false => State::PrepareAbort,
    }
}

fn first_epoch(id: ProducerId) -> Producer {
    Producer { id, epoch: 0 }
}

fn next_epoch(producer: Producer) -> Producer {
    Producer {
        epoch: producer.epoch.saturating_add(1),
        ..producer
    }
}
