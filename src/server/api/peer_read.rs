//! The Fetch that a broker sends to any replica, leader or not, for checksum-verified batches with
//! which to repair its own log.

use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::RequestContext;
use crate::partition::{ANY_REPLICA, RequestKind};
use crate::protocol::{ErrorCode, PartitionId, TopicId, TopicRef};
use crate::server::connection::LogRange;
use crate::server::peers::PEER_CLIENT_ID;
use crate::server::shard::Shard;

/// This read returns uncommitted records, so it needs the same authorization as a follower.
pub(super) fn is_peer_read(cx: &RequestContext, request: &FetchRequest) -> bool {
    request.replica_state.replica_id == ANY_REPLICA
        && &*cx.client_id == PEER_CLIENT_ID
        && *cx.listener == *cx.shard.config().inter_broker_listener()
        && cx.authorize_node().is_ok()
}

/// Reads only the first partition: a broker never asks for more.
pub(super) async fn read(
    cx: &RequestContext,
    request: &FetchRequest,
) -> (FetchResponse, Vec<Option<LogRange>>) {
    let topic = request.topics.first();
    let Some((topic, asked)) = topic.and_then(|topic| Some((topic, topic.partitions.first()?)))
    else {
        return Default::default();
    };
    let id = PartitionId {
        topic: TopicId(topic.topic_id),
        index: asked.partition,
    };
    let gate = &cx.shard.replicas.gate;
    gate.pass(RequestKind::Fetch, |it| it == id).await;
    let view = cx.shard.view();
    let (data, range) = match view
        .topic(&TopicRef::Id(id.topic))
        .and_then(|it| it.route(id.index))
    {
        Ok((owner, _)) => {
            let asked = asked.clone();
            let read =
                move |it: Rc<Shard>| async move { it.replicas.read_for_peer(id, &asked).await };
            cx.shard.call(owner, read).await
        }
        Err(code) => {
            // A replica that is only now being added has nothing to compare.
            let code = match code {
                ErrorCode::NotLeaderOrFollower => ErrorCode::KafkaStorageError,
                code => code,
            };
            let data = PartitionData::default()
                .with_partition_index(id.index)
                .with_high_watermark(-1)
                .with_records(Some(Bytes::new()));
            (data.with_error_code(code.code()), None)
        }
    };
    let topic = FetchableTopicResponse::default()
        .with_topic_id(topic.topic_id)
        .with_partitions(vec![data]);
    (
        FetchResponse::default().with_responses(vec![topic]),
        vec![range],
    )
}
