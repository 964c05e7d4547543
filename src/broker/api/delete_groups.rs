//! DeleteGroups: removes empty groups along with their offsets.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};

use super::{Context, code_of};
use crate::broker::coordinator;
use crate::group::Request;
use crate::security::acl::Operation;

pub(super) async fn handle(cx: &Context, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let results = coordinator::distinct(request.groups_names).map(async |group| {
        let outcome = cx
            .ask_group(Operation::Delete, &group, Request::DeleteGroup)
            .await;
        DeletableGroupResult::default()
            .with_group_id(group)
            .with_error_code(code_of(outcome))
    });
    DeleteGroupsResponse::default().with_results(coordinator::gather(results).await)
}
