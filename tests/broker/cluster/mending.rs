//! Damage to one replica's files stays there, and is mended from the others.

use std::fs;
use std::path::PathBuf;

use super::control::{UNCLEAN, elect};
use crate::repair::{flip, large_values, repair, segments};
use crate::support::*;

const CONFIGS: &[(&str, &str)] = &[("segment.bytes", "1048576"), ("retention.ms", "-1")];

fn folder(cluster: &Cluster, id: i32) -> PathBuf {
    cluster.node(id).data_dir().join("t-0")
}

/// Three voters, with five segments on these replicas.
fn filled(replicas: &[i32], settings: &[(&str, &str)]) -> (Cluster, Vec<String>) {
    let cluster = Cluster::start_with(3, settings);
    cluster.create_topic_on("t", &[replicas], CONFIGS);
    cluster.wait_for_whole_isrs();
    let (mut client, values) = (cluster.leader_client("t", 0), large_values(13));
    for value in &values {
        client.append("t", 0, batch(&[value]));
    }
    (cluster, values)
}

/// Every replica gets back the very bytes, and none has to copy its log anew for that.
fn assert_mended(cluster: &Cluster, whole: &[u8], values: &[String]) {
    for id in cluster.placement("t", 0).replicas {
        wait_until(&format!("node {id} to be whole"), || {
            cluster.stored(id, "t", 0) == whole
        });
        assert!(!cluster.node(id).stderr().contains("starts afresh"));
    }
    cluster.wait_for_whole_isrs();
    wait_until("every record to be served", || {
        let mut client = cluster.leader_client("t", 0);
        (0..values.len()).all(|offset| client.fetch("t", 0, offset as i64).error_code == 0)
    });
    assert!(cluster.leader_client("t", 0).read_values("t", 0) == values);
}

#[test]
fn a_preferred_leader_that_has_lost_segments_copies_them_back() {
    let (mut cluster, values) = filled(&[1, 2, 3], &[]);
    let whole = cluster.stored(1, "t", 0);
    for (gone, is_clean) in [(0..3, true), (0..1, false), (1..3, true), (3..5, true)] {
        match is_clean {
            true => cluster.stop(1),
            false => cluster.kill(1),
        }
        for segment in &segments(&folder(&cluster, 1))[gone] {
            fs::remove_file(segment).unwrap();
        }
        cluster.start_node(1);
        assert_mended(&cluster, &whole, &values);
    }
}

#[test]
fn the_scrub_mends_leader_and_follower_while_they_serve() {
    let (cluster, values) = filled(&[1, 2, 3], &[("log.scrub.interval.ms", "200")]);
    let (whole, epoch) = (
        cluster.stored(1, "t", 0),
        cluster.placement("t", 0).leader_epoch,
    );
    let logs = [1, 2].map(|id| segments(&folder(&cluster, id)));
    // A record, an offset, a leader epoch, a length, and the active segment.
    for (segment, position) in [(0, 400_000), (1, 6), (2, 15), (3, 9), (4, 70)] {
        flip(&logs[0][segment], position);
    }
    fs::remove_file(&logs[1][1]).unwrap();
    let cut = fs::File::options().write(true).open(&logs[1][2]).unwrap();
    cut.set_len(350_000).unwrap();
    assert_mended(&cluster, &whole, &values);
    assert_eq!(cluster.placement("t", 0).leader_epoch, epoch);
}

#[test]
fn a_consumer_that_asks_again_has_its_batch_mended_without_the_scrub() {
    let (cluster, _) = filled(&[1, 2, 3], &[("log.scrub.bytes.per.second", "0")]);
    let whole = cluster.stored(1, "t", 0);
    flip(&segments(&folder(&cluster, 1))[0], 1000);
    let mut client = cluster.client(1);
    wait_until("the right bytes", || {
        let records = client.fetch("t", 0, 0).records.unwrap_or_default();
        !records.is_empty() && whole.starts_with(&records)
    });
}

#[test]
fn two_damaged_replicas_mend_each_other_and_fill_a_new_disk() {
    // Old segments, which open, and then the last ones, which do not.
    for victims in [[(0, 1000), (2, 1000)], [(4, 1000), (4, 301_000)]] {
        let (mut cluster, mut values) = filled(&[1, 2, 3], &[]);
        values.push("last".to_owned());
        cluster
            .leader_client("t", 0)
            .append("t", 0, batch(&["last"]));
        let whole = cluster.stored(1, "t", 0);
        cluster.kill(3);
        cluster.wipe(3);
        for (id, (segment, position)) in (1..).zip(victims) {
            let path = segments(&folder(&cluster, id)).remove(segment);
            let size = fs::read(&path).unwrap().len();
            flip(&path, position.min(size - 3));
        }
        cluster.kill_all();
        cluster.start_all();
        assert_mended(&cluster, &whole, &values);
    }
}

#[test]
fn a_stale_replica_is_not_elected_in_the_place_of_the_only_whole_one() {
    let (mut cluster, mut values) = filled(&[1, 2], &[]);
    cluster.stop(2);
    values.push("only on node 1".to_owned());
    cluster
        .leader_client("t", 0)
        .append("t", 0, batch(&values[13..]));
    cluster.stop(1);
    let (whole, aside) = (
        cluster.stored(1, "t", 0),
        folder(&cluster, 1).with_file_name("aside"),
    );
    fs::rename(folder(&cluster, 1), &aside).unwrap();
    cluster.start_all();
    cluster.node(1).wait_for_log("the folder t-0 is missing");
    // Longer than a recovery waits for a replica that is not counted on.
    std::thread::sleep(std::time::Duration::from_secs(6));
    assert_eq!(cluster.placement("t", 0).leader, None);

    cluster.stop(1);
    fs::rename(aside, folder(&cluster, 1)).unwrap();
    cluster.start_node(1);
    assert_mended(&cluster, &whole, &values);
}

