//! The filters of DescribeAcls and DeleteAcls.

use serde::{Deserialize, Serialize};

use super::{Acl, Operation, PatternType, Permission, ResourceType};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PatternFilter {
    /// Patterns of either type that have exactly the filter's name.
    #[default]
    Any,
    /// Every pattern that matches a resource of the filter's name, including the wildcard and
    /// prefixes.
    Match,
    Only(PatternType),
}

/// A field that is `None` matches every ACL. In any other field, `*` is compared literally.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub resource_type: Option<ResourceType>,
    pub name: Option<String>,
    pub pattern: PatternFilter,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

impl Filter {
    pub(super) fn selects(&self, acl: &Acl) -> bool {
        fn passes<T: PartialEq>(wanted: &Option<T>, value: &T) -> bool {
            wanted.as_ref().is_none_or(|wanted| wanted == value)
        }
        let has_pattern = match self.pattern {
            PatternFilter::Any => passes(&self.name, &acl.name),
            PatternFilter::Match => self.name.as_ref().is_none_or(|name| acl.covers(name)),
            PatternFilter::Only(only) => acl.pattern_type == only && passes(&self.name, &acl.name),
        };
        has_pattern
            && passes(&self.resource_type, &acl.resource_type)
            && passes(&self.principal, &acl.principal)
            && passes(&self.host, &acl.host)
            && passes(&self.operation, &acl.operation)
            && passes(&self.permission, &acl.permission)
    }

    /// The type and name that every selected ACL has, if the filter fixes both.
    pub(super) fn resource(&self) -> Option<(ResourceType, &str)> {
        let name = (self.name.as_deref()).filter(|_| self.pattern != PatternFilter::Match);
        self.resource_type.zip(name)
    }
}
