//! Gets a client's access token by its credentials, and renews it before it expires.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime};

use form_urlencoded::byte_serialize;
use serde_json::Value;

use super::endpoint::{Endpoint, FetchError, JaasOptions};
use super::jwt::Jwt;
use crate::security::{Secret, SecurityError, SettingLookup};

pub const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
/// The share of a token's lifetime after which it is renewed. A session is renewed later than this,
/// and so finds the new token.
const RENEW_AFTER: f64 = 0.7;
/// How often the wall clock is read, since no timer runs while a machine sleeps. It is also the pause
/// after a failure, and between readings of a file.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// For a token that does not tell.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct TokenSettings {
    endpoint: Endpoint,
    /// The client's id and secret, as HTTP's basic authentication joins them.
    credentials: Secret,
    scope: Option<String>,
    /// The SASL extensions, each as `NAME=VALUE`.
    pub extensions: Vec<String>,
}

struct Token {
    text: Secret,
    renew_at: SystemTime,
    expires_at: SystemTime,
}

impl TokenSettings {
    /// Java's names and librdkafka's, besides those of [`Endpoint`]'s timeouts.
    pub const KEYS: [&str; 9] = [
        TOKEN_URL,
        "sasl.oauthbearer.client.credentials.client.id",
        "sasl.oauthbearer.client.credentials.client.secret",
        "sasl.oauthbearer.scope",
        "sasl.oauthbearer.header.urlencode",
        "sasl.oauthbearer.client.id",
        "sasl.oauthbearer.client.secret",
        "sasl.oauthbearer.extensions",
        "sasl.oauthbearer.method",
    ];

    pub fn read(get: SettingLookup<'_>, jaas: &JaasOptions) -> Result<Self, SecurityError> {
        let [
            _,
            id,
            secret,
            scope,
            encodes,
            rd_id,
            rd_secret,
            extensions,
            _,
        ] = Self::KEYS;
        let given = |keys: &[&str], option: &str| {
            let mut values = keys.iter().filter_map(|key| get(key));
            let option = jaas.get(option).map(Secret::expose);
            values.find(|it| !it.is_empty()).or(option)
        };
        let endpoint = Endpoint::read(TOKEN_URL, get, jaas)?;
        let required = |keys: [&str; 2], option| match (given(&keys, option), &endpoint) {
            (Some(it), _) if get(encodes).is_some_and(|it| it.eq_ignore_ascii_case("true")) => {
                Ok(byte_serialize(it.as_bytes()).collect())
            }
            (Some(it), _) => Ok(it.to_owned()),
            (None, Endpoint::File(_)) => Ok(String::new()),
            (None, _) => Err(SecurityError::new(
                keys[0],
                format!("a token needs this, or {option} in sasl.jaas.config"),
            )),
        };
        let id = required([id, rd_id], "clientId")?;
        let secret = required([secret, rd_secret], "clientSecret")?;
        let of_jaas = jaas.iter().filter_map(|(option, value)| {
            Some(format!(
                "{}={}",
                option.strip_prefix("extension_")?,
                value.expose()
            ))
        });
        let listed = get(extensions)
            .unwrap_or_default()
            .split(',')
            .map(str::trim);
        let listed = listed.filter(|it| !it.is_empty()).map(str::to_owned);
        Ok(Self {
            credentials: Secret::new(format!("{id}:{secret}")),
            scope: given(&[scope], "scope").map(str::to_owned),
            extensions: of_jaas.chain(listed).collect(),
            endpoint,
        })
    }

    fn fetch(&self) -> Result<Token, FetchError> {
        let now = SystemTime::now();
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(self.scope.as_deref().map(|scope| ("scope", scope)));
        let body = (self.endpoint).fetch(Some((self.credentials.expose(), &form)))?;
        let answer = serde_json::from_str::<Value>(&body).unwrap_or_default();
        let is_file = matches!(self.endpoint, Endpoint::File(_));
        let text = match is_file {
            true => Some(body.trim()),
            false => answer["access_token"]
                .as_str()
                .or(answer["id_token"].as_str()),
        };
        let text = text.filter(|it| !it.is_empty() && it.bytes().all(|it| it.is_ascii_graphic()));
        let text = text.ok_or_else(|| FetchError::Refused("it gave no access token".into()))?;
        // A relative time first, since this machine's clock may differ from the issuer's.
        let by_claim = || {
            let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH).ok()?;
            Some(Jwt::parse(text)?.seconds("exp")? - since_1970.as_secs_f64())
        };
        let seconds = answer["expires_in"].as_f64().or_else(by_claim);
        let seconds = seconds.map(|it| it.clamp(0.0, u32::MAX.into()));
        let lifetime = seconds.map_or(ASSUMED_LIFETIME, Duration::from_secs_f64);
        Ok(Token {
            text: Secret::new(text),
            renew_at: now + lifetime.mul_f64(if is_file { 0.0 } else { RENEW_AFTER }),
            expires_at: now + lifetime,
        })
    }
}

/// Its thread ends when this is dropped.
pub struct TokenSource {
    pub extensions: Vec<String>,
    /// The last token for as long as it is valid, or else why there is no newer one.
    current: Arc<Mutex<Result<Token, String>>>,
    _stop: mpsc::Sender<()>,
}

impl TokenSource {
    /// Blocks for the first fetch, and fails if the issuer refuses it.
    pub fn start(settings: TokenSettings) -> Result<Self, SecurityError> {
        let first = match settings.fetch() {
            Err(FetchError::Refused(problem)) => {
                return Err(SecurityError::new(TOKEN_URL, problem));
            }
            first => first.map_err(|error| error.to_string()),
        };
        let (current, (_stop, stopped)) = (Arc::new(Mutex::new(first)), mpsc::channel());
        let (extensions, shared) = (settings.extensions.clone(), current.clone());
        let renew = move || {
            let current = || shared.lock().unwrap_or_else(PoisonError::into_inner);
            let is_before = |end: fn(&Token) -> SystemTime| {
                (current().as_ref()).is_ok_and(|token| SystemTime::now() < end(token))
            };
            let pause = || {
                let renew_at = current().as_ref().map(|token| token.renew_at).ok();
                let left = renew_at.and_then(|at| at.duration_since(SystemTime::now()).ok());
                left.map_or(CHECK_INTERVAL, |left| left.min(CHECK_INTERVAL))
            };
            while stopped.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
                if !is_before(|token| token.renew_at) {
                    let fetched = settings.fetch().map_err(|error| error.to_string());
                    if fetched.is_ok() || !is_before(|token| token.expires_at) {
                        *current() = fetched;
                    }
                }
            }
        };
        let spawned = (thread::Builder::new().name("hayase-token".into())).spawn(renew);
        spawned.map_err(|error| SecurityError::new(TOKEN_URL, error))?;
        Ok(Self {
            extensions,
            current,
            _stop,
        })
    }

    pub fn current(&self) -> Result<Secret, String> {
        match &*self.current.lock().unwrap_or_else(PoisonError::into_inner) {
            Ok(token) => Ok(token.text.clone()),
            Err(problem) => Err(problem.clone()),
        }
    }
}
