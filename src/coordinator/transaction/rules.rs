//! The state transitions of one transactional id, as pure functions of its stored state and a
//! request.

use super::record::{TransactionMetadata, TransactionState};
use super::{TopicPartitionSet, TransactionProtocol, TransactionRequest};
use crate::coordinator::ProducerIdAndEpoch;
use crate::protocol::{ErrorCode, ProducerId};

pub(super) enum Transition {
    /// Nothing changes, and the request has succeeded.
    Done(ProducerIdAndEpoch),
    /// The request has succeeded once this is stored.
    Store(TransactionMetadata),
    /// Abort this transaction, and then evaluate the request again.
    Abort(TransactionMetadata),
    /// Evaluate the request again once the markers are written.
    Wait,
}

pub(super) fn decide(
    stored: Option<&TransactionMetadata>,
    request: &TransactionRequest,
    now_ms: i64,
) -> Result<Transition, ErrorCode> {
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
        } => known()?.end_bumping_epoch(producer, commit, unused_id, now_ms),
    }
}

fn init(
    stored: Option<&TransactionMetadata>,
    timeout_ms: i32,
    current: Option<ProducerIdAndEpoch>,
    unused_id: ProducerId,
    now_ms: i64,
) -> Result<Transition, ErrorCode> {
    let producer = match stored {
        // Also for a producer whose id has expired.
        None => first_epoch(unused_id),
        Some(stored) => {
            let client_producer = stored.client_producer();
            let is_retry = current.is_some() && current == stored.previous_producer;
            if current.is_some_and(|it| it != client_producer) && !is_retry {
                return Err(ErrorCode::ProducerFenced);
            }
            match stored.state {
                TransactionState::Ongoing => return Ok(Transition::Abort(stored.fenced(current))),
                state if state.is_ending() => return Ok(Transition::Wait),
                _ if is_retry && client_producer.epoch < i16::MAX => client_producer,
                _ if client_producer.has_epochs_left() => next_epoch(client_producer),
                _ => first_epoch(unused_id),
            }
        }
    };
    Ok(Transition::Store(TransactionMetadata {
        producer,
        previous_producer: current,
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
    pub(super) fn client_producer(&self) -> ProducerIdAndEpoch {
        self.next_id.map_or(self.producer, first_epoch)
    }

    pub(super) fn check(&self, producer: ProducerIdAndEpoch) -> Result<(), ErrorCode> {
        let client_producer = self.client_producer();
        if producer.id != client_producer.id {
            Err(ErrorCode::InvalidProducerIdMapping)
        } else if producer.epoch != client_producer.epoch || producer.epoch == i16::MAX {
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
    ) -> Result<Transition, ErrorCode> {
        self.check(producer)?;
        let is_ongoing = self.state == TransactionState::Ongoing;
        if self.state.is_ending() {
            return Ok(Transition::Wait);
        }
        if is_ongoing && partitions.is_subset(&self.partitions) {
            return Ok(Transition::Done(producer));
        }
        Ok(Transition::Store(Self {
            // The client has shown that it knows its epoch.
            previous_producer: None,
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
    ) -> Result<Transition, ErrorCode> {
        self.check(producer)?;
        match self.state {
            TransactionState::Ongoing => Ok(Transition::Store(Self {
                state: prepared(commit),
                protocol: TransactionProtocol::V1,
                ..self.clone()
            })),
            // A retry needs a write too. Otherwise a deposed coordinator could mistake the end of a
            // transaction that its successor began for a retry.
            _ => match self.retry_end(commit)? {
                Transition::Done(_) => Ok(Transition::Store(self.clone())),
                step => Ok(step),
            },
        }
    }

    fn end_bumping_epoch(
        &self,
        producer: ProducerIdAndEpoch,
        commit: bool,
        unused_id: Option<ProducerId>,
        now_ms: i64,
    ) -> Result<Transition, ErrorCode> {
        if self.previous_producer == Some(producer) && self.state != TransactionState::Empty {
            // The transaction timed out. Clients recover from PRODUCER_FENCED here, but not from
            // INVALID_TXN_STATE.
            if commit && self.protocol == TransactionProtocol::V1 {
                return Err(ErrorCode::ProducerFenced);
            }
            return match self.retry_end(commit)? {
                // A timeout took the last epoch.
                Transition::Done(client_producer) if client_producer.epoch == i16::MAX => {
                    Ok(Transition::Store(Self {
                        producer: first_epoch(unused_id.ok_or(ErrorCode::ProducerFenced)?),
                        ..self.clone()
                    }))
                }
                step => Ok(step),
            };
        }
        self.check(producer)?;
        let started_ms = match self.state {
            TransactionState::Ongoing => self.started_ms,
            state if state.is_ending() => return Ok(Transition::Wait),
            _ if commit => return Err(ErrorCode::InvalidTxnState),
            // The client cannot know whether a Produce that failed began a transaction, or still may.
            _ => now_ms,
        };
        let next_id = match producer.has_epochs_left() {
            true => None,
            false => Some(unused_id.ok_or(ErrorCode::CoordinatorNotAvailable)?),
        };
        Ok(Transition::Store(Self {
            producer: next_epoch(producer),
            previous_producer: Some(producer),
            next_id,
            state: prepared(commit),
            started_ms,
            protocol: TransactionProtocol::V2,
            ..self.clone()
        }))
    }

    fn retry_end(&self, commit: bool) -> Result<Transition, ErrorCode> {
        match (self.state, commit) {
            (TransactionState::PrepareCommit, true) | (TransactionState::PrepareAbort, false) => {
                Ok(Transition::Wait)
            }
            (TransactionState::CompleteCommit, true) | (TransactionState::CompleteAbort, false) => {
                Ok(Transition::Done(self.producer))
            }
            _ => Err(ErrorCode::InvalidTxnState),
        }
    }

    /// Aborts an ongoing transaction under a bumped epoch that no client has. Only `successor` may then
    /// obtain that epoch.
    pub(super) fn fenced(&self, successor: Option<ProducerIdAndEpoch>) -> Self {
        Self {
            producer: next_epoch(self.producer),
            previous_producer: successor,
            state: TransactionState::PrepareAbort,
            protocol: TransactionProtocol::V1,
            ..self.clone()
        }
    }

    pub(super) fn complete(&mut self, now_ms: i64) {
        self.producer = self.client_producer();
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
