//! Dedicated controllers, and quorums that are found by `controller.quorum.bootstrap.servers`.

use std::fs;

use hayase::protocol::ErrorCode::{self, *};
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::quorum::{assert_refused, cluster_id, wait_for_members};
use crate::support::*;

const SERVERS: &str = "controller.quorum.bootstrap.servers";
const ROLES: &str = "process.roles";

/// Its address is that of its controller listener.
fn add_controller(cluster: &mut Cluster) -> i32 {
    let id = cluster.add_stopped_broker();
    let node = cluster.node_mut(id);
    node.set(ROLES, "controller");
    node.set("controller.listener.names", "CONTROLLER");
    node.set("listeners", format!("CONTROLLER://{}", node.address()));
    node.set_cores(1);
    id
}

fn set_servers(cluster: &mut Cluster, servers: &[i32]) {
    let list = Vec::from_iter(
        servers
            .iter()
            .map(|id| cluster.node(*id).address().to_string()),
    );
    for id in cluster.ids() {
        cluster.node_mut(id).set(SERVERS, list.join(","));
    }
}

/// The controllers come first.
fn stopped(controllers: i32, brokers: i32) -> Cluster {
    let mut cluster = Cluster::new(0, &[(ROLES, "broker")]);
    let servers = Vec::from_iter((0..controllers).map(|_| add_controller(&mut cluster)));
    (0..brokers).for_each(|_| _ = cluster.add_stopped_broker());
    set_servers(&mut cluster, &servers);
    cluster
}

fn active_controller(cluster: &Cluster, asked: i32) -> i32 {
    wait_for("a controller", || {
        let reply = cluster
            .client(asked)
            .call(1, &message!(DescribeClusterRequest; endpoint_type: 2));
        Some(reply.controller_id.0).filter(|id| *id > 0 && cluster.node(*id).is_running())
    })
}

#[test]
fn controllers_hold_no_partitions_and_brokers_outlive_the_active_one() {
    let mut cluster = stopped(3, 2);
    cluster.start_all();
    wait_for_members(&cluster, &[1, 2, 3], &[4, 5]);
    cluster.create_topic("t", 2, &[]);
    let mut replicas = cluster.placement("t", 0).replicas;
    replicas.sort_unstable();
    assert_eq!(replicas, [4, 5]);
    cluster
        .leader_client("t", 0)
        .append("t", 0, batch(&["before"]));
    let metadata = cluster.any_client().call(12, &MetadataRequest::default());
    assert_eq!(
        Vec::from_iter(metadata.brokers.iter().map(|it| it.node_id.0)),
        [4, 5]
    );
    assert!([4, 5].contains(&metadata.controller_id.0));
    let mut misdirected = cluster.client(1);
    misdirected.send(12, &produce_request("t", 0, batch(&["v"])));
    misdirected.assert_closed();

    let (active, id) = (active_controller(&cluster, 1), cluster_id(cluster.node(4)));
    cluster.kill(active);
    cluster.stop(cluster.leader("t", 0));
    cluster
        .leader_client("t", 0)
        .append("t", 0, batch(&["after"]));
    let shell = Shell(cluster.node(cluster.live()[0]).address().to_string());
    shell.fails("cluster describe --check", 1, "1 silent controller");
    let recover = hayase()
        .args(["cluster", "recover", "--data-dir"])
        .arg(cluster.node(active).data_dir())
        .output();
    assert!(String::from_utf8_lossy(&recover.unwrap().stderr).contains("recover from a broker"));
    // A controller that has lost its disk joins, and founds nothing.
    cluster.wipe(active);
    cluster.start_all();
    wait_for_members(&cluster, &[1, 2, 3], &[4, 5]);
    cluster.kill_all();
    cluster.start_all();
    assert_eq!(cluster_id(cluster.node(5)), id);
    assert_eq!(
        cluster.leader_client("t", 0).read_values("t", 0),
        ["before", "after"]
    );
}

#[test]
fn a_voter_list_can_name_dedicated_controllers_too() {
    let mut cluster = stopped(1, 1);
    let voters = format!("1@{}", cluster.node(1).address());
    for id in [1, 2] {
        cluster
            .node_mut(id)
            .set("controller.quorum.voters", &voters);
    }
    cluster.start_all();
    cluster.create_topic("t", 1, &[]);
    assert_eq!(cluster.placement("t", 0).replicas, [2]);
    assert_eq!(remove(&cluster, 1, Uuid::max()), Some(UnsupportedVersion));

    cluster.stop(2);
    let broker = cluster.node_mut(2);
    broker.set(ROLES, "controller");
    broker.set("controller.quorum.voters", "");
    broker.set("controller.listener.names", "CONTROLLER");
    broker.set("listeners", format!("CONTROLLER://{}", broker.address()));
    assert_refused(broker, "holds replicas");
}

fn directory_of(cluster: &Cluster, node: i32) -> Uuid {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
    let file = fs::read_to_string(cluster.node(node).data_dir().join("meta.properties")).unwrap();
    let id = file
        .lines()
        .find_map(|line| line.strip_prefix("directory.id="));
    Uuid::from_slice(&BASE64.decode(id.unwrap()).unwrap()).unwrap()
}

fn add(cluster: &Cluster, node: i32, directory: Uuid) -> Option<ErrorCode> {
    let request = message!(AddRaftVoterRequest; cluster_id: None, voter_id: node, voter_directory_id: directory);
    error_of(cluster.any_client().call(1, &request).error_code)
}

