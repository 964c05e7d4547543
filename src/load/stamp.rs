//! The stamp that starts each record's value, and the limits that its layout sets on a workload.

pub(super) const STAMP_BYTES: usize = 20;
pub(super) const KEY_BYTES: usize = 8;
pub(super) const PRODUCER_BITS: u32 = 16;
pub(super) const MAX_PRODUCERS: u64 = 1 << PRODUCER_BITS;
/// The sequence number of every record of a transaction that is aborted.
pub(super) const ABORTED_SEQUENCE: u64 = u64::MAX >> PRODUCER_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// The producer's index among the producers of the topic.
    pub producer: usize,
    pub sequence: u64,
    /// When the record was due, from the start of the run.
    pub due_us: u64,
}
