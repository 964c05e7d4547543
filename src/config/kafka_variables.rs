//! The `KAFKA_*` variables that configure Kafka's container images. Hayase does not apply them, so
//! start-up fails if one of them sets a protective value that is not in effect.

use super::entries::{ConfigEntry, ConfigError, Warning};
use super::layers::Layers;
use super::setting::SettingKey;
use super::table::{self, BrokerConfig};
use super::{protective, unknown};

const KAFKA_ENV_PREFIX: &str = "KAFKA_";

/// The prefixes of keys that clients have too. A developer's shell may set those for a client.
const CLIENT_PREFIXES: &[&str] = &["ssl.", "sasl.", "security.", "config.providers"];
/// The prefixes among those that only brokers have.
const BROKER_ONLY_PREFIXES: &[&str] = &[
    "ssl.client.auth",
    "ssl.principal.",
    "sasl.enabled.",
    "sasl.mechanism.",
    "sasl.server.",
    "security.inter.broker.",
];

/// The broker key that a variable stands for. JVM options such as `KAFKA_OPTS`, and Kubernetes
/// service variables such as `KAFKA_PORT`, stand for none.
pub fn key_of_kafka_variable(variable: &str) -> Option<String> {
    variable.strip_prefix(KAFKA_ENV_PREFIX)?;
    let key = unknown::unprefixed(variable);
    let starts_as = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
    let may_be_a_clients = starts_as(CLIENT_PREFIXES) && !starts_as(BROKER_ONLY_PREFIXES);
    // Kafka once had this key.
    let is_injected = key == "port";
    (unknown::known_name(&key).is_some() && !may_be_a_clients && !is_injected).then_some(key)
}

pub(super) fn check(
    config: &BrokerConfig,
    variables: &[ConfigEntry],
    warnings: &mut Vec<Warning>,
) -> Result<(), ConfigError> {
    let mut ignored = Vec::new();
    for entry in variables.iter().filter(|it| !it.value.trim().is_empty()) {
        match table::row_of(&entry.key) {
            Some(row) if is_in_effect(config, entry, row) => continue,
            Some(row) if protective::protects(row.name) => {
                return Err(entry.error(format_args!(
                    "Hayase does not read {KAFKA_ENV_PREFIX}* variables, and this value is not in \
                     effect; rename the variable to HAYASE_{}, or unset it",
                    entry.key.to_uppercase().replace('.', "_")
                )));
            }
            Some(_) => {}
            None => protective::check_unread(entry)?,
        }
        ignored.push(entry.location.as_str());
    }
    if !ignored.is_empty() {
        warnings.push(Warning(format!(
            "Hayase reads HAYASE_* variables, and does not act on these: {}",
            ignored.join(", ")
        )));
    }
    Ok(())
}

fn is_in_effect(config: &BrokerConfig, entry: &ConfigEntry, row: &SettingKey) -> bool {
    let Ok(wanted) = row.kind.check(&entry.value) else {
        return false;
    };
    let Some((setting, _)) = table::find(&entry.key) else {
        let for_listener = config.start_up.get(&entry.key).map(String::as_str);
        return for_listener.or(row.default) == Some(&wanted);
    };
    let layers = Layers {
        start_up: &config.start_up,
        ..Layers::NONE
    };
    let actual = match (row.name, layers.value(setting)) {
        ("allow.everyone.if.no.acl.found", _) if !config.has_authorizer() => "true".to_owned(),
        (name, unset) if unset.is_empty() && name.ends_with("replication.factor") => {
            config.voter_count().min(3).to_string()
        }
        // Every partition needs at least its leader.
        ("transaction.state.log.min.isr", unset) if unset.is_empty() => "1".to_owned(),
        (_, value) => value,
    };
    actual == row.scaled(&wanted)
}
