//! SaslHandshake, on a connection that needs no login or has had it. Logins are the gate's.

use kafka_protocol::messages::{SaslHandshakeRequest, SaslHandshakeResponse};

use super::Context;
use crate::protocol::ErrorCode;

pub(super) async fn handle(_: &Context, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
}
