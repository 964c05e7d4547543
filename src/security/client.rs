//! How a client protects its connections, from Kafka's client properties.

use std::collections::BTreeMap;

use super::sasl::{Jaas, Login, Mechanism};
use super::settings::is_unsupported;
use super::tls::{self, Connector};
use super::{Lookup, Protocol, Secret, SecurityError};

const PROTOCOL: &str = "security.protocol";
const MECHANISM: &str = "sasl.mechanism";
const JAAS: &str = "sasl.jaas.config";
/// librdkafka's names.
const MECHANISMS: &str = "sasl.mechanisms";
const USER: &str = "sasl.username";
const PASSWORD: &str = "sasl.password";
const SASL_KEYS: [&str; 5] = [MECHANISM, MECHANISMS, JAAS, USER, PASSWORD];

/// The default is PLAINTEXT.
#[derive(Clone, Debug, Default)]
pub struct ClientSecurity {
    pub tls: Option<Connector>,
    pub login: Option<Login>,
}

impl ClientSecurity {
    /// Whether [`Self::from_properties`] answers for this key.
    pub fn is_property(key: &str) -> bool {
        matches!(key.split_once('.'), Some(("security" | "ssl" | "sasl", _)))
    }

    /// Reads the PEM files that the properties name, and passes over keys of other subjects.
    pub fn from_properties(properties: &BTreeMap<String, String>) -> Result<Self, SecurityError> {
        let get = |key: &str| properties.get(key).map(|value| value.trim());
        let protocol = get(PROTOCOL).map_or(Some(Protocol::Plaintext), Protocol::parse);
        let protocol = protocol.ok_or_else(|| expected(PROTOCOL, Protocol::NAMES))?;
        let given = properties.iter().filter(|(key, _)| Self::is_property(key));
        for (key, value) in given.filter(|(key, _)| *key != PROTOCOL) {
            let (is_tls, is_sasl) = (tls::KEYS.contains(&&**key), SASL_KEYS.contains(&&**key));
            if !is_tls && !is_sasl && is_unsupported(key, value) {
                return Err(SecurityError::new(key, "this setting is not supported"));
            }
            // Without the protocol, what was meant to be protected would go out bare.
            if get(PROTOCOL).is_none() && !value.trim().is_empty() {
                let problem = format!("this has no effect without {PROTOCOL}");
                return Err(SecurityError::new(key, problem));
            }
        }
        let tls = protocol.has_tls().then(|| {
            let settings = tls::Settings::read(&get)?;
            settings.load(&settings.read_stores()?)?.connector()
        });
        Ok(Self {
            tls: tls.transpose()?,
            login: protocol.has_sasl().then(|| login(&get)).transpose()?,
        })
    }
}

fn expected(key: &str, words: &[&str]) -> SecurityError {
    SecurityError::new(key, format!("expected one of {}", words.join(", ")))
}

fn login(get: Lookup<'_>) -> Result<Login, SecurityError> {
    let mechanism = get(MECHANISM).or(get(MECHANISMS));
    let mechanism = mechanism.and_then(|name| Mechanism::from_name(&name.to_ascii_uppercase()));
    let mechanism = mechanism.ok_or_else(|| expected(MECHANISM, Mechanism::NAMES))?;
    let problem = |problem| SecurityError::new(JAAS, problem);
    let login = match (get(JAAS), get(USER), get(PASSWORD)) {
        (Some(line), None, None) => Jaas::parse(line).map_err(problem)?.login,
        (Some(_), ..) => return Err(problem("give this or sasl.username, not both")),
        (None, user, password) => user.map(str::to_owned).zip(password.map(Secret::new)),
    };
    let missing =
        "SASL needs a username and a password, here or in sasl.username and sasl.password";
    let (user, password) = login.ok_or_else(|| problem(missing))?;
    Ok(Login::new(mechanism, user, password))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &str) -> Result<ClientSecurity, String> {
        let pairs = lines.lines().filter_map(|line| line.split_once('='));
        let properties = pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).collect();
        ClientSecurity::from_properties(&properties).map_err(|error| error.to_string())
    }

    #[test]
    fn a_login_is_read_under_javas_names_and_librdkafkas() {
        for lines in [
            "sasl.mechanism=SCRAM-SHA-512\n\
             sasl.jaas.config=a.ScramLoginModule required username=\"al\" password='hunter2';",
            "sasl.mechanisms=SCRAM-SHA-512\nsasl.username=al\nsasl.password=hunter2",
        ] {
            let security = read(&format!(
                "acks=1\nsecurity.protocol=sasl_plaintext\n{lines}"
            ));
            assert!(!format!("{security:?}").contains("hunter2"));
            let login = security.unwrap().login.unwrap();
            let read = (
                login.mechanism.name(),
                &*login.user,
                login.password.expose(),
            );
            assert_eq!(read, ("SCRAM-SHA-512", "al", "hunter2"));
        }
    }

    #[test]
    fn what_would_not_be_honoured_is_refused() {
        for (lines, expected) in [
            (
                "sasl.password=hunter2",
                "no effect without security.protocol",
            ),
            ("security.protocol=TLS", "expected one of PLAINTEXT"),
            ("security.protocol=SSL\nssl.provider=x", "not supported"),
            (
                "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=GSSAPI",
                "one of PLAIN",
            ),
            (
                "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN",
                "needs a username",
            ),
        ] {
            let error = read(lines).unwrap_err();
            assert!(
                error.contains(expected) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
