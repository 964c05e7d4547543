//! The times and the topic with which both coordinators are fuzzed.

use uuid::Uuid;

use super::{Now, TopicLookup};
use crate::fuzz_input::pieces;
use crate::protocol::TopicId;
use crate::protocol::fields::EncodedRecord;

pub(super) const TOPIC: (TopicId, usize) = (TopicId(Uuid::from_u128(7)), 3);

struct OneTopic;

impl TopicLookup for OneTopic {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        (name == "t").then_some(TOPIC)
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        (id == TOPIC.0).then_some("t")
    }

    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_> {
        Box::new([("t", TOPIC)].into_iter())
    }
}

/// The start time, a time after every session has expired, and one after offset retention has
/// passed.
pub(super) fn moments() -> [Now<'static>; 3] {
    [0, 3_600_000, 30 * 86_400_000].map(|monotonic_ms| Now {
        wall_ms: 1_700_000_000_000 + monotonic_ms,
        expiry_ms: 1_700_000_000_000 + monotonic_ms,
        monotonic_ms,
        topics: &OneTopic,
    })
}

/// The fuzz input that encodes these records.
pub(super) fn from_records(records: &[EncodedRecord]) -> Vec<u8> {
    let both = records.iter();
    pieces(both.flat_map(|it| [&it.key[..], it.value.as_deref().unwrap_or_default()]))
}
