//! Upgrades a cluster from the last release, one node at a time, under load. `ci/upgrade` runs this.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use hayase::client::{Producer, ProducerConfig, ProducerRecord};

use crate::support::*;

const TOPIC: &str = "orders";
const GROUP_RESOURCE: i8 = 32;
const PARTITIONS: i64 = 6;
/// Only a bound: the upgrade ends long before.
const MAX_ROWS: i64 = 200_000;

/// Writes each row's number to every partition. It is also the record's offset, unless one was lost,
/// doubled or overtaken.
fn write_rows(bootstrap: &str, rows: &AtomicI64, is_done: &AtomicBool) {
    let producer = Producer::connect(ProducerConfig::new(bootstrap)).unwrap();
    for row in (0..MAX_ROWS).take_while(|_| !is_done.load(Relaxed)) {
        let value = row.to_string();
        let send = |partition| {
            let record = ProducerRecord::new().value(&value).partition(partition);
            producer.send(TOPIC, record).unwrap()
        };
        for delivery in Vec::from_iter((0..PARTITIONS as i32).map(send)) {
            assert_eq!(delivery.wait().unwrap().offset, Some(row));
        }
        rows.store(row + 1, Relaxed);
    }
}

/// Stops the writer also when the test fails, since the scope waits for it.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn set_up_group(cluster: &Cluster, id: i32) -> Result<(), String> {
    let (key, value) = ("share.auto.offset.reset", Some("earliest"));
    (cluster.client(id)).try_set_config(GROUP_RESOURCE, "workers", key, value)
}

/// Group settings and share groups need records that the last release cannot read.
fn use_new_features(cluster: &Cluster) {
    wait_until("every node to allow the new records", || {
        (cluster.ids().into_iter()).all(|id| set_up_group(cluster, id).is_ok())
    });
    let shell = Shell(cluster.bootstrap());
    let taken = shell.ok(&format!(
        "consume {TOPIC} --share --group workers -n 60 --format %p:%o=%v"
    ));
    let taken = BTreeSet::from_iter(taken.lines());
    assert_eq!(taken.len(), 60);
    for line in taken {
        let (position, value) = line.split_once('=').unwrap();
        assert!(position.ends_with(&format!(":{value}")), "{line}");
    }
}

#[test]
#[ignore = "needs a build of the last release"]
fn a_rolling_upgrade_under_load_loses_nothing() {
    let old = PathBuf::from(std::env::var_os("HAYASE_TEST_LAST_RELEASE").expect("a binary"));
    let mut cluster = Cluster::new(3, &[]);
    for id in cluster.ids() {
        cluster.node_mut(id).set_binary(Some(old.clone()));
    }
    cluster.start_all();
    cluster.create_topic(TOPIC, PARTITIONS as i32, &[]);
    let (bootstrap, rows, is_done) = (cluster.bootstrap(), AtomicI64::new(0), false.into());
    std::thread::scope(|scope| {
        scope.spawn(|| write_rows(&bootstrap, &rows, &is_done));
        let _done = SetOnDrop(&is_done);
        let wait_for_writes = || {
            let target = rows.load(Relaxed) + 100;
            wait_until("more writes", || rows.load(Relaxed) >= target);
        };
        wait_for_writes();
        for id in cluster.ids() {
            // The old directory may be from a crash, too.
            match id {
                2 => cluster.kill(id),
                _ => cluster.stop(id),
            }
            let node = cluster.node_mut(id);
            node.set_binary(None);
            node.set("share.coordinator.state.topic.num.partitions", 1);
            cluster.start_node(id);
            cluster.wait_for_whole_isrs();
            wait_for_writes();
            if id < 3 {
                let refusal = set_up_group(&cluster, id).unwrap_err();
                assert!(refusal.contains("every node upgraded"), "{refusal}");
            }
            // Old nodes must cope with a new one that replays its journal.
            cluster.kill(id);
            cluster.start_node(id);
            cluster.node(id).wait_for_log("replayed the journal");
            cluster.wait_for_whole_isrs();
            wait_for_writes();
        }
        use_new_features(&cluster);
        wait_for_writes();
    });
    let expected = Vec::from_iter((0..rows.into_inner()).map(|row| row.to_string()));
    for partition in 0..PARTITIONS as i32 {
        let mut leader = cluster.leader_client(TOPIC, partition);
        assert_eq!(leader.read_values(TOPIC, partition), expected);
        cluster.wait_for_identical_logs(TOPIC, partition);
    }

    cluster.kill(1);
    let node = cluster.node_mut(1);
    node.set_binary(Some(old));
    assert!(node.try_start_again().is_err());
    assert!(node.stderr().contains("it has format 2"));
}
