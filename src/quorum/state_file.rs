//! The file `quorum-state`, which records the journal's latest position, so that an older copy of
//! the journal can be detected. Everything here blocks.
//!
//! It is overwritten after each fsync of the journal and is not synced itself. So it may lag the
//! journal, or be missing or torn, but it is never ahead.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::types::RaftId;
use crate::protocol::NodeId;
use crate::protocol::crc::crc32c;

/// A point in the history of a journal. Unlike the log's end, it never decreases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalPosition {
    pub term: u64,
    pub voted_for: RaftId,
    /// Where the entries that `voted_for` wrote in `term` end, or 0. Only a later vote truncates them.
    pub log_end: u64,
}

impl JournalPosition {
    /// The position in the file at `path`, or the lowest position if the file is missing or
    /// invalid.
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

    /// The line has a fixed length, so it can be overwritten in place, and ends in a CRC-32C.
    fn to_line(self) -> String {
        let RaftId { node, directory } = self.voted_for;
        let (term, node, log_end) = (self.term, node.0, self.log_end);
        let fields = format!("{term:020} {node:011} {directory} {log_end:020}");
        format!("{fields} {:08x}\n", crc32c(fields.as_bytes()))
    }
}

pub struct StateFile {
    path: PathBuf,
    written: JournalPosition,
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        let written = JournalPosition::default();
        Self { path, written }
    }

    /// The journal must have `position` on disk.
    pub fn advance(&mut self, position: JournalPosition) {
        // A failure, as on a full disk, only leaves the file behind the journal.
        if position > self.written && self.write(position).is_ok() {
            self.written = position;
        }
    }

    fn write(&self, position: JournalPosition) -> io::Result<()> {
        let mut options = File::options();
        let file = (options.write(true).create(true).truncate(false)).open(&self.path)?;
        file.write_all_at(position.to_line().as_bytes(), 0)
    }
}
