//! Share sessions: the partitions that a member of a share group fetches from this broker.
//!
//! A session belongs to its connection. When it ends, the records that it holds are released.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures_lite::FutureExt;

use super::auth;
use super::connection::ClientConnection;
use super::fetch_wakers::{FetchWaker, WokenSlots};
use super::shard::Shard;
use super::view::Route;
use crate::coordinator::share::{AckError, Acknowledgement, Holder, ShareKey};
use crate::partition::{self, RequestKind, ShareFetch, ShareRead};
use crate::protocol::{ErrorCode, PartitionId, TopicRef};
use crate::runtime::{self, SharedFile};
use crate::security::acl::Operation;

pub const OPENING_EPOCH: i32 = 0;
pub const CLOSING_EPOCH: i32 = -1;
/// Here and among the share partition's holders, with a part of the share partition itself.
const BYTES_PER_PARTITION: usize = 512;

pub type Fetched = Result<ShareRead<SharedFile>, ErrorCode>;

/// By group and member id.
#[derive(Default)]
pub struct ShareSessions(BTreeMap<(Arc<str>, Arc<str>), ShareSession>);

impl ShareSessions {
    /// Replaces any session of this member. The records that it holds stay its own.
    pub fn open(
        &mut self,
        connection: &ClientConnection,
        group: &str,
        member: &str,
    ) -> Result<&mut ShareSession, ErrorCode> {
        let session = match self.0.entry((group.into(), member.into())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let (group, member) = slot.key().clone();
                slot.insert(ShareSession::new(connection, group, member)?)
            }
        };
        session.partitions.clear();
        session.next_epoch = 1;
        Ok(session)
    }

    /// Checks the epoch of a request that opens no session.
    pub fn resume(
        &mut self,
        group: &str,
        member: &str,
        epoch: i32,
    ) -> Result<&mut ShareSession, ErrorCode> {
        let session = self
            .0
            .get_mut(&(group.into(), member.into()))
            .ok_or(ErrorCode::ShareSessionNotFound)?;
        if epoch != CLOSING_EPOCH && epoch != session.next_epoch {
            return Err(ErrorCode::InvalidShareSessionEpoch);
        }
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        Ok(session)
    }

    /// Changes the partitions of an open session. If the connection's sessions then exceed the memory
    /// budget, they all end.
    pub fn update(
        &mut self,
        connection: &ClientConnection,
        (group, member): (&str, &str),
        added: impl Iterator<Item = PartitionId>,
        forgotten: BTreeSet<PartitionId>,
    ) -> Result<&mut ShareSession, ErrorCode> {
        let key = (group.into(), member.into());
        if let Some(session) = self.0.get_mut(&key) {
            session.update(added, forgotten);
        }
        if !self.try_keep(connection) {
            self.0.clear();
        }
        (self.0.get_mut(&key)).ok_or(ErrorCode::ShareSessionLimitReached)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn close(&mut self, connection: &ClientConnection, group: &str, member: &str) {
        self.0.remove(&(group.into(), member.into()));
        if !self.try_keep(connection) {
            self.0.clear();
        }
    }

    fn try_keep(&self, connection: &ClientConnection) -> bool {
        let sizes = self.0.values().map(ShareSession::size_bytes);
        connection.memory.try_keep_share_sessions(sizes.sum())
    }
}

pub struct ShareSession {
    shard: Rc<Shard>,
    group: Arc<str>,
    holder: Holder,
    next_epoch: i32,
    /// In the order in which the next fetch tries them.
    partitions: VecDeque<PartitionId>,
    /// The share partitions that count it among their holders.
    used: BTreeSet<PartitionId>,
    /// Those that may have a waker of the current fetch, or have just woken it, with the waker's slot.
    waiting: BTreeMap<usize, Route>,
    woken: Rc<WokenSlots>,
    waker_key: usize,
}

