//! The standard Prometheus `process_*` metrics.

use std::{fmt, fs};

use procfs::FromRead;
use procfs::process::{LimitValue, Limits, Status};

use super::encoder::MetricsEncoder;
use crate::runtime;

/// A metric that the host does not provide is omitted.
pub(super) fn encode(out: &mut MetricsEncoder<'_>, started_ms: i64) -> fmt::Result {
    let help = "When the broker started, in seconds since 1970.";
    out.gauge("process_start_time_seconds", help, started_ms / 1000)?;
    if let Ok(time) = runtime::process_cpu_time(std::process::id()) {
        let help = "CPU time, with that of io_uring's workers.";
        out.counter("process_cpu_seconds", help, time.as_secs_f64())?;
    }
    if let Ok(Some(kib)) = Status::from_file("/proc/self/status").map(|status| status.vmrss) {
        let help = "Resident memory, without the page cache.";
        out.gauge("process_resident_memory_bytes", help, kib << 10)?;
    }
    if let Ok(open) = fs::read_dir("/proc/self/fd") {
        out.gauge("process_open_fds", "Open file descriptors.", open.count())?;
    }
    if let Ok(limits) = Limits::from_file("/proc/self/limits")
        && let LimitValue::Value(limit) = limits.max_open_files.soft_limit
    {
        out.gauge("process_max_fds", "The limit on file descriptors.", limit)?;
    }
    Ok(())
}