#[test]
fn an_only_replica_on_a_new_disk_stays_offline_until_its_loss_is_accepted() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[3], &[3]], &[]);
    cluster.client(3).append("t", 0, batch(&["lost"]));
    cluster.stop(3);
    cluster.wipe(3);
    cluster.start_node(3);
    cluster.restart(3);
    cluster.node(3).wait_for_log("the folder t-0 is missing");
    assert_eq!(
        [0, 1].map(|index| cluster.placement("t", index).leader),
        [None, None]
    );

    assert_eq!(elect(&cluster, UNCLEAN), None);
    assert_eq!(
        cluster
            .leader_client("t", 0)
            .append("t", 0, batch(&["new"])),
        0
    );
    cluster.stop(3);
    repair(
        cluster.node(3).data_dir(),
        &["t-1", "--next-offset", "1000"],
    );
    cluster.start_node(3);
    assert_eq!(
        cluster
            .leader_client("t", 1)
            .append("t", 1, batch(&["new"])),
        1000
    );
}

#[test]
fn a_checkpoint_that_names_a_later_start_deletes_nothing() {
    let (mut cluster, values) = filled(&[1, 2, 3], &[("log.retention.check.interval.ms", "100")]);
    let whole = cluster.stored(1, "t", 0);
    cluster.stop(1);
    let path = cluster
        .node(1)
        .data_dir()
        .join("log-start-offset-checkpoint");
    fs::write(path, "0\n1\nt 0 6\n").unwrap();
    cluster.start_node(1);
    wait_until("node 1 to lead", || cluster.leader("t", 0) == 1);
    assert_eq!(cluster.client(1).start_offset("t", 0), 0);
    assert_mended(&cluster, &whole, &values);
}

#[test]
fn a_follower_that_catches_up_copies_no_wrong_header_from_its_leader() {
    let mut cluster = Cluster::start_with(3, &[("log.scrub.bytes.per.second", "0")]);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    cluster.wait_for_whole_isrs();
    cluster.stop(3);
    let values = Vec::from_iter((10..40).map(|number| number.to_string()));
    for value in &values {
        cluster.client(1).append("t", 0, batch(&[value]));
    }
    let (whole, path) = (cluster.stored(1, "t", 0), segments(&folder(&cluster, 1)));
    let size = whole.len() / values.len();
    // An offset, and a leader epoch.
    flip(&path[0], 5 * size + 6);
    flip(&path[0], 20 * size + 15);
    cluster.start_node(3);
    assert_mended(&cluster, &whole, &values);
}

#[test]
fn a_replica_keeps_a_log_that_it_cannot_open_until_its_leader_has_every_record() {
    let (mut cluster, values) = filled(&[1, 2], &[("log.scrub.bytes.per.second", "0")]);
    let whole = cluster.stored(1, "t", 0);
    cluster.stop(2);
    flip(&segments(&folder(&cluster, 1))[1], 1000);
    fs::remove_file(folder(&cluster, 2).join("partition.metadata")).unwrap();
    cluster.start_node(2);
    cluster.node(2).wait_for_log("starts afresh");
    cluster.wait_for_whole_isrs();
    assert!([1, 2].iter().all(|id| cluster.stored(*id, "t", 0) == whole));
    assert!(cluster.leader_client("t", 0).read_values("t", 0) == values);
}

#[test]
fn the_folder_of_another_partition_is_not_served() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[1, 2, 3], &[1, 2, 3]], &[]);
    cluster.wait_for_whole_isrs();
    for (partition, value) in [(0, "zero"), (1, "one")] {
        cluster.client(1).append("t", partition, batch(&[value]));
    }
    cluster.stop(1);
    let path = |name| cluster.node(1).data_dir().join(name);
    for (from, to) in [("t-0", "aside"), ("t-1", "t-0"), ("aside", "t-1")] {
        fs::rename(path(from), path(to)).unwrap();
    }
    cluster.start_node(1);
    cluster.node(1).wait_for_log("the folder of partition 1");
    cluster.wait_for_whole_isrs();
    for partition in 0..2 {
        assert!(cluster.stored(1, "t", partition) == cluster.stored(2, "t", partition));
    }
}

#[test]
fn compacted_replicas_that_cannot_mend_each_other_go_on_taking_writes() {
    let quick = [
        ("log.cleaner.backoff.ms", "20"),
        ("log.scrub.interval.ms", "200"),
    ];
    let mut cluster = Cluster::new(3, &quick);
    cluster.node_mut(2).set("log.cleaner.enable", false);
    cluster.start_all();
    let compacted = [
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
        ("min.insync.replicas", "2"),
    ];
    cluster.create_topic_on("t", &[&[1, 2]], &[CONFIGS, &compacted].concat());
    cluster.wait_for_whole_isrs();
    for (number, value) in large_values(7).iter().enumerate() {
        let key = number.to_string();
        let records = [("shared", Some("superseded")), (&key, Some(value))];
        cluster.client(1).append("t", 0, keyed_batch(&records));
    }
    wait_until("both old segments to be compacted", || {
        stored_records(&cluster.stored(1, "t", 0)).len() == 9
    });
    for id in [1, 2] {
        flip(&segments(&folder(&cluster, id))[id as usize - 1], 1000);
    }
    for id in [1, 2] {
        cluster.node(id).wait_for_log("t-0 cannot be mended");
    }
    // Long enough for a replica to leave.
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(cluster.placement("t", 0).isr, [1, 2]);
    let more = keyed_batch(&[("shared", Some("more"))]);
    assert_eq!(cluster.client(1).append("t", 0, more), 14);
}
