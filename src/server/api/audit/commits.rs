//! Tells a reset of offsets from the commits of a consumer that is no member of its group.
//!
//! The requests are alike, but only the consumer keeps sending them. So the first few that a connection
//! sends for a group count as resets, and the others do not, until it pauses.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use foldhash::HashMap;

const RESETS_IN_A_ROW: u32 = 5;
/// Longer than the usual intervals between commits.
const PAUSE: Duration = Duration::from_secs(120);
const MAX_TRACKED: usize = 100_000;

#[derive(Default)]
struct CommitRuns {
    /// By the hash of a connection's number and a group: the last commit's time, and the resets so far.
    runs: HashMap<u64, (Instant, u32)>,
    purged: Option<Instant>,
}

thread_local! {
    static RUNS: RefCell<CommitRuns> = RefCell::default();
}

/// Call once for each commit without a member.
pub(super) fn is_reset(connection: u64, group: &str) -> bool {
    RUNS.with_borrow_mut(|it| it.extend(connection, group, 0, Instant::now())) < RESETS_IN_A_ROW
}

/// Call for a reset that has succeeded. Attempts that fail must not keep the last one out of the log.
pub(super) fn count_reset(connection: u64, group: &str) {
    RUNS.with_borrow_mut(|it| it.extend(connection, group, 1, Instant::now()));
}

impl CommitRuns {
    /// Returns how many resets the run has had, with these.
    fn extend(&mut self, connection: u64, group: &str, resets: u32, now: Instant) -> u32 {
        if self.purged.is_none_or(|purged| now - purged >= PAUSE) {
            self.runs.retain(|_, (last, _)| now - *last < PAUSE);
            self.purged = Some(now);
        }
        let key = self.runs.hasher().hash_one((connection, group));
        let run = self
            .runs
            .remove(&key)
            .filter(|(last, _)| now - *last < PAUSE);
        let count = run.map_or(0, |(_, count)| count) + resets;
        if self.runs.len() < MAX_TRACKED {
            self.runs.insert(key, (now, count));
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_of_one_connection_and_group_and_lasts_until_it_pauses() {
        let (mut runs, start) = (CommitRuns::default(), Instant::now());
        let minute = |count: u32| start + count * Duration::from_secs(60);
        runs.extend(1, "g", 1, start);
        assert!((0..20).all(|at| runs.extend(1, "g", 0, minute(at)) == 1));
        assert_eq!(
            runs.extend(2, "g", 0, minute(20)) + runs.extend(1, "h", 0, minute(20)),
            0
        );
        assert_eq!(runs.extend(1, "g", 0, minute(21)), 0);
    }
}
