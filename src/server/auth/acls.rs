//! Checks an operation against the ACLs, and turns a denial into Kafka's error code.

use super::denials;
use crate::metadata::ClusterImage;
use crate::protocol::{ErrorCode, TopicRef};
use crate::security::acl::{Authorizer, Operation, ResourceType};
use crate::server::view::{HostedTopic, View};

/// A denial is logged and counted.
pub fn authorize(
    authorizer: &Authorizer,
    image: &ClusterImage,
    operation: Operation,
    kind: ResourceType,
    name: &str,
) -> Result<(), ErrorCode> {
    if authorizer.allows(image.acls(), operation, kind, name) {
        return Ok(());
    }
    denials::log_denial(
        &authorizer.principal,
        authorizer.host,
        operation,
        kind,
        name,
    );
    Err(match kind {
        ResourceType::Topic => ErrorCode::TopicAuthorizationFailed,
        ResourceType::Group => ErrorCode::GroupAuthorizationFailed,
        ResourceType::TransactionalId => ErrorCode::TransactionalIdAuthorizationFailed,
        _ => ErrorCode::ClusterAuthorizationFailed,
    })
}

/// [`View::topic`] with an ACL check. An unknown topic id is reported as such, since ids are not
/// secret.
#[inline]
pub fn authorized_topic<'a>(
    view: &'a View,
    authorizer: Option<&Authorizer>,
    operation: Operation,
    topic: &TopicRef,
) -> Result<&'a HostedTopic, ErrorCode> {
    let found = view.topic(topic);
    if let Some(authorizer) = authorizer {
        let name = match topic {
            TopicRef::Name(name) => name.as_str(),
            TopicRef::Id(_) => &*found?.topic.name,
        };
        authorize(
            authorizer,
            &view.image,
            operation,
            ResourceType::Topic,
            name,
        )?;
    }
    found
}
