//! The file `quorum-state`, which says how far the journal had got, so that an older copy of the
//! journal is refused. Everything here blocks.
//!
//! It is overwritten after each fsync of the journal and is not synced itself. So it may lag the
//! journal, or be missing or torn, but it is never ahead.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::error::QuorumStartError;
use super::store::Log;
use super::types::RaftId;
use crate::protocol::NodeId;
use crate::storage::DataDir;

/// A point in the history of a journal. Unlike the log's end, it never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub term: u64,
    pub voted_for: RaftId,
    /// Where the entries that `voted_for` wrote in `term` end, or 0. Only a later vote truncates them.
    pub log_end: u64,
}

impl Position {
    /// What the file at `path` says, or the very beginning if it says nothing valid.
    pub fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap_or_default();
        Self::parse(&text).unwrap_or_default()
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(' ');
        let position = Self {
            term: fields.next()?.parse().ok()?,
            voted_for: RaftId {
                node: NodeId(fields.next()?.parse().ok()?),
                directory: Uuid::parse_str(fields.next()?).ok()?,
            },
            log_end: fields.next()?.parse().ok()?,
        };
        text.starts_with(&position.to_line()).then_some(position)
    }

    /// Always of one length, and with a CRC-32C at its end.
    fn to_line(self) -> String {
        let RaftId { node, directory } = self.voted_for;
        let (term, node, log_end) = (self.term, node.0, self.log_end);
        let fields = format!("{term:020} {node:011} {directory} {log_end:020}");
        format!("{fields} {:08x}\n", crc32c::crc32c(fields.as_bytes()))
    }
}

pub struct StateFile {
    path: PathBuf,
    written: Position,
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        let written = Position::default();
        Self { path, written }
    }

    /// The journal must have `position` on disk.
    pub fn advance(&mut self, position: Position) {
        // A failure, as on a full disk, only leaves the file behind the journal.
        if position > self.written && self.write(position).is_ok() {
            self.written = position;
        }
    }

    fn write(&self, position: Position) -> io::Result<()> {
        let mut options = File::options();
        let file = (options.write(true).create(true).truncate(false)).open(&self.path)?;
        file.write_all_at(position.to_line().as_bytes(), 0)
    }
}

/// Whether the other files of `data_dir` show that `log` is not the last that it held.
pub fn is_outdated(log: &Log, data_dir: &DataDir) -> bool {
    // A broker epoch is the index of its registration.
    let lacks = |broker_epoch: i64| log.end().cast_signed() <= broker_epoch;
    log.position() < Position::read(&data_dir.quorum_state_path())
        || data_dir.clean_shutdown_epoch().is_some_and(lacks)
        || (log.is_empty() && data_dir.has_data())
}

/// Refuses a journal that is damaged or outdated, and writes nothing. A voter that ran on an outdated
/// one could vote twice in a term, or elect a controller that lacks committed entries.
pub fn check(data_dir: &DataDir, is_alone: bool) -> Result<(), QuorumStartError> {
    let path = data_dir.metadata_path();
    let (problem, may_accept) = match Log::read(&path) {
        Ok(log) if !is_outdated(&log, data_dir) => return Ok(()),
        Ok(log) => (
            "it is older than the other files in its directory, which were all left as they are"
                .to_owned(),
            !log.is_empty(),
        ),
        Err(error) if error.is_damage() => (error.to_string(), false),
        Err(error) => {
            let cause = io::Error::other(error);
            return Err(QuorumStartError::Metadata { path, cause });
        }
    };
    let otherwise = match (is_alone, may_accept) {
        (true, true) => "see what going on with this one loses with `hayase cluster recover`",
        (true, false) => "restore the whole directory from a backup",
        (false, _) => {
            "move the directory away and start this node empty, so that it copies from the others"
        }
    };
    let cause = io::Error::other(format!(
        "{problem}. Put the latest copy back, or {otherwise}"
    ));
    Err(QuorumStartError::Metadata { path, cause })
}
