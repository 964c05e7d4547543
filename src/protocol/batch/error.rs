//! What can be wrong with a batch, and Kafka's error code for each case.

use crate::protocol::ErrorCode;
use crate::protocol::codec::CodecError;

/// Why a batch was refused or could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch's length field, {0}, is below the size of a header")]
    Length(i32),
    #[error("the batch has format {0}, and only format 2 is supported")]
    Magic(i8),
    #[error("the batch's checksum is {stored:#010x}, but its bytes give {computed:#010x}")]
    Checksum { stored: u32, computed: u32 },
    #[error("the batch has {size_bytes} bytes, above the limit of {max_bytes}")]
    TooLarge { size_bytes: usize, max_bytes: usize },
    #[error("zstd needs Produce version 7 or later")]
    ZstdNotAllowed,
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("record {index} of the batch is malformed")]
    MalformedRecord { index: i32 },
    /// Well-formed records that break a rule of the topic. The list is capped.
    #[error("one or more records were refused")]
    Records(Vec<RecordError>),
}

impl BatchError {
    /// The error code for the Produce response.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Magic(0 | 1) => ErrorCode::InvalidRecord,
            Self::Length(_) | Self::Magic(_) | Self::Checksum { .. } => ErrorCode::CorruptMessage,
            Self::TooLarge { .. } | Self::Codec(CodecError::TooLarge) => ErrorCode::MessageTooLarge,
            Self::ZstdNotAllowed => ErrorCode::UnsupportedCompressionType,
            Self::Records(errors) if errors.iter().any(|e| e.fault.is_timestamp_error()) => {
                ErrorCode::InvalidTimestamp
            }
            Self::Truncated
            | Self::Codec(_)
            | Self::Invalid(_)
            | Self::MalformedRecord { .. }
            | Self::Records(_) => ErrorCode::InvalidRecord,
        }
    }

    /// The records to name in a Produce response.
    pub fn record_errors(&self) -> &[RecordError] {
        match self {
            Self::Records(errors) => errors,
            _ => &[],
        }
    }
}

/// One refused record, by its index in the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordError {
    pub index: i32,
    pub fault: RecordFault,
}

/// The rule that a record breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordFault {
    #[error("a compacted topic needs a key in every record")]
    MissingKey,
    #[error("timestamp {timestamp_ms} is outside the allowed range [{earliest_ms}, {latest_ms}]")]
    TimestampOutOfRange {
        timestamp_ms: i64,
        earliest_ms: i64,
        latest_ms: i64,
    },
    #[error("a producer must not set the timestamp type to LogAppendTime")]
    ClaimsLogAppendTime,
}

impl RecordFault {
    fn is_timestamp_error(self) -> bool {
        self != Self::MissingKey
    }
}
