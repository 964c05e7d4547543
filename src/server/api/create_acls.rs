//! CreateAcls. An ACL that exists already counts as created.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::{CreateAclsRequest, CreateAclsResponse};

use super::acls::{self, parse_code};
use super::{RequestContext, admin};
use crate::metadata::{Command, Refusal};
use crate::security::acl::{Acl, Operation, PatternType, Permission, ResourceType};

pub(super) async fn handle(cx: &RequestContext, request: CreateAclsRequest) -> CreateAclsResponse {
    let authorized = acls::authorize(cx, Operation::Alter);
    let asked = (request.creations.iter()).map(|it| authorized.clone().and_then(|()| read(it)));
    let results = admin::submit_changes(cx, asked.collect(), Command::CreateAcls).await;
    let replies = results.iter().map(|result| {
        let (error_code, message) = admin::error_fields(result);
        AclCreationResult::default()
            .with_error_code(error_code)
            .with_error_message(message)
    });
    CreateAclsResponse::default().with_results(replies.collect())
}

fn read(asked: &AclCreation) -> Result<Acl, Refusal> {
    Ok(Acl {
        resource_type: parse_code(
            "resource type",
            asked.resource_type,
            ResourceType::from_code,
        )?,
        name: asked.resource_name.to_string(),
        pattern_type: parse_code(
            "pattern type",
            asked.resource_pattern_type,
            PatternType::from_code,
        )?,
        principal: asked.principal.to_string(),
        host: asked.host.to_string(),
        operation: parse_code("operation", asked.operation, Operation::from_code)?,
        permission: parse_code(
            "permission type",
            asked.permission_type,
            Permission::from_code,
        )?,
    })
}
