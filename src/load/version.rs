//! The version and the commit of a build of Hayase.

use std::path::Path;
use std::process::Command;

/// Such as `0.1.0 (546ea56)`. The commit is left out if the build did not know it.
pub const VERSION: &str = env!("BUILD_VERSION");

/// The commit in the `--version` of that binary.
pub fn commit_of(binary: &Path) -> Option<String> {
    let version = Command::new(binary).arg("--version").output().ok()?.stdout;
    let (_, commit) = str::from_utf8(&version).ok()?.split_once('(')?;
    Some(commit.trim_end().strip_suffix(')')?.to_owned())
}
