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
pub mod folder;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
pub mod index;
mod log;
pub mod lost;
pub mod numbers;
mod open_files;
mod producers;
mod scan;
mod segment;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod sim;
pub mod snapshot;
mod tail;
pub mod transactions;

pub use data_dir::DataDir;
#[cfg(any(test, feature = "unstable-internals"))]
pub use error::Damage;
pub use error::{AppendError, CopyError, LogError, ReadError};
pub use log::{Appended, Checkpoint, FileRange, Log, Lookup, PossibleRetry, TimedOffset};
pub use open_files::{Descriptor, Descriptors, ReadAllowance, limit_open_files};
pub use producers::sequence_distance;
