//! The log of admin changes.

use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use regex::Regex;

use super::rows::{World, commit, join, rows};
use super::*;
use crate::transactions::producer::{Producer, V2};

/// The changes that the log has after its first `skipped` bytes, all of which `admin` has made.
fn changes(secured: &Secured, skipped: usize) -> Vec<String> {
    let (log, topic_id) = (
        secured.broker.stderr(),
        Regex::new(r"id [\w-]{22}, ").unwrap(),
    );
    let address = secured.admin.stream().local_addr().unwrap();
    let who = format!(r#" principal="User:admin" address={address} client_id="hayase-test""#);
    let lines = log[skipped..]
        .lines()
        .filter_map(|it| it.split_once("INFO admin change: "));
    let changes = lines.map(|(_, it)| it.strip_suffix(&who).unwrap_or_else(|| panic!("{it}")));
    changes.map(|it| topic_id.replace(it, "").into()).collect()
}

#[test]
fn of_all_requests_those_that_change_something_are_logged_once() {
    let mut secured = Secured::start(&[]);
    let world = World::create(&mut secured.admin);
    // One of the rows lowers the root's level.
    (secured.admin).set_config(8, "1", "hayase.audit", Some("INFO"));
    let skipped = secured.broker.stderr().len();
    for row in rows(&world) {
        if !row.needs.is_empty() {
            (row.send)(&mut secured.ann, *row.versions.end()).unwrap();
        }
        (row.send)(&mut secured.admin, *row.versions.end()).unwrap();
    }
    let expected = r#"delete records of topic "t": partition 0 before offset 1
set the offsets of group "idle" in topic "t": partition 0 to offset 77
delete the offsets of group "idle" in topic "t": partition 0
delete group "g"
set the offsets of group "queue" in topic "t": partition 0 to offset 1
delete the offsets of group "queue" in topic "t"
create topic "made" (1 partition(s), replication factor 1)
create topic "other" (1 partition(s), replication factor 1)
grow topic "t" to 2 partitions
delete topic "spare" (1 partition(s), replication factor 1)
delete topic "doomed" (1 partition(s), replication factor 1)
replace the settings of topic "t": set "retention.ms" to "57777"
alter the settings of topic "t": set "retention.ms" to "58888"
replace the settings of all brokers: set "log.retention.ms" to "57777"
alter the settings of all brokers: set "log.retention.ms" to "58888"
replace the settings of group "g": set "consumer.session.timeout.ms" to "57777"
alter the settings of group "g": set "consumer.session.timeout.ms" to "58888"
reassign partition 0 of topic "t" from [1] to [1]
set feature "group.version" to level 1
alter the log levels of this broker: set "root" to "WARN"
create the ACL Allow All on Literal Topic "t" for "User:ann" from "*"
delete the ACL Allow All on Literal Topic "t" for "User:ann" from "*"
set the SCRAM-SHA-256 password of user "bob"
alter the quotas of user "bob": set "producer_byte_rate" to 1000
abort the transaction of producer 4242 in topic "t": partition 0
abort the transaction of producer 4242 in topic "t": partition 0"#;
    assert_eq!(changes(&secured, skipped).join("\n"), expected);
}

#[test]
fn secrets_trials_and_routine_commits_are_left_out_and_names_are_tamed() {
    let mut secured = Secured::start(&[]);
    World::create(&mut secured.admin);
    let mut producer = Producer::start(&mut secured.admin, "open", V2, 900_000);
    producer.write(&mut secured.admin, 0, "a");
    let join = join("static").with_group_instance_id(Some(text("i")));
    assert_eq!(errors(&secured.admin.call(5, &join)), []);
    let (skipped, admin) = (secured.broker.stderr().len(), &mut secured.admin);

    let key = "listener.name.PLAINTEXT.ssl.key.password";
    admin.set_broker_config(1, key, Some("s3cret"));
    assert!(
        admin
            .try_set_config(4, "1", "ssl.key.pasword", Some("s3cret"))
            .is_err()
    );
    let trial = message!(CreatableTopic; name: topic_name("trial"), num_partitions: 1, replication_factor: 1);
    let trial = message!(CreateTopicsRequest; topics: vec![trial], validate_only: true);
    assert_eq!(errors(&admin.call(7, &trial)), []);
    for _ in 0..2 {
        Producer::start(admin, "open", V2, 900_000);
    }
    for offset in [1, 1, 0] {
        assert_eq!(admin.delete_records("t", offset), Ok(1));
    }
    let member = message!(MemberIdentity; group_instance_id: Some(text("i")));
    admin.call(
        5,
        &message!(LeaveGroupRequest; group_id: join.group_id, members: vec![member]),
    );
    let group = GroupId(text(&format!("\"\n{}", "x".repeat(30_000))));
    let mut failing = commit(1).with_group_id(group.clone());
    failing.topics[0].name = topic_name("none");
    (0..20).for_each(|_| assert_ne!(errors(&admin.call(8, &failing)), []));
    let mut repeated = commit(1).with_group_id(group.clone());
    repeated.topics.extend_from_within(..);
    for _ in 0..20 {
        assert_eq!(errors(&admin.call(8, &repeated)), []);
    }
    admin.set_config(8, "1", "root", Some("OFF"));
    admin.create_topic("unseen", 1);
    admin.set_config(8, "1", "root", Some("INFO"));

    let group = format!(r#""\"\n{}...""#, "x".repeat(253));
    let reset =
        format!(r#"set the offsets of group {group} in topic "t": partition 0 to offset 1"#);
    let hidden = format!(r#"alter the settings of broker 1: set "{key}" to [hidden]"#);
    let expected = [
        &[
            &*hidden,
            r#"abort the transaction of "open" by fencing its producer"#,
            r#"delete records of topic "t": partition 0 before offset 1"#,
            r#"remove member "i" from group "static""#,
        ][..],
        &[&*reset; 5],
        &[
            r#"alter the log levels of this broker: set "root" to "OFF""#,
            r#"alter the log levels of this broker: set "root" to "INFO""#,
        ],
    ];
    assert_eq!(changes(&secured, skipped), expected.concat());
    assert!(!secured.broker.stderr().contains("s3cret"));
}
