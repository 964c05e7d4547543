//! The transactions in a log: open, ended but above the high watermark, and aborted. No I/O. Unlike
//! the producer state, this state is updated only after a write, so it is never ahead of the log
//! end.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use bytes::{Buf, BufMut};
use foldhash::HashMap;

use super::index::Fingerprint;
use crate::protocol::batch::{BatchHeader, Marker};
use crate::protocol::crc::{crc32c, crc32c_append};
use crate::protocol::{Offset, ProducerId};

pub const TXNINDEX: &str = "txnindex";

/// A batch's role in its producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TxnRole {
    /// The batch is not transactional, or compaction has emptied it.
    None,
    Records,
    End {
        commit: bool,
        coordinator_epoch: i32,
    },
}

impl TxnRole {
    /// `records` is read only for a control batch.
    pub fn of(header: &BatchHeader, records: &[u8]) -> Self {
        if !header.is_transactional() || !header.has_producer_id() || header.record_count == 0 {
            return Self::None;
        }
        match header.is_control() {
            false => Self::Records,
            true => Marker::parse(header, records).map_or(Self::None, |marker| Self::End {
                commit: marker.commit,
                coordinator_epoch: marker.coordinator_epoch,
            }),
        }
    }
}

/// An entry of a `.txnindex` file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTxn {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    /// The offset of the abort marker.
    pub last_offset: Offset,
    /// No transaction that ends later starts below this.
    pub last_stable_offset: Offset,
}

impl AbortedTxn {
    pub const BYTES: usize = 34;
    const VERSION: i16 = 0;

    pub(super) fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut out = &mut bytes[..];
        out.put_i16(Self::VERSION);
        out.put_i64(self.producer_id.0);
        out.put_i64(self.first_offset.0);
        out.put_i64(self.last_offset.0);
        out.put_i64(self.last_stable_offset.0);
        bytes
    }

    /// `None` if `bytes` are not one entry of the known version.
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        (bytes.len() == Self::BYTES && bytes.get_i16() == Self::VERSION).then(|| Self {
            producer_id: ProducerId(bytes.get_i64()),
            first_offset: Offset(bytes.get_i64()),
            last_offset: Offset(bytes.get_i64()),
            last_stable_offset: Offset(bytes.get_i64()),
        })
    }
}

/// The aborted transactions whose markers are in one segment. There is at least one.
#[derive(Debug)]
pub(super) struct AbortIndex {
    pub segment: Offset,
    pub entries: Vec<AbortedTxn>,
    crc: u32,
    /// How many entries are in the file. `synced` is how many of those are durable.
    pub written: usize,
    pub synced: usize,
    /// The file may have bytes after the `written` entries.
    pub has_trailing_bytes: bool,
}

impl AbortIndex {
    /// Parses the prefix of a file that `fingerprint` describes. `None` if the prefix differs.
    pub fn from_prefix(segment: Offset, file: &[u8], fingerprint: Fingerprint) -> Option<Self> {
        let count = fingerprint.entries as usize;
        let bytes = file.get(..count * AbortedTxn::BYTES)?;
        let entries = bytes.chunks(AbortedTxn::BYTES).map(AbortedTxn::parse);
        (crc32c(bytes) == fingerprint.crc).then_some(Self {
            segment,
            entries: entries.collect::<Option<_>>()?,
            crc: fingerprint.crc,
            written: count,
            synced: count,
            has_trailing_bytes: file.len() > bytes.len(),
        })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            entries: self.entries.len() as u32,
            crc: self.crc,
        }
    }

    pub fn is_written(&self) -> bool {
        self.written == self.entries.len() && !self.has_trailing_bytes
    }
}

