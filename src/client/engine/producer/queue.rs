//! One partition's batches, from their first record to their outcome. No I/O.
//!
//! The rules that keep an idempotent producer's records in order, and each of them once:
//! - A batch keeps its producer id and sequence through every retry, so the broker knows it again.
//! - Only the oldest five unsettled batches are ever sent, as a broker remembers five.
//! - After a failure nothing is sent until all that is in flight has come back. Sending then
//!   starts again at the oldest batch.
//! - A broker that knows nothing of a producer accepts any sequence, so a second batch could
//!   overtake a refused first one. Batches go one at a time until one has been acknowledged.
//! - When the broker cannot continue the sequence, the partition starts again under a new producer
//!   id. A batch that may be in the log under the old one is not sent again: it fails, with its
//!   outcome unknown.
//! - A batch that is too large is split, unless it may be in the log. Its pieces cover the same
//!   sequence numbers, so the batches behind it stay as they are.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::super::cluster::{LinkId, RETRY_BACKOFF};
use super::super::topics::TopicKey;
use super::batch::{BatchKey, ProducerBatch, ProducerIdentity, sequence_after};
use crate::client::config::RETRY_WINDOW;
use crate::client::{Error, ErrorKind};
use crate::protocol::ErrorCode;

/// How long the broker is assumed to keep this producer's state after an acknowledgement. Far below
/// `producer.id.expiration.ms`.
const PRODUCER_STATE_LIFETIME: Duration = Duration::from_secs(30);

pub(super) struct PartitionQueue {
    pub topic: TopicKey,
    pub partition: i32,
    pub batches: VecDeque<ProducerBatch>,
    /// Whether the queue is in the engine's `listed`.
    pub listed: bool,
    /// The number of the last transaction that wrote here, and the partition's place in it.
    pub transaction: (u64, usize),
    /// How many batches from the front have been sent since the last rewind.
    sent: usize,
    in_flight: usize,
    link: LinkId,
    /// After a failure, when to send again.
    retry_at: Option<Instant>,
    obstacle: Option<Error>,
    identity: Option<ProducerIdentity>,
    next_sequence: i32,
    /// Why the broker cannot continue the present identity's sequence.
    sequence_error: Option<Error>,
    acknowledged_at: Option<Instant>,
    /// Half the size of the smallest batch that was too large. A larger one is split before it is
    /// sent, so that only a few are refused.
    max_batch_bytes: usize,
}

impl PartitionQueue {
    pub fn new(topic: TopicKey, partition: i32) -> Self {
        Self {
            topic,
            partition,
            batches: VecDeque::new(),
            listed: false,
            transaction: (0, 0),
            sent: 0,
            in_flight: 0,
            link: LinkId::ANY,
            retry_at: None,
            obstacle: None,
            identity: None,
            next_sequence: 0,
            sequence_error: None,
            acknowledged_at: None,
            max_batch_bytes: usize::MAX,
        }
    }

    pub fn has_identity(&self) -> bool {
        self.identity.is_some()
    }

    /// Starts again from sequence 0. The queue must be empty.
    pub fn forget_identity(&mut self) {
        (self.identity, self.next_sequence, self.acknowledged_at) = (None, 0, None);
    }

    /// The batch to send next, if the rules allow one on `link`. `Err` says when to ask again.
    pub fn next(
        &mut self,
        link: LinkId,
        idempotent: bool,
        now: Instant,
    ) -> Result<Option<&ProducerBatch>, Instant> {
        // Settled batches count towards the window too: the broker remembers them in place of older ones.
        while self
            .batches
            .get(self.sent)
            .is_some_and(|batch| batch.outcome.is_some())
        {
            self.sent += 1;
        }
        if self.in_flight > 0 {
            let remembered = self
                .acknowledged_at
                .is_some_and(|at| now < at + PRODUCER_STATE_LIFETIME);
            let may_pipeline = !idempotent || (remembered && self.sent < RETRY_WINDOW);
            if !may_pipeline || link != self.link || self.retry_at.is_some() {
                return Ok(None);
            }
        } else if let Some(at) = self.retry_at {
            if now < at {
                return Err(at);
            }
            self.retry_at = None;
        }
        Ok(self.batches.get(self.sent))
    }

    /// Marks the batch that [`Self::next`] gave as in flight, and returns its key and bytes.
    /// `fresh` is the identity to take if the partition has none. A buffer that compression has
    /// freed goes to `recycle`.
    pub fn send(
        &mut self,
        link: LinkId,
        fresh: Option<ProducerIdentity>,
        recycle: impl FnOnce(Vec<u8>),
    ) -> (BatchKey, Bytes) {
        self.identity = self.identity.or(fresh);
        let batch = &mut self.batches[self.sent];
        let stamp = self
            .identity
            .filter(|identity| batch.stamp != Some(*identity))
            .map(|identity| {
                let sequence = self.next_sequence;
                self.next_sequence = sequence_after(sequence, batch.tags.len());
                (identity, sequence)
            });
        batch.seal(stamp, recycle);
        let (index, max_bytes) = (self.sent, self.max_batch_bytes);
        while self.batches[index].bytes().len() > max_bytes && self.batches[index].can_split() {
            let whole = self.batches.remove(index).expect("it is there");
            for piece in whole.split(max_bytes).into_iter().rev() {
                self.batches.insert(index, piece);
            }
        }
        (self.sent, self.in_flight, self.link) = (index + 1, self.in_flight + 1, link);
        let batch = &self.batches[index];
        (batch.key(), batch.bytes().clone())
    }

