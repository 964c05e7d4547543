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

/// How long the controller stays without a request from another node. That is longer than from one
/// heartbeat to the next, and ends before their sessions do.
pub fn silence_limit_ms(heartbeat_ms: i64, session_ms: i64) -> i64 {
    ((session_ms / 2).max(2 * heartbeat_ms)).min(heartbeat_ms.midpoint(session_ms))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quorum::RaftId;

    fn term(term: u64) -> Term {
        let node_id = RaftId::default();
        Term { term, node_id }
    }

    #[test]
    fn it_steps_down_only_after_the_last_heartbeat_and_before_a_session_ends() {
        for (heartbeat_ms, session_ms) in [(250, 2000), (2000, 9000), (1000, 2000), (1500, 2000)] {
            let limit_ms = silence_limit_ms(heartbeat_ms, session_ms);
            let (mut active, last_ms) = (ActiveController::default(), 10 * heartbeat_ms);
            let stepped_down_ms = (0..last_ms + session_ms).step_by(50).find(|&now_ms| {
                let was_called = now_ms <= last_ms && now_ms % heartbeat_ms == 0;
                active.is_uncalled_for(limit_ms, was_called, term(1), now_ms)
            });
            assert!(
                stepped_down_ms > Some(last_ms + heartbeat_ms),
                "{heartbeat_ms} {session_ms}"
            );
        }
    }

    #[test]
    fn the_wait_begins_anew_in_each_term_and_after_each_attempt() {
        let mut active = ActiveController::default();
        let ticks = [(1, 0), (2, 900), (2, 1800), (2, 1900), (2, 2000), (2, 2900)];
        let due = ticks.map(|(it, now_ms)| active.is_uncalled_for(1000, false, term(it), now_ms));
        assert_eq!(due, [false, false, false, true, false, true]);
    }
}
