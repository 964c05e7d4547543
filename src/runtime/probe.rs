//! Checks that this host lets a shard have a ring, and says what to change if it does not. glommio makes a
//! similar check, but drops the error number and keeps its verdict for the life of the process.

use std::io;

use io_uring::IoUring;

/// glommio refuses to start below this.
const MIN_LOCKED_BYTES: u64 = 512 * 1024;

/// Why a shard could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "io_uring is switched off by the kernel.io_uring_disabled sysctl. Allow it with `sysctl -w \
         kernel.io_uring_disabled=0`, or run in the group that kernel.io_uring_group names"
    )]
    DisabledBySysctl,
    #[error(
        "io_uring is blocked ({0}), most likely by a seccomp filter. Allow io_uring_setup, \
         io_uring_enter and io_uring_register in the container's or service's profile"
    )]
    Blocked(io::Error),
    #[error(
        "this kernel's io_uring lacks features that Hayase needs ({0}). Use Linux 5.15 or later"
    )]
    OldKernel(io::Error),
    #[error(
        "too little locked memory is left for io_uring (the limit is {limit_kib} KiB, shared by \
         this user's processes). Allow 1 MiB per core, and at least 8 MiB: `ulimit -l 65536`, \
         LimitMEMLOCK=64M in systemd, or --ulimit memlock=67108864 in Docker"
    )]
    LockedMemory { limit_kib: u64 },
    #[error("glommio cannot make its rings ({0}), most likely for lack of locked memory")]
    NoExecutor(io::Error),
    #[error("cannot start a shard: {0}")]
    Other(#[from] io::Error),
}

pub fn check_host() -> Result<(), StartError> {
    if super::host::locked_memory_limit() < MIN_LOCKED_BYTES {
        return Err(locked_memory_error());
    }
    // A seccomp filter may block any one of io_uring's three system calls, so each is tried.
    let ring = IoUring::new(2).map_err(diagnose)?;
    ring.submit().map_err(diagnose)?;
    let mut probe = io_uring::Probe::new();
    ring.submitter()
        .register_probe(&mut probe)
        .map_err(diagnose)
}

pub(super) fn diagnose(error: io::Error) -> StartError {
    match error.raw_os_error() {
        Some(libc::EPERM) if disabled_by_sysctl() => StartError::DisabledBySysctl,
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => StartError::Blocked(error),
        Some(libc::EINVAL) => StartError::OldKernel(error),
        Some(libc::ENOMEM) => locked_memory_error(),
        _ => StartError::Other(error),
    }
}

fn locked_memory_error() -> StartError {
    StartError::LockedMemory {
        limit_kib: super::host::locked_memory_limit() / 1024,
    }
}

fn disabled_by_sysctl() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|v| v.trim() != "0")
}
