//! Refuses security settings that would not be honoured, and warns of those that protect nothing.

use super::{ListenerPlan, ListenerScope};
use crate::config::access::AUTHORIZER_KEY;
use crate::config::entries::{ConfigEntries, ConfigEntry, ConfigError, Findings, Warning};
use crate::config::list::items;
use crate::config::listeners::{self, Endpoint};
use crate::config::rows;
use crate::config::security_keys::{
    self, CLIENT_AUTH, CONTROLLER_MECHANISM, INTER_BROKER_MECHANISM, INTER_BROKER_PROTOCOL, JAAS,
    MAP, MAX_SESSION, MECHANISMS, PREFIX, RULES,
};
use crate::config::setting::{SettingKey, ValueType};
use crate::config::table::BrokerConfig;
use crate::security::oauth::JWKS_URL;
use crate::security::sasl::{JAAS_FILE, Mechanism};
use crate::security::tls::ClientAuth;
use crate::security::{ListenerSettings, Principal, Protocol, SecurityError, tls};

/// Keeps a private key out of the messages about a value, and about the lines after it.
pub fn check_value(row: &SettingKey, entry: &ConfigEntry) -> Result<(), ConfigError> {
    if row.kind != ValueType::Password && entry.value.contains("-----BEGIN") {
        return Err(entry.error("this setting does not take PEM text"));
    }
    if row.kind == ValueType::Password && entry.value.contains(char::REPLACEMENT_CHARACTER) {
        return Err(entry.error("this is not UTF-8"));
    }
    if tls::is_cut_short(&entry.value) {
        return Err(entry.error("the PEM text has no end; put a \\ after each line but its last"));
    }
    Ok(())
}

/// Adds each error at the place of its setting. One whose key already has an error is left out, and
/// so is one that only another listener adds to.
pub fn report(errors: Vec<SecurityError>, entries: &ConfigEntries, findings: &mut Findings) {
    let is_about_stores = |key: &str| key.contains("store.") || key.ends_with("ssl.key.password");
    let has_invalid_store = entries.invalid.iter().any(|key| is_about_stores(key));
    let mut seen = Vec::new();
    for error in errors {
        let problem = error
            .problem
            .strip_prefix("listener ")
            .and_then(|it| it.split_once(": "));
        let cause = (
            error.key.clone(),
            problem.map_or(&*error.problem, |it| it.1).to_owned(),
        );
        if entries.invalid.contains(&error.key)
            || has_invalid_store && is_about_stores(&error.key)
            || seen.contains(&cause)
        {
            continue;
        }
        seen.push(cause);
        let mut causes = ["listeners", MAP].into_iter();
        let cause = causes.find_map(|key| entries.effective.get(key));
        findings.refuse(match (entries.effective.get(&error.key), cause) {
            (Some(entry), _) => entry.error(error.problem),
            (None, Some(entry)) => entry.error(error),
            (None, None) => ConfigError(error.to_string()),
        });
    }
}

