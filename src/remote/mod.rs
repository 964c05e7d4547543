//! The remote store of tiered topics: its interface, the layout of its objects, and the real stores.
//! `docs/tiered-storage.md` describes the objects and the guarantees.
//!
//! `metadata::RemoteLog` says which segments are there, and `partition::tiering` when they move.

#[cfg(not(fuzzing))]
mod bucket;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod layout;
mod manifest;
mod restore;
mod store;
mod upload;

#[cfg(not(fuzzing))]
pub use bucket::Bucket;
pub use layout::{PartitionDescription, PartitionFolder, remove_topic};
pub use manifest::{Chunk, Manifest};
pub use restore::{RestoredTopic, find_segments, read_topic};
pub use store::{RemoteError, STREAMED_BYTES, Store};
pub use upload::{PART_BYTES, Transfer, UploadError};
