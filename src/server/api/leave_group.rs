//! LeaveGroup: one member leaves, or from version 3 an administrator removes several.

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::{RequestContext, error_code_of};
use crate::coordinator::group::GroupRequest;
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_MEMBERS: i16 = 3;

pub(super) async fn handle(cx: &RequestContext, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let is_batched = cx.version >= FIRST_VERSION_WITH_MEMBERS;
    let leavers = match is_batched {
        true => request.members,
        false => vec![MemberIdentity::default().with_member_id(request.member_id)],
    };
    let named = leavers.clone();
    let leave = |reply| GroupRequest::Leave(named, reply);
    let response = LeaveGroupResponse::default();
    match cx
        .ask_group(Operation::Read, &request.group_id, leave)
        .await
    {
        Err(error) => response.with_error_code(error.code()),
        Ok(outcomes) if is_batched => {
            let members = leavers.into_iter().zip(outcomes).map(|(who, outcome)| {
                MemberResponse::default()
                    .with_member_id(who.member_id)
                    .with_group_instance_id(who.group_instance_id)
                    .with_error_code(error_code_of(outcome))
            });
            response.with_members(members.collect())
        }
        Ok(outcomes) => response.with_error_code(error_code_of(outcomes.into_iter().collect())),
    }
}
