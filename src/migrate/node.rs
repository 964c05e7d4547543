//! The directories that a node's settings name, and the locks that show that no broker runs on them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use super::error::{AtPath, MigrateError};
use super::kafka_files::LOCK;
use crate::config::BrokerConfig;
use crate::runtime::{self, IoMode, ShardThread};
use crate::storage::data_dir::{absolute, lock};

/// How many partition folders are read or closed at once.
pub const CONCURRENT_FOLDERS: usize = 32;

#[derive(Clone, Debug)]
pub struct NodeDirs {
    pub metadata: PathBuf,
    /// Empty on a dedicated controller.
    pub logs: Vec<PathBuf>,
}

impl NodeDirs {
    /// Fails unless each directory exists and belongs to this user.
    pub fn of(config: &BrokerConfig) -> Result<Self, MigrateError> {
        let metadata = absolute(config.metadata_dir()).map_err(MigrateError::new)?;
        let mut logs = Vec::new();
        for dir in config.log_dirs.iter().filter(|_| config.is_broker()) {
            let dir = absolute(dir).map_err(MigrateError::new)?;
            logs.extend((!logs.contains(&dir)).then_some(dir));
        }
        let dirs = Self { metadata, logs };
        for dir in dirs.all() {
            match fs::metadata(dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Err("the directory is missing; mount its disk, or correct log.dirs")
                        .at(dir);
                }
                found => check_owner(dir, &found.at(dir)?)?,
            }
        }
        Ok(dirs)
    }

    /// Each directory once, that of the metadata first.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Path> {
        let others = self.logs.iter().filter(|dir| **dir != self.metadata);
        [&self.metadata].into_iter().chain(others).map(|dir| &**dir)
    }

    /// Takes the locks that a Hayase broker holds.
    pub fn lock_for_hayase(&self) -> Result<Vec<File>, MigrateError> {
        self.all()
            .map(|dir| lock(dir).map_err(MigrateError::new))
            .collect()
    }

    /// Takes the locks that a Kafka broker holds. Only with `may_create` do they keep one from
    /// starting, since a clean stop removes the lock files.
    pub fn lock_for_kafka(&self, may_create: bool) -> Result<Vec<KafkaLock>, MigrateError> {
        let locks = self
            .all()
            .map(|dir| KafkaLock::take(dir, may_create).transpose());
        locks.flatten().collect()
    }
}

/// A broker could not change the files that another user's migration has written.
pub fn check_owner(path: &Path, found: &fs::Metadata) -> Result<(), MigrateError> {
    let process = Path::new("/proc/self");
    let (owner, user) = (found.uid(), fs::metadata(process).at(process)?.uid());
    match owner == user {
        true => Ok(()),
        false => Err(format!(
            "it belongs to user {owner}, and this is user {user}; run the command as the broker's user"
        ))
        .at(path),
    }
}

/// A POSIX record lock on `.lock`, which `flock` would not see.
pub struct KafkaLock {
    _file: File,
    /// The file's path, if it must be removed again.
    created: Option<PathBuf>,
}

impl KafkaLock {
    fn take(dir: &Path, may_create: bool) -> Result<Option<Self>, MigrateError> {
        let path = dir.join(LOCK);
        let is_new = !path.try_exists().at(&path)?;
        if is_new && !may_create {
            return Ok(None);
        }
        let opened = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path);
        let file = opened.at(&path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => {
                Err("Kafka is running on it; stop it first").at(dir)
            }
            locked => locked.at(&path),
        }?;
        let created = is_new.then_some(path);
        Ok(Some(Self {
            _file: file,
            created,
        }))
    }
}

impl Drop for KafkaLock {
    fn drop(&mut self) {
        if let Some(path) = &self.created {
            // Both brokers ignore a file that is left.
            let _ = fs::remove_file(path);
        }
    }
}

/// Runs `work` on a shard, where the storage code can do its I/O.
pub fn on_shard<T: Send + 'static, F: Future<Output = Result<T, MigrateError>> + 'static>(
    work: impl FnOnce() -> F + Send + 'static,
) -> Result<T, MigrateError> {
    let shard = ShardThread::start("migrate", runtime::allowed_cores()[0], IoMode::Auto);
    shard.map_err(MigrateError::new)?.block_on(work)
}
