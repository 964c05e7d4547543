//! OffsetForLeaderEpoch: the end offset of a leader epoch, with which a consumer detects truncation.

use std::rc::Rc;

use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::RequestContext;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset};
use crate::server::shard::Partition;

pub(super) async fn handle(
    cx: &RequestContext,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let view = cx.shard.view();
    let queries = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|asked| {
            cx.authorize_offsets(&topic.topic)?;
            let epochs = (
                LeaderEpoch(asked.current_leader_epoch),
                LeaderEpoch(asked.leader_epoch),
            );
            Ok((view.route(&topic.topic, asked.partition)?, epochs))
        })
    });
    let results = cx.shard.try_on_partitions(queries.collect(), look_up);
    let mut results = results.await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = (topic.partitions.iter().zip(&mut results))
            .map(|(asked, result)| to_wire(asked.partition, result));
        OffsetForLeaderTopicResult::default()
            .with_topic(topic.topic.clone())
            .with_partitions(partitions.collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

fn to_wire(index: i32, result: Result<Option<(LeaderEpoch, Offset)>, ErrorCode>) -> EpochEndOffset {
    let answer = EpochEndOffset::default().with_partition(index);
    match result {
        Ok(Some((epoch, end))) => answer.with_leader_epoch(epoch.0).with_end_offset(end.0),
        Ok(None) => answer,
        Err(code) => answer.with_error_code(code.code()),
    }
}

async fn look_up(
    partition: Rc<Partition>,
    (current, asked): (LeaderEpoch, LeaderEpoch),
) -> Result<Option<(LeaderEpoch, Offset)>, ErrorCode> {
    partition.wait_for_epoch_start().await;
    partition.check_epoch(current)?;
    Ok(partition.end_of_epoch(&*partition.leader_log()?, asked))
}
