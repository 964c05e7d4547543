//! Returns acquired records to the caller, as views of the buffers that received them.
//!
//! A response has whole batches, and a list of the offsets in them that this member has acquired.
//! Other records are skipped. Acquired offsets without a record are acknowledged as gaps.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::share_fetch_response::AcquiredRecords;

use super::super::open_batch::OpenBatch;
use super::ShareFetcher;
use super::acknowledgements::{AcknowledgedRange, Acquisition, UnsentAcknowledgements, WireType};
use crate::client::{AcknowledgeType, Error, ErrorKind, Record};
use crate::protocol::batch::{self, Batch, BatchError};

struct AcquiredRange {
    first: i64,
    last: i64,
    delivery_count: i16,
}

/// What one response held for one partition.
pub(super) struct AcquiredFetch {
    acquisition: Acquisition,
    /// The batches that have not been opened yet.
    bytes: Bytes,
    /// The offsets that have been neither returned nor acknowledged, in order.
    ranges: VecDeque<AcquiredRange>,
    /// For offsets without a record. A gap is never delivered again, so once a batch could not be
    /// read, they are released instead.
    missing: WireType,
}

impl AcquiredFetch {
    pub fn new(
        acquisition: Acquisition,
        bytes: Bytes,
        acquired: &[AcquiredRecords],
    ) -> Result<Self, Error> {
        let mut ranges = Vec::from_iter(acquired.iter().map(|it| AcquiredRange {
            first: it.first_offset,
            last: it.last_offset,
            delivery_count: it.delivery_count,
        }));
        ranges.sort_by_key(|range| range.first);
        let mut next = 0;
        for range in &ranges {
            if range.first < next || !(range.first..i64::MAX).contains(&range.last) {
                return Err(Error::protocol(
                    "the acquired offsets overlap or are out of range",
                ));
            }
            next = range.last + 1;
        }
        Ok(Self {
            acquisition,
            missing: match bytes.is_empty() {
                true => WireType::Release,
                false => WireType::Gap,
            },
            bytes,
            ranges: ranges.into(),
        })
    }

    /// Acknowledges the acquired offsets before `offset` as missing. Returns whether `offset` itself
    /// is acquired.
    #[inline]
    fn skip_to(&mut self, offset: i64, unsent: &mut UnsentAcknowledgements, now: Instant) -> bool {
        while let Some(range) = self.ranges.front() {
            if range.first >= offset {
                return range.first == offset;
            }
            let last = range.last.min(offset - 1);
            self.acknowledge_through(last, self.missing, unsent, now);
        }
        false
    }

    /// `last` must lie in the first range.
    #[inline]
    fn acknowledge_through(
        &mut self,
        last: i64,
        kind: WireType,
        unsent: &mut UnsentAcknowledgements,
        now: Instant,
    ) {
        let range = AcknowledgedRange {
            partition: self.acquisition.partition,
            first: self.ranges[0].first,
            last,
            kind,
        };
        unsent.push(range, now);
        self.advance_past(last);
    }

    #[inline]
    fn advance_past(&mut self, offset: i64) {
        self.ranges[0].first = offset + 1;
        self.ranges.pop_front_if(|range| range.first > range.last);
    }

    /// Takes the first batch off, and opens it if it may have acquired records.
    fn open_next(&mut self, scratch: &mut Vec<u8>) -> Result<Option<OpenBatch>, BatchError> {
        let bytes = std::mem::take(&mut self.bytes);
        let batch = Batch::parse(&bytes)?;
        let header = batch.header;
        self.bytes = bytes.clone();
        self.bytes.advance(header.size_bytes());
        batch.verify_checksum()?;
        let last_offset = (header.base_offset.0).saturating_add(header.last_offset_delta.into());
        if header.is_control() || header.record_count <= 0 || last_offset < self.ranges[0].first {
            return Ok(None);
        }
        let unread_bytes = batch.records(scratch)?.unread_bytes();
        OpenBatch::new(header, &bytes, unread_bytes).map(Some)
    }
}

#[derive(Default)]
pub(super) struct AcquiredBuffer {
    fetches: VecDeque<AcquiredFetch>,
    /// A batch of the first fetch.
    open: Option<OpenBatch>,
    /// The open batch's records, if they were compressed.
    scratch: Vec<u8>,
}

impl AcquiredBuffer {
    pub fn push(&mut self, fetch: AcquiredFetch) {
        if !fetch.ranges.is_empty() {
            self.fetches.push_back(fetch);
        }
    }

