//! A node's directories as a whole: their locks, their format version and identities, and the clean
//! shutdown marker. Everything here blocks, and runs only at start-up and shutdown.
//!
//! One directory holds the metadata, and its id is the node's in the cluster. Partitions are in the
//! directories of `log.dirs`, which usually include that one.

mod discover;
mod error;
mod files;
mod log_dirs;
pub mod names;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tracing::warn;
use uuid::Uuid;

pub use self::discover::absolute;
use self::discover::{Surveys, identify, survey_all, take_metadata_dir};
pub use self::error::DataDirError;
use self::error::Reason;
pub use self::files::{DEFAULT_FILE_MODE, replace_file, sync_parent_dir, write_and_rename};
pub use self::log_dirs::LogDirInfo;
use self::log_dirs::{ListedDir, Recorded, read_recorded, recorded_text};
use self::names::{
    CLEAN_SHUTDOWN, DIRECTORIES, FORMAT, IDENTITY, META, META_MARK, METADATA, QUORUM_STATE,
};
use self::survey::{Identity, Survey};
pub use self::survey::{last_value, names_in, read_if_exists};
use super::folder::{self, FolderName, PARTITION_METADATA_FILE};
use super::replica_dirs::{self, ReplicaDirs};
use crate::protocol::{NodeId, PartitionId, TopicId};

/// A node's directories, locked for this process until the value is dropped.
#[derive(Debug)]
pub struct DataDir {
    /// The directory with the metadata.
    path: PathBuf,
    locked: File,
    node: NodeId,
    id: Uuid,
    has_data: bool,
    clean_shutdown_epoch: Option<i64>,
    listed: Vec<ListedDir>,
    /// `None` if the node has never had partitions outside `path`.
    recorded: Option<Recorded>,
    /// The directory id of each replica, as of `open_existing`.
    homes: BTreeMap<PartitionId, Uuid>,
}

impl DataDir {
    /// Locks a node's only directory, which is created and given an identity if it has none.
    #[cfg(any(test, feature = "unstable-internals"))]
    pub fn open(path: impl AsRef<Path>, node: NodeId) -> Result<Self, DataDirError> {
        Self::open_all(path.as_ref(), &[path.as_ref().to_owned()], node)
    }

    /// Locks the directories. Metadata that is already in one of them stays there, and that of a new
    /// node goes to `metadata_dir`. Once that is written, call [`Self::format_new_dirs`].
    pub fn open_all(
        metadata_dir: &Path,
        log_dirs: &[PathBuf],
        node: NodeId,
    ) -> Result<Self, DataDirError> {
        let (wanted, mut paths) = (absolute(metadata_dir)?, Vec::new());
        for path in log_dirs {
            let path = absolute(path)?;
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        let mut surveys = survey_all(paths.iter().chain([&wanted]), node)?;
        let (path, survey) = take_metadata_dir(&mut surveys, &wanted, node)?;
        if path != wanted {
            let (path, wanted) = (path.display(), wanted.display());
            warn!("the metadata stays in {path}; only a new node would keep it in {wanted}");
        }
        let mut dirs = Self::of_metadata(&path, survey, Some(node)).map_err(|it| it.at(&path))?;
        if let Some(name) = dirs.partitions_outside(&paths) {
            let problem = format!("it holds the partition {name}, so it must be in log.dirs");
            return Err(Reason::Unavailable(problem).at(&path));
        }
        dirs.list(&paths, surveys)?;
        if dirs.log_dirs().all(|it| it.problem.is_some()) {
            dirs.check_available()?;
        }
        Ok(dirs)
    }

    /// Locks the directories of a stopped broker with any node id, given the one with its metadata.
    /// It writes nothing.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<Self, DataDirError> {
        let path = absolute(path.as_ref())?;
        let open = || {
            let mut dirs = Self::of_metadata(&path, Survey::of(&path, None)?, None)?;
            let bytes = read_if_exists(&path.join(replica_dirs::FILE))?.unwrap_or_default();
            dirs.homes = ReplicaDirs::<crate::runtime::RingDisk>::parse(&bytes);
            Ok::<_, Reason>(dirs)
        };
        let mut dirs = open().map_err(|reason| reason.at(&path))?;
        let moved_from = dirs
            .recorded
            .iter()
            .flatten()
            .find(|(at, id)| **id == dirs.id && **at != path);
        if let Some((original, _)) =
            moved_from.filter(|(at, _)| at.canonicalize().ok() != path.canonicalize().ok())
        {
            let problem = format!(
                "the broker last had it at {}, so its other directories may not be this copy's; start the \
                 broker on the new paths first",
                original.display()
            );
            return Err(Reason::Unavailable(problem).at(&path));
        }
        let current = |(at, id): (&PathBuf, &Uuid)| if *id == dirs.id { &path } else { at }.clone();
        let paths = match &dirs.recorded {
            Some(recorded) => recorded.iter().map(current).collect(),
            None => vec![path.clone()],
        };
        let surveys = survey_all(paths.iter().filter(|it| **it != path), dirs.node)?;
        dirs.list(&paths, surveys)?;
        dirs.listed.retain(|it| !it.is_new);
        if dirs.listed.is_empty() {
            let problem = "all of log.dirs are new; start the broker once first".into();
            return Err(Reason::Unavailable(problem).at(&path));
        }
        dirs.check_available().map(|()| dirs)
    }

