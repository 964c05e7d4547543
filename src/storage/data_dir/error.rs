//! Why a directory is refused.

use std::io;
use std::path::{Path, PathBuf};

use super::names::{DIRECTORIES, FORMAT, IDENTITY, METADATA, MIGRATION};
use crate::protocol::{NodeId, TopicId};

/// Why a data directory cannot be used. Unless the reason is `Io`, the directory is unchanged.
#[derive(Debug, thiserror::Error)]
#[error("data directory {}: {reason}", path.display())]
pub struct DataDirError {
    path: PathBuf,
    reason: Reason,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Reason {
    #[error("it is in use by another broker; stop that one, or choose another with --data-dir")]
    InUse,
    #[error("it has format {0}, and this release reads up to format {FORMAT}; use a later Hayase")]
    LaterFormat(u32),
    #[error(
        "it was written by Apache Kafka (it holds {0}); take it over with `hayase migrate \
         from-kafka`, or choose an empty directory with --data-dir"
    )]
    WrittenByKafka(&'static str),
    #[error("`hayase migrate` was interrupted (see {MIGRATION}); run the same command again")]
    Migrating,
    #[error("it belongs to node {found}, not node {wanted}; start with --set node.id={found}")]
    OtherNode { found: NodeId, wanted: NodeId },
    #[error("{IDENTITY} has no valid {0}; restore that file from a backup")]
    BadIdentity(&'static str),
    #[error("it holds {METADATA} but no {IDENTITY}; restore that file from a backup")]
    NoIdentity,
    #[error(
        "{METADATA} is missing beside existing data ({0}), and nothing was changed. Put the file \
         back. If it is lost, restore a single broker's whole directory from a backup, or move the \
         directory away and start empty: a node of a cluster then copies from the others"
    )]
    NoMetadata(String),
    #[error("it holds no {METADATA}; name the directory with a stopped broker's metadata")]
    NotADataDir,
    #[error(
        "it is not the directory with this node's metadata; give that one instead. It is usually \
         metadata.log.dir or the first of log.dirs, and its {IDENTITY} has directory.id={0}"
    )]
    OnlyPartitions(TopicId),
    #[error(
        "the directory that holds its {METADATA} is missing or empty, or is in neither log.dirs \
         nor metadata.log.dir, and nothing was changed. Mount that one, or name it there. Only if \
         it is lost, empty all of this node's directories: a node of a cluster then copies from \
         the others"
    )]
    OtherMetadata,
    #[error("it holds data ({0}) that is not this node's; take it out of log.dirs, or empty it")]
    ForeignData(String),
    #[error("it is the same directory as {}, or a copy of it", .0.display())]
    Duplicate(PathBuf),
    #[error("{DIRECTORIES} is damaged ({0}); remove it once all of log.dirs are mounted")]
    BadList(serde_json::Error),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}; it must be a directory that this user can write to, on a disk with room")]
    Io(#[from] io::Error),
}

impl Reason {
    pub fn at(self, path: &Path) -> DataDirError {
        DataDirError {
            path: path.into(),
            reason: self,
        }
    }
}
