//! The side that checks a login.
//!
//! A user of the broker's own settings hides a stored one of the same name. For an unknown user the
//! exchange runs to its end against a decoy, and fails as a wrong password does.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use subtle::ConstantTimeEq;

use super::SaslError::{self, Malformed};
use super::{Mechanism, attribute, text};
use crate::security::scram::Mechanism::Sha256;
use crate::security::scram::{self, Credential, MIN_ITERATIONS};
use crate::security::{Principal, Secret};

/// A mechanism that a listener accepts, with the users that the broker's settings give for it.
pub struct Offer {
    pub mechanism: Mechanism,
    users: BTreeMap<String, Credential>,
}

impl Offer {
    pub fn new(mechanism: Mechanism, passwords: &BTreeMap<String, Secret>) -> Self {
        let salt = |(user, password): (&String, &Secret)| {
            let credential = match mechanism {
                // The settings hold the password itself, so a slow hash would protect nothing.
                Mechanism::Plain => Credential::from_password(Sha256, password.expose(), 1),
                Mechanism::Scram(mechanism) => {
                    Credential::from_password(mechanism, password.expose(), MIN_ITERATIONS)
                }
            };
            (user.clone(), credential)
        };
        let users = passwords.iter().map(salt).collect();
        Self { mechanism, users }
    }
}

/// The users in the metadata.
pub struct StoredUsers<'a> {
    pub find: &'a dyn Fn(&str, scram::Mechanism) -> Option<Credential>,
    /// Unknown to outsiders, and best the same on every node and in every run.
    pub decoy_seed: &'a [u8],
}

impl StoredUsers<'_> {
    /// For a listener that knows only the users of the settings.
    pub fn none() -> Self {
        static SEED: LazyLock<Vec<u8>> = LazyLock::new(scram::new_salt);
        Self {
            find: &|_, _| None,
            decoy_seed: &SEED,
        }
    }
}

pub enum Step {
    /// Send this, and expect another token.
    Challenge(Vec<u8>),
    /// The user is logged in, once `reply` is sent.
    Done {
        reply: Vec<u8>,
        principal: Principal,
        /// Whether the user is one of the broker's own settings.
        is_configured: bool,
    },
    /// The user is logged in, with an empty reply, if this passes.
    Check(PasswordCheck),
}

/// A PLAIN password that is still to be compared with a user's stored credentials.
pub struct PasswordCheck {
    pub principal: Principal,
    password: Secret,
    /// One for each mechanism, real or a decoy, so that a failure costs the same for every name.
    pub(super) credentials: Vec<(scram::Mechanism, Credential)>,
}

impl PasswordCheck {
    /// Takes milliseconds, so it is not for a shard.
    pub fn passes(&self) -> bool {
        let mut credentials = self.credentials.iter();
        credentials.any(|(mechanism, it)| it.fits_password(*mechanism, self.password.expose()))
    }

    /// The same under one `key` only for the same password against the same credentials.
    pub fn fingerprint(&self, key: &[u8]) -> Vec<u8> {
        let chain = |key: Vec<u8>, (_, it): &(_, Credential)| Sha256.sign(&key, &it.stored_key);
        let key = self.credentials.iter().fold(key.to_vec(), chain);
        Sha256.sign(&key, self.password.expose().as_bytes())
    }
}

pub struct ServerExchange<'a> {
    offer: &'a Offer,
    state: State,
}

enum State {
    New,
    Challenged(Box<Challenged>),
    Over,
}

struct Challenged {
    mechanism: scram::Mechanism,
    user: String,
    credential: Credential,
    /// The start of the client's first message, as its last must repeat it.
    binding: String,
    client_nonce: String,
    both_nonces: String,
    conversation: String,
}

impl<'a> ServerExchange<'a> {
    pub fn new(offer: &'a Offer) -> Self {
        let state = State::New;
        Self { offer, state }
    }

    pub fn step(&mut self, token: &[u8], stored: &StoredUsers<'_>) -> Result<Step, SaslError> {
        let state = std::mem::replace(&mut self.state, State::Over);
        match (state, self.offer.mechanism) {
            (State::New, Mechanism::Plain) => self.take_password(text(token)?, stored),
            (State::New, Mechanism::Scram(it)) => self.challenge(it, text(token)?, stored),
            (State::Challenged(challenged), _) => self.take_proof(*challenged, text(token)?),
            (State::Over, _) => Err(Malformed("place in the exchange")),
        }
    }

