//! Each topic's partitions, offsets and size, and the rate at which it is written.

use std::ops::Range;
use std::time::Instant;

use crate::client::{PartitionInfo, TopicInfo, TopicPartition};
use crate::console::series::Series;
use crate::runtime::now_ms;
use crate::tools::lag::Logs;
use crate::tools::sizes::Sizes;

pub struct TopicSample {
    pub name: String,
    id: Option<String>,
    pub is_internal: bool,
    pub partitions: Vec<PartitionSample>,
    pub size_bytes: Option<u64>,
    /// Offsets written each second.
    pub rate: Series,
    /// The number of groups that read it.
    pub groups: usize,
    sampled_at: Instant,
}

pub struct PartitionSample {
    pub topic: String,
    pub info: PartitionInfo,
    /// From the log start offset to the high watermark.
    pub log: Option<Range<i64>>,
    pub size_bytes: Option<u64>,
}

impl TopicSample {
    /// The offsets that its logs span. Compacted records and transaction markers count.
    pub fn records(&self) -> Option<i64> {
        self.partitions.iter().try_fold(0i64, |sum, partition| {
            let log = partition.log.as_ref()?;
            Some(sum.saturating_add(log.end - log.start))
        })
    }

    /// Over the partitions that had a leader both times.
    fn rate_since(&self, earlier: &Self) -> Option<f64> {
        let pairs = self.partitions.iter().zip(&earlier.partitions);
        let written = pairs.filter_map(|(now, then)| {
            Some((now.log.as_ref()?.end - then.log.as_ref()?.end).max(0) as f64)
        });
        let seconds = (self.sampled_at - earlier.sampled_at).as_secs_f64();
        Some(written.reduce(|a, b| a + b)? / seconds)
    }
}

pub fn position(topics: &[TopicSample], name: &str) -> Option<usize> {
    topics
        .binary_search_by(|it| it.name.as_str().cmp(name))
        .ok()
}

pub fn sample(
    topics: Vec<TopicInfo>,
    logs: &Logs,
    sizes: &Sizes,
    previous: &[TopicSample],
) -> Vec<TopicSample> {
    let (sampled_at, at_ms) = (Instant::now(), now_ms());
    let sample = |topic: TopicInfo| {
        let size_bytes = sizes.topic(&topic);
        let partitions = topic.partitions.into_iter().map(|info| PartitionSample {
            topic: topic.name.clone(),
            log: (logs.get(&TopicPartition::new(&topic.name, info.index))).cloned(),
            size_bytes: sizes.partition(&topic.name, &info),
            info,
        });
        let mut sample = TopicSample {
            partitions: partitions.collect(),
            name: topic.name,
            id: topic.id,
            is_internal: topic.internal,
            size_bytes,
            rate: Series::default(),
            groups: 0,
            sampled_at,
        };
        let earlier = position(previous, &sample.name).map(|index| &previous[index]);
        if let Some(earlier) = earlier.filter(|earlier| earlier.id == sample.id) {
            sample.rate = earlier.rate.with(at_ms, sample.rate_since(earlier));
        }
        sample
    };
    topics.into_iter().map(sample).collect()
}
