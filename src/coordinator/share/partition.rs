//! One share group's view of one partition: which records are available, who holds which, and which
//! are finished. No I/O.
//!
//! Every change takes effect at once, and is queued to be stored. Acquisitions are not stored, so a new
//! leader knows no locks.

use std::ops::Range;

use super::spans::{Holder, Lock, Span, Spans};
use super::state::DeliveryState::{self, Acknowledged, Archived, Archiving, Available};
use super::state::{ShareState, StateBatch, push_joined};
use crate::config::ShareConfig;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset};

const GAP: i8 = 0;
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const RENEW: i8 = 4;
/// How far the rest of one batch may go beyond the limit on locks. Each record can need a span.
const MAX_OVERRUN: i64 = 10_000;

/// A stored batch, as far as deliveries depend on it.
#[derive(Clone, Debug)]
pub struct LogBatch {
    pub offsets: Range<Offset>,
    /// False for a transaction's marker, and for aborted records that the group must not see.
    pub is_deliverable: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct AcquireLimits {
    pub max_records: i64,
    /// The length at which the next batch begins a new range in the response.
    pub batch_size: i64,
    /// Whether `max_records` is kept to even inside a batch.
    pub is_exact: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acquired {
    pub offsets: Range<Offset>,
    pub deliveries: i16,
}

/// As on the wire: one type for all its offsets, or one for each.
#[derive(Clone, Debug)]
pub struct Acknowledgement {
    pub first: Offset,
    pub last: Offset,
    pub types: Vec<i8>,
}

impl Acknowledgement {
    /// Checks what needs no state. Only a request that says so may renew.
    pub fn check_all(all: &[Self], may_renew: bool) -> Result<(), ErrorCode> {
        let (mut previous, highest) = (Offset(-1), if may_renew { RENEW } else { REJECT });
        for Self { first, last, types } in all {
            let is_valid = (previous..=*last).contains(first)
                && first.0 >= 0
                && last.0 < i64::MAX
                && (types.len() == 1 || types.len() as i64 - 1 == *last - *first)
                && types.iter().all(|kind| (GAP..=highest).contains(kind));
            is_valid.then_some(()).ok_or(ErrorCode::InvalidRequest)?;
            previous = *last;
        }
        Ok(())
    }

    /// The runs of one type, without the offsets below `start`.
    fn runs_from(&self, start: Offset) -> impl Iterator<Item = (Range<Offset>, i8)> {
        let mut next = self.first.max(start);
        let types = match &self.types[..] {
            _ if next > self.last => &[],
            one @ [_] => one,
            each => &each[(next - self.first) as usize..],
        };
        types.chunk_by(|a, b| a == b).map(move |run| {
            let end = if types.len() == 1 {
                self.last + 1
            } else {
                next + run.len() as i64
            };
            (std::mem::replace(&mut next, end)..end, run[0])
        })
    }
}

/// Why acknowledgements were refused, with Kafka's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckError(pub ErrorCode, pub Option<&'static str>);

impl From<ErrorCode> for AckError {
    fn from(code: ErrorCode) -> Self {
        Self(code, None)
    }
}

/// Records that wait to be reported to the dead-letter topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    pub offsets: Range<Offset>,
    pub deliveries: i16,
    /// Otherwise they have reached the delivery limit.
    pub was_rejected: bool,
}

pub struct SharePartition {
    pub config: ShareConfig,
    state_epoch: i32,
    leader_epoch: LeaderEpoch,
    spans: Spans,
    /// No offset below this is acquirable, and no lock ends before that time.
    acquirable_from: Offset,
    next_expiry_ms: i64,
    has_dead_letters: bool,
    /// Those rejected under this leader. The store does not say why a record is archiving.
    rejected: Vec<Range<Offset>>,
    changes: Vec<StateBatch>,
    stored_start: Offset,
}

impl SharePartition {
    /// `start` is the stored one, or where the group is to begin.
    pub fn new(stored: ShareState, start: Offset, config: ShareConfig) -> Self {
        let mut spans = Spans::starting_at(start);
        for batch in &stored.batches {
            spans.extend_to(batch.last + 1);
            spans.edit(batch.first..batch.last + 1, |_, span| {
                (span.state, span.deliveries) = (batch.state, batch.deliveries);
            });
        }
        spans.advance(start);
        Self {
            config,
            state_epoch: stored.state_epoch,
            leader_epoch: stored.leader_epoch,
            spans,
            acquirable_from: start,
            next_expiry_ms: i64::MAX,
            has_dead_letters: stored.batches.iter().any(|it| it.state == Archiving),
            rejected: Vec::new(),
            changes: Vec::new(),
            stored_start: stored.start,
        }
    }

