//! What producers are told, in both protocols.

use super::*;

#[test]
fn protocol_v1_ends_a_transaction_under_the_same_epoch() {
    for commit in [true, false] {
        let (mut rig, producer) = Rig::begun();
        assert_eq!(rig.end(producer, commit, V1), Ok(producer));
        assert_eq!(rig.marked(), [(0, 0, commit), (1, 0, commit)]);
        assert_eq!(rig.end(producer, commit, V1), Ok(producer));
        assert_eq!(rig.end(producer, !commit, V1), Err(InvalidTxnState));
        assert_eq!(rig.marked(), []);
    }
}

#[test]
fn protocol_v2_bumps_the_epoch_and_knows_a_retry() {
    for commit in [true, false] {
        let (mut rig, producer) = Rig::begun();
        let next = Ok(epoch(producer, 1));
        assert_eq!(rig.end(producer, commit, V2), next);
        assert_eq!(rig.marked(), [(0, 1, commit), (1, 1, commit)]);
        rig.load(1);
        assert_eq!(rig.end(producer, commit, V2), next);
        assert_eq!(rig.end(producer, !commit, V2), Err(InvalidTxnState));
        assert_eq!(rig.marked(), []);
    }
}

#[test]
fn late_requests_do_not_enter_the_next_transaction_in_protocol_v2() {
    let (mut rig, old) = Rig::begun();
    let new = rig.end(old, true, V2).unwrap();
    assert_eq!(rig.add(old, &[2]), Err(ProducerFenced));
    rig.add(new, &[3]).unwrap();
    assert_eq!(rig.end(old, true, V2), Err(ProducerFenced));
    assert_eq!(rig.init(Some(old)), Err(ProducerFenced));
    assert_eq!(rig.stored().state, TransactionState::Ongoing);
    assert_eq!(rig.stored().partitions, partitions(&[3]));
}

#[test]
fn with_nothing_begun_only_protocol_v2_may_abort() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    assert_eq!(rig.end(producer, false, V1), Err(InvalidTxnState));
    assert_eq!(rig.end(producer, true, V2), Err(InvalidTxnState));
    assert_eq!(rig.end(producer, false, V2), Ok(epoch(producer, 1)));
    assert_eq!(rig.add(producer, &[0]), Err(ProducerFenced));
}

#[test]
fn a_new_instance_aborts_and_fences_the_old_one_without_a_retry() {
    let (mut rig, old) = Rig::begun();
    assert_eq!(rig.init(None), Ok(epoch(old, 2)));
    assert_eq!(rig.marked(), [(0, 1, false), (1, 1, false)]);
    assert_eq!(rig.add(old, &[0]), Err(ProducerFenced));
    assert_eq!(rig.end(old, true, V1), Err(ProducerFenced));
    assert_eq!(rig.end(old, false, V2), Err(ProducerFenced));
    assert_eq!(rig.init(Some(old)), Err(ProducerFenced));
}

#[test]
fn a_producer_bumps_its_own_epoch_once_however_often_it_asks() {
    let (mut rig, producer) = Rig::begun();
    for _ in 0..2 {
        assert_eq!(rig.init(Some(producer)), Ok(epoch(producer, 1)));
        rig.load(1);
    }
    assert_eq!(rig.marked(), [(0, 1, false), (1, 1, false)]);
    let stranger = ProducerIdAndEpoch {
        id: ProducerId(99),
        epoch: 1,
    };
    assert_eq!(rig.init(Some(stranger)), Err(ProducerFenced));
    assert_eq!(rig.add(stranger, &[0]), Err(InvalidProducerIdMapping));
}

#[test]
fn an_id_that_is_out_of_epochs_is_replaced_when_a_producer_starts() {
    let (mut rig, producer) = Rig::at_epoch(i16::MAX - 2);
    let last = rig.init(None).unwrap();
    assert_eq!(last, epoch(producer, i16::MAX - 1));
    rig.add(last, &[0]).unwrap();
    let new = rig.init(Some(last)).unwrap();
    assert_eq!(rig.marked(), [(0, i16::MAX, false)]);
    assert!(new.id != last.id && new.epoch == 0);
    rig.load(1);
    assert_eq!(rig.init(Some(last)), Ok(new));
}

