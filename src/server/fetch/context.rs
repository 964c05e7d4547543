//! The partitions that one client fetches, and which of them must be read again.

use std::rc::Rc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_lite::FutureExt;
use slab::Slab;

use super::locality::ConsumerPlace;
use crate::metadata::ImageVersion;
use crate::partition::{
    FetchLimits, FetchingFollower, LastFetchTime, LogBounds, PartitionFetch, PartitionRead,
    RequestKind, WatchedFetch,
};
use crate::protocol::{ErrorCode, NodeId, PartitionId, TopicRef};
use crate::runtime;
use crate::security::acl::{Authorizer, Operation};
use crate::server::auth;
use crate::server::connection::ClientConnection;
use crate::server::fetch_wakers::{FetchWaker, WokenSlots};
use crate::server::shard::Shard;
use crate::server::view::ShardId;

/// How long a new high watermark waits for records to accompany it to a follower. Sending it at
/// once would cost every acknowledged write a second round trip, which delays the next write.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(10);

type SegmentRead = PartitionRead<runtime::SharedFile>;

/// One partition of a response.
pub struct PartitionFetchResult {
    pub topic: TopicRef,
    pub index: i32,
    pub result: Result<SegmentRead, ErrorCode>,
}

struct CachedPartition {
    topic: TopicRef,
    index: i32,
    requested: PartitionFetch,
    /// The position in responses. Earlier partitions get the response's byte limit first.
    order: u64,
    /// Whether the slot is in `FetchContext::due`.
    due: bool,
    /// The partition that may hold this entry's waker.
    watched_on: Option<(ShardId, PartitionId)>,
    /// What the current request has read.
    result: Option<Result<SegmentRead, ErrorCode>>,
    /// The offsets last sent to the client.
    reported: Option<LogBounds>,
}

/// A context on its way to another shard, with its partitions in the order of responses.
pub(super) struct SavedContext {
    follower: Option<FetchingFollower>,
    entries: Vec<(TopicRef, i32, PartitionFetch, Option<LogBounds>)>,
}

/// The state of a fetch session, or of a connection's fetches without a session.
pub struct FetchContext {
    shard: Rc<Shard>,
    woken: Rc<WokenSlots>,
    waker_key: usize,
    entries: Slab<CachedPartition>,
    slots: HashMap<(TopicRef, i32), usize>,
    /// The slots to read. Every other entry has a waker registered, and is unchanged since it was
    /// last reported.
    due: Vec<usize>,
    next_order: u64,
    /// The total length of the entries' topic names.
    name_bytes: usize,
    follower: Option<FetchingFollower>,
    /// Set for a consumer that is subject to ACLs.
    authorizer: Option<Authorizer>,
    /// The image whose ACLs allow every entry that is not due.
    authorized: ImageVersion,
}

impl FetchContext {
    pub(super) fn new(shard: &Rc<Shard>) -> Self {
        let woken = Rc::new(WokenSlots::default());
        Self {
            shard: shard.clone(),
            waker_key: shard.fetch_wakers.add(woken.clone()),
            woken,
            entries: Slab::new(),
            slots: HashMap::default(),
            due: Vec::new(),
            next_order: 0,
            name_bytes: 0,
            follower: None,
            authorizer: None,
            authorized: ImageVersion::default(),
        }
    }

    pub(super) fn save(&self) -> SavedContext {
        let mut entries = Vec::from_iter(self.entries.iter().map(|(_, entry)| entry));
        entries.sort_unstable_by_key(|entry| entry.order);
        let save = |it: &CachedPartition| (it.topic.clone(), it.index, it.requested, it.reported);
        SavedContext {
            follower: self.follower.clone(),
            entries: entries.into_iter().map(save).collect(),
        }
    }

