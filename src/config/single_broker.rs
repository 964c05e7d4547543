//! Fits Kafka's settings for roles, quorums, listeners and security to one plaintext broker, or
//! says why they do not fit.

use super::listeners::{self, Endpoint};
use super::load::{ConfigError, Entries, Entry, Warning};
use super::setting::items;
use super::table::BrokerConfig;

const PROTOCOLS: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];
const NO_CLUSTERS: &str = "Hayase runs as a single broker, and cannot form or join a cluster";

/// Refuses `entry`, read as `key`, if Kafka would protect something with it.
///
/// The `ssl.*` and `sasl.*` keys take effect only through a listener, and are judged there.
pub(super) fn check_security(key: &str, entry: &Entry) -> Result<(), ConfigError> {
    let value = entry.value.trim();
    let missing = match key {
        _ if value.is_empty() => return Ok(()),
        "authorizer.class.name" => "access control",
        "create.topic.policy.class.name" | "alter.config.policy.class.name" => "policy plug-ins",
        "security.inter.broker.protocol" if !value.eq_ignore_ascii_case("PLAINTEXT") => {
            "TLS or SASL"
        }
        _ => return Ok(()),
    };
    Err(entry.error(format_args!(
        "Hayase has no {missing}; remove this setting to run without that protection"
    )))
}

/// Leaves in `config` only the listeners that clients use.
pub(super) fn settle(
    config: &mut BrokerConfig,
    entries: &Entries,
    warnings: &mut Vec<Warning>,
) -> Result<(), ConfigError> {
    check_quorum(config, entries)?;
    let controllers = entries.winners.get("controller.listener.names");
    let is_controller = |endpoint: &Endpoint| {
        let mut names = controllers
            .into_iter()
            .flat_map(|entry| items(&entry.value));
        names.any(|name| name.eq_ignore_ascii_case(&endpoint.name))
    };
    check_protocols(config, entries, is_controller)?;
    config.listeners.retain(|listener| !is_controller(listener));
    config
        .advertised_listeners
        .retain(|listener| !is_controller(listener));
    let blamed = entries.winners.get("listeners").or(controllers);
    if let Some(entry) = blamed.filter(|_| config.listeners.is_empty()) {
        return Err(entry.error("this leaves no listener for clients"));
    }
    settle_advertised(config, entries, warnings)?;

    for (key, factor) in [
        (
            "default.replication.factor",
            config.default_replication_factor,
        ),
        (
            "offsets.topic.replication.factor",
            config.offsets_topic_replication_factor,
        ),
    ] {
        if let Some(entry) = entries.winners.get(key).filter(|_| factor > 1) {
            warnings.push(entry.warning(format_args!(
                "a single broker cannot create topics with {factor} replicas; set this to 1"
            )));
        }
    }
    Ok(())
}

fn check_quorum(config: &BrokerConfig, entries: &Entries) -> Result<(), ConfigError> {
    let listed = |key| {
        entries
            .winners
            .get(key)
            .filter(|entry| items(&entry.value).count() > 0)
    };
    let voters = listed("controller.quorum.voters");
    let servers = listed("controller.quorum.bootstrap.servers");
    for entry in voters.iter().chain(&servers) {
        let nodes = items(&entry.value).count();
        if nodes > 1 {
            return Err(entry.error(format_args!("this names {nodes} nodes, but {NO_CLUSTERS}")));
        }
    }
    if let Some(entry) = voters {
        let voter = items(&entry.value)
            .next()
            .and_then(|voter| voter.split_once('@'));
        let id = voter
            .filter(|(_, address)| listeners::parse(&format!("VOTER://{address}")).is_ok())
            .and_then(|(id, _)| id.parse::<i32>().ok())
            .ok_or_else(|| entry.error("expected ID@HOST:PORT"))?;
        if id != config.node_id.0 {
            return Err(entry.error(format_args!(
                "the voter is node {id} and this is node {}, but {NO_CLUSTERS}",
                config.node_id
            )));
        }
    }
    if let Some(entry) = listed("process.roles") {
        let has = |role| items(&entry.value).any(|other| other == role);
        if !has("broker") || (!has("controller") && voters.or(servers).is_some()) {
            return Err(entry.error(format_args!("{NO_CLUSTERS}; use broker,controller")));
        }
    }
    Ok(())
}

