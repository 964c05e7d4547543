//! Envelope: another broker's calls on behalf of share groups, or for records' timestamps.
//! It is not advertised.

use futures_util::{StreamExt, stream};
use kafka_protocol::messages::{EnvelopeRequest, EnvelopeResponse};

use super::RequestContext;
use crate::protocol::ErrorCode;
use crate::server::peers::{decode_calls, encode_replies};
use crate::server::record_times;
use crate::server::shard::call_local_leader;

/// As many as a broker sends in one request, so that they share their writes.
const CALLS_IN_FLIGHT: usize = 4096;

pub(super) async fn handle(cx: &RequestContext, request: EnvelopeRequest) -> EnvelopeResponse {
    let allowed = match *cx.listener == *cx.shard.config().inter_broker_listener() {
        true => cx.authorize_node(),
        false => Err(ErrorCode::ClusterAuthorizationFailed),
    };
    if allowed.is_ok()
        && let Some(response) = record_times::answer_peer(&cx.shard, &request).await
    {
        return response;
    }
    match allowed.and_then(|()| decode_calls(&request)) {
        Ok(calls) => {
            let replies = calls
                .into_iter()
                .map(|(id, call)| call_local_leader(&cx.shard, id, call));
            encode_replies(
                stream::iter(replies)
                    .buffered(CALLS_IN_FLIGHT)
                    .collect()
                    .await,
            )
        }
        Err(code) => EnvelopeResponse::default().with_error_code(code.code()),
    }
}
