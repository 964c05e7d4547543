//! Share groups: membership, and the steps by which their state is initialized and deleted.

use super::*;
use crate::coordinator::group::record::consumer::ConsumerGroupRecord;
use crate::coordinator::group::record::share::ShareGroupRecord;
use crate::protocol::PartitionId;

use ErrorCode::*;

const HEARTBEAT_MS: i32 = 5000;
const SHARE_SESSION_MS: i64 = 45_000;

/// The client's side of a member.
struct Worker {
    request: ShareGroupHeartbeatRequest,
    partitions: Vec<i32>,
    interval_ms: i32,
}

impl Worker {
    fn new(id: &str) -> Self {
        let request = ShareGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(own(id))
            .with_subscribed_topic_names(Some(vec![TopicName("t".into())]));
        Self {
            request,
            partitions: Vec::new(),
            interval_ms: 0,
        }
    }

    fn send(&self, rig: &mut Rig) -> Pending<Result<ShareHeartbeatReply, GroupError>> {
        let heartbeat = ShareHeartbeat {
            request: self.request.clone(),
            client_id: "client".into(),
            client_host: "/127.0.0.1".into(),
        };
        rig.send(|reply| GroupRequest::Share(ShareRequest::Heartbeat(heartbeat, reply)))
    }

    fn beat(&mut self, rig: &mut Rig) -> Result<Option<StateChange>, ErrorCode> {
        let mut pending = self.send(rig);
        rig.store();
        let reply = answered(&mut pending)?.map_err(|error| error.0)?;
        self.request.member_epoch = reply.response.member_epoch;
        self.request.subscribed_topic_names = None;
        self.interval_ms = reply.response.heartbeat_interval_ms;
        if let Some(assignment) = reply.response.assignment {
            let topics = assignment.topic_partitions.into_iter();
            self.partitions = topics.flat_map(|it| it.partitions).collect();
        }
        Ok(reply.initialize)
    }

    /// Beats, initializes what the group asks for, and beats again.
    fn settle(&mut self, rig: &mut Rig) {
        if let Some(change) = self.beat(rig).unwrap() {
            rig.end_initialization(change).unwrap();
        }
        assert!(self.beat(rig).unwrap().is_none());
    }

    fn leave(mut self, rig: &mut Rig) {
        self.request.member_epoch = -1;
        self.beat(rig).unwrap();
    }
}

impl Rig {
    fn sharing() -> Self {
        Self::with(|settings| settings.share.assignment_interval_ms = 0)
    }

    fn worker(&mut self, id: &str) -> Worker {
        let mut worker = Worker::new(id);
        worker.settle(self);
        worker
    }

    fn ask<T>(&mut self, ask: impl FnOnce(ShareReply<T>) -> ShareRequest) -> Result<T, ErrorCode> {
        let mut pending = self.send(|reply| GroupRequest::Share(ask(reply)));
        self.store();
        answered(&mut pending)?.map_err(|error| error.0)
    }

    fn end_initialization(&mut self, change: StateChange) -> Result<(), ErrorCode> {
        self.ask(|reply| ShareRequest::EndInitialization(change.lock, change.partitions, reply))
    }

    fn begin_deletion(&mut self) -> Result<StateChange, ErrorCode> {
        self.ask(|reply| ShareRequest::BeginDeletion(None, reply))
    }

    fn end_deletion(&mut self, change: StateChange) {
        let done = change.partitions.iter().map(|id| id.topic).collect();
        (self.ask(|reply| ShareRequest::EndDeletion(change.lock, done, reply))).unwrap();
    }

    fn delete_share_group(&mut self) -> Result<(), ErrorCode> {
        let mut pending = self.send(GroupRequest::DeleteGroup);
        self.store();
        answered(&mut pending)
    }

    fn initialized(&self) -> usize {
        self.coordinator.share_partitions(&GROUP).len()
    }
}

fn indexes(change: &StateChange) -> Vec<i32> {
    change.partitions.iter().map(|id| id.index).collect()
}

