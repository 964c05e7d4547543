//! ShareGroupDescribe: each share group's epochs, members and assignments.

use kafka_protocol::messages::share_group_describe_response::DescribedGroup;
use kafka_protocol::messages::{GroupId, ShareGroupDescribeRequest, ShareGroupDescribeResponse};

use super::describe_groups::{hidden_topic, not_found};
use super::{RequestContext, share_groups};
use crate::protocol::ErrorCode;
use crate::security::acl::{Operation, ResourceType};
use crate::server::coordinators;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let answers = coordinators::distinct(request.group_ids).map(async |group| {
        let mut described = describe(cx, &group).await.with_group_id(group);
        if request.include_authorized_operations && described.error_code == 0 {
            described.authorized_operations =
                cx.operations(ResourceType::Group, &described.group_id);
        }
        described
    });
    ShareGroupDescribeResponse::default().with_groups(coordinators::gather(answers).await)
}

fn shows_hidden_topic(cx: &RequestContext, group: &DescribedGroup) -> bool {
    (group.members.iter())
        .flat_map(|member| &member.assignment.topic_partitions)
        .any(|topic| (cx.authorize_topic(Operation::Describe, &topic.topic_name)).is_err())
}

async fn describe(cx: &RequestContext, group: &GroupId) -> DescribedGroup {
    let refused = |error: ErrorCode| DescribedGroup::default().with_error_code(error.code());
    if let Err(code) = share_groups::admit(cx, Operation::Describe, group) {
        return refused(code);
    }
    let id = group.0.clone();
    let described = coordinators::with_group(&cx.shard, group, move |groups, now| {
        groups.describe_share_group(&id, now.topics)
    });
    match described.await {
        Ok(Ok(described)) if shows_hidden_topic(cx, &described) => {
            refused(ErrorCode::TopicAuthorizationFailed).with_error_message(hidden_topic())
        }
        Ok(Ok(described)) => described,
        Ok(Err(why)) => {
            refused(ErrorCode::GroupIdNotFound).with_error_message(not_found(group, why))
        }
        Err(error) => refused(error),
    }
}
