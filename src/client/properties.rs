//! Reads a [`ConnectionConfig`] from Kafka's client properties.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::{ConnectionConfig, Error};
use crate::config::{Providers, nearest, read_properties, unprefixed};
use crate::security::{ClientSecurity, Protocol};

const BOOTSTRAP_SERVERS: &str = "bootstrap.servers";
const CLIENT_ID: &str = "client.id";
const REQUEST_TIMEOUT: &str = "request.timeout.ms";
const PROTOCOL: &str = "security.protocol";
const ISOLATION_LEVEL: &str = "isolation.level";
const TRANSACTIONAL_ID: &str = "transactional.id";

impl ConnectionConfig {
    /// Applies Kafka's client properties, which is how TLS and SASL are turned on. Certificates
    /// and keys are read at once.
    ///
    /// It takes `bootstrap.servers`, `client.id` and `request.timeout.ms`. The security settings
    /// are replaced as a whole by `security.protocol`, `ssl.*` and `sasl.*`, so give them in one
    /// call. One of those that is not supported, is misspelt or comes without `security.protocol`
    /// is an error. Those that the given protocol has no use for are passed over, like any others.
    ///
    /// Placeholders such as `${env:PASSWORD}` are resolved by the `config.providers` of the same
    /// call. One that cannot be resolved is an error.
    ///
    /// ```no_run
    /// # use hayase::client::ConnectionConfig;
    /// let config = ConnectionConfig::new("broker.example:9093").with_properties([
    ///     ("security.protocol", "SASL_SSL"),
    ///     ("sasl.mechanism", "SCRAM-SHA-512"),
    ///     ("sasl.username", "alice"),
    ///     ("sasl.password", "her password"),
    /// ])?;
    /// # Ok::<(), hayase::client::Error>(())
    /// ```
    pub fn with_properties(
        mut self,
        properties: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self, Error> {
        let mut properties: BTreeMap<String, String> = (properties.into_iter())
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        let pairs = properties.iter().map(|(key, value)| (&**key, &**value));
        let mut providers = Providers::new(pairs).map_err(Error::config)?;
        for (key, value) in &mut properties {
            let name = if is_a_name(key) { key } else { "a property" };
            let resolved = providers.resolve(key, value);
            *value = resolved.map_err(|problem| Error::config(format!("{name}: {problem}")))?;
        }
        refuse_misspelt(&properties)?;
        let value = |key: &str| properties.get(key).map(|value| value.trim());
        if let Some(servers) = value(BOOTSTRAP_SERVERS) {
            servers.clone_into(&mut self.bootstrap_servers);
        }
        if let Some(id) = value(CLIENT_ID) {
            id.clone_into(&mut self.client_id);
        }
        if let Some(text) = value(REQUEST_TIMEOUT) {
            let milliseconds = text.parse().map_err(|_| {
                Error::config(format!(
                    "{REQUEST_TIMEOUT} must be a number of milliseconds"
                ))
            })?;
            self.request_timeout = Duration::from_millis(milliseconds);
        }
        if (properties.keys()).any(|key| ClientSecurity::is_property(key)) {
            let redacted = |error| Error::config(providers.resolved.redact(&format!("{error}")));
            self.security = self.security.replaced_by(&properties).map_err(redacted)?;
        }
        let values = |name| {
            let given = properties.iter().filter(move |(key, _)| ends_as(key, name));
            given.map(|(_, value)| value.trim())
        };
        let is_strict = |level: &str| !level.eq_ignore_ascii_case("read_uncommitted");
        if let Some(needs) = values(ISOLATION_LEVEL).map(is_strict).max() {
            self.needs_read_committed = needs;
        }
        if let Some(id) = values(TRANSACTIONAL_ID).max() {
            self.transactional_id = (!id.is_empty()).then(|| id.to_owned());
        }
        Ok(self)
    }

    /// [`with_properties`](Self::with_properties), from the Java properties file that Kafka's
    /// tools take as `--command-config`.
    pub fn with_properties_file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(self.read_file(path.as_ref(), path.as_ref().display())?.0)
    }

    /// Also returns the properties that were ignored. Errors call the file `name`.
    pub(crate) fn read_file(
        self,
        path: &Path,
        name: impl std::fmt::Display,
    ) -> Result<(Self, Vec<String>), Error> {
        let read = || {
            let bytes = std::fs::read(path).map_err(Error::config)?;
            let properties = read_properties(&bytes).map_err(Error::config)?;
            let pairs = properties.iter().map(|each| (&each.key, &each.value));
            let config = self.with_properties(pairs)?;
            let unused = (properties.iter())
                .filter(|property| !config.uses(&property.key))
                // A key that does not look like a property name may be part of a secret.
                .map(|property| match is_a_name(&property.key) {
                    true => property.key.clone(),
                    false => format!("line {}", property.line),
                })
                .collect();
            Ok((config, unused))
        };
        read().map_err(|error: Error| error.about(name))
    }

    fn uses(&self, key: &str) -> bool {
        [BOOTSTRAP_SERVERS, CLIENT_ID, REQUEST_TIMEOUT].contains(&key)
            || Providers::is_setting(key)
            || self.security.uses(key)
            // A consumer or a producer that would not honour these refuses to start.
            || self.needs_read_committed && ends_as(key, ISOLATION_LEVEL)
            || self.transactional_id.is_some() && ends_as(key, TRANSACTIONAL_ID)
    }
}

