//! The unit in which the work for a replica or a connection is counted.

/// A batch or a read costs about as much CPU time as this many of its bytes.
const OPERATION_BYTES: u64 = 4096;

/// The load of so many appended batches or reads, of `size_bytes` in all. It is in bytes.
pub fn load_of(operations: usize, size_bytes: usize) -> u64 {
    operations as u64 * OPERATION_BYTES + size_bytes as u64
}
