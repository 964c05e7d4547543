//! All transactional ids of one partition of `__transaction_state`: the order of their requests and
//! writes, and their timeouts.
//!
//! An id's state changes when the log acknowledges its record, so nothing is ever rolled back.
//! While a write or markers are in flight, the id's requests are deferred. Most clients thus never
//! see CONCURRENT_TRANSACTIONS, after which they would back off for much longer.

pub(super) mod eviction;
mod markers;
mod state_machine;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kafka_protocol::protocol::StrBytes;

use self::markers::MarkerProgress;
pub use self::markers::PendingMarkers;
use super::record::{self, TransactionMetadata, TransactionState};
use super::rules::{self, Transition};
use super::{TopicPartitionSet, TransactionRequest, TransactionSettings};
use crate::coordinator::{CoordinatorEvent, Now, ProducerIdAndEpoch, ReplySender, answer, own};
use crate::log_text::shortened;
use crate::log_throttle::warn_throttled;
use crate::protocol::batch::HEADER_BYTES;
use crate::protocol::fields::EncodedRecord;
use crate::protocol::{ErrorCode, LeaderEpoch};

/// How long a request may be deferred. It blocks the requests behind it on its connection.
pub(super) const MAX_DEFER_MS: i64 = 250;

/// Returns the id and epoch that the producer continues with.
type ProducerReply = ReplySender<ProducerIdAndEpoch>;

struct DeferredRequest {
    request: TransactionRequest,
    reply: ProducerReply,
    until_ms: i64,
}

#[derive(Default)]
struct TransactionalIdEntry {
    /// `None` until the id's first record is stored.
    stored: Option<TransactionMetadata>,
    is_writing: bool,
    deferred: VecDeque<DeferredRequest>,
    /// When an ongoing transaction times out, on the monotonic clock.
    timeout_at_ms: i64,
    marker_progress: MarkerProgress,
}

/// The action to run when a write completes or fails.
enum AfterTransactionWrite {
    Nothing,
    /// The id moves to this state, or is deleted.
    Update(Option<TransactionMetadata>, Option<ProducerReply>),
    /// A verification, which has no record of its own and waits for any batch.
    Verify(Vec<bool>, ReplySender<Vec<bool>>),
}

struct TransactionWrite {
    id: StrBytes,
    record: Option<EncodedRecord>,
    then: AfterTransactionWrite,
}

