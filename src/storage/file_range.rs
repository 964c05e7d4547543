//! The result of a read: a range of a segment file, which the caller sends without copying it.

/// Bytes of a segment, from the start of a batch. They never change, and stay readable when the
/// segment is deleted. The last batch may be cut short.
#[derive(Clone, Debug)]
pub struct FileRange<F> {
    pub file: F,
    pub position: u64,
    pub length: usize,
    /// Cut to less than this, the range may hold no whole batch.
    pub min_length: usize,
}
