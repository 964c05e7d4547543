//! Committing, deleting and expiring offsets, above all while other writes are in flight.

use ErrorCode::*;
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};

use super::*;

fn simple(topic: &str, partition: i32, offset: i64) -> OffsetCommitRequest {
    ClassicClient::unjoined().commit(topic, partition, offset, "")
}

fn only(topic: &str, partition: i32, offset: i64) -> Vec<(String, i32, i64)> {
    vec![(topic.to_owned(), partition, offset)]
}

fn delete_offset(rig: &mut Rig, topic: &str) -> Result<i16, ErrorCode> {
    let topic = OffsetDeleteRequestTopic::default()
        .with_name(TopicName(own(topic)))
        .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
    let request = OffsetDeleteRequest::default().with_topics(vec![topic]);
    let mut pending = rig.send(|reply| GroupRequest::DeleteOffsets(request, reply));
    rig.store();
    Ok(answered(&mut pending)?.topics[0].partitions[0].error_code)
}

#[test]
fn a_commit_is_neither_seen_nor_acknowledged_before_its_write() {
    let mut rig = Rig::new();
    let mut failed = rig.commit(simple("t", 0, 5));
    assert!(is_parked(&failed) && rig.offsets().is_empty());
    rig.end_writes(Err(KafkaStorageError));
    assert_eq!(commit_outcome(answered(&mut failed)), Err(NotCoordinator));
    assert_eq!(rig.state(), "Dead");

    assert_eq!(rig.commit_and_store(simple("t", 0, 6)), Ok(()));
    assert_eq!(
        (rig.offsets(), rig.state().as_str()),
        (only("t", 0, 6), "Empty")
    );
}

#[test]
fn waiting_commits_share_batches_that_keep_to_the_size_limit() {
    let mut rig = Rig::new();
    let metadata = "m".repeat(4000);
    for offset in 0..5 {
        rig.commit(ClassicClient::unjoined().commit("t", 0, offset, &metadata));
    }
    let mut sizes = Vec::new();
    while let Some(batch) = rig.coordinator.take_batch() {
        assert!(rig.coordinator.take_batch().is_none());
        sizes.push(records(&batch).len());
        rig.coordinator.batch_ended(Ok(()), rig.env.now());
    }
    assert_eq!((sizes, rig.offsets()), (vec![2, 2, 1], only("t", 0, 4)));
}

#[test]
fn bad_commits_get_their_codes_and_write_nothing() {
    let mut rig = Rig::new();
    let stranger = ClassicClient::default();
    let long = ClassicClient::unjoined().commit("t", 0, 1, &"m".repeat(4097));
    let mut huge = ClassicClient::unjoined().commit("t", 0, 1, &"m".repeat(4096));
    huge.topics = vec![huge.topics[0].clone(); 3];
    for (request, error) in [
        (stranger.commit("t", 0, 1, ""), GroupIdNotFound),
        (simple("missing", 0, 1), UnknownTopicOrPartition),
        (simple("t", -1, 1), UnknownTopicOrPartition),
        (simple("t", PARTITIONS as i32, 1), UnknownTopicOrPartition),
        (long, OffsetMetadataTooLarge),
        (huge, UnknownServerError),
    ] {
        assert_eq!(rig.commit_and_store(request), Err(error));
    }
    assert_eq!(rig.log, []);
    rig.form([ClassicClient::unjoined()]);
    assert_eq!(
        rig.commit_and_store(simple("t", 0, 1)),
        Err(UnknownMemberId)
    );
}

#[test]
fn deleting_a_group_covers_earlier_commits_in_flight_and_spares_later_ones() {
    let mut rig = Rig::new();
    rig.commit_and_store(simple("t", 0, 1)).unwrap();
    rig.commit(simple("t", 1, 2));
    let mut deletion = rig.send(GroupRequest::DeleteGroup);
    rig.commit(simple("t", 2, 3));
    rig.store();
    assert_eq!(
        (answered(&mut deletion), rig.offsets()),
        (Ok(()), only("t", 2, 3))
    );
    rig.compact();
    assert_eq!(rig.log.len(), 1);
}

#[test]
fn only_an_empty_group_is_deleted_and_only_by_a_write_that_succeeds() {
    let mut rig = Rig::new();
    assert_eq!(
        answered(&mut rig.send(GroupRequest::DeleteGroup)),
        Err(GroupIdNotFound)
    );
    let [a] = rig.form([ClassicClient::unjoined()]);
    rig.commit_and_store(a.commit("t", 0, 1, "")).unwrap();
    assert_eq!(
        answered(&mut rig.send(GroupRequest::DeleteGroup)),
        Err(NonEmptyGroup)
    );
    rig.leave(&a);
    let mut deletion = rig.send(GroupRequest::DeleteGroup);
    rig.end_writes(Err(RequestTimedOut));
    assert_eq!(answered(&mut deletion), Err(CoordinatorNotAvailable));
    assert_eq!(rig.offsets(), only("t", 0, 1));
}

