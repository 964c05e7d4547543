//! The error that every subcommand returns.

use std::fmt::Display;

/// Why a subcommand failed.
pub(super) enum Failure {
    /// Printed as an error. The exit code is 1.
    Error(String),
    /// A mistake in the arguments that clap cannot detect. It is reported as clap reports its own,
    /// with the usage and exit code 2.
    Usage(String),
}

impl Failure {
    pub fn new(cause: impl Display) -> Self {
        Self::Error(cause.to_string())
    }
}