    /// Applies the outcome of one attempt. Returns a producer id that must not be used again, and
    /// why.
    pub fn settle(
        &mut self,
        key: BatchKey,
        attempt: Result<Option<i64>, Error>,
        now: Instant,
    ) -> Option<(ProducerIdentity, Error)> {
        self.in_flight -= 1;
        let index = self.batches.iter().position(|batch| batch.key() == key)?;
        let oldest = self
            .batches
            .iter()
            .take(index)
            .all(|batch| batch.outcome.is_some());
        let batch = &mut self.batches[index];
        match attempt {
            Ok(offset) => {
                batch.outcome = Some(Ok(offset));
                (self.acknowledged_at, self.obstacle) = (Some(now), None);
            }
            Err(error) if error.refused_with() == Some(ErrorCode::DuplicateSequenceNumber) => {
                batch.outcome = Some(Ok(None));
            }
            Err(error) => {
                batch.maybe_written |= may_have_written(&error);
                let out_of_sequence = batch.stamp.is_some() && is_about_sequence(&error);
                // Behind an unsettled batch, a sequence error is only a consequence of that batch's
                // failure.
                if out_of_sequence && oldest {
                    self.sequence_error = Some(error.clone());
                }
                if error.refused_with() == Some(ErrorCode::MessageTooLarge) && batch.can_split() {
                    self.max_batch_bytes = self.max_batch_bytes.min(batch.bytes().len() / 2);
                } else if !out_of_sequence && !error.is_transient() {
                    batch.fail(error);
                } else if oldest {
                    self.obstacle = Some(error);
                }
                self.retry_at = Some(now + RETRY_BACKOFF);
                self.acknowledged_at = None;
            }
        }
        if self.in_flight > 0 || self.retry_at.is_none() {
            return None;
        }
        self.sent = 0;
        let cause = self.sequence_error.take()?;
        for batch in self
            .batches
            .iter_mut()
            .filter(|batch| batch.outcome.is_none() && batch.maybe_written)
        {
            batch.fail(Error::refusal(
                ErrorCode::OutOfOrderSequenceNumber,
                Some("the broker cannot tell whether it has this batch"),
            ));
        }
        self.next_sequence = 0;
        Some((self.identity.take()?, cause))
    }

    /// Fails the batches that were opened `timeout` ago, and returns when the next one expires.
    /// Attempts in flight complete first, bounded by the request timeout.
    pub fn expire(
        &mut self,
        timeout: Duration,
        now: Instant,
        obstacle: Option<&Error>,
    ) -> Option<Instant> {
        if self.in_flight > 0 {
            return None;
        }
        for batch in self
            .batches
            .iter_mut()
            .filter(|batch| batch.outcome.is_none())
        {
            if now < batch.opened_at + timeout {
                return Some(batch.opened_at + timeout);
            }
            batch.fail(Error::timeout(
                "delivering a batch",
                obstacle.or(self.obstacle.as_ref()),
            ));
        }
        None
    }

    /// Fails every waiting batch with an error that is not retriable.
    pub fn abandon(&mut self, error: &Error) {
        if self.in_flight == 0 {
            let waiting = self
                .batches
                .iter_mut()
                .filter(|batch| batch.outcome.is_none());
            waiting.for_each(|batch| batch.fail(error.clone()));
        }
    }

    /// The oldest batch, if it has its outcome.
    pub fn pop_settled(&mut self) -> Option<ProducerBatch> {
        let batch = self.batches.pop_front_if(|batch| batch.outcome.is_some())?;
        self.sent = self.sent.saturating_sub(1);
        Some(batch)
    }
}

fn is_about_sequence(error: &Error) -> bool {
    use ErrorCode::{InvalidProducerEpoch, OutOfOrderSequenceNumber, UnknownProducerId};
    matches!(
        error.refused_with(),
        Some(OutOfOrderSequenceNumber | UnknownProducerId | InvalidProducerEpoch)
    )
}

/// Only refusals that brokers make before they append rule a write out. NOT_LEADER_OR_FOLLOWER is
/// not one: a leader also says it of a batch that was still being replicated when it stepped down.
fn may_have_written(error: &Error) -> bool {
    use ErrorCode::*;
    let before_append = matches!(
        error.refused_with(),
        Some(
            CorruptMessage
                | UnknownTopicOrPartition
                | MessageTooLarge
                | InvalidTopicException
                | RecordListTooLarge
                | NotEnoughReplicas
                | InvalidRequiredAcks
                | TopicAuthorizationFailed
                | ClusterAuthorizationFailed
                | InvalidTimestamp
                | UnsupportedForMessageFormat
                | UnsupportedCompressionType
                | InvalidRecord
        )
    );
    let never_sent = matches!(
        error.kind(),
        ErrorKind::Unsupported | ErrorKind::Authentication
    );
    !(before_append || is_about_sequence(error) || never_sent)
}
