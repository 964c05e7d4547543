//! The catalogue of a tiered partition: which of its segments are in the remote store.
//!
//! It is part of the metadata, so it is as safe as the quorum, and a new leader knows it without the
//! store. The segments follow each other with no gap and no overlap.

use std::fmt;
use std::ops::Bound::{Excluded, Unbounded};

use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::record::{self, Record};
use crate::protocol::{LeaderEpoch, Offset, PartitionId};

/// In a whole cluster. It keeps the largest snapshot within one message between nodes.
pub const MAX_REMOTE_SEGMENTS: usize = 500_000;

/// Names the folder of one upload. No two uploads have the same, so no object is ever overwritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SegmentName {
    /// The first offset that the segment serves.
    pub from: Offset,
    pub generation: u32,
    pub random: u64,
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:020}-{}-{:016x}",
            self.from.0, self.generation, self.random
        )
    }
}

impl SegmentName {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let name = Self {
            from: Offset(parts.next()?.parse().ok()?),
            generation: parts.next()?.parse().ok()?,
            random: u64::from_str_radix(parts.next()?, 16).ok()?,
        };
        (name.to_string() == text).then_some(name)
    }
}

/// Its JSON is part of the stored manifests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteSegment {
    pub name: SegmentName,
    pub end: Offset,
    pub size_bytes: u64,
    /// The time from which retention counts its age. No record has a later timestamp.
    pub newest_ms: i64,
    /// Its leader epochs, each with its first offset here.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    /// Whether it comes with the producers' state at `end`.
    pub has_snapshot: bool,
    /// The folder of the topic that it was restored from, until it has been copied from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

impl RemoteSegment {
    pub(super) fn to_record(&self, id: PartitionId) -> record::RemoteSegment {
        record::RemoteSegment {
            topic: id.topic.0.into_bytes(),
            index: id.index,
            from: self.name.from.0,
            generation: self.name.generation,
            random: self.name.random,
            end: self.end.0,
            size_bytes: self.size_bytes,
            newest_ms: self.newest_ms,
            epochs: self.epochs.iter().map(|it| (it.0.0, it.1.0)).collect(),
            has_snapshot: self.has_snapshot,
            source: self.source.clone(),
        }
    }

