//! What the security settings of brokers and of clients have in common.

use std::fmt;

/// Looks up a setting's value by its key.
pub type SettingLookup<'a> = &'a dyn Fn(&str) -> Option<&'a str>;

/// Text that must reach no log and no message.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

/// A setting that cannot be used, and what to do about it. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct SecurityError {
    pub key: String,
    pub problem: String,
}

impl SecurityError {
    pub fn new(key: &str, problem: impl ToString) -> Self {
        Self {
            key: key.to_owned(),
            problem: problem.to_string(),
        }
    }

    pub(super) fn expected(key: &str, words: &[&str]) -> Self {
        Self::new(key, format!("expected one of {}", words.join(", ")))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Plaintext,
    Ssl,
    SaslPlaintext,
    SaslSsl,
}

impl Protocol {
    pub const NAMES: &[&str] = &["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];
    const ALL: [Self; 4] = [
        Self::Plaintext,
        Self::Ssl,
        Self::SaslPlaintext,
        Self::SaslSsl,
    ];

    /// In any case.
    pub fn parse(name: &str) -> Option<Self> {
        let is_named = |&protocol: &Self| Self::NAMES[protocol as usize].eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(is_named)
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

pub const UNSUPPORTED_REASON: &str = "it names a Java plug-in or a way to log in that Hayase lacks";

/// The classes of Kafka's own whose work Hayase does, after `org.apache.kafka.common.security.`.
const BUILT_IN_CLASSES: [&str; 14] = [
    "authenticator.DefaultKafkaPrincipalBuilder",
    "plain.internals.PlainServerCallbackHandler",
    "scram.internals.ScramServerCallbackHandler",
    "ssl.DefaultSslEngineFactory",
    "oauthbearer.OAuthBearerValidatorCallbackHandler",
    "oauthbearer.OAuthBearerLoginCallbackHandler",
    "oauthbearer.secured.OAuthBearerValidatorCallbackHandler",
    "oauthbearer.secured.OAuthBearerLoginCallbackHandler",
    "oauthbearer.DefaultJwtRetriever",
    "oauthbearer.ClientCredentialsJwtRetriever",
    "oauthbearer.FileJwtRetriever",
    "oauthbearer.DefaultJwtValidator",
    "oauthbearer.BrokerJwtValidator",
    "oauthbearer.ClientJwtValidator",
];

/// Whether this value of one of Kafka's security settings, a broker's or a client's, asks for behaviour
/// that we lack.
pub fn is_unsupported(key: &str, value: &str) -> bool {
    let value = value.trim();
    let class = value.strip_prefix("org.apache.kafka.common.security.");
    match (key, key.split_once('.')) {
        _ if value.is_empty() => false,
        (_, Some(("ssl" | "sasl" | "principal", _))) if key.ends_with(".class") => {
            !class.is_some_and(|it| BUILT_IN_CLASSES.contains(&it))
        }
        ("ssl.provider", _) => value != "SunJSSE",
        ("ssl.keymanager.algorithm" | "ssl.trustmanager.algorithm", _) => {
            !["SunX509", "NewSunX509", "PKIX"].contains(&value)
        }
        (
            "security.providers"
            | "sasl.oauthbearer.assertion.file"
            | "sasl.oauthbearer.assertion.private.key.file",
            _,
        ) => true,
        _ => false,
    }
}
