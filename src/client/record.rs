//! Records as they are sent and received, and the names of places in a log.

use std::fmt;

use crate::protocol::batch;

/// One partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct TopicPartition {
    /// The topic's name.
    pub topic: String,
    /// The partition's number, from 0.
    pub partition: i32,
}

impl TopicPartition {
    /// Names `partition` of `topic`.
    pub fn new(topic: impl Into<String>, partition: i32) -> Self {
        Self {
            topic: topic.into(),
            partition,
        }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest record that is still kept.
    Start,
    /// Just past the newest record.
    End,
    /// This offset.
    Offset(i64),
    /// The first record whose timestamp is at least this many milliseconds after the Unix epoch,
    /// or the end if there is none.
    Time(i64),
}

/// A named piece of data beside a record's key and value. Names may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a>(pub(super) batch::Header<'a>);

impl<'a> Header<'a> {
    /// A header whose value may be null.
    pub fn new(name: &'a str, value: Option<&'a [u8]>) -> Self {
        Self::raw(name.as_bytes(), value)
    }

    /// With a name that need not be UTF-8.
    pub(crate) fn raw(key: &'a [u8], value: Option<&'a [u8]>) -> Self {
        Self(batch::Header { key, value })
    }

    /// The name. It should be UTF-8, but brokers do not check that.
    pub fn name(&self) -> &'a [u8] {
        self.0.key
    }

    /// The value, unless it is null.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.0.value
    }
}

/// A record to send. It borrows its parts, which `send` copies.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerRecord<'a> {
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
    pub(super) headers: &'a [Header<'a>],
    pub(super) partition: Option<i32>,
    pub(super) timestamp_ms: Option<i64>,
}

impl<'a> ProducerRecord<'a> {
    /// A record with a null key and a null value.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the key. Records with equal keys go to the same partition.
    #[must_use]
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            key: Some(key.as_ref()),
            ..self
        }
    }

    /// Sets the value. Without one, the record deletes its key from a compacted topic.
    #[must_use]
    pub fn value(self, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            value: Some(value.as_ref()),
            ..self
        }
    }

    /// Sets the headers.
    #[must_use]
    pub fn headers(self, headers: &'a [Header<'a>]) -> Self {
        Self { headers, ..self }
    }

    /// Names the partition, whatever the key and the partitioner say.
    #[must_use]
    pub fn partition(self, partition: i32) -> Self {
        Self {
            partition: Some(partition),
            ..self
        }
    }

    /// Sets the time in milliseconds after the Unix epoch. The default is the time of sending.
    #[must_use]
    pub fn timestamp_ms(self, timestamp_ms: i64) -> Self {
        Self {
            timestamp_ms: Some(timestamp_ms),
            ..self
        }
    }
}

/// A received record. It is a view of the consumer's buffer, so it lasts until the next poll.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub(super) topic: &'a str,
    pub(super) partition: i32,
    pub(super) fields: batch::Record<'a>,
}

impl<'a> Record<'a> {
    /// The topic that it came from.
    pub fn topic(&self) -> &'a str {
        self.topic
    }

    /// The partition that it came from.
    pub fn partition(&self) -> i32 {
        self.partition
    }

    /// Its place in the partition. Offsets rise, but may have gaps.
    pub fn offset(&self) -> i64 {
        self.fields.offset.0
    }

    /// The producer's or the broker's time, as the topic is set, in milliseconds after the Unix
    /// epoch.
    pub fn timestamp_ms(&self) -> i64 {
        self.fields.timestamp_ms
    }

    /// The key, unless it is null.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.fields.key
    }

    /// The value, unless it is null.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.fields.value
    }

    /// The headers, in the order that they were sent in.
    pub fn headers(&self) -> impl ExactSizeIterator<Item = Header<'a>> + use<'a> {
        self.fields.headers().map(Header)
    }
}
