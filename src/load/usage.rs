//! The resources that a measurement used in the generator, the broker and the disk, and which one
//! was the bottleneck.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use procfs::{Current, FromReadSI, IoPressure, KernelStats};

use super::report::{BrokerUse, GeneratorUse, Limit, Report};
use super::{GIB, MIB, Workload};
use crate::runtime::BlockDevice;

/// A resource that is busy for this share of the time is taken to be exhausted.
const SATURATED: f64 = 0.9;
/// A disk that writes back in bursts holds writers up well before it is busy all the time.
const DISK_SATURATED: f64 = 0.6;
/// A run that reaches this share of its fixed rate has kept it.
const KEPT_SHARE: f64 = 0.97;
const ROUND_TRIP: Duration = Duration::from_millis(50);

impl Limit {
    /// Each argument is the share of the time that a resource was busy.
    fn find(generator: f64, broker: Option<f64>, disk: Option<f64>) -> Self {
        let broker = broker.unwrap_or(0.0);
        if generator >= SATURATED && generator > broker {
            Self::Generator
        } else if broker < SATURATED && disk.is_some_and(|disk| disk >= DISK_SATURATED) {
            Self::Disk
        } else {
            // Also when nothing here is busy: the generator is then waiting for replies.
            Self::Broker
        }
    }
}

/// Whether `records` in `seconds` are too few. A run may end with some records rightly under way.
fn is_behind_its_rate(workload: &Workload, records: f64, seconds: f64) -> bool {
    let under_way = workload.linger.0 + ROUND_TRIP;
    let uncommitted =
        workload.transaction_records.0 as f64 * (workload.topics * workload.producers) as f64;
    let due = workload.rate.0 as f64 * (seconds - under_way.as_secs_f64()) - uncommitted;
    records < (KEPT_SHARE * due).floor()
}

/// The busy time of the disk under `dir`. If the device has no statistics, the I/O stall time from
/// /proc/pressure.
pub(super) fn disk_busy_time(dir: &Path) -> Option<Duration> {
    let of_device = || BlockDevice::under(dir).ok()?.busy_time();
    let of_tasks = || {
        Some(Duration::from_micros(
            IoPressure::current().ok()?.some.total,
        ))
    };
    of_device().or_else(of_tasks)
}

/// The CPU time that the hypervisor stole, summed over the cores.
pub(super) fn stolen_time() -> Option<Duration> {
    stolen_in(&fs::read_to_string("/proc/stat").ok()?)
}

fn stolen_in(stat: &str) -> Option<Duration> {
    let stats = KernelStats::from_read(stat.as_bytes(), procfs::current_system_info());
    stats.ok()?.total.steal_duration()
}

/// The running totals at one moment.
pub(super) struct UsageSnapshot {
    pub at: Instant,
    pub acked: u64,
    pub consumed: u64,
    pub foreign_bytes: u64,
    /// By thread.
    pub generator_cpu: Vec<Duration>,
    pub broker_cpu: Option<Duration>,
    pub disk_busy: Option<Duration>,
    pub stolen: Option<Duration>,
}