    fn take_password(&self, token: &str, stored: &StoredUsers<'_>) -> Result<Step, SaslError> {
        let [acting_as, user, password] = token.splitn(4, '\0').collect::<Vec<_>>()[..] else {
            return Err(Malformed("user name and password"));
        };
        if user.is_empty() || password.is_empty() {
            return Err(SaslError::Credentials);
        }
        if !acting_as.is_empty() && acting_as != user {
            return Err(SaslError::Impersonation);
        }
        let own = self.offer.users.get(user);
        if own.is_some_and(|own| own.fits_password(Sha256, password)) {
            return Ok(self.done(user, ""));
        }
        let credentials = scram::Mechanism::ALL.map(|mechanism| {
            let decoy = Credential::decoy(mechanism, user, stored.decoy_seed);
            let found = (stored.find)(user, mechanism).filter(|_| own.is_none());
            (mechanism, found.unwrap_or(decoy))
        });
        Ok(Step::Check(PasswordCheck {
            principal: Principal::user(user),
            password: Secret::new(password),
            credentials: credentials.into(),
        }))
    }

    fn challenge(
        &mut self,
        mechanism: scram::Mechanism,
        token: &str,
        stored: &StoredUsers<'_>,
    ) -> Result<Step, SaslError> {
        // "y" says that the client could bind the exchange to its TLS channel, but was not asked to.
        let ["n" | "y", acting_as, first] = token.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return Err(Malformed("header"));
        };
        let attributes = &mut first.split(',');
        let name = attribute(attributes, "n=", "user name")?;
        let client_nonce = attribute(attributes, "r=", "nonce")?;
        if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(name) {
            return Err(SaslError::Impersonation);
        }
        let user = unescape(name).ok_or(Malformed("user name"))?;
        let credential = (self.offer.users.get(&user).cloned())
            .or_else(|| (stored.find)(&user, mechanism))
            .unwrap_or_else(|| Credential::decoy(mechanism, &user, stored.decoy_seed));
        let both_nonces = format!("{client_nonce}{}", scram::random_word());
        let (salt, iterations) = (BASE64.encode(&credential.salt), credential.iterations);
        let challenge = format!("r={both_nonces},s={salt},i={iterations}");
        self.state = State::Challenged(Box::new(Challenged {
            mechanism,
            user,
            credential,
            binding: BASE64.encode(&token[..token.len() - first.len()]),
            client_nonce: client_nonce.to_owned(),
            both_nonces,
            conversation: format!("{first},{challenge}"),
        }));
        Ok(Step::Challenge(challenge.into_bytes()))
    }

    fn take_proof(&self, sent: Challenged, token: &str) -> Result<Step, SaslError> {
        let (mechanism, credential) = (sent.mechanism, &sent.credential);
        let (last, proof) = token.rsplit_once(",p=").ok_or(Malformed("proof"))?;
        let proof = BASE64.decode(proof).ok();
        let proof = proof.filter(|proof| proof.len() == mechanism.key_bytes());
        let proof = proof.ok_or(Malformed("proof"))?;
        let attributes = &mut last.split(',');
        if attribute(attributes, "c=", "channel binding")? != sent.binding {
            return Err(Malformed("channel binding"));
        }
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let nonce = attribute(attributes, "r=", "nonce")?;
        let is_ours = |nonce: &str| bool::from(nonce.as_bytes().ct_eq(sent.both_nonces.as_bytes()));
        if !is_ours(nonce) && !nonce.strip_prefix(&sent.client_nonce).is_some_and(is_ours) {
            return Err(Malformed("nonce"));
        }
        let conversation = format!("{},{last}", sent.conversation);
        let client_key = credential.mask(mechanism, &conversation, &proof);
        if !credential.fits_client_key(mechanism, &client_key) {
            return Err(SaslError::Credentials);
        }
        let signature = BASE64.encode(credential.server_signature(mechanism, &conversation));
        Ok(self.done(&sent.user, &format!("v={signature}")))
    }

    fn done(&self, user: &str, reply: &str) -> Step {
        Step::Done {
            reply: reply.into(),
            principal: Principal::user(user),
            is_configured: self.offer.users.contains_key(user),
        }
    }
}

fn unescape(name: &str) -> Option<String> {
    let mut parts = name.split('=');
    let mut user = parts.next()?.to_owned();
    for part in parts {
        match part.split_at_checked(2)? {
            ("2C", rest) => user.extend([",", rest]),
            ("3D", rest) => user.extend(["=", rest]),
            _ => return None,
        }
    }
    Some(user)
}
