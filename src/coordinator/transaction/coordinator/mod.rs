//! All transactional ids of one partition of `__transaction_state`: the order of their requests and
//! writes, and their time-outs.
//!
//! An id changes when the log has acknowledged its record, so there is never anything to roll back.
//! Until then, and while its markers are out, its requests are held. Most clients thus never see
//! CONCURRENT_TRANSACTIONS, on which they would back off for much longer.

pub(super) mod eviction;
mod markers;
mod state_machine;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kafka_protocol::protocol::StrBytes;

use self::markers::Marking;
pub use self::markers::PendingMarkers;
use super::record::{self, TransactionMetadata, TransactionState};
use super::rules::{self, Step};
use super::{TopicPartitionSet, TransactionRequest, TransactionSettings};
use crate::coordinator::{Now, ProducerIdAndEpoch, ReplySender, answer, own};
use crate::log_throttle::warn_throttled;
use crate::protocol::batch::HEADER_BYTES;
use crate::protocol::fields::EncodedRecord;
use crate::protocol::{ErrorCode, LeaderEpoch};

/// How long a request is held. Others may be waiting behind it on its connection.
pub(super) const HOLD_MS: i64 = 250;

/// Gives the id and epoch with which the producer goes on.
type ProducerReply = ReplySender<ProducerIdAndEpoch>;

struct Held {
    request: TransactionRequest,
    reply: ProducerReply,
    until_ms: i64,
}

#[derive(Default)]
struct Entry {
    /// `None` until the id's first record is stored.
    stored: Option<TransactionMetadata>,
    is_writing: bool,
    held: VecDeque<Held>,
    /// When an ongoing transaction times out, on the steady clock.
    overdue_ms: i64,
    marking: Marking,
}

/// What waits for a write.
enum Then {
    Nothing,
    /// The id takes this state, or is forgotten.
    Become(Option<TransactionMetadata>, Option<ProducerReply>),
    /// Has no record of its own, and waits for any batch.
    Confirm(Vec<bool>, ReplySender<Vec<bool>>),
}

struct Write {
    id: StrBytes,
    record: Option<EncodedRecord>,
    then: Then,
}

/// Make one, `replay` the partition's log into it, and `start` it. After that, follow every call
/// with `take_batch`, `take_markers` and `deadline_ms`.
pub struct TransactionCoordinator {
    settings: TransactionSettings,
    leader_epoch: LeaderEpoch,
    entries: BTreeMap<StrBytes, Entry>,
    /// When to look at an id's held requests and markers. Some may have nothing to do by then.
    timers: BTreeSet<(i64, StrBytes)>,
    timeout_check_ms: i64,
    expiration_check_ms: i64,
    next_eviction_ms: i64,
    writes: VecDeque<Write>,
    /// How many at the front of `writes` are in the batch in flight.
    in_flight: usize,
    max_batch_bytes: usize,
    markers: Vec<PendingMarkers>,
}

impl TransactionCoordinator {
    pub fn with_settings(settings: TransactionSettings, leader_epoch: LeaderEpoch) -> Self {
        Self {
            settings,
            leader_epoch,
            entries: BTreeMap::new(),
            timers: BTreeSet::new(),
            timeout_check_ms: i64::MAX,
            expiration_check_ms: i64::MAX,
            next_eviction_ms: i64::MIN,
            writes: VecDeque::new(),
            in_flight: 0,
            max_batch_bytes: usize::MAX,
            markers: Vec::new(),
        }
    }

    pub fn handle(
        &mut self,
        id: &StrBytes,
        request: TransactionRequest,
        reply: ProducerReply,
        now: Now<'_>,
    ) {
        if id.is_empty() || id.len() > i16::MAX as usize {
            return answer(reply, Err(ErrorCode::InvalidRequest));
        }
        if let TransactionRequest::Init { timeout_ms, .. } = request
            && !(1..=self.settings.max_timeout_ms).contains(&timeout_ms)
        {
            return answer(reply, Err(ErrorCode::InvalidTransactionTimeout));
        }
        let most = self.settings.max_ids;
        let is_init = matches!(request, TransactionRequest::Init { .. });
        if is_init && !self.entries.contains_key(id) && !self.make_room(now) {
            warn_throttled!(
                "refused a new transactional id: max.transactional.ids.per.partition is {most}"
            );
            return answer(reply, Err(ErrorCode::PolicyViolation));
        }
        let (id, until_ms) = (own(id), now.monotonic_ms + HOLD_MS);
        let held = Held {
            request,
            reply,
            until_ms,
        };
        let entry = self.entries.entry(id.clone()).or_default();
        entry.held.push_back(held);
        self.advance(&id, now);
        if self.entries.get(&id).is_some_and(|it| !it.held.is_empty()) {
            self.timers.insert((until_ms, id));
        }
    }

    /// Says for each of `partitions` whether it is in the producer's ongoing transaction.
    ///
    /// A yes waits for a write. A coordinator that has been replaced unawares could otherwise let
    /// a late batch into a partition whose marker its successor has written, and nothing would end it.
    pub fn verify(
        &mut self,
        id: &StrBytes,
        producer: ProducerIdAndEpoch,
        partitions: &TopicPartitionSet,
        reply: ReplySender<Vec<bool>>,
    ) {
        let stored = match self.describe(id) {
            _ if id.is_empty() => Err(ErrorCode::InvalidRequest),
            None => Err(ErrorCode::InvalidProducerIdMapping),
            Some(stored) => stored.check(producer).map(|()| stored),
        };
        let found = stored.and_then(|stored| match stored.state.is_ending() {
            true => Err(ErrorCode::ConcurrentTransactions),
            false => Ok(partitions.iter().map(|it| stored.partitions.contains(it))),
        });
        match found.map(Iterator::collect::<Vec<_>>) {
            Ok(found) if found.contains(&true) => self.writes.push_back(Write {
                id: own(id),
                record: None,
                then: Then::Confirm(found, reply),
            }),
            found => answer(reply, found),
        }
    }

