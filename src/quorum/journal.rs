//! The metadata file: checksummed frames, then zeros. Everything here blocks.
//!
//! The file opens with `HAYASEMD` and its format as a `u32`. Each frame is, little-endian:
//!
//! | Field | |
//! |---|---|
//! | `u32` | CRC-32C of the rest of the frame, seeded with the frame's position |
//! | `u32` | the body's length |
//! | `u64` | how much of the file was on disk before this frame was written |
//! | `u16` | the body's kind; 0 is a sync mark, which has no body |
//!
//! The zeros are preallocated space, so writing frames into them cannot fail on a full disk.
//!
//! A sync mark follows every fsync. A bad frame is therefore corruption if a later frame records it
//! as synced. Otherwise it is the torn end of a write that was never acknowledged.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::protocol::crc::{crc32c, crc32c_append};
use crate::storage::data_dir::{sync_parent_dir, write_and_rename};

const MAGIC: &[u8; 8] = b"HAYASEMD";
const FORMAT: u32 = 1;
pub(super) const FILE_HEADER_BYTES: usize = 12;
pub(super) const FRAME_HEADER_BYTES: usize = 18;
const SYNC_MARK: u16 = 0;
/// The file holds the users' credentials.
const OWNER_ONLY: u32 = 0o600;

/// The preallocated space that ordinary changes leave unused, for changes that must work on a full
/// disk.
pub const RESERVE_BYTES: u64 = 256 << 10;
/// The file grows by this much more than it needs, so that most writes do not grow it.
const GROWTH_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JournalFrame {
    pub kind: u16,
    pub body: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it has format {0}, and this release reads only format {FORMAT}; use a later Hayase")]
    LaterFormat(u32),
    #[error("it is damaged at byte {0}, and was left as it is")]
    Damaged(usize),
    #[error("at byte {0} {1}; it was left as it is")]
    Unreadable(usize, String),
}

impl OpenError {
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_))
    }
}

#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    file: File,
    /// Where the next frame goes.
    end: u64,
    synced: u64,
    length: u64,
    /// After a failed write or fsync the file's contents are unknown until it is opened again.
    unusable: bool,
    #[cfg(test)]
    pub faults: super::tests::Faults,
}

