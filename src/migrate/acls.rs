//! Keeps a migration from widening access where the brokers match an ACL's host differently. No I/O.
//!
//! Hayase compares addresses. Kafka compares the host with the text that Java gives the client's
//! address, and knows ranges only from 4.4.

use std::net::IpAddr;

use super::error::MigrateError;
use crate::metadata::record::Acl;
use crate::security::acl::{Hosts, Permission};

/// The level of `metadata.version` that adds ACLs for CIDR ranges.
const WITH_CIDR: i16 = 32;

/// A single address as Java prints it. Any other host is unchanged.
pub fn in_javas_form(host: &str) -> String {
    match host.parse().map(|address: IpAddr| address.to_canonical()) {
        Ok(IpAddr::V6(address)) => address.segments().map(|it| format!("{it:x}")).join(":"),
        Ok(address) => address.to_string(),
        Err(_) => host.to_owned(),
    }
}

/// Fails if the ACL would grant more in Hayase than it did under this `metadata.version`.
pub fn check_import(acl: &Acl, level: i16, notes: &mut Vec<String>) -> Result<(), MigrateError> {
    let name = describe(acl);
    if Hosts::parse(&acl.host).is_none() {
        let problem = format!("Hayase would have to drop {name}, whose host it cannot read");
        return Err(MigrateError::new(problem));
    }
    if is_ignored_range(acl, level) || in_javas_form(&acl.host) != acl.host {
        let problem = format!("{name} matches no client in Kafka, and does in Hayase");
        if !denies(acl) {
            return Err(MigrateError::new(format!("{problem}; remove it")));
        }
        notes.push(problem);
    }
    Ok(())
}

/// The ACL that has the same effect in Kafka. Fails if Kafka would ignore a DENY.
pub fn export(mut acl: Acl, level: i16, notes: &mut Vec<String>) -> Result<Acl, MigrateError> {
    if is_ignored_range(&acl, level) {
        let problem = format!("at this metadata.version Kafka ignores {}", describe(&acl));
        if denies(&acl) {
            return Err(MigrateError::new(format!(
                "{problem}; deny single addresses instead"
            )));
        }
        notes.push(problem);
    }
    acl.host = in_javas_form(&acl.host);
    Ok(acl)
}

fn is_ignored_range(acl: &Acl, level: i16) -> bool {
    acl.host.contains('/') && level < WITH_CIDR
}

fn denies(acl: &Acl) -> bool {
    acl.permission == Permission::Deny as i8
}

fn describe(acl: &Acl) -> String {
    format!(
        "the ACL for {} on {} from {}",
        acl.principal, acl.name, acl.host
    )
}
