//! The environment variables that configure Kafka's container images.

use super::entries::{ConfigEntry, ConfigError, Precedence, Warning};
use super::list::items;
use super::providers::Providers;
use super::security_keys::{self, MAP};
use super::{listeners, unknown};

/// Where `apache/kafka` looks for the files that its variables name.
const SECRETS_DIR: &str = "/etc/kafka/secrets";
/// The keys of variables that name a file there, and the settings that get its path.
const SECRET_PATHS: [(&str, &str); 2] = [
    ("ssl.keystore.filename", "ssl.keystore.location"),
    ("ssl.truststore.filename", "ssl.truststore.location"),
];
/// The same, for the settings that get the file's contents.
const SECRET_CONTENTS: [(&str, &str); 3] = [
    ("ssl.key.credentials", "ssl.key.password"),
    ("ssl.keystore.credentials", "ssl.keystore.password"),
    ("ssl.truststore.credentials", "ssl.truststore.password"),
];

const SET_WHEN_EMPTY: &str = "ssl.endpoint.identification.algorithm";

/// The prefixes of keys that clients have too. A developer's shell may set those for a client.
const CLIENT_PREFIXES: &[&str] = &["ssl.", "sasl.", "security."];
/// The prefixes among those that only brokers have.
const BROKER_ONLY_PREFIXES: &[&str] = &[
    "ssl.client.auth",
    "ssl.keystore.filename",
    "ssl.truststore.filename",
    "ssl.principal.",
    "sasl.enabled.",
    "sasl.mechanism.",
    "sasl.server.",
    "security.inter.broker.",
];

/// In a name, `___` stands for `-`, `__` for `_`, and `_` for a dot.
fn key_of(variable: &str) -> Option<String> {
    let name = match variable {
        "CLUSTER_ID" => variable,
        _ => (variable.strip_prefix("KAFKA_CFG_")).or(variable.strip_prefix("KAFKA_"))?,
    };
    let dotted = name.to_ascii_lowercase().replace('_', ".");
    Some(dotted.replace("...", "-").replace("..", "_"))
}

fn replacement(table: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    Some(table.iter().find(|(name, _)| *name == key)?.1)
}

/// False for JVM options such as `KAFKA_OPTS`, and for what Kubernetes injects for a service.
pub(super) fn is_kafka_setting(variable: &str) -> bool {
    key_of(variable).is_some_and(|key| {
        // Kafka once had the key `port`.
        unknown::known_name(&security_keys::canonical(&key)).is_some() && key != "port"
            || Providers::is_setting(&key)
            || (SECRET_PATHS.iter().chain(&SECRET_CONTENTS)).any(|(name, _)| *name == key)
    })
}

/// The entries that the variables in `env` give. `others` are those from all other sources.
pub(super) fn read(
    env: &[(String, String)],
    others: &[ConfigEntry],
    warnings: &mut Vec<Warning>,
) -> Result<Vec<ConfigEntry>, ConfigError> {
    let mut entries = Vec::from_iter(env.iter().filter_map(|(variable, value)| {
        Some(ConfigEntry {
            key: key_of(variable)?,
            value: value.clone(),
            precedence: Precedence::KafkaVariable,
            location: variable.clone(),
        })
    }));
    // Compose turns a variable that is not set into an empty one.
    entries.retain(|it| !it.value.trim().is_empty() || it.key == SET_WHEN_EMPTY);
    entries.extend(implied_listeners(&entries, others));
    let is_secured = has_secure_listener(&Vec::from_iter(others.iter().chain(&entries)));
    entries.retain(|entry| {
        let is_setting = is_kafka_setting(&entry.location);
        if !is_setting
            && !entry.is_named_in(others)
            && let Some(meant) = unknown::nearest_broker_key(&entry.key).filter(|it| *it != "port")
        {
            warnings.push(entry.warning(format_args!("no such setting; did you mean {meant}?")));
        }
        is_setting && !is_for_clients(entry, is_secured)
    });
    entries.iter_mut().try_for_each(resolve_secret)?;
    Ok(entries)
}

fn is_for_clients(entry: &ConfigEntry, broker_is_secured: bool) -> bool {
    let starts_as = |starts: &[&str]| starts.iter().any(|start| entry.key.starts_with(start));
    // A broker's word for it is `uncompressed`.
    (entry.key == "compression.type" && entry.value == "none")
        || !broker_is_secured && starts_as(CLIENT_PREFIXES) && !starts_as(BROKER_ONLY_PREFIXES)
}

