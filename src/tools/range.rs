//! Reads a range of records without a group.

use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::filter::RecordFilter;
use crate::client::{
    Admin, Consumer, ConsumerConfig, Error, ErrorKind, IsolationLevel, OffsetJump, Position,
    Record, TopicPartition,
};

/// How long a scan waits before it looks for the end, and asks whether to go on.
const SCAN_TICK: Duration = Duration::from_millis(50);
/// How much further back each round of the search for the last records reaches.
const WINDOW_GROWTH: i64 = 4;

/// Where reading starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// In each partition. An offset outside the log is an error of [`RangeReader::poll`].
    At(Position),
    /// In each partition, at this offset or else at the nearer end of the log.
    Near(i64),
    /// At the newest records that match the filter, this many over all partitions. Timestamps decide
    /// between partitions. Transaction markers and compacted offsets do not count.
    Last(u64),
}

/// Which records to read.
#[derive(Clone, Debug)]
pub struct Selection {
    /// See [`select_partitions`](super::names::select_partitions).
    pub partitions: Vec<TopicPartition>,
    pub start: Start,
    /// Reading stops before this position, and at the latest where the log ended when the reader
    /// was opened. `None` follows the partitions.
    pub end: Option<Position>,
    pub isolation_level: IsolationLevel,
    pub filter: RecordFilter,
}

impl Selection {
    /// All that the partitions hold now, at `read_uncommitted`.
    pub fn all_of(partitions: Vec<TopicPartition>) -> Self {
        Self {
            partitions,
            start: Start::At(Position::Start),
            end: Some(Position::End),
            isolation_level: IsolationLevel::ReadUncommitted,
            filter: RecordFilter::default(),
        }
    }
}

/// What [`RangeReader::poll`] found.
pub enum Polled<'a> {
    Record(Record<'a>),
    /// A record that the selection leaves out. More may be ready.
    Skipped,
    /// Nothing came in time. [`RangeReader::obstacle`] may say why.
    Idle,
    /// Every partition has reached its end.
    Ended,
}

/// Returns each partition's records in order, and the partitions' records interleaved as they come.
pub struct RangeReader {
    consumer: Consumer,
    offset_count: Option<u64>,
    /// The ends before the log's own. The consumer reads on to the end of a batch.
    inner_ends: HashMap<String, HashMap<i32, i64>>,
    has_end: bool,
    filter: RecordFilter,
}

impl RangeReader {
    /// Looks the range up, and connects.
    ///
    /// Only [`Start::Last`] reads records here, with a rare filter all of them. It calls `go_on`
    /// with the count so far, and if that returns false, settles for the matches that it has.
    pub fn open(
        admin: &mut Admin,
        selection: Selection,
        mut go_on: impl FnMut(u64) -> bool,
    ) -> Result<Self, Error> {
        let (partitions, level) = (&selection.partitions, selection.isolation_level);
        // Following waits for a partition that has no leader, where a lookup here would fail.
        if let (Start::At(position), None) = (selection.start, selection.end) {
            return Self::follow(admin, &selection, |_| position);
        }
        let log_ends = admin.offsets_under(level, partitions, Position::End)?;
        let mut look_up = |position| match position {
            Position::End => Ok(log_ends.clone()),
            Position::Offset(offset) => Ok(vec![offset; partitions.len()]),
            position => admin.offsets_under(level, partitions, position),
        };
        let mut ends = look_up(selection.end.unwrap_or(Position::End))?;
        (ends.iter_mut().zip(&log_ends)).for_each(|(end, log_end)| *end = (*end).min(*log_end));
        let starts = match selection.start {
            Start::At(position) => look_up(position)?,
            Start::Near(offset) => (look_up(Position::Start)?.iter().zip(&log_ends))
                .map(|(start, end)| offset.min(*end).max(*start))
                .collect(),
            Start::Last(count) => {
                let logs = look_up(Position::Start)?.into_iter().zip(&ends);
                let logs = Vec::from_iter(logs.map(|(start, &end)| start.min(end)..end));
                let last = last_matches(admin, &selection, &logs, count, &mut go_on)?;
                last.into_iter().map(|it| it.offsets.start).collect()
            }
        };
        let is_typed = matches!(selection.start, Start::At(Position::Offset(_)));
        let bounds = (0..partitions.len())
            .map(|it| (it, starts[it], selection.end.map(|_| ends[it])))
            // An offset past the log's end is kept, for the broker to refuse.
            .filter(|&(it, start, end)| {
                end.is_none_or(|end| start < end) || is_typed && start > log_ends[it]
            })
            .map(|(it, start, end)| (partitions[it].clone(), Position::Offset(start), end));
        let may_cut_batches = selection.end.is_some_and(|end| end != Position::End);
        Self::connect(admin, &selection, bounds.collect(), may_cut_batches)
    }

