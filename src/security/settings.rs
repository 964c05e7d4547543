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

/// Whether this value of a Kafka security setting that we do not read asks for behaviour that we
/// lack.
pub fn is_unsupported(key: &str, value: &str) -> bool {
    // These only set when a Kerberos or OAuth login is refreshed or retried.
    let is_timing = [
        "sasl.kerberos.min.time.",
        "sasl.kerberos.ticket.renew.",
        "sasl.login.connect.",
        "sasl.login.read.",
        "sasl.login.refresh.",
        "sasl.login.retry.",
        "sasl.oauthbearer.jwks.endpoint.refresh.",
        "sasl.oauthbearer.jwks.endpoint.retry.",
    ];
    !is_timing.iter().any(|start| key.starts_with(start))
        && !matches!(
            (key, value.trim()),
            (_, "")
                | ("ssl.protocol", "TLS" | "TLSv1.3")
                | ("ssl.keymanager.algorithm", "SunX509" | "PKIX")
                | (
                    "ssl.secure.random.implementation" | "sasl.kerberos.kinit.cmd",
                    _
                )
                | ("sasl.kerberos.principal.to.local.rules", "DEFAULT")
                | ("ssl.trustmanager.algorithm", "PKIX")
                | ("ssl.allow.dn.changes" | "ssl.allow.san.changes", "true")
                | ("connections.max.reauth.ms", "0")
                | (
                    "principal.builder.class",
                    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder"
                )
        )
}
