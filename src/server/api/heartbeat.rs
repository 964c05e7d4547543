//! Heartbeat: keeps a classic member's session alive, and tells the member of a rebalance.

use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use super::{RequestContext, error_code_of};
use crate::security::acl::Operation;

pub(super) async fn handle(cx: &RequestContext, request: HeartbeatRequest) -> HeartbeatResponse {
    let group = request.group_id.0.clone();
    let outcome = cx.with_group(Operation::Read, &group, move |groups, now| {
        groups.heartbeat(&request, now)
    });
    HeartbeatResponse::default().with_error_code(error_code_of(outcome.await.flatten()))
}
