//! `hayase produce`: each line of standard input becomes a record.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read};
use std::time::Duration;

use encoding_rs::{Encoding, UTF_8};

use super::Failure;
use super::options::{ConnectionArgs, parse_pair};
use super::output::{Stop, print_note, with_output};
use super::progress::Progress;
use crate::client::{
    Acks, Admin, Compression, Delivery, ErrorKind, Header, Producer, ProducerConfig, ProducerRecord,
};
use crate::tools::record::OwnedRecord;
use crate::tools::values::format_size;

/// Within what consumers fetch from a partition by default.
const MAX_BATCH_BYTES: usize = 1_000_000;

const EXAMPLES: &str = "\
Examples:
  hayase produce words < lines.txt
  echo 'alice:logged in' | hayase produce events --key-separator : -H source=web
  echo 'alice:' | hayase produce profiles --key-separator : --empty-is-null    delete a key
  hayase consume orders -e --json | hayase produce orders-copy --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The topic to write to. If the broker has to create it, a note says so [default with --json:
    /// each record's own]
    #[arg(required_unless_present = "json")]
    topic: Option<String>,
    /// Each line is an object as `hayase consume --json` prints it. Its key, value, headers, time and
    /// partition are kept
    #[arg(long, conflicts_with_all = ["key", "key_separator", "empty_is_null"])]
    json: bool,
    /// With --json, choose partitions anew, as for a topic with another number of them
    #[arg(long, requires = "json", conflicts_with = "partition")]
    repartition: bool,
    /// Write to this partition [default: by key, or each in turn]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Give every record this key
    #[arg(short, long, conflicts_with = "key_separator")]
    key: Option<String>,
    /// Split each line into key and value at the first SEPARATOR
    #[arg(short = 'K', long, value_name = "SEPARATOR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Add a header to every record (repeatable)
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    header: Vec<(String, String)>,
    /// Send an empty value as null, which deletes its key from a compacted topic
    #[arg(long)]
    empty_is_null: bool,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(short = 'z', long, value_name = "CODEC", default_value = "none")]
    compression: Compression,
    /// 0, 1 or all. Below all, a retry may duplicate records
    #[arg(long, default_value = "all", allow_negative_numbers = true)]
    acks: Acks,
    /// How long a batch waits for more lines [default: 5ms, or 100ms if the input is a file]
    #[arg(long, value_name = "TIME", value_parser = crate::tools::values::parse_duration)]
    linger: Option<Duration>,
    #[command(flatten)]
    cluster: ConnectionArgs,
}

/// The outcomes of the lines sent so far.
#[derive(Default)]
struct Deliveries {
    /// With the numbers of their lines.
    pending: VecDeque<(u64, Delivery)>,
    written: u64,
    first_failure: Option<String>,
}

impl Deliveries {
    fn take_finished(&mut self) {
        while let Some((number, delivery)) = self.pending.pop_front_if(|(_, it)| it.is_done()) {
            match delivery.wait() {
                Ok(_) => self.written += 1,
                Err(error) => {
                    _ = self
                        .first_failure
                        .get_or_insert_with(|| format!("line {number}: {error}"))
                }
            }
        }
    }
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    with_output(|_| {
        let mut config = ProducerConfig::new(args.cluster.config()?);
        (config.acks, config.idempotent) = (args.acks, args.acks == Acks::All);
        (config.compression, config.linger) = (args.compression, args.linger());
        config.delivery_timeout = config
            .connection
            .request_timeout
            .saturating_add(config.linger);
        let mut admin = Admin::connect(config.connection.clone())?;
        config.batch_bytes = args.batch_bytes(&mut admin).unwrap_or(config.batch_bytes);
        drop(admin);
        // JSON may take six bytes for one.
        let longest_line = config.buffer_bytes as u64 * if args.json { 6 } else { 1 };
        let producer = Producer::connect(config)?;
        if io::stdin().is_terminal() {
            print_note("Each line is a record. End with Ctrl-D.");
        }
        let mut deliveries = Deliveries::default();
        let refusal = args
            .send_lines(&producer, longest_line, &mut deliveries)
            .err();
        // `deliveries` has the same failure, and knows its line.
        let _ = producer.flush();
        args.topic
            .iter()
            .for_each(|topic| note_creation(&producer, topic));
        deliveries.take_finished();
        match deliveries.first_failure.or(refusal) {
            Some(failure) => Err(Stop::Failed(format!(
                "{failure} (lines acknowledged: {})",
                deliveries.written
            ))),
            None => Ok(()),
        }
    })
}

impl Args {
    /// A file's next lines are there already, so its batches may as well fill.
    fn linger(&self) -> Duration {
        let is_file = std::fs::metadata("/dev/stdin").is_ok_and(|input| input.is_file());
        (self.linger).unwrap_or(Duration::from_millis(if is_file { 100 } else { 5 }))
    }

    /// As large as the topic allows, since a broker fsyncs each large batch. `None` if the topic does
    /// not exist yet, or this user may not see its settings.
    fn batch_bytes(&self, admin: &mut Admin) -> Option<usize> {
        let settings = admin.topic_config(self.topic.as_ref()?).ok()?;
        let limit = settings.iter().find(|it| it.name == "max.message.bytes")?;
        let limit_bytes: usize = limit.value.as_ref()?.parse().ok()?;
        // Compression can make a batch a little larger.
        Some((limit_bytes - limit_bytes / 16).clamp(1, MAX_BATCH_BYTES))
    }

