//! One share partition beside its leader's log: who uses it, who waits for it, and their requests.
//!
//! It lasts for one opening of the log under one leader epoch.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use crate::coordinator::share::{
    AckError, Acknowledgement, AcquireLimits, Acquired, Holder, LogBatch, ShareKey, SharePartition,
    StateCall,
};
use crate::metadata::SHARE_STATE_TOPIC;
use crate::partition::env::{Environment, FileOf, ReplicaEvent};
use crate::partition::leader_call::{LeaderCall, LeaderReply};
use crate::partition::state::Partition;
use crate::partition::tiering;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use crate::runtime::{Semaphore, Sender, Signal, oneshot};
use crate::safety_rule::SafetyRule;
use crate::storage::{FileRange, Log, ReadError};

/// In a long run of aborted records, a fetch then looks at its deadline and its other partitions.
const MAX_READS_PER_TURN: usize = 64;

/// What one ShareFetch may still take.
#[derive(Clone, Copy, Debug)]
pub struct ShareFetch {
    pub limits: AcquireLimits,
    pub max_bytes: usize,
    /// Only the first batch of a response may exceed `max_bytes`.
    pub is_first: bool,
}

impl ShareFetch {
    pub fn is_spent(&self) -> bool {
        self.limits.max_records <= 0 || self.max_bytes == 0
    }

    pub fn deduct<F>(&mut self, read: &ShareRead<F>) {
        let counts = read
            .acquired
            .iter()
            .map(|it| it.offsets.end - it.offsets.start);
        self.limits.max_records -= counts.sum::<i64>();
        self.max_bytes = self.max_bytes.saturating_sub(read.range.length);
        self.is_first = false;
    }
}

/// Whole batches, and which of their records are now locked.
pub struct ShareRead<F> {
    pub range: FileRange<F>,
    pub acquired: Vec<Acquired>,
}

pub struct ShareHost<E: Environment> {
    pub(super) key: ShareKey,
    pub(super) partition: Rc<Partition<E>>,
    pub(super) log: Rc<Log<E::Disk>>,
    pub(super) leader_epoch: LeaderEpoch,
    /// `None` until it is loaded.
    pub(super) machine: RefCell<Option<SharePartition>>,
    /// Why it has stopped.
    ended: Cell<Option<ErrorCode>>,
    /// Why it cannot be loaded.
    pub(super) refusal: Cell<Option<ErrorCode>>,
    /// By the steady clock, when another leader may have taken over.
    pub(super) lease_end_ms: Cell<i64>,
    pub(super) wants_lease: Cell<bool>,
    /// The last write left little or nothing of its lease.
    pub(super) is_slow: Cell<bool>,
    /// The share sessions that have fetched from it.
    pub(super) holders: RefCell<BTreeSet<Holder>>,
    /// Fetches are woken one at a time, longest waiting first, and each wakes the next if it leaves
    /// something.
    waiters: RefCell<VecDeque<E::FetchWaker>>,
    /// The acknowledgements that wait for the next write.
    pub(super) unstored: RefCell<Vec<Sender<Result<(), ErrorCode>>>>,
    /// Held from reading the log until the records are locked, so that no read is in vain.
    reading: Semaphore,
    /// Wakes the task.
    pub(super) changed: Signal,
}

impl<E: Environment> ShareHost<E> {
    pub(super) fn new(key: ShareKey, partition: Rc<Partition<E>>) -> Result<Self, ErrorCode> {
        Ok(Self {
            key,
            log: partition.leader_log()?,
            leader_epoch: partition.leader_epoch(),
            partition,
            machine: RefCell::new(None),
            ended: Cell::new(None),
            refusal: Cell::new(None),
            lease_end_ms: Cell::new(i64::MIN),
            wants_lease: Cell::new(false),
            is_slow: Cell::new(false),
            holders: RefCell::default(),
            waiters: RefCell::default(),
            unstored: RefCell::default(),
            reading: Semaphore::new(1),
            changed: Signal::default(),
        })
    }

    pub(super) fn is_current(&self) -> bool {
        self.ended.get().is_none()
            && self.partition.leader_epoch() == self.leader_epoch
            && (self.partition.leader_log()).is_ok_and(|log| Rc::ptr_eq(&log, &self.log))
    }

    /// Fails the acknowledgements that are not stored, and wakes every fetch.
    pub(super) fn end(&self, code: ErrorCode) {
        self.ended.set(Some(code));
        (self.unstored.take().into_iter()).for_each(|reply| reply.send(Err(code)));
        self.wake_all();
    }

