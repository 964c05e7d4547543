//! Gathers the start-up settings from the file, the environment and the flags.

use std::collections::BTreeSet;
use std::fmt;

use super::entries::{
    CLIENT_VARIABLES, ConfigEntries, ConfigEntry, ConfigError, ENV_PREFIX, Findings, Precedence,
    Warning,
};
use super::layers::{Layers, Overrides};
use super::properties::read_properties;
use super::providers::Providers;
use super::resolved::ResolvedPlaceholders;
use super::setting::SettingKey;
use super::table::{BrokerConfig, TopicConfig};
use super::unknown::{self, excerpt};
use super::{access, container, kafka_variables, node, protective};
use super::{rows, security, security_keys, unsupported};
use crate::security::Listeners;
use crate::security::sasl::{JAAS_FILE, JaasFile};

const UNCLEAN: &str = "unclean.leader.election.enable";
/// While one of these is invalid, checks of the listeners would only report what follows from that.
const STRUCTURAL_KEYS: [&str; 7] = [
    "node.id",
    "process.roles",
    "listeners",
    "controller.listener.names",
    "controller.quorum.voters",
    "controller.quorum.bootstrap.servers",
    security_keys::MAP,
];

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
        let synonyms = rows::find(&entry.key)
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
    fn resolve(
        &mut self,
        mut providers: Providers,
        findings: &mut Findings,
    ) -> ResolvedPlaceholders {
        for (name, entry) in &mut self.effective {
            if unknown::is_setting(name) || entry.precedence != Precedence::Environment {
                match providers.resolve(&entry.key, &entry.value) {
                    Ok(value) => entry.value = value,
                    Err(problem) => {
                        findings.refuse(entry.error(problem));
                        self.invalid.insert(name.clone());
                    }
                }
            }
        }
        // The replaced `listeners` are inspected later, but need not resolve.
        if let Some(entry) = self.replaced.get_mut("listeners") {
            entry.value = (providers.resolve(&entry.key, &entry.value)).unwrap_or_default();
        }
        providers.resolved
    }
}

/// Settings that a broker can start with.
pub struct Loaded {
    pub config: BrokerConfig,
    pub listeners: Listeners,
    pub warnings: Vec<Warning>,
}

/// Reads the settings and all that they name: stores, a JAAS file and an issuer's keys.
pub fn open(sources: Sources) -> Result<Loaded, Findings> {
    let (config, listeners, warnings) = load_and(sources, BrokerConfig::open_listeners)?;
    Ok(Loaded {
        config,
        listeners,
        warnings,
    })
}

/// As [`open`], without the listeners.
#[cfg(any(test, feature = "unstable-internals"))]
pub fn load(sources: Sources) -> Result<(BrokerConfig, Vec<Warning>), Findings> {
    let (config, (), warnings) = load_and(sources, |_| Ok(()))?;
    Ok((config, warnings))
}

fn load_and<T>(
    sources: Sources,
    open: impl FnOnce(&BrokerConfig) -> Result<T, Vec<crate::security::SecurityError>>,
) -> Result<(BrokerConfig, T, Vec<Warning>), Findings> {
    let mut findings = Findings::default();
    let gathered = gather(&sources, &mut findings);
    let Some((mut entries, mut resolved)) = findings.note(gathered) else {
        return Err(findings);
    };
    let mut config = interpret(&mut entries, &resolved, &mut findings);
    let mut opened = None;
    if !STRUCTURAL_KEYS
        .iter()
        .any(|key| entries.invalid.contains(*key))
        && node::apply(&mut config, &entries, &mut findings)
    {
        security::check(&mut config, &entries, &mut findings);
        opened = (open(&config).map_err(|it| security::report(it, &entries, &mut findings))).ok();
    }
    access::check(&config, &entries, &mut findings);
    if let Some((_, password)) = config.first_user() {
        let holders = (sources.env.iter()).filter(|(_, value)| value.trim() == password);
        resolved.first_password_variables = holders.map(|(name, _)| name.clone()).collect();
    }
    (findings.errors.iter_mut()).for_each(|it| it.0 = resolved.redact(&it.0));
    (findings.warnings.iter_mut()).for_each(|it| it.0 = resolved.redact(&it.0));
    match opened.filter(|_| findings.errors.is_empty()) {
        Some(opened) => Ok((
            BrokerConfig { resolved, ..config },
            opened,
            findings.warnings,
        )),
        None => Err(findings),
    }
}

