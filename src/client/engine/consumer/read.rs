//! Returns fetched records to the caller, as views of the buffers that received them.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::{Buf, Bytes};

use super::super::cluster::LinkId;
use super::super::open_batch::OpenBatch;
use super::aborts::AbortedTransactions;
use super::headers::end_of;
use super::{ConsumerEngine, PartitionSlot};
use crate::client::{Error, ErrorKind, JumpCause, Record};
use crate::protocol::batch::{Batch, BatchError, BatchHeader, NO_TIMESTAMP};

/// What one reply held for one partition.
pub(super) struct CompletedFetch {
    pub slot: usize,
    pub generation: u32,
    /// The epoch of the leader that sent the response.
    pub leader_epoch: i32,
    /// The batches that have not been opened yet. They are whole.
    pub bytes: Bytes,
    /// What is wrong with the batch that followed them.
    pub fault: Option<BatchError>,
    pub aborts: Option<AbortedTransactions>,
    pub ends_reply_of: Option<LinkId>,
}

#[derive(Default)]
pub(super) struct FetchBuffer {
    pub completed_fetches: VecDeque<CompletedFetch>,
    /// A batch of the first completed fetch.
    open: Option<OpenBatch>,
    /// The open batch's records, if they were compressed.
    scratch: Vec<u8>,
}

/// The result of [`FetchBuffer::open_next`].
enum NextBatch {
    Batch,
    /// The records from this offset to the new position are lost.
    LostFrom(i64),
    EndOfFetch,
}

impl FetchBuffer {
    /// Takes the first batch off the first completed fetch, and leaves it open if it has records from the
    /// slot's `position` on. If it has none, the slot moves past it.
    fn open_next(
        &mut self,
        slot: &mut PartitionSlot,
        position: i64,
    ) -> Result<NextBatch, BatchError> {
        let CompletedFetch {
            leader_epoch,
            bytes,
            fault,
            aborts,
            ..
        } = &mut self.completed_fetches[0];
        if position >= slot.end {
            return Ok(NextBatch::EndOfFetch);
        }
        if bytes.is_empty() {
            return fault.take().map_or(Ok(NextBatch::EndOfFetch), Err);
        }
        let batch = Batch::parse(bytes)?;
        batch.verify_checksum()?;
        let mut header = batch.header;
        if header.base_offset.0 >= slot.end {
            // Compaction has removed what lay before the end.
            slot.position = Some(slot.end);
            return Ok(NextBatch::EndOfFetch);
        }
        let mut unread_bytes = 0;
        let is_aborted = aborts.as_mut().is_some_and(|aborts| aborts.hides(&batch));
        if !is_aborted && !header.is_control() && header.record_count > 0 {
            let mut records = batch.records(&mut self.scratch)?;
            // A fetch from the middle of a batch brings the whole of it.
            while records
                .clone()
                .next()
                .transpose()?
                .is_some_and(|record| record.offset.0 < position)
            {
                records.next();
                header.record_count -= 1;
            }
            unread_bytes = records.unread_bytes();
        }
        // The CRC does not cover a batch's epoch, so one that cannot be right is ignored.
        if (slot.last_epoch..=*leader_epoch).contains(&header.leader_epoch.0) {
            slot.last_epoch = header.leader_epoch.0;
        }
        let next = match is_lost_range(&batch.header) && position < end_of(&header) {
            true => NextBatch::LostFrom(header.base_offset.0.max(position)),
            false => NextBatch::Batch,
        };
        if unread_bytes == 0 {
            slot.position = Some(end_of(&header).max(position));
        } else {
            self.open = Some(OpenBatch::new(header, bytes, unread_bytes)?);
        }
        bytes.advance(header.size_bytes());
        Ok(next)
    }
}

/// Whether `hayase repair` wrote the batch. One that compaction emptied keeps its largest timestamp.
fn is_lost_range(header: &BatchHeader) -> bool {
    header.record_count == 0
        && !header.has_producer_id()
        && (header.base_timestamp_ms, header.max_timestamp_ms) == (NO_TIMESTAMP, NO_TIMESTAMP)
}

