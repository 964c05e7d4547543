//! Replicas whose logs are damaged, cannot be synced, or are cut under a reader.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{FileExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};

use super::control::{UNCLEAN, elect, reassign};
use super::replication::{create, numbered, send, three};
use crate::support::*;
use crate::volume::Volume;

const SEGMENT: &str = "00000000000000000000.log";

fn segment(cluster: &Cluster, id: i32) -> PathBuf {
    cluster.node(id).data_dir().join("t-0").join(SEGMENT)
}

/// The first segment in the folder that was set aside.
fn kept_aside(cluster: &Cluster, id: i32) -> Option<Vec<u8>> {
    let mut folders = fs::read_dir(cluster.node(id).data_dir()).unwrap().flatten();
    let kept = folders.find(|it| it.file_name().to_string_lossy().ends_with("-stray"))?;
    fs::read(kept.path().join(SEGMENT)).ok()
}

fn metadata_entries(cluster: &Cluster) -> i64 {
    let topic = message!(TopicData;
        topic_name: topic_name("__cluster_metadata"), partitions: vec![PartitionData::default()]);
    let request = message!(DescribeQuorumRequest; topics: vec![topic]);
    cluster.client(1).call(0, &request).topics[0].partitions[0].high_watermark
}

#[test]
fn with_every_log_damaged_the_metadata_rests_until_an_unclean_election_accepts_the_loss() {
    let mut cluster = three(&[]);
    create(&cluster, &[2, 3], &[]);
    cluster.client(2).append("t", 0, batch(&["gone"]));
    for id in [2, 3] {
        cluster.stop(id);
        fs::write(segment(&cluster, id), "damaged").unwrap();
    }
    // An empty replica that is being added must not be elected by itself.
    assert_eq!(reassign(&cluster, Some(&[2, 3, 1])), None);
    cluster.start_all();
    wait_until("the metadata to rest", || {
        let before = metadata_entries(&cluster);
        std::thread::sleep(std::time::Duration::from_millis(2200));
        metadata_entries(&cluster) == before
    });
    assert_eq!(cluster.placement("t", 0).leader, None);
    assert_eq!([2, 3].map(|id| kept_aside(&cluster, id)), [None, None]);
    assert_eq!(reassign(&cluster, None), None);

    assert_eq!(elect(&cluster, UNCLEAN), None);
    cluster.wait_for_isr("t", 0, &[2, 3]);
    let mut client = cluster.leader_client("t", 0);
    assert_eq!(client.append("t", 0, batch(&["new"])), 1);
    assert_eq!(client.read_values("t", 0), ["new"]);
    let folder = cluster.node(cluster.leader("t", 0)).data_dir().join("t-0");
    let mut files = fs::read_dir(folder).unwrap().flatten();
    assert!(files.any(|file| fs::read(file.path()).unwrap() == b"damaged"));
}

#[test]
fn a_replica_that_is_being_added_does_not_take_over_from_the_only_copy_when_that_is_damaged() {
    let mut cluster = three(&[]);
    create(&cluster, &[2], &[]);
    cluster.client(2).append("t", 0, batch(&["kept"]));
    cluster.stop(2);
    let whole = cluster.stored(2, "t", 0);
    fs::write(segment(&cluster, 2), "damaged").unwrap();
    assert_eq!(reassign(&cluster, Some(&[2, 3])), None);
    // A replica that gives up its place does so before its broker is ready.
    cluster.start_node(2);
    wait_until("a leader", || cluster.placement("t", 0).leader.is_some());
    assert_eq!(cluster.placement("t", 0).leader, Some(2));

    cluster.stop(2);
    fs::write(segment(&cluster, 2), whole).unwrap();
    cluster.start_node(2);
    cluster.wait_for_isr("t", 0, &[2, 3]);
    assert_eq!(cluster.leader_client("t", 0).read_values("t", 0), ["kept"]);
}

#[test]
fn a_damaged_log_does_not_cost_its_brokers_other_partitions_their_standing() {
    let mut cluster = three(&[]);
    cluster.create_topic_on("t", &[&[2, 3], &[2, 3]], &[("min.insync.replicas", "2")]);
    cluster.wait_for_whole_isrs();
    for partition in 0..2 {
        cluster.client(2).append("t", partition, batch(&["a"]));
    }
    cluster.stop(3);
    cluster.stop(2);
    fs::write(segment(&cluster, 2), "damaged").unwrap();
    cluster.start_node(2);
    // After an unclean start, the partition would wait for node 3.
    cluster.restart(2);
    wait_until("node 2 to lead", || {
        cluster.placement("t", 1).leader == Some(2)
    });
    assert_eq!(cluster.placement("t", 0).leader, None);
}

#[test]
fn a_leader_whose_batch_its_followers_refuse_finds_the_damage_and_mends_it() {
    // In a record, in the leader epoch, and in the length.
    for position in [70, 13, 10] {
        let cluster = three(&[("log.scrub.bytes.per.second", "0")]);
        create(&cluster, &[2, 1], &[]);
        let mut client = cluster.client(2);
        client.append("t", 0, batch(&["a value"]));
        let file = fs::File::options().write(true).open(segment(&cluster, 2));
        file.unwrap().write_all_at(&[0x7f], position).unwrap();

        assert_eq!(reassign(&cluster, Some(&[2, 1, 3])), None);
        cluster.wait_for_isr("t", 0, &[1, 2, 3]);
        cluster.wait_for_identical_logs("t", 0);
        assert_eq!(kept_aside(&cluster, 2), None);
        let values = cluster.leader_client("t", 0).read_values("t", 0);
        assert_eq!(values, ["a value"]);
    }
}

