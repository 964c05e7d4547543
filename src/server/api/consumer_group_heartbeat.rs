//! ConsumerGroupHeartbeat: how a member joins, heartbeats and leaves under the consumer protocol
//! (KIP-848). The response waits until the group's changes are in `__consumer_offsets`.

use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::RequestContext;
use crate::coordinator::group::{ConsumerHeartbeat, GroupRequest};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::coordinators;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let group = request.group_id.0.clone();
    let refused =
        |code: ErrorCode| ConsumerGroupHeartbeatResponse::default().with_error_code(code.code());
    if !cx.shard.image().has_consumer_groups() {
        return refused(ErrorCode::UnsupportedVersion);
    }
    let authorized = cx.authorize_group(Operation::Read, &group).and_then(|()| {
        let mut names = request.subscribed_topic_names.iter().flatten();
        names.try_for_each(|name| cx.authorize_topic(Operation::Describe, name))
    });
    if let Err(code) = authorized {
        return refused(code);
    }
    let beat = ConsumerHeartbeat {
        request,
        version: cx.version,
        client_id: cx.client_id.clone(),
        client_host: cx.client_host(),
        connection: cx.connection,
        authorizer: cx.authorizer(),
    };
    coordinators::ask_group(&cx.shard, &group, |reply| {
        GroupRequest::ConsumerHeartbeat(beat, reply)
    })
    .await
    .unwrap_or_else(refused)
}
