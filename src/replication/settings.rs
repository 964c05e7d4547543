//! The settings that decide when a write is acknowledged and who stays in the ISR.

#[derive(Clone, Copy, Debug)]
pub struct ReplicaSettings {
    pub flush: FlushPolicy,
    /// The effective `min.insync.replicas`, which is never above the number of replicas.
    pub min_isr: usize,
    /// `replica.lag.time.max.ms`.
    pub lag_max_ms: i64,
}

/// `flush.messages` and `flush.ms`. Transactional batches and markers wait for an fsync under any
/// policy: a power cut could otherwise lose one partition's part of a committed transaction, or the
/// marker of a transaction that the coordinator has completed.
#[derive(Clone, Copy, Debug)]
pub struct FlushPolicy {
    /// The append that brings the unsynced records to this many waits for an fsync.
    pub messages: i64,
    /// A record is synced, in the background, no later than this after it was appended.
    pub interval_ms: i64,
}

/// Which replicas must have a write before its producer is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Leader,
    All,
}
