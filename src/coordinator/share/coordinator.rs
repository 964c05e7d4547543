//! The coordinator of one partition of `__share_group_state`.
//!
//! A call changes the state in memory at once, and is answered when a record with that change is
//! committed. Calls that arrive while a batch is in flight share the next, with one record for each
//! share partition. A change whose write has failed is written again, so nothing is rolled back.

use std::collections::BTreeMap;
use std::error::Error;

use super::call::{LEASE_MS, ShareKey, StateCall};
use super::record::{self, ShareRecord, Snapshot};
use super::state::{NO_START, ShareState, StateBatch};
use crate::config::BrokerConfig;
use crate::coordinator::{Now, ReplySender, StateMachine, WriteBatch, answer, error_for_client};
use crate::metadata::SHARE_STATE_TOPIC;
use crate::protocol::batch::{Batch, HEADER_BYTES};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset};
use crate::safety_rule::SafetyRule;

const RETRY_MS: i64 = 100;
/// With this much written, old records are pruned before their time, which keeps a load short.
const PRUNE_BYTES: usize = 64 << 20;
/// Brokers' clocks may run at slightly different rates.
const LEASE_MARGIN_MS: i64 = LEASE_MS / 10;

struct Entry {
    stored: Snapshot,
    /// When the latest call of its leader came, on the monotonic clock.
    leased_ms: i64,
    /// Until then an earlier leader may still deliver.
    contested_until_ms: i64,
}

struct Waiter {
    reply: ReplySender<Option<ShareState>>,
    state: Option<ShareState>,
    not_before_ms: i64,
}

/// What the next batch must say of one key.
#[derive(Default)]
struct Unwritten {
    needs_snapshot: bool,
    changes: Vec<StateBatch>,
    waiters: Vec<Waiter>,
}

/// Old records are deleted once every key has a snapshot above them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pruning {
    Idle,
    Due,
    /// The offset is one at or below all the new snapshots.
    Snapshotting(Offset),
}

pub struct ShareCoordinator {
    entries: BTreeMap<ShareKey, Entry>,
    unwritten: BTreeMap<ShareKey, Unwritten>,
    in_flight: Option<Vec<(ShareKey, Unwritten)>>,
    /// Answers that wait for an earlier leader's lease to end.
    delayed: Vec<Waiter>,
    retry_ms: Option<i64>,
    pruning: Pruning,
    prune_interval_ms: i64,
    next_prune_ms: i64,
    /// Written or replayed since the last pruning began.
    written_bytes: usize,
    max_batch_bytes: usize,
    wall_ms: i64,
    /// The key after which the next batch starts, so that none is starved.
    cursor: Option<ShareKey>,
}

impl ShareCoordinator {
    /// `Load` and `Describe` give the state, if there is any.
    pub fn handle(
        &mut self,
        key: ShareKey,
        call: StateCall,
        reply: ReplySender<Option<ShareState>>,
        now: Now<'_>,
    ) {
        self.wall_ms = now.wall_ms;
        let stored =
            |entries: &BTreeMap<_, Entry>| entries.get(&key).map(|it| it.stored.state.clone());
        let is_load = matches!(call, StateCall::Load { .. });
        let changes = match call {
            StateCall::Describe => return answer(reply, Ok(stored(&self.entries))),
            StateCall::Initialize { state_epoch, start } => self
                .initialize(&key, state_epoch, start, now)
                .map(|()| None),
            StateCall::Load { leader_epoch } => self.renew(&key, leader_epoch, now).map(|_| None),
            StateCall::Write(state) => self.write(&key, state, now).map(Some),
            StateCall::Delete => {
                self.entries.remove(&key);
                Ok(None)
            }
        };
        let changes = match changes {
            Ok(changes) => changes,
            Err(code) => return answer(reply, Err(code)),
        };
        let waiter = Waiter {
            reply,
            state: is_load.then(|| stored(&self.entries)).flatten(),
            not_before_ms: (self.entries.get(&key).filter(|_| is_load))
                .map_or(i64::MIN, |it| it.contested_until_ms),
        };
        let unwritten = self.unwritten.entry(key).or_default();
        unwritten.needs_snapshot |= changes.is_none();
        unwritten.changes.extend(changes.into_iter().flatten());
        unwritten.waiters.push(waiter);
    }

