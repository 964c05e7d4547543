//! The time and the topic metadata that come with each event.

use super::TopicLookup;

/// The world at the moment of an event.
#[derive(Clone, Copy)]
pub struct Now<'a> {
    /// Calendar time, for what is stored.
    pub wall_ms: i64,
    /// Calendar time, for the age of what is stored. It is earlier while the clock is in doubt.
    pub expiry_ms: i64,
    /// Time that never jumps, for time-outs: setting the clock must not end every session.
    pub monotonic_ms: i64,
    pub topics: &'a dyn TopicLookup,
}
