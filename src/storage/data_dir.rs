//! The data directory as a whole: its lock, its format version and identity, and the clean shutdown
//! marker. Everything here blocks, and runs only at start-up and shutdown.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::folder::{self, FolderName, LOG, PARTITION_METADATA_FILE};
use crate::config::read_properties;
use crate::protocol::{NodeId, TopicId};

/// The newest format of a data directory that this release reads, and the one that it writes.
const FORMAT: u32 = 2;

const IDENTITY: &str = "hayase.properties";
const METADATA: &str = "hayase.metadata";
const QUORUM_STATE: &str = "quorum-state";
pub const DEFAULT_FILE_MODE: u32 = 0o666;
const CLEAN_SHUTDOWN: &str = ".hayase_cleanshutdown";
/// Kafka's own identity file. We write one too where Kafka's tools need it, and mark it as ours.
const META: &str = "meta.properties";
const META_MARK: &str = "# Written by Hayase for Kafka's tools.\n";
/// Names that only Apache Kafka writes.
const KAFKA_FILES: [&str; 4] = [
    META,
    "__cluster_metadata-0",
    "bootstrap.checkpoint",
    ".kafka_cleanshutdown",
];
/// A broker that was just killed holds its lock until the kernel has torn the process down.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a data directory cannot be used. Unless the reason is `Io`, the directory is unchanged.
#[derive(Debug, thiserror::Error)]
#[error("data directory {}: {reason}", path.display())]
pub struct DataDirError {
    path: PathBuf,
    reason: Reason,
}

#[derive(Debug, thiserror::Error)]
enum Reason {
    #[error("it is in use by another broker; stop that one, or choose another with --data-dir")]
    InUse,
    #[error("it has format {0}, and this release reads up to format {FORMAT}; use a later Hayase")]
    LaterFormat(u32),
    #[error(
        "it was written by Apache Kafka (it holds {0}), whose metadata Hayase cannot read; \
         choose an empty directory with --data-dir"
    )]
    WrittenByKafka(&'static str),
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
    #[error("it holds no {METADATA}; name the data directory of a stopped broker")]
    NotADataDir,
    #[error("{0}; it must be a directory that this user can write to, on a disk with room")]
    Io(#[from] io::Error),
}

/// A data directory, locked for this process until the value is dropped.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    /// The lock is on the directory itself, so locking creates no file.
    locked: File,
    node: NodeId,
    id: Uuid,
    has_data: bool,
    clean_shutdown_epoch: Option<i64>,
}

impl DataDir {
    /// Locks the directory, which is created and given an identity if it has none.
    pub fn open(path: impl AsRef<Path>, node: NodeId) -> Result<Self, DataDirError> {
        Self::open_as(path.as_ref(), Some(node))
    }

