//! `hayase consume`: prints records, from chosen partitions or as a member of a consumer group or
//! a share group.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::Failure;
use super::group::select_partitions;
use super::options::{ConnectionArgs, parse_position};
use super::output::{Output, Stop, json, print_note, with_output};
use crate::client::{
    AcknowledgeType, AcquireMode, Admin, ConnectionConfig, Consumer, ConsumerConfig, Error,
    ErrorKind, GroupConfig, GroupConsumer, IsolationLevel, OffsetJump, OffsetReset, Position,
    Record, RecordLock, ShareConfig, ShareConsumer, TopicPartition,
};
use crate::escape::escaped_except;

/// How often it commits, and looks for signals and for the end.
const TICK: Duration = Duration::from_millis(100);

const EXAMPLES: &str = "\
Examples:
  hayase consume words --exit-at-end                 everything that is there now
  hayase consume orders --from end --json            follow new records
  hayase consume orders -p 3 --from 1200 -n 10       ten records from an offset
  hayase consume orders --from 15m                   the last quarter of an hour, and on
  hayase consume orders refunds --group billing      share the work, and remember the place
  hayase consume mail --group mailers --share        take records as from a queue";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The topics to read
    #[arg(required = true)]
    topics: Vec<String>,
    /// Join this group, go on from its offsets, and commit what has been printed
    #[arg(short, long, conflicts_with = "partition")]
    group: Option<String>,
    /// The group is a share group: accept each record once it has been printed. Where the group
    /// starts and its isolation level are its own settings; see `hayase group alter`
    #[arg(long, requires = "group", conflicts_with_all = ["from", "exit_at_end", "isolation_level"])]
    share: bool,
    /// Read only these partitions, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// start, end, an offset, a UTC time (2026-01-31T12:00:00Z), @MILLISECONDS or an age (15m).
    /// With --group: start or end, for partitions without a committed offset
    #[arg(short, long, value_name = "POSITION", default_value = "start", value_parser = parse_position)]
    from: Position,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Stop once the records that were there at the start have been printed
    #[arg(short, long)]
    exit_at_end: bool,
    /// read_committed leaves out aborted transactions, and waits for open ones to end
    #[arg(long, value_name = "LEVEL", default_value_t = IsolationLevel::ReadUncommitted)]
    isolation_level: IsolationLevel,
    /// Print each record's key and SEPARATOR before its value
    #[arg(short = 'K', long, value_name = "SEPARATOR", conflicts_with = "json")]
    key_separator: Option<String>,
    /// Print each record as a JSON object on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ConnectionArgs,
}

enum AnyConsumer {
    Partitions(Consumer),
    Group(GroupConsumer),
    Share(ShareWorker),
}

struct ShareWorker {
    consumer: ShareConsumer,
    /// Of the records that were polled, and may still be in the output buffer.
    locks: Vec<RecordLock>,
    /// With `--count`, the records still wanted. Any more would be released, at the cost of one of
    /// their delivery attempts.
    wanted: Option<u64>,
    max_records: usize,
}

impl ShareWorker {
    fn poll(&mut self, timeout: Duration) -> Result<Option<Record<'_>>, Error> {
        if let Some(wanted) = self.wanted {
            (self.consumer).set_max_records(wanted.clamp(1, self.max_records as u64) as usize);
        }
        Ok(self.consumer.poll(timeout)?.map(|acquired| {
            let record = *acquired;
            self.locks.push(acquired.into_lock());
            self.wanted = self.wanted.map(|wanted| wanted.saturating_sub(1));
            record
        }))
    }

    fn accept_polled(&mut self) {
        for lock in self.locks.drain(..) {
            self.consumer.acknowledge(lock, AcknowledgeType::Accept);
        }
    }
}

impl AnyConsumer {
    fn poll(&mut self, timeout: Duration) -> Result<Option<Record<'_>>, Error> {
        match self {
            Self::Partitions(consumer) => consumer.poll(timeout),
            Self::Group(consumer) => consumer.poll(timeout),
            Self::Share(worker) => worker.poll(timeout),
        }
    }

    /// Accepts a share group's records before the next fetch, so that the acknowledgements ride on it.
    fn accept_before_fetching(&mut self, out: &mut Output) -> io::Result<()> {
        if let Self::Share(worker) = self
            && !worker.consumer.has_buffered()
        {
            out.flush()?;
            worker.accept_polled();
        }
        Ok(())
    }

    /// The output must have been flushed.
    fn commit(&mut self) -> Result<(), Error> {
        match self {
            Self::Partitions(_) => Ok(()),
            Self::Group(consumer) => consumer.commit(),
            Self::Share(worker) => {
                worker.accept_polled();
                worker.consumer.commit()
            }
        }
    }

    fn obstacle(&self) -> Option<Error> {
        match self {
            Self::Partitions(consumer) => consumer.obstacle(),
            Self::Group(consumer) => consumer.obstacle(),
            Self::Share(worker) => worker.consumer.obstacle(),
        }
    }

    fn take_jump(&mut self) -> Option<OffsetJump> {
        match self {
            Self::Partitions(consumer) => consumer.take_jump(),
            Self::Group(consumer) => consumer.take_jump(),
            Self::Share(_) => None,
        }
    }

    fn has_ended(&self) -> bool {
        match self {
            Self::Partitions(consumer) => consumer.has_ended(),
            Self::Group(consumer) => consumer.has_ended(),
            Self::Share(_) => false,
        }
    }
}

