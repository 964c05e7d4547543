//! Opens the directories of a broker of format 2, and finds everything. They have all that format 1
//! has, in two log directories and a remote store. The broker was killed with records only in its
//! journal.
//!
//! If this fails, directories in use no longer open. Mend the code, never the files.

mod write;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hayase::client::{ShareConfig, ShareConsumer};
use hayase::config::{self, Sources};
use hayase::protocol::NodeId;
use hayase::quorum::StoredMetadata;
use hayase::storage::DataDir;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::*;
use tempfile::TempDir;

use crate::access::{ADMIN_PASSWORD, SECURED, Secured, errors, log_in};
use crate::format_1::{self, TIMELESS, copy};
use crate::support::*;
use crate::transactions::producer::committed_in;

const KEPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/2");
/// Where the kept `hayase.dirs` says that the directories were.
const NOMINAL_ROOT: &str = "/srv/hayase";
const VOTERS: &str = "controller.quorum.voters";
const CLUSTER_ID: &str = "Zm9ybWF0LTItY2x1c3Rlcg";
const SEGMENT: &str = "journaled-0/00000000000000000000.log";
const LAST_WORDS: [&str; 3] = ["only", "in the", "journal"];
const MORE_TOPICS: [&str; 5] = [
    "__share_group_state",
    "compacted",
    "jobs",
    "journaled",
    "tiered",
];
const ADDRESS: &str = "192.0.2.7";
const LOWERED_FEATURE: (&str, i16) = ("share.version", 1);
/// For the cluster and for a group: a resource type and name, a key and a value.
const SETTINGS: [(i8, &str, &str, &str); 3] = [
    (4, "", "max.connections.per.ip", "777"),
    (32, "workers", "share.auto.offset.reset", "earliest"),
    (32, "workers", "share.delivery.count.limit", "7"),
];

/// The log directories `a` and `b`, the remote store `store`, and the quorum's port.
struct Site {
    root: TempDir,
    quorum_port: ReservedPort,
}

impl Site {
    fn new() -> Self {
        Self {
            root: TempDir::new().unwrap(),
            quorum_port: free_port(),
        }
    }

