//! Locks one directory, and reads whose it is and what it holds. It changes nothing.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::error::Reason;
use super::names::{
    CLEAN_SHUTDOWN, FORMAT, IDENTITY, IMPORT, META, META_MARK, METADATA, MIGRATION, QUORUM_STATE,
    REPLACEMENT,
};
use crate::config::read_properties;
use crate::protocol::{NodeId, TopicId};
use crate::storage::folder::{self, FolderName, LOG, PARTITION_METADATA_FILE};

/// A broker that was just killed holds its lock until the kernel has torn the process down.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const OWNER_KEY: &str = "metadata.directory.id";

/// The contents of [`IDENTITY`].
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub node: NodeId,
    pub id: Uuid,
    /// The id of the directory with this node's metadata, if that is another.
    pub owner: Option<Uuid>,
}

impl Identity {
    pub fn to_text(self) -> String {
        let (node, id) = (self.node, TopicId(self.id));
        let owner = (self.owner).map(|it| format!("{OWNER_KEY}={}\n", TopicId(it)));
        let owner = owner.unwrap_or_default();
        format!("format.version={FORMAT}\nnode.id={node}\ndirectory.id={id}\n{owner}")
    }

    /// Fails unless this release can open the directory as node `wanted`.
    fn parse(bytes: &[u8], wanted: Option<NodeId>) -> Result<Self, Reason> {
        let value = |key| last_value(bytes, key);
        // The version comes first: a later format may have other keys.
        match value("format.version").parse() {
            Ok(1..=FORMAT) => {}
            Ok(later) if later > FORMAT => return Err(Reason::LaterFormat(later)),
            _ => return Err(Reason::BadIdentity("format.version")),
        }
        let found = value("node.id").parse().map(NodeId);
        let found = found.map_err(|_| Reason::BadIdentity("node.id"))?;
        if let Some(wanted) = wanted.filter(|wanted| *wanted != found) {
            return Err(Reason::OtherNode { found, wanted });
        }
        let id = |key| (TopicId::parse(&value(key)).map(|it| it.0)).ok_or(Reason::BadIdentity(key));
        let has_owner = !value(OWNER_KEY).is_empty();
        Ok(Self {
            node: found,
            id: id("directory.id")?,
            owner: has_owner.then(|| id(OWNER_KEY)).transpose()?,
        })
    }
}

/// The default describes a directory that does not exist.
#[derive(Debug, Default)]
pub(super) struct Survey {
    /// The lock is on the directory itself, so locking creates no file.
    pub lock: Option<File>,
    pub identity: Option<Identity>,
    pub has_metadata: bool,
    pub has_import: bool,
    /// The name of any entry that a broker writes only after it has metadata.
    pub data: Option<String>,
    pub is_replacement: bool,
}

impl Survey {
    pub fn of(path: &Path, node: Option<NodeId>) -> Result<Self, Reason> {
        if !path.try_exists()? {
            return Ok(Self::default());
        }
        let (lock, names) = (lock(path)?, names_in(path)?);
        let has = |name: &str| names.iter().any(|it| it == name);
        if has(MIGRATION) {
            return Err(Reason::Migrating);
        }
        let is_kafkas = |name: &&str| match *name {
            META => !fs::read(path.join(META)).is_ok_and(|it| it.starts_with(META_MARK.as_bytes())),
            // A file of this name keeps Kafka from starting in a directory that was taken over.
            "__cluster_metadata-0" => path.join(name).is_dir(),
            _ => true,
        };
        let kafka_files = [
            META,
            "__cluster_metadata-0",
            "bootstrap.checkpoint",
            ".kafka_cleanshutdown",
        ];
        if let Some(name) = kafka_files.into_iter().filter(|it| has(it)).find(is_kafkas) {
            return Err(Reason::WrittenByKafka(name));
        }
        let identity = read_if_exists(&path.join(IDENTITY))?;
        Ok(Self {
            lock: Some(lock),
            identity: (identity.map(|it| Identity::parse(&it, node))).transpose()?,
            has_metadata: has(METADATA),
            has_import: has(IMPORT),
            is_replacement: has(REPLACEMENT),
            data: names.iter().find(|name| is_data(path, name)).cloned(),
        })
    }

    pub fn holds_metadata(&self) -> bool {
        self.has_metadata || self.has_import
    }
}

fn is_data(directory: &Path, name: &str) -> bool {
    let is_of_log = |name: &String| {
        name == PARTITION_METADATA_FILE
            || folder::parse_file_name(name).is_some_and(|(_, end)| end == LOG)
    };
    match FolderName::parse(name) {
        FolderName::Partition { .. } | FolderName::Stray => {
            names_in(&directory.join(name)).is_ok_and(|names| names.iter().any(is_of_log))
        }
        _ => name == QUORUM_STATE || name == CLEAN_SHUTDOWN || name.ends_with("-offset-checkpoint"),
    }
}

pub fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    (fs::read_dir(directory)?.map(|entry| entry.map(name))).collect()
}

pub fn read_if_exists(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}

pub(super) fn lock(path: &Path) -> Result<File, Reason> {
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
pub fn last_value(bytes: &[u8], key: &str) -> String {
    let properties = read_properties(bytes).unwrap_or_default();
    let property = properties.iter().rfind(|property| property.key == key);
    property.map_or_else(String::new, |property| property.value.trim().to_owned())
}
