//! `hayase produce`: each line of standard input becomes a record.

use std::collections::VecDeque;
use std::io::{self, BufRead, IsTerminal, Read};
use std::time::Duration;

use super::Failure;
use super::options::{ConnectionArgs, parse_pair};
use super::output::{Stop, print_note, with_output};
use crate::client::{
    Acks, Admin, Compression, Delivery, Header, Producer, ProducerConfig, ProducerRecord,
};

/// Within what consumers fetch from a partition by default.
const MAX_BATCH_BYTES: usize = 1_000_000;

const EXAMPLES: &str = "\
Examples:
  hayase produce words < lines.txt
  echo 'alice:logged in' | hayase produce events --key-separator : -H source=web
  echo 'alice:' | hayase produce profiles --key-separator : --empty-is-null    delete a key";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The topic to write to. If the broker has to create it, a note says so
    topic: String,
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
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    linger: Option<Duration>,
    #[command(flatten)]
    cluster: ConnectionArgs,
}

/// The outcomes of the lines sent so far.
#[derive(Default)]
struct Deliveries {
    pending: VecDeque<Delivery>,
    settled: u64,
    written: u64,
    first_failure: Option<String>,
}

impl Deliveries {
    fn take_finished(&mut self) {
        while let Some(delivery) = self.pending.pop_front_if(|delivery| delivery.is_done()) {
            self.settled += 1;
            match delivery.wait() {
                Ok(_) => self.written += 1,
                Err(error) => {
                    _ = self
                        .first_failure
                        .get_or_insert_with(|| format!("line {}: {error}", self.settled))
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
        let longest_line = config.buffer_bytes as u64;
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
        args.note_creation(&producer);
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
        let settings = admin.topic_config(&self.topic).ok()?;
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
        for number in 1u64.. {
            line.clear();
            // A line that is cut off here is too large for the producer, which refuses it.
            let read = input
                .by_ref()
                .take(longest_line)
                .read_until(b'\n', &mut line);
            if read.map_err(|error| format!("cannot read the input: {error}"))? == 0 {
                break;
            }
            deliveries.take_finished();
            if deliveries.first_failure.is_some() {
                break;
            }
            let record = self.record(line.strip_suffix(b"\n").unwrap_or(&line));
            let record = record.ok_or_else(|| format!("line {number} has no key separator"))?;
            let delivery = producer.send(&self.topic, record.headers(&headers));
            self.note_creation(producer);
            deliveries
                .pending
                .push_back(delivery.map_err(|error| format!("line {number}: {error}"))?);
        }
        Ok(())
    }

    fn note_creation(&self, producer: &Producer) {
        if producer.take_creation(&self.topic) {
            print_note(format_args!(
                "note: topic {} did not exist, and was created with the broker's defaults",
                self.topic
            ));
        }
    }

    fn record<'a>(&'a self, line: &'a [u8]) -> Option<ProducerRecord<'a>> {
        let (key, value) = match self.key_separator.as_ref().map(String::as_bytes) {
            Some(separator) => {
                let at = line
                    .windows(separator.len())
                    .position(|window| window == separator)?;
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
