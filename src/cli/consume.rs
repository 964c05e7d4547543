//! `hayase consume`: prints records, from chosen partitions or as a member of a group.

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

use super::group::select_partitions;
use super::options::{Cluster, parse_position};
use super::output::{Output, Stop, json, remark, with_output};
use super::{Failure, refuse_arguments};
use crate::client::{
    Admin, ConnectionConfig, Consumer, ConsumerConfig, Error, GroupConfig, GroupConsumer,
    IsolationLevel, OffsetReset, Position, Record, TopicPartition,
};
use crate::plain::escaped_except;

/// How often it commits, and looks for signals and for the end.
const TICK: Duration = Duration::from_millis(100);

const EXAMPLES: &str = "\
Examples:
  hayase consume words --exit-at-end                 everything that is there now
  hayase consume orders --from end --json            follow new records
  hayase consume orders -p 3 --from 1200 -n 10       ten records from an offset
  hayase consume orders --from 15m                   the last quarter of an hour, and on
  hayase consume orders refunds --group billing      share the work, and remember the place";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The topics to read
    #[arg(required = true)]
    topics: Vec<String>,
    /// Join this group, go on from its offsets, and commit what has been printed
    #[arg(short, long, conflicts_with = "partition")]
    group: Option<String>,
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
    cluster: Cluster,
}

enum Source {
    Partitions(Consumer),
    Group(GroupConsumer),
}

impl Source {
    fn poll(&mut self, timeout: Duration) -> Result<Option<Record<'_>>, Error> {
        match self {
            Self::Partitions(consumer) => consumer.poll(timeout),
            Self::Group(consumer) => consumer.poll(timeout),
        }
    }

    fn commit(&mut self) -> Result<(), Error> {
        match self {
            Self::Partitions(_) => Ok(()),
            Self::Group(consumer) => consumer.commit(),
        }
    }

    fn obstacle(&self) -> Option<Error> {
        match self {
            Self::Partitions(consumer) => consumer.obstacle(),
            Self::Group(consumer) => consumer.obstacle(),
        }
    }

    /// Whether each partition that it reads has got to its offset in `ends`.
    fn has_reached(&mut self, ends: &BTreeMap<TopicPartition, i64>) -> Result<bool, Error> {
        let assignment = match self {
            Self::Partitions(consumer) => consumer.assignment(),
            Self::Group(consumer) if consumer.generation().is_some() => consumer.assignment(),
            Self::Group(_) => return Ok(false),
        };
        for each in &assignment {
            let position = match self {
                Self::Partitions(consumer) => consumer.position(&each.topic, each.partition)?,
                Self::Group(consumer) => consumer.position(&each.topic, each.partition)?,
            };
            if ends.get(each).is_some_and(|end| position < *end) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    if args.group.is_some() && !matches!(args.from, Position::Start | Position::End) {
        refuse_arguments(
            "with --group, --from is start or end; `hayase group reset` moves a group elsewhere",
        );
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
        let mut source = args.open(connection, &partitions)?;
        let ends: Option<BTreeMap<_, _>> =
            ends.map(|ends| partitions.into_iter().zip(ends).collect());
        // It would count as having reached the end before the broker could object.
        if let Position::Offset(from) = args.from
            && let Some((partition, end)) = ends.iter().flatten().find(|(_, end)| **end < from)
        {
            return Err(Stop::Failed(format!(
                "{partition}: offset out of range: the end is at {end}"
            )));
        }
        args.print_records(&mut source, ends.as_ref(), timeout, out)?;
        out.flush()?;
        Ok(source.commit()?)
    })
}

/// The first signal sets the flag, so that the group is left tidily. A later one ends the process.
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
    ) -> Result<Source, Error> {
        if let Some(group) = &self.group {
            let mut config = GroupConfig::new(connection, group);
            // A record may be committed only once it has left the output buffer.
            config.auto_commit = None;
            config.consumer.isolation_level = self.isolation_level;
            config.consumer.reset = if self.from == Position::End {
                OffsetReset::Latest
            } else {
                OffsetReset::Earliest
            };
            let mut consumer = GroupConsumer::connect(config)?;
            consumer.subscribe(&self.topics)?;
            return Ok(Source::Group(consumer));
        }
        let mut config = ConsumerConfig::new(connection);
        config.isolation_level = self.isolation_level;
        let mut consumer = Consumer::connect(config)?;
        for each in partitions {
            consumer.assign(&each.topic, each.partition, self.from)?;
        }
        Ok(Source::Partitions(consumer))
    }

    fn print_records(
        &self,
        source: &mut Source,
        ends: Option<&BTreeMap<TopicPartition, i64>>,
        timeout: Duration,
        out: &mut Output,
    ) -> Result<(), Stop> {
        let interrupted = watch_signals()?;
        let is_terminal = io::stdout().is_terminal();
        let (mut printed, mut committed) = (0, 0);
        let (mut ticked_at, mut stuck_since) = (Instant::now(), None);
        while self.count.is_none_or(|count| printed < count) && !interrupted.load(Ordering::Relaxed)
        {
            // Output is flushed before any wait, and otherwise only when its buffer is full.
            let patience = if out.buffer().is_empty() {
                TICK
            } else {
                Duration::ZERO
            };
            if let Some(record) = source.poll(patience)? {
                self.print(&record, is_terminal, out)?;
                (printed, stuck_since) = (printed + 1, None);
            } else {
                out.flush()?;
            }
            if ticked_at.elapsed() < TICK {
                continue;
            }
            if committed < printed {
                out.flush()?;
                committed = printed;
                if let Err(error) = source.commit() {
                    remark(format_args!(
                        "warning: some records may be read again: {error}"
                    ));
                }
            }
            if ends.map(|ends| source.has_reached(ends)).transpose()? == Some(true) {
                break;
            }
            ticked_at = Instant::now();
            self.check_obstacle(source.obstacle(), timeout, &mut stuck_since)?;
        }
        Ok(())
    }

    /// A run that is meant to end gives up on an unreachable cluster. One that follows a topic
    /// says so and waits.
    fn check_obstacle(
        &self,
        obstacle: Option<Error>,
        timeout: Duration,
        stuck_since: &mut Option<Instant>,
    ) -> Result<(), Stop> {
        let Some(error) = obstacle else {
            *stuck_since = None;
            return Ok(());
        };
        if stuck_since.get_or_insert_with(Instant::now).elapsed() >= timeout {
            if self.exit_at_end || self.count.is_some() {
                return Err(error.into());
            }
            remark(format_args!("warning: still trying: {error}"));
            *stuck_since = None;
        }
        Ok(())
    }

    fn print(&self, record: &Record<'_>, is_terminal: bool, out: &mut Output) -> io::Result<()> {
        if self.json {
            return json(out, &as_json(record));
        }
        // A pipe or a file gets the very bytes. A terminal would obey some of them.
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
