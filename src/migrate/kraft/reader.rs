//! Replays a snapshot and the segments after it. It treats their bytes as untrusted.

use super::control::{self, KraftVoter, SNAPSHOT_FOOTER, SNAPSHOT_HEADER, VOTERS};
use super::decode;
use super::error::KraftError;
use super::image::{KraftImage, kind};
use crate::protocol::batch::{Batch, BatchError, Compression, HEADER_BYTES, Records};
use crate::protocol::{LeaderEpoch, Offset};

/// No real log gets this long, and arithmetic on a lower offset cannot overflow.
const MAX_OFFSET: Offset = Offset(1 << 60);

/// One node's copy of the metadata. Kafka stores no high watermark, so the end may be uncommitted.
#[derive(Debug, Default)]
pub struct KraftLog {
    pub image: KraftImage,
    /// Empty under a static quorum.
    pub voters: Vec<KraftVoter>,
    /// The epoch of the last batch. An election compares this first, and then `end`.
    pub epoch: LeaderEpoch,
    pub end: Offset,
    /// Whether a batch of a segment has been applied.
    is_past_snapshot: bool,
    /// The records of a metadata transaction that has not ended, and so is not in `image`.
    transaction: Option<Vec<Vec<u8>>>,
}

impl KraftLog {
    /// The state in the snapshot whose name has this end offset and epoch.
    pub fn from_snapshot(
        mut bytes: &[u8],
        end: Offset,
        epoch: LeaderEpoch,
    ) -> Result<Self, KraftError> {
        let (mut log, mut control_types) = (Self::default(), Vec::new());
        while !bytes.is_empty() {
            let batch = checked_batch(bytes)?;
            bytes = &bytes[batch.bytes().len()..];
            control_types.push(log.apply_batch(&batch, Offset(i64::MIN))?);
        }
        let is_whole = matches!(
            control_types[..],
            [Some(SNAPSHOT_HEADER), .., Some(SNAPSHOT_FOOTER)]
        );
        if !is_whole || end > MAX_OFFSET {
            return Err(KraftError::inconsistent("it is not a whole snapshot"));
        }
        Ok(Self { end, epoch, ..log })
    }

    /// Applies the batches from `self.end` on. Only the last segment may end in a torn write.
    pub fn read_segment(&mut self, mut bytes: &[u8], is_last: bool) -> Result<(), KraftError> {
        while !bytes.is_empty() {
            let batch = match checked_batch(bytes) {
                Ok(batch) => batch,
                Err(_) if is_last && !has_later_batch(bytes) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            bytes = &bytes[batch.bytes().len()..];
            let header = batch.header;
            let is_of_earlier_epoch = header.leader_epoch < self.epoch;
            // Such a batch may be from a history that a fetched snapshot has replaced.
            if header.last_offset() < self.end || is_of_earlier_epoch && !self.is_past_snapshot {
                continue;
            }
            // The checksum does not cover the epoch.
            if is_of_earlier_epoch {
                let (offset, found, before) = (header.base_offset, header.leader_epoch, self.epoch);
                let problem = format!("offset {offset} has epoch {found}, after epoch {before}");
                return Err(KraftError::inconsistent(problem));
            }
            if header.base_offset > self.end || header.last_offset() > MAX_OFFSET {
                let (end, found) = (self.end, header.base_offset);
                let problem = format!("offset {end} should come next, not {found}");
                return Err(KraftError::inconsistent(problem));
            }
            self.apply_batch(&batch, self.end)?;
            self.is_past_snapshot = true;
            (self.epoch, self.end) = (header.leader_epoch, header.last_offset() + 1);
        }
        Ok(())
    }

    /// Applies the records at and after `from`. Returns the type of the first control record.
    fn apply_batch(&mut self, batch: &Batch<'_>, from: Offset) -> Result<Option<i16>, KraftError> {
        if batch.header.compression()? != Compression::None {
            return Err(KraftError::inconsistent("a batch is compressed"));
        }
        let mut first_type = None;
        for record in Records::new(batch.header, &batch.bytes()[HEADER_BYTES..]) {
            let record = record?;
            let value = record.value.unwrap_or_default();
            if record.offset < from {
                continue;
            }
            if !batch.header.is_control() {
                self.apply(value)?;
                continue;
            }
            let control_type = control::type_of(record.key.unwrap_or_default())?;
            first_type.get_or_insert(control_type);
            if control_type == VOTERS {
                self.voters = control::read_voters(value)?;
            }
        }
        Ok(first_type)
    }

    fn apply(&mut self, value: &[u8]) -> Result<(), KraftError> {
        match (decode::open(value)?.0, &mut self.transaction) {
            (kind::BEGIN_TRANSACTION, None) => self.transaction = Some(Vec::new()),
            (kind::ABORT_TRANSACTION, Some(_)) => self.transaction = None,
            (kind::END_TRANSACTION, Some(_)) => {
                for value in self.transaction.take().into_iter().flatten() {
                    self.image.apply(&value)?;
                }
            }
            (kind::BEGIN_TRANSACTION | kind::ABORT_TRANSACTION | kind::END_TRANSACTION, _) => {
                let problem = "the records that begin and end transactions do not pair up";
                return Err(KraftError::inconsistent(problem));
            }
            (_, Some(held)) => held.push(value.to_vec()),
            (_, None) => self.image.apply(value)?,
        }
        Ok(())
    }
}

fn checked_batch(bytes: &[u8]) -> Result<Batch<'_>, BatchError> {
    let batch = Batch::parse(bytes)?;
    batch.verify_checksum().map(|()| batch)
}

/// Whether a good batch follows the bad one at the start of `bytes`. Kafka fsyncs this log as it
/// writes, so the bad batch is then damage, and may have been committed.
fn has_later_batch(bytes: &[u8]) -> bool {
    (1..bytes.len()).any(|at| {
        // A base offset's first byte is 0, which rules out most positions without a checksum.
        bytes[at] == 0 && checked_batch(&bytes[at..]).is_ok()
    })
}
