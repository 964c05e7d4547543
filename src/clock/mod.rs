//! The time by which a node expires things, and with which it stamps them.
//!
//! [`trust`] holds the rules. This file reads the clocks, keeps the trusted time in the data
//! directory, and publishes the result so that shards read it without a lock.

mod trust;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use tracing::{info, warn};

use self::trust::{LONGEST_GAP_MS, Step, TOLERANCE_MS, Trust};
pub use self::trust::{Reading, Time};
use crate::rarely::warn_rarely;
use crate::runtime::{now_ms, steady_ms};
use crate::storage::data_dir::{FOR_ALL, swap_in};
use crate::storage::numbers::NumbersFile;

const FILE: NumbersFile<4> = NumbersFile {
    name: "hayase.clock",
    keys: ["trusted_ms", "step_ms", "step_lasted_ms", "step_is_jump"],
};
/// Without [`FILE`], the last run is dated by the newest of these.
const WRITTEN_BY_EVERY_RUN: [&str; 2] = ["hayase.metadata", "recovery-point-offset-checkpoint"];

pub struct Clock {
    trust: Mutex<Trust>,
    /// The bounds of [`Time`] less the monotonic clock.
    earliest_offset_ms: AtomicI64,
    latest_offset_ms: AtomicI64,
    /// On the monotonic clock.
    updated_ms: AtomicI64,
    has_updated: AtomicBool,
    is_in_doubt: AtomicBool,
    /// Locked while the file is written.
    path: Mutex<PathBuf>,
}

impl Clock {
    /// Goes on from the last run's time. It blocks, and must come before this run's first write.
    pub fn open(data_dir: &Path) -> Self {
        let path = data_dir.join(FILE.name);
        let stored = fs::read(&path).ok().and_then(|bytes| FILE.parse(&bytes));
        let [trusted_ms, size_ms, lasted_ms, is_jump] =
            stored.unwrap_or_else(|| [last_write_ms(data_dir).unwrap_or_else(now_ms), 0, 0, 0]);
        let step = Step {
            size_ms,
            lasted_ms,
            is_jump: is_jump != 0,
        };
        let steady_ms = steady_ms();
        Self {
            trust: Mutex::new(Trust::resume(trusted_ms, step, steady_ms)),
            earliest_offset_ms: AtomicI64::new(trusted_ms - steady_ms),
            latest_offset_ms: AtomicI64::new(trusted_ms - steady_ms),
            updated_ms: AtomicI64::new(steady_ms),
            has_updated: AtomicBool::new(false),
            is_in_doubt: AtomicBool::new(false),
            path: Mutex::new(path),
        }
    }

    /// Each bound is the wall clock itself, as long as that agrees with it.
    pub fn now(&self) -> Time {
        let (wall_ms, steady_ms) = (now_ms(), steady_ms());
        let vouched_ms = steady_ms.min(self.updated_ms.load(Acquire) + LONGEST_GAP_MS);
        let bound =
            |steady_ms: i64, offset_ms: &AtomicI64| match steady_ms + offset_ms.load(Relaxed) {
                bound_ms if (bound_ms - wall_ms).abs() <= TOLERANCE_MS => wall_ms,
                bound_ms => bound_ms,
            };
        Time {
            earliest_ms: bound(vouched_ms, &self.earliest_offset_ms),
            latest_ms: bound(steady_ms, &self.latest_offset_ms),
        }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Relaxed)
    }

    pub fn reading(&self) -> Reading {
        lock(&self.trust).reading(now_ms(), steady_ms())
    }

    /// Call every second or so, with the other nodes' readings and when each came on the monotonic clock.
    pub fn update(&self, peers: impl Iterator<Item = (Reading, i64)>) {
        let (wall_ms, steady_ms) = (now_ms(), steady_ms());
        let current = |(reading, came_ms): (Reading, i64)| Reading {
            wall_ms: reading.wall_ms.saturating_add(steady_ms - came_ms),
            trusted_ms: reading.trusted_ms.saturating_add(steady_ms - came_ms),
            ..reading
        };
        let peers: Vec<_> = peers.map(current).collect();
        let time = lock(&self.trust).update(wall_ms, steady_ms, &peers);
        (self.earliest_offset_ms).store(time.earliest_ms - steady_ms, Relaxed);
        (self.latest_offset_ms).store(time.latest_ms - steady_ms, Relaxed);
        self.updated_ms.store(steady_ms, Release);

        let errors = [time.earliest_ms, time.latest_ms].map(|bound_ms| wall_ms - bound_ms);
        let ahead_ms = std::cmp::max_by_key(errors[0], errors[1], |it| it.abs());
        self.report(ahead_ms, !peers.is_empty());
    }

    fn report(&self, ahead_ms: i64, has_peers: bool) {
        let is_start = !self.has_updated.swap(true, Relaxed);
        let is_in_doubt = ahead_ms.abs() > TOLERANCE_MS;
        if self.is_in_doubt.swap(is_in_doubt, Relaxed) == is_in_doubt {
            return;
        }
        let size = humantime::format_duration(Duration::from_secs(ahead_ms.unsigned_abs() / 1000));
        let side = if ahead_ms > 0 { "ahead of" } else { "behind" };
        if !is_in_doubt {
            info!("the clock is trusted again");
        } else if has_peers {
            warn!(
                "the clock is in doubt: it is {size} {side} another node's. Nothing expires by \
                 a time that most nodes do not bear out"
            );
        } else if is_start && ahead_ms > 0 {
            info!(
                "by the clock, this node was stopped for {size}. Expiry counts that time once \
                 the node has run for as long, or for an hour, unless the clock has jumped lately"
            );
        } else {
            warn!(
                "the clock is in doubt: it is {size} {side} the time last trusted. Expiry goes \
                 by the earlier of the two until that has lasted, which takes up to seven days"
            );
        }
    }

    /// Stores the trusted time, unless the node's start never got as far as an update. It blocks.
    pub fn save(&self) {
        if !self.has_updated.load(Relaxed) {
            return;
        }
        let path = lock(&self.path);
        let (trusted_ms, step) = lock(&self.trust).to_store(steady_ms());
        let text = FILE.to_text([
            trusted_ms,
            step.size_ms,
            step.lasted_ms,
            step.is_jump.into(),
        ]);
        // An older file, which a power cut may bring back, only delays expiry.
        if let Err(error) = swap_in(&path, text.as_bytes(), FOR_ALL) {
            warn_rarely!("cannot write {}: {error}", path.display());
        }
    }
}

fn last_write_ms(data_dir: &Path) -> Option<i64> {
    let modified = |name| fs::metadata(data_dir.join(name)).ok()?.modified().ok();
    let newest = WRITTEN_BY_EVERY_RUN
        .into_iter()
        .filter_map(modified)
        .max()?;
    Some(newest.duration_since(UNIX_EPOCH).ok()?.as_millis() as i64)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
