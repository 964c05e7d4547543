//! `hayase cluster recover`, and what becomes of the nodes that it leaves out.

use std::fs;

use hayase::metadata::OFFSETS_TOPIC;
use kafka_protocol::messages::{FindCoordinatorRequest, InitProducerIdRequest};
use serde_json::{Value, json};

use super::quorum::{assert_refused, cluster_id, wait_for_members};
use crate::data_directory::contents;
use crate::support::*;

const LEFT_OUT: &str = "the cluster was recovered on node";

/// Standard output after a success, and otherwise standard error.
#[track_caller]
fn recover(node: &Broker, flags: &[&str]) -> Result<String, String> {
    let mut command = hayase();
    command.args(["cluster", "recover", "--data-dir"]);
    let output = command.arg(node.data_dir()).args(flags).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

fn new_producer_id(client: &mut Client) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    wait_for("a producer id", || {
        Some(client.call(4, &request).producer_id.0).filter(|id| *id >= 0)
    })
}

#[test]
fn the_survivor_serves_alone_and_the_cluster_grows_back() {
    let mut cluster = Cluster::start_with(3, &[("offsets.topic.num.partitions", "1")]);
    let id = cluster_id(cluster.node(3));
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[("min.insync.replicas", "2")]);
    cluster.create_topic_on("elsewhere", &[&[1, 2]], &[]);
    cluster.client(1).append("t", 0, batch(&["before"]));
    let find = FindCoordinatorRequest::default().with_key(text("g"));
    wait_until("a coordinator", || {
        cluster.client(1).call(0, &find).error_code == 0
    });
    cluster
        .leader_client(OFFSETS_TOPIC, 0)
        .commit("g", "t", 0, 1);
    cluster.wait_for_whole_isrs();
    let refusal = recover(cluster.node(3), &["--execute"]).unwrap_err();
    assert!(refusal.contains("in use by another broker"), "{refusal}");

    // The others go on for a while, and use epochs and producer ids that node 3 never hears of.
    cluster.kill(3);
    cluster.controller();
    let old_producer = new_producer_id(&mut cluster.client(2));
    cluster.node_mut(1).kill_and_restart();
    let old_epoch = cluster.placement("t", 0).leader_epoch;
    cluster.kill_all();

    let before = contents(cluster.node(3).data_dir());
    let text = recover(cluster.node(3), &[]).unwrap();
    assert!(text.contains("2 partitions kept, 0 of them out of sync, and 1 lost"));
    let plan = recover(cluster.node(3), &["--json"]).unwrap();
    let plan: Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(plan["in_sync"], json!({"t": [0], OFFSETS_TOPIC: [0]}));
    assert_eq!(plan["lost"], json!({"elsewhere": [0]}));
    assert!(contents(cluster.node(3).data_dir()) == before);

    // What a crash in the middle of the command leaves.
    let unfinished = cluster.node(3).data_dir().join("hayase.metadata.tmp");
    fs::write(unfinished, "HAYASEMD").unwrap();
    let done = recover(cluster.node(3), &["--execute"]).unwrap();
    assert!(done.contains("Node 3 is now the only voter"), "{done}");
    let again = recover(cluster.node(3), &["--execute"]).unwrap();
    assert!(again.contains("Nothing was changed"), "{again}");

    cluster.start_node(3);
    assert_eq!(cluster_id(cluster.node(3)), id);
    wait_for_members(&cluster, &[3], &[]);
    assert_eq!(cluster.client(3).append("t", 0, batch(&["after"])), 1);
    assert!(cluster.placement("t", 0).leader_epoch > old_epoch);
    assert!(new_producer_id(&mut cluster.client(3)) > old_producer + 1000);
    assert_eq!(cluster.placement("elsewhere", 0).leader, None);
    let shell = Shell(cluster.node(3).address().to_string());
    assert_eq!(
        shell.json("group describe g")["partitions"][0]["committed_offset"],
        1
    );

    for old in [1, 2] {
        assert_refused(cluster.node_mut(old), LEFT_OUT);
        cluster.wipe(old);
    }
    cluster.start_all();
    wait_for_members(&cluster, &[1, 2, 3], &[]);
    wait_until("the lost partition to be explained", || {
        let text = shell.ok("cluster describe");
        text.contains("1 leaderless, waiting for a repair on")
    });
    shell.ok("topic delete elsewhere");
    wait_until("the internal topics to grow", || {
        cluster.placement(OFFSETS_TOPIC, 0).isr == [1, 2, 3]
    });
    shell.ok("cluster rebalance --min-replicas 3 --execute");
    cluster.wait_for_isr("t", 0, &[1, 2, 3]);
    cluster.stop(3);
    let values = cluster.leader_client("t", 0).read_values("t", 0);
    assert_eq!(values, ["before", "after"]);
}

