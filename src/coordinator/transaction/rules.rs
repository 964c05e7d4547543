//! What each request does to one transactional id, as functions from its stored state to the next.

use super::record::{TransactionMetadata, TransactionState};
use super::{TopicPartitionSet, TransactionProtocol, TransactionRequest};
use crate::coordinator::ProducerIdAndEpoch;
use crate::protocol::{ErrorCode, ProducerId};

pub(super) enum Step {
    /// Nothing changes, and the request has succeeded.
    Done(ProducerIdAndEpoch),
    /// The request has succeeded once this is stored.
    Store(TransactionMetadata),
    /// The request is looked at again once this transaction has been aborted.
    Abort(TransactionMetadata),
    /// The request is looked at again once the markers are written.
    Wait,
}

pub(super) fn decide(
    stored: Option<&TransactionMetadata>,
    request: &TransactionRequest,
    now_ms: i64,
) -> Result<Step, ErrorCode> {
    let known = || stored.ok_or(ErrorCode::InvalidProducerIdMapping);
    match *request {
        TransactionRequest::Init {
            timeout_ms,
            current,
            unused_id,
        } => init(stored, timeout_ms, current, unused_id, now_ms),
        TransactionRequest::Add {
            producer,
            ref partitions,
            protocol,
        } => known()?.add(producer, partitions, protocol, now_ms),
        TransactionRequest::End {
            producer,
            commit,
            protocol: TransactionProtocol::V1,
            ..
        } => known()?.end_keeping_epoch(producer, commit),
        TransactionRequest::End {
            producer,
            commit,
            protocol: TransactionProtocol::V2,
            unused_id,
        } => known()?.end_raising_epoch(producer, commit, unused_id, now_ms),
    }
}

fn init(
    stored: Option<&TransactionMetadata>,
    timeout_ms: i32,
    current: Option<ProducerIdAndEpoch>,
    unused_id: ProducerId,
    now_ms: i64,
) -> Result<Step, ErrorCode> {
    let producer = match stored {
        // Also for a producer whose id has expired.
        None => first_epoch(unused_id),
        Some(stored) => {
            let holder = stored.holder();
            let is_repeat = current.is_some() && current == stored.predecessor;
            if current.is_some_and(|it| it != holder) && !is_repeat {
                return Err(ErrorCode::ProducerFenced);
            }
            match stored.state {
                TransactionState::Ongoing => return Ok(Step::Abort(stored.fenced(current))),
                state if state.is_ending() => return Ok(Step::Wait),
                _ if is_repeat && holder.epoch < i16::MAX => holder,
                _ if holder.has_epochs_left() => next_epoch(holder),
                _ => first_epoch(unused_id),
            }
        }
    };
    Ok(Step::Store(TransactionMetadata {
        producer,
        predecessor: current,
        next_id: None,
        timeout_ms,
        state: TransactionState::Empty,
        partitions: TopicPartitionSet::new(),
        updated_ms: now_ms,
        started_ms: -1,
        protocol: TransactionProtocol::V1,
        marker_epoch: stored.map_or(0, |it| it.marker_epoch),
    }))
}

impl TransactionMetadata {
    /// The id and epoch that the client is to use.
    pub(super) fn holder(&self) -> ProducerIdAndEpoch {
        self.next_id.map_or(self.producer, first_epoch)
    }

    pub(super) fn check(&self, producer: ProducerIdAndEpoch) -> Result<(), ErrorCode> {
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
        producer: ProducerIdAndEpoch,
        partitions: &TopicPartitionSet,
        protocol: TransactionProtocol,
        now_ms: i64,
    ) -> Result<Step, ErrorCode> {
        self.check(producer)?;
        let is_ongoing = self.state == TransactionState::Ongoing;
        if self.state.is_ending() {
            return Ok(Step::Wait);
        }
        if is_ongoing && partitions.is_subset(&self.partitions) {
            return Ok(Step::Done(producer));
        }
        Ok(Step::Store(Self {
            // The client has shown that it knows its epoch.
            predecessor: None,
            state: TransactionState::Ongoing,
            partitions: &self.partitions | partitions,
            started_ms: if is_ongoing { self.started_ms } else { now_ms },
            protocol,
            ..self.clone()
        }))
    }

