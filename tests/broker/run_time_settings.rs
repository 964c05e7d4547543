//! Settings of the broker, its log and its groups that change while it runs, and what is described.

use hayase::protocol::ErrorCode;
use hayase::protocol::batch::Compression;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;

use crate::support::*;

const BROKER: i8 = 4;
const LOGGERS: i8 = 8;
const GROUP: i8 = 32;

fn is_admitted(client: &mut Client) -> bool {
    client.try_call(0, &ApiVersionsRequest::default()).is_ok()
}

#[test]
fn every_number_is_described_with_the_value_in_effect() {
    let cluster = Cluster::start_with(
        3,
        &[("log.retention.minutes", "90"), ("num.io.threads", "16")],
    );
    let resource = message!(DescribeConfigsResource;
        resource_type: BROKER, resource_name: text("1"), configuration_keys: None);
    let request = message!(DescribeConfigsRequest; resources: vec![resource]);
    let configs = cluster
        .client(1)
        .call(4, &request)
        .results
        .remove(0)
        .configs;
    let numbers = configs
        .iter()
        .filter(|it| (3..=6).contains(&it.config_type));
    let nulls = numbers.filter(|it| {
        it.value
            .as_ref()
            .is_none_or(|it| it.parse::<f64>().is_err())
    });
    assert_eq!(Vec::from_iter(nulls.map(|it| it.name.as_str())), [""; 0]);
    for (key, value) in [
        ("default.replication.factor", "3"),
        ("offsets.topic.replication.factor", "3"),
        ("min.insync.replicas", "2"),
        ("log.retention.ms", "5400000"),
        ("num.io.threads", "16"),
    ] {
        let found = configs.iter().find(|it| it.name.as_str() == key).unwrap();
        assert_eq!(found.value.as_deref(), Some(value), "{key}");
    }
}

#[test]
fn a_limit_on_connections_binds_new_ones_and_survives_a_kill() {
    let mut broker = Broker::start();
    for (name, key) in [
        ("", "max.connections.per.ip"),
        ("1", "max.connections"),
        ("1", "listener.name.plaintext.max.connections"),
    ] {
        let mut admin = broker.client();
        assert!(admin.try_set_config(BROKER, name, key, Some("0")).is_err());
        admin.set_config(BROKER, name, key, Some("1"));
        wait_until("the limit", || !is_admitted(&mut broker.client()));
        broker.kill_and_restart();
        let mut admin = broker.client();
        assert!(
            is_admitted(&mut admin) && !is_admitted(&mut broker.client()),
            "{key}"
        );
        admin.set_config(BROKER, name, &key.replace("plaintext", "PLAINTEXT"), None);
        wait_until("the limit to go", || is_admitted(&mut broker.client()));
    }
    let misspelt = broker.client().try_set_config(
        BROKER,
        "1",
        "listener.name.plain.max.connections",
        Some("9"),
    );
    assert!(misspelt.unwrap_err().contains("no such listener"));
}

#[test]
fn a_key_store_is_replaced_only_by_one_that_can_be_used() {
    let (old, new) = (Authority::new(), Authority::new());
    let mut broker = Broker::start_with(&[
        ("listener.security.protocol.map", "PLAINTEXT:SSL"),
        ("ssl.keystore.location", &old.issue("node")),
    ]);
    let (mut admin, key) = (
        broker.client_as(&old.client(None)),
        "listener.name.plaintext.ssl.keystore.location",
    );
    let refused = admin.try_set_config(BROKER, "1", key, Some(&new.trust_file()));
    assert!(refused.unwrap_err().contains("expected one private key"));
    admin.set_broker_config(1, key, Some(&new.issue("node")));
    broker.connect_as(new.client(None));
    wait_until("the new certificate", || broker.try_client().is_ok());
    broker.kill_and_restart();
    assert!(is_admitted(&mut broker.client()));
}

