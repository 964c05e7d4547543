//! The CPU time that the kernel spends on a broker's files outside the broker's process: writing
//! pages back, and reclaiming them. A broker that does not fsync leaves much of that until later.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use procfs::process::{StatFlags, all_processes};

use crate::runtime::{process_cpu_time, sync_file_system, thread_cpu_time};

/// How the names of those kernel threads begin.
const THREADS: [&str; 4] = ["kworker/", "kswapd", "jbd2/", "xfsaild/"];

/// Each thread's CPU time at the start, by process id. A container with its own ids sees none.
pub(super) struct WriteBackMeter(BTreeMap<i32, Duration>);

impl WriteBackMeter {
    pub fn start() -> Self {
        let stats = (all_processes().into_iter().flatten()).filter_map(|it| it.ok()?.stat().ok());
        let threads = stats.filter(|stat| {
            stat.flags & StatFlags::PF_KTHREAD.bits() != 0
                && THREADS.iter().any(|name| stat.comm.starts_with(name))
        });
        let times = threads.filter_map(|it| Some((it.pid, process_cpu_time(it.pid as u32).ok()?)));
        Self(times.collect())
    }

    /// Writes back whatever is left under `dirs`, and gives the time since the start, with that.
    pub fn finish(self, dirs: &[PathBuf]) -> std::io::Result<Duration> {
        let own_before = thread_cpu_time();
        dirs.iter().try_for_each(|dir| sync_file_system(dir))?;
        let own = thread_cpu_time() - own_before;
        let spent = |(pid, now): (i32, Duration)| {
            now.saturating_sub(self.0.get(&pid).copied().unwrap_or_default())
        };
        Ok(own + Self::start().0.into_iter().map(spent).sum::<Duration>())
    }
}
