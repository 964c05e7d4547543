//! Checks one reader's view of one partition against what was acknowledged. No I/O.
//!
//! Each producer numbers what it sends to a partition from 0. The checker keeps the next number
//! that it expects from each, and a bounded list of the gaps, so its size does not grow with a run.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::payload::RecordCheck;
use super::queue_checker::{Delivery, QueueChecker};
use super::stamp::{ABORTED_SEQUENCE, Stamp};

/// Beyond this many gaps, a new gap counts as lost, and a record that fills it counts as a
/// duplicate.
const MAX_GAPS: usize = 1024;
/// A share group's workers rightly leave gaps, up to one for each of a partition's 10,000 locks.
const MAX_QUEUE_GAPS: usize = 10_000 + MAX_GAPS;

/// Counts of records, summed over readers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordFaults {
    /// Acknowledged, and never read.
    pub lost: u64,
    /// In a share group, delivered again after its acknowledgement was answered.
    pub duplicated: u64,
    /// Read after a record that its producer sent to the partition later.
    pub reordered: u64,
    pub corrupt: u64,
    /// Of a transaction that was aborted, and read all the same.
    #[serde(default)]
    pub aborted: u64,
    /// Another writer's, which is no fault.
    #[serde(default)]
    pub foreign: u64,
    /// Delivered again in a share group before its acknowledgement was answered, which is no fault.
    #[serde(default)]
    pub redelivered: u64,
    /// Acknowledged, but the run was cut short before a reader got that far.
    pub unchecked: u64,
}

impl RecordFaults {
    pub fn has_any(&self) -> bool {
        self.lost + self.duplicated + self.reordered + self.corrupt + self.aborted > 0
    }
}

impl std::ops::AddAssign for RecordFaults {
    fn add_assign(&mut self, other: Self) {
        self.lost += other.lost;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.corrupt += other.corrupt;
        self.aborted += other.aborted;
        self.foreign += other.foreign;
        self.redelivered += other.redelivered;
        self.unchecked += other.unchecked;
    }
}