    fn initialize(
        &mut self,
        key: &ShareKey,
        state_epoch: i32,
        start: Offset,
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        if key.group.len() > i16::MAX as usize {
            return Err(ErrorCode::InvalidGroupId);
        }
        let topic = now
            .topics
            .name_of(key.partition.topic)
            .and_then(|it| now.topics.find(it));
        if topic.is_none_or(|(_, count)| key.partition.index as usize >= count) {
            return Err(ErrorCode::UnknownTopicOrPartition);
        }
        let state = ShareState::starting_at(state_epoch, start);
        match self.entries.get_mut(key).map(|entry| &mut entry.stored) {
            None => {
                let (epoch, created_ms) = (0, now.wall_ms);
                self.insert(
                    key.clone(),
                    Snapshot {
                        epoch,
                        created_ms,
                        state,
                    },
                );
            }
            Some(stored) if state_epoch < stored.state.state_epoch => {
                return Err(ErrorCode::FencedStateEpoch);
            }
            Some(stored) if start == NO_START || state_epoch == stored.state.state_epoch => {}
            Some(stored) => {
                let leader_epoch = stored.state.leader_epoch;
                stored.state = ShareState {
                    leader_epoch,
                    ..state
                };
            }
        }
        Ok(())
    }

    fn insert(&mut self, key: ShareKey, stored: Snapshot) {
        let (leased_ms, contested_until_ms) = (i64::MIN, i64::MIN);
        (self.entries).insert(
            key,
            Entry {
                stored,
                leased_ms,
                contested_until_ms,
            },
        );
    }

    /// Fences earlier leaders, and notes that this one gets a lease.
    fn renew(
        &mut self,
        key: &ShareKey,
        epoch: LeaderEpoch,
        now: Now<'_>,
    ) -> Result<&mut ShareState, ErrorCode> {
        let entry = self
            .entries
            .get_mut(key)
            .ok_or(ErrorCode::GroupIdNotFound)?;
        let state = &mut entry.stored.state;
        if epoch < state.leader_epoch && SafetyRule::ShareLeaderFencing.holds() {
            return Err(ErrorCode::FencedLeaderEpoch);
        }
        if epoch > state.leader_epoch && state.leader_epoch.0 >= 0 {
            entry.contested_until_ms = entry.leased_ms.saturating_add(LEASE_MS + LEASE_MARGIN_MS);
        }
        (state.leader_epoch, entry.leased_ms) = (epoch, now.monotonic_ms);
        Ok(state)
    }

    fn write(
        &mut self,
        key: &ShareKey,
        new: ShareState,
        now: Now<'_>,
    ) -> Result<Vec<StateBatch>, ErrorCode> {
        // No leader has loaded this state, so the writer has that of a deleted group of the same name.
        if (self.entries.get(key)).is_some_and(|it| it.stored.state.leader_epoch.0 < 0) {
            return Err(ErrorCode::FencedStateEpoch);
        }
        let state = self.renew(key, new.leader_epoch, now)?;
        if new.state_epoch != state.state_epoch {
            return Err(ErrorCode::FencedStateEpoch);
        }
        state.merge(new.start, &new.batches);
        Ok(new.batches)
    }

    /// Call after each event. Gives an offset below which the log may now be deleted.
    pub fn prune(&mut self, high_watermark: Offset) -> Option<Offset> {
        let pending = self
            .unwritten
            .values()
            .chain(self.in_flight.iter().flatten().map(|it| &it.1));
        match self.pruning {
            Pruning::Due => {
                self.pruning = Pruning::Snapshotting(high_watermark);
                for key in self.entries.keys() {
                    self.unwritten
                        .entry(key.clone())
                        .or_default()
                        .needs_snapshot = true;
                }
                None
            }
            Pruning::Snapshotting(offset) if !pending.clone().any(|it| it.needs_snapshot) => {
                self.pruning = Pruning::Idle;
                Some(offset)
            }
            _ => None,
        }
    }

    fn forget_deleted_topics(&mut self, now: Now<'_>) {
        let is_deleted =
            |key: &ShareKey, _: &mut Entry| now.topics.name_of(key.partition.topic).is_none();
        for (key, _) in self.entries.extract_if(.., is_deleted) {
            self.unwritten.entry(key).or_default().needs_snapshot = true;
        }
    }

    pub(super) fn replay(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(), Box<dyn Error>> {
        match record::decode(key, value)? {
            (key, ShareRecord::Snapshot(mut snapshot)) => {
                snapshot.state.merge(NO_START, &[]);
                self.insert(key, snapshot);
            }
            // Without an entry, its snapshot has been pruned, and a later one follows.
            (key, ShareRecord::Update(update)) => {
                if let Some(state) = self.entries.get_mut(&key).map(|it| &mut it.stored.state) {
                    state.leader_epoch = state.leader_epoch.max(update.leader_epoch);
                    state.merge(update.start, &update.batches);
                }
            }
            (key, ShareRecord::Tombstone) => _ = self.entries.remove(&key),
        }
        Ok(())
    }
}

impl StateMachine for ShareCoordinator {
    const TOPIC: &str = SHARE_STATE_TOPIC;

