//! The rows of the security settings, and their forms for one listener.
//!
//! `listener.name.NAME.` in front of a key gives it for that listener alone. In such a key `_` and `-`
//! count as dots, so that an environment variable can spell it.

use super::setting::Setting;
use super::setting::ValueType::{Bool, Int, List, ListOf, Long, OneOf, Password, Text};
use crate::security::Protocol;
use crate::security::oauth::{JWKS_URL, TOKEN_URL};
use crate::security::sasl::{JAAS_FILE, Mechanism};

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
pub const MAX_SESSION: &str = "connections.max.reauth.ms";
pub const SETUP_TIMEOUT: &str = "socket.connection.setup.timeout.ms";
pub const FAILURE_DELAY: &str = "connection.failed.authentication.delay.ms";

const ANY_TYPE: &str = "JKS, PKCS12 or PEM. A file is read as whichever of these it is.";

/// These rows have no struct fields. `config::security` reads them. Those that are dynamic
/// can be changed only for one listener of one broker.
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
    Setting::unset(JAAS_FILE, Text)
        .doc("A JAAS file, for the mechanisms without such a line; by default the one in `KAFKA_OPTS`."),
    Setting::new(MAX_SESSION, Long(i64::MIN), "0")
        .doc("How long a SASL login lasts before the client must repeat it; 0 means no limit but its token's."),
    Setting::unset(JWKS_URL, Text).doc("Where the issuer of tokens has its keys: `https:`, `http:` or `file:`."),
    Setting::new("sasl.oauthbearer.jwks.endpoint.refresh.ms", Long(100), "3600000")
        .doc("How often those keys are fetched. A token with an unknown key has them fetched sooner."),
    Setting::new("sasl.oauthbearer.expected.audience", List, "").doc("A token's `aud` must have one of these."),
    Setting::unset("sasl.oauthbearer.expected.issuer", Text).doc("A token's `iss` must be this."),
    Setting::new("sasl.oauthbearer.allow.unverified.audience", Bool, "false")
        .doc("Whether the expected audience may be left out."),
    Setting::new("sasl.oauthbearer.allow.unverified.issuer", Bool, "false")
        .doc("Whether the expected issuer may be left out."),
    Setting::new("sasl.oauthbearer.clock.skew.seconds", Int(0), "30")
        .doc("How far the issuer's clock may differ from the broker's."),
    Setting::new("sasl.oauthbearer.sub.claim.name", Text, "sub").doc("The claim that names the user."),
    Setting::unset(TOKEN_URL, Text).doc("Where this node gets its own token, if nodes log in by OAUTHBEARER."),
    Setting::unset("sasl.oauthbearer.client.credentials.client.id", Text).doc("This node's id for that."),
    Setting::unset("sasl.oauthbearer.client.credentials.client.secret", Password).doc("This node's secret for that."),
    Setting::unset("sasl.oauthbearer.scope", Text).doc("The scope that this node asks for."),
    Setting::new("sasl.login.connect.timeout.ms", Int(0), "5000")
        .doc("With the next, how long a request to the issuer may take."),
    Setting::new("sasl.login.read.timeout.ms", Int(0), "5000").doc("See above."),
    Setting::new(MAX_LOGIN_BYTES, Int(512), "16384")
        .doc("The largest request from a peer that has not logged in yet."),
    Setting::new(SETUP_TIMEOUT, Long(1), "10000")
        .doc("How long a connection's TLS handshake and SASL login may take together."),
    Setting::new(FAILURE_DELAY, Int(0), "100").doc("How long a failed login waits for its answer."),
    Setting::unset("ssl.keystore.location", Text).dynamic().doc(
        "A store with the private key and its certificates, or a directory with `tls.key` and `tls.crt`. It is reloaded when it changes.",
    ),
    Setting::unset("ssl.keystore.key", Password).dynamic().doc("The private key as PEM, in place of a file."),
    Setting::unset("ssl.keystore.certificate.chain", Password).dynamic()
        .doc("The certificates of that key as PEM, its own first."),
    Setting::unset("ssl.truststore.location", Text).dynamic()
        .doc("A store with the authorities to trust. It is reloaded when it changes."),
    Setting::unset("ssl.truststore.certificates", Password).dynamic()
        .doc("The authorities as PEM, in place of a file."),
    Setting::new("ssl.keystore.type", Text, "JKS").dynamic().doc(ANY_TYPE),
    Setting::new("ssl.truststore.type", Text, "JKS").dynamic().doc(ANY_TYPE),
    Setting::unset("ssl.keystore.password", Password).dynamic().doc("The password of a JKS or PKCS12 key store."),
    Setting::unset("ssl.truststore.password", Password).dynamic().doc("The password of a JKS or PKCS12 trust store."),
    Setting::unset("ssl.key.password", Password).dynamic().doc("The password of an encrypted PEM key, or of a JKS key that has its own."),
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

/// Whether this is one of [`ROWS`] that a listener can have a value of its own for.
pub fn is_for_listeners(name: &str) -> bool {
    let for_all = [
        MAP,
        INTER_BROKER_PROTOCOL,
        INTER_BROKER_MECHANISM,
        CONTROLLER_MECHANISM,
        JAAS_FILE,
    ];
    !for_all.contains(&name) && ROWS.iter().any(|row| row.key.name == name)
}