#[test]
fn a_partition_is_assigned_once_it_has_state_and_without_a_whole_interval_of_waiting() {
    let (mut rig, mut a) = (Rig::new(), Worker::new("a"));
    let mut change = a.beat(&mut rig).unwrap().unwrap();
    assert_eq!(
        (indexes(&change), change.state_epoch),
        (vec![0, 1, 2, 3, 4, 5], 2)
    );
    assert!(a.beat(&mut rig).unwrap().is_none());
    assert_eq!((a.partitions.len(), a.interval_ms), (0, 100));

    change.partitions.truncate(4);
    rig.end_initialization(change).unwrap();
    assert!(a.beat(&mut rig).unwrap().is_none());
    assert_eq!(
        (&a.partitions[..], a.interval_ms),
        (&[0, 1, 2, 3][..], HEARTBEAT_MS)
    );

    // A second member is asked back for when the assignor may run again.
    let mut b = Worker::new("b");
    rig.advance(300);
    assert!(b.beat(&mut rig).unwrap().is_none());
    assert_eq!((b.partitions.len(), b.interval_ms), (0, 700));
    rig.advance(700);
    let retry = b.beat(&mut rig).unwrap().unwrap();
    assert_eq!((indexes(&retry), b.partitions.len()), (vec![4, 5], 2));
}

#[test]
fn no_response_precedes_its_write_and_a_failed_write_leaves_no_trace() {
    let mut rig = Rig::sharing();
    let mut joins = ["a", "b"].map(|id| Worker::new(id).send(&mut rig));
    assert!(joins.iter().all(is_parked));
    rig.end_writes(Err(NotEnoughReplicas));
    for join in &mut joins {
        assert_eq!(answered(join).err(), Some(CoordinatorNotAvailable));
    }
    assert_eq!(rig.state(), "Dead");

    let mut a = rig.worker("a");
    let _join = Worker::new("b").send(&mut rig);
    rig.end_writes(Err(NotEnoughReplicas));
    a.settle(&mut rig);
    assert_eq!(
        (a.partitions.len(), a.request.member_epoch),
        (PARTITIONS, 3)
    );

    let mut huge = Worker::new("huge");
    let names = (0..MAX_BATCH_BYTES).map(|it| TopicName(it.to_string().into()));
    huge.request.subscribed_topic_names = Some(names.collect());
    assert_eq!(huge.beat(&mut rig).err(), Some(UnknownServerError));
    let group = rig.coordinator.describe_share_group(&GROUP, &rig.env);
    assert_eq!(group.unwrap().members.len(), 1);
}

#[test]
fn members_outlive_a_reload_but_not_their_session_and_the_group_never_expires() {
    let mut rig = Rig::sharing();
    let (mut a, mut b) = (rig.worker("a"), rig.worker("b"));
    a.settle(&mut rig);
    let before = rig.coordinator.describe_share_group(&GROUP, &rig.env);
    rig.advance(SHARE_SESSION_MS - 1);
    rig.compact();
    rig.reload();
    assert_eq!(
        rig.coordinator.describe_share_group(&GROUP, &rig.env),
        before
    );
    rig.advance(SHARE_SESSION_MS - 1);
    a.settle(&mut rig);
    assert_eq!(a.partitions.len(), PARTITIONS / 2);
    rig.advance(1);
    assert_eq!(b.beat(&mut rig).err(), Some(UnknownMemberId));
    a.settle(&mut rig);
    assert_eq!(a.partitions.len(), PARTITIONS);
    rig.advance(3 * RETENTION_MS);
    rig.store();
    assert_eq!(
        (rig.state().as_str(), rig.initialized()),
        ("Empty", PARTITIONS)
    );
}

#[test]
fn only_the_last_two_epochs_and_a_bounded_number_of_members_are_admitted() {
    let mut rig = Rig::with(|it| (it.share.max_members, it.share.assignment_interval_ms) = (2, 0));
    let (mut a, _b) = (rig.worker("a"), rig.worker("b"));
    assert_eq!(
        Worker::new("c").beat(&mut rig).err(),
        Some(GroupMaxSizeReached)
    );
    a.settle(&mut rig);
    for (epoch, error) in [
        (2, Some(FencedMemberEpoch)),
        (5, Some(FencedMemberEpoch)),
        (3, None),
        (0, None),
    ] {
        (a.request.member_epoch, a.partitions) = (epoch, Vec::new());
        a.request.subscribed_topic_names = (epoch == 0).then(|| vec![TopicName("t".into())]);
        assert_eq!(a.beat(&mut rig).err(), error);
        assert_eq!(a.partitions.len(), if error.is_some() { 0 } else { 3 });
    }
}