    fn new(config: &BrokerConfig, _: LeaderEpoch, _: u64) -> Self {
        Self {
            entries: BTreeMap::new(),
            unwritten: BTreeMap::new(),
            in_flight: None,
            delayed: Vec::new(),
            retry_ms: None,
            pruning: Pruning::Idle,
            prune_interval_ms: config.share_state_prune_interval_ms,
            next_prune_ms: i64::MAX,
            written_bytes: 0,
            max_batch_bytes: usize::MAX,
            wall_ms: 0,
            cursor: None,
        }
    }

    fn write_timeout_ms(config: &BrokerConfig) -> i32 {
        config.share_write_timeout_ms
    }

    fn replay_batch(
        &mut self,
        batch: &Batch<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Box<dyn Error>> {
        self.written_bytes += batch.header.size_bytes();
        for record in batch
            .records(scratch)?
            .filter(|_| !batch.header.is_control())
        {
            let record = record?;
            self.replay(record.key.unwrap_or_default(), record.value)?;
        }
        Ok(())
    }

    fn set_max_batch_bytes(&mut self, max_batch_bytes: usize) {
        self.max_batch_bytes = max_batch_bytes;
    }

    /// The last coordinator may just have given out leases, also to leaders that it had fenced since.
    fn start(&mut self, now: Now<'_>) {
        for entry in self.entries.values_mut() {
            entry.leased_ms = now.monotonic_ms;
            entry.contested_until_ms = now.monotonic_ms + LEASE_MS + LEASE_MARGIN_MS;
        }
        self.next_prune_ms = now.monotonic_ms + self.prune_interval_ms;
    }

    fn deadline_ms(&self) -> i64 {
        let delays = self.delayed.iter().map(|it| it.not_before_ms);
        delays
            .chain(self.retry_ms)
            .fold(self.next_prune_ms, i64::min)
    }

    fn tick(&mut self, now: Now<'_>) {
        let now_ms = now.monotonic_ms;
        self.wall_ms = now.wall_ms;
        self.retry_ms.take_if(|at_ms| *at_ms <= now_ms);
        for waiter in self.delayed.extract_if(.., |it| it.not_before_ms <= now_ms) {
            answer(waiter.reply, Ok(waiter.state));
        }
        if self.next_prune_ms <= now_ms {
            self.next_prune_ms = now_ms + self.prune_interval_ms;
            self.forget_deleted_topics(now);
            if self.pruning == Pruning::Idle && std::mem::take(&mut self.written_bytes) > 0 {
                self.pruning = Pruning::Due;
            }
        }
    }

    fn has_batch(&self) -> bool {
        self.in_flight.is_none() && self.retry_ms.is_none() && !self.unwritten.is_empty()
    }

    fn take_batch(&mut self) -> Option<WriteBatch> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.has_batch().then_some(())?;
        let (mut taken, mut records, mut size_bytes) = (Vec::new(), Vec::new(), HEADER_BYTES);
        loop {
            let after = self.cursor.as_ref().map_or(Unbounded, Excluded);
            let next = self.unwritten.range((after, Unbounded)).next();
            let Some((key, unwritten)) = next.or(self.unwritten.first_key_value()) else {
                break;
            };
            let record = match self.entries.get_mut(key).map(|it| &mut it.stored) {
                None => record::tombstone(key),
                Some(stored) => {
                    let is_update = !unwritten.needs_snapshot
                        && unwritten.changes.len() <= stored.state.batches.len() + 8;
                    stored.epoch = stored.epoch.wrapping_add(i32::from(!is_update));
                    let changes = is_update.then_some(&unwritten.changes[..]);
                    record::encode(key, stored, changes, self.wall_ms)
                }
            };
            size_bytes += record.bound_bytes();
            if size_bytes > self.max_batch_bytes && !records.is_empty() {
                break;
            }
            records.push(record);
            let key = self.cursor.insert(key.clone());
            taken.extend(self.unwritten.remove_entry(key));
        }
        if self.pruning == Pruning::Idle || taken.iter().any(|it| !it.1.waiters.is_empty()) {
            self.written_bytes += size_bytes;
        }
        self.in_flight = Some(taken);
        Some(WriteBatch::Plain(records))
    }

    fn batch_ended(&mut self, outcome: Result<(), ErrorCode>, now: Now<'_>) {
        for (key, written) in self.in_flight.take().into_iter().flatten() {
            for waiter in written.waiters {
                match outcome {
                    Ok(()) if waiter.not_before_ms > now.monotonic_ms => self.delayed.push(waiter),
                    _ => answer(
                        waiter.reply,
                        outcome.map(|()| waiter.state).map_err(error_for_client),
                    ),
                }
            }
            if outcome.is_err() {
                self.unwritten.entry(key).or_default().needs_snapshot = true;
                self.retry_ms = Some(now.monotonic_ms + RETRY_MS);
            }
        }
        if self.written_bytes >= PRUNE_BYTES && self.pruning == Pruning::Idle {
            self.next_prune_ms = now.monotonic_ms;
        }
    }
}
