//! SCRAM's challenge, which must not show whether a user exists.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use hayase::security::scram::Mechanism;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::*;

use super::{MAP, get_in};
use crate::access::errors;
use crate::support::*;

/// A salt and an iteration count.
type Challenge = (Vec<u8>, u32);

/// What a stranger is shown for this name, in each mechanism.
fn challenges(broker: &Broker, user: &str) -> [Challenge; 2] {
    Mechanism::ALL.map(|mechanism| {
        let mut client = Client::connect(broker.address());
        client.call(
            1,
            &message!(SaslHandshakeRequest; mechanism: text(mechanism.name())),
        );
        let first = format!("n,,n={user},r=nonce").into();
        let reply = client.call(2, &message!(SaslAuthenticateRequest; auth_bytes: first));
        let reply = str::from_utf8(&reply.auth_bytes).unwrap();
        let (salt, iterations) = reply
            .split_once(",s=")
            .unwrap()
            .1
            .split_once(",i=")
            .unwrap();
        (BASE64.decode(salt).unwrap(), iterations.parse().unwrap())
    })
}

fn of_strangers(broker: &Broker, count: usize) -> Vec<[Challenge; 2]> {
    Vec::from_iter((0..count).map(|number| challenges(broker, &format!("nobody-{number}"))))
}

/// All that can be told from a name's challenges without knowing its salts.
fn looks([first, second]: &[Challenge; 2]) -> ([(usize, bool, u32); 2], bool) {
    let look = |(salt, iterations): &Challenge| (salt.len(), salt.is_ascii(), *iterations);
    ([look(first), look(second)], first.0 == second.0)
}

fn store(admin: &mut Client, user: &str, mechanism: Mechanism, (salt, iterations): Challenge) {
    let salted = mechanism.salt_password("stored-secret", &salt, iterations);
    let new = message!(ScramCredentialUpsertion; name: text(user), mechanism: mechanism.code(),
        iterations: iterations as i32, salt: salt.into(), salted_password: salted.into());
    let request = message!(AlterUserScramCredentialsRequest; upsertions: vec![new]);
    assert_eq!(errors(&admin.call(0, &request)), []);
}

fn binary(length: usize) -> Vec<u8> {
    Vec::from_iter((0..length).map(|_| fastrand::u8(..)))
}

#[test]
fn unknown_names_look_like_every_kind_of_user_and_like_nothing_else() {
    let users = accepting(&[("given", "given-secret")]);
    let broker = Broker::start_with(&[
        (MAP, "PLAINTEXT:SASL_PLAINTEXT"),
        ("sasl.jaas.config", &users),
        ("bootstrap.user", "first:first-secret"),
    ]);
    let admin = &mut broker.client_as(&login("SCRAM-SHA-256", "given", "given-secret"));
    let [sha256, sha512] = Mechanism::ALL;
    let one_salt = binary(33);
    store(admin, "librdkafka", sha512, (binary(64), 8192));
    store(admin, "uneven", sha256, (binary(24), 4096));
    store(admin, "uneven", sha512, (binary(200), 5001));
    store(admin, "thrifty", sha256, (one_salt.clone(), 4096));
    store(admin, "thrifty", sha512, (one_salt, 4096));

    let before = of_strangers(&broker, 120);
    let real = ["first", "given", "librdkafka", "uneven", "thrifty"];
    assert_eq!(
        BTreeSet::from_iter(before.iter().map(looks)),
        BTreeSet::from(real.map(|user| looks(&challenges(&broker, user))))
    );
    assert_eq!(BTreeSet::from_iter(&before).len(), before.len());

    // Users of the kinds that exist come and change, and no other name's challenge does.
    store(admin, "another", sha512, (binary(64), 8192));
    store(admin, "uneven", sha256, (binary(24), 4096));
    assert_eq!(of_strangers(&broker, 120), before);

    // A new kind takes over some names, and leaves the rest alone.
    store(admin, "novel", sha256, (binary(17), 16384));
    let novel = looks(&challenges(&broker, "novel"));
    let after = of_strangers(&broker, 120);
    let moved = Vec::from_iter(after.iter().filter(|it| !before.contains(it)).map(looks));
    assert!((1..60).contains(&moved.len()) && moved.iter().all(|it| *it == novel));
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        get_in(broker.address(), &login(mechanism, "given", "given-secret")).unwrap();
    }

    // Two names with one salt would otherwise both be known to exist.
    let reused = (binary(20), 4096);
    for user in ["twin", "other-twin"] {
        store(admin, user, sha256, reused.clone());
    }
    assert!(of_strangers(&broker, 120).iter().any(|it| it[0] == reused));
}

#[test]
fn every_node_shows_the_same_challenges_in_every_run() {
    let own = jaas("node", "node-secret");
    let settings = [
        (MAP, "PLAINTEXT:SASL_PLAINTEXT"),
        ("sasl.jaas.config", &own),
    ];
    let mut cluster = Cluster::start_with(2, &settings);
    let shown =
        |cluster: &Cluster, id| ["node", "nobody"].map(|it| challenges(cluster.node(id), it));
    let first = shown(&cluster, 1);
    assert_eq!(shown(&cluster, 2), first);
    cluster.kill_all();
    cluster.start_all();
    assert_eq!([1, 2].map(|id| shown(&cluster, id)), [first.clone(), first]);
}

#[test]
fn decoys_do_not_follow_from_the_cluster_id() {
    // Both are copies of one directory from a release that had no secret, with one cluster id.
    let [first, second] = [(); 2].map(|()| {
        let mut broker = Broker::builder()
            .set(MAP, "PLAINTEXT:SASL_PLAINTEXT")
            .build();
        crate::format_1::copy(crate::format_1::KEPT.as_ref(), broker.data_dir());
        broker.start_again();
        // Some of them take after two users who share a salt.
        of_strangers(&broker, 40)
    });
    assert_ne!(first, second);
}
