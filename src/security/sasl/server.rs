//! The server's side of each mechanism.
//!
//! A user in the broker's static settings shadows a stored user of the same name. For an unknown
//! user, the exchange runs to its end against a decoy credential, and fails like a wrong password.
//! A static user gets the challenge that its name would get anyway, and its password is salted to
//! match.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use subtle::ConstantTimeEq;

use super::SaslError::{self, Malformed};
use super::{Login, Mechanism, SEPARATOR, attribute, text};
use crate::security::decoy::{Credentials, Decoys};
use crate::security::oauth::{Validation, Validator};
use crate::security::scram::Mechanism::Sha256;
use crate::security::scram::{self, Credential};
use crate::security::{Principal, Secret};

const KEY_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A mechanism that a listener accepts, with the users that the broker's static settings define for
/// it.
pub struct EnabledMechanism {
    pub mechanism: Mechanism,
    users: BTreeMap<String, Login>,
    /// For OAUTHBEARER.
    pub validator: Option<Validator>,
    /// How long a login lasts at most.
    pub max_session: Option<Duration>,
}

impl EnabledMechanism {
    pub fn new(mechanism: Mechanism, passwords: &BTreeMap<String, Secret>) -> Self {
        let login = |(user, password): (&String, &Secret)| {
            (user.clone(), Login::new(mechanism, user, password.clone()))
        };
        let users = passwords.iter().map(login).collect();
        Self {
            mechanism,
            users,
            validator: None,
            max_session: None,
        }
    }
}

/// The users in the metadata.
pub struct StoredUsers<'a> {
    pub find: &'a dyn Fn(&str) -> Option<&'a Credentials>,
    pub decoys: &'a Decoys,
    /// The cluster's secret for decoys. Without it, a random secret of this process is used.
    pub decoy_secret: Option<&'a str>,
}

impl StoredUsers<'_> {
    /// For a listener that knows only static users.
    pub fn none() -> Self {
        static DECOYS: LazyLock<Decoys> = LazyLock::new(|| Decoys::new([].into_iter()));
        Self {
            find: &|_| None,
            decoys: &DECOYS,
            decoy_secret: None,
        }
    }

    /// The stored credential, or a decoy.
    fn credential(&self, user: &str, mechanism: scram::Mechanism) -> Credential {
        static OWN_SECRET: LazyLock<String> = LazyLock::new(scram::random_word);
        let secret = self.decoy_secret.unwrap_or_else(|| &OWN_SECRET).as_bytes();
        (self.decoys).credential(secret, user, (self.find)(user), mechanism)
    }
}

pub enum ServerStep {
    /// Send this, and expect another token.
    Challenge(Vec<u8>),
    /// The user is logged in, once `reply` is sent.
    Done {
        reply: Vec<u8>,
        principal: Principal,
        /// Whether the user comes from the broker's static settings, or from its issuer.
        is_configured: bool,
        /// What is left of a bearer token's lifetime.
        lifetime: Option<Duration>,
    },
    /// Pass the same token again after this long.
    Retry(Duration),
    /// The user is logged in, with an empty reply, if this check passes.
    Check(PasswordCheck),
}

/// A PLAIN password that is still to be compared with a user's stored credentials.
pub struct PasswordCheck {
    pub principal: Principal,
    pub password: Secret,
    /// One for each mechanism, real or a decoy, so that a failure costs the same for every name.
    pub(super) credentials: Vec<(scram::Mechanism, Credential)>,
}

impl PasswordCheck {
    /// Takes milliseconds, so do not call it on a shard.
    pub fn passes(&self) -> bool {
        let mut credentials = self.credentials.iter();
        credentials.any(|(mechanism, it)| it.fits_password(*mechanism, self.password.expose()))
    }

