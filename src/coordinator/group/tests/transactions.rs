//! Offsets committed in transactions.

use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use proptest::prelude::*;

use super::consumer_group::ConsumerClient;
use super::*;
use crate::protocol::ErrorCode::*;
use crate::protocol::batch::Marker;

fn producer(id: i64) -> ProducerIdAndEpoch {
    let id = crate::protocol::ProducerId(id);
    ProducerIdAndEpoch { id, epoch: 3 }
}

impl Rig {
    fn txn_commit(
        &mut self,
        by: i64,
        who: &ClassicClient,
        offset: i64,
    ) -> Pending<OffsetCommitResponse> {
        let guard = self.coordinator.txn_commit_guard(producer(by));
        self.send(|reply| {
            GroupRequest::TxnCommit(who.commit("t", 0, offset, "").into(), guard, reply)
        })
    }

    fn txn_commit_and_store(
        &mut self,
        by: i64,
        who: &ClassicClient,
        offset: i64,
    ) -> Result<(), ErrorCode> {
        let mut pending = self.txn_commit(by, who, offset);
        self.store();
        commit_outcome(answered(&mut pending))
    }

    fn mark(&mut self, by: i64, commit: bool) -> Pending<()> {
        let marker = Marker {
            producer_id: producer(by).id,
            producer_epoch: producer(by).epoch,
            coordinator_epoch: 0,
            commit,
            bumps_epoch: false,
        };
        let (reply, pending) = oneshot::channel();
        self.coordinator.write_marker(marker, reply);
        pending
    }

    fn end_transaction(&mut self, by: i64, commit: bool) {
        let mut marked = self.mark(by, commit);
        self.store();
        assert_eq!(answered(&mut marked), Ok(()));
    }

    /// Of the first partition of `t`.
    fn offset(&self, require_stable: bool) -> Result<i64, ErrorCode> {
        let wanted = OffsetFetchRequestTopics::default()
            .with_name(TopicName("t".into()))
            .with_partition_indexes(vec![0]);
        let fetch = OffsetQuery {
            topics: Some([wanted].into()),
            require_stable,
            ..ALL_OFFSETS
        };
        let topics = self.coordinator.fetch_offsets(&GROUP, &fetch, &self.env)?;
        let partition = &topics[0].partitions[0];
        ErrorCode::try_from_code(partition.error_code).map_or(Ok(partition.committed_offset), Err)
    }
}

#[test]
fn an_offset_is_hidden_and_unstable_until_its_marker_is_stored() {
    for (commit, expected) in [(true, 9), (false, 5)] {
        let mut rig = Rig::new();
        rig.commit_and_store(ClassicClient::unjoined().commit("t", 0, 5, ""))
            .unwrap();
        rig.txn_commit_and_store(1, &ClassicClient::unjoined(), 9)
            .unwrap();
        assert!(matches!(rig.log[1], WriteBatch::Transactional(by, _) if by == producer(1)));
        rig.reload();
        let mut refused = rig.mark(1, commit);
        rig.end_writes(Err(TransactionCoordinatorFenced));
        assert_eq!(answered(&mut refused), Err(TransactionCoordinatorFenced));
        let marked = rig.mark(1, commit);
        assert!(is_parked(&marked));
        assert_eq!(
            (rig.offset(false), rig.offset(true)),
            (Ok(5), Err(UnstableOffsetCommit))
        );
        rig.store();
        assert_eq!(
            (rig.offset(false), rig.offset(true)),
            (Ok(expected), Ok(expected))
        );
    }
}

#[test]
fn a_guard_is_invalidated_by_a_marker_of_its_producer_or_a_reload() {
    let cases: [(fn(&mut Rig), _); 3] = [
        (|rig| drop(rig.mark(1, true)), Err(ConcurrentTransactions)),
        (Rig::reload, Err(ConcurrentTransactions)),
        (|rig| drop(rig.mark(2, true)), Ok(())),
    ];
    for (alter, expected) in cases {
        let mut rig = Rig::new();
        let guard = rig.coordinator.txn_commit_guard(producer(1));
        rig.advance(CHECK_MS);
        alter(&mut rig);
        let _of_the_next_transaction = rig.coordinator.txn_commit_guard(producer(1));
        let request = ClassicClient::unjoined().commit("t", 0, 9, "").into();
        let mut pending = rig.send(|reply| GroupRequest::TxnCommit(request, guard, reply));
        rig.store();
        assert_eq!(commit_outcome(answered(&mut pending)), expected);
        assert_eq!(rig.offset(true).is_err(), expected.is_ok());
    }
}

#[test]
fn a_commit_that_the_partition_fences_leaves_nothing_pending() {
    let mut rig = Rig::new();
    let mut pending = rig.txn_commit(1, &ClassicClient::unjoined(), 9);
    rig.end_writes(Err(InvalidProducerEpoch));
    assert_eq!(
        commit_outcome(answered(&mut pending)),
        Err(InvalidProducerEpoch)
    );
    assert_eq!(rig.offset(true), Ok(-1));
}