impl Journal {
    /// Opens or creates the file, and hands each frame to `replay`. Nothing is written unless every
    /// frame was accepted.
    pub fn open(
        path: &Path,
        replay: impl FnMut(JournalFrame) -> Result<(), String>,
    ) -> Result<Self, OpenError> {
        let mut bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let (bytes, _) = whole_file(&[]);
                write_and_rename(path, &bytes, OWNER_ONLY)?;
                bytes
            }
            read => read?,
        };
        let FileLayout { synced, end, used } = scan(&bytes, replay)?;
        if used > end {
            tracing::warn!(
                "{}: dropped an unfinished write at byte {end}",
                path.display()
            );
            bytes[end..used].fill(0);
        }

        // The bytes past the last sync mark may exist only in the page cache, even in pages that a
        // failed fsync has marked clean. Rewriting them makes the next fsync cover them.
        let file = File::options().write(true).open(path)?;
        // A file restored from a backup may have a wider mode. Some file systems do not support
        // modes.
        if let Err(error) = file.set_permissions(PermissionsExt::from_mode(OWNER_ONLY)) {
            tracing::warn!(
                "{}: cannot keep it from other users: {error}",
                path.display()
            );
        }
        file.write_all_at(&bytes[synced..used], synced as u64)?;
        file.sync_data()?;
        sync_parent_dir(path)?;
        Ok(Self {
            path: path.to_owned(),
            file,
            end: end as u64,
            synced: end as u64,
            length: bytes.len() as u64,
            unusable: false,
            #[cfg(test)]
            faults: super::tests::Faults::of(path),
        })
    }

    /// The size of the file without its preallocated zeros.
    pub fn used_bytes(&self) -> u64 {
        self.end
    }

    /// Makes sure that a body of `body_bytes` can be appended with `spare_bytes` of zeros left. The
    /// whole reserve is refilled whenever the disk allows. A full disk leaves the journal usable.
    pub fn reserve(&mut self, body_bytes: u64, spare_bytes: u64) -> io::Result<()> {
        // Besides the frame itself: its sync mark, and the zeros by which `check_tail` detects the
        // end.
        let needed = self.end + body_bytes + 3 * FRAME_HEADER_BYTES as u64;
        if needed + RESERVE_BYTES <= self.length {
            return Ok(());
        }
        match self.grow(needed + RESERVE_BYTES + GROWTH_BYTES) {
            Err(_) if needed + spare_bytes <= self.length => Ok(()),
            grown => grown,
        }
    }

    fn grow(&mut self, length: u64) -> io::Result<()> {
        #[cfg(test)]
        self.faults.allocate()?;
        let zeros = vec![0; (length - self.length) as usize];
        let grown = self
            .file
            .write_all_at(&zeros, self.length)
            .and_then(|()| self.sync().inspect_err(|_| self.rewrite_sync_mark()));
        match grown {
            Ok(()) => self.length = length,
            Err(_) => self.file.set_len(self.length)?,
        }
        grown
    }

    fn sync(&self) -> io::Result<()> {
        #[cfg(test)]
        self.faults.sync()?;
        self.file.sync_data()
    }

    /// Returns the position after the sync mark.
    fn write_sync_mark(&self) -> io::Result<u64> {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, self.synced, self.synced, SYNC_MARK, &[]);
        self.file.write_all_at(&bytes, self.synced)?;
        Ok(self.synced + bytes.len() as u64)
    }

    /// A failed fsync may have dropped the last sync mark and marked its page clean, which would
    /// leave a hole before the next frame. Some disks report ENOSPC only at an fsync, so the
    /// journal stays usable if the mark can be rewritten.
    fn rewrite_sync_mark(&mut self) {
        self.unusable |= self.end > self.synced && self.write_sync_mark().is_err();
    }

    /// Returns once the frames are on disk.
    pub fn append(&mut self, frames: &[JournalFrame]) -> io::Result<()> {
        self.check_usable()?;
        let mut bytes = Vec::new();
        for JournalFrame { kind, body } in frames {
            put_frame(&mut bytes, self.end, self.synced, *kind, body);
        }
        self.reserve(bytes.len() as u64, 0)?;
        self.check_usable()?;

        self.unusable = true;
        self.file.write_all_at(&bytes, self.end)?;
        self.sync()?;
        self.synced = self.end + bytes.len() as u64;
        self.end = self.write_sync_mark()?;
        self.unusable = false;
        Ok(())
    }

    /// Replaces the file with one that holds only these frames. If the disk is full, the old file
    /// stays in use.
    pub fn rewrite(&mut self, frames: &[JournalFrame]) -> io::Result<()> {
        self.check_usable()?;
        #[cfg(test)]
        self.faults.allocate()?;
        let (bytes, end) = whole_file(frames);
        self.file = write_and_rename(&self.path, &bytes, OWNER_ONLY)?;
        (self.end, self.synced, self.length) = (end, end, bytes.len() as u64);
        sync_parent_dir(&self.path).inspect_err(|_| self.unusable = true)
    }

    /// Refuses all further writes, so that the file can be opened again.
    pub fn close(&mut self) {
        self.unusable = true;
    }

    pub fn check_usable(&self) -> io::Result<()> {
        if self.unusable {
            return Err(io::Error::other("the metadata file must be opened again"));
        }
        Ok(())
    }
}

/// Where the parts of a file end.
struct FileLayout {
    /// The end of the bytes that the last frame records as synced.
    synced: usize,
    /// The end of the valid frames.
    end: usize,
    /// The start of the trailing zeros.
    used: usize,
}

fn scan(
    bytes: &[u8],
    mut replay: impl FnMut(JournalFrame) -> Result<(), String>,
) -> Result<FileLayout, OpenError> {
    match bytes
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::first_chunk)
        .copied()
        .map(u32::from_le_bytes)
    {
        Some(FORMAT) => {}
        Some(later) if later > FORMAT => return Err(OpenError::LaterFormat(later)),
        _ => return Err(OpenError::Damaged(0)),
    }

    let (mut end, mut synced) = (FILE_HEADER_BYTES, FILE_HEADER_BYTES);
    while let Some(found) = frame_at(bytes, end) {
        if found.kind != SYNC_MARK {
            let frame = JournalFrame {
                kind: found.kind,
                body: found.body.to_vec(),
            };
            replay(frame).map_err(|problem| OpenError::Unreadable(end, problem))?;
        }
        (end, synced) = (end + FRAME_HEADER_BYTES + found.body.len(), found.synced);
    }
    let used = check_tail(bytes, end)?;
    Ok(FileLayout { synced, end, used })
}

