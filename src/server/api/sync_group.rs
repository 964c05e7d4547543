//! SyncGroup: the response waits until the group leader's assignment is in `__consumer_offsets`.

use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::RequestContext;
use crate::coordinator::group::GroupRequest;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_PROTOCOL: i16 = 5;

pub(super) async fn handle(cx: &RequestContext, request: SyncGroupRequest) -> SyncGroupResponse {
    if cx.version >= FIRST_VERSION_WITH_PROTOCOL
        && (request.protocol_type.is_none() || request.protocol_name.is_none())
    {
        let error = ErrorCode::InconsistentGroupProtocol;
        return SyncGroupResponse::default().with_error_code(error.code());
    }
    let group = request.group_id.0.clone();
    cx.ask_group(Operation::Read, &group, |reply| {
        GroupRequest::Sync(request, reply)
    })
    .await
    .unwrap_or_else(|error| SyncGroupResponse::default().with_error_code(error.code()))
}