#[test]
fn offsets_in_use_cannot_be_deleted() {
    let mut rig = Rig::new();
    assert_eq!(delete_offset(&mut rig, "t"), Err(GroupIdNotFound));
    let [a] = rig.form([ClassicClient::unjoined()]);
    rig.commit(a.commit("t", 0, 1, ""));
    rig.commit(a.commit("other", 0, 1, ""));
    assert_eq!(delete_offset(&mut rig, "other"), Ok(0));
    assert_eq!(
        delete_offset(&mut rig, "t"),
        Ok(GroupSubscribedToTopic.code())
    );
    assert_eq!(
        delete_offset(&mut rig, "missing"),
        Ok(UnknownTopicOrPartition.code())
    );
    assert_eq!(rig.offsets(), only("t", 0, 1));

    rig.leave(&a);
    let mut worker = ClassicClient::unjoined().join(3, &["sessioned"]);
    worker.request.protocol_type = "connect".into();
    rig.send(|reply| GroupRequest::Join(worker, reply));
    assert_eq!(delete_offset(&mut rig, "other"), Err(NonEmptyGroup));
}

#[test]
fn a_new_topic_does_not_inherit_the_offsets_of_a_deleted_topic_of_the_same_name() {
    let mut rig = Rig::new();
    rig.commit_and_store(simple("t", 0, 1)).unwrap();
    rig.commit_and_store(simple("t", 1, 1)).unwrap();
    rig.create("t", PARTITIONS);
    assert_eq!(rig.offsets(), []);
    rig.reload();
    rig.end_writes(Err(KafkaStorageError));
    assert_eq!(rig.offsets(), []);

    rig.commit(simple("t", 1, 2));
    rig.coordinator.forget_deleted_topic("t", rig.env.now());
    rig.store();
    rig.compact();
    assert_eq!((rig.offsets(), rig.log.len()), (only("t", 1, 2), 1));
}

/// Lets `ms` pass with `members` alive and every write stored.
fn wait(rig: &mut Rig, ms: i64, members: &[&ClassicClient]) {
    for _ in 0..ms / 5000 {
        rig.advance(5000);
        rig.store();
        members.iter().for_each(|who| rig.heartbeat(who).unwrap());
    }
}

#[test]
fn offsets_in_use_stay_and_their_retention_starts_when_the_group_empties() {
    let mut rig = Rig::new();
    let [a] = rig.form([ClassicClient::unjoined()]);
    rig.commit(a.commit("t", 0, 1, ""));
    rig.commit(a.commit("other", 0, 1, ""));
    wait(&mut rig, RETENTION_MS - CHECK_MS, &[&a]);
    assert_eq!(rig.offsets().len(), 2);
    wait(&mut rig, 2 * CHECK_MS, &[&a]);
    assert_eq!(rig.offsets(), only("t", 0, 1));

    rig.leave(&a);
    wait(&mut rig, RETENTION_MS - CHECK_MS, &[]);
    assert_eq!(rig.offsets(), only("t", 0, 1));
    rig.reload();
    wait(&mut rig, 2 * CHECK_MS, &[]);
    rig.compact();
    assert_eq!((rig.state().as_str(), rig.log.len()), ("Dead", 0));
}

#[test]
fn expiry_spares_a_commit_in_flight() {
    let mut rig = Rig::new();
    rig.commit_and_store(simple("t", 0, 1)).unwrap();
    rig.advance(RETENTION_MS - 1);
    rig.commit(simple("t", 0, 2));
    rig.advance(CHECK_MS);
    rig.store();
    assert_eq!(rig.offsets(), only("t", 0, 2));
}

#[test]
fn a_commit_of_an_old_client_sets_its_own_retention() {
    let mut rig = Rig::new();
    rig.commit(simple("t", 0, 1).with_retention_time_ms(CHECK_MS));
    rig.commit_and_store(simple("t", 1, 1).with_retention_time_ms(i64::MAX))
        .unwrap();
    rig.reload();
    wait(&mut rig, CHECK_MS, &[]);
    assert_eq!(rig.offsets(), only("t", 1, 1));
    wait(&mut rig, 2 * RETENTION_MS, &[]);
    assert_eq!(rig.offsets(), only("t", 1, 1));
}
