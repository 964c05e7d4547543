//! Sets a broker's wall clock through libfaketime. Its monotonic clock is left alone.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{Broker, skip};

pub const DAY_SECONDS: i64 = 86_400;

/// A wall clock that is right until it is [set](Self::set).
pub struct FakeClock {
    library: PathBuf,
    scratch: TempDir,
}

impl FakeClock {
    /// `None`, and the test is skipped, where libfaketime is not installed.
    pub fn new() -> Option<Self> {
        let arch = std::env::consts::ARCH;
        let library = PathBuf::from(format!(
            "/usr/lib/{arch}-linux-gnu/faketime/libfaketimeMT.so.1"
        ));
        if !library.exists() {
            skip("it needs libfaketime");
            return None;
        }
        let scratch = TempDir::with_prefix("hayase-clock-").unwrap();
        let clock = Self { library, scratch };
        clock.set(0);
        Some(clock)
    }

    /// The broker reads this clock from its next start on.
    pub fn install(&self, broker: &mut Broker) {
        broker.set_env("LD_PRELOAD", self.library.to_str().unwrap());
        broker.set_env("FAKETIME_TIMESTAMP_FILE", self.file().to_str().unwrap());
        for name in [
            "FAKETIME_NO_CACHE",
            "FAKETIME_DONT_FAKE_MONOTONIC",
            "NO_FAKE_STAT",
        ] {
            broker.set_env(name, "1");
        }
    }

    /// Puts the clock this far ahead of the true time, at once.
    pub fn set(&self, ahead_seconds: i64) {
        let draft = self.scratch.path().join("draft");
        fs::write(&draft, format!("{ahead_seconds:+}\n")).unwrap();
        fs::rename(draft, self.file()).unwrap();
    }

    fn file(&self) -> PathBuf {
        self.scratch.path().join("offset")
    }
}
