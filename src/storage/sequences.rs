//! Every rule on the sequence numbers and epochs of idempotent producers. No I/O.
//!
//! | The producer is | Rule |
//! |---|---|
//! | Known to the log | [`check`]: is the batch new, a duplicate, or out of order? |
//! | Known, and reuses sequence numbers | [`PossibleRetry::resolve`], given the stored batch |
//! | Unknown | [`UnknownProducerRules::check`]: could the batch overtake an earlier one? |
//!
//! They stand in `storage` because the log applies the first between the batches of one write.

use super::appended::Appended;
use super::producers::{Producer, SeenBatch};
use super::transactions::TxnRole;
use crate::protocol::batch::{BatchHeader, TimestampType, ValidBatch};
use crate::protocol::{ErrorCode, Offset};
use crate::safety_rule::SafetyRule;

/// How long a producer is told to retry if it may no longer have the missing batch.
pub(crate) const HOLD_MS: i64 = 5000;
/// The same if nothing suggests that a batch is missing. Producers that have expired wait this long.
pub(crate) const SHORT_HOLD_MS: i64 = 1000;
/// The lowest held batch is waited for this long after it was last sent. Its producer may have given
/// it up, or another leader may have stored it.
pub(crate) const LOWEST_TIMEOUT_MS: i64 = 60_000;
/// Clients' default `request.timeout.ms`, for which a batch can hang at an old leader.
const REQUEST_TIMEOUT_MS: i64 = 30_000;

/// How far `to` is after `from`, or before it if negative. Sequence numbers wrap at 31 bits.
pub(super) fn sequence_distance(from: i32, to: i32) -> i32 {
    (to.wrapping_sub(from) << 1) >> 1
}

/// Why a producer's state does not allow a batch.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ProducerError {
    #[error("the batch has sequence number {found}, and {expected} comes next")]
    OutOfOrderSequence { expected: i32, found: i32 },
    #[error("the producer's epoch {found} is older than its current one, {current}")]
    StaleProducerEpoch { current: i16, found: i16 },
    #[error("the coordinator's epoch {found} is older than the last marker's, {current}")]
    StaleCoordinatorEpoch { current: i32, found: i32 },
    #[error("the producer has an open transaction, and the batch is not part of it")]
    OutsideTransaction,
}

impl ProducerError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::OutOfOrderSequence { .. } => ErrorCode::OutOfOrderSequenceNumber,
            Self::StaleProducerEpoch { .. } => ErrorCode::InvalidProducerEpoch,
            Self::StaleCoordinatorEpoch { .. } => ErrorCode::TransactionCoordinatorFenced,
            Self::OutsideTransaction => ErrorCode::InvalidTxnState,
        }
    }
}

/// What a producer's batch is, if it is not refused.
pub(super) enum SequenceCheck {
    New,
    Duplicate(SeenBatch),
    /// Its sequence numbers have been used. Only the stored batch can tell whether for these records.
    PossibleRetry(Original),
}

/// The batch that used a possible retry's sequence numbers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Original {
    /// One of those that the producer state remembers.
    Recent(SeenBatch),
    /// An earlier one, which ends below this offset.
    Older { below: Offset },
}

/// An unknown producer may start at any sequence number, as in Kafka, since its state may have
/// expired. A coordinator's batches have no sequence numbers.
pub(super) fn check(
    producer: Option<&Producer>,
    batch: &ValidBatch,
    role: TxnRole,
) -> Result<SequenceCheck, ProducerError> {
    let (Some(producer), header) = (producer, &batch.header) else {
        return Ok(SequenceCheck::New);
    };
    check_epochs(producer, batch, role)?;
    if !header.has_sequence() {
        return Ok(SequenceCheck::New);
    }
    // A new epoch starts at sequence 0.
    let mut expected = 0;
    if header.producer_epoch == producer.epoch {
        match original_of(producer, header) {
            Some(Original::Recent(seen)) if has_checksum_of(&seen, batch) => {
                return Ok(SequenceCheck::Duplicate(seen));
            }
            Some(original) => return Ok(SequenceCheck::PossibleRetry(original)),
            None => expected = producer.next_sequence,
        }
    }
    match header.base_sequence {
        found if found != expected => Err(ProducerError::OutOfOrderSequence { expected, found }),
        _ if role == TxnRole::None && producer.transaction_start.is_some() => {
            Err(ProducerError::OutsideTransaction)
        }
        _ => Ok(SequenceCheck::New),
    }
}