    /// Follows each of the selection's partitions from its `start`, whatever the selection's own is.
    pub fn follow(
        admin: &Admin,
        selection: &Selection,
        start: impl Fn(&TopicPartition) -> Position,
    ) -> Result<Self, Error> {
        let bounds = (selection.partitions.iter()).map(|it| (it.clone(), start(it), None));
        Self::connect(admin, selection, bounds.collect(), false)
    }

    /// Reads these offsets of the selection's partitions, whatever its own start and end are.
    pub fn over(
        admin: &Admin,
        selection: &Selection,
        ranges: &[Range<i64>],
    ) -> Result<Self, Error> {
        let bounds = (selection.partitions.iter().zip(ranges))
            .filter(|(_, range)| !range.is_empty())
            .map(|(each, range)| (each.clone(), Position::Offset(range.start), Some(range.end)));
        Self::connect(admin, selection, bounds.collect(), true)
    }

    /// `bounds` has where each partition starts, and where it ends unless it is followed.
    fn connect(
        admin: &Admin,
        selection: &Selection,
        bounds: Vec<(TopicPartition, Position, Option<i64>)>,
        may_cut_batches: bool,
    ) -> Result<Self, Error> {
        let mut config = ConsumerConfig::new(admin.connection().clone());
        config.isolation_level = selection.isolation_level;
        let ends: BTreeMap<_, _> = (bounds.iter())
            .filter_map(|(partition, _, end)| Some((partition.clone(), (*end)?)))
            .collect();
        let mut inner_ends = HashMap::<_, HashMap<_, _>>::default();
        for (each, &end) in ends.iter().filter(|_| may_cut_batches) {
            let topic = inner_ends.entry(each.topic.clone()).or_default();
            topic.insert(each.partition, end);
        }
        let has_end = ends.len() == bounds.len();
        let mut consumer = match has_end {
            true => Consumer::connect_until(config, ends)?,
            false => Consumer::connect(config)?,
        };
        consumer.assign_all(
            bounds
                .iter()
                .map(|(partition, start, _)| (partition, *start)),
        )?;
        let spans = bounds.iter().map(|bound| match *bound {
            (_, Position::Offset(start), Some(end)) => Some((end - start).max(0) as u64),
            _ => None,
        });
        Ok(Self {
            consumer,
            offset_count: spans.sum(),
            inner_ends,
            has_end,
            filter: selection.filter.clone(),
        })
    }

    /// Waits up to `timeout` for a record, but not once the range has ended. Errors are those of
    /// [`Consumer::poll`].
    pub fn poll(&mut self, timeout: Duration) -> Result<Polled<'_>, Error> {
        if !self.consumer.await_record_or_end(timeout, self.has_end)? {
            let has_ended = self.has_end && self.consumer.has_ended();
            return Ok(if has_ended {
                Polled::Ended
            } else {
                Polled::Idle
            });
        }
        let record = self.consumer.take_record()?;
        let end = (self.inner_ends.get(record.topic())).and_then(|it| it.get(&record.partition()));
        let is_wanted =
            end.is_none_or(|end| record.offset() < *end) && self.filter.matches(&record);
        Ok(if is_wanted {
            Polled::Record(record)
        } else {
            Polled::Skipped
        })
    }

    /// How many offsets the range spans, if it has an end. Some may hold no record.
    pub fn offset_count(&self) -> Option<u64> {
        self.offset_count
    }

    /// Reads no more of this partition.
    pub fn leave(&mut self, topic: &str, partition: i32) {
        self.consumer.unassign(topic, partition);
    }

    /// See [`Consumer::obstacle`].
    pub fn obstacle(&self) -> Option<Error> {
        self.consumer.obstacle()
    }

    /// See [`Consumer::take_jump`].
    pub fn take_jump(&mut self) -> Option<OffsetJump> {
        self.consumer.take_jump()
    }

    /// Passes `visit` each record of the range, and `None` for each that is left out and for each
    /// wait. Returns true at the end, and false as soon as `visit` does. It fails if nothing comes
    /// for `timeout`.
    pub fn scan(
        &mut self,
        timeout: Duration,
        mut visit: impl FnMut(Option<Record<'_>>) -> bool,
    ) -> Result<bool, Error> {
        let mut idle_since = None;
        loop {
            let (record, is_idle) = match self.poll(SCAN_TICK)? {
                Polled::Record(record) => (Some(record), false),
                Polled::Skipped => (None, false),
                Polled::Idle => (None, true),
                Polled::Ended => return Ok(true),
            };
            if !visit(record) {
                return Ok(false);
            }
            idle_since = is_idle.then(|| idle_since.unwrap_or_else(Instant::now));
            if idle_since.is_some_and(|since| since.elapsed() >= timeout) {
                let silence = || Error::new(ErrorKind::Timeout, "timed out reading records");
                return Err(self.obstacle().unwrap_or_else(silence));
            }
        }
    }
}

