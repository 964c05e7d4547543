//! What a connection says before it takes requests: ApiVersions, and then SASL. No I/O.

use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};

use super::wire::{Body, Call, text};
use crate::client::{Error, ErrorKind};
use crate::protocol::ErrorCode;
use crate::security::sasl::{ClientExchange, Login};

/// The share of a session's lifetime after which it is renewed.
const RENEW_AFTER: f64 = 0.8;

/// A request of the connection's own.
pub(super) enum Say {
    Mechanism(SaslHandshakeRequest),
    Token(SaslAuthenticateRequest),
}

#[derive(Default)]
enum Stage {
    #[default]
    Versions,
    Mechanism,
    Tokens(Box<ClientExchange>),
    Ready {
        renew_at: Option<Instant>,
    },
    /// The session is about to end, and is renewed once every request has its reply.
    Expiring,
}

#[derive(Default)]
pub(super) struct Greeting {
    stage: Stage,
    /// What the broker serves: key, lowest and highest version.
    served: Vec<(i16, i16, i16)>,
}

impl Greeting {
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Ready { .. })
    }

    pub fn awaits_versions(&self) -> bool {
        matches!(self.stage, Stage::Versions)
    }

    /// The newest version of `R` that both sides speak.
    pub fn version_of<R: Call>(&self) -> Result<i16, Error> {
        let (oldest, newest) = R::SPOKEN;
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

    /// Takes in the reply to the connection's last request of its own, and returns the next.
    pub fn on_reply(
        &mut self,
        body: Body,
        login: Option<&Login>,
        now: Instant,
    ) -> Result<Option<Say>, Error> {
        match (&mut self.stage, login) {
            (Stage::Mechanism, Some(login)) => {
                check_mechanism(body, login)?;
                let (exchange, token) = ClientExchange::start(login);
                self.stage = Stage::Tokens(Box::new(exchange));
                Ok(Some(say_token(token)))
            }
            (Stage::Tokens(exchange), Some(login)) => {
                let reply = body.decode::<SaslAuthenticateRequest>()?;
                let next = Error::check(reply.error_code, reply.error_message.as_deref())
                    .and_then(|()| exchange.step(&reply.auth_bytes).map_err(Error::protocol))
                    .map_err(|error| cannot_log_in(login, error))?;
                if next.is_none() {
                    // The bound keeps the sum within the clock's range.
                    let lifetime_ms = reply.session_lifetime_ms.clamp(0, u32::MAX.into());
                    let lifetime = Duration::from_millis(lifetime_ms as u64);
                    let renew_at = (lifetime_ms > 0).then(|| now + lifetime.mul_f64(RENEW_AFTER));
                    self.stage = Stage::Ready { renew_at };
                }
                Ok(next.map(say_token))
            }
            _ => {
                let reply = body.decode::<ApiVersionsRequest>()?;
                Error::check(reply.error_code, None)?;
                self.served = (reply.api_keys.iter())
                    .map(|api| (api.api_key, api.min_version, api.max_version))
                    .collect();
                self.stage = Stage::Ready { renew_at: None };
                Ok(login.map(|login| self.log_in(login)))
            }
        }
    }

    /// Starts another session if this one is about to end. `is_idle` says that no reply is due.
    pub fn renew(&mut self, login: &Login, is_idle: bool, now: Instant) -> Option<Say> {
        if matches!(self.stage, Stage::Ready { renew_at: Some(at) } if at <= now) {
            self.stage = Stage::Expiring;
        }
        (is_idle && matches!(self.stage, Stage::Expiring)).then(|| self.log_in(login))
    }

    fn log_in(&mut self, login: &Login) -> Say {
        self.stage = Stage::Mechanism;
        let name = text(login.mechanism.name());
        Say::Mechanism(SaslHandshakeRequest::default().with_mechanism(name))
    }
}

fn say_token(token: Vec<u8>) -> Say {
    Say::Token(SaslAuthenticateRequest::default().with_auth_bytes(Bytes::from(token)))
}

fn check_mechanism(body: Body, login: &Login) -> Result<(), Error> {
    let reply = body.decode::<SaslHandshakeRequest>()?;
    let offered: Vec<_> = reply.mechanisms.iter().map(|name| name.as_str()).collect();
    let explanation = match ErrorCode::try_from_code(reply.error_code) {
        Some(ErrorCode::IllegalSaslState) => {
            "this listener has no SASL; set security.protocol to PLAINTEXT or SSL".to_owned()
        }
        _ => format!("set sasl.mechanism to one of: {}", offered.join(", ")),
    };
    Error::check(reply.error_code, Some(&explanation)).map_err(|error| cannot_log_in(login, error))
}

fn cannot_log_in(login: &Login, cause: Error) -> Error {
    let Login {
        user, mechanism, ..
    } = login;
    cause
        .about(format_args!("cannot log in as {user} with {mechanism}"))
        .of_kind(ErrorKind::Authentication)
}
