//! Applies Kafka's settings for roles, quorums and listeners to a Hayase node, or says why they do
//! not apply.

use super::entries::{ConfigEntries, ConfigError, Findings, Warning};
use super::list::items;
use super::listeners::{self, Endpoint};
use super::table::{BrokerConfig, DRAINED_BROKERS};

const MAX_CLUSTER_ID_BYTES: usize = 255;

/// Validates those settings, and removes the controller listeners from `config`'s lists. Returns whether
/// the listeners are fit for further checks.
pub(super) fn apply(
    config: &mut BrokerConfig,
    entries: &ConfigEntries,
    findings: &mut Findings,
) -> bool {
    if config.names_only_itself() || !config.controller_quorum_voters.is_empty() {
        config.controller_quorum_bootstrap_servers = None;
    }
    findings.note(check_quorum(config, entries));
    let cordoned = entries.effective.get("cordoned.log.dirs");
    if let (Some(entry), Err(problem)) = (cordoned, config.check_cordoned_dirs()) {
        findings.refuse(entry.error(problem));
    }
    if let Some(entry) = entries.effective.get(DRAINED_BROKERS) {
        findings
            .refuse(entry.error("the cluster's metadata keeps this; use `hayase cluster drain`"));
    }
    let cluster_id = entries.effective.get("cluster.id");
    if let Some(entry) = cluster_id.filter(|it| it.value.len() > MAX_CLUSTER_ID_BYTES) {
        findings.refuse(entry.error(format_args!(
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
    let given = entries.effective.get("listeners");
    if !config.is_broker() {
        if let Some(entry) = given.filter(|_| !config.listeners.is_empty()) {
            let problem =
                "a node with the role controller alone has only controller.listener.names";
            findings.refuse(entry.error(problem));
        }
        (config.listeners, config.advertised_listeners) = Default::default();
        config.inter_broker_listener_name = None;
        return true;
    }
    if let Some(entry) = given
        .or(controllers)
        .filter(|_| config.listeners.is_empty())
    {
        findings.refuse(entry.error("this leaves no listener for clients"));
        return false;
    }
    let advertised = apply_advertised(config, entries, &mut findings.warnings);
    findings.note(advertised);
    findings.note(apply_inter_broker(config, entries));
    true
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
    let roles = entries.effective.get("process.roles");
    let Some(roles) = roles.filter(|entry| items(&entry.value).count() > 0) else {
        return Ok(());
    };
    let (node, is_controller) = (config.node_id, config.has_role("controller"));
    let has_voters = !config.controller_quorum_voters.is_empty();
    Err(match config.voter(node).is_some() {
        _ if !config.is_broker() && config.is_alone() => roles.error(
            "a controller needs controller.quorum.voters or controller.quorum.bootstrap.servers",
        ),
        _ if is_controller
            && config.has_dynamic_quorum()
            && !config.has_fixed_controller_port() =>
        {
            roles.error(
                "a controller needs one of controller.listener.names in listeners, with a port",
            )
        }
        true if !is_controller => roles.error(format_args!(
            "node {node} is in controller.quorum.voters; use broker,controller"
        )),
        false if is_controller && has_voters => roles.error(format_args!(
            "node {node} is not in controller.quorum.voters; use broker"
        )),
        _ => return Ok(()),
    })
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
