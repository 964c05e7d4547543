//! Sends the marker of a committed or aborted transaction to each of its partitions.
//!
//! A marker whose response was lost may still arrive, even during the producer's next transaction,
//! which it would wrongly end. So before resending after a lost response, the coordinator stores a
//! higher coordinator epoch for the producer's markers. The partition then rejects the late marker.

use kafka_protocol::protocol::StrBytes;

use super::{AfterTransactionWrite, TransactionCoordinator, TransactionWrite};
use crate::coordinator::Now;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::coordinator::transaction::record::{self, TransactionMetadata, TransactionState};
use crate::log_text::shortened;
use crate::protocol::ErrorCode;
use crate::protocol::batch::Marker;
use crate::safety_rule::SafetyRule;

const MIN_BACKOFF_MS: i64 = 5;
const MAX_BACKOFF_MS: i64 = 250;

/// One transaction's marker, and the partitions that are to get it.
#[derive(Clone, Debug)]
pub struct PendingMarkers {
    pub id: StrBytes,
    pub marker: Marker,
    pub partitions: TopicPartitionSet,
}

#[derive(Default)]
pub(super) struct MarkerProgress {
    /// The partitions whose marker is neither written nor in flight.
    unsent: TopicPartitionSet,
    in_flight: usize,
    may_have_late_markers: bool,
    backoff_ms: i64,
    retry_at_ms: i64,
}

impl MarkerProgress {
    pub fn new(ending: &TransactionMetadata) -> Self {
        Self {
            unsent: ending.partitions.clone(),
            ..Self::default()
        }
    }

    /// After a load, markers of the previous coordinator may still be in flight.
    pub fn resumed(ending: &TransactionMetadata) -> Self {
        Self {
            may_have_late_markers: true,
            ..Self::new(ending)
        }
    }

    /// Call once a coordinator epoch above that of every marker sent so far is stored.
    pub fn late_markers_fenced(&mut self) {
        self.may_have_late_markers = false;
    }

    /// Starts an exponential backoff unless one is running, and returns its end.
    pub fn back_off(&mut self, now: Now<'_>) -> i64 {
        if self.retry_at_ms <= now.monotonic_ms {
            self.backoff_ms = (self.backoff_ms * 2).clamp(MIN_BACKOFF_MS, MAX_BACKOFF_MS);
            self.retry_at_ms = now.monotonic_ms + self.backoff_ms;
        }
        self.retry_at_ms
    }
}

impl TransactionCoordinator {
    /// The markers to send. The host must call `marker_ended` once for each of their partitions.
    pub fn take_markers(&mut self) -> Vec<PendingMarkers> {
        std::mem::take(&mut self.markers)
    }

    /// `NetworkException` means that the marker was sent and got no response. Any other error must
    /// mean that the marker is already in the partition's log or append queue, or will never get
    /// there.
    pub fn marker_ended(
        &mut self,
        id: &StrBytes,
        partition: (StrBytes, i32),
        outcome: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        let Some(marker_progress) = self
            .entries
            .get_mut(id)
            .map(|entry| &mut entry.marker_progress)
        else {
            return;
        };
        marker_progress.in_flight = marker_progress.in_flight.saturating_sub(1);
        // The topic was deleted, and perhaps re-created with fewer partitions.
        let is_too_small = |(_, count)| count <= partition.1 as usize;
        match outcome {
            Ok(()) => {}
            Err(_) if now.topics.find(&partition.0).is_none_or(is_too_small) => {}
            // The write that bumped the epoch in that partition found no open transaction.
            Err(ErrorCode::InvalidProducerEpoch) => tracing::warn!(
                transactional_id = &*shortened(id),
                "{}-{} knows a later epoch of this producer, and gets no marker",
                partition.0,
                partition.1
            ),
            Err(code) => {
                // A coordinator that was rightly fenced cannot store a higher epoch.
                marker_progress.may_have_late_markers |= matches!(
                    code,
                    ErrorCode::NetworkException | ErrorCode::TransactionCoordinatorFenced
                ) && SafetyRule::MarkerFencing.holds();
                marker_progress.unsent.insert(partition);
                self.timers
                    .insert((marker_progress.back_off(now), id.clone()));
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
        let marker_progress = &mut entry.marker_progress;
        // One round of markers at a time, so that no old-epoch marker can lose its response after
        // the next epoch is stored.
        if marker_progress.in_flight > 0 || now.monotonic_ms < marker_progress.retry_at_ms {
            return;
        }
        if marker_progress.unsent.is_empty() {
            // No request waits for this record. If it is lost, the next coordinator only repeats
            // the markers, because a new transaction needs a later record.
            stored.complete(now.wall_ms);
            self.writes.push_back(TransactionWrite {
                id: id.clone(),
                record: record::encode(id, Some(stored)).ok(),
                then: AfterTransactionWrite::Nothing,
            });
        } else if marker_progress.may_have_late_markers {
            let mut next = stored.clone();
            next.marker_epoch = next.marker_epoch.saturating_add(1);
            self.store(id, Some(next), None, now);
        } else {
            marker_progress.in_flight = marker_progress.unsent.len();
            self.markers.push(PendingMarkers {
                id: id.clone(),
                marker: Marker {
                    producer_id: stored.producer.id,
                    producer_epoch: stored.producer.epoch,
                    coordinator_epoch: stored.marker_epoch,
                    commit: stored.state == TransactionState::PrepareCommit,
                    bumps_epoch: false,
                },
                partitions: std::mem::take(&mut marker_progress.unsent),
            });
        }
    }
}
