//! Kafka's offset checkpoint files: a version, a count, and one `topic partition offset` line for
//! each partition.

use std::fmt::Write;
use std::path::Path;

use super::error::LogError;
use super::folder::{read_file, replace_file};
use crate::protocol::Offset;
use crate::runtime::Disk;

/// What the data directory's checkpoint files and shutdown marker record about one log. The default
/// stands for no record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub clean_shutdown: bool,
    /// An earlier value of [`super::Log::recovery_point`], for the same topic id.
    pub recovery_point: Offset,
    /// An earlier value of [`super::Log::log_start`], for the same topic id.
    pub log_start: Offset,
}

/// Indexes into [`FILES`].
pub const RECOVERY_POINTS: usize = 0;
pub const LOG_STARTS: usize = 1;
pub const HIGH_WATERMARKS: usize = 2;
pub const FILES: [&str; 3] = [
    "recovery-point-offset-checkpoint",
    "log-start-offset-checkpoint",
    "replication-offset-checkpoint",
];

/// A checkpoint file without entries.
pub(super) const EMPTY: &str = "0\n0\n";

/// A topic's name, a partition's index and an offset.
pub type CheckpointEntry = (String, i32, Offset);

/// The entries of a checkpoint file. A missing file has none.
pub async fn read<D: Disk>(disk: &D, path: &Path) -> Result<Vec<CheckpointEntry>, LogError> {
    let Some(bytes) = read_file(disk, path).await? else {
        return Ok(Vec::new());
    };
    parse(&bytes).ok_or_else(|| LogError::damaged(path.to_owned(), 0, "it is not a checkpoint"))
}

/// Replaces a checkpoint file durably. A crash leaves the old entries or the new.
pub async fn write<D: Disk>(disk: &D, path: &Path, text: CheckpointText) -> Result<(), LogError> {
    replace_file(disk, path, text.0.into()).await
}

/// The contents of a checkpoint file.
pub struct CheckpointText(String);

impl From<CheckpointText> for Vec<u8> {
    fn from(text: CheckpointText) -> Self {
        text.0.into_bytes()
    }
}

pub fn encode(entries: impl IntoIterator<Item = (impl AsRef<str>, i32, Offset)>) -> CheckpointText {
    let (mut lines, mut count) = (String::new(), 0);
    for (topic, index, offset) in entries {
        let _ = writeln!(lines, "{} {index} {offset}", topic.as_ref());
        count += 1;
    }
    CheckpointText(format!("0\n{count}\n{lines}"))
}

/// The entries of any of Kafka's checkpoint files, which follow a version and their count.
pub(super) fn lines(bytes: &[u8]) -> Option<Vec<&str>> {
    // A file without its final newline may have been truncated in the middle of a number.
    let text = str::from_utf8(bytes).ok()?.strip_suffix('\n')?;
    let mut lines = text.strip_prefix("0\n")?.lines();
    let count: usize = lines.next()?.parse().ok()?;
    Some(Vec::from_iter(lines)).filter(|lines| lines.len() == count)
}

fn parse(bytes: &[u8]) -> Option<Vec<CheckpointEntry>> {
    let entry = |line: &str| {
        let (topic, numbers) = line.split_once(' ')?;
        let (index, offset) = numbers.split_once(' ')?;
        let offset = Offset(offset.parse().ok()?);
        Some((topic.to_owned(), index.parse().ok()?, offset))
    };
    lines(bytes)?.into_iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_checkpoint_never_parses() {
        let text = b"0\n2\na 0 17\nb.c 3 1200\n";
        let whole = vec![("a".into(), 0, Offset(17)), ("b.c".into(), 3, Offset(1200))];
        assert_eq!(parse(text), Some(whole));
        for length in 0..text.len() {
            assert_eq!(parse(&text[..length]), None, "{length}");
        }
    }
}
