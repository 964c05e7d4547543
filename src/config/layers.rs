//! Which of the places that can give a setting wins, and the account of it that DescribeConfigs gives.

use std::collections::BTreeMap;

use super::setting::{Key, Setting, ValueType};
use super::table::{self, FIXED, TOPIC};

/// Values by key, as one place gives them.
pub type Overrides = BTreeMap<String, String>;

/// Where a value comes from. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Broker = 2,
    Cluster = 3,
    StartUp = 4,
    Default = 5,
}

/// The places that give settings, strongest first.
#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub topic: &'a Overrides,
    /// Set at run time for this broker.
    pub broker: &'a Overrides,
    /// Set at run time for all brokers.
    pub cluster: &'a Overrides,
    pub start_up: &'a Overrides,
}

/// A value that one place gives to one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Given {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

/// One setting as DescribeConfigs reports it.
#[derive(Clone, Debug)]
pub struct ConfigDescription {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
    pub read_only: bool,
    pub kind: ValueType,
    pub doc: &'static str,
    /// Every value that bears on it, strongest first.
    pub synonyms: Vec<Given>,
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

    /// The values given to `keys` outside the topic, strongest first.
    fn given<'k>(
        &self,
        setting: &Setting,
        keys: &'k [&'k Key],
    ) -> impl Iterator<Item = (&'k Key, Given)> {
        let places = [
            (Source::Broker, Some(self.broker)),
            (Source::Cluster, Some(self.cluster)),
            (Source::StartUp, Some(self.start_up)),
            (Source::Default, None),
        ];
        let stand_in = stand_in(setting);
        places.into_iter().flat_map(move |(source, place)| {
            keys.iter().filter_map(move |&key| {
                let value = match place {
                    Some(place) => read(key.kind, place.get(key.name)?, stand_in)?,
                    None => key.default?.to_owned(),
                };
                Some((
                    key,
                    Given {
                        name: key.name,
                        value,
                        source,
                    },
                ))
            })
        })
    }

    fn on_topic(
        &self,
        name: &'static str,
        kind: ValueType,
        stand_in: Option<&str>,
    ) -> Option<Given> {
        let value = read(kind, self.topic.get(name)?, stand_in)?;
        Some(Given {
            name,
            value,
            source: Source::Topic,
        })
    }

    /// The value in effect, in the setting's own unit; empty if there is none.
    pub(super) fn value(&self, setting: &Setting) -> String {
        let on_topic = setting
            .topic_key
            .and_then(|name| self.on_topic(name, setting.key.kind, stand_in(setting)));
        if let Some(given) = on_topic {
            return given.value;
        }
        let keys: Vec<_> = setting.keys().collect();
        let strongest = self.given(setting, &keys).next();
        strongest.map_or_else(String::new, |(key, given)| key.scaled(&given.value))
    }

    /// Every setting of a topic, by name.
    pub fn describe_topic(&self) -> Vec<ConfigDescription> {
        let acted_on = TOPIC.iter().filter_map(|setting| {
            let name = setting.topic_key?;
            // Kafka lists only the first of the broker's keys, even when another gave the value.
            let keys = [&setting.key];
            let synonyms = self.on_topic(name, setting.key.kind, stand_in(setting));
            let synonyms = synonyms
                .into_iter()
                .chain(self.given(setting, &keys).map(|(_, given)| given));
            let value = Some(self.value(setting));
            Some(ConfigDescription::new(
                name,
                setting.key.kind,
                setting.doc,
                value,
                synonyms.collect(),
            ))
        });
        let fixed = FIXED.iter().map(|fixed| {
            let synonyms = self
                .on_topic(fixed.topic_key, fixed.kind, None)
                .into_iter()
                .collect();
            let value = Some(fixed.value.to_owned());
            ConfigDescription::new(fixed.topic_key, fixed.kind, fixed.reason, value, synonyms)
        });
        by_name(acted_on.chain(fixed))
    }

    /// Every key of a broker, by name. Each shows what was given under that very name.
    pub fn describe_broker(&self) -> Vec<ConfigDescription> {
        let describe = |setting: &Setting, key: &Key| {
            let synonyms: Vec<_> = self
                .given(setting, &[key])
                .map(|(_, given)| given)
                .collect();
            let value = synonyms.first().map(|given| given.value.clone());
            ConfigDescription {
                read_only: !TOPIC.iter().any(|dynamic| dynamic.key.name == key.name),
                ..ConfigDescription::new(key.name, key.kind, setting.doc, value, synonyms)
            }
        };
        by_name(
            table::all().flat_map(|setting| setting.keys().map(move |key| describe(setting, key))),
        )
    }

    /// The keys that were set at run time for all brokers.
    pub fn describe_cluster(&self) -> Vec<ConfigDescription> {
        let mut all = Layers {
            cluster: self.cluster,
            ..Layers::NONE
        }
        .describe_broker();
        all.retain(|description| self.cluster.contains_key(description.name));
        all
    }
}

impl ConfigDescription {
    fn new(
        name: &'static str,
        kind: ValueType,
        doc: &'static str,
        value: Option<String>,
        synonyms: Vec<Given>,
    ) -> Self {
        let source = synonyms
            .first()
            .map_or(Source::Default, |given| given.source);
        let mut description = Self {
            name,
            value,
            source,
            read_only: false,
            kind,
            doc,
            synonyms,
        };
        if kind == ValueType::Password {
            description.conceal();
        }
        description
    }

    /// Makes it sensitive, and drops its values.
    pub(super) fn conceal(&mut self) {
        (self.kind, self.value) = (ValueType::Password, None);
        (self.synonyms.iter_mut()).for_each(|given| given.value.clear());
    }
}

/// A stored value that this release does not allow gives way to `stand_in`, or is passed over.
fn read(kind: ValueType, stored: &str, stand_in: Option<&str>) -> Option<String> {
    let checked = kind.check(stored).ok();
    checked.or_else(|| stand_in.map(str::to_owned))
}

/// The value that keeps every record, under any of the setting's keys. An inherited one could lose
/// what the unreadable one was meant to keep.
fn stand_in(setting: &Setting) -> Option<&'static str> {
    match setting.topic_key.unwrap_or(setting.key.name) {
        "cleanup.policy" => Some(""),
        "retention.ms" | "retention.bytes" => Some("-1"),
        "delete.retention.ms" | "min.compaction.lag.ms" => Some(table::NEVER),
        "min.insync.replicas" | "producer.id.expiration.ms" => Some("2147483647"),
        "flush.messages" => Some("1"),
        "flush.ms" => Some("0"),
        _ => None,
    }
}

fn by_name(descriptions: impl Iterator<Item = ConfigDescription>) -> Vec<ConfigDescription> {
    let mut descriptions: Vec<_> = descriptions.collect();
    descriptions.sort_unstable_by_key(|description| description.name);
    descriptions
}
