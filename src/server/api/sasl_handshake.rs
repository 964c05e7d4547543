//! SaslHandshake, on a connection that needs no login or has logged in: always an error. The
//! connection's handshake handles real logins.

use kafka_protocol::messages::{SaslHandshakeRequest, SaslHandshakeResponse};

use super::RequestContext;
use crate::protocol::ErrorCode;

pub(super) async fn handle(_: &RequestContext, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
}