fn remove(cluster: &Cluster, node: i32, directory: Uuid) -> Option<ErrorCode> {
    let request = message!(RemoveRaftVoterRequest; cluster_id: None, voter_id: node, voter_directory_id: directory);
    error_of(cluster.any_client().call(0, &request).error_code)
}

#[test]
fn voters_are_added_and_removed_on_request() {
    let mut cluster = stopped(1, 1);
    cluster.start_all();
    let (asked, joining) = (add_controller(&mut cluster), add_controller(&mut cluster));
    set_servers(&mut cluster, &[1]);
    cluster
        .node_mut(joining)
        .set("controller.quorum.auto.join.enable", true);
    cluster.start_all();
    // On an empty disk it would take itself for a new cluster, while the other voters have this one.
    cluster
        .node(joining)
        .wait_for_log("is its own only bootstrap server");
    wait_for_members(&cluster, &[1], &[2, asked, joining]);
    cluster.stop(1);
    let all = [1, asked, joining].map(|id| cluster.node(id).address().to_string());
    cluster.node_mut(1).set(SERVERS, all.join(","));
    cluster.start_all();
    wait_for_members(&cluster, &[1, joining], &[2, asked]);

    let directory = directory_of(&cluster, asked);
    assert_eq!(add(&cluster, asked, Uuid::max()), Some(RequestTimedOut));
    let topic = message!(describe_quorum_request::TopicData;
        topic_name: topic_name("__cluster_metadata"), partitions: vec![Default::default()]);
    let quorum = cluster
        .any_client()
        .call(2, &message!(DescribeQuorumRequest; topics: vec![topic]));
    let of_broker = quorum.topics[0].partitions[0].observers[0].replica_directory_id;
    assert_eq!(add(&cluster, 2, of_broker), Some(InvalidRequest));
    assert_eq!(remove(&cluster, asked, directory), Some(VoterNotFound));
    let shell = Shell(cluster.node(2).address().to_string());
    shell.fails("cluster add-voter 9", 1, "start it first");
    shell.ok(&format!("cluster add-voter {asked}"));
    assert_eq!(
        shell.json("cluster quorum")["members"][2]["role"],
        "observer"
    );
    shell.ok(&format!("cluster add-voter {asked} --execute"));
    assert_eq!(add(&cluster, asked, directory), Some(DuplicateVoter));
    shell.ok("cluster remove-voter 1 --execute");
    wait_for_members(&cluster, &[asked, joining], &[1, 2]);
    cluster.assert_audited(&format!("add node {asked} to the voters"));
    cluster.assert_audited("remove node 1 from the voters");

    // The nodes remember the voters, though their only bootstrap server is gone.
    cluster.kill_all();
    for id in [2, asked, joining] {
        cluster.node_mut(id).spawn();
    }
    cluster.node_mut(2).wait_until_ready().unwrap();
    cluster.create_topic("t", 1, &[]);

    cluster.stop(asked);
    let voter = cluster.node_mut(asked);
    voter.set(ROLES, "broker");
    voter.set("listeners", format!("PLAINTEXT://{}", voter.address()));
    assert_refused(voter, "it is a voter");
}

#[test]
fn an_emptied_bootstrap_server_founds_no_second_cluster() {
    let mut cluster = stopped(1, 1);
    cluster.start_all();
    cluster.kill(1);
    cluster.wipe(1);
    cluster.node_mut(1).spawn();
    cluster
        .node(1)
        .wait_for_log("the cluster that this address belongs to");
}

#[test]
fn nodes_with_both_roles_found_one_cluster_only_when_all_are_there() {
    let (mut cluster, ports) = (Cluster::new(0, &[]), [(); 3].map(|()| free_port()));
    let servers = ports.each_ref().map(|it| it.address().to_string());
    for server in &servers {
        let id = cluster.add_stopped_broker();
        let node = cluster.node_mut(id);
        node.set(SERVERS, servers.join(","));
        node.set("controller.listener.names", "CONTROLLER");
        node.set(
            "listeners",
            format!("PLAINTEXT://{},CONTROLLER://{server}", node.address()),
        );
    }
    for id in [1, 2] {
        cluster.node_mut(id).spawn();
        cluster.node(id).wait_for_log("waiting for");
    }
    assert_eq!(cluster.node(1).stdout(), "");
    cluster.start_all();
    wait_for_members(&cluster, &[1, 2, 3], &[]);
    cluster.create_topic("t", 1, &[]);
    assert_eq!(cluster.placement("t", 0).isr, [1, 2, 3]);
}

#[test]
fn a_lone_brokers_controller_listener_is_no_way_around_its_logins() {
    let port = free_port();
    for (protocols, is_open) in [
        ("MAIN:PLAINTEXT,CONTROLLER:PLAINTEXT", true),
        ("MAIN:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT", false),
        ("MAIN:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT", false),
    ] {
        let _broker = Broker::start_with(&[
            (
                "listeners",
                &format!("MAIN://{ANY_PORT},CONTROLLER://{}", port.address()),
            ),
            ("listener.security.protocol.map", protocols),
            ("controller.listener.names", "CONTROLLER"),
        ]);
        let request = message!(DescribeClusterRequest; endpoint_type: 2);
        let described =
            Client::try_connect(port.address()).and_then(|mut it| it.try_call(1, &request));
        assert_eq!(
            described.is_ok_and(|it| it.brokers.len() == 1),
            is_open,
            "{protocols}"
        );
    }
}