    /// Moves to the next acquired record of the first fetch. Returns false at its end.
    fn seek(
        &mut self,
        unsent: &mut UnsentAcknowledgements,
        now: Instant,
    ) -> Result<bool, BatchError> {
        let fetch = &mut self.fetches[0];
        while !fetch.ranges.is_empty() {
            if let Some(open) = self.open.as_mut().filter(|it| it.header.record_count > 0) {
                let mut records =
                    OpenBatch::records(open.header, &open.stored, &self.scratch, open.unread_bytes);
                let record = records.next().expect("an open batch has records left")?;
                if fetch.skip_to(record.offset.0, unsent, now) {
                    return Ok(true);
                }
                open.unread_bytes = records.unread_bytes();
                open.header.record_count -= 1;
            } else if fetch.bytes.is_empty() {
                fetch.skip_to(i64::MAX, unsent, now);
            } else {
                self.open = fetch.open_next(&mut self.scratch)?;
            }
        }
        Ok(false)
    }

    /// The record that [`Self::seek`] has found, how it is held, and its delivery count.
    fn take(&mut self) -> (batch::Record<'_>, Acquisition, i16) {
        let open = self.open.as_mut().expect("a batch is open");
        let mut records =
            OpenBatch::records(open.header, &open.stored, &self.scratch, open.unread_bytes);
        let fields = (records.next().and_then(Result::ok)).expect("seek has read the record");
        open.unread_bytes = records.unread_bytes();
        open.header.record_count -= 1;
        let fetch = &mut self.fetches[0];
        let delivery_count = fetch.ranges[0].delivery_count;
        fetch.advance_past(fields.offset.0);
        (fields, fetch.acquisition, delivery_count)
    }

    /// Gives up on the batch that was being read. The batches after it are still returned.
    fn abandon_batch(&mut self) -> &AcquiredFetch {
        self.open = None;
        self.fetches[0].missing = WireType::Release;
        &self.fetches[0]
    }
}

impl ShareFetcher {
    /// Whether there are acquired offsets that have not been returned.
    pub fn has_buffered(&self) -> bool {
        (self.buffer.fetches.iter()).any(|fetch| !fetch.ranges.is_empty())
    }

    /// Whether there is a record to take. An error is reported once. Records whose locks have
    /// expired or whose share session has ended are dropped, as another member may have them.
    pub fn has_record(&mut self, now: Instant) -> Result<bool, Error> {
        if let Some(error) = self.take_error() {
            return Err(error);
        }
        while let Some(fetch) = self.buffer.fetches.front() {
            let held = fetch.acquisition;
            if self.check_held(&held, now).is_ok() {
                match (self.buffer).seek(&mut self.sessions[held.link.0].unsent, now) {
                    Ok(true) => return Ok(true),
                    Ok(false) => {}
                    Err(fault) => return Err(self.on_damage(&fault)),
                }
            }
            self.buffer.open = None;
            self.buffer.fetches.pop_front();
            self.cluster.wake();
        }
        Ok(false)
    }

    fn on_damage(&mut self, fault: &BatchError) -> Error {
        let fetch = self.buffer.abandon_batch();
        let message = match fetch.ranges.front() {
            Some(range) => format!("cannot read offset {}: {fault}", range.first),
            None => format!("cannot read a batch: {fault}"),
        };
        let partition = fetch.acquisition.partition;
        self.about(partition, Error::new(ErrorKind::Corrupt, message))
    }

    /// The next record, how it is held, and its delivery count. Call only right after
    /// [`Self::has_record`] returned true.
    pub fn take_record(&mut self) -> (Record<'_>, Acquisition, i16) {
        let (fields, held, delivery_count) = self.buffer.take();
        let record = Record {
            topic: &self.cluster.topics[held.partition.topic].name,
            partition: held.partition.index,
            fields,
        };
        (record, held, delivery_count)
    }

