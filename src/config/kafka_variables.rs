//! The `KAFKA_*` variables by which Kafka's container images take settings. Hayase does not apply
//! them, so one that asks for a protection that is not in effect stops the start.

use super::layers::Layers;
use super::load::{ConfigError, Entry, Warning};
use super::security::keys;
use super::setting::Key;
use super::table::{self, BrokerConfig};
use super::{protective, unknown};

const KAFKA_ENV_PREFIX: &str = "KAFKA_";

/// How the keys start that clients have too. A developer's shell may hold those for a client.
const OF_CLIENTS: &[&str] = &["ssl.", "sasl.", "security.", "config.providers"];
/// The exceptions among them.
const ONLY_OF_BROKERS: &[&str] = &[
    "ssl.client.auth",
    "ssl.principal.",
    "sasl.enabled.",
    "sasl.mechanism.",
    "sasl.server.",
    "security.inter.broker.",
];

/// The broker's key that a variable spells. JVM options such as `KAFKA_OPTS`, and what Kubernetes
/// sets for a service, such as `KAFKA_PORT`, spell none.
pub fn key_of_kafka_variable(variable: &str) -> Option<String> {
    variable.strip_prefix(KAFKA_ENV_PREFIX)?;
    let key = unknown::unprefixed(variable);
    let starts_as = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
    let may_be_a_clients = starts_as(OF_CLIENTS) && !starts_as(ONLY_OF_BROKERS);
    // Kafka once had this key.
    let is_injected = key == "port";
    (unknown::known_name(&key).is_some() && !may_be_a_clients && !is_injected).then_some(key)
}

pub(super) fn check(
    config: &BrokerConfig,
    variables: &[Entry],
    warnings: &mut Vec<Warning>,
) -> Result<(), ConfigError> {
    let mut ignored = Vec::new();
    for entry in variables.iter().filter(|it| !it.value.trim().is_empty()) {
        match keys::row_of(&entry.key) {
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
        ignored.push(entry.place.as_str());
    }
    if !ignored.is_empty() {
        warnings.push(Warning(format!(
            "Hayase reads HAYASE_* variables, and does not act on these: {}",
            ignored.join(", ")
        )));
    }
    Ok(())
}

fn is_in_effect(config: &BrokerConfig, entry: &Entry, row: &Key) -> bool {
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
