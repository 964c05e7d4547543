//! Which partition of an internal topic coordinates a group or a transactional id.

/// The partition that holds `key`, by Kafka's rule: the absolute value of Java's string hash,
/// modulo the partition count.
pub fn partition_of(key: &str, partitions: usize) -> i32 {
    let hash = key.encode_utf16().fold(0i32, |hash, unit| {
        hash.wrapping_mul(31).wrapping_add(i32::from(unit))
    });
    (hash.checked_abs().unwrap_or(0) as usize % partitions.max(1)) as i32
}
