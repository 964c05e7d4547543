//! Group lag. A coordinator has the committed offsets, and asks other leaders for their logs' ends.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};
use tracing::debug;

use super::sample::Sample;
use crate::broker::coordinator::Commits;
use crate::broker::follower::Link;
use crate::broker::shard::Shard;
use crate::broker::stream::within;
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, Offset, PartitionId, TopicId};
use crate::runtime;

const VERSION: i16 = 7;
const LATEST: i64 = -1;
const NOT_A_REPLICA: i32 = -1;
/// A leader answers one request without giving way.
const PARTITIONS_PER_REQUEST: usize = 256;
const PATIENCE: Duration = Duration::from_secs(2);
/// Clients choose how many pairs of a group and a topic there are.
const MAX_REPORTED: usize = 10_000;

type Pair<'a> = (&'a str, TopicId);
type Ends = Vec<(PartitionId, Offset)>;

/// The connections that the last scrape used.
#[derive(Default)]
pub(super) struct Links(RefCell<HashMap<NodeId, Link>>);

/// One group's lag on one topic.
#[derive(Default)]
pub(super) struct Lag {
    pub records: i64,
    /// The partitions that `records` leaves out, because no leader gave their ends.
    pub unknown: usize,
}

/// Leaves the greatest lags, in their order, and says how many it took away.
pub(super) fn keep_greatest(lags: &mut Vec<(Pair<'_>, Lag)>) -> usize {
    let left_out = lags.len().saturating_sub(MAX_REPORTED);
    if left_out > 0 {
        lags.sort_by_key(|(_, lag)| Reverse(lag.records));
        lags.truncate(MAX_REPORTED);
        lags.sort_unstable_by_key(|(pair, _)| *pair);
    }
    left_out
}

pub(super) fn by_group_and_topic<'a>(
    samples: impl Iterator<Item = &'a Sample> + Clone,
) -> Vec<(Pair<'a>, Lag)> {
    let ends = samples.clone().flat_map(|sample| &sample.ends);
    let ends: HashMap<_, _> = ends.copied().collect();
    let mut lags = BTreeMap::<_, Lag>::new();
    for (group, offsets) in samples.flat_map(|sample| &sample.commits) {
        for (id, committed) in offsets {
            let lag = lags.entry((group.as_str(), id.topic)).or_default();
            match ends.get(id) {
                Some(end) => lag.records = lag.records.saturating_add((*end - *committed).max(0)),
                None => lag.unknown += 1,
            }
        }
    }
    lags.into_iter().collect()
}

/// The high watermarks that other brokers give in time, for the partitions in `commits`.
pub(super) async fn remote_ends(shard: &Shard, commits: &[Commits]) -> Ends {
    let image = shard.image();
    let mut wanted = HashMap::<NodeId, BTreeSet<PartitionId>>::default();
    for &(id, _) in commits.iter().flat_map(|(_, offsets)| offsets) {
        let leader = image.partition(id).and_then(|(_, state)| state.leader);
        if let Some(leader) = leader.filter(|&leader| leader != shard.node_id()) {
            wanted.entry(leader).or_default().insert(id);
        }
        runtime::yield_if_needed().await;
    }
    let mut kept = shard.stats.links.0.take();
    let asked = wanted.into_iter().map(|(leader, partitions)| {
        let (link, image) = (kept.remove(&leader), &image);
        async move {
            let partitions = Vec::from_iter(partitions);
            let answer = within(
                PATIENCE,
                ask_leader(shard, image, leader, link, &partitions),
            );
            answer.await.unwrap_or_else(|error| {
                debug!("no offsets from node {leader}: {error}");
                Ends::new()
            })
        }
    });
    futures_util::future::join_all(asked).await.concat()
}

async fn ask_leader(
    shard: &Shard,
    image: &ClusterImage,
    leader: NodeId,
    mut kept: Option<Link>,
    partitions: &[PartitionId],
) -> io::Result<Ends> {
    loop {
        let is_new = kept.is_none();
        let mut link = match kept.take() {
            Some(link) => link,
            None => {
                let listener = shard.config().inter_broker_listener();
                let endpoint = image.broker(leader).and_then(|it| it.endpoint(listener));
                let endpoint = endpoint.ok_or(io::ErrorKind::NotFound)?;
                Link::connect(shard, &endpoint, PATIENCE).await?
            }
        };
        match exchange(shard, image, &mut link, partitions).await {
            Ok(ends) => {
                shard.stats.links.0.borrow_mut().insert(leader, link);
                return Ok(ends);
            }
            Err(error) if is_new => return Err(error),
            // The other broker may have restarted since the last scrape.
            Err(_) => {}
        }
    }
}

/// `partitions` are sorted, and in the image.
async fn exchange(
    shard: &Shard,
    image: &ClusterImage,
    link: &mut Link,
    partitions: &[PartitionId],
) -> io::Result<Ends> {
    let latest = |id: &PartitionId| {
        ListOffsetsPartition::default()
            .with_partition_index(id.index)
            .with_timestamp(LATEST)
    };
    let of_topic = |ids: &[PartitionId]| {
        let name = image.topic_by_id(ids[0].topic)?.name.to_string();
        let topic = ListOffsetsTopic::default().with_name(TopicName(name.into()));
        Some(topic.with_partitions(ids.iter().map(latest).collect()))
    };
    let mut ends = Ends::new();
    for ids in partitions.chunks(PARTITIONS_PER_REQUEST) {
        let topics = ids.chunk_by(|a, b| a.topic == b.topic).filter_map(of_topic);
        let request = ListOffsetsRequest::default()
            .with_replica_id(NOT_A_REPLICA.into())
            .with_topics(topics.collect());
        let response = link.call(&request, VERSION, &shard.buffers).await?;
        let answers = response.topics.iter().flat_map(|topic| &topic.partitions);
        for (id, answer) in ids.iter().zip(answers) {
            if answer.error_code == 0 && answer.partition_index == id.index && answer.offset >= 0 {
                ends.push((*id, Offset(answer.offset)));
            }
        }
    }
    Ok(ends)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_too_many_lags_the_least_are_left_out() {
        let names = Vec::from_iter((0..MAX_REPORTED + 2).map(|index| format!("{index:05}")));
        let lag = |records| Lag {
            records,
            unknown: 0,
        };
        let pairs = names
            .iter()
            .map(|name| (name.as_str(), TopicId(uuid::Uuid::nil())));
        let mut lags = Vec::from_iter(pairs.zip((0..).map(lag)));
        assert_eq!(keep_greatest(&mut lags), 2);
        assert_eq!((lags.len(), lags[0].0.0), (MAX_REPORTED, "00002"));
        assert_eq!(keep_greatest(&mut lags), 0);
    }
}
