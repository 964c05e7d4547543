//! The values of the metrics, and the files that name them.

use std::collections::BTreeSet;

use hayase::protocol::batch::Compression;
use kafka_protocol::messages::{FindCoordinatorRequest, GroupId, HeartbeatRequest};
use regex::Regex;

use super::*;

const OFFSETS: &str = "__consumer_offsets";
pub(super) const ONE_COORDINATOR: (&str, &str) = ("offsets.topic.num.partitions", "1");
const SASL: (&str, &str) = ("listener.security.protocol.map", "PLAINTEXT:SASL_PLAINTEXT");
const AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const LAG: &str = r#"hayase_group_lag_records{group="g",topic="t"}"#;
const UNKNOWN: &str = r#"hayase_group_lag_unknown_partitions{group="g",topic="t"}"#;

pub(super) fn create_offsets_topic(client: &mut Client) {
    let request = FindCoordinatorRequest::default().with_key(text("g"));
    wait_until("a coordinator", || client.call(0, &request).error_code == 0);
}

/// A broker that has seen one of everything. Also gives the size of its one batch.
fn used_broker() -> (Broker, f64) {
    let broker = Broker::start_with(&[HTTP, ONE_COORDINATOR]);
    let mut client = broker.client();
    client.create_topic("t", 2);
    let three = edit_header(&batch(&["a", "b", "c"]), |header| {
        (header.producer_id.0, header.producer_epoch) = (1, 0);
        header.base_sequence = 0;
    });
    // The last is a retry.
    for partition in [0, 1, 1] {
        assert_eq!(client.append("t", partition, three.clone()), 0);
    }
    assert_eq!(client.produce("t", 2, three.clone()).error_code, 3);
    assert_eq!(client.fetch("t", 0, 0).error_code, 0);
    assert_eq!(client.fetch("t", 0, 9).error_code, 1);
    assert!(client.list_offset("t", 7, -1).error_code != 0);
    create_offsets_topic(&mut client);
    client.commit("g", "t", 0, 1);
    let beat = message!(HeartbeatRequest; group_id: GroupId(text("g")));
    for version in [0, 4] {
        assert_eq!(client.call(version, &beat).error_code, 25);
    }
    (broker, three.len() as f64)
}