#[test]
fn a_classic_group_fences_by_generation_member_and_instance() {
    let mut rig = Rig::new();
    let absent = ClassicClient {
        generation: 1,
        ..ClassicClient::unjoined()
    };
    assert_eq!(
        rig.txn_commit_and_store(1, &absent, 1),
        Err(GroupIdNotFound)
    );
    let [a] = rig.form([ClassicClient::instance("i")]);
    let old = ClassicClient {
        generation: 0,
        ..a.clone()
    };
    let twin = ClassicClient {
        id: "twin".into(),
        ..a.clone()
    };
    let stranger = ClassicClient {
        instance_id: None,
        ..twin.clone()
    };
    let senders = [&old, &twin, &stranger, &a, &ClassicClient::unjoined()];
    assert_eq!(
        senders.map(|who| rig.txn_commit_and_store(1, who, 1)),
        [
            Err(IllegalGeneration),
            Err(FencedInstanceId),
            Err(UnknownMemberId),
            Ok(()),
            Ok(())
        ]
    );
    // The producer keeps no session alive.
    rig.advance(SESSION_MS / 2);
    rig.txn_commit_and_store(1, &a, 2).unwrap();
    rig.advance(SESSION_MS / 2);
    assert_eq!(rig.state(), "Empty");
}

#[test]
fn a_consumer_group_fences_by_member_and_epoch() {
    let (mut rig, mut a) = (Rig::new(), ConsumerClient::new("a"));
    rig.consumer_heartbeat(&mut a).unwrap();
    let old = ClassicClient {
        generation: a.epoch - 1,
        ..a.who()
    };
    let stranger = ConsumerClient::new("b").who();
    assert_eq!(
        [&old, &stranger, &a.who(), &ClassicClient::unjoined()]
            .map(|who| rig.txn_commit_and_store(1, who, 1)),
        [Err(StaleMemberEpoch), Err(UnknownMemberId), Ok(()), Ok(())]
    );
}

#[test]
fn an_open_transaction_keeps_its_partition_and_its_group_from_expiring() {
    let mut rig = Rig::new();
    rig.commit_and_store(ClassicClient::unjoined().commit("t", 0, 5, ""))
        .unwrap();
    rig.txn_commit_and_store(1, &ClassicClient::unjoined(), 9)
        .unwrap();
    rig.advance(RETENTION_MS + CHECK_MS);
    rig.store();
    assert_eq!(rig.offset(false), Ok(5));
    rig.end_transaction(1, true);
    assert_eq!(rig.offset(true), Ok(9));
    rig.advance(CHECK_MS);
    rig.store();
    assert_eq!(rig.state(), "Dead");
}

#[test]
fn what_is_deleted_does_not_come_back_with_a_commit_marker() {
    let deletions: [fn(&mut Rig); 3] = [
        |rig| drop(rig.send(GroupRequest::DeleteGroup)),
        |rig| drop(rig.send(|reply| GroupRequest::DeleteOffsets(offset_delete(), reply))),
        |rig| rig.create("t", PARTITIONS),
    ];
    for delete in deletions {
        let mut rig = Rig::new();
        rig.txn_commit_and_store(1, &ClassicClient::unjoined(), 9)
            .unwrap();
        delete(&mut rig);
        rig.store();
        assert_eq!(rig.offset(true), Ok(-1));
        rig.end_transaction(1, true);
        assert_eq!(rig.offset(true), Ok(-1));
        rig.reload();
        assert_eq!(rig.offset(true), Ok(-1));
    }
}

pub(super) fn offset_delete() -> OffsetDeleteRequest {
    let topic = OffsetDeleteRequestTopic::default()
        .with_name(TopicName("t".into()))
        .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
    OffsetDeleteRequest::default().with_topics(vec![topic])
}

proptest! {
    /// The model is the list of all writes, of which the last that has taken effect counts.
    #[test]
    fn the_last_write_in_the_log_counts_whenever_its_transaction_ends(
        steps in prop::collection::vec((0..9, 1..4i64), 1..40),
    ) {
        let mut rig = Rig::new();
        let mut model: Vec<(i64, Option<i64>)> = Vec::new();
        for (offset, (step, by)) in (0..).zip(steps) {
            match step {
                0..3 => {
                    rig.txn_commit_and_store(by, &ClassicClient::unjoined(), offset).unwrap();
                    model.push((offset, Some(by)));
                }
                3 => {
                    rig.commit_and_store(ClassicClient::unjoined().commit("t", 0, offset, "")).unwrap();
                    model.push((offset, None));
                }
                4 | 5 => {
                    rig.end_transaction(by, true);
                    model.iter_mut().for_each(|(_, open)| *open = open.filter(|it| *it != by));
                }
                6 => {
                    rig.end_transaction(by, false);
                    model.retain(|(_, open)| *open != Some(by));
                }
                7 if by == 1 => {
                    rig.send(GroupRequest::DeleteGroup);
                    rig.store();
                    model.clear();
                }
                7 => rig.reload(),
                _ => {
                    rig.compact();
                    rig.reload();
                }
            }
            let last = model.iter().rfind(|(_, open)| open.is_none());
            prop_assert_eq!(rig.offset(false), Ok(last.map_or(-1, |(offset, _)| *offset)));
            prop_assert_eq!(rig.offset(true).is_err(), model.iter().any(|(_, open)| open.is_some()));
        }
    }
}

#[test]
fn an_offset_that_a_transaction_committed_goes_with_its_topic() {
    let mut rig = Rig::new();
    (rig.txn_commit_and_store(1, &ClassicClient::unjoined(), 5)).unwrap();
    rig.end_transaction(1, true);
    rig.create("t", PARTITIONS);
    rig.coordinator.forget_deleted_topic("u", rig.env.now());
    assert!(!rig.coordinator.has_batch());
    rig.coordinator.forget_deleted_topic("t", rig.env.now());
    assert!(rig.coordinator.has_batch());
}
