//! Users, ACLs and quotas: their snapshots and their bounds. The handlers' tests cover the rest.

use super::*;
use crate::security::acl::{Acl, Filter, Operation, PatternType, Permission, ResourceType};
use crate::security::scram::{Credential, Mechanism};

fn user(name: &str, mechanism: Mechanism, salt: u8) -> UserChange {
    let credential = Credential::from_salted_password(mechanism, &[7; 32], vec![salt], 4096);
    UserChange {
        name: name.into(),
        set: vec![record::Scram::new(mechanism, credential)],
        remove: Vec::new(),
    }
}

fn acl(number: usize) -> Acl {
    Acl {
        resource_type: ResourceType::Topic,
        name: format!("t{number}"),
        pattern_type: PatternType::Literal,
        principal: "User:ann".into(),
        host: "*".into(),
        operation: Operation::Read,
        permission: Permission::Allow,
    }
}

fn quotas(users: impl Iterator<Item = usize>, value: Option<f64>) -> Command {
    let changes = users.map(|user| QuotaChange {
        entity: QuotaEntity {
            user: Some(QuotaName::Named(user.to_string())),
            client_id: Some(QuotaName::Default),
            ip: None,
        },
        edits: vec![("producer_byte_rate".into(), value)],
    });
    Command::AlterQuotas {
        changes: changes.collect(),
        validate_only: false,
    }
}

#[test]
fn a_snapshot_has_what_was_not_removed() {
    let mut cluster = Cluster::of(1);
    let mut replacement = user("ann", Mechanism::Sha512, 3);
    replacement.remove.push(Mechanism::Sha256.code());
    for command in [
        Command::AlterUsers(vec![user("ann", Mechanism::Sha256, 1), replacement]),
        Command::CreateAcls(vec![acl(1), acl(2)]),
        Command::DeleteAcls(vec![Filter {
            name: Some("t1".into()),
            ..Filter::default()
        }]),
        quotas(0..2, Some(1024.5)),
        quotas(0..1, None),
    ] {
        cluster.ask(command).unwrap();
    }
    let mut rebuilt = Cluster::of(0);
    rebuilt.commit(cluster.image.to_records());
    let image = rebuilt.image;
    let ann = image.credentials("ann").unwrap();
    assert_eq!(ann.get(&Mechanism::Sha256), None);
    assert_eq!(ann[&Mechanism::Sha512].salt, [3]);
    assert_eq!(Vec::from_iter(image.acls().iter()), [&acl(2)]);
    let [(entity, values)] = Vec::from_iter(image.quotas().iter())[..] else {
        panic!("{:?}", image.quotas());
    };
    assert_eq!(entity.user, Some(QuotaName::Named("1".into())));
    assert_eq!(entity.client_id, Some(QuotaName::Default));
    assert_eq!(values["producer_byte_rate"], 1024.5);
}

#[test]
fn a_first_user_is_made_only_while_there_is_none() {
    let mut cluster = Cluster::of(1);
    for (name, salt) in [("ann", 1), ("ann", 2), ("bob", 3)] {
        let first = Command::CreateFirstUser(user(name, Mechanism::Sha256, salt));
        cluster.ask(first).unwrap();
    }
    assert_eq!(Vec::from_iter(cluster.image.users()), ["ann"]);
    let credential = cluster
        .image
        .credentials("ann")
        .unwrap()
        .get(&Mechanism::Sha256);
    assert_eq!(credential.unwrap().salt, [1]);
}

#[test]
fn no_debug_text_shows_a_credential() {
    let change = user("ann", Mechanism::Sha256, 211);
    let (name, credentials) = (change.name.clone(), change.set.clone());
    let record = Record::from(record::User { name, credentials });
    let text = format!("{change:?} {record:?} {:?}", record.to_envelope());
    assert!(text.contains("ann") && !text.contains("211"), "{text}");
}

#[test]
fn users_and_quotas_stop_at_their_bounds_and_can_still_be_changed() {
    let mut cluster = Cluster::of(1);
    let template = user("", Mechanism::Sha256, 1);
    let users = |numbers: std::ops::Range<usize>| {
        let named = numbers.map(|it| UserChange {
            name: it.to_string(),
            ..template.clone()
        });
        Command::AlterUsers(named.collect())
    };
    let too_many = Err(ErrorCode::PolicyViolation);
    assert_eq!(cluster.ask(quotas(0..10_001, Some(1.0))), too_many);
    for half in [0..10_000, 10_000..20_000] {
        cluster.ask(users(half.clone())).unwrap();
        cluster.ask(quotas(half, Some(1.0))).unwrap();
    }
    assert_eq!(cluster.ask(users(20_000..20_001)), too_many);
    assert_eq!(cluster.ask(quotas(20_000..20_001, Some(1.0))), too_many);
    assert_eq!(cluster.ask(users(0..1)), Ok(()));
    assert_eq!(cluster.ask(quotas(0..1, Some(2.0))), Ok(()));
}

#[test]
fn acls_stop_at_their_bound_and_so_does_the_work_of_deleting() {
    let mut cluster = Cluster::of(1);
    (0..100_000).for_each(|number| cluster.image.access.acls.insert(acl(number)));
    let one_more = Command::CreateAcls(vec![acl(100_000)]);
    assert_eq!(cluster.ask(one_more), Err(ErrorCode::PolicyViolation));
    assert_eq!(cluster.ask(Command::CreateAcls(vec![acl(0)])), Ok(()));

    let mut filters = vec![Filter::default()];
    filters.extend((0..1000).map(|number| Filter {
        resource_type: Some(ResourceType::Topic),
        name: Some(acl(number).name),
        ..Filter::default()
    }));
    let host = Some("nowhere".into());
    filters.extend(vec![
        Filter {
            host,
            ..Filter::default()
        };
        49
    ]);
    let Outcome::DeletedAcls(results) = cluster.run(Command::DeleteAcls(filters)) else {
        panic!("not the outcome of a deletion");
    };
    let counts = results
        .into_iter()
        .map(|it| it.map(|acls| acls.len()).map_err(|it| it.code));
    let mut counts: Vec<_> = counts.collect();
    counts.dedup();
    let (too_wide, too_many) = (ErrorCode::InvalidRequest, ErrorCode::PolicyViolation);
    assert_eq!(counts, [Err(too_wide), Ok(1), Ok(0), Err(too_many)]);
    assert_eq!(cluster.image.acls().count(), 99_000);
}
