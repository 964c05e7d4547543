//! The process's own metrics, under the names that every Prometheus client gives them.

use std::{fmt, fs};

use super::encoder::Encoder;
use crate::runtime;

/// What the host does not tell is left out.
pub(super) fn encode(out: &mut Encoder<'_>, started_ms: i64) -> fmt::Result {
    let help = "When the broker started, in seconds since 1970.";
    out.gauge("process_start_time_seconds", help, started_ms / 1000)?;
    if let Ok(time) = runtime::process_cpu_time(std::process::id()) {
        let help = "CPU time, with that of io_uring's workers.";
        out.counter("process_cpu_seconds", help, time.as_secs_f64())?;
    }
    if let Some(kib) = number_after("/proc/self/status", "VmRSS:") {
        let help = "Resident memory, without the page cache.";
        out.gauge("process_resident_memory_bytes", help, kib << 10)?;
    }
    if let Ok(open) = fs::read_dir("/proc/self/fd") {
        out.gauge("process_open_fds", "Open file descriptors.", open.count())?;
    }
    if let Some(limit) = number_after("/proc/self/limits", "Max open files") {
        out.gauge("process_max_fds", "The limit on file descriptors.", limit)?;
    }
    Ok(())
}

fn number_after(path: &str, heading: &str) -> Option<i64> {
    let text = fs::read_to_string(path).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(heading))?;
    rest.split_whitespace().next()?.parse().ok()
}