/// Coordinates the transactional ids of one partition. Its `StateMachine` implementation gives the
/// order of calls. The host must also call `take_markers` after every event.
pub struct TransactionCoordinator {
    settings: TransactionSettings,
    leader_epoch: LeaderEpoch,
    entries: BTreeMap<StrBytes, TransactionalIdEntry>,
    /// When to revisit an id's deferred requests and markers. Entries may be stale.
    timers: BTreeSet<(i64, StrBytes)>,
    timeout_check_ms: i64,
    expiration_check_ms: i64,
    next_eviction_ms: i64,
    writes: VecDeque<TransactionWrite>,
    /// The number of writes at the front of `writes` that are in the batch in flight.
    in_flight: usize,
    max_batch_bytes: usize,
    markers: Vec<PendingMarkers>,
    events: Vec<CoordinatorEvent>,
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
            events: Vec::new(),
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
        let limit = self.settings.max_ids;
        let is_init = matches!(request, TransactionRequest::Init { .. });
        if is_init && !self.entries.contains_key(id) && !self.evict_if_full(now) {
            warn_throttled!(
                "refused a new transactional id: max.transactional.ids.per.partition is {limit}"
            );
            return answer(reply, Err(ErrorCode::PolicyViolation));
        }
        let (id, until_ms) = (own(id), now.monotonic_ms + MAX_DEFER_MS);
        let deferred = DeferredRequest {
            request,
            reply,
            until_ms,
        };
        let entry = self.entries.entry(id.clone()).or_default();
        entry.deferred.push_back(deferred);
        self.advance(&id, now);
        if self
            .entries
            .get(&id)
            .is_some_and(|it| !it.deferred.is_empty())
        {
            self.timers.insert((until_ms, id));
        }
    }

    /// Says for each of `partitions` whether it is in the producer's ongoing transaction.
    ///
    /// A positive answer waits for a write, which proves that this coordinator still leads. A
    /// deposed coordinator could otherwise admit a late batch to a partition whose marker its
    /// successor has written, leaving a hanging transaction.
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
            Ok(found) if found.contains(&true) => self.writes.push_back(TransactionWrite {
                id: own(id),
                record: None,
                then: AfterTransactionWrite::Verify(found, reply),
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

    /// What has happened since the last call.
    pub fn take_events(&mut self) -> Vec<CoordinatorEvent> {
        std::mem::take(&mut self.events)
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
                    Some(next) if Some(next.state) == before => {
                        entry.marker_progress.late_markers_fenced()
                    }
                    Some(next) if next.state.is_ending() => {
                        self.events.push(match next.state {
                            TransactionState::PrepareCommit => {
                                CoordinatorEvent::TransactionCommitted
                            }
                            _ => CoordinatorEvent::TransactionAborted,
                        });
                        entry.marker_progress = MarkerProgress::new(next)
                    }
                    Some(next) => entry.timeout_at_ms = timeout_at_ms(next, now),
                    None => {}
                }
                entry.stored = next;
            }
            // The deferred requests would only retry the same write, so they fail too.
            Err(code) => {
                (entry.deferred.drain(..)).for_each(|deferred| answer(deferred.reply, Err(code)));
                if entry.stored.as_ref().is_some_and(|it| it.state.is_ending()) {
                    self.timers
                        .insert((entry.marker_progress.back_off(now), id.clone()));
                }
            }
        }
        self.advance(id, now);
    }

    /// Sends the id's markers and evaluates its deferred requests, as far as possible now.
    fn advance(&mut self, id: &StrBytes, now: Now<'_>) {
        self.advance_markers(id, now);
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        let mut waiting = VecDeque::new();
        for deferred in std::mem::take(&mut entry.deferred) {
            let step = match self.entries.get(id) {
                Some(entry) if entry.is_writing => Ok(Transition::Wait),
                _ => rules::decide(self.describe(id), &deferred.request, now.wall_ms),
            };
            match step {
                Err(code) => answer(deferred.reply, Err(code)),
                Ok(Transition::Done(producer)) => answer(deferred.reply, Ok(producer)),
                Ok(Transition::Store(next)) => {
                    self.store(id, Some(next), Some(deferred.reply), now)
                }
                Ok(Transition::Abort(next)) => {
                    self.store(id, Some(next), None, now);
                    waiting.push_back(deferred);
                }
                Ok(Transition::Wait) => waiting.push_back(deferred),
            }
        }
        while let Some(deferred) =
            waiting.pop_front_if(|deferred| deferred.until_ms <= now.monotonic_ms)
        {
            answer(deferred.reply, Err(ErrorCode::ConcurrentTransactions));
        }
        match self.entries.get_mut(id) {
            Some(entry) if entry.stored.is_some() || entry.is_writing => entry.deferred = waiting,
            _ => drop(self.entries.remove(id)),
        }
    }

    /// Applies `change` to each id that has no write in flight, and stores the results.
    fn sweep(
        &mut self,
        now: Now<'_>,
        change: impl Fn(&TransactionMetadata, i64) -> Option<Option<TransactionMetadata>>,
    ) {
        let idle = self.entries.iter().filter(|(_, entry)| !entry.is_writing);
        let changes = idle.filter_map(|(id, entry)| {
            let next = change(entry.stored.as_ref()?, entry.timeout_at_ms)?;
            Some((id.clone(), next))
        });
        for (id, next) in changes.collect::<Vec<_>>() {
            if next.is_some() {
                tracing::info!(
                    transactional_id = &*shortened(&id),
                    "aborting a transaction that has timed out"
                );
                self.events.push(CoordinatorEvent::TransactionTimedOut);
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
                let (id, then) = (id.clone(), AfterTransactionWrite::Update(next, reply));
                self.writes.push_back(TransactionWrite { id, record, then });
            }
            _ => {
                tracing::warn!(
                    transactional_id = &*shortened(id),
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

/// When a transaction times out, on the monotonic clock. The time left never exceeds the timeout,
/// even if the wall clock stepped back or another broker stored the start time.
fn timeout_at_ms(stored: &TransactionMetadata, now: Now<'_>) -> i64 {
    let age_ms = now.expiry_ms.saturating_sub(stored.started_ms).max(0);
    now.monotonic_ms + i64::from(stored.timeout_ms).saturating_sub(age_ms).max(0)
}
