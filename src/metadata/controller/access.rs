//! Changes users, ACLs and quotas. The limits on them keep the largest snapshot within one message
//! between nodes.

use super::draft::Draft;
use crate::metadata::image::access::{DECOY_SECRET_KEY, SECRETS_NODE, acl_record, quota_record};
use crate::metadata::{QuotaChange, QuotaName, Refusal, UserChange, record};
use crate::protocol::ErrorCode;
use crate::security::acl::{Acl, CLUSTER, Filter, Hosts, ResourceType};
use crate::security::scram;

const MAX_USERS: usize = 20_000;
const MAX_ACLS: usize = 100_000;
const MAX_QUOTA_ENTITIES: usize = 20_000;
/// For a user, a principal, a resource pattern and a client id.
pub(super) const MAX_NAME_BYTES: usize = 512;
const MAX_HOST_BYTES: usize = 128;
const MAX_SALT_BYTES: usize = 256;
/// The most users, ACLs or quotas that one command may change, as in Kafka.
const MAX_ACCESS_CHANGES: usize = 10_000;
/// How many ACLs the filters of one command may scan. Heartbeats are blocked during the scan.
const MAX_ACLS_READ: usize = 50 * MAX_ACLS;

impl Draft {
    pub(super) fn ensure_decoy_secret(&mut self) {
        if self.image.decoy_secret().is_none() {
            self.push(record::BrokerSettings {
                node: Some(SECRETS_NODE),
                values: vec![(DECOY_SECRET_KEY.to_owned(), scram::random_word())],
            });
        }
    }

    pub(super) fn alter_user(&mut self, change: &UserChange) -> Result<(), Refusal> {
        let unacceptable = |problem| Err(Refusal::new(ErrorCode::UnacceptableCredential, problem));
        if !(1..=MAX_NAME_BYTES).contains(&change.name.len()) {
            return unacceptable(format!("A user's name has 1 to {MAX_NAME_BYTES} bytes."));
        }
        if (change.set.iter()).any(|it| !(1..=MAX_SALT_BYTES).contains(&it.salt.len())) {
            return unacceptable(format!("A salt has 1 to {MAX_SALT_BYTES} bytes."));
        }
        let known = self.image.credentials(&change.name);
        let mut credentials: Vec<_> = (known.into_iter().flatten())
            .map(|(&mechanism, credential)| record::Scram::new(mechanism, credential.clone()))
            .collect();
        let has = |code: &i8| credentials.iter().any(|it| it.mechanism == *code);
        if !change.remove.iter().all(has) {
            let problem = "The user has no credential for this mechanism.";
            return Err(Refusal::new(ErrorCode::ResourceNotFound, problem));
        }
        if known.is_none() {
            check_limit(self.image.access.users.size(), MAX_USERS, "users")?;
        }
        credentials.retain(|old| {
            !change.remove.contains(&old.mechanism)
                && change.set.iter().all(|new| new.mechanism != old.mechanism)
        });
        credentials.extend(change.set.iter().cloned());
        let name = change.name.clone();
        self.push(record::User { name, credentials });
        Ok(())
    }

    pub(super) fn create_acl(&mut self, acl: &Acl) -> Result<(), Refusal> {
        if let Some(problem) = acl_problem(acl) {
            return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
        }
        if !self.image.acls().contains(acl) {
            check_limit(self.image.acls().count(), MAX_ACLS, "ACLs")?;
            self.push(acl_record(acl, true));
        }
        Ok(())
    }

    /// Each filter sees the ACLs as they were before the command, and deletes all of its matches or
    /// none.
    pub(super) fn delete_acls(&mut self, filters: &[Filter]) -> Vec<Result<Vec<Acl>, Refusal>> {
        let before = self.image.acls().clone();
        let (mut read, mut deleted) = (0, 0);
        let delete = |filter: &Filter| {
            read += before.cost_of(filter, MAX_ACLS_READ.saturating_sub(read));
            if read > MAX_ACLS_READ {
                let problem = "These filters read too many ACLs together. Send fewer at a time.";
                return Err(Refusal::new(ErrorCode::PolicyViolation, problem));
            }
            let selected = before.select(filter);
            if deleted + selected.len() > MAX_ACCESS_CHANGES {
                let problem = format!("One request may delete at most {MAX_ACCESS_CHANGES} ACLs.");
                return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
            }
            deleted += selected.len();
            for acl in &selected {
                if self.image.acls().contains(acl) {
                    self.push(acl_record(acl, false));
                }
            }
            Ok(selected.into_iter().cloned().collect())
        };
        filters.iter().map(delete).collect()
    }

    pub(super) fn alter_quota(&mut self, change: &QuotaChange) -> Result<(), Refusal> {
        let QuotaChange { entity, edits } = change;
        for name in [&entity.user, &entity.client_id] {
            if matches!(name, Some(QuotaName::Named(name)) if name.len() > MAX_NAME_BYTES) {
                let problem = format!("An entity's name has at most {MAX_NAME_BYTES} bytes.");
                return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
            }
        }
        let known = self.image.quotas().get(entity);
        let mut values = known.cloned().unwrap_or_default();
        for (key, value) in edits {
            match value {
                Some(value) => values.insert(key.clone(), *value),
                None => values.remove(key),
            };
        }
        match known {
            Some(known) if *known == values => return Ok(()),
            None if values.is_empty() => return Ok(()),
            None => check_limit(self.image.quotas().count(), MAX_QUOTA_ENTITIES, "quotas")?,
            Some(_) => {}
        }
        self.push(quota_record(entity, &values));
        Ok(())
    }
}

/// As in Kafka, a request with too many items is refused as a whole.
pub(super) fn check_size<T>(items: &[T]) -> Result<&[T], Refusal> {
    if items.len() > MAX_ACCESS_CHANGES {
        let problem = format!("One request may make at most {MAX_ACCESS_CHANGES} changes.");
        return Err(Refusal::new(ErrorCode::PolicyViolation, problem));
    }
    Ok(items)
}

pub(super) fn check_limit(count: usize, limit: usize, things: &str) -> Result<(), Refusal> {
    if count >= limit {
        let problem = format!("A cluster has at most {limit} {things}.");
        return Err(Refusal::new(ErrorCode::PolicyViolation, problem));
    }
    Ok(())
}

fn acl_problem(acl: &Acl) -> Option<String> {
    Some(
        if acl.resource_type == ResourceType::Cluster && acl.name != CLUSTER {
            format!("The cluster's name in an ACL is {CLUSTER}.")
        } else if !(1..=MAX_NAME_BYTES).contains(&acl.name.len()) {
            format!("A resource's name has 1 to {MAX_NAME_BYTES} bytes.")
        } else if !acl.principal.contains(':') || acl.principal.len() > MAX_NAME_BYTES {
            format!("A principal has the form User:NAME, and at most {MAX_NAME_BYTES} bytes.")
        } else if !(1..=MAX_HOST_BYTES).contains(&acl.host.len())
            || Hosts::parse(&acl.host).is_none()
        {
            "A host is *, an IP address, or a range such as 10.0.0.0/8.".to_owned()
        } else {
            return None;
        },
    )
}
