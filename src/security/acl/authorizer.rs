//! Decides what one client may do.

use std::net::IpAddr;

use super::set::AclsByUser;
use super::{Acl, Acls, Operation, PatternType, Permission, ResourceType};
use crate::security::Principal;

/// No ACL can have this name, so only the wildcard matches it.
const ANY_NAME: &str = "";

/// Authorizes the operations of one client that is subject to ACLs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Authorizer {
    pub principal: Principal,
    pub host: IpAddr,
    /// `allow.everyone.if.no.acl.found`.
    pub allows_unlisted: bool,
}

impl Authorizer {
    /// A DENY overrides any number of ALLOWs.
    pub fn allows(&self, acls: &Acls, asked: Operation, kind: ResourceType, name: &str) -> bool {
        let (mut is_listed, mut is_allowed) = (false, false);
        for rules in acls.covering(kind, name) {
            is_listed = true;
            for acl in self.own(rules).filter(|acl| acl.applies_to(asked)) {
                match acl.permission {
                    Permission::Allow => is_allowed = true,
                    Permission::Deny => return false,
                }
            }
        }
        is_allowed || (self.allows_unlisted && !is_listed)
    }

    /// Whether there could be a resource of this type on which the client may do this.
    pub fn allows_on_some(&self, acls: &Acls, asked: Operation, kind: ResourceType) -> bool {
        let is_overruled = |granted: &Acl| {
            let near = acls.covering(kind, &granted.name);
            near.flat_map(|rules| self.own(rules)).any(|acl| {
                // A literal DENY removes only one name from a prefix.
                let is_partial = granted.pattern_type == PatternType::Prefixed
                    && acl.pattern_type == PatternType::Literal
                    && !acl.covers(ANY_NAME);
                acl.permission == Permission::Deny && acl.applies_to(asked) && !is_partial
            })
        };
        self.allows(acls, asked, kind, ANY_NAME)
            || (acls
                .granted(kind)
                .into_iter()
                .flat_map(|rules| self.own(rules)))
            .filter(|acl| acl.applies_to(asked))
            .any(|acl| !is_overruled(acl))
    }

    fn own<'a>(&'a self, rules: &'a AclsByUser) -> impl Iterator<Item = &'a Acl> {
        let of_user = rules.for_user(self.principal.name());
        of_user.filter_map(|(acl, hosts)| hosts.contains(self.host).then_some(&**acl))
    }
}
