//! Retention and compaction on replicas: who decides what goes, and followers that were away.

use std::fs::File;

use hayase::protocol::batch::Compression;

use crate::support::*;
use crate::transactions::producer::{Producer, TOPIC, V2, find_coordinator};
use crate::volume::Volume;

const EAGER: &[(&str, &str)] = &[
    ("log.retention.check.interval.ms", "20"),
    ("log.cleaner.backoff.ms", "20"),
    ("transaction.state.log.num.partitions", "1"),
    ("auto.leader.rebalance.enable", "false"),
];
const COMPACTED: [(&str, &str); 2] = [
    ("cleanup.policy", "compact"),
    ("max.compaction.lag.ms", "1"),
];

fn stored_keys(cluster: &Cluster, id: i32) -> Vec<String> {
    let records = stored_records(&cluster.stored(id, TOPIC, 0)).into_iter();
    let keys = records.map(|it| String::from_utf8_lossy(&it.key.unwrap()).into_owned());
    // A marker's key is binary.
    keys.filter(|key| !key.starts_with('\0')).collect()
}

#[test]
fn a_follower_deletes_only_what_its_leader_has() {
    let mut cluster = Cluster::new(2, EAGER);
    let seldom = "3600000";
    (cluster.node_mut(1)).set("log.retention.check.interval.ms", seldom);
    cluster.start_all();
    cluster.create_topic_on(TOPIC, &[&[1, 2]], &[]);
    cluster.create_topic_on("probe", &[&[2]], &[]);
    let old = batch_of(Compression::None, 1, &["old"]);
    let (mut leader, mut follower) = (cluster.client(1), cluster.client(2));
    leader.append(TOPIC, 0, old.clone());
    leader.append(TOPIC, 0, old.clone());
    for offset in 1..=4 {
        follower.append("probe", 0, old.clone());
        wait_until("a check", || follower.start_offset("probe", 0) == offset);
    }
    let is_kept = !cluster.stored(2, TOPIC, 0).is_empty();
    assert!(is_kept || leader.start_offset(TOPIC, 0) == 2);

    assert_eq!(leader.delete_records(TOPIC, 2), Ok(2));
    wait_until("the follower to delete", || {
        cluster.stored(2, TOPIC, 0).is_empty()
    });
}

#[test]
fn a_follower_with_a_full_disk_gets_room_from_its_leaders_retention() {
    let Some(volume) = Volume::tmpfs() else {
        return;
    };
    let mut cluster = Cluster::new(3, EAGER);
    cluster.node_mut(3).set_data_dir(volume.path().join("data"));
    cluster.start_all();
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3]], &[("segment.bytes", "1048576")]);
    let (mut leader, large) = (cluster.client(1), batch(&[vec![b'x'; 500_000]]));
    // The leader's start moves to within the follower's log, and then beyond its end.
    for (batches, kept_bytes) in [(7, "1200000"), (2, "0")] {
        leader.set_topic_config(TOPIC, "retention.bytes", None);
        for _ in 0..batches {
            leader.append(TOPIC, 0, large.clone());
        }
        volume.fill();
        leader.append(TOPIC, 0, large.clone());
        cluster.wait_for_isr(TOPIC, 0, &[1, 2]);
        leader.set_topic_config(TOPIC, "retention.bytes", Some(kept_bytes));
        cluster.wait_for_isr(TOPIC, 0, &[1, 2, 3]);
        volume.make_room();
    }
}

#[test]
fn a_segment_file_of_the_wrong_length_makes_retention_delete_nothing() {
    for (base, size_bytes) in [(0, 0), (2, 50 << 20)] {
        let mut broker = Broker::start_with(EAGER);
        let mut client = broker.client();
        let limits = [("segment.bytes", "1048576"), ("retention.bytes", "9000000")];
        client.create_topic_with(TOPIC, 1, &limits);
        client.create_topic("probe", 1);
        for _ in 0..7 {
            client.append(TOPIC, 0, batch(&[vec![b'x'; 500_000]]));
        }
        broker.stop();
        let segment = |base: i64| broker.data_dir().join(format!("t-0/{base:020}.log"));
        let (first, file) = (segment(0), File::options().write(true).open(segment(base)));
        file.unwrap().set_len(size_bytes).unwrap();
        broker.start_again();
        let mut client = broker.client();
        for offset in 1..=4 {
            client.append("probe", 0, batch_of(Compression::None, 1, &["old"]));
            wait_until("a check", || client.start_offset("probe", 0) == offset);
        }
        assert!(first.exists(), "with {size_bytes} bytes at offset {base}");
    }
}

#[test]
fn a_follower_that_was_briefly_down_catches_up_across_compacted_transactions() {
    let mut cluster = Cluster::start_with(3, EAGER);
    let coordinator = find_coordinator(&mut cluster.any_client(), "p");
    let (follower, other) = (coordinator % 3 + 1, (coordinator + 1) % 3 + 1);
    cluster.create_topic_on(TOPIC, &[&[coordinator, follower, other]], &COMPACTED);
    let mut client = cluster.client(coordinator);
    let mut producer = Producer::start(&mut client, "p", V2, 900_000);
    for leave in [Cluster::stop, Cluster::kill] {
        producer.write(&mut client, 0, "a");
        leave(&mut cluster, follower);
        for key in ["b", "b", "c"] {
            producer.write(&mut client, 0, key);
            producer.end(&mut client, true).unwrap();
        }
        wait_until("compaction", || {
            stored_keys(&cluster, coordinator) == ["a", "b", "c"]
        });
        cluster.start_node(follower);
        cluster.wait_for_isr(TOPIC, 0, &[1, 2, 3]);
        assert!(!cluster.node(follower).stderr().contains("fetched anew"));
    }
}

#[test]
fn a_follower_that_has_missed_a_tombstone_does_not_keep_the_key() {
    let mut cluster = Cluster::start_with(3, EAGER);
    let settings = [COMPACTED[0], COMPACTED[1], ("delete.retention.ms", "100")];
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3]], &settings);
    let mut leader = cluster.client(1);
    leader.append(TOPIC, 0, keyed_batch(&[("a", Some("1"))]));
    cluster.stop(3);
    leader.append(TOPIC, 0, keyed_batch(&[("a", None), ("b", Some("1"))]));
    wait_until("the tombstone to go", || stored_keys(&cluster, 1) == ["b"]);
    leader.set_topic_config(TOPIC, "delete.retention.ms", None);
    cluster.start_node(3);
    cluster.wait_for_isr(TOPIC, 0, &[1, 2, 3]);
    assert_eq!(stored_keys(&cluster, 3), ["b"]);
}
