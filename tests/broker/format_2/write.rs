//! Makes the directories that the tests of format 2 open.

use std::fs;
use std::path::Path;
use std::time::Duration;

use hayase::client::AcknowledgeType::{Accept, Reject, Release};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;

use super::*;
use crate::format_1::{SEGMENT_BYTES, new_directory, set_quota};
use crate::migrate::{LONE, files_in, migrate};
use crate::transactions::producer::{Producer, V2};

const ALL_REMOTE: [(&str, &str); 3] = [
    ("remote.storage.enable", "true"),
    ("retention.ms", "-1"),
    ("local.retention.ms", "1"),
];

/// Run it with `HAYASE_TEST_FORMAT_DIR` set to a directory that does not exist.
#[test]
#[ignore = "writes the directory of a new format"]
fn write_a_directory() {
    let target = new_directory();
    let (site, broker) = (Site::new(), Broker::builder().cores(1));
    let mut broker = broker.data_dir(site.path("a")).build();
    fs::create_dir(site.path("store")).unwrap();
    take_over_and_recover(&site, &mut broker);
    add_and_remove_nodes(&site, &mut broker);

    site.configure(&mut broker);
    broker.set("bootstrap.user", format!("admin:{ADMIN_PASSWORD}"));
    for interval in [
        "remote.log.manager.task.interval.ms",
        "log.retention.check.interval.ms",
        "log.cleaner.backoff.ms",
    ] {
        broker.set(interval, 20);
    }
    broker.start_again();
    let mut secured = Secured::of(broker);
    format_1::write_topics(&mut secured);
    let segment_bytes = SEGMENT_BYTES.to_string();
    (secured.admin).set_topic_config("words", "segment.bytes", Some(&segment_bytes));
    format_1::write_groups_and_transactions(&mut secured);
    write_compacted(&mut secured.admin);
    write_tiered(&site, &mut secured.admin);
    write_settings(&mut secured.admin);
    write_share_group(&mut secured);
    write_journal_and_kill(&site, secured.broker);
    keep(&site, &target);
}

fn plain_broker(site: &Site, id: i32) -> Broker {
    let builder = Broker::builder().set("node.id", id);
    builder.set(VOTERS, site.voter()).start()
}

/// Leaves the cluster's name, its origin in Kafka and its recovery in a snapshot of the metadata.
fn take_over_and_recover(site: &Site, broker: &mut Broker) {
    broker.set("cluster.id", CLUSTER_ID);
    broker.start_again();
    broker.stop();
    migrate(broker, LONE, "to-kafka --execute");
    migrate(broker, LONE, "from-kafka --execute");
    broker.set(VOTERS, site.voter());
    broker.start_again();
    // A cluster of one would need no recovery.
    plain_broker(site, 4).stop();
    broker.stop();
    let mut recover = hayase();
    recover.args(["cluster", "recover", "--execute", "--data-dir"]);
    let output = recover.arg(broker.data_dir()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// The dedicated controller 2 votes for a while and stays registered. The broker 3 is unregistered.
fn add_and_remove_nodes(site: &Site, broker: &mut Broker) {
    let shell = Shell(broker.address().to_string());
    let role_of_2 = || {
        let quorum = shell.command("cluster quorum --json").output().unwrap();
        let quorum = serde_json::from_slice(&quorum.stdout).unwrap_or(serde_json::Value::Null);
        quorum["members"][1]["role"].clone()
    };
    let mut controller = Broker::builder().set("node.id", 2).cores(1).build();
    let voters = format!("{},2@{}", site.voter(), controller.address());
    controller.set("process.roles", "controller");
    controller.set("controller.listener.names", "CONTROLLER");
    controller.set(
        "listeners",
        format!("CONTROLLER://{}", controller.address()),
    );
    controller.set(VOTERS, &voters);
    broker.set(VOTERS, &voters);
    broker.start_again();
    controller.start_again();
    wait_until("a second voter", || role_of_2() == "voter");
    // The active controller applies its own list of voters.
    broker.set(VOTERS, site.voter());
    broker.kill_and_restart();
    wait_until("the second voter to go", || {
        let role = role_of_2();
        if role == "controller" {
            controller.kill_and_restart();
        }
        role == "observer"
    });
    controller.kill();

    plain_broker(site, 3).stop();
    shell.ok("cluster unregister 3");
    broker.stop();
}

fn write_compacted(admin: &mut Client) {
    let forever = i64::MAX.to_string();
    let settings = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "1"),
        ("delete.retention.ms", &forever),
    ];
    admin.create_topic_with("compacted", 1, &settings);
    let written = [
        ("a", Some("old")),
        ("b", Some("old")),
        ("a", Some("new")),
        ("b", None),
    ];
    admin.append("compacted", 0, keyed_batch(&written));
    wait_until("compaction", || admin.read_all("compacted", 0).len() == 2);
}