#[test]
fn the_assignment_and_the_state_follow_the_topics() {
    let mut rig = Rig::sharing();
    let mut a = rig.worker("a");
    rig.grow("t", 2);
    let change = a.beat(&mut rig).unwrap().unwrap();
    assert_eq!(
        (indexes(&change), a.partitions.len()),
        (vec![6, 7], PARTITIONS)
    );
    rig.end_initialization(change).unwrap();

    rig.create("t", 1);
    rig.coordinator.forget_deleted_topic("t", rig.env.now());
    rig.store();
    assert_eq!(rig.initialized(), 0);
    a.settle(&mut rig);
    assert_eq!((&a.partitions[..], rig.initialized()), (&[0][..], 1));

    a.request.subscribed_topic_names = Some(Vec::new());
    a.settle(&mut rig);
    assert_eq!((a.partitions.len(), a.interval_ms), (0, HEARTBEAT_MS));
}

#[test]
fn a_group_is_deleted_only_after_all_state_that_it_may_have() {
    let (mut rig, mut a) = (Rig::sharing(), Worker::new("a"));
    let before_reload = a.beat(&mut rig).unwrap().unwrap();
    assert_eq!(rig.begin_deletion().err(), Some(NonEmptyGroup));
    a.leave(&mut rig);
    assert_eq!(rig.begin_deletion().err(), Some(CoordinatorLoadInProgress));
    rig.reload();
    assert_eq!(rig.end_initialization(before_reload), Err(NotCoordinator));
    assert_eq!(rig.delete_share_group(), Err(CoordinatorLoadInProgress));

    // The handler of the first attempt never reports.
    assert_eq!(rig.begin_deletion().unwrap().partitions.len(), PARTITIONS);
    rig.reload();
    let change = rig.begin_deletion().unwrap();
    assert_eq!(change.partitions.len(), PARTITIONS);
    rig.end_deletion(change);
    assert_eq!(rig.delete_share_group(), Ok(()));
    let last = decoded(records(rig.log.last().unwrap()).last().unwrap()).1;
    let end = ShareGroupRecord::Membership(ConsumerGroupRecord::Epoch(None));
    assert_eq!(last, GroupRecord::Share(end));
    rig.reload();
    assert_eq!(rig.state(), "Dead");
    rig.compact();
    assert_eq!(rig.log, []);
}

#[test]
fn a_member_that_joins_during_a_deletion_gets_new_state_only_after_it() {
    let mut rig = Rig::sharing();
    rig.worker("a").leave(&mut rig);
    let deletion = rig.begin_deletion().unwrap();
    let mut b = rig.worker("b");
    assert!(b.partitions.is_empty());
    rig.end_deletion(deletion);
    assert_eq!(rig.delete_share_group(), Err(NonEmptyGroup));
    b.settle(&mut rig);
    assert_eq!(b.partitions.len(), PARTITIONS);
}

#[test]
fn each_reset_has_a_higher_epoch_and_one_of_nothing_makes_no_group() {
    let mut rig = Rig::sharing();
    let topic = rig.env.find("t").unwrap().0;
    let reset = |rig: &mut Rig, count| {
        let partitions = (0..count)
            .map(|index| PartitionId { topic, index })
            .collect();
        rig.ask(|reply| ShareRequest::BeginReset(partitions, reply))
    };
    assert!(reset(&mut rig, 0).is_ok());
    assert_eq!((rig.state().as_str(), rig.log.len()), ("Dead", 0));
    for epoch in [2, 3] {
        let change = reset(&mut rig, 4).unwrap();
        assert_eq!(change.state_epoch, epoch);
        rig.end_initialization(change).unwrap();
        rig.reload();
    }
    let change = Worker::new("a").beat(&mut rig).unwrap().unwrap();
    assert_eq!(indexes(&change), [4, 5]);
    assert_eq!(reset(&mut rig, 4).err(), Some(NonEmptyGroup));
}

#[test]
fn a_group_id_belongs_to_one_kind_of_group() {
    let (mut rig, stranger) = (Rig::sharing(), ClassicClient::unjoined());
    let _commit = rig.commit(stranger.commit("t", 0, 1, ""));
    for _before_and_after_it_is_stored in 0..2 {
        assert_eq!(Worker::new("a").beat(&mut rig).err(), Some(GroupIdNotFound));
    }
    assert_eq!(rig.delete_share_group(), Ok(()));

    rig.worker("a").leave(&mut rig);
    let commit = rig.commit_and_store(stranger.commit("t", 0, 1, ""));
    assert_eq!(commit, Err(GroupIdNotFound));
    assert_eq!(
        answered(&mut rig.join(&stranger)).err(),
        Some(InconsistentGroupProtocol)
    );
    assert_eq!(rig.heartbeat(&stranger), Err(UnknownMemberId));
    assert_eq!(
        rig.coordinator.describe(&GROUP),
        Err("is not a classic group")
    );
}
