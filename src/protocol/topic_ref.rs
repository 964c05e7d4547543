//! A topic's name or id, whichever a message's version has.

use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::TopicId;

/// How a request names a topic.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(StrBytes),
    Id(TopicId),
}

impl TopicRef {
    pub fn new(name: &TopicName, id: Uuid, by_id: bool) -> Self {
        match by_id {
            true => Self::Id(TopicId(id)),
            false => Self::Name(name.0.clone()),
        }
    }

    /// A copy that does not keep the request's buffer alive.
    pub fn detached(&self) -> Self {
        match self {
            Self::Name(name) => Self::Name(name.to_string().into()),
            Self::Id(id) => Self::Id(*id),
        }
    }

    /// The name and id fields of a response, of which each version has one.
    pub fn to_wire(&self) -> (TopicName, Uuid) {
        match self {
            Self::Name(name) => (TopicName(name.clone()), Uuid::nil()),
            Self::Id(id) => (TopicName::default(), id.0),
        }
    }
}
