//! What producers are told, in both protocols.

use super::*;

#[test]
fn the_first_protocol_ends_a_transaction_under_the_same_epoch() {
    for commit in [true, false] {
        let (mut story, producer) = Story::begun();
        assert_eq!(story.end(producer, commit, V1), Ok(producer));
        assert_eq!(story.marked(), [(0, 0, commit), (1, 0, commit)]);
        assert_eq!(story.end(producer, commit, V1), Ok(producer));
        assert_eq!(story.end(producer, !commit, V1), Err(InvalidTxnState));
        assert_eq!(story.marked(), []);
    }
}

#[test]
fn the_second_protocol_raises_the_epoch_and_knows_a_retry() {
    for commit in [true, false] {
        let (mut story, producer) = Story::begun();
        let next = Ok(epoch(producer, 1));
        assert_eq!(story.end(producer, commit, V2), next);
        assert_eq!(story.marked(), [(0, 1, commit), (1, 1, commit)]);
        story.load(1);
        assert_eq!(story.end(producer, commit, V2), next);
        assert_eq!(story.end(producer, !commit, V2), Err(InvalidTxnState));
        assert_eq!(story.marked(), []);
    }
}

#[test]
fn late_requests_do_not_enter_the_next_transaction_in_the_second_protocol() {
    let (mut story, old) = Story::begun();
    let new = story.end(old, true, V2).unwrap();
    assert_eq!(story.add(old, &[2]), Err(ProducerFenced));
    story.add(new, &[3]).unwrap();
    assert_eq!(story.end(old, true, V2), Err(ProducerFenced));
    assert_eq!(story.init(Some(old)), Err(ProducerFenced));
    assert_eq!(story.stored().state, TransactionState::Ongoing);
    assert_eq!(story.stored().partitions, partitions(&[3]));
}

#[test]
fn with_nothing_begun_only_the_second_protocol_may_abort() {
    let mut story = Story::new();
    let producer = story.init(None).unwrap();
    assert_eq!(story.end(producer, false, V1), Err(InvalidTxnState));
    assert_eq!(story.end(producer, true, V2), Err(InvalidTxnState));
    assert_eq!(story.end(producer, false, V2), Ok(epoch(producer, 1)));
    assert_eq!(story.add(producer, &[0]), Err(ProducerFenced));
}

#[test]
fn a_new_instance_aborts_and_fences_the_old_one_without_a_retry() {
    let (mut story, old) = Story::begun();
    assert_eq!(story.init(None), Ok(epoch(old, 2)));
    assert_eq!(story.marked(), [(0, 1, false), (1, 1, false)]);
    assert_eq!(story.add(old, &[0]), Err(ProducerFenced));
    assert_eq!(story.end(old, true, V1), Err(ProducerFenced));
    assert_eq!(story.end(old, false, V2), Err(ProducerFenced));
    assert_eq!(story.init(Some(old)), Err(ProducerFenced));
}

#[test]
fn a_producer_raises_its_own_epoch_once_however_often_it_asks() {
    let (mut story, producer) = Story::begun();
    for _ in 0..2 {
        assert_eq!(story.init(Some(producer)), Ok(epoch(producer, 1)));
        story.load(1);
    }
    assert_eq!(story.marked(), [(0, 1, false), (1, 1, false)]);
    let stranger = ProducerIdAndEpoch {
        id: ProducerId(99),
        epoch: 1,
    };
    assert_eq!(story.init(Some(stranger)), Err(ProducerFenced));
    assert_eq!(story.add(stranger, &[0]), Err(InvalidProducerIdMapping));
}

#[test]
fn an_id_that_is_out_of_epochs_is_replaced_when_a_producer_starts() {
    let (mut story, producer) = Story::at_epoch(i16::MAX - 2);
    let last = story.init(None).unwrap();
    assert_eq!(last, epoch(producer, i16::MAX - 1));
    story.add(last, &[0]).unwrap();
    let new = story.init(Some(last)).unwrap();
    assert_eq!(story.marked(), [(0, i16::MAX, false)]);
    assert!(new.id != last.id && new.epoch == 0);
    story.load(1);
    assert_eq!(story.init(Some(last)), Ok(new));
}

