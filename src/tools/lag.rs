//! The members and the lag of groups of every kind.
//!
//! The number of requests grows by the thousand groups and partitions, not by the group.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::names::with_nearest;
use crate::client::{
    Admin, Consumer, ConsumerConfig, Error, GroupInfo, GroupOffsets, Position, TopicPartition,
};
use crate::coordinator::group::lag_of;
use crate::runtime::now_ms;

/// Only the first record at an offset is wanted. A larger batch still arrives, one for each fetch.
const PROBE_BYTES: usize = 16 << 10;
/// An offset this near is reached sooner by reading on than by another fetch.
const READ_ON_OFFSETS: i64 = 200;

/// From each partition's log start offset to its high watermark.
pub type Logs = BTreeMap<TopicPartition, Range<i64>>;

/// A group, and how far it has got.
#[derive(Clone, Debug)]
pub struct GroupLag {
    /// Its state, members and kind.
    pub info: GroupInfo,
    /// Those that it has an offset for or is assigned, in order.
    pub partitions: Vec<PartitionLag>,
    /// Why its members or its offsets are missing, as for a streams group of Kafka's.
    pub error: Option<Error>,
}

#[derive(Clone, Debug)]
pub struct PartitionLag {
    pub partition: TopicPartition,
    /// The committed offset, or a share group's start offset.
    pub offset: Option<i64>,
    /// From the log start offset to the high watermark. `None` if the partition has no leader, is
    /// gone, or may not be described.
    pub log: Option<Range<i64>>,
    /// In offsets. `None` if it is unknown.
    pub lag: Option<i64>,
    /// The age of the oldest record that the group has yet to read, or 0 if there is none. `None`
    /// before [`add_time_lag`], or if it is unknown.
    pub lag_ms: Option<i64>,
    /// The ids of the members that are assigned it. Only a share group has several.
    pub members: Vec<String>,
}

impl GroupLag {
    /// The sum over its partitions. `None` if any is unknown, or if it has none.
    pub fn lag(&self) -> Option<i64> {
        let is_known = self.partitions.iter().all(|it| it.lag.is_some());
        (is_known && !self.partitions.is_empty()).then(|| self.known_lag())
    }

    /// The sum of those that are known.
    pub fn known_lag(&self) -> i64 {
        let known = self.partitions.iter().filter_map(|it| it.lag);
        known.fold(0, i64::saturating_add)
    }

    /// The largest of its partitions' lags in time. `None` if any is unknown, or if it has none.
    pub fn lag_ms(&self) -> Option<i64> {
        let all: Option<Vec<_>> = self.partitions.iter().map(|it| it.lag_ms).collect();
        all?.into_iter().max()
    }
}

impl PartitionLag {
    /// The first offset that the group has yet to read, if it is behind.
    pub fn next_offset(&self) -> Option<i64> {
        self.lag.filter(|lag| *lag > 0)?;
        Some(self.offset?.max(self.log.as_ref()?.start))
    }
}

/// Every group that this user may describe, ordered by id.
pub fn all_groups(admin: &mut Admin) -> Result<Vec<GroupLag>, Error> {
    let groups = admin.all_group_offsets(|_| None)?;
    look_up_and_measure(admin, groups)
}

/// One group. If it does not exist, the error's code is 69, and it names the nearest group.
pub fn one_group(admin: &mut Admin, id: &str) -> Result<GroupLag, Error> {
    let group = (admin.group_offsets(id)).map_err(|error| with_nearest(admin, id, error))?;
    Ok(look_up_and_measure(admin, vec![group])?.remove(0))
}

fn look_up_and_measure(
    admin: &mut Admin,
    groups: Vec<GroupOffsets>,
) -> Result<Vec<GroupLag>, Error> {
    let committed = groups
        .iter()
        .flat_map(|it| &it.offsets)
        .map(|it| &it.partition);
    let members = groups.iter().flat_map(|it| &it.info.members);
    let logs = admin.log_ranges(
        &committed
            .chain(members.flat_map(|it| &it.partitions))
            .collect(),
    )?;
    Ok(groups.into_iter().map(|it| measure(it, &logs)).collect())
}

