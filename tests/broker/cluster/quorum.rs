//! Founding a cluster, joining it, being refused by it, and doing without its majority.

use std::fs;

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{
    CreateTopicsRequest, DescribeClusterRequest, DescribeQuorumRequest,
};
use uuid::Uuid;

use crate::data_directory::contents;
use crate::support::*;

pub(super) fn cluster_id(broker: &Broker) -> String {
    let described = broker.client().call(1, &DescribeClusterRequest::default());
    described.cluster_id.to_string()
}

/// Waits until the quorum has these voters and observers, and returns the voters' directory ids.
#[track_caller]
pub(super) fn wait_for_members(cluster: &Cluster, voters: &[i32], observers: &[i32]) -> Vec<Uuid> {
    let topic = TopicData::default()
        .with_topic_name(topic_name("__cluster_metadata"))
        .with_partitions(vec![PartitionData::default()]);
    let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
    let ids = |states: &[ReplicaState]| states.iter().map(|s| s.replica_id.0).collect::<Vec<_>>();
    wait_for("the quorum's members", || {
        let response = cluster.any_client().call(2, &request);
        let log = &response.topics.first()?.partitions[0];
        assert_eq!(response.nodes.len(), log.current_voters.len());
        let directories = log.current_voters.iter().map(|s| s.replica_directory_id);
        (ids(&log.current_voters) == voters && ids(&log.observers) == observers)
            .then(|| directories.collect())
    })
}

#[track_caller]
pub(super) fn assert_refused(broker: &mut Broker, expected: &str) {
    assert_eq!(broker.try_start_again().unwrap_err().code(), Some(1));
    assert!(broker.stderr().contains(expected), "{}", broker.stderr());
}

#[test]
fn founding_waits_for_every_voter_and_plain_brokers_join() {
    let mut cluster = Cluster::new(3, &[]);
    for id in [1, 2] {
        cluster.node_mut(id).spawn();
    }
    for id in [1, 2] {
        cluster.node(id).wait_for_log("waiting for every voter");
        assert_eq!(cluster.node(id).stdout(), "");
        assert!(Client::try_connect(cluster.node(id).address()).is_err());
    }
    cluster.stop(1);

    cluster.start_all();
    let plain = cluster.add_broker();
    wait_for_members(&cluster, &[1, 2, 3], &[plain]);
    // Its port for other nodes is another each time.
    cluster.restart(plain);
    cluster.create_topic_on("words", &[&[plain]], &[]);
    for id in cluster.ids() {
        assert_eq!(cluster_id(cluster.node(id)), cluster_id(cluster.node(1)));
        let log = cluster.node(id).stderr();
        let starts = ["founding a new cluster", "joins an existing", "restarts"];
        let expected = if id == plain { [0, 1, 1] } else { [1, 0, 0] };
        assert_eq!(starts.map(|it| log.matches(it).count()), expected, "{log}");
    }
}

#[test]
fn a_node_of_another_cluster_or_with_a_live_nodes_id_is_refused() {
    let mut cluster = Cluster::start(3);
    let (plain, twin) = (cluster.add_broker(), cluster.add_stopped_broker());
    cluster.node_mut(twin).set("node.id", plain);
    assert_refused(
        cluster.node_mut(twin),
        "node id 4 is in use by the live node",
    );

    let mut lone = Broker::builder().set("node.id", 3).start();
    let foreign = cluster_id(&lone);
    lone.stop();
    cluster.stop(3);
    let ours = cluster.node(3).data_dir().with_extension("ours");
    fs::rename(cluster.node(3).data_dir(), &ours).unwrap();
    fs::rename(lone.data_dir(), cluster.node(3).data_dir()).unwrap();
    assert_refused(cluster.node_mut(3), &format!("another cluster, {foreign}"));

    cluster.wipe(3);
    fs::rename(ours, cluster.node(3).data_dir()).unwrap();
    cluster.node_mut(3).set("controller.quorum.voters", "");
    assert_refused(cluster.node_mut(3), "it belongs to a cluster");
    wait_for_members(&cluster, &[1, 2, 3], &[plain]);
}

#[test]
fn a_broker_whose_id_was_taken_while_it_was_away_stops() {
    let mut cluster = Cluster::start_with(1, &[("broker.session.timeout.ms", "2000")]);
    let (away, twin) = (cluster.add_broker(), cluster.add_stopped_broker());
    cluster.pause(away);
    cluster.node_mut(twin).set("node.id", away);
    cluster.start_node(twin);
    cluster.resume(away);
    assert_eq!(cluster.node_mut(away).wait_for_exit().code(), Some(1));
    let log = cluster.node(away).stderr();
    assert!(log.contains("another process has taken its id") || log.contains("in use by the live"));
    wait_for_members(&cluster, &[1], &[away]);
}

