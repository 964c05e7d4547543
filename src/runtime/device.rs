//! The block device under a directory. Usable on any thread, and never waits for that device.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use procfs::DiskStat;
use procfs::process::Process;

/// A device number. A file system without a device of its own, such as tmpfs, has no statistics.
pub struct BlockDevice {
    major: u32,
    minor: u32,
}

impl BlockDevice {
    pub fn under(directory: &Path) -> io::Result<Self> {
        let number = directory.metadata()?.dev();
        let (major, minor) = (libc::major(number), libc::minor(number));
        Ok(Self { major, minor })
    }

    /// The sectors whose writes have completed.
    pub fn written_sectors(&self) -> Option<u64> {
        Some(self.statistics()?.sectors_written)
    }

    /// The total time during which the device had requests in flight.
    pub fn busy_time(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.statistics()?.time_in_progress))
    }

    /// The type of the file system that is mounted from it, such as `ext4`.
    pub fn file_system(&self) -> Option<String> {
        let number = format!("{}:{}", self.major, self.minor);
        let mut mounts = Process::myself().ok()?.mountinfo().ok()?.into_iter();
        Some(mounts.find(|mount| mount.majmin == number)?.fs_type)
    }

    /// sysfs has one device's line of `/proc/diskstats`, less its number and name. The whole table
    /// would cost time for every device of the host.
    fn statistics(&self) -> Option<DiskStat> {
        let Self { major, minor } = self;
        let columns = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).ok()?;
        DiskStat::from_line(&format!("{major} {minor} - {columns}")).ok()
    }
}
