//! Settings as DescribeConfigs reports them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::layers::{ConfigSource, ConfigSynonym, Layers, Overrides};
use super::resolved::ResolvedPlaceholders;
use super::setting::{Setting, SettingKey, ValueType};
use super::{group, rows, security_keys};

/// One setting as DescribeConfigs reports it.
#[derive(Clone, Debug)]
pub struct ConfigDescription {
    pub name: Cow<'static, str>,
    pub value: Option<Cow<'static, str>>,
    pub source: ConfigSource,
    pub read_only: bool,
    pub kind: ValueType,
    pub doc: &'static str,
    /// The value from each source that sets one, highest precedence first.
    pub synonyms: Vec<ConfigSynonym>,
}

impl ConfigDescription {
    /// `None` for an internal setting that nobody has set.
    fn new(
        name: impl Into<Cow<'static, str>>,
        setting: &Setting,
        value: Option<Cow<'static, str>>,
        synonyms: Vec<ConfigSynonym>,
    ) -> Option<Self> {
        let source = synonyms
            .first()
            .map_or(ConfigSource::Default, |given| given.source);
        let mut description = Self {
            name: name.into(),
            value,
            source,
            read_only: false,
            kind: setting.key.kind,
            doc: setting.doc,
            synonyms,
        };
        if description.kind == ValueType::Password {
            description.conceal();
        }
        Some(description).filter(|_| !setting.is_internal || source != ConfigSource::Default)
    }

    pub fn of_logger(name: &'static str, level: &str) -> Self {
        Self {
            name: name.into(),
            value: Some(level.to_owned().into()),
            source: ConfigSource::Logger,
            read_only: false,
            kind: ValueType::Text,
            doc: "",
            synonyms: Vec::new(),
        }
    }

    /// Marks the setting as sensitive, and drops its values.
    fn conceal(&mut self) {
        (self.kind, self.value) = (ValueType::Password, None);
        (self.synonyms.iter_mut()).for_each(|given| given.value = Cow::default());
    }
}

impl Layers<'_> {
    /// Every setting of a topic, sorted by name.
    pub fn describe_topic(&self) -> Vec<ConfigDescription> {
        by_name(rows::of_topics().filter_map(|(name, setting)| {
            // Kafka lists only the first of the broker's keys, even when another gave the value.
            let keys = Vec::from_iter(setting.keys().take(1));
            let inherited = self.given(setting, &keys).map(|(_, given)| given);
            let synonyms = self
                .on_topic(setting)
                .into_iter()
                .chain(inherited)
                .collect();
            ConfigDescription::new(name, setting, Some(self.value(setting).into()), synonyms)
        }))
    }

    /// Every setting of a group with these overrides, sorted by name.
    pub fn describe_group(&self, overrides: &Overrides) -> Vec<ConfigDescription> {
        by_name(group::all().filter_map(|setting| {
            let name = setting.key.name;
            let own = overrides.get(name).map(|value| ConfigSynonym {
                name: name.into(),
                value: value.clone().into(),
                source: ConfigSource::Group,
            });
            let mut synonyms = Vec::from_iter(own);
            if let Some((of_broker, key)) = rows::find(&format!("group.{name}")) {
                synonyms.extend(self.given(of_broker, &[key]).map(|(_, given)| given));
            }
            let value = synonyms.first().map(|given| given.value.clone());
            let value = value.or(setting.key.default.map(Cow::Borrowed));
            ConfigDescription::new(name, setting, value, synonyms)
        }))
    }

    /// Every key of a broker, sorted by name. Each has the value in effect, whichever synonym gave it.
    pub fn describe_broker(&self) -> Vec<ConfigDescription> {
        /// In order, each with whether it is read-only. Consoles ask for all of them every few seconds.
        static KEYS: LazyLock<Vec<(&Setting, &SettingKey, bool)>> = LazyLock::new(|| {
            let keys = rows::all().flat_map(|it| {
                it.keys()
                    .map(move |key| (it, key, !rows::is_dynamic(it, key)))
            });
            let mut keys = Vec::from_iter(keys);
            keys.sort_by_key(|(_, key, _)| key.name);
            keys
        });
        let describe = |&(setting, key, read_only): &(&Setting, &SettingKey, bool)| {
            let synonyms = Vec::from_iter(self.given(setting, &[key]).map(|(_, given)| given));
            let value = match setting.synonyms {
                [] => synonyms.first().map(|given| given.value.clone()),
                _ => Some(key.unscaled(self.value(setting)).into()),
            };
            Some(ConfigDescription {
                read_only,
                kind: key.kind,
                ..ConfigDescription::new(key.name, setting, value, synonyms)?
            })
        };
        by_name(
            KEYS.iter()
                .filter_map(describe)
                .chain(self.describe_listeners()),
        )
    }

    /// The keys that are set for one listener.
    fn describe_listeners(&self) -> impl Iterator<Item = ConfigDescription> {
        let sources = [
            (ConfigSource::Broker, self.broker),
            (ConfigSource::Cluster, self.cluster),
            (ConfigSource::StartUp, self.start_up),
        ];
        let names = BTreeSet::from_iter(sources.iter().flat_map(|(_, given)| given.keys()));
        names.into_iter().filter_map(move |name| {
            let setting = rows::overridden(&security_keys::canonical(name))?;
            let synonyms = Vec::from_iter(sources.iter().filter_map(|(source, given)| {
                Some(ConfigSynonym {
                    name: name.clone().into(),
                    value: given.get(name)?.clone().into(),
                    source: *source,
                })
            }));
            let value = synonyms.first().map(|given| given.value.clone());
            Some(ConfigDescription {
                read_only: !setting.is_dynamic,
                ..ConfigDescription::new(name.clone(), setting, value, synonyms)?
            })
        })
    }

    /// The keys that were set at run time for all brokers.
    pub fn describe_cluster(&self) -> Vec<ConfigDescription> {
        let mut all = Layers {
            cluster: self.cluster,
            ..Layers::NONE
        }
        .describe_broker();
        all.retain(|description| self.cluster.contains_key(&*description.name));
        all
    }
}

impl ResolvedPlaceholders {
    /// Marks free text from a provider as sensitive, except for the rack, which every client is
    /// told anyway.
    pub fn conceal(&self, mut descriptions: Vec<ConfigDescription>) -> Vec<ConfigDescription> {
        let provided = self.written.keys().map(|key| security_keys::canonical(key));
        let provided = BTreeSet::from_iter(provided);
        for description in &mut descriptions {
            let (name, kind) = (&*description.name, description.kind);
            let is_free_text = matches!(kind, ValueType::Text | ValueType::Class | ValueType::List);
            if is_free_text && provided.contains(name) && name != "broker.rack" {
                description.conceal();
            }
        }
        descriptions
    }
}

fn by_name(descriptions: impl Iterator<Item = ConfigDescription>) -> Vec<ConfigDescription> {
    let mut descriptions: Vec<_> = descriptions.collect();
    // This sort takes one pass over what is in order already.
    descriptions.sort_by(|a, b| a.name.cmp(&b.name));
    descriptions
}
