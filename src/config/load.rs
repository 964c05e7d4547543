//! Gathers the start-up settings from the file, the environment and the flags.

use std::collections::BTreeSet;
use std::fmt;

use super::entries::{ConfigEntries, ConfigEntry, ConfigError, ENV_PREFIX, Precedence, Warning};
use super::layers::{Layers, Overrides};
use super::properties::read_properties;
use super::providers::Providers;
use super::resolved::ResolvedPlaceholders;
use super::setting::SettingKey;
use super::table::{self, BrokerConfig, TopicConfig};
use super::unknown::{self, excerpt};
use super::{access, container, kafka_variables, node, protective};
use super::{security, security_keys};

/// Where static settings come from, lowest precedence first.
#[derive(Clone, Default)]
pub struct Sources {
    /// A properties file's name and contents.
    pub file: Option<(String, Vec<u8>)>,
    /// Environment variables. `HAYASE_*` give settings, and so do those of Kafka's images.
    pub env: Vec<(String, String)>,
    /// Keys and values from the command line.
    pub flags: Vec<(String, String)>,
}

/// This process's variables, for [`Sources::env`].
#[cfg(feature = "cli")]
pub fn environment() -> Vec<(String, String)> {
    std::env::vars_os()
        .map(|(key, value)| (key.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect()
}

/// Any value may be a secret.
impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags: Vec<_> = self.flags.iter().map(|(key, _)| key).collect();
        (f.debug_struct("Sources").field("flags", &flags)).finish_non_exhaustive()
    }
}

impl ConfigEntries {
    fn insert(&mut self, entry: ConfigEntry, warnings: &mut Vec<Warning>) {
        // A source of higher precedence wins under any of a setting's synonyms.
        let synonyms = table::find(&entry.key)
            .into_iter()
            .flat_map(|(setting, _)| setting.keys());
        for key in synonyms.filter(|key| key.name != entry.key) {
            if self
                .effective
                .get(key.name)
                .is_some_and(|other| other.precedence < entry.precedence)
            {
                self.effective.remove(key.name);
            }
        }
        let Some(earlier) = self
            .effective
            .insert(security_keys::canonical(&entry.key), entry.clone())
        else {
            return;
        };
        if earlier.precedence < entry.precedence {
            self.replaced.insert(entry.key, earlier);
        } else if entry.precedence == Precedence::File && earlier.value.trim() != entry.value.trim()
        {
            warnings
                .push(entry.warning(format_args!("replaces the value at {}", earlier.location)));
        }
    }

    /// Replaces the placeholders in every value.
    fn resolve(&mut self, mut providers: Providers) -> Result<ResolvedPlaceholders, ConfigError> {
        for (name, entry) in &mut self.effective {
            let is_setting = table::row_of(name).is_some() || unknown::is_kafkas(name);
            if is_setting || entry.precedence != Precedence::Environment {
                let value = providers.resolve(&entry.key, &entry.value);
                entry.value = value.map_err(|problem| entry.error(problem))?;
            }
        }
        // The replaced `listeners` are inspected later, but need not resolve.
        if let Some(entry) = self.replaced.get_mut("listeners") {
            entry.value = (providers.resolve(&entry.key, &entry.value)).unwrap_or_default();
        }
        Ok(providers.resolved)
    }
}