    pub fn describe(&self, id: &StrBytes) -> Option<&TransactionMetadata> {
        self.entries.get(id)?.stored.as_ref()
    }

    pub fn list(&self) -> impl Iterator<Item = (&StrBytes, &TransactionMetadata)> {
        let entries = self.entries.iter();
        entries.filter_map(|(id, entry)| Some((id, entry.stored.as_ref()?)))
    }

    fn write_ended(
        &mut self,
        id: &StrBytes,
        outcome: Result<Option<TransactionMetadata>, ErrorCode>,
        now: Now<'_>,
    ) {
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        entry.is_writing = false;
        match outcome {
            Ok(next) => {
                let before = entry.stored.as_ref().map(|it| it.state);
                match &next {
                    Some(next) if Some(next.state) == before => entry.marking.note_fence(),
                    Some(next) if next.state.is_ending() => entry.marking = Marking::new(next),
                    Some(next) => entry.overdue_ms = overdue_ms(next, now),
                    None => {}
                }
                entry.stored = next;
            }
            // They would only try the same write again.
            Err(code) => {
                (entry.held.drain(..)).for_each(|held| answer(held.reply, Err(code)));
                if entry.stored.as_ref().is_some_and(|it| it.state.is_ending()) {
                    self.timers.insert((entry.marking.rest(now), id.clone()));
                }
            }
        }
        self.advance(id, now);
    }

    /// Does all that the id can do now.
    fn advance(&mut self, id: &StrBytes, now: Now<'_>) {
        self.advance_markers(id, now);
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        let mut waiting = VecDeque::new();
        for held in std::mem::take(&mut entry.held) {
            let step = match self.entries.get(id) {
                Some(entry) if entry.is_writing => Ok(Step::Wait),
                _ => rules::decide(self.describe(id), &held.request, now.wall_ms),
            };
            match step {
                Err(code) => answer(held.reply, Err(code)),
                Ok(Step::Done(producer)) => answer(held.reply, Ok(producer)),
                Ok(Step::Store(next)) => self.store(id, Some(next), Some(held.reply), now),
                Ok(Step::Abort(next)) => {
                    self.store(id, Some(next), None, now);
                    waiting.push_back(held);
                }
                Ok(Step::Wait) => waiting.push_back(held),
            }
        }
        while let Some(held) = waiting.pop_front_if(|held| held.until_ms <= now.monotonic_ms) {
            answer(held.reply, Err(ErrorCode::ConcurrentTransactions));
        }
        match self.entries.get_mut(id) {
            Some(entry) if entry.stored.is_some() || entry.is_writing => entry.held = waiting,
            _ => drop(self.entries.remove(id)),
        }
    }

    /// Stores what `change` makes of each id that is not being written.
    fn sweep(
        &mut self,
        now: Now<'_>,
        change: impl Fn(&TransactionMetadata, i64) -> Option<Option<TransactionMetadata>>,
    ) {
        let idle = self.entries.iter().filter(|(_, entry)| !entry.is_writing);
        let changes = idle.filter_map(|(id, entry)| {
            let next = change(entry.stored.as_ref()?, entry.overdue_ms)?;
            Some((id.clone(), next))
        });
        for (id, next) in changes.collect::<Vec<_>>() {
            if next.is_some() {
                tracing::info!(transactional_id = %id, "aborting a transaction that has timed out");
            }
            self.store(&id, next, None, now);
        }
    }

    fn store(
        &mut self,
        id: &StrBytes,
        mut next: Option<TransactionMetadata>,
        reply: Option<ProducerReply>,
        now: Now<'_>,
    ) {
        if let Some(next) = &mut next {
            next.updated_ms = now.wall_ms;
            next.marker_epoch = next.marker_epoch.max(self.leader_epoch.0);
        }
        // Only growth is refused, or a transaction could become too large to end.
        let grows = next
            .as_ref()
            .is_some_and(|it| it.state == TransactionState::Ongoing);
        let fits =
            |it: &EncodedRecord| !grows || HEADER_BYTES + it.bound_bytes() <= self.max_batch_bytes;
        let record = record::encode(id, next.as_ref()).ok().filter(fits);
        match (self.entries.get_mut(id), record) {
            (Some(entry), record @ Some(_)) => {
                entry.is_writing = true;
                let (id, then) = (id.clone(), Then::Become(next, reply));
                self.writes.push_back(Write { id, record, then });
            }
            _ => {
                tracing::warn!(
                    transactional_id = %id,
                    "refused a transaction with more partitions than max.message.bytes of {} holds",
                    crate::metadata::TRANSACTIONS_TOPIC
                );
                if let Some(reply) = reply {
                    answer(reply, Err(ErrorCode::UnknownServerError));
                }
            }
        }
    }
}

/// A clock that was set back, or another broker's, gives a transaction no more than its time-out.
fn overdue_ms(stored: &TransactionMetadata, now: Now<'_>) -> i64 {
    let age_ms = now.expiry_ms.saturating_sub(stored.started_ms).max(0);
    now.monotonic_ms + i64::from(stored.timeout_ms).saturating_sub(age_ms).max(0)
}