    pub(super) fn wake_all(&self) {
        (self.waiters.take().into_iter()).for_each(|waker| self.partition.env().wake(waker));
    }

    /// Asks this share partition's coordinator.
    pub(super) async fn call(&self, call: StateCall) -> LeaderReply {
        let image = self.partition.context.image();
        let topic = image
            .topic(SHARE_STATE_TOPIC)
            .ok_or(ErrorCode::GroupIdNotFound)?;
        let (topic, index) = (topic.id, self.key.coordinator(topic.partitions.len()));
        let (env, call) = (
            self.partition.env(),
            LeaderCall::State(self.key.clone(), call),
        );
        env.call_leader(PartitionId { topic, index }, call).await
    }

    /// Where the group must stop reading.
    fn readable_end(&self, machine: &SharePartition) -> Offset {
        match machine.config.read_committed {
            true => self.partition.last_stable_offset(&self.log),
            false => self.partition.high_watermark(),
        }
    }

    fn has_lease(&self) -> bool {
        self.partition.env().steady_ms() < self.lease_end_ms.get()
    }

    /// The offsets from which a fetch could acquire now. Asks for a lease if only that is lacking.
    fn acquirable(&self, machine: &mut SharePartition) -> Option<Range<Offset>> {
        machine.follow_log_start(self.partition.log_start(&self.log));
        let end = self.readable_end(machine);
        let first = machine.next_acquirable(end)?;
        if !self.has_lease() && !self.is_slow.get() {
            self.ask_for_lease();
            return None;
        }
        Some(first..end)
    }

    fn ask_for_lease(&self) {
        self.wants_lease.set(true);
        self.changed.notify();
    }

    /// Where writes are too slow for a lease, a fetch waits for one that is sent after it has come.
    /// Its success shows that no successor had answered an acknowledgement by then.
    async fn confirm_without_lease(&self) -> bool {
        let has_records = || {
            let mut machine = self.machine.borrow_mut();
            machine
                .as_mut()
                .and_then(|it| self.acquirable(it))
                .is_some()
        };
        self.is_slow.get() && !self.has_lease() && has_records() && self.store().await
    }

    /// Every event reaches the machine through here. `None` if it is not loaded.
    pub(super) fn step<T>(&self, event: impl FnOnce(&mut SharePartition) -> T) -> Option<T> {
        let mut machine = self.machine.borrow_mut();
        let machine = machine.as_mut()?;
        let expiry_ms = machine.next_expiry_ms();
        let result = event(machine);
        let has_waiters = !self.waiters.borrow().is_empty();
        if has_waiters && self.acquirable(machine).is_some() {
            let next = self.waiters.borrow_mut().pop_front();
            next.into_iter()
                .for_each(|waker| self.partition.env().wake(waker));
        }
        if machine.has_changes() || machine.next_expiry_ms() < expiry_ms {
            self.changed.notify();
        }
        Some(result)
    }

    /// It stays loaded until each holder is released. A new holder causes a write, which is fenced if
    /// the group was reset or deleted while it had no members.
    pub(in crate::partition) fn admit(&self, holder: &Holder) {
        if !self.holders.borrow().contains(holder) {
            self.holders.borrow_mut().insert(holder.clone());
            self.ask_for_lease();
        }
    }