#[test]
fn the_numbers_are_those_of_what_was_done() {
    let (broker, size) = used_broker();
    let (http, mut client) = (Http::of(&broker), broker.client());
    http.wait_for_sum("hayase_shard_connections", 1.0);
    let metrics = http.scrape();
    let errors =
        |api, error| format!("hayase_request_errors_total{{api=\"{api}\",error=\"{error}\"}}");
    for (series, expected) in [
        (r#"hayase_topic_in_bytes_total{topic="t"}"#, 2.0 * size),
        (r#"hayase_topic_in_records_total{topic="t"}"#, 6.0),
        (r#"hayase_topic_out_bytes_total{topic="t"}"#, size),
        (r#"hayase_topic_replicated_bytes_total{topic="t"}"#, 0.0),
        (r#"hayase_log_size_bytes{topic="t",partition="1"}"#, size),
        (r#"hayase_log_high_watermark{topic="t",partition="1"}"#, 3.0),
        (
            r#"hayase_request_duration_seconds_count{api="Produce"}"#,
            4.0,
        ),
        (r#"hayase_request_duration_seconds_count{api="Fetch"}"#, 2.0),
        (&errors("Produce", "UNKNOWN_TOPIC_OR_PARTITION"), 1.0),
        (&errors("Fetch", "OFFSET_OUT_OF_RANGE"), 1.0),
        (&errors("ListOffsets", "UNKNOWN_TOPIC_OR_PARTITION"), 1.0),
        (&errors("Heartbeat", "UNKNOWN_MEMBER_ID"), 2.0),
        (&errors("Produce", "KAFKA_STORAGE_ERROR"), 0.0),
        ("hayase_group_lag_left_out", 0.0),
        (LAG, 2.0),
        (UNKNOWN, 0.0),
        ("hayase_partitions_led", 3.0),
        ("hayase_partitions_under", 0.0),
        ("hayase_shard_replicas", 3.0),
        ("hayase_shard_up", 2.0),
        ("hayase_quorum_is_controller", 1.0),
        ("hayase_ready", 1.0),
    ] {
        assert_eq!(metrics.sum(series), Some(expected), "{series}");
    }
    assert_eq!(
        metrics.sum(r#"hayase_request_errors_total{api="CreateTopics""#),
        None
    );
    for series in [
        "hayase_request_duration_seconds_sum",
        "hayase_shard_cpu_seconds_total",
        "hayase_shard_inbox_messages_total",
        "hayase_shard_ring_submissions_total",
        "hayase_shard_io_bytes_total",
        "hayase_disk_free_bytes",
        "process_resident_memory_bytes",
    ] {
        assert!(metrics.sum(series) > Some(0.0), "{series}");
    }

    // An offset beyond the end is no negative lag, and a deleted topic leaves nothing behind.
    client.commit("g", "t", 1, 50);
    let metrics = http.scrape();
    assert_eq!(
        (metrics.sum(LAG), metrics.sum(UNKNOWN)),
        (Some(2.0), Some(1.0))
    );
    Shell(broker.address().to_string()).ok("topic delete t");
    assert!(!http.scrape().page.contains("topic=\"t\""));
}

#[test]
fn a_groups_name_stays_one_plain_label() {
    let (broker, _) = used_broker();
    for group in ["a\n", "a\\n", "\"} 1\nforged{x=\"", "\u{1b}[2J\r\u{202e}"] {
        broker.client().commit(group, "t", 0, 0);
    }
    let metrics = Http::of(&broker).scrape();
    for label in [
        r"a\\n",
        r"a\\\\n",
        r#"\"} 1\\nforged{x=\""#,
        r"\\u{1b}[2J\\r\\u{202e}",
    ] {
        let series = format!("hayase_group_lag_records{{group=\"{label}\",topic=\"t\"}}");
        assert_eq!(metrics.sum(&series), Some(3.0), "{}", metrics.page);
    }
    assert!(metrics.page.is_ascii() && !metrics.page.contains(['\r', '\u{1b}']));
}

#[test]
fn long_names_are_cut_and_stay_apart() {
    let (broker, _) = used_broker();
    for end in ["a", "b"] {
        broker
            .client()
            .commit(&("é".repeat(16_000) + end), "t", 0, 0);
    }
    let metrics = Http::of(&broker).scrape();
    let start = format!("hayase_group_lag_records{{group=\"{}...", "é".repeat(127));
    assert_eq!(metrics.sum(&start), Some(6.0));
    assert!(metrics.page.lines().all(|line| line.len() < 400));
}

#[test]
fn those_who_are_turned_away_are_counted() {
    let broker = Broker::start_with(&[
        HTTP,
        SASL,
        ("sasl.jaas.config", &accepting(&[("ann", "pw")])),
        ("authorizer.class.name", AUTHORIZER),
        ("max.connections", "1"),
    ]);
    let connect =
        |password| Client::try_connect_as(broker.address(), &login("PLAIN", "ann", password));
    let http = Http::of(&broker);
    assert!(connect("wrong").is_err());
    http.wait_for_sum("hayase_shard_connections", 0.0);
    let mut ann = connect("pw").unwrap();
    assert_eq!(ann.produce("t", 0, batch(&["a"])).error_code, 29);
    assert!(connect("pw").is_err());
    for event in [
        "failed_handshakes",
        "handshakes",
        "denials",
        "refused_connections",
    ] {
        http.wait_for_sum(&format!("hayase_{event}_total"), 1.0);
    }
}

#[test]
fn scrapes_at_the_same_time_share_their_work() {
    let broker = Broker::start_with(&[HTTP]);
    let http = Http::of(&broker);
    broker.signal("STOP");
    let streams = [(); 20].map(|()| {
        let mut stream = http.connect();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream
    });
    broker.signal("CONT");
    // Each sample is a message to the shard, so no two have the same count.
    let count = |stream| {
        let page = std::io::read_to_string(stream).unwrap();
        let mut lines = page.lines();
        let line = lines.find(|it| it.starts_with("hayase_shard_inbox_messages_total"));
        line.unwrap().to_owned()
    };
    assert!(BTreeSet::from(streams.map(count)).len() <= 5);
}

#[test]
fn a_cluster_reports_lag_across_brokers_and_the_loss_of_one() {
    let users = jaas("node", "secret").replace(';', " user_admin=\"pw\";");
    let settings = [
        HTTP,
        ONE_COORDINATOR,
        ("broker.session.timeout.ms", "3000"),
        ("auto.leader.rebalance.enable", "false"),
        // The nodes' own user has no ACL, and still gets the ends of logs.
        SASL,
        ("sasl.jaas.config", &users),
        ("authorizer.class.name", AUTHORIZER),
        ("super.users", "User:admin"),
    ];
    let mut cluster = Cluster::new(3, &settings);
    cluster.connect_as(login("PLAIN", "admin", "pw"));
    cluster.start_all();
    create_offsets_topic(&mut cluster.any_client());
    let coordinator = cluster.leader(OFFSETS, 0);
    let [other, victim] = cluster.followers(OFFSETS, 0)[..] else {
        panic!("it has three replicas");
    };
    cluster.create_topic_on("t", &[&[coordinator], &[other], &[victim]], &[]);
    cluster.create_topic_on("u", &[&[other, victim]], &[("min.insync.replicas", "2")]);
    let written_ms = now_ms() - 60_000;
    let five = batch_of(Compression::None, written_ms, &["a"; 5]);
    cluster.leader_client("u", 0).append("u", 0, five.clone());
    for partition in 0..3 {
        let mut leader = cluster.leader_client("t", partition);
        leader.append("t", partition, five.clone());
        cluster
            .client(coordinator)
            .commit("g", "t", partition, partition.into());
    }
    let [here, there] = [coordinator, other].map(|id| Http::of(cluster.node(id)));
    here.wait_for_sum(LAG, 5.0 + 4.0 + 3.0);
    assert_eq!(there.scrape().sum("hayase_group_lag_records"), None);
    let replicated = r#"hayase_topic_replicated_bytes_total{topic="u"}"#;
    there.wait_for_sum(replicated, five.len() as f64);

    cluster.kill(victim);
    there.wait_for_sum("hayase_partitions_offline", 1.0);
    there.wait_for_sum("hayase_partitions_under_replicated", 1.0);
    there.wait_for_sum("hayase_partitions_under_min_isr", 1.0);
    there.wait_for_sum("hayase_isr_shrinks_total", 1.0);
    there.wait_for_sum(r#"hayase_cluster_brokers{state="fenced"}"#, 1.0);
    here.wait_for_sum(LAG, 5.0 + 4.0);
    here.wait_for_sum(UNKNOWN, 1.0);

    cluster.start_node(victim);
    there.wait_for_sum("hayase_isr_expands_total", 1.0);
    there.wait_for_sum("hayase_partitions_under", 0.0);
    here.wait_for_sum(LAG, 12.0);

    // Only another broker has the one record that the group has yet to read.
    cluster.client(coordinator).commit("h", "t", 1, 4);
    here.wait_for_age(r#"hayase_group_lag_seconds{group="h""#, written_ms);
}

#[test]
fn the_manual_names_every_metric_and_the_dashboard_and_alerts_no_others() {
    let ((mut broker, _), store) = (used_broker(), tempfile::tempdir().unwrap());
    let mut metrics = Http::of(&broker).scrape();
    broker.set("remote.log.storage.system.enable", true);
    broker.set(
        "remote.log.storage.url",
        format!("file://{}", store.path().display()),
    );
    broker.restart();
    (broker.client()).create_topic_with("tiered", 1, &[("remote.storage.enable", "true")]);
    metrics.series.extend(Http::of(&broker).scrape().series);
    let mut cluster = Cluster::start_with(1, &[HTTP]);
    cluster.add_broker();
    cluster.create_topic_on("replicated", &[&[1, 2]], &[]);
    cluster.client(1).append("replicated", 0, batch(&["a"]));
    metrics
        .series
        .extend(Http::of(cluster.node(1)).scrape().series);
    let read = |path| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR")));
    let names = |text: &str| -> BTreeSet<String> {
        let name = Regex::new("(hayase|process)_[a-z][a-z_]*").unwrap();
        let found = name.find_iter(text);
        found.map(|name| name.as_str().to_owned()).collect()
    };
    let served = names(&Vec::from_iter(metrics.series.into_keys()).join(" "));
    assert_eq!(names(&read("docs/metrics.md").unwrap()), served);

    let dashboard = read("tuning/grafana-dashboard.json").unwrap();
    let alerts = read("tuning/prometheus-alerts.yml").unwrap();
    serde_json::from_str::<serde_json::Value>(&dashboard).unwrap();
    serde_norway::from_str::<serde_json::Value>(&alerts).unwrap();
    for used in [names(&dashboard), names(&alerts)] {
        let unknown: Vec<_> = used.difference(&served).collect();
        assert!(used.len() > 10 && unknown.is_empty(), "{unknown:?}");
    }
    let manual = read("docs/operations.md").unwrap();
    for alert in alerts.lines().filter_map(|it| it.split_once("- alert: ")) {
        assert!(manual.contains(alert.1), "{}", alert.1);
    }
}
