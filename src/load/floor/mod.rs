//! The floor: the least that any broker must spend on a workload's bytes, on this machine.
//!
//! A bare loop receives the workload's batches over loopback, checksums them, writes them to one
//! file and sends them to each reader. It has no protocol, partitions, indexes or fetch requests.

mod feeder;
mod server;
mod store;

use std::io;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};

use super::local_broker::{LocalBroker, scratch_dir};
use super::payload::{self, Payloads};
use super::report::INTERRUPTED;
use super::stamp::Stamp;
use super::usage::{UsageSnapshot, disk_busy_time, stolen_time};
use super::write_back::WriteBackMeter;
use super::{Error, Report, Workload, cannot};
use crate::protocol::batch::BatchBuilder;
use crate::runtime::{pin_thread, raise_open_file_limit, thread_cpu_time};

/// The parameters that the server and the feeder share, and their counters.
struct FloorState {
    /// One batch. Every producer sends it over and over.
    frame: Vec<u8>,
    records_per_frame: u64,
    frames_per_request: usize,
    /// How many frames a producer may have unacknowledged.
    window: usize,
    max_lag_frames: u64,
    syncs: bool,
    acked_frames: AtomicU64,
    read_bytes: AtomicU64,
    server_cpu_ns: AtomicU64,
    feeder_cpu_ns: AtomicU64,
    stop: AtomicBool,
}

impl FloorState {
    fn new(workload: &Workload) -> Result<Self, Error> {
        let records = match workload.keys.0 {
            0 => workload.batch_records(),
            // Keys scatter a request's records over the partitions.
            keys => (workload.request_records() / workload.partitions.min(keys as usize))
                .clamp(1, workload.batch_records()),
        };
        let mut payloads = Payloads::new(workload, 1, &payload::read_sample(workload)?);
        let mut batch = BatchBuilder::new(workload.codec.0.codec());
        for sequence in 0..records as u64 {
            let key = (workload.keys.0 > 0).then(|| payload::key(sequence as u32));
            let value = payloads.value(
                Stamp {
                    producer: 0,
                    sequence,
                    due_us: 0,
                },
                0,
                key,
            );
            batch.push(0, key.as_ref().map(|key| &key[..]), Some(value), &[]);
        }
        let frames_per_request = (workload.request_records() / records).max(1);
        Ok(Self {
            frame: batch.finish().to_vec(),
            records_per_frame: records as u64,
            frames_per_request,
            window: frames_per_request * workload.in_flight,
            max_lag_frames: workload.records_in(workload.max_lag) / records as u64,
            // As Hayase does, unless the workload opts out.
            syncs: (workload.topic_config.get("flush.messages"))
                .or(workload.broker_config.get("log.flush.interval.messages"))
                .is_none_or(|count| count == "1"),
            acked_frames: 0.into(),
            read_bytes: 0.into(),
            server_cpu_ns: 0.into(),
            feeder_cpu_ns: 0.into(),
            stop: false.into(),
        })
    }

    fn acked_records(&self) -> u64 {
        self.acked_frames.load(Relaxed) * self.records_per_frame
    }

    fn snapshot(&self, dir: &Path) -> UsageSnapshot {
        UsageSnapshot {
            at: Instant::now(),
            acked: self.acked_records(),
            consumed: self.read_bytes.load(Relaxed) / self.frame.len() as u64
                * self.records_per_frame,
            foreign_bytes: 0,
            generator_cpu: vec![Duration::from_nanos(self.feeder_cpu_ns.load(Relaxed))],
            broker_cpu: Some(Duration::from_nanos(self.server_cpu_ns.load(Relaxed))),
            disk_busy: disk_busy_time(dir),
            stolen: stolen_time(),
        }
    }
}

/// One end of the connections: the producers' first, then the readers'.
struct Sockets {
    streams: Vec<mio::net::TcpStream>,
    producers: usize,
    /// Whether a read may bring something. Set by the poll, and cleared by a read that comes short.
    readable: Vec<bool>,
    poll: Poll,
    events: Events,
    cpu_noted_at: Instant,
}

