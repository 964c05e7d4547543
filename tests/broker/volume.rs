//! Small file systems of a test's own, to fill up or to cut the power to. Mounting needs root.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

pub use crate::support::skip;
use crate::support::wait_until;

pub fn is_root() -> bool {
    use std::os::unix::fs::MetadataExt;
    fs::metadata("/proc/self").unwrap().uid() == 0
}

pub struct Volume {
    directory: TempDir,
    backing: Option<Box<Self>>,
}

impl Volume {
    pub fn xfs() -> Option<Self> {
        // The smallest that XFS allows is 300 MiB. Long runs need more.
        let size_mib = if std::env::var_os("HAYASE_TEST_ROUNDS").is_some() {
            2048
        } else {
            320
        };
        Self::mount(&format!(
            "truncate -s {size_mib}M image && mkfs.xfs -q image && mount -o loop image mount"
        ))
    }

    pub fn tmpfs() -> Option<Self> {
        Self::mount("mount -t tmpfs -o size=64m tmpfs mount")
    }

    pub fn ext4() -> Option<Self> {
        Self::mount("truncate -s 320M image && mkfs.ext4 -q image && mount -o loop image mount")
    }

    /// It refuses direct I/O and preallocation.
    pub fn ramfs() -> Option<Self> {
        Self::mount("mount -t ramfs ramfs mount")
    }

    /// Its device gets its blocks from [`Self::backing`]. Once that is full, writes still reach the
    /// page cache, and syncs fail.
    pub fn thin() -> Option<Self> {
        let backing = Self::tmpfs()?;
        let image = backing.path().join("image");
        let image = image.display();
        let mut volume = Self::mount(&format!(
            "truncate -s 32M {image} && mkfs.ext4 -q -b 4096 -O ^has_journal {image} \
             && fallocate -l 4M {image} && mount -o loop,errors=continue {image} mount"
        ))?;
        volume.backing = Some(Box::new(backing));
        Some(volume)
    }

    /// Its device is a file on [`Self::backing`]. While that is frozen, writes still reach the page
    /// cache, and syncs hang.
    pub fn stacked() -> Option<Self> {
        let backing = Self::xfs()?;
        let image = backing.path().join("image");
        let image = image.display();
        let mut volume = Self::mount(&format!(
            "truncate -s 128M {image} && mkfs.ext4 -q -b 4096 -O ^has_journal {image} \
             && mount -o loop {image} mount"
        ))?;
        volume.backing = Some(Box::new(backing));
        Some(volume)
    }

    pub fn backing(&self) -> &Self {
        self.backing
            .as_ref()
            .expect("the volume is thin or stacked")
    }

    fn mount(script: &str) -> Option<Self> {
        let volume = Self {
            directory: tempfile::tempdir().unwrap(),
            backing: None,
        };
        fs::create_dir(volume.path()).unwrap();
        if let Err(error) = volume.shell(script) {
            skip(&format!("it needs root, xfsprogs and e2fsprogs ({error})"));
            return None;
        }
        Some(volume)
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("mount")
    }

    pub fn fill(&self) {
        let path = self.path().join("ballast");
        let mut ballast = fs::File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap();
        for size in [1 << 20, 4096] {
            while ballast.write_all(&vec![0; size]).is_ok() {}
        }
    }

    /// Undoes [`Self::fill`].
    pub fn make_room(&self) {
        fs::remove_file(self.path().join("ballast")).unwrap();
    }

    /// Writes hang until the result is dropped.
    pub fn freeze(&self) -> impl Drop {
        struct Frozen<'a>(&'a Volume);
        impl Drop for Frozen<'_> {
            fn drop(&mut self) {
                let _ = self.0.shell("xfs_freeze -u mount");
            }
        }
        self.shell("xfs_freeze -f mount").unwrap();
        Frozen(self)
    }

    /// From now on nothing reaches the disk, and what was not synced is gone.
    pub fn cut_power(&self) {
        self.shell("xfs_io -x -c shutdown mount").unwrap();
    }

    pub fn remount(&self) {
        // A killed broker's rings hold its files for a moment longer.
        wait_until("the volume to be free", || {
            self.shell("umount mount").is_ok()
        });
        wait_until("the volume to mount", || {
            self.shell("mount -o loop image mount").is_ok()
        });
    }

    fn shell(&self, script: &str) -> Result<(), String> {
        let mut shell = Command::new("sh");
        let output = shell
            .args(["-c", script])
            .current_dir(&self.directory)
            .output()
            .unwrap();
        let error = || String::from_utf8_lossy(&output.stderr).trim().to_owned();
        output.status.success().then_some(()).ok_or_else(error)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = self.shell("umount --lazy mount");
    }
}
