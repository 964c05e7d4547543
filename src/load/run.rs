//! Drives one run through its phases, and builds the report.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::generator::{self, AckedRecords, RunPhase, RunState};
use super::local_broker;
use super::payload::Payloads;
use super::recorder::Recorder;
use super::report::{Report, amount};
use super::topics::RunTopics;
use super::usage::{UsageSnapshot, disk_busy_time, stolen_time};
use super::workload::Size;
use super::write_back::WriteBackMeter;
use super::{Error, MIB, RunSetup, Workload, cannot, lock};
use crate::client::Admin;
use crate::runtime::{pin_thread, raise_open_file_limit};

const TICK: Duration = Duration::from_millis(10);

/// Runs a workload. Once the load has begun, a failure comes back inside a partial report.
pub fn run(mut workload: Workload, setup: &RunSetup) -> Result<Report, Error> {
    raise_open_file_limit();
    if let Some(pid) = setup.broker.exited() {
        return Err(Error(format!("no process has the id {pid}")));
    }
    for dir in &setup.broker.data_dirs {
        std::fs::read_dir(dir).map_err(cannot(format!("read {}", dir.display())))?;
    }
    if let Some(room) = setup.broker.max_run_bytes() {
        if workload.backlog.0 >= room {
            return Err(Error(
                "the backlog would take over half of the disk's free space: lower --backlog"
                    .to_owned(),
            ));
        }
        // With retention, only the space that the run really takes can tell.
        let deletes = workload.topic_config.contains_key("retention.bytes");
        if !(1..room).contains(&workload.max_bytes.0) && !deletes {
            workload.max_bytes = Size(room);
        }
    }
    let run_id = fastrand::u64(..);
    let payloads = Payloads::new(&workload, run_id)?;
    let mut admin = Admin::connect(setup.connection.clone())?;
    let mut topics = RunTopics::default();
    let mut result = topics
        .prepare(&mut admin, &mut workload, setup, run_id)
        .and_then(|()| generate(&workload, setup, &topics, &payloads));
    let left = (!setup.broker_is_disposable)
        .then(|| topics.remove(&mut admin, setup.keep))
        .flatten();
    match (&mut result, left) {
        (Ok(report), left) => report.notes.extend(left),
        (Err(Error(message)), Some(left)) => *message += &format!(" ({left})"),
        (Err(_), None) => {}
    }
    result
}

fn generate(
    workload: &Workload,
    setup: &RunSetup,
    topics: &RunTopics,
    payloads: &Payloads,
) -> Result<Report, Error> {
    let shared = &RunState::new(workload, setup, topics);
    let mut report = Report::new(workload, setup.broker.data_dir());
    let recorder = Recorder::new(shared)?;
    // This thread's work must not be taken from the broker's cores.
    pin_thread(setup.cores[0]).map_err(cannot("pin the generator"))?;
    let (mut outcome, drain) = thread::scope(|scope| {
        let start = |index| scope.spawn(move || generator::work(shared, index, payloads.clone()));
        let workers = (0..setup.cores.len()).map(start).collect();
        let mut driver = RunDriver {
            shared,
            workers,
            recorder,
            report: &mut report,
            room_bytes: setup.broker.max_run_bytes(),
            write_back: None,
        };
        let outcome = driver.prepare().and_then(|start| driver.measure(&start));
        let drain = driver.drain();
        let outcome = outcome.and_then(|()| driver.count_write_back());
        // A thread's own error says more than the fact that it ended.
        (driver.stop().and(outcome), drain)
    });
    let deleted = match drain {
        Err(DrainError::Failed(_)) => None,
        _ => Admin::connect(setup.connection.clone())
            .ok()
            .and_then(|mut admin| topics.deleted_records(&mut admin).ok()),
    };
    report.records_deleted = deleted.unwrap_or(0);
    // Records are lost only if a broker that answers does not have them.
    let unread_is_lost = match drain {
        Ok(()) => true,
        Err(drain_error) => {
            let is_loss = matches!(drain_error, DrainError::Unread(_)) && deleted.is_some();
            let (DrainError::Unread(error) | DrainError::Failed(error)) = drain_error;
            outcome = outcome.and(Err(error));
            is_loss
        }
    };
    let sent = all_sent(shared);
    let partition_count = topics.partitions.len();
    for (index, checker) in shared.checkers.iter().enumerate() {
        let (topic, partition) = (
            index % partition_count / workload.partitions,
            index % workload.partitions,
        );
        let acked = |producer| {
            sent.get(&(topic, producer))
                .map_or(0, |sent| sent.acked[partition])
        };
        report.faults += lock(checker).verdict(acked, unread_is_lost);
    }
    report.faults.corrupt += shared.unreadable.load(Relaxed);
    report.records_acked = shared.acked.load(Relaxed);
    report.records_consumed = shared.consumed.load(Relaxed);
    if workload.readers() == 0 {
        report.faults.unchecked = report.records_acked;
    }
    report.error = outcome.err().map(|error| error.0);
    Ok(report)
}

