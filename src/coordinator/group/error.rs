//! The error of a request whose response has room for a message.

use kafka_protocol::protocol::StrBytes;

use crate::protocol::ErrorCode;

/// An error code, with a message for the client's log. The message may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupError(pub ErrorCode, pub String);

impl GroupError {
    /// Without a message, clients show the error code's standard text.
    pub fn message(&self) -> Option<StrBytes> {
        (!self.1.is_empty()).then(|| self.1.clone().into())
    }
}

impl From<ErrorCode> for GroupError {
    fn from(code: ErrorCode) -> Self {
        Self(code, String::new())
    }
}
