//! DeleteGroups: removes empty groups along with their offsets or their share state.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};
use kafka_protocol::protocol::StrBytes;

use super::{RequestContext, error_code_of, share_groups};
use crate::coordinator::group::{GroupError, GroupRequest};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let results = coordinators::distinct(request.groups_names).map(async |group| {
        let outcome = delete(cx, &group).await;
        DeletableGroupResult::default()
            .with_group_id(group)
            .with_error_code(error_code_of(outcome))
            .with_error_message(outcome.err().and_then(error_message))
    });
    DeleteGroupsResponse::default().with_results(coordinators::gather(results).await)
}

async fn delete(cx: &RequestContext, group: &StrBytes) -> Result<(), ErrorCode> {
    cx.authorize_group(Operation::Delete, group)?;
    match share_groups::delete_state(&cx.shard, group, None).await {
        Ok(outcomes) => outcomes.into_values().try_for_each(|outcome| outcome)?,
        // It may be another kind of group.
        Err(GroupError(ErrorCode::GroupIdNotFound, _)) => {}
        Err(GroupError(code, _)) => return Err(code),
    }
    coordinators::ask_group(&cx.shard, group, GroupRequest::DeleteGroup).await
}

/// Sent from version 3. Without a message, clients show the error code's standard text.
fn error_message(error: ErrorCode) -> Option<StrBytes> {
    match error {
        ErrorCode::NonEmptyGroup => Some("the group has members; stop its consumers first".into()),
        ErrorCode::GroupIdNotFound => Some("there is no group with this id".into()),
        _ => None,
    }
}