/// Fails only if nothing more can be checked.
fn gather(
    sources: &Sources,
    findings: &mut Findings,
) -> Result<(ConfigEntries, ResolvedPlaceholders), ConfigError> {
    let mut entries = ConfigEntries::default();
    let given = read(sources, &mut findings.warnings)?;
    let pairs = given.iter().map(|it| (it.key.as_str(), it.value.as_str()));
    let providers = Providers::new(pairs).map_err(|error| {
        match given.iter().rfind(|entry| entry.key == error.key) {
            Some(entry) => entry.error(error.problem),
            None => ConfigError(error.to_string()),
        }
    });
    for entry in &given {
        // A variable that a placeholder names is no misspelt key.
        if entry.precedence != Precedence::Environment
            || rows::row_of(&entry.key).is_some()
            || !entry.is_named_in(&given)
        {
            entries.insert(entry.clone(), &mut findings.warnings);
        }
    }
    let resolved = match findings.note(providers) {
        Some(providers) => entries.resolve(providers, findings),
        None => {
            let unresolved = (entries.effective.iter()).filter(|(_, it)| it.value.contains("${"));
            entries.invalid = unresolved.map(|(name, _)| name.clone()).collect();
            ResolvedPlaceholders::default()
        }
    };
    Ok((entries, resolved))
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

/// The settings from all the valid entries. Marks the others.
fn interpret(
    entries: &mut ConfigEntries,
    resolved: &ResolvedPlaceholders,
    findings: &mut Findings,
) -> BrokerConfig {
    let (mut start_up, mut without_effect) = (Overrides::new(), BTreeSet::new());
    for (name, entry) in &entries.effective {
        let Some((setting, key)) = rows::lookup(name) else {
            if !Providers::is_setting(name) {
                let checked = check_unknown(entry, &mut findings.warnings);
                findings.note(checked);
            }
            continue;
        };
        if entries.invalid.contains(name) {
            continue;
        }
        let checked = check_value(key, entry, resolved);
        let refusal = unsupported::refusal(key.name, checked.as_deref().unwrap_or(&entry.value));
        match (checked, refusal) {
            (_, Some(reason)) => {
                findings.refuse(entry.error(format_args!("{reason}; remove this")))
            }
            (Ok(value), None) => {
                start_up.insert(name.clone(), value);
                without_effect.extend((!setting.has_effect).then_some(entry.key.as_str()));
                continue;
            }
            (Err(error), None) if setting.has_effect => findings.refuse(error),
            (Err(error), None) => findings.warnings.push(Warning(error.0)),
        }
        entries.invalid.insert(name.clone());
    }
    if !without_effect.is_empty() {
        let keys = Vec::from_iter(without_effect).join(", ");
        let note = format!("these settings of Kafka's have no effect in Hayase: {keys}");
        findings.warnings.push(Warning(note));
    }
    if start_up.get(UNCLEAN).is_some_and(|it| it == "true") {
        let risk = "a partition now loses acknowledged records rather than stay without a leader";
        findings
            .warnings
            .push(entries.effective[UNCLEAN].warning(risk));
    }
    let layers = Layers {
        start_up: &start_up,
        ..Layers::NONE
    };
    let config = BrokerConfig::resolve(&layers);
    check_pairs(&config, &TopicConfig::resolve(&layers), entries, findings);
    config
}

fn check_unknown(entry: &ConfigEntry, warnings: &mut Vec<Warning>) -> Result<(), ConfigError> {
    if entry.key.starts_with(security_keys::PREFIX) {
        protective::check_unread(entry)?;
        warnings.push(entry.warning("one listener cannot have this setting"));
        return Ok(());
    }
    let meant = unknown::nearest_broker_key(&entry.key);
    let hint = meant.map_or_else(String::new, |it| format!("; did you mean {it}?"));
    let problem = format!("no such setting{hint}");
    if entry.precedence == Precedence::Flag || meant.is_some_and(protective::protects) {
        return Err(entry.error(problem));
    }
    protective::check_unread(entry)?;
    // Not an error: files are shared with Kafka's plug-ins, which have keys of their own, and
    // scripts and container platforms also set `HAYASE_*` variables.
    if entry.precedence == Precedence::File || meant.is_some() {
        warnings.push(entry.warning(problem));
    }
    Ok(())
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
        (!CLIENT_VARIABLES.contains(&variable.as_str())).then(|| ConfigEntry {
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
    let jvm_options = sources.env.iter().filter(|(name, _)| name == "KAFKA_OPTS");
    entries.extend(jvm_options.filter_map(|(variable, options)| {
        Some(ConfigEntry {
            key: JAAS_FILE.to_owned(),
            value: JaasFile::named_in(options)?.to_owned(),
            precedence: Precedence::KafkaVariable,
            location: variable.clone(),
        })
    }));
    entries.extend(container::defaults(&sources.env, &entries));
    entries.sort_by_key(|entry| entry.precedence);
    Ok(entries)
}

/// Checks the settings that must agree with another.
fn check_pairs(
    config: &BrokerConfig,
    topic: &TopicConfig,
    entries: &ConfigEntries,
    findings: &mut Findings,
) {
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
            ["max.connections.per.ip", "max.connections.per.ip.overrides"],
            "may be 0 only with",
            config.max_connections_per_ip > 0 || config.max_connections_per_ip_overrides.is_some(),
        ),
        (
            ["remote.log.storage.system.enable", "remote.log.storage.url"],
            "needs",
            !(config.remote_storage_system_enable && config.is_broker())
                || config.remote_storage_url.is_some(),
        ),
        (
            ["broker.id", "node.id"],
            "must equal",
            broker_id.is_none_or(|id| *id == config.node_id.to_string()),
        ),
    ];
    for (keys @ [first, second], rule, holds) in pairs {
        let entry = keys.iter().find_map(|&key| entries.effective.get(key));
        if let Some(entry) =
            entry.filter(|_| !holds && !keys.iter().any(|key| entries.invalid.contains(*key)))
        {
            // The error begins with the entry's key.
            findings.refuse(match entries.effective.contains_key(first) {
                true => entry.error(format_args!("{rule} {second}")),
                false => entry.error(format_args!("{first} {rule} {second}")),
            });
        }
    }
    let hosts = config
        .connection_overrides()
        .err()
        .map(|it| ("max.connections.per.ip.overrides", it));
    let http = config.http_endpoint().err().map(|it| ("http.address", it));
    for (key, problem) in hosts.into_iter().chain(http) {
        findings.refuse(entries.effective[key].error(problem));
    }
}
