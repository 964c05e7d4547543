//! The result of a read: a range of a segment file, which the caller sends without copying it.

/// Bytes of a segment, starting at a batch boundary. The bytes never change, and stay readable
/// after the segment is deleted. The last batch may be incomplete.
#[derive(Clone, Debug)]
pub struct FileRange<F> {
    pub file: F,
    pub position: u64,
    pub length: usize,
    /// A prefix shorter than this may contain no complete batch.
    pub min_length: usize,
}
