//! One batch of a producer: building it, giving it its sequence number, and splitting it. No I/O.

use std::time::Instant;

use bytes::Bytes;

use crate::client::Error;
use crate::protocol::ProducerId;
use crate::protocol::batch::{Batch, BatchBuilder, BatchHeader, HEADER_BYTES};
use crate::protocol::codec::MAX_DECOMPRESSED_BYTES;

const BUILT_HERE: &str = "the batch was built here";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProducerIdentity {
    pub id: ProducerId,
    pub epoch: i16,
    pub is_transactional: bool,
}

/// A batch's id and its [`ProducerBatch::first_record`], which tell the pieces of a split apart.
pub(super) type BatchKey = (u64, usize);

pub(super) enum BatchContents {
    Building(BatchBuilder),
    Sealed(Bytes),
}

pub(super) struct ProducerBatch {
    /// The pieces of a split batch all keep its id.
    pub id: u64,
    /// The index that its first record had before any split.
    pub first_record: usize,
    /// Whether no piece with the same id follows.
    pub is_last_piece: bool,
    pub contents: BatchContents,
    /// One for each record.
    pub tags: Vec<u64>,
    /// Its size before compression, which is what counts against the buffer.
    pub size_bytes: usize,
    pub opened_at: Instant,
    /// It takes no more records.
    pub full: bool,
    /// The identity that its sequence number belongs to.
    pub stamp: Option<ProducerIdentity>,
    /// An attempt failed with an unknown outcome.
    pub maybe_written: bool,
    pub outcome: Option<Result<Option<i64>, Error>>,
}

/// The sequence number `records` after `sequence`. It wraps around to 0.
pub(super) fn sequence_after(sequence: i32, records: usize) -> i32 {
    sequence.wrapping_add(records as i32) & i32::MAX
}

impl ProducerBatch {
    pub fn new(id: u64, builder: BatchBuilder, tags: Vec<u64>, opened_at: Instant) -> Self {
        Self {
            id,
            first_record: 0,
            is_last_piece: true,
            contents: BatchContents::Building(builder),
            tags,
            size_bytes: 0,
            opened_at,
            full: false,
            stamp: None,
            maybe_written: false,
            outcome: None,
        }
    }

    pub fn key(&self) -> BatchKey {
        (self.id, self.first_record)
    }

    pub fn fail(&mut self, error: Error) {
        self.full = true;
        self.outcome = Some(Err(error.with_outcome_unknown(self.maybe_written)));
    }

    /// Closes it, with a new identity and base sequence if `stamp` has them. A buffer that
    /// compression has freed goes to `recycle`.
    pub fn seal(&mut self, stamp: Option<(ProducerIdentity, i32)>, recycle: impl FnOnce(Vec<u8>)) {
        let contents = std::mem::replace(&mut self.contents, BatchContents::Sealed(Bytes::new()));
        self.contents = BatchContents::Sealed(match (contents, stamp) {
            (BatchContents::Building(mut builder), stamp) => {
                if let Some((identity, sequence)) = stamp {
                    builder.set_producer(identity.id, identity.epoch, sequence);
                    if identity.is_transactional {
                        builder.set_transactional();
                    }
                }
                builder.finish_recycling(recycle)
            }
            (BatchContents::Sealed(bytes), Some((identity, sequence))) => {
                restamp(bytes, identity, sequence)
            }
            (BatchContents::Sealed(bytes), None) => bytes,
        });
        self.stamp = stamp.map(|(identity, _)| identity).or(self.stamp);
        self.full = true;
    }

    /// The sealed batch, as it is sent.
    pub fn bytes(&self) -> &Bytes {
        match &self.contents {
            BatchContents::Sealed(bytes) => bytes,
            BatchContents::Building(_) => unreachable!("the batch is sealed first"),
        }
    }

    /// A broker recognizes a retry only by the whole batch's sequence range, so one that may be in
    /// the log must stay whole.
    pub fn can_split(&self) -> bool {
        self.tags.len() > 1 && !self.maybe_written && self.size_bytes <= MAX_DECOMPRESSED_BYTES
    }

    /// Splits a sealed batch into pieces of about `max_bytes` at most. Each record keeps its
    /// sequence number, and the pieces' `size_bytes` add up to the batch's.
    pub fn split(self, max_bytes: usize) -> Vec<Self> {
        let (batch, mut scratch) = (Batch::parse(self.bytes()).expect(BUILT_HERE), Vec::new());
        let mut records = batch.records(&mut scratch).expect(BUILT_HERE);
        let count = self.tags.len();
        let per_piece = count.div_ceil(self.bytes().len().div_ceil(max_bytes));
        let size_before = |index: usize| self.size_bytes * index / count;
        let piece = |(start, tags): (usize, &[u64])| {
            let mut builder = BatchBuilder::new(batch.header.compression().expect(BUILT_HERE));
            for record in records.by_ref().take(tags.len()) {
                let record = record.expect(BUILT_HERE);
                let headers = Vec::from_iter(record.headers());
                builder.push(record.timestamp_ms, record.key, record.value, &headers);
            }
            let end = start + tags.len();
            let mut piece = Self {
                first_record: self.first_record + start,
                is_last_piece: self.is_last_piece && end == count,
                size_bytes: size_before(end) - size_before(start),
                ..Self::new(self.id, builder, tags.to_vec(), self.opened_at)
            };
            let sequence = sequence_after(batch.header.base_sequence, start);
            piece.seal(self.stamp.map(|identity| (identity, sequence)), drop);
            piece
        };
        let starts = (0..).step_by(per_piece);
        starts.zip(self.tags.chunks(per_piece)).map(piece).collect()
    }
}

fn restamp(bytes: Bytes, identity: ProducerIdentity, base_sequence: i32) -> Bytes {
    let mut bytes = Vec::from(bytes);
    let mut header = BatchHeader {
        producer_id: identity.id,
        producer_epoch: identity.epoch,
        base_sequence,
        ..BatchHeader::parse(&bytes).expect(BUILT_HERE)
    };
    header.seal(&bytes[HEADER_BYTES..]);
    bytes[..HEADER_BYTES].copy_from_slice(&header.encode());
    bytes.into()
}
