//! DeleteGroups: removes empty groups along with their offsets.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};
use kafka_protocol::protocol::StrBytes;

use super::{RequestContext, error_code_of};
use crate::coordinator::group::GroupRequest;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let results = coordinators::distinct(request.groups_names).map(async |group| {
        let outcome = cx
            .ask_group(Operation::Delete, &group, GroupRequest::DeleteGroup)
            .await;
        DeletableGroupResult::default()
            .with_group_id(group)
            .with_error_code(error_code_of(outcome))
            .with_error_message(outcome.err().and_then(error_message))
    });
    DeleteGroupsResponse::default().with_results(coordinators::gather(results).await)
}

/// Sent from version 3. Without a message, clients show the error code's standard text.
fn error_message(error: ErrorCode) -> Option<StrBytes> {
    match error {
        ErrorCode::NonEmptyGroup => Some("the group has members; stop its consumers first".into()),
        ErrorCode::GroupIdNotFound => Some("there is no group with this id".into()),
        _ => None,
    }
}
