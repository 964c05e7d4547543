//! The state of a log in the form in which Kafka takes it over.

use super::Log;
use crate::protocol::Offset;
use crate::runtime::Disk;
use crate::storage::producers::Producer;
use crate::storage::snapshot::{self, SnapshotEntry};

/// A batch that is followed by about this many bytes is no longer in flight.
const IN_FLIGHT_BYTES: u64 = 64 << 20;

impl<D: Disk> Log<D> {
    /// The contents of `leader-epoch-checkpoint`.
    pub(in crate::storage) fn epochs_text(&self) -> String {
        self.state.borrow().epochs.to_text()
    }

    /// Where Kafka's newest producer snapshot must be.
    ///
    /// A producer may retry any of its last five batches. A snapshot holds only the last, so Kafka
    /// must find the others by replaying the log after it.
    pub(in crate::storage) fn kafkas_snapshot_offset(&self) -> Offset {
        let state = self.state.borrow();
        let bytes_per_offset = self.size_bytes() / (state.end - state.start).max(1).unsigned_abs();
        let window = (IN_FLIGHT_BYTES / bytes_per_offset.max(1)).cast_signed();
        let in_flight = state.start.max(state.end + -window)..state.end;
        let producers = state.producers.by_id.values();
        let earlier = producers.flat_map(|producer| producer.batches.iter().rev().skip(1));
        let bases = earlier.map(|batch| batch.base_offset);
        match bases.filter(|base| in_flight.contains(base)).min() {
            // Kafka discards a snapshot that is inside a closed segment.
            Some(first) if first < state.active.segment.base => state.segment_with(first).0.base,
            first => first.unwrap_or(state.end),
        }
    }

    /// A producer snapshot from which a replay of the batches from `offset` on gives the present state.
    pub(in crate::storage) fn snapshot_before(&self, offset: Offset) -> Vec<SnapshotEntry> {
        let state = self.state.borrow();
        let mut producers = state.producers.clone();
        producers.by_id.values_mut().for_each(|producer| {
            producer.batches.retain(|batch| batch.base_offset < offset);
            producer.transaction_start.take_if(|start| *start >= offset);
        });
        // Kafka may rebuild its `.txnindex` from here, for which a transaction that was later
        // committed does not matter.
        let aborted = state.transactions.aborted_from(offset);
        for aborted in aborted.filter(|aborted| aborted.first_offset < offset) {
            if let Some(producer) = producers.by_id.get_mut(&aborted.producer_id) {
                producer.transaction_start = Some(aborted.first_offset);
            }
        }
        let entry = |(id, producer): (&_, &Producer)| {
            let is_known = !producer.batches.is_empty()
                || producer.transaction_start.is_some()
                || state.producers.by_id[id].batches.is_empty();
            let timestamp_ms = state.producers.by_id[id]
                .last_write()
                .filter(|_| is_known)?
                .1;
            Some(SnapshotEntry {
                timestamp_ms,
                ..snapshot::entry(*id, producer)
            })
        };
        let mut entries = Vec::from_iter(producers.by_id.iter().filter_map(entry));
        entries.sort_unstable_by_key(|entry| entry.producer_id);
        entries
    }
}