/// Also chooses the inter-broker listener, if a protocol is to decide that.
pub fn check(config: &mut BrokerConfig, entries: &ConfigEntries, findings: &mut Findings) {
    let unchosen = choose_inter_broker(config).err();
    let ListenerPlan {
        clients,
        quorum,
        errors,
    } = config.plan();
    report(
        unchosen.into_iter().chain(errors).collect(),
        entries,
        findings,
    );
    if clients.len() < config.listeners.len() || clients.is_empty() && quorum.is_none() {
        return;
    }
    let all: Vec<_> = clients.iter().chain(&quorum).collect();
    if clients.iter().all(|it| it.protocol == Protocol::Plaintext) && config.is_broker() {
        findings.note(check_replaced(config, entries));
    }
    // Kafka would need the keys of a lone broker's controller listener, which we may not open.
    let controller = config.protocol_of(&config.controller_listener_name());
    let unopened = controller.ok().flatten().filter(|_| quorum.is_none());
    let mut idle = Vec::new();
    for (key, entry) in &entries.effective {
        let row = rows::lookup(key).filter(|(setting, _)| setting.has_effect);
        let Some((_, row)) = row.filter(|_| !entries.invalid.contains(key)) else {
            continue;
        };
        let scope = security_keys::scope_of(key, row.name);
        if !names_known_listener(config, key) {
            findings.refuse(entry.error("no listener has this name"));
            continue;
        }
        let uses_it = |protocol: Protocol| match row.name.split_once('.') {
            _ if row.name == CLIENT_AUTH && scope.is_none() => protocol == Protocol::Ssl,
            Some(("ssl", _)) => protocol.has_tls(),
            Some(("sasl" | "java", _)) => protocol.has_sasl(),
            _ => true,
        };
        let mut in_scope = all.clone();
        in_scope.retain(|it| scope.is_none() || names_listener(key, &it.name, row));
        if in_scope.iter().any(|it| uses_it(it.protocol)) {
            continue;
        }
        if leaves_open(row, entry, &in_scope) && !(scope.is_none() && unopened.is_some_and(uses_it))
        {
            findings.refuse(entry.error(format_args!(
                "no listener has a protocol that uses this, so it would protect nothing; change \
                 the protocol in listeners or {MAP}, or remove this{}",
                match row.name == CLIENT_AUTH && scope.is_none() {
                    true => format!(". For SASL_SSL, set {PREFIX}NAME.{CLIENT_AUTH}"),
                    false => String::new(),
                }
            )));
            continue;
        }
        idle.push(entry.key.as_str());
    }
    if !idle.is_empty() {
        findings.warnings.push(Warning(format!(
            "no listener has a protocol that uses these settings: {}",
            idle.join(", ")
        )));
    }
    if let Some(quorum) = quorum.as_ref().filter(|_| !config.is_alone()) {
        findings.note(check_quorum(config, entries, &clients, quorum));
    }
    let validators = all.iter().flat_map(|it| &it.mechanisms);
    if (validators.filter_map(|it| it.validator.as_ref())).any(|it| it.trusts_any_issuer_unasked())
    {
        let problem = "without sasl.oauthbearer.expected.issuer, every token that a key of the \
                       JWKS has signed for the audience is accepted";
        findings.warnings.push(Warning(problem.to_owned()));
    }
    let for_all = entries.effective.get(CLIENT_AUTH);
    if let Some(entry) = for_all.filter(|entry| entry.value.trim() != "none") {
        for listener in clients.iter().filter(|it| it.protocol == Protocol::SaslSsl) {
            let name = listener.name.as_str();
            if ListenerScope::new(config, &[name])
                .own(CLIENT_AUTH)
                .is_none()
            {
                findings.warnings.push(entry.warning(format_args!(
                    "as in Kafka, this does not reach listener {name}, which has SASL; set {}",
                    format_args!("{PREFIX}{}.{CLIENT_AUTH}", name.to_ascii_lowercase())
                )));
            }
        }
    }
}

/// Whoever can connect to the quorum controls the cluster and is sent the stored credentials, so
/// the quorum must not be a way around the ACLs or the clients' logins. Kafka checks an anonymous
/// controller against its ACLs, but our quorum has none. On the inter-broker listener, ACLs do
/// apply to anonymous peers.
fn check_quorum(
    config: &BrokerConfig,
    entries: &ConfigEntries,
    clients: &[ListenerSettings],
    quorum: &ListenerSettings,
) -> Result<(), ConfigError> {
    let anonymous = Principal::anonymous();
    if quorum.identifies() || config.super_users.contains(anonymous.name()) {
        return Ok(());
    }
    let is_way_around = match config.has_authorizer() {
        true => !config.is_broker() || clients.iter().any(ListenerSettings::identifies),
        // Without ACLs, an open listener lets other machines do everything in any case.
        false => {
            let mut listeners = clients.iter().zip(&config.listeners);
            clients.iter().any(ListenerSettings::authenticates)
                && listeners.all(|(it, endpoint)| it.authenticates() || endpoint.is_loopback())
                && (config.controller_listener()).is_some_and(|it| !it.is_loopback())
        }
    };
    let mut causes = [AUTHORIZER_KEY, MAP, "listeners"].into_iter();
    let cause = causes.find_map(|key| entries.effective.get(key).filter(|it| !it.value.is_empty()));
    match cause {
        Some(entry) if is_way_around => Err(entry.error(format_args!(
            "the quorum's listener {} has no authentication and no ACL applies there, so whoever \
             reaches it would control the cluster; give it SASL, or SSL with {CLIENT_AUTH}=required, \
             in {MAP}, or put {anonymous} in super.users to trust everyone who does not log in",
            quorum.name
        ))),
        _ => Ok(()),
    }
}

