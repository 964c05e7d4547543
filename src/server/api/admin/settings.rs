//! Shared by the config APIs: resolving and authorizing a config resource, and altering it.

use kafka_protocol::protocol::StrBytes;

use super::{denied, invalid_request, reject_duplicates, require_format_2, submit_changes};
use crate::config::{AUTO_REBALANCE, DRAINED_BROKERS, Edit};
use crate::metadata::{Command, ConfigChange, Refusal, Resource};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;
use crate::server::api::{RequestContext, audit};
use crate::server::reconfigure;
use crate::{log_levels, runtime};

/// Kafka's numbers for the kinds of resource.
pub mod kinds {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
    pub const BROKER_LOGGER: i8 = 8;
    pub const CLIENT_METRICS: i8 = 16;
    pub const GROUP: i8 = 32;
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum ConfigResource {
    Stored(Resource),
    /// This broker's log levels, which last until it stops.
    Loggers,
}

/// Resolves a resource type and name, if the client is authorized for `operation` on that resource.
pub fn resource(
    cx: &RequestContext,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<ConfigResource, Refusal> {
    use kinds::*;
    let authorized = match kind {
        TOPIC => cx.authorize_topic(operation, name),
        GROUP => cx.authorize_group(operation, name),
        _ => cx.authorize_cluster(operation),
    };
    authorized.map_err(denied)?;
    let node = cx.shard.node_id();
    let is_own = name.parse() == Ok(node.0);
    Ok(ConfigResource::Stored(match kind {
        TOPIC => Resource::Topic(name.to_owned()),
        GROUP if name.is_empty() => return Err(invalid_request("A group needs a name.")),
        GROUP => Resource::Group(name.to_owned()),
        BROKER if name.is_empty() => Resource::Cluster,
        BROKER if is_own => Resource::Broker(node),
        BROKER_LOGGER if is_own => return Ok(ConfigResource::Loggers),
        BROKER | BROKER_LOGGER => {
            return Err(invalid_request(format!(
                "Expected this broker's id, {node}."
            )));
        }
        CLIENT_METRICS => return Err(invalid_request("Hayase collects no metrics from clients.")),
        _ => return Err(invalid_request("There is no such kind of resource.")),
    }))
}

/// One resource of an AlterConfigs or IncrementalAlterConfigs request.
pub struct ResourceEdits {
    pub kind: i8,
    pub name: StrBytes,
    pub edits: Vec<(StrBytes, Result<Edit, Refusal>)>,
}

/// The value of an edit that needs one.
pub fn required(value: Option<StrBytes>) -> Result<String, Refusal> {
    value
        .map(|value| value.to_string())
        .ok_or_else(|| invalid_request("A value cannot be null."))
}

/// Applies each alteration atomically. Returns each resource's type, name and result.
pub async fn alter(
    cx: &RequestContext,
    alterations: impl Iterator<Item = ResourceEdits>,
    replace: bool,
    validate_only: bool,
) -> impl Iterator<Item = ((i8, StrBytes), Result<(), Refusal>)> {
    let key = |alteration: &ResourceEdits| (alteration.kind, alteration.name.clone());
    let (mut keys, mut changes, mut done) = (Vec::new(), Vec::new(), Vec::new());
    for (alteration, unique) in reject_duplicates(alterations, key) {
        let key = key(&alteration);
        let prepared = async {
            unique?;
            prepare(cx, alteration, replace, validate_only).await
        };
        match prepared.await.transpose() {
            None => done.push((key, Ok(()))),
            Some(change) => {
                keys.push(key);
                changes.push(change);
            }
        }
    }
    let command = |changes| Command::AlterConfigs {
        changes,
        validate_only,
    };
    let results = submit_changes(cx, changes, command).await;
    keys.into_iter().zip(results).chain(done)
}

/// The change for the controller, or `None` if this broker has made it.
async fn prepare(
    cx: &RequestContext,
    ResourceEdits { kind, name, edits }: ResourceEdits,
    replace: bool,
    validate_only: bool,
) -> Result<Option<ConfigChange>, Refusal> {
    let resource = resource(cx, Operation::AlterConfigs, kind, &name)?;
    let edits = reject_duplicates(edits, |(key, _)| key.clone()).into_iter();
    let edits = edits.map(|((key, edit), unique)| Ok((key.to_string(), unique.and(edit)?)));
    let edits: Vec<_> = edits.collect::<Result<_, Refusal>>()?;
    let ConfigResource::Stored(resource) = resource else {
        return change_log_levels(cx, &edits, replace, validate_only).map(|()| None);
    };
    let change = ConfigChange {
        resource,
        replace,
        edits,
    };
    match change.resource {
        Resource::Topic(_) => {}
        Resource::Group(_) => require_format_2(cx)?,
        Resource::Broker(_) | Resource::Cluster => {
            // A controller of an earlier release would ignore these.
            let is_new = |key: &str| [AUTO_REBALANCE, DRAINED_BROKERS].contains(&key);
            if change.edits.iter().any(|(key, _)| is_new(key)) {
                require_format_2(cx)?;
            }
            // Only this broker can tell whether it has the files and the listeners.
            let (node, image) = (cx.shard.node.clone(), cx.shard.image());
            let config = change.config_after(&image)?;
            // Without ACLs anyone may change settings, and must not become a node by a trust store.
            if !config.has_authorizer() && reconfigure::changes_stores(image.local(), &config) {
                cx.authorize_operator().map_err(super::needs_super_user)?;
            }
            let check = move || reconfigure::check(&node, image.local(), &config);
            runtime::unblock(check).await.map_err(invalid_request)?;
        }
    }
    Ok(Some(change))
}

fn change_log_levels(
    cx: &RequestContext,
    edits: &[(String, Edit)],
    replace: bool,
    validate_only: bool,
) -> Result<(), Refusal> {
    let changes = edits.iter().map(|(logger, edit)| match edit {
        Edit::Set(level) if !replace => Ok((&**logger, Some(&**level))),
        Edit::Delete => Ok((&**logger, None)),
        _ => Err(invalid_request(
            "A log level can only be set or deleted, by IncrementalAlterConfigs.",
        )),
    });
    let changes = changes.collect::<Result<Vec<_>, _>>()?;
    let code = match changes.contains(&(log_levels::ROOT, None)) {
        true => ErrorCode::InvalidRequest,
        false => ErrorCode::InvalidConfig,
    };
    log_levels::change(&changes, true).map_err(|problem| Refusal::new(code, problem))?;
    if !validate_only {
        audit::change_log_levels(cx, edits, || _ = log_levels::change(&changes, false));
    }
    Ok(())
}