#[test]
fn the_last_commit_of_an_id_has_its_markers_and_gives_a_new_id() {
    let (mut rig, last) = Rig::at_epoch(i16::MAX - 1);
    rig.add(last, &[0]).unwrap();
    let new = rig.decide(last, true, V2);
    assert!(new.id != last.id && new.epoch == 0);
    rig.load(1);
    assert_eq!(rig.end(last, true, V2), Ok(new));
    assert_eq!(rig.markers[0].1.producer_id, last.id);
    assert_eq!(rig.marked(), [(0, i16::MAX, true)]);
    assert_eq!(rig.add(new, &[0]), Ok(new));
}

#[test]
fn a_timeout_that_takes_the_last_epoch_does_not_give_it_to_the_producer() {
    let (mut rig, last) = Rig::at_epoch(i16::MAX - 1);
    rig.add(last, &[0]).unwrap();
    rig.pass(TIMEOUT_MS.into());
    rig.settle();
    assert_eq!(rig.add(epoch(last, i16::MAX), &[0]), Err(ProducerFenced));
    let new = rig.end(last, false, V2).unwrap();
    assert!(new.id != last.id && new.epoch == 0);
    assert_eq!(rig.end(last, false, V2), Ok(new));
}

#[test]
fn the_next_transaction_waits_for_the_markers_but_not_for_long() {
    let (mut rig, producer) = Rig::begun();
    rig.decide(producer, true, V1);
    let mut early = rig.send(add_request(producer, &[2]));
    rig.pass(MAX_DEFER_MS - 1);
    let mut late = rig.send(add_request(producer, &[3]));
    assert!(early.is_empty());
    rig.pass(1);
    assert_eq!(early.try_recv(), Ok(Err(ConcurrentTransactions)));
    rig.mark(|_| Ok(()));
    // The end of one and the beginning of the next share a batch.
    rig.write(Ok(()));
    assert_eq!(late.try_recv(), Ok(Ok(producer)));
    assert_eq!(rig.stored().partitions, partitions(&[3]));
}

#[test]
fn a_batch_is_verified_only_inside_its_transaction_and_by_a_coordinator_that_can_write() {
    let (mut rig, producer) = Rig::begun();
    assert_eq!(rig.verify(producer, &[2]).try_recv(), Ok(Ok(vec![false])));
    let mut deposed = rig.verify(producer, &[0]);
    assert!(deposed.is_empty());
    rig.write(Err(NotLeaderOrFollower));
    assert_eq!(deposed.try_recv(), Ok(Err(NotCoordinator)));
    let mut both = [&[0][..], &[1, 2]].map(|it| rig.verify(producer, it));
    rig.write(Ok(()));
    assert_eq!(both[0].try_recv(), Ok(Ok(vec![true])));
    assert_eq!(both[1].try_recv(), Ok(Ok(vec![true, false])));
    rig.decide(producer, false, V1);
    let ending = rig.verify(producer, &[0]).try_recv();
    assert_eq!(ending, Ok(Err(ConcurrentTransactions)));
    rig.settle();
    assert_eq!(rig.verify(producer, &[0]).try_recv(), Ok(Ok(vec![false])));
}

#[test]
fn bad_requests_leave_nothing_behind() {
    let mut rig = Rig::new();
    let unused_id = rig.unused_id();
    for timeout_ms in [0, -1, SETTINGS.max_timeout_ms + 1] {
        let request = TransactionRequest::Init {
            timeout_ms,
            current: None,
            unused_id,
        };
        assert_eq!(rig.ask(request), Err(InvalidTransactionTimeout));
    }
    let nobody = ProducerIdAndEpoch {
        id: unused_id,
        epoch: 0,
    };
    assert_eq!(rig.add(nobody, &[0]), Err(InvalidProducerIdMapping));
    for id in [String::new(), "x".repeat(1 << 15)] {
        let (request, (reply, mut pending)) = (rig.init_request(None), oneshot::channel());
        rig.step(|it, now| it.handle(&id.into(), request, reply, now));
        assert_eq!(pending.try_recv(), Ok(Err(InvalidRequest)));
    }
    assert_eq!((rig.coordinator.list().count(), rig.log.len()), (0, 0));
}
