//! The error with which the controller, or a request handler, refuses an item.

use serde::{Deserialize, Serialize};

use crate::config::InvalidConfig;
use crate::protocol::ErrorCode;

/// The error code and message that a client gets for one item of a command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    #[serde(with = "by_number")]
    pub code: ErrorCode,
    pub message: String,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    pub fn unknown_partition() -> Self {
        Self::new(
            ErrorCode::UnknownTopicOrPartition,
            "The partition does not exist.",
        )
    }

    pub fn unknown_topic_id() -> Self {
        Self::new(ErrorCode::UnknownTopicId, "No topic has this id.")
    }

    pub fn unknown_topic() -> Self {
        Self::new(
            ErrorCode::UnknownTopicOrPartition,
            "The topic does not exist.",
        )
    }
}

impl From<InvalidConfig> for Refusal {
    fn from(error: InvalidConfig) -> Self {
        Self::new(ErrorCode::InvalidConfig, error.to_string())
    }
}

mod by_number {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::protocol::ErrorCode;

    pub fn serialize<S: Serializer>(code: &ErrorCode, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_i16(code.code())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<ErrorCode, D::Error> {
        let code = ErrorCode::try_from_code(i16::deserialize(from)?);
        Ok(code.unwrap_or(ErrorCode::UnknownServerError))
    }
}
