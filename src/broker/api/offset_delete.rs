//! OffsetDelete: removes a group's offsets for topics that it does not read.

use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::Context;
use crate::broker::coordinator;
use crate::group::Request;

pub(super) async fn handle(cx: &Context, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let group = request.group_id.0.clone();
    coordinator::ask(&cx.shard, &group, |reply| {
        Request::DeleteOffsets(request, reply)
    })
    .await
    .unwrap_or_else(|error| OffsetDeleteResponse::default().with_error_code(error.code()))
}
