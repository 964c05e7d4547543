//! ListGroups: the groups that this broker coordinates, by state and by type.

use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};
use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use crate::security::acl::{Operation, ResourceType};
use crate::server::coordinators;

pub(super) async fn handle(cx: &RequestContext, request: ListGroupsRequest) -> ListGroupsResponse {
    match coordinators::list_groups(&cx.shard).await {
        Ok(mut groups) => {
            let sees_all = cx.may_on_cluster(Operation::Describe);
            groups.retain(|group| {
                matches_filter(&request.states_filter, &group.group_state)
                    && matches_filter(&request.types_filter, &group.group_type)
                    && (sees_all
                        || cx.may(Operation::Describe, ResourceType::Group, &group.group_id))
            });
            ListGroupsResponse::default().with_groups(groups)
        }
        Err(error) => ListGroupsResponse::default().with_error_code(error.code()),
    }
}

fn matches_filter(filter: &[StrBytes], value: &str) -> bool {
    filter.is_empty()
        || filter
            .iter()
            .any(|name| name.trim().eq_ignore_ascii_case(value))
}
