//! Record batches of magic 2, which are the same on the wire and on disk.
//!
//! [`validate`] checks a producer's batch, [`Batches`] reads stored ones through borrowed views, and
//! [`BatchBuilder`] writes new ones. Nothing here trusts a length or a count that it reads.

mod build;
mod compare;
mod error;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod header;
mod marker;
mod read;
#[cfg(test)]
mod tests;
mod validate;
mod walk;

pub use super::codec::Compression;
pub use build::BatchBuilder;
pub use error::{BatchError, RecordError, RecordFault};
pub use header::{BatchHeader, HEADER_BYTES, NO_TIMESTAMP, TimestampType, is_old_message};
pub use marker::Marker;
pub use read::{Batch, Batches, Header, Record, Records};
pub use validate::{BatchRules, ValidBatch, validate};