#[test]
fn the_last_commit_of_an_id_has_its_markers_and_gives_a_new_id() {
    let (mut story, last) = Story::at_epoch(i16::MAX - 1);
    story.add(last, &[0]).unwrap();
    let new = story.decide(last, true, V2);
    assert!(new.id != last.id && new.epoch == 0);
    story.load(1);
    assert_eq!(story.end(last, true, V2), Ok(new));
    assert_eq!(story.markers[0].1.producer_id, last.id);
    assert_eq!(story.marked(), [(0, i16::MAX, true)]);
    assert_eq!(story.add(new, &[0]), Ok(new));
}

#[test]
fn a_time_out_that_takes_the_last_epoch_does_not_give_it_to_the_producer() {
    let (mut story, last) = Story::at_epoch(i16::MAX - 1);
    story.add(last, &[0]).unwrap();
    story.pass(TIMEOUT_MS.into());
    story.settle();
    assert_eq!(story.add(epoch(last, i16::MAX), &[0]), Err(ProducerFenced));
    let new = story.end(last, false, V2).unwrap();
    assert!(new.id != last.id && new.epoch == 0);
    assert_eq!(story.end(last, false, V2), Ok(new));
}

#[test]
fn the_next_transaction_waits_for_the_markers_but_not_for_long() {
    let (mut story, producer) = Story::begun();
    story.decide(producer, true, V1);
    let mut early = story.send(adding(producer, &[2]));
    story.pass(HOLD_MS - 1);
    let mut late = story.send(adding(producer, &[3]));
    assert!(early.is_empty());
    story.pass(1);
    assert_eq!(early.try_recv(), Ok(Err(ConcurrentTransactions)));
    story.mark(|_| Ok(()));
    // The end of one and the beginning of the next share a batch.
    story.write(Ok(()));
    assert_eq!(late.try_recv(), Ok(Ok(producer)));
    assert_eq!(story.stored().partitions, partitions(&[3]));
}

#[test]
fn a_batch_is_verified_only_inside_its_transaction_and_by_a_coordinator_that_can_write() {
    let (mut story, producer) = Story::begun();
    assert_eq!(story.verify(producer, &[2]).try_recv(), Ok(Ok(vec![false])));
    let mut deposed = story.verify(producer, &[0]);
    assert!(deposed.is_empty());
    story.write(Err(NotLeaderOrFollower));
    assert_eq!(deposed.try_recv(), Ok(Err(NotCoordinator)));
    let mut both = [&[0][..], &[1, 2]].map(|it| story.verify(producer, it));
    story.write(Ok(()));
    assert_eq!(both[0].try_recv(), Ok(Ok(vec![true])));
    assert_eq!(both[1].try_recv(), Ok(Ok(vec![true, false])));
    story.decide(producer, false, V1);
    let ending = story.verify(producer, &[0]).try_recv();
    assert_eq!(ending, Ok(Err(ConcurrentTransactions)));
    story.settle();
    assert_eq!(story.verify(producer, &[0]).try_recv(), Ok(Ok(vec![false])));
}

#[test]
fn bad_requests_leave_nothing_behind() {
    let mut story = Story::new();
    let unused_id = story.unused_id();
    for timeout_ms in [0, -1, SETTINGS.max_timeout_ms + 1] {
        let request = TransactionRequest::Init {
            timeout_ms,
            current: None,
            unused_id,
        };
        assert_eq!(story.ask(request), Err(InvalidTransactionTimeout));
    }
    let nobody = ProducerIdAndEpoch {
        id: unused_id,
        epoch: 0,
    };
    assert_eq!(story.add(nobody, &[0]), Err(InvalidProducerIdMapping));
    for id in [String::new(), "x".repeat(1 << 15)] {
        let (request, (reply, mut pending)) = (story.initing(None), oneshot::channel());
        story.step(|it, now| it.handle(&id.into(), request, reply, now));
        assert_eq!(pending.try_recv(), Ok(Err(InvalidRequest)));
    }
    assert_eq!((story.coordinator.list().count(), story.log.len()), (0, 0));
}
