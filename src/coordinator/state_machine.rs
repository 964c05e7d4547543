//! The contract between a coordinator and the host that runs it.

use std::error::Error;

use super::{Now, WriteBatch};
use crate::config::BrokerConfig;
use crate::protocol::batch::Batch;
use crate::protocol::{ErrorCode, LeaderEpoch};

/// The coordinator of one partition of an internal topic, for one leader epoch.
///
/// The host calls `new`, then `replay_batch` for each batch of the log, then `start`. After that,
/// any call may queue a batch or move the deadline, so the host checks `has_batch` and
/// `deadline_ms` after each.
///
/// An implementation is deterministic: the same seed and the same calls give the same replies and
/// batches. It reads no clock, and nothing that it emits depends on the order of a hash map.
pub trait StateMachine: Sized + 'static {
    /// The internal topic that stores the state.
    const TOPIC: &str;

    /// `seed` is the only source of randomness. Member ids derive from it, so it must differ from
    /// one load to the next.
    fn new(config: &BrokerConfig, epoch: LeaderEpoch, seed: u64) -> Self;

    /// How long a write waits for the ISR.
    fn write_timeout_ms(config: &BrokerConfig) -> i32;

    /// Applies the log's next batch while loading. `scratch` is a buffer for decompression.
    fn replay_batch(
        &mut self,
        batch: &Batch<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Box<dyn Error>>;

    /// Sets the topic's `max.message.bytes`, for later writes.
    fn set_max_batch_bytes(&mut self, max_batch_bytes: usize);

    /// Ends loading and starts the timers.
    fn start(&mut self, now: Now<'_>);

    /// When to call `tick`, on the monotonic clock.
    fn deadline_ms(&self) -> i64;

    /// Runs the timers that are due.
    fn tick(&mut self, now: Now<'_>);

    /// Whether `take_batch` would return a batch.
    fn has_batch(&self) -> bool;

    /// The next batch to append. One batch is in flight at a time, until `batch_ended`.
    fn take_batch(&mut self) -> Option<WriteBatch>;

    /// Reports the outcome of the batch in flight. An error must mean that the batch is not in the
    /// log. If the batch may be there, the host must reload the coordinator instead.
    fn batch_ended(&mut self, outcome: Result<(), ErrorCode>, now: Now<'_>);
}
