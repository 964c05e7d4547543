//! DescribeClientQuotas: the entities that match a filter, with their quotas.

use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};

use super::RequestContext;
use super::admin::{self, invalid_request, string};
use super::alter_client_quotas::{CLIENT_ID, IP, USER, canonical_address};
use crate::metadata::{QuotaEntity, QuotaName, QuotaValues, Refusal};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const TYPES: [&str; 3] = [USER, CLIENT_ID, IP];

/// A filter's condition on one entity type.
#[derive(Default)]
enum EntityFilter {
    #[default]
    Unspecified,
    Any,
    Only(QuotaName),
}

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let allowed = (cx.authorize_cluster(Operation::DescribeConfigs)).map_err(admin::denied);
    let filter = allowed.and_then(|()| filter(&request.components));
    let (error_code, message) = admin::error_fields(&filter);
    let entries = filter.ok().map(|filter| {
        let matches = |(wanted, name): (&EntityFilter, Option<&QuotaName>)| match wanted {
            EntityFilter::Unspecified => !request.strict || name.is_none(),
            EntityFilter::Any => name.is_some(),
            EntityFilter::Only(only) => name == Some(only),
        };
        (cx.shard.image().quotas().iter())
            .filter(|(entity, _)| filter.iter().zip(names(entity)).all(matches))
            .map(|(entity, values)| entry(entity, values))
            .collect()
    });
    DescribeClientQuotasResponse::default()
        .with_error_code(error_code)
        .with_error_message(message)
        .with_entries(entries)
}

/// In the order of [`TYPES`].
fn names(entity: &QuotaEntity) -> [Option<&QuotaName>; 3] {
    [
        entity.user.as_ref(),
        entity.client_id.as_ref(),
        entity.ip.as_ref(),
    ]
}

fn filter(components: &[ComponentData]) -> Result<[EntityFilter; 3], Refusal> {
    let mut filter: [EntityFilter; 3] = Default::default();
    for component in components {
        let kind = component.entity_type.as_str();
        let Some(index) = TYPES.iter().position(|known| *known == kind) else {
            let code = match kind {
                "" => ErrorCode::InvalidRequest,
                _ => ErrorCode::UnsupportedVersion,
            };
            return Err(Refusal::new(code, "There is no such entity type."));
        };
        let wanted = match (component.match_type, component._match.as_deref()) {
            (0, Some(name)) => {
                let address = canonical_address(name).filter(|_| kind == IP);
                EntityFilter::Only(QuotaName::Named(address.unwrap_or(name.to_owned())))
            }
            (1, None) => EntityFilter::Only(QuotaName::Default),
            (2, None) => EntityFilter::Any,
            _ => {
                return Err(invalid_request(
                    "Only an exact match has a name, and it needs one.",
                ));
            }
        };
        let EntityFilter::Unspecified = std::mem::replace(&mut filter[index], wanted) else {
            return Err(invalid_request("The filter names one type twice."));
        };
    }
    match filter {
        [.., EntityFilter::Any | EntityFilter::Only(_)] if components.len() > 1 => Err(
            invalid_request("An address goes with no other entity type."),
        ),
        filter => Ok(filter),
    }
}

fn entry(entity: &QuotaEntity, values: &QuotaValues) -> EntryData {
    let parts = TYPES
        .into_iter()
        .zip(names(entity))
        .filter_map(|(kind, name)| {
            let name = match name? {
                QuotaName::Default => None,
                QuotaName::Named(name) => Some(string(name)),
            };
            let part = EntityData::default().with_entity_type(kind.into());
            Some(part.with_entity_name(name))
        });
    let value = |(key, value): (&String, &f64)| {
        ValueData::default()
            .with_key(string(key))
            .with_value(*value)
    };
    EntryData::default()
        .with_entity(parts.collect())
        .with_values(values.iter().map(value).collect())
}