/// A fetch error that persists.
struct FetchStall {
    since: Instant,
    /// `None` if the error concerns the whole cluster.
    partition: Option<TopicPartition>,
}

impl FetchStall {
    fn is_ended_by(&self, record: &Record<'_>) -> bool {
        (self.partition.as_ref())
            .is_none_or(|it| it.partition == record.partition() && it.topic == record.topic())
    }
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    if args.group.is_some() && !matches!(args.from, Position::Start | Position::End) {
        return Err(Failure::Usage(
            "with --group, --from is start or end; `hayase group reset` moves a group elsewhere"
                .to_owned(),
        ));
    }
    with_output(|out| {
        let connection = args.cluster.config()?;
        let timeout = connection.request_timeout;
        let mut admin = Admin::connect(connection.clone())?;
        let partitions = select_partitions(&mut admin, &args.topics, &args.partition)?;
        let ends = args
            .exit_at_end
            .then(|| admin.offsets_under(args.isolation_level, &partitions, Position::End))
            .transpose()?;
        drop(admin);
        let ends = ends.map(|ends| partitions.iter().cloned().zip(ends).collect());
        let mut source = args.open(connection, &partitions, ends)?;
        args.print_records(&mut source, timeout, out)?;
        out.flush()?;
        Ok(source.commit()?)
    })
}

/// The first signal sets the flag, so that the consumer leaves its group cleanly. A later one ends
/// the process.
fn watch_signals() -> Result<Arc<AtomicBool>, Stop> {
    let mut signals = Signals::new([SIGINT, SIGTERM])
        .map_err(|error| Stop::Failed(format!("cannot handle signals: {error}")))?;
    let interrupted = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&interrupted);
    std::thread::spawn(move || {
        let mut first_at = None;
        for signal in signals.forever() {
            flag.store(true, Ordering::Relaxed);
            // `timeout` and its like signal the process and its group, so one request comes twice.
            if first_at.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(1) {
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        }
    });
    Ok(interrupted)
}

impl Args {
    fn open(
        &self,
        connection: ConnectionConfig,
        partitions: &[TopicPartition],
        ends: Option<BTreeMap<TopicPartition, i64>>,
    ) -> Result<AnyConsumer, Error> {
        if let Some(group) = self.group.as_ref().filter(|_| self.share) {
            let mut config = ShareConfig::new(connection, group);
            // A commit waits for the fetch in flight.
            config.fetch_max_wait = TICK;
            if self.count.is_some() {
                config.acquire_mode = AcquireMode::RecordLimit;
            }
            let max_records = config.max_records;
            let mut consumer = ShareConsumer::connect(config)?;
            consumer.subscribe(&self.topics)?;
            return Ok(AnyConsumer::Share(ShareWorker {
                consumer,
                locks: Vec::new(),
                wanted: self.count,
                max_records,
            }));
        }
        let mut config = ConsumerConfig::new(connection.clone());
        config.isolation_level = self.isolation_level;
        if ends.is_some() {
            // Every wanted record exists already, so long polling would only add delay.
            config.fetch_max_wait = Duration::from_millis(10);
        }
        if let Some(group) = &self.group {
            config.reset = if self.from == Position::End {
                OffsetReset::Latest
            } else {
                OffsetReset::Earliest
            };
            let mut group = GroupConfig::new(connection, group);
            // A record may be committed only once it has left the output buffer.
            (group.consumer, group.auto_commit) = (config, None);
            let mut consumer = GroupConsumer::connect(group)?;
            if let Some(ends) = ends {
                consumer.stop_at(ends);
            }
            consumer.subscribe(&self.topics)?;
            return Ok(AnyConsumer::Group(consumer));
        }
        let mut consumer = Consumer::connect(config)?;
        if let Some(ends) = ends {
            consumer.stop_at(ends);
        }
        for each in partitions {
            consumer.assign(&each.topic, each.partition, self.from)?;
        }
        Ok(AnyConsumer::Partitions(consumer))
    }

