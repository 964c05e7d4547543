//! SaslAuthenticate, on a connection that needs no login or has logged in: always an error. The
//! connection's handshake handles real logins.

use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse};

use super::RequestContext;
use crate::protocol::ErrorCode;

pub(super) async fn handle(
    _: &RequestContext,
    _: SaslAuthenticateRequest,
) -> SaslAuthenticateResponse {
    let message = "This listener has no SASL, or this connection has logged in already";
    SaslAuthenticateResponse::default()
        .with_error_code(ErrorCode::IllegalSaslState.code())
        .with_error_message(Some(message.into()))
}
