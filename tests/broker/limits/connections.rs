//! The limits on connections, and on the descriptors that they take.

use std::net::SocketAddr;
use std::process::Command;

use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::*;

use super::{assert_served, connect_until_refused, connect_with, is_answered};
use crate::support::*;

#[test]
fn a_connection_over_the_total_is_closed_at_once_and_logged_once() {
    let broker = Broker::start_with(&[("max.connections", "5")]);
    let mut admitted = connect_until_refused(|| broker.client());
    assert_eq!(admitted.len(), 5);
    (0..100).for_each(|_| broker.client().assert_closed());
    let logged = broker.stderr().matches("max.connections allows").count();
    assert!((1..10).contains(&logged), "{logged}");
    admitted.pop();
    wait_until("a free place", || is_answered(&mut broker.client()));
}

#[test]
fn each_address_has_its_own_limit() {
    let mut broker = Broker::start_with(&[
        ("max.connections.per.ip", "2"),
        (
            "max.connections.per.ip.overrides",
            "127.0.0.3:4, 127.0.0.4:0",
        ),
    ]);
    let from = |host| {
        let source = SocketAddr::from(([127, 0, 0, host], 0)).into();
        connect_until_refused(|| connect_with(&broker, |socket| socket.bind(&source)))
    };
    let admitted = [1, 2, 3, 4].map(from);
    assert_eq!(admitted.each_ref().map(Vec::len), [2, 2, 4, 0]);
    broker.wait_for_log("max.connections.per.ip allows");

    broker.stop();
    broker.set("max.connections.per.ip.overrides", "127.0.0.3");
    assert!(broker.try_start_again().is_err());
    broker.wait_for_log("\"127.0.0.3\" is not HOST:COUNT");
}

#[test]
fn followers_reach_a_leader_that_has_all_its_connections() {
    let cluster = Cluster::start_with(3, &[("max.connections", "8")]);
    let mut admitted = Vec::new();
    wait_until("every place to be taken", || {
        admitted.extend(connect_until_refused(|| cluster.client(1)));
        admitted.len() == 8
    });
    let replicas = message!(CreatableReplicaAssignment; broker_ids: [1, 2, 3].map(BrokerId).into());
    let topic = message!(CreatableTopic;
        name: topic_name("t"), num_partitions: -1, replication_factor: -1, assignments: vec![replicas]);
    let client = &mut admitted[0];
    let created = client.call(7, &message!(CreateTopicsRequest; topics: vec![topic]));
    assert_eq!(error_of(created.topics[0].error_code), None);
    wait_until("a write that all replicas have", || {
        client.produce("t", 0, batch(&["a"])).error_code == 0
    });
    assert_eq!(client.topic_metadata("t").partitions[0].isr_nodes.len(), 3);
    // One that does not say who it is loses its place too.
    cluster.client(1).assert_closed();
}

#[test]
fn connections_leave_the_logs_their_descriptors() {
    let broker = Broker::builder().cores(1).open_files(200).start();
    let mut admitted = connect_until_refused(|| broker.client());
    assert!((50..150).contains(&admitted.len()), "{}", admitted.len());
    broker.wait_for_log("the limit on open files leaves no room");
    let client = &mut admitted[0];
    client.create_topic("t", 100);
    for partition in 0..100 {
        assert_eq!(client.append("t", partition, batch(&["a"])), 0);
    }
    assert_served(client, 500_000);
    drop(admitted);
    wait_until("a free place", || is_answered(&mut broker.client()));
    assert!(!broker.stderr().contains("ERROR"), "{}", broker.stderr());
}

#[test]
fn a_broker_with_no_descriptor_left_serves_its_clients_and_recovers() {
    let broker = Broker::builder().cores(1).open_files(200).start();
    let set_soft_limit = |files: u32| {
        let (pid, limit) = (broker.pid().to_string(), format!("--nofile={files}:"));
        let status = Command::new("prlimit")
            .args(["--pid", &pid, &limit])
            .status();
        assert!(status.unwrap().success());
    };
    let mut client = broker.client();
    client.create_topic("t", 1);
    assert_served(&mut client, 500_000);
    set_soft_limit(3);
    let mut late = broker.client();
    broker.wait_for_log("cannot accept connections");
    assert_served(&mut client, 10);
    assert_served(&mut client, 500_000);
    set_soft_limit(200);
    assert_served(&mut late, 10);
}