/// The broker's settings, and what its operator should be told about them.
pub fn load(sources: Sources) -> Result<(BrokerConfig, Vec<Warning>), ConfigError> {
    let mut warnings = Vec::new();
    let mut entries = ConfigEntries::default();
    let given = read(&sources, &mut warnings)?;
    let pairs = given.iter().map(|it| (it.key.as_str(), it.value.as_str()));
    let providers = Providers::new(pairs).map_err(|error| {
        match given.iter().rfind(|entry| entry.key == error.key) {
            Some(entry) => entry.error(error.problem),
            None => ConfigError(error.to_string()),
        }
    })?;
    for entry in &given {
        // A variable that a placeholder names is no misspelt key.
        if entry.precedence != Precedence::Environment
            || table::row_of(&entry.key).is_some()
            || !entry.is_named_in(&given)
        {
            entries.insert(entry.clone(), &mut warnings);
        }
    }
    let mut resolved = entries.resolve(providers)?;
    let config = interpret(&entries, &resolved, &mut warnings);
    let config = config.map_err(|error| ConfigError(resolved.redact(&error.0)))?;
    if let Some((_, password)) = config.first_user() {
        let holders = (sources.env.iter()).filter(|(_, value)| value.trim() == password);
        resolved.first_password_variables = holders.map(|(name, _)| name.clone()).collect();
    }
    let warnings = warnings.iter().map(|it| Warning(resolved.redact(&it.0)));
    let warnings = warnings.collect();
    Ok((BrokerConfig { resolved, ..config }, warnings))
}

/// The value in canonical form.
fn check_value(
    key: &SettingKey,
    entry: &ConfigEntry,
    resolved: &ResolvedPlaceholders,
) -> Result<String, ConfigError> {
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
    entries: &ConfigEntries,
    resolved: &ResolvedPlaceholders,
    warnings: &mut Vec<Warning>,
) -> Result<BrokerConfig, ConfigError> {
    let mut start_up = Overrides::new();
    let mut not_acted_on = BTreeSet::new();
    for (name, entry) in &entries.effective {
        if let Some(key) = table::row_of(name) {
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
            if entry.precedence == Precedence::Flag || meant.is_some_and(protective::protects) {
                return Err(entry.error(problem));
            }
            protective::check_unread(entry)?;
            // Not an error: files are shared with Kafka's plug-ins, which have keys of their own,
            // and scripts and container platforms also set `HAYASE_*` variables.
            if entry.precedence == Precedence::File || meant.is_some() {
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
    node::apply(&mut config, entries, warnings)?;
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

/// Every entry, lowest precedence first.
fn read(sources: &Sources, warnings: &mut Vec<Warning>) -> Result<Vec<ConfigEntry>, ConfigError> {
    let mut entries = Vec::new();
    if let Some((name, bytes)) = &sources.file {
        let properties =
            read_properties(bytes).map_err(|error| ConfigError(format!("{name} {error}")))?;
        for property in properties {
            let location = format!("{name} line {}", property.line);
            if property.key.contains('\0') {
                return Err(ConfigError(format!(
                    "{location}: this is not text; save it as UTF-8"
                )));
            }
            entries.push(ConfigEntry {
                key: property.key,
                value: property.value,
                precedence: Precedence::File,
                location,
            });
        }
    }
    entries.extend(sources.env.iter().filter_map(|(variable, value)| {
        let name = variable.strip_prefix(ENV_PREFIX)?;
        Some(ConfigEntry {
            key: name.to_ascii_lowercase().replace('_', "."),
            value: value.clone(),
            precedence: Precedence::Environment,
            location: variable.clone(),
        })
    }));
    for (key, value) in sources.flags.iter().cloned() {
        let (key, location) = (key.trim().to_owned(), "command line".to_owned());
        entries.push(ConfigEntry {
            key,
            value,
            precedence: Precedence::Flag,
            location,
        });
    }
    entries.extend(kafka_variables::read(&sources.env, &entries, warnings)?);
    entries.extend(container::defaults(&sources.env, &entries));
    entries.sort_by_key(|entry| entry.precedence);
    Ok(entries)
}

/// Checks the settings that must agree with another.
fn check_pairs(
    config: &BrokerConfig,
    topic: &TopicConfig,
    entries: &ConfigEntries,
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
        let entry = keys.iter().find_map(|&key| entries.effective.get(key));
        if let Some(entry) = entry.filter(|_| !holds) {
            return Err(entry.error(format_args!("{first} {rule} {second}")));
        }
    }
    Ok(())
}
