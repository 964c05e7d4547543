//! The one error type of the client.

use std::fmt;
use std::sync::Arc;

use super::TopicPartition;
use crate::escape::{escaped, lower_words};
use crate::protocol::ErrorCode;

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument is not valid.
    Config,
    /// A broker could not be reached, or a connection broke.
    Io,
    /// The time allowed ran out. The message names the last obstacle.
    Timeout,
    /// The peer's reply is not Kafka's protocol.
    Protocol,
    /// The broker serves no version of a request that this client speaks.
    Unsupported,
    /// The broker refused. [`Error::code`] says why.
    Broker,
    /// A fetched batch has a wrong checksum, is out of place or cannot be read.
    Corrupt,
    /// A record is larger than the producer's buffer.
    RecordTooLarge,
    /// The topic has no such partition, or the consumer is not assigned it.
    UnknownPartition,
    /// A partition has no committed offset, and the consumer may not choose one.
    NoOffset,
    /// The broker and this client do not accept each other: a wrong password, a certificate that
    /// is not trusted, or a listener of another protocol. It is not retried.
    Authentication,
}

/// Why an operation failed. Cheap to clone. It is displayed on one line, with any control
/// characters from a broker escaped.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    code: Option<ErrorCode>,
    partition: Option<TopicPartition>,
    outcome_unknown: bool,
}

impl Error {
    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Kafka's error code, if a broker refused, or kept refusing until the time ran out.
    pub fn code(&self) -> Option<i16> {
        self.0.code.map(|code| code.code())
    }

    /// The partition concerned, if there is just one.
    pub fn partition(&self) -> Option<&TopicPartition> {
        self.0.partition.as_ref()
    }

    /// Whether the write that failed may have taken effect all the same. If so, sending the
    /// record again may duplicate it. If not, the record is certainly not in the log.
    pub fn outcome_unknown(&self) -> bool {
        self.0.outcome_unknown
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.to_string(),
            code: None,
            partition: None,
            outcome_unknown: false,
        }))
    }

    pub(super) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(super) fn protocol(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    /// A broker's refusal, with its own explanation if it gave one.
    pub(super) fn refusal(code: ErrorCode, explanation: Option<&str>) -> Self {
        let words = in_words(code);
        let message = match explanation.filter(|text| !text.is_empty()) {
            Some(text) => format!("{words}: {text}"),
            None => words,
        };
        Self::new(ErrorKind::Broker, message).edit(|details| details.code = Some(code))
    }

    /// Turns a code from the wire into a result.
    pub(super) fn check(code: i16, explanation: Option<&str>) -> Result<(), Self> {
        ErrorCode::try_from_code(code).map_or(Ok(()), |code| Err(Self::refusal(code, explanation)))
    }

    pub(super) fn timeout(doing: &str, obstacle: Option<&Self>) -> Self {
        match obstacle {
            Some(last) => Self::new(
                ErrorKind::Timeout,
                format!("timed out {doing}: {}", last.0.message),
            )
            .edit(|details| details.code = last.0.code),
            None => Self::new(ErrorKind::Timeout, format!("timed out {doing}")),
        }
    }

    pub(super) fn about(self, subject: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{subject}: {}", details.message))
    }

    pub(crate) fn with_hint(self, hint: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{}; {hint}", details.message))
    }

    pub(crate) fn no_such_partition(topic: &str, partition: i32, count: usize) -> Self {
        let message = format!("no such partition; the topic has {count}, counted from 0");
        Self::new(ErrorKind::UnknownPartition, message).at(topic, partition)
    }

    pub(super) fn of_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    pub(super) fn at(self, topic: &str, partition: i32) -> Self {
        self.edit(|details| details.partition = Some(TopicPartition::new(topic, partition)))
    }

    pub(super) fn with_outcome_unknown(self, unknown: bool) -> Self {
        self.edit(|details| details.outcome_unknown = unknown)
    }

    pub(crate) fn refused_with(&self) -> Option<ErrorCode> {
        self.0.code
    }

    pub(crate) fn is_unknown_topic(&self) -> bool {
        self.0.code == Some(ErrorCode::UnknownTopicOrPartition)
    }

    /// Whether an ACL has denied the request.
    pub(crate) fn is_denial(&self) -> bool {
        use ErrorCode::{
            ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
        };
        matches!(
            self.0.code,
            Some(TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed)
        )
    }

    /// Whether a fetch hit corruption, in the response or on the broker's disk.
    pub(crate) fn is_damage(&self) -> bool {
        self.0.kind == ErrorKind::Corrupt || self.0.code == Some(ErrorCode::KafkaStorageError)
    }

    /// Whether the same request may succeed later, perhaps at another broker.
    pub(super) fn is_transient(&self) -> bool {
        match self.0.kind {
            ErrorKind::Io | ErrorKind::Timeout => true,
            ErrorKind::Broker => self.0.code.is_some_and(|code| {
                // Kafka counts a bad checksum as retriable, but the same bytes would fail again.
                code.is_retriable() && code != ErrorCode::CorruptMessage
            }),
            _ => false,
        }
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

/// `NotLeaderOrFollower` becomes "not leader or follower (error 6)".
fn in_words(code: ErrorCode) -> String {
    if let ErrorCode::Unknown(number) = code {
        return format!("error {number}");
    }
    let words = lower_words(&code.to_string(), ' ');
    format!("{words} (error {})", code.code())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(partition) = &self.0.partition {
            write!(f, "{}: ", escaped(partition))?;
        }
        f.write_str(&escaped(&self.0.message))?;
        // A broker's own message may have said so.
        if self.0.outcome_unknown && !self.0.message.contains("may or may not") {
            f.write_str("; the write may or may not have taken effect")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}