#[test]
fn a_recovered_log_with_an_epoch_that_never_was_is_not_elected_over_whole_ones() {
    let mut cluster = three(&[]);
    create(&cluster, &[2, 3, 1], &[]);
    for value in ["a", "b"] {
        cluster.client(2).append("t", 0, batch(&[value]));
    }
    cluster.kill_all();
    let file = fs::File::options().write(true).open(segment(&cluster, 2));
    file.unwrap().write_all_at(&[4], 14).unwrap();

    cluster.start_all();
    cluster.node(2).wait_for_log("one with 1024");
    cluster.wait_for_isr("t", 0, &[1, 2, 3]);
    cluster.wait_for_identical_logs("t", 0);
    assert_eq!(
        cluster.leader_client("t", 0).read_values("t", 0),
        ["a", "b"]
    );
}

#[test]
fn a_replica_that_cannot_be_mended_is_set_aside_and_copied_anew() {
    let mut cluster = three(&[]);
    create(&cluster, &[2, 3, 1], &[]);
    cluster.client(2).append("t", 0, batch(&["a"]));
    cluster.stop(2);
    let whole = cluster.stored(2, "t", 0);
    fs::write(segment(&cluster, 2).with_file_name("log-bounds"), "damaged").unwrap();
    cluster.start_node(2);
    cluster.wait_for_isr("t", 0, &[1, 2, 3]);
    assert_eq!(kept_aside(&cluster, 2).unwrap(), whole);
    assert_eq!(cluster.stored(2, "t", 0), whole);
}

#[test]
fn a_leader_whose_sync_fails_makes_way_and_comes_back_with_the_record_on_its_disk() {
    let Some(volume) = Volume::thin() else {
        return;
    };
    let cluster = three(&[]);
    let folder = volume.path().join("t-0");
    fs::create_dir(&folder).unwrap();
    symlink(folder, cluster.node(2).data_dir().join("t-0")).unwrap();
    create(&cluster, &[2, 3, 1], &[("flush.messages", "1")]);
    let mut client = cluster.client(2);
    client.append("t", 0, numbered("first", 0));

    volume.backing().fill();
    let value = "v".repeat(900_000);
    let mut sequences = 1..20;
    // The first few may land on blocks that the device has.
    let refused =
        sequences.find(|&it| send(&mut client, numbered(&value, it), -1, 60_000).is_some());
    let refused = refused.expect("a write that is not acknowledged");
    cluster.node(2).wait_for_log("cannot sync t-0");
    wait_until("another leader", || {
        (cluster.placement("t", 0).leader).is_some_and(|leader| leader != 2)
    });
    let mut client = cluster.leader_client("t", 0);
    let offset = client.append("t", 0, numbered(&value, refused));
    assert_eq!(offset, i64::from(refused));

    volume.backing().make_room();
    cluster.wait_for_isr("t", 0, &[1, 2, 3]);
    client.append("t", 0, numbered("last", refused + 1));
    let logs = fs::read_dir(volume.path().join("t-0")).unwrap().flatten();
    let mut logs: Vec<_> = logs.map(|entry| entry.path()).collect();
    logs.retain(|path| path.extension().is_some_and(|end| end == "log"));
    logs.sort();
    let past_the_cache = |path: &PathBuf| {
        let mut dd = Command::new("dd");
        dd.args(["iflag=direct", "bs=1M", &format!("if={}", path.display())]);
        dd.output().unwrap().stdout
    };
    // The last record reaches the segments a little later.
    wait_until("the same bytes on both disks", || {
        Vec::from_iter(logs.iter().flat_map(past_the_cache)) == cluster.stored(3, "t", 0)
    });
}

#[test]
fn a_response_in_flight_during_a_truncation_ends_short_and_shows_no_other_records() {
    let mut cluster = three(&[("broker.session.timeout.ms", "4000")]);
    create(&cluster, &[2, 3], &[]);
    cluster.client(2).append("t", 0, batch(&["shared"]));
    cluster.stop(3);
    // More than the sockets' buffers hold.
    let fill = |cluster: &Cluster, byte: u8| {
        let mut client = cluster.leader_client("t", 0);
        for _ in 0..16 {
            client.append("t", 0, batch(&[vec![byte; 1_000_000]]));
        }
    };
    fill(&cluster, b'o');
    let old = cluster.stored(2, "t", 0);
    let mut reader = cluster.client(2);
    let mut request = fetch_request("t", 0, 0);
    request.topics[0].partitions[0].partition_max_bytes = i32::MAX;
    reader.send(12, &request);
    reader.stream().peek(&mut [0]).unwrap();

    cluster.pause(2);
    cluster.start_node(3);
    wait_until("node 2 to be fenced", || {
        cluster.placement("t", 0).leader.is_none()
    });
    assert_eq!(elect(&cluster, UNCLEAN), None);
    fill(&cluster, b'n');
    cluster.resume(2);
    cluster.wait_for_isr("t", 0, &[2, 3]);
    cluster.wait_for_identical_logs("t", 0);

    let mut received = Vec::new();
    if let Err(error) = reader.stream().read_to_end(&mut received) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    let start = received.windows(61).position(|it| it == &old[..61]);
    let records = &received[start.unwrap()..];
    assert!(records.len() < old.len() && old.starts_with(records));
}
