use std::ops::Range;

use super::record::Snapshot;
use super::state::DeliveryState::*;
use super::state::StateBatch;
use super::*;
use crate::config::{BrokerConfig, Overrides, ShareConfig};
use crate::coordinator::StateMachine;
use crate::coordinator::fuzz::{TOPIC, moments};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId};

fn offsets(range: Range<i64>) -> Range<Offset> {
    Offset(range.start)..Offset(range.end)
}

fn partition(own: &[(&str, &str)]) -> SharePartition {
    let own = Overrides::from_iter(own.iter().map(|(k, v)| (k.to_string(), v.to_string())));
    let config = ShareConfig::new(&own, &BrokerConfig::default());
    SharePartition::new(ShareState::starting_at(0, Offset(0)), Offset(0), config)
}

fn holder(member: &str) -> Holder {
    Holder {
        member: member.into(),
        connection: 1,
    }
}

/// From a log of batches of ten records.
fn take(
    share: &mut SharePartition,
    member: &str,
    max_records: i64,
    is_exact: bool,
) -> Vec<(Range<i64>, i16)> {
    let Some(from) = share.next_acquirable(Offset(1000)) else {
        return Vec::new();
    };
    let batch = |n: i64| LogBatch {
        offsets: offsets(10 * n..10 * n + 10),
        is_deliverable: true,
    };
    let batches = Vec::from_iter((from.0 / 10..100).map(batch));
    let limits = AcquireLimits {
        max_records,
        batch_size: 500,
        is_exact,
    };
    let (acquired, _) = share.acquire(&holder(member), from, &batches, limits, 0);
    Vec::from_iter(
        acquired
            .iter()
            .map(|it| (it.offsets.start.0..it.offsets.end.0, it.deliveries)),
    )
}

fn ack(
    share: &mut SharePartition,
    member: &str,
    range: Range<i64>,
    types: &[i8],
) -> Result<(), ErrorCode> {
    let (first, last, types) = (Offset(range.start), Offset(range.end - 1), types.to_vec());
    let all = [Acknowledgement { first, last, types }];
    Acknowledgement::check_all(&all, true)?;
    share
        .acknowledge(member, &all, 10_000)
        .map_err(|error| error.0)
}

#[test]
fn only_the_exact_mode_splits_a_batch_and_one_slow_record_bounds_the_rest() {
    let share = &mut partition(&[("share.partition.max.record.locks", "100")]);
    assert_eq!(take(share, "a", 3, true), [(0..3, 1)]);
    assert_eq!(take(share, "b", 12, false), [(3..20, 1)]);
    assert_eq!(take(share, "b", 500, true), [(20..100, 1)]);
    assert_eq!(ack(share, "b", 3..100, &[1]), Ok(()));
    assert_eq!(take(share, "b", 500, false), []);
    assert_eq!(ack(share, "a", 0..3, &[1, 2, 3]), Ok(()));
    assert_eq!(share.take_changes().start, Offset(1));
    assert_eq!(take(share, "b", 500, false), [(1..2, 2)]);
}

#[test]
fn a_huge_batch_is_split_and_types_below_the_start_are_passed_over() {
    let share = &mut partition(&[("share.partition.max.record.locks", "100")]);
    let batch = LogBatch {
        offsets: offsets(0..1_000_000),
        is_deliverable: true,
    };
    let limits = AcquireLimits {
        max_records: 1,
        batch_size: 500,
        is_exact: false,
    };
    let (acquired, _) = share.acquire(&holder("a"), Offset(0), &[batch], limits, 0);
    assert_eq!(acquired[0].offsets, offsets(0..10_100));
    assert_eq!(ack(share, "a", 0..2, &[1]), Ok(()));
    assert_eq!(ack(share, "a", 0..4, &[2, 2, 1, 2]), Ok(()));
    assert_eq!(share.next_acquirable(Offset(1000)), Some(Offset(3)));
}

