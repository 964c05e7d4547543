//! Printing and saving results.

use std::io::Write;
use std::path::Path;

use super::super::Failure;
use super::super::output::with_output;
use crate::escape::escaped;

/// For a cause that may hold names from a broker or from a result's file.
pub(super) fn one_line(cause: impl std::fmt::Display) -> Failure {
    Failure::new(escaped(cause))
}

pub(super) fn cannot_write(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::new(format!("cannot write {}: {cause}", path.display()))
}

pub(super) fn print(text: &str) -> Result<(), Failure> {
    with_output(|out| Ok(out.write_all(text.as_bytes())?))
}
