//! ConsumerGroupDescribe: each consumer group's epochs, members, assignments and targets.

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, GroupId,
};

use super::RequestContext;
use super::describe_groups::{hidden_topic, not_found};
use crate::protocol::ErrorCode;
use crate::security::acl::{Operation, ResourceType};
use crate::server::coordinators;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let answers = coordinators::distinct(request.group_ids).map(async |group| {
        let mut described = describe(cx, &group).await.with_group_id(group);
        if request.include_authorized_operations && described.error_code == 0 {
            described.authorized_operations =
                cx.operations(ResourceType::Group, &described.group_id);
        }
        described
    });
    ConsumerGroupDescribeResponse::default().with_groups(coordinators::gather(answers).await)
}

fn shows_hidden_topic(cx: &RequestContext, group: &DescribedGroup) -> bool {
    (group.members.iter())
        .flat_map(|member| [&member.assignment, &member.target_assignment])
        .flat_map(|assignment| &assignment.topic_partitions)
        .any(|topic| {
            cx.authorize_topic(Operation::Describe, &topic.topic_name)
                .is_err()
        })
}

async fn describe(cx: &RequestContext, group: &GroupId) -> DescribedGroup {
    let refused = |error: ErrorCode| DescribedGroup::default().with_error_code(error.code());
    if let Err(code) = cx.authorize_group(Operation::Describe, group) {
        return refused(code);
    }
    if group.is_empty() {
        return refused(ErrorCode::InvalidGroupId);
    }
    let id = group.0.clone();
    let described = coordinators::with_group(&cx.shard, group, move |groups, now| {
        groups.describe_consumers(&id, now.topics)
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
