//! [`LeaderCall`]s to another broker. They are Hayase's own, so they travel as JSON in an Envelope
//! request, which Kafka's brokers do not serve.

use bytes::Bytes;
use kafka_protocol::messages::{EnvelopeRequest, EnvelopeResponse};

use super::batching::PeerItem;
use crate::coordinator::share::{ShareState, StateCall};
use crate::partition::{LeaderCall, LeaderReply};
use crate::protocol::{ErrorCode, PartitionId};

/// A reply with its error as a number.
type WireReply = Result<Option<ShareState>, i16>;

impl PeerItem for (PartitionId, LeaderCall) {
    type Request = EnvelopeRequest;
    type Answer = LeaderReply;
    const VERSION: i16 = 0;

    fn weight(&self) -> usize {
        match &self.1 {
            LeaderCall::State(key, StateCall::Write(state)) => {
                1 + key.group.len() / 128 + state.batches.len()
            }
            LeaderCall::State(key, _) => 16 + key.group.len() / 128,
            LeaderCall::DeadLetters(text) => 1 + text.len() / 128,
        }
    }

    fn request(items: &[&Self]) -> EnvelopeRequest {
        EnvelopeRequest::default().with_request_data(to_json(&items))
    }

    fn answers(_: &[&Self], response: EnvelopeResponse) -> Vec<LeaderReply> {
        let replies =
            serde_json::from_slice::<Vec<WireReply>>(&response.response_data.unwrap_or_default());
        let code = |code| ErrorCode::try_from_code(code).unwrap_or(ErrorCode::UnknownServerError);
        Vec::from_iter(
            replies
                .into_iter()
                .flatten()
                .map(|reply| reply.map_err(code)),
        )
    }
}

pub fn decode_calls(
    request: &EnvelopeRequest,
) -> Result<Vec<(PartitionId, LeaderCall)>, ErrorCode> {
    serde_json::from_slice(&request.request_data).map_err(|_| ErrorCode::InvalidRequest)
}

pub fn encode_replies(replies: Vec<LeaderReply>) -> EnvelopeResponse {
    let replies = replies
        .into_iter()
        .map(|reply| reply.map_err(|code| code.code()));
    EnvelopeResponse::default()
        .with_response_data(Some(to_json(&replies.collect::<Vec<WireReply>>())))
}

pub fn to_json(value: &impl serde::Serialize) -> Bytes {
    serde_json::to_vec(value)
        .expect("it has no map with other keys than text")
        .into()
}
