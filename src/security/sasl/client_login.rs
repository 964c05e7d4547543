//! A client's whole login on a Kafka connection: SaslHandshake, then SaslAuthenticate until the
//! mechanism's exchange is complete. No I/O.

use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::client::{ClientExchange, Login};
use super::{Mechanism, SaslError};

/// The next request of a login. The caller chooses its version, which for the handshake is at least 1.
pub enum LoginRequest {
    /// Pass the response to [`ClientLogin::handle_handshake`].
    Handshake(SaslHandshakeRequest),
    /// Pass the response to [`ClientLogin::handle_authenticate`].
    Authenticate(SaslAuthenticateRequest),
}

/// The next request, or `None` once the user is logged in.
pub type LoginProgress = Result<Option<LoginRequest>, LoginError>;

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    /// The broker refused the handshake.
    #[error("it does not offer {mechanism}")]
    Handshake {
        error_code: i16,
        mechanism: Mechanism,
        enabled: Vec<StrBytes>,
    },
    /// The broker refused a token.
    #[error("{}", message.as_deref().unwrap_or_default().escape_debug())]
    Authenticate {
        error_code: i16,
        message: Option<StrBytes>,
    },
    /// The broker's token was invalid.
    #[error(transparent)]
    Exchange(#[from] SaslError),
}

pub struct ClientLogin {
    mechanism: Mechanism,
    exchange: ClientExchange,
    /// Held back until the handshake has succeeded.
    first_token: Option<Vec<u8>>,
}

impl ClientLogin {
    /// Also returns the first request.
    pub fn start(login: &Login) -> (Self, LoginRequest) {
        let (exchange, first_token) = ClientExchange::start(login);
        let mechanism = login.mechanism;
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
        let started = Self {
            mechanism,
            exchange,
            first_token: Some(first_token),
        };
        (started, LoginRequest::Handshake(request))
    }

    /// Whether the outstanding request is the handshake.
    pub fn awaits_handshake(&self) -> bool {
        self.first_token.is_some()
    }

    pub fn handle_handshake(&mut self, response: SaslHandshakeResponse) -> LoginProgress {
        if response.error_code != 0 {
            return Err(LoginError::Handshake {
                error_code: response.error_code,
                mechanism: self.mechanism,
                enabled: response.mechanisms,
            });
        }
        let token = self
            .first_token
            .take()
            .ok_or(SaslError::Malformed("place in the exchange"))?;
        Ok(Some(authenticate(token)))
    }

    pub fn handle_authenticate(&mut self, response: SaslAuthenticateResponse) -> LoginProgress {
        if response.error_code != 0 {
            return Err(LoginError::Authenticate {
                error_code: response.error_code,
                message: response.error_message,
            });
        }
        Ok(self.exchange.step(&response.auth_bytes)?.map(authenticate))
    }
}

fn authenticate(token: Vec<u8>) -> LoginRequest {
    LoginRequest::Authenticate(SaslAuthenticateRequest::default().with_auth_bytes(token.into()))
}