    fn end_keeping_epoch(
        &self,
        producer: ProducerIdAndEpoch,
        commit: bool,
    ) -> Result<Step, ErrorCode> {
        self.check(producer)?;
        match self.state {
            TransactionState::Ongoing => Ok(Step::Store(Self {
                state: prepared(commit),
                protocol: TransactionProtocol::V1,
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
        producer: ProducerIdAndEpoch,
        commit: bool,
        unused_id: Option<ProducerId>,
        now_ms: i64,
    ) -> Result<Step, ErrorCode> {
        if self.predecessor == Some(producer) && self.state != TransactionState::Empty {
            // It has timed out. Clients can recover from this code, and not from INVALID_TXN_STATE.
            if commit && self.protocol == TransactionProtocol::V1 {
                return Err(ErrorCode::ProducerFenced);
            }
            return match self.repeat_end(commit)? {
                // A time-out took the last epoch.
                Step::Done(holder) if holder.epoch == i16::MAX => Ok(Step::Store(Self {
                    producer: first_epoch(unused_id.ok_or(ErrorCode::ProducerFenced)?),
                    ..self.clone()
                })),
                step => Ok(step),
            };
        }
        self.check(producer)?;
        let started_ms = match self.state {
            TransactionState::Ongoing => self.started_ms,
            state if state.is_ending() => return Ok(Step::Wait),
            _ if commit => return Err(ErrorCode::InvalidTxnState),
            // The client cannot know whether a Produce that failed began a transaction, or still may.
            _ => now_ms,
        };
        let next_id = match producer.has_epochs_left() {
            true => None,
            false => Some(unused_id.ok_or(ErrorCode::CoordinatorNotAvailable)?),
        };
        Ok(Step::Store(Self {
            producer: next_epoch(producer),
            predecessor: Some(producer),
            next_id,
            state: prepared(commit),
            started_ms,
            protocol: TransactionProtocol::V2,
            ..self.clone()
        }))
    }

    fn repeat_end(&self, commit: bool) -> Result<Step, ErrorCode> {
        match (self.state, commit) {
            (TransactionState::PrepareCommit, true) | (TransactionState::PrepareAbort, false) => {
                Ok(Step::Wait)
            }
            (TransactionState::CompleteCommit, true) | (TransactionState::CompleteAbort, false) => {
                Ok(Step::Done(self.producer))
            }
            _ => Err(ErrorCode::InvalidTxnState),
        }
    }

    /// Aborts an ongoing transaction under an epoch that no client has. `heir` may ask for it.
    pub(super) fn fenced(&self, heir: Option<ProducerIdAndEpoch>) -> Self {
        Self {
            producer: next_epoch(self.producer),
            predecessor: heir,
            state: TransactionState::PrepareAbort,
            protocol: TransactionProtocol::V1,
            ..self.clone()
        }
    }

    pub(super) fn complete(&mut self, now_ms: i64) {
        self.producer = self.holder();
        self.next_id = None;
        self.state = match self.state {
            TransactionState::PrepareCommit => TransactionState::CompleteCommit,
            _ => TransactionState::CompleteAbort,
        };
        self.partitions.clear();
        self.updated_ms = now_ms;
    }
}

fn prepared(commit: bool) -> TransactionState {
    match commit {
        true => TransactionState::PrepareCommit,
        false => TransactionState::PrepareAbort,
    }
}

fn first_epoch(id: ProducerId) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { id, epoch: 0 }
}

fn next_epoch(producer: ProducerIdAndEpoch) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch {
        epoch: producer.epoch.saturating_add(1),
        ..producer
    }
}
