//! Finds a key's row, in whichever table has it.

use std::fmt;

use super::security_keys::{self, scope_of};
use super::setting::{Setting, SettingKey, ValueType};
use super::table::{BROKER, BrokerConfig, CREATION_RATE, MAX_CONNECTIONS, NODE, TOPIC};
use super::{group, no_effect};

/// The prefixes of the keys without effect that Kafka takes for one listener.
const FOR_LISTENERS: [&str; 6] = [
    "ssl.",
    "sasl.",
    "security.",
    "principal.",
    "socket.",
    "num.network.",
];

/// The rows that a broker acts on.
pub(super) fn acted_on() -> impl Iterator<Item = &'static Setting> {
    let tables = [BROKER, group::BOUNDS, NODE, security_keys::ROWS, TOPIC];
    tables.into_iter().flatten()
}

/// Every row that a broker can be started with.
pub(super) fn all() -> impl Iterator<Item = &'static Setting> {
    acted_on().chain(&no_effect::ROWS.broker)
}

/// Every row that a topic can set.
pub(super) fn of_topics() -> impl Iterator<Item = (&'static str, &'static Setting)> + Clone {
    let all = TOPIC.iter().chain(&no_effect::ROWS.broker);
    all.filter_map(|setting| Some((setting.topic_key?, setting)))
}

pub(super) fn key_names() -> impl Iterator<Item = &'static str> {
    all().flat_map(Setting::keys).map(|key| key.name)
}

/// The row that has a broker key of this name, and that key.
pub(super) fn find(name: &str) -> Option<(&'static Setting, &'static SettingKey)> {
    all().find_map(|setting| Some((setting, setting.keys().find(|key| key.name == name)?)))
}

/// The row that a canonical key for one listener overrides.
pub(super) fn overridden(key: &str) -> Option<&'static Setting> {
    key.strip_prefix(security_keys::PREFIX)?;
    let is_for_listeners = |setting: &&Setting| {
        let name = setting.key.name;
        match setting.has_effect {
            true => {
                security_keys::is_for_listeners(name)
                    || [MAX_CONNECTIONS, CREATION_RATE].contains(&name)
            }
            false => FOR_LISTENERS.iter().any(|start| name.starts_with(start)),
        }
    };
    (all().filter(is_for_listeners)).find(|setting| scope_of(key, setting.key.name).is_some())
}

/// As [`find`], for a canonical key with or without a listener's prefix.
pub(super) fn lookup(key: &str) -> Option<(&'static Setting, &'static SettingKey)> {
    find(key).or_else(|| overridden(key).map(|setting| (setting, &setting.key)))
}

pub(super) fn row_of(key: &str) -> Option<&'static SettingKey> {
    lookup(key).map(|(_, row)| row)
}

/// Whether this key of the row can be set at run time.
pub(super) fn is_dynamic(setting: &Setting, key: &SettingKey) -> bool {
    let is_of_topics = || TOPIC.iter().any(|it| it.key.name == key.name);
    key.name == setting.key.name && (setting.is_dynamic || is_of_topics())
}

pub(super) fn is_secret(key: &str) -> bool {
    row_of(key).is_some_and(|row| row.kind == ValueType::Password)
}

/// Whether a broker's key, in any spelling, holds a password or is unknown.
pub fn may_be_secret(key: &str) -> bool {
    let key = super::security_keys::canonical(key);
    row_of(&key).is_none() || is_secret(&key)
}

impl fmt::Debug for BrokerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self
            .start_up
            .iter()
            .filter(|(key, _)| !is_secret(key) && !self.resolved.has(key));
        f.debug_map().entries(shown).finish()
    }
}