    /// Retention does not wait for a queue.
    pub fn follow_log_start(&mut self, log_start: Offset) {
        if log_start > self.spans.start() {
            self.spans.advance(log_start);
        }
    }

    fn room(&self) -> i64 {
        i64::from(self.config.max_record_locks) - (self.spans.end() - self.spans.start())
    }

    /// The first offset below `log_end` that could be acquired now.
    pub fn next_acquirable(&mut self, log_end: Offset) -> Option<Offset> {
        let end = self.spans.end();
        let first = (self.spans.within(self.acquirable_from..end)).find(|it| it.1.is_acquirable());
        self.acquirable_from = first.map_or(end, |(offsets, _)| offsets.start);
        Some(self.acquirable_from)
            .filter(|first| *first < log_end && (*first < end || self.room() > 0))
    }

    /// Locks records of `batches`, which must follow each other in the log from
    /// [`Self::next_acquirable`] on. Gives them, and the indexes of the batches that have them.
    pub fn acquire(
        &mut self,
        holder: &Holder,
        from: Offset,
        batches: &[LogBatch],
        limits: AcquireLimits,
        now_ms: i64,
    ) -> (Vec<Acquired>, Range<usize>) {
        let (holder, until_ms) = (
            holder.clone(),
            now_ms + i64::from(self.config.lock_duration_ms),
        );
        let lock = Lock { holder, until_ms };
        let (mut acquired, mut used, mut next) = (Vec::<Acquired>::new(), 0..0, from);
        let mut left = limits.max_records;
        for (
            index,
            LogBatch {
                offsets,
                is_deliverable,
            },
        ) in batches.iter().enumerate()
        {
            self.skip(
                next..if *is_deliverable {
                    offsets.start
                } else {
                    offsets.end
                },
            );
            next = offsets.end;
            if !is_deliverable {
                continue;
            }
            let most = if limits.is_exact { left } else { i64::MAX };
            let (taken, is_last) =
                self.choose(offsets.clone(), most, acquired.is_empty(), limits.is_exact);
            if !taken.is_empty() {
                used = if acquired.is_empty() {
                    index
                } else {
                    used.start
                }..index + 1;
            }
            let must_stop = is_last || taken.is_empty() && !acquired.is_empty();
            for Acquired {
                offsets,
                deliveries,
            } in taken
            {
                left -= offsets.end - offsets.start;
                self.spans.edit(offsets.clone(), |_, span| {
                    (span.deliveries, span.lock) = (deliveries, Some(lock.clone()));
                });
                match acquired.last_mut() {
                    Some(last)
                        if (last.offsets.end, last.deliveries) == (offsets.start, deliveries)
                            && last.offsets.end - last.offsets.start < limits.batch_size =>
                    {
                        last.offsets.end = offsets.end;
                    }
                    _ => acquired.push(Acquired {
                        offsets,
                        deliveries,
                    }),
                }
                self.next_expiry_ms = self.next_expiry_ms.min(until_ms);
            }
            if must_stop || left <= 0 {
                break;
            }
        }
        (acquired, used)
    }