impl UsageSnapshot {
    /// Fills in the report's rates, costs and limit for the time from `self` to `end`.
    pub fn measure_until(
        &self,
        end: &Self,
        workload: &Workload,
        cores: &[usize],
        broker_cores: Vec<usize>,
        report: &mut Report,
    ) {
        let seconds = (end.at - self.at).as_secs_f64().max(1e-6);
        let spent = |from: Duration, to: Duration| to.saturating_sub(from).as_secs_f64();
        let (acked, consumed) = (
            (end.acked - self.acked) as f64,
            (end.consumed - self.consumed) as f64,
        );
        let record_bytes = match workload.only_reads() {
            true => (end.foreign_bytes - self.foreign_bytes) as f64 / consumed.max(1.0),
            false => workload.record_size.mean_bytes(),
        };
        report.measured_secs = seconds;
        report.records_per_sec = acked / seconds;
        report.mib_per_sec = acked * record_bytes / MIB / seconds;
        report.consumed_records_per_sec = consumed / seconds;
        report.consumed_mib_per_sec = consumed * record_bytes / MIB / seconds;

        let threads = self
            .generator_cpu
            .iter()
            .zip(&end.generator_cpu)
            .map(|(from, to)| spent(*from, *to));
        report.generator = GeneratorUse {
            workers: Vec::new(),
            cores: cores.to_vec(),
            cpu_secs: threads.clone().sum(),
            busy: (threads.fold(0.0, f64::max) / seconds).min(1.0),
        };
        let records = if report.drains_backlog {
            consumed
        } else {
            acked
        };
        report.broker = self.broker_cpu.zip(end.broker_cpu).map(|(from, to)| {
            let cpu_secs = spent(from, to);
            let per = |amount: f64| (amount > 0.0).then(|| cpu_secs / amount);
            BrokerUse {
                cpu_secs,
                write_back_cpu_secs: None,
                busy: (cpu_secs / seconds / broker_cores.len().max(1) as f64).min(1.0),
                cpu_secs_per_gib: per(records * record_bytes / GIB),
                cpu_secs_per_million_records: per(records / 1e6),
                cores: broker_cores,
                peak_rss_bytes: None,
            }
        });
        report.disk_busy = self
            .disk_busy
            .zip(end.disk_busy)
            .map(|(from, to)| (spent(from, to) / seconds).min(1.0));
        report.stolen_secs = self
            .stolen
            .zip(end.stolen)
            .map(|(from, to)| spent(from, to));
        let is_behind = |records| is_behind_its_rate(workload, records, seconds);
        let readers_lag = workload.readers() > 0
            && !report.drains_backlog
            && is_behind(consumed / workload.readers() as f64);
        report.missed_rate = (is_behind(acked) || readers_lag).then_some(workload.rate.0);
        report.limit =
            if report.fixed_rate && report.missed_rate.is_none() && !report.drains_backlog {
                Limit::Rate
            } else {
                Limit::find(
                    report.generator.busy,
                    report.broker.as_ref().map(|broker| broker.busy),
                    report.disk_busy,
                )
            };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{process_cpu_time, thread_cpu_time};

    #[test]
    fn the_limit_is_whatever_ran_out() {
        for (generator, broker, disk, limit) in [
            (0.99, Some(0.6), Some(0.9), Limit::Generator),
            (0.95, None, None, Limit::Generator),
            (0.92, Some(0.99), Some(0.1), Limit::Broker),
            (0.5, Some(0.97), Some(0.9), Limit::Broker),
            (0.3, Some(0.4), Some(0.95), Limit::Disk),
            (0.3, None, None, Limit::Broker),
        ] {
            assert_eq!(Limit::find(generator, broker, disk), limit);
        }
    }

    #[test]
    fn a_rate_is_missed_below_97_percent_of_what_could_have_arrived() {
        let steady = Workload::with(&[("rate", "1k")]);
        let lingering = Workload::with(&[("rate", "1k"), ("linger", "2s")]);
        assert!(
            is_behind_its_rate(&steady, 9600.0, 10.0) && !is_behind_its_rate(&steady, 9700.0, 10.0)
        );
        assert!(
            is_behind_its_rate(&lingering, 7000.0, 10.0)
                && !is_behind_its_rate(&lingering, 8000.0, 10.0)
        );
        assert!(!is_behind_its_rate(&Workload::with(&[]), 0.0, 10.0));
    }

    #[test]
    fn stolen_time_is_the_eighth_figure_of_all_cores() {
        let stat = "cpu  1 2 3 4 5 6 7 812 9 10\ncpu0 1 2 3 4 5 6 7 400 9 10\n\
                    ctxt 1\nbtime 1\nprocesses 1\n";
        assert_eq!(stolen_in(stat), Some(Duration::from_millis(8120)));
    }

    #[test]
    fn a_thread_that_has_exited_still_counts_towards_its_process() {
        let work = Duration::from_millis(30);
        let before = process_cpu_time(std::process::id()).unwrap();
        std::thread::spawn(move || while thread_cpu_time() < work {})
            .join()
            .unwrap();
        assert!(process_cpu_time(std::process::id()).unwrap() - before >= work);
    }
}
