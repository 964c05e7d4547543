//! Brokers with several directories in `log.dirs`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use hayase::protocol::ErrorCode::{self, *};
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::describe_log_dirs_response::DescribeLogDirsResult;
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, DescribeLogDirsRequest};
use tempfile::TempDir;

use crate::support::*;
use crate::volume::Volume;

const RATE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";
const QUICK_REBUILD: (&str, &str) = ("log.dir.failure.timeout.ms", "500");

fn list(dirs: &[&Path]) -> PathBuf {
    let texts = Vec::from_iter(dirs.iter().map(|dir| dir.to_str().unwrap()));
    texts.join(",").into()
}

fn two_dirs() -> (TempDir, PathBuf, PathBuf) {
    let root = tempfile::tempdir().unwrap();
    let [a, b] = ["a", "b"].map(|name| root.path().join(name));
    (root, a, b)
}

fn describe(client: &mut Client) -> Vec<DescribeLogDirsResult> {
    (client.call(5, &message!(DescribeLogDirsRequest; topics: None))).results
}

/// For each partition of `t` the index of its directory, leaving out those that are moving.
fn homes(client: &mut Client) -> BTreeMap<i32, usize> {
    let (mut homes, mut moving) = (BTreeMap::new(), Vec::new());
    for (dir, result) in describe(client).into_iter().enumerate() {
        let topics = result
            .topics
            .into_iter()
            .filter(|it| it.name.as_str() == "t");
        for partition in topics.flat_map(|it| it.partitions) {
            homes.insert(partition.partition_index, dir);
            moving.extend(partition.is_future_key.then_some(partition.partition_index));
        }
    }
    homes.retain(|index, _| !moving.contains(index));
    homes
}

fn partition_in(client: &mut Client, dir: usize) -> i32 {
    *homes(client).iter().find(|it| *it.1 == dir).unwrap().0
}

fn ask_to_move(client: &mut Client, partition: i32, dir: &Path) -> Option<ErrorCode> {
    let topic =
        message!(AlterReplicaLogDirTopic; name: topic_name("t"), partitions: vec![partition]);
    let dir = message!(AlterReplicaLogDir; path: text(dir.to_str().unwrap()), topics: vec![topic]);
    let reply = client.call(2, &message!(AlterReplicaLogDirsRequest; dirs: vec![dir]));
    error_of(reply.results[0].partitions[0].error_code)
}

fn wait_for_home(client: &mut Client, partition: i32, dir: usize) {
    wait_until("the replica to be there", || {
        homes(client).get(&partition) == Some(&dir)
    });
}

fn wait_for_error(client: &mut Client, dir: usize, error: Option<ErrorCode>) {
    wait_until("the directory's state", || {
        error_of(describe(client)[dir].error_code) == error
    });
}

fn write(client: &mut Client, partition: i32, value: &str) -> Result<i64, ErrorCode> {
    let reply = client.call(12, &produce_request("t", partition, batch(&[value])));
    let answer = &reply.responses[0].partition_responses[0];
    error_of(answer.error_code).map_or(Ok(answer.base_offset), Err)
}

fn folders_of_t(dir: &Path) -> Vec<String> {
    let names = fs::read_dir(dir).unwrap();
    let names = names.map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names.filter(|name| name.starts_with("t-")));
    names.sort();
    names
}

#[test]
fn the_command_line_shows_directories_and_moves_a_replica() {
    let (_root, a, b) = two_dirs();
    let broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    let (shell, client) = (Shell(broker.address().to_string()), &mut broker.client());
    client.create_topic("t", 2);
    let (partition, to) = (partition_in(client, 0), b.to_str().unwrap());
    let moving = format!("cluster move-dir t -p {partition} --broker 1 --to");
    shell.fails(&format!("{moving} /elsewhere"), 1, to);
    shell.ok(&format!("{moving} {to}/"));
    assert_eq!(homes(client)[&partition], 0);
    shell.ok(&format!("{moving} {to} --execute"));
    wait_for_home(client, partition, 1);
    assert_eq!(shell.ok("cluster dirs --topic t").matches(to).count(), 2);
    assert_eq!(shell.ok("cluster dirs").matches("online").count(), 2);
}

