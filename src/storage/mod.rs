//! Partition logs in Kafka's file format. `docs/storage.md` describes the files and the promises.
//!
//! All I/O of a [`Log`] goes through [`crate::runtime::Disk`], so the same code runs on the
//! simulated disk.

mod bounds;
pub mod checkpoint;
mod cleaner;
mod cut;
pub mod data_dir;
mod epochs;
mod error;
mod extent;
pub mod folder;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
pub mod index;
mod listing;
mod log;
pub mod lost;
mod markers;
pub mod mend;
pub mod numbers;
mod open_files;
mod producers;
pub mod repair;
mod scan;
mod segment;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod sim;
pub mod snapshot;
mod survey;
pub mod synced;
mod tail;
pub mod transactions;
mod walk;

pub use data_dir::DataDir;
pub use error::{AppendError, CopyError, Damage, LogError, ReadError};
pub use log::{Appended, Checkpoint, FileRange, Log, Lookup, PossibleRetry, TimedOffset, Verified};
pub use open_files::{Descriptor, Descriptors, ReadAllowance, limit_open_files};
pub use producers::sequence_distance;
pub use survey::Survey;
