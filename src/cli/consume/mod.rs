//! `hayase consume`: prints records, from chosen partitions or as a member of a consumer group or
//! a share group.

mod format;
mod source;

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::format::Format;
use self::source::{AnyConsumer, ShareWorker};
use super::Failure;
use super::options::{ConnectionArgs, POSITION_HELP, parse_pair};
use super::output::{Output, Stop, json, print_note, with_output};
use super::progress::Progress;
use crate::client::{
    AcquireMode, Admin, Error, ErrorKind, GroupConfig, GroupConsumer, IsolationLevel, OffsetReset,
    Position, Record, ShareConfig, ShareConsumer, TopicPartition,
};
use crate::tools::filter::RecordFilter;
use crate::tools::names::{matching_topics, select_partitions};
use crate::tools::range::{Polled, RangeReader, Selection, Start};
use crate::tools::record::OwnedRecord;
use crate::tools::values::parse_position;

/// How often it commits, and looks for signals and for the end.
const TICK: Duration = Duration::from_millis(100);

const EXAMPLES: &str = "\
Examples:
  hayase consume words --exit-at-end                 everything that is there now
  hayase consume orders --from end --json            follow new records
  hayase consume orders -p 3 --from 1200 -n 10       ten records from an offset
  hayase consume orders --from 15m                   the last quarter of an hour, and on
  hayase consume orders --last 10                    the newest ten
  hayase consume orders --from 2026-01-30 --until 2026-01-31 --grep 'order-17\\b'
  hayase consume 'orders.*' --regex --format '%t %p %o %d %k %v'
  hayase consume orders refunds --group billing      share the work, and remember the place
  hayase consume mail --group mailers --share        take records as from a queue";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The topics to read
    #[arg(required = true)]
    topics: Vec<String>,
    /// The topics are regular expressions, for the whole names of topics that exist now
    #[arg(short, long)]
    regex: bool,
    /// Join this group, go on from its offsets, and commit what has been printed
    #[arg(short, long, conflicts_with_all = ["partition", "last", "until", "grep", "key", "header"])]
    group: Option<String>,
    /// The group is a share group: accept each record once it has been printed. Where the group
    /// starts and its isolation level are its own settings; see `hayase group alter`
    #[arg(long, requires = "group", conflicts_with_all = ["from", "exit_at_end", "isolation_level"])]
    share: bool,
    /// Read only these partitions, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    #[arg(short, long, value_name = "POSITION", default_value = "start", value_parser = parse_position,
        help = format!("{POSITION_HELP}. With --group: start or end, for partitions without a committed offset"))]
    from: Position,
    /// Print the newest N records that match, over all partitions, and stop
    #[arg(short, long, value_name = "N", conflicts_with = "from")]
    last: Option<u64>,
    /// After --last, go on with new records
    #[arg(long, requires = "last", conflicts_with_all = ["until", "exit_at_end"])]
    follow: bool,
    /// Stop before this position, and at the latest where --exit-at-end would
    #[arg(short, long, value_name = "POSITION", value_parser = parse_position)]
    until: Option<Position>,
    /// Only records whose key, value or a header has a match of this regular expression
    #[arg(long, value_name = "REGEX")]
    grep: Option<String>,
    /// --grep ignores the case of ASCII letters
    #[arg(short, long, requires = "grep")]
    ignore_case: bool,
    /// Only records with exactly this key
    #[arg(short, long)]
    key: Option<String>,
    /// Only records with this header (repeatable)
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    header: Vec<(String, String)>,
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
    #[arg(short = 'F', long, value_name = "TEMPLATE", value_parser = Format::parse, help = format::HELP,
        conflicts_with_all = ["json", "key_separator"])]
    format: Option<Format>,
    /// Print each record as a JSON object on one line, which `hayase produce --json` reads
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ConnectionArgs,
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
    let filter = args.filter().map_err(Failure::Usage)?;
    with_output(|out| {
        let connection = args.cluster.config()?;
        let timeout = connection.request_timeout;
        let mut source = args.open(&mut Admin::connect(connection)?, filter)?;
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
    fn filter(&self) -> Result<RecordFilter, String> {
        let mut filter = RecordFilter::default();
        if let Some(expression) = &self.grep {
            filter = filter.matching(expression, self.ignore_case)?;
        }
        if let Some(key) = &self.key {
            filter = filter.with_key(key.as_str());
        }
        let headers = self.header.iter().cloned();
        Ok(headers.fold(filter, |filter, (name, value)| {
            filter.with_header(name, value)
        }))
    }

    fn end(&self) -> Option<Position> {
        let stops = self.exit_at_end || self.last.is_some() && !self.follow;
        self.until.or(stops.then_some(Position::End))
    }

    fn open(&self, admin: &mut Admin, filter: RecordFilter) -> Result<AnyConsumer, Error> {
        let topics = match self.regex {
            true => matching_topics(admin, &self.topics)?,
            false => self.topics.clone(),
        };
        let partitions = select_partitions(admin, &topics, &self.partition)?;
        match &self.group {
            Some(group) if self.share => self.join_share_group(admin, group, &topics),
            Some(group) => self.join_group(admin, group, &topics, partitions),
            None => {
                let selection = Selection {
                    partitions,
                    start: self.last.map_or(Start::At(self.from), Start::Last),
                    end: self.end(),
                    isolation_level: self.isolation_level,
                    filter,
                };
                let progress = Progress::counting("Searching", "records", None);
                let go_on = |count| {
                    progress.set(count);
                    true
                };
                RangeReader::open(admin, selection, go_on).map(AnyConsumer::Partitions)
            }
        }
    }

    fn join_share_group(
        &self,
        admin: &Admin,
        group: &str,
        topics: &[String],
    ) -> Result<AnyConsumer, Error> {
        let mut config = ShareConfig::new(admin.connection().clone(), group);
        // A commit waits for the fetch in flight.
        config.fetch_max_wait = TICK;
        if self.count.is_some() {
            config.acquire_mode = AcquireMode::RecordLimit;
        }
        let max_records = config.max_records;
        let mut consumer = ShareConsumer::connect(config)?;
        consumer.subscribe(topics)?;
        Ok(AnyConsumer::Share(ShareWorker::new(
            consumer,
            self.count,
            max_records,
        )))
    }

    fn join_group(
        &self,
        admin: &mut Admin,
        group: &str,
        topics: &[String],
        partitions: Vec<TopicPartition>,
    ) -> Result<AnyConsumer, Error> {
        let mut config = GroupConfig::new(admin.connection().clone(), group);
        config.consumer.isolation_level = self.isolation_level;
        config.consumer.reset = match self.from {
            Position::End => OffsetReset::Latest,
            _ => OffsetReset::Earliest,
        };
        // A record may be committed only once it has left the output buffer.
        config.auto_commit = None;
        let mut ends = None;
        if self.exit_at_end {
            config.consumer.expect_no_new_records();
            ends = Some(admin.offsets_under(self.isolation_level, &partitions, Position::End)?);
        }
        let mut consumer = GroupConsumer::connect(config)?;
        if let Some(ends) = ends {
            consumer.stop_at(partitions.into_iter().zip(ends).collect());
        }
        consumer.subscribe(topics)?;
        Ok(AnyConsumer::Group(consumer))
    }

    fn print_records(
        &self,
        source: &mut AnyConsumer,
        timeout: Duration,
        out: &mut Output,
    ) -> Result<(), Stop> {
        let interrupted = watch_signals()?;
        let is_terminal = io::stdout().is_terminal();
        let format =
            (self.format.clone()).unwrap_or_else(|| Format::plain(self.key_separator.as_deref()));
        // Whatever reads a pipe may print to the same terminal.
        let is_file = std::fs::metadata("/dev/stdout").is_ok_and(|output| output.is_file());
        let mut progress = match is_file || is_terminal && self.end().is_some() {
            true => Progress::counting("Reading", "records", source.offset_count()),
            false => Progress::hidden(),
        };
        let (mut printed, mut committed, mut skipped) = (0, 0, 0);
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
            let mut has_ended = false;
            let outcome = match source.poll(poll_timeout) {
                Ok(Polled::Record(record)) => {
                    if is_terminal {
                        progress = Progress::hidden();
                    }
                    match self.json {
                        true => json(out, &OwnedRecord::from(record).to_json()),
                        false => format.print(&record, is_terminal, out),
                    }?;
                    stall.take_if(|stall| stall.is_ended_by(&record));
                    printed += 1;
                    Ok(())
                }
                Ok(Polled::Skipped) => {
                    (skipped, stall) = (skipped + 1, stall.filter(|it| it.partition.is_some()));
                    Ok(())
                }
                Ok(Polled::Idle) => Ok(out.flush()?),
                Ok(Polled::Ended) => {
                    has_ended = true;
                    Ok(())
                }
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
            if has_ended {
                break;
            }
            if ticked_at.elapsed() < TICK {
                continue;
            }
            progress.set(printed + skipped);
            if committed < printed {
                out.flush()?;
                committed = printed;
                if let Err(error) = source.commit() {
                    print_note(format_args!(
                        "warning: some records may be read again: {error}"
                    ));
                }
            }
            if self.exit_at_end && source.has_group_ended() {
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
        } else if self.end().is_some() || self.count.is_some() || error.is_damage() {
            let timeout = humantime::format_duration(timeout);
            return Err(Stop::Failed(format!("{error}; gave up after {timeout}")));
        } else {
            print_note(format_args!("warning: still trying: {error}"));
        }
        Ok(())
    }
}