/// Rejects a misspelt security or transaction property. Ignoring it like an unrelated property
/// would silently drop the protection.
fn refuse_misspelt(properties: &BTreeMap<String, String>) -> Result<(), Error> {
    let known = || ClientSecurity::keys().chain([ISOLATION_LEVEL, TRANSACTIONAL_ID]);
    let own = properties.get(PROTOCOL);
    let own = own.map_or(Some(Protocol::Plaintext), |it| Protocol::parse(it.trim()));
    let is_stronger = |value: &str| match (Protocol::parse(value), own) {
        (Some(it), Some(own)) => it.has_tls() && !own.has_tls() || it.has_sasl() && !own.has_sasl(),
        (_, own) => own == Some(Protocol::Plaintext),
    };
    for (key, value) in properties {
        let (bare, value) = (unprefixed(key), value.trim());
        let is_lost = |name: &&str| match *name {
            _ if value.is_empty() => false,
            PROTOCOL => ends_as(key, PROTOCOL) && is_stronger(value),
            _ => bare == *name && !properties.contains_key(*name),
        };
        let meant = nearest(key, known()).or_else(|| ClientSecurity::keys().find(is_lost));
        if let Some(meant) = meant.filter(|it| it != key && !ClientSecurity::is_property(key)) {
            let problem = format!("{key}: no such property; did you mean {meant}?");
            return Err(Error::config(problem));
        }
    }
    Ok(())
}

/// Whether `key` is `name` after any prefix, as Connect's `consumer.isolation.level` and a variable's
/// `KAFKA_ISOLATION_LEVEL` are.
fn ends_as(key: &str, name: &str) -> bool {
    let key = unprefixed(key);
    let prefix = key.strip_suffix(name);
    prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

pub(crate) fn is_a_name(key: &str) -> bool {
    let is_word = |word: &str| word.bytes().all(|byte| byte.is_ascii_lowercase());
    ["acks", "retries"].contains(&key) || (key.contains('.') && key.split('.').all(is_word))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED_ON_WINDOWS: &str = "\u{feff}# C:\\users\\alice\r
bootstrap.servers = one:9093, two:9093 \r
security.protocol=SASL_PLAINTEXT\r
sasl.mechanism: SCRAM-SHA-512\r
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r
    username=\"alice\" \\\r
    password=\"hunter 2;\";\r
request.timeout.ms=1500\r
acks=all\r
key.serializer=org.apache.kafka.common.serialization.StringSerializer\r
Hunter2\r
";

    fn read(text: &str) -> Result<(ConnectionConfig, Vec<String>), Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        ConnectionConfig::new("default:1").read_file(file.path(), file.path().display())
    }

    #[test]
    fn a_file_as_people_keep_them() {
        let (config, unused) = read(SAVED_ON_WINDOWS).unwrap();
        assert_eq!(config.bootstrap_servers, "one:9093, two:9093");
        assert_eq!(config.request_timeout, Duration::from_millis(1500));
        assert_eq!(unused, ["acks", "key.serializer", "line 11"]);
        assert!(!format!("{config:?}").contains("hunter"));
        let login = config.security.login.unwrap();
        assert_eq!(login.mechanism.name(), "SCRAM-SHA-512");
        assert_eq!(login.user, "alice");
        assert_eq!(login.password.expose(), "hunter 2;");
    }

    #[test]
    fn a_mistake_is_named_and_the_password_is_not() {
        for (right, wrong, named) in [
            ("\"alice\" \\", "\"alice\"", "sasl.jaas.config"),
            ("SASL_PLAINTEXT", "SASL", "security.protocol"),
            ("SCRAM-SHA-512", "GSSAPI", "sasl.mechanism"),
            ("=1500", "=soon", "request.timeout.ms"),
        ] {
            let error = read(&SAVED_ON_WINDOWS.replace(right, wrong)).unwrap_err();
            let message = error.to_string();
            assert!(message.contains(named), "{message}");
            assert!(!message.contains("hunter"), "{message}");
        }
    }

    #[test]
    fn later_properties_about_other_things_leave_security_on() {
        let (config, _) = read(SAVED_ON_WINDOWS).unwrap();
        let config = config.with_properties([("client.id", "mine")]).unwrap();
        assert_eq!(config.client_id, "mine");
        assert!(config.security.login.is_some());
    }

    #[test]
    fn only_a_later_protocol_turns_security_off() {
        let (config, _) = read(SAVED_ON_WINDOWS).unwrap();
        for value in ["", "https"] {
            let later = [("ssl.endpoint.identification.algorithm", value)];
            let error = config.clone().with_properties(later).unwrap_err();
            assert!(error.to_string().contains("as a whole"), "{error}");
        }
        let config = config.with_properties([("security.protocol", "PLAINTEXT")]);
        assert!(config.unwrap().security.login.is_none());
    }

    #[test]
    fn a_choice_that_the_protocol_has_no_use_for_is_named() {
        let text = "security.protocol=PLAINTEXT\nssl.protocol=TLSv1.2\nsasl.mechanism=PLAIN";
        assert_eq!(read(text).unwrap().1, ["ssl.protocol", "sasl.mechanism"]);
    }
}
