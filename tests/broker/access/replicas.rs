//! What only brokers may ask of each other, and ACLs in a cluster.

use hayase::protocol::ErrorCode::*;

use super::rows::{marker, replica};
use super::*;

#[test]
fn a_user_cannot_pose_as_a_broker_for_lack_of_an_acl_or_of_an_authorizer() {
    for open in [
        ("allow.everyone.if.no.acl.found", "true"),
        ("authorizer.class.name", ""),
    ] {
        let Secured { ann, .. } = &mut Secured::start(&[open]);
        let mut fetch = fetch_request("t", 0, 0);
        fetch.topics[0].topic_id = ann.create_topic("t", 1);
        assert_eq!(errors(&ann.call(17, &fetch)), []);
        fetch.replica_state = replica();
        assert_eq!(errors(&ann.call(17, &fetch)), [TopicAuthorizationFailed]);
        let check = AddPartitionsToTxnRequest::default();
        assert_eq!(errors(&ann.call(5, &check)), [ClusterAuthorizationFailed]);
    }
}

#[test]
fn without_an_authorizer_a_super_user_may_end_a_transaction_but_not_follow() {
    let Secured { admin, ann, .. } = &mut Secured::start(&[("authorizer.class.name", "")]);
    let mut fetch = fetch_request("t", 0, 0).with_replica_state(replica());
    fetch.topics[0].topic_id = admin.create_topic("t", 1);
    assert_eq!(errors(&admin.call(17, &fetch)), [TopicAuthorizationFailed]);
    assert_eq!(
        errors(&ann.call(1, &marker())),
        [ClusterAuthorizationFailed]
    );
    assert_eq!(errors(&admin.call(1, &marker())), []);
}

#[test]
fn brokers_need_no_acl_and_each_follows_a_change_at_once() {
    let first_user = format!("admin:{ADMIN_PASSWORD}");
    let own_login = jaas("node", "s3cret of nodes");
    let settings = [
        ("bootstrap.user", first_user.as_str()),
        ("sasl.jaas.config", &own_login),
        ("min.insync.replicas", "3"),
    ];
    let cluster = crate::support::Cluster::start_with(3, &[SECURED, &settings].concat());
    let as_user = |id, user, password| log_in(cluster.node(id), user, password).unwrap();
    let mut admin = as_user(1, "admin", ADMIN_PASSWORD);
    assert_eq!(
        errors(&admin.call(0, &set_password("ann", ANN_PASSWORD))),
        []
    );
    let create = message!(CreateAclsRequest; creations: vec![acl(All, topic("t"))]);
    assert_eq!(errors(&admin.call(3, &create)), []);

    let mut anns = [1, 2, 3].map(|id| as_user(id, "ann", ANN_PASSWORD));
    let new = message!(create_topics_request::CreatableTopic;
        name: topic_name("t"), num_partitions: 1, replication_factor: 3);
    assert_eq!(
        errors(&anns[2].call(7, &message!(CreateTopicsRequest; topics: vec![new]))),
        []
    );
    let leader = wait_for("all three replicas to have a record", || {
        (anns.iter_mut()).position(|ann| ann.produce("t", 0, batch(&["v"])).error_code == 0)
    });
    assert_eq!(errors(&admin.call(3, &delete_acls(Some("t")))), []);
    for ann in &mut anns {
        assert_eq!(
            errors(&ann.produce("t", 0, batch(&["v"]))),
            [TopicAuthorizationFailed]
        );
    }

    // A partition turns a producer away whose first batch was refused and may yet come. A client
    // that may not write to it must not be able to bring that about.
    let ann = &mut anns[leader];
    let of = |producer, sequence| {
        edit_header(&batch(&["v"]), |it| {
            it.producer_id = hayase::protocol::ProducerId(producer);
            (it.producer_epoch, it.base_sequence) = (0, sequence);
        })
    };
    assert_eq!(
        errors(&ann.produce("t", 0, of(1, 0))),
        [TopicAuthorizationFailed]
    );
    assert_eq!(errors(&admin.call(3, &create)), []);
    let answer = wait_for("the wait for an unknown producer to end", || {
        Some(errors(&ann.produce("t", 0, of(1, 1)))).filter(|it| *it != [NotEnoughReplicas])
    });
    assert_eq!(answer, []);
}
