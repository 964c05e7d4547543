//! Drives one run through its phases, and builds the report.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::checker::ReadProgress;
use super::generator::{self, AckedRecords, GeneratorThread, RunPhase, RunState};
use super::local_broker;
use super::payload::{self, Payloads};
use super::recorder::Recorder;
use super::remote::RemoteWorker;
use super::report::{INTERRUPTED, Report, amount};
use super::topics::RunTopics;
use super::usage::{UsageSnapshot, disk_busy_time, stolen_time};
use super::workload::Size;
use super::write_back::WriteBackMeter;
use super::{Error, MIB, RunSetup, Workload, cannot, lock};
use crate::client::Admin;
use crate::runtime::{pin_thread, raise_open_file_limit};

const TICK: Duration = Duration::from_millis(10);
/// Workers on other machines hear of the start this long before it.
const WORKERS_NOTICE: Duration = Duration::from_millis(200);

/// Runs a workload. Once the load has begun, a failure comes back inside a partial report.
pub fn run(mut workload: Workload, setup: &RunSetup) -> Result<Report, Error> {
    raise_open_file_limit();
    if workload.is_queue() && setup.workers.is_some() {
        return Err(Error(
            "consume: share can be checked only on one machine, so not with --workers".to_owned(),
        ));
    }
    if let Some(pid) = setup.broker.exited() {
        return Err(Error(format!("no process has the id {pid}")));
    }
    for dir in &setup.broker.data_dirs {
        std::fs::read_dir(dir).map_err(cannot(format!("read {}", dir.display())))?;
    }
    if let Some(room) = (setup.broker.max_run_bytes()).filter(|_| !workload.only_reads()) {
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
    let sample = payload::read_sample(&workload)?;
    let mut admin = Admin::connect(setup.connection.clone())?;
    let mut topics = RunTopics::new(setup);
    let mut result = topics
        .prepare(&mut admin, &mut workload, setup)
        .and_then(|()| generate(&workload, setup, &topics, &sample));
    let has_other_writers = result.as_ref().is_ok_and(|it| it.faults.foreign > 0);
    let left = (!setup.broker_is_disposable)
        .then(|| topics.remove(&mut admin, setup.keep, has_other_writers))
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
    sample: &[u8],
) -> Result<Report, Error> {
    let mut remote = Vec::new();
    if let Some((addresses, token)) = &setup.workers {
        for address in addresses {
            remote.push(RemoteWorker::connect(address, token)?);
        }
    }
    let payloads = &Payloads::new(workload, topics.run_id, sample);
    let (workers, threads) = (remote.len(), RemoteWorker::deal_places(&mut remote));
    let shared = &RunState::new(
        workload,
        setup,
        topics,
        if workers > 0 {
            threads
        } else {
            setup.cores.len()
        },
    );
    let mut report = Report::new(workload, setup.broker.data_dir());
    let recorder = Recorder::new(shared)?;
    // This thread's work must not be taken from the broker's cores.
    pin_thread(setup.cores[0]).map_err(cannot("pin the generator"))?;
    let (mut outcome, drain) = thread::scope(|scope| {
        let follow = |worker: RemoteWorker| scope.spawn(move || worker.follow(shared, sample));
        let threads = match remote.is_empty() {
            true => generator::start(scope, shared, payloads),
            false => remote.into_iter().map(follow).collect(),
        };
        let mut driver = RunDriver {
            shared,
            threads,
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
    // What a worker has read is known only from its last message.
    if lock(&shared.clock_errors_us).len() < workers {
        report.faults.unchecked += std::mem::take(&mut report.faults.lost);
    }
    report.faults.corrupt += shared.totals.unreadable.load(Relaxed);
    report.records_acked = shared.totals.acked.load(Relaxed);
    report.records_consumed = shared.totals.consumed.load(Relaxed);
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
        .flat_map(|thread| lock(thread).sent.clone());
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
    /// Those that make the load, or one for each worker that does.
    threads: Vec<GeneratorThread<'scope>>,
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
                return Err(Error(INTERRUPTED.to_owned()));
            }
            if self.threads.iter().any(GeneratorThread::is_finished) {
                return Err(Error("a thread of the generator ended".to_owned()));
            }
            let count = shared.totals.acked.load(Relaxed) + shared.totals.consumed.load(Relaxed);
            if count != progress {
                (progress, progress_at) = (count, Instant::now());
            } else if shared.setup.broker.exited().is_some() {
                return Err(Error("the broker's process has exited".to_owned()));
            } else if progress_at.elapsed()
                > shared.setup.connection.request_timeout
                    + shared.workload.linger.0
                    + shared.workload.burst_period.0
            {
                return Ok(false);
            }
            if shared.setup.broker.max_run_bytes() < self.room_bytes.map(|room| room / 2) {
                shared.controls.max_records.store(0, SeqCst);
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
            .find_map(|thread| lock(thread).obstacle.clone());
        let cause = obstacle
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        let timeout = humantime::format_duration(self.shared.setup.connection.request_timeout);
        Err(Error(format!(
            "no progress for {timeout} while {activity}{cause}"
        )))
    }

    /// Everything before the measurement: connecting, and the backlog or the warm-up.
    fn prepare(&mut self) -> Result<UsageSnapshot, Error> {
        let shared = self.shared;
        let workload = shared.workload;
        self.require("connecting", || {
            let assigned: usize = shared.threads.iter().map(|it| lock(it).assigned).sum();
            // The workers of a share group hold partitions together.
            shared.all_have_done(RunPhase::Connect)
                && (assigned == shared.checkers.len() || workload.is_queue())
        })?;
        if workload.backlog.0 > 0 {
            self.fill_backlog()?;
        }
        self.write_back = Some((WriteBackMeter::start(), shared.totals.acked.load(Relaxed)));
        let max_records = workload.records_in(workload.max_bytes);
        shared.controls.max_records.store(max_records, SeqCst);
        let warms_up = workload.backlog.0 == 0
            && !workload.warmup.0.is_zero()
            && !workload.reads_old_records();
        let mut start = self.snapshot();
        start.at += if shared.setup.workers.is_some() {
            WORKERS_NOTICE
        } else {
            TICK
        };
        let from_us = shared.micros(start.at);
        let measure_from_us = match warms_up {
            true => from_us + workload.warmup.0.as_micros() as u64,
            false => from_us,
        };
        shared
            .controls
            .measure_from_us
            .store(measure_from_us, SeqCst);
        shared.controls.pace_from_us.store(from_us, SeqCst);
        shared.enter(RunPhase::Run);
        thread::sleep(start.at.saturating_duration_since(Instant::now()));
        if !warms_up {
            return Ok(start);
        }
        // A limit on bytes must leave most of them for the measurement.
        self.require("warming up", || {
            start.at.elapsed() >= workload.warmup.0
                || shared.totals.acked.load(Relaxed) > max_records / 4
        })?;
        let start = self.snapshot();
        shared
            .controls
            .measure_from_us
            .fetch_min(shared.micros(start.at), SeqCst);
        Ok(start)
    }

    fn fill_backlog(&mut self) -> Result<(), Error> {
        let shared = self.shared;
        let records = shared.workload.records_in(shared.workload.backlog);
        shared.controls.max_records.store(records, SeqCst);
        shared.enter(RunPhase::Fill);
        self.require("writing the backlog", || {
            shared.totals.queued.load(Relaxed) >= records
        })?;
        shared.enter(RunPhase::Hold);
        self.require("writing the backlog", || {
            shared.all_have_done(RunPhase::Hold)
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
            totals,
            ..
        } = self.shared;
        let totals = totals.load();
        UsageSnapshot {
            at: Instant::now(),
            acked: totals.acked,
            consumed: totals.consumed,
            foreign_bytes: totals.foreign_bytes,
            generator_cpu: threads.iter().map(|thread| lock(thread).cpu).collect(),
            broker_cpu: setup.broker.cpu_time(),
            disk_busy: setup.broker.data_dir().and_then(disk_busy_time),
            stolen: stolen_time(),
        }
    }

    fn measure(&mut self, start: &UsageSnapshot) -> Result<(), Error> {
        let shared = self.shared;
        let RunState {
            workload, setup, ..
        } = shared;
        let is_full =
            || shared.totals.acked.load(Relaxed) >= shared.controls.max_records.load(Relaxed);
        let read_bytes = || shared.totals.foreign_bytes.load(Relaxed) / workload.readers() as u64;
        let has_read_enough = || {
            workload.backlog.0 > 0 && shared.lag() <= workload.records_in(workload.backlog) / 100
                || shared.all_have_done(RunPhase::Run)
                || workload.only_reads() && (1..=read_bytes()).contains(&workload.max_bytes.0)
        };
        let outcome = self.require("measuring", || {
            start.at.elapsed() >= workload.duration.0 || is_full() || has_read_enough()
        });
        let end = self.snapshot();
        shared
            .controls
            .pace_until_us
            .store(shared.micros(end.at), SeqCst);
        self.report.measured_from_secs = (start.at - shared.epoch).as_secs_f64();
        let broker_cores = setup.broker.cores().unwrap_or_default();
        let cores = if setup.workers.is_some() {
            &[][..]
        } else {
            &setup.cores
        };
        if broker_cores.iter().any(|core| cores.contains(core)) {
            self.report.notes.push(
                "the broker and the generator share cores, and may have slowed each other"
                    .to_owned(),
            );
        }
        start.measure_until(&end, workload, cores, broker_cores, self.report);
        if outcome.is_ok() && (end.acked, end.consumed) == (start.acked, start.consumed) {
            return Err(Error(match workload.only_reads() {
                true => "nothing was read while measuring".to_owned(),
                false => {
                    "nothing was acknowledged while measuring: raise --duration or --max-bytes"
                        .to_owned()
                }
            }));
        }
        if is_full() {
            let written_bytes = (end.acked as f64 * workload.record_size.mean_bytes()) as u64;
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
            .controls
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
                shared.controls.max_records.store(0, SeqCst);
            }
            shared.all_have_done(RunPhase::Finish)
        })
        .map_err(DrainError::Failed)?;
        if shared.workload.rate.0 > 0 && finish_from.elapsed() > timeout {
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
        let is_drained = || {
            let ends = named.iter().zip(&counted).cycle();
            shared
                .checkers
                .iter()
                .zip(ends)
                .all(|(checker, (named, counted))| {
                    let ReadProgress { position, foreign } = lock(checker).progress;
                    position >= *named && (*named > 0 || position - foreign as i64 >= *counted)
                })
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
        let (dirs, acked) = (
            &self.shared.setup.broker.data_dirs,
            &self.shared.totals.acked,
        );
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
        let outcome = generator::join(self.threads);
        if let Some((addresses, _)) = &self.shared.setup.workers {
            let mut errors_us = lock(&self.shared.clock_errors_us).clone();
            errors_us.sort_unstable();
            // A record's producer and its consumer may be off in opposite directions.
            let two_worst = errors_us.rchunks_exact(2).next();
            self.report.clock_error_us = Some(two_worst.map_or(0, |it| it.iter().sum()));
            self.report.generator.workers.clone_from(addresses);
        }
        if let Some(broker) = &mut self.report.broker {
            broker.peak_rss_bytes = self.shared.setup.broker.peak_rss_bytes();
        }
        outcome.and(self.recorder.finish(self.report))
    }
}
