//! The error of the load generator.

/// Why a benchmark could not be run or reported, as a message for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(super) String);

impl From<crate::client::Error> for Error {
    fn from(error: crate::client::Error) -> Self {
        Self(error.to_string())
    }
}

/// For `map_err`: prefixes the cause with the action that failed.
pub(super) fn cannot<E: std::fmt::Display>(
    action: impl std::fmt::Display,
) -> impl FnOnce(E) -> Error {
    move |cause| Error(format!("cannot {action}: {cause}"))
}