impl Sockets {
    fn pair(producers: usize, readers: usize) -> io::Result<(Self, Self)> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let connect = |_| {
            Ok((
                TcpStream::connect(listener.local_addr()?)?,
                listener.accept()?.0,
            ))
        };
        let (near, far) = (0..producers + readers)
            .map(connect)
            .collect::<io::Result<_>>()?;
        Ok((Self::new(near, producers)?, Self::new(far, producers)?))
    }

    fn new(plain: Vec<TcpStream>, producers: usize) -> io::Result<Self> {
        let poll = Poll::new()?;
        let mut streams = Vec::new();
        for stream in plain {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            let mut stream = mio::net::TcpStream::from_std(stream);
            poll.registry().register(
                &mut stream,
                Token(streams.len()),
                Interest::READABLE | Interest::WRITABLE,
            )?;
            streams.push(stream);
        }
        Ok(Self {
            readable: vec![false; streams.len()],
            streams,
            producers,
            poll,
            events: Events::with_capacity(1024),
            cpu_noted_at: Instant::now(),
        })
    }

    /// Sleeps only if `may_sleep` and nothing is left to read. It also keeps `cpu_ns` up to date.
    fn wait(&mut self, may_sleep: bool, cpu_ns: &AtomicU64) -> io::Result<()> {
        const TICK: Duration = Duration::from_millis(2);
        if self.cpu_noted_at.elapsed() >= TICK {
            self.cpu_noted_at = Instant::now();
            cpu_ns.store(thread_cpu_time().as_nanos() as u64, Relaxed);
        }
        let timeout = if may_sleep && !self.readable.contains(&true) {
            TICK
        } else {
            Duration::ZERO
        };
        unless_blocked(self.poll.poll(&mut self.events, Some(timeout)).map(|()| 0))?;
        for event in &self.events {
            self.readable[event.token().0] |= event.is_readable();
        }
        Ok(())
    }

    fn read(&mut self, index: usize, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.readable[index] {
            return Ok(0);
        }
        let length = unless_blocked(io::Read::read(&mut self.streams[index], buffer))?;
        self.readable[index] = length == buffer.len();
        Ok(length)
    }
}

/// A call that would have blocked moved no bytes.
fn unless_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            ) =>
        {
            Ok(0)
        }
        other => other,
    }
}

/// Runs the bare loop on `server_core` and its load on `feeder_core`, always at peak rate.
pub fn measure_floor(
    workload: &Workload,
    parent_dir: &Path,
    server_core: usize,
    feeder_core: usize,
    interrupted: &AtomicBool,
) -> Result<Report, Error> {
    if workload.rate.0 > 0 || workload.backlog.0 > 0 {
        return Err(Error(
            "the floor is measured at peak rate with no backlog: add --rate 0 --backlog 0"
                .to_owned(),
        ));
    }
    if workload.record_size.is_mixed()
        || workload.has_transactions()
        || workload.only_reads()
        || workload.replication_factor > 1
    {
        return Err(Error(
            "the floor writes one copy of records of one size, without transactions".to_owned(),
        ));
    }
    raise_open_file_limit();
    let dir = scratch_dir(parent_dir)?;
    let mut report = Report::new(workload, Some(dir.path()));
    let room = LocalBroker {
        pids: Vec::new(),
        data_dirs: vec![dir.path().to_owned()],
    }
    .max_run_bytes();
    let max_records = workload
        .records_in(workload.max_bytes)
        .min(room.unwrap_or(u64::MAX) / workload.record_size.max_bytes());
    let traffic = &FloorState::new(workload)?;
    let file = &tempfile::tempfile_in(dir.path()).map_err(cannot("create the floor's file"))?;
    let (mut near, mut far) =
        Sockets::pair(workload.topics * workload.producers, workload.readers())
            .map_err(cannot("connect over loopback"))?;
    pin_thread(feeder_core).map_err(cannot("pin the generator"))?;
    let write_back = WriteBackMeter::start();
    let outcome = thread::scope(|scope| {
        let threads = [
            scope.spawn(|| {
                pin_thread(server_core).and_then(|()| server::serve(traffic, &mut far, file))
            }),
            scope.spawn(|| feeder::feed(traffic, &mut near)),
        ];
        let after = |time: Duration, records: u64| {
            let deadline = Instant::now() + time;
            while Instant::now() < deadline
                && traffic.acked_records() < records
                && !interrupted.load(Relaxed)
                && !threads.iter().any(|thread| thread.is_finished())
            {
                thread::sleep(Duration::from_millis(10));
            }
            traffic.snapshot(dir.path())
        };
        let start = after(workload.warmup.0, max_records / 4);
        let end = after(workload.duration.0, max_records);
        traffic.stop.store(true, Relaxed);
        start.measure_until(
            &end,
            workload,
            &[feeder_core],
            vec![server_core],
            &mut report,
        );
        threads.map(|thread| {
            thread
                .join()
                .unwrap_or_else(|_| Err(io::Error::other("a thread panicked")))
        })
    });
    report.records_acked = traffic.acked_records();
    let spent = write_back.finish(&[dir.path().to_owned()]);
    let spent = spent.map_err(cannot("write the floor's file back"))?;
    report.add_write_back(spent, report.records_acked);
    report.faults.unchecked = report.records_acked;
    let failure = outcome
        .into_iter()
        .find_map(Result::err)
        .map(|error| format!("the floor failed: {error}"));
    report.error = failure.or_else(|| interrupted.load(Relaxed).then(|| INTERRUPTED.to_owned()));
    Ok(report)
}