    /// Locks the directory of a stopped broker with any node id, and writes nothing.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<Self, DataDirError> {
        Self::open_as(path.as_ref(), None)
    }

    fn open_as(path: &Path, node: Option<NodeId>) -> Result<Self, DataDirError> {
        Self::try_open(path, node).map_err(|reason| DataDirError {
            path: path.into(),
            reason,
        })
    }

    fn try_open(path: &Path, node: Option<NodeId>) -> Result<Self, Reason> {
        let path = std::path::absolute(path)?;
        match node {
            Some(_) => create_durably(&path)?,
            None if !path.try_exists()? => return Err(Reason::NotADataDir),
            None => {}
        }
        let locked = lock(&path)?;
        for name in KAFKA_FILES {
            let is_ours =
                || fs::read(path.join(META)).is_ok_and(|it| it.starts_with(META_MARK.as_bytes()));
            if path.join(name).try_exists()? && !(name == META && is_ours()) {
                return Err(Reason::WrittenByKafka(name));
            }
        }
        let known = match fs::read(path.join(IDENTITY)) {
            Ok(bytes) => Some(read_identity(&bytes, node)?),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let data = find_data(&path)?;
        let has_data = data.is_some();
        let (node, id) = match (known, path.join(METADATA).try_exists()?, data) {
            (Some(identity), true, _) => identity,
            (None, true, _) => return Err(Reason::NoIdentity),
            (_, false, Some(name)) => return Err(Reason::NoMetadata(name)),
            // A node without its metadata has lost its Raft votes, so it must rejoin under a new
            // directory id.
            (_, false, None) => {
                let node = node.ok_or(Reason::NotADataDir)?;
                // A directory's id has the same form as a topic's.
                let id = TopicId::random();
                replace_file(&path.join(IDENTITY), identity_text(node, id).as_bytes())?;
                (node, id.0)
            }
        };
        let clean_shutdown_epoch = match fs::read(path.join(CLEAN_SHUTDOWN)) {
            Ok(bytes) => last_value(&bytes, "broker.epoch").parse().ok(),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        Ok(Self {
            path,
            locked,
            node,
            id,
            has_data,
            clean_shutdown_epoch,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    /// The directory id, which tells this directory from earlier ones of the same node.
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// `kafka-metadata-quorum.sh add-controller` reads the directory id from this file.
    pub fn write_meta_properties(&self, cluster_id: &str) -> io::Result<()> {
        let (path, node, id) = (self.path.join(META), self.node, TopicId(self.id));
        let text = format!(
            "{META_MARK}version=1\ncluster.id={cluster_id}\nnode.id={node}\ndirectory.id={id}\n"
        );
        match fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            true => Ok(()),
            false => replace_file(&path, text.as_bytes()),
        }
    }

    /// The file that holds the cluster's metadata.
    pub fn metadata_path(&self) -> PathBuf {
        self.path.join(METADATA)
    }

    /// The file that records how far the metadata log had advanced.
    pub fn quorum_state_path(&self) -> PathBuf {
        self.path.join(QUORUM_STATE)
    }

    /// Whether `open` found any file that a broker writes only after it has metadata.
    pub fn has_data(&self) -> bool {
        self.has_data
    }

    /// The topic and index of each partition folder, in order.
    pub fn partitions(&self) -> io::Result<Vec<(String, i32)>> {
        let mut partitions = Vec::new();
        for name in names_in(&self.path)? {
            if let FolderName::Partition { topic, index } = FolderName::parse(&name) {
                partitions.push((topic.to_owned(), index));
            }
        }
        partitions.sort_unstable();
        Ok(partitions)
    }

    /// Whether the partition has a folder, and that folder does not belong to another topic id.
    pub fn has_partition(&self, topic: &str, index: i32, id: TopicId) -> bool {
        let path = self.path.join(folder::partition_name(topic, index));
        let identity = fs::read(path.join(PARTITION_METADATA_FILE)).unwrap_or_default();
        path.is_dir() && folder::parse_topic_id(&identity).is_none_or(|found| found == id)
    }

    /// The broker epoch of the previous run, if `open` found its clean shutdown marker.
    pub fn clean_shutdown_epoch(&self) -> Option<i64> {
        self.clean_shutdown_epoch
    }

    /// Records the current format, so that an earlier release refuses the directory. Call before the
    /// run's first write to a log.
    pub fn upgrade_format(&self) -> io::Result<()> {
        let path = self.path.join(IDENTITY);
        if last_value(&fs::read(&path)?, "format.version") == FORMAT.to_string() {
            return Ok(());
        }
        // In place, since the disk may be full. The text is shorter than a sector, so it cannot tear.
        let text = identity_text(self.node, TopicId(self.id));
        let mut file = File::options().write(true).open(path)?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)?;
        file.sync_all()
    }

    /// Durably removes the clean shutdown marker. Call before the run's first write to a log.
    pub fn clear_clean_shutdown(&self) -> io::Result<()> {
        match fs::remove_file(self.path.join(CLEAN_SHUTDOWN)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => self.locked.sync_all(),
        }
    }

    /// Writes the clean shutdown marker. Call after every log has been flushed.
    pub fn mark_clean_shutdown(&self, broker_epoch: i64) -> io::Result<()> {
        let text = format!("broker.epoch={broker_epoch}\n");
        replace_file(&self.path.join(CLEAN_SHUTDOWN), text.as_bytes())
    }
}

fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    (fs::read_dir(directory)?.map(|entry| entry.map(name))).collect()
}

/// The name of any entry in `directory` that a broker writes only after it has metadata.
fn find_data(directory: &Path) -> io::Result<Option<String>> {
    let is_of_log = |name: &String| {
        name == PARTITION_METADATA_FILE
            || folder::parse_file_name(name).is_some_and(|(_, end)| end == LOG)
    };
    let is_data = |name: &String| match FolderName::parse(name) {
        FolderName::Partition { .. } | FolderName::Stray => {
            names_in(&directory.join(name)).is_ok_and(|names| names.iter().any(is_of_log))
        }
        _ => name == QUORUM_STATE || name == CLEAN_SHUTDOWN || name.ends_with("-offset-checkpoint"),
    };
    Ok(names_in(directory)?.into_iter().find(is_data))
}

/// Creates the missing directories of an absolute path, and fsyncs their parents.
fn create_durably(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    if missing.is_empty() && !path.is_dir() {
        return Err(ErrorKind::NotADirectory.into());
    }
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(sync_parent_dir)
}

fn lock(path: &Path) -> Result<File, Reason> {
    let directory = File::open(path)?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match directory.try_lock() {
            Ok(()) => return Ok(directory),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                return Err(Reason::InUse);
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// The last value of `key` in a properties file, or an empty string.
fn last_value(bytes: &[u8], key: &str) -> String {
    let properties = read_properties(bytes).unwrap_or_default();
    let property = properties.iter().rfind(|property| property.key == key);
    property.map_or_else(String::new, |property| property.value.trim().to_owned())
}

fn identity_text(node: NodeId, id: TopicId) -> String {
    format!("format.version={FORMAT}\nnode.id={node}\ndirectory.id={id}\n")
}

/// The node id and directory id, if this release can open the directory as node `wanted`.
fn read_identity(bytes: &[u8], wanted: Option<NodeId>) -> Result<(NodeId, Uuid), Reason> {
    let value = |key| last_value(bytes, key);
    // The version comes first: a later format may have other keys.
    match value("format.version").parse() {
        Ok(1..=FORMAT) => {}
        Ok(later) if later > FORMAT => return Err(Reason::LaterFormat(later)),
        _ => return Err(Reason::BadIdentity("format.version")),
    }
    let found = NodeId(
        value("node.id")
            .parse()
            .map_err(|_| Reason::BadIdentity("node.id"))?,
    );
    if let Some(wanted) = wanted.filter(|wanted| *wanted != found) {
        return Err(Reason::OtherNode { found, wanted });
    }
    let id = TopicId::parse(&value("directory.id")).ok_or(Reason::BadIdentity("directory.id"))?;
    Ok((found, id.0))
}

/// Replaces the file atomically and durably.
fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_and_rename(path, bytes, DEFAULT_FILE_MODE)?;
    sync_parent_dir(path)
}

/// Writes and fsyncs a temporary file, and renames it to `path`. After an error `path` is
/// unchanged. The rename is durable only after [`sync_parent_dir`]. The umask applies to `mode`.
pub fn write_and_rename(path: &Path, bytes: &[u8], mode: u32) -> io::Result<File> {
    let temporary = path.with_added_extension("tmp");
    // A temporary file left by a crash would keep its old mode.
    let _ = fs::remove_file(&temporary);
    let mut options = File::options();
    options.write(true).create_new(true).mode(mode);
    let written = options.open(&temporary).and_then(|mut file| {
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&temporary, path)?;
        Ok(file)
    });
    if written.is_err() {
        // On a full disk the partial file would only take up space.
        let _ = fs::remove_file(&temporary);
    }
    written
}

/// Makes the directory entry of `path` durable.
pub fn sync_parent_dir(path: &Path) -> io::Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}
