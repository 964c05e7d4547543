//! Decides whether a token admits a client, as whom, and for how long.

use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;
use tracing::warn;

use super::endpoint::{Endpoint, FetchError, JaasOptions};
use super::jwt::{Jwt, KeySet};
use super::key_source::{self, KeySource};
use crate::security::{SecurityError, SettingLookup};

pub const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
const AUDIENCE: &str = "sasl.oauthbearer.expected.audience";
const ISSUER: &str = "sasl.oauthbearer.expected.issuer";
/// How long a login waits for new keys.
const MAX_KEY_WAIT: Duration = Duration::from_secs(5);
/// Keeps the end of a session within the clock's range.
const MAX_LIFETIME_SECONDS: f64 = 1e9;

#[derive(Clone)]
pub struct ValidatorSettings {
    endpoint: Endpoint,
    refresh_interval: Duration,
    /// Empty if any will do.
    audiences: Vec<String>,
    issuer: Option<String>,
    allows_any_issuer: bool,
    clock_skew_seconds: f64,
    subject_claim: String,
}

impl ValidatorSettings {
    /// `get` must give checked values, and the defaults.
    pub fn read(get: SettingLookup<'_>, jaas: &JaasOptions) -> Result<Self, SecurityError> {
        let given = |key: &str| get(key).filter(|value| !value.is_empty());
        let number = |key| given(key).and_then(|it| it.parse().ok()).unwrap_or(0_u64);
        if given(JWKS_URL).is_none() {
            let problem = "OAUTHBEARER needs the issuer's keys; unsigned tokens are never accepted";
            return Err(SecurityError::new(JWKS_URL, problem));
        }
        let endpoint = Endpoint::read(JWKS_URL, get, jaas)?;
        // Behind a URL, several tenants may share their keys. The operator has chosen a file's keys.
        let required = match endpoint {
            Endpoint::File(_) => &[(AUDIENCE, "audience")][..],
            Endpoint::Http(..) => &[(AUDIENCE, "audience"), (ISSUER, "issuer")],
        };
        for (key, claim) in required {
            let waiver = format!("sasl.oauthbearer.allow.unverified.{claim}");
            if given(key).is_none() && given(&waiver) != Some("true") {
                let problem = format!("a JWKS needs this, unless {waiver} is true");
                return Err(SecurityError::new(key, problem));
            }
        }
        let audiences = given(AUDIENCE).into_iter().flat_map(|it| it.split(','));
        Ok(Self {
            endpoint,
            refresh_interval: Duration::from_millis(number(
                "sasl.oauthbearer.jwks.endpoint.refresh.ms",
            )),
            audiences: audiences.map(str::to_owned).collect(),
            issuer: given(ISSUER).map(str::to_owned),
            allows_any_issuer: given("sasl.oauthbearer.allow.unverified.issuer") == Some("true"),
            clock_skew_seconds: number("sasl.oauthbearer.clock.skew.seconds") as f64,
            subject_claim: (given("sasl.oauthbearer.sub.claim.name").unwrap_or("sub")).to_owned(),
        })
    }

    pub fn trusts_any_issuer_unasked(&self) -> bool {
        self.issuer.is_none() && !self.allows_any_issuer
    }

    /// The user and the lifetime of a token whose signature is good.
    pub(super) fn check_claims(&self, jwt: &Jwt<'_>, now: SystemTime) -> Validation {
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH);
        let (now, skew) = (
            since_1970.unwrap_or_default().as_secs_f64(),
            self.clock_skew_seconds,
        );
        let text = |claim: &str| jwt.claims.get(claim).and_then(Value::as_str);
        let is_ours = |it: &Value| self.audiences.iter().any(|ours| it == ours);
        let is_for_us = match jwt.claims.get("aud") {
            _ if self.audiences.is_empty() => true,
            Some(Value::Array(audiences)) => audiences.iter().any(is_ours),
            audience => audience.is_some_and(is_ours),
        };
        let is_early = jwt.claims.contains_key("nbf")
            && jwt.seconds("nbf").is_none_or(|from| from > now + skew);
        let user = text(&self.subject_claim).map(str::trim);
        Validation::Invalid(match (jwt.seconds("exp"), user) {
            _ if self.issuer.is_some() && text("iss") != self.issuer.as_deref() => {
                "its issuer is not sasl.oauthbearer.expected.issuer"
            }
            _ if !is_for_us => "its audience is not in sasl.oauthbearer.expected.audience",
            _ if is_early => "it is not valid yet",
            (None, _) => "it has no expiry",
            (Some(end), _) if end + skew <= now => "it has expired",
            (_, None | Some("")) => "it lacks the claim of sasl.oauthbearer.sub.claim.name",
            (Some(end), Some(user)) => {
                let left = if end > now { end } else { end + skew } - now;
                let lifetime = Duration::from_secs_f64(left.min(MAX_LIFETIME_SECONDS));
                let user = user.to_owned();
                return Validation::Valid { user, lifetime };
            }
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum Validation {
    Valid {
        user: String,
        lifetime: Duration,
    },
    /// None of the keys has signed it, but the issuer may have a new one.
    Unverified,
    Invalid(&'static str),
}

pub struct Validator {
    settings: ValidatorSettings,
    keys: KeySource,
}

impl Validator {
    /// Blocks for the first fetch of the keys. An issuer that is down does not stop a start.
    pub fn start(settings: ValidatorSettings) -> Result<Self, SecurityError> {
        let keys = match key_source::fetch(&settings.endpoint) {
            Ok(keys) => keys,
            Err(FetchError::Refused(problem)) => return Err(SecurityError::new(JWKS_URL, problem)),
            Err(FetchError::Unavailable(problem)) => {
                warn!("OAUTHBEARER logins fail until the JWKS can be fetched: {problem}");
                KeySet::default()
            }
        };
        Self::with_keys(settings, keys)
    }

    pub(in crate::security) fn with_keys(
        settings: ValidatorSettings,
        keys: KeySet,
    ) -> Result<Self, SecurityError> {
        let keys = KeySource::start(settings.endpoint.clone(), settings.refresh_interval, keys);
        let keys = keys.map_err(|error| SecurityError::new(JWKS_URL, error))?;
        Ok(Self { settings, keys })
    }

    pub fn validate(&self, token: &str) -> Validation {
        let Some(jwt) = Jwt::parse(token) else {
            return Validation::Invalid("it is no JWT");
        };
        match self.keys.current().keys.verifies(&jwt) {
            true => self.settings.check_claims(&jwt, SystemTime::now()),
            false => Validation::Unverified,
        }
    }

    /// Asks for keys that are newer than `since`. Returns whether to go on waiting for them.
    pub fn awaits_keys(&self, since: Instant) -> bool {
        let awaits =
            self.keys.current().attempted_at < Some(since) && since.elapsed() < MAX_KEY_WAIT;
        if awaits {
            self.keys.refresh_soon();
        }
        awaits
    }
}
