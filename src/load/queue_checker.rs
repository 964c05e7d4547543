//! Follows the deliveries of one partition to the workers of one share group. No I/O.
//!
//! Offsets come in any order, and may come again until their acknowledgement has been answered.
//! Both sets are kept as ranges, so their size follows the group's locks and not the run's length.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Disjoint ranges that do not touch, as first and last offset.
#[derive(Clone, Default)]
struct OffsetSet(BTreeMap<i64, i64>);

impl OffsetSet {
    fn contains(&self, offset: i64) -> bool {
        (self.0.range(..=offset).next_back()).is_some_and(|(_, last)| offset <= *last)
    }

    fn insert(&mut self, offsets: RangeInclusive<i64>) {
        let (first, mut last) = offsets.into_inner();
        while let Some((start, end)) = self.0.range_mut(..=last.saturating_add(1)).next_back() {
            if end.saturating_add(1) < first {
                break;
            }
            last = last.max(*end);
            if *start <= first {
                *end = last;
                return;
            }
            let start = *start;
            self.0.remove(&start);
        }
        self.0.insert(first, last);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    First,
    /// As after a lock expired or a leader changed, which is no fault.
    Repeated,
    /// The broker had answered that the record was acknowledged, or it lies before the group's start.
    AfterAcknowledgement,
}

#[derive(Clone, Default)]
pub(super) struct QueueChecker {
    delivered: OffsetSet,
    acknowledged: OffsetSet,
}

impl QueueChecker {
    pub fn new(start_offset: i64) -> Self {
        let mut checker = Self::default();
        checker.on_acknowledged(i64::MIN..=start_offset - 1);
        checker
    }

    #[inline]
    pub fn on_delivered(&mut self, offset: i64) -> Delivery {
        if !self.delivered.contains(offset) {
            self.delivered.insert(offset..=offset);
            Delivery::First
        } else if self.acknowledged.contains(offset) {
            Delivery::AfterAcknowledgement
        } else {
            Delivery::Repeated
        }
    }

    /// The broker has answered without an error. The offsets may be gaps.
    pub fn on_acknowledged(&mut self, offsets: RangeInclusive<i64>) {
        self.delivered.insert(offsets.clone());
        self.acknowledged.insert(offsets);
    }

    /// The first offset that has not been delivered.
    pub fn position(&self) -> i64 {
        (self.delivered.0.values().next()).map_or(i64::MIN, |last| last.saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    proptest::proptest! {
        #[test]
        fn the_verdicts_match_a_checker_that_remembers_every_offset(
            events in proptest::collection::vec((0..40i64, proptest::option::of(0..4i64)), 0..80),
        ) {
            let mut checker = QueueChecker::new(3);
            let (mut delivered, mut acknowledged) = (BTreeSet::from_iter(0..3), BTreeSet::from_iter(0..3));
            for (offset, acknowledged_after) in events {
                if let Some(more) = acknowledged_after {
                    checker.on_acknowledged(offset..=offset + more);
                    delivered.extend(offset..=offset + more);
                    acknowledged.extend(offset..=offset + more);
                } else {
                    let expected = match delivered.insert(offset) {
                        true => Delivery::First,
                        false if acknowledged.contains(&offset) => Delivery::AfterAcknowledgement,
                        false => Delivery::Repeated,
                    };
                    assert_eq!(checker.on_delivered(offset), expected);
                }
                assert_eq!(Some(checker.position()), (0..).find(|it| !delivered.contains(it)));
            }
            let starts = delivered.iter().filter(|it| !delivered.contains(&(*it - 1)));
            assert_eq!(checker.delivered.0.len(), starts.count());
        }
    }
}
