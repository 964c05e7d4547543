//! Each group's members and lag, the lag's history, and the partitions in which it is stuck.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::client::{Admin, Error, GroupOffsets, MemberInfo, ShareOffset, TopicPartition};
use crate::console::series::Series;
use crate::runtime::now_ms;
use crate::tools::lag::{GroupLag, Logs, PartitionLag, add_time_lag, measure};

/// How long one sample may fetch records for their timestamps.
const TIME_LAG_BUDGET: Duration = Duration::from_secs(2);
/// Describe on the cluster lists every group. One that the user may not describe is asked about only
/// this often, since the broker logs each denial.
const DENIED_GROUP_INTERVAL: Duration = Duration::from_secs(10 * 60);

pub struct GroupSample {
    pub id: String,
    pub kind: &'static str,
    pub state: String,
    /// Why its members or offsets are missing.
    pub error: Option<Error>,
    /// When a broker denied the request for them.
    denied_at: Option<Instant>,
    pub members: Vec<MemberSample>,
    /// Ordered by partition.
    pub offsets: Vec<OffsetSample>,
    /// Those that it has offsets for or is assigned, in order.
    pub topics: Vec<String>,
    /// The sum and the maximum over the partitions in which they are known.
    pub lag: Option<i64>,
    pub lag_ms: Option<i64>,
    /// The number of partitions that `lag` leaves out.
    pub unknown: usize,
    pub stuck: usize,
    pub lag_history: Series,
    pub lag_seconds_history: Series,
    sampled_at: Instant,
}

pub struct MemberSample(pub MemberInfo);

pub struct OffsetSample {
    pub progress: PartitionLag,
    /// The `client.id` of the first member that is assigned the partition.
    pub client: Option<String>,
    /// For a consumer group without a commit here, where the log ended when that was first seen.
    uncommitted_from: Option<i64>,
    /// Since when the group has had records to read from this same offset.
    waiting_since: Option<Instant>,
    /// How long that has been, if it counts as stuck.
    pub stuck_for: Option<Duration>,
}

pub fn find<'a>(groups: &'a [GroupSample], id: &str) -> Option<&'a GroupSample> {
    Some(&groups[groups.binary_search_by(|it| it.id.as_str().cmp(id)).ok()?])
}

pub fn read_offsets(
    admin: &mut Admin,
    previous: &[GroupSample],
) -> Result<Vec<GroupOffsets>, Error> {
    admin.all_group_offsets(|id| {
        let group = find(previous, id)?;
        group.recent_denial().and(group.error.clone())
    })
}

pub fn sample(
    admin: &mut Admin,
    listed: Vec<GroupOffsets>,
    logs: &Logs,
    stuck_after: Duration,
    previous: &[GroupSample],
) -> Result<Vec<GroupSample>, Error> {
    let (mut groups, mut moved) = (Vec::new(), Vec::new());
    let (now, at_ms) = (Instant::now(), now_ms());
    for mut group in listed {
        let earlier = find(previous, &group.info.id);
        earlier.inspect(|it| it.keep_uncommitted(&mut group, logs));
        let mut group = measure(group, logs);
        match earlier.and_then(|it| it.aged_time_lags(&group, now)) {
            Some(lags_ms) => {
                (group.partitions.iter_mut().zip(lags_ms))
                    .for_each(|(it, ms)| it.lag_ms = Some(ms));
                groups.push(group);
            }
            None => moved.push(group),
        }
    }
    add_time_lag(admin, &mut moved, TIME_LAG_BUDGET)?;
    groups.append(&mut moved);
    groups.sort_by(|a, b| a.info.id.cmp(&b.info.id));
    let sample = |group: GroupLag| {
        let earlier = find(previous, &group.info.id);
        let mut sample = GroupSample::new(group, earlier, now, stuck_after);
        let (lag, lag_ms) = (sample.lag, sample.lag_ms);
        let past = earlier.unwrap_or(&sample);
        (sample.lag_history, sample.lag_seconds_history) = (
            (past.lag_history).with(at_ms, lag.map(|it| it as f64)),
            (past.lag_seconds_history).with(at_ms, lag_ms.map(|it| it as f64 / 1000.0)),
        );
        sample
    };
    Ok(groups.into_iter().map(sample).collect())
}

