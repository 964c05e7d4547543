//! A client's whole login on a Kafka connection: SaslHandshake, then SaslAuthenticate until the
//! mechanism's exchange is complete. No I/O.

use std::time::Duration;

use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::client::{ClientExchange, Login};
use super::{Mechanism, SaslError};

/// The share of a session's lifetime after which it is renewed.
const RENEW_AFTER: f64 = 0.8;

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
    login: Login,
    /// `None` until the handshake has succeeded.
    exchange: Option<ClientExchange>,
    renew_after: Option<Duration>,
}

impl ClientLogin {
    /// Also returns the first request.
    pub fn start(login: &Login) -> (Self, LoginRequest) {
        let mechanism = login.mechanism;
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
        let started = Self {
            login: login.clone(),
            exchange: None,
            renew_after: None,
        };
        (started, LoginRequest::Handshake(request))
    }

    /// Whether the outstanding request is the handshake.
    pub fn awaits_handshake(&self) -> bool {
        self.exchange.is_none()
    }

    /// Once the user is logged in: how soon to log in again, if the session has an end.
    pub fn renew_after(&self) -> Option<Duration> {
        self.renew_after
    }

    pub fn handle_handshake(&mut self, response: SaslHandshakeResponse) -> LoginProgress {
        if response.error_code != 0 {
            return Err(LoginError::Handshake {
                error_code: response.error_code,
                mechanism: self.login.mechanism,
                enabled: response.mechanisms,
            });
        }
        let (exchange, token) = ClientExchange::start(&self.login)?;
        self.exchange = Some(exchange);
        Ok(Some(authenticate(token)))
    }

    pub fn handle_authenticate(&mut self, response: SaslAuthenticateResponse) -> LoginProgress {
        if response.error_code != 0 {
            return Err(LoginError::Authenticate {
                error_code: response.error_code,
                message: response.error_message,
            });
        }
        // The bound keeps a later sum within the clock's range.
        let lifetime_ms = response.session_lifetime_ms.clamp(0, u32::MAX.into());
        let lifetime = Duration::from_millis(lifetime_ms as u64);
        self.renew_after = (lifetime_ms > 0).then(|| lifetime.mul_f64(RENEW_AFTER));
        let exchange = self.exchange.as_mut();
        let exchange = exchange.ok_or(SaslError::Malformed("place in the exchange"))?;
        Ok(exchange.step(&response.auth_bytes)?.map(authenticate))
    }
}

fn authenticate(token: Vec<u8>) -> LoginRequest {
    LoginRequest::Authenticate(SaslAuthenticateRequest::default().with_auth_bytes(token.into()))
}
