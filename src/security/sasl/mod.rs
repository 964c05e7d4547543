//! SASL, as state machines without I/O.
//!
//! [`ClientExchange`] and [`ServerExchange`] take a mechanism's token and return the next.
//! [`ClientLogin`] wraps the client's side in Kafka's requests.

mod client;
mod client_login;
mod jaas;
mod server;
#[cfg(test)]
mod tests;

use std::fmt;

pub use client::{ClientExchange, Login};
pub use client_login::{ClientLogin, LoginError, LoginRequest};
pub use jaas::{JAAS_FILE, Jaas, JaasFile};
pub use server::{EnabledMechanism, PasswordCheck, ServerExchange, ServerStep, StoredUsers};

use super::scram;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    Scram(scram::Mechanism),
    OAuthBearer,
}

impl Mechanism {
    pub const NAMES: &[&str] = &["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::OAuthBearer => "OAUTHBEARER",
            Self::Scram(mechanism) => mechanism.name(),
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "PLAIN" => Some(Self::Plain),
            "OAUTHBEARER" => Some(Self::OAuthBearer),
            _ => scram::Mechanism::from_name(name).map(Self::Scram),
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why an exchange failed. The message never includes anything that the peer sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SaslError {
    /// An unknown user or a wrong password. The two are deliberately not distinguished.
    #[error("invalid user name or password")]
    Credentials,
    #[error("the password is an unresolved placeholder")]
    Placeholder,
    #[error("the authorization id is not the user's own name")]
    Impersonation,
    #[error("the SASL message has no valid {0}")]
    Malformed(&'static str),
    #[error("the broker could not prove that it knows the user's credential")]
    UnprovenServer,
    #[error("the token is refused, because {0}")]
    Token(&'static str),
    #[error("there is no token: {0}")]
    NoToken(String),
    #[error("a session can be renewed only by the same user and mechanism")]
    OtherUser,
}

/// Ends each field of an OAUTHBEARER message. Alone, it acknowledges a refusal.
const SEPARATOR: char = '\u{1}';

fn text(token: &[u8]) -> Result<&str, SaslError> {
    str::from_utf8(token).map_err(|_| SaslError::Malformed("UTF-8"))
}

/// The value of the next attribute of a SCRAM message, which must start with `prefix`.
fn attribute<'a>(
    attributes: &mut impl Iterator<Item = &'a str>,
    prefix: &str,
    what: &'static str,
) -> Result<&'a str, SaslError> {
    let value = attributes.next().and_then(|it| it.strip_prefix(prefix));
    let value = value.filter(|value| !value.is_empty());
    value.ok_or(SaslError::Malformed(what))
}