/// `--listen` makes a PLAINTEXT listener, which must not take a secured one's place unnoticed.
fn check_replaced(config: &BrokerConfig, entries: &ConfigEntries) -> Result<(), ConfigError> {
    let Some(old) = entries.replaced.get("listeners") else {
        return Ok(());
    };
    let controller = config.controller_listener_name();
    for Endpoint { name, .. } in listeners::parse(&old.value).unwrap_or_default() {
        let protocol = config.protocol_of(&name).ok().flatten().unwrap_or_default();
        if protocol != Protocol::Plaintext && name != controller {
            return Err(old.error(format_args!(
                "listener {name} uses {protocol}, and --listen or another `listeners` would replace \
                 it with PLAINTEXT; give the listeners in one place"
            )));
        }
    }
    Ok(())
}

fn choose_inter_broker(config: &mut BrokerConfig) -> Result<(), SecurityError> {
    let wanted = config.start_up.get(INTER_BROKER_PROTOCOL);
    let Some(wanted) = wanted.and_then(|name| Protocol::parse(name)) else {
        return Ok(());
    };
    let named = config.inter_broker_listener_name.as_ref();
    let mut fitting = Vec::new();
    for name in config.listeners.iter().map(|listener| &listener.name) {
        if config.protocol_of(name)? == Some(wanted) && named.is_none_or(|named| named == name) {
            fitting.push(name.clone());
        }
    }
    let chosen = (fitting.into_iter()).min_by_key(|name| Protocol::parse(name) != Some(wanted));
    if chosen.is_none() {
        let problem = match named {
            Some(name) => {
                format!("inter.broker.listener.name is {name}, which does not use {wanted}")
            }
            None => format!("no listener uses {wanted}"),
        };
        return Err(SecurityError::new(INTER_BROKER_PROTOCOL, problem));
    }
    config.inter_broker_listener_name = chosen;
    Ok(())
}

/// Whether `key` is `row` for this listener, or for a mechanism of it.
fn names_listener(key: &str, listener: &str, row: &SettingKey) -> bool {
    let has_mechanisms = row.name.starts_with("sasl.") || row.name == MAX_SESSION;
    let for_mechanism = |name: &&str| {
        has_mechanisms && key == security_keys::scoped(&format!("{listener}.{name}"), row.name)
    };
    key == security_keys::scoped(listener, row.name) || Mechanism::NAMES.iter().any(for_mechanism)
}

/// False for a key that is for an unknown listener. A typo there would leave the listener without the
/// setting.
pub(super) fn names_known_listener(config: &BrokerConfig, key: &str) -> bool {
    let Some(setting) = rows::overridden(key) else {
        return true;
    };
    let controller = config.controller_listener_name();
    let names = config.listeners.iter().map(|listener| &*listener.name);
    // One file may serve both brokers and dedicated controllers.
    let mapped =
        items(config.start_up.get(MAP).map_or("", |it| it)).filter_map(|it| it.split(':').next());
    let of_brokers = mapped
        .chain(Protocol::NAMES.iter().copied())
        .filter(|_| !config.is_broker());
    (names.chain(of_brokers).chain([&*controller]))
        .any(|name| names_listener(key, name, &setting.key))
}

/// Whether a setting that none of `listeners` uses was meant to protect one of them.
fn leaves_open(row: &SettingKey, entry: &ConfigEntry, listeners: &[&ListenerSettings]) -> bool {
    let value = entry.value.trim();
    let is_plain = |it: &&ListenerSettings| it.protocol == Protocol::Plaintext;
    match row.name {
        _ if value.is_empty() || listeners.is_empty() => false,
        CLIENT_AUTH => {
            let lacks_it = |it: &&ListenerSettings| it.client_auth != ClientAuth::Required;
            value == "required" && listeners.iter().all(lacks_it)
        }
        JAAS_FILE if entry.location == "KAFKA_OPTS" => false,
        JAAS
        | JAAS_FILE
        | JWKS_URL
        | MECHANISMS
        | INTER_BROKER_MECHANISM
        | CONTROLLER_MECHANISM => listeners.iter().any(|it| !it.authenticates()),
        "ssl.keystore.location" | "ssl.keystore.key" => listeners.iter().all(is_plain),
        "ssl.enabled.protocols" | "ssl.cipher.suites" | RULES => {
            row.default != Some(value) && listeners.iter().all(is_plain)
        }
        _ => false,
    }
}
