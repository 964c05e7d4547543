//! Gets a decided transaction's marker into each of its partitions.
//!
//! A marker whose answer never came may still arrive, even during the producer's next transaction,
//! which it would end. So before any marker is sent again after that, a higher coordinator epoch is
//! stored for it. The partition then refuses the straggler.

use kafka_protocol::protocol::StrBytes;

use super::{Then, TransactionCoordinator, Write};
use crate::coordinator::Now;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::coordinator::transaction::record::{self, TransactionMetadata, TransactionState};
use crate::protocol::ErrorCode;
use crate::protocol::batch::Marker;
use crate::safety_rule::SafetyRule;

const FIRST_PAUSE_MS: i64 = 5;
const LONGEST_PAUSE_MS: i64 = 250;

/// One transaction's marker, and the partitions that are to get it.
#[derive(Clone, Debug)]
pub struct PendingMarkers {
    pub id: StrBytes,
    pub marker: Marker,
    pub partitions: TopicPartitionSet,
}

#[derive(Default)]
pub(super) struct Marking {
    /// Neither written nor on their way.
    unsent: TopicPartitionSet,
    in_flight: usize,
    may_have_stragglers: bool,
    pause_ms: i64,
    rests_until_ms: i64,
}

impl Marking {
    pub fn new(ending: &TransactionMetadata) -> Self {
        Self {
            unsent: ending.partitions.clone(),
            ..Self::default()
        }
    }

    /// Nobody knows what the last coordinator has sent.
    pub fn resumed(ending: &TransactionMetadata) -> Self {
        Self {
            may_have_stragglers: true,
            ..Self::new(ending)
        }
    }

    /// A higher epoch than that of any marker so far has been stored.
    pub fn note_fence(&mut self) {
        self.may_have_stragglers = false;
    }

    /// Begins a pause, unless one is under way, and gives its end.
    pub fn rest(&mut self, now: Now<'_>) -> i64 {
        if self.rests_until_ms <= now.monotonic_ms {
            self.pause_ms = (self.pause_ms * 2).clamp(FIRST_PAUSE_MS, LONGEST_PAUSE_MS);
            self.rests_until_ms = now.monotonic_ms + self.pause_ms;
        }
        self.rests_until_ms
    }
}

impl TransactionCoordinator {
    /// Each partition of each must be followed by one `marker_ended`.
    pub fn take_markers(&mut self) -> Vec<PendingMarkers> {
        std::mem::take(&mut self.markers)
    }

    /// `NetworkException` means that the marker was sent and not answered. After any other error it
    /// must be in the partition's log or queue already, or never get there.
    pub fn marker_ended(
        &mut self,
        id: &StrBytes,
        partition: (StrBytes, i32),
        outcome: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let Some(marking) = self.entries.get_mut(id).map(|entry| &mut entry.marking) else {
            return;
        };
        marking.in_flight = marking.in_flight.saturating_sub(1);
        // The topic has been deleted, and perhaps made again.
        let is_too_small = |(_, count)| count <= partition.1 as usize;
        match outcome {
            Ok(()) => {}
            Err(_) if now.topics.find(&partition.0).is_none_or(is_too_small) => {}
            // Whatever raised the epoch there found no transaction open.
            Err(ErrorCode::InvalidProducerEpoch) => tracing::warn!(
                transactional_id = %id,
                "{}-{} knows a later epoch of this producer, and gets no marker",
                partition.0,
                partition.1
            ),
            Err(code) => {
                // A coordinator that was rightly fenced cannot store a higher epoch.
                marking.may_have_stragglers |= matches!(
                    code,
                    ErrorCode::NetworkException | ErrorCode::TransactionCoordinatorFenced
                ) && SafetyRule::MarkerFencing.holds();
                marking.unsent.insert(partition);
                self.timers.insert((marking.rest(now), id.clone()));
            }
        }
        self.advance(id, now);
    }

    pub(super) fn advance_markers(&mut self, id: &StrBytes, now: Now<'_>) {
        let Some(entry) = self.entries.get_mut(id).filter(|it| !it.is_writing) else {
            return;
        };
        let Some(stored) = entry.stored.as_mut().filter(|it| it.state.is_ending()) else {
            return;
        };
        let marking = &mut entry.marking;
        // One round at a time, so that no marker of an old epoch is lost after the next is stored.
        if marking.in_flight > 0 || now.monotonic_ms < marking.rests_until_ms {
            return;
        }
        if marking.unsent.is_empty() {
            // Nothing waits for this record. Without it the next coordinator only repeats the
            // markers, and no transaction can begin but by a later record.
            stored.complete(now.wall_ms);
            self.writes.push_back(Write {
                id: id.clone(),
                record: record::encode(id, Some(stored)).ok(),
                then: Then::Nothing,
            });
        } else if marking.may_have_stragglers {
            let mut next = stored.clone();
            next.marker_epoch = next.marker_epoch.saturating_add(1);
            self.store(id, Some(next), None, now);
        } else {
            marking.in_flight = marking.unsent.len();
            self.markers.push(PendingMarkers {
                id: id.clone(),
                marker: Marker {
                    producer_id: stored.producer.id,
                    producer_epoch: stored.producer.epoch,
                    coordinator_epoch: stored.marker_epoch,
                    commit: stored.state == TransactionState::PrepareCommit,
                    bumps_epoch: false,
                },
                partitions: std::mem::take(&mut marking.unsent),
            });
        }
    }
}
