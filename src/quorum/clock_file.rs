//! The file `hayase.clock`, which keeps the trusted time across restarts. Everything here blocks.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use super::lock::lock;
use crate::clock::{Clock, ClockCheckpoint, PendingStep};
use crate::log_throttle::warn_throttled;
use crate::runtime::now_ms;
use crate::storage::data_dir::{DEFAULT_FILE_MODE, write_and_rename};
use crate::storage::numbers::NumbersFile;

const FILE: NumbersFile<4> = NumbersFile {
    name: "hayase.clock",
    keys: ["trusted_ms", "step_ms", "step_lasted_ms", "step_is_jump"],
};
/// Without [`FILE`], the newest modification time of these files dates the last run.
const WRITTEN_BY_EVERY_RUN: [&str; 2] = ["hayase.metadata", "recovery-point-offset-checkpoint"];

pub struct ClockFile {
    /// Locked while the file is written.
    path: Mutex<PathBuf>,
}

impl ClockFile {
    /// Also returns the last run's checkpoint. Call it before this run's first write to `data_dir`.
    pub fn open(data_dir: &Path) -> (Self, ClockCheckpoint) {
        let path = data_dir.join(FILE.name);
        let checkpoint = match fs::read(&path).ok().and_then(|bytes| FILE.parse(&bytes)) {
            Some([trusted_ms, size_ms, lasted_ms, is_jump]) => ClockCheckpoint {
                trusted_ms,
                step: PendingStep {
                    size_ms,
                    lasted_ms,
                    is_jump: is_jump != 0,
                },
            },
            None => ClockCheckpoint::at(last_write_ms(data_dir).unwrap_or_else(now_ms)),
        };
        let path = Mutex::new(path);
        (Self { path }, checkpoint)
    }

    pub fn save(&self, clock: &Clock) {
        let path = lock(&self.path);
        let Some(ClockCheckpoint { trusted_ms, step }) = clock.checkpoint() else {
            return;
        };
        let text = FILE.to_text([
            trusted_ms,
            step.size_ms,
            step.lasted_ms,
            step.is_jump.into(),
        ]);
        // A power cut may bring back an older file, which only delays expiry.
        if let Err(error) = write_and_rename(&path, text.as_bytes(), DEFAULT_FILE_MODE) {
            warn_throttled!("cannot write {}: {error}", path.display());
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