    fn from_record(record: &record::RemoteSegment) -> Self {
        let epochs = (record.epochs.iter()).map(|it| (LeaderEpoch(it.0), Offset(it.1)));
        Self {
            name: SegmentName {
                from: Offset(record.from),
                generation: record.generation,
                random: record.random,
            },
            end: Offset(record.end),
            size_bytes: record.size_bytes,
            newest_ms: record.newest_ms,
            epochs: epochs.collect(),
            has_snapshot: record.has_snapshot,
            source: record.source.clone(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RemoteChange {
    /// Segments that follow each other, and begin at or above the log's end. If above, the earlier
    /// ones go.
    Add(Vec<RemoteSegment>),
    /// Raises the log start.
    Trim(Offset),
    /// A restored segment is now in the topic's own folder.
    Copied(SegmentName),
}

/// What the remote store has of one partition of a topic that is restored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RestoredLog {
    pub generation: u32,
    pub start: Offset,
    pub segments: Vec<RemoteSegment>,
}

impl RestoredLog {
    /// Above that of every record: a client ignores metadata that is older than a record it has seen.
    pub(super) fn next_epoch(&self) -> LeaderEpoch {
        let epochs = self.segments.iter().flat_map(|it| &it.epochs);
        LeaderEpoch(epochs.map(|it| it.0.0.saturating_add(1)).max().unwrap_or(0))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RemoteLog {
    /// Rises each time that tiering is turned off, after which the same offsets may be uploaded again.
    pub generation: u32,
    /// The start of the whole log. It and `end` never fall within a generation.
    pub start: Offset,
    /// The offset at which the next upload begins.
    pub end: Offset,
    pub size_bytes: u64,
    /// By their ends.
    segments: RedBlackTreeMapSync<Offset, RemoteSegment>,
    /// The end of each leader epoch's records.
    epoch_ends: RedBlackTreeMapSync<LeaderEpoch, Offset>,
    /// How many segments have a `source`.
    pub uncopied: usize,
}

impl RemoteLog {
    pub fn len(&self) -> usize {
        self.segments.size()
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// The segments that end above `offset`, oldest first.
    pub fn segments_from(&self, offset: Offset) -> impl Iterator<Item = &RemoteSegment> {
        (self.segments.range((Excluded(offset), Unbounded))).map(|(_, segment)| segment)
    }

    pub fn segments(&self) -> impl Iterator<Item = &RemoteSegment> {
        self.segments.values()
    }

    pub fn segment(&self, name: SegmentName) -> Option<&RemoteSegment> {
        self.segments_from(name.from)
            .next()
            .filter(|it| it.name == name)
    }

    /// Whether this upload is not in the log, and can never be added. That holds for every later state
    /// too, so a broker with old metadata cannot delete too much.
    pub fn is_obsolete(&self, name: SegmentName) -> bool {
        (name.generation, name.from) < (self.generation, self.end) && self.segment(name).is_none()
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let mut epochs = self.segments_from(offset).next()?.epochs.iter();
        Some(epochs.rfind(|it| it.1 <= offset)?.0)
    }

    /// The largest epoch up to `epoch` that has records here, and their end.
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        let found = self.epoch_ends.range(..=epoch).next_back();
        found.map_or((epoch, self.start), |(epoch, end)| (*epoch, *end))
    }

    pub(super) fn insert(&mut self, record: &record::RemoteSegment) {
        let segment = RemoteSegment::from_record(record);
        self.remove(segment.end);
        let ends = (segment.epochs.iter().skip(1).map(|it| it.1)).chain([segment.end]);
        for (&(epoch, _), end) in segment.epochs.iter().zip(ends) {
            if self.epoch_ends.get(&epoch) < Some(&end) {
                self.epoch_ends.insert_mut(epoch, end);
            }
        }
        self.end = self.end.max(segment.end);
        self.size_bytes += segment.size_bytes;
        self.uncopied += usize::from(segment.source.is_some());
        self.segments.insert_mut(segment.end, segment);
        self.forget_below_start();
    }

    fn remove(&mut self, end: Offset) {
        if let Some(segment) = self.segments.get(&end) {
            self.size_bytes -= segment.size_bytes;
            self.uncopied -= usize::from(segment.source.is_some());
            self.segments.remove_mut(&end);
        }
    }

    pub(super) fn set_bounds(&mut self, bounds: &record::RemoteBounds) {
        if bounds.generation != self.generation {
            *self = Self::default();
        }
        self.generation = bounds.generation;
        (self.start, self.end) = (Offset(bounds.start), Offset(bounds.end));
        self.forget_below_start();
    }

    fn forget_below_start(&mut self) {
        while let Some((&end, _)) = self.segments.first().filter(|it| *it.0 <= self.start) {
            self.remove(end);
        }
        while let Some((&epoch, _)) = self.epoch_ends.first().filter(|it| *it.1 <= self.start) {
            self.epoch_ends.remove_mut(&epoch);
        }
    }

    pub(super) fn bounds(&self, id: PartitionId, start: Offset) -> record::RemoteBounds {
        record::RemoteBounds {
            topic: id.topic.0.into_bytes(),
            index: id.index,
            generation: self.generation,
            start: start.0,
            end: self.end.max(start).0,
        }
    }

    pub(super) fn to_records(&self, id: PartitionId) -> impl Iterator<Item = Record> {
        let segments = self.segments().map(move |it| it.to_record(id).into());
        std::iter::once(self.bounds(id, self.start).into()).chain(segments)
    }
}
