//! DeleteAcls: deletes the ACLs that match each filter, and returns them.

use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};

use super::admin::{self, string};
use super::{RequestContext, acls};
use crate::metadata::{Command, Outcome};
use crate::security::acl::{Acl, Operation};

pub(super) async fn handle(cx: &RequestContext, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let authorized = acls::authorize(cx, Operation::Alter);
    let filters = request.filters.into_iter().map(|it| {
        authorized.clone()?;
        acls::filter(
            [
                it.resource_type_filter,
                it.pattern_type_filter,
                it.operation,
                it.permission_type,
            ],
            [it.resource_name_filter, it.principal_filter, it.host_filter],
        )
    });
    let results = admin::submit_each(cx, filters.collect(), Command::DeleteAcls, |it| match it {
        Outcome::DeletedAcls(results) => results,
        _ => Vec::new(),
    });
    let replies = results.await.into_iter().map(|result| {
        let (error_code, message) = admin::error_fields(&result);
        DeleteAclsFilterResult::default()
            .with_error_code(error_code)
            .with_error_message(message)
            .with_matching_acls(result.into_iter().flatten().map(to_wire).collect())
    });
    DeleteAclsResponse::default().with_filter_results(replies.collect())
}

fn to_wire(acl: Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource_type as i8)
        .with_resource_name(string(acl.name))
        .with_pattern_type(acl.pattern_type as i8)
        .with_principal(string(acl.principal))
        .with_host(string(acl.host))
        .with_operation(acl.operation as i8)
        .with_permission_type(acl.permission as i8)
}