/// Fences a producer or a transaction coordinator that has been replaced.
fn check_epochs(
    producer: &Producer,
    batch: &ValidBatch,
    role: TxnRole,
) -> Result<(), ProducerError> {
    let (current, found) = (producer.epoch, batch.header.producer_epoch);
    // A marker that should have raised the epoch, and has the open transaction's own, is a late
    // copy of the marker before (KIP-1228). The last epoch cannot be raised.
    let is_late_marker = batch.bumps_epoch
        && found == current
        && found < i16::MAX
        && producer.transaction_start.is_some();
    if found < current || is_late_marker {
        return Err(ProducerError::StaleProducerEpoch { current, found });
    }
    if let TxnRole::End {
        coordinator_epoch: found,
        ..
    } = role
        && let current = producer.coordinator_epoch()
        && found < current
    {
        return Err(ProducerError::StaleCoordinatorEpoch { current, found });
    }
    Ok(())
}

/// The batch that used these sequence numbers, if they can be one batch's.
///
/// While a batch hangs at an old leader, Java's producer has any number of later ones acknowledged
/// by the new leader. Told that its retry is out of order, it would repeat it until it expires.
fn original_of(producer: &Producer, header: &BatchHeader) -> Option<Original> {
    let last = header.last_sequence();
    let is_same = |seen: &&SeenBatch| {
        (seen.last_sequence, seen.last_offset_delta) == (last, header.last_offset_delta)
    };
    if let Some(seen) = producer.batches.iter().find(is_same) {
        return Some(Original::Recent(*seen));
    }
    let oldest = (producer.batches.first()).filter(|_| SafetyRule::OldRetries.holds())?;
    let age = sequence_distance(header.base_sequence, producer.next_sequence);
    let since = sequence_distance(last, oldest.last_sequence);
    ((1..=producer.consecutive_sequences).contains(&age) && since > oldest.last_offset_delta).then(
        || {
            let below = oldest.last_offset() + (1 - since).into();
            Original::Older { below }
        },
    )
}

/// Whether `batch` has the checksum of `seen`, as it is or once it has that one's append time.
fn has_checksum_of(seen: &SeenBatch, batch: &ValidBatch) -> bool {
    let stamped = || {
        let mut stamped = batch.clone();
        stamped.stamp_log_append_time(seen.max_timestamp_ms);
        stamped.header.crc
    };
    (seen.crc).is_some_and(|crc| crc == batch.header.crc || crc == stamped())
        || !SafetyRule::RetryChecksum.holds()
}

/// A batch whose sequence numbers have been used, and which memory alone does not show to be a retry.
#[derive(Clone, Debug)]
pub struct PossibleRetry {
    pub(super) batch: ValidBatch,
    pub(super) original: Original,
}

impl PossibleRetry {
    /// `stored` is what the log has under these sequence numbers. If this batch repeats it, gives its
    /// last offset, and the answer for when that is committed. Decompresses both, which can take long.
    pub fn resolve(
        &self,
        stored: Option<&ValidBatch>,
    ) -> Result<(Offset, Result<Appended, ErrorCode>), ErrorCode> {
        let stored = stored.filter(|it| self.repeats(it) || !SafetyRule::RetryVerification.holds());
        let header = &stored.ok_or(ErrorCode::OutOfOrderSequenceNumber)?.header;
        let is_stamped = header.timestamp_type() == TimestampType::LogAppendTime;
        let answer = match self.original {
            Original::Recent(_) => Ok(Appended::of(SeenBatch::of(header), is_stamped)),
            Original::Older { .. } => Err(ErrorCode::DuplicateSequenceNumber),
        };
        Ok((header.last_offset(), answer))
    }

    fn repeats(&self, stored: &ValidBatch) -> bool {
        let (sent, kept) = (&self.batch.header, &stored.header);
        let with_timestamps = match self.original {
            // Some clients stamp their records anew for each attempt.
            Original::Recent(_) if kept.record_count == sent.record_count => false,
            // The checksum covered the records that compaction has removed, and did not match.
            Original::Recent(seen) if seen.crc.is_some() => return false,
            Original::Recent(_) | Original::Older { .. } => true,
        };
        // Of a batch that compaction has emptied, only the header is left to compare.
        let has_other_time = kept.record_count == 0
            && kept.timestamp_type() == TimestampType::CreateTime
            && kept.max_timestamp_ms != sent.max_timestamp_ms;
        sent.is_transactional() == kept.is_transactional()
            && !has_other_time
            && self.batch.has_records_of(stored, with_timestamps)
    }
}

/// For an unknown producer in the second transaction protocol. Each of its transactions has an epoch
/// of its own, and so starts at sequence 0.
pub fn check_starts_at_zero(header: &BatchHeader) -> Result<(), ErrorCode> {
    match header.base_sequence {
        0 => Ok(()),
        _ => Err(ErrorCode::OutOfOrderSequenceNumber),
    }
}

