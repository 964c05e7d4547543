//! The group coordinator's queue of writes that the log has not yet acknowledged.
//!
//! One batch is in flight at a time, and plain writes that queue up meanwhile share the next batch.
//! So writes and markers complete in log order, and the records of one write are stored atomically.

use std::collections::{BTreeSet, VecDeque};

use bytes::BytesMut;
use foldhash::HashMap;
use kafka_protocol::protocol::StrBytes;

use super::offsets::OffsetKey;
use super::record::{EncodedRecord, GroupRecord};
use crate::coordinator::{ProducerIdAndEpoch, WriteBatch};
use crate::log_text::quoted;
use crate::log_throttle::warn_throttled;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::{HEADER_BYTES, Marker};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteKind {
    Plain,
    Transactional(ProducerIdAndEpoch),
    /// A marker has no records and belongs to no group.
    Marker(Marker),
}

/// Records of one group, and the action to run when the write completes or fails.
pub(super) struct GroupWrite<T> {
    pub group: StrBytes,
    pub kind: WriteKind,
    pub records: Vec<GroupRecord>,
    pub then: T,
}

impl<T> GroupWrite<T> {
    pub fn new(group: &StrBytes, kind: WriteKind, records: Vec<GroupRecord>, then: T) -> Self {
        Self {
            group: group.clone(),
            kind,
            records,
            then,
        }
    }
}

struct QueuedWrite<T> {
    write: GroupWrite<T>,
    encoded: Vec<EncodedRecord>,
    size_bytes: usize,
}

pub(super) struct WriteQueue<T> {
    queue: VecDeque<QueuedWrite<T>>,
    /// The number of writes at the front of the queue that are in the batch in flight.
    in_flight: usize,
    /// The number of queued writes of each group, so that a pass over all groups need not scan the
    /// queue for each.
    counts: HashMap<StrBytes, usize>,
    buffer: BytesMut,
    pub max_batch_bytes: usize,
}

impl<T> WriteQueue<T> {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            in_flight: 0,
            counts: HashMap::default(),
            buffer: BytesMut::new(),
            max_batch_bytes: usize::MAX,
        }
    }

    /// Queues the write, or returns it if it is too large.
    #[must_use]
    pub fn push(&mut self, write: GroupWrite<T>) -> Option<GroupWrite<T>> {
        let Some((encoded, size_bytes)) = self.encode(&write) else {
            let group = quoted(&write.group);
            warn_throttled!(%group, "refused a write larger than max.message.bytes of {OFFSETS_TOPIC}");
            return Some(write);
        };
        *self.counts.entry(write.group.clone()).or_default() += 1;
        self.queue.push_back(QueuedWrite {
            write,
            encoded,
            size_bytes,
        });
        None
    }

    /// `None` if the write exceeds `max_batch_bytes`. Tombstones do not count, or a group could
    /// grow too large to delete. The records of a consumer group or a share group are checked one
    /// by one, or the group could grow too large to assign.
    fn encode(&mut self, write: &GroupWrite<T>) -> Option<(Vec<EncodedRecord>, usize)> {
        let mut all = Vec::with_capacity(write.records.len());
        let (mut total_bytes, mut counted_bytes) = (0, 0);
        for record in &write.records {
            let encoded = record.encode(&write.group, &mut self.buffer).ok()?;
            let size_bytes = encoded.bound_bytes();
            total_bytes += size_bytes;
            if encoded.value.is_some() {
                counted_bytes = match record {
                    GroupRecord::Consumer(_) | GroupRecord::Share(_) => size_bytes,
                    GroupRecord::Offset { .. } | GroupRecord::Group(_) => {
                        counted_bytes + size_bytes
                    }
                };
                if HEADER_BYTES + counted_bytes > self.max_batch_bytes {
                    return None;
                }
            }
            all.push(encoded);
        }
        Some((all, total_bytes))
    }

    pub fn has_batch(&self) -> bool {
        self.in_flight == 0 && !self.queue.is_empty()
    }

    pub fn take_batch(&mut self) -> Option<WriteBatch> {
        let kind = self.queue.front().filter(|_| self.has_batch())?.write.kind;
        let mut records = Vec::new();
        let mut size_bytes = HEADER_BYTES;
        for queued in &mut self.queue {
            size_bytes += queued.size_bytes;
            let fits = queued.write.kind == kind && size_bytes <= self.max_batch_bytes;
            if self.in_flight > 0 && !fits {
                break;
            }
            records.append(&mut queued.encoded);
            self.in_flight += 1;
        }
        Some(match kind {
            WriteKind::Plain => WriteBatch::Plain(records),
            WriteKind::Transactional(producer) => WriteBatch::Transactional(producer, records),
            WriteKind::Marker(marker) => WriteBatch::Marker(marker),
        })
    }

    /// Pops the next write of the batch that just completed. The writes behind it still count as
    /// unacknowledged.
    pub fn pop_ended(&mut self) -> Option<GroupWrite<T>> {
        self.in_flight = self.in_flight.checked_sub(1)?;
        let write = self.queue.pop_front()?.write;
        match self.counts.get_mut(&write.group) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&write.group)),
        }
        Some(write)
    }

    /// Removes and returns every write of `groups`. No batch may be in flight.
    pub fn cancel(&mut self, groups: &BTreeSet<StrBytes>) -> Vec<GroupWrite<T>> {
        let queue = std::mem::take(&mut self.queue).into_iter();
        let cancelled: VecDeque<_>;
        (cancelled, self.queue) = queue.partition(|queued| groups.contains(&queued.write.group));
        self.counts.retain(|group, _| !groups.contains(group));
        cancelled.into_iter().map(|queued| queued.write).collect()
    }

    /// The unacknowledged records of `group`, in order.
    pub fn records_of(&self, group: &StrBytes) -> impl Iterator<Item = &GroupRecord> {
        let writes = self.queue.iter().map(|queued| &queued.write);
        (writes.filter(move |write| write.group == *group))
            .take(self.counts.get(group).copied().unwrap_or(0))
            .flat_map(|write| &write.records)
    }

    /// The partitions for which `group` has an unacknowledged commit.
    pub fn commits_of(&self, group: &StrBytes) -> BTreeSet<OffsetKey> {
        let commits = self.records_of(group).filter_map(|record| match record {
            GroupRecord::Offset {
                topic,
                partition,
                value: Some(_),
            } => Some((topic.clone(), *partition)),
            _ => None,
        });
        commits.collect()
    }
}