    /// Locks records for an admitted `holder`. If there are none, `waker` is woken when there may be, unless
    /// [`Self::stop_waiting`] comes first.
    pub async fn acquire(
        &self,
        holder: &Holder,
        fetch: ShareFetch,
        waker: E::FetchWaker,
    ) -> Result<Option<ShareRead<FileOf<E>>>, ErrorCode> {
        self.waiters.borrow_mut().retain(|it| *it != waker);
        let is_released = || !self.holders.borrow().contains(holder);
        // One such wait is enough for a response.
        let is_confirmed = fetch.is_first && self.confirm_without_lease().await;
        let may_deliver = || is_confirmed || self.has_lease();
        let _reading = self.reading.acquire(1).await;
        for _ in 0..MAX_READS_PER_TURN {
            if let Some(code) = self.refusal.get() {
                return Err(code);
            }
            if !self.is_current() || is_released() {
                return Err(ErrorCode::NotLeaderOrFollower);
            }
            let found = (self.machine.borrow_mut().as_mut())
                .and_then(|it| Some((self.acquirable(it)?, it.config.read_committed)));
            let Some((offsets, read_committed)) = found.clone().filter(|_| may_deliver()) else {
                found.inspect(|_| self.ask_for_lease());
                self.waiters.borrow_mut().push_back(waker);
                return Ok(None);
            };
            let (max_bytes, max_records) = (fetch.max_bytes, fetch.limits.max_records);
            let Ok(Some(log)) = tiering::try_log_at(&self.partition, &self.log, offsets.start)
            else {
                self.waiters.borrow_mut().push_back(waker);
                return Ok(None);
            };
            if offsets.start < log.log_start() {
                self.step(|it| it.skip(offsets.start..log.log_start().min(offsets.end)));
                continue;
            }
            let offsets = offsets.start..offsets.end.min(log.log_end());
            let read = log.read_headers(offsets.clone(), max_bytes, max_records, read_committed);
            let (file, listed) = match read.await {
                Ok(Some(found)) => found,
                // Compaction has removed all that was left.
                Ok(None) if log.may_have_gap(offsets.clone()) => {
                    self.step(|it| it.skip(offsets));
                    continue;
                }
                Err(ReadError::OutOfRange) if offsets.start < log.log_start() => continue,
                Ok(None) => {
                    self.waiters.borrow_mut().push_back(waker);
                    return Ok(None);
                }
                Err(error) => {
                    self.step(|_| ());
                    return Err(self.partition.read_failed(&log, &error));
                }
            };
            if listed
                .first()
                .is_none_or(|it| !fetch.is_first && it.header.size_bytes() > max_bytes)
            {
                self.step(|_| ());
                return Ok(None);
            }
            if !self.is_current() || !may_deliver() || is_released() {
                continue;
            }
            let batches = Vec::from_iter(listed.iter().map(|it| LogBatch {
                offsets: it.header.base_offset..it.header.last_offset() + 1,
                is_deliverable: !it.header.is_control()
                    && !it.is_aborted
                    && it.header.record_count > 0,
            }));
            let now_ms = self.partition.env().steady_ms();
            let acquired =
                self.step(|it| it.acquire(holder, offsets.start, &batches, fetch.limits, now_ms));
            let (acquired, used) = acquired.unwrap_or_default();
            if let Some((first, last)) = listed[used.clone()].first().zip(listed[used].last()) {
                let length = (last.position - first.position) as usize + last.header.size_bytes();
                let (position, min_length) = (first.position, length);
                for Acquired {
                    offsets,
                    deliveries,
                } in &acquired
                {
                    let (records, is_repeated) =
                        ((offsets.end - offsets.start) as u64, *deliveries > 1);
                    (self.partition.env()).record(ReplicaEvent::Delivered {
                        records,
                        is_repeated,
                    });
                }
                let range = FileRange {
                    file,
                    position,
                    length,
                    min_length,
                };
                return Ok(Some(ShareRead { range, acquired }));
            }
            self.partition.env().yield_if_needed().await;
        }
        self.partition.env().wake(waker);
        Ok(None)
    }

    /// The fetch has ended. If it was woken, another gets its turn.
    pub fn stop_waiting(&self, waker: E::FetchWaker) {
        self.waiters.borrow_mut().retain(|it| *it != waker);
        self.step(|_| ());
    }

    /// Applies all of them or none, now. The future waits until that is stored.
    pub fn acknowledge(
        &self,
        member: &str,
        all: &[Acknowledgement],
    ) -> impl Future<Output = Result<(), AckError>> + use<E> {
        let ((reply, stored), now_ms) = (oneshot(), self.partition.env().steady_ms());
        let applied = self.step(|it| it.acknowledge(member, all, now_ms));
        let applied = applied.unwrap_or(Err(AckError(
            ErrorCode::InvalidRecordState,
            Some("No record is acquired."),
        )));
        match applied {
            Ok(()) if SafetyRule::StoredAcknowledgements.holds() => {
                self.unstored.borrow_mut().push(reply)
            }
            _ => reply.send(Ok(())),
        }
        self.changed.notify();
        async move {
            applied?;
            Ok(stored
                .await
                .unwrap_or(Err(ErrorCode::NotLeaderOrFollower))?)
        }
    }

    /// False if the changes so far could not be stored.
    pub(super) async fn store(&self) -> bool {
        if !self.is_current() {
            return false;
        }
        let (reply, stored) = oneshot();
        self.unstored.borrow_mut().push(reply);
        self.changed.notify();
        stored.await == Some(Ok(()))
    }

    /// The holder's share session has ended, and its records become available.
    pub fn release(&self, holder: &Holder) {
        self.holders.borrow_mut().remove(holder);
        self.step(|it| it.release(holder));
        self.changed.notify();
    }
}
