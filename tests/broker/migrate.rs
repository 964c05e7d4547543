//! `hayase migrate`, on directories that a hand-back has made Kafka's. `ci/migration` runs it
//! against Kafka itself.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{FlockOperation, fcntl_lock};

use crate::support::{Broker, Cluster, batch, hayase};

const METADATA_LOG: &str = "__cluster_metadata-0";
const FIRST_SEGMENT: &str = "00000000000000000000.log";

/// A lone broker's settings, in a form that Kafka would accept.
pub const LONE: &str = "listeners=PLAINTEXT://127.0.0.1:1,CONTROLLER://127.0.0.1:2\n\
                    controller.listener.names=CONTROLLER";

const VOTERS: &str = "controller.quorum.voters=1@127.0.0.1:1,2@127.0.0.1:2,3@127.0.0.1:3";

fn command(broker: &Broker, settings: &str, arguments: &str) -> Command {
    let file = broker.data_dir().with_file_name("server.properties");
    fs::write(
        &file,
        format!("log.dirs={}\n{settings}\n", broker.data_dir().display()),
    )
    .unwrap();
    let mut command = hayase();
    command.arg("migrate").args(arguments.split(' ')).arg(file);
    command
}

#[track_caller]
pub fn migrate(broker: &Broker, settings: &str, arguments: &str) -> String {
    let output = command(broker, settings, arguments).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(broker: &Broker, settings: &str, direction: &str, message: &str) {
    let files = || files_in(broker.data_dir());
    let before = files();
    let output = command(broker, settings, &format!("{direction} --execute"))
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && errors.contains(message),
        "{errors}"
    );
    assert!(files() == before, "the refusal changed a file");
}

/// Empty files are not opened, since closing `.lock` would release this process's lock on it.
pub fn files_in(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        match path.metadata().unwrap() {
            found if found.is_dir() => files.extend(files_in(&path)),
            found if found.len() == 0 => _ = files.insert(path, Vec::new()),
            _ => _ = files.insert(path.clone(), fs::read(path).unwrap()),
        }
    }
    files
}

/// A stopped broker whose directory is Kafka's, with the records `a` and `b` in the topic `t`.
fn kafkas() -> Broker {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    broker.client().append("t", 0, batch(&["a", "b"]));
    broker.stop();
    migrate(&broker, LONE, "to-kafka --execute");
    broker
}

#[test]
fn a_killed_broker_goes_to_kafka_and_back_twice_with_every_record() {
    let mut broker = Broker::start();
    let id = broker.client().create_topic("t", 1);
    for value in ["a", "b"] {
        broker.client().append("t", 0, batch(&[value]));
        broker.kill();
        migrate(&broker, LONE, "to-kafka --execute");
        let names = Vec::from_iter(files_in(broker.data_dir()).into_keys());
        let is_ours = |name: &str| {
            ["hayase", "journal", "log-b", "resume"]
                .iter()
                .any(|it| name.contains(it))
        };
        assert!(
            !names
                .iter()
                .any(|it| is_ours(it.file_name().unwrap().to_str().unwrap())),
            "{names:?}"
        );
        assert!(broker.try_start_again().is_err());

        let before = files_in(broker.data_dir());
        assert!(migrate(&broker, LONE, "from-kafka").contains("1 topic, 1 partition"));
        assert!(files_in(broker.data_dir()) == before);
        migrate(&broker, LONE, "from-kafka --execute");
        assert!(migrate(&broker, LONE, "from-kafka --execute").contains("Nothing to do"));
        assert!(broker.data_dir().join(METADATA_LOG).is_file());
        broker.start_again();
    }
    assert_eq!(broker.client().topic_metadata("t").topic_id, id);
    assert_eq!(broker.client().read_values("t", 0), ["a", "b"]);
}

#[test]
fn a_hand_back_before_the_first_start_restores_kafkas_metadata() {
    let broker = kafkas();
    let folder = broker.data_dir().join(METADATA_LOG);
    let kafkas_files = || {
        (
            files_in(&folder),
            fs::read(broker.data_dir().join("meta.properties")).unwrap(),
        )
    };
    let before = kafkas_files();
    migrate(&broker, LONE, "from-kafka --execute");
    assert!(migrate(&broker, LONE, "to-kafka --execute").contains("undo"));
    assert!(kafkas_files() == before);
}

#[test]
fn a_migration_that_is_killed_at_any_step_is_finished_by_the_next_run() {
    let mut broker = kafkas();
    let (mut step, mut was_killed) = (0, true);
    while std::mem::take(&mut was_killed) {
        step += 1;
        for direction in ["from-kafka --execute", "to-kafka --execute"] {
            let mut killed = command(&broker, LONE, direction);
            let status = killed
                .env("HAYASE_TEST_KILL_AT_STEP", step.to_string())
                .output()
                .unwrap()
                .status;
            assert!(status.success() || status.signal() == Some(9));
            was_killed |= !status.success();
            migrate(&broker, LONE, direction);
            if direction.starts_with("from") {
                broker.start_again();
                assert_eq!(broker.client().read_values("t", 0), ["a", "b"]);
                broker.stop();
            }
        }
    }
    assert!(step > 15, "{step}");
}