fn check_protocols(
    config: &BrokerConfig,
    entries: &Entries,
    is_controller: impl Fn(&Endpoint) -> bool,
) -> Result<(), ConfigError> {
    let mut mapped = Vec::new();
    if let Some(entry) = entries.winners.get("listener.security.protocol.map") {
        for item in items(&entry.value) {
            let pair = item.split_once(':').and_then(|(name, protocol)| {
                let known = |known: &&str| known.eq_ignore_ascii_case(protocol.trim());
                Some((name.trim(), PROTOCOLS.into_iter().find(known)?, entry))
            });
            mapped.push(pair.ok_or_else(|| {
                let protocols = PROTOCOLS.join(", ");
                entry.error(format_args!(
                    "{item:?} is not NAME:PROTOCOL with one of {protocols}"
                ))
            })?);
        }
    }
    for listener in &config.listeners {
        let name = &listener.name;
        let mapping = mapped
            .iter()
            .rfind(|(other, ..)| other.eq_ignore_ascii_case(name));
        let named = entries.winners.get("listeners");
        let Some(entry) = named.or(mapping.map(|&(.., entry)| entry)) else {
            continue;
        };
        let protocol = mapping.map(|&(_, protocol, _)| protocol);
        match protocol.or(PROTOCOLS.into_iter().find(|protocol| protocol == name)) {
            Some("PLAINTEXT") => {}
            None if is_controller(listener) => {}
            None => {
                return Err(entry.error(format_args!(
                    "listener {name} has no protocol; add {name}:PLAINTEXT to \
                     listener.security.protocol.map"
                )));
            }
            Some(protocol) => {
                return Err(entry.error(format_args!(
                    "listener {name} uses {protocol}, but Hayase has no TLS or SASL, and will not \
                     serve it unprotected; use a PLAINTEXT listener"
                )));
            }
        }
    }
    Ok(())
}

fn settle_advertised(
    config: &mut BrokerConfig,
    entries: &Entries,
    warnings: &mut Vec<Warning>,
) -> Result<(), ConfigError> {
    let Some(entry) = entries.winners.get("advertised.listeners") else {
        return Ok(());
    };
    // With `server.properties --listen ...`, the file's addresses describe listeners that are gone.
    let moved = entries
        .winners
        .get("listeners")
        .is_some_and(|other| other.rank > entry.rank);
    let before = entries.replaced.get("listeners").filter(|_| moved);
    let before = before
        .and_then(|entry| listeners::parse(&entry.value).ok())
        .unwrap_or_default();

    let mut kept = Vec::new();
    for mut advertised in std::mem::take(&mut config.advertised_listeners) {
        if advertised.is_wildcard() && !advertised.host.is_empty() {
            return Err(entry.error(format_args!(
                "clients cannot connect to {}; give a name or address that they can reach",
                advertised.host
            )));
        }
        let same_name = |other: &&Endpoint| other.name == advertised.name;
        match (
            config.listeners.iter().find(same_name),
            before.iter().find(same_name),
        ) {
            (None, Some(_)) => continue,
            (None, None) => {
                return Err(entry.error(format_args!("no listener is named {}", advertised.name)));
            }
            (Some(now), Some(before))
                if advertised.port == before.port && now.port != before.port =>
            {
                warnings.push(entry.warning(format_args!(
                    "listener {} has moved from port {}, so its new port is advertised",
                    now.name, before.port
                )));
                advertised.port = now.port;
            }
            (Some(_), _) => {}
        }
        kept.push(advertised);
    }
    config.advertised_listeners = kept;
    Ok(())
}
