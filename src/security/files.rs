//! Reads the small files that security settings name.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe could block for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is no regular file"));
    }
    let mut bytes = Vec::new();
    (File::open(path)?.take(MAX_FILE_BYTES)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// As UTF-8, unless a byte-order mark says otherwise.
pub(super) fn text(bytes: &[u8]) -> String {
    UTF_8.decode(bytes).0.into_owned()
}
