//! The client's side of each mechanism: the tokens, whatever framing carries them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use subtle::ConstantTimeEq;

use super::SaslError::{self, Malformed};
use super::{Mechanism, SEPARATOR, attribute, text};
use crate::security::Secret;
use crate::security::oauth::TokenSource;
use crate::security::scram::{self, Credential, MAX_ITERATIONS, MIN_ITERATIONS};

/// On the controller listener, each node presents a different salt.
const MAX_CACHED_SALTS: usize = 256;

/// A credential, and SCRAM's ClientKey for it.
type ScramKeys = (Credential, Vec<u8>);

/// A user and its password, or a source of tokens. Clones share that, and a cache of salted passwords.
#[derive(Clone)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
    salted: Arc<Mutex<VecDeque<ScramKeys>>>,
    tokens: Option<Arc<TokenSource>>,
}

impl Login {
    pub fn new(mechanism: Mechanism, user: impl Into<String>, password: Secret) -> Self {
        Self {
            mechanism,
            user: user.into(),
            password,
            salted: Arc::default(),
            tokens: None,
        }
    }

    /// Its user is empty, since only the broker reads the token.
    pub fn with_tokens(tokens: TokenSource) -> Self {
        Self {
            tokens: Some(Arc::new(tokens)),
            ..Self::new(Mechanism::OAuthBearer, "", Secret::new(""))
        }
    }

    pub(super) fn keys(
        &self,
        mechanism: scram::Mechanism,
        salt: Vec<u8>,
        iterations: u32,
    ) -> ScramKeys {
        let cache = || self.salted.lock().unwrap_or_else(PoisonError::into_inner);
        let is_wanted = |(it, _): &&ScramKeys| it.salt == salt && it.iterations == iterations;
        if let Some(keys) = cache().iter().find(is_wanted) {
            return keys.clone();
        }
        let salted = mechanism.salt_password(self.password.expose(), &salt, iterations);
        let credential = Credential::from_salted_password(mechanism, &salted, salt, iterations);
        let (keys, mut cache) = ((credential, mechanism.client_key(&salted)), cache());
        cache.push_front(keys.clone());
        cache.truncate(MAX_CACHED_SALTS);
        keys
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} by {}", self.user, self.mechanism)
    }
}

pub struct ClientExchange(ClientState);

enum ClientState {
    SentPassword,
    SentBearerToken,
    SentName {
        login: Login,
        mechanism: scram::Mechanism,
        nonce: String,
        first: String,
    },
    SentProof {
        server_signature: Vec<u8>,
    },
    Over,
}

impl ClientExchange {
    /// Also returns the first token.
    pub fn start(login: &Login) -> Result<(Self, Vec<u8>), SaslError> {
        let Some(tokens) = &login.tokens else {
            return Ok(Self::start_with_nonce(login, scram::random_word()));
        };
        let token = tokens.current().map_err(SaslError::NoToken)?;
        let mut message = format!("n,,{SEPARATOR}auth=Bearer {}{SEPARATOR}", token.expose());
        for extension in &tokens.extensions {
            message.extend([format!("{extension}{SEPARATOR}")]);
        }
        message.push(SEPARATOR);
        Ok((Self(ClientState::SentBearerToken), message.into_bytes()))
    }

    pub(super) fn start_with_nonce(login: &Login, nonce: String) -> (Self, Vec<u8>) {
        let Mechanism::Scram(mechanism) = login.mechanism else {
            let token = format!("\0{}\0{}", login.user, login.password.expose());
            return (Self(ClientState::SentPassword), token.into_bytes());
        };
        let name = login.user.replace('=', "=3D").replace(',', "=2C");
        let first = format!("n={name},r={nonce}");
        let token = format!("n,,{first}").into_bytes();
        let state = ClientState::SentName {
            login: login.clone(),
            mechanism,
            nonce,
            first,
        };
        (Self(state), token)
    }

    /// Takes the server's token. Returns the next token, or `None` once the user is logged in.
    pub fn step(&mut self, challenge: &[u8]) -> Result<Option<Vec<u8>>, SaslError> {
        let challenge = text(challenge)?;
        let attributes = &mut challenge.split(',');
        match std::mem::replace(&mut self.0, ClientState::Over) {
            ClientState::SentPassword => Ok(None),
            ClientState::SentBearerToken if challenge.is_empty() => Ok(None),
            // The broker says why in its answer to this.
            ClientState::SentBearerToken => Ok(Some(SEPARATOR.to_string().into_bytes())),
            ClientState::SentName {
                login,
                mechanism,
                nonce,
                first,
            } => {
                let both = attribute(attributes, "r=", "nonce")?;
                if both.strip_prefix(&nonce).is_none_or(str::is_empty) {
                    return Err(Malformed("nonce"));
                }
                let salt = BASE64.decode(attribute(attributes, "s=", "salt")?);
                let salt = salt.map_err(|_| Malformed("salt"))?;
                // Too few would make the proof easy to crack, and too many would stall this thread.
                let iterations = (attribute(attributes, "i=", "iteration count")?.parse().ok())
                    .filter(|count| (MIN_ITERATIONS..=MAX_ITERATIONS).contains(count))
                    .ok_or(Malformed("iteration count"))?;
                let (credential, client_key) = login.keys(mechanism, salt, iterations);
                let last = format!("c=biws,r={both}");
                let auth_message = format!("{first},{challenge},{last}");
                let proof = BASE64.encode(credential.xor_client_signature(
                    mechanism,
                    &auth_message,
                    &client_key,
                ));
                let server_signature = credential.server_signature(mechanism, &auth_message);
                self.0 = ClientState::SentProof { server_signature };
                Ok(Some(format!("{last},p={proof}").into_bytes()))
            }
            ClientState::SentProof { .. } if challenge.starts_with("e=") => {
                Err(SaslError::Credentials)
            }
            ClientState::SentProof { server_signature } => {
                match BASE64.decode(attribute(attributes, "v=", "signature")?) {
                    Ok(given) if bool::from(given.ct_eq(&server_signature)) => Ok(None),
                    _ => Err(SaslError::UnprovenServer),
                }
            }
            ClientState::Over => Err(Malformed("place in the exchange")),
        }
    }
}
