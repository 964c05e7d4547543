//! Refuses to start on a metadata journal that is damaged, or older than the rest of its data directory.

use std::io;

use super::error::QuorumStartError;
use super::state_file::JournalPosition;
use super::store::RaftLog;
use crate::storage::DataDir;
use crate::storage::data_dir::names::IMPORT;

/// Whether the other files in `data_dir` show that it once held a later journal than `log`.
pub fn is_outdated(log: &RaftLog, data_dir: &DataDir) -> bool {
    // A broker epoch is the index of its registration.
    let lacks = |broker_epoch: i64| log.end().cast_signed() <= broker_epoch;
    // Until a node that was taken over has joined, its partitions and its broker epoch are Kafka's.
    let is_behind_data = !data_dir.path().join(IMPORT).exists()
        && (data_dir.clean_shutdown_epoch().is_some_and(lacks)
            || (log.is_empty() && data_dir.has_data()));
    is_behind_data || log.position() < JournalPosition::read(&data_dir.quorum_state_path())
}

/// Refuses a journal that is damaged or outdated, and writes nothing. A voter that ran on an outdated
/// one could vote twice in a term, or elect a controller that lacks committed entries.
pub fn check(data_dir: &DataDir, is_alone: bool) -> Result<(), QuorumStartError> {
    let path = data_dir.metadata_path();
    let (problem, may_accept) = match RaftLog::read(&path) {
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