#[test]
fn a_new_coordinator_waits_out_the_lease_of_a_leader_that_its_predecessor_had_fenced() {
    let (partition, now) = (
        PartitionId {
            topic: TOPIC.0,
            index: 0,
        },
        moments()[0],
    );
    let key = ShareKey {
        group: "g".into(),
        partition,
    };
    let leader_epoch = LeaderEpoch(5);
    let state = ShareState {
        leader_epoch,
        ..ShareState::starting_at(1, Offset(0))
    };
    let record = record::encode(
        &key,
        &Snapshot {
            epoch: 0,
            created_ms: 0,
            state,
        },
        None,
        0,
    );
    let mut coordinator = ShareCoordinator::new(&BrokerConfig::default(), LeaderEpoch(0), 0);
    coordinator
        .replay(&record.key, record.value.as_deref())
        .unwrap();
    coordinator.start(now);
    let (reply, _loaded) = tokio::sync::oneshot::channel();
    coordinator.handle(key, StateCall::Load { leader_epoch }, reply, now);
    coordinator.take_batch().unwrap();
    coordinator.batch_ended(Ok(()), now);
    assert_eq!(coordinator.deadline_ms() - now.monotonic_ms, 1100);
}

#[test]
fn a_bad_acknowledgement_changes_nothing() {
    let share = &mut partition(&[("share.renew.acknowledge.enable", "false")]);
    take(share, "a", 10, false);
    take(share, "b", 10, false);
    for (range, types, code) in [
        (5..15, &[1][..], ErrorCode::InvalidRecordState),
        (0..10, &[4], ErrorCode::InvalidRecordState),
        (0..21, &[1], ErrorCode::InvalidRequest),
        (0..3, &[1, 1], ErrorCode::InvalidRequest),
        (0..3, &[5], ErrorCode::InvalidRequest),
        (0..3, &[], ErrorCode::InvalidRequest),
    ] {
        assert_eq!(ack(share, "a", range, types), Err(code));
        assert!(!share.has_changes());
    }
}

#[test]
fn a_lock_ends_with_its_time_or_its_connection_unless_it_is_renewed() {
    let share = &mut partition(&[]);
    take(share, "a", 10, false);
    assert_eq!(ack(share, "a", 0..4, &[4]), Ok(()));
    share.expire(30_000);
    share.release(&Holder {
        connection: 2,
        ..holder("a")
    });
    assert_eq!(take(share, "b", 6, true), [(4..10, 2)]);
    share.release(&holder("a"));
    assert_eq!(take(share, "b", 4, true), [(0..4, 2)]);
}

#[test]
fn a_record_that_keeps_failing_comes_alone_and_then_becomes_a_dead_letter() {
    let share = &mut partition(&[("errors.deadletterqueue.topic.name", "dlq.t")]);
    for (deliveries, end) in (1..).zip([10, 10, 10, 5, 1]) {
        assert_eq!(take(share, "a", 10, false), [(0..end, deliveries)]);
        assert_eq!(ack(share, "a", 0..end, &[2]), Ok(()));
    }
    let letter = DeadLetter {
        offsets: offsets(0..1),
        deliveries: 5,
        was_rejected: false,
    };
    assert_eq!(share.next_dead_letter(), Some(letter));
    assert_eq!(share.take_changes().start, Offset(0));
    share.archive(offsets(0..1));
    assert_eq!(
        (share.next_dead_letter(), share.take_changes().start),
        (None, Offset(1))
    );
}

#[test]
fn merged_changes_give_each_offset_its_highest_rank_in_any_order() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut random = |_| {
            let (first, state) = (
                rng.i64(0..30),
                rng.choice([Available, Acknowledged, Archived]).unwrap(),
            );
            let (first, last) = (Offset(first), Offset(first + rng.i64(0..8)));
            StateBatch {
                first,
                last,
                state,
                deliveries: rng.i16(0..3),
            }
        };
        let all = Vec::from_iter((0..8).map(&mut random));
        let mut merged = ShareState::starting_at(0, Offset(0));
        all.chunks(3)
            .for_each(|changes| merged.merge(Offset(4), changes));
        for offset in (0..40).map(Offset) {
            let ranks = |batches: &[StateBatch]| {
                let covering = batches
                    .iter()
                    .filter(|it| (it.first..=it.last).contains(&offset));
                Vec::from_iter(covering.map(|it| (it.deliveries, it.state)))
            };
            let best = ranks(&all).into_iter().max().filter(|_| offset.0 >= 4);
            assert_eq!(ranks(&merged.batches), Vec::from_iter(best));
        }
    }
}
