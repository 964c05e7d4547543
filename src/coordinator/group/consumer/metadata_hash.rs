//! The hash of a group's topics, whose change bumps the group epoch.
//!
//! It is Kafka's (KIP-1101), so that a group keeps its epoch when it passes between the two brokers.

use std::collections::BTreeMap;

use twox_hash::XxHash3_64;

use super::assignor::TopicIdAndSize;
use crate::coordinator::TopicLookup;
use crate::protocol::PartitionId;

const VERSION: u8 = 0;

/// A topic may be given more than once.
pub(super) fn of_topics(
    subscribed: impl Iterator<Item = TopicIdAndSize>,
    topics: &dyn TopicLookup,
) -> i64 {
    let by_name =
        BTreeMap::from_iter(subscribed.filter_map(|it| Some((topics.name_of(it.0)?, it))));
    if by_name.is_empty() {
        return 0;
    }
    let hashes =
        (by_name.into_iter()).flat_map(|(name, it)| of_topic(name, it, topics).to_le_bytes());
    XxHash3_64::oneshot(&Vec::from_iter(hashes)) as i64
}

fn of_topic(name: &str, (topic, size): TopicIdAndSize, topics: &dyn TopicLookup) -> u64 {
    let (mut bytes, (high, low)) = (vec![VERSION], topic.0.as_u64_pair());
    bytes.extend([high, low].into_iter().flat_map(u64::to_le_bytes));
    put_string(&mut bytes, name);
    bytes.extend((size as i32).to_le_bytes());
    for index in 0..size as i32 {
        bytes.extend(index.to_le_bytes());
        let mut racks = topics.racks(PartitionId { topic, index });
        racks.sort_unstable();
        for rack in racks {
            bytes.extend(java_length(rack));
            put_string(&mut bytes, rack);
        }
    }
    XxHash3_64::oneshot(&bytes)
}

fn put_string(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend(text.encode_utf16().flat_map(u16::to_le_bytes));
    bytes.extend(java_length(text));
}

fn java_length(text: &str) -> [u8; 4] {
    (text.encode_utf16().count() as i32).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::protocol::TopicId;

    const NUMBERS: TopicIdAndSize = (
        TopicId(Uuid::from_u128(0x0dcc55ff_fac54805_9a2d4caf_36c37914)),
        6,
    );

    struct Numbers;

    impl TopicLookup for Numbers {
        fn find(&self, _: &str) -> Option<TopicIdAndSize> {
            Some(NUMBERS)
        }

        fn name_of(&self, _: TopicId) -> Option<&str> {
            Some("numbers")
        }

        fn all(&self) -> Box<dyn Iterator<Item = (&str, TopicIdAndSize)> + '_> {
            Box::new([("numbers", NUMBERS)].into_iter())
        }
    }

    #[test]
    fn it_is_what_kafka_stored_for_the_same_topic() {
        let hash = of_topics([NUMBERS, NUMBERS].into_iter(), &Numbers);
        assert_eq!(hash as u64, 0xd9ad_7fd1_7094_eb6b);
    }
}
