//! The error type of framing and of the frame guard.

use kafka_protocol::messages::ApiKey;

/// Why a frame could not be read or written. All but `NewerApiVersions` close the connection.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("malformed frame, at its {0}")]
    Malformed(&'static str),
    #[error("the frame has too many elements for its size")]
    TooManyElements,
    #[error("malformed frame: {0}")]
    Undecodable(String),
    #[error("API {0} is not supported")]
    UnknownApi(i16),
    #[error("version {version} of {api:?} is not supported")]
    UnsupportedVersion { api: ApiKey, version: i16 },
    /// A newer client's first request. Answer with `frame::encode_newer_api_versions`, and keep the
    /// connection open.
    #[error("this version of ApiVersions is not supported")]
    NewerApiVersions { correlation_id: i32 },
    #[error("the message cannot be encoded: {0}")]
    Unencodable(String),
}

impl FrameError {
    pub(super) fn unencodable(error: impl ToString) -> Self {
        Self::Unencodable(error.to_string())
    }
}
