//! Access control lists, with the meaning that Kafka's `StandardAuthorizer` gives them. No I/O.
//!
//! An [`Acl`] allows or denies one operation on some resources to a principal on some hosts.
//! [`Acls`] holds the cluster's ACLs, and an [`Authorizer`] checks one client against them.

mod authorizer;
mod filter;
mod hosts;
mod set;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::authorizer::Authorizer;
pub use self::filter::{Filter, PatternFilter};
pub use self::hosts::Hosts;
pub use self::set::Acls;

/// The one resource of type [`ResourceType::Cluster`].
pub const CLUSTER: &str = "kafka-cluster";
/// As a literal resource name, a user name or a host, this matches all.
const WILDCARD: &str = "*";

/// Declares an enum whose variants have Kafka's numbers, on the wire and on disk.
macro_rules! coded {
    ($(#[$meta:meta])* enum $name:ident { $($variant:ident = $code:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($variant = $code,)*
        }

        impl $name {
            pub fn from_code(code: i8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

coded! {
    /// No request here checks DelegationToken or User, but tools that copy ACLs between clusters
    /// create them.
    enum ResourceType {
        Topic = 2,
        Group = 3,
        Cluster = 4,
        TransactionalId = 5,
        DelegationToken = 6,
        User = 7,
    }
}

coded! {
    enum PatternType {
        Literal = 3,
        Prefixed = 4,
    }
}

coded! {
    enum Operation {
        All = 2,
        Read = 3,
        Write = 4,
        Create = 5,
        Delete = 6,
        Alter = 7,
        Describe = 8,
        ClusterAction = 9,
        DescribeConfigs = 10,
        AlterConfigs = 11,
        IdempotentWrite = 12,
        CreateTokens = 13,
        DescribeTokens = 14,
        TwoPhaseCommit = 15,
    }
}

coded! {
    enum Permission {
        Deny = 2,
        Allow = 3,
    }
}

/// The order of the fields keeps the ACLs of one resource pattern together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub resource_type: ResourceType,
    pub name: String,
    pub pattern_type: PatternType,
    /// With its type, as in `User:alice`.
    pub principal: String,
    /// See [`Hosts`].
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

impl Acl {
    /// Whether the pattern matches the resource of this name.
    fn covers(&self, name: &str) -> bool {
        match self.pattern_type {
            PatternType::Literal => self.name == name || self.name == WILDCARD,
            PatternType::Prefixed => name.starts_with(&self.name),
        }
    }

    /// Whether this ACL applies to the operation `asked`. An ALLOW to use or alter a resource
    /// implies describing it. A DENY implies nothing.
    fn applies_to(&self, asked: Operation) -> bool {
        use Operation::*;
        let is_implied = matches!(
            (self.operation, asked),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        [asked, All].contains(&self.operation)
            || (is_implied && self.permission == Permission::Allow)
    }
}
