//! OffsetDelete: removes a group's offsets for topics that it does not subscribe to.

use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::RequestContext;
use crate::coordinator::group::GroupRequest;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    mut request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let (group, mut refused) = (request.group_id.0.clone(), Vec::new());
    request.topics.retain(|topic| {
        let denial = cx.authorize_topic(Operation::Read, &topic.name).err();
        refused.extend(denial.map(|code| refuse(topic, code)));
        denial.is_none()
    });
    let delete = |reply| GroupRequest::DeleteOffsets(request, reply);
    match cx.ask_group(Operation::Delete, &group, delete).await {
        Ok(mut response) => {
            response.topics.extend(refused);
            response
        }
        Err(error) => OffsetDeleteResponse::default().with_error_code(error.code()),
    }
}

fn refuse(topic: &OffsetDeleteRequestTopic, code: ErrorCode) -> OffsetDeleteResponseTopic {
    let answer = OffsetDeleteResponsePartition::default().with_error_code(code.code());
    let partitions = topic.partitions.iter();
    let partitions = partitions.map(|it| answer.clone().with_partition_index(it.partition_index));
    OffsetDeleteResponseTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(partitions.collect())
}