    /// The next fetch reads every partition, and reports those that have changed.
    pub(super) fn restore(shard: &Rc<Shard>, saved: SavedContext) -> Self {
        let mut context = Self::new(shard);
        context.follower = saved.follower;
        for (topic, index, requested, reported) in saved.entries {
            let slot = context.update(topic, index, requested);
            context.entries[slot].reported = reported;
        }
        context
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// An estimate of its memory, including its wakers on other shards.
    pub fn size_bytes(&self) -> usize {
        let each =
            size_of::<CachedPartition>() + 2 * size_of::<((TopicRef, i32), usize, FetchWaker)>();
        size_of::<Self>() + self.entries.capacity() * each + self.name_bytes
    }

    /// Sets the follower's node id and broker epoch, or `None` for a consumer.
    pub(super) fn set_follower(&mut self, follower: Option<(NodeId, i64)>) {
        if follower != (self.follower.as_ref()).map(|it| (it.node, it.broker_epoch)) {
            self.follower = follower.map(|(node, broker_epoch)| FetchingFollower {
                node,
                broker_epoch,
                last_fetch: LastFetchTime::default(),
            });
            self.mark_all_due();
        }
        if let Some(follower) = &self.follower {
            follower.last_fetch.set(runtime::steady_ms());
        }
    }

    /// Replaces the list of partitions with `requested`, in that order.
    pub(super) fn replace(
        &mut self,
        requested: impl Iterator<Item = (TopicRef, i32, PartitionFetch)>,
    ) {
        let first = self.next_order;
        for (topic, index, requested) in requested {
            let slot = self.update(topic, index, requested);
            self.move_to_end(slot);
        }
        let unlisted = self.entries.iter().filter(|(_, entry)| entry.order < first);
        let unlisted: Vec<_> = unlisted.map(|(_, e)| (e.topic.clone(), e.index)).collect();
        self.forget(unlisted.into_iter());
    }

    /// Adds a partition or updates its fetch parameters, and returns its slot.
    pub(super) fn update(
        &mut self,
        topic: TopicRef,
        index: i32,
        requested: PartitionFetch,
    ) -> usize {
        let key = (topic, index);
        if let Some(&slot) = self.slots.get(&key) {
            let entry = &mut self.entries[slot];
            let old = std::mem::replace(&mut entry.requested, requested);
            if self.follower.is_some() && old.current_leader_epoch != requested.current_leader_epoch
            {
                // The follower has ignored the offsets sent under the old leader epoch.
                entry.reported = None;
            }
            if old != requested {
                self.mark_due(slot);
            }
            return slot;
        }
        let topic = key.0;
        self.name_bytes += name_bytes(&topic);
        let slot = self.entries.insert(CachedPartition {
            topic: topic.clone(),
            index,
            requested,
            order: 0,
            due: false,
            watched_on: None,
            result: None,
            reported: None,
        });
        self.slots.insert((topic, index), slot);
        self.move_to_end(slot);
        self.mark_due(slot);
        slot
    }

    pub(super) fn forget(&mut self, partitions: impl Iterator<Item = (TopicRef, i32)>) {
        for key in partitions {
            if let Some(slot) = self.slots.remove(&key) {
                self.name_bytes -= name_bytes(&key.0);
                let watched_on = self.entries.remove(slot).watched_on;
                self.unwatch(slot, watched_on);
            }
        }
        self.due.retain(|&slot| self.entries.contains(slot));
    }

    fn waker(&self, slot: usize) -> FetchWaker {
        FetchWaker {
            shard: self.shard.id,
            context: self.waker_key,
            slot,
        }
    }

    /// Removes the slot's waker. Messages between shards are ordered, so this arrives before any
    /// later read that reuses the slot.
    fn unwatch(&self, slot: usize, watched_on: Option<(ShardId, PartitionId)>) {
        let Some((owner, id)) = watched_on else {
            return;
        };
        let waker = self.waker(slot);
        let unwatch = move |shard: Rc<Shard>| shard.replicas.unwatch(id, waker);
        self.shard.run_on(owner, unwatch);
    }

    fn move_to_end(&mut self, slot: usize) {
        self.entries[slot].order = self.next_order;
        self.next_order += 1;
    }

    fn mark_due(&mut self, slot: usize) {
        if let Some(entry) = self.entries.get_mut(slot).filter(|entry| !entry.due) {
            entry.due = true;
            self.due.push(slot);
        }
    }

    fn mark_all_due(&mut self) {
        for (slot, entry) in self.entries.iter_mut().filter(|(_, entry)| !entry.due) {
            entry.due = true;
            self.due.push(slot);
        }
    }

    /// Waits for `min_bytes` or the timeout. A full response lists every partition, and an
    /// incremental one only those that have changed.
    pub async fn fetch(
        &mut self,
        limits: FetchLimits,
        is_full: bool,
        connection: &ClientConnection,
        place: Option<&ConsumerPlace<'_>>,
    ) -> Vec<PartitionFetchResult> {
        self.authorizer = connection.authorizer().filter(|_| self.follower.is_none());
        if self.due.len() < self.entries.len() {
            // The wake-up for a write that the client has seen acknowledged may still be in the
            // mailbox.
            runtime::yield_now().await;
        }
        let mut deadline = Instant::now() + limits.max_wait;
        let mut may_wait = !limits.max_wait.is_zero() && !self.entries.is_empty();
        let mut read_slots = Vec::new();
        loop {
            self.read_due(limits, place, &mut read_slots).await;
            if !may_wait || self.is_enough(&read_slots, limits) {
                break;
            }
            if let Some(wait) = self.follower_wait(&read_slots) {
                if wait.is_zero() {
                    break;
                }
                deadline = deadline.min(Instant::now() + wait);
            }
            // A follower interrupts its parked fetch by starting to send the next request.
            let interrupted = async {
                match self.follower {
                    Some(_) => connection.next_request_begins().await,
                    None => connection.stream.hung_up().await,
                }
            };
            let changed = async {
                let woken = &self.woken;
                woken
                    .signal
                    .wait_until(|| !woken.slots.borrow().is_empty())
                    .await;
                true
            };
            let expired = async {
                runtime::sleep_until(deadline).or(interrupted).await;
                false
            };
            may_wait = expired.or(changed).await && Instant::now() < deadline;
        }
        self.reread_overflow(limits, place, &mut read_slots).await;
        if is_full {
            read_slots = self.entries.iter().map(|(slot, _)| slot).collect();
        }
        self.build_response(read_slots, limits, is_full)
    }

    fn has(&self, id: PartitionId) -> bool {
        let image = self.shard.image();
        let name = image.topic_by_id(id.topic).map(|it| it.name.to_string());
        let mut topics = [TopicRef::Id(id.topic)]
            .into_iter()
            .chain(name.map(|it| TopicRef::Name(it.into())));
        topics.any(|topic| self.slots.contains_key(&(topic, id.index)))
    }

    async fn read_due(
        &mut self,
        limits: FetchLimits,
        place: Option<&ConsumerPlace<'_>>,
        read_slots: &mut Vec<usize>,
    ) {
        let gate = &self.shard.replicas.gate;
        gate.pass(RequestKind::Fetch, |id| self.has(id)).await;
        for slot in self.woken.slots.take() {
            self.mark_due(slot);
        }
        let view = self.shard.view();
        if self.authorizer.is_some() && self.authorized != view.image.version() {
            self.authorized = view.image.version();
            self.mark_all_due();
        }
        let mut slots = std::mem::take(&mut self.due);
        slots.sort_unstable_by_key(|&slot| self.entries[slot].order);
        let mut fetches = Vec::with_capacity(slots.len());
        slots.retain(|&slot| {
            let waker = self.waker(slot);
            let entry = &mut self.entries[slot];
            entry.due = false;
            if entry.result.take().is_none() {
                read_slots.push(slot);
            }
            let route = auth::authorized_topic(
                &view,
                self.authorizer.as_ref(),
                Operation::Read,
                &entry.topic,
            )
            .and_then(|topic| topic.route(entry.index));
            match route {
                Ok((owner, partition)) => {
                    entry.watched_on = Some((owner, partition));
                    let mut fetch = entry.requested;
                    if let Some(place) = place
                        && let Some((_, state)) = view.image.partition(partition)
                    {
                        fetch.locality = place.locality(&view.image, state, entry.index);
                    }
                    fetches.push((
                        owner,
                        WatchedFetch {
                            partition,
                            fetch,
                            waker,
                        },
                    ));
                }
                Err(code) => entry.result = Some(Err(code)),
            }
            route.is_ok()
        });
        let follower = self.follower.clone();
        let read_partitions = move |shard: Rc<Shard>, fetches| {
            let follower = follower.clone();
            async move {
                shard
                    .replicas
                    .read_partitions(fetches, limits, follower.as_ref())
                    .await
            }
        };
        let results = self.shard.scatter(fetches, read_partitions).await;
        for (slot, result) in slots.into_iter().zip(results) {
            self.entries[slot].result = Some(result);
        }
    }

    /// Each shard applied `max_bytes` separately, so the total may exceed it. Reads the first range
    /// that overflows again, with the bytes that are left. Otherwise a trickle in an earlier
    /// partition could starve a backlog in a later one.
    async fn reread_overflow(
        &mut self,
        limits: FetchLimits,
        place: Option<&ConsumerPlace<'_>>,
        read_slots: &mut Vec<usize>,
    ) {
        read_slots.sort_unstable_by_key(|&slot| self.entries[slot].order);
        let mut max_bytes = limits.max_bytes;
        let overflowing = read_slots.iter().find(|&&slot| {
            let read = self.entries[slot]
                .result
                .as_ref()
                .and_then(|result| result.as_ref().ok());
            let length = read
                .and_then(|read| read.range.as_ref())
                .map_or(0, |range| range.length);
            let overflows = length > max_bytes;
            max_bytes -= if overflows { 0 } else { length };
            overflows
        });
        if let Some(&slot) = overflowing.filter(|_| (1..limits.max_bytes).contains(&max_bytes)) {
            self.mark_due(slot);
            Box::pin(self.read_due(
                FetchLimits {
                    max_bytes,
                    ..limits
                },
                place,
                read_slots,
            ))
            .await;
        }
    }

    /// A shorter wait for a follower that has new offsets to learn, or is throttled.
    fn follower_wait(&self, read_slots: &[usize]) -> Option<Duration> {
        self.follower.as_ref()?;
        let wait = |&slot: &usize| {
            let entry = &self.entries[slot];
            let read = entry.result.as_ref()?.as_ref().ok()?;
            let linger = match read.has_follower_readers {
                true => Duration::ZERO,
                false => HIGH_WATERMARK_LINGER,
            };
            let linger = (Some(read.bounds) != entry.reported).then_some(linger);
            linger.or(read.throttled_for)
        };
        read_slots.iter().filter_map(wait).min()
    }

    fn is_enough(&self, read_slots: &[usize], limits: FetchLimits) -> bool {
        let mut total_bytes = 0;
        for result in read_slots
            .iter()
            .filter_map(|&slot| self.entries[slot].result.as_ref())
        {
            match result {
                Ok(read) if read.is_remote && read.range.is_some() => return true,
                Ok(read) if !read.is_mismatch() => {
                    total_bytes += read.range.as_ref().map_or(0, |range| range.length);
                }
                _ => return true,
            }
        }
        total_bytes >= limits.min_bytes
    }

    fn build_response(
        &mut self,
        mut slots: Vec<usize>,
        limits: FetchLimits,
        is_full: bool,
    ) -> Vec<PartitionFetchResult> {
        slots.sort_unstable_by_key(|&slot| self.entries[slot].order);
        let mut outcomes = Vec::with_capacity(slots.len());
        let mut sent_bytes = 0;
        for slot in slots {
            let entry = &mut self.entries[slot];
            let unchanged = entry.reported.map(|bounds| Ok(SegmentRead::idle(bounds)));
            let Some(mut result) = entry.result.take().or(unchanged) else {
                continue;
            };
            let (mut has_records, mut has_changed, mut is_idle) = (false, true, false);
            if let Ok(read) = &mut result {
                // Only the first batch of the whole response may exceed a limit.
                let limit_bytes = entry
                    .requested
                    .max_bytes
                    .min(limits.max_bytes.saturating_sub(sent_bytes));
                read.range
                    .take_if(|range| sent_bytes > 0 && range.min_length > limit_bytes);
                if let Some(range) = &mut read.range {
                    range.length = range.length.min(limit_bytes.max(range.min_length));
                }
                sent_bytes += read.range.as_ref().map_or(0, |range| range.length);
                has_records = read.range.is_some();
                let log_matches = !read.is_mismatch();
                has_changed = has_records || !log_matches || entry.reported != Some(read.bounds);
                is_idle = read.is_idle;
            }
            // A follower ignores the offsets while its log diverges from the leader's.
            let accepts_bounds =
                |read: &&SegmentRead| self.follower.is_none() || !read.is_mismatch();
            entry.reported = result
                .as_ref()
                .ok()
                .filter(accepts_bounds)
                .map(|it| it.bounds);
            if is_full || has_changed {
                let (topic, index) = (entry.topic.clone(), entry.index);
                outcomes.push(PartitionFetchResult {
                    topic,
                    index,
                    result,
                });
            }
            if has_records {
                // Rotate, so that a session's busy partitions cannot starve those behind them.
                self.move_to_end(slot);
            }
            if !is_idle {
                self.mark_due(slot);
            }
        }
        outcomes
    }
}

fn name_bytes(topic: &TopicRef) -> usize {
    match topic {
        TopicRef::Name(name) => name.len(),
        TopicRef::Id(_) => 0,
    }
}

impl Drop for FetchContext {
    fn drop(&mut self) {
        for (slot, entry) in &self.entries {
            self.unwatch(slot, entry.watched_on);
        }
        self.shard.fetch_wakers.remove(self.waker_key);
    }
}