/// What `take` makes of the first record at or after `offset`, if the partition has one.
pub fn record_from<T>(
    admin: &mut Admin,
    partition: TopicPartition,
    offset: i64,
    isolation_level: IsolationLevel,
    take: impl Fn(Record<'_>) -> T,
) -> Result<Option<T>, Error> {
    let selection = Selection {
        start: Start::Near(offset),
        isolation_level,
        ..Selection::all_of(vec![partition])
    };
    let (timeout, mut found) = (admin.connection().request_timeout, None);
    RangeReader::open(admin, selection, |_| true)?.scan(timeout, |record| {
        found = record.map(&take);
        found.is_none()
    })?;
    Ok(found)
}

/// What is known of the newest matches of one partition.
struct Tail {
    /// The offsets that have not been read yet.
    unread: Range<i64>,
    /// Offsets and timestamps, newest first.
    matches: Vec<(i64, i64)>,
}

/// One partition's share of the newest matches.
pub struct LastMatches {
    /// From the oldest of them to just past the newest. Without any, it is empty and at the end.
    pub offsets: Range<i64>,
    /// There is no other match from this offset on, so a search for older ones ends here.
    pub searched_from: i64,
}

/// Finds the newest `count` matches in `logs`, which are offsets of the selection's partitions.
///
/// Reads backwards in growing windows, since an offset need not hold a record. Each round reads only
/// the partitions whose known matches are all among the newest `count`.
pub fn last_matches(
    admin: &Admin,
    selection: &Selection,
    logs: &[Range<i64>],
    count: u64,
    go_on: &mut impl FnMut(u64) -> bool,
) -> Result<Vec<LastMatches>, Error> {
    let count = usize::try_from(count).unwrap_or(usize::MAX);
    let partitions = &selection.partitions;
    let index_of: HashMap<_, _> = (partitions.iter().enumerate())
        .map(|(index, each)| ((each.topic.as_str(), each.partition), index))
        .collect();
    let mut tails = Vec::from_iter(logs.iter().map(|log| Tail {
        unread: log.clone(),
        matches: Vec::new(),
    }));
    let share = i64::try_from(count / logs.len().max(1)).unwrap_or(i64::MAX);
    let (mut window, mut read, mut is_stopped) = (share.saturating_add(16), 0, false);
    loop {
        let taken = newest(&tails, count);
        let needs_more = |&it: &usize| {
            taken[it] == tails[it].matches.len()
                && taken[it] < count
                && !tails[it].unread.is_empty()
        };
        let short = Vec::from_iter((0..tails.len()).filter(needs_more));
        if short.is_empty() || is_stopped {
            let share = |it: usize| tails[it].share(taken[it], logs[it].end);
            return Ok((0..tails.len()).map(share).collect());
        }
        let mut windows = Vec::from_iter(tails.iter().map(|it| it.unread.end..it.unread.end));
        for it in short {
            windows[it].start =
                (windows[it].end.saturating_sub(window)).max(tails[it].unread.start);
        }
        let mut reader = RangeReader::over(admin, selection, &windows)?;
        let mut found = vec![Vec::new(); tails.len()];
        is_stopped = !reader.scan(admin.connection().request_timeout, |record| {
            if let Some(record) = record {
                let index = index_of[&(record.topic(), record.partition())];
                found[index].push((record.offset(), record.timestamp_ms()));
            }
            read += 1;
            go_on(read)
        })?;
        // A window that was cut short lacks its newest matches.
        for (it, found) in found.into_iter().enumerate().filter(|_| !is_stopped) {
            tails[it].unread.end = windows[it].start;
            // One more than can be taken tells where the older matches end.
            let kept = found.into_iter().rev().take(count.saturating_add(1));
            tails[it].matches.extend(kept);
        }
        window = window.saturating_mul(WINDOW_GROWTH);
    }
}

impl Tail {
    fn share(&self, taken: usize, log_end: i64) -> LastMatches {
        let (taken, left) = self.matches.split_at(taken);
        let span = taken.last().zip(taken.first());
        LastMatches {
            offsets: span.map_or(log_end..log_end, |(oldest, newest)| oldest.0..newest.0 + 1),
            searched_from: left.first().map_or(self.unread.end, |next| next.0 + 1),
        }
    }
}

/// How many of the newest `count` matches each partition has.
fn newest(tails: &[Tail], count: usize) -> Vec<usize> {
    let mut taken = vec![0; tails.len()];
    let next = |it: usize, taken: usize| Some((tails[it].matches.get(taken)?.1, it));
    let mut heads: BinaryHeap<_> = (0..tails.len()).filter_map(|it| next(it, 0)).collect();
    for _ in 0..count {
        let Some((_, it)) = heads.pop() else { break };
        taken[it] += 1;
        heads.extend(next(it, taken[it]));
    }
    taken
}