/// Schedules a refetch of the slot's position. Returns the error, and whether this is its first
/// occurrence.
fn note_damage(slot: &mut PartitionSlot, topic: &str, fault: &BatchError) -> (Error, bool) {
    let position = slot.next_offset();
    let message = format!("cannot read offset {position}: {fault}");
    let error = Error::new(ErrorKind::Corrupt, message).at(topic, slot.partition);
    let is_new = slot.refetch_damaged(position, error.clone(), Instant::now());
    (error, is_new)
}

/// For a record inside the open batch.
fn malformed(slot: &mut PartitionSlot, topic: &str, fault: &BatchError) -> Error {
    slot.seek_offset = slot.next_offset();
    note_damage(slot, topic, fault).0
}

impl ConsumerEngine {
    /// Whether there is a record to take. An error is reported once.
    pub(in crate::client) fn has_record(&mut self) -> Result<bool, Error> {
        loop {
            if let Some(error) = self.errors.pop_front() {
                return Err(error);
            }
            let Some(completed) = self.buffer.completed_fetches.front() else {
                return Ok(false);
            };
            let index = completed.slot;
            let slot = &mut self.slots[index];
            if let Some(position) = slot
                .position
                .filter(|_| slot.generation == completed.generation)
            {
                if self
                    .buffer
                    .open
                    .as_ref()
                    .is_some_and(|open| open.header.record_count > 0)
                {
                    return Ok(true);
                }
                match self.buffer.open_next(slot, position) {
                    Ok(NextBatch::Batch) => continue,
                    Ok(NextBatch::LostFrom(from)) => {
                        let to = slot.next_offset();
                        self.report_jump(index, from, to, JumpCause::Lost);
                        continue;
                    }
                    Ok(NextBatch::EndOfFetch) => {}
                    Err(fault) => {
                        let topic = &self.cluster.topics[slot.topic].name;
                        let (error, is_new) = note_damage(slot, topic, &fault);
                        self.errors.extend(is_new.then_some(error));
                        self.cluster.wake();
                    }
                }
            }
            self.buffer.open = None;
            if let Some(link) = self
                .buffer
                .completed_fetches
                .pop_front()
                .and_then(|completed| completed.ends_reply_of)
            {
                self.sessions[link.0].unread_replies -= 1;
                self.cluster.wake();
            }
        }
    }

    /// The next record. Call only right after [`Self::has_record`] returned true.
    pub(in crate::client) fn take_record(&mut self) -> Result<Record<'_>, Error> {
        let OpenBatch {
            header,
            stored,
            unread_bytes,
        } = self.buffer.open.as_mut().expect("a batch is open");
        let slot = &mut self.slots[self.buffer.completed_fetches[0].slot];
        let topic = self.cluster.topics[slot.topic].name.as_str();
        let mut records = OpenBatch::records(*header, stored, &self.buffer.scratch, *unread_bytes);
        let fields = records
            .next()
            .expect("an open batch has records left")
            .map_err(|fault| malformed(slot, topic, &fault))?;
        header.record_count -= 1;
        *unread_bytes = records.unread_bytes();
        slot.position = Some(if header.record_count == 0 {
            end_of(header)
        } else {
            fields.offset.0.saturating_add(1)
        });
        Ok(Record {
            topic,
            partition: slot.partition,
            fields,
        })
    }

    /// Visits the records of one batch. Returns false if none is buffered.
    pub(crate) fn read_batch(&mut self, mut visit: impl FnMut(Record<'_>)) -> Result<bool, Error> {
        if !self.has_record()? {
            return Ok(false);
        }
        let OpenBatch {
            header,
            stored,
            unread_bytes,
        } = self.buffer.open.take().expect("a batch is open");
        let slot = &mut self.slots[self.buffer.completed_fetches[0].slot];
        let partition = slot.partition;
        let topic = self.cluster.topics[slot.topic].name.as_str();
        for fields in OpenBatch::records(header, &stored, &self.buffer.scratch, unread_bytes) {
            let fields = fields.map_err(|fault| malformed(slot, topic, &fault))?;
            slot.position = Some(fields.offset.0.saturating_add(1));
            visit(Record {
                topic,
                partition,
                fields,
            });
        }
        slot.position = Some(end_of(&header));
        Ok(true)
    }
}