    /// At most `left` records of one batch, and whether no later batch may follow them.
    fn choose(
        &mut self,
        batch: Range<Offset>,
        mut left: i64,
        is_first: bool,
        is_exact: bool,
    ) -> (Vec<Acquired>, bool) {
        let (room, end) = (self.room(), self.spans.end());
        if room > 0 && batch.start <= end {
            self.spans.extend_to(if is_exact {
                batch.end.min(end + room.min(left))
            } else {
                batch.end.min(end + room + MAX_OVERRUN)
            });
        }
        // A record that keeps failing is sent with ever fewer others, so as not to take them along.
        let limit = self.config.delivery_limit;
        let suspect_from = (limit / 2 + limit % 2).max(2);
        let mut taken = Vec::new();
        for (offsets, span) in self
            .spans
            .within(batch.clone())
            .filter(|it| it.1.is_acquirable())
        {
            let is_suspect = span.deliveries >= suspect_from;
            if left <= 0 || is_suspect && !(is_first && taken.is_empty()) {
                return (taken, true);
            }
            let count = match offsets.end - offsets.start {
                _ if is_suspect && span.deliveries >= limit - 1 => 1,
                all if is_suspect => (all / 2).max(1),
                all => all,
            };
            taken.push(Acquired {
                offsets: offsets.start..offsets.start + count.min(left),
                deliveries: span.deliveries.saturating_add(1),
            });
            left -= count;
            if is_suspect {
                return (taken, true);
            }
        }
        (taken, self.spans.end() < batch.end)
    }

    /// Archives offsets that have no record to deliver, unless they lie beyond a gap in the spans.
    pub fn skip(&mut self, offsets: Range<Offset>) {
        if offsets.is_empty() || offsets.start > self.spans.end() {
            return;
        }
        self.spans.extend_to(offsets.end);
        self.settle(offsets, |span| span.is_acquirable().then_some(Archived));
    }

    /// Gives the spans for which `decide` has a state that state, and unlocks them.
    fn settle(&mut self, offsets: Range<Offset>, decide: impl Fn(&Span) -> Option<DeliveryState>) {
        let given_up = self.given_up();
        self.spans.edit(offsets, |offsets, span| {
            let Some(state) = decide(span) else { return };
            span.lock = None;
            span.state = match state {
                Available if span.deliveries >= self.config.delivery_limit => given_up,
                state => state,
            };
            if span.state == Available {
                self.acquirable_from = self.acquirable_from.min(offsets.start);
            }
            self.has_dead_letters |= span.state == Archiving;
            let (first, last, state, deliveries) =
                (offsets.start, offsets.end + -1, span.state, span.deliveries);
            push_joined(
                &mut self.changes,
                StateBatch {
                    first,
                    last,
                    state,
                    deliveries,
                },
            );
        });
        self.spans.advance(self.spans.start());
    }

    fn given_up(&self) -> DeliveryState {
        self.config
            .dead_letter_topic
            .as_ref()
            .map_or(Archived, |_| Archiving)
    }

