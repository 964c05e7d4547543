//! Blocking system calls on files that the standard library lacks.

use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::ptr::null_mut;

use rustix::fs::{Advice, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::aligned::DIRECT_ALIGN_BYTES;
use super::disk::DiskSpace;
use super::host::check;

/// `IOV_MAX`: the most slices that one vectored call takes.
pub const MAX_VECTORS: usize = 1024;

/// Drops the file's clean pages from the page cache. fsync the file first to drop them all.
pub fn evict_from_page_cache(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?)
}

/// Whether reading the range would not wait for the disk. The check itself reads nothing.
pub(super) fn is_in_page_cache(file: &File, range: Range<u64>) -> bool {
    let page_bytes = procfs::page_size();
    let start = range.start - range.start % page_bytes;
    let length = (range.end - start) as usize;
    let mut pages = vec![0; length.div_ceil(page_bytes as usize)];
    let (file, flags) = (file.as_raw_fd(), libc::MAP_SHARED);
    // SAFETY: the mapping is new and never accessed, and `pages` has a byte for each of its pages.
    unsafe {
        let map = libc::mmap(null_mut(), length, libc::PROT_NONE, flags, file, start as _);
        if map != libc::MAP_FAILED {
            libc::mincore(map, length, pages.as_mut_ptr());
            libc::munmap(map, length);
        }
    }
    pages.iter().all(|page| page & 1 == 1)
}

/// Doubles the kernel's read-ahead for the file.
pub(super) fn advise_sequential(file: &File) {
    _ = rustix::fs::fadvise(file, 0, None, Advice::Sequential);
}

/// Writes back everything on the file system that holds `path`, and waits for that.
pub fn sync_file_system(path: &std::path::Path) -> io::Result<()> {
    let file = File::open(path)?;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::syncfs(file.as_raw_fd()) } as isize).map(drop)
}

/// Opens a file for reading and writing, if the kernel's caches say whether it exists. `None` if
/// that could block, and before Linux 5.12.
pub fn open_cached(path: &std::path::Path) -> Option<io::Result<File>> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC;
    match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED) {
        Ok(descriptor) => Some(Ok(descriptor.into())),
        Err(Errno::NOENT) => Some(Err(Errno::NOENT.into())),
        Err(_) => None,
    }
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
    let metadata = file.metadata()?;
    Ok(DiskSpace {
        inode: (metadata.dev(), metadata.ino()),
        total_bytes: stats.f_blocks * stats.f_frsize,
        usable_bytes: stats.f_bavail * stats.f_frsize,
    })
}

// The type of `f_type` differs between C libraries, so these are not libc's constants.
const EXT4: i128 = 0xef53;
const XFS: i128 = 0x5846_5342;
const TMPFS: i128 = 0x0102_1994;

/// The type of the file's file system, and the size of its blocks.
fn file_system(file: &File) -> Option<(i128, usize)> {
    // SAFETY: all zeroes is a valid `statfs`, and it outlives the call that fills it.
    let (result, stats) = unsafe {
        let mut stats: libc::statfs = std::mem::zeroed();
        (libc::fstatfs(file.as_raw_fd(), &mut stats), stats)
    };
    (result == 0).then_some((stats.f_type.into(), stats.f_bsize as usize))
}

/// Whether the file is on ext4, XFS or tmpfs, which are known not to copy on write.
pub fn overwrites_in_place(file: &File) -> bool {
    matches!(file_system(file), Some((EXT4 | XFS | TMPFS, _)))
}

/// Opens the same file for direct writes, if it is on ext4 or XFS with blocks and pages of 4 KiB. There
/// the page cache stays coherent with them, since no page is only partly written.
pub fn reopen_direct(file: &File) -> Option<File> {
    let mut options = File::options();
    options.write(true).custom_flags(libc::O_DIRECT);
    // Not by its name, which may have come to mean another file.
    let reopen = || options.open(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let is_coherent = matches!(file_system(file), Some((EXT4 | XFS, DIRECT_ALIGN_BYTES)))
        && procfs::page_size() == DIRECT_ALIGN_BYTES as u64;
    is_coherent.then(reopen)?.ok()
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
    let count = slices.len().min(MAX_VECTORS) as libc::c_int;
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