/// By topic and producer.
fn all_sent(shared: &RunState<'_>) -> std::collections::HashMap<(usize, usize), AckedRecords> {
    let sent = shared
        .threads
        .iter()
        .flat_map(|thread| lock(&thread.sent).clone());
    sent.map(|sent| ((sent.topic, sent.producer), sent))
        .collect()
}

/// Why the readers did not reach the last acknowledged offset.
enum DrainError {
    /// The consumers were running, and no more records arrived.
    Unread(Error),
    Failed(Error),
}

struct RunDriver<'a, 'scope> {
    shared: &'a RunState<'a>,
    workers: Vec<ScopedJoinHandle<'scope, Result<(), Error>>>,
    recorder: Recorder<'a>,
    report: &'scope mut Report,
    /// What the run could write when it began.
    room_bytes: Option<u64>,
    /// With the records that had been acknowledged at its start.
    write_back: Option<(WriteBackMeter, u64)>,
}

impl RunDriver<'_, '_> {
    /// Waits for `done`. Returns false if nothing was acknowledged or read for the timeout.
    fn wait(&mut self, activity: &str, mut done: impl FnMut() -> bool) -> Result<bool, Error> {
        let shared = self.shared;
        let (mut progress, mut progress_at) = (0, Instant::now());
        while !done() {
            if shared.setup.interrupted.swap(false, Relaxed) {
                return Err(Error("interrupted".to_owned()));
            }
            if self.workers.iter().any(ScopedJoinHandle::is_finished) {
                return Err(Error("a thread of the generator ended".to_owned()));
            }
            let count = shared.acked.load(Relaxed) + shared.consumed.load(Relaxed);
            if count != progress {
                (progress, progress_at) = (count, Instant::now());
            } else if shared.setup.broker.exited().is_some() {
                return Err(Error("the broker's process has exited".to_owned()));
            } else if progress_at.elapsed()
                > shared.setup.connection.request_timeout + shared.workload.linger.0
            {
                return Ok(false);
            }
            if shared.setup.broker.max_run_bytes() < self.room_bytes.map(|room| room / 2) {
                shared.max_records.store(0, SeqCst);
            }
            self.recorder.tick(activity)?;
            thread::sleep(TICK);
        }
        Ok(true)
    }

    fn require(&mut self, activity: &str, done: impl FnMut() -> bool) -> Result<(), Error> {
        if self.wait(activity, done)? {
            return Ok(());
        }
        let obstacle = self
            .shared
            .threads
            .iter()
            .find_map(|thread| lock(&thread.obstacle).clone());
        let cause = obstacle
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        let timeout = humantime::format_duration(self.shared.setup.connection.request_timeout);
        Err(Error(format!(
            "no progress for {timeout} while {activity}{cause}"
        )))
    }

    fn all_have_done(shared: &RunState<'_>, phase: RunPhase) -> bool {
        shared.threads.iter().all(|thread| thread.has_done(phase))
    }