    /// Applies all of them or none. They must have passed [`Acknowledgement::check_all`]. Offsets below
    /// the start are ignored.
    pub fn acknowledge(
        &mut self,
        member: &str,
        all: &[Acknowledgement],
        now_ms: i64,
    ) -> Result<(), AckError> {
        let refusal = |problem| Err(AckError(ErrorCode::InvalidRecordState, Some(problem)));
        let mut checked_below = self.spans.start();
        for ack in all.iter().filter(|it| it.last >= self.spans.start()) {
            if !self.config.allows_renewal && ack.types.contains(&RENEW) {
                return refusal("The group does not allow locks to be renewed.");
            }
            if self.spans.start() == self.spans.end() {
                return refusal("No record is acquired.");
            }
            if ack.last >= self.spans.end() {
                let problem = "The offsets go beyond the records that were acquired.";
                return Err(AckError(ErrorCode::InvalidRequest, Some(problem)));
            }
            if ack.first.max(self.spans.start()) < checked_below {
                return refusal("A record is acknowledged twice.");
            }
            checked_below = ack.last + 1;
            for (_, span) in self.spans.within(ack.first..checked_below) {
                match &span.lock {
                    None => return refusal("The record is not acquired."),
                    Some(lock) if *lock.holder.member != *member => {
                        return refusal("Another member holds the record.");
                    }
                    Some(_) => {}
                }
            }
        }
        let (start, until_ms) = (
            self.spans.start(),
            now_ms + i64::from(self.config.lock_duration_ms),
        );
        for (offsets, kind) in all.iter().flat_map(|it| it.runs_from(start)) {
            let state = match kind {
                GAP => Archived,
                ACCEPT => Acknowledged,
                RELEASE => Available,
                REJECT => self.given_up(),
                _ => {
                    let renew = |lock: &mut Lock| lock.until_ms = until_ms;
                    self.spans
                        .edit(offsets, |_, span| span.lock.iter_mut().for_each(renew));
                    self.next_expiry_ms = self.next_expiry_ms.min(until_ms);
                    continue;
                }
            };
            if state == Archiving && offsets.end > self.spans.start() {
                self.rejected.push(offsets.clone());
            }
            self.settle(offsets, |_| Some(state));
        }
        Ok(())
    }

    fn release_where(&mut self, is_released: impl Fn(&Lock) -> bool) {
        let all = self.spans.start()..self.spans.end();
        self.settle(all.clone(), |span| {
            span.lock
                .as_ref()
                .filter(|it| is_released(it))
                .map(|_| Available)
        });
        let locks = self.spans.within(all).filter_map(|it| it.1.lock.as_ref());
        self.next_expiry_ms = locks.map(|lock| lock.until_ms).min().unwrap_or(i64::MAX);
    }

    /// Its share session has ended.
    pub fn release(&mut self, holder: &Holder) {
        self.release_where(|lock| lock.holder == *holder);
    }

    /// When to call [`Self::expire`].
    pub fn next_expiry_ms(&self) -> i64 {
        self.next_expiry_ms
    }

    pub fn expire(&mut self, now_ms: i64) {
        if self.next_expiry_ms <= now_ms {
            self.release_where(|lock| lock.until_ms <= now_ms);
        }
    }

    /// The first records that are archiving. They stay so until [`Self::archive`].
    pub fn next_dead_letter(&mut self) -> Option<DeadLetter> {
        let all = self.spans.start()..self.spans.end();
        let found = self
            .has_dead_letters
            .then(|| self.spans.within(all).find(|it| it.1.state == Archiving));
        let Some((mut offsets, span)) = found.flatten() else {
            self.has_dead_letters = false;
            self.rejected.clear();
            return None;
        };
        self.rejected.retain(|it| it.end > offsets.start);
        let rejected = self.rejected.iter().min_by_key(|it| it.start);
        let was_rejected = rejected.is_some_and(|it| it.start <= offsets.start);
        if let Some(rejected) = rejected {
            offsets.end = offsets.end.min(if was_rejected {
                rejected.end
            } else {
                rejected.start
            });
        }
        Some(DeadLetter {
            offsets,
            deliveries: span.deliveries,
            was_rejected: was_rejected || span.deliveries < self.config.delivery_limit,
        })
    }

    pub fn archive(&mut self, offsets: Range<Offset>) {
        self.settle(offsets, |span| {
            (span.state == Archiving).then_some(Archived)
        });
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty() || self.stored_start != self.spans.start()
    }

    /// What has changed since the last call. The caller must keep trying to store it.
    pub fn take_changes(&mut self) -> ShareState {
        let (start, mut batches) = (self.spans.start(), std::mem::take(&mut self.changes));
        batches.retain(|batch| batch.last >= start);
        self.stored_start = start;
        ShareState {
            state_epoch: self.state_epoch,
            leader_epoch: self.leader_epoch,
            start,
            batches,
        }
    }
}