    /// Stops at the first line that cannot be sent, or once an earlier one is known to have failed.
    fn send_lines(
        &self,
        producer: &Producer,
        longest_line: u64,
        deliveries: &mut Deliveries,
    ) -> Result<(), String> {
        let headers: Vec<_> = self
            .header
            .iter()
            .map(|(name, value)| Header::new(name, Some(value.as_bytes())))
            .collect();
        let (mut input, mut line) = (io::stdin().lock(), Vec::new());
        let is_typed = input.is_terminal();
        let progress = match is_typed {
            true => Progress::hidden(),
            false => Progress::counting("Producing", "records", None),
        };
        let mut held_blanks = Vec::new();
        for number in 1u64.. {
            line.clear();
            let read = input
                .by_ref()
                .take(longest_line)
                .read_until(b'\n', &mut line);
            match read.map_err(|error| format!("cannot read the input: {error}"))? as u64 {
                0 => break,
                bytes if bytes == longest_line => {
                    return Err(format!(
                        "line {number} is longer than {}",
                        format_size(bytes)
                    ));
                }
                _ => {}
            }
            deliveries.take_finished();
            if deliveries.first_failure.is_some() {
                break;
            }
            progress.set(deliveries.written);
            let line = content_of(&line, number == 1);
            // A person often presses Enter once more before Ctrl-D.
            if is_typed && line.is_empty() && !self.empty_is_null {
                held_blanks.push(number);
                continue;
            }
            for (number, line) in held_blanks
                .drain(..)
                .map(|it| (it, &[][..]))
                .chain([(number, line)])
            {
                let delivery = match self.json {
                    true => self.send_json(producer, number, line),
                    false => self.send_text(producer, number, line, &headers),
                };
                deliveries.pending.extend(delivery?.map(|it| (number, it)));
            }
        }
        Ok(())
    }

    /// `None` for a blank line that lacks the key separator.
    fn send_text(
        &self,
        producer: &Producer,
        number: u64,
        line: &[u8],
        headers: &[Header<'_>],
    ) -> Result<Option<Delivery>, String> {
        let record = match self.record(line) {
            Some(record) => record.headers(headers),
            None if line.trim_ascii().is_empty() => return Ok(None),
            None => return Err(format!("line {number} has no key separator")),
        };
        let topic = self.topic.as_deref().unwrap_or_default();
        let delivery = producer.send(topic, record);
        note_creation(producer, topic);
        delivery
            .map(Some)
            .map_err(|error| format!("line {number}: {error}"))
    }

    /// `None` for a blank line.
    fn send_json(
        &self,
        producer: &Producer,
        number: u64,
        line: &[u8],
    ) -> Result<Option<Delivery>, String> {
        let refuse = |why: &dyn Display| format!("line {number}: {why}");
        // Files that were joined have a byte-order mark each.
        let line = match Encoding::for_bom(line) {
            Some((encoding, length)) if encoding == UTF_8 => &line[length..],
            Some((encoding, _)) => {
                return Err(refuse(&format_args!(
                    "the input is {}; save it as UTF-8",
                    encoding.name()
                )));
            }
            None => line,
        };
        if line.trim_ascii().is_empty() {
            return Ok(None);
        }
        let mut record = OwnedRecord::from_json(line).map_err(|why| refuse(&why))?;
        record.partition = self
            .partition
            .or(record.partition.filter(|_| !self.repartition));
        let added = self.header.iter().cloned();
        record
            .headers
            .extend(added.map(|(name, value)| (name.into(), Some(value.into()))));
        let topic = (self.topic.as_ref().or(record.topic.as_ref()))
            .ok_or_else(|| refuse(&"it has no \"topic\", and the command names none"))?;
        let delivery = record.send(producer, topic);
        note_creation(producer, topic);
        delivery.map(Some).map_err(|error| match error.kind() {
            ErrorKind::UnknownPartition if self.partition.is_none() => refuse(&format_args!(
                "{error}; add partitions, or use --repartition"
            )),
            _ => refuse(&error),
        })
    }

    fn record<'a>(&'a self, line: &'a [u8]) -> Option<ProducerRecord<'a>> {
        let (key, value) = match self.key_separator.as_ref().map(String::as_bytes) {
            Some(separator) => {
                let at = memchr::memmem::find(line, separator)?;
                (Some(&line[..at]), &line[at + separator.len()..])
            }
            None => (self.key.as_ref().map(String::as_bytes), line),
        };
        let mut record = ProducerRecord::new();
        if let Some(key) = key {
            record = record.key(key);
        }
        if !(self.empty_is_null && value.is_empty()) {
            record = record.value(value);
        }
        Some(
            self.partition
                .map_or(record, |partition| record.partition(partition)),
        )
    }
}

/// A line without its LF or CRLF, and a file's first line without a UTF-8 byte-order mark.
fn content_of(line: &[u8], is_first: bool) -> &[u8] {
    let unmarked = line.strip_prefix("\u{feff}".as_bytes());
    let line = unmarked.filter(|_| is_first).unwrap_or(line);
    (line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n"))).unwrap_or(line)
}

fn note_creation(producer: &Producer, topic: &str) {
    if producer.take_creation(topic) {
        print_note(format_args!(
            "note: topic {topic} did not exist, and was created with the broker's defaults"
        ));
    }
}
