//! Secured clusters: replication, markers and the quorum work, and only for nodes.

use hayase::metadata::TRANSACTIONS_TOPIC;
use hayase::protocol::ErrorCode::*;
use hayase::security::ClientSecurity;
use hayase::security::scram::Mechanism::Sha256;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, MetadataRequest};

use super::MAP;
use crate::support::*;
use crate::transactions::producer::*;

fn start(settings: &[(&str, &str)], user: ClientSecurity) -> Cluster {
    let common = [("transaction.state.log.num.partitions", "1")];
    let mut cluster = Cluster::start_with(3, &[&common, settings].concat());
    cluster.connect_as(user);
    cluster
}

/// Every node leads a partition, so the coordinator must reach the two others.
fn replicate_a_transaction(cluster: &Cluster) {
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]], &[]);
    find_coordinator(&mut cluster.any_client(), "p");
    let mut coordinator = cluster.leader_client(TRANSACTIONS_TOPIC, 0);
    let mut producer = Producer::start(&mut coordinator, "p", V2, 900_000);
    let value = "v".repeat(300_000);
    for partition in 0..3 {
        let leader = &mut cluster.leader_client(TOPIC, partition);
        producer.produce(leader, partition, &value).unwrap();
    }
    producer.end(&mut coordinator, true).unwrap();
    for partition in 0..3 {
        let leader = &mut cluster.leader_client(TOPIC, partition);
        assert!(committed(leader, partition) == [value.as_str()]);
        cluster.wait_for_identical_logs(TOPIC, partition);
    }
}

/// Whether partition 0's leader lets this client speak for one of its followers.
fn passes_for_a_follower(cluster: &Cluster, security: &ClientSecurity) -> bool {
    let (leader, follower) = (cluster.leader(TOPIC, 0), cluster.followers(TOPIC, 0)[0]);
    let mut client = cluster.node(leader).client_as(security);
    let end = cluster.client(leader).end_offset(TOPIC, 0);
    let mut request = fetch_request(TOPIC, 0, end);
    request.replica_state.replica_id = follower.into();
    request.topics[0].topic_id = client.topic_metadata(TOPIC).topic_id;
    let response = client.call(15, &request);
    error_of(response.responses[0].partitions[0].error_code) != Some(TopicAuthorizationFailed)
}

/// Starts a broker with these changes to the cluster's settings, and sees it turned away.
fn assert_kept_out(cluster: &mut Cluster, changes: &[(&str, &str)], reason: &str) {
    let id = cluster.add_stopped_broker();
    let outsider = cluster.node_mut(id);
    outsider.set_cores(1);
    changes
        .iter()
        .for_each(|(key, value)| outsider.set(key, value));
    outsider.spawn();
    outsider.wait_for_log(reason);
    outsider.kill();
    let brokers = cluster
        .any_client()
        .call(12, &MetadataRequest::default())
        .brokers;
    assert!(brokers.iter().all(|broker| broker.node_id.0 != id));
}

#[test]
fn nodes_that_know_each_other_by_certificates_admit_no_user() {
    let authority = Authority::new();
    let [node, other_node, alice] = ["node", "other", "alice"].map(|name| authority.issue(name));
    let (trust, as_alice) = (authority.trust_file(), authority.client(Some(&alice)));
    let settings = [
        (MAP, "PLAINTEXT:SSL"),
        ("ssl.keystore.location", &node),
        ("ssl.truststore.location", &trust),
        ("ssl.client.auth", "required"),
        ("super.users", "User:CN=node;User:CN=other"),
    ];
    let mut cluster = start(&settings, as_alice.clone());
    replicate_a_transaction(&cluster);
    assert!(!passes_for_a_follower(&cluster, &as_alice));
    assert!(passes_for_a_follower(
        &cluster,
        &authority.client(Some(&node))
    ));

    let keys = "ssl.keystore.location";
    assert_kept_out(
        &mut cluster,
        &[(keys, &alice)],
        "User:CN=alice\" is not a node",
    );
    let trusting_no_node = [(keys, other_node.as_str()), ("super.users", "")];
    assert_kept_out(
        &mut cluster,
        &trusting_no_node,
        "User:CN=node\" is not a node",
    );
    assert_kept_out(
        &mut cluster,
        &[
            (MAP, "PLAINTEXT:PLAINTEXT"),
            (keys, ""),
            ("ssl.client.auth", "none"),
        ],
        "not a message between",
    );

    // The nodes take a new subject. One that knows only that one gets in, and is dialled.
    std::fs::copy(&other_node, &node).unwrap();
    for id in 1..=3 {
        let warning = "CONTROLLER this node was User:CN=node and is now User:CN=other";
        cluster.node(id).wait_for_log(warning);
    }
    let newcomer = cluster.add_stopped_broker();
    cluster.node_mut(newcomer).set("super.users", "");
    cluster.start_node(newcomer);
}

