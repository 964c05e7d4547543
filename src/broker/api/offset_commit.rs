//! OffsetCommit: answered once the offsets are in `__consumer_offsets`.

use std::sync::Arc;

use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::Context;
use crate::broker::coordinator;
use crate::group::{Request, commit_response};

pub(super) async fn handle(cx: &Context, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let request = Arc::new(request);
    let (sent, version) = (request.clone(), cx.version);
    let commit = move |reply| Request::Commit(sent, version, reply);
    coordinator::ask(&cx.shard, &request.group_id, commit)
        .await
        .unwrap_or_else(|error| commit_response(&request, &*cx.shard.image(), |_, _, _| Err(error)))
}
