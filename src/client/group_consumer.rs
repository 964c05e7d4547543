//! The blocking high-level consumer: a low-level one on its caller's thread, and a group member on
//! a thread of its own.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use super::background::{Background, BackgroundTask};
use super::engine::group::GroupMember;
use super::engine::{GroupOffsets, Poller, PollerWaker};
use super::{
    Consumer, Error, GroupConfig, OffsetJump, Position, Rebalance, Record, TopicPartition,
};

use crate::protocol::ErrorCode;

/// LeaveGroup only spares the group a session timeout, so it is not worth a long wait.
pub(super) const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

type RebalanceCallback =
    Box<dyn FnMut(&mut GroupConsumer, &Rebalance) -> Result<(), Error> + Send + Sync>;

struct MemberShared {
    member: GroupMember,
    reader: PollerWaker,
}

impl BackgroundTask for MemberShared {
    fn drive(&mut self, poller: &mut Poller, now: Instant) {
        self.member.drive(poller, now);
        if self.member.needs_reader() {
            self.reader.wake();
        }
    }

    fn due(&self) -> Instant {
        self.member.due()
    }
}

/// Reads its share of the topics that a consumer group subscribes to. The other members may be
/// any Kafka clients, with either [protocol](GroupConfig::protocol).
///
/// A thread of its own sends heartbeats, so the caller may take its time over a record, up to
/// [`max_poll_interval`](GroupConfig::max_poll_interval). Partitions change hands only inside
/// [`poll`](Self::poll).
///
/// Delivery is at least once. A record counts as dealt with when `poll` is called again, or
/// [`commit`](Self::commit) or [`close`](Self::close) is. Dropping the consumer leaves the group
/// and neither commits nor calls back, so a record whose handling failed is read again.
pub struct GroupConsumer {
    consumer: Consumer,
    background: Background<MemberShared>,
    commits_on_close: bool,
    /// A long poll still auto-commits and resets the `max_poll_interval` timer this often.
    check_in_interval: Duration,
    callback: Option<RebalanceCallback>,
    is_in_callback: bool,
    /// Whether a record has been polled since the positions last went into a transaction.
    has_polled: bool,
    /// Whether partitions were taken away after that, so that no transaction can cover those records.
    has_lost_positions: bool,
}

impl GroupConsumer {
    /// Connects. It fails if none of the bootstrap servers answers.
    pub fn connect(config: GroupConfig) -> Result<Self, Error> {
        let mut poller = Poller::new()?;
        let member = GroupMember::new(&mut poller, config.clone())?;
        let consumer = Consumer::connect(config.consumer)?;
        let state = MemberShared {
            member,
            reader: consumer.poller.waker(),
        };
        Ok(Self {
            consumer,
            background: Background::start("hayase-group", state, poller)?,
            commits_on_close: config.auto_commit.is_some(),
            check_in_interval: config
                .auto_commit
                .unwrap_or(Duration::MAX)
                .min(config.max_poll_interval / 2),
            callback: None,
            is_in_callback: false,
            has_polled: false,
            has_lost_positions: false,
        })
    }

    /// Replaces the topics to read. The next [`poll`](Self::poll) joins the group with them. A
    /// topic that does not exist is read once it does.
    pub fn subscribe(
        &mut self,
        topics: impl IntoIterator<Item: Into<String>>,
    ) -> Result<(), Error> {
        let topics = topics.into_iter().map(Into::into).collect();
        self.background.with(|state| state.member.subscribe(topics))
    }