    /// A keyed hash of the password and the credentials, for caching the result of
    /// [`Self::passes`].
    pub fn fingerprint(&self, key: &[u8]) -> Vec<u8> {
        let chain = |key: Vec<u8>, (_, it): &(_, Credential)| Sha256.sign(&key, &it.stored_key);
        let key = self.credentials.iter().fold(key.to_vec(), chain);
        Sha256.sign(&key, self.password.expose().as_bytes())
    }
}

pub struct ServerExchange<'a> {
    enabled: &'a EnabledMechanism,
    state: ServerState,
}

enum ServerState {
    New,
    Challenged(Box<Challenged>),
    /// Since this time.
    AwaitingKeys(Instant),
    /// The client has been told, and must acknowledge that before the login fails.
    TokenRefused(&'static str),
    Over,
}

struct Challenged {
    mechanism: scram::Mechanism,
    user: String,
    credential: Credential,
    /// The GS2 header of the client's first message, in Base64, which its final message must
    /// repeat.
    binding: String,
    client_nonce: String,
    both_nonces: String,
    auth_message: String,
}

impl<'a> ServerExchange<'a> {
    pub fn new(enabled: &'a EnabledMechanism) -> Self {
        let state = ServerState::New;
        Self { enabled, state }
    }

    pub fn step(
        &mut self,
        token: &[u8],
        stored: &StoredUsers<'_>,
    ) -> Result<ServerStep, SaslError> {
        let state = std::mem::replace(&mut self.state, ServerState::Over);
        match (state, self.enabled.mechanism) {
            (ServerState::New, Mechanism::Plain) => self.take_password(text(token)?, stored),
            (ServerState::New, Mechanism::Scram(it)) => self.challenge(it, text(token)?, stored),
            (ServerState::New, Mechanism::OAuthBearer) => {
                self.take_bearer_token(text(token)?, true)
            }
            (ServerState::AwaitingKeys(since), _) => {
                match self
                    .enabled
                    .validator
                    .as_ref()
                    .is_some_and(|it| it.awaits_keys(since))
                {
                    true => Ok(self.await_keys(since)),
                    false => self.take_bearer_token(text(token)?, false),
                }
            }
            (ServerState::TokenRefused(reason), _) => Err(SaslError::Token(reason)),
            (ServerState::Challenged(challenged), _) => self.take_proof(*challenged, text(token)?),
            (ServerState::Over, _) => Err(Malformed("place in the exchange")),
        }
    }

    fn await_keys(&mut self, since: Instant) -> ServerStep {
        self.state = ServerState::AwaitingKeys(since);
        ServerStep::Retry(KEY_POLL_INTERVAL)
    }

    /// The message is that of RFC 7628. Extensions are ignored, as by Kafka's validator.
    fn take_bearer_token(
        &mut self,
        message: &str,
        may_wait: bool,
    ) -> Result<ServerStep, SaslError> {
        let ["n" | "y", acting_as, fields] = message.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return Err(Malformed("header"));
        };
        let auth =
            (fields.split(SEPARATOR)).find_map(|it| it.strip_prefix("auth=")?.split_once(' '));
        let auth = auth.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let ((_, token), validator) =
            (auth.zip(self.enabled.validator.as_ref())).ok_or(Malformed("bearer token"))?;
        let reason = match validator.validate(token.trim_start()) {
            Validation::Valid { user, lifetime } => {
                let named = acting_as.strip_prefix("a=").and_then(unescape);
                if !acting_as.is_empty() && named.as_ref() != Some(&user) {
                    return Err(SaslError::Impersonation);
                }
                return Ok(ServerStep::Done {
                    reply: Vec::new(),
                    principal: Principal::user(user),
                    is_configured: true,
                    lifetime: Some(lifetime),
                });
            }
            Validation::Unverified if may_wait => return Ok(self.await_keys(Instant::now())),
            Validation::Unverified => "no key of the JWKS has signed it",
            Validation::Invalid(reason) => reason,
        };
        self.state = ServerState::TokenRefused(reason);
        Ok(ServerStep::Challenge(
            br#"{"status":"invalid_token"}"#.into(),
        ))
    }

