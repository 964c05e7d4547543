//! Acknowledgements as ranges of offsets, from when they are made until they are answered. No I/O.

use std::ops::RangeInclusive;
use std::time::Instant;

use uuid::Uuid;

use super::super::TopicKey;
use super::super::cluster::LinkId;
use crate::client::{AcknowledgeType, Error};

/// A partition of one incarnation of a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SharePartition {
    pub topic_id: Uuid,
    pub index: i32,
    pub topic: TopicKey,
}

/// Where and until when records are held.
#[derive(Clone, Copy, Debug)]
pub(in crate::client) struct Acquisition {
    pub(super) partition: SharePartition,
    pub(super) link: LinkId,
    /// The [`ShareSession::id`](super::session::ShareSession::id) that they were acquired under.
    pub(super) session_id: u64,
    /// Counted from the response's arrival, so the broker's lock has expired by then.
    pub expires_at: Instant,
}

/// All the types of the protocol, of which a caller chooses among three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WireType {
    /// The offset holds no record.
    Gap = 0,
    Accept = 1,
    Release = 2,
    Reject = 3,
    Renew = 4,
}

impl From<AcknowledgeType> for WireType {
    fn from(kind: AcknowledgeType) -> Self {
        match kind {
            AcknowledgeType::Accept => Self::Accept,
            AcknowledgeType::Release => Self::Release,
            AcknowledgeType::Reject => Self::Reject,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AcknowledgedRange {
    pub partition: SharePartition,
    pub first: i64,
    pub last: i64,
    pub kind: WireType,
}

/// A broker's answer to one range, or the reason that there will be none.
pub(crate) struct AcknowledgementOutcome {
    pub(super) range: AcknowledgedRange,
    /// An error names the partition.
    pub result: Result<(), Error>,
}

impl AcknowledgementOutcome {
    pub(crate) fn partition(&self) -> i32 {
        self.range.partition.index
    }

    pub(crate) fn offsets(&self) -> RangeInclusive<i64> {
        self.range.first..=self.range.last
    }

    /// Whether the offsets hold no records.
    pub(crate) fn is_gap(&self) -> bool {
        self.range.kind == WireType::Gap
    }

    pub(in crate::client) fn is_renewal(&self) -> bool {
        self.range.kind == WireType::Renew
    }

    pub(in crate::client) fn covers(&self, acquisition: &Acquisition, offset: i64) -> bool {
        self.range.partition == acquisition.partition && self.offsets().contains(&offset)
    }
}

/// The acknowledgements that wait for a request to one broker.
#[derive(Default)]
pub(super) struct UnsentAcknowledgements {
    ranges: Vec<AcknowledgedRange>,
    /// When the oldest was made.
    pub since: Option<Instant>,
}

impl UnsentAcknowledgements {
    #[inline]
    pub fn push(&mut self, range: AcknowledgedRange, now: Instant) {
        self.since.get_or_insert(now);
        append(&mut self.ranges, range);
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn partitions(&self) -> impl Iterator<Item = &SharePartition> {
        self.ranges.iter().map(|range| &range.partition)
    }

    /// All of them as a broker requires them: in order, and without overlaps. Two ranges overlap only
    /// if a lock expired and this member acquired the record again. One of the two answers for it.
    pub fn take(&mut self) -> Vec<AcknowledgedRange> {
        self.since = None;
        self.ranges.sort_by_key(|it| (it.partition, it.first));
        let mut ordered: Vec<AcknowledgedRange> = Vec::with_capacity(self.ranges.len());
        for mut range in self.ranges.drain(..) {
            if let Some(before) = ordered.last().filter(|it| it.partition == range.partition) {
                range.first = range.first.max(before.last + 1);
            }
            if range.first <= range.last {
                append(&mut ordered, range);
            }
        }
        ordered
    }
}

#[inline]
fn append(ranges: &mut Vec<AcknowledgedRange>, range: AcknowledgedRange) {
    match ranges.last_mut() {
        Some(before)
            if (before.last + 1, before.kind) == (range.first, range.kind)
                && before.partition == range.partition =>
        {
            before.last = range.last;
        }
        _ => ranges.push(range),
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::topics::TopicCache;
    use super::WireType::{Accept, Gap, Release};
    use super::*;

    #[test]
    fn ranges_go_out_in_order_merged_and_without_overlaps() {
        let topic = TopicCache::default().add("t");
        let range = |(index, first, last, kind)| AcknowledgedRange {
            partition: SharePartition {
                topic_id: Uuid::nil(),
                index,
                topic,
            },
            first,
            last,
            kind,
        };
        let mut unsent = UnsentAcknowledgements::default();
        let made = [
            (1, 7, 7, Accept),
            (0, 5, 6, Accept),
            (0, 0, 2, Accept),
            (0, 4, 4, Gap),
            (0, 3, 3, Accept),
            (0, 6, 8, Release),
            (0, 1, 1, Release),
        ];
        for each in made {
            unsent.push(range(each), Instant::now());
        }
        let sent = [
            (0, 0, 3, Accept),
            (0, 4, 4, Gap),
            (0, 5, 6, Accept),
            (0, 7, 8, Release),
            (1, 7, 7, Accept),
        ];
        assert_eq!(unsent.take(), sent.map(range));
        assert!(unsent.is_empty() && unsent.since.is_none());
    }
}
