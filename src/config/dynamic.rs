//! Validates the dynamic configs that clients set on topics and brokers.

use super::layers::{Layers, Overrides};
use super::list::items;
use super::security_keys;
use super::setting::{FixedSetting, ValueType};
use super::table::{self, FIXED, TOPIC, TopicConfig};
use super::unknown::{self, excerpt};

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

/// Whether keys are topic configs or broker configs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigScope {
    Topic,
    /// One broker, or the default for all.
    Broker,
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
                overrides.remove(key);
                return Ok(());
            }
        };
        let (kind, inherited, fixed) = self.find(key, inherited)?;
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
            let value = excerpt(&value);
            InvalidConfig(format!("Invalid value {value:?} for {key}: {problem}"))
        };
        let checked = kind.check(&value).map_err(invalid)?;
        if let Some(fixed) = fixed.filter(|fixed| fixed.value != checked) {
            let FixedSetting { value, reason, .. } = fixed;
            return Err(invalid(format!(
                "Hayase supports only {value:?}, because {reason}"
            )));
        }
        overrides.insert(key.to_owned(), checked);
        Ok(())
    }

    fn find(
        self,
        key: &str,
        inherited: &Layers<'_>,
    ) -> Result<(ValueType, String, Option<&'static FixedSetting>), InvalidConfig> {
        let names = TOPIC.iter().filter_map(|setting| match self {
            Self::Topic => Some((setting.topic_key?, setting)),
            Self::Broker => Some((setting.keys().next()?.name, setting)),
        });
        if let Some((_, setting)) = names.clone().find(|(name, _)| *name == key) {
            return Ok((setting.key.kind, inherited.value(setting), None));
        }
        let (what, instead) = match self {
            Self::Topic => {
                if let Some(fixed) = FIXED.iter().find(|fixed| fixed.topic_key == key) {
                    return Ok((fixed.kind, fixed.value.to_owned(), Some(fixed)));
                }
                (
                    "topic",
                    table::find(key).and_then(|(setting, _)| setting.topic_key),
                )
            }
            Self::Broker if table::row_of(&security_keys::canonical(key)).is_some() => {
                return Err(InvalidConfig(format!(
                    "{key} cannot be changed while the broker runs; set it at start-up"
                )));
            }
            Self::Broker => ("broker", unknown::broker_key_for_topic_key(key)),
        };
        let instead = instead.or_else(|| unknown::nearest(key, names.map(|(name, _)| name)));
        let hint = instead.map_or_else(String::new, |name| format!("; did you mean {name}?"));
        Err(InvalidConfig(
            if unknown::is_kafkas(key) && instead.is_none() {
                format!("Hayase does not act on {key}")
            } else {
                format!("Unknown {what} config name: {}{hint}", excerpt(key))
            },
        ))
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
        Ok(())
    }
}