#[test]
fn a_voter_that_comes_back_empty_replaces_its_old_self() {
    let mut cluster = Cluster::start_with(3, &[("broker.session.timeout.ms", "3000")]);
    cluster.create_topic_on("words", &[&[1]], &[]);
    let before = wait_for_members(&cluster, &[1, 2, 3], &[]);
    cluster.kill(2);
    cluster.wipe(2);
    cluster.start_node(2);
    wait_for_members(&cluster, &[1, 2, 3], &[]);
    let after = wait_for_members(&cluster, &[1, 2, 3], &[]);
    let is_same: Vec<_> = before.iter().zip(&after).map(|(a, b)| a == b).collect();
    assert_eq!(is_same, [true, false, true]);

    cluster.kill(1);
    cluster.create_topic_on("later", &[&[2]], &[]);
    assert_eq!(cluster.placement("words", 0).replicas, [1]);
}

#[test]
fn a_voter_that_has_lost_votes_or_entries_is_refused_untouched() {
    let mut cluster = Cluster::start(3);
    let dir = cluster.node(2).data_dir().to_owned();
    let path = dir.join("hayase.metadata");
    let older = fs::read(&path).unwrap();
    // Only nodes 1 and 2 have this change, and node 3 would make a majority with the older copy.
    cluster.stop(3);
    cluster.create_topic_on("words", &[&[2]], &[]);
    cluster.client(2).append("words", 0, batch(&["kept"]));
    cluster.kill_all();
    cluster.node_mut(3).spawn();
    let latest = fs::read(&path).unwrap();

    fs::write(&path, older).unwrap();
    let before = contents(&dir);
    assert_refused(cluster.node_mut(2), "older than the other files");
    assert!(cluster.node(2).stderr().contains("start this node empty"));
    assert!(contents(&dir) == before);
    fs::remove_file(&path).unwrap();
    assert_refused(cluster.node_mut(2), "hayase.metadata is missing");

    fs::write(&path, latest).unwrap();
    cluster.start_node(2);
    cluster.node_mut(3).wait_until_ready().unwrap();
    let values = cluster.leader_client("words", 0).read_values("words", 0);
    assert_eq!(values, ["kept"]);
}

#[test]
fn a_voter_whose_whole_directory_went_back_catches_up() {
    let mut cluster = Cluster::start(3);
    let id = cluster.controller() % 3 + 1;
    cluster.stop(id);
    let copy = contents(cluster.node(id).data_dir());
    cluster.start_node(id);
    cluster.create_topic("words", 1, &[]);
    cluster
        .leader_client("words", 0)
        .append("words", 0, batch(&["kept"]));
    cluster.kill(id);
    cluster.wipe(id);
    fs::create_dir(cluster.node(id).data_dir()).unwrap();
    for (path, bytes) in copy {
        fs::write(path, bytes.unwrap()).unwrap();
    }
    cluster.start_node(id);
    cluster.wait_for_identical_logs("words", 0);
    let values = cluster.leader_client("words", 0).read_values("words", 0);
    assert_eq!(values, ["kept"]);
}

#[test]
fn a_lone_broker_grows_into_a_cluster_with_its_id_and_data() {
    let mut cluster = Cluster::lone(&[]);
    cluster.create_topic("words", 1, &[]);
    cluster.client(1).append("words", 0, batch(&["kept"]));
    let id = cluster_id(cluster.node(1));
    cluster.grow(3);
    wait_for_members(&cluster, &[1, 2, 3], &[]);
    assert_eq!(cluster_id(cluster.node(3)), id);
    let values = cluster.leader_client("words", 0).read_values("words", 0);
    assert_eq!(values, ["kept"]);

    cluster.stop(1);
    cluster.create_topic_on("later", &[&[3]], &[]);
}

#[test]
fn without_a_majority_leaders_serve_and_admin_requests_fail() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("words", &[&[1]], &[]);
    cluster.kill(2);
    cluster.kill(3);
    cluster.node(1).wait_for_log("heartbeats fail");

    let topic = CreatableTopic::default()
        .with_name(topic_name("never"))
        .with_num_partitions(1)
        .with_replication_factor(1);
    let request = CreateTopicsRequest::default().with_topics(vec![topic]);
    let refused = cluster.client(1).call(7, &request).topics.remove(0);
    assert_eq!(
        error_of(refused.error_code),
        Some(ErrorCode::RequestTimedOut)
    );
    let message = refused.error_message.unwrap();
    assert!(message.contains("nothing was changed") && message.contains("majority"));
    let shell = Shell(cluster.node(1).address().to_string());
    let message = shell.run("topic create never", b"", 1);
    assert!(message.contains("nothing was changed"), "{message}");
    assert!(!message.contains("may or may not"), "{message}");
    cluster.client(1).append("words", 0, batch(&["served"]));

    cluster.stop(1);
    cluster.node_mut(1).spawn();
    cluster.node(1).wait_for_log("waiting for a controller");
    cluster.start_all();
    let values = cluster.leader_client("words", 0).read_values("words", 0);
    assert_eq!(values, ["served"]);
}
