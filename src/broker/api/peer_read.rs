//! The Fetch with which a broker asks any replica for checked batches, to mend its own log.

use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::Context;
use crate::broker::LogRange;
use crate::broker::connection::PEER_CLIENT_ID;
use crate::broker::partition::{ANY_REPLICA, Partition};
use crate::broker::view::TopicRef;
use crate::protocol::{ErrorCode, Offset, TopicId};

/// It reads what is not committed, so it is for those who may fetch as followers.
pub(super) fn is_meant(cx: &Context, request: &FetchRequest) -> bool {
    request.replica_state.replica_id == ANY_REPLICA
        && &*cx.client_id == PEER_CLIENT_ID
        && *cx.listener == *cx.shard.config().inter_broker_listener()
        && cx.authorize_node().is_ok()
}

/// Answers for the first partition, which is all that a broker names.
pub(super) async fn read(
    cx: &Context,
    request: &FetchRequest,
) -> (FetchResponse, Vec<Option<LogRange>>) {
    let topic = request.topics.first();
    let Some((topic, asked)) = topic.and_then(|topic| Some((topic, topic.partitions.first()?)))
    else {
        return Default::default();
    };
    let view = cx.shard.view();
    let route = view.topic(&TopicRef::Id(TopicId(topic.topic_id)));
    let route = route.and_then(|topic| topic.route(asked.partition));
    let query = route.map(|route| (route, Offset(asked.fetch_offset)));
    let read =
        |partition: Rc<Partition>, offset| async move { partition.read_for_peer(offset).await };
    let result = cx
        .shard
        .try_on_partitions(vec![query], read)
        .await
        .remove(0);
    let mut data = PartitionData::default()
        .with_partition_index(asked.partition)
        .with_records(Some(Bytes::new()));
    let (range, high_watermark) = result.unwrap_or_else(|code| {
        // A replica that is only now being added has nothing to compare.
        data.error_code = match code {
            ErrorCode::NotLeaderOrFollower => ErrorCode::KafkaStorageError.code(),
            code => code.code(),
        };
        (None, None)
    });
    data.high_watermark = high_watermark.map_or(-1, |offset| offset.0);
    let topic = FetchableTopicResponse::default()
        .with_topic_id(topic.topic_id)
        .with_partitions(vec![data]);
    (
        FetchResponse::default().with_responses(vec![topic]),
        vec![range],
    )
}
