//! Tries every served API without a login, without each ACL that it needs, and with them.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hayase::protocol::ErrorCode::*;
use hayase::protocol::versions::SERVED;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;

use super::rows::{Row, World, rows, share_offsets};
use super::*;

#[test]
fn every_served_version_has_a_row() {
    let (mut secured, mut tried) = (Secured::start(&[]), BTreeSet::new());
    for row in rows(&World::create(&mut secured.admin)) {
        tried.extend(row.versions.map(|version| (row.api as i16, version)));
    }
    let served = SERVED
        .iter()
        .flat_map(|it| (it.min..=it.max).map(|version| (it.api, version)));
    let untried = served.filter(|&(api, version)| !tried.contains(&(api as i16, version)));
    assert_eq!(Vec::from_iter(untried), []);
}

#[test]
fn before_a_login_only_the_way_to_one_is_open() {
    let mut secured = Secured::start(&[("allow.everyone.if.no.acl.found", "true")]);
    let world = World::create(&mut secured.admin);
    let before = state(&mut secured.admin);
    for row in rows(&world) {
        for version in [*row.versions.start(), *row.versions.end()] {
            let reply = (row.send)(&mut secured.broker.client(), version);
            let is_open = [ApiKey::ApiVersions, ApiKey::SaslHandshake].contains(&row.api);
            match reply {
                Ok(reply) if is_open => assert_eq!(errors(&reply), []),
                Ok(reply) => panic!("answered before a login: {reply:?}"),
                Err(error) => {
                    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
                    let is_closed = [ConnectionReset, UnexpectedEof].contains(&error.kind());
                    assert!(is_closed && !is_open, "{:?}: {error}", row.api);
                }
            }
        }
    }
    assert_eq!(state(&mut secured.admin), before);
}

#[test]
fn each_request_needs_its_acls_and_no_others() {
    // A member that timed out would look like the work of a refused request.
    let mut secured = Secured::start(&[
        ("group.consumer.session.timeout.ms", "900000"),
        ("group.share.session.timeout.ms", "900000"),
    ]);
    let (world, mut failed) = (World::create(&mut secured.admin), Vec::new());
    for row in rows(&world) {
        if catch_unwind(AssertUnwindSafe(|| try_row(&mut secured, &row))).is_err() {
            failed.push(row.api);
        }
        secured.revoke_all();
    }
    assert_eq!(failed, []);
}

fn try_row(secured: &mut Secured, row: &Row) {
    let newest = *row.versions.end();
    if let Some(&(_, resource)) = row.needs.first() {
        let before = state(&mut secured.admin);
        for version in row.versions.clone() {
            assert_refused(secured, row, version, resource);
        }
        assert_eq!(state(&mut secured.admin), before, "{:?}", row.api);
    }
    for missing @ &(operation, resource) in &row.needs {
        for &(operation, resource) in row.needs.iter().filter(|need| *need != missing) {
            secured.allow(operation, resource);
        }
        if operation != Describe {
            secured.allow(Describe, resource);
        }
        let before = state(&mut secured.admin);
        assert_refused(secured, row, newest, resource);
        assert_eq!(state(&mut secured.admin), before, "{:?}", row.api);
        secured.revoke_all();
    }
    for &(operation, resource) in &row.needs {
        secured.allow(operation, resource);
    }
    let mut ann = log_in(&secured.broker, "ann", ANN_PASSWORD).unwrap();
    let reply = (row.send)(&mut ann, newest).unwrap();
    assert_eq!(errors(&reply), Vec::from_iter(row.then), "{reply:?}");
    assert!(
        format!("{reply:?}").contains(row.reveals.unwrap_or_default()),
        "{reply:?}"
    );
}

#[track_caller]
fn assert_refused(secured: &mut Secured, row: &Row, version: i16, (kind, _): Resource) {
    let reply = (row.send)(&mut secured.ann, version);
    let reply = reply.unwrap_or_else(|error| panic!("{:?} v{version}: {error}", row.api));
    let usual = match kind {
        ResourceType::Topic => TopicAuthorizationFailed,
        ResourceType::Group => GroupAuthorizationFailed,
        ResourceType::TransactionalId => TransactionalIdAuthorizationFailed,
        _ => ClusterAuthorizationFailed,
    };
    let expected = row.refusal.unwrap_or(Some(usual));
    assert_eq!(
        errors(&reply),
        Vec::from_iter(expected),
        "v{version}: {reply:?}"
    );
    let shown = format!("{reply:?}");
    assert!(
        row.reveals.is_none_or(|secret| !shown.contains(secret)),
        "v{version}: {shown}"
    );
}

/// All that the rows could change.
fn state(admin: &mut Client) -> String {
    let groups = ["g", "new", "idle"].map(|id| GroupId(text(id)));
    let settings = [(2, "t"), (4, ""), (8, "1"), (32, "g")].map(|(kind, name)| {
        message!(DescribeConfigsResource; resource_type: kind, resource_name: text(name))
    });
    let offsets = groups.clone().map(|id| {
        admin.call(
            7,
            &message!(OffsetFetchRequest; group_id: id, topics: None, require_stable: true),
        )
    });
    let transactions = ["x", "y"].map(|id| TransactionalId(text(id)));
    let parts: [&dyn Debug; 12] = [
        &offsets,
        &admin.call(0, &share_offsets(None)),
        &admin.call(
            1,
            &message!(ShareGroupDescribeRequest; group_ids: vec![GroupId(text("workers"))]),
        ),
        &(admin.start_offset("t", 0), admin.end_offset("t", 0)),
        &admin.call(12, &message!(MetadataRequest; topics: None)),
        &admin.call(
            4,
            &message!(DescribeConfigsRequest; resources: settings.into()),
        ),
        &admin.call(5, &message!(DescribeGroupsRequest; groups: groups.to_vec())),
        &admin.call(
            1,
            &message!(ConsumerGroupDescribeRequest; group_ids: vec![GroupId(text("modern"))]),
        ),
        &admin.call(
            0,
            &message!(DescribeTransactionsRequest; transactional_ids: transactions.into()),
        ),
        &admin.call(0, &DescribeUserScramCredentialsRequest::default()),
        &admin.call(1, &DescribeClientQuotasRequest::default()),
        &admin.call(3, &all_acls()),
    ];
    format!("{parts:?}")
}