    fn print_records(
        &self,
        source: &mut AnyConsumer,
        timeout: Duration,
        out: &mut Output,
    ) -> Result<(), Stop> {
        let interrupted = watch_signals()?;
        let is_terminal = io::stdout().is_terminal();
        let (mut printed, mut committed) = (0, 0);
        let (mut ticked_at, mut stall) = (Instant::now(), None::<FetchStall>);
        while self.count.is_none_or(|count| printed < count) && !interrupted.load(Ordering::Relaxed)
        {
            source.accept_before_fetching(out)?;
            // Output is flushed before any wait, and otherwise only when its buffer is full.
            let poll_timeout = if out.buffer().is_empty() {
                TICK
            } else {
                Duration::ZERO
            };
            let outcome = match source.poll(poll_timeout) {
                Ok(Some(record)) => {
                    self.print(&record, is_terminal, out)?;
                    stall.take_if(|stall| stall.is_ended_by(&record));
                    printed += 1;
                    Ok(())
                }
                Ok(None) => Ok(out.flush()?),
                Err(error) => Err(error),
            };
            while let Some(jump) = source.take_jump() {
                print_note(format_args!("warning: {jump}"));
            }
            match outcome {
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    print_note(format_args!("warning: {error}; fetching it again"));
                }
                outcome => outcome?,
            }
            if ticked_at.elapsed() < TICK {
                continue;
            }
            if committed < printed {
                out.flush()?;
                committed = printed;
                if let Err(error) = source.commit() {
                    print_note(format_args!(
                        "warning: some records may be read again: {error}"
                    ));
                }
            }
            if self.exit_at_end && source.has_ended() {
                break;
            }
            ticked_at = Instant::now();
            self.check_obstacle(source.obstacle(), timeout, &mut stall)?;
        }
        Ok(())
    }

    /// A bounded run fails on an unreachable cluster, and an unbounded one warns and keeps waiting.
    /// Both fail on corruption that is not repaired within the timeout.
    fn check_obstacle(
        &self,
        obstacle: Option<Error>,
        timeout: Duration,
        stall: &mut Option<FetchStall>,
    ) -> Result<(), Stop> {
        let Some(error) = obstacle else {
            *stall = None;
            return Ok(());
        };
        let since = stall.take().map_or_else(Instant::now, |stall| stall.since);
        if since.elapsed() < timeout {
            let partition = error.partition().cloned();
            *stall = Some(FetchStall { since, partition });
        } else if self.exit_at_end || self.count.is_some() || error.is_damage() {
            let timeout = humantime::format_duration(timeout);
            return Err(Stop::Failed(format!("{error}; gave up after {timeout}")));
        } else {
            print_note(format_args!("warning: still trying: {error}"));
        }
        Ok(())
    }

    fn print(&self, record: &Record<'_>, is_terminal: bool, out: &mut Output) -> io::Result<()> {
        if self.json {
            return json(out, &as_json(record));
        }
        // A pipe or a file gets the raw bytes. A terminal would interpret control characters.
        let write = |out: &mut Output, bytes: Option<&[u8]>| match bytes.unwrap_or_default() {
            bytes if is_terminal => {
                let text = String::from_utf8_lossy(bytes);
                out.write_all(escaped_except(&text, &['\n', '\t']).as_bytes())
            }
            bytes => out.write_all(bytes),
        };
        if let Some(separator) = &self.key_separator {
            write(out, record.key())?;
            out.write_all(separator.as_bytes())?;
        }
        write(out, record.value())?;
        out.write_all(b"\n")
    }
}

fn as_json(record: &Record<'_>) -> Map<String, Value> {
    let headers = record
        .headers()
        .map(|header| fields([("name", Some(header.name())), ("value", header.value())]));
    let mut object = fields([("key", record.key()), ("value", record.value())]);
    object.extend([
        ("topic".to_owned(), json!(record.topic())),
        ("partition".to_owned(), json!(record.partition())),
        ("offset".to_owned(), json!(record.offset())),
        ("timestamp_ms".to_owned(), json!(record.timestamp_ms())),
        ("headers".to_owned(), headers.collect()),
    ]);
    object
}

/// Bytes that are not UTF-8 go under `<name>_base64` instead, so that nothing is lost or guessed.
fn fields(named: [(&str, Option<&[u8]>); 2]) -> Map<String, Value> {
    let field = |(name, bytes): (&str, Option<&[u8]>)| match bytes
        .map(|bytes| str::from_utf8(bytes).map_err(|_| bytes))
        .transpose()
    {
        Ok(text) => (name.to_owned(), json!(text)),
        Err(bytes) => (format!("{name}_base64"), json!(STANDARD.encode(bytes))),
    };
    named.into_iter().map(field).collect()
}
