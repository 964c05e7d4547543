//! Takes a whole sample.

use std::sync::Arc;
use std::time::Duration;

use super::brokers::{self, BrokerSample};
use super::groups::{self, GroupSample};
use super::topics::{self, TopicSample};
use crate::client::{Admin, ConnectionConfig, Error, TopicInfo};
use crate::console::series::Series;
use crate::runtime::now_ms;
use crate::tools::health::Health;
use crate::tools::sizes::Sizes;

/// A broker that has just died must not hold up the news of it for the whole request timeout.
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Sampling {
    pub interval: Duration,
    /// How long a group's offset must stay put, with records to read, to count as stuck.
    pub stuck_after: Duration,
}

impl Sampling {
    pub const DEFAULT: Self = Self {
        interval: Duration::from_secs(2),
        stuck_after: Duration::from_secs(30),
    };
}

#[derive(Default)]
pub struct Snapshot {
    pub at_ms: i64,
    pub cluster_id: String,
    pub brokers: Vec<BrokerSample>,
    /// Empty if the cluster is healthy.
    pub problems: Vec<String>,
    /// One copy of each partition whose size is known.
    pub size_bytes: Option<u64>,
    /// Whether a broker has confirmed that the user has Describe on the cluster.
    pub may_describe_cluster: bool,
    /// Ordered by name.
    pub topics: Vec<TopicSample>,
    /// Ordered by id. They are the last sample's if they could not be read.
    pub groups: Arc<Vec<GroupSample>>,
    /// Records written each second, outside the internal topics.
    pub rate: Series,
    /// The known lag of all groups.
    pub lag: Series,
    /// What could not be found out.
    pub warnings: Vec<String>,
}

impl Snapshot {
    /// Connects anew, so that a cluster that is down or a password that was changed shows at once.
    pub fn take(
        connection: &ConnectionConfig,
        sampling: Sampling,
        previous: &Self,
    ) -> Result<Self, Error> {
        let mut connection = connection.clone();
        connection.request_timeout = connection.request_timeout.min(MAX_REQUEST_TIMEOUT);
        let admin = &mut Admin::connect(connection)?;
        let listed = admin.topics()?;
        let health = Health::assess(admin, &listed)?;
        let mut sizes = Sizes::default();
        for &broker in &health.answering {
            sizes.add(broker, admin.log_dirs(broker));
        }
        let failures = sizes.failures.iter();
        let mut warnings = Vec::from_iter(failures.map(|it| format!("Sizes are missing: {it}")));
        // Before the logs, or a busy group would seem to be past their ends.
        let offsets = groups::read_offsets(admin, &previous.groups);
        let partitions = Vec::from_iter(listed.iter().flat_map(TopicInfo::topic_partitions));
        let logs = admin.log_ranges(&partitions.iter().collect())?;
        let topics = topics::sample(listed, &logs, &sizes, &previous.topics);
        let groups = offsets.and_then(|it| {
            groups::sample(admin, it, &logs, sampling.stuck_after, &previous.groups)
        });
        let (groups, lag) = match groups {
            Ok(groups) => {
                let lags = groups.iter().filter_map(|group| group.lag);
                let lag = lags.fold(0, i64::saturating_add);
                (Arc::new(groups), Some(lag as f64))
            }
            Err(error) => {
                warnings.push(format!("The groups are not up to date: {error}"));
                (previous.groups.clone(), None)
            }
        };
        let rates = topics.iter().filter(|topic| !topic.is_internal);
        let rate = rates.filter_map(|it| it.rate.latest()).reduce(|a, b| a + b);
        let partitions = topics.iter().flat_map(|topic| &topic.partitions);
        let size_bytes = partitions.filter_map(|it| it.size_bytes).sum();
        let has_sizes = !health.answering.is_empty();
        let at_ms = now_ms();
        let mut snapshot = Self {
            at_ms,
            brokers: brokers::sample(&health),
            problems: health.problems(),
            size_bytes: has_sizes.then_some(size_bytes),
            may_describe_cluster: has_sizes || health.quorum.is_ok(),
            cluster_id: health.cluster.cluster_id,
            topics,
            groups,
            rate: previous.rate.with(at_ms, rate.map(f64::from)),
            lag: previous.lag.with(at_ms, lag),
            warnings,
        };
        for name in snapshot.groups.iter().flat_map(|group| &group.topics) {
            if let Some(index) = topics::position(&snapshot.topics, name) {
                snapshot.topics[index].groups += 1;
            }
        }
        Ok(snapshot)
    }

    pub fn topic(&self, name: &str) -> Option<&TopicSample> {
        Some(&self.topics[topics::position(&self.topics, name)?])
    }

    pub fn group(&self, id: &str) -> Option<&GroupSample> {
        groups::find(&self.groups, id)
    }
}
