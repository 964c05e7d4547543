//! Opens a data directory of format 1, as the first release wrote it, and finds everything.
//!
//! If this fails, directories in use no longer open. Mend the code, never the files.

use std::fs;
use std::path::{Path, PathBuf};

use hayase::protocol::ErrorCode::UnstableOffsetCommit;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::*;

use crate::access::*;
use crate::support::*;
use crate::transactions::producer::{Producer, TOPIC, V1, V2, committed};

pub const KEPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/1");
const LONGEST_MS: &str = "2147483647";
/// Nothing is looked at for its age while a test runs, so the date does not matter.
pub const TIMELESS: &[(&str, &str)] = &[
    ("offsets.retention.check.interval.ms", LONGEST_MS),
    (
        "transaction.abort.timed.out.transaction.cleanup.interval.ms",
        LONGEST_MS,
    ),
    (
        "transaction.remove.expired.transaction.cleanup.interval.ms",
        LONGEST_MS,
    ),
    ("group.consumer.session.timeout.ms", LONGEST_MS),
];
pub const SEGMENT_BYTES: u32 = 7_770_599;
const WORDS: [(&str, Option<&str>); 3] = [("a", Some("one")), ("b", None), ("c", Some("three"))];

pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        match entry.file_type().unwrap().is_dir() {
            true => copy(&entry.path(), &target),
            false => fs::write(target, fs::read(entry.path()).unwrap()).unwrap(),
        }
    }
}

fn id(group: &str) -> GroupId {
    GroupId(text(group))
}

fn beat(epoch: i32) -> ConsumerGroupHeartbeatRequest {
    message!(ConsumerGroupHeartbeatRequest;
        group_id: id("modern"), member_id: text("m"), member_epoch: epoch,
        rebalance_timeout_ms: 300_000, topic_partitions: Some(vec![]),
        subscribed_topic_names: Some(vec![topic_name(TOPIC)]))
}

/// Where to write a directory of a new format.
pub fn new_directory() -> PathBuf {
    let target = std::env::var_os("HAYASE_TEST_FORMAT_DIR").expect("HAYASE_TEST_FORMAT_DIR");
    assert!(
        !Path::new(&target).exists(),
        "a released directory is never written again"
    );
    target.into()
}

pub fn set_quota(admin: &mut Client, entity: (&str, Option<&str>), key: &str, value: f64) {
    let request = alter_quotas(&[entity], &[(key, Some(value))]);
    assert_eq!(errors(&admin.call(1, &request)), []);
}

/// Run it with `HAYASE_TEST_FORMAT_DIR` set to a directory that does not exist.
#[test]
#[ignore = "writes the directory of a new format"]
fn write_a_directory() {
    let target = new_directory();
    let mut secured = Secured::start(TIMELESS);
    write_topics(&mut secured);
    // Enough changes for a snapshot, which has all of the above. What follows is in the log's tail.
    let metadata = secured.broker.data_dir().join("hayase.metadata");
    for value in 7_770_000..=SEGMENT_BYTES {
        (secured.admin).set_topic_config("words", "segment.bytes", Some(&value.to_string()));
    }
    wait_until("a snapshot", || {
        !String::from_utf8_lossy(&fs::read(&metadata).unwrap()).contains("7770000")
    });
    write_groups_and_transactions(&mut secured);
    secured.broker.stop();
    copy(secured.broker.data_dir(), &target);
}

pub fn write_topics(secured: &mut Secured) {
    secured.allow(Read, topic("words"));
    let admin = &mut secured.admin;
    admin.set_broker_config(1, "log.retention.ms", Some("-1"));
    admin.create_topic(TOPIC, 2);
    admin.create_topic_with("words", 1, &[("max.message.bytes", "5000")]);
    admin.create_topic("gone", 1);
    admin.call(
        5,
        &message!(DeleteTopicsRequest; topic_names: vec![topic_name("gone")]),
    );
    admin.append("words", 0, batch(&["deleted"]));
    admin.append("words", 0, keyed_batch(&WORDS));
    admin.delete_records("words", 1).unwrap();
    set_quota(admin, ("user", Some("ann")), "consumer_byte_rate", 7e6);
}