impl ShareSession {
    fn new(
        connection: &ClientConnection,
        group: Arc<str>,
        member: Arc<str>,
    ) -> Result<Self, ErrorCode> {
        let (shard, woken) = (connection.shard.clone(), Rc::<WokenSlots>::default());
        let admit = |count| (count < shard.config().group_share_max_sessions).then_some(count + 1);
        let admitted = shard
            .node
            .share_sessions
            .try_update(Relaxed, Relaxed, admit);
        admitted.map_err(|_| ErrorCode::ShareSessionLimitReached)?;
        Ok(Self {
            group,
            holder: Holder {
                member,
                connection: connection.number,
            },
            next_epoch: 1,
            partitions: VecDeque::new(),
            used: BTreeSet::new(),
            waiting: BTreeMap::new(),
            waker_key: shard.fetch_wakers.add(woken.clone()),
            woken,
            shard,
        })
    }

    fn update(
        &mut self,
        added: impl Iterator<Item = PartitionId>,
        forgotten: BTreeSet<PartitionId>,
    ) {
        let mut added = BTreeSet::from_iter(added);
        self.partitions.retain(|id| {
            added.remove(id);
            !forgotten.contains(id)
        });
        self.partitions.extend(added.difference(&forgotten));
    }

    fn size_bytes(&self) -> usize {
        let count = self.partitions.len() + self.used.len();
        let names_bytes = self.group.len() + self.holder.member.len();
        size_of::<Self>() + names_bytes + count * BYTES_PER_PARTITION
    }

    fn key(&self, partition: PartitionId) -> ShareKey {
        let group = self.group.clone();
        ShareKey { group, partition }
    }

    fn route(&self, connection: &ClientConnection, id: PartitionId) -> Result<Route, ErrorCode> {
        let (view, authorizer) = (self.shard.view(), connection.authorizer());
        let topic = TopicRef::Id(id.topic);
        auth::authorized_topic(&view, authorizer.as_ref(), Operation::Read, &topic)?.route(id.index)
    }

    /// Sends the acknowledgements to their shards now, ahead of any later fetch. The future waits
    /// until they are stored.
    pub fn acknowledge(
        &self,
        connection: &ClientConnection,
        id: PartitionId,
        all: Vec<Acknowledgement>,
        may_renew: bool,
    ) -> impl Future<Output = Result<(), AckError>> + use<> {
        let route =
            Acknowledgement::check_all(&all, may_renew).and_then(|()| self.route(connection, id));
        let (key, member) = (self.key(id), self.holder.member.clone());
        let apply =
            move |shard: Rc<Shard>| partition::acknowledge(&shard.replicas, &key, &member, &all);
        let sent = route.map(|(owner, _)| self.shard.call(owner, apply));
        async move { sent?.await }
    }

    /// Acquires records, and waits for some until `deadline` if there are none. Gives the partitions
    /// that have records or an error.
    pub async fn fetch(
        &mut self,
        connection: &ClientConnection,
        mut left: ShareFetch,
        deadline: Instant,
    ) -> Vec<(PartitionId, Fetched)> {
        let (mut results, mut due) = (Vec::new(), Vec::from_iter(0..self.partitions.len()));
        self.woken.slots.take();
        loop {
            self.acquire(connection, &due, &mut left, &mut results)
                .await;
            if !results.is_empty() || Instant::now() >= deadline {
                break;
            }
            let woken = &self.woken;
            let is_woken = async {
                woken
                    .signal
                    .wait_until(|| !woken.slots.borrow().is_empty())
                    .await;
                true
            };
            let expired = async {
                runtime::sleep_until(deadline)
                    .or(connection.stream.hung_up())
                    .await;
                false
            };
            if !expired.or(is_woken).await {
                break;
            }
            due = self.woken.slots.take();
            due.retain(|slot| *slot < self.partitions.len());
            due.sort_unstable();
            due.dedup();
        }
        self.stop_waiting();
        // So that a busy partition cannot starve those behind it.
        let served = results.iter().rfind(|it| it.1.is_ok());
        let served = served.and_then(|(id, _)| self.partitions.iter().position(|it| it == id));
        self.partitions
            .rotate_left(served.map_or(0, |slot| slot + 1));
        results
    }

