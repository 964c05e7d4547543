//! Gathers the start-up settings from the file, the environment and the flags.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::layers::{Layers, Overrides};
use super::properties::read_properties;
use super::providers::{Providers, Resolved};
use super::security::{self, keys};
use super::setting::Key;
use super::table::{self, BrokerConfig, TopicConfig};
use super::unknown::{self, excerpt};
use super::{access, kafka_variables, key_of_kafka_variable, node, protective};

const ENV_PREFIX: &str = "HAYASE_";

/// Where settings come from, weakest first.
#[derive(Clone, Default)]
pub struct Sources {
    /// A properties file's name and contents.
    pub file: Option<(String, Vec<u8>)>,
    /// Environment variables. Only `HAYASE_*` give settings.
    pub env: Vec<(String, String)>,
    /// Keys and values from the command line.
    pub flags: Vec<(String, String)>,
}

/// Any value may be a secret.
impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags: Vec<_> = self.flags.iter().map(|(key, _)| key).collect();
        (f.debug_struct("Sources").field("flags", &flags)).finish_non_exhaustive()
    }
}

/// A reason not to start, with the place to mend.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

/// Something that the operator should know but that does not stop the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning(pub(super) String);

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    File,
    Environment,
    Flag,
}

/// One `key=value` as the operator wrote it.
#[derive(Clone)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    pub rank: Rank,
    pub place: String,
}

impl Entry {
    pub fn error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError(self.about(problem))
    }

    pub fn warning(&self, problem: impl fmt::Display) -> Warning {
        Warning(self.about(problem))
    }

    fn about(&self, problem: impl fmt::Display) -> String {
        format!(
            "{}: {}: {problem}",
            self.place,
            excerpt(&self.key).escape_debug()
        )
    }
}

/// The entries that count, by key, and those that a stronger source replaced.
#[derive(Default)]
pub(super) struct Entries {
    pub winners: BTreeMap<String, Entry>,
    pub replaced: BTreeMap<String, Entry>,
}

impl Entries {
    fn insert(&mut self, entry: Entry, warnings: &mut Vec<Warning>) {
        // A stronger source wins under any of a setting's names.
        let synonyms = table::find(&entry.key)
            .into_iter()
            .flat_map(|(setting, _)| setting.keys());
        for key in synonyms.filter(|key| key.name != entry.key) {
            if self
                .winners
                .get(key.name)
                .is_some_and(|other| other.rank < entry.rank)
            {
                self.winners.remove(key.name);
            }
        }
        let Some(earlier) = self
            .winners
            .insert(keys::canonical(&entry.key), entry.clone())
        else {
            return;
        };
        if earlier.rank < entry.rank {
            self.replaced.insert(entry.key, earlier);
        } else if entry.rank == Rank::File && earlier.value.trim() != entry.value.trim() {
            warnings.push(entry.warning(format_args!("replaces the value at {}", earlier.place)));
        }
    }

    /// Replaces the placeholders in every value.
    fn resolve(&mut self, mut providers: Providers) -> Result<Resolved, ConfigError> {
        for (name, entry) in &mut self.winners {
            let is_setting = keys::row_of(name).is_some() || unknown::is_kafkas(name);
            if is_setting || entry.rank != Rank::Environment {
                let value = providers.resolve(&entry.key, &entry.value);
                entry.value = value.map_err(|problem| entry.error(problem))?;
            }
        }
        // The listeners that were replaced are looked at, but need not resolve.
        if let Some(entry) = self.replaced.get_mut("listeners") {
            entry.value = (providers.resolve(&entry.key, &entry.value)).unwrap_or_default();
        }
        Ok(providers.resolved)
    }
}

/// The broker's settings, and what its operator should be told about them.
pub fn load(sources: Sources) -> Result<(BrokerConfig, Vec<Warning>), ConfigError> {
    let mut warnings = Vec::new();
    let mut entries = Entries::default();
    let given = read(&sources)?;
    let pairs = given.iter().map(|it| (it.key.as_str(), it.value.as_str()));
    let providers = Providers::new(pairs).map_err(|error| {
        match given.iter().rfind(|entry| entry.key == error.key) {
            Some(entry) => entry.error(error.problem),
            None => ConfigError(error.to_string()),
        }
    })?;
    // A variable that a placeholder names, such as HAYASE_SASL_PASSWORD, is no misspelt key.
    let is_named = |variable: &Entry| {
        let end = format!(":{}}}", variable.place);
        given.iter().any(|it| it.value.contains(&end))
    };
    for entry in &given {
        if entry.rank != Rank::Environment || keys::row_of(&entry.key).is_some() || !is_named(entry)
        {
            entries.insert(entry.clone(), &mut warnings);
        }
    }
    let mut resolved = entries.resolve(providers)?;
    let config = interpret(&entries, &resolved, &mut warnings);
    let config = config.map_err(|error| ConfigError(resolved.redact(&error.0)))?;
    let of_kafka = variables(&sources, key_of_kafka_variable).filter(|it| !is_named(it));
    kafka_variables::check(&config, &Vec::from_iter(of_kafka), &mut warnings)?;
    if let Some((_, password)) = config.first_user() {
        let holders = (sources.env.iter()).filter(|(_, value)| value.trim() == password);
        resolved.first_password_variables = holders.map(|(name, _)| name.clone()).collect();
    }
    let warnings = warnings.iter().map(|it| Warning(resolved.redact(&it.0)));
    let warnings = warnings.collect();
    Ok((BrokerConfig { resolved, ..config }, warnings))
}

