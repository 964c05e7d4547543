//! Why a request failed, as an HTTP status and a sentence for the page.

use std::fmt::Display;

use hyper::StatusCode;

use crate::client::{Error, ErrorKind};
use crate::tools::reset::ResetError;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// The page shows this status as "the cluster is out of reach".
    pub fn unreachable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error.kind() {
            _ if error.is_denial() => Self::forbidden(error),
            _ if error.is_unknown_topic() => Self::not_found(error),
            ErrorKind::UnknownPartition => Self::not_found(error),
            ErrorKind::Io | ErrorKind::Timeout | ErrorKind::Authentication => {
                Self::unreachable(error)
            }
            ErrorKind::Broker | ErrorKind::Config | ErrorKind::RecordTooLarge => {
                Self::invalid(error)
            }
            _ => Self::new(StatusCode::BAD_GATEWAY, error),
        }
    }
}

impl From<ResetError> for ApiError {
    fn from(error: ResetError) -> Self {
        match error {
            ResetError::Client(error) => error.into(),
            ResetError::NoSuchGroup(_) => Self::not_found(error),
            ResetError::HasMembers(..) | ResetError::NotEmpty(..) | ResetError::Outdated(_) => {
                Self::new(StatusCode::CONFLICT, error)
            }
            _ => Self::invalid(error),
        }
    }
}