#[test]
fn no_change_of_a_store_locks_the_nodes_out_or_lets_a_user_in() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let node = ours.issue("node");
    let cluster = Cluster::start_with(
        1,
        &[
            ("listener.security.protocol.map", "PLAINTEXT:SSL"),
            ("ssl.keystore.location", &node),
            ("ssl.truststore.location", &ours.trust_file()),
            ("ssl.client.auth", "required"),
        ],
    );
    for (user, store, path, expected) in [
        (
            &ours.issue("ann"),
            "truststore",
            theirs.trust_file(),
            "ClusterAuthorizationFailed",
        ),
        (
            &node,
            "truststore",
            theirs.trust_file(),
            "this node's own certificate",
        ),
        (&node, "truststore", "/dev/stdin".into(), "no regular file"),
        (&node, "keystore", ours.issue("other"), "super.users first"),
    ] {
        let key = format!("listener.name.controller.ssl.{store}.location");
        let mut client = cluster.node(1).client_as(&ours.client(Some(user)));
        let said = client
            .try_set_config(BROKER, "1", &key, Some(&path))
            .unwrap_err();
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn the_log_level_changes_until_the_broker_stops() {
    let mut broker = Broker::start();
    let mut admin = broker.client();
    admin.set_config(LOGGERS, "1", "hayase.server", Some("DEBUG"));
    drop(broker.client());
    broker.wait_for_log(" is gone: ");
    for (logger, level) in [
        ("root", Some("LOUD")),
        ("root", None),
        ("kafka.log", Some("INFO")),
    ] {
        assert!(admin.try_set_config(LOGGERS, "1", logger, level).is_err());
    }
    admin.set_config(LOGGERS, "1", "hayase.server", None);
    admin.set_config(LOGGERS, "1", "root", Some("ERROR"));
    let logged = broker.stderr();
    drop(admin);
    broker.stop();
    assert_eq!(broker.stderr(), logged);
}

#[test]
fn a_higher_level_compresses_more_and_a_large_record_can_be_refused() {
    let broker = Broker::start();
    let (mut client, mut rng) = (broker.client(), fastrand::Rng::with_seed(1));
    let value = String::from_iter(
        (0..30_000).map(|_| ["rapids ", "river ", "run ", "deep "][rng.usize(..4)]),
    );
    for (codec, levels) in [
        ("gzip", ["1", "9"]),
        ("lz4", ["9", "17"]),
        ("zstd", ["-5", "22"]),
    ] {
        let [low, high] = levels.map(|level| {
            let (topic, key) = (
                format!("{codec}{level}"),
                format!("compression.{codec}.level"),
            );
            client.create_topic_with(&topic, 1, &[("compression.type", codec), (&key, level)]);
            client.append(&topic, 0, batch(&[&value]));
            assert!(client.read_values(&topic, 0) == [value.as_str()]);
            client.fetch(&topic, 0, 0).records.unwrap().len()
        });
        assert!(high * 10 < low * 9, "{codec}: {low} and {high}");
    }
    client.create_topic_with("t", 1, &[("max.decompressed.message.bytes", "1000")]);
    let codes = [900, 1100].map(|size| {
        let batch = batch_of(Compression::Zstd, now_ms(), &[&value[..size]; 3]);
        error_of(client.produce("t", 0, batch).error_code)
    });
    assert_eq!(codes, [None, Some(ErrorCode::InvalidRecord)]);
}

fn join(client: &mut Client, group: &str) -> ConsumerGroupHeartbeatResponse {
    client.call(3, &message!(FindCoordinatorRequest; key: text(group)));
    let request = message!(ConsumerGroupHeartbeatRequest;
        group_id: GroupId(text(group)), member_id: text("m"), rebalance_timeout_ms: 60_000,
        subscribed_topic_names: Some(vec![topic_name("t")]), topic_partitions: Some(Vec::new()));
    wait_for("the coordinator", || {
        Some(client.call(1, &request))
            .filter(|it| !error_of(it.error_code).is_some_and(|it| it.is_retriable()))
    })
}

#[test]
fn a_group_has_its_own_times() {
    let mut broker = Broker::start_with(&[
        ("offsets.topic.num.partitions", "1"),
        ("group.consumer.min.session.timeout.ms", "100"),
        ("group.consumer.min.heartbeat.interval.ms", "100"),
    ]);
    let mut client = broker.client();
    let (session, heartbeat) = (
        "consumer.session.timeout.ms",
        "consumer.heartbeat.interval.ms",
    );
    for (key, value) in [
        (session, "60001"),
        (session, "500"),
        (heartbeat, "99"),
        ("retention.ms", "1"),
    ] {
        let refused = client.try_set_config(GROUP, "own", key, Some(value));
        assert!(refused.unwrap_err().starts_with("InvalidConfig"));
    }
    client.set_config(GROUP, "own", heartbeat, Some("200"));
    client.set_config(GROUP, "own", session, Some("500"));
    broker.kill_and_restart();
    let mut client = broker.client();
    let intervals = ["other", "own"].map(|group| join(&mut client, group).heartbeat_interval_ms);
    assert_eq!(intervals, [5000, 200]);
    let describe = message!(ConsumerGroupDescribeRequest; group_ids: ["other", "own"].map(|it| GroupId(text(it))).into());
    wait_until("only the short session to end", || {
        Vec::from_iter(
            client
                .call(1, &describe)
                .groups
                .iter()
                .map(|it| it.members.len()),
        ) == [1, 0]
    });
}

#[test]
fn a_lowered_feature_is_off_and_stays_so() {
    let mut broker = Broker::start_with(&[("offsets.topic.num.partitions", "1")]);
    let set = |client: &mut Client, level| {
        let update = message!(FeatureUpdateKey; feature: text("group.version"), max_version_level: level, upgrade_type: 2);
        assert_eq!(
            client
                .call(
                    2,
                    &message!(UpdateFeaturesRequest; feature_updates: vec![update])
                )
                .error_code,
            0
        );
    };
    set(&mut broker.client(), 0);
    broker.restart();
    let mut client = broker.client();
    assert_eq!(
        error_of(join(&mut client, "g").error_code),
        Some(ErrorCode::UnsupportedVersion)
    );
    set(&mut client, 1);
    assert_eq!(join(&mut client, "g").error_code, 0);
}