pub fn write_groups_and_transactions(secured: &mut Secured) {
    let admin = &mut secured.admin;
    set_quota(admin, ("client-id", None), "consumer_byte_rate", 9e6);
    assert_eq!(
        errors(&admin.call(0, &set_password("bob", "his password"))),
        []
    );

    for (name, protocol, outcome) in [
        ("committed", V1, Some(true)),
        ("aborted", V2, Some(false)),
        ("open", V2, None),
    ] {
        let mut producer = Producer::start(admin, name, protocol, 900_000);
        producer.write(admin, 0, name);
        find_coordinators(admin);
        producer.write_offset(admin, name.len() as i64);
        if let Some(commit) = outcome {
            producer.end(admin, commit).unwrap();
            wait_until("the markers", || {
                producer.state(admin).starts_with("Complete")
            });
        }
    }
    let protocol = message!(join_group_request::JoinGroupRequestProtocol; name: text("p"));
    let joined = admin.call(5, &message!(JoinGroupRequest;
        group_id: id("classic"), group_instance_id: Some(text("static")), protocol_type: text("test"),
        session_timeout_ms: 1_800_000, rebalance_timeout_ms: 300_000, protocols: vec![protocol]));
    let share = message!(sync_group_request::SyncGroupRequestAssignment;
        member_id: joined.member_id.clone(), assignment: "its share".into());
    admin.call(
        3,
        &message!(SyncGroupRequest; group_id: id("classic"), generation_id: 1,
        member_id: joined.member_id.clone(), assignments: vec![share]),
    );
    let modern = (text("m"), admin.call(1, &beat(0)).member_epoch);
    for (group, (member, epoch), offset) in [
        ("classic", (joined.member_id, 1), 11),
        ("modern", modern, 22),
    ] {
        let partition = message!(OffsetCommitRequestPartition;
            committed_offset: offset, committed_metadata: Some(text(group)));
        let topic = message!(OffsetCommitRequestTopic; name: topic_name(TOPIC), partitions: vec![partition]);
        let request = message!(OffsetCommitRequest;
            group_id: id(group), member_id: member, generation_id_or_member_epoch: epoch, topics: vec![topic]);
        assert_eq!(errors(&admin.call(9, &request)), []);
    }
    secured.create(
        acl(Write, topic("w"))
            .with_resource_pattern_type(4)
            .with_permission_type(2),
    );
    secured.allow(All, group("*"));
}

#[test]
fn everything_is_there_after_a_clean_stop() {
    open_and_find_everything(|_| {});
}

#[test]
fn everything_is_there_after_recovery() {
    open_and_find_everything(|dir| fs::remove_file(dir.join(".hayase_cleanshutdown")).unwrap());
}

fn open_and_find_everything(prepare: fn(&Path)) {
    // With these all that can grow old already is, as it will be one day under any settings.
    let aged = [
        ("transactional.id.expiration.ms", "1"),
        ("producer.id.expiration.ms", "1"),
    ];
    let mut broker = Broker::builder().build();
    for (key, value) in [SECURED, TIMELESS, &aged].concat() {
        broker.set(key, value);
    }
    copy(Path::new(KEPT), broker.data_dir());
    prepare(broker.data_dir());
    broker.start_again();
    find_everything(&broker, &[]);
    let identity = fs::read_to_string(broker.data_dir().join("hayase.properties")).unwrap();
    assert!(identity.starts_with("format.version=2\n"), "{identity}");
}

/// `more_topics` are those that a later format's directory has besides, with one partition each.
pub fn find_everything(broker: &Broker, more_topics: &[&str]) {
    let admin = &mut log_in(broker, "admin", ADMIN_PASSWORD).unwrap();
    find_coordinators(admin);
    find_topics(admin, more_topics);
    find_users(broker, admin);
    find_groups(admin);
    find_transactions(admin);
}

fn find_topics(admin: &mut Client, more: &[&str]) {
    let topics = admin
        .call(12, &message!(MetadataRequest; topics: None))
        .topics;
    let topics = topics
        .iter()
        .map(|it| (it.name.as_ref().unwrap().as_str(), it.partitions.len()));
    let mut expected = vec![
        ("__consumer_offsets", 1),
        ("__transaction_state", 1),
        (TOPIC, 2),
        ("words", 1),
    ];
    expected.extend(more.iter().map(|name| (*name, 1)));
    expected.sort_unstable();
    assert_eq!(Vec::from_iter(topics), expected);
    let keys = ["max.message.bytes", "retention.ms", "segment.bytes"].map(text);
    let words = message!(DescribeConfigsResource;
        resource_type: 2, resource_name: text("words"), configuration_keys: Some(keys.into()));
    let reply = admin.call(4, &message!(DescribeConfigsRequest; resources: vec![words]));
    let mut values = Vec::from_iter(
        reply.results[0]
            .configs
            .iter()
            .map(|it| it.value.as_deref()),
    );
    values.sort_unstable();
    assert_eq!(values, ["-1", "5000", "7770599"].map(Some));

    assert_eq!(admin.start_offset("words", 0), 1);
    let stored = admin
        .read_all("words", 0)
        .into_iter()
        .map(|it| (it.key.unwrap(), it.value));
    let expected = WORDS.map(|(key, value)| (key.into(), value.map(Into::into)));
    assert_eq!(Vec::from_iter(stored), expected);
    assert_eq!(admin.append("words", 0, batch(&["new"])), 4);
}

