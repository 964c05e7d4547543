//! `unclean.leader.election.enable`.

use crate::support::*;

const UNCLEAN: &str = "unclean.leader.election.enable";

#[test]
fn only_a_topic_that_allows_it_loses_records_to_have_a_leader() {
    let mut cluster = Cluster::start(3);
    let topics = [("allowed", "true"), ("later", "false")];
    for (topic, is_allowed) in topics {
        cluster.create_topic_on(topic, &[&[1, 2]], &[(UNCLEAN, is_allowed)]);
        cluster.client(1).append(topic, 0, batch(&["kept"]));
    }
    cluster.stop(2);
    for (topic, _) in topics {
        cluster.wait_for_isr(topic, 0, &[1]);
        cluster.client(1).append(topic, 0, batch(&["lost"]));
    }
    cluster.stop(1);
    cluster.start_node(2);
    assert_eq!(cluster.leader("allowed", 0), 2);
    assert_eq!(cluster.placement("later", 0).leader, None);
    cluster
        .any_client()
        .set_topic_config("later", UNCLEAN, Some("true"));
    assert_eq!(cluster.leader("later", 0), 2);

    cluster.client(2).append("allowed", 0, batch(&["new"]));
    cluster.start_node(1);
    cluster.wait_for_whole_isrs();
    cluster.wait_for_identical_logs("allowed", 0);
    assert_eq!(
        cluster
            .leader_client("allowed", 0)
            .read_values("allowed", 0),
        ["kept", "new"]
    );
}