/// The value in its one spelling.
fn check_value(key: &Key, entry: &Entry, resolved: &Resolved) -> Result<String, ConfigError> {
    security::check_value(key, entry)?;
    key.kind.check(&entry.value).map_err(|problem| {
        let origin = match resolved.has(&entry.key) {
            true => "from a config provider".to_owned(),
            false => format!("{:?}", excerpt(&entry.value)),
        };
        entry.error(format_args!("bad value {origin}: {problem}"))
    })
}

fn interpret(
    entries: &Entries,
    resolved: &Resolved,
    warnings: &mut Vec<Warning>,
) -> Result<BrokerConfig, ConfigError> {
    let mut start_up = Overrides::new();
    let mut not_acted_on = BTreeSet::new();
    for (name, entry) in &entries.winners {
        if let Some(key) = keys::row_of(name) {
            start_up.insert(name.clone(), check_value(key, entry, resolved)?);
        } else if Providers::is_setting(name) {
            continue;
        } else if unknown::is_kafkas(&entry.key) {
            protective::check_unread(entry)?;
            not_acted_on.insert(entry.key.as_str());
        } else {
            let meant = unknown::nearest_broker_key(&entry.key);
            let hint = meant.map_or_else(String::new, |it| format!("; did you mean {it}?"));
            let problem = format!("no such setting{hint}");
            if entry.rank == Rank::Flag || meant.is_some_and(protective::protects) {
                return Err(entry.error(problem));
            }
            protective::check_unread(entry)?;
            // Files are shared with Kafka's plug-ins, which have keys of their own. The variables'
            // prefix is shared with scripts and with container platforms.
            if entry.rank == Rank::File || meant.is_some() {
                warnings.push(entry.warning(problem));
            }
        }
    }

    let layers = Layers {
        start_up: &start_up,
        ..Layers::NONE
    };
    let mut config = BrokerConfig::resolve(&layers);
    check_pairs(&config, &TopicConfig::resolve(&layers), entries)?;
    node::settle(&mut config, entries, warnings)?;
    security::check(&mut config, entries, warnings)?;
    access::check(&config, entries, warnings)?;
    if !not_acted_on.is_empty() {
        let keys = Vec::from_iter(not_acted_on).join(", ");
        warnings.push(Warning(format!(
            "Hayase does not act on these Kafka settings: {keys}"
        )));
    }
    Ok(config)
}

/// Every entry, weakest first.
fn read(sources: &Sources) -> Result<Vec<Entry>, ConfigError> {
    let mut entries = Vec::new();
    if let Some((name, bytes)) = &sources.file {
        let properties =
            read_properties(bytes).map_err(|error| ConfigError(format!("{name} {error}")))?;
        for property in properties {
            let place = format!("{name} line {}", property.line);
            if property.key.contains('\0') {
                return Err(ConfigError(format!(
                    "{place}: this is not text; save it as UTF-8"
                )));
            }
            entries.push(Entry {
                key: property.key,
                value: property.value,
                rank: Rank::File,
                place,
            });
        }
    }
    entries.extend(variables(sources, |variable| {
        let name = variable.strip_prefix(ENV_PREFIX)?;
        Some(name.to_ascii_lowercase().replace('_', "."))
    }));
    for (key, value) in sources.flags.iter().cloned() {
        let (key, place) = (key.trim().to_owned(), "command line".to_owned());
        entries.push(Entry {
            key,
            value,
            rank: Rank::Flag,
            place,
        });
    }
    Ok(entries)
}

/// The environment variables for which `key_of` gives a key.
fn variables(sources: &Sources, key_of: fn(&str) -> Option<String>) -> impl Iterator<Item = Entry> {
    sources.env.iter().filter_map(move |(name, value)| {
        Some(Entry {
            key: key_of(name)?,
            value: value.clone(),
            rank: Rank::Environment,
            place: name.clone(),
        })
    })
}

/// Checks the settings that must agree with another.
fn check_pairs(
    config: &BrokerConfig,
    topic: &TopicConfig,
    entries: &Entries,
) -> Result<(), ConfigError> {
    let broker_id = config.start_up.get("broker.id");
    let pairs = [
        (
            [
                "log.cleaner.min.compaction.lag.ms",
                "log.cleaner.max.compaction.lag.ms",
            ],
            "must not be above",
            topic.check().is_ok(),
        ),
        (
            [
                "group.min.session.timeout.ms",
                "group.max.session.timeout.ms",
            ],
            "must not be above",
            config.group_min_session_timeout_ms <= config.group_max_session_timeout_ms,
        ),
        (
            [
                "group.consumer.heartbeat.interval.ms",
                "group.consumer.session.timeout.ms",
            ],
            "must be below",
            i64::from(config.group_consumer_heartbeat_interval_ms)
                < config.group_consumer_session_timeout_ms,
        ),
        (
            ["group.consumer.assignors", "range"],
            "must name uniform or",
            config.group_consumer_assignors.is_some(),
        ),
        (
            ["broker.heartbeat.interval.ms", "broker.session.timeout.ms"],
            "must be below",
            config.broker_heartbeat_interval_ms.cast_signed() < config.broker_session_timeout_ms,
        ),
        (
            ["broker.id", "node.id"],
            "must equal",
            broker_id.is_none_or(|id| *id == config.node_id.to_string()),
        ),
    ];
    for (keys @ [first, second], rule, holds) in pairs {
        let entry = keys.iter().find_map(|&key| entries.winners.get(key));
        if let Some(entry) = entry.filter(|_| !holds) {
            return Err(entry.error(format_args!("{first} {rule} {second}")));
        }
    }
    Ok(())
}