    /// The next record, or `None` if `timeout` passes without one.
    ///
    /// An error that names a [partition](Error::partition) stops that partition until the next
    /// [`seek`](Self::seek) or rebalance, except that a damaged batch is fetched again. After any
    /// error, polling can go on.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<Record<'_>>, Error> {
        if self.is_in_callback {
            return Err(Error::config("a rebalance callback cannot poll"));
        }
        let (mut left, mut started) = (timeout, None);
        loop {
            let mut change = None;
            let has_record = self.consumer.await_record(left, |engine, now| {
                started.get_or_insert(now);
                change = (self.background).with(|state| state.member.reconcile(engine, now))?;
                Ok(change.is_none().then_some(self.check_in_interval))
            })?;
            match change {
                Some(change) => {
                    self.has_lost_positions |=
                        self.has_polled && !matches!(change, Rebalance::Assigned(_));
                    self.notify(&change)?;
                }
                None if has_record => {
                    self.has_polled = true;
                    return self.consumer.engine.take_record().map(Some);
                }
                None => return Ok(None),
            }
            left = timeout.saturating_sub(started.map_or(Duration::ZERO, |at| at.elapsed()));
        }
    }

    /// Sets what is called, inside [`poll`](Self::poll) and [`close`](Self::close), whenever this
    /// member's partitions change. It may commit and seek, but not poll. Its error is returned from
    /// that call, and the change takes place all the same.
    pub fn on_rebalance(
        &mut self,
        callback: impl FnMut(&mut Self, &Rebalance) -> Result<(), Error> + Send + Sync + 'static,
    ) {
        self.callback = Some(Box::new(callback));
    }

    fn notify(&mut self, change: &Rebalance) -> Result<(), Error> {
        let Some(mut callback) = self.callback.take() else {
            return Ok(());
        };
        self.is_in_callback = true;
        let result = callback(self, change);
        self.is_in_callback = false;
        self.callback.get_or_insert(callback);
        result
    }

    /// Goes back to the group's committed offsets, as is needed after an aborted transaction. The next
    /// poll revokes all partitions and joins again.
    pub fn rewind(&mut self) {
        (self.has_polled, self.has_lost_positions) = (false, false);
        self.background.with(|state| state.member.revoke());
    }

    pub(super) fn group_offsets(&mut self) -> Result<GroupOffsets, Error> {
        self.has_polled = false;
        if self.commits_on_close {
            return Err(Error::config(
                "a consumer whose offsets go into transactions needs auto_commit = None",
            ));
        }
        if self.has_lost_positions {
            let explanation =
                "partitions were revoked since their records were polled; abort, and rewind";
            return Err(Error::refusal(
                ErrorCode::RebalanceInProgress,
                Some(explanation),
            ));
        }
        (self.background).with(|state| state.member.group_offsets(&self.consumer.engine))
    }

    /// Commits every record that has been polled from the partitions now assigned, and waits for
    /// the coordinator's answer. It fails if the group has gone on without this member.
    pub fn commit(&mut self) -> Result<(), Error> {
        self.background.with(|state| {
            state
                .member
                .commit(&self.consumer.engine, true, Instant::now())
        });
        // The member ends every commit within the request timeout.
        let outcome = self
            .background
            .until(Duration::MAX, |state, _| state.member.take_commit_outcome());
        outcome.unwrap_or_else(|| Err(Error::timeout("committing", None)))
    }

    /// The partitions that this member reads, as of the last poll, in order.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.consumer.assignment()
    }

    /// The group's generation, which rises with each rebalance, or `None` during one. Under KIP-848
    /// it is the member's epoch.
    pub fn generation(&self) -> Option<i32> {
        self.background.with(|state| state.member.generation())
    }

    /// Moves within an assigned partition.
    pub fn seek(&mut self, topic: &str, partition: i32, to: Position) -> Result<(), Error> {
        self.consumer.seek(topic, partition, to)
    }

    /// The offset that a commit would store for an assigned partition. It waits for a pending
    /// lookup.
    pub fn position(&mut self, topic: &str, partition: i32) -> Result<i64, Error> {
        self.consumer.position(topic, partition)
    }

    /// The error that keeps the consumer from joining its group or from fetching, if the last
    /// attempt failed.
    pub fn obstacle(&self) -> Option<Error> {
        self.background
            .with(|state| state.member.last_error().cloned())
            .or_else(|| self.consumer.obstacle())
    }

    /// As [`Consumer::take_jump`]. A committed offset that is no longer in the log causes one too.
    pub fn take_jump(&mut self) -> Option<OffsetJump> {
        self.consumer.take_jump()
    }

    /// As [`Consumer::stop_at`]. Call it before the first poll.
    pub(crate) fn stop_at(&mut self, ends: BTreeMap<TopicPartition, i64>) {
        self.consumer.stop_at(ends);
    }

    /// Whether the member has its assignment, and every partition has reached its end.
    pub(crate) fn has_ended(&self) -> bool {
        self.generation().is_some() && self.consumer.has_ended()
    }

    /// Revokes its partitions, commits if commits are automatic, and leaves the group.
    pub fn close(mut self) -> Result<(), Error> {
        let last = self.background.with(|state| {
            let kept = state.member.kept(&self.consumer.engine);
            state.member.revocation_of(kept)
        });
        let notified = last.map_or(Ok(()), |change| self.notify(&change));
        notified.and(if self.commits_on_close {
            self.commit()
        } else {
            Ok(())
        })
    }
}

impl Drop for GroupConsumer {
    fn drop(&mut self) {
        self.background.with(|state| {
            state
                .member
                .close(&mut self.consumer.engine, false, Instant::now())
        });
        self.background.until(LEAVE_TIMEOUT, |state, _| {
            state.member.has_left().then_some(())
        });
    }
}

impl fmt::Debug for GroupConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupConsumer")
            .field("assignment", &self.assignment())
            .finish_non_exhaustive()
    }
}