    fn take_password(
        &self,
        token: &str,
        stored: &StoredUsers<'_>,
    ) -> Result<ServerStep, SaslError> {
        let [acting_as, user, password] = token.splitn(4, '\0').collect::<Vec<_>>()[..] else {
            return Err(Malformed("user name and password"));
        };
        if user.is_empty() || password.is_empty() {
            return Err(SaslError::Credentials);
        }
        if !acting_as.is_empty() && acting_as != user {
            return Err(SaslError::Impersonation);
        }
        let own = self.enabled.users.get(user);
        let digest = |password: &str| Sha256.hash(password.as_bytes());
        if own.is_some_and(|own| {
            digest(own.password.expose())
                .ct_eq(&digest(password))
                .into()
        }) {
            return Ok(self.done(user, ""));
        }
        let credentials = scram::Mechanism::ALL.map(|mechanism| {
            let found = stored.credential(user, mechanism);
            match own {
                Some(_) => (
                    mechanism,
                    Credential::unusable(mechanism, found.salt, found.iterations),
                ),
                None => (mechanism, found),
            }
        });
        Ok(ServerStep::Check(PasswordCheck {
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
    ) -> Result<ServerStep, SaslError> {
        // "y" means that the client supports channel binding, but believes that the server does
        // not.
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
        let credential = stored.credential(&user, mechanism);
        let both_nonces = format!("{client_nonce}{}", scram::random_word());
        let (salt, iterations) = (BASE64.encode(&credential.salt), credential.iterations);
        let challenge = format!("r={both_nonces},s={salt},i={iterations}");
        self.state = ServerState::Challenged(Box::new(Challenged {
            mechanism,
            user,
            credential,
            binding: BASE64.encode(&token[..token.len() - first.len()]),
            client_nonce: client_nonce.to_owned(),
            both_nonces,
            auth_message: format!("{first},{challenge}"),
        }));
        Ok(ServerStep::Challenge(challenge.into_bytes()))
    }

    fn take_proof(&self, sent: Challenged, token: &str) -> Result<ServerStep, SaslError> {
        let (mechanism, mut credential) = (sent.mechanism, sent.credential);
        let (last, proof) = token.rsplit_once(",p=").ok_or(Malformed("proof"))?;
        let proof = BASE64.decode(proof).ok();
        let proof = proof.filter(|proof| proof.len() == mechanism.key_bytes());
        let proof = proof.ok_or(Malformed("proof"))?;
        let attributes = &mut last.split(',');
        if attribute(attributes, "c=", "channel binding")? != sent.binding {
            return Err(Malformed("channel binding"));
        }
        // librdkafka before 2.6.1 prepends its own nonce a second time.
        let nonce = attribute(attributes, "r=", "nonce")?;
        let is_ours = |nonce: &str| bool::from(nonce.as_bytes().ct_eq(sent.both_nonces.as_bytes()));
        if !is_ours(nonce) && !nonce.strip_prefix(&sent.client_nonce).is_some_and(is_ours) {
            return Err(Malformed("nonce"));
        }
        // Salting takes milliseconds, once for each salt. The delay of a failed login hides that
        // time.
        if let Some(own) = self.enabled.users.get(&sent.user) {
            credential = own
                .keys(mechanism, credential.salt, credential.iterations)
                .0;
        }
        let auth_message = format!("{},{last}", sent.auth_message);
        let client_key = credential.xor_client_signature(mechanism, &auth_message, &proof);
        if !credential.fits_client_key(mechanism, &client_key) {
            return Err(SaslError::Credentials);
        }
        let signature = BASE64.encode(credential.server_signature(mechanism, &auth_message));
        Ok(self.done(&sent.user, &format!("v={signature}")))
    }

    fn done(&self, user: &str, reply: &str) -> ServerStep {
        ServerStep::Done {
            reply: reply.into(),
            principal: Principal::user(user),
            is_configured: self.enabled.users.contains_key(user),
            lifetime: None,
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