#[test]
fn a_running_broker_of_either_kind_is_refused() {
    let mut broker = kafkas();
    let lock = File::create(broker.data_dir().join(".lock")).unwrap();
    fcntl_lock(&lock, FlockOperation::LockExclusive).unwrap();
    assert_refused(&broker, LONE, "from-kafka", "Kafka is running");
    drop(lock);
    migrate(&broker, LONE, "from-kafka --execute");
    broker.start_again();
    let output = command(&broker, LONE, "to-kafka --execute")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("in use"));
    assert_eq!(broker.client().read_values("t", 0), ["a", "b"]);
}

#[test]
fn wrong_settings_and_unreadable_files_are_refused_with_nothing_changed() {
    let broker = kafkas();
    let (dir, absent) = (
        broker.data_dir().display(),
        broker.data_dir().with_file_name("absent"),
    );
    for (setting, message) in [
        ("node.id=7".to_owned(), "node.id is 7"),
        (
            "remote.log.storage.system.enable=true".to_owned(),
            "remote.log.storage.url",
        ),
        (
            format!("log.dirs={dir},{}", absent.display()),
            "absent: the directory is missing",
        ),
    ] {
        assert_refused(
            &broker,
            &format!("{LONE}\n{setting}"),
            "from-kafka",
            message,
        );
    }
    let old_message = [&[0; 11][..], &[14], &[0; 14]].concat();
    for (name, bytes, message) in [
        (
            "meta.properties".into(),
            &b"version=0\nbroker.id=1\n"[..],
            "ZooKeeper",
        ),
        (
            Path::new("t-0").join(FIRST_SEGMENT),
            &old_message,
            "format of Kafka 0.10",
        ),
        (
            Path::new(METADATA_LOG).join(FIRST_SEGMENT),
            b"",
            "it is empty",
        ),
    ] {
        let path = broker.data_dir().join::<PathBuf>(name);
        let original = fs::read(&path).unwrap();
        fs::write(&path, bytes).unwrap();
        assert_refused(&broker, LONE, "from-kafka", message);
        fs::write(&path, original).unwrap();
    }
}

#[test]
fn a_node_without_its_metadata_log_or_with_other_voters_is_refused() {
    let broker = kafkas();
    let listed =
        "process.roles=broker,controller\ncontroller.quorum.voters=1@127.0.0.1:2,2@127.0.0.1:3";
    assert_refused(
        &broker,
        &format!("{LONE}\n{listed}"),
        "from-kafka",
        "Kafka's voters are",
    );
    fs::remove_dir_all(broker.data_dir().join(METADATA_LOG)).unwrap();
    assert_refused(&broker, LONE, "from-kafka", "correct metadata.log.dir");
}

#[test]
fn of_two_copies_from_a_move_between_directories_the_current_one_is_served() {
    let mut broker = kafkas();
    let future = broker
        .data_dir()
        .join(format!("t-0.{}-future", "a".repeat(32)));
    fs::create_dir(&future).unwrap();
    let identity = "partition.metadata";
    fs::copy(
        broker.data_dir().join("t-0").join(identity),
        future.join(identity),
    )
    .unwrap();
    assert!(migrate(&broker, LONE, "from-kafka --execute").contains("-stray"));
    assert!(!future.exists());
    broker.start_again();
    assert_eq!(broker.client().read_values("t", 0), ["a", "b"]);
}

#[test]
fn a_replica_that_is_missing_or_has_lost_offsets_is_refused() {
    let mut broker = kafkas();
    let folder = broker.data_dir().join("t-0");
    let aside = broker.data_dir().with_file_name("aside");
    let refuses_missing = |broker: &Broker, direction| {
        fs::rename(&folder, &aside).unwrap();
        assert_refused(broker, LONE, direction, "is missing");
        fs::rename(&aside, &folder).unwrap();
    };
    refuses_missing(&broker, "from-kafka");
    migrate(&broker, LONE, "from-kafka --execute");
    broker.start_again();
    broker.stop();
    refuses_missing(&broker, "to-kafka");
    fs::write(folder.join("log-lost-tail"), "any").unwrap();
    assert_refused(&broker, LONE, "to-kafka", "Kafka would reuse");
}

#[test]
fn a_crashed_node_with_unsynced_replicas_is_handed_back_only_after_a_clean_stop() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic("t", 1, &[("flush.messages", "1000")]);
    cluster.wait_for_whole_isrs();
    cluster.kill_all();
    let settings = format!("node.id=1\n{VOTERS}");
    assert_refused(cluster.node(1), &settings, "to-kafka", "unsynced records");
    cluster.start_all();
    cluster.stop(1);
    migrate(cluster.node(1), &settings, "to-kafka --execute");
}

#[test]
fn a_cluster_is_founded_from_the_latest_copy_of_the_metadata() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic("early", 1, &[]);
    cluster
        .leader_client("early", 0)
        .append("early", 0, batch(&["a"]));
    cluster.wait_for_identical_logs("early", 0);
    // The node with the lowest id misses the second topic.
    cluster.stop(1);
    cluster.create_topic_on("late", &[&[2, 3]], &[]);
    cluster
        .leader_client("late", 0)
        .append("late", 0, batch(&["b"]));
    cluster.kill_all();
    for id in cluster.ids() {
        let settings = format!("node.id={id}\n{VOTERS}");
        migrate(cluster.node(id), &settings, "to-kafka --execute");
        migrate(cluster.node(id), &settings, "from-kafka --execute");
    }
    cluster.start_all();
    cluster.wait_for_whole_isrs();
    for (topic, value) in [("early", "a"), ("late", "b")] {
        assert_eq!(
            cluster.leader_client(topic, 0).read_values(topic, 0),
            [value]
        );
    }
}
