//! The settings of access control and of the first user.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::entries::{ConfigEntries, Findings};
use super::providers::{SPELLINGS, with_variable_syntax};
use super::super_users::{is_one_user, principals};
use super::table::BrokerConfig;
use crate::security::Principal;
use crate::security::acl::Authorizer;

pub(super) const AUTHORIZER_KEY: &str = "authorizer.class.name";
const STANDARD_AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";

impl BrokerConfig {
    pub fn has_authorizer(&self) -> bool {
        self.authorizer_class_name.is_some()
    }

    /// The name and the password in `bootstrap.user`.
    pub fn first_user(&self) -> Option<(&str, &str)> {
        let both = self.bootstrap_user.as_ref()?.expose().split_once(':');
        both.filter(|(name, password)| !name.is_empty() && !password.is_empty())
    }

    /// The names and passwords that a release without config providers may have stored for
    /// `bootstrap.user`: its own text, and that text with the variable written in other ways.
    pub fn unresolved_first_users(&self) -> BTreeSet<(String, String)> {
        let Some((name, password)) = self.first_user() else {
            return BTreeSet::new();
        };
        let written = self.resolved.as_written("bootstrap.user");
        let mut texts = Vec::from_iter(written.map(str::to_owned));
        for spell in SPELLINGS {
            texts.extend(written.map(|written| with_variable_syntax(written, spell)));
            let variables = self.resolved.first_password_variables.iter();
            texts.extend(variables.map(|variable| format!("{name}:{}", spell(variable))));
        }
        let users = texts.iter().filter_map(|text| text.trim().split_once(':'));
        let others = users.filter(|user| *user != (name, password));
        (others.map(|(name, text)| (name.to_owned(), text.to_owned()))).collect()
    }

    /// `None` if the client may do everything: there is no authorizer, or it is a super user.
    #[inline]
    pub fn authorizer(&self, principal: &Principal, host: IpAddr) -> Option<Authorizer> {
        let applies = self.has_authorizer() && !self.super_users.contains(principal.name());
        applies.then(|| Authorizer {
            principal: principal.clone(),
            host: host.to_canonical(),
            allows_unlisted: self.allow_everyone_if_no_acl_found,
        })
    }
}

pub(super) fn check(config: &BrokerConfig, entries: &ConfigEntries, findings: &mut Findings) {
    let given = |key| {
        let entry = entries.effective.get(key);
        entry.filter(|entry| !entry.value.trim().is_empty() && !entries.invalid.contains(key))
    };
    if let Some(entry) = given("bootstrap.user") {
        if config.first_user().is_none() {
            findings.refuse(entry.error("it must have the form NAME:PASSWORD"));
        } else if entry.value.trim().contains(['\r', '\n']) {
            let problem = "it holds a line break, as when the file of its name ends in one";
            findings.refuse(entry.error(problem));
        }
    }
    if let Some(entry) = given("super.users")
        && !principals(&entry.value).all(is_one_user)
    {
        findings.refuse(entry.error("it must have the form User:NAME;User:NAME"));
    }
    let closed = given("allow.everyone.if.no.acl.found");
    let is_closed = !config.allow_everyone_if_no_acl_found;
    match (given(AUTHORIZER_KEY), closed) {
        (None, Some(entry)) if is_closed && !entries.invalid.contains(AUTHORIZER_KEY) => {
            findings.refuse(entry.error(format_args!(
                "without {AUTHORIZER_KEY}, everyone may do everything; set that to \
                 {STANDARD_AUTHORIZER}, or remove this"
            )));
        }
        (Some(entry), _) if entry.value.trim() != STANDARD_AUTHORIZER => {
            findings.refuse(entry.error(format_args!(
                "Hayase runs no plug-ins; its own ACLs are switched on by {STANDARD_AUTHORIZER}"
            )));
        }
        (Some(entry), _) if is_closed && config.super_users.names().next().is_none() => {
            let problem = "super.users is empty, so nobody can create a first ACL";
            findings.warnings.push(entry.warning(problem));
        }
        _ => {}
    }
}
