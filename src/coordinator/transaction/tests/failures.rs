//! Time-outs, refused writes, lost markers and changes of coordinator.

use super::*;

fn coordinator_epochs(sent: Vec<(i32, Marker)>) -> Vec<(i32, i32)> {
    let epochs = sent.iter().map(|it| (it.0, it.1.coordinator_epoch));
    epochs.collect()
}

#[test]
fn a_time_out_counts_from_the_first_partition_and_across_coordinators() {
    let (mut story, producer) = Story::begun();
    story.pass(5_000);
    story.add(producer, &[2]).unwrap();
    story.load(1);
    story.pass(4_000);
    story.settle();
    assert_eq!(story.stored().state, TransactionState::Ongoing);
    story.pass(1_000);
    story.settle();
    assert_eq!(story.marked(), [0, 1, 2].map(|index| (index, 1, false)));
    assert_eq!(story.end(producer, true, V1), Err(ProducerFenced));
    assert_eq!(story.end(producer, true, V2), Err(ProducerFenced));
    assert_eq!(story.init(Some(producer)), Ok(epoch(producer, 1)));
}

#[test]
fn setting_the_clock_neither_ends_a_transaction_nor_keeps_it_open() {
    let (mut story, _) = Story::begun();
    story.wall_ms += 50_000;
    story.pass(1_000);
    story.settle();
    assert_eq!(story.stored().state, TransactionState::Ongoing);
    story.wall_ms = 0;
    story.load(1);
    story.pass(TIMEOUT_MS.into());
    story.settle();
    assert_eq!(story.stored().state, TransactionState::CompleteAbort);
}

#[test]
fn an_idle_id_expires_and_one_with_markers_to_write_does_not() {
    let (mut story, producer) = Story::begun();
    story.decide(producer, true, V1);
    story.pass(SETTINGS.id_expiration_ms);
    story.settle();
    story.pass(SETTINGS.id_expiration_ms - 1_000);
    story.settle();
    assert_eq!(story.stored().state, TransactionState::CompleteCommit);
    story.pass(1_000);
    story.settle();
    story.load(1);
    assert_eq!(story.add(producer, &[0]), Err(InvalidProducerIdMapping));
    assert_ne!(story.init(Some(producer)).unwrap().id, producer.id);
}

#[test]
fn at_the_limit_the_longest_idle_id_makes_room_unless_all_are_in_use() {
    let mut story = Story::new();
    let settings = TransactionSettings {
        max_ids: 3,
        timeout_check_interval_ms: i64::MAX / 2,
        id_expiration_ms: i64::MAX / 2,
        ..SETTINGS
    };
    story.coordinator = TransactionCoordinator::with_settings(settings, LeaderEpoch(0));
    story.step(TransactionCoordinator::start);
    let init = |story: &mut Story, id: &'static str| {
        let (request, (reply, mut pending)) = (story.initing(None), oneshot::channel());
        story.step(|coordinator, now| coordinator.handle(&id.into(), request, reply, now));
        story.settle();
        story.pass(1);
        pending.try_recv().unwrap().map(drop)
    };
    let open = story.init(None).unwrap();
    story.add(open, &[0]).unwrap();
    let answers = ["older", "newer", "a"].map(|id| init(&mut story, id));
    assert_eq!(answers, [Ok(()), Ok(()), Err(PolicyViolation)]);

    story.pass(coordinator::eviction::LEAST_IDLE_MS);
    for (id, kept) in [("a", ["a", "id", "newer"]), ("b", ["a", "b", "id"])] {
        assert_eq!(init(&mut story, id), Ok(()));
        let ids = story.coordinator.list().map(|(id, _)| id.as_str());
        assert_eq!(Vec::from_iter(ids), kept);
    }
    assert_eq!(init(&mut story, "c"), Err(PolicyViolation));
}

#[test]
fn a_refused_write_changes_nothing() {
    let (mut story, producer) = Story::begun();
    let before = story.stored().clone();
    let requests = [
        story.initing(None),
        adding(producer, &[2]),
        story.ending(producer, true, V2),
    ];
    for request in requests {
        let mut pending = story.send(request);
        story.write(Err(NotEnoughReplicas));
        assert_eq!(pending.try_recv(), Ok(Err(CoordinatorNotAvailable)));
        story.settle();
        assert_eq!((story.stored(), story.markers.len()), (&before, 0));
    }
}

#[test]
fn a_deposed_coordinator_does_not_take_a_new_commit_for_a_repeat() {
    let (mut story, producer) = Story::begun();
    story.end(producer, true, V1).unwrap();
    let request = story.ending(producer, true, V1);
    let mut pending = story.send(request);
    story.write(Err(NotLeaderOrFollower));
    assert_eq!(pending.try_recv(), Ok(Err(NotCoordinator)));
}

#[test]
fn a_transaction_cannot_outgrow_a_batch_and_can_always_end() {
    let (mut story, producer) = Story::begun();
    story.coordinator.set_max_batch_bytes(1);
    assert_eq!(story.add(producer, &[2]), Err(UnknownServerError));
    assert_eq!(story.end(producer, true, V1), Ok(producer));
    assert_eq!(story.marked(), [(0, 0, true), (1, 0, true)]);
}

#[test]
fn a_refused_marker_is_sent_again_and_an_unanswered_one_is_fenced_first() {
    let (mut story, producer) = Story::begun();
    story.decide(producer, true, V1);
    story.mark(|index| [Ok(()), Err(NotLeaderOrFollower)][index as usize]);
    assert_eq!(story.mark(|_| Ok(())), []);
    story.pass(1_000);
    let unanswered = story.mark(|_| Err(NetworkException));
    assert_eq!(coordinator_epochs(unanswered), [(1, 0)]);
    story.pass(1_000);
    story.write(Err(NotEnoughReplicas));
    assert_eq!(story.mark(|_| Ok(())), []);
    story.pass(1_000);
    story.write(Ok(()));
    assert_eq!(coordinator_epochs(story.mark(|_| Ok(()))), [(1, 1)]);

    let producer = story.init(None).unwrap();
    story.add(producer, &[1]).unwrap();
    story.decide(producer, true, V1);
    assert_eq!(coordinator_epochs(story.mark(|_| Ok(()))), [(1, 1)]);
}

#[test]
fn a_new_coordinator_finishes_what_was_decided_and_outranks_the_old_one() {
    for (leader_epoch, expected) in [(0, 1), (7, 7)] {
        let (mut story, producer) = Story::begun();
        story.decide(producer, true, V1);
        story.load(leader_epoch);
        story.settle();
        let sent = std::mem::take(&mut story.markers);
        assert!(sent.iter().all(|(_, marker)| marker.commit));
        assert_eq!(coordinator_epochs(sent), [(0, expected), (1, expected)]);
        story.load(8);
        story.settle();
        assert_eq!(story.marked(), []);
    }
}

#[test]
fn only_a_partition_that_is_gone_needs_no_marker() {
    let (mut story, producer) = Story::begun();
    story.decide(producer, true, V1);
    story.topics = OneTopic(1);
    story.mark(|_| Err(UnknownTopicOrPartition));
    story.pass(1_000);
    story.settle();
    assert_eq!(story.marked(), [(0, 0, true)]);
    assert_eq!(story.stored().state, TransactionState::CompleteCommit);
}