    fn of_metadata(path: &Path, survey: Survey, node: Option<NodeId>) -> Result<Self, Reason> {
        let Identity { node, id, .. } = identify(path, &survey, node)?;
        let marker = read_if_exists(&path.join(CLEAN_SHUTDOWN))?.unwrap_or_default();
        Ok(Self {
            path: path.into(),
            locked: survey.lock.ok_or(Reason::NotADataDir)?,
            node,
            id,
            has_data: survey.data.is_some() && survey.has_metadata,
            clean_shutdown_epoch: last_value(&marker, "broker.epoch").parse().ok(),
            listed: Vec::new(),
            recorded: read_recorded(path)?,
            homes: BTreeMap::new(),
        })
    }

    /// The name of a partition's folder beside the metadata, if `log_dirs` leave that directory out.
    fn partitions_outside(&self, log_dirs: &[PathBuf]) -> Option<String> {
        let folders = (!log_dirs.contains(&self.path)).then(|| partitions_in(&self.path))?;
        let (topic, index) = folders.ok()?.pop()?;
        Some(folder::partition_name(&topic, index))
    }

    fn list(&mut self, paths: &[PathBuf], mut surveys: Surveys) -> Result<(), DataDirError> {
        let identities = surveys.values().flatten().filter_map(|it| it.identity);
        let found_ids = Vec::from_iter(identities.map(|it| it.id).chain([self.id]));
        for path in paths {
            let expected = self.recorded.as_ref().and_then(|it| it.get(path).copied());
            let expected = expected.filter(|id| !found_ids.contains(id));
            let dir = match surveys.remove(path) {
                Some(survey) => ListedDir::classify(path, survey, self.id, expected)?,
                None => ListedDir::of_metadata(path, self.id),
            };
            if let Some(other) = self.log_dirs().find(|it| it.id == dir.info.id) {
                return Err(Reason::Duplicate(other.path.clone()).at(path));
            }
            self.listed.push(dir);
        }
        Ok(())
    }

    fn check_available(&self) -> Result<(), DataDirError> {
        self.log_dirs().try_for_each(|dir| match &dir.problem {
            Some(problem) => Err(Reason::Unavailable(problem.clone()).at(&dir.path)),
            None => Ok(()),
        })
    }

