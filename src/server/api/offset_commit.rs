//! OffsetCommit: the response waits until the offsets are in `__consumer_offsets`.

use std::sync::Arc;

use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse, TopicName};
use uuid::Uuid;

use super::RequestContext;
use crate::coordinator::group::{GroupRequest, commit_response};
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::Operation;
use crate::server::coordinators::{self, commit_sync};

const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 10;

pub(super) async fn handle(
    cx: &RequestContext,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let has_topic_ids = cx.version >= FIRST_VERSION_WITH_TOPIC_IDS;
    authorize_and_commit(cx, Ok(()), request, has_topic_ids, async |request| {
        let (sent, version) = (request.clone(), cx.version);
        let commit = move |reply| GroupRequest::Commit(sent, version, reply);
        coordinators::ask_group(&cx.shard, &request.group_id, commit).await
    })
    .await
}

/// Resolves topic ids, authorizes each topic, and fsyncs the partitions' records. Calls `commit` with
/// the topics that pass, and adds errors for the others. An error in `authorized` fails every topic.
pub(super) async fn authorize_and_commit(
    cx: &RequestContext,
    authorized: Result<(), ErrorCode>,
    mut request: OffsetCommitRequest,
    has_topic_ids: bool,
    commit: impl AsyncFnOnce(Arc<OffsetCommitRequest>) -> Result<OffsetCommitResponse, ErrorCode>,
) -> OffsetCommitResponse {
    let authorized =
        authorized.and_then(|()| cx.authorize_group(Operation::Read, &request.group_id));
    let mut refused = Vec::new();
    request.topics.retain_mut(|topic| {
        let verdict = authorized.and_then(|()| {
            if has_topic_ids {
                topic.name = topic_name(cx, topic.topic_id).ok_or(ErrorCode::UnknownTopicId)?;
            }
            cx.authorize_topic(Operation::Read, &topic.name)
        });
        refused.extend(verdict.err().map(|code| refuse(topic, code)));
        verdict.is_ok()
    });
    let unsynced = commit_sync::sync_topics(&cx.shard, &request.topics).await;
    let is_unsynced = |topic: &mut OffsetCommitRequestTopic| unsynced.contains(&topic.name.0);
    // Every client retries on this code, without looking for another coordinator.
    let postponed = request.topics.extract_if(.., is_unsynced);
    refused.extend(postponed.map(|topic| refuse(&topic, ErrorCode::CoordinatorLoadInProgress)));
    if request.topics.is_empty() && (authorized.is_err() || !refused.is_empty()) {
        return OffsetCommitResponse::default().with_topics(refused);
    }
    let request = Arc::new(request);
    let failed = |error| commit_response(&request, &*cx.shard.image(), |_, _, _| Err(error));
    let mut response = commit(request.clone()).await.unwrap_or_else(failed);
    response.topics.extend(refused);
    response
}

pub(super) fn topic_name(cx: &RequestContext, id: Uuid) -> Option<TopicName> {
    let image = cx.shard.image();
    let topic = image.topic_by_id(TopicId(id))?;
    Some(TopicName(topic.name.to_string().into()))
}

fn refuse(topic: &OffsetCommitRequestTopic, code: ErrorCode) -> OffsetCommitResponseTopic {
    let partitions = topic.partitions.iter().map(|partition| {
        OffsetCommitResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_error_code(code.code())
    });
    OffsetCommitResponseTopic::default()
        .with_name(topic.name.clone())
        .with_topic_id(topic.topic_id)
        .with_partitions(partitions.collect())
}