    /// Asks one shard after the other, since what one gives counts against the limits of the next.
    async fn acquire(
        &mut self,
        connection: &ClientConnection,
        slots: &[usize],
        left: &mut ShareFetch,
        results: &mut Vec<(PartitionId, Fetched)>,
    ) {
        let mut by_owner = Vec::<(_, Vec<_>)>::new();
        for &slot in slots {
            let id = self.partitions[slot];
            match self.route(connection, id) {
                Ok((owner, _)) => match by_owner.iter_mut().find(|it| it.0 == owner) {
                    Some((_, asked)) => asked.push((self.key(id), self.waker(slot))),
                    None => by_owner.push((owner, vec![(self.key(id), self.waker(slot))])),
                },
                Err(code) => results.push((id, Err(code))),
            }
        }
        for (owner, mut asked) in by_owner {
            if left.is_spent() {
                break;
            }
            let is_asked = |id| asked.iter().any(|(key, _)| key.partition == id);
            (self.shard.replicas.gate.pass(RequestKind::Other, is_asked)).await;
            // One that has moved to another shard meanwhile is asked again in the next round.
            let view = self.shard.view();
            let has_moved = |(key, _): &mut (ShareKey, _)| {
                view.owner_of(key.partition).is_some_and(|now| now != owner)
            };
            (asked.extract_if(.., has_moved)).for_each(|it| self.shard.fetch_wakers.wake(it.1));
            let slots =
                Vec::from_iter(asked.iter().map(|(key, waker)| (waker.slot, key.partition)));
            // Noted first, since this future may be dropped with its connection.
            self.used.extend(slots.iter().map(|it| it.1));
            let before = Vec::from_iter(
                slots
                    .iter()
                    .map(|&(slot, id)| self.waiting.insert(slot, (owner, id))),
            );
            let (holder, fetch) = (self.holder.clone(), *left);
            let acquire =
                move |shard: Rc<Shard>| partition::acquire(&shard.replicas, asked, holder, fetch);
            let mut reads = self.shard.call(owner, acquire).await.into_iter();
            for ((slot, id), before) in slots.into_iter().zip(before) {
                let read = reads.next().map(Result::transpose);
                if matches!(read, Some(Some(_))) || read.is_none() && before.is_none() {
                    self.waiting.remove(&slot);
                }
                if let Some(Some(read)) = read {
                    read.iter().for_each(|read| left.deduct(read));
                    results.push((id, read));
                }
            }
        }
    }

    fn waker(&self, slot: usize) -> FetchWaker {
        FetchWaker {
            shard: self.shard.id,
            context: self.waker_key,
            slot,
        }
    }

    fn stop_waiting(&mut self) {
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for (slot, (owner, id)) in std::mem::take(&mut self.waiting) {
            by_owner
                .entry(owner)
                .or_default()
                .push((self.key(id), self.waker(slot)));
        }
        for (owner, waits) in by_owner {
            let stop = move |shard: Rc<Shard>| {
                for (key, waker) in waits {
                    shard
                        .replicas
                        .shares
                        .get(&key)
                        .inspect(|it| it.stop_waiting(waker));
                }
            };
            self.shard.run_on(owner, stop);
        }
    }
}

impl Drop for ShareSession {
    fn drop(&mut self) {
        self.stop_waiting();
        let view = self.shard.view();
        for id in std::mem::take(&mut self.used) {
            let (key, holder) = (self.key(id), self.holder.clone());
            if let Some(owner) = view.owner_of(id) {
                self.shard.run_on(owner, move |shard| {
                    shard
                        .replicas
                        .shares
                        .get(&key)
                        .inspect(|it| it.release(&holder));
                });
            }
        }
        self.shard.fetch_wakers.remove(self.waker_key);
        self.shard.node.share_sessions.fetch_sub(1, Relaxed);
    }
}
