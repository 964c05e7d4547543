//! DeleteShareGroupOffsets: removes the state that a share group without members has in some topics.

use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic;
use kafka_protocol::messages::{DeleteShareGroupOffsetsRequest, DeleteShareGroupOffsetsResponse};

use super::{RequestContext, share_groups};
use crate::coordinator::group::GroupError;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DeleteShareGroupOffsetsRequest,
) -> DeleteShareGroupOffsetsResponse {
    let response = DeleteShareGroupOffsetsResponse::default();
    match delete(cx, &request).await {
        Ok(topics) => response.with_responses(topics),
        Err(error) => {
            (response.with_error_code(error.0.code())).with_error_message(error.message())
        }
    }
}

async fn delete(
    cx: &RequestContext,
    request: &DeleteShareGroupOffsetsRequest,
) -> Result<Vec<DeleteShareGroupOffsetsResponseTopic>, GroupError> {
    share_groups::admit(cx, Operation::Delete, &request.group_id)?;
    let found = (request.topics.iter()).map(|it| share_groups::find_to_read(cx, &it.topic_name));
    let found = Vec::from_iter(found.map(|it| it.map(|(id, _)| id)));
    let only = Some(found.iter().flatten().copied().collect());
    let outcomes = share_groups::delete_state(&cx.shard, &request.group_id, only).await?;
    let answers = request.topics.iter().zip(found).map(|(topic, found)| {
        let answer = DeleteShareGroupOffsetsResponseTopic::default()
            .with_topic_name(topic.topic_name.clone());
        match found.map(|id| (id, outcomes.get(&id))) {
            Ok((id, Some(Ok(())))) => answer.with_topic_id(id.0),
            Ok((_, None)) => answer
                .with_error_code(ErrorCode::UnknownTopicOrPartition.code())
                .with_error_message(Some("The group has no offsets in this topic.".into())),
            Ok((_, Some(&Err(code)))) | Err(code) => answer.with_error_code(code.code()),
        }
    });
    Ok(answers.collect())
}
