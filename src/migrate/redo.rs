//! The edits of a migration, which are stored before the first is made, so that the next run can
//! repeat them after a crash. Everything here blocks.
//!
//! Neither broker starts between the first edit and the last. Hayase refuses the redo file, and Kafka
//! the poisoned `meta.properties` of the metadata directory. So the redo file is valid only while
//! that is not Kafka's: otherwise Kafka may have run since.

use std::path::{Path, PathBuf};

use rkyv::with::{AsString, Map};

use super::error::{AtPath, MigrateError};
use super::kafka_files::MetaProperties;
use crate::metadata::record::{decode, encode};
use crate::runtime::sync_file_system;
use crate::storage::data_dir::names::MIGRATION;
use crate::storage::data_dir::{read_if_exists, sync_parent_dir, write_and_rename};
use crate::storage::kafka::FileEdit;
use crate::storage::snapshot::{decode_checksummed, encode_checksummed};

const VERSION: i16 = 1;
/// The file holds the users' credentials.
const OWNER_ONLY: u32 = 0o600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Direction {
    FromKafka,
    ToKafka,
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Redo {
    pub direction: Direction,
    /// The node's directories, that of the metadata first.
    #[rkyv(with = Map<AsString>)]
    pub dirs: Vec<PathBuf>,
    /// Each phase is durable before the next begins.
    pub phases: Vec<Vec<FileEdit>>,
}

impl Redo {
    /// The migration that was interrupted in this metadata directory, if it is still valid.
    pub fn read(metadata_dir: &Path) -> Result<Option<Self>, MigrateError> {
        let path = metadata_dir.join(MIGRATION);
        match read_if_exists(&path).at(&path)? {
            Some(bytes) if MetaProperties::read(metadata_dir)?.is_none() => {
                let body = decode_checksummed(VERSION, &bytes).at(&path)?;
                decode(body).map(Some).at(&path)
            }
            _ => Ok(None),
        }
    }

    /// Stores the edits, and makes them.
    pub fn execute(&self) -> Result<(), MigrateError> {
        let path = self.dirs[0].join(MIGRATION);
        let bytes = encode_checksummed(VERSION, |out| out.extend(encode(self)));
        count_step();
        write_and_rename(&path, &bytes, OWNER_ONLY).at(&path)?;
        self.finish()
    }

    /// Makes the stored edits from the first, and removes the redo file.
    pub fn finish(&self) -> Result<(), MigrateError> {
        let apply_all = || {
            // The first sync covers the redo file, and segments that a killed broker left unsynced.
            self.sync()?;
            for phase in self.phases.iter().filter(|phase| !phase.is_empty()) {
                for edit in phase {
                    count_step();
                    edit.apply().at(&edit.path)?;
                }
                self.sync()?;
            }
            remove(&self.dirs[0])
        };
        apply_all().map_err(|error| {
            MigrateError::new(format!(
                "{error}; put that right, and run the command again"
            ))
        })
    }

    fn sync(&self) -> Result<(), MigrateError> {
        (self.dirs.iter()).try_for_each(|dir| sync_file_system(dir).at(dir))
    }
}

/// Durably removes the redo file, if there is one.
pub fn remove(metadata_dir: &Path) -> Result<(), MigrateError> {
    let path = metadata_dir.join(MIGRATION);
    if !path.try_exists().at(&path)? {
        return Ok(());
    }
    count_step();
    std::fs::remove_file(&path)
        .and_then(|()| sync_parent_dir(&path))
        .at(&path)
}

/// In a build for tests, kills the process before the step that `HAYASE_TEST_KILL_AT_STEP` numbers.
pub fn count_step() {
    #[cfg(feature = "unstable-internals")]
    {
        use std::sync::atomic::{AtomicUsize, Ordering};
        static STEPS: AtomicUsize = AtomicUsize::new(0);
        let step = STEPS.fetch_add(1, Ordering::Relaxed) + 1;
        if std::env::var("HAYASE_TEST_KILL_AT_STEP").is_ok_and(|it| it.parse() == Ok(step)) {
            let _ = signal_hook::low_level::raise(signal_hook::consts::SIGKILL);
        }
    }
}
