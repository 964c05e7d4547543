//! Handing fetched records over, as views of the buffers that they arrived in.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::super::cluster::Link;
use super::aborts::Aborts;
use super::{ConsumerCore, State};
use crate::client::{Error, ErrorKind, Record};
use crate::protocol::batch::{Batch, BatchError, BatchHeader, Compression, HEADER_BYTES, Records};

/// What one reply held for one partition.
pub(super) struct Chunk {
    pub slot: usize,
    pub generation: u32,
    /// The batches that have not been opened yet.
    pub bytes: Bytes,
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

impl Reader {
    /// Takes the first batch off the first chunk, and leaves it open if it has records from
    /// `position` on. If it has none, `position` moves past it. False at the chunk's end.
    fn open_next(&mut self, position: &mut i64) -> Result<bool, BatchError> {
        let Chunk { bytes, aborts, .. } = &mut self.chunks[0];
        let batch = match Batch::parse(bytes) {
            // The broker cuts a reply at its size limit, and the next fetch starts at this batch.
            Err(BatchError::Truncated) => return Ok(false),
            parsed => parsed?,
        };
        batch.verify_checksum()?;
        let mut header = batch.header;
        let mut unread_bytes = 0;
        let is_aborted = aborts.as_mut().is_some_and(|aborts| aborts.hides(&batch));
        if !is_aborted && !header.is_control() && header.record_count > 0 {
            let mut records = batch.records(&mut self.scratch)?;
            // A fetch from the middle of a batch brings the whole of it.
            while records
                .clone()
                .next()
                .transpose()?
                .is_some_and(|record| record.offset.0 < *position)
            {
                records.next();
                header.record_count -= 1;
            }
            unread_bytes = records.unread_bytes();
        }
        if unread_bytes == 0 {
            *position = end_of(&header).max(*position);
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
        Ok(true)
    }
}

fn end_of(header: &BatchHeader) -> i64 {
    header.last_offset().0.saturating_add(1)
}

fn corrupt(position: Option<i64>, fault: &BatchError) -> Error {
    Error::new(
        ErrorKind::Corrupt,
        format!("cannot read offset {}: {fault}", position.unwrap_or(-1)),
    )
}

impl ConsumerCore {
    /// Whether there is a record to take. An error is reported once, and stops its partition.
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
                .as_mut()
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
                match self.reader.open_next(position) {
                    Ok(true) => continue,
                    Ok(false) => {}
                    Err(fault) => {
                        let error = corrupt(slot.position, &fault);
                        self.stop(index, error);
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
            .map_err(|fault| {
                slot.enter(State::Stopped);
                corrupt(slot.position, &fault).at(topic, slot.partition)
            })?;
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
            let fields = fields.map_err(|fault| {
                slot.enter(State::Stopped);
                corrupt(slot.position, &fault).at(topic, partition)
            })?;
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
