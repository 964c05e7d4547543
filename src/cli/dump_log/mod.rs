//! `hayase dump-log`: prints and verifies a partition's files, whether Hayase or Kafka wrote them.
//!
//! It only reads, and needs no broker.

mod segment;

use std::fmt::{self, Display};
use std::fs;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use self::segment::{LogReader, VerifiableEntry, first_mismatch};
use super::Failure;
use super::output::counted;
use crate::escape::escaped;
use crate::protocol::Offset;
use crate::protocol::batch::{Batch, Marker, Record};
use crate::storage::folder::parse_file_name;
use crate::storage::index::{OffsetEntry, TimeEntry};
use crate::storage::snapshot::parse_snapshot;
use crate::storage::transactions::{AbortedTxn, TXNINDEX};

const SUFFIXES: [&str; 5] = ["log", "index", "timeindex", TXNINDEX, "snapshot"];

#[derive(clap::Args)]
#[command(after_help = "\
Exits with 1 if any file has a fault. A running broker's last batch may be half written.

Examples:
  hayase dump-log hayase-data/words-0/00000000000000000000.log
  hayase dump-log --verify hayase-data/words-*")]
pub(super) struct Args {
    /// .log, .index, .timeindex, .txnindex or .snapshot files, or partition folders
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print batches without their records
    #[arg(long)]
    no_records: bool,
    /// Print only the faults and one line for each file
    #[arg(long, conflicts_with = "no_records")]
    verify: bool,
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    let mut dump = Dump {
        out: BufWriter::new(io::stdout().lock()),
        args: &args,
        faults: 0,
    };
    let printed = args.paths.iter().try_for_each(|path| dump.path(path));
    match printed.and_then(|()| dump.out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot print: {error}")))
        }
        _ => match dump.faults {
            0 => Ok(()),
            faults => Err(Failure::new(format!("found {}", counted(faults, "fault")))),
        },
    }
}

/// Its methods fail only if the output does. What is wrong with a file is printed and counted.
struct Dump<'a, W> {
    out: W,
    args: &'a Args,
    faults: usize,
}

