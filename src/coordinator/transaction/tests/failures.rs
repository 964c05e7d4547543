//! Timeouts, refused writes, lost markers and changes of coordinator.

use super::*;

fn coordinator_epochs(sent: Vec<(i32, Marker)>) -> Vec<(i32, i32)> {
    let epochs = sent.iter().map(|it| (it.0, it.1.coordinator_epoch));
    epochs.collect()
}

#[test]
fn a_timeout_counts_from_the_first_partition_and_across_coordinators() {
    let (mut rig, producer) = Rig::begun();
    rig.pass(5_000);
    rig.add(producer, &[2]).unwrap();
    rig.load(1);
    rig.pass(4_000);
    rig.settle();
    assert_eq!(rig.stored().state, TransactionState::Ongoing);
    rig.pass(1_000);
    rig.settle();
    assert_eq!(rig.marked(), [0, 1, 2].map(|index| (index, 1, false)));
    assert_eq!(rig.end(producer, true, V1), Err(ProducerFenced));
    assert_eq!(rig.end(producer, true, V2), Err(ProducerFenced));
    assert_eq!(rig.init(Some(producer)), Ok(epoch(producer, 1)));
}

#[test]
fn setting_the_clock_neither_ends_a_transaction_nor_keeps_it_open() {
    let (mut rig, _) = Rig::begun();
    rig.wall_ms += 50_000;
    rig.pass(1_000);
    rig.settle();
    assert_eq!(rig.stored().state, TransactionState::Ongoing);
    rig.wall_ms = 0;
    rig.load(1);
    rig.pass(TIMEOUT_MS.into());
    rig.settle();
    assert_eq!(rig.stored().state, TransactionState::CompleteAbort);
}

#[test]
fn an_idle_id_expires_and_one_with_markers_to_write_does_not() {
    let (mut rig, producer) = Rig::begun();
    rig.decide(producer, true, V1);
    rig.pass(SETTINGS.id_expiration_ms);
    rig.settle();
    rig.pass(SETTINGS.id_expiration_ms - 1_000);
    rig.settle();
    assert_eq!(rig.stored().state, TransactionState::CompleteCommit);
    rig.pass(1_000);
    rig.settle();
    rig.load(1);
    assert_eq!(rig.add(producer, &[0]), Err(InvalidProducerIdMapping));
    assert_ne!(rig.init(Some(producer)).unwrap().id, producer.id);
}

#[test]
fn at_the_limit_the_longest_idle_id_makes_room_unless_all_are_in_use() {
    let mut rig = Rig::new();
    let settings = TransactionSettings {
        max_ids: 3,
        timeout_check_interval_ms: i64::MAX / 2,
        id_expiration_ms: i64::MAX / 2,
        ..SETTINGS
    };
    rig.coordinator = TransactionCoordinator::with_settings(settings, LeaderEpoch(0));
    rig.step(TransactionCoordinator::start);
    let init = |rig: &mut Rig, id: &'static str| {
        let (request, (reply, mut pending)) = (rig.init_request(None), oneshot::channel());
        rig.step(|coordinator, now| coordinator.handle(&id.into(), request, reply, now));
        rig.settle();
        rig.pass(1);
        pending.try_recv().unwrap().map(drop)
    };
    let open = rig.init(None).unwrap();
    rig.add(open, &[0]).unwrap();
    let answers = ["older", "newer", "a"].map(|id| init(&mut rig, id));
    assert_eq!(answers, [Ok(()), Ok(()), Err(PolicyViolation)]);

    rig.pass(coordinator::eviction::MIN_IDLE_MS);
    for (id, kept) in [("a", ["a", "id", "newer"]), ("b", ["a", "b", "id"])] {
        assert_eq!(init(&mut rig, id), Ok(()));
        let ids = rig.coordinator.list().map(|(id, _)| id.as_str());
        assert_eq!(Vec::from_iter(ids), kept);
    }
    assert_eq!(init(&mut rig, "c"), Err(PolicyViolation));
}

#[test]
fn a_refused_write_changes_nothing() {
    let (mut rig, producer) = Rig::begun();
    let before = rig.stored().clone();
    let requests = [
        rig.init_request(None),
        add_request(producer, &[2]),
        rig.ending(producer, true, V2),
    ];
    for request in requests {
        let mut pending = rig.send(request);
        rig.write(Err(NotEnoughReplicas));
        assert_eq!(pending.try_recv(), Ok(Err(CoordinatorNotAvailable)));
        rig.settle();
        assert_eq!((rig.stored(), rig.markers.len()), (&before, 0));
    }
}

#[test]
fn a_deposed_coordinator_does_not_take_a_new_commit_for_a_repeat() {
    let (mut rig, producer) = Rig::begun();
    rig.end(producer, true, V1).unwrap();
    let request = rig.ending(producer, true, V1);
    let mut pending = rig.send(request);
    rig.write(Err(NotLeaderOrFollower));
    assert_eq!(pending.try_recv(), Ok(Err(NotCoordinator)));
}

#[test]
fn a_transaction_cannot_outgrow_a_batch_and_can_always_end() {
    let (mut rig, producer) = Rig::begun();
    rig.coordinator.set_max_batch_bytes(1);
    assert_eq!(rig.add(producer, &[2]), Err(UnknownServerError));
    assert_eq!(rig.end(producer, true, V1), Ok(producer));
    assert_eq!(rig.marked(), [(0, 0, true), (1, 0, true)]);
}

#[test]
fn a_refused_marker_is_sent_again_and_an_unanswered_one_is_fenced_first() {
    let (mut rig, producer) = Rig::begun();
    rig.decide(producer, true, V1);
    rig.mark(|index| [Ok(()), Err(NotLeaderOrFollower)][index as usize]);
    assert_eq!(rig.mark(|_| Ok(())), []);
    rig.pass(1_000);
    let unanswered = rig.mark(|_| Err(NetworkException));
    assert_eq!(coordinator_epochs(unanswered), [(1, 0)]);
    rig.pass(1_000);
    rig.write(Err(NotEnoughReplicas));
    assert_eq!(rig.mark(|_| Ok(())), []);
    rig.pass(1_000);
    rig.write(Ok(()));
    assert_eq!(coordinator_epochs(rig.mark(|_| Ok(()))), [(1, 1)]);

    let producer = rig.init(None).unwrap();
    rig.add(producer, &[1]).unwrap();
    rig.decide(producer, true, V1);
    assert_eq!(coordinator_epochs(rig.mark(|_| Ok(()))), [(1, 1)]);
}

#[test]
fn a_new_coordinator_finishes_what_was_decided_and_outranks_the_old_one() {
    for (leader_epoch, expected) in [(0, 1), (7, 7)] {
        let (mut rig, producer) = Rig::begun();
        rig.decide(producer, true, V1);
        rig.load(leader_epoch);
        rig.settle();
        let sent = std::mem::take(&mut rig.markers);
        assert!(sent.iter().all(|(_, marker)| marker.commit));
        assert_eq!(coordinator_epochs(sent), [(0, expected), (1, expected)]);
        rig.load(8);
        rig.settle();
        assert_eq!(rig.marked(), []);
    }
}

#[test]
fn only_a_partition_that_is_gone_needs_no_marker() {
    let (mut rig, producer) = Rig::begun();
    rig.decide(producer, true, V1);
    rig.topics = OneTopic(1);
    rig.mark(|_| Err(UnknownTopicOrPartition));
    rig.pass(1_000);
    rig.settle();
    assert_eq!(rig.marked(), [(0, 0, true)]);
    assert_eq!(rig.stored().state, TransactionState::CompleteCommit);
}