/// `logs` must have been read after the offsets, or a busy group would seem to be past their ends.
pub(crate) fn measure(group: GroupOffsets, logs: &Logs) -> GroupLag {
    let blank = |partition: &TopicPartition| PartitionLag {
        partition: partition.clone(),
        offset: None,
        log: logs.get(partition).cloned(),
        lag: None,
        lag_ms: None,
        members: Vec::new(),
    };
    let mut partitions = BTreeMap::new();
    for stored in &group.offsets {
        let mut each = blank(&stored.partition);
        (each.offset, each.lag) = (stored.start_offset, stored.lag);
        partitions.insert(&stored.partition, each);
    }
    for member in &group.info.members {
        for partition in &member.partitions {
            let each = (partitions.entry(partition)).or_insert_with(|| blank(partition));
            each.members.push(member.id.clone());
        }
    }
    if !group.info.is_share_group() {
        for each in partitions.values_mut() {
            each.lag = each.log.as_ref().and_then(|log| lag_of(each.offset, log));
        }
    }
    GroupLag {
        partitions: partitions.into_values().collect(),
        info: group.info,
        error: group.error,
    }
}

/// Fills in [`PartitionLag::lag_ms`], by fetching the record at each distinct offset of a group that
/// is behind. What cannot be read within `budget`, or may not be read by this user, stays unknown.
pub fn add_time_lag(
    admin: &mut Admin,
    groups: &mut [GroupLag],
    budget: Duration,
) -> Result<(), Error> {
    let mut wanted = BTreeMap::<TopicPartition, BTreeSet<_>>::new();
    let mut ends = BTreeMap::new();
    for each in groups.iter().flat_map(|group| &group.partitions) {
        if let (Some(offset), Some(log)) = (each.next_offset(), &each.log) {
            let offsets = wanted.entry(each.partition.clone()).or_default();
            offsets.insert(offset);
            ends.insert(each.partition.clone(), log.end);
        }
    }
    let unreadable = admin.unreadable_topics(wanted.keys().map(|it| it.topic.as_str()))?;
    wanted.retain(|it, _| !unreadable.contains(&it.topic));
    let ages = match wanted.is_empty() {
        true => BTreeMap::new(),
        false => record_ages(admin, wanted, ends, budget)?,
    };
    for each in groups.iter_mut().flat_map(|group| &mut group.partitions) {
        each.lag_ms = match each.next_offset() {
            Some(offset) => ages.get(&(each.partition.clone(), offset)).copied(),
            None => each.lag.filter(|lag| *lag == 0),
        };
    }
    Ok(())
}

/// The age of the first record from each wanted offset on. It is 0 if only markers follow.
fn record_ages(
    admin: &Admin,
    mut wanted: BTreeMap<TopicPartition, BTreeSet<i64>>,
    ends: BTreeMap<TopicPartition, i64>,
    budget: Duration,
) -> Result<BTreeMap<(TopicPartition, i64), i64>, Error> {
    let (started_at, now_ms) = (Instant::now(), now_ms());
    let mut config = ConsumerConfig::new(admin.connection().clone());
    config.partition_max_bytes = PROBE_BYTES;
    let mut consumer = Consumer::connect_until(config, ends)?;
    consumer.assign_all(
        (wanted.iter()).filter_map(|(it, all)| Some((it, Position::Offset(*all.first()?)))),
    )?;
    let mut ages = BTreeMap::new();
    while let Some(left) = budget.checked_sub(started_at.elapsed()) {
        let found = consumer.await_record_or_end(left, true);
        let record = match found.and_then(|found| found.then(|| consumer.take_record()).transpose())
        {
            Ok(Some(record)) => record,
            Ok(None) => break,
            Err(error) => {
                let failed = error.partition().ok_or_else(|| error.clone())?;
                consumer.unassign(&failed.topic, failed.partition);
                wanted.remove(failed);
                continue;
            }
        };
        let (offset, timestamp_ms) = (record.offset(), record.timestamp_ms());
        let each = TopicPartition::new(record.topic(), record.partition());
        let offsets = wanted.entry(each.clone()).or_default();
        let later = offsets.split_off(&offset.saturating_add(1));
        for reached in std::mem::replace(offsets, later) {
            // An age of 0 is kept for when no record is left, also if the producer's clock is ahead.
            let age_ms = (timestamp_ms >= 0).then(|| (now_ms - timestamp_ms).max(1));
            ages.extend(age_ms.map(|age_ms| ((each.clone(), reached), age_ms)));
        }
        match offsets.first() {
            None => consumer.unassign(&each.topic, each.partition),
            Some(&next) if next - offset > READ_ON_OFFSETS => {
                consumer.seek(&each.topic, each.partition, Position::Offset(next))?;
            }
            Some(_) => {}
        }
    }
    if consumer.has_ended() {
        for (each, offsets) in wanted {
            ages.extend(offsets.into_iter().map(|it| ((each.clone(), it), 0)));
        }
    }
    Ok(ages)
}
