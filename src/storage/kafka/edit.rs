//! Changes to files that can be repeated after a crash. Applying one blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rkyv::with::AsString;

use crate::storage::data_dir::{DEFAULT_FILE_MODE, sync_parent_dir, write_and_rename};

const OWNER_ONLY: u32 = 0o600;

/// One change to one path. Only [`Action::Commit`] is durable by itself.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct FileEdit {
    #[rkyv(with = AsString)]
    pub path: PathBuf,
    action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
enum Action {
    Write {
        position: u64,
        bytes: Vec<u8>,
        mode: u32,
    },
    Commit(Vec<u8>),
    Rename {
        #[rkyv(with = AsString)]
        to: PathBuf,
        overwrites: bool,
    },
    RemoveFile,
    RemoveDir,
    CreateDir,
}

impl FileEdit {
    pub fn write(path: PathBuf, bytes: impl Into<Vec<u8>>) -> Self {
        Self::write_from(path, 0, bytes)
    }

    /// Keeps the file's first `position` bytes, and replaces the rest.
    pub fn write_from(path: PathBuf, position: u64, bytes: impl Into<Vec<u8>>) -> Self {
        let action = Action::Write {
            position,
            bytes: bytes.into(),
            mode: DEFAULT_FILE_MODE,
        };
        Self { path, action }
    }

    /// For a new file that holds credentials.
    pub fn write_private(path: PathBuf, bytes: Vec<u8>) -> Self {
        let action = Action::Write {
            position: 0,
            bytes,
            mode: OWNER_ONLY,
        };
        Self { path, action }
    }

    /// Replaces the file atomically and durably.
    pub fn commit(path: PathBuf, bytes: impl Into<Vec<u8>>) -> Self {
        let action = Action::Commit(bytes.into());
        Self { path, action }
    }

    /// Renames `path` over `to`. No later edit may create `path` again.
    pub fn rename_over(path: PathBuf, to: PathBuf) -> Self {
        let overwrites = true;
        let action = Action::Rename { to, overwrites };
        Self { path, action }
    }

    /// Renames `path` to a name that is free. If `to` exists, this edit counts as done.
    pub fn rename(path: PathBuf, to: PathBuf) -> Self {
        let overwrites = false;
        let action = Action::Rename { to, overwrites };
        Self { path, action }
    }

    /// Leaves alone a directory that a later edit has put at `path`.
    pub fn remove_file(path: PathBuf) -> Self {
        let action = Action::RemoveFile;
        Self { path, action }
    }

    pub fn remove_dir(path: PathBuf) -> Self {
        let action = Action::RemoveDir;
        Self { path, action }
    }

    pub fn create_dir(path: PathBuf) -> Self {
        let action = Action::CreateDir;
        Self { path, action }
    }

    pub fn apply(&self) -> io::Result<()> {
        let path = &*self.path;
        match &self.action {
            Action::Write {
                position,
                bytes,
                mode,
            } => {
                let mut options = File::options();
                let file =
                    (options.write(true).create(true).truncate(false).mode(*mode)).open(path)?;
                file.write_all_at(bytes, *position)?;
                file.set_len(position + bytes.len() as u64)
            }
            Action::Commit(bytes) => {
                write_and_rename(path, bytes, DEFAULT_FILE_MODE)?;
                sync_parent_dir(path)
            }
            Action::Rename { to, overwrites } if !overwrites && Path::try_exists(to)? => Ok(()),
            Action::Rename { to, .. } => unless_gone(fs::rename(path, to)),
            Action::RemoveFile if path.is_dir() => Ok(()),
            Action::RemoveFile => unless_gone(fs::remove_file(path)),
            Action::RemoveDir => unless_gone(fs::remove_dir_all(path)),
            Action::CreateDir => fs::create_dir_all(path),
        }
    }
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
