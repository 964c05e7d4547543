//! The partitions that one client fetches, and which of them are worth a visit.

use std::rc::Rc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_lite::FutureExt;
use slab::Slab;

use super::bell::{Bell, Watcher};
use crate::metadata::ImageVersion;
use crate::partition::{
    FetchLimits, FetchingFollower, LastFetchTime, LogBounds, PartitionFetch, PartitionRead,
    WatchedFetch,
};
use crate::protocol::{ErrorCode, NodeId, PartitionId};
use crate::runtime;
use crate::security::acl::{Authorizer, Operation};
use crate::server::connection::Connection;
use crate::server::shard::{Shard, ShardId};
use crate::server::view::TopicRef;

/// How long news of a high watermark waits for records to go to a follower with. Sent at once, it
/// would cost every acknowledged write a second round trip, in the way of the next write.
const BOUNDS_LINGER: Duration = Duration::from_millis(10);

type Found = PartitionRead<runtime::SharedFile>;

/// One partition of a response.
pub struct Outcome {
    pub topic: TopicRef,
    pub index: i32,
    pub result: Result<Found, ErrorCode>,
}

struct Entry {
    topic: TopicRef,
    index: i32,
    wanted: PartitionFetch,
    /// Responses list partitions by this, and the first in the list is served first.
    order: u64,
    /// Whether it is in `Reader::due`.
    due: bool,
    /// The partition that may hold our watcher.
    visited: Option<(ShardId, PartitionId)>,
    /// What the request in progress has found.
    result: Option<Result<Found, ErrorCode>>,
    /// What the client was last told.
    reported: Option<LogBounds>,
}

pub struct Reader {
    shard: Rc<Shard>,
    bell: Rc<Bell>,
    bell_key: usize,
    entries: Slab<Entry>,
    slots: HashMap<(TopicRef, i32), usize>,
    /// The slots to visit. Every other entry is watched, and as it was last reported.
    due: Vec<usize>,
    next_order: u64,
    /// The topics' names, counted for each entry.
    name_bytes: usize,
    follower: Option<FetchingFollower>,
    /// Of a consumer that ACLs apply to.
    authorizer: Option<Authorizer>,
    /// The image whose ACLs allow every entry that is not due.
    authorized: ImageVersion,
}