    /// With a copy of the kept directories.
    fn kept() -> Self {
        let site = Self::new();
        copy(KEPT.as_ref(), site.root.path());
        site.rename_root(NOMINAL_ROOT, site.root.path().to_str().unwrap());
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn rename_root(&self, from: &str, to: &str) {
        let file = self.path("a/hayase.dirs");
        fs::write(&file, fs::read_to_string(&file).unwrap().replace(from, to)).unwrap();
    }

    fn voter(&self) -> String {
        format!("1@{}", self.quorum_port.address())
    }

    fn configure(&self, broker: &mut Broker) {
        let root = self.root.path().display();
        broker.set_data_dir(format!("{root}/a,{root}/b").into());
        for (key, value) in [SECURED, TIMELESS].concat() {
            broker.set(key, value);
        }
        broker.set(VOTERS, self.voter());
        broker.set("sasl.jaas.config", jaas("node", "its password"));
        broker.set("share.coordinator.state.topic.num.partitions", 1);
        broker.set("remote.log.storage.system.enable", true);
        broker.set("remote.log.storage.url", format!("file://{root}/store"));
        broker.connect_as(login("PLAIN", "admin", ADMIN_PASSWORD));
    }

    fn start(&self) -> Broker {
        let mut broker = Broker::builder().build();
        self.configure(&mut broker);
        broker.start_again();
        broker
    }

    fn journal_files(&self) -> Vec<PathBuf> {
        let entries = ["a", "b"].map(|dir| fs::read_dir(self.path(dir)).unwrap());
        let entries = entries.into_iter().flatten().map(Result::unwrap);
        let journals =
            entries.filter(|it| it.file_name().to_string_lossy().starts_with("journal."));
        journals.map(|it| it.path()).collect()
    }
}

fn admin_login() -> [(&'static str, String); 3] {
    [
        ("security.protocol", "SASL_PLAINTEXT".into()),
        ("sasl.mechanism", "SCRAM-SHA-512".into()),
        ("sasl.jaas.config", jaas("admin", ADMIN_PASSWORD)),
    ]
}

/// A member of the share group `workers`.
fn worker(broker: &Broker) -> ShareConsumer {
    let mut config = ShareConfig::new(broker.address().to_string().as_str(), "workers");
    config.connection = config.connection.with_properties(admin_login()).unwrap();
    let mut worker = ShareConsumer::connect(config).unwrap();
    worker.subscribe(["jobs"]).unwrap();
    worker
}

fn local_start(admin: &mut Client, topic: &str) -> i64 {
    let partitions = vec![message!(ListOffsetsPartition; timestamp: -4)];
    let topics = vec![message!(ListOffsetsTopic; name: topic_name(topic), partitions: partitions)];
    let request = message!(ListOffsetsRequest; replica_id: BrokerId(-1), topics: topics);
    admin.call(11, &request).topics[0].partitions[0].offset
}

#[test]
fn everything_is_there_and_a_clean_stop_leaves_no_journal() {
    let site = Site::kept();
    let mut broker = site.start();
    format_1::find_everything(&broker, &MORE_TOPICS);
    let admin = &mut broker.client();
    find_cluster(admin);
    find_directories(admin);
    find_settings(admin);
    find_share_group(&broker);
    find_tiered(&site, &broker, admin);

    let compacted = admin.read_all("compacted", 0).into_iter();
    assert_eq!(
        Vec::from_iter(compacted.map(|it| (it.offset, it.key.unwrap(), it.value))),
        [(2, "a".into(), Some("new".into())), (3, "b".into(), None)]
    );
    assert_eq!(admin.read_values("journaled", 0)[1..], LAST_WORDS);
    assert_eq!(admin.append("journaled", 0, batch(&["new"])), 4);
    broker.stop();
    assert_eq!(site.journal_files(), [] as [PathBuf; 0]);
}

fn find_cluster(admin: &mut Client) {
    let request = message!(DescribeClusterRequest; include_fenced_brokers: true);
    let cluster = admin.call(2, &request);
    assert_eq!(&*cluster.cluster_id, CLUSTER_ID);
    assert_eq!(
        Vec::from_iter(cluster.brokers.iter().map(|it| it.broker_id.0)),
        [1]
    );
    let features = message!(ApiVersionsRequest;
        client_software_name: text("test"), client_software_version: text("1"));
    let features = admin.call(4, &features).finalized_features;
    let mut levels = features.iter().map(|it| (&*it.name, it.max_version_level));
    assert!(levels.any(|it| it == LOWERED_FEATURE), "{features:?}");
}

/// Each replica is served from the directory that has its folder.
fn find_directories(admin: &mut Client) {
    let dirs = admin
        .call(4, &message!(DescribeLogDirsRequest; topics: None))
        .results;
    assert_eq!((dirs.len(), errors(&dirs)), (2, vec![]));
    for (dir, name) in dirs.iter().zip(["a", "b"]) {
        assert!(dir.log_dir.ends_with(name) && !dir.topics.is_empty());
        for topic in &dir.topics {
            for partition in &topic.partitions {
                let folder = format!("{name}/{}-{}", &*topic.name.0, partition.partition_index);
                assert!(Path::new(KEPT).join(&folder).is_dir(), "{folder}");
            }
        }
    }
}

fn find_settings(admin: &mut Client) {
    for (kind, name, key, value) in SETTINGS {
        let resource = message!(DescribeConfigsResource;
            resource_type: kind, resource_name: text(name), configuration_keys: Some(vec![text(key)]));
        let reply = admin.call(
            4,
            &message!(DescribeConfigsRequest; resources: vec![resource]),
        );
        assert_eq!(reply.results[0].configs[0].value.as_deref(), Some(value));
    }
    let by_address = message!(describe_client_quotas_request::ComponentData;
        entity_type: text("ip"), _match: Some(text(ADDRESS)));
    let request = message!(DescribeClientQuotasRequest; components: vec![by_address]);
    let quota = admin
        .call(1, &request)
        .entries
        .unwrap()
        .remove(0)
        .values
        .remove(0);
    assert_eq!(
        (&*quota.key, quota.value),
        ("connection_creation_rate", 50.0)
    );
}

/// The accepted and the rejected record do not come again.
fn find_share_group(broker: &Broker) {
    let mut worker = worker(broker);
    let delivered = [(); 2].map(|()| {
        let record = worker.poll(DEADLINE).unwrap().unwrap();
        (record.delivery_count(), record.into_lock().offset())
    });
    assert_eq!(delivered, [(2, 1), (1, 3)]);
}

/// The objects serve the topic, and are enough to restore it.
fn find_tiered(site: &Site, broker: &Broker, admin: &mut Client) {
    assert_eq!(
        (
            admin.start_offset("tiered", 0),
            local_start(admin, "tiered")
        ),
        (1, 5)
    );
    let properties = site.path("admin.properties");
    let lines = admin_login().map(|(key, value)| format!("{key}={value}\n"));
    fs::write(&properties, lines.concat()).unwrap();
    let shell = Shell(broker.address().to_string());
    let run = |line: &str| shell.ok(&format!("{line} --command-config {}", properties.display()));
    run("topic restore restored --from tiered");
    for topic in ["tiered", "restored"] {
        let read = |level| {
            run(&format!(
                "consume {topic} -e --isolation-level {level} --format %o:%v"
            ))
        };
        assert_eq!(read("read_uncommitted"), "1:aborted\n3:uploaded\n");
        assert_eq!(read("read_committed"), "3:uploaded\n");
    }
}

/// No request shows these.
#[test]
fn the_metadata_has_the_clusters_history() {
    let site = Site::kept();
    let flags = vec![(VOTERS.to_owned(), site.voter())];
    let sources = Sources {
        flags,
        ..Sources::default()
    };
    let config = Arc::new(config::load(sources).unwrap().0);
    let dirs = DataDir::open_existing(site.path("a")).unwrap();
    let image = StoredMetadata::read(&dirs, &config).unwrap().image;
    let recovery = image.recovery().unwrap();
    assert_eq!((recovery.generation, recovery.node), (1, 1));
    let origin = image.kafka_origin().unwrap();
    assert!(
        origin.features.contains(&("metadata.version".into(), 25)),
        "{origin:?}"
    );
    let nodes = image.nodes().map(|it| (it.id, it.is_broker));
    assert_eq!(
        Vec::from_iter(nodes),
        [(NodeId(1), true), (NodeId(2), false)]
    );
    assert_eq!(image.voter_count(), 1);
    assert!(
        ["gone", "expired"]
            .iter()
            .all(|it| image.was_name_deleted(it))
    );
}

#[test]
fn repair_replays_the_journal_and_then_finds_nothing_lost() {
    let site = Site::kept();
    let repair = |flags: &[&str]| {
        let mut command = hayase();
        command.args(["repair", "--data-dir"]).arg(site.path("a"));
        command.args(flags).output().unwrap()
    };
    let shown = repair(&[]).stderr;
    assert!(String::from_utf8_lossy(&shown).contains("only in its journal"));
    assert!(repair(&["--execute"]).status.success());
    assert_eq!(site.journal_files(), [] as [PathBuf; 0]);
    let broker = site.start();
    assert_eq!(broker.client().read_values("journaled", 0)[1..], LAST_WORDS);
}
