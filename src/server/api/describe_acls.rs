//! DescribeAcls: the ACLs that match a filter, grouped by resource pattern.

use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};

use super::admin::{self, string};
use super::{RequestContext, acls};
use crate::runtime;
use crate::security::acl::{Acl, Operation};

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let codes = [
        request.resource_type_filter,
        request.pattern_type_filter,
        request.operation,
        request.permission_type,
    ];
    let texts = [
        request.resource_name_filter,
        request.principal_filter,
        request.host_filter,
    ];
    let filter = acls::authorize(cx, Operation::Describe).and_then(|()| acls::filter(codes, texts));
    let (error_code, message) = admin::error_fields(&filter);
    let mut response = DescribeAclsResponse::default()
        .with_error_code(error_code)
        .with_error_message(message);
    let Ok(filter) = filter else { return response };
    let image = cx.shard.image();
    let selected = image.acls().select(&filter);
    for alike in selected.chunk_by(|a, b| pattern(a) == pattern(b)) {
        let (resource_type, name, pattern_type) = pattern(alike[0]);
        let entries = alike.iter().map(|acl| {
            AclDescription::default()
                .with_principal(string(&*acl.principal))
                .with_host(string(&*acl.host))
                .with_operation(acl.operation as i8)
                .with_permission_type(acl.permission as i8)
        });
        let resource = DescribeAclsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(string(name))
            .with_pattern_type(pattern_type);
        response
            .resources
            .push(resource.with_acls(entries.collect()));
        runtime::yield_if_needed().await;
    }
    response
}

fn pattern(acl: &Acl) -> (i8, &str, i8) {
    (acl.resource_type as i8, &acl.name, acl.pattern_type as i8)
}