#[derive(Debug, Default)]
pub(super) struct Transactions {
    open: HashMap<ProducerId, Offset>,
    open_starts: BTreeSet<Offset>,
    /// Ended transactions whose markers may be above the high watermark, each from first offset to
    /// marker. Both bounds ascend: a range inside a later one cannot lower the last stable offset,
    /// and is dropped.
    pub unreplicated: VecDeque<Range<Offset>>,
    /// In segment order.
    pub aborted: VecDeque<AbortIndex>,
    /// False only if every index is fully written. It saves each append a pass over the indexes.
    pub may_be_unwritten: bool,
    /// The end of the last transactional batch or marker that was appended or recovered.
    pub written_end: Offset,
}

impl Transactions {
    pub fn begin(&mut self, id: ProducerId, first_offset: Offset) {
        self.open.entry(id).or_insert_with(|| {
            self.open_starts.insert(first_offset);
            first_offset
        });
    }

    /// The open transactions' producers and first offsets.
    pub fn open(&self) -> impl Iterator<Item = (ProducerId, Offset)> {
        self.open.iter().map(|(id, start)| (*id, *start))
    }

    /// Applies a batch that has been appended to `segment`.
    pub fn record(&mut self, segment: Offset, header: &BatchHeader, role: TxnRole) {
        let (producer_id, offset) = (header.producer_id, header.base_offset);
        if role != TxnRole::None {
            self.written_end = header.last_offset() + 1;
        }
        let commit = match role {
            TxnRole::None => return,
            TxnRole::Records => return self.begin(producer_id, offset),
            TxnRole::End { commit, .. } => commit,
        };
        let Some(first_offset) = self.open.remove(&producer_id) else {
            return;
        };
        self.open_starts.remove(&first_offset);
        while (self
            .unreplicated
            .pop_back_if(|last| last.start > first_offset))
        .is_some()
        {}
        self.unreplicated.push_back(first_offset..offset);
        if !commit {
            let earliest_open = self.open_starts.first().copied();
            let aborted = AbortedTxn {
                producer_id,
                first_offset,
                last_offset: offset,
                last_stable_offset: earliest_open.unwrap_or(offset + 1),
            };
            self.push_aborted(segment, aborted);
        }
    }

    pub fn push_aborted(&mut self, segment: Offset, aborted: AbortedTxn) {
        let last = self.aborted.pop_back_if(|last| last.segment == segment);
        let mut index = last.unwrap_or(AbortIndex {
            segment,
            entries: Vec::new(),
            crc: 0,
            written: 0,
            synced: 0,
            has_trailing_bytes: false,
        });
        index.crc = crc32c_append(index.crc, &aborted.encode());
        index.entries.push(aborted);
        self.aborted.push_back(index);
        self.may_be_unwritten = true;
    }

    /// The lowest first offset of a transaction that is open or whose marker is not below the high
    /// watermark. Without one, the high watermark.
    pub fn last_stable_offset(&mut self, high_watermark: Offset) -> Offset {
        while (self
            .unreplicated
            .pop_front_if(|first| first.end < high_watermark))
        .is_some()
        {}
        let unreplicated = self.unreplicated.front().map(|first| &first.start);
        let unstable = unreplicated.into_iter().chain(self.open_starts.first());
        unstable.fold(high_watermark, |lowest, start| lowest.min(*start))
    }

    /// The aborted transactions whose markers are at `offset` or later, in the markers' order.
    pub fn aborted_from(&self, offset: Offset) -> impl Iterator<Item = &AbortedTxn> {
        let is_early = move |aborted: &AbortedTxn| aborted.last_offset < offset;
        let first = (self.aborted).partition_point(|at| at.entries.last().is_none_or(is_early));
        let indexes = self.aborted.range(first..);
        indexes.flat_map(move |at| &at.entries[at.entries.partition_point(is_early)..])
    }

    pub fn index_of(&mut self, segment: Offset) -> Option<&mut AbortIndex> {
        let found = self.aborted.binary_search_by_key(&segment, |at| at.segment);
        self.aborted.get_mut(found.ok()?)
    }

    /// Drops the aborts of the segments before `segment`, whose aborted records have been removed.
    pub fn forget_aborts_before(&mut self, segment: Offset) {
        while (self.aborted.pop_front_if(|first| first.segment < segment)).is_some() {}
    }
}
