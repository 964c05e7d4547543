//! The rows of the security settings, and their forms for one listener.
//!
//! `listener.name.NAME.` in front of a key gives it for that listener alone. In such a key `_` and `-`
//! count as dots, so that an environment variable can spell it.

use super::setting::ValueType::{Int, List, ListOf, Long, OneOf, Password, Text};
use super::setting::{Setting, SettingKey};
use crate::security::Protocol;
use crate::security::sasl::Mechanism;

pub const PREFIX: &str = "listener.name.";
pub const MAP: &str = "listener.security.protocol.map";
pub const INTER_BROKER_PROTOCOL: &str = "security.inter.broker.protocol";
pub const INTER_BROKER_MECHANISM: &str = "sasl.mechanism.inter.broker.protocol";
pub const CONTROLLER_MECHANISM: &str = "sasl.mechanism.controller.protocol";
pub const MECHANISMS: &str = "sasl.enabled.mechanisms";
pub const JAAS: &str = "sasl.jaas.config";
pub const MAX_LOGIN_BYTES: &str = "sasl.server.max.receive.size";
pub const CLIENT_AUTH: &str = "ssl.client.auth";
pub const RULES: &str = "ssl.principal.mapping.rules";
pub const SETUP_TIMEOUT: &str = "socket.connection.setup.timeout.ms";
pub const FAILURE_DELAY: &str = "connection.failed.authentication.delay.ms";

const ONLY_PEM: &str = "Only PEM is read. For JKS and PKCS12 the start shows how to convert.";
const NO_PASSWORD: &str = "Refused: stores are unencrypted PEM.";

/// These rows have no struct fields. `config::security` reads them once, at start-up.
pub const ROWS: &[Setting] = &[
    Setting::new(MAP, List, "").doc("`NAME:PROTOCOL` for each listener with a name of its own."),
    Setting::unset(INTER_BROKER_PROTOCOL, OneOf(Protocol::NAMES))
        .doc("Chooses the listener through which followers fetch by its protocol."),
    Setting::unset(INTER_BROKER_MECHANISM, OneOf(Mechanism::NAMES))
        .doc("How this node logs in to other brokers; by default the strongest that has a login."),
    Setting::unset(CONTROLLER_MECHANISM, OneOf(Mechanism::NAMES))
        .doc("How this node logs in to the quorum; by default as to other brokers."),
    Setting::new(
        MECHANISMS,
        ListOf(Mechanism::NAMES),
        "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    )
    .doc("The mechanisms that SASL listeners accept."),
    Setting::unset(JAAS, Password)
        .doc("This node's own `username` and `password`, and any `user_NAME` that it accepts."),
    Setting::new(MAX_LOGIN_BYTES, Int(512), "16384")
        .doc("The largest request from a peer that has not logged in yet."),
    Setting::new(SETUP_TIMEOUT, Long(1), "10000")
        .doc("How long a connection's TLS handshake and SASL login may take together."),
    Setting::new(FAILURE_DELAY, Int(0), "100").doc("How long a failed login waits for its answer."),
    Setting::unset("ssl.keystore.location", Text).doc(
        "A PEM file with the private key and its certificates, or a directory with `tls.key` and `tls.crt`. It is reloaded when it changes.",
    ),
    Setting::unset("ssl.keystore.key", Password).doc("The private key as PEM, in place of a file."),
    Setting::unset("ssl.keystore.certificate.chain", Password)
        .doc("The certificates of that key as PEM, its own first."),
    Setting::unset("ssl.truststore.location", Text)
        .doc("A PEM file with the authorities to trust. It is reloaded when it changes."),
    Setting::unset("ssl.truststore.certificates", Password)
        .doc("The authorities as PEM, in place of a file."),
    Setting::new("ssl.keystore.type", Text, "PEM").doc(ONLY_PEM),
    Setting::new("ssl.truststore.type", Text, "PEM").doc(ONLY_PEM),
    Setting::unset("ssl.keystore.password", Password).doc(NO_PASSWORD),
    Setting::unset("ssl.truststore.password", Password).doc(NO_PASSWORD),
    Setting::unset("ssl.key.password", Password).doc(NO_PASSWORD),
    Setting::new(
        CLIENT_AUTH,
        OneOf(&["none", "requested", "required"]),
        "none",
    )
    .doc("Whether SSL listeners ask for a certificate. A SASL_SSL listener needs its own form."),
    Setting::new(RULES, Text, "DEFAULT").doc("How a certificate's subject becomes a user's name."),
    Setting::new(
        "ssl.enabled.protocols",
        ListOf(&["TLSv1.2", "TLSv1.3"]),
        "TLSv1.2,TLSv1.3",
    )
    .doc("The versions of TLS."),
    Setting::new("ssl.cipher.suites", List, "")
        .doc("The cipher suites; by default all of rustls's."),
    Setting::new("ssl.endpoint.identification.algorithm", Text, "https")
        .doc("Empty if this node is not to check the host name in another's certificate."),
];

/// The canonical spelling of a key.
pub fn canonical(key: &str) -> String {
    match key.starts_with(PREFIX) {
        true => key.to_ascii_lowercase().replace(['_', '-'], "."),
        false => key.to_owned(),
    }
}

/// `key` for one listener, or for one mechanism of it as `LISTENER.MECHANISM`.
pub fn scoped(scope: &str, key: &str) -> String {
    canonical(&format!("{PREFIX}{scope}.{key}"))
}

/// The scope of a key for one listener, if the rest of it is `name`.
pub fn scope_of<'a>(key: &'a str, name: &str) -> Option<&'a str> {
    key.strip_prefix(PREFIX)?
        .strip_suffix(name)?
        .strip_suffix('.')
}

/// The row that a key for one listener overrides.
pub fn overridden(key: &str) -> Option<&'static SettingKey> {
    let for_all = [
        MAP,
        INTER_BROKER_PROTOCOL,
        INTER_BROKER_MECHANISM,
        CONTROLLER_MECHANISM,
    ];
    let mut keys = ROWS.iter().map(|row| &row.key);
    keys.find(|row| !for_all.contains(&row.name) && scope_of(key, row.name).is_some())
}
