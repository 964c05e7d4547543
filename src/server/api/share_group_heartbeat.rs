//! ShareGroupHeartbeat: how a member joins, heartbeats and leaves a share group. The response waits
//! until the group's changes are in `__consumer_offsets`, but not for the state coordinators.

use std::rc::Rc;

use kafka_protocol::messages::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;
use tracing::debug;

use super::{RequestContext, share_groups};
use crate::coordinator::group::{GroupError, ShareHeartbeat, ShareRequest, StateChange};
use crate::coordinator::own;
use crate::coordinator::share::NO_START;
use crate::log_text::shortened;
use crate::log_throttle::warn_throttled;
use crate::protocol::ErrorCode;
use crate::runtime;
use crate::security::acl::Operation;
use crate::server::shard::Shard;
use crate::server::share_state;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ShareGroupHeartbeatRequest,
) -> ShareGroupHeartbeatResponse {
    heartbeat(cx, request).await.unwrap_or_else(|error| {
        ShareGroupHeartbeatResponse::default()
            .with_error_code(error.0.code())
            .with_error_message(error.message())
    })
}

async fn heartbeat(
    cx: &RequestContext,
    request: ShareGroupHeartbeatRequest,
) -> Result<ShareGroupHeartbeatResponse, GroupError> {
    let group = request.group_id.0.clone();
    share_groups::require_share_groups(cx)?;
    cx.authorize_group(Operation::Read, &group)?;
    let mut names = request.subscribed_topic_names.iter().flatten();
    names.try_for_each(|name| cx.authorize_topic(Operation::Describe, name))?;
    let beat = ShareHeartbeat {
        request,
        client_id: cx.client_id.clone(),
        client_host: cx.client_host(),
    };
    let beat = |reply| ShareRequest::Heartbeat(beat, reply);
    let reply = share_groups::ask(&cx.shard, &group, beat).await?;
    if let Some(change) = reply.initialize {
        runtime::spawn(initialize(cx.shard.clone(), own(&group), change));
    }
    Ok(reply.response)
}

/// Whatever fails here, a later heartbeat tries again.
async fn initialize(shard: Rc<Shard>, group: StrBytes, change: StateChange) {
    let starts = change.partitions.iter().map(|&id| (id, NO_START)).collect();
    let results = share_state::initialize(&shard, &group, change.state_epoch, starts).await;
    let mut done = Vec::new();
    for (id, result) in change.partitions.into_iter().zip(results) {
        match result {
            // Only state that exists can fence the request.
            Ok(()) | Err(ErrorCode::FencedStateEpoch) => done.push(id),
            Err(error) => {
                warn_throttled!(
                    group = &*shortened(&group),
                    "cannot initialize a share group's state: {error}"
                )
            }
        }
    }
    let end = |reply| ShareRequest::EndInitialization(change.lock, done, reply);
    if let Err(GroupError(error, _)) = share_groups::ask(&shard, &group, end).await {
        debug!(%group, "cannot record a share group's initialized partitions: {error}");
    }
}
