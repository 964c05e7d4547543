//! CPU affinity, resource limits and CPU clocks, which the standard library lacks.

use std::io;
use std::time::Duration;

/// The cores that this thread may run on, which in a cpuset are not `0..n`.
pub fn allowed_cores() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    cores.into_iter().map(|core| core.id).collect()
}

/// How many cores the process can keep busy: those allowed, or its cgroup's CPU quota rounded down.
pub fn usable_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The first [`usable_core_count`] of the allowed cores.
pub fn usable_cores() -> Vec<usize> {
    Vec::from_iter(allowed_cores().into_iter().take(usable_core_count()))
}

/// The canonical name of this host, or its plain name if that does not resolve. This may ask DNS.
pub fn canonical_host_name() -> String {
    let name = dns_lookup::get_hostname().unwrap_or_else(|_| "localhost".to_owned());
    let hints = dns_lookup::AddrInfoHints {
        flags: libc::AI_CANONNAME,
        ..Default::default()
    };
    let found = dns_lookup::getaddrinfo(Some(&name), None, Some(hints)).ok();
    let canonical = found.and_then(|mut found| found.next()?.ok()?.canonname);
    // Some hosts files list the name as an alias of localhost, which no client could use.
    (canonical.filter(|it| !it.starts_with("localhost"))).unwrap_or(name)
}

/// Pins the calling thread, and the threads that it starts later, to `core`.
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

/// Turns a system call's -1 into `errno`.
pub(super) fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[cfg(target_env = "gnu")]
type RlimitResource = libc::__rlimit_resource_t;
#[cfg(not(target_env = "gnu"))]
type RlimitResource = libc::c_int;

/// Raises a soft limit to its hard limit, and returns the soft limit in force.
fn raise_limit(resource: RlimitResource) -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: each call is given a valid `rlimit`. The last reads back what `setrlimit` achieved.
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

/// The CPU time of a process. It includes io_uring's workers, and threads that have exited.
pub fn process_cpu_time(pid: u32) -> io::Result<Duration> {
    let pid = libc::pid_t::try_from(pid).map_err(|_| io::ErrorKind::InvalidInput)?;
    let mut clock = 0;
    // SAFETY: `clock` is valid for the call.
    match unsafe { libc::clock_getcpuclockid(pid, &mut clock) } {
        0 => read_clock(clock),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}
