//! What the Raft leader keeps between decisions: the controller of its term, and the controller's clock.

use std::time::Duration;

use tokio::time::Instant;

use super::types::Term;
use crate::metadata::Controller;

const LONGEST_CLOCK_STEP: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct ActiveController {
    /// `None` until the first decision. It is replaced in each new term.
    pub controller: Option<(Term, Controller)>,
    pub clock: ControllerClock,
    /// Since when no other node has sent a request, in this term and by `clock`.
    uncalled_since: Option<(Term, i64)>,
}

impl ActiveController {
    /// True once for every `limit_ms` without a request from another node. `was_called` is whether
    /// one has come since the last call.
    pub fn is_uncalled_for(
        &mut self,
        limit_ms: i64,
        was_called: bool,
        term: Term,
        now_ms: i64,
    ) -> bool {
        let since = (self.uncalled_since).filter(|(of, _)| *of == term && !was_called);
        let is_over = since.is_some_and(|(_, since_ms)| now_ms - since_ms >= limit_ms);
        self.uncalled_since = since.filter(|_| !is_over).or(Some((term, now_ms)));
        is_over
    }
}

/// The controller's time, which caps each step. Heartbeats cannot be handled during a slow fsync, a
/// pause of the process or a period without a majority, so that time must not expire a broker's
/// session.
#[derive(Default)]
pub struct ControllerClock {
    elapsed: Duration,
    last_read: Option<Instant>,
}

impl ControllerClock {
    pub fn now_ms(&mut self) -> i64 {
        let now = Instant::now();
        if let Some(last) = self.last_read.replace(now) {
            self.elapsed += (now - last).min(LONGEST_CLOCK_STEP);
        }
        self.elapsed.as_millis() as i64
    }
}
