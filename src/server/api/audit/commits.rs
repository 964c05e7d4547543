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
    /// By the hash of a connection's number and a group: the last commit's time, and how many came in a row.
    runs: HashMap<u64, (Instant, u32)>,
    purged: Option<Instant>,
}

thread_local! {
    static RUNS: RefCell<CommitRuns> = RefCell::default();
}

/// Call once for each commit without a member.
pub(super) fn is_reset(connection: u64, group: &str) -> bool {
    RUNS.with_borrow_mut(|it| it.is_reset(connection, group, Instant::now()))
}

impl CommitRuns {
    fn is_reset(&mut self, connection: u64, group: &str, now: Instant) -> bool {
        if self.purged.is_none_or(|purged| now - purged >= PAUSE) {
            self.runs.retain(|_, (last, _)| now - *last < PAUSE);
            self.purged = Some(now);
        }
        let key = self.runs.hasher().hash_one((connection, group));
        let run = self
            .runs
            .remove(&key)
            .filter(|(last, _)| now - *last < PAUSE);
        let count = run.map_or(1, |(_, count)| count.saturating_add(1));
        if self.runs.len() < MAX_TRACKED {
            self.runs.insert(key, (now, count));
        }
        count <= RESETS_IN_A_ROW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_commits_is_no_reset_until_it_pauses() {
        let (mut runs, start) = (CommitRuns::default(), Instant::now());
        let minute = |count: u32| start + count * Duration::from_secs(60);
        assert_eq!(
            (0..20)
                .filter(|&at| runs.is_reset(1, "g", minute(at)))
                .count(),
            5
        );
        assert!(runs.is_reset(2, "g", minute(20)) && runs.is_reset(1, "h", minute(20)));
        assert!(runs.is_reset(1, "g", minute(21)));
    }
}
