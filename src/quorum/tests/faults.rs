//! Disk faults that a test can switch on for one journal.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

#[derive(Debug, Default)]
struct Switches {
    full: AtomicBool,
    sync_fails: AtomicBool,
    sync_hangs: AtomicBool,
}

#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Switches>);

/// Syncs go on when this is dropped.
pub struct Held(Faults);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.0.sync_hangs.store(false, Ordering::SeqCst);
    }
}

impl Faults {
    /// The fault switches of the journal at `path`. They outlive the journal, as a disk's faults
    /// would.
    pub fn of(path: &Path) -> Self {
        static ALL: Mutex<BTreeMap<PathBuf, Faults>> = Mutex::new(BTreeMap::new());
        ALL.lock()
            .unwrap()
            .entry(path.to_owned())
            .or_default()
            .clone()
    }

    pub fn set_full(&self, full: bool) {
        self.0.full.store(full, Ordering::SeqCst);
    }

    pub fn fail_next_sync(&self) {
        self.0.sync_fails.store(true, Ordering::SeqCst);
    }

    pub fn hold_syncs(&self) -> Held {
        self.0.sync_hangs.store(true, Ordering::SeqCst);
        Held(self.clone())
    }

    pub fn allocate(&self) -> io::Result<()> {
        if self.0.full.load(Ordering::SeqCst) {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        while self.0.sync_hangs.load(Ordering::SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        if self.0.sync_fails.swap(false, Ordering::SeqCst) {
            return Err(io::Error::other("the disk failed"));
        }
        Ok(())
    }
}
