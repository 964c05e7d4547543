//! AlterClientQuotas: sets and removes the quotas of users, client ids and addresses.

use std::net::IpAddr;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, alter_client_quotas_response as response,
};

use super::RequestContext;
use super::admin::{self, invalid_request};
use crate::metadata::{Command, QuotaChange, QuotaEntity, QuotaName, Refusal};
use crate::security::acl::Operation;
use crate::security::quota::QuotaKind;

pub(super) const USER: &str = "user";
pub(super) const CLIENT_ID: &str = "client-id";
pub(super) const IP: &str = "ip";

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
            let change = allowed
                .clone()
                .and(unique)
                .and_then(|()| change(cx, &entry));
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

fn change(cx: &RequestContext, entry: &EntryData) -> Result<QuotaChange, Refusal> {
    let entity = entity(&entry.entity)?;
    if entity.ip.is_some() {
        admin::require_format_2(cx)?;
    }
    let mut edits = Vec::new();
    for (op, unique) in admin::reject_duplicates(&entry.ops, |op| op.key.clone()) {
        unique?;
        edits.extend(edit(op, entity.ip.is_some())?);
    }
    Ok(QuotaChange { entity, edits })
}

fn entity(parts: &[EntityData]) -> Result<QuotaEntity, Refusal> {
    let mut entity = QuotaEntity::default();
    for part in parts {
        let slot = match part.entity_type.as_str() {
            USER => &mut entity.user,
            CLIENT_ID => &mut entity.client_id,
            IP => &mut entity.ip,
            _ => {
                return Err(invalid_request(
                    "Only a user, a client-id or an ip can have a quota.",
                ));
            }
        };
        let name = match part.entity_name.as_deref() {
            None => QuotaName::Default,
            Some("") => return Err(invalid_request("An entity's name cannot be empty.")),
            Some(address) if part.entity_type.as_str() == IP => QuotaName::Named(
                canonical_address(address)
                    .ok_or_else(|| invalid_request("That is no IP address."))?,
            ),
            Some(name) => QuotaName::Named(name.to_owned()),
        };
        if slot.replace(name).is_some() {
            return Err(invalid_request("The entity names one type twice."));
        }
    }
    match parts {
        [] => Err(invalid_request("The entity names nothing.")),
        [_, _, ..] if entity.ip.is_some() => Err(invalid_request(
            "An address goes with no other entity type.",
        )),
        _ => Ok(entity),
    }
}

/// As a connection's address is written.
pub(super) fn canonical_address(text: &str) -> Option<String> {
    let address = text.trim_matches(['[', ']']).parse::<IpAddr>().ok()?;
    Some(address.to_canonical().to_string())
}

/// As in Kafka, removing a quota that cannot be set does nothing.
fn edit(op: &OpData, is_for_address: bool) -> Result<Option<(String, Option<f64>)>, Refusal> {
    let kinds = QuotaKind::ALL.into_iter();
    let kinds = kinds.filter(|kind| is_for_address == (*kind == QuotaKind::Connections));
    let largest_whole = match kinds.clone().find(|kind| kind.key() == op.key.as_str()) {
        None if op.remove => return Ok(None),
        None => {
            let keys = Vec::from_iter(kinds.map(QuotaKind::key)).join(", ");
            return Err(invalid_request(format!(
                "The quotas of this entity are: {keys}."
            )));
        }
        Some(_) if op.remove => return Ok(Some((op.key.to_string(), None))),
        Some(QuotaKind::Produce | QuotaKind::Fetch) => Some(i64::MAX as f64),
        Some(QuotaKind::Connections) => Some(i32::MAX.into()),
        Some(QuotaKind::RequestTime | QuotaKind::Mutations) => None,
    };
    match largest_whole {
        Some(largest) if !(1.0..=largest).contains(&op.value) || op.value.fract() != 0.0 => {
            Err(invalid_request("This rate is a whole number above 0."))
        }
        _ if op.value > 0.0 && op.value.is_finite() => {
            Ok(Some((op.key.to_string(), Some(op.value))))
        }
        _ => Err(invalid_request("A quota is a number above 0.")),
    }
}
