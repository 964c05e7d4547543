//! The CPU time of the threads that work for a shard: io_uring's, and [`super::workers`].

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use procfs::process::Process;

/// The kernel names its workers so, with the id of the thread that they work for.
const KERNEL_PREFIX: &str = "iou-wrk-";
const OWN_PREFIX: &str = "io-wrk-";

/// The kernel's id of a thread.
pub type ThreadId = i32;

pub fn thread_id() -> ThreadId {
    // SAFETY: the call takes no argument.
    unsafe { libc::gettid() }
}

pub(super) fn worker_name() -> String {
    format!("{OWN_PREFIX}{}", thread_id())
}

/// In clock ticks.
#[derive(Default)]
struct Counted {
    by_worker: HashMap<ThreadId, u64>,
    by_shard: HashMap<ThreadId, u64>,
}

/// By the thread of the shard. A worker that has ended counts as it did in the last call that saw it.
pub fn worker_cpu_times() -> HashMap<ThreadId, Duration> {
    static COUNTED: LazyLock<Mutex<Counted>> = LazyLock::new(Mutex::default);
    let counted = &mut *COUNTED.lock().unwrap_or_else(PoisonError::into_inner);
    let threads = Process::myself().and_then(|process| process.tasks());
    let stats = (threads.into_iter().flatten()).filter_map(|thread| thread.ok()?.stat().ok());
    let workers = stats.filter_map(|stat| {
        let shard = (stat.comm.strip_prefix(KERNEL_PREFIX)).or(stat.comm.strip_prefix(OWN_PREFIX));
        Some((stat.pid, shard?.parse().ok()?, stat.utime + stat.stime))
    });
    let before = std::mem::take(&mut counted.by_worker);
    for (worker, shard, ticks) in workers {
        let new_ticks = ticks.saturating_sub(before.get(&worker).copied().unwrap_or(0));
        *counted.by_shard.entry(shard).or_default() += new_ticks;
        counted.by_worker.insert(worker, ticks);
    }
    let time = |ticks: u64| Duration::from_millis(ticks * 1000 / procfs::ticks_per_second());
    (counted
        .by_shard
        .iter()
        .map(|(shard, ticks)| (*shard, time(*ticks))))
    .collect()
}