#[test]
fn a_new_cluster_logs_in_by_its_settings_and_admits_no_user() {
    let authority = Authority::new();
    let (keys, trust) = (authority.issue("node"), authority.trust_file());
    let own = jaas("node", "node-secret").replace(';', " user_bob=\"bob-secret\";");
    let settings = [
        (MAP, "PLAINTEXT:SASL_SSL"),
        ("ssl.keystore.location", &keys),
        ("ssl.truststore.location", &trust),
        ("sasl.jaas.config", &own),
        ("bootstrap.user", "admin:admin-secret"),
        ("super.users", "User:admin"),
    ];
    let user = |name: &str| ClientSecurity {
        tls: authority.client(None).tls,
        ..login("SCRAM-SHA-512", name, &format!("{name}-secret"))
    };
    let mut cluster = start(&settings, user("bob"));
    replicate_a_transaction(&cluster);
    assert!(!passes_for_a_follower(&cluster, &user("bob")));
    assert!(!passes_for_a_follower(&cluster, &user("admin")));
    assert!(passes_for_a_follower(&cluster, &user("node")));

    // With no authorizer he may set passwords, but none that would let him pass.
    let set_password = |by: &str, name: &str| {
        let salted = Sha256.salt_password("taken", b"salt", 4096);
        let new = message!(ScramCredentialUpsertion; name: text(name), mechanism: 1,
            iterations: 4096, salt: "salt".into(), salted_password: salted.into());
        let request = message!(AlterUserScramCredentialsRequest; upsertions: vec![new]);
        let leader = cluster.node(cluster.leader(TOPIC, 0));
        error_of(leader.client_as(&user(by)).call(0, &request).results[0].error_code)
    };
    assert_eq!(set_password("bob", "carol"), None);
    for name in ["admin", "node"] {
        assert_eq!(set_password("bob", name), Some(ClusterAuthorizationFailed));
    }
    assert_eq!(set_password("admin", "node"), None);
    let namesake = ClientSecurity {
        tls: authority.client(None).tls,
        ..login("SCRAM-SHA-256", "node", "taken")
    };
    assert!(!passes_for_a_follower(&cluster, &namesake));

    // Not even a super user gets into the quorum by a stored credential.
    for (name, password, reason) in [
        ("admin", "admin-secret", "invalid user name or password"),
        ("node", "guess", "invalid user name or password"),
        ("bob", "bob-secret", "is not a node"),
    ] {
        assert_kept_out(
            &mut cluster,
            &[("sasl.jaas.config", &jaas(name, password))],
            reason,
        );
    }
    assert_kept_out(
        &mut cluster,
        &[(MAP, "PLAINTEXT:SSL"), ("sasl.jaas.config", "")],
        "this port is for nodes",
    );
    for id in cluster.ids() {
        assert!(!cluster.node(id).stderr().contains("-secret"));
    }
}

#[test]
fn a_quorum_that_is_left_open_beside_secured_listeners_gets_a_warning() {
    let settings = [
        (MAP, "PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"),
        ("sasl.jaas.config", &jaas("node", "node-secret")),
    ];
    let cluster = Cluster::start_with(1, &settings);
    cluster
        .node(1)
        .wait_for_log("whoever reaches it controls the cluster");
}
