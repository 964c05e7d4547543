//! DescribeGroups: each classic group's state and members.

use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};
use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use crate::protocol::ErrorCode;
use crate::security::acl::{Operation, ResourceType};
use crate::server::coordinators;

const FIRST_VERSION_WITH_NOT_FOUND: i16 = 6;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let answers = coordinators::distinct(request.groups).map(async |group| {
        let mut described = describe(cx, &group).await.with_group_id(group);
        if request.include_authorized_operations && described.error_code == 0 {
            described.authorized_operations =
                cx.operations(ResourceType::Group, &described.group_id);
        }
        described
    });
    DescribeGroupsResponse::default().with_groups(coordinators::gather(answers).await)
}

pub(super) fn not_found(group: &GroupId, why: &str) -> Option<StrBytes> {
    Some(format!("Group {:.1000} {why}.", group.as_str()).into())
}

pub(super) fn hidden_topic() -> Option<StrBytes> {
    Some("The group is assigned a topic that the client may not describe.".into())
}

async fn describe(cx: &RequestContext, group: &GroupId) -> DescribedGroup {
    let id = group.0.clone();
    let dead = DescribedGroup::default().with_group_state("Dead".into());
    match cx
        .with_group(Operation::Describe, group, move |groups, _| {
            groups.describe(&id)
        })
        .await
    {
        Ok(Ok(described)) => described,
        Ok(Err(_)) if cx.version < FIRST_VERSION_WITH_NOT_FOUND => dead,
        Ok(Err(why)) => dead
            .with_error_code(ErrorCode::GroupIdNotFound.code())
            .with_error_message(not_found(group, why)),
        Err(error) => DescribedGroup::default().with_error_code(error.code()),
    }
}
