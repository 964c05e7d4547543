//! The precedence between the sources of a setting: topic, broker, cluster, start-up and default.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::setting::{NEVER, Setting, SettingKey, ValueType};

/// The values that one source sets, by key.
pub type Overrides = BTreeMap<String, String>;

/// Where a value comes from. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    Topic = 1,
    Broker = 2,
    Cluster = 3,
    StartUp = 4,
    Default = 5,
    Logger = 6,
    Group = 8,
}

/// The sources of settings, highest precedence first.
#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub topic: &'a Overrides,
    /// This broker's dynamic configs.
    pub broker: &'a Overrides,
    /// The dynamic defaults for all brokers.
    pub cluster: &'a Overrides,
    pub start_up: &'a Overrides,
}

/// The value that one source sets for one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigSynonym {
    pub name: Cow<'static, str>,
    pub value: Cow<'static, str>,
    pub source: ConfigSource,
}

impl Layers<'_> {
    /// Nothing but the defaults.
    pub const NONE: Layers<'static> = {
        const EMPTY: &Overrides = &Overrides::new();
        Layers {
            topic: EMPTY,
            broker: EMPTY,
            cluster: EMPTY,
            start_up: EMPTY,
        }
    };

    /// The values of `keys` in every source but the topic, highest precedence first.
    pub(super) fn given<'k>(
        &self,
        setting: &Setting,
        keys: &'k [&'k SettingKey],
    ) -> impl Iterator<Item = (&'k SettingKey, ConfigSynonym)> {
        let sources = [
            (ConfigSource::Broker, Some(self.broker)),
            (ConfigSource::Cluster, Some(self.cluster)),
            (ConfigSource::StartUp, Some(self.start_up)),
            (ConfigSource::Default, None),
        ];

        sources.into_iter().flat_map(move |(source, overrides)| {
            keys.iter().filter_map(move |&key| {
                let value = match overrides {
                    Some(overrides) => read(key.kind, overrides.get(key.name)?, setting)?,
                    None => key.default?.into(),
                };
                Some((
                    key,
                    ConfigSynonym {
                        name: key.name.into(),
                        value,
                        source,
                    },
                ))
            })
        })
    }

    pub(super) fn on_topic(&self, setting: &Setting) -> Option<ConfigSynonym> {
        let name = setting.topic_key?;
        let value = read(setting.key.kind, self.topic.get(name)?, setting)?;
        Some(ConfigSynonym {
            name: name.into(),
            value,
            source: ConfigSource::Topic,
        })
    }

    /// The value in effect, in the setting's own unit; empty if there is none.
    pub(super) fn value(&self, setting: &Setting) -> String {
        if let Some(given) = self.on_topic(setting) {
            return given.value.into();
        }
        let keys: Vec<_> = setting.keys().collect();
        let strongest = self.given(setting, &keys).next();
        let default = || setting.key.default.unwrap_or_default().to_owned();
        strongest.map_or_else(default, |(key, given)| key.scaled(&given.value))
    }
}

/// A stored value that this release does not allow is replaced by `safe_fallback`, or ignored if there
/// is none.
fn read(kind: ValueType, stored: &str, setting: &Setting) -> Option<Cow<'static, str>> {
    let checked = kind.check(stored).ok().map(Cow::Owned);
    checked.or_else(|| safe_fallback(setting).map(Cow::Borrowed))
}

/// The value of this setting that loses no record. Falling back to an inherited value could delete
/// what the unreadable value was meant to keep.
fn safe_fallback(setting: &Setting) -> Option<&'static str> {
    match setting.topic_key.unwrap_or(setting.key.name) {
        "cleanup.policy" => Some(""),
        "retention.ms" | "retention.bytes" => Some("-1"),
        "local.retention.ms" | "local.retention.bytes" => Some("-2"),
        "delete.retention.ms" | "min.compaction.lag.ms" => Some(NEVER),
        "min.insync.replicas" | "producer.id.expiration.ms" => Some("2147483647"),
        "flush.messages" => Some("1"),
        "flush.ms" => Some("0"),
        _ => None,
    }
}