    /// Everything before the measurement: connecting, and the backlog or the warm-up.
    fn prepare(&mut self) -> Result<UsageSnapshot, Error> {
        let shared = self.shared;
        let workload = shared.workload;
        self.require("connecting", || {
            let assigned: usize = shared
                .threads
                .iter()
                .map(|thread| thread.assigned.load(SeqCst))
                .sum();
            Self::all_have_done(shared, RunPhase::Connect) && assigned == shared.checkers.len()
        })?;
        if workload.backlog.0 > 0 {
            self.fill_backlog()?;
        }
        self.write_back = Some((WriteBackMeter::start(), shared.acked.load(Relaxed)));
        let max_records = workload.records_in(workload.max_bytes);
        shared.max_records.store(max_records, SeqCst);
        if workload.backlog.0 > 0 || workload.warmup.0.is_zero() {
            let start = self.start_measuring();
            shared.pace_from_us.store(shared.micros(start.at), SeqCst);
            shared.enter(RunPhase::Run);
            return Ok(start);
        }
        let start = Instant::now();
        shared.pace_from_us.store(shared.micros(start), SeqCst);
        shared.enter(RunPhase::Run);
        // A limit on bytes must leave most of them for the measurement.
        self.require("warming up", || {
            start.elapsed() >= workload.warmup.0 || shared.acked.load(Relaxed) > max_records / 4
        })?;
        Ok(self.start_measuring())
    }

    fn start_measuring(&self) -> UsageSnapshot {
        let start = self.snapshot();
        let from_us = self.shared.micros(start.at);
        self.shared.measure_from_us.store(from_us, SeqCst);
        start
    }

    fn fill_backlog(&mut self) -> Result<(), Error> {
        let shared = self.shared;
        let records = shared.workload.records_in(shared.workload.backlog);
        shared.max_records.store(records, SeqCst);
        shared.enter(RunPhase::Fill);
        self.require("writing the backlog", || {
            shared.queued.load(Relaxed) >= records
        })?;
        shared.enter(RunPhase::Hold);
        self.require("writing the backlog", || {
            Self::all_have_done(shared, RunPhase::Hold)
        })?;
        let evicted_bytes = (shared.setup.broker.data_dirs.iter())
            .map(|dir| local_broker::evict(dir, &shared.topics.names))
            .sum::<Result<u64, _>>()
            .map_err(cannot("evict the backlog"))?;
        self.report.notes.push(match evicted_bytes {
            0 => "the backlog may still be in the page cache: --broker-data-dir says where its files are".to_owned(),
            bytes => format!("{} MiB were evicted from the page cache", amount(bytes as f64 / MIB)),
        });
        Ok(())
    }

    fn snapshot(&self) -> UsageSnapshot {
        let RunState {
            setup,
            threads,
            acked,
            consumed,
            ..
        } = self.shared;
        UsageSnapshot {
            disk_busy: setup.broker.data_dir().and_then(disk_busy_time),
            stolen: stolen_time(),
            broker_cpu: setup.broker.cpu_time(),
            at: Instant::now(),
            acked: acked.load(Relaxed),
            consumed: consumed.load(Relaxed),
            generator_cpu: threads
                .iter()
                .map(|thread| Duration::from_nanos(thread.cpu_ns.load(Relaxed)))
                .collect(),
        }
    }

