//! Plain calls to the host that the standard library lacks. They work on any thread.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

/// The cores that this thread may run on, which in a cpuset are not `0..n`.
pub fn allowed_cores() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    cores.into_iter().map(|core| core.id).collect()
}

/// Keeps the calling thread, and the threads that it starts, on `core`.
pub fn pin_thread(core: usize) -> io::Result<()> {
    let in_range = core < libc::CPU_SETSIZE as usize;
    if in_range && core_affinity::set_for_current(core_affinity::CoreId { id: core }) {
        return Ok(());
    }
    Err(io::Error::other(format!("cannot run on core {core}")))
}

pub(super) fn cpu_set(core: usize) -> io::Result<libc::cpu_set_t> {
    if core >= libc::CPU_SETSIZE as usize {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: all zeroes is the empty set, and `core` is within it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(core, &mut set);
        Ok(set)
    }
}

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[cfg(target_env = "gnu")]
type RlimitResource = libc::__rlimit_resource_t;
#[cfg(not(target_env = "gnu"))]
type RlimitResource = libc::c_int;

/// Raises a soft limit as far as an ordinary user may, and returns it.
fn raise_limit(resource: RlimitResource) -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: each call is given a valid `rlimit`. If one fails, the last still tells the truth.
    unsafe {
        if libc::getrlimit(resource, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(resource, &limit);
            libc::getrlimit(resource, &mut limit);
        }
    }
    limit.rlim_cur
}

/// Raises the limit on open files to its hard limit, and returns it.
pub fn raise_open_file_limit() -> u64 {
    raise_limit(libc::RLIMIT_NOFILE)
}

pub(super) fn locked_memory_limit() -> u64 {
    raise_limit(libc::RLIMIT_MEMLOCK)
}

/// Drops the file's clean pages from the page cache. Sync it first to drop them all.
pub fn evict_from_page_cache(file: &File) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// The size of a file system, and what an ordinary user may still take of it.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

/// Measures the file system that holds `path`. It may block.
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

/// One `sendfile`, which may be short.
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

/// One `pwritev` of at most 1,024 slices, which may be short.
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

fn read_clock(clock: libc::clockid_t) -> io::Result<Duration> {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for the call.
    check(unsafe { libc::clock_gettime(clock, &mut time) } as isize)?;
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The CPU time of the calling thread.
pub fn thread_cpu_time() -> Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default()
}

/// The CPU time of a process. It covers io_uring's workers, and threads that have exited.
pub fn process_cpu_time(pid: u32) -> io::Result<Duration> {
    let pid = libc::pid_t::try_from(pid).map_err(|_| io::ErrorKind::InvalidInput)?;
    let mut clock = 0;
    // SAFETY: `clock` is valid for the call.
    match unsafe { libc::clock_getcpuclockid(pid, &mut clock) } {
        0 => read_clock(clock),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// Keeps every thread of the child on `cores`, and kills it when the thread that spawns it ends.
pub fn confine_child(command: &mut Command, cores: &[usize]) -> io::Result<()> {
    let mut set = cpu_set(*cores.first().ok_or(io::ErrorKind::InvalidInput)?)?;
    for &core in cores {
        cpu_set(core)?;
        // SAFETY: `cpu_set` has checked that `core` is within the set.
        unsafe { libc::CPU_SET(core, &mut set) };
    }
    let parent = std::process::id() as libc::pid_t;
    // SAFETY: the closure makes only system calls, so it is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            check(libc::sched_setaffinity(0, size_of_val(&set), &set) as isize)?;
            check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) as isize)?;
            if libc::getppid() != parent {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            Ok(())
        });
    }
    Ok(())
}

/// The signals that ask a command to stop. SIGHUP is not among them under `nohup`.
pub fn stop_signals() -> Vec<i32> {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it.
    let is_hangup_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    let hangup = (!is_hangup_ignored).then_some(libc::SIGHUP);
    [libc::SIGINT, libc::SIGTERM]
        .into_iter()
        .chain(hangup)
        .collect()
}

/// Sends SIGTERM to a child that has not been waited for, and lets it go on if it was paused.
pub fn terminate_child(child: &std::process::Child) -> io::Result<()> {
    [libc::SIGTERM, libc::SIGCONT]
        .into_iter()
        .try_for_each(|signal| {
            // SAFETY: the call takes no pointer.
            check(unsafe { libc::kill(child.id() as libc::pid_t, signal) } as isize).map(drop)
        })
}
