//! The SCRAM users, ACLs and client quotas of an image.

use std::sync::{Arc, OnceLock};

use rpds::RedBlackTreeMapSync;

use super::ClusterImage;
use crate::metadata::record::{self, Record};
use crate::protocol::NodeId;
use crate::security::acl::{Acl, Acls, Operation, PatternType, Permission, ResourceType};
use crate::security::decoy::{Credentials, Decoys};
use crate::security::quota::{QuotaEntity, QuotaName, QuotaValues, Quotas};
use crate::security::scram::{Credential, Mechanism};

/// Kafka's entity types for quotas. They are stored, and never change.
const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
const IP: &str = "ip";

/// The secret for SCRAM decoys is stored as a dynamic config of this impossible node id. No request
/// can name that node, and an older release still keeps the value in its snapshots.
pub(in crate::metadata) const SECRETS_NODE: i32 = i32::MIN;
pub(in crate::metadata) const DECOY_SECRET_KEY: &str = "scram.decoy.secret";

#[derive(Clone, Debug, Default)]
pub(in crate::metadata) struct AccessControl {
    /// Each user has at least one credential.
    pub users: RedBlackTreeMapSync<String, Credentials>,
    /// Computed by the first login after a change to the users.
    decoys: Arc<OnceLock<Decoys>>,
    pub acls: Acls,
    pub quotas: Quotas,
}

impl ClusterImage {
    pub fn has_users(&self) -> bool {
        !self.access.users.is_empty()
    }

    /// Sorted by name.
    pub fn users(&self) -> impl Iterator<Item = &String> {
        self.access.users.keys()
    }

    pub fn credentials(&self, user: &str) -> Option<&Credentials> {
        self.access.users.get(user)
    }

    pub fn decoys(&self) -> &Decoys {
        let AccessControl { users, decoys, .. } = &self.access;
        decoys.get_or_init(|| Decoys::new(users.values()))
    }

    /// `None` until a broker has registered with a controller of a release that has decoys.
    pub fn decoy_secret(&self) -> Option<&str> {
        let secrets = self.broker_settings(Some(NodeId(SECRETS_NODE)));
        secrets.get(DECOY_SECRET_KEY).map(String::as_str)
    }

    /// ACLs are stored with or without an authorizer.
    pub fn acls(&self) -> &Acls {
        &self.access.acls
    }

    pub fn quotas(&self) -> &Quotas {
        &self.access.quotas
    }
}

/// Each setter returns `None`, and changes nothing, for a record with an unknown code or entity
/// type. Skipping such a record could drop a DENY, and so grant access.
impl AccessControl {
    pub fn set_user(&mut self, user: &record::User) -> Option<()> {
        let credentials = user.credentials.iter().map(|stored| {
            let credential = Credential {
                salt: stored.salt.clone(),
                iterations: stored.iterations,
                stored_key: stored.stored_key.clone(),
                server_key: stored.server_key.clone(),
            };
            Some((Mechanism::from_code(stored.mechanism)?, credential))
        });
        let credentials: Credentials = credentials.collect::<Option<_>>()?;
        self.decoys = Arc::default();
        if credentials.is_empty() {
            self.users.remove_mut(&user.name);
        } else {
            self.users.insert_mut(user.name.clone(), credentials);
        }
        Some(())
    }

    pub fn set_acl(&mut self, stored: &record::Acl) -> Option<()> {
        let acl = Acl {
            resource_type: ResourceType::from_code(stored.resource_type)?,
            name: stored.name.clone(),
            pattern_type: PatternType::from_code(stored.pattern_type)?,
            principal: stored.principal.clone(),
            host: stored.host.clone(),
            operation: Operation::from_code(stored.operation)?,
            permission: Permission::from_code(stored.permission)?,
        };
        match stored.exists {
            true => self.acls.insert(acl),
            false => self.acls.remove(&acl),
        }
        Some(())
    }

    pub fn set_quota(&mut self, quota: &record::Quota) -> Option<()> {
        let mut entity = QuotaEntity::default();
        for (part, name) in &quota.entity {
            let name = Some(name.clone().map_or(QuotaName::Default, QuotaName::Named));
            match part.as_str() {
                USER => entity.user = name,
                CLIENT_ID => entity.client_id = name,
                IP => entity.ip = name,
                _ => return None,
            }
        }
        let values = quota.values.iter();
        let values = values.map(|(key, bits)| (key.clone(), f64::from_bits(*bits)));
        self.quotas.set(entity, values.collect());
        Some(())
    }

    pub fn to_records(&self) -> impl Iterator<Item = Record> {
        let users = self.users.iter().map(|(name, credentials)| {
            let stored = credentials.iter();
            let stored = stored.map(|(&mechanism, it)| record::Scram::new(mechanism, it.clone()));
            let (name, credentials) = (name.clone(), stored.collect());
            Record::from(record::User { name, credentials })
        });
        let acls = self.acls.iter().map(|acl| acl_record(acl, true));
        let quotas = (self.quotas.iter()).map(|(entity, values)| quota_record(entity, values));
        users.chain(acls).chain(quotas)
    }
}

impl record::Scram {
    pub fn new(mechanism: Mechanism, credential: Credential) -> Self {
        Self {
            mechanism: mechanism.code(),
            iterations: credential.iterations,
            salt: credential.salt,
            stored_key: credential.stored_key,
            server_key: credential.server_key,
        }
    }
}

pub(in crate::metadata) fn acl_record(acl: &Acl, exists: bool) -> Record {
    Record::Acl(record::Acl {
        resource_type: acl.resource_type as i8,
        name: acl.name.clone(),
        pattern_type: acl.pattern_type as i8,
        principal: acl.principal.clone(),
        host: acl.host.clone(),
        operation: acl.operation as i8,
        permission: acl.permission as i8,
        exists,
    })
}

pub(in crate::metadata) fn quota_record(entity: &QuotaEntity, values: &QuotaValues) -> Record {
    let parts = [
        (USER, &entity.user),
        (CLIENT_ID, &entity.client_id),
        (IP, &entity.ip),
    ]
    .into_iter();
    let parts = parts.filter_map(|(part, name)| match name.as_ref()? {
        QuotaName::Default => Some((part.to_owned(), None)),
        QuotaName::Named(name) => Some((part.to_owned(), Some(name.clone()))),
    });
    let values = values.iter().map(|(key, it)| (key.clone(), it.to_bits()));
    Record::Quota(record::Quota {
        entity: parts.collect(),
        values: values.collect(),
    })
}