/// Hands each frame to `replay`, and writes nothing. A missing file has no frames.
pub fn read(
    path: &Path,
    replay: impl FnMut(JournalFrame) -> Result<(), String>,
) -> Result<(), OpenError> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        bytes => scan(&bytes?, replay).map(drop),
    }
}

/// Replaces a file that is not open with one that holds only these frames.
pub fn replace(path: &Path, frames: &[JournalFrame]) -> io::Result<File> {
    let file = write_and_rename(path, &whole_file(frames).0, OWNER_ONLY)?;
    sync_parent_dir(path).map(|()| file)
}

/// A new file's bytes, and where its frames end.
pub(super) fn whole_file(frames: &[JournalFrame]) -> (Vec<u8>, u64) {
    let mut bytes = [&MAGIC[..], &FORMAT.to_le_bytes()].concat();
    for JournalFrame { kind, body } in frames {
        put_frame(&mut bytes, 0, FILE_HEADER_BYTES as u64, *kind, body);
    }
    // The file is renamed into place only after an fsync, so its sync mark can be written at once.
    let synced = bytes.len() as u64;
    put_frame(&mut bytes, 0, synced, SYNC_MARK, &[]);
    let end = bytes.len() as u64;
    bytes.resize((end + RESERVE_BYTES + GROWTH_BYTES) as usize, 0);
    (bytes, end)
}

/// Adds a frame to `bytes`, which will be written at `start`.
fn put_frame(bytes: &mut Vec<u8>, start: u64, synced: u64, kind: u16, body: &[u8]) {
    let at = bytes.len();
    bytes.extend([0; 4]);
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(synced.to_le_bytes());
    bytes.extend(kind.to_le_bytes());
    bytes.extend(body);
    let checksum = checksum(start + at as u64, &bytes[at + 4..]);
    bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
}

/// Includes the position, so that a copy of a frame at another position is invalid.
pub(super) fn checksum(position: u64, bytes: &[u8]) -> u32 {
    crc32c_append(crc32c(&position.to_le_bytes()), bytes)
}

struct ParsedFrame<'a> {
    synced: usize,
    kind: u16,
    body: &'a [u8],
}

fn frame_at(bytes: &[u8], position: usize) -> Option<ParsedFrame<'_>> {
    let (stored, checked) = bytes.get(position..)?.split_first_chunk()?;
    let (length, rest) = checked.split_first_chunk()?;
    let (synced, rest) = rest.split_first_chunk()?;
    let (kind, rest) = rest.split_first_chunk()?;
    let synced = usize::try_from(u64::from_le_bytes(*synced)).ok()?;
    if !(FILE_HEADER_BYTES..=position).contains(&synced) {
        return None;
    }
    let body = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let checked = &checked[..FRAME_HEADER_BYTES - 4 + body.len()];
    let found = ParsedFrame {
        synced,
        kind: u16::from_le_bytes(*kind),
        body,
    };
    (checksum(position as u64, checked) == u32::from_le_bytes(*stored)).then_some(found)
}

/// Checks that what follows the last valid frame is a torn write and not corruption. Returns where
/// the zeros start.
fn check_tail(bytes: &[u8], end: usize) -> Result<usize, OpenError> {
    let used = bytes[end..]
        .iter()
        .rposition(|&byte| byte != 0)
        .map_or(end, |last| end + last + 1);
    // Frames are written only into synced zeros, and never up to the end of the file. So a file
    // that ends too soon was truncated.
    let claimed = bytes
        .get(end + 4..)
        .and_then(<[u8]>::first_chunk)
        .copied()
        .map(u32::from_le_bytes);
    let is_truncated = used + FRAME_HEADER_BYTES > bytes.len()
        || claimed.is_some_and(|length| end + FRAME_HEADER_BYTES + length as usize > bytes.len());
    let was_on_disk = (end..used)
        .filter_map(|at| frame_at(bytes, at))
        .any(|later| later.synced > end);
    if is_truncated || was_on_disk {
        return Err(OpenError::Damaged(end));
    }
    Ok(used)
}