impl Reader {
    pub(super) fn new(shard: &Rc<Shard>) -> Self {
        let bell = Rc::new(Bell::default());
        Self {
            shard: shard.clone(),
            bell_key: shard.bells.add(bell.clone()),
            bell,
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

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// About what it takes, with its watchers on other shards.
    pub fn size_bytes(&self) -> usize {
        let each = size_of::<Entry>() + 2 * size_of::<((TopicRef, i32), usize, Watcher)>();
        size_of::<Self>() + self.entries.capacity() * each + self.name_bytes
    }

    /// Says who fetches: a follower, by its node and broker epoch, or else a consumer.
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

    /// Makes `wanted` the whole list, in its order.
    pub(super) fn replace(
        &mut self,
        wanted: impl Iterator<Item = (TopicRef, i32, PartitionFetch)>,
    ) {
        let first = self.next_order;
        for (topic, index, wanted) in wanted {
            let slot = self.update(topic, index, wanted);
            self.move_to_end(slot);
        }
        let unlisted = self.entries.iter().filter(|(_, entry)| entry.order < first);
        let unlisted: Vec<_> = unlisted.map(|(_, e)| (e.topic.clone(), e.index)).collect();
        self.forget(unlisted.into_iter());
    }

    /// Adds a partition or changes what is wanted of it.
    pub(super) fn update(&mut self, topic: TopicRef, index: i32, wanted: PartitionFetch) -> usize {
        let key = (topic, index);
        if let Some(&slot) = self.slots.get(&key) {
            let entry = &mut self.entries[slot];
            let old = std::mem::replace(&mut entry.wanted, wanted);
            if self.follower.is_some() && old.current_leader_epoch != wanted.current_leader_epoch {
                // It has ignored what it was told under the old epoch.
                entry.reported = None;
            }
            if old != wanted {
                self.mark_due(slot);
            }
            return slot;
        }
        let topic = key.0;
        self.name_bytes += name_bytes(&topic);
        let slot = self.entries.insert(Entry {
            topic: topic.clone(),
            index,
            wanted,
            order: 0,
            due: false,
            visited: None,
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
                let visited = self.entries.remove(slot).visited;
                self.unwatch(slot, visited);
            }
        }
        self.due.retain(|&slot| self.entries.contains(slot));
    }

    fn watcher(&self, slot: usize) -> Watcher {
        Watcher {
            shard: self.shard.id,
            bell: self.bell_key,
            slot,
        }
    }

    /// It reaches the owner before any later visit, which might reuse the slot.
    fn unwatch(&self, slot: usize, visited: Option<(ShardId, PartitionId)>) {
        let Some((owner, id)) = visited else { return };
        let watcher = self.watcher(slot);
        let unwatch = move |shard: Rc<Shard>| shard.replicas.unwatch(id, watcher);
        if owner == self.shard.id {
            unwatch(self.shard.clone());
        } else {
            self.shard.post(owner, unwatch);
        }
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

    /// Waits until there is enough to answer with. A `full` answer lists every partition, and any
    /// other only those with news.
    pub async fn fetch(
        &mut self,
        limits: FetchLimits,
        full: bool,
        connection: &Connection,
    ) -> Vec<Outcome> {
        self.authorizer = connection.authorizer().filter(|_| self.follower.is_none());
        if self.due.len() < self.entries.len() {
            // The bell for a write that the client knows about may still be in the inbox.
            runtime::yield_now().await;
        }
        let mut deadline = Instant::now() + limits.max_wait;
        let mut may_wait = !limits.max_wait.is_zero() && !self.entries.is_empty();
        let mut visited = Vec::new();
        loop {
            self.visit_due(limits, &mut visited).await;
            if !may_wait || self.is_enough(&visited, limits) {
                break;
            }
            if let Some(wait) = self.follower_wait(&visited) {
                deadline = deadline.min(Instant::now() + wait);
            }
            // A follower that has more to ask for starts its next request.
            let called_off = async {
                match self.follower {
                    Some(_) => connection.next_request_begins().await,
                    None => connection.socket.hung_up().await,
                }
            };
            let rung = async {
                let bell = &self.bell;
                bell.signal
                    .wait_until(|| !bell.rung.borrow().is_empty())
                    .await;
                true
            };
            let over = async {
                runtime::sleep_until(deadline).or(called_off).await;
                false
            };
            may_wait = over.or(rung).await && Instant::now() < deadline;
        }
        self.refit(limits, &mut visited).await;
        if full {
            visited = self.entries.iter().map(|(slot, _)| slot).collect();
        }
        self.conclude(visited, limits, full)
    }

    async fn visit_due(&mut self, limits: FetchLimits, visited: &mut Vec<usize>) {
        for slot in self.bell.rung.take() {
            self.mark_due(slot);
        }
        let view = self.shard.view();
        if self.authorizer.is_some() && self.authorized != view.image.version() {
            self.authorized = view.image.version();
            self.mark_all_due();
        }
        let mut slots = std::mem::take(&mut self.due);
        slots.sort_unstable_by_key(|&slot| self.entries[slot].order);
        let mut visits = Vec::with_capacity(slots.len());
        slots.retain(|&slot| {
            let watcher = self.watcher(slot);
            let entry = &mut self.entries[slot];
            entry.due = false;
            if entry.result.take().is_none() {
                visited.push(slot);
            }
            let route = view
                .topic_for(self.authorizer.as_ref(), Operation::Read, &entry.topic)
                .and_then(|topic| topic.route(entry.index));
            match route {
                Ok((owner, partition)) => {
                    entry.visited = Some((owner, partition));
                    let wanted = entry.wanted;
                    visits.push((
                        owner,
                        WatchedFetch {
                            partition,
                            fetch: wanted,
                            waker: watcher,
                        },
                    ));
                }
                Err(code) => entry.result = Some(Err(code)),
            }
            route.is_ok()
        });
        let follower = self.follower.clone();
        let visit = move |shard: Rc<Shard>, visits| {
            let follower = follower.clone();
            async move {
                shard
                    .replicas
                    .read_partitions(visits, limits, follower.as_ref())
                    .await
            }
        };
        let results = self.shard.scatter(visits, visit).await;
        for (slot, result) in slots.into_iter().zip(results) {
            self.entries[slot].result = Some(result);
        }
    }

    /// Each shard may have used the whole limit. The first range that overflows the sum is read again
    /// with the room that is left, or a trickle in front of it could starve a backlog.
    async fn refit(&mut self, limits: FetchLimits, visited: &mut Vec<usize>) {
        visited.sort_unstable_by_key(|&slot| self.entries[slot].order);
        let mut max_bytes = limits.max_bytes;
        let overflowing = visited.iter().find(|&&slot| {
            let found = self.entries[slot]
                .result
                .as_ref()
                .and_then(|result| result.as_ref().ok());
            let length = found
                .and_then(|found| found.range.as_ref())
                .map_or(0, |range| range.length);
            let overflows = length > max_bytes;
            max_bytes -= if overflows { 0 } else { length };
            overflows
        });
        if let Some(&slot) = overflowing.filter(|_| (1..limits.max_bytes).contains(&max_bytes)) {
            self.mark_due(slot);
            Box::pin(self.visit_due(
                FetchLimits {
                    max_bytes,
                    ..limits
                },
                visited,
            ))
            .await;
        }
    }

    /// How much longer a follower may wait, if it is to hear of new bounds or is being held back.
    fn follower_wait(&self, visited: &[usize]) -> Option<Duration> {
        self.follower.as_ref()?;
        let wait = |&slot: &usize| {
            let entry = &self.entries[slot];
            let found = entry.result.as_ref()?.as_ref().ok()?;
            let linger = (Some(found.bounds) != entry.reported).then_some(BOUNDS_LINGER);
            linger.or(found.throttled_for)
        };
        visited.iter().filter_map(wait).min()
    }

    fn is_enough(&self, visited: &[usize], limits: FetchLimits) -> bool {
        let mut total_bytes = 0;
        for result in visited
            .iter()
            .filter_map(|&slot| self.entries[slot].result.as_ref())
        {
            match result {
                Ok(found) if !found.is_mismatch() => {
                    total_bytes += found.range.as_ref().map_or(0, |range| range.length);
                }
                _ => return true,
            }
        }
        total_bytes >= limits.min_bytes
    }

    fn conclude(&mut self, mut slots: Vec<usize>, limits: FetchLimits, full: bool) -> Vec<Outcome> {
        slots.sort_unstable_by_key(|&slot| self.entries[slot].order);
        let mut outcomes = Vec::with_capacity(slots.len());
        let mut sent_bytes = 0;
        for slot in slots {
            let entry = &mut self.entries[slot];
            let unchanged = entry.reported.map(|bounds| Ok(Found::idle(bounds)));
            let Some(mut result) = entry.result.take().or(unchanged) else {
                continue;
            };
            let (mut has_records, mut has_news, mut is_idle) = (false, true, false);
            if let Ok(found) = &mut result {
                // Only the first batch of the whole response may exceed a limit.
                let room = entry
                    .wanted
                    .max_bytes
                    .min(limits.max_bytes.saturating_sub(sent_bytes));
                found
                    .range
                    .take_if(|range| sent_bytes > 0 && range.min_length > room);
                if let Some(range) = &mut found.range {
                    range.length = range.length.min(room.max(range.min_length));
                }
                sent_bytes += found.range.as_ref().map_or(0, |range| range.length);
                has_records = found.range.is_some();
                let agrees = !found.is_mismatch();
                has_news = has_records || !agrees || entry.reported != Some(found.bounds);
                is_idle = found.is_idle;
            }
            // A follower takes on no bounds until its log agrees.
            let is_heeded = |found: &&Found| self.follower.is_none() || !found.is_mismatch();
            entry.reported = result.as_ref().ok().filter(is_heeded).map(|it| it.bounds);
            if full || has_news {
                let (topic, index) = (entry.topic.clone(), entry.index);
                outcomes.push(Outcome {
                    topic,
                    index,
                    result,
                });
            }
            if has_records {
                // So that a session's busy partitions cannot starve those behind them.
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

impl Drop for Reader {
    fn drop(&mut self) {
        for (slot, entry) in &self.entries {
            self.unwatch(slot, entry.visited);
        }
        self.shard.bells.remove(self.bell_key);
    }
}
