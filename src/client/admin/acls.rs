//! Access control lists. Only the command line uses these.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::DeleteAclsMatchingAcl;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};

use super::{Admin, AdminTarget, Effect, check_change};
use crate::client::Error;
use crate::client::engine::wire::text;
use crate::security::acl::{
    Acl, Filter, Operation, PatternFilter, PatternType, Permission, ResourceType,
};

const ANY: i8 = 1;
const MATCH: i8 = 2;

/// A filter, in either of the two types that have its fields.
macro_rules! to_wire {
    ($type:ty, $filter:expr) => {
        <$type>::default()
            .with_resource_type_filter($filter.resource_type.map_or(ANY, |it| it as i8))
            .with_resource_name_filter($filter.name.as_deref().map(text))
            .with_pattern_type_filter(match $filter.pattern {
                PatternFilter::Any => ANY,
                PatternFilter::Match => MATCH,
                PatternFilter::Only(pattern_type) => pattern_type as i8,
            })
            .with_principal_filter($filter.principal.as_deref().map(text))
            .with_host_filter($filter.host.as_deref().map(text))
            .with_operation($filter.operation.map_or(ANY, |it| it as i8))
            .with_permission_type($filter.permission.map_or(ANY, |it| it as i8))
    };
}

/// An ACL, from the parts of a reply that hold its resource and the rest.
macro_rules! from_wire {
    ($resource:ident, $entry:ident) => {
        Acl {
            resource_type: known(ResourceType::from_code($resource.resource_type))?,
            name: $resource.resource_name.to_string(),
            pattern_type: known(PatternType::from_code($resource.pattern_type))?,
            principal: $entry.principal.to_string(),
            host: $entry.host.to_string(),
            operation: known(Operation::from_code($entry.operation))?,
            permission: known(Permission::from_code($entry.permission_type))?,
        }
    };
}

fn known<T>(value: Option<T>) -> Result<T, Error> {
    value.ok_or_else(|| Error::protocol("the broker has an ACL of a kind that is not known here"))
}

impl Admin {
    pub(crate) fn acls(&mut self, filter: &Filter) -> Result<Vec<Acl>, Error> {
        let request = to_wire!(DescribeAclsRequest, filter);
        self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            Error::check(reply.error_code, reply.error_message.as_deref())?;
            let mut acls = Vec::new();
            for resource in &reply.resources {
                for entry in &resource.acls {
                    acls.push(from_wire!(resource, entry));
                }
            }
            Ok(acls)
        })
    }

    /// An ACL that exists already is not an error. After an error, some of the ACLs may have been
    /// created.
    pub(crate) fn create_acls(&mut self, acls: &[Acl]) -> Result<(), Error> {
        let creations = acls.iter().map(|acl| {
            AclCreation::default()
                .with_resource_type(acl.resource_type as i8)
                .with_resource_name(text(&acl.name))
                .with_resource_pattern_type(acl.pattern_type as i8)
                .with_principal(text(&acl.principal))
                .with_host(text(&acl.host))
                .with_operation(acl.operation as i8)
                .with_permission_type(acl.permission as i8)
        });
        let request = CreateAclsRequest::default().with_creations(creations.collect());
        self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            (reply.results.iter())
                .try_for_each(|each| check_change(each.error_code, each.error_message.as_deref()))
        })
    }

    /// Adds to `deleted` what each attempt deleted, even if it then fails.
    pub(crate) fn delete_acls(
        &mut self,
        filters: &[Filter],
        deleted: &mut Vec<Acl>,
    ) -> Result<(), Error> {
        let filters = filters.iter().map(|each| to_wire!(DeleteAclsFilter, each));
        let request = DeleteAclsRequest::default().with_filters(filters.collect());
        self.call(AdminTarget::Any, Effect::NotIdempotent, &request, |reply| {
            let mut errors = Vec::new();
            for result in &reply.filter_results {
                errors
                    .extend(check_change(result.error_code, result.error_message.as_deref()).err());
                for each in &result.matching_acls {
                    match deleted_acl(each) {
                        Ok(acl) => deleted.push(acl),
                        Err(error) => errors.push(error),
                    }
                }
            }
            // An error with an unknown outcome takes precedence over a definite one.
            let first_error = errors.into_iter().min_by_key(|it| !it.outcome_unknown());
            first_error.map_or(Ok(()), Err)
        })
    }
}

fn deleted_acl(entry: &DeleteAclsMatchingAcl) -> Result<Acl, Error> {
    check_change(entry.error_code, entry.error_message.as_deref())?;
    Ok(from_wire!(entry, entry))
}