/// What decides whether the batch of a producer that the log does not know may be its first.
///
/// If a producer's real first batch is rejected, those in flight behind it would overtake it. In a
/// cluster another broker may have rejected it, so any start above sequence 0 is held for a moment.
#[derive(Clone, Copy)]
pub struct UnknownProducerRules {
    /// `producer.id.expiration.ms`. After so long, the batch may have been stored and forgotten.
    pub expiration_ms: i64,
    /// Whether the log may have lost track of a producer sooner than that.
    pub forgets_early: bool,
    pub has_other_brokers: bool,
    /// When this broker took over from another leader, on the monotonic clock.
    pub leader_changed_ms: Option<i64>,
}

impl UnknownProducerRules {
    /// `rejected` is what this broker has noted for the producer and partition, and `may_have_dropped`
    /// says that a note may have been lost. An error comes with the note to keep.
    pub fn check(
        &self,
        header: &BatchHeader,
        rejected: impl Iterator<Item = MissingBatch>,
        may_have_dropped: bool,
        now_ms: i64,
    ) -> Result<(), (ErrorCode, MissingBatch)> {
        let is_current = |it: &MissingBatch| {
            it.epoch == header.producer_epoch && now_ms - it.rejected_ms < self.expiration_ms
        };
        let lowest = (rejected.filter(is_current))
            .min_by_key(|it| sequence_distance(header.base_sequence, it.sequence))
            .filter(|_| SafetyRule::RejectedFirstBatch.holds());
        let may_be_elsewhere = self.has_other_brokers && SafetyRule::FirstBatchElsewhere.holds();
        let unseen = (may_be_elsewhere || may_have_dropped).then(|| MissingBatch {
            sequence: 0,
            was_seen: false,
            ..MissingBatch::after_rejection(None, header, now_ms)
        });
        let Some(mut missing) = lowest
            .into_iter()
            .chain(unseen)
            .find(|it| it.precedes(header))
        else {
            return Ok(());
        };
        let code = self.hold(&mut missing, header.base_sequence, now_ms);
        code.map_or(Ok(()), |code| Err((code, missing)))
    }

    /// The error for a batch behind `missing`, or `None` if the wait for that one is over.
    ///
    /// OUT_OF_ORDER_SEQUENCE_NUMBER is fatal to librdkafka if it has nothing earlier to send. So where
    /// another leader may have stored the missing batch, the error is one that all clients retry.
    fn hold(&self, missing: &mut MissingBatch, sequence: i32, now_ms: i64) -> Option<ErrorCode> {
        if missing.was_seen && missing.sequence == 0 && !self.forgets_early {
            return Some(ErrorCode::OutOfOrderSequenceNumber);
        }
        let held = missing.held.get_or_insert(HeldBatches {
            since_ms: now_ms,
            lowest_sequence: sequence,
            lowest_sent_ms: now_ms,
        });
        let is_lowest = sequence_distance(held.lowest_sequence, sequence) <= 0;
        if !is_lowest && now_ms - held.lowest_sent_ms >= LOWEST_TIMEOUT_MS {
            missing.held = None;
            return self.hold(missing, sequence, now_ms);
        }
        if is_lowest {
            (held.lowest_sequence, held.lowest_sent_ms) = (sequence, now_ms);
        }
        let may_hang_at_old_leader = self.has_other_brokers
            && (self.leader_changed_ms).is_some_and(|at_ms| now_ms - at_ms < REQUEST_TIMEOUT_MS);
        let hold_ms = match missing.was_seen || may_hang_at_old_leader {
            true => HOLD_MS,
            false => SHORT_HOLD_MS,
        };
        let has_waited = now_ms - held.since_ms >= hold_ms;
        (!is_lowest || !has_waited).then_some(ErrorCode::NotEnoughReplicas)
    }
}

/// The lowest batch of an unknown producer that is not in the log, and that later ones must wait for.
#[derive(Clone, Copy)]
pub struct MissingBatch {
    epoch: i16,
    sequence: i32,
    /// False if this broker has not rejected it, and only presumes it.
    was_seen: bool,
    pub rejected_ms: i64,
    held: Option<HeldBatches>,
}

/// The later batches that have been told to retry.
#[derive(Clone, Copy)]
struct HeldBatches {
    since_ms: i64,
    lowest_sequence: i32,
    lowest_sent_ms: i64,
}

impl MissingBatch {
    /// What to note when the batch of `header` is rejected, given the note so far.
    pub fn after_rejection(earlier: Option<Self>, header: &BatchHeader, now_ms: i64) -> Self {
        earlier.filter(|it| it.precedes(header)).unwrap_or(Self {
            epoch: header.producer_epoch,
            sequence: header.base_sequence,
            was_seen: true,
            rejected_ms: now_ms,
            held: None,
        })
    }

    fn precedes(&self, header: &BatchHeader) -> bool {
        self.epoch == header.producer_epoch
            && sequence_distance(self.sequence, header.base_sequence) > 0
    }
}
