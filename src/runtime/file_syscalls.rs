//! Blocking system calls on files that the standard library lacks.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};

use super::host::check;

/// Drops the file's clean pages from the page cache. fsync the file first to drop them all.
pub fn evict_from_page_cache(file: &File) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// The size of a file system, and the space available to an unprivileged user.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

/// Measures the file system that holds `path`.
pub fn disk_space(path: &std::path::Path) -> io::Result<DiskSpace> {
    let file = File::open(path)?;
    // SAFETY: all zeroes is a valid `statvfs`, and it outlives the call that fills it.
    let stats = unsafe {
        let mut stats: libc::statvfs = std::mem::zeroed();
        check(libc::fstatvfs(file.as_raw_fd(), &mut stats) as isize)?;
        stats
    };
    Ok(DiskSpace {
        total_bytes: stats.f_blocks * stats.f_frsize,
        usable_bytes: stats.f_bavail * stats.f_frsize,
    })
}

/// Whether the file is on ext4, XFS or tmpfs, which are known not to copy on write.
pub fn overwrites_in_place(file: &File) -> bool {
    // The type of `f_type` differs between C libraries, so these are not libc's constants.
    const MAGIC_NUMBERS: [i128; 3] = [0xef53, 0x5846_5342, 0x0102_1994];
    // SAFETY: all zeroes is a valid `statfs`, and it outlives the call that fills it.
    let (result, stats) = unsafe {
        let mut stats: libc::statfs = std::mem::zeroed();
        (libc::fstatfs(file.as_raw_fd(), &mut stats), stats)
    };
    result == 0 && MAGIC_NUMBERS.contains(&stats.f_type.into())
}

/// One `sendfile`, which may transfer less than was asked.
pub fn sendfile(
    socket: &impl AsFd,
    file: &File,
    position: u64,
    length: usize,
) -> io::Result<usize> {
    let mut position = position as libc::off_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: `position` is valid for the call.
    check(unsafe { libc::sendfile(socket, file.as_raw_fd(), &mut position, length) })
}

/// One `pwritev` of at most 1,024 slices, which may transfer less than was asked.
pub fn write_vectored_at(file: &File, slices: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
    let count = slices.len().min(1024) as libc::c_int;
    // SAFETY: `IoSlice` has the layout of `iovec`, and the slices are valid for the call.
    check(unsafe {
        libc::pwritev(
            file.as_raw_fd(),
            slices.as_ptr().cast(),
            count,
            position as _,
        )
    })
}

/// Allocates space without changing the file's length.
pub fn preallocate(file: &File, position: u64, length: u64) -> io::Result<()> {
    let mode = libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::fallocate(file.as_raw_fd(), mode, position as _, length as _) };
    check(result as isize).map(drop)
}