impl<W: Write> Dump<'_, W> {
    fn fault(&mut self, path: &Path, reason: impl Display) -> io::Result<()> {
        self.faults += 1;
        writeln!(
            self.out,
            "FAULT {}: {}",
            escaped(path.display()),
            escaped(reason)
        )
    }

    fn detail(&mut self, line: fmt::Arguments<'_>) -> io::Result<()> {
        match self.args.verify {
            true => Ok(()),
            false => writeln!(self.out, "{line}"),
        }
    }

    fn path(&mut self, path: &Path) -> io::Result<()> {
        if !path.is_dir() {
            return self.file(path);
        }
        let listed =
            fs::read_dir(path).and_then(|entries| entries.map(|at| Ok(at?.path())).collect());
        let mut files: Vec<PathBuf> = match listed {
            Ok(files) => files,
            Err(error) => return self.fault(path, error),
        };
        files.retain(|file| kind_of(file).is_some());
        files.sort();
        if files.is_empty() {
            return self.fault(path, "this is not a partition's folder");
        }
        files.iter().try_for_each(|file| self.file(file))
    }

    fn file(&mut self, path: &Path) -> io::Result<()> {
        let Some((base, suffix)) = kind_of(path) else {
            let suffixes = SUFFIXES.join(", .");
            return self.fault(
                path,
                format!("the name must be 20 digits and one of .{suffixes}"),
            );
        };
        self.detail(format_args!("{}", escaped(path.display())))?;
        let faults = self.faults;
        let summary = match suffix {
            "log" => self.log(path, base)?,
            _ => match fs::read(path) {
                Err(error) => return self.fault(path, error),
                Ok(bytes) if suffix == "snapshot" => self.snapshot(path, &bytes)?,
                Ok(bytes) if suffix == TXNINDEX => self.aborts(path, &bytes)?,
                Ok(bytes) if suffix == "index" => self.index::<OffsetEntry>(path, base, &bytes)?,
                Ok(bytes) => self.index::<TimeEntry>(path, base, &bytes)?,
            },
        };
        let verdict = if self.faults == faults {
            "ok"
        } else {
            "NOT OK"
        };
        writeln!(
            self.out,
            "{}: {verdict}, {summary}",
            escaped(path.display())
        )
    }

    fn log(&mut self, path: &Path, base: Offset) -> io::Result<String> {
        let (mut batches, mut records, mut next) = (0, 0, base);
        let (mut reader, mut scratch) = (LogReader::new(path), Vec::new());
        // The position of the batch before, if a gap came before that one.
        let mut after_gap = None;
        loop {
            let (position, batch) = match reader.next() {
                Ok(Some(found)) => found,
                Ok(None) => break,
                Err(reason) => {
                    self.fault(path, reason)?;
                    break;
                }
            };
            let header = &batch.header;
            self.detail(format_args!("position: {position} {}", Described(&batch)))?;
            if header.base_offset < next || header.last_offset() < header.base_offset {
                // No checksum covers an offset, so either batch may have the wrong one.
                let reason = match after_gap {
                    Some(at) => {
                        format!("at position {at}: the offsets jump, and then go backwards")
                    }
                    None => format!("at position {position}: the offsets go backwards"),
                };
                self.fault(path, reason)?;
            }
            after_gap = (header.base_offset > next).then_some(position);
            batches += 1;
            next = Offset(header.last_offset().0.saturating_add(1));
            let mut fault = None;
            match batch
                .verify_checksum()
                .and_then(|()| batch.records(&mut scratch))
            {
                Err(error) => fault = Some(error),
                Ok(all) => {
                    for record in all {
                        match record {
                            Ok(record) => self.record(&record).map(|()| records += 1)?,
                            Err(error) => fault = Some(error),
                        }
                    }
                }
            }
            if let Some(error) = fault {
                self.fault(path, format!("at position {position}: {error}"))?;
            }
        }
        Ok(format!(
            "{batches} batches, {records} records, next offset {next}"
        ))
    }

    fn record(&mut self, record: &Record<'_>) -> io::Result<()> {
        if self.args.no_records || self.args.verify {
            return Ok(());
        }
        let Record {
            offset,
            timestamp_ms,
            ..
        } = record;
        let (key, value) = (Quoted(record.key), Quoted(record.value));
        write!(
            self.out,
            "  offset: {offset} timestamp: {timestamp_ms} key: {key} value: {value}"
        )?;
        for header in record.headers() {
            write!(
                self.out,
                " header: {}={}",
                Quoted(Some(header.key)),
                Quoted(header.value)
            )?;
        }
        writeln!(self.out)
    }

    fn index<E: VerifiableEntry>(
        &mut self,
        path: &Path,
        base: Offset,
        bytes: &[u8],
    ) -> io::Result<String> {
        if !bytes.len().is_multiple_of(E::BYTES) {
            self.fault(path, "it ends inside an entry")?;
        }
        // Kafka makes the indexes of an active segment at full size, filled with zeros.
        let used = bytes
            .iter()
            .rposition(|byte| *byte != 0)
            .map_or(0, |last| last / E::BYTES + 1);
        let entries: Vec<E> = bytes
            .chunks_exact(E::BYTES)
            .take(used)
            .map(E::parse)
            .collect();
        for entry in &entries {
            self.detail(format_args!(
                "offset: {} {}",
                entry.offset(base),
                entry.detail()
            ))?;
        }
        let summary = format!("{} entries", entries.len());
        let log = path.with_extension("log");
        if let Some(at) = entries
            .windows(2)
            .position(|pair| !pair[1].follows(&pair[0]))
        {
            self.fault(
                path,
                format!(
                    "at position {}: the entry is out of order",
                    (at + 1) * E::BYTES
                ),
            )?;
        } else if !log.exists() {
            return Ok(format!("{summary}, with no log to check them against"));
        } else if let Some(at) = first_mismatch(&entries, base, &log) {
            self.fault(
                path,
                format!(
                    "at position {}: the entry does not match the log",
                    at * E::BYTES
                ),
            )?;
        }
        Ok(summary)
    }

    fn aborts(&mut self, path: &Path, bytes: &[u8]) -> io::Result<String> {
        let log = path.with_extension("log");
        let mut reader = log.exists().then(|| LogReader::new(&log));
        let entries = bytes.chunks(AbortedTxn::BYTES).map(AbortedTxn::parse);
        for (position, entry) in (0..).step_by(AbortedTxn::BYTES).zip(entries) {
            let Some(entry) = entry else {
                let reason = "the entry is cut short or of an unknown version";
                self.fault(path, format!("at position {position}: {reason}"))?;
                break;
            };
            self.detail(format_args!(
                "producer: {} first offset: {} last offset: {} last stable offset: {}",
                entry.producer_id, entry.first_offset, entry.last_offset, entry.last_stable_offset,
            ))?;
            if (reader.take_if(|reader| !reader.reaches_marker_of(&entry))).is_some() {
                let reason = "the log has no abort marker for the entry";
                self.fault(path, format!("at position {position}: {reason}"))?;
            }
        }
        Ok(format!("{} entries", bytes.len() / AbortedTxn::BYTES))
    }

    fn snapshot(&mut self, path: &Path, bytes: &[u8]) -> io::Result<String> {
        let entries = match parse_snapshot(bytes) {
            Ok(entries) => entries,
            Err(error) => self.fault(path, error).map(|()| Vec::new())?,
        };
        for entry in &entries {
            self.detail(format_args!(
                "producer: {} epoch: {} last sequence: {} last offset: {} offset delta: {} \
                 timestamp: {} coordinator epoch: {} transaction start: {}",
                entry.producer_id,
                entry.epoch,
                entry.last_sequence,
                entry.last_offset,
                entry.offset_delta,
                entry.timestamp_ms,
                entry.coordinator_epoch,
                entry.transaction_start,
            ))?;
        }
        Ok(format!("{} producers", entries.len()))
    }
}

