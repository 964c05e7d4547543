//! The time and the topic metadata that come with each event.

use super::TopicLookup;

/// The clocks and the topic metadata at the moment of an event.
#[derive(Clone, Copy)]
pub struct Now<'a> {
    /// Wall-clock time, for the timestamps of records.
    pub wall_ms: i64,
    /// Wall-clock time, for retention and expiry. It lags `wall_ms` while the wall clock is not
    /// trusted.
    pub expiry_ms: i64,
    /// Monotonic time, for timeouts, so that a step of the wall clock expires no session.
    pub monotonic_ms: i64,
    pub topics: &'a dyn TopicLookup,
}
