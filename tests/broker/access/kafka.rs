//! Compares what each request gets with and without its ACLs, here and from Apache Kafka.
//!
//! `ci/test` starts that Kafka. The names in [`World`] are fixed, so it serves for one run only.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::{env, thread};

use hayase::protocol::ErrorCode::*;

use super::rows::{Row, World, init, odd_rows, rows};
use super::*;

/// As `request: Kafka's errors -> ours`. Each is in docs/access.md.
const DIFFERENCES: &[&str] = &[
    // A batch that is not transactional, with a transactional id.
    "Produce 3..=13 with none of Write x, Write t: [TopicAuthorizationFailed] -> [TransactionalIdAuthorizationFailed]",
    "Produce 3..=13 with all but #1 of Write x, Write t: [] -> [TransactionalIdAuthorizationFailed]",
    // A transactional batch without an id.
    "Produce 3..=11 with none of Write t: [TransactionalIdAuthorizationFailed] -> [TopicAuthorizationFailed]",
    "Produce 3..=11 with all but #1 of Write t: [TransactionalIdAuthorizationFailed] -> [TopicAuthorizationFailed]",
    "ListOffsets 1..=11 with all of ClusterAction kafka-cluster: [TopicAuthorizationFailed] -> []",
];

const DENIALS: [ErrorCode; 4] = [
    TopicAuthorizationFailed,
    GroupAuthorizationFailed,
    TransactionalIdAuthorizationFailed,
    ClusterAuthorizationFailed,
];

#[test]
#[ignore = "needs Apache Kafka, as ci/test starts it"]
fn denials_agree_with_kafka() {
    let address = |name| -> SocketAddr { env::var(name).expect(name).parse().expect(name) };
    let mut admin = Client::connect(address("HAYASE_TEST_KAFKA"));
    let as_ann = login("PLAIN", "ann", ANN_PASSWORD);
    let mut ann = Client::try_connect_as(address("HAYASE_TEST_KAFKA_SASL"), &as_ann).unwrap();
    let kafka = thread::spawn(move || {
        wait_for_coordinators(&mut admin);
        answers(&mut admin, &mut ann)
    });
    let Secured { admin, ann, .. } = &mut Secured::start(&[]);
    let (ours, kafka) = (answers(admin, ann), kafka.join().unwrap());

    println!("compared the errors in {} replies", ours.len());
    let differences = (kafka.iter().zip(&ours))
        .filter(|(kafka, ours)| kafka != ours)
        .map(|((request, kafka), (_, ours))| format!("{request}: {kafka:?} -> {ours:?}"));
    let found = BTreeSet::from_iter(differences);
    let known = BTreeSet::from_iter(DIFFERENCES.iter().map(ToString::to_string));
    assert!(found == known, "the differences are {found:#?}");
}

/// Kafka makes its internal topics and fetches producer ids only after it is first asked for them.
fn wait_for_coordinators(admin: &mut Client) {
    let find = message!(FindCoordinatorRequest; key: text("any"));
    let groups = ["g", "new", "idle", "modern"].map(|id| GroupId(text(id)));
    let describe = message!(DescribeGroupsRequest; groups: groups.into());
    wait_until("Kafka's coordinators", || {
        let is_found = |key_type| {
            admin
                .call(3, &find.clone().with_key_type(key_type))
                .error_code
                == 0
        };
        [0, 1].map(is_found) == [true; 2]
            && errors(&admin.call(5, &describe)).is_empty()
            && (["x", "y"].iter()).all(|id| admin.call(4, &init(Some(id))).error_code == 0)
    });
}

/// Each request in words, with its errors.
fn answers(admin: &mut Client, ann: &mut Client) -> Vec<(String, Vec<ErrorCode>)> {
    let (world, mut answers) = (World::create(admin), Vec::new());
    let rows = rows(&world).into_iter().chain(odd_rows(&world));
    for row in rows.filter(|row| !row.needs.is_empty()) {
        let Row {
            api,
            versions,
            needs,
            ..
        } = &row;
        let mut ask = |version| errors(&(row.send)(ann, version).unwrap());
        let words = needs
            .iter()
            .map(|(operation, (_, name))| format!("{operation:?} {name}"));
        let words = Vec::from_iter(words).join(", ");
        let request = |held: &str| format!("{api:?} {versions:?} with {held} of {words}");
        grant_only(admin, &[]);
        answers.extend(
            versions
                .clone()
                .map(|version| (request("none"), ask(version))),
        );
        for (index, &(operation, resource)) in needs.iter().enumerate() {
            let mut held = needs.clone();
            held.remove(index);
            held.extend((operation != Describe).then_some((Describe, resource)));
            grant_only(admin, &held);
            let request = request(&format!("all but #{}", index + 1));
            answers.push((request, ask(*versions.end())));
        }
        // Later rows build on this one. Its other errors may depend on timing.
        grant_only(admin, needs);
        let mut denials = ask(*versions.end());
        denials.retain(|error| DENIALS.contains(error));
        answers.push((request("all"), denials));
    }
    answers
}

/// Kafka applies a change of ACLs after its reply.
fn grant_only(admin: &mut Client, held: &[(Operation, Resource)]) {
    let wait_for_count = |admin: &mut Client, count| {
        wait_until("the ACLs to apply", || {
            let resources = admin.call(3, &all_acls()).resources;
            resources.iter().map(|it| it.acls.len()).sum::<usize>() == count
        });
    };
    assert_eq!(errors(&admin.call(3, &delete_acls(None))), []);
    wait_for_count(admin, 0);
    let creations = held
        .iter()
        .map(|&(operation, resource)| acl(operation, resource));
    if !held.is_empty() {
        let request = message!(CreateAclsRequest; creations: creations.collect());
        assert_eq!(errors(&admin.call(3, &request)), []);
        wait_for_count(admin, held.len());
    }
}