    /// Visits the acquired records of one batch, and acknowledges each. Returns false if none is
    /// buffered.
    pub(super) fn read_batch(
        &mut self,
        now: Instant,
        kind: AcknowledgeType,
        mut visit: impl FnMut(Record<'_>),
    ) -> Result<bool, Error> {
        if !self.has_record(now)? {
            return Ok(false);
        }
        let buffer = &mut self.buffer;
        let open = buffer.open.take().expect("a batch is open");
        let fetch = &mut buffer.fetches[0];
        let Acquisition {
            partition, link, ..
        } = fetch.acquisition;
        let (topic, unsent) = (
            self.cluster.topics[partition.topic].name.as_str(),
            &mut self.sessions[link.0].unsent,
        );
        for fields in OpenBatch::records(
            open.header,
            &open.stored,
            &buffer.scratch,
            open.unread_bytes,
        ) {
            let fields = match fields {
                Ok(fields) => fields,
                Err(fault) => return Err(self.on_damage(&fault)),
            };
            if fetch.skip_to(fields.offset.0, unsent, now) {
                fetch.acknowledge_through(fields.offset.0, kind.into(), unsent, now);
                visit(Record {
                    topic,
                    partition: partition.index,
                    fields,
                });
            } else if fetch.ranges.is_empty() {
                break;
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::super::super::cluster::LinkId;
    use super::super::super::topics::TopicCache;
    use super::super::acknowledgements::SharePartition;
    use super::WireType::{Gap, Release};
    use super::*;
    use crate::protocol::batch::{BatchBuilder, Compression};

    fn batch(base_offset: i64, records: usize) -> Vec<u8> {
        let mut builder = BatchBuilder::new(Compression::None);
        (0..records).for_each(|_| builder.push(0, None, Some(b"value"), &[]));
        [&base_offset.to_be_bytes()[..], &builder.finish()[8..]].concat()
    }

    fn fetch(bytes: Vec<u8>, acquired: &[(i64, i64)]) -> Result<AcquiredFetch, Error> {
        let acquisition = Acquisition {
            partition: SharePartition {
                topic_id: Uuid::nil(),
                index: 0,
                topic: TopicCache::default().add("t"),
            },
            link: LinkId::ANY,
            session_id: 0,
            expires_at: Instant::now(),
        };
        let acquired = acquired.iter().map(|&(first, last)| {
            (AcquiredRecords::default().with_first_offset(first)).with_last_offset(last)
        });
        AcquiredFetch::new(acquisition, bytes.into(), &Vec::from_iter(acquired))
    }

    /// The offsets returned, those acknowledged without the caller, and the number of faults.
    fn read(
        bytes: Vec<u8>,
        acquired: &[(i64, i64)],
    ) -> (Vec<i64>, Vec<(i64, i64, WireType)>, usize) {
        let (mut buffer, mut unsent) =
            (AcquiredBuffer::default(), UnsentAcknowledgements::default());
        buffer.push(fetch(bytes, acquired).unwrap());
        let (mut returned, mut faults) = (Vec::new(), 0);
        loop {
            match buffer.seek(&mut unsent, Instant::now()) {
                Ok(true) => returned.push(buffer.take().0.offset.0),
                Ok(false) => break,
                Err(_) => (_, faults) = (buffer.abandon_batch(), faults + 1),
            }
        }
        let acknowledged = unsent
            .take()
            .into_iter()
            .map(|it| (it.first, it.last, it.kind));
        (returned, acknowledged.collect(), faults)
    }

    #[test]
    fn only_acquired_records_are_returned_and_compacted_offsets_are_gaps() {
        let far = 1 << 40;
        let bytes = [batch(0, 4), batch(far, 3), batch(far + 9, 1)[..20].to_vec()].concat();
        assert_eq!(
            read(bytes, &[(1, 1), (3, far + 1)]),
            (vec![1, 3, far, far + 1], vec![(4, far - 1, Gap)], 0)
        );
    }

    #[test]
    fn records_that_cannot_be_read_are_released_and_never_called_gaps() {
        let mut corrupt = batch(2, 2);
        *corrupt.last_mut().unwrap() ^= 1;
        let bytes = [
            batch(0, 2),
            corrupt,
            batch(4, 1),
            batch(5, 2)[..70].to_vec(),
        ]
        .concat();
        assert_eq!(
            read(bytes, &[(0, 6)]),
            (vec![0, 1, 4], vec![(2, 3, Release), (5, 6, Release)], 2)
        );
        assert_eq!(
            read(Vec::new(), &[(0, 1)]),
            (vec![], vec![(0, 1, Release)], 0)
        );
    }

    #[test]
    fn impossible_ranges_are_refused() {
        for ranges in [
            &[(0, 3), (3, 4)][..],
            &[(2, 1)],
            &[(-1, 0)],
            &[(0, i64::MAX)],
        ] {
            assert!(fetch(batch(0, 5), ranges).is_err(), "{ranges:?}");
        }
    }
}
