//! The group coordinator in its host, and the ways for requests to reach it.

use std::error::Error;
use std::rc::Rc;

use foldhash::HashSet;
use kafka_protocol::messages::GroupId;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::protocol::StrBytes;

use super::{Hosts, Machine, ask_for, list_all, to_batch, visit_for};
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::broker::view::View;
use crate::config::BrokerConfig;
use crate::group::record::{Encoded, Record};
use crate::group::{Coordinator, Now, Reply, Request, Settings, Topics};
use crate::metadata::{ClusterImage, OFFSETS_TOPIC};
use crate::protocol::batch::Batch;
use crate::protocol::{ErrorCode, LeaderEpoch, TopicId};
use crate::replication::Acks;

impl Machine for Coordinator {
    type Batch = Vec<Encoded>;
    const TOPIC: &str = OFFSETS_TOPIC;

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.coordinators.groups
    }

    fn new(config: &BrokerConfig, _: LeaderEpoch) -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self::new(settings(config), high ^ low)
    }

    fn replay(&mut self, batch: &Batch<'_>, scratch: &mut Vec<u8>) -> Result<(), Box<dyn Error>> {
        for record in batch.records(scratch)? {
            let record = record?;
            let (group, change) = Record::decode(record.key.unwrap_or_default(), record.value)?;
            self.replay(&group, change);
        }
        Ok(())
    }

    async fn append(
        partition: &Partition,
        batch: Self::Batch,
        config: &BrokerConfig,
    ) -> Result<(), ErrorCode> {
        let batch = to_batch(batch.iter().map(|it| (&it.key, &it.value))).finish_valid();
        let appended = partition.append(batch, Acks::All, config.offsets_commit_timeout_ms);
        appended.await.map(drop)
    }

    super::forward_to_inherent_methods!();
}

/// Tells this shard's coordinators of the topics that have changed since `old`.
pub(super) fn follow(shard: &Rc<Shard>, old: &View) {
    let view = shard.view();
    if old.topics.keys().any(|id| !view.topics.contains_key(id)) {
        for host in shard.coordinators.groups.all() {
            // One that is still loading looks for them when it starts.
            host.step(shard, Coordinator::forget_deleted_topics);
        }
    }
}

/// Hands the group's coordinator a request that may be parked, and waits for the answer.
pub async fn ask<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    request: impl FnOnce(Reply<T>) -> Request + Send + 'static,
) -> Result<T, ErrorCode> {
    let id = group.clone();
    ask_for(shard, group, move |groups: &mut Coordinator, reply, now| {
        groups.handle(&id, request(reply), now);
    })
    .await
}

/// Calls `work` on the group's coordinator, for what it can answer at once.
pub async fn visit<T: Send + 'static>(
    shard: &Rc<Shard>,
    group: &StrBytes,
    work: impl FnOnce(&mut Coordinator, Now<'_>) -> T + Send + 'static,
) -> Result<T, ErrorCode> {
    visit_for(shard, group, work).await
}

/// Every group that this broker coordinates.
pub async fn list(shard: &Rc<Shard>) -> Result<Vec<ListedGroup>, ErrorCode> {
    list_all(shard, |groups: &Coordinator, _| groups.list().collect()).await
}

/// Each group once, in the order of first mention.
pub fn distinct(groups: Vec<GroupId>) -> impl Iterator<Item = GroupId> {
    let mut seen = HashSet::default();
    groups.into_iter().filter(move |id| seen.insert(id.clone()))
}

fn settings(config: &BrokerConfig) -> Settings {
    Settings {
        min_session_timeout_ms: config.group_min_session_timeout_ms,
        max_session_timeout_ms: config.group_max_session_timeout_ms,
        initial_rebalance_delay_ms: config.group_initial_rebalance_delay_ms,
        max_members: config.group_max_size,
        max_offset_metadata_bytes: config.offset_metadata_max_bytes,
        offsets_retention_ms: config.offsets_retention_minutes * 60_000,
        retention_check_interval_ms: config.offsets_retention_check_interval_ms,
    }
}

impl Topics for ClusterImage {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        let topic = self.topic(name)?;
        Some((topic.id, topic.partitions.len()))
    }
}