/// Whether any source gives a listener with TLS or SASL, or may do so through a placeholder.
fn has_secure_listener(entries: &[&ConfigEntry]) -> bool {
    let pairs = |key: &'static str| {
        let values = entries.iter().filter(move |it| it.key == key);
        let items = values.flat_map(|entry| items(&entry.value));
        items.map(|item| item.split_once(':').unwrap_or((item, "")))
    };
    let is_plain = |protocol: &str| protocol.trim().eq_ignore_ascii_case("PLAINTEXT");
    pairs("listeners").any(|(name, _)| {
        let mapped = pairs(MAP).filter(|(other, _)| other.eq_ignore_ascii_case(name));
        let mut mapped = mapped.peekable();
        match mapped.peek() {
            Some(_) => !mapped.all(|(_, protocol)| is_plain(protocol)),
            None => !is_plain(name) && !name.eq_ignore_ascii_case("CONTROLLER"),
        }
    })
}

fn resolve_secret(entry: &mut ConfigEntry) -> Result<(), ConfigError> {
    let path = format!("{SECRETS_DIR}/{}", entry.value);
    if let Some(key) = replacement(&SECRET_PATHS, &entry.key) {
        (entry.key, entry.value) = (key.to_owned(), path);
    } else if let Some(key) = replacement(&SECRET_CONTENTS, &entry.key) {
        // The message leaves out the file's name, in case the password was given in its place.
        let secret = std::fs::read_to_string(&path);
        let secret = secret.map_err(|error| {
            entry.error(format_args!(
                "cannot read that file in {SECRETS_DIR}: {error}"
            ))
        })?;
        (entry.key, entry.value) = (
            key.to_owned(),
            secret.trim_end_matches(['\r', '\n']).to_owned(),
        );
    }
    Ok(())
}

/// A node that is given only advertised listeners listens on their ports, on every interface.
fn implied_listeners(entries: &[ConfigEntry], others: &[ConfigEntry]) -> Option<ConfigEntry> {
    let find = |key| entries.iter().find(|it| it.key == key);
    let advertised = find("advertised.listeners")?;
    let has_listeners = entries.iter().chain(others).any(|it| it.key == "listeners");
    find("process.roles").filter(|_| !has_listeners)?;
    let endpoints = listeners::parse(&advertised.value).ok()?;
    let wildcards = endpoints
        .iter()
        .map(|it| format!("{}://:{}", it.name, it.port));
    Some(ConfigEntry {
        key: "listeners".to_owned(),
        value: Vec::from_iter(wildcards).join(","),
        ..advertised.clone()
    })
}

#[cfg(test)]
mod tests {
    use crate::config::entries::Findings;
    use crate::config::{BrokerConfig, Sources, load};

    fn load_from(variables: &str) -> Result<BrokerConfig, Findings> {
        let pairs = variables
            .lines()
            .filter_map(|line| line.trim().split_once('='));
        let env = pairs.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let sources = Sources {
            env: env.collect(),
            ..Sources::default()
        };
        Ok(load(sources)?.0)
    }

    const PLAIN_BROKER: &str = "
        KAFKA_NODE_ID=4
        KAFKA_PROCESS_ROLES=broker
        KAFKA_CONTROLLER_QUORUM_VOTERS=1@one:29093
        KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER
        KAFKA_ADVERTISED_LISTENERS=INSIDE://four:19092,ON_HOST://[::1]:9092
        KAFKA_INTER_BROKER_LISTENER_NAME=INSIDE
        KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR=1
        KAFKA_TRANSACTION_STATE_LOG_MIN_ISR=1
        KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR=1
        KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:PLAINTEXT,INSIDE:PLAINTEXT,ON_HOST:";

    #[test]
    fn advertised_listeners_imply_listeners() {
        let config = load_from(&format!("{PLAIN_BROKER}PLAINTEXT")).unwrap();
        let listeners = Vec::from_iter(config.listeners.iter().map(ToString::to_string));
        assert_eq!(listeners, ["INSIDE://:19092", "ON_HOST://:9092"]);
    }

    #[test]
    fn a_plain_broker_leaves_out_what_is_empty_or_meant_for_a_client() {
        let config = load_from(&format!(
            "{PLAIN_BROKER}PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL
            KAFKA_SASL_JAAS_CONFIG=a client's
            KAFKA_COMPRESSION_TYPE=none
            KAFKA_NUM_PARTITIONS="
        ));
        assert!(!config.unwrap().start_up.contains_key("sasl.jaas.config"));
    }

    #[test]
    fn a_secured_broker_takes_the_keys_that_clients_have_too() {
        let login = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
        let config = load_from(&format!(
            "{PLAIN_BROKER}SASL_SSL
            HAYASE_SUPER_USERS=User:ANONYMOUS
            KAFKA_SSL_KEYSTORE_FILENAME=four.pem
            KAFKA_LISTENER_NAME_ON__HOST_SCRAM___SHA___512_SASL_JAAS_CONFIG={login}"
        ));
        let given = config.unwrap().start_up;
        assert_eq!(
            given["ssl.keystore.location"],
            "/etc/kafka/secrets/four.pem"
        );
        assert_eq!(
            given["listener.name.on.host.scram.sha.512.sasl.jaas.config"],
            login
        );
    }
}
