//! Shared by the config APIs: resolving and authorizing a config resource, and altering it.

use kafka_protocol::protocol::StrBytes;

use super::{denied, invalid_request, reject_duplicates, submit_changes};
use crate::config::Edit;
use crate::metadata::{Command, ConfigChange, Refusal, Resource};
use crate::security::acl::Operation;
use crate::server::api::RequestContext;

/// Resolves a resource type and name, if the client is authorized for `operation` on that resource.
pub fn resource(
    cx: &RequestContext,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<Resource, Refusal> {
    const TOPIC: i8 = 2;
    const BROKER: i8 = 4;
    const GROUP: i8 = 32;
    let authorized = match kind {
        TOPIC => cx.authorize_topic(operation, name),
        GROUP => cx.authorize_group(operation, name),
        _ => cx.authorize_cluster(operation),
    };
    authorized.map_err(denied)?;
    let node = cx.shard.node_id();
    match kind {
        TOPIC => Ok(Resource::Topic(name.to_owned())),
        BROKER if name.is_empty() => Ok(Resource::Cluster),
        BROKER if name.parse() == Ok(node.0) => Ok(Resource::Broker(node)),
        BROKER => Err(invalid_request(format!(
            "Expected this broker's id, {node}, or an empty name."
        ))),
        GROUP => Err(invalid_request(
            "Groups have no settings of their own. The broker's group.consumer.* settings hold for all.",
        )),
        _ => Err(invalid_request("Only topics and brokers have settings.")),
    }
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
    let change = |ResourceEdits { kind, name, edits }| {
        let resource = resource(cx, Operation::AlterConfigs, kind, &name)?;
        let edits = reject_duplicates(edits, |(key, _)| key.clone()).into_iter();
        let edits = edits.map(|((key, edit), unique)| Ok((key.to_string(), unique.and(edit)?)));
        Ok(ConfigChange {
            resource,
            replace,
            edits: edits.collect::<Result<_, Refusal>>()?,
        })
    };
    let (keys, changes): (Vec<_>, _) = reject_duplicates(alterations, key)
        .into_iter()
        .map(|(alteration, unique)| (key(&alteration), unique.and_then(|()| change(alteration))))
        .unzip();
    let command = |changes| Command::AlterConfigs {
        changes,
        validate_only,
    };
    keys.into_iter()
        .zip(submit_changes(cx, changes, command).await)
}