    fn measure(&mut self, start: &UsageSnapshot) -> Result<(), Error> {
        let shared = self.shared;
        let RunState {
            workload, setup, ..
        } = shared;
        let is_full = || shared.acked.load(Relaxed) >= shared.max_records.load(Relaxed);
        let has_caught_up = || {
            workload.backlog.0 > 0 && shared.lag() <= workload.records_in(workload.backlog) / 100
        };
        let outcome = self.require("measuring", || {
            start.at.elapsed() >= workload.duration.0 || is_full() || has_caught_up()
        });
        let end = self.snapshot();
        shared.pace_until_us.store(shared.micros(end.at), SeqCst);
        self.report.measured_from_secs = (start.at - shared.epoch).as_secs_f64();
        let broker_cores = setup.broker.cores().unwrap_or_default();
        if broker_cores.iter().any(|core| setup.cores.contains(core)) {
            self.report.notes.push(
                "the broker and the generator share cores, and may have slowed each other"
                    .to_owned(),
            );
        }
        start.measure_until(&end, workload, &setup.cores, broker_cores, self.report);
        if outcome.is_ok() && (end.acked, end.consumed) == (start.acked, start.consumed) {
            return Err(Error(
                "nothing was acknowledged while measuring: raise --duration or --max-bytes"
                    .to_owned(),
            ));
        }
        if is_full() {
            let written_bytes = end.acked * workload.record_size.0;
            let mib = amount(
                match workload.max_bytes.0 {
                    0 => written_bytes,
                    limit => limit.min(written_bytes),
                } as f64
                    / MIB,
            );
            self.report
                .notes
                .push(format!("the run ended early, at its limit of {mib} MiB"));
        }
        outcome
    }

    /// Lets the producers finish, and the readers reach the last acknowledged offsets.
    fn drain(&mut self) -> Result<(), DrainError> {
        let shared = self.shared;
        let finish_from = Instant::now();
        shared
            .pace_until_us
            .fetch_min(shared.micros(finish_from), SeqCst);
        shared.enter(RunPhase::Finish);
        // At a rate far past the broker's, the records still due could take hours.
        let timeout = shared
            .workload
            .duration
            .0
            .min(shared.setup.connection.request_timeout)
            .max(Duration::from_secs(2));
        self.require("finishing the writes", || {
            if finish_from.elapsed() > timeout {
                shared.max_records.store(0, SeqCst);
            }
            Self::all_have_done(shared, RunPhase::Finish)
        })
        .map_err(DrainError::Failed)?;
        if shared.workload.rate > 0 && finish_from.elapsed() > timeout {
            self.report.notes.push(
                "the rate was too high to send all that was due, so latency is understated"
                    .to_owned(),
            );
        }

        // With acks=0 the broker returns no offsets, so the end offsets are computed from the
        // counts.
        let mut counted = shared.topics.start_offsets.clone();
        let mut named = vec![0; counted.len()];
        for sent in all_sent(shared).values() {
            for (partition, (acked, end)) in sent.acked.iter().zip(&sent.ends).enumerate() {
                let partition_index = sent.topic * shared.workload.partitions + partition;
                counted[partition_index] += *acked as i64;
                named[partition_index] = named[partition_index].max(*end);
            }
        }
        let ends = named
            .iter()
            .zip(&counted)
            .map(|(named, counted)| if *named > 0 { named } else { counted });
        let is_drained = || {
            shared
                .checkers
                .iter()
                .zip(ends.clone().cycle())
                .all(|(checker, end)| lock(checker).position >= *end)
        };
        match self.wait("reading the rest", is_drained) {
            Ok(true) => Ok(()),
            Ok(false) => Err(DrainError::Unread(Error(
                "the readers never reached the last acknowledged offset".to_owned(),
            ))),
            Err(error) => Err(DrainError::Failed(error)),
        }
    }

    fn count_write_back(&mut self) -> Result<(), Error> {
        let (dirs, acked) = (&self.shared.setup.broker.data_dirs, &self.shared.acked);
        if let Some((meter, before)) = self.write_back.take().filter(|_| !dirs.is_empty()) {
            let spent = meter
                .finish(dirs)
                .map_err(cannot("write the broker's files back"))?;
            self.report
                .add_write_back(spent, acked.load(Relaxed) - before);
        }
        Ok(())
    }

    fn stop(self) -> Result<(), Error> {
        self.shared.enter(RunPhase::Stop);
        let mut outcome = Ok(());
        for worker in self.workers {
            let panicked = |_| Err(Error("a thread of the generator panicked".to_owned()));
            outcome = outcome.and(worker.join().unwrap_or_else(panicked));
        }
        if let Some(broker) = &mut self.report.broker {
            broker.peak_rss_bytes = self.shared.setup.broker.peak_rss_bytes();
        }
        outcome.and(self.recorder.finish(self.report))
    }
}
