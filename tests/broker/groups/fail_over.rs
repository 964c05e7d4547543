//! A group's coordinator moves with the leader of its partition.

use super::*;

/// Three brokers with `TOPIC`, and the one that coordinates every group.
pub(super) fn start_cluster(settings: &[(&str, &str)]) -> (Cluster, i32) {
    let common = [
        ("group.initial.rebalance.delay.ms", "0"),
        ("offsets.topic.num.partitions", "1"),
        ("auto.leader.rebalance.enable", "false"),
    ];
    let cluster = Cluster::start_with(3, &[&common, settings].concat());
    cluster.create_topic(TOPIC, 4, &[]);
    wait_for("a coordinator", || find(&mut cluster.any_client()));
    let coordinator = cluster.leader(OFFSETS_TOPIC, 0);
    (cluster, coordinator)
}

fn find(client: &mut Client) -> Option<i32> {
    let found = client.call(0, &FindCoordinatorRequest::default().with_key(text("g")));
    (found.error_code == 0).then_some(found.node_id.0)
}

#[test]
fn members_and_commits_outlive_their_coordinator() {
    let (mut cluster, first) = start_cluster(&[]);
    let mut member = Member::new(cluster.node(first), "g").settle();
    assert_eq!(member.commit(0, 10), None);
    for follower in cluster.followers(OFFSETS_TOPIC, 0) {
        let mut stranger = Member::new(cluster.node(follower), "g");
        assert_eq!(find(&mut stranger.client), Some(first));
        assert_eq!(stranger.commit(0, 99), Some(NotCoordinator));
        assert!(list(&mut stranger.client, 4, ListGroupsRequest::default()).is_empty());
    }

    // The paused coordinator is deposed with its state still in memory.
    cluster.pause(first);
    let second = cluster.leader(OFFSETS_TOPIC, 0);
    assert_eq!(find(&mut cluster.any_client()), Some(second));
    let old_client = std::mem::replace(&mut member.client, cluster.client(second));
    assert_eq!(member.offsets(), [(0, 10)]);
    assert_eq!(member.heartbeat(4), None);
    assert_eq!(member.commit(0, 20), None);
    cluster.resume(first);
    member.client = old_client;
    assert!(matches!(
        member.commit(0, 99),
        Some(NotCoordinator | CoordinatorNotAvailable)
    ));
    wait_until("the group is unloaded", || {
        member.heartbeat(4) == Some(NotCoordinator)
    });

    cluster.wait_for_whole_isrs();
    cluster.stop(second);
    member.client = cluster.leader_client(OFFSETS_TOPIC, 0);
    assert_eq!(member.offsets(), [(0, 20)]);
    assert_eq!(member.heartbeat(4), None);
}

#[test]
fn a_commit_that_a_replica_lacks_times_out_and_is_not_shown_until_it_has_it() {
    let (mut cluster, coordinator) = start_cluster(&[
        ("offsets.commit.timeout.ms", "300"),
        ("broker.session.timeout.ms", "60000"),
        ("replica.lag.time.max.ms", "60000"),
    ]);
    let mut member = Member::new(cluster.node(coordinator), "g");
    wait_until("a first commit", || member.commit(0, 10).is_none());
    let follower = cluster.followers(OFFSETS_TOPIC, 0)[0];
    cluster.pause(follower);
    assert_eq!(member.commit(0, 20), Some(NotCoordinator));
    let request = OffsetFetchRequest::default().with_group_id(group_id("g"));
    let request = request.with_topics(None);
    // If each had a wait of its own, the last would not be answered within the client's deadline.
    let mut clients = [(); 200].map(|()| cluster.client(coordinator));
    let sent = clients.each_mut().map(|it| it.send(7, &request));
    for (client, id) in clients.iter_mut().zip(sent).rev() {
        let code = client.receive::<OffsetFetchRequest>(7, id).error_code;
        assert_eq!(error_of(code), Some(CoordinatorLoadInProgress));
    }
    cluster.resume(follower);
    assert_eq!(member.offsets(), [(0, 20)]);
}
