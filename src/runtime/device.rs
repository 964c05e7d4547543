//! The block device under a directory. It works on any thread, and never waits for that device.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct BlockDevice {
    statistics: PathBuf,
}

impl BlockDevice {
    pub fn under(directory: &Path) -> io::Result<Self> {
        let number = directory.metadata()?.dev();
        let (major, minor) = (libc::major(number), libc::minor(number));
        let statistics = format!("/sys/dev/block/{major}:{minor}/stat").into();
        Ok(Self { statistics })
    }

    /// The sectors whose writing has finished. `None` for a file system without a device of its own.
    pub fn written_sectors(&self) -> Option<u64> {
        let statistics = fs::read_to_string(&self.statistics).ok()?;
        statistics.split_whitespace().nth(6)?.parse().ok()
    }
}