#[test]
fn replicas_spread_evenly_and_outlast_a_crash_and_a_new_order_of_the_list() {
    let (root, a, b) = two_dirs();
    let metadata = root.path().join("metadata");
    let builder = Broker::builder().data_dir(list(&[&a, &b]));
    let mut broker = builder.set("metadata.log.dir", metadata.display()).start();
    let client = &mut broker.client();
    client.create_topic("t", 8);
    assert_eq!([folders_of_t(&a).len(), folders_of_t(&b).len()], [4, 4]);
    assert!(metadata.join("hayase.metadata").exists() && !a.join("hayase.metadata").exists());
    (0..8).for_each(|index| assert_eq!(write(client, index, &format!("v{index}")), Ok(0)));

    broker.set_data_dir(list(&[&b, &a]));
    broker.kill_and_restart();
    for index in 0..8 {
        assert_eq!(
            broker.client().read_values("t", index),
            [format!("v{index}")]
        );
    }
}

#[test]
fn a_directory_can_be_added_and_the_first_one_cordoned() {
    let (_root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(&a).start();
    broker.client().create_topic("old", 1);
    broker.client().append("old", 0, batch(&["kept"]));
    broker.set_data_dir(list(&[&b, &a]));
    broker.restart();
    assert!(broker.stderr().contains("the metadata stays in"));
    let client = &mut broker.client();
    assert_eq!(client.read_values("old", 0), ["kept"]);

    let both = list(&[&a, &b]);
    for refused in ["*", "/elsewhere", both.to_str().unwrap()] {
        assert!(
            client
                .try_set_config(4, "1", "cordoned.log.dirs", Some(refused))
                .is_err()
        );
    }
    client.set_broker_config(1, "cordoned.log.dirs", a.to_str());
    client.create_topic("t", 4);
    assert_eq!(folders_of_t(&b).len(), 4);
    assert!(describe(client)[1].is_cordoned);
    assert_eq!(ask_to_move(client, 0, &a), Some(InvalidReplicaAssignment));
}

#[test]
fn a_missing_directory_is_never_taken_for_an_empty_one() {
    let (root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    let client = &mut broker.client();
    client.create_topic("t", 2);
    let [on_a, on_b] = [0, 1].map(|dir| partition_in(client, dir));
    assert_eq!(write(client, on_b, "away"), Ok(0));
    broker.stop();
    let away = root.path().join("away");
    fs::rename(&b, &away).unwrap();

    // Gone, an empty mount point, and misspelt.
    let misspelt = root.path().join("bb");
    for (round, second) in [&b, &b, &misspelt].into_iter().enumerate() {
        broker.set_data_dir(list(&[&a, second]));
        broker.start_again();
        let client = &mut broker.client();
        assert_eq!(write(client, on_b, "refused"), Err(KafkaStorageError));
        assert_eq!(write(client, on_a, "taken"), Ok(round as i64));
        if *second == b {
            assert_eq!(
                error_of(describe(client)[1].error_code),
                Some(KafkaStorageError)
            );
            assert_eq!(ask_to_move(client, on_a, &b), Some(KafkaStorageError));
        }
        broker.stop();
        fs::create_dir_all(&b).unwrap();
        assert_eq!(fs::read_dir(&b).unwrap().count(), 0);
    }
    fs::rename(&away, &b).unwrap();
    broker.set_data_dir(list(&[&a, &b]));
    broker.start_again();
    assert_eq!(broker.client().read_values("t", on_b), ["away"]);

    broker.stop();
    fs::rename(&a, &away).unwrap();
    assert!(broker.try_start_again().is_err());
    assert!(broker.stderr().contains("is missing or empty"));
    assert!(!a.exists());
}

#[test]
fn an_unclean_election_gives_up_the_only_copy_on_a_replaced_disk() {
    let (_root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    let client = &mut broker.client();
    client.create_topic("t", 2);
    let lost = partition_in(client, 1);
    assert_eq!(write(client, lost, "lost"), Ok(0));
    broker.stop();
    fs::remove_dir_all(&b).unwrap();
    fs::create_dir(&b).unwrap();
    fs::write(b.join("hayase.new"), "").unwrap();
    broker.start_again();
    let client = &mut broker.client();
    assert_eq!(write(client, lost, "no"), Err(KafkaStorageError));

    // An election does nothing until the broker has reported the loss.
    let elect = ["cluster", "elect", "--unclean", "--execute", "-b"];
    let address = broker.address().to_string();
    wait_until("a write", || {
        hayase().args(elect).arg(&address).output().unwrap();
        write(client, lost, "new").is_ok()
    });
    broker.stop();
    broker.start_again();
    assert_eq!(broker.client().read_values("t", lost), ["new"]);
}

#[test]
fn the_only_copy_on_a_replaced_disk_stays_offline_until_it_is_given_up() {
    let (_root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    let client = &mut broker.client();
    client.create_topic("t", 2);
    let lost = partition_in(client, 1);
    assert_eq!(write(client, lost, "lost"), Ok(0));
    broker.stop();
    fs::remove_dir_all(&b).unwrap();
    fs::create_dir(&b).unwrap();
    fs::write(b.join("hayase.new"), "").unwrap();
    broker.start_again();
    assert_eq!(describe(&mut broker.client())[1].error_code, 0);
    assert_eq!(
        write(&mut broker.client(), lost, "no"),
        Err(KafkaStorageError)
    );
    broker.stop();

    fs::remove_file(a.join("replica-dirs")).unwrap();
    broker.start_again();
    assert_eq!(
        write(&mut broker.client(), lost, "no"),
        Err(KafkaStorageError)
    );
    broker.stop();

    let plan = |dir: &Path| {
        let output = hayase().args(["repair", "--data-dir"]).arg(dir).output();
        let output = output.unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let (refusal, loss) = (plan(&b), plan(&a));
    assert!(
        refusal.contains("not the directory with this node's metadata"),
        "{refusal}"
    );
    assert!(
        loss.contains("lost: all of the partition's records") && loss.contains("--next-offset"),
        "{loss}"
    );

    let name = format!("t-{lost}");
    let arguments = [
        "repair",
        &name,
        "--execute",
        "--next-offset",
        "7",
        "--data-dir",
    ];
    let repaired = hayase().args(arguments).arg(&a).output().unwrap();
    assert!(repaired.status.success(), "{repaired:?}");
    broker.start_again();
    assert_eq!(write(&mut broker.client(), lost, "new"), Ok(7));
}

#[test]
fn folders_that_were_moved_by_hand_count_once_the_record_is_removed() {
    let (_root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    broker.client().create_topic("t", 1);
    assert_eq!(write(&mut broker.client(), 0, "moved"), Ok(0));
    broker.stop();
    fs::rename(a.join("t-0"), b.join("t-0")).unwrap();
    broker.start_again();
    assert_eq!(write(&mut broker.client(), 0, "no"), Err(KafkaStorageError));
    assert!(broker.stderr().contains("If it was moved by hand"));
    broker.stop();
    fs::remove_file(a.join("replica-dirs")).unwrap();
    fs::create_dir(a.join("t-0")).unwrap();
    assert!(broker.try_start_again().is_err());
    assert!(broker.stderr().contains("move the older one away"));
    fs::remove_dir(a.join("t-0")).unwrap();
    broker.start_again();
    assert_eq!(broker.client().read_values("t", 0), ["moved"]);
}

#[test]
fn a_copy_in_a_directorys_place_takes_no_writes_and_an_outage_revives_no_lost_log() {
    let (root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    broker.client().create_topic("t", 4);
    let lost = partition_in(&mut broker.client(), 1);
    broker.stop();
    fs::remove_dir_all(b.join(format!("t-{lost}"))).unwrap();
    fs::remove_file(b.join("recovery-point-offset-checkpoint")).unwrap();
    broker.start_again();
    let (client, away) = (&mut broker.client(), root.path().join("away"));
    let whole = partition_in(client, 1);

    fs::rename(&b, &away).unwrap();
    wait_for_error(client, 1, Some(KafkaStorageError));
    let copy = std::process::Command::new("cp")
        .arg("-a")
        .args([&away, &b])
        .status();
    assert!(copy.unwrap().success());
    client.create_topic("news", 1);
    // Longer than a directory that works takes to come back.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(write(client, whole, "refused"), Err(KafkaStorageError));
    fs::remove_dir_all(&b).unwrap();
    fs::rename(&away, &b).unwrap();
    wait_until("a write", || write(client, whole, "taken").is_ok());
    assert_eq!(write(client, lost, "refused"), Err(KafkaStorageError));
}

#[test]
fn directories_of_another_node_and_one_under_two_names_are_refused() {
    let (root, a, b) = two_dirs();
    let mut other = Broker::builder().data_dir(list(&[&a, &b])).start();
    other.client().create_topic("t", 2);
    other.stop();
    let mut broker = Broker::start();
    broker.stop();
    let (own, link) = (broker.data_dir().to_owned(), root.path().join("link"));
    std::os::unix::fs::symlink(&own, &link).unwrap();
    for (second, problem) in [
        (&b, "not this node's"),
        (&a, "same directory"),
        (&link, "same directory"),
    ] {
        broker.set_data_dir(list(&[&own, second]));
        assert!(broker.try_start_again().is_err());
        assert!(
            broker
                .stderr()
                .lines()
                .rfind(|it| !it.is_empty())
                .unwrap()
                .contains(problem)
        );
    }
}

#[test]
fn a_replica_moves_under_writes_at_its_throttle_and_goes_on_after_a_crash() {
    let (root, a, b) = two_dirs();
    let mut broker = Broker::builder().data_dir(list(&[&a, &b])).start();
    let client = &mut broker.client();
    client.create_topic_with("t", 1, &[("segment.bytes", "1048576")]);
    let mut written = Vec::from_iter((0..40).map(|n| format!("{n:>60000}")));
    written
        .iter()
        .for_each(|value| _ = write(client, 0, value).unwrap());
    assert_eq!(ask_to_move(client, 0, root.path()), Some(LogDirNotFound));
    assert_eq!(ask_to_move(client, 9, &b), Some(UnknownTopicOrPartition));

    client.set_broker_config(1, RATE, Some("1000"));
    let is_copying = |client: &mut Client| {
        let futures = describe(client)
            .remove(1)
            .topics
            .into_iter()
            .flat_map(|it| it.partitions);
        let futures = Vec::from_iter(futures);
        matches!(&futures[..], [it] if it.is_future_key && it.partition_size > 0 && it.offset_lag > 0)
    };
    assert_eq!(ask_to_move(client, 0, &b), None);
    wait_until("a copy", || is_copying(client));
    broker.wait_for_log(&format!(
        r#"move this broker's replicas of topic "t": partition 0 to {b:?}"#
    ));
    assert_eq!(ask_to_move(client, 0, &a), None);
    wait_until("the cancelled copy to go", || folders_of_t(&b).is_empty());
    assert_eq!(ask_to_move(client, 0, &b), None);
    wait_until("a copy", || is_copying(client));
    for restart in [Broker::kill_and_restart, Broker::restart] {
        restart(&mut broker);
        wait_until("the copy to begin again", || {
            is_copying(&mut broker.client())
        });
    }
    let client = &mut broker.client();

    client.set_broker_config(1, RATE, None);
    for (dir, path) in [(1, &b), (0, &a), (1, &b)] {
        assert_eq!(ask_to_move(client, 0, path), None);
        while homes(client).get(&0) != Some(&dir) {
            let value = written.len().to_string();
            written.extend(write(client, 0, &value).ok().map(|_| value));
        }
    }
    wait_until("the old folder to go", || folders_of_t(&a).is_empty());
    assert_eq!(folders_of_t(&b), ["t-0"]);
    broker.kill_and_restart();
    assert!(broker.client().read_values("t", 0) == written);
}

/// Node 1 has its second directory on `volume`, and there it leads the partition that is returned.
fn cluster_on(volume: &Volume) -> (Cluster, i32) {
    let mut cluster = Cluster::new(3, &[QUICK_REBUILD]);
    let first = cluster.node(1).data_dir().to_owned();
    (cluster.node_mut(1)).set_data_dir(list(&[&first, &volume.path().join("data")]));
    cluster.start_all();
    cluster.create_topic_on("t", &[&[1, 2, 3], &[1, 2, 3]], &[]);
    let client = &mut cluster.client(1);
    wait_until("both replicas", || homes(client).len() == 2);
    (0..2).for_each(|index| assert_eq!(write(client, index, "before"), Ok(0)));
    let partition = partition_in(client, 1);
    (cluster, partition)
}

/// The partition goes on elsewhere and comes back to node 1's other directory, whose own partition
/// notices nothing.
fn assert_rebuilt(cluster: &mut Cluster, partition: i32) {
    let (other, client) = (1 - partition, &mut cluster.client(1));
    let (mut count, value) = (1, "x".repeat(300_000));
    while homes(client).get(&partition) != Some(&0) {
        let _ = write(
            &mut cluster.leader_client("t", partition),
            partition,
            &value,
        );
        assert_eq!(write(client, other, "meanwhile"), Ok(count));
        count += 1;
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    cluster.wait_for_isr("t", partition, &[1, 2, 3]);
    let placement = cluster.placement("t", other);
    assert_eq!((placement.leader, placement.leader_epoch), (Some(1), 0));
    let leader = &mut cluster.leader_client("t", partition);
    assert_eq!(leader.read_values("t", partition)[0], "before");
}

#[test]
fn a_disk_that_hangs_takes_only_its_own_replicas_and_comes_back() {
    let Some(volume) = Volume::xfs() else { return };
    let (mut cluster, partition) = cluster_on(&volume);
    let frozen = volume.freeze();
    assert_rebuilt(&mut cluster, partition);
    drop(frozen);
    let (client, dir) = (&mut cluster.client(1), volume.path().join("data"));
    wait_for_error(client, 1, None);
    wait_until("the outdated copy to go", || folders_of_t(&dir).is_empty());
    assert_eq!(ask_to_move(client, partition, &dir), None);
    wait_for_home(client, partition, 1);
}

#[test]
fn a_disk_that_fails_takes_only_its_own_replicas_and_its_outdated_copies_never_count() {
    let Some(volume) = Volume::xfs() else { return };
    let (mut cluster, partition) = cluster_on(&volume);
    volume.cut_power();
    assert_rebuilt(&mut cluster, partition);
    wait_for_error(&mut cluster.client(1), 1, Some(KafkaStorageError));
    cluster.restart(1);
    cluster.wait_for_whole_isrs();
    cluster.stop(1);
    volume.remount();
    cluster.start_node(1);
    cluster.wait_for_whole_isrs();
    assert_eq!(homes(&mut cluster.client(1))[&partition], 0);
    assert!(!volume.path().join(format!("data/t-{partition}")).exists());
}

#[test]
fn a_replica_leaves_a_disk_that_fills() {
    let Some(volume) = Volume::xfs() else { return };
    let (mut cluster, partition) = cluster_on(&volume);
    volume.fill();
    assert_rebuilt(&mut cluster, partition);
}

#[test]
fn an_only_copy_waits_for_its_hung_disk() {
    let Some(volume) = Volume::xfs() else { return };
    let (_root, a, _) = two_dirs();
    let builder = Broker::builder().set(QUICK_REBUILD.0, QUICK_REBUILD.1);
    let broker = builder
        .data_dir(list(&[&a, &volume.path().join("data")]))
        .start();
    let client = &mut broker.client();
    client.create_topic("t", 2);
    let [works, hangs] = [0, 1].map(|dir| partition_in(client, dir));
    assert_eq!(write(client, hangs, "before"), Ok(0));
    let frozen = volume.freeze();
    assert_eq!(write(client, hangs, "in doubt"), Err(KafkaStorageError));
    assert_eq!(write(client, works, "meanwhile"), Ok(0));
    wait_for_error(client, 1, Some(KafkaStorageError));
    client.create_topic("new", 2);
    (0..2).for_each(|index| assert_eq!(client.append("new", index, batch(&["v"])), 0));
    drop(frozen);
    wait_until("a write", || write(client, hangs, "after").is_ok());
    let values = client.read_values("t", hangs);
    assert_eq!([&values[0], values.last().unwrap()], ["before", "after"]);
    assert_eq!(homes(client)[&hangs], 1);
}
