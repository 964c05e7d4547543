//! Which partition a record goes to.

use std::fmt;

/// Chooses partitions for records that name none.
///
/// It runs inside `send`, so it must be quick and must not call the producer.
pub trait Partitioner: Send + Sync {
    /// The record's partition, or `None` to leave the choice to the built-in rule.
    fn partition(&self, record: &Unplaced<'_>) -> Option<i32>;
}

impl fmt::Debug for dyn Partitioner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Partitioner")
    }
}

/// What a [`Partitioner`] knows of a record and its topic.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Unplaced<'a> {
    /// The topic's name.
    pub topic: &'a str,
    /// The record's key.
    pub key: Option<&'a [u8]>,
    /// The record's value.
    pub value: Option<&'a [u8]>,
    /// How many partitions the topic has. At least 1.
    pub partitions: i32,
    /// The partitions that have a leader at present.
    pub available: &'a [i32],
}

/// The partition that Java's client, and this one, choose for `key`:
/// `(murmur2(key) & 0x7fffffff) % partitions`.
///
/// # Panics
/// If `partitions` is not positive.
pub fn partition_for_key(key: &[u8], partitions: i32) -> i32 {
    assert!(partitions > 0, "a topic has at least one partition");
    (murmur2(key) & 0x7fff_ffff) as i32 % partitions
}

fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MIX: u32 = 0x5bd1_e995;
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ (word >> 24)).wrapping_mul(MIX)
    });
    if !tail.is_empty() {
        let word = tail
            .iter()
            .rev()
            .fold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = (hash ^ word).wrapping_mul(MIX);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MIX);
    hash ^ (hash >> 15)
}

/// Round-robin over the partitions that have a leader, or over all if none has one.
pub(super) fn round_robin(turn: usize, partitions: i32, available: &[i32]) -> i32 {
    match available {
        [] => (turn % partitions as usize) as i32,
        available => available[turn % available.len()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_hash_and_land_as_in_javas_client() {
        // Printed by kafka-clients 4.4.0: `Utils.murmur2(key)`, then
        // `BuiltInPartitioner.partitionForKey` for 10 and for 1,000 partitions.
        let vectors: &[(&[u8], i32, i32, i32)] = &[
            (b"", 275646681, 1, 681),
            (b"a", -1563381124, 4, 524),
            (b"ab", 316155434, 4, 434),
            (b"abc", 479470107, 7, 107),
            (b"abcd", -1323649548, 0, 100),
            (b"abcde", 461995741, 1, 741),
            (b"user-1042", -507326824, 4, 824),
            (b"hayase", -1537297408, 0, 240),
            (b"\xff", -311467685, 3, 963),
            (b"\x80\xff", -80095470, 8, 178),
            (b"\xfe\xfd\xfc", -1973149693, 5, 955),
            (b"\xff\xff\xff\xff\x80\x81\x82", 130508309, 9, 309),
            (b"a key that is longer than a few words", 1495823726, 6, 726),
        ];
        for &(key, hash, of_ten, of_thousand) in vectors {
            assert_eq!(murmur2(key) as i32, hash, "{key:?}");
            assert_eq!(partition_for_key(key, 10), of_ten, "{key:?}");
            assert_eq!(partition_for_key(key, 1000), of_thousand, "{key:?}");
        }
    }

    #[test]
    fn turns_pass_over_leaderless_partitions_unless_all_are() {
        let turns = |available| [0, 1, 2, 3].map(|turn| round_robin(turn, 3, available));
        assert_eq!(turns(&[0, 2]), [0, 2, 0, 2]);
        assert_eq!(turns(&[]), [0, 1, 2, 0]);
    }
}
