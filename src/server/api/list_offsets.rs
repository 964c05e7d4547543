//! ListOffsets: a partition's earliest or latest offset, or the first offset at or after a timestamp.

use std::rc::Rc;

use foldhash::HashMap;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::RequestContext;
use crate::partition::{READ_COMMITTED, largest_timestamp, offset_for_time};
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::server::shard::Partition;
use crate::storage::TimedOffset;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const LARGEST_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;
const FIRST_VERSION_WITH_EPOCHS: i16 = 4;
const FIRST_VERSION_WITH_OFFSET_NOT_AVAILABLE: i16 = 5;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let asked = || {
        let topics = request.topics.iter();
        topics.flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(move |asked| (&topic.name, asked))
        })
    };
    let mut mentions = HashMap::default();
    for (name, asked) in asked() {
        *mentions.entry((name, asked.partition_index)).or_insert(0) += 1;
    }
    let (view, committed_only) = (cx.shard.view(), request.isolation_level == READ_COMMITTED);
    let queries = asked().map(|(name, asked)| {
        cx.authorize_offsets(name)?;
        if mentions[&(name, asked.partition_index)] > 1 {
            return Err(ErrorCode::InvalidRequest);
        }
        if !is_known(asked.timestamp, cx.version) {
            return Err(ErrorCode::UnsupportedVersion);
        }
        let route = view.route(name, asked.partition_index)?;
        Ok((
            route,
            (
                LeaderEpoch(asked.current_leader_epoch),
                asked.timestamp,
                committed_only,
            ),
        ))
    });
    let results = cx.shard.try_on_partitions(queries.collect(), look_up);
    let mut results = results.await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = (topic.partitions.iter().zip(&mut results))
            // A partition that is named several times has one entry.
            .filter(|(asked, _)| {
                mentions
                    .remove(&(&topic.name, asked.partition_index))
                    .is_some()
            })
            .map(|(asked, result)| to_wire(asked.partition_index, result, cx.version));
        ListOffsetsTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

fn to_wire(
    index: i32,
    result: Result<Option<TimedOffset>, ErrorCode>,
    version: i16,
) -> ListOffsetsPartitionResponse {
    let answer = ListOffsetsPartitionResponse::default().with_partition_index(index);
    match result {
        Err(ErrorCode::OffsetNotAvailable) if version < FIRST_VERSION_WITH_OFFSET_NOT_AVAILABLE => {
            answer.with_error_code(ErrorCode::LeaderNotAvailable.code())
        }
        Err(code) => answer.with_error_code(code.code()),
        Ok(None) => answer,
        Ok(Some(found)) => answer
            .with_offset(found.offset.0)
            .with_timestamp(found.timestamp_ms)
            .with_leader_epoch(match version {
                FIRST_VERSION_WITH_EPOCHS.. => found.leader_epoch.0,
                _ => -1,
            }),
    }
}

fn is_known(timestamp: i64, version: i16) -> bool {
    match timestamp {
        EARLIEST.. => true,
        LARGEST_TIMESTAMP => version >= 7,
        EARLIEST_LOCAL => version >= 8,
        LATEST_TIERED => version >= 9,
        EARLIEST_PENDING_UPLOAD => version >= 11,
        _ => false,
    }
}

async fn look_up(
    partition: Rc<Partition>,
    (current_epoch, timestamp, committed_only): (LeaderEpoch, i64, bool),
) -> Result<Option<TimedOffset>, ErrorCode> {
    partition.wait_for_epoch_start().await;
    partition.check_epoch(current_epoch)?;
    let log = partition.leader_log()?;
    let end = match committed_only {
        true => partition.last_stable_offset(&log),
        false => partition.high_watermark(),
    };
    // Fails on a new leader whose high watermark may still be below the previous leader's.
    let latest = partition.latest_offset().map(|_| end);
    let untimed = |offset, leader_epoch| {
        Some(TimedOffset {
            offset,
            timestamp_ms: -1,
            leader_epoch,
        })
    };
    let at = |offset| {
        let epoch = partition.epoch_at(&log, offset);
        untimed(offset, epoch.unwrap_or(LeaderEpoch(-1)))
    };
    let found = match timestamp {
        LATEST => untimed(latest?, partition.leader_epoch()),
        EARLIEST => at(partition.log_start(&log)),
        EARLIEST_LOCAL => at(log.log_start()),
        LATEST_TIERED => match partition.remote_log() {
            remote if remote.is_empty() => None,
            remote => {
                let last = remote.end + -1;
                untimed(last, remote.epoch_at(last).unwrap_or(LeaderEpoch(-1)))
            }
        },
        EARLIEST_PENDING_UPLOAD if !partition.config().is_tiered => None,
        EARLIEST_PENDING_UPLOAD => at(partition.remote_log().end.max(log.log_start())),
        // These futures are large, and every look-up's is moved several times.
        LARGEST_TIMESTAMP => Box::pin(largest_timestamp(&partition, &log, latest?)).await?,
        _ => Box::pin(offset_for_time(&partition, &log, timestamp, end)).await?,
    };
    if found.is_none() && timestamp >= 0 {
        latest?;
    }
    Ok(found)
}
