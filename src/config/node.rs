//! Applies Kafka's settings for roles, quorums and listeners to a Hayase node, or says why they do
//! not apply.

use super::entries::{ConfigEntries, ConfigEntry, ConfigError, Warning};
use super::list::items;
use super::listeners::{self, Endpoint};
use super::table::BrokerConfig;

const MAX_CLUSTER_ID_BYTES: usize = 255;

/// Validates those settings, and removes the controller listeners from `config`'s lists.
pub(super) fn apply(
    config: &mut BrokerConfig,
    entries: &ConfigEntries,
    warnings: &mut Vec<Warning>,
) -> Result<(), ConfigError> {
    check_quorum(config, entries)?;
    let cluster_id = entries.effective.get("cluster.id");
    if let Some(entry) = cluster_id.filter(|it| it.value.len() > MAX_CLUSTER_ID_BYTES) {
        return Err(entry.error(format_args!(
            "an id has at most {MAX_CLUSTER_ID_BYTES} bytes"
        )));
    }
    let controllers = entries.effective.get("controller.listener.names");
    let is_controller = |endpoint: &Endpoint| {
        let mut names = controllers
            .into_iter()
            .flat_map(|entry| items(&entry.value));
        names.any(|name| name.eq_ignore_ascii_case(&endpoint.name))
    };
    config.listeners.retain(|listener| !is_controller(listener));
    config
        .advertised_listeners
        .retain(|listener| !is_controller(listener));
    let cause = entries.effective.get("listeners").or(controllers);
    if let Some(entry) = cause.filter(|_| config.listeners.is_empty()) {
        return Err(entry.error("this leaves no listener for clients"));
    }
    apply_advertised(config, entries, warnings)?;
    apply_inter_broker(config, entries)
}

fn apply_inter_broker(
    config: &mut BrokerConfig,
    entries: &ConfigEntries,
) -> Result<(), ConfigError> {
    let (Some(name), Some(entry)) = (
        &mut config.inter_broker_listener_name,
        entries.effective.get("inter.broker.listener.name"),
    ) else {
        return Ok(());
    };
    name.make_ascii_uppercase();
    if config.listeners.iter().any(|other| other.name == *name) {
        return Ok(());
    }
    let problem = format!("no listener for clients is named {name}");
    // Nothing fetches from a lone broker, whose listeners `--listen` may well have replaced.
    config.inter_broker_listener_name = None;
    match config.is_alone() {
        true => Ok(()),
        false => Err(entry.error(problem)),
    }
}

fn check_quorum(config: &BrokerConfig, entries: &ConfigEntries) -> Result<(), ConfigError> {
    let listed = |key| {
        entries
            .effective
            .get(key)
            .filter(|entry| items(&entry.value).count() > 0)
    };
    let roles = listed("process.roles");
    let has = |role| roles.is_none_or(|entry| items(&entry.value).any(|other| other == role));
    if let Some(entry) = roles.filter(|_| !has("broker")) {
        return Err(entry.error("every Hayase node is a broker; use broker,controller"));
    }
    if config.is_alone() {
        // Kafka's stock file names its own node here, and means a single broker.
        let needs_others =
            |entry: &&ConfigEntry| items(&entry.value).count() > 1 || !has("controller");
        return match listed("controller.quorum.bootstrap.servers").filter(needs_others) {
            Some(entry) => Err(entry.error(
                "Hayase finds its cluster by controller.quorum.voters; list the voters there, \
                 as ID@HOST:PORT",
            )),
            None => Ok(()),
        };
    }
    let node = config.node_id;
    match (roles, config.voter(node).is_some()) {
        (Some(entry), true) if !has("controller") => Err(entry.error(format_args!(
            "node {node} is in controller.quorum.voters; use broker,controller"
        ))),
        (Some(entry), false) if has("controller") => Err(entry.error(format_args!(
            "node {node} is not in controller.quorum.voters; use broker"
        ))),
        _ => Ok(()),
    }
}

fn apply_advertised(
    config: &mut BrokerConfig,
    entries: &ConfigEntries,
    warnings: &mut Vec<Warning>,
) -> Result<(), ConfigError> {
    let Some(entry) = entries.effective.get("advertised.listeners") else {
        return Ok(());
    };
    // With `server.properties --listen ...`, the file's addresses describe listeners that are gone.
    let moved = entries
        .effective
        .get("listeners")
        .is_some_and(|other| other.precedence > entry.precedence);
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
