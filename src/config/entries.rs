//! The start-up settings as the operator wrote them, and the errors and warnings that point at them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::unknown::excerpt;

pub(super) const ENV_PREFIX: &str = "HAYASE_";
/// The variables that name the command line's brokers, in both spellings, and its profile. They are no
/// settings, although the first two are near misses of `bootstrap.user`.
pub const CLIENT_VARIABLES: [&str; 3] = [
    "HAYASE_BOOTSTRAP_SERVERS",
    "HAYASE_BOOTSTRAP_SERVER",
    "HAYASE_PROFILE",
];

/// A reason not to start, with the location of the setting to fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

/// All the reasons not to start, and what else the operator should know.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub errors: Vec<ConfigError>,
    pub warnings: Vec<Warning>,
}

impl Findings {
    /// Keeps the error of a check, unless an earlier check has found the same.
    pub(super) fn note<T>(&mut self, checked: Result<T, ConfigError>) -> Option<T> {
        let keep = |error| match self.errors.contains(&error) {
            true => {}
            false => self.errors.push(error),
        };
        checked.map_err(keep).ok()
    }

    pub(super) fn refuse(&mut self, error: ConfigError) {
        self.note::<()>(Err(error));
    }
}

/// The errors, one to a line.
impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.errors[..] {
            [only] => only.fmt(f),
            errors => {
                write!(f, "the settings have {} problems:", errors.len())?;
                errors.iter().try_for_each(|error| write!(f, "\n{error}"))
            }
        }
    }
}

/// Something that the operator should know but that does not stop the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning(pub(super) String);

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Precedence {
    File,
    KafkaVariable,
    Environment,
    Flag,
}

/// One `key=value` as the operator wrote it.
#[derive(Clone)]
pub(super) struct ConfigEntry {
    pub key: String,
    pub value: String,
    pub precedence: Precedence,
    pub location: String,
}

impl ConfigEntry {
    /// Whether this is a variable that a placeholder names, such as HAYASE_SASL_PASSWORD.
    pub fn is_named_in(&self, entries: &[Self]) -> bool {
        let end = format!(":{}}}", self.location);
        entries.iter().any(|it| it.value.contains(&end))
    }

    pub fn error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError(self.about(problem))
    }

    pub fn warning(&self, problem: impl fmt::Display) -> Warning {
        Warning(self.about(problem))
    }

    fn about(&self, problem: impl fmt::Display) -> String {
        format!(
            "{}: {}: {problem}",
            self.location,
            excerpt(&self.key).escape_debug()
        )
    }
}

/// The effective entries by key, and those that a source of higher precedence has replaced.
#[derive(Default)]
pub(super) struct ConfigEntries {
    pub effective: BTreeMap<String, ConfigEntry>,
    pub replaced: BTreeMap<String, ConfigEntry>,
    /// The effective keys whose values have been found wrong.
    pub invalid: BTreeSet<String>,
}
