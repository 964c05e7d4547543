//! The request that sets quotas.

use kafka_protocol::messages::AlterClientQuotasRequest;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};

use super::{message, text};

/// Entity types with their names. `None` is the default.
pub type QuotaEntity<'a> = &'a [(&'a str, Option<&'a str>)];

/// `None` removes a quota.
pub fn alter_quotas(
    entity: QuotaEntity,
    edits: &[(&str, Option<f64>)],
) -> AlterClientQuotasRequest {
    let parts = (entity.iter()).map(
        |(kind, name)| message!(EntityData; entity_type: text(kind), entity_name: name.map(text)),
    );
    let ops = edits.iter().map(|(key, value)| {
        message!(OpData; key: text(key), value: value.unwrap_or(0.0), remove: value.is_none())
    });
    let entry = message!(EntryData; entity: parts.collect(), ops: ops.collect());
    message!(AlterClientQuotasRequest; entries: vec![entry])
}
