//! AlterClientQuotas: sets and removes the byte rates of users and client ids.

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, alter_client_quotas_response as response,
};

use super::RequestContext;
use super::admin::{self, invalid_request};
use crate::metadata::{Command, QuotaChange, QuotaEntity, QuotaName, Refusal};
use crate::security::acl::Operation;
use crate::security::quota::Direction;

pub(super) const USER: &str = "user";
pub(super) const CLIENT_ID: &str = "client-id";

pub(super) async fn handle(
    cx: &RequestContext,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let allowed = (cx.authorize_cluster(Operation::AlterConfigs)).map_err(admin::denied);
    let key = |entry: &EntryData| {
        let parts = entry.entity.iter();
        let mut parts =
            Vec::from_iter(parts.map(|it| (it.entity_type.clone(), it.entity_name.clone())));
        parts.sort();
        parts
    };
    let (entities, changes): (Vec<_>, _) = admin::reject_duplicates(request.entries, key)
        .into_iter()
        .map(|(entry, unique)| {
            let change = allowed.clone().and(unique).and_then(|()| change(&entry));
            (entry.entity, change)
        })
        .unzip();
    let command = |changes| Command::AlterQuotas {
        changes,
        validate_only: request.validate_only,
    };
    let results = admin::submit_changes(cx, changes, command).await;
    let entries = entities.into_iter().zip(results).map(|(entity, result)| {
        let (error_code, message) = admin::error_fields(&result);
        let echo = |part: EntityData| {
            response::EntityData::default()
                .with_entity_type(part.entity_type)
                .with_entity_name(part.entity_name)
        };
        response::EntryData::default()
            .with_error_code(error_code)
            .with_error_message(message)
            .with_entity(entity.into_iter().map(echo).collect())
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}

fn change(entry: &EntryData) -> Result<QuotaChange, Refusal> {
    let entity = entity(&entry.entity)?;
    let mut edits = Vec::new();
    for (op, unique) in admin::reject_duplicates(&entry.ops, |op| op.key.clone()) {
        unique?;
        edits.extend(edit(op)?);
    }
    Ok(QuotaChange { entity, edits })
}

fn entity(parts: &[EntityData]) -> Result<QuotaEntity, Refusal> {
    let (mut user, mut client_id) = (None, None);
    for part in parts {
        let slot = match part.entity_type.as_str() {
            USER => &mut user,
            CLIENT_ID => &mut client_id,
            _ => {
                return Err(invalid_request(
                    "Only a user or a client-id can have a quota.",
                ));
            }
        };
        let name = match part.entity_name.as_deref() {
            None => QuotaName::Default,
            Some("") => return Err(invalid_request("An entity's name cannot be empty.")),
            Some(name) => QuotaName::Named(name.to_owned()),
        };
        if slot.replace(name).is_some() {
            return Err(invalid_request("The entity names one type twice."));
        }
    }
    match parts {
        [] => Err(invalid_request("The entity names nothing.")),
        _ => Ok(QuotaEntity { user, client_id }),
    }
}

/// As in Kafka, removing a quota that cannot be set does nothing.
fn edit(op: &OpData) -> Result<Option<(String, Option<f64>)>, Refusal> {
    let keys = Direction::ALL.map(Direction::key);
    let is_rate = (1.0..=i64::MAX as f64).contains(&op.value) && op.value.fract() == 0.0;
    match (keys.contains(&op.key.as_str()), op.remove) {
        (false, true) => Ok(None),
        (false, false) => Err(invalid_request(format!(
            "The only quotas are {}.",
            keys.join(" and ")
        ))),
        (true, false) if !is_rate => Err(invalid_request("A rate is a whole number above 0.")),
        (true, remove) => Ok(Some((op.key.to_string(), (!remove).then_some(op.value)))),
    }
}
