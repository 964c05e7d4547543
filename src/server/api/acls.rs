//! Shared by the three ACL APIs: authorization, and the parsing of enum codes and filters.

use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use super::admin::{denied, invalid_request};
use crate::metadata::Refusal;
use crate::protocol::ErrorCode;
use crate::security::acl::{
    Filter, Operation, PatternFilter, PatternType, Permission, ResourceType,
};

/// The wildcard in each of a filter's four codes.
const ANY: i8 = 1;
const MATCH: i8 = 2;

pub(super) fn authorize(cx: &RequestContext, operation: Operation) -> Result<(), Refusal> {
    cx.authorize_cluster(operation).map_err(denied)?;
    if !cx.shard.config().has_authorizer() {
        let problem = "The broker has no authorizer. Set authorizer.class.name.";
        return Err(Refusal::new(ErrorCode::SecurityDisabled, problem));
    }
    Ok(())
}

/// `what` is the name of the field in the error message.
pub(super) fn parse_code<T>(what: &str, code: i8, read: fn(i8) -> Option<T>) -> Result<T, Refusal> {
    read(code).ok_or_else(|| invalid_request(format!("An ACL cannot have {what} {code}.")))
}

fn parse_code_or_any<T>(
    what: &str,
    code: i8,
    read: fn(i8) -> Option<T>,
) -> Result<Option<T>, Refusal> {
    (code != ANY)
        .then(|| parse_code(what, code, read))
        .transpose()
}

/// Takes the fields one by one, because DescribeAcls and DeleteAcls have different filter types.
pub(super) fn filter(
    [resource_type, pattern_type, operation, permission]: [i8; 4],
    texts: [Option<StrBytes>; 3],
) -> Result<Filter, Refusal> {
    let [name, principal, host] = texts.map(|text| text.map(|text| text.to_string()));
    Ok(Filter {
        resource_type: parse_code_or_any("resource type", resource_type, ResourceType::from_code)?,
        name,
        pattern: match pattern_type {
            ANY => PatternFilter::Any,
            MATCH => PatternFilter::Match,
            code => PatternFilter::Only(parse_code("pattern type", code, PatternType::from_code)?),
        },
        principal,
        host,
        operation: parse_code_or_any("operation", operation, Operation::from_code)?,
        permission: parse_code_or_any("permission type", permission, Permission::from_code)?,
    })
}