/// Its first record is deleted, and it has an aborted transaction. Another tiered topic is deleted.
fn write_tiered(site: &Site, admin: &mut Client) {
    for topic in ["tiered", "expired"] {
        admin.create_topic_with(topic, 1, &[ALL_REMOTE[0], ALL_REMOTE[1]]);
        admin.append(topic, 0, batch(&["deleted"]));
    }
    let mut producer = Producer::start(admin, "tiering", V2, 900_000);
    producer.topic = "tiered";
    for (value, commit) in [("aborted", false), ("uploaded", true)] {
        producer.write(admin, 0, value);
        producer.end(admin, commit).unwrap();
    }
    assert_eq!(committed_in(admin, "tiered", 0), ["deleted", "uploaded"]);
    for topic in ["tiered", "expired"] {
        admin.set_topic_config(topic, ALL_REMOTE[2].0, Some(ALL_REMOTE[2].1));
        let end = admin.end_offset(topic, 0);
        wait_until("the local log to empty", || {
            local_start(admin, topic) == end
        });
    }
    admin.delete_records("tiered", 1).unwrap();
    let delete = message!(DeleteTopicsRequest; topic_names: vec![topic_name("expired")]);
    assert_eq!(errors(&admin.call(5, &delete)), []);
    wait_until("the objects to go", || {
        let folder = site.path("store/expired");
        !folder.exists() || files_in(&folder).is_empty()
    });
}

fn write_settings(admin: &mut Client) {
    for (kind, name, key, value) in SETTINGS {
        admin.set_config(kind, name, key, Some(value));
    }
    set_quota(
        admin,
        ("ip", Some(ADDRESS)),
        "connection_creation_rate",
        50.0,
    );
    let (feature, level) = LOWERED_FEATURE;
    let update = message!(FeatureUpdateKey; feature: text(feature), max_version_level: level, upgrade_type: 2);
    let request = message!(UpdateFeaturesRequest; feature_updates: vec![update]);
    assert_eq!(errors(&admin.call(2, &request)), []);
}

fn write_share_group(secured: &mut Secured) {
    secured.admin.create_topic("jobs", 1);
    let jobs = [
        ("accepted", Accept),
        ("released", Release),
        ("rejected", Reject),
    ];
    secured
        .admin
        .append("jobs", 0, batch(&jobs.map(|(value, _)| value)));
    let mut worker = worker(&secured.broker);
    let locks = jobs.map(|_| worker.poll(DEADLINE).unwrap().unwrap().into_lock());
    for (lock, (_, outcome)) in locks.into_iter().zip(jobs) {
        worker.acknowledge(lock, outcome);
    }
    worker.close().unwrap();
    secured.admin.append("jobs", 0, batch(&["waiting"]));
}

/// The restart leaves all earlier records out of the journal.
fn write_journal_and_kill(site: &Site, mut broker: Broker) {
    broker.restart();
    let mut admin = log_in(&broker, "admin", ADMIN_PASSWORD).unwrap();
    admin.create_topic("journaled", 1);
    admin.append("journaled", 0, batch(&["synced"]));
    let mut dirs = ["a", "b"].map(|dir| site.path(dir)).into_iter();
    let dir = dirs.find(|dir| dir.join(SEGMENT).exists()).unwrap();
    let synced = fs::read(dir.join(SEGMENT)).unwrap();
    wait_until("a journal file", || {
        let is_whole = |path: &PathBuf| fs::metadata(path).unwrap().len() == 8 << 20;
        (site.journal_files().iter()).any(|it| it.starts_with(&dir) && is_whole(it))
    });
    // Nothing shows when that file has been synced. If it was too soon, the tests fail.
    std::thread::sleep(Duration::from_secs(1));
    for word in LAST_WORDS {
        admin.append("journaled", 0, batch(&[word]));
    }
    broker.kill();
    // As after a power cut.
    fs::write(dir.join(SEGMENT), synced).unwrap();
}

/// Copies all but the journals' unused space, and the path of the place where it was written.
fn keep(site: &Site, target: &Path) {
    for path in site.journal_files() {
        let bytes = fs::read(&path).unwrap();
        match bytes.iter().rposition(|byte| *byte != 0) {
            Some(last) => fs::write(path, &bytes[..(last + 1).next_multiple_of(4096)]).unwrap(),
            None => fs::remove_file(path).unwrap(),
        }
    }
    let root = site.root.path().to_str().unwrap();
    site.rename_root(root, NOMINAL_ROOT);
    for name in ["a", "b", "store"] {
        copy(&site.path(name), &target.join(name));
    }
    for (path, bytes) in files_in(target) {
        assert!(!String::from_utf8_lossy(&bytes).contains(root), "{path:?}");
    }
}
