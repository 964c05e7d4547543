//! A client's TLS and SASL settings, from Kafka's client properties.

use std::collections::BTreeMap;

use super::oauth::{TokenSettings, TokenSource};
use super::sasl::{JAAS_FILE, Jaas, JaasFile, Login, Mechanism};
use super::settings::{UNSUPPORTED_REASON, is_unsupported};
use super::tls::{self, Connector};
use super::{Protocol, Secret, SecurityError, SettingLookup};

const PROTOCOL: &str = "security.protocol";
const NEWEST_TLS: &str = "ssl.protocol";
const MECHANISM: &str = "sasl.mechanism";
const JAAS: &str = "sasl.jaas.config";
/// librdkafka's names.
const MECHANISMS: &str = "sasl.mechanisms";
const USER: &str = "sasl.username";
const PASSWORD: &str = "sasl.password";
const SASL_KEYS: [&str; 6] = [MECHANISM, MECHANISMS, JAAS, JAAS_FILE, USER, PASSWORD];
/// librdkafka's name for the authorities of an OAuth issuer.
const ISSUER_CA: &str = "https.ca.location";

/// The default is PLAINTEXT.
#[derive(Clone, Debug, Default)]
pub struct ClientSecurity {
    pub tls: Option<Connector>,
    pub login: Option<Login>,
}

impl ClientSecurity {
    /// Whether [`Self::from_properties`] is responsible for this key.
    pub fn is_property(key: &str) -> bool {
        matches!(key.split_once('.'), Some(("security" | "ssl" | "sasl", _)))
            || [JAAS_FILE, ISSUER_CA].contains(&key)
    }

    /// The keys that are read.
    pub fn keys() -> impl Iterator<Item = &'static str> {
        let sasl = SASL_KEYS.into_iter().chain(TokenSettings::KEYS);
        [PROTOCOL, ISSUER_CA]
            .into_iter()
            .chain(sasl)
            .chain(tls::KEYS)
    }

    /// Whether this key belongs to a feature, TLS or SASL, that is enabled.
    pub fn uses(&self, key: &str) -> bool {
        match key.split_once('.') {
            Some(("ssl", _)) => self.tls.is_some(),
            Some(("sasl" | "java" | "https", _)) => self.login.is_some(),
            _ => key == PROTOCOL,
        }
    }

    /// Like [`Self::from_properties`], but refuses to turn TLS or SASL off by omitting
    /// `security.protocol`.
    pub fn replaced_by(
        &self,
        properties: &BTreeMap<String, String>,
    ) -> Result<Self, SecurityError> {
        if (self.tls.is_some() || self.login.is_some()) && !properties.contains_key(PROTOCOL) {
            let problem = "security settings are replaced as a whole, so give this and all the \
                           ssl.* and sasl.* settings together";
            return Err(SecurityError::new(PROTOCOL, problem));
        }
        Self::from_properties(properties)
    }

    /// Reads the files that the properties name, and gets a first OAuth token. Keys unrelated to security are ignored.
    pub fn from_properties(properties: &BTreeMap<String, String>) -> Result<Self, SecurityError> {
        // Spaces around a password are part of it, as they are where it is set.
        let get = |key: &str| {
            let value = properties.get(key)?.as_str();
            Some(match key {
                PASSWORD => value.trim_end_matches(['\r', '\n']),
                _ => value.trim(),
            })
        };
        let protocol = get(PROTOCOL).map_or(Some(Protocol::Plaintext), Protocol::parse);
        let protocol =
            protocol.ok_or_else(|| SecurityError::expected(PROTOCOL, Protocol::NAMES))?;
        let given = properties.iter().filter(|(key, _)| Self::is_property(key));
        for (key, value) in given.filter(|(key, _)| *key != PROTOCOL) {
            let is_tls = tls::KEYS.contains(&&**key) || key == NEWEST_TLS;
            if is_unsupported(key, value) {
                return Err(SecurityError::new(key, UNSUPPORTED_REASON));
            }
            let is_known = is_tls || Self::keys().any(|it| it == key) || is_kafkas(key);
            if !is_known && !value.trim().is_empty() {
                return Err(SecurityError::new(key, "this setting is not supported"));
            }
            // Without the protocol, the connection would silently be PLAINTEXT.
            if get(PROTOCOL).is_none() && !value.trim().is_empty() {
                let problem = format!("this has no effect without {PROTOCOL}");
                return Err(SecurityError::new(key, problem));
            }
        }
        Ok(Self {
            tls: protocol.has_tls().then(|| connector(&get)).transpose()?,
            login: protocol.has_sasl().then(|| login(&get)).transpose()?,
        })
    }
}

