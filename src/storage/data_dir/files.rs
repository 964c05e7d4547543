//! Durable changes to files and directories, by blocking calls.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub const DEFAULT_FILE_MODE: u32 = 0o666;

/// Creates the missing directories of an absolute path, and fsyncs their parents.
pub(super) fn create_durably(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    if missing.is_empty() && !path.is_dir() {
        return Err(ErrorKind::NotADirectory.into());
    }
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(sync_parent_dir)
}

/// Replaces the file atomically and durably.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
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