impl std::fmt::Display for RecordFaults {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            lost,
            duplicated,
            reordered,
            corrupt,
            aborted,
            foreign,
            redelivered,
            unchecked,
        } = self;
        write!(
            f,
            "{lost} lost, {duplicated} duplicated, {reordered} reordered, {corrupt} corrupt"
        )?;
        for (count, words) in [
            (aborted, "aborted but read"),
            (foreign, "foreign"),
            (redelivered, "redelivered"),
            (unchecked, "not checked"),
        ] {
            if *count > 0 {
                write!(f, ", {count} {words}")?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ReadProgress {
    /// The offset after the last record read. In a share group, the first that was not delivered.
    pub position: i64,
    /// How many records were another writer's.
    pub foreign: u64,
}

impl ReadProgress {
    pub fn advance_to(&mut self, other: Self) {
        self.position = self.position.max(other.position);
        self.foreign = self.foreign.max(other.foreign);
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Checker {
    pub progress: ReadProgress,
    start: i64,
    /// By producer.
    expected: Vec<u64>,
    /// A producer, the first sequence number of a gap, and the gap's exclusive end.
    gaps: BTreeSet<(usize, u64, u64)>,
    faults: RecordFaults,
    /// For a share group, whose records come in any order.
    #[serde(skip)]
    queue: Option<QueueChecker>,
}

impl Checker {
    pub fn new(producers: usize, position: i64) -> Self {
        Self {
            progress: ReadProgress {
                position,
                foreign: 0,
            },
            start: position,
            expected: vec![0; producers],
            gaps: BTreeSet::new(),
            faults: RecordFaults::default(),
            queue: None,
        }
    }

    pub fn for_queue(producers: usize, position: i64) -> Self {
        Self {
            queue: Some(QueueChecker::new(position)),
            ..Self::new(producers, position)
        }
    }

    /// Notes that a consumer has got the record at `offset`. Returns whether it is to be observed.
    /// `may_repeat` says that a group's new owner rightly starts again from the last commit.
    #[inline]
    pub fn admit(&mut self, offset: i64, may_repeat: bool) -> bool {
        let Some(queue) = &mut self.queue else {
            let is_new = !may_repeat || offset >= self.progress.position;
            if is_new {
                self.progress.position = offset.saturating_add(1);
            }
            return is_new;
        };
        let delivery = queue.on_delivered(offset);
        match delivery {
            Delivery::First if offset == self.progress.position => {
                self.progress.position = queue.position();
            }
            Delivery::First => {}
            Delivery::Repeated => self.faults.redelivered += 1,
            Delivery::AfterAcknowledgement => self.faults.duplicated += 1,
        }
        delivery == Delivery::First
    }

    /// Notes that a broker has answered a share group's acknowledgement without an error.
    pub fn on_acknowledged(&mut self, offsets: RangeInclusive<i64>) {
        if let Some(queue) = &mut self.queue {
            queue.on_acknowledged(offsets);
            self.progress.position = queue.position();
        }
    }

    /// Checks the next record, and returns when it was due if its stamp is readable.
    #[inline]
    pub fn observe(&mut self, check: RecordCheck) -> Option<u64> {
        self.faults.corrupt += u64::from(!matches!(check, RecordCheck::Intact(_)));
        let stamp = check.stamp()?;
        match self.expected.get_mut(stamp.producer) {
            Some(expected) if *expected == stamp.sequence => *expected += 1,
            Some(_) if stamp.sequence == ABORTED_SEQUENCE => self.faults.aborted += 1,
            Some(_) => self.observe_out_of_sequence(stamp),
            None => self.faults.corrupt += 1,
        }
        Some(stamp.due_us)
    }

    #[cold]
    fn observe_out_of_sequence(
        &mut self,
        Stamp {
            producer, sequence, ..
        }: Stamp,
    ) {
        let expected = self.expected[producer];
        if sequence > expected {
            self.expected[producer] = sequence + 1;
            return self.add_gap(producer, expected, sequence);
        }
        match self
            .gaps
            .range((producer, 0, 0)..=(producer, sequence, u64::MAX))
            .next_back()
        {
            Some(&(_, start, end)) if sequence < end => {
                self.faults.reordered += u64::from(self.queue.is_none());
                self.gaps.remove(&(producer, start, end));
                self.add_gap(producer, start, sequence);
                self.add_gap(producer, sequence + 1, end);
            }
            _ => self.faults.duplicated += 1,
        }
    }

    fn add_gap(&mut self, producer: usize, start: u64, end: u64) {
        let max_gaps = self.queue.as_ref().map_or(MAX_GAPS, |_| MAX_QUEUE_GAPS);
        if self.gaps.len() >= max_gaps {
            self.faults.lost += end - start;
        } else if start < end {
            self.gaps.insert((producer, start, end));
        }
    }

    pub fn has_read(&self) -> bool {
        self.progress.position != self.start
    }

    /// The sequence numbers of a producer that have not been read.
    fn missing(&self, producer: usize) -> impl Iterator<Item = (u64, u64)> {
        let gaps = self.gaps.range((producer, 0, 0)..(producer + 1, 0, 0));
        (gaps.map(|gap| (gap.1, gap.2))).chain([(self.expected[producer], u64::MAX)])
    }

    /// Adds what the same reader saw on another machine, as after a rebalance. A record is then
    /// missing only if both missed it.
    pub fn merge(&mut self, other: &Self) {
        let mut gaps = BTreeSet::new();
        for producer in 0..self.expected.len().min(other.expected.len()) {
            for own in self.missing(producer) {
                let common = other
                    .missing(producer)
                    .map(|it| (it.0.max(own.0), it.1.min(own.1)));
                let common = common.filter(|(start, end)| start < end && *end < u64::MAX);
                gaps.extend(common.map(|(start, end)| (producer, start, end)));
            }
            self.expected[producer] = self.expected[producer].max(other.expected[producer]);
        }
        self.gaps = gaps;
        self.faults += other.faults;
        self.progress.advance_to(other.progress);
    }

    /// `acked` gives each producer's count of acknowledged records. Records past the last one read
    /// count as lost only if `unread_is_lost`, and otherwise as unchecked.
    pub fn verdict(&self, acked: impl Fn(usize) -> u64, unread_is_lost: bool) -> RecordFaults {
        let mut faults = self.faults;
        faults.foreign = self.progress.foreign;
        for &(producer, start, end) in &self.gaps {
            faults.lost += end.min(acked(producer)).saturating_sub(start);
        }
        let producers = self.expected.iter().enumerate();
        let unread: u64 = producers
            .map(|(producer, seen)| acked(producer).saturating_sub(*seen))
            .sum();
        if unread_is_lost {
            faults.lost += unread;
        } else {
            faults.unchecked += unread;
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(sequences: impl IntoIterator<Item = u64>) -> Checker {
        let mut checker = Checker::new(1, 0);
        for sequence in sequences {
            checker.observe(RecordCheck::Intact(Stamp {
                producer: 0,
                sequence,
                due_us: 0,
            }));
        }
        checker
    }

    proptest::proptest! {
        #[test]
        fn the_counts_match_a_checker_that_remembers_everything(
            read in proptest::collection::vec(0..40u64, 0..80),
            acked in 0..40u64,
        ) {
            let mut model = RecordFaults::default();
            for (index, sequence) in read.iter().enumerate() {
                if read[..index].contains(sequence) {
                    model.duplicated += 1;
                } else if read[..index].iter().any(|earlier| earlier > sequence) {
                    model.reordered += 1;
                }
            }
            model.lost = (0..acked).filter(|sequence| !read.contains(sequence)).count() as u64;
            assert_eq!(after(read).verdict(|_| acked, true), model);
        }

        #[test]
        fn merged_checkers_miss_only_what_both_missed(
            first in proptest::collection::btree_set(0..40u64, 0..40),
            second in proptest::collection::btree_set(0..40u64, 0..40),
        ) {
            let mut merged = after([]);
            merged.merge(&after(first.clone()));
            merged.merge(&after(second.clone()));
            let lost = 40 - first.union(&second).count() as u64;
            assert_eq!(merged.verdict(|_| 40, true), RecordFaults { lost, ..Default::default() });
        }
    }

    #[test]
    fn a_queue_may_reorder_and_repeat_until_the_acknowledgement_is_answered() {
        let mut checker = Checker::for_queue(1, 10);
        let deliver = |checker: &mut Checker, sequence: u64| {
            if checker.admit(10 + sequence as i64, false) {
                checker.observe(RecordCheck::Intact(Stamp {
                    producer: 0,
                    sequence,
                    due_us: 0,
                }));
            }
        };
        for sequence in [3, 1, 0, 1] {
            deliver(&mut checker, sequence);
        }
        checker.on_acknowledged(10..=11);
        deliver(&mut checker, 0);
        let expected = RecordFaults {
            lost: 1,
            duplicated: 1,
            redelivered: 1,
            ..Default::default()
        };
        assert_eq!(checker.verdict(|_| 4, true), expected);
        assert_eq!(checker.progress.position, 12);
    }

    #[test]
    fn endless_gaps_are_all_counted_in_bounded_memory() {
        let checker = after((0..100_000).map(|n| n * 2));
        assert_eq!(checker.gaps.len(), MAX_GAPS);
        assert_eq!(checker.verdict(|_| 200_000, true).lost, 100_000);
    }

    #[test]
    fn an_unread_tail_is_not_called_lost_when_the_run_was_cut_short() {
        let faults = after([0, 2]).verdict(|_| 10, false);
        assert_eq!((faults.lost, faults.unchecked), (1, 7));
    }
}
