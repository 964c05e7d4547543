//! The directories of `log.dirs`: which of them are there, which are new, and which are missing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use uuid::Uuid;

use super::error::{DataDirError, Reason};
use super::files::{create_durably, replace_file};
use super::names::{DIRECTORIES, IDENTITY, REPLACEMENT};
use super::survey::{Identity, Survey, read_if_exists};
use crate::protocol::{NodeId, TopicId};
use crate::storage::checkpoint::{self, RECOVERY_POINTS};

/// How long a start waits for one of several disks.
const DISK_TIMEOUT: Duration = Duration::from_secs(15);

/// One of a broker's directories for partitions.
#[derive(Clone, Debug)]
pub struct LogDirInfo {
    pub path: PathBuf,
    pub id: Uuid,
    /// Why the directory cannot be used until the next start.
    pub problem: Option<String>,
}

/// A directory of `log.dirs`, which is locked if it can be used.
#[derive(Debug)]
pub(super) struct ListedDir {
    pub info: LogDirInfo,
    pub is_new: bool,
    lock: Option<File>,
}

/// The contents of [`DIRECTORIES`].
pub(super) type Recorded = BTreeMap<PathBuf, Uuid>;

pub(super) fn read_recorded(metadata_dir: &Path) -> Result<Option<Recorded>, Reason> {
    let Some(bytes) = read_if_exists(&metadata_dir.join(DIRECTORIES))? else {
        return Ok(None);
    };
    let texts: BTreeMap<PathBuf, String> =
        serde_json::from_slice(&bytes).map_err(Reason::BadList)?;
    let parse = |(path, id): (_, String)| {
        let bad_id = || Reason::BadList(serde::de::Error::custom("an id is not valid"));
        Ok((path, TopicId::parse(&id).ok_or_else(bad_id)?.0))
    };
    texts
        .into_iter()
        .map(parse)
        .collect::<Result<_, _>>()
        .map(Some)
}

pub(super) fn recorded_text<'a>(dirs: impl Iterator<Item = (&'a Path, Uuid)>) -> String {
    let texts = dirs.map(|(path, id)| (path.to_string_lossy(), TopicId(id).to_string()));
    format!("{:#}\n", serde_json::Value::from_iter(texts))
}

/// Runs `work` on a thread of its own, which is left behind if its disk hangs.
pub(super) fn with_timeout<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Reason> + Send + 'static,
) -> Result<T, Reason> {
    let (reply, answer) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(reply.send(work())))?;
    let timed_out = |_| io::Error::new(ErrorKind::TimedOut, "its disk does not respond");
    answer.recv_timeout(DISK_TIMEOUT).map_err(timed_out)?
}

impl ListedDir {
    /// The directory that also holds the metadata, and is locked as that.
    pub fn of_metadata(path: &Path, id: Uuid) -> Self {
        let (path, problem) = (path.to_owned(), None);
        Self {
            info: LogDirInfo { path, id, problem },
            is_new: false,
            lock: None,
        }
    }

    /// `owner` is the id of the metadata's directory. `expected` is the id that was last at this
    /// path, unless that has turned up at another.
    pub fn classify(
        path: &Path,
        survey: Result<Survey, Reason>,
        owner: Uuid,
        expected: Option<Uuid>,
    ) -> Result<Self, DataDirError> {
        let mut dir = Self::of_metadata(path, TopicId::random().0);
        let survey = match (survey, expected) {
            (Err(Reason::Io(error)), Some(id)) => return Ok(dir.missing(id, error.to_string())),
            (Err(reason), Some(id)) => return Ok(dir.missing(id, reason.to_string())),
            (survey, _) => survey.map_err(|reason| reason.at(path))?,
        };
        let own = survey.identity.filter(|it| it.owner == Some(owner));
        match (own, survey.data, expected) {
            (Some(identity), ..) => dir.info.id = identity.id,
            (None, _, Some(id)) if !survey.is_replacement && survey.identity.is_none() => {
                let problem = format!(
                    "it is missing, or has no {IDENTITY}. Mount its disk. If that is lost, create the \
                     file {REPLACEMENT} in the empty directory that replaces it"
                );
                return Ok(dir.missing(id, problem));
            }
            (None, Some(name), _) => return Err(Reason::ForeignData(name).at(path)),
            (None, None, _) => dir.is_new = true,
        }
        dir.lock = survey.lock;
        Ok(dir)
    }

    fn missing(mut self, id: Uuid, problem: String) -> Self {
        (self.info.id, self.info.problem) = (id, Some(problem));
        self
    }

    /// Creates a new directory, and gives it its identity. Without a checkpoint file, a directory of
    /// a node that has data would look as if it had lost its partitions.
    pub fn format(&mut self, node: NodeId, owner: Uuid, has_data: bool) -> Result<(), Reason> {
        let (path, id, owner) = (self.info.path.clone(), self.info.id, Some(owner));
        let lock = self.lock.take();
        self.lock = with_timeout(move || {
            create_durably(&path)?;
            let lock = match lock {
                None => Survey::of(&path, Some(node))?.lock,
                lock => lock,
            };
            let identity = Identity { node, id, owner };
            replace_file(&path.join(IDENTITY), identity.to_text().as_bytes())?;
            if has_data {
                let name = checkpoint::FILES[RECOVERY_POINTS];
                replace_file(&path.join(name), checkpoint::EMPTY.as_bytes())?;
            }
            let _ = fs::remove_file(path.join(REPLACEMENT));
            Ok(lock)
        })?;
        self.is_new = false;
        Ok(())
    }
}
