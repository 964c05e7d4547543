//! ConsumerGroupHeartbeat: the one request of a member under the consumer protocol. It is answered
//! once what it changed is stored.

use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::Context;
use crate::broker::coordinator;
use crate::group::{Beat, Request};

pub(super) async fn handle(
    cx: &Context,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let group = request.group_id.0.clone();
    let beat = Beat {
        request,
        version: cx.version,
        client_id: cx.client_id.clone(),
        client_host: cx.client_host(),
        connection: cx.connection,
    };
    coordinator::ask(&cx.shard, &group, |reply| {
        Request::ConsumerHeartbeat(beat, reply)
    })
    .await
    .unwrap_or_else(|error| ConsumerGroupHeartbeatResponse::default().with_error_code(error.code()))
}
