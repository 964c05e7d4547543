//! Validates the dynamic configs that clients set on topics, groups and brokers.

use super::layers::{Layers, Overrides};
use super::list::items;
use super::setting::{Setting, ValueType};
use super::table::{BrokerConfig, CREATION_RATE, DRAINED_BROKERS, MAX_CONNECTIONS, TopicConfig};
use super::unknown::{self, excerpt};
use super::{group, rows, security_keys, unsupported};

const MAX_VALUE_BYTES: usize = i16::MAX as usize;

/// Why a setting was refused, as a message for the client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidConfig(String);

/// One change to one key.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Edit {
    Set(String),
    Delete,
    Append(String),
    Subtract(String),
}

/// The kind of resource that a key is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigScope {
    Topic,
    Group,
    Broker,
    /// The defaults for all brokers.
    Cluster,
}

/// A key for one listener has several spellings.
fn remove(overrides: &mut Overrides, key: &str) {
    let key = security_keys::canonical(key);
    overrides.retain(|other, _| security_keys::canonical(other) != key);
}

impl ConfigScope {
    /// Applies `edit` to `overrides`. A list that is not set there starts from its value in
    /// `inherited`.
    pub fn edit(
        self,
        overrides: &mut Overrides,
        key: &str,
        edit: &Edit,
        inherited: &Layers<'_>,
    ) -> Result<(), InvalidConfig> {
        let operand = match edit {
            Edit::Set(operand) | Edit::Append(operand) | Edit::Subtract(operand) => operand,
            // Any key can be removed, even one that only another release knows.
            Edit::Delete => {
                remove(overrides, key);
                return Ok(());
            }
        };
        let (name, setting) = self.find(key)?;
        let (kind, inherited) = (setting.key.kind, inherited.value(setting));
        let current = overrides.get(key).unwrap_or(&inherited);
        let value = match edit {
            Edit::Append(_) | Edit::Subtract(_) if !kind.is_list() => {
                return Err(InvalidConfig(format!(
                    "Cannot append to or subtract from {key}, which is not a list"
                )));
            }
            Edit::Append(_) => format!("{current},{operand}"),
            Edit::Subtract(_) => {
                let kept = items(current).filter(|item| items(operand).all(|other| other != *item));
                kept.collect::<Vec<_>>().join(",")
            }
            _ => operand.clone(),
        };
        let invalid = |problem: String| {
            let is_secret = kind == ValueType::Password;
            let value = if is_secret {
                "[hidden]"
            } else {
                excerpt(&value)
            };
            InvalidConfig(format!("Invalid value {value:?} for {key}: {problem}"))
        };
        let checked = kind.check(&value).map_err(invalid)?;
        let refusal = match (name, &*checked) {
            (MAX_CONNECTIONS | CREATION_RATE, "0") => Some("nobody could connect to undo that"),
            _ if kind != ValueType::Replicas && checked.len() > MAX_VALUE_BYTES => {
                Some("it is too long")
            }
            _ => unsupported::refusal(name, &checked),
        };
        refusal.map_or(Ok(()), |reason| Err(invalid(reason.to_owned())))?;
        remove(overrides, key);
        overrides.insert(key.to_owned(), checked);
        Ok(())
    }

    /// The row of `key`, and its name without any listener.
    fn find(self, key: &str) -> Result<(&'static str, &'static Setting), InvalidConfig> {
        let named = |setting: &'static Setting| (setting.key.name, setting);
        let (what, known, instead): (_, Vec<_>, _) = match self {
            Self::Topic => {
                let instead = rows::find(key).and_then(|(setting, _)| setting.topic_key);
                ("topic", rows::of_topics().collect(), instead)
            }
            Self::Group => ("group", group::all().map(named).collect(), None),
            Self::Broker | Self::Cluster => {
                let canonical = security_keys::canonical(key);
                if let Some((setting, row)) = rows::lookup(&canonical) {
                    let is_for_one_listener = self == Self::Broker && canonical != row.name;
                    let problem = if !rows::is_dynamic(setting, row) {
                        "cannot be changed while the broker runs; set it at start-up"
                    } else if setting.has_effect
                        && row.name.starts_with("ssl.")
                        && !is_for_one_listener
                    {
                        "can be changed only on one broker, with listener.name.NAME. in front"
                    } else if self == Self::Broker && row.name == DRAINED_BROKERS {
                        "can be set only as a default for all brokers"
                    } else {
                        return Ok(named(setting));
                    };
                    return Err(InvalidConfig(format!("{} {problem}", excerpt(key))));
                }
                let dynamic = rows::all().filter(|it| rows::is_dynamic(it, &it.key));
                let dynamic = dynamic.filter(|it| !it.key.name.is_empty());
                let instead = unknown::broker_key_for_topic_key(key);
                ("broker", dynamic.map(named).collect(), instead)
            }
        };
        let found = known.iter().copied().find(|(name, _)| *name == key);
        found.ok_or_else(|| {
            let instead = instead.or_else(|| unknown::nearest(key, known.iter().map(|it| it.0)));
            let hint = instead.map_or_else(String::new, |name| format!("; did you mean {name}?"));
            InvalidConfig(format!(
                "Unknown {what} config name: {}{hint}",
                excerpt(key)
            ))
        })
    }
}

impl Layers<'_> {
    /// Checks a group's values against each other, and against the broker's bounds.
    pub fn check_group(&self, overrides: &Overrides) -> Result<(), InvalidConfig> {
        let described = self.describe_group(overrides);
        let in_effect = |name: &str| {
            let found = described.iter().find(|it| it.name == name)?;
            found.value.as_ref()?.parse().ok()
        };
        group::check(overrides, self, in_effect).map_err(InvalidConfig)
    }
}

impl BrokerConfig {
    /// These settings under the dynamic configs of `layers`.
    pub fn with_dynamic(&self, layers: &Layers<'_>) -> Self {
        let given = layers.cluster.iter().chain(layers.broker);
        let given = given.map(|(key, value)| (security_keys::canonical(key), value.clone()));
        let mut config = Self {
            dynamic: given
                .filter(|(key, _)| rows::lookup(key).is_some())
                .collect(),
            ..self.clone()
        };
        config.update(layers);
        config
    }

    /// The number that is set for this listener alone.
    pub fn limit_of(&self, listener: &str, key: &str) -> Option<usize> {
        let key = security_keys::scoped(listener, key);
        let value = self.dynamic.get(&key).or(self.start_up.get(&key))?;
        value.parse().ok()
    }
}

impl TopicConfig {
    /// Checks the values against each other.
    pub fn check(&self) -> Result<(), InvalidConfig> {
        let (least, most) = (self.min_compaction_lag_ms, self.max_compaction_lag_ms);
        if least > most {
            return Err(InvalidConfig(format!(
                "min.compaction.lag.ms ({least}) is above max.compaction.lag.ms ({most})"
            )));
        }
        (self.tiering_problem()).map_or(Ok(()), |problem| Err(InvalidConfig(problem)))
    }
}
