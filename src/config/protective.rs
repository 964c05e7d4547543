//! Which settings protect access or data. Start-up fails if such a setting would be ignored,
//! because it is misspelt or given for one listener.

use super::entries::{ConfigEntry, ConfigError, Precedence};
use super::security_keys::{self, PREFIX};
use super::table::BrokerConfig;
use super::{rows, unknown};

/// The prefixes of the protective keys, Kafka's and our own.
const PROTECTIVE: &[&str] = &[
    // Who gets in.
    "ssl.",
    "sasl.",
    "security.",
    "listeners",
    "listener.security.",
    "inter.broker.listener.",
    "controller.listener.",
    "principal.builder.",
    "connections.max.reauth.",
    "delegation.token.secret.",
    "delegation.token.master.",
    "java.security.auth.",
    "config.providers",
    "bootstrap.user",
    // What they may do.
    "authorizer.",
    "super.users",
    "allow.everyone.",
    "create.topic.policy.",
    "alter.config.policy.",
    "client.quota.callback.",
    "auto.create.topics.",
    "delete.topic.",
    "max.connection",
    "max.decompressed.",
    // Where records are kept, in how many copies, and for how long.
    "log.dirs",
    "controller.quorum.voters",
    "default.replication.factor",
    "min.insync.",
    "offsets.topic.replication.",
    "transaction.state.log.replication.",
    "transaction.state.log.min.isr",
    "remote.log.storage.system.",
    "log.flush.interval.",
    "log.cleanup.",
    "log.cleaner.enable",
    "log.cleaner.delete.retention.",
    "log.cleaner.min.compaction.",
    "log.cleaner.max.compaction.",
    "log.message.timestamp.",
    "log.retention.bytes",
    "log.retention.hours",
    "log.retention.minutes",
    "log.retention.ms",
    "offsets.retention.minutes",
    "producer.id.expiration.ms",
    "transactional.id.expiration.",
];

/// Prefixes that mark an unknown key as meant to keep records, such as `log.retention.weeks`.
const PROTECTIVE_SUBJECTS: &[&str] = &[
    "log.retention",
    "offsets.retention",
    "retention",
    "log.cleanup",
    "cleanup",
    "log.flush",
    "flush",
    "replication.factor",
    "min.isr",
];

/// The prefixes of the keys whose protective value is `false`.
const PROTECTIVE_IF_FALSE: &[&str] = &[
    "allow.everyone.",
    "auto.create.topics.",
    "delete.topic.",
    "log.cleaner.enable",
];

/// Words that mark the key of a plug-in, or of another distribution, as security-related.
const PROTECTIVE_WORDS: &[&str] = &[
    "acl",
    "acls",
    "auth",
    "authentication",
    "authorization",
    "authorizer",
    "encryption",
];

/// Whether this key of Kafka's or of ours protects access or data.
pub(super) fn protects(key: &str) -> bool {
    key == "log.dir" || PROTECTIVE.iter().any(|start| key.starts_with(start))
}

impl BrokerConfig {
    /// Whether ignoring this dynamic config would change a protection, because the static settings do
    /// not say the same.
    pub fn needs_in_file(&self, key: &str, value: &str) -> bool {
        let key = security_keys::canonical(key);
        let name = unknown::known_name(&key);
        let checked = rows::lookup(&key).and_then(|(_, row)| row.kind.check(value).ok());
        let is_same = |own: &String| own == value.trim() || Some(own) == checked.as_ref();
        name.map_or(key.starts_with(PREFIX), protects)
            && !self.start_up.get(&key).is_some_and(is_same)
    }
}

/// Refuses an entry that has no row, if ignoring it would leave something unprotected.
pub(super) fn check_unread(entry: &ConfigEntry) -> Result<(), ConfigError> {
    let key = security_keys::canonical(&entry.key);
    match unknown::known_name(&key) {
        Some(name) if !protects(name) || entry.value.trim().is_empty() => Ok(()),
        Some(name) => Err(entry.error(format_args!(
            "Hayase cannot apply this to one listener; set {name} for all"
        ))),
        None if key.starts_with(PREFIX) || looks_protective(entry) => {
            Err(entry.error("no such setting, and it seems meant to protect something"))
        }
        None => Ok(()),
    }
}

/// For a key that is neither Kafka's nor ours.
fn looks_protective(entry: &ConfigEntry) -> bool {
    let key = unknown::unprefixed(&entry.key);
    let has = |wanted: &[&str]| key.split('.').any(|word| wanted.contains(&word));
    let starts_as = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
    let is_off = match &*entry.value.trim().to_lowercase() {
        "false" => !starts_as(PROTECTIVE_IF_FALSE),
        value => ["", "none", "plaintext"].contains(&value),
    };
    // Kubernetes sets HAYASE_SSL_PORT and its like for a service that is named hayase-ssl.
    if is_off || (entry.precedence == Precedence::Environment && has(&["port", "service"])) {
        return false;
    }
    let is_for_listener = key.starts_with("listener") && has(&["ssl", "sasl"]);
    let keeps_records = starts_as(PROTECTIVE_SUBJECTS) && !has(&["check", "checkpoint"]);
    protects(&key)
        || is_for_listener
        || keeps_records
        || (entry.precedence == Precedence::File && has(PROTECTIVE_WORDS))
}