impl GroupSample {
    fn new(group: GroupLag, earlier: Option<&Self>, now: Instant, stuck_after: Duration) -> Self {
        let (members, is_share_group) = (group.info.members.iter(), group.info.is_share_group());
        let clients: HashMap<_, _> = members.map(|it| (&it.id, &it.client_id)).collect();
        let sample = |progress: PartitionLag| {
            let before = earlier.and_then(|group| group.offset(&progress.partition));
            let unmoved = before.filter(|it| it.progress.offset == progress.offset);
            let is_uncommitted = progress.offset.is_none() && !is_share_group;
            let log = progress.log.as_ref().filter(|_| is_uncommitted);
            let uncommitted_from = unmoved
                .and_then(|it| it.uncommitted_from)
                .or(log.map(|log| log.end));
            let is_waiting = match log.zip(uncommitted_from) {
                // A member that starts at the end has nothing to commit until a record comes.
                Some((log, from)) => {
                    !log.is_empty() && (log.end > from || progress.members.is_empty())
                }
                // With no lag in time, only transaction markers are left to read.
                None => progress.next_offset().is_some() && progress.lag_ms != Some(0),
            };
            let since = is_waiting.then(|| unmoved.and_then(|it| it.waiting_since).unwrap_or(now));
            OffsetSample {
                client: (progress.members.first())
                    .and_then(|id| Some(clients.get(id)?.to_string())),
                progress,
                uncommitted_from,
                waiting_since: since,
                stuck_for: since.map(|it| now - it).filter(|it| *it >= stuck_after),
            }
        };
        let offsets = Vec::from_iter(group.partitions.into_iter().map(sample));
        let progress = || offsets.iter().map(|it| &it.progress);
        let mut topics = Vec::from_iter(progress().map(|it| &it.partition.topic));
        topics.dedup();
        Self {
            kind: group.info.kind.name(),
            id: group.info.id,
            state: group.info.state,
            denied_at: (group.error.as_ref().is_some_and(Error::is_denial))
                .then(|| earlier.and_then(Self::recent_denial).unwrap_or(now)),
            error: group.error,
            members: group.info.members.into_iter().map(MemberSample).collect(),
            topics: topics.into_iter().cloned().collect(),
            lag: progress()
                .filter_map(|it| it.lag)
                .reduce(i64::saturating_add),
            // A partition that is behind by an unknown time may be the furthest behind.
            lag_ms: (progress().filter(|it| it.lag.is_some()).map(|it| it.lag_ms))
                .reduce(|a, b| Some(a?.max(b?)))
                .flatten(),
            unknown: progress().filter(|it| it.lag.is_none()).count(),
            stuck: offsets.iter().filter(|it| it.stuck_for.is_some()).count(),
            offsets,
            lag_history: Series::default(),
            lag_seconds_history: Series::default(),
            sampled_at: now,
        }
    }

    /// Only an assignment ties a group to a partition in which it has never committed. This keeps those
    /// partitions while it has none, as when its consumers keep failing.
    fn keep_uncommitted(&self, group: &mut GroupOffsets, logs: &Logs) {
        let is_assigned = group
            .info
            .members
            .iter()
            .any(|it| !it.partitions.is_empty());
        if is_assigned || group.error.is_some() {
            return;
        }
        let uncommitted = self
            .offsets
            .iter()
            .filter(|it| it.uncommitted_from.is_some());
        let partitions = uncommitted
            .map(|it| &it.progress.partition)
            .filter(|it| logs.contains_key(it));
        let kept = partitions.map(|it| ShareOffset {
            partition: it.clone(),
            start_offset: None,
            lag: None,
        });
        // In front, so that a commit that has come since replaces its entry.
        group.offsets.splice(..0, kept);
    }

    /// `None` if the members could not be described.
    pub fn member_count(&self) -> Option<usize> {
        self.error.is_none().then_some(self.members.len())
    }

    fn recent_denial(&self) -> Option<Instant> {
        (self.denied_at).filter(|at| self.sampled_at - *at < DENIED_GROUP_INTERVAL)
    }

    fn offset(&self, partition: &TopicPartition) -> Option<&OffsetSample> {
        let found = (self.offsets).binary_search_by(|it| it.progress.partition.cmp(partition));
        Some(&self.offsets[found.ok()?])
    }

    /// The lags in time of a group that waits for the same records as in this sample, so that they
    /// need not be fetched again.
    fn aged_time_lags(&self, group: &GroupLag, now: Instant) -> Option<Vec<i64>> {
        let passed_ms = (now - self.sampled_at).as_millis() as i64;
        let aged = |progress: &PartitionLag| {
            if progress.lag == Some(0) {
                return Some(0);
            }
            let before = &self.offset(&progress.partition)?.progress;
            let is_same = before.next_offset()? == progress.next_offset()?;
            Some(before.lag_ms.filter(|ms| is_same && *ms > 0)? + passed_ms)
        };
        group.partitions.iter().map(aged).collect()
    }
}
