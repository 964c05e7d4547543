//! Handing fetched records over, as views of the buffers that they arrived in.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::{Buf, Bytes};

use super::super::cluster::Link;
use super::aborts::Aborts;
use super::headers::end_of;
use super::{ConsumerCore, Slot};
use crate::client::{Error, ErrorKind, JumpCause, Record};
use crate::protocol::batch::{
    Batch, BatchError, BatchHeader, Compression, HEADER_BYTES, NO_TIMESTAMP, Records,
};

/// What one reply held for one partition.
pub(super) struct Chunk {
    pub slot: usize,
    pub generation: u32,
    /// Of the leader that sent it.
    pub leader_epoch: i32,
    /// The batches that have not been opened yet. They are whole.
    pub bytes: Bytes,
    /// What is wrong with the batch that followed them.
    pub fault: Option<BatchError>,
    pub aborts: Option<Aborts>,
    pub ends_reply_of: Option<Link>,
}

/// A batch of the first chunk that has passed its checksum and has records left to hand over.
struct OpenBatch {
    /// Its count is that of the records left.
    header: BatchHeader,
    /// The records, unless they were compressed.
    stored: Option<Bytes>,
    unread_bytes: usize,
}

impl OpenBatch {
    fn records<'a>(
        header: BatchHeader,
        stored: &'a Option<Bytes>,
        scratch: &'a [u8],
        unread_bytes: usize,
    ) -> Records<'a> {
        let plain = stored.as_deref().unwrap_or(scratch);
        Records::new(header, &plain[plain.len() - unread_bytes..])
    }
}

#[derive(Default)]
pub(super) struct Reader {
    pub chunks: VecDeque<Chunk>,
    open: Option<OpenBatch>,
    /// The open batch's records, if they were compressed.
    scratch: Vec<u8>,
}

/// What [`Reader::open_next`] came upon.
enum Next {
    Batch,
    /// The records from this offset to the new position are lost.
    LostFrom(i64),
    EndOfChunk,
}

impl Reader {
    /// Takes the first batch off the first chunk, and leaves it open if it has records from the
    /// slot's `position` on. If it has none, the slot moves past it.
    fn open_next(&mut self, slot: &mut Slot, position: i64) -> Result<Next, BatchError> {
        let Chunk {
            leader_epoch,
            bytes,
            fault,
            aborts,
            ..
        } = &mut self.chunks[0];
        if position >= slot.end {
            return Ok(Next::EndOfChunk);
        }
        if bytes.is_empty() {
            return fault.take().map_or(Ok(Next::EndOfChunk), Err);
        }
        let batch = Batch::parse(bytes)?;
        batch.verify_checksum()?;
        let mut header = batch.header;
        if header.base_offset.0 >= slot.end {
            // Compaction has removed what lay before the end.
            slot.position = Some(slot.end);
            return Ok(Next::EndOfChunk);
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
            true => Next::LostFrom(header.base_offset.0.max(position)),
            false => Next::Batch,
        };
        if unread_bytes == 0 {
            slot.position = Some(end_of(&header).max(position));
        } else {
            let stored = (header.compression()? == Compression::None)
                .then(|| bytes.slice(HEADER_BYTES..header.size_bytes()));
            self.open = Some(OpenBatch {
                header,
                stored,
                unread_bytes,
            });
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

/// Has the slot fetch its position again. Returns the error, and whether it is new.
fn note_damage(slot: &mut Slot, topic: &str, fault: &BatchError) -> (Error, bool) {
    let position = slot.next_offset();
    let message = format!("cannot read offset {position}: {fault}");
    let error = Error::new(ErrorKind::Corrupt, message).at(topic, slot.partition);
    let is_new = slot.refetch_damaged(position, error.clone(), Instant::now());
    (error, is_new)
}

/// For a record inside the open batch.
fn malformed(slot: &mut Slot, topic: &str, fault: &BatchError) -> Error {
    slot.sought = slot.next_offset();
    note_damage(slot, topic, fault).0
}

impl ConsumerCore {
    /// Whether there is a record to take. An error is reported once.
    pub(in crate::client) fn has_record(&mut self) -> Result<bool, Error> {
        loop {
            if let Some(error) = self.errors.pop_front() {
                return Err(error);
            }
            let Some(chunk) = self.reader.chunks.front() else {
                return Ok(false);
            };
            let index = chunk.slot;
            let slot = &mut self.slots[index];
            if let Some(position) = slot
                .position
                .filter(|_| slot.generation == chunk.generation)
            {
                if self
                    .reader
                    .open
                    .as_ref()
                    .is_some_and(|open| open.header.record_count > 0)
                {
                    return Ok(true);
                }
                match self.reader.open_next(slot, position) {
                    Ok(Next::Batch) => continue,
                    Ok(Next::LostFrom(from)) => {
                        let to = slot.next_offset();
                        self.report_jump(index, from, to, JumpCause::Lost);
                        continue;
                    }
                    Ok(Next::EndOfChunk) => {}
                    Err(fault) => {
                        let topic = &self.cluster.topics[slot.topic].name;
                        let (error, is_new) = note_damage(slot, topic, &fault);
                        self.errors.extend(is_new.then_some(error));
                        self.cluster.wake();
                    }
                }
            }
            self.reader.open = None;
            if let Some(link) = self
                .reader
                .chunks
                .pop_front()
                .and_then(|chunk| chunk.ends_reply_of)
            {
                self.sessions[link.0].unread_replies -= 1;
                self.cluster.wake();
            }
        }
    }

    /// The next record. Call it only when [`Self::has_record`] has just said so.
    pub(in crate::client) fn take_record(&mut self) -> Result<Record<'_>, Error> {
        let OpenBatch {
            header,
            stored,
            unread_bytes,
        } = self.reader.open.as_mut().expect("a batch is open");
        let slot = &mut self.slots[self.reader.chunks[0].slot];
        let topic = self.cluster.topics[slot.topic].name.as_str();
        let mut records = OpenBatch::records(*header, stored, &self.reader.scratch, *unread_bytes);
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

    /// Hands over the records of one batch. False if none is buffered.
    pub(crate) fn read_batch(&mut self, mut visit: impl FnMut(Record<'_>)) -> Result<bool, Error> {
        if !self.has_record()? {
            return Ok(false);
        }
        let OpenBatch {
            header,
            stored,
            unread_bytes,
        } = self.reader.open.take().expect("a batch is open");
        let slot = &mut self.slots[self.reader.chunks[0].slot];
        let partition = slot.partition;
        let topic = self.cluster.topics[slot.topic].name.as_str();
        for fields in OpenBatch::records(header, &stored, &self.reader.scratch, unread_bytes) {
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