#[test]
fn an_old_majority_that_runs_already_stops_when_the_survivor_starts() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    cluster.client(1).append("t", 0, batch(&["shared"]));
    cluster.stop(3);
    cluster.client(1).append("t", 0, batch(&["theirs"]));
    let report = recover(cluster.node(3), &["--execute"]).unwrap();
    assert!(report.contains("kept, but out of sync"), "{report}");

    cluster.start_node(3);
    for old in [1, 2] {
        assert_eq!(cluster.node_mut(old).wait_for_exit().code(), Some(1));
        assert!(cluster.node(old).stderr().contains(LEFT_OUT));
    }
    cluster.client(3).append("t", 0, batch(&["ours"]));
    assert_eq!(cluster.client(3).read_values("t", 0), ["shared", "ours"]);

    // Nor does a second survivor start beside the first.
    recover(cluster.node(2), &["--execute"]).unwrap();
    assert_eq!(
        cluster.node_mut(2).try_start_again().unwrap_err().code(),
        Some(1)
    );
    wait_for_members(&cluster, &[3], &[]);
}

#[test]
fn a_single_broker_goes_on_with_older_metadata_only_after_a_recovery() {
    let mut broker = Broker::builder().build();
    let refusal = recover(&broker, &["--execute"]).unwrap_err();
    assert!(refusal.contains("holds no hayase.metadata") && !broker.data_dir().exists());
    broker.start_again();
    broker.client().create_topic("early", 1);
    let path = broker.data_dir().join("hayase.metadata");
    let older = fs::read(&path).unwrap();
    broker.client().create_topic("late", 1);
    broker.client().append("early", 0, batch(&["kept"]));
    let old_producer = new_producer_id(&mut broker.client());
    broker.stop();
    fs::write(&path, older).unwrap();
    assert_refused(&mut broker, "hayase cluster recover");

    let report = recover(&broker, &["--execute"]).unwrap();
    assert!(
        report.contains("older copy") && report.contains("late-0"),
        "{report}"
    );
    broker.start_again();
    assert_eq!(broker.client().read_values("early", 0), ["kept"]);
    assert!(new_producer_id(&mut broker.client()) > old_producer);
}

#[test]
fn new_records_go_above_what_a_group_has_read_on_the_lost_nodes() {
    let mut cluster = Cluster::start_with(3, &[("offsets.topic.num.partitions", "1")]);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    cluster.wait_for_whole_isrs();
    cluster.client(1).append("t", 0, batch(&["before"]));
    let find = FindCoordinatorRequest::default().with_key(text("g"));
    wait_until("a coordinator", || {
        cluster.client(1).call(0, &find).error_code == 0
    });
    cluster.wait_for_whole_isrs();
    let mut coordinator = cluster.leader_client(OFFSETS_TOPIC, 0);
    coordinator.commit("g", "t", 0, 1000);
    cluster.kill_all();

    let before = contents(cluster.node(3).data_dir());
    let plan = recover(cluster.node(3), &[]).unwrap();
    assert!(plan.contains("t-0 ends at offset 1. A group"), "{plan}");
    assert!(contents(cluster.node(3).data_dir()) == before);
    recover(cluster.node(3), &["--execute"]).unwrap();
    cluster.start_node(3);
    let mut leader = cluster.leader_client("t", 0);
    assert_eq!(leader.append("t", 0, batch(&["after"])), 1000);
    assert_eq!(leader.read_values("t", 0), ["before", "after"]);
}