fn kind_of(path: &Path) -> Option<(Offset, &str)> {
    parse_file_name(path.file_name()?.to_str()?).filter(|(_, suffix)| SUFFIXES.contains(suffix))
}

struct Described<'a>(&'a Batch<'a>);

impl Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = &self.0.header;
        write!(
            f,
            "offsets: {}-{} records: {} size: {} codec: {} leader epoch: {} {:?}: {}",
            header.base_offset,
            header.last_offset(),
            header.record_count,
            header.size_bytes(),
            header.compression().map_or("unknown", |codec| codec.name()),
            header.leader_epoch,
            header.timestamp_type(),
            header.max_timestamp_ms,
        )?;
        if header.has_producer_id() {
            let (id, epoch) = (header.producer_id, header.producer_epoch);
            let (first, last) = (header.base_sequence, header.last_sequence());
            write!(
                f,
                " producer: {id} epoch: {epoch} sequences: {first}-{last}"
            )?;
        }
        if let Some(horizon_ms) = header.delete_horizon_ms() {
            write!(f, " delete horizon: {horizon_ms}")?;
        }
        if header.is_transactional() {
            f.write_str(" transactional")?;
        }
        match Marker::read(self.0) {
            Some(marker) => {
                let outcome = if marker.commit { "COMMIT" } else { "ABORT" };
                let epoch = marker.coordinator_epoch;
                write!(f, " marker: {outcome} coordinator epoch: {epoch}")
            }
            None => f.write_str(if header.is_control() { " control" } else { "" }),
        }
    }
}

/// Bytes as a quoted string on one line, with control characters and invalid UTF-8 escaped.
struct Quoted<'a>(Option<&'a [u8]>);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(bytes) = self.0 else {
            return f.write_str("null");
        };
        f.write_str("\"")?;
        for chunk in bytes.utf8_chunks() {
            write!(
                f,
                "{}{}",
                chunk.valid().escape_debug(),
                chunk.invalid().escape_ascii()
            )?;
        }
        f.write_str("\"")
    }
}
