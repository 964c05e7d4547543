//! The error of a migration.

use std::fmt::Display;
use std::path::Path;

/// Why a migration was refused, or stopped. The text says what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MigrateError(String);

impl MigrateError {
    pub(super) fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

/// Puts a path in front of an error.
pub(super) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T, MigrateError>;
}

impl<T, E: Display> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, MigrateError> {
        self.map_err(|cause| MigrateError(format!("{}: {cause}", path.display())))
    }
}
