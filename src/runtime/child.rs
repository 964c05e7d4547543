//! Child processes and signals, for the commands that run brokers.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::host::{check, cpu_set};

/// Pins the child to `cores`, and has the kernel kill it when the thread that spawned it ends.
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

/// Sends SIGTERM to a child that has not been reaped, and SIGCONT in case it is stopped.
pub fn terminate_child(child: &std::process::Child) -> io::Result<()> {
    [libc::SIGTERM, libc::SIGCONT]
        .into_iter()
        .try_for_each(|signal| {
            // SAFETY: the call takes no pointer.
            check(unsafe { libc::kill(child.id() as libc::pid_t, signal) } as isize).map(drop)
        })
}
