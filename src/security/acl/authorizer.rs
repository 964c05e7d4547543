//! Decides what one client may do.

use std::net::IpAddr;

use super::set::Rules;
use super::{Acl, Acls, Operation, PatternType, Permission, ResourceType};
use crate::security::Principal;

/// No ACL can have this name, so only the wildcard takes it in.
const ANY_NAME: &str = "";

/// A client that ACLs apply to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Authorizer {
    pub principal: Principal,
    pub host: IpAddr,
    /// Whether a resource that no ACL names is open to all.
    pub allows_unlisted: bool,
}

impl Authorizer {
    /// A denial wins over any number of permissions.
    pub fn allows(&self, acls: &Acls, asked: Operation, kind: ResourceType, name: &str) -> bool {
        let (mut is_listed, mut is_allowed) = (false, false);
        for rules in acls.covering(kind, name) {
            is_listed = true;
            for acl in self.own(rules).filter(|acl| acl.concerns(asked)) {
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
                // A literal denial takes only one name away from a prefix.
                let leaves_room = granted.pattern_type == PatternType::Prefixed
                    && acl.pattern_type == PatternType::Literal
                    && !acl.covers(ANY_NAME);
                acl.permission == Permission::Deny && acl.concerns(asked) && !leaves_room
            })
        };
        self.allows(acls, asked, kind, ANY_NAME)
            || (acls
                .granted(kind)
                .into_iter()
                .flat_map(|rules| self.own(rules)))
            .filter(|acl| acl.concerns(asked))
            .any(|acl| !is_overruled(acl))
    }

    fn own<'a>(&'a self, rules: &'a Rules) -> impl Iterator<Item = &'a Acl> {
        let of_user = rules.for_user(self.principal.name());
        of_user.filter_map(|(acl, hosts)| hosts.contains(self.host).then_some(&**acl))
    }
}