    /// Gives new directories their identities, and records which directory is at which path.
    pub fn format_new_dirs(&mut self) -> Result<(), DataDirError> {
        for dir in self.listed.iter_mut().filter(|it| it.is_new) {
            let formatted = dir.format(self.node, self.id, self.has_data);
            formatted.map_err(|reason| reason.at(&dir.info.path))?;
        }
        let current = Recorded::from_iter(self.log_dirs().map(|it| (it.path.clone(), it.id)));
        if self.records_homes() && self.recorded.as_ref() != Some(&current) {
            let text = recorded_text(self.log_dirs().map(|it| (&*it.path, it.id)));
            let written = replace_file(&self.path.join(DIRECTORIES), text.as_bytes());
            written.map_err(|error| Reason::Io(error).at(&self.path))?;
        }
        Ok(())
    }

    /// The directories for partitions, in the order of `log.dirs`.
    pub fn log_dirs(&self) -> impl Iterator<Item = &LogDirInfo> {
        self.listed.iter().map(|dir| &dir.info)
    }

    /// Whether partitions are, or once were, outside the directory with the metadata. The node then
    /// keeps [`ReplicaDirs`].
    pub fn records_homes(&self) -> bool {
        self.recorded.is_some() || self.log_dirs().any(|it| it.path != self.path)
    }

    /// The directory that has the replica, after [`Self::open_existing`]. `None` if that is no longer
    /// among `log.dirs`.
    pub fn home_of(&self, topic: &str, id: PartitionId) -> Option<&LogDirInfo> {
        if let Some(home) = self.homes.get(&id) {
            return self.log_dirs().find(|dir| dir.id == *home);
        }
        let name = folder::partition_name(topic, id.index);
        let found = self.log_dirs().find(|dir| dir.path.join(&name).is_dir());
        found.or(self.log_dirs().next())
    }

    /// The directory with the metadata.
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
        let mut partitions = BTreeSet::new();
        for dir in self.log_dirs() {
            partitions.extend(partitions_in(&dir.path)?);
        }
        Ok(Vec::from_iter(partitions))
    }

    /// Whether the partition has a folder, and that folder does not belong to another topic id.
    pub fn has_partition(&self, topic: &str, index: i32, id: TopicId) -> bool {
        let Some(home) = self.home_of(topic, PartitionId { topic: id, index }) else {
            return false;
        };
        let path = home.path.join(folder::partition_name(topic, index));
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
        let (node, id, owner) = (self.node, self.id, None);
        let text = Identity { node, id, owner }.to_text();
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
        let text = clean_shutdown_text(broker_epoch);
        replace_file(&self.path.join(CLEAN_SHUTDOWN), text.as_bytes())
    }
}

/// The files, with their contents, that make these directories one node's. Each directory comes with
/// its id, and `metadata` may be among `logs`. The paths are absolute.
pub fn identity_files(
    node: NodeId,
    metadata: (&Path, Uuid),
    logs: &[(&Path, Uuid)],
) -> Vec<(PathBuf, String)> {
    let file = |(path, id): (&Path, Uuid), owner| {
        (path.join(IDENTITY), Identity { node, id, owner }.to_text())
    };
    let others = logs.iter().filter(|(path, _)| *path != metadata.0);
    let mut files = Vec::from_iter(others.map(|dir| file(*dir, Some(metadata.1))));
    if !files.is_empty() {
        let text = recorded_text(logs.iter().copied());
        files.push((metadata.0.join(DIRECTORIES), text));
    }
    files.push(file(metadata, None));
    files
}

/// The contents of the clean shutdown marker.
pub fn clean_shutdown_text(broker_epoch: i64) -> String {
    format!("broker.epoch={broker_epoch}\n")
}

/// Locks one directory as a broker does, whatever it holds.
pub fn lock(path: &Path) -> Result<File, DataDirError> {
    survey::lock(path).map_err(|reason| reason.at(path))
}

/// The topic and index of each partition folder.
pub fn partitions_in(directory: &Path) -> io::Result<Vec<(String, i32)>> {
    let partition = |name: &String| match FolderName::parse(name) {
        FolderName::Partition { topic, index } if directory.join(name).is_dir() => {
            Some((topic.to_owned(), index))
        }
        _ => None,
    };
    Ok(names_in(directory)?.iter().filter_map(partition).collect())
}