fn find_users(broker: &Broker, admin: &mut Client) {
    assert!(log_in(broker, "bob", "his password").is_ok());
    let mut ann = log_in(broker, "ann", ANN_PASSWORD).unwrap();
    assert_eq!(ann.fetch("words", 0, 1).error_code, 0);
    let resources = admin.call(3, &all_acls()).resources.into_iter();
    let acls = resources.map(|it| {
        let (acl, name) = (&it.acls[0], it.resource_name.to_string());
        assert_eq!(
            (it.acls.len(), &*acl.principal, &*acl.host),
            (1, "User:ann", "*")
        );
        (
            name,
            [
                it.resource_type,
                it.pattern_type,
                acl.operation,
                acl.permission_type,
            ],
        )
    });
    let expected = [
        ("w", [2, 4, 4, 2]),
        ("words", [2, 3, 3, 3]),
        ("*", [3, 3, 2, 3]),
    ];
    assert_eq!(
        Vec::from_iter(acls),
        expected.map(|(name, codes)| (name.to_owned(), codes))
    );

    let entries = admin
        .call(1, &DescribeClientQuotasRequest::default())
        .entries
        .unwrap();
    let of_clients = entries
        .iter()
        .filter(|it| &*it.entity[0].entity_type != "ip");
    let quotas = of_clients.map(|it| {
        let (entity, quota) = (&it.entity[0], &it.values[0]);
        assert_eq!(&*quota.key, "consumer_byte_rate");
        (
            entity.entity_type.as_str(),
            entity.entity_name.as_deref(),
            quota.value,
        )
    });
    assert_eq!(
        Vec::from_iter(quotas),
        [("client-id", None, 9e6), ("user", Some("ann"), 7e6)]
    );
}

fn find_groups(admin: &mut Client) {
    for (group, offset) in [("classic", 11), ("modern", 22)] {
        let reply = admin.call(
            7,
            &message!(OffsetFetchRequest; group_id: id(group), topics: None),
        );
        let found = &reply.topics[0].partitions[0];
        assert_eq!(
            (found.committed_offset, found.metadata.as_deref()),
            (offset, Some(group))
        );
    }
    let classic = admin.call(
        5,
        &message!(DescribeGroupsRequest; groups: vec![id("classic")]),
    );
    let member = &classic.groups[0].members[0];
    assert_eq!(member.group_instance_id.as_deref(), Some("static"));
    assert_eq!(member.member_assignment, "its share");
    let describe = message!(ConsumerGroupDescribeRequest; group_ids: vec![id("modern")]);
    let member = admin.call(1, &describe).groups.remove(0).members.remove(0);
    assert_eq!(member.assignment.topic_partitions[0].partitions, [0, 1]);
    assert_eq!(
        admin.call(1, &beat(member.member_epoch)).member_epoch,
        member.member_epoch
    );
}

/// The open one can still be committed.
fn find_transactions(admin: &mut Client) {
    use crate::transactions::offsets::{fetch, stable};

    let ids = ["committed", "aborted", "open"].map(|name| TransactionalId(text(name)));
    let describe = message!(DescribeTransactionsRequest; transactional_ids: ids.into());
    let found = admin.call(0, &describe).transaction_states;
    let states = Vec::from_iter(found.iter().map(|it| it.transaction_state.as_str()));
    assert_eq!(states, ["CompleteCommit", "CompleteAbort", "Ongoing"]);
    assert_eq!(admin.fetch(TOPIC, 0, 0).last_stable_offset, 4);
    assert_eq!(fetch(admin, false), Ok("committed".len() as i64));
    assert_eq!(fetch(admin, true), Err(UnstableOffsetCommit));

    let open = &found[2];
    let end = message!(EndTxnRequest; transactional_id: open.transactional_id.clone(),
        producer_id: open.producer_id, producer_epoch: open.producer_epoch, committed: true);
    assert_eq!(errors(&admin.call(5, &end)), []);
    assert_eq!(committed(admin, 0), ["committed", "open"]);
    assert_eq!(stable(admin), "open".len() as i64);
    let next = Producer::start(admin, "new", V2, 900_000);
    assert!(found.iter().all(|it| it.producer_id.0 < next.id));
}
