//! Client quotas. Only the command line uses these.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};

use super::{Admin, AdminTarget, Effect, only};
use crate::client::Error;
use crate::client::engine::wire::text;

const MATCH_NAME: i8 = 0;
const MATCH_DEFAULT: i8 = 1;

/// A name for each entity type, such as `user`. `None` is that type's default.
pub(crate) type QuotaEntity = BTreeMap<String, Option<String>>;

pub(crate) struct Quota {
    pub entity: QuotaEntity,
    pub values: BTreeMap<String, f64>,
}

impl Admin {
    /// The quotas of the entities that include `filter`, in order.
    pub(crate) fn quotas(&mut self, filter: &QuotaEntity) -> Result<Vec<Quota>, Error> {
        let components = filter.iter().map(|(kind, name)| {
            ComponentData::default()
                .with_entity_type(text(kind))
                .with_match_type(if name.is_some() {
                    MATCH_NAME
                } else {
                    MATCH_DEFAULT
                })
                .with_match(name.as_deref().map(text))
        });
        let request = DescribeClientQuotasRequest::default().with_components(components.collect());
        let entries = self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            Error::check(reply.error_code, reply.error_message.as_deref()).map(|()| reply.entries)
        })?;
        let mut quotas = Vec::from_iter(entries.into_iter().flatten().map(|entry| {
            Quota {
                entity: (entry.entity.into_iter())
                    .map(|it| {
                        (
                            it.entity_type.to_string(),
                            it.entity_name.map(|name| name.to_string()),
                        )
                    })
                    .collect(),
                values: (entry.values.iter())
                    .map(|it| (it.key.to_string(), it.value))
                    .collect(),
            }
        }));
        quotas.sort_by(|a, b| a.entity.cmp(&b.entity));
        Ok(quotas)
    }

    /// A value of `None` removes that quota.
    pub(crate) fn alter_quotas(
        &mut self,
        entity: &QuotaEntity,
        changes: &[(String, Option<f64>)],
    ) -> Result<(), Error> {
        let entity = entity.iter().map(|(kind, name)| {
            EntityData::default()
                .with_entity_type(text(kind))
                .with_entity_name(name.as_deref().map(text))
        });
        let operations = changes.iter().map(|(key, value)| {
            OpData::default()
                .with_key(text(key))
                .with_value(value.unwrap_or_default())
                .with_remove(value.is_none())
        });
        let entry = EntryData::default()
            .with_entity(entity.collect())
            .with_ops(operations.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        self.call(
            AdminTarget::Controller,
            Effect::Idempotent,
            &request,
            |reply| {
                only(reply.entries)
                    .and_then(|it| Error::check(it.error_code, it.error_message.as_deref()))
            },
        )
    }
}
