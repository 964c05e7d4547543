//! JoinGroup: the response waits until the rebalance has formed the group's next generation.

use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use crate::coordinator::group::{ClassicJoin, GroupRequest};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_NULL_PROTOCOL: i16 = 7;

pub(super) async fn handle(cx: &RequestContext, request: JoinGroupRequest) -> JoinGroupResponse {
    let (group, member_id) = (request.group_id.0.clone(), request.member_id.clone());
    let join = ClassicJoin {
        request,
        version: cx.version,
        client_id: cx.client_id.clone(),
        client_host: cx.client_host(),
    };
    let outcome = cx
        .ask_group(Operation::Read, &group, |reply| {
            GroupRequest::Join(join, reply)
        })
        .await;
    let mut response = outcome.unwrap_or_else(|error| {
        JoinGroupResponse::default()
            .with_error_code(error.code())
            .with_member_id(match error {
                ErrorCode::GroupMaxSizeReached | ErrorCode::GroupAuthorizationFailed => {
                    StrBytes::default()
                }
                _ => member_id,
            })
    });
    if response.error_code != 0 {
        response.protocol_name =
            (cx.version < FIRST_VERSION_WITH_NULL_PROTOCOL).then(StrBytes::default);
    }
    response
}
