//! Counts a producer's acknowledged records, and their latencies.

use super::shared::{AckedRecords, ThreadCounters};

/// `T` holds the time at which each record was due.
pub(super) struct AckedBatch<T> {
    pub partition: usize,
    pub base_offset: Option<i64>,
    pub due_us: T,
}

impl AckedRecords {
    pub(super) fn count(
        &mut self,
        batch: &AckedBatch<impl AsRef<[u64]>>,
        now_us: u64,
        counters: &mut ThreadCounters,
    ) {
        let due_us = batch.due_us.as_ref();
        self.acked[batch.partition] += due_us.len() as u64;
        if let Some(base_offset) = batch.base_offset {
            let end = &mut self.ends[batch.partition];
            *end = base_offset.saturating_add(due_us.len() as i64).max(*end);
        }
        counters.totals.acked += due_us.len() as u64;
        for run in due_us.chunk_by(|a, b| a == b) {
            if run[0] >= counters.counted_from_us {
                let latency_us = now_us.saturating_sub(run[0]);
                (counters.latencies.produce).saturating_record_n(latency_us, run.len() as u64);
            }
        }
    }
}
