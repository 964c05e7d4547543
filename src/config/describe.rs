//! Settings as DescribeConfigs reports them.

use super::layers::{ConfigSource, ConfigSynonym, Layers, safe_fallback};
use super::resolved::ResolvedPlaceholders;
use super::setting::{Setting, SettingKey, ValueType};
use super::table::{self, FIXED, TOPIC};

/// One setting as DescribeConfigs reports it.
#[derive(Clone, Debug)]
pub struct ConfigDescription {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: ConfigSource,
    pub read_only: bool,
    pub kind: ValueType,
    pub doc: &'static str,
    /// The value from each source that sets one, highest precedence first.
    pub synonyms: Vec<ConfigSynonym>,
}

impl ConfigDescription {
    fn new(
        name: &'static str,
        kind: ValueType,
        doc: &'static str,
        value: Option<String>,
        synonyms: Vec<ConfigSynonym>,
    ) -> Self {
        let source = synonyms
            .first()
            .map_or(ConfigSource::Default, |given| given.source);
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

    /// Marks the setting as sensitive, and drops its values.
    fn conceal(&mut self) {
        (self.kind, self.value) = (ValueType::Password, None);
        (self.synonyms.iter_mut()).for_each(|given| given.value.clear());
    }
}

impl Layers<'_> {
    /// Every setting of a topic, sorted by name.
    pub fn describe_topic(&self) -> Vec<ConfigDescription> {
        let acted_on = TOPIC.iter().filter_map(|setting| {
            let name = setting.topic_key?;
            // Kafka lists only the first of the broker's keys, even when another gave the value.
            let keys = [&setting.key];
            let synonyms = self.on_topic(name, setting.key.kind, safe_fallback(setting));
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

    /// Every key of a broker, sorted by name. Each shows only the values set under that exact key,
    /// not under its synonyms.
    pub fn describe_broker(&self) -> Vec<ConfigDescription> {
        let describe = |setting: &Setting, key: &SettingKey| {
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

impl ResolvedPlaceholders {
    /// Marks free text from a provider as sensitive, except for the rack, which every client is
    /// told anyway.
    pub fn conceal(&self, mut descriptions: Vec<ConfigDescription>) -> Vec<ConfigDescription> {
        for description in &mut descriptions {
            let is_free_text = matches!(description.kind, ValueType::Text | ValueType::List);
            if is_free_text && self.has(description.name) && description.name != "broker.rack" {
                description.conceal();
            }
        }
        descriptions
    }
}

fn by_name(descriptions: impl Iterator<Item = ConfigDescription>) -> Vec<ConfigDescription> {
    let mut descriptions: Vec<_> = descriptions.collect();
    descriptions.sort_unstable_by_key(|description| description.name);
    descriptions
}
