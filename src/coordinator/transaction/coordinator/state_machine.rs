//! The transaction coordinator's side of the contract with its host: loading, timers and writes.

use std::error::Error;

use super::markers::MarkerProgress;
use super::{AfterTransactionWrite, TransactionCoordinator, TransactionWrite, timeout_at_ms};
use crate::config::BrokerConfig;
use crate::coordinator::transaction::record::{self, TransactionMetadata, TransactionState};
use crate::coordinator::{Now, StateMachine, WriteBatch, answer, error_for_client};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::batch::{Batch, HEADER_BYTES};
use crate::protocol::fields::EncodedRecord;
use crate::protocol::{ErrorCode, LeaderEpoch};

const WRITE_TIMEOUT_MS: i32 = 5000;

impl StateMachine for TransactionCoordinator {
    const TOPIC: &str = TRANSACTIONS_TOPIC;

    fn new(config: &BrokerConfig, epoch: LeaderEpoch, _: u64) -> Self {
        Self::with_settings(config.into(), epoch)
    }

    fn write_timeout_ms(_: &BrokerConfig) -> i32 {
        WRITE_TIMEOUT_MS
    }

    fn replay_batch(
        &mut self,
        batch: &Batch<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Box<dyn Error>> {
        // An operator's tool can write a marker to any partition.
        if batch.header.is_control() {
            return Ok(());
        }
        for record in batch.records(scratch)? {
            let record = record?;
            match record::decode(record.key.unwrap_or_default(), record.value)? {
                (id, None) => drop(self.entries.remove(&id)),
                (id, stored) => self.entries.entry(id).or_default().stored = stored,
            }
        }
        Ok(())
    }

    fn set_max_batch_bytes(&mut self, max_batch_bytes: usize) {
        self.max_batch_bytes = max_batch_bytes;
    }

    /// Resumes sending the markers of transactions in PrepareCommit or PrepareAbort.
    fn start(&mut self, now: Now<'_>) {
        self.timeout_check_ms = now.monotonic_ms + self.settings.timeout_check_interval_ms;
        self.expiration_check_ms = now.monotonic_ms + self.settings.expiration_check_interval_ms;
        let mut ending = Vec::new();
        for (id, entry) in &mut self.entries {
            let Some(stored) = &entry.stored else {
                continue;
            };
            entry.timeout_at_ms = timeout_at_ms(stored, now);
            if stored.state.is_ending() {
                entry.marker_progress = MarkerProgress::resumed(stored);
                ending.push(id.clone());
            }
        }
        ending.iter().for_each(|id| self.advance(id, now));
    }

    fn deadline_ms(&self) -> i64 {
        let first = self.timers.first().map_or(i64::MAX, |(due_ms, _)| *due_ms);
        first.min(self.timeout_check_ms.min(self.expiration_check_ms))
    }

    fn tick(&mut self, now: Now<'_>) {
        while let Some((due_ms, id)) = self.timers.first().cloned()
            && due_ms <= now.monotonic_ms
        {
            self.timers.pop_first();
            self.advance(&id, now);
        }
        if self.timeout_check_ms <= now.monotonic_ms {
            self.timeout_check_ms = now.monotonic_ms + self.settings.timeout_check_interval_ms;
            self.sweep(now, |stored, timeout_at_ms| {
                let has_timed_out =
                    stored.state == TransactionState::Ongoing && timeout_at_ms <= now.monotonic_ms;
                has_timed_out.then(|| Some(stored.fenced(Some(stored.producer))))
            });
        }
        if self.expiration_check_ms <= now.monotonic_ms {
            self.expiration_check_ms =
                now.monotonic_ms + self.settings.expiration_check_interval_ms;
            let cutoff_ms = now.expiry_ms - self.settings.id_expiration_ms;
            self.sweep(now, |stored, _| {
                stored.is_idle_since(cutoff_ms).then_some(None)
            });
        }
    }

    fn has_batch(&self) -> bool {
        self.in_flight == 0 && !self.writes.is_empty()
    }

    fn take_batch(&mut self) -> Option<WriteBatch> {
        let first = self.writes.front().filter(|_| self.in_flight == 0)?;
        let first = first.id.clone();
        let (mut batch, mut batch_bytes) = (Vec::new(), HEADER_BYTES);
        for write in &mut self.writes {
            batch_bytes += write.record.as_ref().map_or(0, EncodedRecord::bound_bytes);
            if !batch.is_empty() && batch_bytes > self.max_batch_bytes {
                break;
            }
            batch.extend(write.record.take());
            self.in_flight += 1;
        }
        if batch.is_empty() {
            // Only verifications are queued, so rewriting the stored state is harmless.
            batch.extend(record::encode(&first, self.describe(&first)).ok());
        }
        Some(WriteBatch::Plain(batch))
    }

    fn batch_ended(&mut self, outcome: Result<(), ErrorCode>, now: Now<'_>) {
        let outcome = outcome.map_err(error_for_client);
        let ended = std::mem::take(&mut self.in_flight);
        for TransactionWrite { id, then, .. } in self.writes.drain(..ended).collect::<Vec<_>>() {
            match then {
                AfterTransactionWrite::Nothing => {}
                AfterTransactionWrite::Verify(found, reply) => {
                    answer(reply, outcome.map(|()| found))
                }
                AfterTransactionWrite::Update(next, reply) => {
                    let client_producer = next.as_ref().map(TransactionMetadata::client_producer);
                    if let Some((reply, client_producer)) = reply.zip(client_producer) {
                        answer(reply, outcome.map(|()| client_producer));
                    }
                    self.write_ended(&id, outcome.map(|()| next), now);
                }
            }
        }
    }
}