/// Whether this is one of the other security keys of Kafka's clients. Unless they are unsupported, they
/// have no meaning here.
fn is_kafkas(key: &str) -> bool {
    const PREFIXES: [&str; 11] = [
        "sasl.kerberos.",
        "sasl.login.",
        "sasl.client.callback.",
        "sasl.oauthbearer.",
        "security.providers",
        "ssl.allow.",
        "ssl.engine.factory.",
        "ssl.keymanager.",
        "ssl.provider",
        "ssl.secure.random.",
        "ssl.trustmanager.",
    ];
    PREFIXES.iter().any(|start| key.starts_with(start))
}

fn connector(get: SettingLookup<'_>) -> Result<Connector, SecurityError> {
    let mut settings = tls::TlsSettings::read(get)?;
    match get(NEWEST_TLS) {
        None | Some("" | "TLS" | "TLSv1.3") => {}
        Some("TLSv1.2") => settings.keep_to_tls_1_2(NEWEST_TLS)?,
        Some(_) => {
            return Err(SecurityError::expected(
                NEWEST_TLS,
                &["TLS", "TLSv1.2", "TLSv1.3"],
            ));
        }
    }
    settings.open()?.connector()
}

fn login(get: SettingLookup<'_>) -> Result<Login, SecurityError> {
    let mechanism = get(MECHANISM).or(get(MECHANISMS));
    let mechanism = mechanism.and_then(|name| Mechanism::from_name(&name.to_ascii_uppercase()));
    let mechanism =
        mechanism.ok_or_else(|| SecurityError::expected(MECHANISM, Mechanism::NAMES))?;
    let problem = |problem| SecurityError::new(JAAS, problem);
    let jaas = match (get(JAAS), get(USER), get(PASSWORD)) {
        (Some(line), None, None) => Jaas::parse(line).map_err(problem)?,
        (Some(_), ..) => return Err(problem("give this or sasl.username, not both")),
        (None, None, None) => from_jaas_file(get, mechanism)?,
        (None, user, password) => Jaas {
            login: user.map(str::to_owned).zip(password.map(Secret::new)),
            ..Jaas::default()
        },
    };
    if mechanism == Mechanism::OAuthBearer {
        return TokenSource::start(TokenSettings::read(get, &jaas.oauth)?).map(Login::with_tokens);
    }
    let missing =
        "SASL needs a username and a password, here or in sasl.username and sasl.password";
    let (user, password) = jaas.login.ok_or_else(|| problem(missing))?;
    Ok(Login::new(mechanism, user, password))
}

/// Kafka's tools take the file's name from `KAFKA_OPTS`.
fn from_jaas_file(get: SettingLookup<'_>, mechanism: Mechanism) -> Result<Jaas, SecurityError> {
    let jvm_options = std::env::var("KAFKA_OPTS").unwrap_or_default();
    let Some(path) = get(JAAS_FILE).or(JaasFile::named_in(&jvm_options)) else {
        return Ok(Jaas::default());
    };
    let file = JaasFile::read(path).map_err(|problem| SecurityError::new(JAAS_FILE, problem))?;
    (file.module(&["KafkaClient"], mechanism)).map_err(|it| SecurityError::new(JAAS_FILE, it))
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
    fn ssl_protocol_is_the_newest_version_that_is_offered() {
        let authority = rcgen::generate_simple_self_signed(["here".to_owned()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, authority.cert.pem()).unwrap();
        let offers_1_3 = |lines: &str| {
            let path = file.path().display();
            let security = read(&format!(
                "security.protocol=SSL\nssl.ca.location={path}\n{lines}"
            ));
            let mut session = security.unwrap().tls.unwrap().connect("here").unwrap();
            let mut hello = Vec::new();
            session.write_tls(&mut hello).unwrap();
            let supported_versions = [0, 43, 0, 5, 4, 3, 4, 3, 3];
            hello.windows(9).any(|bytes| bytes == supported_versions)
        };
        assert!(offers_1_3("") && offers_1_3("ssl.protocol=TLSv1.3"));
        assert!(!offers_1_3("ssl.protocol=TLSv1.2"));
        assert!(!offers_1_3(
            "ssl.protocol=TLSv1.2\nssl.enabled.protocols=TLSv1.2,TLSv1.3"
        ));
    }

    #[test]
    fn what_would_not_be_honoured_is_refused() {
        for (lines, expected) in [
            (
                "sasl.password=hunter2",
                "no effect without security.protocol",
            ),
            ("security.protocol=TLS", "expected one of PLAINTEXT"),
            ("security.protocol=SSL\nssl.provider=x", "Java plug-in"),
            ("security.protocol=SSL\nssl.crl.location=x", "not supported"),
            (
                "security.protocol=SSL\nssl.protocol=TLSv1.1",
                "one of TLS, TLSv1.2",
            ),
            (
                "security.protocol=SSL\nssl.protocol=TLSv1.2\nssl.enabled.protocols=TLSv1.3",
                "not among ssl.enabled.protocols",
            ),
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
