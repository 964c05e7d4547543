//! The requests that set up a connection: ApiVersions, and then SASL. No I/O.

use std::time::Instant;

use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::wire::{ClientRequest, ResponseFrame};
use crate::client::{Error, ErrorKind};
use crate::protocol::ErrorCode;
use crate::security::sasl::{ClientLogin, Login, LoginError, LoginRequest, SaslError};

#[derive(Default)]
enum HandshakeStage {
    #[default]
    Versions,
    LoggingIn(Box<ClientLogin>),
    Ready {
        renew_at: Option<Instant>,
    },
    /// The SASL session is about to expire, and is renewed once no request is in flight.
    Expiring,
}

#[derive(Default)]
pub(super) struct Handshake {
    stage: HandshakeStage,
    /// The broker's APIs: key, lowest and highest version.
    served: Vec<(i16, i16, i16)>,
}

impl Handshake {
    pub fn is_done(&self) -> bool {
        matches!(self.stage, HandshakeStage::Ready { .. })
    }

    pub fn awaits_versions(&self) -> bool {
        matches!(self.stage, HandshakeStage::Versions)
    }

    /// The newest version of `R` in this range that the broker serves.
    pub fn version_within<R: ClientRequest>(
        &self,
        (oldest, newest): (i16, i16),
    ) -> Result<i16, Error> {
        (self.served.iter())
            .find(|(key, lowest, highest)| {
                *key == R::KEY && *lowest <= newest && *highest >= oldest
            })
            .map(|(.., highest)| newest.min(*highest))
            .ok_or_else(|| {
                let name =
                    ApiKey::try_from(R::KEY).map_or(R::KEY.to_string(), |key| format!("{key:?}"));
                let message =
                    format!("the broker serves no version of {name} from {oldest} to {newest}");
                Error::new(ErrorKind::Unsupported, message)
            })
    }

    /// Applies the response to the last handshake request, and returns the next request.
    pub fn on_reply(
        &mut self,
        body: ResponseFrame,
        login: Option<&Login>,
        now: Instant,
    ) -> Result<Option<LoginRequest>, Error> {
        match (&mut self.stage, login) {
            (HandshakeStage::LoggingIn(state), Some(login)) if state.awaits_handshake() => {
                let reply = body.decode::<SaslHandshakeRequest>()?;
                (state.handle_handshake(reply)).map_err(|error| cannot_log_in(login, error))
            }
            (HandshakeStage::LoggingIn(state), Some(login)) => {
                let reply = body.decode::<SaslAuthenticateRequest>()?;
                let next = (state.handle_authenticate(reply))
                    .map_err(|error| cannot_log_in(login, error))?;
                if next.is_none() {
                    let renew_at = state.renew_after().map(|time| now + time);
                    self.stage = HandshakeStage::Ready { renew_at };
                }
                Ok(next)
            }
            _ => {
                let reply = body.decode::<ApiVersionsRequest>()?;
                Error::check(reply.error_code, None)?;
                self.served = (reply.api_keys.iter())
                    .map(|api| (api.api_key, api.min_version, api.max_version))
                    .collect();
                self.stage = HandshakeStage::Ready { renew_at: None };
                Ok(login.map(|login| self.log_in(login)))
            }
        }
    }

    /// Re-authenticates if the session is about to expire. `is_idle` means that no request is in
    /// flight.
    pub fn renew(&mut self, login: &Login, is_idle: bool, now: Instant) -> Option<LoginRequest> {
        if matches!(self.stage, HandshakeStage::Ready { renew_at: Some(at) } if at <= now) {
            self.stage = HandshakeStage::Expiring;
        }
        (is_idle && matches!(self.stage, HandshakeStage::Expiring)).then(|| self.log_in(login))
    }

    fn log_in(&mut self, login: &Login) -> LoginRequest {
        let (state, request) = ClientLogin::start(login);
        self.stage = HandshakeStage::LoggingIn(Box::new(state));
        request
    }
}

fn cannot_log_in(login: &Login, error: LoginError) -> Error {
    let refusal = |code, explanation: Option<&str>| {
        let code = ErrorCode::try_from_code(code).unwrap_or(ErrorCode::UnknownServerError);
        Error::refusal(code, explanation)
    };
    let cause = match &error {
        LoginError::Handshake {
            error_code,
            enabled,
            ..
        } => refusal(*error_code, Some(&handshake_advice(*error_code, enabled))),
        LoginError::Authenticate {
            error_code,
            message,
        } => refusal(*error_code, message.as_deref()),
        // The issuer may be back soon, so this is retried like a broker that is down.
        LoginError::Exchange(error @ SaslError::NoToken(_)) => {
            return Error::new(ErrorKind::Io, error.to_string());
        }
        LoginError::Exchange(error) => Error::protocol(error),
    };
    let Login {
        user, mechanism, ..
    } = login;
    let who = if user.is_empty() { "" } else { " as " };
    cause
        .about(format_args!("cannot log in{who}{user} with {mechanism}"))
        .of_kind(ErrorKind::Authentication)
}

fn handshake_advice(error_code: i16, enabled: &[StrBytes]) -> String {
    if error_code == ErrorCode::IllegalSaslState.code() {
        return "this listener has no SASL; set security.protocol to PLAINTEXT or SSL".to_owned();
    }
    let enabled: Vec<_> = enabled.iter().map(|name| name.as_str()).collect();
    format!("set sasl.mechanism to one of: {}", enabled.join(", "))
}
